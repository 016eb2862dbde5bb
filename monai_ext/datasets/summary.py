"""The outputs of `check`: a dataset's statistics, errors and contact sheets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from monai_ext.datasets.cases import LabeledScan, format_case_error, read_case
from monai_ext.datasets.checks import CheckedCase, DataCheck
from monai_ext.datasets.discovery import DatasetSplits
from monai_ext.datasets.schemes import describe_unselected_labels
from monai_ext.datasets.splits import SPLITS
from monai_ext.errors import InputError
from monai_ext.io.safe_write import OverwriteGuard
from monai_ext.io.tables import write_csv
from monai_ext.io.volume import format_size
from monai_ext.pictures import create_figure, draw_views, get_plot_color, save_figure

SHEET_COLUMNS = 3
CASES_PER_SHEET = 18
MAX_PRINTED_MESSAGES = 10
FINDINGS_COLUMNS = ("kind", "finding")


@dataclass
class DatasetSummary:
    """`rows` has the cases.csv row of each readable case; `notes` reports files that were backed up."""

    dataset: DatasetSplits
    organs: Sequence[str]
    rows: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def get_volumes_ml(self, organ: str) -> list[float]:
        """Return the organ's volume in each case that annotates it: 0 if the patient lacks it."""
        return [row[f"{organ}_ml"] for row in self.rows if row[f"{organ}_ml"] is not None]

    def compute_occupancy(self) -> dict[str, float]:
        """Return each annotated organ's mean volume as a percentage of their sum."""
        means = {organ: float(np.mean(ml)) for organ in self.organs if (ml := self.get_volumes_ml(organ))}
        return {organ: 100 * mean / (sum(means.values()) or 1) for organ, mean in means.items()}

    def format_text(self) -> str:
        """Format the case counts, spacings and organ volumes, then the skipped files and the warnings."""
        counts = ", ".join(f"{len(getattr(self.dataset, split))} {split}" for split in SPLITS)
        lines = [f"Layout: {self.dataset.layout}" + " (generated phantoms)" * self.dataset.synthetic]
        lines.append(f"Cases: {counts}; {sum(row['has_box'] for row in self.rows)} with a given box")
        if self.rows:
            spacings = np.array([[row[f"spacing_{axis}_mm"] for axis in "ijk"] for row in self.rows])
            low, median, high = map(format_size, np.percentile(spacings, (0, 50, 100), axis=0).round(2))
            lines.append(f"Spacing in mm: median {median}, from {low} to {high}")
            width = max(map(len, ["organ", *self.organs]))
            lines += ["", f"{'organ':{width}}  found in  mean ml  occupancy"]
            occupancy = self.compute_occupancy()
            for organ in self.organs:
                if ml := self.get_volumes_ml(organ):
                    ratio = f"{np.count_nonzero(ml)}/{len(ml)}"
                    lines.append(f"{organ:{width}}  {ratio:>8}  {np.mean(ml):7.1f}  {occupancy[organ]:8.1f}%")
                else:
                    lines.append(f"{organ:{width}}  not annotated")
        for heading, messages in (("Left out", self.dataset.skipped), ("Warnings", self.warnings)):
            if messages:
                lines += ["", f"{heading} ({len(messages)}):", *messages[:MAX_PRINTED_MESSAGES]]
                lines += ["... the rest are in findings.csv"] * (len(messages) > MAX_PRINTED_MESSAGES)
        return "\n".join(lines + self.notes)


