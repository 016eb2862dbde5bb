"""Mapping the segments of Slicer, DICOM SEG and RTSTRUCT files to organs, by name or else by code."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.datasets.schemes import KNOWN_ORGANS, LabelScheme, include_lesions, is_lesion
from monai_ext.io.files import NIFTI_SUFFIXES, has_suffix
from monai_ext.io.segments import Segment, SegmentFile, open_segments
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS, normalize_organ_name

_PLACEHOLDER_NAME = re.compile(r"(segment|label)?_?\d*")
# Planning volumes derived from an organ often keep its code.
_PLANNING_VOLUME_NAME = re.compile(r"[gcip]tv|prv|(^|_)(opt|ring|margin|minus|\d+_?[mc]m)($|_)")


@dataclass(frozen=True)
class SegmentMapping:
    """Each organ's segment numbers, and the original names of the segments that match no organ."""

    numbers: dict[str, list[int]]
    unknown: list[str]


def open_named_segments(path: Path) -> SegmentFile | None:
    """Call `open_segments`, except for NIfTI files, which have no segments and are not accessed."""
    return None if has_suffix(path, NIFTI_SUFFIXES) else open_segments(path)


def identify_segments(
    file: SegmentFile, scheme: LabelScheme | None = None, organs: Collection[str] = ()
) -> SegmentMapping | None:
    """Map a file's segments to `KNOWN_ORGANS`, `organs` and the organs of `scheme`.

    Return None for a plain label map whose segments have placeholder names, to which `scheme`'s ids apply.
    """
    scheme = scheme or LabelScheme({})
    known = {*KNOWN_ORGANS, *organs, *scheme.ids, *scheme.aliases.values()}
    names = {segment: normalize_organ_name(segment.name) for segment in file.segments}
    names = {segment: scheme.aliases.get(name, name) for segment, name in names.items()}
    numbers: dict[str, list[int]] = {}
    for segment, name in names.items():
        if name not in known and not is_lesion(name) and not _PLANNING_VOLUME_NAME.search(name):
            organ = _find_organ_by_code(segment, known)
            name = organ if organ and organ not in names.values() else name
        numbers.setdefault(name, []).append(segment.number)
    numbers = {name: group for name, group in include_lesions(numbers).items() if name in known}
    if not numbers and all(s.value and _PLACEHOLDER_NAME.fullmatch(name) for s, name in names.items()):
        return None
    used = {number for group in numbers.values() for number in group}
    return SegmentMapping(numbers, [segment.name for segment in file.segments if segment.number not in used])


def build_segment_fields(mappings: Sequence[tuple[Path, SegmentMapping]]) -> dict[str, Any]:
    """Return an item's fields for one scan's label files. Each organ comes from the first file with it."""
    segments: dict[str, list[Any]] = {}
    for path, mapping in mappings:
        for organ, numbers in mapping.numbers.items():
            segments.setdefault(organ, [str(path), numbers])
    return {
        "label": str(mappings[0][0]),
        "segments": segments,
        "label_ids": {organ: numbers for organ, (_, numbers) in segments.items()},
        "allowed_ids": None,
        "if_drawn": list(segments),
    }


def add_segment_fields(item: dict[str, Any]) -> dict[str, Any]:
    """Complete another tool's item with the segments that its label file names. They override its ids."""
    if "segments" in item or "masks" in item or not (file := open_named_segments(Path(item["label"]))):
        return item
    names = {normalize_organ_name(segment.name) for segment in file.segments}
    mapping = identify_segments(file, organs=[n for n in names if not _PLACEHOLDER_NAME.fullmatch(n)])
    return item | build_segment_fields([(file.path, mapping)]) if mapping else item


def read_segments(segments: Mapping[str, Sequence[Any]], organs: Sequence[str], like: Volume) -> np.ndarray:
    """Read an item's "segments" as a uint8 map on the grid of `like`, in which id n is `organs[n - 1]`."""
    requested = {label_id: segments[organ] for label_id, organ in enumerate(organs, 1) if organ in segments}
    paths = {path for path, _ in requested.values()}
    files = {path: file for path in paths if (file := open_segments(Path(path)))}
    return merge_segments({i: (files[path], numbers) for i, (path, numbers) in requested.items()}, like)


def merge_segments(segments: Mapping[int, tuple[SegmentFile, Sequence[int]]], like: Volume) -> np.ndarray:
    """Rasterize each label id's segments into one map. Overlaps go to the smaller, such as a hepatic vein."""
    labels, voxel_counts = np.zeros_like(like.array, np.uint8), np.full(256, np.inf)
    for label_id, (file, numbers) in segments.items():
        mask = file.rasterize(numbers, like)
        voxel_counts[label_id] = np.count_nonzero(mask)
        # Transposed, since scans are in Fortran order and boolean indexing iterates in C order.
        previous = labels.T[mask.T]
        labels.T[mask.T] = np.where(voxel_counts[previous] < voxel_counts[label_id], previous, label_id)
    return labels


def _find_organ_by_code(segment: Segment, known: Collection[str]) -> str | None:
    if (name := normalize_organ_name(segment.code_meaning)) in known:
        return name
    if organ := _get_organs_by_code().get(segment.code) if segment.code else None:
        # The code's meaning is in another language, or only the segment's name has the side.
        sides = [text.partition("_")[0] for text in (name, normalize_organ_name(segment.name))]
        return next((n for n in (organ, *(f"{side}_{organ}" for side in sides)) if n in known), None)
    return None


@cache
def _get_organs_by_code() -> dict[str, str]:
    from monai_ext.io.dicom_export.base import get_organ_code

    # The combined veins are exported under the code of the portal vein, which is only a part of them.
    organs = [re.sub(r"^(left|right)_", "", organ) for organ in ORGANS if "_and_" not in organ]
    return {get_organ_code(organ)[0].value: organ for organ in organs}
