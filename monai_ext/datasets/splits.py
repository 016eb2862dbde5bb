"""Splitting cases into training, validation and test sets, by patient."""

import hashlib
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError
from monai_ext.io.files import IMAGE_SUFFIXES, get_case_name, has_suffix
from monai_ext.io.json_file import read_json_object
from monai_ext.io.tables import read_rows

SPLITS = ("training", "validation", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("training", "train", "tr", "silver"), "training"),
    **dict.fromkeys(("validation", "valid", "val", "va"), "validation"),
    **dict.fromkeys(("test", "testing", "ts", "gold"), "test"),
}
DEFAULT_SPLIT_SIZES = (75, 10, 15)
FOLD_VALIDATION_FRACTION = 0.1


def complete_split(items: list[dict[str, Any]], sizes: tuple[int, int, int] | None, seed: int) -> None:
    """Set every item's "split" in place, keeping the cases that the dataset holds out.

    A dataset with validation cases is unchanged; one with only test cases takes validation patients from
    training. `sizes` are proportions, so a subset of a dataset is split like the whole. Items that are held
    out at random get `"drawn": True`.
    """
    specified = {item["split"] for item in items}
    unassigned = [item for item in items if item["split"] in (None, "training")]
    if sizes and not unassigned:  # Only a paper's test corpus is present.
        specified, unassigned = set(), items
    sizes = sizes or DEFAULT_SPLIT_SIZES
    patients = _shuffle_patients(unassigned, seed)
    held_out_splits: list[str] = []
    if "validation" not in specified and len(patients) > 2:
        test_size = 0 if "test" in specified else sizes[2]
        scale = len(patients) / (sizes[0] + sizes[1] + test_size)
        held_out_splits = ["validation"] * max(1, round(sizes[1] * scale))
        held_out_splits += ["test"] * (round(test_size * scale) if len(patients) > 3 else 0)
    held_out = dict(zip(patients, held_out_splits, strict=False))
    for item in unassigned:
        item["split"] = held_out.get(item["patient"], "training")
        if item["patient"] in held_out:
            item["drawn"] = True


def hold_out_test_cases(items: list[dict[str, Any]], seed: int) -> None:
    """Move training patients to the test split if only validation labels are published, as in AMOS."""
    if {item["split"] for item in items} != {"training", "validation"} or any("drawn" in i for i in items):
        return
    training = [item for item in items if item["split"] == "training"]
    copies = [dict(item) for item in training]
    complete_split(copies, None, seed)
    for item, copy in zip(training, copies, strict=True):
        if copy["split"] == "test":
            item.update(copy)


def split_into_folds(
    items: list[dict[str, Any]], folds: int, seed: int
) -> list[dict[str, list[dict[str, Any]]]]:
    """Return the items by split for each fold. Every patient is in the test split of exactly one."""
    patients = _shuffle_patients(items, seed)
    if len(patients) < folds:
        raise InputError(f"{len(patients)} patients cannot fill {folds} folds. Give fewer --folds.")
    results = []
    for fold in range(folds):
        # Start from the next fold, so that each fold has different validation patients.
        rest = [p for offset in range(1, folds) for p in patients[(fold + offset) % folds :: folds]]
        validation = rest[: max(1, round(len(rest) * FOLD_VALIDATION_FRACTION))] if len(rest) > 1 else []
        splits = dict.fromkeys(rest, "training") | dict.fromkeys(validation, "validation")
        splits |= dict.fromkeys(patients[fold::folds], "test")
        results.append({s: [i | {"split": s} for i in items if splits[i["patient"]] == s] for s in SPLITS})
    return results


def are_test_cases(items: list[dict[str, Any]]) -> bool:
    """Return whether all items are of the test split. Another tool's item without a "split" counts."""
    return all(item.get("split", "test") == "test" for item in items)


def get_repeat_count(item: dict[str, Any]) -> int:
    """Return how often a training item is sampled, relative to one without "repeats"."""
    repeats = item.get("repeats", 1)
    if not isinstance(repeats, int) or repeats < 1:
        raise InputError(f'{item["image"]}: "repeats" must be a positive integer, got {repeats!r}.')
    return repeats


def read_split_lists(path: Path) -> dict[str, list[str]]:
    """Read a split file's case names by split, including repetitions."""
    lists: dict[str, list[str]] = {split: [] for split in SPLITS}
    case_splits: dict[str, str] = {}
    for key, entries in read_json_object(path).items():
        split = SPLIT_ALIASES.get(key.strip().lower())
        if split is None or not isinstance(entries, list):
            raise InputError(
                f"{path}: {key!r} is not a split. Give lists of names under {', '.join(SPLITS)}."
            )
        for text in (str(entry).strip() for entry in entries):
            name = get_case_name(text) if has_suffix(text, IMAGE_SUFFIXES) else text
            if case_splits.setdefault(name, split) != split:
                raise InputError(
                    f"{path}: {name} is in both {case_splits[name]} and {split}. Keep it in one."
                )
            lists[split].append(name)
    return lists


def read_split_file(path: Path) -> dict[str, str]:
    """Read a split file as a mapping from case name to split."""
    return {name: split for split, names in read_split_lists(path).items() for name in names}


def read_split_table(path: Path) -> dict[str, str]:
    """Read TotalSegmentator's meta.csv as a mapping from case name to split."""
    case_splits = {}
    for line, row in read_rows(path, ("image_id", "split")):
        if row["split"].lower() not in SPLIT_ALIASES:
            raise InputError(f"{path}, line {line}: the split {row['split']!r} is not train, val or test.")
        case_splits[row["image_id"]] = SPLIT_ALIASES[row["split"].lower()]
    return case_splits


def find_duplicate_cases(items: list[dict[str, Any]]) -> list[str]:
    """Return an error message for each patient in two splits, and each name or label map used twice."""
    errors = []
    first_items: dict[tuple[str, str], dict[str, Any]] = {}
    for item in items:
        keys = ["patient", "name"] if "masks" in item else ["patient", "name", "label"]
        first = {key: first_items.setdefault((key, item[key]), item) for key in keys}
        if (other := first["patient"])["split"] != item["split"]:
            errors.append(
                f"{item['image']}: this patient is in both {other['split']} ({Path(other['image']).name}) "
                f"and {item['split']}. Keep each patient in one split."
            )
        elif key := next((key for key in keys[1:] if first[key] is not item), None):
            errors.append(f"{item['image']}: has the same {key} as {first[key]['image']}. Keep one of them.")
    return errors


def _shuffle_patients(items: list[dict[str, Any]], seed: int) -> list[str]:
    # Unlike a random generator, a hash gives the same order in every version of every library.
    return sorted(
        {item["patient"] for item in items}, key=lambda p: hashlib.sha256(f"{seed}/{p}".encode()).digest()
    )
