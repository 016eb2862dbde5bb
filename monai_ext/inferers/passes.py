"""One network's coarse pass over the ROI, and its refinement pass over the thin and long organs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.inferers.diagnostics import OrganQualityMetrics, compute_organ_metrics
from monai_ext.inferers.localization import EMPTY_LOCALIZATION, LocalizationResult
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.organs import TAPERING_ORGANS, get_label_ids
from monai_ext.transforms.crop import CropResampled
from monai_ext.transforms.post import ComponentPredicate, compute_label_map, remove_spurious_components
from monai_ext.transforms.resample import make_meta_tensor
from monai_ext.transforms.roi import (
    compute_bounds,
    compute_crop_affine,
    compute_refinement_roi,
    compute_refinement_z_range,
    compute_roi,
    compute_roi_affine,
    compute_volume_bbox,
    get_roi_organ_ids,
)

ROI_EXPANSION_MM = 25.0
# Probabilities drop near the ROI's border, so a low one over a large area also indicates truncation. On the
# training scans, faces that cut 4 mm off an organ had at least 380 mm², and the localizer's at most 90 mm².
MIN_BORDER_PROB, MIN_BORDER_AREA_MM2 = 0.25, 200.0
# Without an abdomen, the network and the localizer may both give false positives, but these do not overlap.
MIN_LOCALIZER_DICE = 0.25
# The distance between a 2D network's slices, and how many it processes at once.
SLICE_SPACING_MM, SLICE_BATCH_SIZE = 2.5, 8
# A 3D network halves its input four times.
DEPTH_MULTIPLE = 16
# Predictions are least reliable at a grid's border, so their weight ramps up over this many voxels.
BLEND_RAMP_VOXELS = 6
# Relative to the coarse pass. On held-out scans, 2 scored better than 1 and than the refinement pass alone.
REFINEMENT_WEIGHT = 2.0
PATCH_OVERLAP = 0.5

# From an ROI and a spatial size to the probabilities on that grid, (classes, i, j, k).
Predictor = Callable[[np.ndarray, Sequence[int]], Tensor]


class Prediction(NamedTuple):
    """Probabilities, (1 + organs, i, j, k), their affine, and two fields of `InferenceDiagnostics`."""

    probabilities: Tensor
    affine: np.ndarray
    organ_metrics: dict[int, OrganQualityMetrics]
    truncated_ids: frozenset[int] = frozenset()


class CoarsePassResult(NamedTuple):
    """The prediction on the ROI, and what the refinement pass and the header check need with it.

    Attributes:
        labels: the argmax of the prediction.
        z_range_mm: the lowest and highest z that the refinement pass may cover.
        localizer_dice: each organ's Dice with `localization`, by label id.
    """

    prediction: Prediction
    labels: np.ndarray
    roi: np.ndarray
    z_range_mm: np.ndarray
    localization: LocalizationResult
    localizer_dice: dict[int, float]


def postprocess_prediction(
    prediction: Prediction,
    labels: np.ndarray,
    organs: Sequence[str],
    is_confirmed: ComponentPredicate,
    multi_component: Collection[str],
) -> Prediction:
    """Remove spurious components in place, and add the removed fractions to the organs' metrics.

    Args:
        prediction: of one pass, or the mean of an ensemble.
        labels: the argmax of `prediction`.
        organs: organ names, in the order of their label ids from 1.
        is_confirmed: whether a previous stage kept a component. A small component is kept if it is confirmed
            and its organ tapers, as the pancreas does, since such an organ can break at a thin neck.
        multi_component: the organs that keep all their components.
    """
    tapering_ids = get_label_ids(TAPERING_ORGANS, organs)
    removed = remove_spurious_components(
        prediction.probabilities,
        labels,
        prediction.affine,
        lambda label_id, indices: label_id in tapering_ids and is_confirmed(label_id, indices),
        get_label_ids(multi_component, organs),
    )
    organ_metrics = {
        label_id: metrics._replace(removed_fraction=metrics.removed_fraction + removed.get(label_id, 0))
        for label_id, metrics in prediction.organ_metrics.items()
    }
    return prediction._replace(organ_metrics=organ_metrics)


@dataclass(frozen=True)
class PassRunner:
    """Run `network`, from images to logits, on ROIs of the working volume `voxels`."""

    network: Callable[[Tensor], Tensor]
    metadata: ModelMetadata
    voxels: Tensor
    affine: np.ndarray
    clean_up: bool

    def run_coarse_pass(self, roi: np.ndarray) -> CoarsePassResult:
        """Segment `roi` at the spatial size of training or, if that used patches, at their spacing."""
        shape = self.metadata.grid or []
        if self.metadata.spacing:
            shape = np.maximum(np.round((roi[1] - roi[0]) / self.metadata.spacing), 1).astype(int).tolist()
        elif not self._is_3d:
            shape = [*shape, int(np.ceil((roi[1, 2] - roi[0, 2]) / SLICE_SPACING_MM))]
        probabilities = self._predict(roi, shape)
        labels = compute_label_map(probabilities)
        organ_metrics = compute_organ_metrics(probabilities, labels)
        prediction = Prediction(probabilities, compute_roi_affine(roi, shape), organ_metrics)
        if self.clean_up:
            prediction = self._postprocess(prediction, labels, lambda *_: False)
        return CoarsePassResult(prediction, labels, roi, roi[:, 2], EMPTY_LOCALIZATION, {})

    def run_localized_pass(
        self, localization: LocalizationResult, max_expansions: int
    ) -> CoarsePassResult | None:
        """Segment the localizer's ROI, expanded where it truncates an organ. None means no abdomen."""
        if not len(localization.points):
            return None
        geometry = self.metadata.geometry
        organ_ids = get_roi_organ_ids(self.metadata.organs, geometry)
        roi = compute_roi(localization.points, geometry)
        scan_bbox = compute_volume_bbox(self.voxels.shape[1:], self.affine)
        for expansion_count in range(1 + max_expansions):
            coarse = self.run_coarse_pass(roi)
            pooled_dice, organ_dice = localization.compute_dice(
                coarse.labels, coarse.prediction.affine, organ_ids
            )
            if pooled_dice < MIN_LOCALIZER_DICE:
                return None
            is_inside_scan = np.stack([roi[0] > scan_bbox[0], roi[1] < scan_bbox[1]])
            should_expand = _find_truncating_faces(coarse, organ_ids) & is_inside_scan
            if expansion_count == max_expansions or not should_expand.any():
                break
            roi = roi + ROI_EXPANSION_MM * should_expand * [[-1], [1]]
        return coarse._replace(
            z_range_mm=compute_refinement_z_range(roi, scan_bbox, geometry),
            localization=localization,
            localizer_dice=organ_dice,
        )

    def run_refinement_pass(self, coarse: CoarsePassResult) -> Prediction:
        """Run the refinement pass, and return its weighted mean with `coarse`."""
        depth_multiple = DEPTH_MULTIPLE if self._is_3d else 1
        probabilities, affine = refine_probabilities(self._predict, coarse, self.metadata, depth_multiple)
        if probabilities is coarse.prediction.probabilities:  # There is no thin organ to refine.
            return coarse.prediction
        labels = compute_label_map(probabilities)
        prediction = Prediction(probabilities, affine, compute_organ_metrics(probabilities, labels))
        if not self.clean_up:
            return prediction
        to_coarse = np.linalg.solve(coarse.prediction.affine, affine)

        def is_in_coarse_mask(label_id: int, indices: np.ndarray) -> bool:
            coarse_labels = ndimage.map_coordinates(
                coarse.labels, apply_affine(to_coarse, indices).T, order=0
            )
            return bool((coarse_labels == label_id).mean() > 0.5)

        return self._postprocess(prediction, labels, is_in_coarse_mask)

    def _postprocess(
        self, prediction: Prediction, labels: np.ndarray, is_confirmed: ComponentPredicate
    ) -> Prediction:
        organs, multi_component = self.metadata.organs, self.metadata.multi_component
        return postprocess_prediction(prediction, labels, organs, is_confirmed, multi_component)

    @property
    def _is_3d(self) -> bool:
        return len(self.metadata.grid or []) == 3

    def _predict(self, roi: np.ndarray, spatial_size: Sequence[int]) -> Tensor:
        data = {"image": make_meta_tensor(self.voxels, self.affine), "roi": roi}
        image = CropResampled("image", spatial_size)(data)["image"].as_tensor()
        if self.metadata.spacing:
            window = [*(self.metadata.grid or []), 1][:3]
            batch_size = 1 if self._is_3d else SLICE_BATCH_SIZE
            logits = sliding_window_inference(
                image[None], window, batch_size, self._predict_patches, PATCH_OVERLAP, "gaussian"
            )[0].contiguous()  # type: ignore[union-attr]
        elif self._is_3d:
            logits = self.network(image[None])[0]
        else:
            batches = image.movedim(-1, 0).split(SLICE_BATCH_SIZE)
            logits = torch.cat([self.network(batch).movedim(0, -1) for batch in batches], dim=-1)
        return torch.softmax(logits, dim=0, out=logits)

    def _predict_patches(self, patches: Tensor) -> Tensor:
        return self.network(patches) if self._is_3d else self.network(patches[..., 0])[..., None]


