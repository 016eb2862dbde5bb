"""Calibrate the predicted Dice on patients that the weights did not see, and cross-validate it by patient."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from monai_ext import Segmenter
from monai_ext.datasets.fingerprints import compute_fingerprint, matches_any_fingerprint
from monai_ext.inferers.calibration import (
    MIN_CASE_COUNT,
    STORED_DECIMALS,
    Calibration,
    CalibrationSample,
    OrganCalibration,
    fit_calibration,
)
from monai_ext.inferers.diagnostics import OrganQualityMetrics
from monai_ext.io.labels import read_label_map
from monai_ext.io.scans import read_scan
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.weights import read_training_fingerprints, update_metadata
from monai_ext.organs import ORGANS
from monai_ext.results.measurements import DOUBTFUL, Row, compute_voxel_ml, get_coverage_status
from monai_ext.results.quality_control import TRUNCATED_FLAG, flag_organ
from monai_ext.results.segmentation import Segmentation
from monai_ext.zoo.catalog import find_bundle
from recipe.degradations import DEGRADATIONS, LabeledScan

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")
CLEAN = "Clean"
# BTCV's raters did not label the duodenum.
ANNOTATED_ORGANS = [organ for organ in ORGANS if organ != "duodenum"]
# An organ is bad if its Dice is this far below its typical Dice, and good if it is within the second value.
BAD_DROP, GOOD_DROP = 0.25, 0.1
# A truncated scan may contain a sliver of an organ, whose Dice is meaningless.
SLIVER_ML = 1.0


class Trial(NamedTuple):
    """One organ of one segmentation. `row` is its table row before QC. `dice` is None if it is unscored."""

    patient: str
    condition: str
    row: Row
    metrics: OrganQualityMetrics
    dice: float | None


class Outcome(NamedTuple):
    """A trial under a calibration that was fitted without its patient."""

    trial: Trial
    predicted_dice: float | None
    typical_dice: float
    is_flagged: bool


def store_calibration(weights: Path, calibration_file: Path = CALIBRATION_FILE) -> None:
    """Rewrite the file `weights` with the calibration of `calibration_file`, keeping its fingerprints."""
    calibration = Calibration.from_dict(json.loads(calibration_file.read_bytes()))
    update_metadata(weights, calibration=calibration.to_dict())


def collect_trials(bundle: str, data_dir: Path, device: str, degradation_count: int) -> Iterator[Trial]:
    """Segment each unseen patient's scan, clean and under `degradation_count` degradations in rotation."""
    fingerprints = read_training_fingerprints(find_bundle(bundle) / "models" / "model.pt")
    segmenter, names = Segmenter(bundle, device=device, check_anatomy=False), list(DEGRADATIONS)
    for index, path in enumerate(sorted(data_dir.glob("more/images/btcv_*.nii.gz"))):
        clean = LabeledScan(read_scan(path), read_label_map(data_dir / "more/labels" / path.name).array)
        if matches_any_fingerprint(compute_fingerprint(clean.scan), fingerprints):
            print(f"{path.name}: skipped, since the weights were trained on it", flush=True)
            continue
        for condition in [CLEAN, *(names[(index + 2 * k) % len(names)] for k in range(degradation_count))]:
            case = clean if condition == CLEAN else DEGRADATIONS[condition](clean)
            yield from score_organs(path.name, condition, case, segmenter(case.scan))
        print(f"{path.name}: done", flush=True)


def score_organs(patient: str, condition: str, case: LabeledScan, result: Segmentation) -> Iterator[Trial]:
    foreground = (case.labels > 0) | (result.mask.array > 0)
    references, predictions = case.labels[foreground], result.mask.array[foreground]
    for row in result.table:
        organ, dice = row["organ"], None
        prediction, reference = predictions == row["id"], references == ORGANS.index(organ) + 1
        volume_ml = max(prediction.sum(), reference.sum()) * compute_voxel_ml(case.scan)
        if organ in ANNOTATED_ORGANS and volume_ml >= SLIVER_ML:
            dice = compute_dice(prediction, reference)
        if row["status"] == DOUBTFUL:
            row = row | {"status": get_coverage_status(organ, TRUNCATED_FLAG in row["reason"]), "reason": ""}
        metrics = result.diagnostics.get_organ_metrics(row["id"])
        yield Trial(patient, condition, row, metrics, dice)


