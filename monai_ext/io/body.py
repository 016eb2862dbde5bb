"""Check from intensities and spacing alone that a scan shows a human body of plausible size."""

from dataclasses import dataclass

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.volume import Volume, find_superior_axis, format_size

SAMPLES_PER_AXIS = 64
MIN_TISSUE_HU = -500
FAT_RANGE_HU = (-190.0, -20.0)
# If a scan is clipped at or below this value, fat and air still differ.
MAX_CLIP_BELOW_FAT_HU = -120
# Fraction of all tissue. An emaciated patient has several times more.
MIN_FAT_FRACTION = 0.003
# Edema raises fat toward water. At 0 HU it cannot be distinguished from the background of an iodine map.
MAX_EDEMATOUS_FAT_HU = -5
SOFT_TISSUE_RANGE_HU = (20, 100)
# Fraction of all tissue, required of both edematous fat and soft tissue.
MIN_EDEMA_TISSUE_FRACTION = 0.05
MEDIAN_FILTER_SIZE = 5
# Fraction of the slice border that is tissue. A tight crop around a complete body has far less.
MAX_BORDER_TISSUE_FRACTION = 0.4
# A patient who fills a 70 cm bore from side to side has about 0.25 square meters.
MAX_CROSS_SECTION_M2 = 0.35
MAX_HEIGHT_M = 2.4


@dataclass(frozen=True)
class BodyStatistics:
    """Size and composition of the body in a scan.

    Attributes:
        cross_section_m2: the largest axial cross-section within the field of view.
        exceeds_fov: whether the body extends beyond the in-plane field of view.
        has_fat: False for images that are not a CT of a body, such as a water phantom or an MRI.
    """

    cross_section_m2: float
    exceeds_fov: bool
    has_fat: bool


def measure_body(scan: Volume, name: object) -> BodyStatistics:
    """Measure the body on a regular subsample. Raise `InputError` if it is larger than any patient."""
    axis = find_superior_axis(scan)
    array = np.moveaxis(scan.array, axis, 2)
    spacing = np.append(np.delete(scan.spacing, axis), scan.spacing[axis])
    steps = np.maximum(np.array(array.shape) // SAMPLES_PER_AXIS, 1)
    # Each sample is a 2x2 neighborhood: noise or partial volume rarely puts all four in the fat range.
    samples = _sample_neighborhoods(array, steps, 2)
    min_hu = float(samples.min())
    tissue = samples[0] > max(MIN_TISSUE_HU, min_hu)

    step_m = spacing * steps / 1000
    cross_section_m2 = float(tissue.sum(axis=(0, 1)).max() * step_m[0] * step_m[1])
    height_m = float(tissue.any(axis=(0, 1)).sum() * step_m[2])
    if cross_section_m2 > MAX_CROSS_SECTION_M2 or height_m > MAX_HEIGHT_M:
        size = f"{height_m:.1f} m long and {np.sqrt(4 * cross_section_m2 / np.pi):.1f} m in diameter"
        raise build_spacing_error(scan.spacing, name, f"the body would be {size}")

    fat_low, fat_high = FAT_RANGE_HU
    # With a higher clipping bound, fat and air have the same value, and both count as fat.
    fat_low = max(fat_low, min_hu) if min_hu <= MAX_CLIP_BELOW_FAT_HU else -np.inf
    fat = ((samples > fat_low) & (samples <= max(fat_high, min_hu))).all(axis=0)
    has_fat = fat.sum() > MIN_FAT_FRACTION * tissue.sum() or _has_edematous_fat(array, steps, fat_low)
    borders = (tissue[0], tissue[-1], tissue[:, 0], tissue[:, -1])
    exceeds_fov = np.mean([border.mean() for border in borders]) > MAX_BORDER_TISSUE_FRACTION
    return BodyStatistics(cross_section_m2, bool(exceeds_fov), bool(has_fat))


def _sample_neighborhoods(array: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    """Sample an in-plane `size` x `size` neighborhood every `steps` voxels, along a new first axis."""
    i, j, k = steps.tolist()
    width, depth = (max(length - size + 1, 0) for length in array.shape[:2])
    return np.stack([array[a : width + a : i, b : depth + b : j, ::k] for a, b in np.ndindex(size, size)])


def _has_edematous_fat(array: np.ndarray, steps: np.ndarray, fat_low: float) -> bool:
    """Return whether there is both soft tissue and tissue slightly below water, as in anasarca."""
    # The median suppresses the noise of water and the partial volume at the skin.
    medians = np.median(_sample_neighborhoods(array, steps, MEDIAN_FILTER_SIZE), axis=0)
    tissue = medians[medians > fat_low]
    soft_low, soft_high = SOFT_TISSUE_RANGE_HU
    counts = (tissue <= MAX_EDEMATOUS_FAT_HU).sum(), ((tissue > soft_low) & (tissue <= soft_high)).sum()
    return bool(min(counts) > MIN_EDEMA_TISSUE_FRACTION * tissue.size)


def build_spacing_error(spacing: np.ndarray, name: object, reason: str) -> InputError:
    """Build the error for a `spacing` that contradicts the anatomy."""
    return InputError(
        f"{name}: the spacing of {format_size(spacing.round(3))} mm fits no patient: {reason}. "
        "Correct the spacing in the header, or export the scan again."
    )
