"""Low-resolution training crops for the localizer: of the abdomen, and negative samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Randomizable
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.transforms.augmentation.spatial import FieldOfView, sample_rotation
from monai_ext.transforms.resample import build_point_grid, sample_at_points, unwrap_meta_tensor
from monai_ext.transforms.roi import DEFAULT_GEOMETRY, compute_bounds, compute_volume_bbox

CROP_SIZE = (48, 40, 32)
# Offset from the organs' center: of the abdominal crop, and in plane of the crop at a uniform z.
ABDOMEN_SHIFT_STD_MM, IN_PLANE_SHIFT_STD_MM = (25.0, 20.0, 45.0), 45.0
ROTATION_STD_DEGREES, LOG_SCALE_STD, AXIS_LOG_SCALE_STD = (7.0, 7.0, 10.0), 0.08, 0.07
PARTIAL_SCAN_PROB, PARTIAL_SCAN_SHIFT_STD_MM = 0.3, 30.0

# A negative sample keeps a gap above or below the organs.
NEGATIVE_PROB, NEGATIVE_GAP_MM = 0.6, 10.0
NEGATIVE_SHIFT_STD_MM, NEGATIVE_ROTATION_STD_DEGREES, NEGATIVE_SCALE_RANGE = 30.0, 7.0, (0.85, 1.15)
# Rotated further and shrunk, a negative sample resembles a neck or a limb.
LIMB_PROB, LIMB_ROTATION_FACTORS, LIMB_SHRINK_RANGE = 0.5, (2, 2, 13), ((0.8, 0.8, 0.3), (2.4, 2.4, 1.5))
# A synthetic head is nested ellipsoids, each with a relative radius and a windowed intensity.
HEAD_PROB, HEAD_SHIFT_STD_MM, HEAD_RADIUS_RANGE_MM = 0.2, 30.0, (55.0, 95.0)
SCALP_RADIUS, SKULL_RADIUS, BRAIN_RADIUS = 1.15, 1.08, 0.97
SCALP_INTENSITY, SKULL_INTENSITY, BRAIN_INTENSITY_RANGE = 0.3, 1.0, (0.35, 0.45)
HEAD_EDGE_SLOPE = 12


class RandLocalizerCropd(Randomizable, MapTransform):
    """Take two crops of a prepared case's low-resolution image: one of the abdomen, one of any other region.

    The image and the label become (2, *CROP_SIZE), at the localizer's spacing.

    Args:
        keys: of the low-resolution image and of its label map.
    """

    def __init__(self, keys: Sequence[str] = ("overview", "overview_label")) -> None:
        MapTransform.__init__(self, keys)
        self.image_key, self.label_key = keys

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        voxels, affine = unwrap_meta_tensor(data[self.image_key])
        scan_bbox = compute_volume_bbox(voxels.shape[1:], affine)
        organ_bbox = compute_bounds(data["organ_points"])
        indices = [torch.arange(size, device=voxels.device) - size / 2 for size in CROP_SIZE]
        offsets = build_point_grid(indices) * DEFAULT_GEOMETRY.localizer_spacing

        center = organ_bbox.mean(axis=0)
        abdomen = self._crop_at(data, offsets, center + self.R.normal(0, ABDOMEN_SHIFT_STD_MM))
        if self.R.rand() < NEGATIVE_PROB:
            other = self._crop_negative(data, offsets, scan_bbox, organ_bbox)
        else:
            in_plane = self.R.normal(center[:2], IN_PLANE_SHIFT_STD_MM)
            other = self._crop_at(data, offsets, np.array([*in_plane, self.R.uniform(*scan_bbox[:, 2])]))
        images, labels = (torch.cat(pair) for pair in zip(abdomen, other, strict=True))
        return {**data, self.image_key: images, self.label_key: labels.to(torch.uint8)}

    def _resample_pair(
        self, data: Mapping[str, Any], points: Tensor, visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        image = sample_at_points(*unwrap_meta_tensor(data[self.image_key]), points)
        return image * visible, sample_at_points(
            *unwrap_meta_tensor(data[self.label_key]), points, "nearest"
        ) * visible

    def _crop_at(self, data: Mapping[str, Any], offsets: Tensor, center: np.ndarray) -> tuple[Tensor, Tensor]:
        rotation = sample_rotation(ROTATION_STD_DEGREES, self.R)
        scale = np.exp(self.R.normal(0, LOG_SCALE_STD) + self.R.normal(0, AXIS_LOG_SCALE_STD, 3))
        points = offsets @ to_device_tensor(offsets, (rotation * scale).T) + to_device_tensor(offsets, center)
        field_of_view = FieldOfView()
        if self.R.rand() < PARTIAL_SCAN_PROB:
            field_of_view = FieldOfView.sample_around(self.R.normal(0, PARTIAL_SCAN_SHIFT_STD_MM, 3), self.R)
        return self._resample_pair(data, points, field_of_view.contains(offsets))

    def _crop_negative(
        self, data: Mapping[str, Any], offsets: Tensor, scan_bbox: np.ndarray, organ_bbox: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Crop the pelvis or the chest alone."""
        below = (scan_bbox[0, 2], organ_bbox[0, 2] - NEGATIVE_GAP_MM)
        above = (organ_bbox[1, 2] + NEGATIVE_GAP_MM, scan_bbox[1, 2])
        bottom, top = max(below, above, key=lambda z_range: (z_range[1] - z_range[0]) * self.R.rand())
        std_degrees, scale = (
            np.full(3, NEGATIVE_ROTATION_STD_DEGREES),
            self.R.uniform(*NEGATIVE_SCALE_RANGE, 3),
        )
        if self.R.rand() < LIMB_PROB:
            std_degrees, scale = (
                std_degrees * LIMB_ROTATION_FACTORS,
                scale * self.R.uniform(*LIMB_SHRINK_RANGE),
            )
        matrix = sample_rotation(std_degrees, self.R).T * scale
        center = [*self.R.normal(organ_bbox.mean(axis=0)[:2], NEGATIVE_SHIFT_STD_MM), (bottom + top) / 2]
        points = offsets @ to_device_tensor(offsets, matrix) + to_device_tensor(offsets, center)
        image, label = self._resample_pair(data, points, FieldOfView(bottom=bottom, top=top).contains(points))
        return self._add_head(image, label, offsets) if self.R.rand() < HEAD_PROB else (image, label)

    def _add_head(self, image: Tensor, label: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a brain, which is as large and homogeneous as a liver but lies inside bone."""
        center, radii = self.R.normal(0, HEAD_SHIFT_STD_MM, 3), self.R.uniform(*HEAD_RADIUS_RANGE_MM, 3)
        distance = ((offsets - to_device_tensor(offsets, center)) / to_device_tensor(offsets, radii)).norm(
            dim=-1
        )
        layers = {SCALP_RADIUS: SCALP_INTENSITY, SKULL_RADIUS: SKULL_INTENSITY}
        layers[BRAIN_RADIUS] = self.R.uniform(*BRAIN_INTENSITY_RANGE)
        for radius, intensity in layers.items():
            weight = ((radius - distance) * HEAD_EDGE_SLOPE).clamp(0, 1)
            image = image.lerp(to_device_tensor(image, intensity), weight)
        return image, label * (distance > SCALP_RADIUS)
