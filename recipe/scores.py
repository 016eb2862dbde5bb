"""A bundle's scores on BTCV's three test scans, recorded for its model card and metadata."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from monai_ext.scoring import score_files
from monai_ext.workflows.segment import segment_files
from monai_ext.zoo.shipped import SCORES_FILE, Scores, read_shipped_scores


def score_bundle(name: str, btcv_dir: Path) -> Scores:
    """Return each organ's mean Dice by protocol, and its median volume ratio on the whole scan."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as directory:
        segment_files(btcv_dir / "imagesTs", mask_dir := Path(directory, "masks"), name)
        for protocol in ("box", "native"):
            table = Path(directory, f"{protocol}.csv")
            for row in score_files(mask_dir, btcv_dir / "labelsTs", table, protocol=protocol).rows:
                values[protocol][row["organ"]].append(row["dice"])
                if protocol == "native":
                    values["volume_ratio"][row["organ"]].append(row["prediction_ml"] / row["reference_ml"])
    return {
        kind: {
            organ: round((median if kind == "volume_ratio" else fmean)(v), 4) for organ, v in organs.items()
        }
        for kind, organs in values.items()
    }


def record_scores(scores: dict[str, Scores]) -> None:
    """Replace the recorded scores of the bundles in `scores`."""
    recorded = read_shipped_scores() | scores
    SCORES_FILE.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n", encoding="utf-8")
