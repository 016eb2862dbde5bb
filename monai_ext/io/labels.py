"""Read label maps as integers, and resample them to the grid of another image."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from nibabel import Nifti1Header

from monai_ext.errors import InputError
from monai_ext.io.files import ITK_SUFFIXES, has_suffix
from monai_ext.io.nifti import get_header_affine, parse_header
from monai_ext.io.scans import read_image
from monai_ext.io.volume import Volume, VoxelArray, iterate_slabs

ROUNDING_TOLERANCE = 0.05
MAX_LABEL_ID = 2**31 - 1
LABEL_DTYPES = (np.uint8, np.int16, np.int32)  # torch has few operators for uint16 and uint32
GRID_TOLERANCE_VOXELS = 0.05
NO_OVERLAP_MESSAGE = (
    "The labels and the image do not overlap in patient coordinates. "
    "Check that they belong to the same case and that both have their original origin and orientation."
)


def read_label_map(path: str | Path, orientation: str | None = None) -> Volume:
    """Read a NIfTI, NRRD or MetaImage label map as the smallest of uint8, int16 and int32 that fits."""
    labels = read_image(Path(path), orientation, partial(_convert_to_label_ids, name=path))
    if has_suffix(path, ITK_SUFFIXES):
        from monai_ext.io.itk_images import header_has_orientation

        if not header_has_orientation(Path(path)):
            # A header without qform and sform makes `has_orientation` return False.
            return replace(labels, header=Nifti1Header().binaryblock)
    return labels


def has_orientation(labels: Volume) -> bool:
    """Return whether the affine of `labels` came from its file rather than from `orientation`."""
    return labels.header is None or get_header_affine(parse_header(labels.header)) is not None


def _convert_to_label_ids(voxels: VoxelArray, name: object) -> np.ndarray:
    output = np.zeros(voxels.shape, np.uint8, order="F")
    for slab in iterate_slabs(voxels.shape):
        values = np.asarray(voxels[slab])
        if values.dtype.kind == "f":
            values = _round_label_ids(values, name)
        low, high = int(values.min()), int(values.max())
        if max(-low, high) > MAX_LABEL_ID:
            raise InputError(f"{name}: contains ids beyond {MAX_LABEL_ID:,}. Give a label map of organ ids.")
        candidates: list[np.iinfo] = [np.iinfo(dtype) for dtype in LABEL_DTYPES]
        limits = next(info for info in candidates if info.min <= low and high <= info.max)
        output = output.astype(np.promote_types(output.dtype, limits.dtype), copy=False)
        if low or high:  # zero pages that are never written take no memory
            output[slab] = values
    return output


def _round_label_ids(values: np.ndarray, name: object) -> np.ndarray:
    rounded = np.rint(values)
    with np.errstate(invalid="ignore"):
        is_integer = np.abs(values - rounded) <= ROUNDING_TOLERANCE
    if not is_integer.all():
        raise InputError(
            f"{name}: contains {values[~is_integer][0]:g}, which is not a label id. "
            "Save integers, and resample labels with nearest-neighbor interpolation."
        )
    return rounded


def resample_labels(labels: Volume, reference: Volume) -> np.ndarray:
    """Resample `labels` to the grid of `reference` by nearest neighbor, with 0 outside their extent.

    If the grids differ only in axis order and direction, the result may share memory with `labels`.
    It never has negative strides, which torch rejects.
    """
    shape = reference.array.shape
    index_transform = np.linalg.solve(labels.affine, reference.affine)
    corners = np.array([[*corner, 1] for corner in itertools.product(*[(0, size - 1) for size in shape])]).T
    rounded = np.rint(index_transform)
    steps = np.abs(rounded[:3, :3])
    is_permutation = (steps.sum(axis=0) == 1).all() and (steps.sum(axis=1) == 1).all()
    if is_permutation and np.abs((index_transform - rounded) @ corners).max() < GRID_TOLERANCE_VOXELS:
        return _apply_integer_transform(labels.array, rounded.astype(int), shape)

    from scipy.ndimage import affine_transform

    resample = partial(
        affine_transform, matrix=index_transform, output_shape=shape, order=0, mode="grid-constant"
    )
    resampled = resample(labels.array)
    if not resampled.any() and not resample(np.ones(labels.array.shape, np.uint8)).any():
        raise InputError(NO_OVERLAP_MESSAGE)
    return resampled


def _apply_integer_transform(array: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Apply a permutation, flips and a shift. `transform` maps output indices to those of `array`."""
    axis_order = np.abs(transform[:3, :3]).argmax(axis=0)
    array = array.transpose(axis_order)
    source, target = [], []
    for axis, source_axis in enumerate(axis_order):
        shift = transform[source_axis, 3]
        if transform[source_axis, axis] < 0:
            array, shift = np.flip(array, axis), array.shape[axis] - 1 - shift
        start, stop = max(0, -shift), min(shape[axis], array.shape[axis] - shift)
        if start >= stop:
            raise InputError(NO_OVERLAP_MESSAGE)
        source.append(slice(start + shift, stop + shift))
        target.append(slice(start, stop))
    overlap = array[tuple(source)]
    if overlap.shape == shape:
        return overlap if min(overlap.strides) > 0 else overlap.copy(order="K")
    padded = np.zeros_like(overlap, shape=shape)
    padded[tuple(target)] = overlap
    return padded
