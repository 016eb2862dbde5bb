"""Compare `score_case` with MONAI's metrics, on a 512x512x150 pair of label maps."""

import time
from pathlib import Path

import numpy as np
import torch
from monai import metrics

from benchmarks.tables import print_table
from monai_ext.datasets.schemes import read_label_ids
from monai_ext.io.labels import read_label_map
from monai_ext.metrics.cases import score_case
from monai_ext.metrics.organ import SURFACE_TOLERANCE_MM
from monai_ext.organs import PAPER_ORGANS

SLICE_COUNT = 150
# Moves every organ by a few millimeters, for a mean Dice near that of a good model.
SHIFT = (3, -2, 1)


def benchmark_metrics(data_dir: Path) -> None:
    """Time all scores of `score_case`, and MONAI's Dice, recall, precision, HD95 and surface Dice."""
    volume = read_label_map(data_dir / "btcv" / "labelsTs" / "label0030.nii.gz", orientation="LAS")
    reference = np.asfortranarray(volume.array[:, :, -SLICE_COUNT:])
    prediction = np.roll(reference, SHIFT, axis=(0, 1, 2))
    # BTCV has no duodenum, so the right kidney makes the eighth organ.
    organs = {
        name: label_id
        for name, label_id in read_label_ids("btcv").items()
        if name in (*PAPER_ORGANS, "right_kidney")
    }

    start = time.perf_counter()
    rows = score_case("pair", prediction, reference, volume.spacing, organs)
    seconds = time.perf_counter() - start
    start = time.perf_counter()
    monai_dice = _compute_monai_scores(prediction, reference, volume.spacing.tolist(), list(organs.values()))[
        0
    ]
    monai_seconds = time.perf_counter() - start

    np.testing.assert_allclose([row["dice"] for row in rows], monai_dice.flatten(), atol=1e-4)
    title = f"{len(organs)} organs, {'x'.join(map(str, reference.shape))}"
    print_table(
        ["Scoring", "Ours, s", "MONAI, s", "Ratio"], [title, seconds, monai_seconds, monai_seconds / seconds]
    )


def _compute_monai_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: list[float], ids: list[int]
) -> list[torch.Tensor]:
    # Boolean one-hot tensors, the smallest that MONAI accepts.
    maps = (torch.from_numpy(np.ascontiguousarray(labels)) for labels in (prediction, reference))
    pair = [torch.stack([labels == label_id for label_id in ids])[None] for labels in maps]
    confusion = metrics.get_confusion_matrix(*pair)
    return [
        metrics.compute_dice(*pair),
        metrics.compute_confusion_matrix_metric("recall", confusion),
        metrics.compute_confusion_matrix_metric("precision", confusion),
        metrics.compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing),
        metrics.compute_surface_dice(
            *pair, [SURFACE_TOLERANCE_MM] * len(ids), include_background=True, spacing=spacing
        ),
    ]