def fit_trials(trials: Sequence[Trial]) -> Calibration:
    """Fit the trials. An organ without labels has no offset, and its median prediction is typical."""
    calibration = fit_calibration(
        [
            CalibrationSample(trial.row["organ"], trial.metrics, trial.dice, trial.condition != CLEAN)
            for trial in trials
            if trial.dice is not None and trial.row["volume_ml"]
        ]
    )
    organs = dict(calibration.organs)
    for organ in {trial.row["organ"] for trial in trials} - organs.keys():
        clean = [
            t.metrics
            for t in trials
            if (t.row["organ"], t.condition) == (organ, CLEAN) and t.row["volume_ml"]
        ]
        if dice := [calibration.estimate_dice(organ, metrics).dice for metrics in clean]:
            organs[organ] = OrganCalibration(0.0, round(median(dice), STORED_DECIMALS))
    return replace(calibration, organs=organs)


def apply_calibration(calibration: Calibration, trial: Trial) -> Outcome:
    organ = trial.row["organ"]
    row = flag_organ(
        trial.row, trial.metrics._replace(estimate=calibration.estimate_dice(organ, trial.metrics))
    )
    typical_dice = calibration.organs.get(organ, OrganCalibration()).typical_dice
    return Outcome(trial, row["predicted_dice"], typical_dice, row["status"] == DOUBTFUL)


def cross_validate(trials: Sequence[Trial]) -> Iterator[Outcome]:
    for patient in dict.fromkeys(trial.patient for trial in trials):
        calibration = fit_trials([trial for trial in trials if trial.patient != patient])
        yield from (apply_calibration(calibration, trial) for trial in trials if trial.patient == patient)


def summarize_outcomes(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the mean absolute error, and the flagged fractions of bad, good and all organs and of cases."""
    errors, bad, good = [], [], []
    cases: dict[tuple[str, str], bool] = {}
    for trial, predicted_dice, typical_dice, is_flagged in outcomes:
        cases[trial[:2]] = cases.get(trial[:2], False) or is_flagged
        if trial.dice is not None:
            errors += [] if predicted_dice is None else [abs(predicted_dice - trial.dice)]
            bad += [is_flagged] if typical_dice - trial.dice > BAD_DROP else []
            good += [is_flagged] if typical_dice - trial.dice < GOOD_DROP else []
    groups = (bad, good, [outcome.is_flagged for outcome in outcomes], list(cases.values()))
    return [f"{fmean(errors):.3f}", *(f"{sum(flags)} of {len(flags)}" for flags in groups)]


def format_report(outcomes: Sequence[Outcome]) -> str:
    groups = {name: [o for o in outcomes if o.trial.condition == name] for name in (CLEAN, *DEGRADATIONS)}
    rows = [
        [
            "Scans",
            "Mean absolute error",
            "Bad organs flagged",
            "Good organs flagged",
            "All organs flagged",
            "Cases in `review`",
        ],
        ["---"] * 6,
        *(
            [name, *summarize_outcomes(group)]
            for name, group in (groups | {"All": outcomes}).items()
            if group
        ),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="a run or bundle whose weights were not trained on DATA/more")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("MONAI_EXT_DATA"), help="see docs/weights.md"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--degradations", type=int, default=5, choices=range(len(DEGRADATIONS) + 1), help="per patient"
    )
    parser.add_argument(
        "--samples", type=Path, help="a JSON cache of the segmentations' metrics, used if it exists"
    )
    parser.add_argument("--output", type=Path, default=CALIBRATION_FILE)
    options = parser.parse_args()
    if options.samples and options.samples.exists():
        stored = json.loads(options.samples.read_bytes())
        trials = [Trial(*values)._replace(metrics=OrganQualityMetrics(*values[3])) for values in stored]
    elif options.data:
        trials = list(collect_trials(options.bundle, options.data, options.device, options.degradations))
    else:
        parser.error("specify --data, or set MONAI_EXT_DATA, to a directory that contains more/")
    if len({trial.patient for trial in trials}) < MIN_CASE_COUNT:
        parser.error(f"more/ must have {MIN_CASE_COUNT} patients that {options.bundle} was not trained on")
    if options.samples:
        options.samples.write_text(json.dumps(trials), encoding="utf-8")
    options.output.write_text(json.dumps(fit_trials(trials).to_dict(), indent=1) + "\n", encoding="utf-8")
    print(format_report(list(cross_validate(trials))))


if __name__ == "__main__":
    main()
