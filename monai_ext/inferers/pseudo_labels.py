"""Pseudo-labels from the initial weights, for the organs that a fine-tuning dataset does not annotate."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform

from monai_ext.inferers.organ_inferer import OrganInferer
from monai_ext.io.volume import Volume
from monai_ext.networks.metadata import SegmentationNetwork
from monai_ext.transforms.io import WindowScand
from monai_ext.transforms.post import RestoreMaskd


def predict_mask(network: SegmentationNetwork, scan: Volume, organs: Sequence[str]) -> np.ndarray:
    """Segment `scan`, and return the mask on its grid with label id n standing for `organs[n - 1]`."""
    data = WindowScand(network.metadata.window)({"scan": scan})
    probabilities = OrganInferer()(data["image"][None], network)[0]
    mask = RestoreMaskd()({**data, "pred": probabilities})["pred"].numpy()[0]
    id_map = [organs.index(organ) + 1 if organ in organs else 0 for organ in network.metadata.organs]
    return np.array([0, *id_map], np.uint8)[mask]


class AddPseudoLabelsd(MapTransform):
    """Add the predictions of `network` for the organs that a case does not annotate. It follows `ReadCased`.

    Fine-tuning then does not forget those organs, and the ROI still covers the full abdomen.

    Args:
        network: a trained network with its localizer.
        organs: the case's organ names, in the order of their label ids from 1.
    """

    def __init__(self, network: SegmentationNetwork, organs: Sequence[str]) -> None:
        super().__init__(("scan", "label"))
        self.network, self.organs = network, organs

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        labels, annotated, trained = data["label"], data["annotated"], self.network.metadata.trained_organs
        missing_ids = [
            n for n, organ in enumerate(self.organs, 1) if organ in trained and not annotated[n - 1]
        ]
        if not missing_ids:
            return dict(data)
        predicted = predict_mask(self.network, data["scan"], self.organs)
        is_pseudo = (labels == 0) & np.isin(predicted, missing_ids)
        added = torch.from_numpy(np.isin(np.arange(1, len(self.organs) + 1), predicted[is_pseudo]))
        return {**data, "label": np.where(is_pseudo, predicted, labels), "annotated": annotated | added}
