"""Training samples for tasks other than abdominal CT: patches at a fixed spacing, of any modality."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Randomizable
from nibabel.affines import apply_affine
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.transforms.augmentation.crop import RandCropResampled
from monai_ext.transforms.augmentation.fields import add_curvature_, sample_smooth_field, sample_white_noise
from monai_ext.transforms.augmentation.spatial import sample_rotation
from monai_ext.transforms.resample import (
    make_meta_tensor,
    sample_at_points,
    subsample_labels,
    unwrap_meta_tensor,
)
from monai_ext.transforms.roi import compute_volume_bbox

MAX_POINTS_PER_CLASS = 2000
# This fraction of the patches contains a random class, however small it is. The others are anywhere.
FOREGROUND_PROB = 0.6
# As fractions of the patch's size: the class's offset from its center, and its shift beyond the scan.
MAX_FOREGROUND_OFFSET, SHIFT_STD = 0.4, 0.05
# The other patches are not rotated or scaled, so they are as sharp as those of inference.
AFFINE_PROB, ROTATION_STD_DEGREES, LOG_SCALE_STD, AXIS_LOG_SCALE_STD = 0.7, (8.0, 8.0, 10.0), 0.1, 0.05

# Each intensity change applies to a channel with this probability. Intensities are from 0 to 1.
INTENSITY_PROB = 0.3
BIAS_CONTROLS, LOG_BIAS_STD, LOG_GAIN_STD, LOG_GAMMA_STD = 3, 0.15, 0.12, 0.2
BLUR_WEIGHT, MAX_NOISE_STD = (-0.1, 0.25), 0.06


class IndexClassesd(MapTransform):
    """Reduce a training case to what `RandPatchd` needs. It follows `ReadCased` and `WindowScand`.

    It adds "class_points", a sample of voxel centers in millimeters for each class that is present, and drops
    every other key but "annotated".

    Args:
        spacing: finer labels are subsampled to about this many millimeters, to match `WindowScand`.
        keys: keys of the windowed image and of its labels.
    """

    def __init__(self, spacing: float, keys: Sequence[str] = ("image", "label")) -> None:
        super().__init__(keys)
        self.image_key, self.label_key = keys
        self.spacing = spacing

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, affine = unwrap_meta_tensor(data[self.image_key])
        labels, label_affine = subsample_labels(
            torch.from_numpy(data[self.label_key])[None], data["scan"].affine, self.spacing
        )
        label_map = labels[0].numpy()
        indices, label_ids = np.argwhere(label_map), label_map[label_map > 0]
        class_indices = [indices[label_ids == label_id] for label_id in np.unique(label_ids)]
        return {
            self.image_key: make_meta_tensor(image.half(), affine),
            self.label_key: make_meta_tensor(labels, label_affine),
            "class_points": [
                apply_affine(label_affine, rows[:: 1 + len(rows) // MAX_POINTS_PER_CLASS])
                for rows in class_indices
            ],
            "annotated": data["annotated"],
        }


class RandPatchd(RandCropResampled):
    """Sample a patch of a case from `IndexClassesd`, in one interpolation and without mirroring.

    Args:
        spacing: the patch's voxel size in millimeters along R, A and S.
        kwargs: as for `RandCropResampled`. `grid_ramp` shrinks the patch; `augment` rotates and scales it.
    """

    def __init__(self, spacing: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spacing = np.array(spacing, float)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        spatial_size = self._sample_crop_spec(data, data.get("progress", 1.0)).spatial_size
        size_mm = self.spacing * [*spatial_size, self.slices][:3]
        image, affine = unwrap_meta_tensor(data[self.image_key])
        center = self._sample_center(
            compute_volume_bbox(image.shape[1:], affine), size_mm, data["class_points"]
        )
        points = self._build_sampling_grid(np.outer([-0.5, 0.5], size_mm), spatial_size, image)
        if self.augment and self.R.rand() < AFFINE_PROB:
            scale = np.exp(self.R.normal(0, LOG_SCALE_STD) + self.R.normal(0, AXIS_LOG_SCALE_STD, 3))
            points = points @ to_device_tensor(
                points, (sample_rotation(ROTATION_STD_DEGREES, self.R) * scale).T
            )
        points = points + to_device_tensor(points, center)
        label = sample_at_points(*unwrap_meta_tensor(data[self.label_key]), points, "nearest")
        return {**data, self.image_key: sample_at_points(image, affine, points), self.label_key: label.byte()}

    def _sample_center(self, scan_bbox: np.ndarray, size_mm: np.ndarray, class_points: list) -> np.ndarray:
        """Sample a center at which the patch lies within the scan, or contains a smaller scan."""
        max_offset = np.maximum(scan_bbox[1] - scan_bbox[0] - size_mm, 0) / 2
        lower, upper = scan_bbox.mean(axis=0) - max_offset, scan_bbox.mean(axis=0) + max_offset
        center = self.R.uniform(lower, upper)
        if class_points and self.R.rand() < FOREGROUND_PROB:
            points = class_points[self.R.randint(len(class_points))]
            offset = size_mm * self.R.uniform(-MAX_FOREGROUND_OFFSET, MAX_FOREGROUND_OFFSET, 3)
            center = np.clip(points[self.R.randint(len(points))] + offset, lower, upper)
        return center + size_mm * self.R.normal(0, SHIFT_STD, 3) * self.augment


class RandChannelIntensityd(Randomizable, MapTransform):
    """Randomly change each channel's bias field, gain, gamma, sharpness and noise. Zero voxels stay 0.

    Args:
        keys: of the images, each (channels, i, j, k) and from 0 to 1.
    """

    def __init__(self, keys: str | Sequence[str]) -> None:
        MapTransform.__init__(self, keys)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **data,
            **{key: torch.stack(list(map(self._augment_channel, data[key]))) for key in map(str, self.keys)},
        }

    def _augment_channel(self, channel: Tensor) -> Tensor:
        has_bias, has_gain, has_gamma, has_blur, has_noise = self.R.rand(5) < INTENSITY_PROB
        result = channel.clamp(min=0) ** (np.exp(self.R.normal(0, LOG_GAMMA_STD)) if has_gamma else 1)
        if has_bias:
            result *= sample_smooth_field(result, BIAS_CONTROLS, LOG_BIAS_STD, self.R).exp()
        if has_gain:
            result *= np.exp(self.R.normal(0, LOG_GAIN_STD))
        for axis in range(3) if has_blur else ():
            add_curvature_(result, axis, self.R.uniform(*BLUR_WEIGHT))
        if has_noise:
            result += sample_white_noise(result, result.shape, self.R) * self.R.uniform(0, MAX_NOISE_STD)
        return result * (channel != 0)
