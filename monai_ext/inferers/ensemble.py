"""Averaging of an ensemble's predictions, one member at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.inferers.diagnostics import OrganQualityMetrics, average_organ_metrics
from monai_ext.inferers.passes import Prediction, compute_blend_weight, postprocess_prediction
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.transforms.post import compute_label_map, find_border_label_ids
from monai_ext.transforms.resample import resample_volume
from monai_ext.transforms.roi import compute_bounds, compute_crop_affine, compute_volume_bbox

# The sums move to a member's grid if its voxel volume is under this fraction of the current one.
REGRID_VOLUME_RATIO = 0.7
# An organ counts as 0 outside the bounding box in which it exceeds this, which is too low to decide a voxel.
MIN_ORGAN_PROB = 0.02


class OrganSums(NamedTuple):
    """An organ's sums of weighted probabilities and of votes, (2, i, j, k), and their index range."""

    sums: Tensor
    bbox_voxels: np.ndarray


class MemberCoverage(NamedTuple):
    """The z range in which a member's prediction of an organ counts, and its slice spacing, in mm."""

    z_min: float = -np.inf
    z_max: float = np.inf
    z_spacing: float = 1.0

    def compute_weight(self, z: np.ndarray) -> np.ndarray:
        return compute_blend_weight(np.minimum(z - self.z_min, self.z_max - z) / self.z_spacing)


