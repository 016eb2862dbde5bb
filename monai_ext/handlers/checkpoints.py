"""Saving of a run's weights, history and checkpoint, and resuming from that checkpoint."""

import io
import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from monai_ext.distributed import get_rank, run_on_rank_zero
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.engines.trainer import MultiTaskTrainer, get_scalar_metrics
from monai_ext.errors import InputError, select_option
from monai_ext.handlers.calibration import CalibrationCollector
from monai_ext.inferers.calibration import MIN_CASE_COUNT
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.tables import write_csv
from monai_ext.networks.metadata import METADATA_KEY
from monai_ext.networks.weights import read_metadata, write_weights
from monai_ext.runs.directory import RunDirectory
from monai_ext.runs.state import write_json

logger = logging.getLogger(__name__)

# The next save waits until training has run this many times as long as the last save took.
MIN_TRAIN_TO_SAVE_RATIO = 25


class RunCheckpointSaver:
    """Writes the run's weights, history and checkpoint at the ends of epochs, and its summary at the end.

    It adds the validator's metrics to the history, and validates the last epoch if no handler has. The
    last epoch is `max_epochs`, or the one in which a handler such as `EarlyStopHandler` ends the run.
    Weights that were validated are saved with a calibration of their predicted Dice.

    Args:
        run: the directory to write to.
        validator: the evaluator of the validation cases.
        keep: which weights become `models/model.pt`: the "last", or the "best" by the key metric.
    """

    def __init__(self, run: RunDirectory, validator: ScanEvaluator, keep: str = "last") -> None:
        self.run, self.validator = run, validator
        self.keep_best = select_option("keep", keep, {"last": False, "best": True})
        self.next_save_time = 0.0
        self.calibration_collector = CalibrationCollector(run)

    def attach(self, trainer: MultiTaskTrainer) -> None:
        self.calibration_collector.attach(self.validator)
        trainer.add_event_handler(Events.STARTED, self._start)

    def _start(self, trainer: MultiTaskTrainer) -> None:
        self.start_time = time.monotonic() - trainer.state.previous_seconds
        # Added now, to follow any handler that an overlay appends to validate, schedule or stop training.
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._record_validation)
        if get_rank() == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _record_validation(self, trainer: MultiTaskTrainer) -> None:
        validator, epoch = self.validator, trainer.state.epoch
        if _is_last_epoch(trainer) and validator.state.epoch != epoch and len(validator.data_loader.dataset):
            validator.run(epoch)
        if validator.state.epoch == epoch:
            trainer.state.history[-1] |= get_scalar_metrics(validator.state.metrics)

    def _save(self, trainer: MultiTaskTrainer) -> None:
        history, save_time = trainer.state.history, time.monotonic()
        best_row = self._find_best_row(history) if self.keep_best else None
        kept_row = best_row or history[-1]
        if not (_is_last_epoch(trainer) or best_row is history[-1] or save_time >= self.next_save_time):
            return
        # The checkpoint is written last: after a kill in between, the epoch is repeated with the same result.
        if kept_row is history[-1]:
            self._save_weights(
                trainer.network, is_validated=self.validator.state.epoch == trainer.state.epoch
            )
        columns = dict.fromkeys(
            ["epoch", "loss", "val_mean_dice", *(name for row in history for name in row)]
        )
        write_csv(self.run.path / "history.csv", history, list(columns))
        seconds = save_time - self.start_time
        if _is_last_epoch(trainer):
            self._write_summary(trainer, kept_row, seconds)
            self.run.checkpoint.unlink(missing_ok=True)
            return
        # Serialized in memory first, since torch reports a full disk as an internal error.
        checkpoint = io.BytesIO()
        torch.save({**trainer.get_checkpoint(), "seconds": seconds}, checkpoint)
        with write_atomically(self.run.checkpoint) as partial:
            partial.write_bytes(checkpoint.getbuffer())
        self.next_save_time = save_time + MIN_TRAIN_TO_SAVE_RATIO * (time.monotonic() - save_time)

    def _find_best_row(self, history: list[dict[str, Any]]) -> dict[str, Any] | None:
        name, best_row = self.validator.state.key_metric_name, None
        for row in history:
            if name in row and (best_row is None or self.validator.metric_cmp_fn(row[name], best_row[name])):
                best_row = row
        return best_row

    def _save_weights(self, network: Any, is_validated: bool) -> None:
        state = network.state_dict()
        if is_validated and (calibration := self.calibration_collector.fit()):
            with suppress(InputError):  # With very many organs, the metadata has no room for it.
                state[METADATA_KEY] = replace(network.metadata, calibration=calibration.to_dict()).to_tensor()
        fingerprints = [self.run.training_fingerprints]
        if self.keep_best:  # The validation scans then chose the weights.
            fingerprints.append(self.run.validation_fingerprints)
        write_weights(state, self.run.weights, fingerprints=np.concatenate(fingerprints))

    def _write_summary(self, trainer: MultiTaskTrainer, kept_row: dict[str, Any], seconds: float) -> None:
        dice_values = [row["val_mean_dice"] for row in trainer.state.history if "val_mean_dice" in row]
        metadata = read_metadata(self.run.weights)
        if not (metadata.calibration or metadata.phantoms):
            logger.warning(
                "The weights are not calibrated, so their results will have no predicted Dice. That needs "
                f"{MIN_CASE_COUNT} validation cases that neither this run nor its initial weights trained on."
            )
        summary = {
            "parameters": trainer.network.count_parameters(),
            "kept_epoch": kept_row["epoch"],
            "val_dice": kept_row.get("val_mean_dice"),
            "best_val_dice": max(dice_values, default=None),
            "calibrated": metadata.calibration is not None,
            "train_seconds": round(seconds, 1),
            "finished": True,
        }
        write_json(self.run.summary, summary)


def _is_last_epoch(trainer: MultiTaskTrainer) -> bool:
    return trainer.state.epoch == trainer.state.max_epochs or bool(trainer.should_terminate)


def resume_from_checkpoint(trainer: MultiTaskTrainer, run: RunDirectory) -> None:
    """Load the run's checkpoint, if it has one. Rank 0 reads it, so nodes need no shared file system."""
    checkpoint = run_on_rank_zero(
        lambda: torch.load(run.checkpoint, "cpu") if run.checkpoint.exists() else None
    )
    if checkpoint:
        trainer.load_checkpoint(checkpoint)
        trainer.state.previous_seconds = checkpoint["seconds"]
        logger.info(f"Resuming after epoch {trainer.state.epoch}.")
