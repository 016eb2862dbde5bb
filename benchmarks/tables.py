"""Markdown tables for the docs."""

from collections.abc import Sequence


def print_table(header: Sequence[object], *rows: Sequence[object]) -> None:
    """Print a Markdown table, with floats to three significant digits."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)
