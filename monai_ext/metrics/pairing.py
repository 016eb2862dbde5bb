"""Discovery of each case's masks, and pairing of predictions with references by name."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from monai_ext.datasets.dicom_collection import find_dicom_labels
from monai_ext.datasets.schemes import KNOWN_ORGANS
from monai_ext.errors import InputError
from monai_ext.io.files import get_case_name, is_hidden, is_image_file
from monai_ext.io.labels import read_label_map
from monai_ext.io.segments import is_label_file
from monai_ext.organs import ORGANS, normalize_organ_name

_ROLE = r"(?:image|img|ct|volume|labels?|mask|segmentation|seg|gt|ref|reference|pred|prediction|trans)"
# Names of other files that a directory with one file per organ commonly contains.
_COMPANION_NAME = re.compile(rf"tumou?r|cancer|lesion|mass|cyst|vessel|^{_ROLE}$")
_AFFIXES = re.compile(rf"^(?:{_ROLE}|pancreas)(?:[-_]|(?=\d))|(?:[-_.]{_ROLE})+$")


def find_organ_files(directory: Path) -> dict[str, Path]:
    """Map organ names to masks in a directory with one file per organ. Return {} for any other path."""
    files = {normalize_organ_name(get_case_name(path)): path for path in _list_images(directory)}
    return {} if files.keys().isdisjoint(ORGANS) else files


def find_cases(path: Path) -> dict[str, Path]:
    """Map each case name under `path` to its label map, or to its directory with one file per organ."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory.")
    if path.is_file():
        return {get_case_name(path): path}
    if collection := find_dicom_labels(path):
        return collection
    if _is_single_case(path):
        directory = path.absolute()
        return {(directory.parent if directory.name == "segmentations" else directory).name: path}
    cases: dict[str, Path] = {}
    files = sorted(filter(is_label_file, path.iterdir()))
    for name, source in [(get_case_name(file), file) for file in files] or _find_nested_cases(path):
        if cases.setdefault(name, source) != source:
            raise InputError(f"{source}: {cases[name].name} has the same case name. Remove or rename one.")
    if not cases:
        raise InputError(
            f"{path}: contains no masks. Specify the directory of the label maps, SEG or RTSTRUCT files."
        )
    return cases


def pair_cases(predictions: dict[str, Path], references: dict[str, Path]) -> dict[str, Path]:
    """Map reference names to predictions: first by equal names, then by equal names without affixes."""
    paired = {name: predictions[name] for name in references if name in predictions}
    by_stem = defaultdict(list)
    for name in references:
        by_stem[_strip_affixes(name)].append(name)
    for name, path in predictions.items():
        if name in references:
            continue
        # nnU-Net's channel suffix is removed only as a fallback, because it may be the case number.
        without_channel = re.sub(r"_0000(?=\D*$)", "", name)
        match, *others = by_stem[_strip_affixes(name)] or by_stem[_strip_affixes(without_channel)] or [""]
        if others:
            raise InputError(f"{path}: matches both {match} and {others[0]}. Use its reference's exact name.")
        if match and paired.setdefault(match, path) != path:
            raise InputError(f"{path}: {paired[match].name} also matches {match}. Remove or rename one.")
    return paired


def _is_single_case(directory: Path) -> bool:
    """Distinguish one file per organ from several cases of which some have an organ's name."""
    files = find_organ_files(directory)
    if not files or directory.absolute().name == "segmentations":
        return bool(files)
    organ_paths = [path for name, path in files.items() if name in KNOWN_ORGANS]
    other_paths = [
        path for name, path in files.items() if name not in KNOWN_ORGANS and not _COMPANION_NAME.search(name)
    ]
    mask = read_label_map(organ_paths[0], orientation="RAS").array
    if len(np.unique(mask[mask != 0])) > 1:
        return False
    if other_paths and len(organ_paths) == 1:
        raise InputError(
            f"{organ_paths[0]}: may be a case like {other_paths[0].name}, or one organ of a single case. "
            "Rename that case, or move the organ files to a directory named segmentations."
        )
    return True


def _strip_affixes(name: str) -> str:
    return _AFFIXES.sub("", name.casefold())


def _list_images(directory: Path) -> list[Path]:
    return sorted(filter(is_image_file, directory.iterdir())) if directory.is_dir() else []


def _find_nested_cases(parent: Path) -> list[tuple[str, Path]]:
    """Find TotalSegmentator's CASE/[segmentations/]liver.nii.gz and MONAI's CASE/CASE_trans.nii.gz."""
    cases = []
    for directory in sorted(path for path in parent.iterdir() if not is_hidden(path.name)):
        sources = [path for path in (directory, directory / "segmentations") if find_organ_files(path)]
        sources += [file for file in _list_images(directory) if file.name.startswith(directory.name)]
        cases += [(directory.name, source) for source in sources]
    return cases
