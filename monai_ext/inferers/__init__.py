"""Inference, from a working volume to organ probabilities."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "AddPseudoLabelsd": "pseudo_labels",
    "OrganInferer": "organ_inferer",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
