"""Masks that a user has edited in a results directory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_ext.errors import InputError
from monai_ext.inferers.diagnostics import DIAGNOSTICS_KEY, InferenceDiagnostics
from monai_ext.io.discovery import ScanSource
from monai_ext.io.labels import read_label_map
from monai_ext.io.volume import Volume
from monai_ext.results.measurements import (
    CUT_OFF,
    OK,
    OrganRegion,
    Row,
    compute_organ_regions,
    compute_organ_table,
    find_label_ids,
)
from monai_ext.results.quality_control import QCResult, assess_case, flag_organ
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store.records import CaseRecord

CORRECTED_NOTE = "The mask was corrected by a person."
INCONSISTENT_WARNING = (
    "Several unflagged organs moved or changed more than twofold in the edited mask. "
    "Check that the editor kept the label ids and the orientation."
)
UNKNOWN_ID_WARNING = "The edited mask has label ids that are not among the case's organs."
MAX_INCONSISTENT_ORGANS = 2
# An edit within both tolerances leaves the organ's status as predicted.
VOLUME_RTOL, MEAN_HU_ATOL = 0.01, 1.0
# Bounding-box IoU above which two regions are the same structure, and below which an organ has moved.
SAME_REGION_IOU, MOVED_IOU = 0.8, 0.2
MAX_MEAN_HU_CHANGE = 40


class CorrectedSegmentation(Segmentation):
    """An edited mask as a result for the output writers, with the table and status of `record`."""

    def __init__(
        self, scan: Volume, labels: np.ndarray, source: ScanSource, model: ModelInfo, record: CaseRecord
    ) -> None:
        meta = {DIAGNOSTICS_KEY: InferenceDiagnostics(rotation=_get_world_transform(record))}
        model = replace(model, network_organs=[])  # `labels` already has the ids of the results.
        data = {"scan": scan, "pred": torch.from_numpy(labels)[None]}
        super().__init__(data | {"probabilities": MetaTensor(torch.empty(0), meta=meta)}, source, model)
        self.table, self.qc = list(record.organs), record.qc
        self.notes, self.warnings = list(record.notes), list(record.warnings)


def read_edited_labels(path: Path, scan: Volume, max_label_id: int) -> np.ndarray:
    """Read the mask at `path` onto the grid of `scan`, as uint8."""
    from monai_ext.metrics.sources import ASSUMED_ORIENTATION, align_labels  # A slow import, seldom needed.

    labels = align_labels(read_label_map(path, ASSUMED_ORIENTATION), scan, path)
    if not 0 <= labels.min() <= labels.max() <= max_label_id:
        raise InputError(f"{path}: has label ids outside 0 to {max_label_id}. Use those of labels.ctbl.")
    return labels.astype(np.uint8)


def assess_edited_mask(
    scan: Volume, labels: np.ndarray, record: CaseRecord, label_ids: Mapping[str, int]
) -> CaseRecord:
    """Return `record` with the table and status of an edited mask.

    Unedited organs and the scan keep their flags. An edited organ loses those that describe the prediction,
    and is checked for plausibility and against the prediction's ids and positions.

    Args:
        scan: the case's scan.
        labels: the edited mask, on the grid of `scan`.
        record: the case's record before this edit.
        label_ids: the id of each organ to measure.
    """
    predicted_rows = record.predicted_organs or record.organs
    predicted = {row["organ"]: row for row in predicted_rows}
    regions = compute_organ_regions(labels, label_ids)
    rows = compute_organ_table(
        replace(scan, affine=_get_world_transform(record) @ scan.affine), labels, label_ids
    )
    # Records of 0.5.0 and earlier have no regions, so only their measurements can be compared.
    edit_flags = {
        row["organ"]: _check_edit(row, regions, predicted, record.predicted_regions or {})
        for row in rows
        if _get_measurements(row) != _get_measurements(predicted.get(row["organ"]))
        or (
            record.predicted_regions is not None
            and regions.get(row["organ"]) != record.predicted_regions.get(row["organ"])
        )
    }
    inconsistent_count = sum(
        bool(edit_flags[row["organ"]]) or _has_suspect_volume(row, predicted.get(row["organ"]))
        for row in rows
        if row["organ"] in edit_flags
    )
    is_inconsistent = inconsistent_count > MAX_INCONSISTENT_ORGANS

    table = []
    for row in rows:
        original, flags = predicted.get(row["organ"]), edit_flags.get(row["organ"], [])
        if is_inconsistent and row["organ"] in edit_flags and not flags:
            flags = ["the edit may have changed its id or position"]
        if original and not flags and _is_close(row, original):
            table.append(row | {key: original.get(key) for key in ("status", "reason", "predicted_dice")})
        else:
            table.append(flag_organ(row, flags=flags))

    # The warnings about an empty prediction only explain why it is empty.
    was_empty = not any(row["volume_ml"] for row in predicted_rows)
    warnings = [] if was_empty and edit_flags else list(record.warnings)
    warnings += [INCONSISTENT_WARNING] if is_inconsistent else []
    warnings += [UNKNOWN_ID_WARNING] if find_label_ids(labels) - set(label_ids.values()) else []
    qc = assess_case(table, warnings)
    edit_notes = [CORRECTED_NOTE] if edit_flags else []
    derived_notes = (*record.warnings, CORRECTED_NOTE, INCONSISTENT_WARNING, UNKNOWN_ID_WARNING)
    return replace(
        record,
        qc=QCResult(qc.status, " ".join([*edit_notes, qc.reason]).strip(), qc.review_priority),
        notes=[*(note for note in record.notes if note not in derived_notes), *edit_notes, *warnings],
        organs=table,
        regions=regions,
        predicted_organs=predicted_rows,
    )


def _check_edit(
    row: Row,
    regions: Mapping[str, OrganRegion],
    predicted: Mapping[str, Row],
    predicted_regions: Mapping[str, OrganRegion],
) -> list[str]:
    """Return the flags that suggest an edited organ has the wrong id or position."""
    organ = row["organ"]
    if row["volume_ml"] is None:
        return []
    ious = {
        name: _compute_iou(regions[organ].bbox, region.bbox) for name, region in predicted_regions.items()
    }
    for name, other in predicted.items():
        overlaps = ious.get(name, 0) > max(SAME_REGION_IOU, ious.get(organ, 0))
        if name != organ and (overlaps or _get_measurements(other) == _get_measurements(row)):
            return [f"its edited voxels are those predicted for the {name.replace('_', ' ')}"]
    if not _is_unflagged(predicted.get(organ)):
        return []
    if ious.get(organ, 1) < MOVED_IOU:
        return ["the edit moved it away from its predicted position"]
    if abs(hu_change := _compute_hu_change(row, predicted[organ])) > MAX_MEAN_HU_CHANGE:
        return [f"the edit changed its mean density by {hu_change:+.0f} HU"]
    return []


def _has_suspect_volume(row: Row, original: Row | None) -> bool:
    """Return whether an unflagged organ's volume changed twofold, or not at all, as after a flip or shift."""
    if original is None or not _is_unflagged(original):
        return False
    ratio = (row["volume_ml"] or 0) / original["volume_ml"]
    return ratio == 1 or not 0.5 < ratio < 2