def _find_truncating_faces(coarse: CoarsePassResult, organ_ids: list[int]) -> np.ndarray:
    """Return, for the ROI's lower and upper faces, (2, 3), whether one of `organ_ids` extends into it."""
    spacing = np.diag(coarse.prediction.affine)[:3]

    def is_truncating(axis: int, outer_index: int, inner_index: int) -> bool:
        face = coarse.prediction.probabilities.select(axis + 1, outer_index).cpu().numpy()
        inner_labels, outer_labels = (coarse.labels.take(index, axis) for index in (inner_index, outer_index))
        continues = np.take_along_axis(face, inner_labels[None], axis=0)[0] > MIN_BORDER_PROB
        area_mm2 = np.isin(inner_labels[continues], organ_ids).sum() * np.delete(spacing, axis).prod()
        return bool(area_mm2 >= MIN_BORDER_AREA_MM2 or np.isin(outer_labels, organ_ids).any())

    return np.array([[is_truncating(axis, *indices) for axis in range(3)] for indices in ((0, 1), (-1, -2))])


def refine_probabilities(
    predict: Predictor, coarse: CoarsePassResult, metadata: ModelMetadata, depth_multiple: int
) -> tuple[Tensor, np.ndarray]:
    """Predict the refinement ROI, and blend it with `coarse` on a grid that is finer in plane and taller.

    `predict` is called with a multiple of `depth_multiple` slices. Returns probabilities and affine.
    """
    roi, affine, geometry = coarse.roi, coarse.prediction.affine, metadata.geometry
    thin_indices = np.argwhere(np.isin(coarse.labels, get_label_ids(geometry.thin_organs, metadata.organs)))
    if not len(thin_indices):
        return coarse.prediction.probabilities, affine
    thin_bbox = apply_affine(affine, compute_bounds(thin_indices))
    refinement_roi = compute_refinement_roi(thin_bbox, coarse.z_range_mm, geometry)
    (*plane_shape, coarse_depth), z_spacing = coarse.labels.shape, affine[2, 2]
    z_extension_mm = np.maximum([-1, 1] * (refinement_roi - roi)[:, 2], 0)
    slices_below, slices_above = np.ceil(z_extension_mm / z_spacing).astype(int).tolist()
    coarse_slices = slice(slices_below, slices_below + coarse_depth)
    depth = slices_below + coarse_depth + slices_above

    fine_shape, plane_region = _compute_fine_plane(roi, plane_shape, refinement_roi)
    fine_bbox = roi + np.outer([-slices_below, slices_above], [0, 0, z_spacing])
    fine_affine = compute_roi_affine(fine_bbox, [*fine_shape, depth])
    crop_affine = compute_crop_affine(fine_affine, (*plane_region, slice(0, depth)))
    crop_shape = [*plane_shape, depth + -depth % depth_multiple]
    refined = predict(compute_volume_bbox(crop_shape, crop_affine), crop_shape)[..., :depth]
    long_ids = get_label_ids(geometry.long_organs, metadata.organs)
    for z_slice in (slice(coarse_slices.start), slice(coarse_slices.stop, None)):
        for label_id in range(1, len(refined)):
            if label_id not in long_ids:  # The ROI contains this organ, so here it is a false positive.
                refined[0, ..., z_slice] += refined[label_id, ..., z_slice]
                refined[label_id, ..., z_slice] = 0
    # Memory peaks here, so `refined` is held in float16, which rounds a probability by at most 0.00025.
    refined = refined.half()
    # The rest of `blended` is unallocated until it is written, so free `refined` first.
    blended = coarse.prediction.probabilities.new_empty(len(refined), *fine_shape, depth)
    blended[:, *plane_region] = refined
    del refined
    _blend_passes(coarse.prediction.probabilities, blended, plane_region, coarse_slices)
    return blended, fine_affine


