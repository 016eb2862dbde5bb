"""Measure the activation ranges that let the shipped 3D weights run in int8."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from torch import Tensor

from monai_ext.io.labels import read_label_map
from monai_ext.io.scans import read_scan
from monai_ext.networks._fast.int8 import measure_activation_ranges
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.networks.weights import load_network, update_metadata
from monai_ext.organs import get_label_ids
from monai_ext.transforms.io import Windowing
from monai_ext.transforms.resample import resample_volume
from monai_ext.transforms.roi import (
    compute_refinement_roi,
    compute_roi,
    compute_roi_affine,
    get_roi_organ_ids,
)
from monai_ext.zoo.shipped import GRID
from recipe.degradations import DEGRADATIONS, LabeledScan

# One per scan, where None is the clean scan. Artifacts widen the ranges, and int8 clips what exceeds them.
CONDITIONS = (None, None, "Metal streaks", "Noise of 50 HU", "Arterial", "Unenhanced")


def store_activation_ranges(weights: Path, data_dir: Path) -> None:
    """Rewrite the file `weights` with its activation ranges on training scans under `data_dir`."""
    network = load_network(weights)
    ranges = measure_activation_ranges(network, _iter_images(network.metadata, data_dir))  # type: ignore[arg-type]
    update_metadata(weights, activation_ranges=ranges)


def _iter_images(metadata: ModelMetadata, data_dir: Path) -> Iterator[Tensor]:
    """Yield one batch per scan, from the ROI and from the refinement ROI in turn."""
    paths, geometry = sorted(data_dir.glob("more/images/btcv_*.nii.gz")), metadata.geometry
    for index, condition in enumerate(CONDITIONS):
        labels = read_label_map(data_dir / "more/labels" / paths[index].name).array
        case = LabeledScan(read_scan(paths[index]), labels)
        case = DEGRADATIONS[condition](case) if condition else case
        roi = compute_roi(_find_points(case, get_roi_organ_ids(metadata.organs, geometry)), geometry)
        if index % 2:
            thin_points = _find_points(case, get_label_ids(geometry.thin_organs, metadata.organs))
            roi = compute_refinement_roi(
                thin_points, np.array([roi[0, 2], thin_points[:, 2].max()]), geometry
            )
        volume = Windowing(case.scan, metadata.window, metadata.working_spacing).compute_volume()  # type: ignore[arg-type]
        yield resample_volume(*volume, compute_roi_affine(roi, GRID), GRID)[None]


def _find_points(case: LabeledScan, label_ids: list[int]) -> np.ndarray:
    return apply_affine(case.scan.affine, np.argwhere(np.isin(case.labels, label_ids)))
