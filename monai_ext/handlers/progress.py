"""Training progress, for the terminal and for TensorBoard."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from ignite.engine import Events
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from monai_ext.distributed import get_rank
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.engines.trainer import MultiTaskTrainer
from monai_ext.handlers.scores import to_label_map
from monai_ext.pictures import three_planes
from monai_ext.runs.directory import RunDirectory

logger = logging.getLogger(__name__)


class ProgressLogger:
    """Logs one line per epoch, with the remaining time, and shows a progress bar on a terminal.

    MONAI's `StatsHandler` can be added beside it. It is not the default because it logs the traceback of
    every error, including invalid input and Ctrl-C.
    """

    def attach(self, trainer: MultiTaskTrainer) -> None:
        trainer.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_bar)
        # Added at the start, to follow `RunCheckpointSaver`, which records the validation.
        trainer.add_event_handler(Events.STARTED, lambda: trainer.on(Events.EPOCH_COMPLETED)(self._log_epoch))

    def _start_epoch(self, trainer: MultiTaskTrainer) -> None:
        self.start_time = time.monotonic()
        self.bar = tqdm(total=trainer.state.epoch_length, leave=False, disable=get_rank() > 0 or None)

    def _update_bar(self) -> None:
        self.bar.update()
        self.epoch_seconds = time.monotonic() - self.start_time

    def _log_epoch(self, trainer: MultiTaskTrainer) -> None:
        self.bar.close()
        state, row = trainer.state, trainer.state.history[-1]
        dice = f"  validation Dice {row['val_mean_dice']:.3f}" if "val_mean_dice" in row else ""
        remaining = tqdm.format_interval(self.epoch_seconds * (state.max_epochs - state.epoch))
        if get_rank() == 0:
            logger.info(
                f"epoch {state.epoch}/{state.max_epochs}  loss {row['loss']:.3f}{dice}  {remaining} left"
            )


class RunSummaryWriter:
    """A `summary_writer` for MONAI's TensorBoard handlers, which writes to the run's `logs/`.

    The run's directory does not exist yet when the handlers are built, so the event file is opened only
    for the time of training. Outside it, and on ranks above 0, all output is discarded.

    Args:
        run: the run's directory.
    """

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.writer: SummaryWriter | None = None

    @contextmanager
    def open(self, first_epoch: int) -> Iterator[None]:
        """Open the event file, and drop what an interrupted run logged from `first_epoch` on."""
        if get_rank() == 0:
            self.writer = SummaryWriter(str(self.run.path / "logs"), purge_step=first_epoch)
        try:
            yield
        finally:
            self.close()
            self.writer = None

    def __getattr__(self, name: str) -> Any:
        getattr(SummaryWriter, name)  # Raises AttributeError for anything but its methods.
        return getattr(self.writer, name) if self.writer else lambda *_args, **_kwargs: None


class OverlayImageHandler:
    """Writes three planes of the first validation scan, with its labels and its prediction, to TensorBoard.

    Args:
        summary_writer: receives the image, under the tag "overlay".
    """

    def __init__(self, summary_writer: SummaryWriter) -> None:
        self.summary_writer = summary_writer

    def attach(self, validator: ScanEvaluator) -> None:
        validator.add_event_handler(Events.ITERATION_COMPLETED(once=1), self)

    def __call__(self, validator: ScanEvaluator) -> None:
        if get_rank() > 0:
            return
        (case,) = validator.state.output
        masks = {"reference": to_label_map(case["label"]), "prediction": to_label_map(case["pred"])}
        canvas = three_planes(case["scan"], masks, validator.network.metadata.organs, "validation").canvas
        canvas.draw()
        image = np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[attr-defined]
        self.summary_writer.add_image("overlay", image, validator.state.epoch, dataformats="HWC")
