"""Pseudo-labels for the organs that no person has labeled, with test-time augmentation."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from monai_ext import Segmenter
from monai_ext.io.labels import read_label_map
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS, get_label_ids
from monai_ext.zoo.export import stage_directory
from recipe.data import WITHOUT_GALLBLADDER, Case, write_case

# Euler angles in degrees.
ROTATIONS = ((4, -4, 7), (-4, 4, -7))


def predict_by_majority(segmenter: Segmenter, scan: Volume) -> np.ndarray:
    """Segment the scan as it is and under two rotations, and return the majority vote."""
    matrices = (from_matvec(Rotation.from_euler("xyz", r, degrees=True).as_matrix()) for r in ROTATIONS)
    first, second = (segmenter(Volume(scan.array, matrix @ scan.affine)).mask.array for matrix in matrices)
    return np.where(first == second, first, segmenter(scan).mask.array)


def complete_label_map(segmenter: Segmenter, case: Case, scan: Volume) -> np.ndarray:
    """Return the case's label map, with its unlabeled organs predicted where it has background."""
    label_map = read_label_map(case.label).array if case.label else np.zeros(scan.array.shape, np.uint8)
    absent = ["gallbladder"] if case.name.startswith(WITHOUT_GALLBLADDER) else []
    if organs := [organ for organ in case.unlabeled_organs if organ not in absent]:
        predicted = predict_by_majority(segmenter, scan)
        return np.where(
            (label_map == 0) & np.isin(predicted, get_label_ids(organs, ORGANS)), predicted, label_map
        )
    return label_map


def write_dataset(cases: list[Case], weights: Path, dataset_dir: Path, jobs: int) -> None:
    """Write `cases` with the pseudo-labels of `weights`, a `unet_tsd` checkpoint, in `jobs` threads."""
    segmenters = [Segmenter("unet_tsd", weights=weights) for _ in range(jobs)]
    with stage_directory(dataset_dir) as partial_dir, ThreadPoolExecutor(jobs) as pool:

        def write_shard(index: int) -> None:
            for case in cases[index::jobs]:
                scan = read_scan(case.scan)
                write_case(case, complete_label_map(segmenters[index], case, scan), scan.affine, partial_dir)

        list(pool.map(write_shard, range(jobs)))
