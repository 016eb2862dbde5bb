"""Reference-free quality metrics, and the diagnostics that the inferer attaches to its probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import ndimage

if TYPE_CHECKING:  # Quality control imports this module without torch.
    from torch import Tensor

    from monai_ext.networks.metadata import ModelMetadata

# Meta key of the `InferenceDiagnostics` in the inferer's result.
DIAGNOSTICS_KEY = "diagnostics"
NO_ABDOMEN_WARNING = "No abdomen in view: the mask is empty."
NO_BODY_WARNING = (
    "The image contains no fat, so it is not a CT of a body, but perhaps a phantom, an MRI or an iodine map."
)
# Probabilities within this many voxels of an organ's bounding box count towards its expected Dice.
EXPECTED_DICE_MARGIN = 6


class DiceEstimate(NamedTuple):
    """An organ's predicted Dice, and the value below which the organ is doubtful."""

    dice: float
    min_dice: float
    is_calibrated: bool


class OrganQualityMetrics(NamedTuple):
    """Reference-free indicators of one organ's segmentation quality.

    Attributes:
        expected_dice: the Dice that the mask would have if the probabilities were calibrated.
        localizer_dice: the Dice with the localizer's low-resolution mask. None if the localizer did not run.
        localizer_ml: the volume of that mask.
        inter_member_dice: the Dice between an ensemble's members. None unless two were trained on the organ.
        removed_fraction: the fraction of voxels that the final connected-component post-processing removed.
        estimate: what the weights' calibration derives from these.
    """

    expected_dice: float = 0.0
    localizer_dice: float | None = None
    localizer_ml: float = 0.0
    inter_member_dice: float | None = None
    removed_fraction: float = 0.0
    estimate: DiceEstimate | None = None


@dataclass(frozen=True)
class InferenceDiagnostics:
    """What inference determined about a scan besides the probabilities.

    Attributes:
        metadata: that of the weights.
        rotation: 4x4, from the header's world coordinates to those in which the anatomy is RAS.
        warnings: sentences that say why the case needs review.
        organ_metrics: by label id.
        truncated_ids: the label ids that touch the border of an ensemble member's grid.
    """

    metadata: "ModelMetadata | None" = None
    rotation: np.ndarray = field(default_factory=lambda: np.eye(4))
    warnings: tuple[str, ...] = ()
    organ_metrics: Mapping[int, OrganQualityMetrics] = field(default_factory=dict)
    truncated_ids: frozenset[int] = frozenset()

    def get_organ_metrics(self, label_id: int) -> OrganQualityMetrics:
        """Return an organ's metrics, or the defaults if neither the network nor the localizer found it."""
        return self.organ_metrics.get(label_id, OrganQualityMetrics())


def compute_organ_metrics(probabilities: "Tensor", labels: np.ndarray) -> dict[int, OrganQualityMetrics]:
    """Compute the metrics by label id. `labels` is the argmax of `probabilities` before post-processing."""
    organ_metrics, margin = {}, EXPECTED_DICE_MARGIN
    for label_id, bbox in enumerate(ndimage.find_objects(labels), start=1):
        if bbox is None:
            continue
        region = tuple(slice(max(axis.start - margin, 0), axis.stop + margin) for axis in bbox)
        mask, probability = labels[region] == label_id, probabilities[label_id][region].cpu()
        intersection = (probability * probability.new_tensor(mask)).sum()
        organ_metrics[label_id] = OrganQualityMetrics(
            float(2 * intersection / (int(mask.sum()) + probability.sum()))
        )
    return organ_metrics


def average_organ_metrics(
    member_metrics: Sequence[Mapping[int, OrganQualityMetrics]], inter_member_dice: Mapping[int, float]
) -> dict[int, OrganQualityMetrics]:
    """Average each organ's metrics over the members that found it. `inter_member_dice` caps its estimate."""
    organ_metrics = {}
    for label_id in {label_id for member in member_metrics for label_id in member}:
        present = [member[label_id] for member in member_metrics if label_id in member]
        localizer_dice = [metrics.localizer_dice for metrics in present if metrics.localizer_dice is not None]
        estimate = None
        if estimates := [metrics.estimate for metrics in present if metrics.estimate]:
            dice, min_dice, is_calibrated = zip(*estimates, strict=True)
            capped_dice = min(fmean(dice), inter_member_dice.get(label_id, 1))
            estimate = DiceEstimate(capped_dice, fmean(min_dice), all(is_calibrated))
        organ_metrics[label_id] = OrganQualityMetrics(
            fmean(metrics.expected_dice for metrics in present),
            fmean(localizer_dice) if localizer_dice else None,
            fmean(metrics.localizer_ml for metrics in present),
            inter_member_dice.get(label_id),
            fmean(metrics.removed_fraction for metrics in present),
            estimate,
        )
    return organ_metrics
