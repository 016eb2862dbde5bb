"""Building training, validation and test data lists from a dataset's directory, without reading voxels."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.datasets import layouts
from monai_ext.datasets.bboxes import find_case_bbox, read_bboxes
from monai_ext.datasets.dicom_collection import DicomCollection, read_dicom_collection
from monai_ext.datasets.layouts import FileIndex, Layout, index_files, list_unsupported_files, match_files
from monai_ext.datasets.named_segments import build_segment_fields, identify_segments, open_named_segments
from monai_ext.datasets.pairing import (
    PairingResult,
    pair_by_directory,
    pair_by_name,
    pair_by_reference,
    pair_from_data_list,
)
from monai_ext.datasets.schemes import (
    SCHEMES,
    LabelScheme,
    SchemeSpec,
    get_annotated_names,
    get_label_names,
    read_scheme,
)
from monai_ext.datasets.splits import (
    SPLITS,
    complete_split,
    find_duplicate_cases,
    hold_out_test_cases,
    read_split_lists,
    read_split_table,
)
from monai_ext.datasets.unions import find_unions
from monai_ext.errors import InputError
from monai_ext.io.channels import CT_CHANNELS, find_secondary_channel_paths, is_ct_channel
from monai_ext.io.files import SLICER_SUFFIXES, has_suffix, is_image_file
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import write_atomically
from monai_ext.organs import ORGANS, normalize_organ_name

NON_CT_CHANNEL = re.compile(r"MR|T[12]|FLAIR|PET|ADC|DWI|US$|ULTRASOUND", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetSplits:
    """Items for `read_case`, by split. `errors` must be fixed before training; `skipped` is informational."""

    training: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    test: list[dict[str, Any]]
    layout: str
    synthetic: bool = False
    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def save_split(self, path: str | Path) -> None:
        """Write the case names of each split, in the format of `load_dataset`'s `split_file`."""
        names = {
            split: [item["name"] for item in getattr(self, split) for _ in range(item.get("repeats", 1))]
            for split in SPLITS
        }
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(json.dumps(names, indent=1) + "\n", encoding="utf-8")


def load_dataset(
    dataset_dir: str | Path,
    organs: Sequence[str],
    label_scheme: SchemeSpec | None = None,
    split_seed: int = 0,
    split_file: str | Path | None = None,
    split_unions: bool = True,
) -> DatasetSplits:
    """Find the cases in `dataset_dir` and split them.

    Errors of single cases are returned in `errors`. An unrecognized directory raises InputError.

    Args:
        dataset_dir: a directory in one of the layouts of docs/datasets.md.
        organs: the requested organ names. The data must annotate at least one.
        label_scheme: overrides the layout's label ids: a scheme's name, a JSON file, or text such as
            "liver=1,spleen=2".
        split_seed: the seed of the split, if the dataset specifies none.
        split_file: case names by split, as `DatasetSplits.save_split` writes them. Other cases are skipped.
            A training case that is listed n times gets `"repeats": n`.
        split_unions: divide a label such as "kidney" between the left and right organ, if `organs` has those.
    """
    root = Path(dataset_dir).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"{root}: no such directory. Give the directory of the unpacked dataset.")
    organs = [normalize_organ_name(organ) for organ in organs]
    files = index_files(root)
    json_path = _find_shallowest_file("dataset.json", files) or _find_first_fold_list(files)
    description = read_json_object(json_path) if json_path else {}
    channels = _get_channel_names(description)
    secondary_paths = find_secondary_channel_paths((path for _, path in files), len(channels))
    files = [(text, path) for text, path in files if path not in secondary_paths]
    detected_layouts, collection = _detect_layouts(root, files, description)

    result = PairingResult()
    for layout in detected_layouts:
        spec = label_scheme or layout.scheme or (json_path if description.get("labels") else None)
        scheme = read_scheme(spec) if spec else None
        if collection:
            pairs = pair_by_reference(collection, root)
        elif layout is layouts.SLICER:
            pairs = pair_by_directory(files, root)
        elif layout is layouts.DECATHLON and json_path:
            pairs = pair_from_data_list(layout, files, json_path, description)
        else:
            pairs = pair_by_name(layout, files, scheme)
        _add_label_fields(pairs, layout, scheme, organs, json_path or root)
        for item in pairs.items:
            if not _is_single_ct(channels, get_label_names(item)):
                item["channels"] = channels
            if (
                split_unions
                and "segments" not in item
                and (unions := find_unions(get_label_names(item), organs))
            ):
                item["unions"] = unions
        _check_annotated_organs(pairs, organs, json_path or root)
        _add_bboxes(pairs.items, layout, _find_shallowest_file("cropping.csv", files))
        if layout.split_table and (table_path := _find_shallowest_file(layout.split_table, files)):
            _apply_split(pairs, read_split_table(table_path), table_path)
        complete_split(pairs.items, layout.split_sizes, split_seed)
        if description.get("test") and json_path and json_path.name.lower() == "dataset.json":
            hold_out_test_cases(pairs.items, split_seed)
        if layout in (layouts.PLAIN, layouts.NNUNET):
            pairs.skipped += list_unsupported_files([Path(item["image"]) for item in pairs.items])
        result.items += pairs.items
        result.errors += pairs.errors
        result.skipped += pairs.skipped
    if split_file:
        _apply_split_file(result, Path(split_file), root)
    if not result.items and not result.errors:
        result.errors.append(f"{root}: contains no CT with a label. See docs/datasets.md for the layouts.")
        result.errors += result.skipped[:5]

    training, validation, test = ([item for item in result.items if item["split"] == s] for s in SPLITS)
    for item in validation + test:
        item.pop("repeats", None)
    return DatasetSplits(
        training,
        validation,
        test,
        layout="+".join(layout.name for layout in detected_layouts),
        synthetic=description.get("synthetic") is True,
        errors=result.errors + find_duplicate_cases(result.items),
        skipped=result.skipped,
    )


