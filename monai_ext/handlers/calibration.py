"""Calibration of a run's predicted Dice, from the predictions that validation makes anyway."""

from collections import Counter
from typing import Any

from ignite.engine import Events

from monai_ext.datasets.fingerprints import compute_fingerprint, matches_any_fingerprint
from monai_ext.distributed import all_gather_items
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.handlers.scores import compute_case_dice
from monai_ext.inferers.calibration import MIN_CASE_COUNT, Calibration, CalibrationSample, fit_calibration
from monai_ext.inferers.diagnostics import DIAGNOSTICS_KEY, InferenceDiagnostics
from monai_ext.runs.directory import RunDirectory


class CalibrationCollector:
    """Collects each organ's quality metrics and Dice in the latest validation, from all ranks.

    Args:
        run: the run, whose training scans, and those of its initial weights, are excluded.
    """

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.samples: list[CalibrationSample] = []

    def attach(self, validator: ScanEvaluator) -> None:
        validator.add_event_handler(Events.STARTED, lambda: self.samples.clear())
        validator.add_event_handler(Events.ITERATION_COMPLETED, self._add_cases)
        validator.add_event_handler(Events.COMPLETED, self._gather_samples)

    def fit(self) -> Calibration | None:
        """Fit the organs that were predicted in at least `MIN_CASE_COUNT` cases. None if there is none."""
        counts = Counter(sample.organ for sample in self.samples)
        samples = [sample for sample in self.samples if counts[sample.organ] >= MIN_CASE_COUNT]
        return fit_calibration(samples) if samples else None

    def _add_cases(self, validator: ScanEvaluator) -> None:
        for case in validator.state.output or []:  # type: ignore[union-attr]
            self._add_case(case, validator.network.metadata.organs)

    def _add_case(self, case: Any, organs: list[str]) -> None:
        # A stock inferer or post-processing gives no diagnostics, and weights of phantoms give no metrics.
        meta = getattr(case.get("probabilities"), "meta", {})
        organ_metrics = meta.get(DIAGNOSTICS_KEY, InferenceDiagnostics()).organ_metrics
        if not organ_metrics or matches_any_fingerprint(
            compute_fingerprint(case["scan"]), self.run.training_fingerprints
        ):
            return
        dice = compute_case_dice(case, organs)
        self.samples += [
            CalibrationSample(organ, metrics, dice[organ])
            for label_id, metrics in organ_metrics.items()
            if (organ := organs[label_id - 1]) in dice and metrics.expected_dice
        ]

    def _gather_samples(self) -> None:
        self.samples = all_gather_items(self.samples)
