import pytest

from monai_ext.datasets.schemes import (
    describe_unselected_labels,
    find_additional_organs,
    read_label_ids,
    read_scheme,
)
from monai_ext.errors import InputError
from monai_ext.organs import PAPER_ORGANS, VISCERAL_ORGANS, normalize_organ_name
from tests.datasets.builders import write_dataset_json


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("left_kidney", ["left kidney", "Kidney_Left", "Kidney (L)", "LeftKidney", " L-KIDNEY "]),
        (
            "right_kidney",
            ["kidney_right", "Rt Kidney", "Kidney_R", "RKidney", "KIDNEYRT", "Niere re", "Rein droit"],
        ),
        ("liver", ["LIVER", "Leber", "Hígado"]),
        ("inferior_vena_cava", ["IVC", "V_Venacava_I", "Vena cava inferior"]),
        ("re_liver", ["Re liver"]),
        ("gallbladder", ["gall bladder", "GallBladder"]),
        ("esophagus", ["Oesophagus"]),
        ("left_adrenal_gland", ["adrenal_gland_left", "left adrenal", "Glnd_Adrenal_L"]),
        ("small_bowel", ["Small Bowel"]),
    ],
)
def test_normalize_organ_name(name, spellings):
    assert {normalize_organ_name(text) for text in [name, *spellings]} == {name}


@pytest.mark.parametrize(
    ("scheme", "ids"),
    [
        ("ours", [1, 2, 3, 4, 5, 6, 7, 8]),
        ("BTCV", [1, 11, 3, 4, 5, 6, 7, None]),
        ("gibson", [1, 11, 3, 4, 5, 6, 7, 14]),
        ("amos", [1, 10, 3, 4, 5, 6, 7, 13]),
        ("flare22", [3, 4, 13, 9, 10, 1, 11, 12]),
        ("totalsegmentator", [1, 7, 3, 4, 15, 5, 6, 19]),
        ("visceral", [86, 170, 29663, 187, None, 58, None, None]),
    ],
)
def test_builtin_scheme_ids(scheme, ids):
    assert [read_label_ids(scheme).get(organ) for organ in PAPER_ORGANS] == ids


def test_visceral_scheme_has_16_organs():
    assert len({read_label_ids("visceral")[organ] for organ in VISCERAL_ORGANS}) == 16


def test_read_label_ids_accepts_text_mapping_and_json(tmp_path):
    by_id = {"0": "background", "1": "Liver", "2": "kidney left"}
    for scheme in (
        "liver=1, Left Kidney=2",
        {"liver": 1, "kidney_left": "2"},
        write_dataset_json(tmp_path, labels=by_id),
    ):
        assert read_label_ids(scheme) == {"liver": 1, "left_kidney": 2}


def test_read_scheme_includes_regions_and_lesions_but_not_ignore(tmp_path):
    labels = {"liver": [1, 2], "vessels": [2], "pancreas": 3, "pancreas_tumor": 4, "ignore": 5}
    scheme = read_scheme(write_dataset_json(tmp_path, labels=labels))
    assert (scheme.ids["liver"], scheme.ids["pancreas"], scheme.allowed_ids) == ([1, 2], [3, 4], [1, 2, 3, 4])


@pytest.mark.parametrize(
    "scheme", ["btvc", "", "liver=x", "liver=1.5", "liver=1,spleen=1", "liver=0", "no.json"]
)
def test_read_label_ids_rejects_invalid_schemes(scheme):
    with pytest.raises(InputError):
        read_label_ids(scheme)


@pytest.mark.parametrize(
    ("labels", "organs", "added", "outcomes"),
    [
        ({"liver": 1, "cancer": 2}, ["liver"], ["cancer"], []),
        ({"liver": 1, "cancer": 2}, ["liver", "cancer"], [], []),
        (
            {"liver": [1, 2], "vessels": [2], "bone": 3},
            ["liver"],
            ["bone"],
            [("vessels", "merged into liver")],
        ),
        ({"liver": 1, "spleen": 2, "cancer": 3}, ["liver", "spleen"], ["cancer"], []),
    ],
)
def test_every_label_is_added_or_reported(labels, organs, added, outcomes):
    items = [{"label_ids": read_scheme(labels).ids}]
    assert find_additional_organs(items, organs) == added
    assert describe_unselected_labels(items, organs + added) == [
        f"{name}: annotated, but {outcome} unless listed in --organs" for name, outcome in outcomes
    ]


def test_lesion_is_reported_if_not_added():
    items = [{"label_ids": read_scheme({"liver": 1, "cancer": 2}).ids}]
    assert find_additional_organs(items, ["liver"], lesions=False) == []
    assert describe_unselected_labels(items, ["liver"]) == [
        "cancer: annotated, but merged into liver unless listed in --organs"
    ]


def test_describe_unselected_labels_follows_lesion_masks_to_their_organs():
    item = {"masks": dict.fromkeys(["liver", "liver_tumor", "colon", "colon_cancer"], "mask.nii")}
    assert describe_unselected_labels([item], ["liver"]) == [
        "liver_tumor: annotated, but merged into liver unless listed in --organs",
        "colon, colon_cancer: annotated, but background unless listed in --organs",
    ]