def compute_blend_weight(border_distance: np.ndarray) -> np.ndarray:
    """Compute a prediction's weight, from 0 to 1, at `border_distance` voxels from its grid's border."""
    return np.clip(border_distance / BLEND_RAMP_VOXELS, 0, 1)


def _compute_blend_profile(size: int) -> np.ndarray:
    return compute_blend_weight(np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5)


def _compute_fine_plane(
    roi: np.ndarray, plane_shape: Sequence[int], refinement_roi: np.ndarray
) -> tuple[list[int], tuple[slice, ...]]:
    """Return the in-plane shape of `roi` at which `refinement_roi` has `plane_shape`, and its region."""
    size_mm, crop_shape = (roi[1] - roi[0])[:2], np.array(plane_shape)
    refinement_size_mm = (refinement_roi[1] - refinement_roi[0])[:2]
    fine_shape = np.maximum(np.round(crop_shape * size_mm / refinement_size_mm), crop_shape).astype(int)
    center = (refinement_roi.mean(axis=0) - roi[0])[:2] / size_mm * fine_shape
    start = np.clip(np.round(center - crop_shape / 2), 0, fine_shape - crop_shape).astype(int)
    return fine_shape.tolist(), tuple(map(slice, start.tolist(), (start + crop_shape).tolist()))


