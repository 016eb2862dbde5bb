"""The trainer and the evaluator, which subclass MONAI's supervised engines, and their optimizers."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "HeadsInferer": "trainer",
    "MultiTaskTrainer": "trainer",
    "ScanEvaluator": "evaluator",
    "build_lr_scheduler": "optimizers",
    "build_optimizer": "optimizers",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
