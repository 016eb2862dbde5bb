"""One label for a left and a right organ."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_ext.datasets import load_dataset, read_case
from monai_ext.datasets.schemes import describe_unselected_labels, find_additional_organs
from monai_ext.datasets.unions import split_union
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS, get_label_ids

KIDNEYS, ADRENALS = ("left_kidney", "right_kidney"), ("left_adrenal_gland", "right_adrenal_gland")


@pytest.fixture(scope="module")
def merged_dir(phantom_dir, tmp_path_factory):
    """Return the phantoms with the labels "kidneys" and "adrenal" only."""
    directory = shutil.copytree(phantom_dir, tmp_path_factory.mktemp("merged") / "data")
    for path in directory.glob("labelsT?/*.nii.gz"):
        image = nib.load(path)
        masks = [np.isin(image.dataobj, get_label_ids(pair, ORGANS)) for pair in (KIDNEYS, ADRENALS)]
        nib.save(nib.Nifti1Image(np.select(masks, [1, 2]).astype(np.uint8), image.affine), path)
    description = json.loads((directory / "dataset.json").read_text())
    (directory / "dataset.json").write_text(
        json.dumps(description | {"labels": {"1": "kidneys", "2": "adrenal"}})
    )
    return directory


def test_read_case_restores_both_sides(phantom_dir, merged_dir):
    dataset, side_ids = load_dataset(merged_dir, ORGANS), get_label_ids(KIDNEYS + ADRENALS, ORGANS)
    assert not dataset.errors and find_additional_organs(dataset.training, ORGANS) == []
    assert "adrenal_gland: annotated, but split into left_adrenal_gland and right_adrenal_gland" in str(
        describe_unselected_labels(dataset.training, ORGANS)
    )
    case = read_case(dataset.training[0], ORGANS)
    expected = read_case(load_dataset(phantom_dir, ORGANS).training[0], ORGANS).labels
    assert np.array_equal(case.labels, expected * np.isin(expected, side_ids))
    assert np.unique(case.labels).tolist() == [0, *side_ids] == [0, *np.flatnonzero(case.annotated) + 1]


@pytest.mark.parametrize(("organs", "is_enabled"), [([*ORGANS, "kidneys"], True), (ORGANS, False)])
def test_union_is_not_split_if_requested_or_disabled(merged_dir, organs, is_enabled):
    case = read_case(load_dataset(merged_dir, organs, split_unions=is_enabled).training[0], organs)
    assert not np.isin(case.labels, get_label_ids(KIDNEYS, organs)).any()


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("ranges", "expected_counts"),
    [([(14, 20)], (6, 0)), ([(38, 43)], (0, 5)), ([(10, 14), (16, 19)], (7, 0)), ([(20, 40)], (10, 10))],
    ids=["left alone", "right alone", "left in two parts", "horseshoe"],
)
def test_split_union_uses_body_center_for_one_side(ranges, expected_counts, direction):
    image, labels = np.full((80, 4, 4), -1000), np.zeros((80, 4, 4), np.uint8)
    image[5:55] = 0  # The body's center is not the image's.
    for start, stop in ranges:
        labels[start:stop, 1, 1] = 3
    labels = labels[::direction]
    split_union(labels, 3, [1, 2], Volume(image[::direction], np.diag([4.0 * direction, 4, 4, 1])))
    assert ((labels == 1).sum(), (labels == 2).sum()) == expected_counts


@pytest.mark.slow
def test_split_union_restores_real_labels(real_data):
    for item in load_dataset(real_data / "btcv", ORGANS).training[:3]:
        case = read_case(item, ORGANS)
        for pair in (KIDNEYS, ADRENALS):
            side_ids = [ORGANS.index(organ) + 1 for organ in pair]
            labels = np.where(np.isin(case.labels, side_ids), 99, case.labels)
            split_union(labels, 99, side_ids, case.scan)
            assert np.array_equal(labels, case.labels)