def summarize_dataset(dataset: DatasetSplits, organs: Sequence[str], output_dir: Path) -> DatasetSummary:
    """Write cases.csv, findings.csv, occupancy.png and the contact sheets, reading one case at a time."""
    items = [*dataset.training, *dataset.validation, *dataset.test]
    dataset = replace(dataset, skipped=describe_unselected_labels(items, organs) + dataset.skipped)
    pages = list(batched(items, CASES_PER_SHEET))
    sheet_paths = [output_dir / f"contact_sheet_{page + 1:03d}.png" for page in range(len(pages))]
    guard = OverwriteGuard(output_dir)
    summary = DatasetSummary(dataset, organs, notes=_prepare_output_dir(guard, output_dir, sheet_paths))
    checked_cases, errors = [], list(dataset.errors)
    with tqdm(total=len(items), unit="case", disable=None, leave=False) as progress:
        for page, batch in enumerate(pages):
            row_count, start = math.ceil(len(batch) / SHEET_COLUMNS), page * CASES_PER_SHEET
            sheet = create_figure(
                f"Cases {start + 1} to {start + len(batch)}", 16, 2.8 * row_count + 1, organs
            )
            cells = iter(sheet.add_gridspec(row_count, 2 * SHEET_COLUMNS))
            for item in batch:
                panels = {plane: sheet.add_subplot(next(cells)) for plane in ("axial", "coronal")}
                panels["axial"].set_title(f"{item['name']} ({item['split']})", fontsize=9, parse_math=False)
                try:
                    case = read_case(item, organs)
                except InputError as error:
                    errors.append(format_case_error(item, error))
                    panels["axial"].text(0.5, 0.5, "cannot be used", color="red", ha="center")
                else:
                    checked_cases.append(CheckedCase.from_case(item, case, organs))
                    summary.rows.append(_build_case_row(item, case, organs))
                    draw_views(panels, case.scan, case.labels, organs)
                for axes in panels.values():
                    axes.set_axis_off()
                progress.update()
            with guard.writing(sheet_paths[page]) as temporary_path:
                save_figure(sheet, temporary_path)
    check = DataCheck(checked_cases, errors)
    summary.errors, summary.warnings = check.errors, check.warnings
    kinds = {"problem": check.errors, "doubt": check.warnings, "left out": dataset.skipped}
    findings = [{"kind": kind, "finding": text} for kind, messages in kinds.items() for text in messages]
    with guard.writing(output_dir / "cases.csv") as temporary_path:
        write_csv(temporary_path, summary.rows, list(summary.rows[0]) if summary.rows else ["case"])
    with guard.writing(output_dir / "findings.csv") as temporary_path:
        write_csv(temporary_path, findings, FINDINGS_COLUMNS)
    with guard.writing(output_dir / "occupancy.png") as temporary_path:
        _plot_occupancy(summary.compute_occupancy(), temporary_path)
    return summary


def _prepare_output_dir(guard: OverwriteGuard, output_dir: Path, sheet_paths: list[Path]) -> list[str]:
    """Back up edited outputs of a previous check. In any other directory, existing files raise InputError."""
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{output_dir}: cannot be created ({error.strerror}). Give another --output_dir."
        ) from error
    findings_path, header = output_dir / "findings.csv", ",".join(FINDINGS_COLUMNS).encode()
    paths = [findings_path, output_dir / "cases.csv", output_dir / "occupancy.png", *sheet_paths]
    is_previous_output = findings_path.is_file() and findings_path.read_bytes().startswith(header)
    notes = guard.back_up(paths) if is_previous_output else []
    guard.check(paths)
    guard.remove(output_dir.glob("contact_sheet_[0-9][0-9][0-9].png"))
    return notes


def _build_case_row(item: dict[str, Any], case: LabeledScan, organs: Sequence[str]) -> dict[str, Any]:
    voxel_counts = np.bincount(case.labels[case.labels > 0], minlength=len(organs) + 1)[1:]
    volumes_ml = voxel_counts * abs(np.linalg.det(case.scan.affine)) / 1000
    row = {"case": item["name"], "split": item["split"], "shape": format_size(case.labels.shape)}
    for axis, spacing_mm in zip("ijk", case.scan.spacing, strict=True):
        row[f"spacing_{axis}_mm"] = round(float(spacing_mm), 4)
    row["has_box"] = case.box is not None
    for organ, volume_ml, is_annotated in zip(organs, volumes_ml, case.annotated, strict=True):
        row[f"{organ}_ml"] = round(float(volume_ml), 3) if is_annotated else None
    return row


def _plot_occupancy(occupancy: dict[str, float], path: Path) -> None:
    figure = create_figure("Organ occupancy", 7, 1.4 + 0.35 * len(occupancy), organs=())
    axes, positions = figure.subplots(), range(len(occupancy))
    bars = axes.barh(
        positions, list(occupancy.values()), color=[get_plot_color(organ) for organ in occupancy]
    )
    axes.bar_label(bars, fmt="%.1f%%", padding=3)
    axes.set_yticks(positions, [organ.replace("_", " ") for organ in occupancy], parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Fraction of the labelled volume (%)")
    save_figure(figure, path)
