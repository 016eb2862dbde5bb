"""Finding, checking, caching and loading labelled datasets. Only `loaders` imports torch and MONAI."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "CaseDataset": "loaders",
    "PrefetchLoader": "loaders",
    "SeededBatchSampler": "loaders",
    "load_dataset": "discovery",
    "read_case": "cases",
    "write_phantoms": "phantoms",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
