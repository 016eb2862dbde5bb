"""The storage of results: a single mask file, or a results directory. Reading it does not import torch."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {"open_destination": "destinations", "save_result": "destinations"}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
