"""Conventions of public datasets beyond their file layouts."""

import json

import numpy as np
import pytest

from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.datasets.schemes import read_label_ids
from monai_ext.organs import ORGANS
from monai_ext.scoring import score_files
from tests.datasets.builders import (
    BLOCKS,
    SHAPE,
    get_split_sizes,
    list_items,
    make_label_array,
    make_scan_array,
    save_array,
    touch_files,
    write_dataset_json,
)


def build_entries(directory, names):
    return [
        {"image": f"images{directory}/{n}.nii.gz", "label": f"labels{directory}/{n}.nii.gz"} for n in names
    ]


def touch_entries(root, entries):
    touch_files(root, *(path for entry in entries for path in entry.values()))


@pytest.mark.parametrize(
    ("scheme", "ids"),
    [
        ("btcv", [2, 8, 9, 10, 12, 13]),
        ("gibson", [2, 8, 9, 10, 12, 13]),
        ("amos", [2, 8, 9, None, 11, 12]),
        ("flare22", [2, 5, 6, None, 7, 8]),
        ("totalsegmentator", [2, 52, 63, 64, 8, 9]),
        ("visceral", [29662, 480, None, None, 30324, 30325]),
    ],
)
def test_builtin_scheme_ids_of_additional_organs(scheme, ids):
    assert [read_label_ids(scheme).get(organ) for organ in ORGANS[8:]] == ids


def test_load_dataset_reads_monai_btcv_list(tmp_path):
    names = "background spleen rkid lkid gall eso liver sto aorta IVC veins pancreas rad lad"
    training, validation = build_entries("Tr", range(24)), build_entries("Tr", range(24, 30))
    touch_entries(tmp_path, training + validation)
    description = {"training": training, "validation": validation, "test": ["imagesTs/img0061.nii.gz"]}
    description["labels"] = dict(enumerate(names.split()))
    (tmp_path / "dataset_0.json").write_text(json.dumps(description))
    dataset = load_dataset(tmp_path, ORGANS)
    assert not dataset.errors and get_split_sizes(dataset) == (24, 6, 0)
    assert {organ: ids[0] for organ, ids in dataset.training[0]["label_ids"].items()} == read_label_ids(
        "btcv"
    )


def test_amos_test_split_comes_from_training(tmp_path):
    training, validation = build_entries("Tr", range(20)), build_entries("Va", range(20, 30))
    touch_entries(tmp_path, training + validation)
    unlabelled = [{"image": "imagesTs/30.nii.gz"}]
    write_dataset_json(
        tmp_path, labels={"6": "liver"}, training=training, validation=validation, test=unlabelled
    )
    dataset = load_dataset(tmp_path, ORGANS)
    assert get_split_sizes(dataset) == (17, 10, 3) and all(int(item["name"]) < 20 for item in dataset.test)


@pytest.mark.parametrize("is_listed", [True, False])
def test_word_layout_finds_held_out_directories(tmp_path, is_listed):
    training, test = build_entries("Tr", range(5)), build_entries("Ts", [8])
    touch_entries(tmp_path, training + build_entries("Val", [6, 7]) + test)
    lists = {"training": training, "test": [test[0]["image"]]} if is_listed else {}
    write_dataset_json(tmp_path, labels={"1": "liver"}, **lists)
    dataset = load_dataset(tmp_path, ORGANS)
    assert get_split_sizes(dataset) == (5, 2, 1) and not dataset.errors + dataset.skipped


@pytest.mark.parametrize("in_one_map", [True, False])
def test_totalsegmentator_cysts_merge_into_kidney(tmp_path, in_one_map):
    kidney, cyst = np.zeros((2, *SHAPE), np.uint8)
    kidney[BLOCKS["left_kidney"]], cyst[8, 3:6, 1:4] = 1, 1
    if in_one_map:
        save_array(tmp_path / "images/s1.nii.gz", make_scan_array())
        save_array(tmp_path / "labels/s1.nii.gz", 3 * kidney + 23 * cyst)
    else:
        save_array(tmp_path / "s1/ct.nii.gz", make_scan_array())
        save_array(tmp_path / "s1/segmentations/kidney_left.nii.gz", kidney)
        save_array(tmp_path / "s1/segmentations/kidney_cyst_left.nii.gz", cyst)
    (item,) = list_items(load_dataset(tmp_path, ORGANS, "totalsegmentator"))
    np.testing.assert_array_equal(read_case(item, ORGANS).labels, 3 * (kidney + cyst))


def test_gibson_optional_organs_require_voxels(tmp_path):
    save_array(tmp_path / "RawData/Training/img/img0001.nii.gz", make_scan_array())
    label = save_array(
        tmp_path / "label_btcv_multiorgan/label0001.nii.gz", make_label_array((1, 11, 3, 0, 5, 6, 8, 14))
    )
    (item,) = list_items(load_dataset(tmp_path, ORGANS))
    annotated = [
        organ
        for organ, is_annotated in zip(ORGANS, read_case(item, ORGANS).annotated, strict=True)
        if is_annotated
    ]
    assert annotated == [*ORGANS[:8], "aorta"]
    scores = score_files(
        label, label, tmp_path / "s.csv", prediction_scheme="gibson", reference_scheme="gibson"
    )
    assert [row["organ"] for row in scores.rows] == annotated


def test_metaimage_without_direction_takes_scan_affine(tmp_path):
    save_array(tmp_path / "images/a.nii.gz", make_scan_array())
    fields = "NDims = 3\nDimSize = 24 20 12\nElementSpacing = 2 3 5\nElementType = MET_UCHAR\n"
    (tmp_path / "labels").mkdir()
    label = tmp_path / "labels/a.mha"
    label.write_bytes(f"{fields}ElementDataFile = LOCAL\n".encode() + make_label_array().tobytes("F"))
    (item,) = list_items(load_dataset(tmp_path, ORGANS, "ours"))
    np.testing.assert_array_equal(read_case(item, ORGANS).labels, make_label_array())
    scores = score_files(save_array(tmp_path / "p.nii.gz", make_label_array()), label, tmp_path / "s.csv")
    assert {row["dice"] for row in scores.rows} == {1}
