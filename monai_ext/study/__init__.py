"""Paired comparisons of networks over seeds and folds. The entry point is `run_study`.

Imports are lazy, because a job must select its GPU before torch is imported.
"""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "run_study": "runner",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
