"""Compare the masks of lower precisions with those of float32. BTCV's test scans are not used.

MONAI_EXT_DATA=DATA python -m benchmarks.precisions [BUNDLE [PRECISION...]]
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.tables import print_table
from monai_ext import Segmenter
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from monai_ext.metrics.organ import compute_dice
from monai_ext.metrics.sources import align_labels, open_mask_source
from monai_ext.organs import ORGANS

EXTERNAL_CASES = {
    "abdomen_3mm/ct.nii.gz": "abdomen_3mm/labels.nii.gz",
    "dicom_jpeg2000/series": "dicom_jpeg2000/labels.nii.gz",
    "spine_fov/ct.nii.gz": "spine_fov/segmentations",
}


class LabeledCase(NamedTuple):
    scan: Volume
    labels: np.ndarray
    annotated: list[str]


def read_case(image: Path, labels: Path, scheme: str) -> LabeledCase:
    scan, source = read_scan(image), open_mask_source(labels, scheme, None, "")
    annotated = [organ for organ in ORGANS if organ in source.scheme.ids]
    return LabeledCase(scan, align_labels(source.read(ORGANS), scan, labels), annotated)


def iter_cases(data_dir: Path) -> Iterator[tuple[str, LabeledCase]]:
    """Yield each labeled scan with the name of its group."""
    for image in sorted(data_dir.glob("btcv/imagesTr/*.nii.gz")):
        labels = data_dir / "btcv/labelsTr" / image.name.replace("img", "label")
        yield "BTCV's training scans", read_case(image, labels, "btcv")
    for paths in EXTERNAL_CASES.items():
        image, labels = (data_dir / "other" / path for path in paths)
        yield "Other hospitals'", read_case(image, labels, "totalsegmentator")


def main(bundle: str = "unet_tsd", *precisions: str) -> None:
    float32_segmenter = Segmenter(bundle, precision="float32")
    segmenters = {precision: Segmenter(bundle, precision=precision) for precision in precisions or ["auto"]}
    agreements, dice_drops = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for group, case in iter_cases(Path(os.environ["MONAI_EXT_DATA"])):
        reference = float32_segmenter(case.scan).mask.array
        for precision, segmenter in segmenters.items():
            mask = segmenter(case.scan).mask.array
            agreements[precision, group].append((mask == reference)[(mask > 0) | (reference > 0)].mean())
            for organ in case.annotated:
                label_id = ORGANS.index(organ) + 1
                if (truth := case.labels == label_id).any():
                    drop = compute_dice(reference == label_id, truth) - compute_dice(mask == label_id, truth)
                    dice_drops[precision, group][organ].append(drop)
    rows = []
    for key, values in agreements.items():
        max_mean_drop, organ = max((fmean(drops), organ) for organ, drops in dice_drops[key].items())
        max_drop = max(max(drops) for drops in dice_drops[key].values())
        agreement = [f"{fmean(values):.2%}", f"{min(values):.2%}"]
        rows.append([*key, len(values), *agreement, f"{max_mean_drop:.4f} ({organ})", f"{max_drop:.4f}"])
    print_table(
        ["Precision", "Scans", "Count", "Mean agreement", "Minimum", "Largest mean Dice drop", "In one scan"],
        *rows,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
