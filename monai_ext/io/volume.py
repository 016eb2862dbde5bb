"""A 3D array with its affine, and the checks on its geometry that readers run before loading voxels."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from monai_ext.errors import InputError

MAX_VOXELS = 1024 * 1024 * 2048
MAX_EXTENT_MM = 5000.0
MIN_SPACING_MM, MAX_SPACING_MM = 0.02, 50.0
SLAB_VOXELS = 1 << 20
# Weights were trained with these values, so a change needs a new weights format.
INTENSITY_PERCENTILES, INTENSITY_SAMPLES_PER_AXIS = (0.5, 99.5), 64
# DICOM and ITK use LPS coordinates, NIfTI uses RAS. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Volume:
    """A 3D image in patient coordinates.

    Args:
        array: the voxels, indexed (i, j, k) in the file's axis order.
        affine: the 4x4 matrix from those indices to RAS millimeters.
        header: the raw NIfTI header of the source file, from which a mask copies its geometry fields.
        channels: each channel's name and voxels, the first of which are `array`. Empty for a single CT.
    """

    array: np.ndarray
    affine: np.ndarray
    header: bytes | None = None
    channels: tuple[tuple[str, np.ndarray], ...] = ()

    @property
    def spacing(self) -> np.ndarray:
        """Voxel size in millimeters along each array axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)


class VoxelArray(Protocol):
    """A 3D array, or a nibabel proxy that reads from disk when sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


# Converts stored voxels to the array that a reader returns.
type VoxelConverter = Callable[[VoxelArray], np.ndarray]


def iterate_slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice, slice]]:
    """Yield indices that split `shape` along its last axis into slabs of about `SLAB_VOXELS` voxels."""
    step = max(1, SLAB_VOXELS // (shape[0] * shape[1]))
    for start in range(0, shape[2], step):
        yield slice(None), slice(None), slice(start, min(start + step, shape[2]))


def compute_volume_digest(volume: Volume) -> str:
    """Return the SHA-256 hex digest of the shape, affine and voxels."""
    digest = hashlib.sha256(ascii((volume.array.shape, volume.affine.tolist())).encode())
    for slab in iterate_slabs(volume.array.shape):
        digest.update(np.ascontiguousarray(volume.array[slab].T).data)
    return digest.hexdigest()


def compute_intensity_range(array: np.ndarray) -> tuple[float, float]:
    """Compute the range to which a channel without a unit, such as MRI, is normalized.

    It starts at the background, whose extent does not affect it, and excludes the brightest outliers.
    """
    sample = array[
        tuple(slice(None, None, max(1, size // INTENSITY_SAMPLES_PER_AXIS)) for size in array.shape)
    ]
    low = float(np.percentile(sample, INTENSITY_PERCENTILES[0]))
    foreground = sample[sample > max(sample.mean(), low)]
    return low, float(np.percentile(foreground, INTENSITY_PERCENTILES[1])) if foreground.size else low + 1


def find_superior_axis(volume: Volume) -> int:
    """Return the array axis that is closest to the inferior-superior direction."""
    return int(np.argmax(np.abs(volume.affine[2, :3]) / volume.spacing))


def format_size(values: Sequence[float] | np.ndarray) -> str:
    """Format a shape or spacing as `512x512x90`."""
    return "x".join(f"{value:g}" for value in values)


def validate_spatial_shape(shape: Sequence[int], name: object) -> tuple[int, int, int]:
    """Return the spatial shape, or raise `InputError` for `name` unless `shape` is one 3D volume."""
    sizes = [int(size) for size in shape]
    if any(size != 1 for size in sizes[3:]):
        raise InputError(
            f"{name}: contains several volumes or channels (shape {format_size(sizes)}), such as a time "
            "series. Save one 3D volume."
        )
    if len(sizes) < 3 or min(sizes[:3]) < 2:
        raise InputError(f"{name}: contains at most one slice (shape {format_size(sizes)}). Give a 3D scan.")
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(
            f"{name}: the header specifies {format_size(sizes)} voxels, above the limit of {MAX_VOXELS:,}. "
            "Crop the scan, or export it again if the header is damaged."
        )
    return sizes[0], sizes[1], sizes[2]


def is_well_conditioned(affine: np.ndarray) -> bool:
    """Return whether `affine` is finite and its three axes are far from coplanar."""
    axes = affine[:3, :3]
    return bool(
        np.isfinite(affine).all() and abs(np.linalg.det(axes)) > 0.1 * np.linalg.norm(axes, axis=0).prod()
    )


def check_affine(affine: np.ndarray, shape: Sequence[int], name: object) -> None:
    """Raise `InputError` for `name` if the affine is degenerate or the spacing or extent is out of range."""
    if affine.shape != (4, 4) or not is_well_conditioned(affine):
        raise InputError(f"{name}: the voxel spacing or axis directions are not valid. Export it again.")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    extent = spacing * shape
    if spacing.min() < MIN_SPACING_MM or spacing.max() > MAX_SPACING_MM or extent.max() > MAX_EXTENT_MM:
        raise InputError(
            f"{name}: a spacing of {format_size(spacing)} mm and an extent of {format_size(extent)} mm are "
            f"outside the limits (spacing {MIN_SPACING_MM:g} to {MAX_SPACING_MM:g} mm, extent at most "
            f"{MAX_EXTENT_MM:g} mm). Correct the spacing or its unit in the header."
        )


def build_affine(orientation: str | None, spacing: Sequence[float], name: object) -> np.ndarray:
    """Build the RAS affine of an image whose header has no orientation.

    Args:
        orientation: the direction of each array axis, such as "LPS". None raises `InputError`.
        spacing: the voxel size in millimeters along each array axis.
        name: identifies the image in error messages.
    """
    if orientation is None:
        raise InputError(
            f"{name}: the header has no orientation, so left and right are unknown. "
            "Specify the direction of its three axes, for example with --orientation LPS."
        )
    direction_indices = ["RLAPSI".find(letter) for letter in orientation.upper()]
    if sorted(index // 2 for index in direction_indices) != [0, 1, 2]:
        raise InputError(
            f"orientation {orientation!r} is not valid. Give one of R/L, A/P and S/I each, such as LPS."
        )
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    for axis, index in enumerate(direction_indices):
        affine[index // 2, axis] = abs(spacing[axis]) * (-1 if index % 2 else 1)
    return affine