def _is_unflagged(row: Row | None) -> bool:
    return row is not None and row["status"] in (OK, CUT_OFF) and bool(row["volume_ml"])


def _is_close(row: Row, original: Row) -> bool:
    if not (row["volume_ml"] and original["volume_ml"]):
        return row["volume_ml"] == original["volume_ml"]
    has_close_volume = math.isclose(row["volume_ml"], original["volume_ml"], rel_tol=VOLUME_RTOL)
    return has_close_volume and abs(_compute_hu_change(row, original)) <= MEAN_HU_ATOL


def _compute_hu_change(row: Row, original: Row) -> float:
    return 0.0 if row["mean_hu"] is None else row["mean_hu"] - original["mean_hu"]  # None unless it is CT.


def _get_measurements(row: Row | None) -> tuple[float, float] | None:
    return (row["volume_ml"], row["mean_hu"]) if row and row["volume_ml"] else None


def _get_world_transform(record: CaseRecord) -> np.ndarray:
    return np.array(record.world_transform or np.eye(4))


def _compute_iou(first: Sequence[int], second: Sequence[int]) -> float:
    starts, stops = np.reshape([first, second], (2, 2, 3)).swapaxes(0, 1)
    intersection = np.maximum(stops.min(axis=0) - starts.max(axis=0), 0).prod()
    return float(intersection / ((stops - starts).prod(axis=1).sum() - intersection))
