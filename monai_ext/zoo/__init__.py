"""The ten bundles: their catalog, their generator, and copying and packing them."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "find_bundle": "catalog",
    "find_members": "catalog",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
