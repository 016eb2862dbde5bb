"""Identifying a scan by its content, regardless of its name, format or axis order.

A fingerprint records, for 512 blocks in the center of a scan, whether a slice is brighter or darker than its
two neighbors. That depends on noise and fine detail, which are unique to the scan. It is invariant to a
soft-tissue window and to in-plane resizing, but not to cropping or reslicing. It contains no image.
"""

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from monai_ext.io.volume import Volume

BLOCKS_PER_AXIS = 8
FINGERPRINT_SIZE = BLOCKS_PER_AXIS**3
WINDOW_HU = (-125, 275)
# Copies of one scan score near 1, and two phases of one examination near 0.3.
MIN_DUPLICATE_SIMILARITY = 0.55


def compute_fingerprint(scan: Volume) -> np.ndarray:
    """Return `FINGERPRINT_SIZE` int8 values of -1, 0 or 1."""
    array = apply_orientation(scan.array, io_orientation(scan.affine))
    center = array[tuple(slice(size // 4, size - size // 4) for size in array.shape[:2])]
    blocks, last_index = np.arange(BLOCKS_PER_AXIS), array.shape[2] - 1
    slice_indices = ((blocks + 1) * last_index / (BLOCKS_PER_AXIS + 1)).round().astype(int)
    window = (-np.inf, np.inf) if scan.channels else WINDOW_HU
    below, middle, above = (
        center[:, :, (slice_indices + offset).clip(0, last_index)].astype(float).clip(*window)
        for offset in (-1, 0, 1)
    )
    difference = 2 * middle - below - above
    for axis in (0, 1):
        starts = blocks * difference.shape[axis] // BLOCKS_PER_AXIS
        # MRI is often registered to an atlas, so block sums would agree between patients. Voxels do not.
        difference = (
            difference.take(starts, axis) if scan.channels else np.add.reduceat(difference, starts, axis)
        )
    return np.sign(difference).astype(np.int8).ravel()


def compute_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) cosine similarities of n and m fingerprints: 1 for one scan, near 0 for two."""
    first, second = (np.reshape(rows, (-1, FINGERPRINT_SIZE)).astype(np.float32) for rows in (first, second))
    norms = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return first @ second.T / np.maximum(norms, 1)


def matches_any_fingerprint(fingerprint: np.ndarray, references: np.ndarray) -> bool:
    """Return whether `fingerprint` is of the same scan as any row of `references`."""
    return bool((compute_similarity(fingerprint, references) >= MIN_DUPLICATE_SIMILARITY).any())
