"""The runs of a study: reading them, grouping them into arms, and model selection by validation Dice.

docs/study.md describes the files. Test scores are never used for selection.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from monai_ext.datasets.splits import are_test_cases
from monai_ext.errors import InputError
from monai_ext.io.files import get_case_name, is_hidden
from monai_ext.io.json_file import read_json_object
from monai_ext.io.tables import read_csv
from monai_ext.metrics.cases import ScoreRow
from monai_ext.metrics.files import compute_case_means, parse_number, read_scores
from monai_ext.runs.migration import read_run_summary
from monai_ext.runs.state import is_finished, is_started

JOB_FORMAT_VERSION = 1
EVALUATED = "evaluated"
REPORTED_SETTINGS = ("grid", "epochs", "optimizer_name", "learning_rate", "keep")
OPTIONAL_NUMBER = int | float | None


@dataclass
class StudyRun:
    """One training run and its evaluation.

    Attributes:
        val_dice: the validation Dice of the saved weights.
        validation: the validation Dice, by epoch.
        cases: the dataset items of the test cases, by case name.
        recipe: the training settings that the report states.
    """

    directory: Path
    state: str = "unfinished or failed"
    variant: str = ""
    baseline: str | None = None
    seed: int | None = None
    fold: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    val_dice: float | None = None
    train_seconds: float | None = None
    validation: dict[float, float] = field(default_factory=dict)
    scores: list[ScoreRow] = field(default_factory=list)
    organs: list[str] = field(default_factory=list)
    cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds_per_case: float | None = None
    on_phantoms: bool = False
    recipe: dict[str, str] = field(default_factory=dict)

    def get_patient(self, case: str) -> str:
        """Return the patient of `case`, or `case` itself if the dataset names no patients."""
        return str(self.cases.get(case, {}).get("patient") or case)

    def compute_patient_means(self, column: str, organs: Collection[str] | None = None) -> dict[str, float]:
        """Average `column` over `organs`, then over each patient's cases."""
        rows = (row for row in self.scores if organs is None or row["organ"] in organs)
        return _average_by_key(
            (self.get_patient(case), mean) for case, mean in compute_case_means(rows, column).items()
        )


@dataclass(frozen=True)
class Arm:
    """The runs of one variant that differ only in their seed.

    `select_settings` joins the selected arm of each fold into one, whose `settings` are empty.
    """

    variant: str
    baseline: str | None
    settings: dict[str, Any]
    runs: list[StudyRun]

    @property
    def evaluated(self) -> list[StudyRun]:
        """The runs that have test scores."""
        return [run for run in self.runs if run.scores]

    @property
    def validation_dice(self) -> list[float]:
        return [run.val_dice for run in self.runs if run.val_dice is not None]

    @property
    def by_seed(self) -> list["Arm"]:
        """One arm per evaluated seed, in ascending order, with one run per fold."""
        runs = self.evaluated
        seeds = sorted({run.seed or 0 for run in runs})
        return [replace(self, runs=[run for run in runs if (run.seed or 0) == seed]) for seed in seeds]

    @property
    def family(self) -> str:
        """The name that a baseline shares with the variants that are compared with it."""
        return self.baseline or self.variant

    @property
    def organs(self) -> list[str]:
        return list(dict.fromkeys(row["organ"] for run in self.runs for row in run.scores))

    def compute_patient_means(self, column: str, organs: Collection[str] | None = None) -> dict[str, float]:
        """Average `column` over `organs`, then over each patient's cases, then over the runs."""
        return _average_by_key(
            item for run in self.runs for item in run.compute_patient_means(column, organs).items()
        )


def read_runs(study_dir: Path) -> list[StudyRun]:
    """Read all runs of a study, sorted by name. The `state` of an unreadable run is its error message."""
    paths = sorted((study_dir / "runs").glob("*"))
    runs = [StudyRun(path) for path in paths if path.is_dir() and not is_hidden(path.name)]
    if not runs:
        raise InputError(f"{study_dir}: has no run directories under runs/. Specify a study directory.")
    for run in runs:
        try:
            _read_job(run)
            if is_finished(run.directory):
                _read_training(run)
                _read_evaluation(run)
        except InputError as error:
            # The report may be shared, so it must not reveal the parent directories.
            run.state = f"unreadable: {str(error).replace(str(run.directory), run.directory.name)}"
    return runs


def find_best_runs(study_dir: Path) -> list[Path]:
    """Return the directories of all folds and seeds of the variant with the best validation Dice."""
    runs = read_runs(study_dir)
    # Variants with different finished folds were validated on different patients.
    if unfinished := [run.directory.name for run in runs if run.parameters is None]:
        raise InputError(
            f"{study_dir}: {len(unfinished)} of its {len(runs)} runs, such as {unfinished[0]}, are "
            "unfinished or unreadable, so its best variant is unknown. Finish the study, or specify the runs."
        )
    if (best := select_best_arm(select_settings(group_runs(runs)))) is None:
        raise InputError(f"{study_dir}: has no validation Dice to select a variant by. Specify the runs.")
    return [run.directory for run in best.runs]


