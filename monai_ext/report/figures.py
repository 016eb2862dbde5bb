"""The report's charts, and the overlays of its best, median and worst test cases."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from monai_ext.datasets.cases import read_case
from monai_ext.errors import InputError
from monai_ext.io.labels import read_label_map, resample_labels
from monai_ext.metrics.files import compute_case_means
from monai_ext.metrics.organ import TRIMAP_WIDTHS
from monai_ext.pictures import three_planes
from monai_ext.report.analysis import PairedComparison, StudyResults, find_family, group_by_family
from monai_ext.runs.study_runs import Arm, StudyRun, select_best_arm

# Okabe and Ito's palette, which is color-blind safe.
BASELINE_COLOR = "#666666"
VARIANT_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
STYLE = {
    "text.parse_math": False,  # Dollar signs in names are literal text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "report",  # Makes the SVG output deterministic.
}
WIDTH, ROW_HEIGHT = 11, 2.9  # inches


def plot_validation_curves(study: StudyResults) -> Figure | None:
    """Plot validation Dice per epoch. Return None if no run has been validated."""
    arms = [arm for arm in study.selected if any(run.validation for run in arm.runs)]
    if not arms:
        return None
    figure = _create_figure()
    for axes, arm, color in _iterate_panels(figure, arms, "Epoch", "Validation Dice"):
        by_epoch = defaultdict(list)
        for run in arm.runs:
            axes.plot(
                list(run.validation), list(run.validation.values()), color=color, alpha=0.25, linewidth=0.7
            )
            for epoch, dice in run.validation.items():
                by_epoch[epoch].append(dice)
        epochs = sorted(by_epoch)
        marker = "." if len(epochs) < 30 else ""
        axes.plot(epochs, [fmean(by_epoch[e]) for e in epochs], color=color, marker=marker, label=arm.variant)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def plot_trimap_curves(study: StudyResults) -> Figure:
    """Plot mean trimap Dice against band width."""
    figure = _create_figure()
    for axes, arm, color in _iterate_panels(
        figure, study.arms, f"Band width ({study.unit})", "Dice in the band"
    ):
        scores = [
            arm.compute_patient_means(f"trimap_dice_{width}_{study.unit}").values() for width in TRIMAP_WIDTHS
        ]
        means = [fmean(values) if values else np.nan for values in scores]
        axes.plot(TRIMAP_WIDTHS, means, color=color, marker=".", label=arm.variant)
        axes.set_xticks(TRIMAP_WIDTHS)
    return figure


def plot_organ_boxplots(study: StudyResults) -> Figure:
    """Plot the distribution of Dice over patients, per organ."""
    figure, organs = _create_figure(), study.organs
    for axes, arm, color in _iterate_panels(figure, study.arms, "", "Dice", max_columns=1):
        family = find_family(arm, study.arms)
        step = 0.8 / len(family)
        positions = np.arange(len(organs)) + (family.index(arm.variant) + 0.5) * step - 0.4
        scores = [list(arm.compute_patient_means("dice", [organ]).values()) for organ in organs]
        lines: dict[str, Any] = {
            f"{part}props": {"color": color} for part in ("box", "whisker", "cap", "median")
        }
        axes.boxplot(
            scores, positions=positions, widths=0.8 * step, showfliers=False, manage_ticks=False, **lines
        )
        points = np.repeat(positions, [len(values) for values in scores]), np.concatenate(scores)
        axes.plot(*points, ".", color=color, markersize=4, alpha=0.7, label=arm.variant)
        axes.set_xticks(range(len(organs)), [organ.replace("_", "\n") for organ in organs])
    return figure


def plot_differences(comparisons: Sequence[PairedComparison]) -> Figure:
    """Plot the paired differences, with their means and confidence intervals."""
    figure = _create_figure(0.9 + 0.35 * len(comparisons))
    axes = figure.subplots()
    axes.axvline(0, color=BASELINE_COLOR, linewidth=0.8)
    for row, comparison in enumerate(comparisons):
        axes.plot(
            comparison.differences,
            np.full(len(comparison.differences), row + 0.2),
            ".",
            color=BASELINE_COLOR,
            alpha=0.5,
        )
        axes.plot(comparison.differences.mean(), row, "o", color=VARIANT_COLORS[0])
        if comparison.interval:
            axes.plot(comparison.interval, (row, row), color=VARIANT_COLORS[0])
    axes.set_yticks(
        range(len(comparisons)),
        [f"{comparison.variant} - {comparison.baseline}" for comparison in comparisons],
    )
    axes.set(xlabel="Difference in mean Dice", ylim=(len(comparisons) - 0.4, -0.6))
    return figure


def _create_figure(height: float = ROW_HEIGHT) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def _iterate_panels(
    figure: Figure, arms: list[Arm], x_label: str, y_label: str, max_columns: int = 3
) -> Iterator[tuple[Axes, Arm, str]]:
    """Yield each arm with its family's axes and its color. Add each legend after its arms are drawn."""
    families = group_by_family(arms)
    columns = 2 if len(families) == 4 and max_columns > 1 else min(max_columns, len(families))
    rows = -(-len(families) // columns)
    figure.set_figheight(rows * ROW_HEIGHT)
    for index, members in enumerate(families, 1):
        axes = figure.add_subplot(rows, columns, index, sharey=figure.axes[0] if figure.axes else None)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(axis="y", alpha=0.25)
        variants = [arm.variant for arm in members if arm.baseline]
        for arm in members:
            yield (
                axes,
                arm,
                VARIANT_COLORS[variants.index(arm.variant) % len(VARIANT_COLORS)]
                if arm.baseline
                else BASELINE_COLOR,
            )
        if max_columns == 1:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, markerscale=2.5)
        else:
            axes.legend()


