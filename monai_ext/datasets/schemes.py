"""Label schemes, which map organ names to label ids. A scheme is specified, never inferred from voxels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.organs import ORGANS, PAPER_ORGANS, normalize_organ_name

type SchemeSpec = str | Path | Mapping[Any, Any]


@dataclass(frozen=True)
class LabelScheme:
    """The meaning of a label map's ids.

    Attributes:
        ids: each organ's id, followed by the ids of its parts, such as a tumor.
        allowed_ids: every id that a label map may contain, or None if the scheme lists only some.
        optional_organs: organs labelled in only some cases. A map without one does not annotate it.
        aliases: the organ for each segment name that the user remapped.
    """

    ids: dict[str, list[int]]
    allowed_ids: list[int] | None = None
    optional_organs: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)


def _parse_scheme(text: str, last_id: int | None) -> LabelScheme:
    ids = {name: list(map(int, values.split("+"))) for name, values in re.findall(r"(\w+)=([\d+]+)", text)}
    return LabelScheme(ids, None if last_id is None else list(range(1, last_id + 1)))


def _enumerate_organs(organs: tuple[str, ...]) -> LabelScheme:
    return LabelScheme({organ: [i] for i, organ in enumerate(organs, 1)}, list(range(1, len(organs) + 1)))


_FIRST_SEVEN = "spleen=1 right_kidney=2 left_kidney=3 gallbladder=4 esophagus=5 liver=6 stomach=7"
_BTCV = f"""{_FIRST_SEVEN} aorta=8 inferior_vena_cava=9 portal_vein_and_splenic_vein=10 pancreas=11
    right_adrenal_gland=12 left_adrenal_gland=13"""
_ADDITIONAL_ORGANS = ORGANS[len(PAPER_ORGANS) :]
SCHEMES = {
    # Label maps with this project's ids may contain only the paper's eight organs.
    "ours": replace(_enumerate_organs(ORGANS), optional_organs=_ADDITIONAL_ORGANS),
    "paper": _enumerate_organs(PAPER_ORGANS),
    "btcv": _parse_scheme(_BTCV, last_id=13),
    # The paper's eight organs are labelled in every case, and BTCV's other six in some.
    "gibson": replace(_parse_scheme(f"{_BTCV} duodenum=14", last_id=14), optional_organs=_ADDITIONAL_ORGANS),
    "pancreas_ct": _parse_scheme("pancreas=1", last_id=1),
    "amos": _parse_scheme(
        f"""{_FIRST_SEVEN} aorta=8 inferior_vena_cava=9 pancreas=10 right_adrenal_gland=11
        left_adrenal_gland=12 duodenum=13 bladder=14 prostate_uterus=15""",
        last_id=15,
    ),
    "flare22": _parse_scheme(
        """liver=1 right_kidney=2 spleen=3 pancreas=4 aorta=5 inferior_vena_cava=6 right_adrenal_gland=7
        left_adrenal_gland=8 gallbladder=9 esophagus=10 stomach=11 duodenum=12 left_kidney=13""",
        last_id=13,
    ),
    # The `total` task of version 2, in one label map. 23 and 24 are the kidneys' cysts.
    "totalsegmentator": _parse_scheme(
        """spleen=1 right_kidney=2+24 left_kidney=3+23 gallbladder=4 liver=5 stomach=6 pancreas=7
        right_adrenal_gland=8 left_adrenal_gland=9 esophagus=15 trachea=16 thyroid_gland=17 small_bowel=18
        duodenum=19 colon=20 bladder=21 first_lumbar_vertebra=31 aorta=52 inferior_vena_cava=63
        portal_vein_and_splenic_vein=64 sternum=116""",
        last_id=117,
    ),
    # RadLex ids, which VISCERAL puts in the name of each mask.
    "visceral": _parse_scheme(
        """liver=58 spleen=86 pancreas=170 gallbladder=187 bladder=237 aorta=480 trachea=1247 right_lung=1302
        left_lung=1326 sternum=2473 thyroid_gland=7578 first_lumbar_vertebra=29193 right_kidney=29662
        left_kidney=29663 right_adrenal_gland=30324 left_adrenal_gland=30325 right_psoas=32248
        left_psoas=32249 right_rectus_abdominis=40357 left_rectus_abdominis=40358""",
        last_id=None,
    ),
}
KNOWN_ORGANS = frozenset(organ for scheme in SCHEMES.values() for organ in scheme.ids)
_LESION_NAME = re.compile(r"(?:(\w+?)_)?(?:tumou?r|cancer|lesion|mass|cyst)s?(?:_?\d+)?")
# The names in MONAI's BTCV data list, dataset_0.json. Elsewhere LAD is a coronary artery.
_BTCV_SHORT_NAMES = {
    "lad": "left_adrenal_gland",
    "rad": "right_adrenal_gland",
    "veins": "portal_vein_and_splenic_vein",
    "lkid": "left_kidney",
    "rkid": "right_kidney",
    "gall": "gallbladder",
    "eso": "esophagus",
    "sto": "stomach",
}
MAX_LABEL_ID = 65535
# Each class is a channel at every voxel, so adding a whole-body label list would exhaust memory.
MAX_AUTOMATIC_CLASSES = 32


def read_scheme(scheme: SchemeSpec) -> LabelScheme:
    """Resolve a scheme's name, a dataset.json, a mapping, or text such as "liver=1,spleen=2"."""
    if isinstance(scheme, Mapping):
        return LabelScheme(_parse_label_pairs(scheme.items(), "label_scheme"))
    text = str(scheme).strip()
    if builtin_scheme := SCHEMES.get(text.lower().replace("-", "_")):
        return builtin_scheme
    if text.lower().endswith(".json"):
        return _read_json_scheme(Path(text))
    parts = [part.rpartition(" as ") for part in re.split("[,;]", text) if part.strip()]
    aliases = {normalize_organ_name(name): normalize_organ_name(organ) for name, _, organ in parts if name}
    pairs = [re.split("[=:]", pair) for name, _, pair in parts if not name]
    if not parts or any(len(pair) != 2 for pair in pairs):
        raise InputError(
            f"Unknown label scheme {text!r}. Give one of {', '.join(SCHEMES)}, "
            "a dataset.json, ids such as liver=1,spleen=2, or segment names such as 'Mass as liver'."
        )
    return LabelScheme(_parse_label_pairs(pairs, "label_scheme"), aliases=aliases)


