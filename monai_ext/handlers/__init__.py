"""The engines' handlers and metrics, for what MONAI's own do not cover."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "BatchNormFreezer": "batch_norm",
    "OrganDice": "scores",
    "OverlayImageHandler": "progress",
    "ProgressLogger": "progress",
    "ResultWriter": "result_writer",
    "RunCheckpointSaver": "checkpoints",
    "RunSummaryWriter": "progress",
    "ScoreWriter": "scores",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
