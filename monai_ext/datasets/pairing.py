"""Pairing images with their labels, by name or reference and never by position in a list."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.datasets.dicom_collection import DicomCollection
from monai_ext.datasets.layouts import PLAIN, FileIndex, FileMatch, Layout, match_files
from monai_ext.datasets.schemes import LabelScheme
from monai_ext.datasets.splits import SPLIT_ALIASES, SPLITS, get_repeat_count
from monai_ext.errors import InputError
from monai_ext.io.files import SLICER_SUFFIXES, get_case_name, has_suffix, is_image_file, resolve_entry_path
from monai_ext.organs import normalize_organ_name


@dataclass
class PairingResult:
    """Items, whose "split" is the dataset's or None, with a message for each error and skipped file."""

    items: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def pair_by_name(layout: Layout, files: FileIndex, scheme: LabelScheme | None) -> PairingResult:
    """Pair the images and labels for which the layout's patterns give the same `key`."""
    images: dict[str, list[FileMatch]] = defaultdict(list)
    labels: dict[str, list[FileMatch]] = defaultdict(list)
    result = PairingResult()
    for by_key, pattern in ((images, layout.image), (labels, layout.label)):
        for groups, path in match_files(pattern, files):
            by_key[groups["key"]].append((groups, path))
    for key, matches in images.items():
        (groups, image), *duplicates = _merge_dicom_directories(matches)
        split = SPLIT_ALIASES.get((groups.get("split") or "").lower())
        if layout.is_mri(groups["name"]):
            result.skipped.append(f"{image}: MRI")
        elif key not in labels and (layout.has_unlabeled_images or split == "test"):
            result.skipped.append(f"{image}: no label is published for it")
        elif duplicates:
            result.errors.append(f"{image}: {duplicates[0][1]} is the same case. Remove or rename one.")
        elif key not in labels:
            result.errors.append(f"{image}: has no label. Add one with a matching name, or remove the image.")
        else:
            try:
                item = _build_item(groups["name"], image, groups.get("patient"), split)
                result.items.append(item | _build_label_fields(labels[key], scheme))
            except InputError as error:
                result.errors.append(str(error))
    for key in sorted(labels.keys() - images.keys()):
        label_path = labels[key][0][1]
        if key in layout.withdrawn_keys or layout.is_mri(key):
            result.skipped.append(f"{label_path}: no CT is published for it")
        else:
            result.errors.append(f"{label_path}: has no image. Add the image, or remove the label.")
    return result


def pair_by_reference(collection: DicomCollection, root: Path) -> PairingResult:
    """Build an item for each labelled series. The caller reads its "label_files"."""
    result = PairingResult(errors=list(collection.errors), skipped=list(collection.skipped))
    for source, paths in collection.labels.items():
        parts = source.path.relative_to(root).parts
        split = _find_split_in_path(parts)
        matches = match_files(
            PLAIN.image, [("/".join([*parts[:-1], get_case_name(source.path), ""]), source.path)]
        )
        is_only_series = sum(source.path == other.path for other in collection.labels) == 1
        is_plain_layout = matches and is_only_series and len(parts) <= 2 + bool(split)
        name = matches[0][0]["name"] if is_plain_layout else source.name
        item = _build_item(name, source.path, collection.patients[source], split)
        result.items.append(item | {"series": source.series, "label": str(paths[0]), "label_files": paths})
    return result


def pair_by_directory(files: FileIndex, root: Path) -> PairingResult:
    """Pair each Slicer segmentation with the scan of its name in its directory, or the only scan there."""
    result, scans = PairingResult(), defaultdict(list)
    for pattern_text, path in files:
        if pattern_text and not has_suffix(path, SLICER_SUFFIXES):
            scans[path.parent].append(path)
    for label in (path for _, path in files if has_suffix(path, SLICER_SUFFIXES)):
        same_name = [scan for scan in scans[label.parent] if get_case_name(scan) == get_case_name(label)]
        candidates, parts = same_name or scans[label.parent], label.parent.relative_to(root).parts
        if len(candidates) != 1:
            result.errors.append(
                f"{label}: matches {len(candidates)} scans in its directory. Give it its scan's name."
            )
            continue
        name, patient = (
            "_".join([*parts, get_case_name(candidates[0])]),
            None if same_name else "_".join(parts),
        )
        item = _build_item(name, candidates[0], patient, _find_split_in_path(parts))
        result.items.append(item | {"label": str(label)})
    paired = {item["image"] for item in result.items}
    unpaired = [scan for paths in scans.values() for scan in paths if str(scan) not in paired]
    result.skipped += [f"{scan}: no segmentation in its directory" for scan in unpaired]
    return result


