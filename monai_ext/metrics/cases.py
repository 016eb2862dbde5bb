"""Scoring of one case under a protocol, with one row per organ."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from monai_ext.errors import InputError
from monai_ext.metrics.organ import (
    RATIO_COLUMNS,
    compute_organ_scores,
    get_length_columns,
    get_worst_scores,
)

PROTOCOLS = ("native", "box", "paper")
PAPER_SPATIAL_SIZE = 144
THREAD_COUNT = 2  # The liver is half of the work, so more threads would only add memory.

type ScoreRow = dict[str, Any]


def validate_protocol(protocol: str) -> None:
    """Raise `InputError` unless `protocol` is one of `PROTOCOLS`."""
    if protocol not in PROTOCOLS:
        raise InputError(f"Unknown scoring protocol {protocol!r}. Choose from: {', '.join(PROTOCOLS)}.")


def score_case(
    case: str,
    prediction: np.ndarray | None,
    reference: np.ndarray,
    spacing: Sequence[float] | np.ndarray,
    organs: dict[str, int],
    box: np.ndarray | None = None,
    protocol: str = "native",
) -> list[ScoreRow]:
    """Score two 3D label maps with the same voxel grid and label ids. docs/scoring.md defines the columns.

    Args:
        case: value of the `case` column.
        prediction: predicted label map. None gives every organ the worst scores.
        reference: reference label map.
        spacing: voxel size in mm along each array axis.
        organs: label id of each organ to score. List only organs that the reference annotates.
        box: start and stop indices of the ROI, of shape (2, 3). Required unless `protocol` is "native".
        protocol: "native" scores the full grid and "box" the ROI. "paper" resamples the ROI to 144 voxels
            per axis, and adds distance columns in those voxels.
    """
    validate_protocol(protocol)
    has_prediction = prediction is not None
    prediction = np.zeros_like(reference) if prediction is None else prediction
    if reference.ndim != 3 or prediction.shape != reference.shape:
        raise InputError(
            f"{case}: prediction has shape {prediction.shape} and reference has shape {reference.shape}. "
            "Resample both to one 3D grid."
        )
    if protocol != "native":
        roi = _get_roi_slices(case, box, reference.shape, protocol)
        prediction, reference = prediction[roi], reference[roi]
    spacings = {"mm": np.asarray(spacing, dtype=float)}
    if protocol == "paper":
        size = PAPER_SPATIAL_SIZE
        # "mm" is last, so that the reported surface Dice is the one with a tolerance in mm.
        spacings = {"voxels": np.ones(3), "mm": spacings["mm"] * reference.shape / size}
        centers = np.ix_(*((2 * np.arange(size) + 1) * length // (2 * size) for length in reference.shape))
        prediction, reference = prediction[centers], reference[centers]

    diagonals = {unit: float(np.linalg.norm(step * reference.shape)) for unit, step in spacings.items()}
    voxel_ml = float(spacings["mm"].prod()) / 1000
    bboxes = _find_label_bboxes(prediction, reference, set(organs.values()))

    def score_organ(organ: str, label_id: int) -> ScoreRow:
        bbox = bboxes[label_id]
        masks = [np.ascontiguousarray(labels[bbox] == label_id) for labels in (prediction, reference)]
        prediction_ml, reference_ml = (int(np.count_nonzero(mask)) * voxel_ml for mask in masks)
        status = _get_status(prediction_ml > 0, reference_ml > 0) if has_prediction else "no_prediction"
        row: ScoreRow = {"case": case, "organ": organ, "status": status, "protocol": protocol}
        for unit, step in spacings.items():
            if status == "found":
                row |= compute_organ_scores(masks[0], masks[1], step, unit)
            elif status == "absent":
                row |= dict.fromkeys(RATIO_COLUMNS + get_length_columns(unit))
            else:
                row |= get_worst_scores(diagonals[unit], unit)
        volumes = {"reference_ml": reference_ml, "prediction_ml": prediction_ml}
        return row | volumes | {"volume_error_ml": prediction_ml - reference_ml}

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(score_organ, organs, organs.values()))


def _get_status(in_prediction: bool, in_reference: bool) -> str:
    if in_reference:
        return "found" if in_prediction else "missed"
    return "invented" if in_prediction else "absent"


def _get_roi_slices(
    case: str, box: np.ndarray | None, shape: tuple[int, ...], protocol: str
) -> tuple[slice, ...]:
    if box is None:
        raise InputError(f"{case}: protocol {protocol!r} requires a box. Specify one, or use 'native'.")
    start, stop = np.clip(np.asarray(box).astype(int), 0, shape)
    if (stop <= start).any():
        raise InputError(
            f"{case}: box {np.asarray(box).tolist()} contains no voxel of a grid of shape {shape}. "
            "Check that it belongs to this scan."
        )
    return tuple(map(slice, start, stop))


def _find_label_bboxes(
    prediction: np.ndarray, reference: np.ndarray, label_ids: set[int]
) -> dict[int, tuple[slice, ...]]:
    """Find each label's bounding box over both maps, slice by slice to avoid full-size temporaries."""
    axis = int(np.argmax(reference.strides))
    projections = {label_id: [np.zeros(size, bool) for size in reference.shape] for label_id in label_ids}
    for label_map in (prediction, reference):
        for index, plane in enumerate(np.moveaxis(label_map, axis, 0)):
            low, high = plane.min(), plane.max()
            for label_id, lines in projections.items():
                if low <= label_id <= high and (mask := plane == label_id).any():
                    rows, columns = lines[:axis] + lines[axis + 1 :]
                    rows |= mask.any(axis=1)
                    columns |= mask.any(axis=0)
                    lines[axis][index] = True
    return {label_id: tuple(map(_find_extent, lines)) for label_id, lines in projections.items()}


def _find_extent(projection: np.ndarray) -> slice:
    indices = np.flatnonzero(projection)
    return slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, 1)
