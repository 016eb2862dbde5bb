"""The random training crop: ROI crop, resampling and spatial augmentation in one interpolation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import MapTransform, Randomizable
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.errors import InputError
from monai_ext.transforms.augmentation.spatial import FieldOfView, deform_points, sample_rotation
from monai_ext.transforms.resample import build_point_grid, sample_at_points, unwrap_meta_tensor
from monai_ext.transforms.roi import (
    compute_bounds,
    compute_refinement_roi,
    compute_roi,
    get_corners,
    parse_grid_size,
)

ROTATION_STD_DEGREES = (6.0, 6.0, 8.0)
# Each face of the ROI is jittered, and occasionally shifted further, to imitate the localizer's errors.
FACE_JITTER_STD_MM, FACE_SHIFT_PROB, MAX_FACE_SHIFT_MM = 7.0, 0.15, 35.0
PARTIAL_SCAN_PROB = 0.2

CUTMIX_PROB = 0.6
# Center and half-width of the pasted block, as fractions of the crop's size.
CUTMIX_CENTER_RANGE, CUTMIX_RADIUS_RANGE = (0.15, 0.85), (0.2, 0.5)
# The end of training sees unmixed patients only, as inference does.
CUTMIX_MAX_PROGRESS = 0.9

# Whether each step in turn trains the refinement pass. It is decided per step, since a batch has one shape.
REFINEMENT_STEPS = (False, True, True, False, True)
# Most refinement crops are centered on the thin organs, with this deviation. The others are uniform in z.
REFINEMENT_SHIFT_STD_MM, UNIFORM_Z_PROB = 25.0, 0.3
# Few scans extend this far above the thin organs, so those that do are mostly cropped in the chest.
MIN_CHEST_MM, CHEST_PROB = 100.0, 0.8


class CropSpec(NamedTuple):
    """What the crops of one sample have in common.

    Attributes:
        spatial_size: in voxels.
        refinement_shift_mm: offset of a refinement crop above the thin organs. None for a crop of the ROI.
        height_fraction: height of the crop divided by that of the ROI.
    """

    spatial_size: list[int]
    refinement_shift_mm: float | None = None
    height_fraction: float = 1.0


def _round_to_valid_size(size: float) -> int:
    return max(32, 16 * round(size / 16))


class RandCropResampled(Randomizable, MapTransform):
    """Crop a prepared training case to its ROI and resample it, with spatial augmentation but no mirroring.

    The image and the label become (1, *grid). The dataset's "progress" and "step" items schedule the crops.

    Args:
        grid: the final spatial size in voxels: one value, or one per axis.
        spatial_dims: with 2, the last axis holds `slices` axial slices at random positions.
        grid_ramp: pairs of training progress (0 to 1) and the fraction of `grid` that is used from then on.
        slices: the number of slices per sample in 2D.
        augment: rotate, deform, jitter the ROI and simulate partial scans. If the data has another case as
            "cutmix_source", also apply CutMix (Yun et al., 2019).
        close_up: also sample crops for the refinement pass: half the ROI's height, around the thin organs.
        keys: of the image and of its label map.
    """

    def __init__(
        self,
        grid: int | Sequence[int],
        spatial_dims: int = 3,
        grid_ramp: Sequence[Sequence[float]] | None = (),
        slices: int = 1,
        augment: bool = True,
        close_up: bool = False,
        keys: Sequence[str] = ("image", "label"),
    ) -> None:
        MapTransform.__init__(self, keys)
        self.image_key, self.label_key = keys
        self.grid, self.close_up = parse_grid_size(grid, spatial_dims), close_up
        self.grid_ramp, self.slices, self.augment = sorted(map(tuple, grid_ramp or ())), slices, augment
        if self.grid_ramp and (self.grid_ramp[-1][1] != 1 or self.grid_ramp[-1][0] > 1):
            raise InputError(
                f"grid_ramp must end at the whole grid, as [[0,0.5],[0.6,1]] does, not {grid_ramp}."
            )

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        progress = data.get("progress", 1.0)
        spec = self._sample_crop_spec(data, progress)
        image, label = self._crop_case(data, spec, (slice(None),) * 3, PARTIAL_SCAN_PROB)
        # Far from the abdomen, the other scan may have ended.
        can_mix = "cutmix_source" in data and abs(spec.refinement_shift_mm or 0) < 2 * REFINEMENT_SHIFT_STD_MM
        if self.augment and can_mix and progress <= CUTMIX_MAX_PROGRESS and self.R.rand() < CUTMIX_PROB:
            region = tuple(self._sample_cutmix_range(size) for size in image.shape[1:])
            image[:, *region], label[:, *region] = self._crop_case(data["cutmix_source"], spec, region, 0.0)
        return {**data, self.image_key: image, self.label_key: label}

    def _sample_crop_spec(self, case: Mapping[str, Any], progress: float) -> CropSpec:
        fraction = [1.0, *(fraction for start, fraction in self.grid_ramp if start <= progress)][-1]
        spatial_size = [_round_to_valid_size(size * fraction) for size in self.grid]
        if not (self.close_up and REFINEMENT_STEPS[case.get("step", 0) % len(REFINEMENT_STEPS)]):
            return CropSpec(spatial_size)
        shift = self._sample_refinement_shift(case["thin_points"][:, 2], *case["refinement_z_range"])
        if len(spatial_size) == 2:
            return CropSpec(spatial_size, shift, 0.5)
        depth = _round_to_valid_size(spatial_size[2] / 2)
        return CropSpec([*spatial_size[:2], depth], shift, depth / spatial_size[2])

    def _sample_refinement_shift(self, thin_organ_z: np.ndarray, bottom: float, top: float) -> float:
        if top - thin_organ_z.max() > MIN_CHEST_MM and self.R.rand() < CHEST_PROB:
            return self.R.uniform(thin_organ_z.max(), top) - thin_organ_z.mean()
        if self.R.rand() < UNIFORM_Z_PROB:
            return self.R.uniform(bottom, top) - thin_organ_z.mean()
        return self.R.normal(0, REFINEMENT_SHIFT_STD_MM)

    def _sample_cutmix_range(self, size: int) -> slice:
        center = self.R.uniform(*CUTMIX_CENTER_RANGE) * size
        radius = self.R.uniform(*CUTMIX_RADIUS_RANGE) * size
        return slice(max(int(center - radius), 0), int(center + radius) + 1)

    def _crop_case(
        self, case: Mapping[str, Any], spec: CropSpec, region: tuple[slice, ...], partial_scan_prob: float
    ) -> tuple[Tensor, Tensor]:
        """Sample the voxels `region` of one crop. The ROI is axis-aligned in the rotated frame."""
        specified_roi = case["box"]
        rotation = sample_rotation(ROTATION_STD_DEGREES, self.R) if self.augment else np.eye(3)
        landmarks = (case["organ_points"] if specified_roi is None else get_corners(specified_roi)) @ rotation
        field_of_view = None
        can_truncate = self.augment and specified_roi is None and spec.refinement_shift_mm is None
        if can_truncate and self.R.rand() < partial_scan_prob:
            field_of_view = FieldOfView.sample_around(landmarks[self.R.randint(len(landmarks))], self.R)
            landmarks = landmarks[field_of_view.contains(torch.from_numpy(landmarks)).numpy()]
        bbox = compute_roi(landmarks) if specified_roi is None else compute_bounds(landmarks)
        roi_size = bbox[1] - bbox[0]
        if spec.refinement_shift_mm is not None:
            thin_points = case["thin_points"] @ rotation
            center_z = thin_points[:, 2].mean() + spec.refinement_shift_mm
            z_range = center_z + np.array([-0.5, 0.5]) * spec.height_fraction * roi_size[2]
            bbox = compute_refinement_roi(thin_points, z_range)
        relative_size = (bbox[1] - bbox[0]) / roi_size
        if self.augment:
            bbox += relative_size * self.R.normal(0, FACE_JITTER_STD_MM, (2, 3))
            # Inward too, or the network would learn that no organ ever reaches the ROI's border.
            shifts = self.R.uniform(-MAX_FACE_SHIFT_MM, MAX_FACE_SHIFT_MM, (2, 3))
            bbox += relative_size * shifts * (self.R.rand(2, 3) < FACE_SHIFT_PROB)

        points = self._build_sampling_grid(bbox, spec.spatial_size, case[self.image_key])
        visible = None if field_of_view is None else field_of_view.contains(points[region])
        if self.augment:
            points = points @ to_device_tensor(points, rotation.T)
            points = deform_points(points, case["organ_shapes"], self.R, relative_size)
        image = sample_at_points(*unwrap_meta_tensor(case[self.image_key]), points[region])
        label = sample_at_points(*unwrap_meta_tensor(case[self.label_key]), points[region], "nearest").to(
            torch.uint8
        )
        return (image, label) if visible is None else (image * visible, label * visible)

    def _build_sampling_grid(self, bbox: np.ndarray, spatial_size: list[int], like: Tensor) -> Tensor:
        fractions = [(np.arange(size) + 0.5) / size for size in spatial_size]
        if len(spatial_size) == 2:
            fractions.append((np.arange(self.slices) + self.R.rand(self.slices)) / self.slices)
        axes = [low + (high - low) * fraction for low, high, fraction in zip(*bbox, fractions, strict=True)]
        return build_point_grid([to_device_tensor(like, axis) for axis in axes])
