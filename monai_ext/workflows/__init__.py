"""Running the bundles' configs from Python."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "segment_files": "segment",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