def _find_shallowest_file(name: str, files: FileIndex) -> Path | None:
    paths = sorted((path for _, path in files if path.name.lower() == name), key=lambda path: len(path.parts))
    if len(paths) > 1 and len(paths[0].parts) == len(paths[1].parts):
        raise InputError(f"{paths[0]}: there is also {paths[1]}. Give the directory of one dataset.")
    return paths[0] if paths else None


def _find_first_fold_list(files: FileIndex) -> Path | None:
    """Find dataset_0.json, the BTCV data list of MONAI's tutorials, if its image directory exists."""
    if json_path := _find_shallowest_file("dataset_0.json", files):
        entries = read_json_object(json_path).get("training")
        first = entries[0] if isinstance(entries, list) and entries else None
        if isinstance(first, dict) and (json_path.parent / str(first.get("image"))).parent.is_dir():
            return json_path
    return None


def _detect_layouts(
    root: Path, files: FileIndex, description: dict[str, Any]
) -> tuple[list[Layout], DicomCollection | None]:
    if description.get("training"):
        return [layouts.DECATHLON], None
    if description and match_files(layouts.NNUNET.image, files):
        return [layouts.NNUNET], None
    if with_labels := [layout for layout in layouts.GIBSON if match_files(layout.label, files)]:
        if with_images := [layout for layout in with_labels if match_files(layout.image, files)]:
            return with_images, None
        raise InputError(
            f"{root}: has Gibson's labels but no images. Put Pancreas-CT or BTCV's RawData in it."
        )
    matches = [
        layout
        for layout in (*layouts.PUBLIC, layouts.NNUNET, layouts.PLAIN)
        if match_files(layout.image, files) and match_files(layout.label, files)
    ][:1]
    if not matches or not any(is_image_file(path) for _, path in match_files(matches[0].label, files)):
        collection = read_dicom_collection(root)
        # Labels whose references an anonymizer broke can still be paired by name.
        if collection.labels or (collection.patients and not matches):
            return [layouts.DICOM], collection
    if matches:
        return matches, None
    if any(has_suffix(path, SLICER_SUFFIXES) for _, path in files):
        return [layouts.SLICER], None
    raise InputError(
        f"{root}: no images with labels in a known layout. "
        "Put them in images/ and labels/ under matching names, or see docs/datasets.md."
    )


def _get_channel_names(description: dict[str, Any]) -> list[str]:
    """Return the Decathlon's "modality" or nnU-Net's "channel_names", in the order of their indices."""
    modality = description.get("modality") or description.get("channel_names") or list(CT_CHANNELS)
    if isinstance(modality, dict):
        modality = [modality[index] for index in sorted(modality, key=lambda index: (len(index), index))]
    return list(map(str, modality if isinstance(modality, list) else [modality]))


