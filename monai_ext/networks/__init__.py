"""The networks, their metadata and their weights files."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "BackboneNet": "backbone",
    "Ensemble": "ensemble",
    "ModelMetadata": "metadata",
    "OrganNet": "organ_net",
    "SegmentationNetwork": "metadata",
    "require_weights": "weights",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
