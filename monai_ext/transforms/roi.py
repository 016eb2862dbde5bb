"""ROI and bounding-box geometry. A box is a (2, 3) array of its lower and upper corner, in RAS mm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from monai_ext.errors import InputError
from monai_ext.organs import LONG_ORGANS, THIN_ORGANS, get_label_ids


@dataclass(frozen=True)
class Geometry:
    """The spacings and margins that define the networks' inputs. Weights record those of their training.

    Lengths are in millimeters, along the R, A and S axes.

    Attributes:
        localizer_spacing: voxel size of the localizer's input.
        localizer_smoothing: spacing to which the scan is averaged before it is resampled for the localizer.
        roi_margin: offsets from the lower and upper corner of the organs' bounding box to those of the ROI.
        min_roi_size: a smaller ROI is padded to this size, so that a partial field of view is not magnified.
        refinement_margin: as `roi_margin`, in the axial plane, for the refinement ROI.
        min_refinement_size: as `min_roi_size`, in the axial plane, for the refinement ROI.
        refinement_z_margin: how far the refinement ROI may extend below and above the ROI.
        long_organs: organs that extend beyond the abdomen, and so do not determine the ROI.
        thin_organs: organs that determine the refinement ROI.
    """

    localizer_spacing: float
    localizer_smoothing: float
    roi_margin: list[list[float]]
    min_roi_size: list[float]
    refinement_margin: list[list[float]]
    min_refinement_size: list[float]
    refinement_z_margin: list[float]
    long_organs: list[str]
    thin_organs: list[str]


# Weights of formats 1 and 2 record no geometry. They were trained with these values, which must never change.
_FORMAT_2_GEOMETRY = Geometry(
    localizer_spacing=7.0,
    localizer_smoothing=0.8 * 7.0,
    roi_margin=[[-14.0, -14.0, -14.0], [14.0, 14.0, 26.0]],  # larger superiorly, for the lower esophagus
    min_roi_size=[250.0, 170.0, 180.0],  # a small adult's abdomen
    refinement_margin=[[-12.0, -20.0], [12.0, 12.0]],  # larger posteriorly, where the aorta follows the spine
    min_refinement_size=[190.0, 140.0],
    refinement_z_margin=[-60.0, 220.0],  # to the aortic bifurcation, and to the top of the thorax
    long_organs=["esophagus", "aorta", "inferior_vena_cava"],
    thin_organs=[
        *("esophagus", "aorta", "inferior_vena_cava", "pancreas", "gallbladder", "duodenum"),
        *("portal_vein_and_splenic_vein", "right_adrenal_gland", "left_adrenal_gland"),
    ],
)
GEOMETRY_BY_FORMAT = {1: replace(_FORMAT_2_GEOMETRY, long_organs=["esophagus"]), 2: _FORMAT_2_GEOMETRY}

# Training uses this and records it in new weights, so a change here does not affect existing weights.
DEFAULT_GEOMETRY = replace(_FORMAT_2_GEOMETRY, long_organs=list(LONG_ORGANS), thin_organs=list(THIN_ORGANS))


def parse_grid_size(grid: int | Sequence[int], spatial_dims: int) -> list[int]:
    """Validate the `grid` setting and return it as one size per spatial axis."""
    sizes: list = list(grid) if isinstance(grid, list | tuple) else [grid] * spatial_dims
    if len(sizes) != spatial_dims or any(not isinstance(n, int) or n < 32 or n % 16 for n in sizes):
        raise InputError(f"grid must be one or {spatial_dims} multiples of 16, from 32 up, not {grid}.")
    return sizes


def get_roi_organ_ids(organs: Sequence[str], geometry: Geometry = DEFAULT_GEOMETRY) -> list[int]:
    """Return the label ids that determine the ROI: all but the long organs, unless there are no others."""
    return get_label_ids(set(organs) - set(geometry.long_organs) or organs, organs)


def compute_roi(points: np.ndarray, geometry: Geometry = DEFAULT_GEOMETRY) -> np.ndarray:
    """Compute the ROI for organs whose voxel centers are `points`, (n, 3)."""
    return _pad_to_size(compute_bounds(points) + geometry.roi_margin, geometry.min_roi_size)


def compute_refinement_roi(
    points: np.ndarray, z_range_mm: np.ndarray, geometry: Geometry = DEFAULT_GEOMETRY
) -> np.ndarray:
    """Compute the ROI that surrounds the thin organs' `points` in the axial plane and spans `z_range_mm`."""
    axial_bbox = compute_bounds(points)[:, :2] + geometry.refinement_margin
    return np.column_stack([_pad_to_size(axial_bbox, geometry.min_refinement_size), z_range_mm])


def compute_refinement_z_range(
    roi: np.ndarray, scan_bbox: np.ndarray, geometry: Geometry = DEFAULT_GEOMETRY
) -> np.ndarray:
    """Compute the lowest and highest z that the refinement pass covers, within `scan_bbox`."""
    return np.clip(roi[:, 2] + geometry.refinement_z_margin, *scan_bbox[:, 2])


def _pad_to_size(bbox: np.ndarray, min_size: Sequence[float]) -> np.ndarray:
    padding = np.maximum(np.subtract(min_size, bbox[1] - bbox[0]), 0)
    return bbox + np.stack([-padding, padding]) / 2


def get_corners(bbox: np.ndarray) -> np.ndarray:
    """Return the eight corners of `bbox`, (8, 3)."""
    return np.array(list(product(*np.transpose(bbox))))


def compute_bounds(points: np.ndarray) -> np.ndarray:
    """Compute the bounding box of `points`, (n, 3)."""
    return np.stack([points.min(axis=0), points.max(axis=0)])


def convert_indices_to_bbox(bbox_voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Convert start and exclusive stop indices, (2, 3), to the bounding box of those voxels."""
    return compute_bounds(apply_affine(affine, get_corners(np.asarray(bbox_voxels) - 0.5)))


def compute_volume_bbox(shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
    """Compute the bounding box of a full volume."""
    return convert_indices_to_bbox(np.array([[0, 0, 0], shape]), affine)


def convert_points_to_slices(
    points: np.ndarray, affine: np.ndarray, shape: Sequence[int]
) -> tuple[slice, ...]:
    """Return the slices, possibly empty, of the voxels whose centers lie within the bounds of `points`."""
    lower, upper = compute_bounds(apply_affine(np.linalg.inv(affine), points))
    start, stop = np.clip([np.ceil(lower), np.floor(upper) + 1], 0, shape).astype(int).tolist()
    return tuple(map(slice, start, stop))


def compute_crop_affine(affine: np.ndarray, region: Sequence[slice]) -> np.ndarray:
    """Compute the affine of `volume[region]` from that of the volume."""
    return affine @ from_matvec(np.eye(3), [axis_slice.start for axis_slice in region])


def compute_roi_affine(roi: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Compute the affine of the RAS grid of `shape` whose voxels tile `roi`."""
    spacing = (roi[1] - roi[0]) / shape
    return from_matvec(np.diag(spacing), roi[0] + spacing / 2)