def _is_single_ct(channels: list[str], label_names: list[str]) -> bool:
    """Return whether the images are one CT. A name such as "venous" is, if it labels abdominal organs."""
    if len(channels) > 1 or NON_CT_CHANNEL.match(channels[0]):
        return False
    return is_ct_channel(channels[0]) or not set(ORGANS).isdisjoint(label_names)


def _add_label_fields(
    pairs: PairingResult, layout: Layout, scheme: LabelScheme | None, organs: Sequence[str], source: Path
) -> None:
    """Add the fields by which `read_case` maps each item's labels to organs."""
    pairs.items = [i for i in pairs.items if "masks" in i or _resolve_segments(i, scheme, organs, pairs)]
    for item in pairs.items:
        if "masks" not in item and "segments" not in item:
            if scheme is None:
                raise InputError(
                    f"{source}: nothing says which id is which organ. "
                    f"Give --label_scheme: one of {', '.join(SCHEMES)}, or ids such as liver=1,spleen=2."
                )
            item.update(label_ids=scheme.ids, allowed_ids=scheme.allowed_ids)
            if scheme.optional_organs:
                item["if_drawn"] = list(scheme.optional_organs)
        if layout.has_unaligned_labels:
            item["unplaced_labels"] = True


def _check_annotated_organs(pairs: PairingResult, organs: Sequence[str], source: Path) -> None:
    names = {name for item in pairs.items for name in get_annotated_names(item)}
    if pairs.items and names.isdisjoint(organs):
        pairs.errors.append(
            f"{source}: annotates none of {', '.join(organs)}; it has {', '.join(sorted(names)[:20])}. "
            "Correct the names, or choose other organs."
        )


def _resolve_segments(
    item: dict[str, Any], scheme: LabelScheme | None, organs: Sequence[str], pairs: PairingResult
) -> bool:
    """Add the segments that the item's label files name, if any. Return whether the item is usable."""
    paths = item.pop("label_files", [Path(item["label"])])
    try:
        files = [file for path in paths if (file := open_named_segments(path))]
        mappings = [(f.path, mapping) for f in files if (mapping := identify_segments(f, scheme, organs))]
    except InputError as error:
        pairs.errors.append(str(error))
        return False
    if not mappings:
        return True
    item.update(build_segment_fields(sorted(mappings, key=lambda pair: -len(pair[1].numbers))))
    for path, mapping in mappings:
        if mapping.unknown:
            pairs.skipped.append(
                f"{path}: no organ is known by the names {', '.join(map(repr, mapping.unknown))}. "
                f'If one is, rename it or give --label_scheme "{mapping.unknown[0]} as ORGAN".'
            )
        if unused := [organ for organ in mapping.numbers if item["segments"][organ][0] != str(path)]:
            pairs.skipped.append(f"{path}: another file of this series gives {', '.join(unused)}")
    return bool(item["segments"])


def _add_bboxes(items: list[dict[str, Any]], layout: Layout, table_path: Path | None) -> None:
    if table_path and layout.bbox_publisher:
        bboxes = read_bboxes(table_path)
        for item in items:
            if bbox := find_case_bbox(bboxes, item["name"], layout.bbox_publisher):
                item["lps_box"] = bbox


def _apply_split_file(pairs: PairingResult, path: Path, root: Path) -> None:
    lists = read_split_lists(path)
    case_splits = {name: split for split, names in lists.items() for name in names}
    unknown = sorted(case_splits.keys() - {item["name"] for item in pairs.items})
    pairs.errors += [f"{path}: names {name}, which is not a case in {root}." for name in unknown]
    _apply_split(pairs, case_splits, path)
    for item in pairs.items:
        if (repeats := lists["training"].count(item["name"])) > 1:
            item["repeats"] = repeats


def _apply_split(pairs: PairingResult, case_splits: dict[str, str], source: Path) -> None:
    unlisted = [item for item in pairs.items if item["name"] not in case_splits]
    pairs.skipped += [f"{item['image']}: not listed in {source.name}" for item in unlisted]
    pairs.items = [i | {"split": case_splits[i["name"]]} for i in pairs.items if i["name"] in case_splits]