def plot_case_overlays(study: StudyResults) -> Iterator[tuple[str, Figure | None]]:
    """Yield a caption and a figure per case. If the figure is None, the caption gives the cause.

    The figures show the lowest seed of the variant with the best validation Dice, and of its baseline.
    """
    arm = select_best_arm(study.arms) or study.arms[0]
    runs = [run for a in (study.get_baseline(arm), arm) if a for run in a.by_seed[0].runs]
    run_by_case = {row["case"]: run for run in arm.by_seed[0].runs for row in run.scores}
    dice = compute_case_means((row for run in arm.by_seed[0].runs for row in run.scores), "dice")
    ranked = sorted(dice, key=dice.__getitem__)
    ranks: dict[str, str] = {}
    for rank, index in (("Worst", 0), ("Best", -1), ("Median", (len(ranked) - 1) // 2)):
        ranks.setdefault(ranked[index], rank if len(ranked) > 1 else "Only")
    for case in sorted(ranks, key=ranked.index, reverse=True):
        run = run_by_case[case]
        caption = f"{ranks[case]} case of {run.variant}, seed {run.seed}: {case}, mean Dice {dice[case]:.3f}."
        # Label ids are comparable only between runs with the same organ list.
        comparable = [other for other in runs if case in other.cases and other.organs == run.organs]
        try:
            yield caption, _plot_case(case, run, comparable)
        except InputError as error:
            yield f"{caption} No overlay: {error}", None


def _plot_case(case: str, run: StudyRun, runs: list[StudyRun]) -> Figure:
    # The messages omit paths, because the page may be shared and a path may identify a patient.
    try:
        reference = read_case(run.cases[case], run.organs)
    except (InputError, KeyError) as error:
        raise InputError(
            "its scan or labels can no longer be read from the paths in eval/cases.json."
        ) from error
    masks: dict[str, np.ndarray] = {"Reference": reference.labels}
    for compared_run in runs:
        try:
            mask = read_label_map(compared_run.directory / "eval" / "masks" / f"{case}.nii.gz")
            masks[compared_run.variant] = resample_labels(mask, reference.scan)
        except InputError as error:
            raise InputError(
                f"its mask in {compared_run.directory.name}/eval/masks is missing or unreadable."
            ) from error
    return three_planes(reference.scan, masks, run.organs, "")