def read_label_ids(scheme: SchemeSpec) -> dict[str, int]:
    """Return each organ's label id, without those of its parts. See `read_scheme`."""
    return {organ: ids[0] for organ, ids in read_scheme(scheme).ids.items()}


def is_lesion(name: str) -> bool:
    return bool(_LESION_NAME.fullmatch(name))


def include_lesions[T](ids: Mapping[str, list[T]]) -> dict[str, list[T]]:
    """Add the ids of "liver_tumor" to the liver's, and those of "cancer" to the only organ's."""
    result = dict(ids)
    lesions = {name: match[1] for name in ids if (match := _LESION_NAME.fullmatch(name))}
    organs = [name for name in ids if name not in lesions]
    for lesion, prefix in lesions.items():
        if (organ := prefix or (organs[0] if len(organs) == 1 else "")) in organs:
            result[organ] = list(dict.fromkeys(result[organ] + ids[lesion]))
    return result


def select_organ_masks[T](organ: str, masks: Mapping[str, T]) -> list[T]:
    """Select the mask files of `organ` and of its lesions, from one file per structure."""
    return include_lesions({name: [path] for name, path in masks.items()}).get(organ, [])


def get_label_names(item: Mapping[str, Any]) -> list[str]:
    """Return the names of the structures that an item's labels define."""
    return list(item.get("masks") or item.get("label_ids", ()))


def get_annotated_names(item: Mapping[str, Any]) -> list[str]:
    """Return the item's label names, with each union replaced by its two organs."""
    return [organ for name in get_label_names(item) for organ in item.get("unions", {}).get(name, [name])]


