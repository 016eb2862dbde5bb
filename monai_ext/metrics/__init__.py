"""Segmentation metrics in NumPy and SciPy, and the readers that pair masks for them."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "score_case": "cases",
    "summarise": "files",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
