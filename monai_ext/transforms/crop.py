"""Deterministic crops, shared by training and inference."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ensure_tuple_rep
from nibabel.affines import apply_affine
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.errors import InputError
from monai_ext.organs import get_label_ids
from monai_ext.transforms.augmentation.spatial import fit_organ_ellipsoids
from monai_ext.transforms.io import WORKING_SPACING_MM
from monai_ext.transforms.resample import (
    build_point_grid,
    downsample_by_averaging,
    make_meta_tensor,
    resample_volume,
    sample_at_points,
    subsample_labels,
    unwrap_meta_tensor,
)
from monai_ext.transforms.roi import (
    DEFAULT_GEOMETRY,
    compute_crop_affine,
    compute_refinement_z_range,
    compute_roi,
    compute_roi_affine,
    compute_volume_bbox,
    convert_points_to_slices,
    get_corners,
    get_roi_organ_ids,
)

# Context kept around the ROI, so that augmentation can rotate, deform and enlarge it.
CONTEXT_MARGIN_MM = 70.0
# Enough organ points to compute the ROI after any rotation.
MAX_ORGAN_POINTS = 20_000


class CropResampled(MapTransform):
    """Crop images to an ROI and resample them to `spatial_size`, in one interpolation.

    Inputs are `MetaTensor`s of shape (channels, i, j, k), each on any grid. Outputs are RAS `MetaTensor`s
    whose voxels tile the ROI, with zeros outside the input. Random crops call `build_points`, displace the
    points, and call `sample`.

    Args:
        keys: keys of the images.
        spatial_size: number of output voxels along R, A and S, or one number for all three.
        mode: "bilinear", which gives float32, or "nearest", which keeps the dtype. One, or one per key.
        roi_key: key of the ROI: its lower and upper corner, (2, 3), in RAS millimeters.
        allow_missing_keys: do not raise an exception if a key is missing.
    """

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: int | Sequence[int],
        mode: str | Sequence[str] = "bilinear",
        roi_key: str = "roi",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.spatial_size, self.roi_key = ensure_tuple_rep(spatial_size, 3), roi_key
        self.mode = ensure_tuple_rep(mode, len(self.keys))
        if min(self.spatial_size) < 1:
            raise InputError(f"spatial_size must be positive, not {spatial_size}.")
        if not set(self.mode) <= {"bilinear", "nearest"}:
            raise InputError(f'mode must be "bilinear" or "nearest", not {mode!r}.')

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        result, roi = dict(data), np.asarray(data[self.roi_key], float)
        if roi.shape != (2, 3) or not (roi[0] < roi[1]).all():
            raise InputError(f"{self.roi_key} must be a lower and an upper corner in mm, not {roi.tolist()}.")
        target_affine = compute_roi_affine(roi, self.spatial_size)
        for key, mode in self.key_iterator(data, self.mode):
            if mode == "bilinear":
                volume = resample_volume(*unwrap_meta_tensor(data[key]), target_affine, self.spatial_size)
            else:
                volume = _sample_image(data[key], self.build_points(roi, data[key]), mode)
            result[key] = make_meta_tensor(volume, target_affine)
        return result

    def build_points(self, roi: np.ndarray, like: Tensor, z_fractions: np.ndarray | None = None) -> Tensor:
        """Build the output voxels' centers in millimeters, (*spatial_size, 3), on the device of `like`.

        `z_fractions` replaces the evenly spaced axial slices by those at these fractions of the ROI's height.
        """
        fractions = [(np.arange(size) + 0.5) / size for size in self.spatial_size]
        if z_fractions is not None:
            fractions[2] = z_fractions
        axes = [lower + (upper - lower) * steps for lower, upper, steps in zip(*roi, fractions, strict=True)]
        return build_point_grid([to_device_tensor(like, axis) for axis in axes])

    def sample(self, data: Mapping[Any, Any], points: Tensor) -> dict[Hashable, Tensor]:
        """Interpolate each image at `points`, (i, j, k, 3) in mm, and return plain tensors by key."""
        return {
            key: _sample_image(data[key], points, mode) for key, mode in self.key_iterator(data, self.mode)
        }


def _sample_image(image: MetaTensor, points: Tensor, mode: str) -> Tensor:
    values = sample_at_points(*unwrap_meta_tensor(image), points, mode)
    return values.to(image.dtype) if mode == "nearest" else values


class CompactCased(MapTransform):
    """Reduce a training case to what the cache stores: the abdomen, and the full scan at low resolution.

    It follows `ReadCased` and `WindowScand`, and drops every other key but "annotated". Volumes become
    (1, i, j, k). It adds the localizer's "overview" and "overview_label", "organ_ids", and in millimeters
    "organ_points", "organ_shapes", "thin_points", "refinement_z_range" and "box" (None unless specified).

    Args:
        organs: organ names, in the order of their label ids from 1.
        spacing: finer labels are subsampled to about this many millimeters, to match `WindowScand`.
        keys: keys of the windowed image and of its labels.
    """

    def __init__(
        self,
        organs: Sequence[str],
        spacing: float = WORKING_SPACING_MM,
        keys: Sequence[str] = ("image", "label"),
    ) -> None:
        super().__init__(keys)
        self.image_key, self.label_key = keys
        self.spacing = spacing
        self.roi_organ_ids = get_roi_organ_ids(organs)
        self.thin_organ_ids = get_label_ids(DEFAULT_GEOMETRY.thin_organs, organs)
        self.organ_ids = {organ: label_id for label_id, organ in enumerate(organs, start=1)}

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, affine = unwrap_meta_tensor(data[self.image_key])
        labels = torch.from_numpy(data[self.label_key])[None]
        labels, label_affine = subsample_labels(labels, data["scan"].affine, self.spacing)
        low_res_image, low_res_affine = downsample_by_averaging(
            image, affine, DEFAULT_GEOMETRY.localizer_smoothing
        )
        low_res_labels, to_mm = subsample_labels(labels, label_affine, DEFAULT_GEOMETRY.localizer_spacing / 2)
        label_map = low_res_labels[0].numpy()

        indices: np.ndarray = np.argwhere(np.isin(label_map, self.roi_organ_ids))
        if not len(indices):  # A scan without these organs is a background sample, cropped at its center.
            indices = np.array([label_map.shape]) // 2
        organ_points = apply_affine(to_mm, indices)
        specified_roi = data[self.image_key].meta.get("box")
        roi = compute_roi(organ_points) if specified_roi is None else specified_roi
        thin_points = apply_affine(to_mm, np.argwhere(np.isin(label_map, self.thin_organ_ids)))
        # Inference derives the refinement ROI from the coarse pass, which sees nothing above the ROI.
        thin_points = thin_points[thin_points[:, 2] < roi[1, 2]]
        z_range_mm = compute_refinement_z_range(roi, compute_volume_bbox(image.shape[1:], affine))
        context_bbox = roi + np.array([[-CONTEXT_MARGIN_MM], [CONTEXT_MARGIN_MM]])
        context_bbox[1, 2] = max(context_bbox[1, 2], z_range_mm[1])

        return {
            self.image_key: _crop_to_bbox(image, affine, context_bbox, torch.float16),
            self.label_key: _crop_to_bbox(labels, label_affine, context_bbox, torch.uint8),
            "overview": make_meta_tensor(low_res_image.half(), low_res_affine),
            "overview_label": make_meta_tensor(low_res_labels, to_mm),
            "organ_points": organ_points[:: 1 + len(organ_points) // MAX_ORGAN_POINTS],
            "thin_points": thin_points if len(thin_points) else organ_points,
            "refinement_z_range": z_range_mm,
            "organ_ids": self.organ_ids,
            "organ_shapes": fit_organ_ellipsoids(label_map, to_mm, self.organ_ids),
            "box": specified_roi,
            "annotated": data["annotated"],
        }


def _crop_to_bbox(volume: Tensor, affine: np.ndarray, bbox_mm: np.ndarray, dtype: torch.dtype) -> MetaTensor:
    region = convert_points_to_slices(get_corners(bbox_mm), affine, volume.shape[1:])
    return make_meta_tensor(volume[:, *region].to(dtype, copy=True), compute_crop_affine(affine, region))
