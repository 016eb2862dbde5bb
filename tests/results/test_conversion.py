import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from monai_ext import Segmenter
from monai_ext.datasets.phantoms import make_phantom

pytestmark = pytest.mark.slow

LIVER = 6


@pytest.fixture(scope="module")
def segmenter(phantom_run):
    return Segmenter(phantom_run)


@pytest.fixture(scope="module")
def scan_path(tmp_path_factory):
    """Return an oblique scan whose three sizes and spacings differ."""
    scan, path = make_phantom(100, spacing=(5.0, 5.5, 8.0))[0], tmp_path_factory.mktemp("scan") / "ct.nii"
    rotation = from_matvec(Rotation.from_euler("z", 7, degrees=True).as_matrix(), [10, -20, 30])
    nib.save(nib.Nifti1Image(scan.array, rotation @ scan.affine), path)
    return path


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_to_sitk_overlays_itk_image(segmenter, scan_path, is_in_memory):
    image = sitk.ReadImage(scan_path)
    result = segmenter(image if is_in_memory else scan_path)
    statistics = sitk.LabelStatisticsImageFilter()
    statistics.Execute(image, result.to_sitk())  # ITK raises unless both occupy the same physical space.
    assert statistics.GetMean(LIVER) == pytest.approx(result.table[LIVER - 1]["mean_hu"], abs=0.06)
    assert result.to_sitk(result.probability("liver")).GetPixelID() == sitk.sitkFloat32


def test_to_nibabel_keeps_shape_and_unit_but_no_text(segmenter, scan_path):
    stored = nib.load(scan_path)
    image = nib.Nifti1Image(np.asarray(stored.dataobj)[..., None], np.diag([1e-3] * 3 + [1]) @ stored.affine)
    image.header.set_xyzt_units("meter")
    image.header["descrip"] = b"Smith"
    result, path_result = segmenter(image), segmenter(scan_path)
    mask = nib.Nifti1Image.from_bytes(result.to_nibabel().to_bytes())
    assert mask.shape == image.shape and mask.header.get_xyzt_units()[0] == "meter"
    assert b"Smith" not in mask.to_bytes() and mask.get_data_dtype() == np.uint8
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-7)
    np.testing.assert_array_equal(mask.dataobj[..., 0], result.mask.array)
    np.testing.assert_array_equal(path_result.to_nibabel().affine, stored.affine)


def test_to_meta_tensor_keeps_shape_and_space(segmenter, scan_path):
    stored = nib.load(scan_path)
    lps_affine = torch.tensor(np.diag([-1, -1, 1, 1]) @ stored.affine)
    image = MetaTensor(stored.get_fdata()[None, None], affine=lps_affine, meta={"space": "LPS"})
    mask, path_mask = segmenter(image).to_meta_tensor(), segmenter(scan_path).to_meta_tensor()
    assert mask.shape == image.shape and mask.meta["space"] == "LPS" and torch.equal(mask.affine, lps_affine)
    assert (mask == LIVER).any() and np.array_equal(mask.numpy()[0], path_mask.numpy())
    np.testing.assert_array_equal(path_mask.affine, stored.affine)
