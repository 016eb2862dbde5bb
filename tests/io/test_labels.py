import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from monai_ext.errors import InputError
from monai_ext.io.labels import read_label_map, resample_labels
from monai_ext.io.volume import Volume
from tests.io.builders import AFFINE, SHAPE, list_orientations, make_organ_labels, save_nifti

LABELS = Volume(np.random.default_rng(0).integers(1, 200, SHAPE, dtype=np.uint8), AFFINE)


@pytest.mark.parametrize(
    ("stored", "expected", "dtype"),
    [(10.9999, 11, np.uint8), (-1, -1, np.int16), (300, 300, np.int16), (40357, 40357, np.int32)],
)
def test_read_label_map_rounds_to_smallest_dtype(tmp_path, stored, expected, dtype):
    values = make_organ_labels().astype(np.float32)
    values[0, 0, 0] = stored
    labels = read_label_map(save_nifti(tmp_path / "labels.nii.gz", values)).array
    assert labels.dtype == dtype and labels[0, 0, 0] == expected
    np.testing.assert_array_equal(labels[1:], make_organ_labels()[1:])


@pytest.mark.parametrize("value", [2.5, np.nan, np.inf])
def test_read_label_map_rejects_non_integer_values(tmp_path, value):
    with pytest.raises(InputError, match=f"labels.nii: contains {value}"):
        read_label_map(save_nifti(tmp_path / "labels.nii", np.where(make_organ_labels(), value, 0)))


def test_resample_labels_is_exact_for_all_48_orientations():
    for order in list_orientations():
        image = nib.Nifti1Image(LABELS.array, AFFINE).as_reoriented(order)
        result = resample_labels(Volume(np.asarray(image.dataobj), image.affine + 1e-6), LABELS)
        np.testing.assert_array_equal(result, LABELS.array)
        assert min(result.strides) > 0


def test_resample_labels_pads_flipped_crop_with_background():
    crop = nib.Nifti1Image(LABELS.array, AFFINE).slicer[20:4:-1, 3:, :6]
    expected = np.zeros(SHAPE)
    expected[5:21, 3:, :6] = LABELS.array[5:21, 3:, :6]
    cropped = Volume(np.asarray(crop.dataobj), crop.affine)
    np.testing.assert_array_equal(resample_labels(cropped, LABELS), expected)
    np.testing.assert_array_equal(resample_labels(LABELS, cropped), cropped.array)


def test_resample_labels_matches_itk_nearest_neighbor(tmp_path):
    step = np.eye(4)
    step[:3, :3], step[:3, 3] = 0.73 * np.eye(3), [1.31, -2.17, 0.43]
    affine = AFFINE @ step
    affine[:3, :3] = Rotation.from_euler("z", 11, degrees=True).as_matrix() @ affine[:3, :3]
    reference = Volume(np.zeros((50, 45, 14), np.uint8), affine)
    moving, fixed = (
        sitk.ReadImage(save_nifti(tmp_path / "a.nii", volume.array, volume.affine))
        for volume in (LABELS, reference)
    )
    expected = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, interpolator=sitk.sitkNearestNeighbor)).T
    assert expected.any() and np.mean(resample_labels(LABELS, reference) != expected) < 1e-3


@pytest.mark.parametrize("shift", [250, 251.1])
def test_resample_labels_rejects_disjoint_grids(shift):
    affine = AFFINE.copy()
    affine[2, 3] += shift
    with pytest.raises(InputError, match="do not overlap"):
        resample_labels(Volume(LABELS.array, affine), LABELS)


def test_resample_labels_accepts_empty_overlapping_mask():
    assert not resample_labels(
        Volume(np.zeros(SHAPE, np.uint8), AFFINE @ np.diag([1.5, 1, 1, 1])), LABELS
    ).any()