def pair_from_data_list(
    layout: Layout, files: FileIndex, json_path: Path, description: dict[str, Any]
) -> PairingResult:
    """Take the pairs in a Decathlon dataset.json, and those of held-out directories that it omits."""
    result, listed = PairingResult(), set()
    by_name = pair_by_name(layout, files, None).items
    held_out = {Path(item["image"]): item for item in by_name if item["split"] != "training"}
    for split in SPLITS:
        entries = description.get(split) or []
        for entry in entries if isinstance(entries, list) else [None]:
            fields = {"image": entry} if isinstance(entry, str) else entry
            if not isinstance(fields, dict) or not isinstance(fields.get("image"), str):
                raise InputError(
                    f'{json_path}: "{split}" must be a list of {{"image": path, "label": path}}.'
                )
            image = _resolve_listed_path(json_path, fields["image"])
            label = _resolve_listed_path(json_path, str(fields["label"])) if fields.get("label") else None
            if label is None and image in held_out:
                label = Path(held_out[image]["label"])
            name = get_case_name(image).removesuffix("_0000")
            listed.add(image)
            if layout.is_mri(name):
                result.skipped.append(f"{image}: MRI")
            elif label is None and split == "test":
                result.skipped.append(f"{image}: no label is published for it")
            elif label is None:
                result.errors.append(f'{image}: has no label. Add its "label" to {json_path.name}.')
            elif missing := [path for path in (image, label) if not path.exists()]:
                result.errors += [f"{path}: is listed in {json_path.name} but missing." for path in missing]
            else:
                item = _build_item(name, image, fields.get("patient"), split) | {"label": str(label)}
                if "series" in fields:
                    item["series"] = str(fields["series"])
                if "repeats" in fields:
                    item["repeats"] = get_repeat_count(fields)
                result.items.append(item)
    # WORD's dataset.json omits imagesVal.
    for image, item in held_out.items():
        if image not in listed and not description.get(item["split"]):
            result.items.append(item)
            listed.add(image)
    unlisted = [path for _, path in match_files(layout.image, files) if path not in listed]
    result.skipped += [f"{path}: not listed in {json_path.name}" for path in unlisted]
    return result


def _merge_dicom_directories(matches: list[FileMatch]) -> list[FileMatch]:
    """Replace a case's several DICOM directories by their parent, in which `read_scan` selects the series."""
    if len(matches) == 1 or any(is_image_file(path) for _, path in matches):
        return matches
    groups, parent = matches[0][0], Path(os.path.commonpath([path for _, path in matches]))
    return [(groups, parent)] if groups["name"] in parent.parts else matches


def _find_split_in_path(parts: tuple[str, ...]) -> str | None:
    return next((SPLIT_ALIASES[part.lower()] for part in parts if part.lower() in SPLIT_ALIASES), None)


def _build_item(name: str, image: Path, patient: object, split: str | None) -> dict[str, Any]:
    # BIDS names a patient's visits sub-01_ses-1, sub-01_ses-2.
    patient = patient or re.sub(r"^(sub-[^_]+)_.*", r"\1", name)
    return {"name": name, "image": str(image), "patient": str(patient), "split": split}


def _resolve_listed_path(json_path: Path, text: str) -> Path:
    path = resolve_entry_path(Path(os.path.normpath(json_path.parent / text.strip().replace("\\", "/"))))
    # nnU-Net 1 lists its images without their channel number.
    stem = get_case_name(path)
    channel_path = path.with_name(f"{stem}_0000{path.name[len(stem) :]}")
    return channel_path if not path.exists() and channel_path.exists() else path


def _build_label_fields(matches: list[FileMatch], scheme: LabelScheme | None) -> dict[str, Any]:
    (groups, first_path), *duplicates = matches
    if "organ" not in groups:
        if duplicates:
            raise InputError(f"{first_path}: {duplicates[0][1]} labels the same case. Remove or rename one.")
        return {"label": str(first_path)}
    organs_by_id = {str(ids[0]): organ for organ, ids in scheme.ids.items()} if scheme else {}
    masks: dict[str, str] = {}
    for groups, path in matches:
        masks.setdefault(
            organs_by_id.get(groups["organ"]) or normalize_organ_name(groups["organ"]), str(path)
        )
    return {"label": str(first_path.parent), "masks": masks}
