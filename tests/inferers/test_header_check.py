"""Wrong headers on real CT, with the shipped weights. The scan is model-labelled, by TotalSegmentator."""

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_ext import Segmenter
from monai_ext.errors import InputError
from monai_ext.inferers.header_check import ALL_PERMUTATIONS
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume

REFERENCE_IDS = {"spleen": 1, "liver": 5}


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(close_up=False)


@pytest.fixture(scope="module")
def scan(real_data):
    """RAS, with voxels of 3 mm."""
    return read_scan(real_data / "other/abdomen_3mm/ct.nii.gz")


@pytest.fixture(scope="module")
def labels(real_data):
    return np.asarray(nib.load(real_data / "other/abdomen_3mm/labels.nii.gz").dataobj)


def assert_matches_reference(result, labels):
    for organ, label_id in REFERENCE_IDS.items():
        actual, expected = result.organ_mask(organ).array > 0, labels == label_id
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.88


def scale_spacing(scan, *factors):
    return Volume(scan.array, scan.affine @ np.diag([*factors, 1]))


def test_axis_permutation_matches_its_matrix():
    image, point = torch.zeros(1, 5, 7, 9), np.array([1, -2, 3])
    image[0, *(point + np.array([2, 3, 4]))] = 1
    for permutation in ALL_PERMUTATIONS:
        permuted = permutation.apply(image)[0].numpy()
        moved = np.argwhere(permuted)[0] - np.array(permuted.shape) // 2
        np.testing.assert_array_equal(moved, apply_affine(permutation.matrix, point))


@pytest.mark.parametrize(
    ("reorient", "orientation"),
    [
        (lambda array: array[:, :, ::-1], "RAI"),
        (lambda array: array[::-1, ::-1], "LPS"),
        (np.rot90, "PRS"),
        (lambda array: np.rot90(array, axes=(1, 2)), "RIA"),
    ],
)
@pytest.mark.slow
def test_rotated_body_is_reoriented_with_warning(segmenter, scan, labels, reorient, orientation):
    result = segmenter(Volume(reorient(scan.array), scan.affine))
    assert_matches_reference(result, reorient(labels))
    assert result.status == "review" and f"--orientation {orientation}" in result.reason
    np.testing.assert_array_equal(result.mask.affine, scan.affine)


@pytest.mark.slow
def test_refinement_and_probabilities_follow_rotation(scan, labels):
    result = Segmenter()(Volume(np.rot90(scan.array), scan.affine))
    assert_matches_reference(result, np.rot90(labels))
    assert result.probability("liver").array[np.rot90(labels) == REFERENCE_IDS["liver"]].mean() > 0.8


@pytest.mark.slow
def test_mirror_image_is_rejected_with_correct_orientation(segmenter, scan, labels):
    mirrored = Volume(scan.array[::-1], scan.affine)
    with pytest.raises(InputError, match=r"(?s)situs inversus.*--orientation LAS"):
        segmenter(mirrored)
    result = Segmenter(close_up=False, orientation="LAS")(mirrored)
    assert_matches_reference(result, labels[::-1])
    assert not result.warnings
    assert Segmenter(close_up=False, check_anatomy=False)(mirrored).status == "review"


@pytest.mark.parametrize(
    "factors", [(1 / 3, 1 / 3, 1 / 3), (1, 1, 1 / 3), (1, 1, 3), (3, 3, 3), (10, 10, 10)]
)
@pytest.mark.slow
def test_implausible_spacing_is_rejected(segmenter, scan, factors):
    spacing = "x".join(f"{3 * factor:g}" for factor in factors)
    with pytest.raises(InputError, match=f"spacing of {spacing} mm fits no patient"):
        segmenter(scale_spacing(scan, *factors))


@pytest.mark.slow
def test_reset_1_mm_spacing_is_rejected_and_true_1_mm_accepted(segmenter, scan, real_data):
    downsampled = read_scan(real_data / "btcv/imagesTr/img0009.nii.gz")
    full_resolution = downsampled.array.repeat(2, 0).repeat(2, 1)
    with pytest.raises(InputError, match="1x1x1 mm fits no patient"):
        segmenter(Volume(full_resolution, downsampled.affine @ np.diag([*1 / downsampled.spacing, 1])))
    thin_slab = scan.array[:, :, 70:90].repeat(3, 2)
    assert not segmenter(Volume(thin_slab, scan.affine @ np.diag([1, 1, 1 / 3, 1]))).warnings


@pytest.mark.slow
def test_small_body_is_enlarged(segmenter, scan, labels):
    result = segmenter(scale_spacing(scan, 0.5, 0.5, 0.5))
    assert_matches_reference(result, labels)
    assert result.status == "review" and "child" in result.reason


@pytest.mark.slow
def test_partial_field_of_view_keeps_header_orientation(segmenter, scan, real_data):
    slab = Volume(scan.array[:, :, 70:85], scan.affine)
    padded = Volume(np.pad(slab.array, ((0, 0), (0, 0), (30, 30)), constant_values=-1024), scan.affine)
    for image in (slab, padded, real_data / "other/spine_fov/ct.nii.gz"):
        result = segmenter(image)
        (liver,) = (row for row in result.table if row["organ"] == "liver")
        assert not result.warnings and liver["volume_ml"] and liver["status"] != "ok"


@pytest.mark.slow
def test_non_ct_image_gives_empty_mask(segmenter, scan):
    noise = np.random.default_rng(0).normal(0, 5, scan.array.shape)
    radius = 3 * np.hypot(*np.ogrid[-61:61, -50:51])[..., None]
    water = np.select([radius < 100, radius < 106], [0, 120], -1000) + noise
    like_mr = 2 * np.clip(scan.array + 200, 0, 500) + noise
    iodine = np.where(scan.array < -500, -1000, np.clip(scan.array - 40, 0, 300)) + noise
    for values in (water, water.clip(-125, 275), like_mr, iodine):
        result = segmenter(Volume(values, scan.affine))
        assert not result.mask.array.any() and "not a CT of a body" in result.reason
        assert result.status == "review" and {row["volume_ml"] for row in result.table} == {None}


@pytest.mark.slow
def test_resected_kidney_is_flagged(segmenter, scan, labels):
    values = np.where(ndimage.binary_dilation(labels == 3), -90, scan.array)
    statuses = {row["organ"]: row["status"] for row in segmenter(Volume(values, scan.affine)).table}
    assert statuses["left_kidney"] in ("not found", "doubtful") and statuses["right_kidney"] == "ok"


@pytest.mark.slow
def test_full_abdomen_at_1_mm_is_accepted_despite_low_localizer_dice(segmenter, real_data, monkeypatch):
    scan = read_scan(real_data / "btcv/imagesTr/img0007.nii.gz")
    monkeypatch.setattr("monai_ext.inferers.header_check.VALID_HEADER_DICE", 1.0)
    monkeypatch.setattr("monai_ext.inferers.header_check.MIN_CONFIDENCE_GAIN", -1.0)
    assert not segmenter(Volume(scan.array.repeat(3, 2), scan.affine @ np.diag([1, 1, 1 / 3, 1]))).warnings
