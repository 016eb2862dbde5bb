"""Run directories, and the migration of those that an earlier release wrote."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "RunDirectory": "directory",
    "upgrade_directory": "migration",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
