"""Reading a case: a scan, with its labels on its voxel grid and in the model's label ids."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import aff2axcodes, apply_orientation, io_orientation, ornt_transform

from monai_ext.datasets.bboxes import reorient_bbox
from monai_ext.datasets.named_segments import add_segment_fields, read_segments
from monai_ext.datasets.schemes import is_lesion, select_organ_masks
from monai_ext.datasets.unions import split_union
from monai_ext.errors import InputError, find_input_error
from monai_ext.io.channels import CT_CHANNELS, load_scan
from monai_ext.io.labels import has_orientation, read_label_map, resample_labels
from monai_ext.io.volume import Volume, format_size
from monai_ext.organs import normalize_organ_name

MIN_FRACTION_IN_BBOX = 0.5
MAX_OFFSET_VOXELS = 0.75  # Tools differ by half a voxel on a grid's origin.
SOFT_TISSUE_HU = (-40, 260)  # Includes a fatty liver and excludes fat.
MIN_SOFT_TISSUE_FRACTION = 0.8
HOMOGENEITY_TOLERANCE_HU = 30
MIN_HOMOGENEITY_MARGIN = 0.02
MAX_SAMPLED_VOXELS = 50_000


@dataclass(frozen=True)
class LabeledScan:
    """A scan with its labels.

    Attributes:
        labels: uint8 on the scan's grid, in which id n is `organs[n - 1]` and 0 is the background.
        annotated: for each organ, whether the dataset labels it. True even if the patient lacks it.
        box: the box from cropping.csv, as (2, 3) start and exclusive stop indices into `scan.array`.
    """

    scan: Volume
    labels: np.ndarray
    annotated: tuple[bool, ...]
    box: np.ndarray | None = None


def read_case(item: dict[str, Any], organs: Sequence[str]) -> LabeledScan:
    """Read a scan, in Hounsfield units if it is CT, with its labels on its (i, j, k) grid.

    Args:
        item: from `load_dataset`. If it has only the paths "image" and "label", the ids are the model's.
        organs: organ names. In the returned labels, id n is `organs[n - 1]`.
    """
    organs = [normalize_organ_name(organ) for organ in organs]
    scan = load_scan(Path(item["image"]), item.get("channels", CT_CHANNELS), series=item.get("series"))
    # A union is read as an additional class, and then divided between its two organs.
    unions = {
        name: sides
        for name, sides in item.get("unions", {}).items()
        if name not in organs and set(sides) <= set(organs)
    }
    organ_count, organs = len(organs), [*organs, *unions]
    item = add_segment_fields(item)
    if "segments" in item:
        labels = read_segments(item["segments"], organs, scan)
    elif "masks" in item:
        labels = _merge_organ_masks(item["masks"], organs, scan)
    else:
        if "label_ids" not in item:
            model_ids = {organ: [label_id] for label_id, organ in enumerate(organs, 1)}
            item = item | {"label_ids": model_ids, "allowed_ids": list(range(1, len(organs) + 1))}
        labels = _read_remapped_labels(item, organs, scan)
    annotated = dict(zip(organs, _get_annotated_flags(item, organs, labels), strict=True))
    for name, sides in unions.items():
        split_union(labels, organs.index(name) + 1, [organs.index(side) + 1 for side in sides], scan)
        annotated |= dict.fromkeys(sides, annotated[name])
    bbox = _get_validated_bbox(item, scan, labels) if "lps_box" in item else None
    return LabeledScan(scan, labels, tuple(annotated[organ] for organ in organs[:organ_count]), bbox)


def map_cases[T](
    function: Callable[[dict[str, Any]], T], items: Sequence[dict[str, Any]], thread_count: int
) -> tuple[list[T], list[str]]:
    """Apply `function` to all items in threads. Return the results, and a message for each InputError."""

    def process_item(item: dict[str, Any]) -> T | str:
        try:
            return function(item)
        except Exception as error:
            if cause := find_input_error(error):
                return format_case_error(item, cause)
            raise

    with ThreadPoolExecutor(thread_count) as pool:
        results = list(pool.map(process_item, items))
    return [r for r in results if not isinstance(r, str)], [r for r in results if isinstance(r, str)]


def format_case_error(item: dict[str, Any], error: InputError) -> str:
    """Prefix the message with the item's image path, unless it already names one of the item's files."""
    has_path = any(str(item[key]) in str(error) for key in ("image", "label"))
    return str(error) if has_path else f"{item['image']}: {error}"


def _get_annotated_flags(item: dict[str, Any], organs: Sequence[str], labels: np.ndarray) -> tuple[bool, ...]:
    """Return whether `item` annotates each organ. Those under "if_drawn" need a voxel in `labels`.

    Templates leave empty segments for organs that were not drawn, which must not be learnt as background.
    """
    listed, optional = item["masks"] if "masks" in item else item["label_ids"], item.get("if_drawn", ())
    return tuple(
        organ in listed and (organ not in optional or bool((labels == label_id).any()))
        for label_id, organ in enumerate(organs, 1)
    )


def _read_remapped_labels(item: dict[str, Any], organs: Sequence[str], scan: Volume) -> np.ndarray:
    path, source_ids = item["label"], item["label_ids"]
    source = _read_oriented_labels(path, scan)
    flat = source.array.ravel("K")
    # Only the last voxel of each run of equal values: far fewer to sort.
    present_ids = {*np.unique(flat[:-1][flat[:-1] != flat[1:]]).tolist(), int(flat[-1])} - {0}
    if item.get("allowed_ids") is not None and (unknown := sorted(present_ids - set(item["allowed_ids"]))):
        raise InputError(
            f"{path}: contains ids that its scheme gives to no organ ({str(unknown[:10])[1:-1]}). "
            "Correct the labels, or give the right --label_scheme."
        )
    if item.get("unplaced_labels"):
        solid_ids = source_ids.get("liver") or source_ids.get("pancreas") or []
        aligned = _align_by_intensity(source, scan, solid_ids, path)
    else:
        aligned = _align_by_header(source, scan, path)
    labels = np.zeros_like(aligned, dtype=np.uint8)
    # A class that is part of another, such as a tumor, has fewer source ids and is written after it.
    for label_id, organ in sorted(enumerate(organs, 1), key=lambda pair: -len(source_ids.get(pair[1], ()))):
        for source_id in present_ids.intersection(source_ids.get(organ, ())):
            np.copyto(labels, label_id, where=aligned == source_id, casting="unsafe")
    return labels


def _merge_organ_masks(masks: dict[str, str], organs: Sequence[str], scan: Volume) -> np.ndarray:
    labels = np.zeros_like(scan.array, dtype=np.uint8)
    # Lesions are written last, since their organs include them.
    for label_id, organ in sorted(enumerate(organs, 1), key=lambda pair: is_lesion(pair[1])):
        for path in select_organ_masks(organ, masks):
            mask = _align_by_header(_read_oriented_labels(path, scan), scan, path)
            np.copyto(labels, label_id, where=mask != 0, casting="unsafe")
    return labels


def _read_oriented_labels(path: str, scan: Volume) -> Volume:
    """Read a label map. If its header has no orientation, it takes the affine of `scan`."""
    labels = read_label_map(path, orientation="".join(aff2axcodes(scan.affine)))
    if has_orientation(labels):
        return labels
    if labels.array.shape != scan.array.shape:
        raise InputError(
            f"{path}: states no orientation, and has {format_size(labels.array.shape)} voxels where its scan "
            f"has {format_size(scan.array.shape)}. Save it again with the scan's geometry."
        )
    return Volume(labels.array, scan.affine)


def _align_by_header(labels: Volume, scan: Volume, path: str) -> np.ndarray:
    """Resample `labels` to the scan's grid.

    Labels of the scan's shape were drawn on it, so a header that offsets them from it is rejected.
    """
    try:
        aligned = resample_labels(labels, scan)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if sorted(labels.array.shape) == sorted(scan.array.shape):
        corners = np.array([[0, 0, 0], np.subtract(labels.array.shape, 1)])
        scan_corners = np.sort(apply_affine(np.linalg.solve(scan.affine, labels.affine), corners), axis=0)
        offset = np.abs(scan_corners - [[0, 0, 0], np.subtract(scan.array.shape, 1)]).max(axis=0)
        if offset.max() > MAX_OFFSET_VOXELS:
            raise InputError(
                f"{path}: has its scan's size, but its header puts it "
                f"{np.linalg.norm(offset * scan.spacing):.0f} mm away. "
                "Save it again with the scan's origin, spacing and orientation."
            )
    return aligned


def _align_by_intensity(labels: Volume, scan: Volume, solid_ids: list[int], path: str) -> np.ndarray:
    """Flip `labels` on the scan's grid so that the organ with `solid_ids` covers homogeneous soft tissue.

    TCIA's labels have origin 0 and may have a flipped axis. The header's directions are kept unless one
    flip fits clearly better than all others.
    """
    array = apply_orientation(
        labels.array, ornt_transform(io_orientation(labels.affine), io_orientation(scan.affine))
    )
    if array.shape != scan.array.shape:
        raise InputError(
            f"{path}: has {format_size(array.shape)} voxels and its scan {format_size(scan.array.shape)}. "
            "Check that the series is complete."
        )
    voxels = np.argwhere(np.isin(array, solid_ids))
    if not len(voxels):
        raise InputError(f"{path}: has no liver or pancreas by which to align it with its scan. Remove it.")
    voxels = voxels[:: len(voxels) // MAX_SAMPLED_VOXELS + 1]
    homogeneity = {}
    for flips in product((False, True), repeat=3):
        values = scan.array[tuple(np.where(flips, np.array(array.shape) - 1 - voxels, voxels).T)]
        if np.mean((values >= SOFT_TISSUE_HU[0]) & (values <= SOFT_TISSUE_HU[1])) >= MIN_SOFT_TISSUE_FRACTION:
            # A flipped liver can overlap a large spleen, but never a single tissue throughout.
            homogeneity[flips] = np.mean(np.abs(values - np.median(values)) <= HOMOGENEITY_TOLERANCE_HU)
    threshold = max(homogeneity.values(), default=0) - MIN_HOMOGENEITY_MARGIN
    candidates = [flips for flips, value in homogeneity.items() if value >= threshold]
    if not candidates or (len(candidates) > 1 and any(candidates[0])):
        raise InputError(
            f"{path}: no single orientation puts its organs on homogeneous soft tissue. "
            "Check that the label and the scan are of the same case."
        )
    return np.flip(array, tuple(np.flatnonzero(candidates[0]).tolist()))


def _get_validated_bbox(item: dict[str, Any], scan: Volume, labels: np.ndarray) -> np.ndarray:
    bbox = reorient_bbox(item["lps_box"], scan, item["image"])
    if np.count_nonzero(labels[tuple(map(slice, *bbox))]) < MIN_FRACTION_IN_BBOX * np.count_nonzero(labels):
        raise InputError(
            f"{item['image']}: its box in cropping.csv misses its organs. "
            "If the scan was cropped or resampled, correct the row or remove the file."
        )
    return bbox
