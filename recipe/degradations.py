"""Simulated acquisition faults and diseases, which give the calibration poor masks to learn from."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS, get_label_ids

THICK_SLICE_MM, UNENHANCED_HU, FLUID_HU, ASCITES_DEPTH_MM = 10.0, 45.0, 10.0, 25.0
STREAK_HU, STREAK_RADIUS_MM, IMPLANT_LENGTH_MM = 300.0, 60.0, 100.0
ARTERIAL_FACTORS = {
    "aorta": 2.5,
    "liver": 0.2,
    "inferior_vena_cava": 0.2,
    "portal_vein_and_splenic_vein": 0.3,
}


class LabeledScan(NamedTuple):
    """Axial slices along the last axis, from the feet up. `labels` has the ids of `ORGANS`."""

    scan: Volume
    labels: np.ndarray

    def add_hu(self, offsets: np.ndarray) -> "LabeledScan":
        """Add `offsets`, except to the padding and to air that was clipped."""
        array = self.scan.array
        array = np.where(array > array.min(), array + offsets, array).astype(np.int16)
        return self._replace(scan=Volume(array, self.scan.affine))

    def find_center(self, organ: str) -> np.ndarray:
        return np.argwhere(self.labels == ORGANS.index(organ) + 1).mean(axis=0)


def add_noise(case: LabeledScan, sd_hu: float) -> LabeledScan:
    """Add noise of `sd_hu` at 2 mm in plane. Finer noise would vanish when the voxels are averaged."""
    shape, grain = case.labels.shape, np.maximum(np.round(2 / case.scan.spacing[:2]), 1).astype(int)
    noise = np.random.default_rng(0).standard_normal([*(shape[:2] // grain + 1), shape[2]], np.float32)
    return case.add_hu(sd_hu * noise.repeat(grain[0], 0).repeat(grain[1], 1)[: shape[0], : shape[1]])


def thicken_slices(case: LabeledScan) -> LabeledScan:
    factor = round(THICK_SLICE_MM / case.scan.spacing[2])
    count = case.labels.shape[2] // factor
    array = np.mean([case.scan.array[:, :, k::factor][:, :, :count] for k in range(factor)], 0, np.float32)
    affine = case.scan.affine @ from_matvec(np.diag([1.0, 1, factor]), [0, 0, (factor - 1) / 2])
    return LabeledScan(Volume(array, affine), case.labels[:, :, factor // 2 :: factor][:, :, :count])


def scale_enhancement(case: LabeledScan, factors: dict[str, float]) -> LabeledScan:
    """Imitate another contrast phase: multiply each organ's mean enhancement by its factor."""
    offsets = np.zeros(len(ORGANS) + 1, np.float32)
    for label_id in get_label_ids(factors, ORGANS):
        if (hu := case.scan.array[case.labels == label_id]).size:
            offsets[label_id] = (factors[ORGANS[label_id - 1]] - 1) * max(hu.mean() - UNENHANCED_HU, 0)
    return case.add_hu(ndimage.uniform_filter(offsets[case.labels], (3, 3, 1)))


def truncate_scan(case: LabeledScan, keep_top: bool) -> LabeledScan:
    """Keep the slices above, or below, the center of the pancreas."""
    center = int(case.find_center("pancreas")[2])
    kept = slice(center, None) if keep_top else slice(0, center)
    affine = case.scan.affine @ from_matvec(np.eye(3), [0, 0, kept.start])
    return LabeledScan(Volume(case.scan.array[:, :, kept], affine), case.labels[:, :, kept])


def add_metal_streaks(case: LabeledScan) -> LabeledScan:
    """Add the radial streaks of a spinal implant between the kidneys."""
    center = (case.find_center("left_kidney") + case.find_center("right_kidney")) / 2
    x, y, z = np.ix_(
        *map(np.multiply, map(np.subtract, map(np.arange, case.labels.shape), center), case.scan.spacing)
    )
    angle, rng = np.arctan2(y, x), np.random.default_rng(0)
    streaks = sum(np.cos(order * angle + rng.uniform(0, 2 * np.pi)) for order in (4, 10, 18, 30)) / 2
    amplitude = STREAK_HU / (1 + np.hypot(x, y) / STREAK_RADIUS_MM)
    return case.add_hu(amplitude * streaks * (abs(z) < IMPLANT_LENGTH_MM / 2))


def add_ascites(case: LabeledScan) -> LabeledScan:
    """Replace the fat around the liver, spleen, stomach and pancreas with fluid."""
    organs = np.isin(case.labels, get_label_ids(("liver", "spleen", "stomach", "pancreas"), ORGANS))
    is_near = ndimage.distance_transform_edt(~organs, case.scan.spacing) < ASCITES_DEPTH_MM
    smoothed = ndimage.uniform_filter(case.scan.array.astype(np.float32), (3, 3, 1))
    is_fat = (case.labels == 0) & (smoothed > -150) & (smoothed < FLUID_HU)
    return case.add_hu((FLUID_HU - smoothed) * (is_near & is_fat))


DEGRADATIONS: dict[str, Callable[[LabeledScan], LabeledScan]] = {
    "Noise of 25 HU": partial(add_noise, sd_hu=25),
    "Unenhanced": partial(scale_enhancement, factors=dict.fromkeys(ORGANS, 0)),
    "Upper part only": partial(truncate_scan, keep_top=True),
    "Metal streaks": add_metal_streaks,
    "Slices of 10 mm": thicken_slices,
    "Noise of 50 HU": partial(add_noise, sd_hu=50),
    "Arterial": partial(scale_enhancement, factors=ARTERIAL_FACTORS),
    "Lower part only": partial(truncate_scan, keep_top=False),
    "Ascites": add_ascites,
}
