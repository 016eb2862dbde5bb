"""Assembly of the report's HTML page and table files."""

import base64
import io
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import OverwriteGuard
from monai_ext.report import figures, tables
from monai_ext.report.analysis import (
    UNDERPOWERED_VERDICT,
    PairedComparison,
    StudyResults,
    compare_variants,
    compute_min_patients,
    read_study_results,
)
from monai_ext.report.tables import Table

logger = logging.getLogger(__name__)

PROTOCOL_DESCRIPTIONS = {
    "native": "on each scan's full voxel grid, in mm",
    "box": "inside each scan's specified ROI, on its native grid, in mm",
    "paper": "inside each scan's specified ROI, resampled to 144 voxels per axis, in those voxels",
}
CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; max-width: 76rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
h3 { margin: 1.5rem 0 0 }
.caption, figcaption { color: #57606a; font-size: 13px; margin: .2rem 0 .5rem; max-width: 60rem }
.warning { background: #fff8c5; border-left: 4px solid #bf8700; padding: .4rem .8rem; margin: .4rem 0 }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid }
th, td { padding: .2rem .55rem; text-align: left }
tbody tr:nth-child(even) { background: #f3f5f7 }
.number { text-align: right }
td.number { white-space: nowrap }
figure { margin: 1.2rem 0 }
img { max-width: 100% }
"""


def write_report(study_dir: str | Path) -> Path:
    """Write `report/index.html` and the table files in `study_dir`, and return the path of the page.

    Args:
        study_dir: directory of a study, which may be unfinished.
    """
    study_dir = Path(study_dir).expanduser().resolve()
    study = read_study_results(study_dir)
    record = read_json_object(study_dir / "study.json") if (study_dir / "study.json").exists() else {}
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        parts = [part for part in _build_sections(study, record) if not isinstance(part, Table) or part.rows]
    title = escape(f"Study: {study_dir.name}")
    body = "\n".join(part.to_html() if isinstance(part, Table) else part for part in parts)
    page = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{CSS}</style>\n<h1>{title}</h1>\n{body}\n</html>\n"
    )
    writers: dict[str, Callable[[Path], None]] = {}
    for part in parts:
        if isinstance(part, Table):
            # Exported tables are used without the page, so they repeat its phantom warning.
            standalone = replace(part, caption=f"{study.phantom_notice} {part.caption}".strip())
            writers[f"{part.name}.csv"] = part.write_csv
            writers[f"{part.name}.tex"] = partial(_write_text, standalone.to_latex())
            writers[f"{part.name}.md"] = partial(_write_text, standalone.to_markdown())
    writers["index.html"] = partial(_write_text, page)
    output_files = OverwriteGuard(study_dir / "report")
    for note in output_files.back_up(output_files.directory / name for name in writers):
        logger.warning(note)
    for name, write in writers.items():
        with output_files.writing(output_files.directory / name) as path:
            write(path)
    return output_files.directory / "index.html"


def _build_sections(study: StudyResults, record: dict[str, Any]) -> Iterator[str | Table]:
    comparisons = compare_variants(study, "dice")
    yield from (f'<p class="warning">{escape(line)}</p>' for line in study.list_warnings())
    if study.arms:
        yield from _build_summary(study, comparisons)
        yield from _build_score_section(study)
        yield from _build_difference_section(study, comparisons)
        yield "<h2>Cases</h2>"
        for caption, figure in figures.plot_case_overlays(study):
            yield _embed_figure(figure, caption, "jpeg") if figure else f"<p>{escape(caption)}</p>"
    yield "<h2>Training and validation</h2>"
    yield tables.build_design_table(study, record)
    if curves := figures.plot_validation_curves(study):
        yield _embed_figure(
            curves, "Validation Dice with the chosen settings: each seed faintly, and their mean."
        )
    yield tables.build_validation_table(study)
    yield tables.build_runs_table(study)


def _build_summary(study: StudyResults, comparisons: list[PairedComparison]) -> Iterator[str]:
    patients = len({patient for arm in study.arms for patient in arm.compute_patient_means("dice")})
    folds = f", each in one of {study.fold_count} folds" if study.fold_count else ""
    protocol = escape(PROTOCOL_DESCRIPTIONS.get(study.protocol, study.protocol))
    yield f"<p>Test patients: {patients}{folds}. Scored {protocol}.</p>"
    if any(comparison.verdict == UNDERPOWERED_VERDICT for comparison in comparisons):
        yield (
            '<p class="warning">There are too few test patients to tell a variant from its baseline. '
            f"The corrected test needs at least {compute_min_patients(len(comparisons))} patients.</p>"
        )
    lines = []
    for comparison in comparisons:
        interval = (
            f" (95% CI {comparison.interval[0]:+.3f} to {comparison.interval[1]:+.3f})"
            if comparison.interval
            else ""
        )
        lines.append(
            f"<li>{escape(comparison.variant)} against {escape(comparison.baseline)}: mean Dice "
            f"{comparison.differences.mean():+.3f}{interval}, <b>{comparison.verdict}</b>.</li>"
        )
    if lines:
        yield f"<ul>{''.join(lines)}</ul>"
        yield (
            '<p class="caption">Intervals and tests cover the variation between patients, '
            "for the networks as trained. They exclude the variation between seeds: "
            "compare each difference with the seed SD below.</p>"
        )


def _build_score_section(study: StudyResults) -> Iterator[str | Table]:
    yield "<h2>Test scores</h2>"
    yield tables.build_overall_table(study)
    yield tables.build_cost_table(study)
    yield tables.build_organ_table(study, "organ_dice", "Dice by organ", "dice")
    title = f"Average Hausdorff distance by organ ({study.unit})"
    yield tables.build_organ_table(study, "organ_avg_hausdorff", title, f"avg_hausdorff_{study.unit}")
    yield _embed_figure(
        figures.plot_organ_boxplots(study),
        "Dice by organ. A dot is a patient; a box spans the interquartile range.",
    )
    yield tables.build_trimap_table(study)
    yield _embed_figure(
        figures.plot_trimap_curves(study), "Mean Dice near the reference boundary, by band width."
    )


def _build_difference_section(
    study: StudyResults, comparisons: list[PairedComparison]
) -> Iterator[str | Table]:
    if not comparisons:
        return
    yield "<h2>Differences from the baseline</h2>"
    yield "<p>Mean Dice is the primary outcome. The other two tables are exploratory.</p>"
    yield tables.build_difference_table("difference_dice", "Difference in mean Dice", comparisons)
    caption = "The mean difference with its 95% confidence interval. A gray dot is a patient."
    yield _embed_figure(figures.plot_differences(comparisons), caption)
    title = f"Difference in average Hausdorff distance ({study.unit}; lower is better)"
    yield tables.build_difference_table(
        "difference_avg_hausdorff", title, compare_variants(study, f"avg_hausdorff_{study.unit}")
    )
    by_organ = compare_variants(study, "dice", study.organs)
    yield tables.build_difference_table("difference_organ_dice", "Difference in Dice by organ", by_organ)


def _embed_figure(figure: Figure, caption: str, image_format: str = "svg") -> str:
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format=image_format, dpi=100, metadata={"Date": None} if image_format == "svg" else None
    )
    media_type = "image/svg+xml" if image_format == "svg" else f"image/{image_format}"
    source = f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    text = escape(caption)
    return f'<figure><figcaption>{text}</figcaption><img alt="{text}" src="{source}"></figure>'


def _write_text(text: str, path: Path) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
