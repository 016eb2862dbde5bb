"""Scoring of an evaluator's masks: the validation metric, and the files of an evaluation."""

import logging
import time
from collections.abc import Sequence
from math import isnan, nan
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.data import MetaTensor
from torch import Tensor

from monai_ext.distributed import all_gather_items, get_rank, run_on_rank_zero
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.errors import InputError
from monai_ext.io.files import get_case_name
from monai_ext.io.labels import resample_labels
from monai_ext.io.masks import write_mask
from monai_ext.io.safe_write import OverwriteGuard
from monai_ext.io.volume import Volume
from monai_ext.metrics.cases import PAPER_SPATIAL_SIZE, score_case, validate_protocol
from monai_ext.metrics.files import summarise, write_scores
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.ensemble import Ensemble
from monai_ext.runs.state import write_json
from monai_ext.transforms.post import restore_mask
from monai_ext.transforms.resample import unwrap_meta_tensor
from monai_ext.transforms.roi import compute_roi_affine, convert_indices_to_bbox

logger = logging.getLogger(__name__)


def to_label_map(mask: Tensor) -> np.ndarray:
    """Convert a channel-first mask, of label ids or one-hot, to an (i, j, k) uint8 array of label ids."""
    return (mask[0] if len(mask) == 1 else mask.max(dim=0).indices).byte().cpu().numpy()


def compute_case_dice(case: dict[str, Any], organs: Sequence[str]) -> dict[str, float]:
    """Compute the Dice, inside the reference box, of each annotated organ that is labeled or predicted."""
    roi = tuple(map(slice, *case["reference_box"]))
    prediction, reference = (to_label_map(case[key])[roi] for key in ("pred", "label"))
    foreground = (prediction > 0) | (reference > 0)
    prediction, reference = prediction[foreground], reference[foreground]
    scores = {
        organ: compute_dice(prediction == label_id, reference == label_id)
        for label_id, organ in enumerate(organs, start=1)
        if case["annotated"][label_id - 1]
    }
    return {organ: dice for organ, dice in scores.items() if not isnan(dice)}


class OrganDice(Metric):
    """The mean over cases of their organs' mean Dice. It also sets each organ's as "val_dice_<organ>".

    Unlike MONAI's `MeanDice`, it scores only the organs that a case annotates, inside its reference box,
    beyond which labels may be incomplete. An organ that is only predicted, or only labeled, scores 0.

    Args:
        organs: the names of label ids 1, 2, and so on.
    """

    def __init__(self, organs: Sequence[str]) -> None:
        self.organs = organs
        super().__init__()

    def reset(self) -> None:
        self.case_scores: list[dict[str, float]] = []
        self.organ_means: dict[str, float] = {}

    def update(self, output: list[dict[str, Any]]) -> None:
        self.case_scores += [compute_case_dice(case, self.organs) for case in output]

    def compute(self) -> float:
        cases = [scores for scores in all_gather_items(self.case_scores) if scores]
        by_organ = {organ: [scores[organ] for scores in cases if organ in scores] for organ in self.organs}
        self.organ_means = {
            f"val_dice_{organ}": fmean(values) for organ, values in by_organ.items() if values
        }
        return fmean(fmean(scores.values()) for scores in cases) if cases else nan

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics |= self.organ_means


