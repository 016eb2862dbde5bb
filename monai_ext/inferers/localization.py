"""Localization of the abdomen in a scan of any extent, at low resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from monai_ext.transforms.post import compute_argmax, find_spurious_components
from monai_ext.transforms.resample import downsample_by_averaging, resample_volume
from monai_ext.transforms.roi import Geometry, compute_roi_affine, compute_volume_bbox

# Organs up to this many localizer voxels apart belong to one cluster.
MAX_GAP_VOXELS = 6
MIN_ABDOMEN_ML = 10.0
# Of each axis of the localizer's input, in voxels. The localizer halves it three times.
SIZE_MULTIPLE, MIN_SIZE = 8, 32


class LocalizationResult(NamedTuple):
    """The localizer's organ voxels: centers in millimeters, (n, 3), label ids, and the voxel volume."""

    points: np.ndarray
    label_ids: np.ndarray
    voxel_mm3: float

    def remap_labels(self, id_map: Sequence[int]) -> Self:
        """Replace label id n by `id_map[n]`, and drop the points for which that is 0."""
        label_ids = np.array(id_map, np.uint8)[self.label_ids]
        return self._replace(points=self.points[label_ids > 0], label_ids=label_ids[label_ids > 0])

    def compute_dice(
        self, labels: np.ndarray, affine: np.ndarray, organ_ids: Sequence[int]
    ) -> tuple[float, dict[int, float]]:
        """Compute the Dice with `labels`: pooled over `organ_ids`, and for each that either contains."""
        indices = apply_affine(np.linalg.inv(affine), self.points).T
        matches = ndimage.map_coordinates(labels, indices, order=0) == self.label_ids
        intersections, localizer_counts, label_counts = (
            np.bincount(ids, minlength=256)
            for ids in (self.label_ids[matches], self.label_ids, labels[labels > 0])
        )
        totals = localizer_counts + label_counts * abs(np.linalg.det(affine)) / self.voxel_mm3
        organ_dice = {n: min(float(2 * intersections[n] / totals[n]), 1) for n in organ_ids if totals[n]}
        return float(2 * intersections.sum() / totals[list(organ_ids)].sum()), organ_dice


EMPTY_LOCALIZATION = LocalizationResult(np.empty((0, 3)), np.empty(0, np.uint8), 1.0)


@dataclass(frozen=True)
class LocalizerPass:
    """The input and output of `localizer` for the working volume `voxels`, each computed at most once."""

    localizer: Callable[[Tensor], Tensor]
    geometry: Geometry
    voxels: Tensor
    affine: np.ndarray

    @cached_property
    def low_res_image(self) -> tuple[Tensor, np.ndarray]:
        """The localizer's input, in RAS and padded to `SIZE_MULTIPLE` voxels, and its affine."""
        bbox, spacing = (
            compute_volume_bbox(self.voxels.shape[1:], self.affine),
            self.geometry.localizer_spacing,
        )
        shape = SIZE_MULTIPLE * np.ceil((bbox[1] - bbox[0]) / spacing / SIZE_MULTIPLE - 1e-3).astype(int)
        shape = np.maximum(shape, MIN_SIZE)
        padded_bbox = bbox.mean(axis=0) + np.outer([-0.5, 0.5], shape * spacing)
        target_affine = compute_roi_affine(padded_bbox, shape.tolist())
        smoothed = downsample_by_averaging(self.voxels, self.affine, self.geometry.localizer_smoothing)
        return resample_volume(*smoothed, target_affine, shape.tolist()), target_affine

    @cached_property
    def logits(self) -> Tensor:
        return self.localizer(self.low_res_image[0][None])[0]


def localize_organs(
    localizer_pass: LocalizerPass, organ_ids: Sequence[int], multi_component_ids: Sequence[int] = ()
) -> LocalizationResult:
    """Return the largest cluster of voxels of `organ_ids`, or `EMPTY_LOCALIZATION` if there is no abdomen."""
    image, affine = localizer_pass.low_res_image
    labels, voxel_mm3 = compute_argmax(localizer_pass.logits), localizer_pass.geometry.localizer_spacing**3
    foreground = np.isin(labels, organ_ids) & (image[0] > 0).cpu().numpy()
    foreground &= ~find_spurious_components(
        labels * foreground, voxel_mm3 / 1000, exempt_ids=multi_component_ids
    )
    clusters, _ = ndimage.label(ndimage.maximum_filter(foreground, MAX_GAP_VOXELS + 1))
    sizes = np.bincount(clusters[foreground], minlength=1)
    if sizes.max() * voxel_mm3 / 1000 < MIN_ABDOMEN_ML:
        return EMPTY_LOCALIZATION
    foreground &= clusters == sizes.argmax()
    return LocalizationResult(apply_affine(affine, np.argwhere(foreground)), labels[foreground], voxel_mm3)
