"""Fine-tuning: when it applies, its defaults, and the change in Dice that it causes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from monai_ext.bundle.networks import RARE_CLASS_LOGIT, find_weights_file, is_class_bias
from monai_ext.datasets.cases import read_case
from monai_ext.errors import InputError
from monai_ext.inferers.pseudo_labels import predict_mask
from monai_ext.io.tables import write_csv
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork
from monai_ext.networks.transfer import convert_state_dict
from monai_ext.networks.weights import load_network, read_metadata, read_weights
from monai_ext.runs.directory import RunDirectory

logger = logging.getLogger(__name__)

# An encoder alone is at most 60% of the parameters between the image and the organ logits.
MIN_MATCHING_FRACTION = 0.8
MAX_COMPARED_CASES = 20
# The Dice of a smaller mask is mostly noise.
MIN_COMPARED_VOLUME_ML = 2.0
# The columns of before_after.csv, and the values of its column "against".
CHANGE_COLUMNS = ("organ", "against", "cases", "before", "after")
LABELS, INITIAL_MASK = "labels", "earlier mask"


def can_fine_tune(initial_weights: Any, network: SegmentationNetwork, whole_scan: bool = False) -> bool:
    """Tell whether `network` already segments with `initial_weights`, so that a short run is enough.

    It does not if they have other widths, spatial dimensions, window or crop, or lack its decoder.

    Args:
        initial_weights: a weights file, a run directory, a bundle name, or None.
        network: the network to train.
        whole_scan: whether its input is the whole scan rather than the abdominal ROI.
    """
    if (path := find_weights_file(initial_weights)) is None:
        return False
    state = read_weights(path)
    metadata = ModelMetadata.from_tensor(state["card_bytes"])
    has_same_input = metadata.window == network.metadata.window and metadata.whole_scan in (None, whole_scan)
    if not has_same_input or len(metadata.grid or ()) != network.spatial_dims:
        return False
    shapes = {name: tensor.shape for name, tensor in convert_state_dict(network, state).items()}
    body = {
        name: tensor
        for name, tensor in network.named_parameters()
        if name.startswith(("encoder.", "decoder.", "backbone."))
    }
    matching_count = sum(tensor.numel() for name, tensor in body.items() if shapes.get(name) == tensor.shape)
    return matching_count >= MIN_MATCHING_FRACTION * sum(tensor.numel() for tensor in body.values())


def read_initial_metadata(initial_weights: Any) -> ModelMetadata:
    """Read what the initial weights record of their training, such as `grid` and `close_up`.

    Args:
        initial_weights: a weights file, a run directory or a bundle name.
    """
    if (path := find_weights_file(initial_weights)) is None:
        raise InputError("There is nothing to fine-tune. Give --initial_weights, or leave out --fine_tune.")
    return read_metadata(path)


def compute_epochs(cases: Sequence[Any], steps: int, steps_per_scan: int) -> int:
    """Compute the number of epochs of a run that takes one scan per step.

    Args:
        cases: the training cases.
        steps: the number of steps that does not depend on the number of scans.
        steps_per_scan: the number of steps that each scan adds.
    """
    return steps_per_scan + round(steps / max(len(cases), 1))


def compute_learning_rate(cases: Sequence[Any], scans: Sequence[int], rates: Sequence[float]) -> float:
    """Compute a learning rate that grows with the number of cases, since a few scans are soon overfitted.

    Args:
        cases: the training cases.
        scans: increasing numbers of scans.
        rates: the rate for each of `scans`. It is interpolated between them, and constant beyond them.
    """
    return round(float(np.interp(len(cases), scans, rates)), 6)


def compute_head_rate_factor(learning_rate: float, head_rate: float) -> int:
    """Compute the `head_rate_factor` that gives the organ heads about `head_rate`.

    Args:
        learning_rate: the rate of the other layers.
        head_rate: the rate requested for the organ heads.
    """
    return round(head_rate / learning_rate)


@torch.no_grad()
def initialize_new_organs(network: SegmentationNetwork, new_organs: Sequence[str]) -> None:
    """Initialize each new organ as a small fraction of the background, as which it was classified so far.

    With random weights its logit would lie far below a confident background's, and it would hardly train.
    """
    rows = [network.metadata.organs.index(organ) + 1 for organ in new_organs]
    for name, tensor in network.get_class_tensors().items():
        tensor[rows] = tensor[0] + (RARE_CLASS_LOGIT if is_class_bias(name) else 0)


@dataclass(frozen=True)
class DiceChange:
    """An organ's mean Dice before and after fine-tuning.

    `reference` is `LABELS`, or `INITIAL_MASK` for the cases whose labels lack the organ.
    """

    organ: str
    reference: str
    case_count: int
    before: float
    after: float

    @property
    def collapsed(self) -> bool:
        return self.before >= 0.5 and self.after < self.before / 2

    def to_row(self) -> dict[str, Any]:
        """Return the row of before_after.csv."""
        values = (self.organ, self.reference, self.case_count, self.before, self.after)
        return dict(zip(CHANGE_COLUMNS, values, strict=True))


def compare_weights(
    initial_weights: Path, new_weights: Path, items: Sequence[dict[str, Any]], device: torch.device | str
) -> list[DiceChange]:
    """Segment `items` with both weights files, and return the change in Dice of each organ."""
    networks = [load_network(weights).to(device) for weights in (initial_weights, new_weights)]
    organs = networks[1].metadata.organs
    dice_pairs = defaultdict(list)
    for item in items:
        case = read_case(item, organs)
        before, after = (predict_mask(network, case.scan, organs) for network in networks)
        foreground = (case.labels > 0) | (before > 0) | (after > 0)
        labels, before, after = case.labels[foreground], before[foreground], after[foreground]
        min_voxel_count = 1000 * MIN_COMPARED_VOLUME_ML / abs(np.linalg.det(case.scan.affine))
        for label_id in range(1, len(organs) + 1):
            if (labels == label_id).any():
                source, reference = LABELS, labels == label_id
            else:
                source, reference = INITIAL_MASK, (before == label_id) & (labels == 0)
            if source == LABELS or reference.sum() >= min_voxel_count:
                dice_pairs[label_id, source].append(
                    [compute_dice(mask == label_id, reference) for mask in (before, after)]
                )
    return [
        DiceChange(organs[label_id - 1], source, len(pairs), *map(fmean, zip(*pairs, strict=True)))
        for (label_id, source), pairs in sorted(dice_pairs.items())
    ]


def report_changes(
    initial_weights: Path, run: RunDirectory, items: Sequence[dict[str, Any]], device: torch.device | str
) -> None:
    """Log the changes in Dice on `items`, which are new to both weights, and write before_after.csv."""
    if not items:
        logger.info("Dice before and after is not shown: no validation case is new to both sets of weights.")
        return
    changes = compare_weights(initial_weights, run.weights, items[:MAX_COMPARED_CASES], device)
    write_csv(run.path / "before_after.csv", [change.to_row() for change in changes], CHANGE_COLUMNS)
    logger.info(f"Dice on validation cases, before and after this training:\n{format_changes(changes)}")


def format_changes(changes: Sequence[DiceChange]) -> str:
    width = max(len(name) for name in ("organ", *(change.organ for change in changes)))
    lines = [
        f"{change.organ:{width}}  {change.case_count:5}  "
        f"{change.before:6.3f}  {change.after:5.3f}  {change.reference}"
        for change in changes
    ]
    return "\n".join([f"{'organ':{width}}  cases  before  after  against", *lines])