def _blend_passes(
    coarse: Tensor, blended: Tensor, plane_region: tuple[slice, ...], coarse_slices: slice
) -> None:
    """Fill `blended` in place. It holds the refinement in `plane_region`; `coarse` covers `coarse_slices`."""
    coarse_weight = np.zeros(blended.shape[3])
    coarse_weight[coarse_slices] = _compute_blend_profile(coarse.shape[3])
    refined_weight = REFINEMENT_WEIGHT * np.outer(*map(_compute_blend_profile, coarse.shape[1:3]))[..., None]
    refined_fraction = to_device_tensor(coarse, refined_weight / (refined_weight + coarse_weight))

    rows, columns = plane_region
    plane = coarse.new_empty(len(coarse), *blended.shape[2:])
    for index, coarse_row in enumerate(_iter_upsampled_rows(coarse, blended.shape[1:3])):
        plane.zero_()[0] = 1  # Above and below the ROI, the coarse pass counts as background.
        plane[..., coarse_slices] = coarse_row
        if rows.start <= index < rows.stop:
            plane[:, columns].lerp_(blended[:, index, columns], refined_fraction[index - rows.start])
        blended[:, index] = plane


def _iter_upsampled_rows(source: Tensor, plane_shape: Sequence[int]) -> Iterator[Tensor]:
    """Interpolate `source` bilinearly to `plane_shape`, one row at a time to stay in the CPU cache."""
    *neighbors, fractions = _compute_linear_neighbors(source.shape[2], plane_shape[1])
    column_indices = [to_device_tensor(source, indices).long() for indices in neighbors]
    column_weights = to_device_tensor(source, fractions[:, None])
    for lower, upper, weight in zip(*_compute_linear_neighbors(source.shape[1], plane_shape[0]), strict=True):
        row = torch.lerp(source[:, lower], source[:, upper], weight)
        start, end = (row.index_select(1, indices) for indices in column_indices)
        yield start.lerp_(end, column_weights)


def _compute_linear_neighbors(source_size: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each output voxel's lower and upper source index, and the weight of the upper one."""
    positions = np.clip((np.arange(size) + 0.5) * source_size / size - 0.5, 0, source_size - 1)
    lower = positions.astype(int)
    return lower, np.minimum(lower + 1, source_size - 1), positions - lower
