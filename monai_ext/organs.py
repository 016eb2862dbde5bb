"""Organ lists, and the normalization of organ names."""

import re
from collections.abc import Collection, Sequence

__all__ = ["ORGANS"]

PAPER_ORGANS = (
    "spleen",
    "pancreas",
    "left_kidney",
    "gallbladder",
    "esophagus",
    "liver",
    "stomach",
    "duodenum",
)
# An organ's label id is its index here plus one; 0 is the background.
ORGANS = (
    *PAPER_ORGANS,
    "right_kidney",
    "aorta",
    "inferior_vena_cava",
    "portal_vein_and_splenic_vein",
    "right_adrenal_gland",
    "left_adrenal_gland",
)
# These extend into the chest, beyond the abdominal ROI.
LONG_ORGANS = ("esophagus", "aorta", "inferior_vena_cava")
# Small or narrow organs near the body's axis. They define the ROI of the refinement pass.
THIN_ORGANS = (
    *LONG_ORGANS,
    "pancreas",
    "gallbladder",
    "duodenum",
    "portal_vein_and_splenic_vein",
    "right_adrenal_gland",
    "left_adrenal_gland",
)
# These narrow to a few voxels towards the spleen, so their masks often have several components.
TAPERING_ORGANS = ("pancreas", "portal_vein_and_splenic_vein")

# The 2D paper's text gives the count, 16, but names only three. These are VISCERAL's 20 structures
# less the pancreas, the gallbladder and the two adrenal glands.
VISCERAL_ORGANS = (
    "liver",
    "spleen",
    "right_kidney",
    "left_kidney",
    "bladder",
    "aorta",
    "trachea",
    "right_lung",
    "left_lung",
    "sternum",
    "thyroid_gland",
    "first_lumbar_vertebra",
    "right_psoas",
    "left_psoas",
    "right_rectus_abdominis",
    "left_rectus_abdominis",
)

_SIDES = {"left": "left", "l": "left", "lt": "left", "right": "right", "r": "right", "rt": "right"}
# These denote a side only in the name of a kidney or an adrenal gland.
_AMBIGUOUS_SIDES = {
    **dict.fromkeys(("lft", "li", "links", "linke", "gauche", "izquierdo", "izquierda", "izq"), "left"),
    **dict.fromkeys(
        ("rgt", "re", "rechts", "rechte", "droit", "droite", "derecho", "derecha", "der"), "right"
    ),
}
# Spellings from public datasets, the radiotherapy standard TG-263, and German, French and Spanish.
_SPELLINGS = {
    "spleen": "milz rate bazo",
    "pancreas": "pankreas pancréas páncreas",
    "kidney": "kid niere rein riñón rinon",
    "gallbladder": "gall_bladder gallenblase vésicule_biliaire vesícula_biliar",
    "esophagus": "oesophagus ösophagus speiseröhre oesophage œsophage esófago esofago",
    "liver": "whole_liver leber foie hígado higado",
    "stomach": "magen estomac estómago estomago",
    "duodenum": "duodénum duodeno",
    "aorta": "arota abdominal_aorta a_aorta aorte",  # AMOS has arota
    "inferior_vena_cava": "postcava ivc vci v_venacava_i inf_vena_cava vena_cava_inferior "
    "veine_cave_inférieure",
    "portal_vein_and_splenic_vein": "portal_and_splenic_vein portal_and_splenic_veins portal_splenic_vein "
    "portal_vein_splenic_vein",
    "adrenal_gland": "adrenal glnd_adrenal suprarenal_gland nebenniere surrénale suprarrenal",
    "bladder": "urinary_bladder",
    "small_bowel": "bowel_small small_intestine",
    "thyroid_gland": "thyroid glnd_thyroid",
    "psoas": "psoas_major",
    "rectus_abdominis": "rectus",
    "first_lumbar_vertebra": "vertebrae_l1",
}
_SYNONYMS = {spelling: organ for organ, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_PAIRED_ORGANS = ("kidney", "adrenal_gland")
_UNSEPARATED_NAME = re.compile("({0})?(kidney|adrenal)({0})?".format("|".join(_SIDES)))


def get_label_ids(names: Collection[str], organs: Sequence[str]) -> list[int]:
    """Return the label ids of `names`, where id n is `organs[n - 1]`. Other names are ignored."""
    return [label_id for label_id, organ in enumerate(organs, start=1) if organ in names]


def normalize_organ_name(text: str) -> str:
    """Return an organ's canonical name: "left_kidney" for "Kidney (L)". Unknown names become snake_case."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    # LKidney and KIDNEYRT have no separator between the organ and its side.
    if len(words) == 1 and (match := _UNSEPARATED_NAME.fullmatch(words[0])):
        words = list(filter(None, match.groups()))
    for side, other_words in ((words[0], words[1:]), (words[-1], words[:-1])) if len(words) > 1 else ():
        organ = _SYNONYMS.get("_".join(other_words), "_".join(other_words))
        if side in _SIDES or (side in _AMBIGUOUS_SIDES and organ in _PAIRED_ORGANS):
            return f"{(_SIDES | _AMBIGUOUS_SIDES)[side]}_{organ}"
    return _SYNONYMS.get("_".join(words), "_".join(words))
