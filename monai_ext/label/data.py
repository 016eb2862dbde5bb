"""The masks that are exchanged with MONAI Label: submitted labels in, predictions out."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import Compose, MapTransform

from monai_ext.bundle.networks import build_pseudo_labeler
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.datasets.cases import read_case
from monai_ext.datasets.schemes import read_scheme
from monai_ext.errors import InputError
from monai_ext.inferers.pseudo_labels import predict_mask
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import compute_file_digest, compute_text_digest
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.weights import load_network
from monai_ext.runs.state import write_json
from monai_ext.transforms.io import ReadCased

logger = logging.getLogger(__name__)

DATASTORE_NAME = "datastore_v2.json"
# An independent annotation does not agree this closely with the model on most organs.
MIN_UNEDITED_DICE = 0.98


class PlainMaskd(MapTransform):
    """Convert masks to plain tensors, since MONAI Label's writer transposes a `MetaTensor` twice in memory.

    Args:
        keys: keys of the `MetaTensor`s, of any shape.
    """

    def __init__(self, keys: KeysCollection = "pred") -> None:
        super().__init__(keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: data[key].as_tensor() for key in self.keys}}


class MarkAnnotatedOrgansd(MapTransform):
    """Set "annotated" to the organs that are in "label", or that "deleted_ids" lists as absent."""

    def __init__(self) -> None:
        super().__init__("label")

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        labels, label_ids = data["label"], np.arange(1, len(data["annotated"]) + 1)
        annotated = np.isin(label_ids, labels[labels > 0]) | np.isin(label_ids, data.get("deleted_ids", []))
        return {**data, "annotated": torch.from_numpy(annotated)}


def insert_partial_label_transforms(
    preprocessing: Compose, organs: Sequence[str], weights: Path | None, device: torch.device | str
) -> Compose:
    """Extend `preprocessing` so that organs missing from a label are unannotated, or get pseudo-labels.

    Args:
        preprocessing: the config's transforms, which include `ReadCased`.
        organs: the run's organs, in the order of their label ids.
        weights: the served weights, which predict the pseudo-labels, or None if there are none.
        device: the device for that prediction.
    """
    inserted = [MarkAnnotatedOrgansd(), *([build_pseudo_labeler(weights, organs, device)] if weights else [])]
    index = preprocessing.get_index_of_first(lambda transform: isinstance(transform, ReadCased)) + 1
    return Compose([*preprocessing.transforms[:index], *inserted, *preprocessing.transforms[index:]])


def load_label_cases(
    cases: Sequence[dict[str, str]],
    organs: Sequence[str] = (),
    weights: Path | None = None,
    device: torch.device | str = "cpu",
) -> list[dict[str, Any]]:
    """Convert MONAI Label's cases to dataset items, with their submitted organ names and deleted organs.

    Args:
        cases: dictionaries with the paths "image" and "label".
        organs: the run's organs, in the order of their label ids.
        weights: the served weights, whose prediction reveals deleted organs, or None if there are none.
        device: the device for that prediction.
    """
    read_datastore = cache(read_json_object)
    items = []
    for case in cases:
        image_path, label_path = resolve_user_path(case["image"]), resolve_user_path(case["label"])
        candidates = (parent / DATASTORE_NAME for parent in (*label_path.parents, *image_path.parents))
        datastore_path = next(filter(Path.is_file, candidates), None)
        item: dict[str, Any] = {"image": str(image_path), "label": str(label_path)}
        if datastore_path and (names := _get_submitted_names(read_datastore(datastore_path), label_path)):
            ids = read_scheme(names).ids
            item |= {
                "label_ids": ids,
                "allowed_ids": [label_id for group in ids.values() for label_id in group],
            }
        if weights:
            with suppress(InputError, FileNotFoundError):  # The data check reports all unreadable cases.
                item["deleted_ids"] = _load_deleted_ids(item, organs, weights, device)
        items.append(item)
    return items


def find_deleted_ids(labels: np.ndarray, prediction: np.ndarray) -> list[int]:
    """Return the label ids that the annotator deleted from `prediction` to obtain `labels`.

    `labels` is a correction of `prediction` only if most predicted organs are unedited. Any other label may
    be partial, so its missing organs do not count as deleted.
    """
    foreground = (labels > 0) | (prediction > 0)
    labels, prediction = labels[foreground], prediction[foreground]
    predicted_ids = np.unique(prediction[prediction > 0])
    scores = [compute_dice(labels == label_id, prediction == label_id) for label_id in predicted_ids]
    if sum(score >= MIN_UNEDITED_DICE for score in scores) <= len(scores) / 2:
        return []
    return np.setdiff1d(predicted_ids, labels).tolist()


def _load_deleted_ids(
    item: dict[str, Any], organs: Sequence[str], weights: Path, device: torch.device | str
) -> list[int]:
    """Find the deleted organs once per label, since later weights no longer reproduce the corrected mask."""
    key = compute_text_digest((item, organs, compute_file_digest(Path(item["label"]))))
    record_path = weights.parent.parent / "deleted_organs" / f"{key}.json"
    if not record_path.is_file():
        case = read_case(item, organs)
        prediction = predict_mask(load_network(weights).to(device), case.scan, organs)
        write_json(record_path, {"deleted_ids": find_deleted_ids(case.labels, prediction)})
    if deleted_ids := read_json_object(record_path)["deleted_ids"]:
        names = ", ".join(organs[label_id - 1] for label_id in deleted_ids)
        logger.info(f"{item['label']}: deleted from the model's mask, so learned as absent: {names}.")
    return deleted_ids


def _get_submitted_names(datastore: dict[str, Any], label_path: Path) -> dict[int, str]:
    """Return the segment names by label id. Slicer numbers segments by position, and sends `label_info`."""
    for image_id, entry in datastore.get("objects", {}).items():
        final = entry.get("labels", {}).get("final", {})
        if label_path.as_posix().endswith(f"/{image_id}{final.get('ext')}"):
            segments = final.get("info", {}).get("label_info") or []
            return {
                segment["idx"]: segment["name"] for segment in segments if {"idx", "name"} <= set(segment)
            }
    return {}
