"""The report's tables, and their rendering as HTML, LaTeX, Markdown and CSV."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from monai_ext.io.tables import write_csv
from monai_ext.metrics.files import count_detection_errors
from monai_ext.metrics.organ import TRIMAP_WIDTHS
from monai_ext.report.analysis import (
    ALPHA,
    UNDERPOWERED_VERDICT,
    PairedComparison,
    StudyResults,
    compute_min_patients,
    find_family,
)
from monai_ext.runs.study_runs import Arm, StudyRun

_LATEX_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " ", "\r": " "}
    # At the start of a row, LaTeX would parse these as part of the preceding line break.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
_MARKDOWN_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "\\`*[]<>|&$~"} | {"\n": " ", "\r": " "}
)
MEAN_SD_CAPTION = (
    "Mean ± SD over patients, seeds averaged first. Bold is the best of a baseline and its variants."
)


@dataclass(frozen=True)
class Number:
    """A numeric cell with a format `spec` and an optional standard deviation. CSV output ignores `spec`."""

    value: float
    spec: str = ".3f"
    sd: float | None = None
    bold: bool = False

    def __str__(self) -> str:
        return f"{self.value:{self.spec}}" + ("" if self.sd is None else f" ± {self.sd:{self.spec}}")


type Cell = str | Number | None
type TableRow = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    """A table whose files have the stem `name`. All rows have the same keys, the column headings."""

    name: str
    title: str
    caption: str
    rows: list[dict[str, Cell]]

    def to_html(self) -> str:
        css_classes = {column: "number" if self._is_numeric(column) else "text" for column in self.rows[0]}
        head = "".join(
            f'<th class="{css_class}">{escape(column)}</th>' for column, css_class in css_classes.items()
        )
        body = "".join(
            "<tr>"
            + "".join(
                f'<td class="{css_classes[k]}">{_apply_bold(c, escape(_format_cell(c)), "<b>", "</b>")}</td>'
                for k, c in row.items()
            )
            + "</tr>\n"
            for row in self.rows
        )
        return (
            f'<h3 id="{self.name}">{escape(self.title)}</h3>\n<p class="caption">{escape(self.caption)}</p>\n'
            f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>'
        )

    def to_latex(self) -> str:
        """Render a `table*` environment, which requires the booktabs and adjustbox packages."""
        alignment = "".join("r" if self._is_numeric(column) else "l" for column in self.rows[0])
        head = [column.translate(_LATEX_ESCAPES) for column in self.rows[0]]
        body = [
            [_apply_bold(c, _format_cell(c).translate(_LATEX_ESCAPES), r"\textbf{", "}") for c in r.values()]
            for r in self.rows
        ]
        first, *rest = (" & ".join(cells) + r" \\" for cells in (head, *body))
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{self.title.translate(_LATEX_ESCAPES)}. {self.caption.translate(_LATEX_ESCAPES)}}}",
            rf"\label{{tab:{self.name}}}",
            r"\begin{adjustbox}{max width=\textwidth}",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", first, r"\midrule", *rest, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table*}"),
        ]
        return "\n".join(lines) + "\n"

    def to_markdown(self) -> str:
        head = [_escape_markdown(column) for column in self.rows[0]]
        rule = ["--:" if self._is_numeric(column) else "---" for column in self.rows[0]]
        body = [
            [_apply_bold(c, _escape_markdown(_format_cell(c)), "**", "**") for c in row.values()]
            for row in self.rows
        ]
        lines = [f"| {' | '.join(cells)} |" for cells in (head, rule, *body)]
        return "\n".join(
            [f"**{_escape_markdown(self.title)}.** {_escape_markdown(self.caption)}", "", *lines, ""]
        )

    def write_csv(self, path: Path) -> None:
        """Write numeric cells as plain numbers, with each standard deviation in a separate column."""
        sd_columns = {
            k for row in self.rows for k, c in row.items() if isinstance(c, Number) and c.sd is not None
        }
        csv_rows = []
        for row in self.rows:
            cells: dict[str, str | float | None] = {}
            for column, cell in row.items():
                cells[column] = _round_significant(cell.value) if isinstance(cell, Number) else cell
                if column in sd_columns:
                    cells[f"{column} SD"] = _round_significant(cell.sd) if isinstance(cell, Number) else None
            csv_rows.append(cells)
        write_csv(path, csv_rows, list(csv_rows[0]))

    def _is_numeric(self, column: str) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)


def _format_cell(cell: Cell) -> str:
    return "-" if cell is None else str(cell)


def _escape_markdown(text: str) -> str:
    # An underscore within a word, as in unet_tsd, needs no escaping.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", text.translate(_MARKDOWN_ESCAPES))


def _apply_bold(cell: Cell, text: str, start_bold: str, end_bold: str) -> str:
    return f"{start_bold}{text}{end_bold}" if isinstance(cell, Number) and cell.bold else text


def _round_significant(value: float | None) -> float | None:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def build_design_table(study: StudyResults, record: dict[str, Any]) -> Table:
    """Tabulate the data and settings. `record` is study.json; its paths are reduced to their file names."""
    values = {"Data": Path(record["dataset_dir"]).name} if "dataset_dir" in record else {}
    values["Split"] = (
        f"{study.fold_count}-fold cross-validation by patient" if study.fold_count else "one, by patient"
    )
    values |= {name: record[name] for name in ("preset", "recipe") if name in record}
    for name, value in record.get("settings", {}).items():
        values[name] = Path(value).name if isinstance(value, str) else str(value)
    for name in dict.fromkeys(name for run in study.runs for name in run.recipe):
        values[name] = "; ".join(sorted({run.recipe[name] for run in study.runs if name in run.recipe}))
    rows: list[TableRow] = [{"Setting": name, "Value": value} for name, value in values.items()]
    caption = "Where runs differ, all values are given. Each run's configs/train.json has the other settings."
    return Table("design", "Data and settings", caption, rows)


def build_overall_table(study: StudyResults) -> Table:
    """Tabulate the scores over all organs, as in Table 1 of the 3D paper."""
    unit = study.unit
    columns = {
        "Dice": "dice",
        f"Avg HD ({unit})": f"avg_hausdorff_{unit}",
        "Recall": "recall",
        "Precision": "precision",
        f"HD95 ({unit})": f"hd95_{unit}",
        "Surface Dice": "surface_dice",
    }
    rows = _build_score_rows(study, {heading: (column, None) for heading, column in columns.items()})
    for row, arm in zip(rows, study.arms, strict=True):
        missed, invented = count_detection_errors(score for run in arm.runs for score in run.scores)
        by_seed = [fmean(seed.compute_patient_means("dice").values()) for seed in arm.by_seed]
        row |= {
            "Patients": _build_count_cell(len(arm.compute_patient_means("dice"))),
            "Seeds": _build_count_cell(len(by_seed)),
            "Seed SD": Number(stdev(by_seed)) if len(by_seed) > 1 else None,
            "Missed": _build_count_cell(missed),
            "Invented": _build_count_cell(invented),
        }
    caption = (
        f"{MEAN_SD_CAPTION} Seed SD is that of the mean Dice between seeds. Missed (false negative) "
        "and invented (false positive) organs are counted over all seeds; each scores 0, "
        "with the diagonal of the field of view as its distance."
    )
    return Table("overall", "Test scores over all organs", caption, rows)


def build_cost_table(study: StudyResults) -> Table:
    """Tabulate parameter counts and times, as in Table 2 of the 3D paper."""
    rows: list[TableRow] = []
    for arm in study.arms:
        parameters, baseline = arm.evaluated[0].parameters or 0, study.get_baseline(arm)
        added = parameters - (baseline.evaluated[0].parameters or 0) if baseline else None
        minutes = (run.train_seconds / 60 for run in arm.evaluated if run.train_seconds is not None)
        rows.append(
            {
                "Variant": arm.variant,
                "Parameters": _build_count_cell(parameters),
                "Over baseline": None if added is None else Number(added, "+,d"),
                "Seconds per case": _summarize_values((run.seconds_per_case for run in arm.evaluated), ".2f"),
                "Training minutes": _summarize_values(minutes, ".1f"),
            }
        )
    caption = "Times are mean ± SD over seeds, on the hardware that each run used."
    return Table("cost", "Parameters and time", caption, rows)


def build_organ_table(study: StudyResults, name: str, title: str, column: str) -> Table:
    """Tabulate the score `column` per organ, as in Tables 3 and 4 of the 3D paper."""
    return Table(
        name,
        title,
        MEAN_SD_CAPTION,
        _build_score_rows(study, {organ: (column, [organ]) for organ in study.organs}),
    )


def build_trimap_table(study: StudyResults) -> Table:
    """Tabulate trimap Dice per band width, as in Figure 13 of the 3D paper."""
    columns = {f"{w} {study.unit}": (f"trimap_dice_{w}_{study.unit}", None) for w in TRIMAP_WIDTHS}
    caption = f"Dice within that distance of the reference boundary. {MEAN_SD_CAPTION}"
    return Table("trimap", "Dice by trimap width", caption, _build_score_rows(study, columns))


def build_difference_table(name: str, title: str, comparisons: Sequence[PairedComparison]) -> Table:
    """Tabulate one family of paired tests."""
    rows: list[TableRow] = []
    for comparison in comparisons:
        low, high = (
            [Number(end, "+.3f") for end in comparison.interval] if comparison.interval else [None, None]
        )
        rows.append(
            {
                "Variant": comparison.variant,
                "Baseline": comparison.baseline,
                **({"Organ": comparison.organ} if comparison.organ else {}),
                "Patients": _build_count_cell(len(comparison.differences)),
                "Difference": Number(float(comparison.differences.mean()), "+.3f"),
                "95% CI from": low,
                "95% CI to": high,
                "p": Number(comparison.p, ".3g"),
                "p (Holm)": Number(comparison.p_holm, ".3g"),
                "Verdict": comparison.verdict,
            }
        )
    caption = (
        "Variant minus baseline, paired by patient, seeds averaged first. The interval is Student's, "
        "for the mean, and is not corrected. p is from the two-sided Wilcoxon signed-rank test; the verdict "
        f"uses it at {ALPHA} after Holm's correction for the rows of this table ({len(rows)})."
    )
    if any(comparison.verdict == UNDERPOWERED_VERDICT for comparison in comparisons):
        caption += f" It takes at least {compute_min_patients(len(rows))} patients to reach that level."
    return Table(name, title, caption, rows)


def build_validation_table(study: StudyResults) -> Table:
    """Tabulate the hyperparameter search, as in Tables S1 and S2 of the 3D paper."""
    rows: list[TableRow] = []
    for arm in study.candidates:
        chosen = any(run is arm.runs[0] for other in study.selected for run in other.runs)
        dice = _summarize_values(arm.validation_dice)
        rows.append(
            {
                "Variant": arm.variant,
                **_build_fold_cell(study, arm.runs[0]),
                "Settings": _format_settings(arm.settings),
                "Runs": _build_count_cell(len(arm.runs)),
                "Validated": _build_count_cell(len(arm.validation_dice)),
                "Validation Dice": replace(dice, bold=chosen) if dice else None,
                "Chosen": "yes" if chosen else "no",
            }
        )
    caption = (
        "The validation Dice of the weights that each run kept, as mean ± SD over seeds. Each variant is "
        f"reported with the settings that are best here{', fold by fold' if study.fold_count else ''}. "
        "Test scores are not used for the selection."
    )
    return Table("validation", "Validation Dice of all candidates", caption, rows)


def build_runs_table(study: StudyResults) -> Table:
    """Tabulate the state of every run."""
    rows: list[TableRow] = [
        {
            "Run": run.directory.name,
            "Variant": run.variant or None,
            "Settings": _format_settings(run.settings) if run.variant else None,
            **_build_fold_cell(study, run),
            "Seed": None if run.seed is None else Number(run.seed, "d"),
            "Validation Dice": _summarize_values([run.val_dice]),
            "State": run.state,
        }
        for run in sorted(study.runs, key=lambda run: bool(run.scores))
    ]
    return Table("runs", "All runs", "Runs without test scores are listed first.", rows)


def _build_score_rows(study: StudyResults, columns: dict[str, tuple[str, Any]]) -> list[TableRow]:
    """Build one row per arm. `columns` maps each heading to a score and the organs to average over."""
    rows: list[TableRow] = [{"Variant": arm.variant} for arm in study.arms]
    for heading, (column, organs) in columns.items():
        is_distance = column.startswith(("avg_hausdorff", "hd95"))
        cells = [
            _summarize_values(
                a.compute_patient_means(column, organs).values(), ".2f" if is_distance else ".3f"
            )
            for a in study.arms
        ]
        for row, cell in zip(rows, _mark_best(study.arms, cells, min if is_distance else max), strict=True):
            row[heading] = cell
    return rows


def _mark_best(
    arms: list[Arm], cells: list[Number | None], best: Callable[[list[float]], float]
) -> list[Cell]:
    marked: list[Cell] = []
    for arm, cell in zip(arms, cells, strict=True):
        family = find_family(arm, arms)
        family_values = [
            c.value for other, c in zip(arms, cells, strict=True) if c and other.variant in family
        ]
        marked.append(
            replace(cell, bold=len(set(family_values)) > 1 and cell.value == best(family_values))
            if cell
            else None
        )
    return marked


def _summarize_values(values: Iterable[float | None], spec: str = ".3f") -> Number | None:
    defined = [value for value in values if value is not None]
    return Number(fmean(defined), spec, stdev(defined) if len(defined) > 1 else None) if defined else None


def _build_fold_cell(study: StudyResults, run: StudyRun) -> TableRow:
    return {"Fold": None if run.fold is None else Number(run.fold, "d")} if study.fold_count else {}


def _build_count_cell(number: int) -> Number:
    return Number(number, ",d")


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(settings.items())) or "the study's"
