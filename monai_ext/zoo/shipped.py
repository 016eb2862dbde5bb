"""The shipped weights' scores and data sources, for the model cards and the metadata."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from monai_ext.organs import ORGANS, PAPER_ORGANS

# Written by `make weights`.
SCORES_FILE = Path(__file__).parent / "templates" / "shipped_scores.json"
GRID = (128, 96, 96)
DATA_SOURCE = (
    "BTCV (Landman et al., 2015), its duodenum model-labelled, partly by OBELISK (Heinrich et al., 2019); "
    "and, from The Cancer Imaging Archive, the mostly model-labelled scans that docs/README.md lists"
)
# BTCV's raters did not label the duodenum, so neither group has it.
ORGAN_GROUPS = {"The paper's seven": PAPER_ORGANS[:-1], "The six added": ORGANS[len(PAPER_ORGANS) :]}

# By organ, on the test scans: the mean Dice under "box" and "native", and the median "volume_ratio".
type Scores = Mapping[str, Mapping[str, float]]


def read_shipped_scores() -> dict[str, Scores]:
    """Read the scores by bundle name. A bundle without scores has no weights."""
    return json.loads(SCORES_FILE.read_bytes())


def build_metadata_fields(scores: Scores) -> dict[str, Any]:
    return {
        "trained_organs": list(ORGANS),
        "data_source": DATA_SOURCE,
        "eval_metrics": {"mean_dice": round(fmean(scores["box"].values()), 3)},
    }


def format_mean_dice(scores: Scores, organs: Sequence[str]) -> list[str]:
    """Format the mean Dice of `organs` inside Gibson's box and on the whole scan."""
    return [f"{fmean(scores[protocol][organ] for organ in organs):.3f}" for protocol in ("box", "native")]


def format_score_rows(scores: Scores) -> str:
    """Format the rows of a Markdown table: each organ's Dice and volume bias, and each group's mean Dice."""
    rows, ratios = [], scores["volume_ratio"]
    for title, organs in ORGAN_GROUPS.items():
        for organ in organs:
            bias = f"{round(100 * (ratios[organ] - 1)):+d}%"
            rows.append([organ.replace("_", " ").capitalize(), *format_mean_dice(scores, [organ]), bias])
        rows.append([f"**{title}**", *format_mean_dice(scores, organs), ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
