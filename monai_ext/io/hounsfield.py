"""Convert CT voxels to a compact array of Hounsfield units, and validate their values."""

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.volume import VoxelArray, iterate_slabs

AIR_HU = -1024
SAMPLES_PER_AXIS = 48
# A slice shows anatomy if more than this fraction of its voxels differ from its corner voxel.
MIN_FOREGROUND_FRACTION = 0.1
FLOAT32_MAX = float(np.finfo(np.float32).max)


def convert_to_hounsfield(voxels: VoxelArray, name: object) -> np.ndarray:
    """Return a finite, writable array: int16 if that is lossless, otherwise float32.

    Isolated non-finite voxels are imputed. A non-finite slice inside the scan raises `InputError`.
    """
    if isinstance(voxels, np.ndarray) and voxels.dtype == np.int16 and voxels.flags.writeable:
        return voxels
    output = np.empty(voxels.shape, np.int16, order="F")
    valid_slices = [np.zeros(size, bool) for size in voxels.shape]
    for slab in iterate_slabs(voxels.shape):
        values = np.asarray(voxels[slab])
        output = store_slab(output, slab, values)
        finite = np.isfinite(values) if values.dtype.kind == "f" and not np.isfinite(values).all() else None
        for axis, other_axes in enumerate(((1, 2), (0, 2), (0, 1))):
            valid_slices[axis][slab[axis]] |= True if finite is None else finite.any(axis=other_axes)
    for axis, is_valid in enumerate(valid_slices):
        _check_interior_slices(is_valid, axis, "hold no numbers", name)
    return output


def store_slab(output: np.ndarray, slab: tuple[slice, slice, slice], values: np.ndarray) -> np.ndarray:
    """Write the next slab into `output` and return it, promoted to float32 if int16 would lose `values`."""
    if values.dtype.kind == "f" and not -FLOAT32_MAX <= values.min() <= values.max() <= FLOAT32_MAX:
        values = np.clip(_impute_non_finite(values), -FLOAT32_MAX, FLOAT32_MAX, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        output[slab] = values
    if output.dtype == np.float32 or np.can_cast(values.dtype, np.int16) or (output[slab] == values).all():
        return output
    promoted = np.empty(output.shape, np.float32, order="F")
    promoted[:, :, : slab[2].start] = output[:, :, : slab[2].start]
    promoted[slab] = values
    return promoted


def _impute_non_finite(values: np.ndarray) -> np.ndarray:
    """Replace each non-finite voxel by the median of its finite 6-neighbors, or by air if it has none."""
    padded = np.pad(np.where(np.isfinite(values), values, np.nan), 1, constant_values=np.nan)
    imputed = padded[1:-1, 1:-1, 1:-1]
    indices = np.array(np.nonzero(np.isnan(imputed)))
    offsets = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    neighbors = np.sort([padded[tuple(indices + 1 + offset[:, None])] for offset in offsets], axis=0)
    finite_count = np.isfinite(neighbors).sum(axis=0)
    # NaN sorts last. The lower median is one of the neighbors, so integers stay integers.
    median = neighbors[np.maximum(finite_count - 1, 0) // 2, np.arange(finite_count.size)]
    imputed[tuple(indices)] = np.where(finite_count > 0, median, AIR_HU)
    return imputed


def check_no_blank_slices(array: np.ndarray, axis: int, name: object) -> None:
    """Raise `InputError` if a constant slice along `axis` lies between two slices that show anatomy."""
    slices = np.moveaxis(array, axis, 2)
    i, j = (max(1, size // SAMPLES_PER_AXIS) for size in slices.shape[:2])
    sample = slices[::i, ::j]
    foreground_fraction = (sample != sample[:1, :1]).mean(axis=(0, 1))
    # Slices above the head, or in the air of a clipped scan, may be constant or nearly so.
    if len(anatomy := np.flatnonzero(foreground_fraction > MIN_FOREGROUND_FRACTION)):
        is_valid = foreground_fraction > 0
        is_valid[: anatomy[0]] = is_valid[anatomy[-1] + 1 :] = False
        _check_interior_slices(is_valid, axis, "are blank", name)


def _check_interior_slices(is_valid: np.ndarray, axis: int, symptom: str, name: object) -> None:
    """Raise `InputError` for invalid slices between valid ones. Those at either end are padding."""
    is_interior = np.maximum.accumulate(is_valid) & np.maximum.accumulate(is_valid[::-1])[::-1]
    if len(invalid := np.flatnonzero(is_interior & ~is_valid)):
        raise InputError(
            f"{name}: slices are lost: {len(invalid)} {symptom}, from index {invalid[0]} to {invalid[-1]} "
            f"along axis {axis}. Export the scan again."
        )


def check_hounsfield(array: np.ndarray, name: object) -> None:
    """Raise `InputError` unless a subsample looks like Hounsfield units. A soft-tissue window passes."""
    sample = array[tuple(slice(None, None, max(1, size // SAMPLES_PER_AXIS)) for size in array.shape)].copy()
    low, high = float(sample.min()), float(sample.max())

    def compute_fraction(start: float, stop: float) -> float:
        return float(np.mean((sample >= start) & (sample < stop)))

    if low == high:
        reason = f"every voxel is {low:g}"
    elif compute_fraction(850, 1200) > max(compute_fraction(-1100, -50), compute_fraction(300, 650)):
        # Only cortical bone is near 1000 HU, and it is rarer than air plus fat, and than trabecular bone.
        reason = "soft tissue is near 1000, as if 1024 had been added"
    elif high - low < 50 or compute_fraction(-np.inf, -5) < 0.001:
        reason = f"they range from {low:.4g} to {high:.4g}, as in a normalized image, a mask or an MRI"
    else:
        return
    raise InputError(f"{name}: the values are not Hounsfield units ({reason}). Give the original CT.")
