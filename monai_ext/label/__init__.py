"""Integration with MONAI Label."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "PlainMaskd": "data",
    "adapt_to_label": "training",
    "insert_partial_label_transforms": "data",
    "load_label_cases": "data",
    "train_and_serve": "training",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