class ScoreWriter:
    """Writes `scores.csv`, `masks/` and `cases.json` to `output_dir`, and logs the mean scores.

    It scores the organs that the data set annotates. One that the weights were not trained on scores 0.

    Args:
        output_dir: the directory to write to. An ensemble cannot write to a bundle's own `eval/`.
        protocol: "native", "box" or "paper", as in docs/scoring.md.
    """

    def __init__(self, output_dir: Path, protocol: str = "native") -> None:
        validate_protocol(protocol)
        self.output_dir, self.protocol, self.guard = output_dir, protocol, OverwriteGuard(output_dir)
        self.rows: list[dict] = []
        self.durations: list[float] = []

    def attach(self, evaluator: ScanEvaluator) -> None:
        evaluator.add_event_handler(
            Events.STARTED, lambda: run_on_rank_zero(lambda: self._check_output_dir(evaluator))
        )
        evaluator.add_event_handler(Events.ITERATION_STARTED, self._start_timer)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._score_case)
        evaluator.add_event_handler(Events.COMPLETED, self._write_scores)

    def _check_output_dir(self, evaluator: ScanEvaluator) -> None:
        """Back up edited files in a bundle's own `eval/`. In any other directory, they are an error."""
        directory, items = self.output_dir, evaluator.data_loader.dataset.data
        input_dirs = {Path(item[key]).parent.resolve() for item in items for key in ("image", "label")}
        if (directory / "masks").resolve() in input_dirs:
            raise InputError(
                f"{directory / 'masks'}: holds the data set's own files. Give another --output_dir."
            )
        paths = [directory / "scores.csv", directory / "cases.json", *map(self._get_mask_path, items)]
        if directory.name == "eval" and (directory.parent / "configs" / "evaluate.json").is_file():
            if isinstance(evaluator.network, Ensemble):
                raise InputError(
                    f"{directory}: is for that bundle's own scores. Give the ensemble another --output_dir."
                )
            for message in self.guard.back_up(paths):
                logger.warning(message)
        self.guard.check(paths)

    def _get_mask_path(self, item: dict) -> Path:
        return self.output_dir / "masks" / f"{_get_case_name(item)}.nii.gz"

    def _start_timer(self) -> None:
        self.start_time = time.monotonic()

    def _score_case(self, evaluator: ScanEvaluator) -> None:
        self.durations.append(time.monotonic() - self.start_time)
        (case,), item = evaluator.state.output, evaluator.state.item
        organs, scan, mask = evaluator.network.metadata.organs, case["scan"], to_label_map(case["pred"])
        with self.guard.writing(self._get_mask_path(item)) as partial:
            write_mask(Volume(mask, scan.affine, scan.header), partial, organs)
        label_ids = {organ: index + 1 for index, organ in enumerate(organs) if case["annotated"][index]}
        reference, bbox = Volume(to_label_map(case["label"]), scan.affine), case["reference_box"]
        if self.protocol == "paper":
            mask, reference = _resample_to_paper_grid(case["probabilities"], reference, bbox)
            bbox = np.array([[0, 0, 0], mask.shape])
        self.rows += score_case(
            _get_case_name(item), mask, reference.array, reference.spacing, label_ids, bbox, self.protocol
        )

    def _write_scores(self, evaluator: ScanEvaluator) -> None:
        rows = sorted(all_gather_items(self.rows), key=lambda row: row["case"])
        durations = all_gather_items(self.durations)
        self.rows, self.durations = [], []
        if get_rank() > 0:
            return
        cases = {"organs": evaluator.network.metadata.organs, "cases": evaluator.data_loader.dataset.data}
        if isinstance(evaluator.network, Ensemble):
            cases["members"] = evaluator.network.weights
        # Removed first and written last, since a study takes scores.csv to mean that evaluation finished.
        self.guard.remove([self.output_dir / "scores.csv"])
        with self.guard.writing(self.output_dir / "cases.json") as partial:
            write_json(partial, {**cases, "seconds_per_case": fmean(durations)})
        with self.guard.writing(self.output_dir / "scores.csv") as partial:
            write_scores(partial, rows)
        logger.info(f"{summarise(rows)}\nScores and masks are in {self.output_dir}")


def _get_case_name(item: dict) -> str:
    return item.get("name") or get_case_name(item["image"])


def _resample_to_paper_grid(
    probabilities: MetaTensor, reference: Volume, bbox_voxels: np.ndarray
) -> tuple[np.ndarray, Volume]:
    """Return the predicted mask and `reference` on the paper's grid over the ROI, each resampled once."""
    shape = [PAPER_SPATIAL_SIZE] * 3
    affine = compute_roi_affine(convert_indices_to_bbox(bbox_voxels, reference.affine), shape)
    mask = restore_mask(*unwrap_meta_tensor(probabilities), affine, shape).numpy()
    return mask, Volume(resample_labels(reference, Volume(mask, affine)), affine)
