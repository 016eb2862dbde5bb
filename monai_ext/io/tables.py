"""Read and write the text files that users edit in spreadsheets: CSV tables and path lists."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError
from monai_ext.io.safe_write import write_atomically

# Matches after leading apostrophes too, so that unescaping can always remove exactly one.
FORMULA = re.compile(r"'*[\s=+\-@]")
NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
SNIFFED_LINE_COUNT = 10


def write_csv(path: str | Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write the `columns` of `rows` as UTF-8. A missing value or None becomes an empty cell.

    Text that a spreadsheet would evaluate as a formula is escaped with an apostrophe.
    """
    with (
        write_atomically(Path(path)) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, columns))
        writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)


def read_csv(path: str | Path) -> list[dict[str, str]]:
    """Read a table as rows of strings, keyed by normalized column name.

    Title rows, blank rows and surrounding whitespace are dropped. The delimiter is a comma, tab or
    semicolon. With semicolons, a decimal comma is read as a point.
    """
    return [row for _, row in read_rows(path)]


def read_rows(
    path: str | Path,
    required_columns: Sequence[str] = (),
    header_repairs: Mapping[str, Sequence[str]] | None = None,
) -> list[tuple[int, dict[str, str]]]:
    """Read a table as `read_csv` does, and return each row with its line number.

    Args:
        path: the CSV file.
        required_columns: the columns to read, all of which must exist. By default, every column is read.
        header_repairs: maps a malformed column name to the names that replace it.
    """
    lines, delimiter = _read_lines(path)
    # A title row, or Excel's "sep=;", has far fewer non-empty cells than the header row.
    cell_counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in lines[:SNIFFED_LINE_COUNT]]
    for header_index, (_, cells) in enumerate(lines):
        names = [_unescape_formula(normalize_column_name(cell)) for cell in cells]
        columns = [column for name in names for column in (header_repairs or {}).get(name, [name])]
        if set(required_columns) <= set(columns) and (
            required_columns or 2 * cell_counts[header_index] > max(cell_counts)
        ):
            break
    else:
        raise InputError(
            f"{path}: has no header with the columns {', '.join(required_columns)}. Add or correct it."
        )
    indices = {name: columns.index(name) for name in required_columns or columns if name}
    if duplicates := [name for name in indices if columns.count(name) > 1]:
        raise InputError(f"{path}: has two columns named {duplicates[0]!r}. Remove or rename one.")
    while not columns[-1]:
        columns.pop()
    rows = []
    for line_number, cells in lines[header_index + 1 :]:
        if len(cells) <= max(indices.values()) or "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"{path}: line {line_number} has {len(cells)} cells for {len(columns)} columns. "
                "Give one header row, and one cell per column in every row below it."
            )
        cells = [cell if _unescape_formula(cell) != cell else cell.strip() for cell in cells]
        if delimiter == ";":
            cells = [cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        rows.append((line_number, {name: _unescape_formula(cells[index]) for name, index in indices.items()}))
    return rows


def _read_lines(path: str | Path) -> tuple[list[tuple[int, list[str]]], str]:
    """Return the line number and cells of each non-blank line, and the delimiter."""
    try:
        with Path(path).open(newline="", encoding="utf-8-sig") as file:
            sample = list(islice(filter(str.strip, file), SNIFFED_LINE_COUNT))
            delimiter = max(",;\t", key=lambda char: sorted(line.count(char) for line in sample)[::-1])
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: is not a UTF-8 CSV file ({error}). Save it as CSV UTF-8.") from error
    if not lines:
        raise InputError(f"{path}: the table is empty. It needs a header row.")
    return lines, delimiter


def read_path_list(path: Path) -> list[Path]:
    """Read a text file with one path per line, and return the distinct absolute paths in order.

    Relative paths start at the list's directory. Blank lines, `#` comments, quotes and surrounding
    whitespace are ignored. The paths need not exist.
    """
    content = path.read_bytes()
    try:
        # `detect_encoding` recognizes UTF-8, UTF-16 and UTF-32, and surrogates preserve other file names.
        text = content.decode(json.detect_encoding(content), "surrogateescape")
        text = os.fsdecode(text.encode(errors="surrogateescape"))  # the locale may be ASCII, as under cron
    except UnicodeError as error:
        raise InputError(f"{path}: is not a text file ({error}). Save it as UTF-8.") from error
    paths: dict[Path, None] = {}
    for line_number, line in enumerate(re.split(r"\r\n|[\r\n\0]", text), 1):
        entry = line.strip()
        if "\t" in entry:
            raise InputError(f"{path}: line {line_number} has several columns. Give one path per line.")
        if not entry or (entry.startswith("#") and not (path.parent / entry).exists()):
            continue
        listed_path = _resolve_list_entry(entry, path.parent)
        if UNDECODABLE_BYTE.search(entry) and not listed_path.exists():
            raise InputError(f"{path}: line {line_number} is not UTF-8 or UTF-16. Save the list as UTF-8.")
        paths[listed_path] = None
    return list(paths)


def _resolve_list_entry(entry: str, directory: Path) -> Path:
    if not (directory / entry).exists():
        # Windows' "Copy as path" and spreadsheets add quotes, and Windows separates with backslashes.
        if quoted := re.fullmatch(r'"(.*)"', entry):
            entry = quoted[1].replace('""', '"').strip()
        entry = os.path.expanduser(entry.replace("\\", "/"))  # noqa: PTH111
    return Path(os.path.normpath(directory.absolute() / entry))


def normalize_column_name(name: str) -> str:
    """Convert a column name to snake case: " Surface Dice" gives "surface_dice"."""
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", name.strip().lower())


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str | Path) and FORMULA.match(str(value))
    return f"'{value}" if is_formula and not NEGATIVE_NUMBER.fullmatch(str(value)) else value


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
