"""The score file format: one CSV row per case and organ. A release may add a column, but not redefine one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from monai_ext.datasets.schemes import KNOWN_ORGANS
from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv, write_csv
from monai_ext.metrics.cases import ScoreRow
from monai_ext.metrics.organ import get_length_columns
from monai_ext.organs import normalize_organ_name

REQUIRED_COLUMNS = (
    *("case", "organ", "dice", "recall", "precision"),
    *("avg_hausdorff_mm", "hd95_mm", "surface_dice"),
)
VOLUME_COLUMNS = ("reference_ml", "prediction_ml", "volume_error_ml")
COLUMNS = (*REQUIRED_COLUMNS, "status", "protocol", *VOLUME_COLUMNS, *get_length_columns("mm")[2:])
PAPER_COLUMNS = (*COLUMNS, *get_length_columns("voxels"))
NUMERIC_COLUMNS = frozenset(PAPER_COLUMNS) - {"case", "organ", "status", "protocol"}


def write_scores(path: str | Path, rows: Sequence[ScoreRow]) -> None:
    """Write the rows that `score_case` returns. An undefined score becomes an empty cell."""
    rounded = ({k: round(v, 6) if isinstance(v, float) else v for k, v in row.items()} for row in rows)
    write_csv(path, rounded, PAPER_COLUMNS if _uses_paper_protocol(rows) else COLUMNS)


def read_scores(path: str | Path) -> list[ScoreRow]:
    """Read a score file. Scores are floats, or None where undefined."""
    rows = read_csv(path)
    if missing := [name for name in REQUIRED_COLUMNS if rows and name not in rows[0]]:
        raise InputError(f"{path}: has no column {missing[0]!r}. Create it with `python -m monai_ext score`.")
    if not all(row["case"] and row["organ"] for row in rows):
        raise InputError(f"{path}: a row has an empty 'case' or 'organ'. Remove any row of totals.")
    return [{column: _parse_cell(column, cell, path) for column, cell in row.items()} for row in rows]


def parse_number(cell: str, path: str | Path) -> float | None:
    """Parse a cell of the table at `path` as a finite float. Return None if it is empty or R's NA."""
    if cell.strip().upper() in ("", "NA", "N/A"):
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(cell)):
            return number
    raise InputError(f"{path}: {cell!r} is not a finite number. Correct that cell.")


def compute_case_means(rows: Iterable[ScoreRow], column: str) -> dict[str, float]:
    """Compute the mean of `column` per case, omitting cases in which it is always undefined."""
    scores_by_case = defaultdict(list)
    for row in rows:
        if row.get(column) is not None:
            scores_by_case[row["case"]].append(row[column])
    return {case: fmean(scores) for case, scores in scores_by_case.items()}


def count_detection_errors(rows: Iterable[ScoreRow]) -> tuple[int, int]:
    """Count the false negative organs and the false positive organs."""
    statuses = [row.get("status") for row in rows]
    return statuses.count("missed") + statuses.count("no_prediction"), statuses.count("invented")


def summarise(rows: Sequence[ScoreRow]) -> str:
    """Format the means over cases as a text table, with one line per organ and one for all organs.

    Args:
        rows: one row per case and organ, as `score_case` returns them.
    """
    unit = "voxels" if _uses_paper_protocol(rows) else "mm"
    headings = {
        "dice": "Dice",
        "surface_dice": "surface Dice",
        f"avg_hausdorff_{unit}": f"avg HD {unit}",
        f"hd95_{unit}": f"HD95 {unit}",
    }
    organs = dict.fromkeys(row["organ"] for row in rows)
    groups = [(organ, [row for row in rows if row["organ"] == organ]) for organ in organs]
    table = [["organ", "cases", *headings.values(), "missed", "invented"]]
    for name, group in [*groups, ("mean", list(rows))]:
        means = [compute_case_means(group, column).values() for column in headings]
        cells = [f"{fmean(values):.3f}" if values else "-" for values in means]
        table.append([name, str(len(means[0])), *cells, *map(str, count_detection_errors(group))])
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ([name.ljust(name_width), *map(str.rjust, cells, widths)] for name, *cells in table)
    return "\n".join(map("  ".join, lines))


def _parse_cell(column: str, cell: str, path: str | Path) -> str | float | None:
    if column in NUMERIC_COLUMNS:
        return parse_number(cell, path)
    if column == "organ" and normalize_organ_name(cell) in KNOWN_ORGANS:
        return normalize_organ_name(cell)
    return cell.lower() if column in ("organ", "status", "protocol") else cell


def _uses_paper_protocol(rows: Sequence[ScoreRow]) -> bool:
    return any(row.get("protocol") == "paper" for row in rows)