def group_runs(runs: Iterable[StudyRun]) -> list[Arm]:
    """Group `runs` by variant, fold and settings. A baseline precedes its variants."""
    groups = defaultdict(list)
    for run in runs:
        if run.variant:
            # parse_int makes 1 and 1.0 the same setting.
            settings_key = json.dumps(json.loads(json.dumps(run.settings), parse_int=float), sort_keys=True)
            groups[run.variant, run.fold or 0, settings_key].append(run)
    arms = [
        Arm(group[0].variant, group[0].baseline, group[0].settings, group)
        for _, group in sorted(groups.items())
    ]
    return sorted(arms, key=lambda arm: (arm.family, arm.baseline is not None))


def select_settings(candidates: list[Arm]) -> list[Arm]:
    """Return one arm per variant, which joins the best candidate of each fold.

    Each fold selects independently, because its test patients are validation patients of other folds.
    """
    groups: dict[str, dict[int | None, list[Arm]]] = defaultdict(lambda: defaultdict(list))
    for arm in candidates:
        groups[arm.variant][arm.runs[0].fold].append(arm)
    selected = []
    for folds in groups.values():
        best_arms = [best for arms in folds.values() if (best := select_best_arm(arms))]
        if len(best_arms) > 1:
            best_arms = [
                replace(best_arms[0], settings={}, runs=[run for arm in best_arms for run in arm.runs])
            ]
        selected += best_arms
    return selected


def select_best_arm(arms: Iterable[Arm]) -> Arm | None:
    """Return the only arm, or else the first with the highest mean validation Dice."""
    candidates = list(arms)
    if len(candidates) == 1:
        return candidates[0]
    validated = (arm for arm in candidates if arm.validation_dice)
    return max(validated, key=lambda arm: fmean(arm.validation_dice), default=None)


def _average_by_key(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for key, value in items:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}


def _read_job(run: StudyRun) -> None:
    path = run.directory / "job.json"
    job = read_json_object(path)
    _check_fields(job, path, format_version=int, variant=str, baseline=str | None, seed=int, settings=dict)
    if job["format_version"] != JOB_FORMAT_VERSION:
        raise InputError(f"{path}: has format version {job['format_version']}. Upgrade monai_ext to read it.")
    run.variant, run.baseline = job["variant"], job.get("baseline")
    run.seed, run.settings = job["seed"], job["settings"]
    _check_fields(job, path, fold=int | None)
    run.fold = job.get("fold")


def _read_training(run: StudyRun) -> None:
    summary = read_run_summary(run.directory)
    types = {"parameters": int, "train_seconds": OPTIONAL_NUMBER, "val_dice": OPTIONAL_NUMBER}
    _check_fields(summary, run.directory / "summary.json", **types)
    run.parameters, run.train_seconds, run.val_dice = map(summary.get, types)
    if is_started(run.directory):
        # Not migrated, so that the report states no setting that the run's release lacked.
        record = read_json_object(run.directory / "run.json")
        identity = record.get("identity", {})
        run.recipe = {name: str(identity[name]) for name in REPORTED_SETTINGS if name in identity}
        run.recipe["monai_ext"] = record.get("version", "0.2.1 or earlier")
    run.state = "trained, not evaluated"
    if (metadata_path := run.directory / "configs" / "metadata.json").exists():
        run.on_phantoms = read_json_object(metadata_path).get("data_source") == "generated phantoms"
    history_path = run.directory / "history.csv"
    for row in read_csv(history_path) if history_path.exists() else []:
        epoch, dice = (parse_number(row.get(name, ""), history_path) for name in ("epoch", "val_mean_dice"))
        if epoch is not None and dice is not None:
            run.validation[epoch] = dice


def _read_evaluation(run: StudyRun) -> None:
    scores_path, cases_path = run.directory / "eval" / "scores.csv", run.directory / "eval" / "cases.json"
    if not (scores_path.exists() and cases_path.exists()):
        return
    evaluation = read_json_object(cases_path)
    _check_fields(evaluation, cases_path, organs=list, cases=list, seconds_per_case=OPTIONAL_NUMBER)
    items = evaluation["cases"]
    if not all(isinstance(item, dict) and isinstance(item.get("image"), str) for item in items):
        raise InputError(f'{cases_path}: each of its "cases" needs an "image". Evaluate the run again.')
    if not are_test_cases(items):
        run.state = "evaluated on cases that are not its test cases"
        return
    run.cases = {item.get("name") or get_case_name(item["image"]): item for item in items}
    run.organs, run.seconds_per_case = evaluation["organs"], evaluation.get("seconds_per_case")
    rows = read_scores(scores_path)
    if all(row["dice"] is None for row in rows):
        raise InputError(f"{scores_path}: holds no scores. Evaluate the run again.")
    run.scores, run.state = rows, EVALUATED


def _check_fields(content: dict[str, Any], path: Path, **expected_types: Any) -> None:
    for name, expected_type in expected_types.items():
        value = content.get(name)
        if not isinstance(value, expected_type) or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(f'{path}: "{name}" cannot be {value!r}. See docs/study.md for the format.')
