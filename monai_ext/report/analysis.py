"""A study's results, and the paired statistics that compare each variant with its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from monai_ext.errors import InputError
from monai_ext.runs.study_runs import EVALUATED, Arm, StudyRun, group_runs, read_runs, select_settings

ALPHA = 0.05
MAX_EXACT_TEST_SIZE = 50
UNDERPOWERED_VERDICT = "too few patients to tell"


@dataclass(frozen=True)
class StudyResults:
    """The runs of a study, grouped into arms."""

    runs: list[StudyRun]
    candidates: list[Arm]  # one per variant, fold and combination of settings
    selected: list[Arm]  # each variant's best candidates, selected per fold
    arms: list[Arm]  # the selected arms that have test scores
    protocol: str

    @property
    def unit(self) -> str:
        return "voxels" if self.protocol == "paper" else "mm"

    @property
    def organs(self) -> list[str]:
        return list(dict.fromkeys(organ for arm in self.arms for organ in arm.organs))

    @property
    def fold_count(self) -> int:
        """The number of folds, or 0 for a single split."""
        return len({run.fold for run in self.runs} - {None})

    @property
    def phantom_notice(self) -> str:
        """A warning if any run was trained on phantoms, and otherwise an empty string."""
        count = sum(run.on_phantoms for run in self.runs)
        text = f"Trained on generated phantoms ({count} of {len(self.runs)} runs), not on real CT."
        return text if count else ""

    def get_baseline(self, arm: Arm) -> Arm | None:
        return next((other for other in self.arms if other.variant == arm.baseline), None)

    def list_warnings(self) -> list[str]:
        """List the missing results, and the differences that make runs incomparable."""
        lines = [self.phantom_notice] if self.phantom_notice else []
        if incomplete := sum(run.state != EVALUATED for run in self.runs):
            lines.append(f"{incomplete} of {len(self.runs)} runs have no test scores. See the table of runs.")
        for variant in dict.fromkeys(arm.variant for arm in self.candidates):
            if all(arm.variant != variant for arm in self.selected):
                lines.append(f"{variant} is excluded: it has no validation Dice to select its settings by.")
            elif all(arm.variant != variant for arm in self.arms):
                lines.append(f"{variant} is excluded: no run with its chosen settings has test scores.")
        lines += [
            f"{arm.variant} has no paired comparison: its baseline, {arm.baseline}, has no test scores."
            for arm in self.arms
            if arm.baseline and not self.get_baseline(arm)
        ]
        for column in ("case", "organ"):
            scored = {
                frozenset(row[column] for run in seed.runs for row in run.scores)
                for arm in self.arms
                for seed in arm.by_seed
            }
            if len(scored) > 1:
                lines.append(
                    f"The runs were not all scored on the same {column}s, so their means are not comparable. "
                    f"Paired differences use only the {column}s that both variants have."
                )
        return lines


def group_by_family(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Group each baseline with the variants that are compared with it, directly or through another one."""
    baselines = {arm.variant: arm.baseline for arm in arms}
    families: dict[str, list[Arm]] = {}
    for arm in arms:
        chain = [arm.variant]
        while (baseline := baselines.get(chain[-1])) and baseline not in chain:
            chain.append(baseline)
        families.setdefault(chain[-1], []).append(arm)
    return list(families.values())


def find_family(arm: Arm, arms: Sequence[Arm]) -> list[str]:
    """Find the names of the variants in the family of `arm`."""
    families = ([member.variant for member in family] for family in group_by_family(arms))
    return next(family for family in families if arm.variant in family)


def read_study_results(study_dir: Path) -> StudyResults:
    """Read the runs in `study_dir`, and select each variant's settings by validation Dice."""
    runs = read_runs(study_dir)
    candidates = group_runs(runs)
    selected = select_settings(candidates)
    arms = [arm for arm in selected if arm.evaluated]
    protocols = {row.get("protocol", "native") for arm in arms for run in arm.runs for row in run.scores}
    if len(protocols) > 1:
        raise InputError(
            f"{study_dir}: its runs were scored by different protocols ({', '.join(sorted(protocols))}). "
            "Evaluate all runs with the same protocol."
        )
    return StudyResults(runs, candidates, selected, arms, protocols.pop() if protocols else "native")


@dataclass(frozen=True)
class PairedComparison:
    """A paired test. `differences` is variant minus baseline, per patient; `p_holm` is the adjusted `p`."""

    variant: str
    baseline: str
    organ: str | None
    differences: np.ndarray
    interval: tuple[float, float] | None
    p: float
    p_holm: float
    verdict: str


def compare_variants(
    study: StudyResults, column: str, organs: Sequence[str | None] = (None,)
) -> list[PairedComparison]:
    """Test each variant against its baseline in each of `organs` (None: their mean), as one test family."""
    samples = []
    for arm in study.arms:
        if baseline := study.get_baseline(arm):
            shared = set(arm.organs) & set(baseline.organs)
            for organ in organs:
                scores, baseline_scores = (
                    a.compute_patient_means(column, {organ} if organ else shared) for a in (arm, baseline)
                )
                # Without rounding, summation order would determine the sign of a tie.
                differences = np.round(
                    [scores[p] - baseline_scores[p] for p in scores if p in baseline_scores], 10
                )
                if len(differences):
                    samples.append((arm.variant, baseline.variant, organ, differences))
    p_values = [_compute_wilcoxon_p(sample[-1]) for sample in samples]
    min_patients = compute_min_patients(len(samples))
    return [
        PairedComparison(
            *sample,
            _compute_confidence_interval(sample[-1]),
            p,
            corrected,
            _get_verdict(sample[-1], corrected, min_patients),
        )
        for sample, p, corrected in zip(samples, p_values, apply_holm_correction(p_values), strict=True)
    ]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by Holm's step-down method, preserving their order."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()


def compute_min_patients(test_count: int) -> int:
    """Compute the smallest sample that can be significant. With n patients, p is at least 2 / 2**n."""
    return math.floor(math.log2(2 * max(test_count, 1) / ALPHA)) + 1


def _compute_wilcoxon_p(differences: np.ndarray) -> float:
    nonzero = differences[differences != 0]
    if not len(nonzero):
        return 1.0
    return float(
        stats.wilcoxon(nonzero, method="exact" if len(nonzero) <= MAX_EXACT_TEST_SIZE else "auto").pvalue
    )


def _compute_confidence_interval(differences: np.ndarray) -> tuple[float, float] | None:
    if len(differences) < 2:
        return None
    margin = stats.t.ppf(1 - ALPHA / 2, len(differences) - 1) * stats.sem(differences)
    return float(differences.mean() - margin), float(differences.mean() + margin)


def _get_verdict(differences: np.ndarray, p_holm: float, min_patients: int) -> str:
    if p_holm >= ALPHA:
        return UNDERPOWERED_VERDICT if len(differences) < min_patients else "no clear difference"
    nonzero = differences[differences != 0]
    is_higher = np.sign(nonzero) @ stats.rankdata(np.abs(nonzero)) > 0
    verdict = "higher" if is_higher else "lower"
    return verdict if is_higher == (differences.mean() > 0) else f"mostly {verdict}, but not on average"