def find_additional_organs(
    items: Sequence[dict[str, Any]], organs: Sequence[str], lesions: bool = True
) -> list[str]:
    """Return the labels beyond `organs` in a custom scheme or dataset.json.

    Unions are excluded, and so are parts of other labels, unless they are lesions and `lesions` is true.
    """
    builtin_ids = [scheme.ids for scheme in SCHEMES.values()]
    custom_items = [item for item in items if "masks" not in item and item["label_ids"] not in builtin_ids]
    unions = _get_unions(items)
    names = [
        name
        for name, parents in _find_unselected_labels(custom_items, organs).items()
        if name not in unions and (not parents or (lesions and is_lesion(name)))
    ]
    return names if len(organs) + len(names) <= MAX_AUTOMATIC_CLASSES else []


def describe_unselected_labels(items: Sequence[dict[str, Any]], organs: Sequence[str]) -> list[str]:
    """Return messages that say what becomes of each label that is not in `organs`."""
    names_by_outcome: dict[str, list[str]] = {}
    unions = _get_unions(items)
    for name, parents in _find_unselected_labels(items, organs).items():
        parent = next((parent for parent in parents if parent in organs or parent in unions), None)
        outcome = f"merged into {parent}" if parent else "background"
        if name in unions:
            outcome = f"split into {' and '.join(unions[name])}"
        names_by_outcome.setdefault(outcome, []).append(name)
    return [
        f"{', '.join(names)}: annotated, but {outcome} unless listed in --organs"
        for outcome, names in names_by_outcome.items()
    ]


def _get_unions(items: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    return {name: sides for item in items for name, sides in item.get("unions", {}).items()}


def _find_unselected_labels(items: Sequence[dict[str, Any]], organs: Sequence[str]) -> dict[str, list[str]]:
    """Map each label that is not in `organs` to the labels that contain it, smallest first."""
    parents: dict[str, list[str]] = {}
    for item in items:
        names = get_label_names(item)
        if not (new_names := [name for name in names if name not in organs and name not in parents]):
            continue
        # Segment numbers are comparable only within a file, so only names relate segments and mask files.
        is_label_map = "masks" not in item and "segments" not in item
        ids = item["label_ids"] if is_label_map else include_lesions({name: [name] for name in names})
        by_size = sorted(ids, key=lambda name: len(ids[name]))
        parents |= {
            name: [other for other in by_size if set(ids[name]) < set(ids[other])] for name in new_names
        }
    return parents


def _read_json_scheme(path: Path) -> LabelScheme:
    labels = read_json_object(path).get("labels")
    if not isinstance(labels, dict) or not labels:
        raise InputError(f'{path}: has no "labels". Add them, such as "labels": {{"1": "spleen"}}.')
    ids = _parse_label_pairs(labels.items(), str(path))
    # nnU-Net's id for unlabelled voxels is not allowed, since they would be learnt as background.
    ids.pop("ignore", None)
    return LabelScheme(ids, sorted({label_id for group in ids.values() for label_id in group}))


def _parse_label_pairs(pairs: Iterable[Any], source: str) -> dict[str, list[int]]:
    """Parse pairs of name and id in either order: the Decathlon has the id first, nnU-Net the name."""
    ids: dict[str, list[int]] = {}
    organs_by_id: dict[int, str] = {}
    for key, value in pairs:
        name, raw_ids = (value, key) if str(key).strip().isdecimal() else (key, value)
        is_region = isinstance(raw_ids, list)  # nnU-Net's regions overlap by design.
        texts = [str(raw_id).strip().removesuffix(".0") for raw_id in (raw_ids if is_region else [raw_ids])]
        organ = normalize_organ_name(name) if isinstance(name, str) else ""
        if not organ or not texts or not all(t.isdecimal() and int(t) <= MAX_LABEL_ID for t in texts):
            raise InputError(
                f"{source}: label {key!r}: {value!r} is not a name with an id of 0 to {MAX_LABEL_ID}."
            )
        if group := [int(text) for text in texts if int(text)]:
            if not is_region and (other := organs_by_id.setdefault(group[0], organ)) != organ:
                raise InputError(f"{source}: id {group[0]} is both {other} and {organ}. Keep one.")
            ids.setdefault(organ, []).extend(group)
        elif organ in ORGANS:
            raise InputError(f"{source}: {organ} has id 0, which is the background. Number organs from 1.")
    if "lkid" in ids or "rkid" in ids:
        ids = {_BTCV_SHORT_NAMES.get(name, name): group for name, group in ids.items()}
    return include_lesions(ids)