class ProbabilityAccumulator:
    """Average each organ over the members that were trained on it. All grids must be RAS and axis-aligned.

    Outside its grid a member counts as background, since its ROI contains the organs. For the long organs it
    has zero weight there instead, so that a member without a refinement pass does not truncate them.
    Only running sums around each organ are kept, so memory does not grow with the number of members.

    Args:
        organs: organ names of the result, in the order of their label ids from 1.
        device: device of the members' probabilities.
    """

    def __init__(self, organs: Sequence[str], device: torch.device) -> None:
        self.device = device
        self.label_ids = {organ: label_id for label_id, organ in enumerate(organs, 1)}
        self.organ_sums: dict[int, OrganSums] = {}
        self.coverages: dict[int, list[MemberCoverage]] = {n: [] for n in self.label_ids.values()}
        # The grid of the finest member so far. The sums are aligned with it, and may extend beyond it.
        self.affine, self.shape = np.eye(4), [0, 0, 0]

    def add(self, metadata: ModelMetadata, probabilities: Tensor, affine: np.ndarray) -> None:
        """Add a member's `probabilities`, (1 + its organs, i, j, k)."""
        if not all(self.shape) or np.linalg.det(affine) < REGRID_VOLUME_RATIO * np.linalg.det(self.affine):
            self._set_grid(affine, list(probabilities.shape[1:]))
        z_min, z_max = compute_volume_bbox(probabilities.shape[1:], affine)[:, 2]
        for organ in metadata.trained_organs:
            label_id, probability = self.label_ids[organ], probabilities[metadata.organs.index(organ) + 1]
            is_long = organ in metadata.geometry.long_organs
            coverage = MemberCoverage(z_min, z_max, affine[2, 2]) if is_long else MemberCoverage()
            self.coverages[label_id].append(coverage)
            if region := _find_organ_region(probability):
                crop_affine = compute_crop_affine(affine, region)
                (probability,), bbox = self._resample_to_grid(probability[region][None], crop_affine)
                weight = to_device_tensor(probabilities, coverage.compute_weight(self._get_z_positions(bbox)))
                sums = torch.stack([probability * weight, ((probability > 0.5) & (weight == 1)).float()])
                self._add_sums(label_id, OrganSums(sums, bbox))

    def add_background(self, metadata: ModelMetadata) -> None:
        """Add a member that found no abdomen."""
        for organ in metadata.trained_organs:
            self.coverages[self.label_ids[organ]].append(MemberCoverage())

    def compute_inter_member_dice(self) -> dict[int, float]:
        """Compute each organ's Dice between members' masks, pooled over the pairs trained on it."""
        dice = {}
        for label_id, (sums, bbox) in self.organ_sums.items():
            votes = sums[1].round()
            voter_counts = to_device_tensor(votes, (self._compute_weights(label_id, bbox) == 1).sum(axis=0))
            # Count ordered member pairs whose first labeled the voxel: those that agree, and all.
            agreeing, total = (float((votes * (counts - 1)).sum()) for counts in (votes, voter_counts))
            if total > 0:
                dice[label_id] = min(agreeing / total, 1)
        return dice

    def compute_mean(self) -> tuple[Tensor, np.ndarray]:
        """Compute the mean probabilities, (1 + organs, i, j, k), and their affine."""
        bboxes = [np.array([[0, 0, 0], self.shape]), *(bbox for _, bbox in self.organ_sums.values())]
        full_bbox = compute_bounds(np.concatenate(bboxes))
        mean = torch.zeros(
            1 + len(self.label_ids), *(full_bbox[1] - full_bbox[0]).tolist(), device=self.device
        )
        regions = {n: _convert_to_slices(bbox, full_bbox) for n, (_, bbox) in self.organ_sums.items()}
        foreground = mean[0]
        for label_id, (sums, bbox) in self.organ_sums.items():
            weights = self._compute_weights(label_id, bbox).sum(axis=0)
            organ_mean = sums[0] / to_device_tensor(sums, np.where(weights > 0, weights, 1))
            mean[label_id][regions[label_id]] = organ_mean
            foreground[regions[label_id]] += organ_mean
        # The sum exceeds 1 where members that were trained on different organs label the same voxel.
        for label_id, region in regions.items():
            mean[label_id][region] /= foreground[region].clamp(min=1)
        mean[0] = (1 - foreground).clamp_(min=0)
        return mean, self.affine @ from_matvec(np.eye(3), full_bbox[0])

    def _set_grid(self, affine: np.ndarray, shape: list[int]) -> None:
        previous_affine, self.affine, self.shape = self.affine, affine, shape
        for label_id, (sums, bbox) in self.organ_sums.items():
            sums_affine = previous_affine @ from_matvec(np.eye(3), bbox[0])
            self.organ_sums[label_id] = OrganSums(*self._resample_to_grid(sums, sums_affine))

    def _resample_to_grid(self, values: Tensor, affine: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Resample (channels, i, j, k) `values` to the current grid, and return them with their indices."""
        bbox_mm = compute_volume_bbox(values.shape[1:], affine)
        bbox = np.round(apply_affine(np.linalg.inv(self.affine), bbox_mm) + 0.5).astype(int)
        bbox[1] = np.maximum(bbox[1], bbox[0] + 1)
        target_affine = self.affine @ from_matvec(np.eye(3), bbox[0])
        return resample_volume(values, affine, target_affine, (bbox[1] - bbox[0]).tolist()), bbox

    def _add_sums(self, label_id: int, addend: OrganSums) -> None:
        terms = [addend, *([self.organ_sums[label_id]] if label_id in self.organ_sums else [])]
        bbox = compute_bounds(np.concatenate([term.bbox_voxels for term in terms]))
        sums = addend.sums.new_zeros(2, *(bbox[1] - bbox[0]).tolist())
        for term in terms:
            sums[:, *_convert_to_slices(term.bbox_voxels, bbox)] += term.sums
        self.organ_sums[label_id] = OrganSums(sums, bbox)

    def _compute_weights(self, label_id: int, bbox: np.ndarray) -> np.ndarray:
        """Compute the weights as (members trained on the organ, slices of `bbox`)."""
        z = self._get_z_positions(bbox)
        return np.array([coverage.compute_weight(z) for coverage in self.coverages[label_id]])

    def _get_z_positions(self, bbox: np.ndarray) -> np.ndarray:
        return self.affine[2, 3] + self.affine[2, 2] * np.arange(*bbox[:, 2])


def _find_organ_region(probability: Tensor) -> tuple[slice, ...] | None:
    """Find the bounding box of the voxels above `MIN_ORGAN_PROB`, or None if there are none."""
    projection = probability.amax(0)
    axis_maxima = (probability.flatten(1).amax(1), projection.amax(1), projection.amax(0))
    indices = [np.flatnonzero(maxima.cpu().numpy() > MIN_ORGAN_PROB) for maxima in axis_maxima]
    return tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in indices) if len(indices[0]) else None


def _convert_to_slices(bbox: np.ndarray, outer_bbox: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, *(bbox - outer_bbox[0]).tolist()))


class PredictionAccumulator:
    """Combine the members' probabilities, quality metrics and truncated organs, in the ids of `organs`."""

    def __init__(self, organs: list[str], device: torch.device) -> None:
        self.organs, self.accumulator = organs, ProbabilityAccumulator(organs, device)
        self.member_metrics: list[dict[int, OrganQualityMetrics]] = []
        self.truncated_ids: set[int] = set()
        self.multi_component: set[str] = set()

    def add(self, metadata: ModelMetadata, prediction: Prediction | None) -> None:
        """Add a member's `prediction`, which is None if it found no abdomen. No reference to it is kept."""
        if prediction is None:
            return self.accumulator.add_background(metadata)
        self.multi_component.update(metadata.multi_component)
        self.accumulator.add(metadata, prediction.probabilities, prediction.affine)
        id_map = {
            metadata.organs.index(name) + 1: self.organs.index(name) + 1 for name in metadata.trained_organs
        }
        self.member_metrics.append({id_map[n]: metrics for n, metrics in prediction.organ_metrics.items()})
        self.truncated_ids |= {id_map[n] for n in find_border_label_ids(prediction.probabilities)}

    def compute_prediction(self, clean_up: bool) -> Prediction:
        """Compute the ensemble's prediction, with connected-component post-processing if `clean_up`."""
        probabilities, affine = self.accumulator.compute_mean()
        organ_metrics = average_organ_metrics(
            self.member_metrics, self.accumulator.compute_inter_member_dice()
        )
        prediction = Prediction(probabilities, affine, organ_metrics, frozenset(self.truncated_ids))
        if not clean_up:
            return prediction
        # Every component of the mean has passed the members' own post-processing, which confirms it.
        return postprocess_prediction(
            prediction, compute_label_map(probabilities), self.organs, lambda *_: True, self.multi_component
        )
