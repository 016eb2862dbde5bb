from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from monai_ext.errors import InputError
from monai_ext.io.masks import (
    get_organ_color,
    read_mask_organs,
    write_itksnap_labels,
    write_mask,
    write_slicer_color_table,
)
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS
from tests.io.builders import (
    AFFINE,
    make_ct_values,
    make_dicom_slices,
    make_organ_labels,
    make_tilted_affine,
    save_dicom,
    save_nifti,
)


@pytest.mark.parametrize("name", ["mask.nii.gz", "mask.nii"])
def test_write_mask_copies_qform_and_sform_but_no_text(tmp_path, name):
    text = dict.fromkeys(("descrip", "aux_file", "db_name", "intent_name"), b"Secret")
    affine_in_meters = np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE
    path = save_nifti(
        tmp_path / "ct.nii",
        make_ct_values(),
        affine_in_meters,
        qoffset_x=5,
        sform_code=4,
        xyzt_units=1,
        scl_slope=2,
        **text,
    )
    write_mask(replace(read_scan(path), array=make_organ_labels().astype(np.int64)), tmp_path / name, ORGANS)
    scan, mask = nib.load(path), nib.load(tmp_path / name)
    assert np.asarray(mask.dataobj).dtype == np.uint8
    np.testing.assert_array_equal(mask.dataobj, make_organ_labels())
    np.testing.assert_equal(mask.get_qform(coded=True), scan.get_qform(coded=True))
    np.testing.assert_equal(mask.get_sform(coded=True), scan.get_sform(coded=True))
    assert mask.header.get_xyzt_units()[0] == "meter" and b"Secret" not in mask.header.binaryblock


@pytest.mark.parametrize("affine", [AFFINE @ np.diag([2, 1, 1, 1]), make_tilted_affine()])
def test_write_mask_uses_mask_affine_on_different_grid(tmp_path, affine):
    header = read_scan(save_nifti(tmp_path / "ct.nii")).header
    write_mask(Volume(make_organ_labels(), affine, header), tmp_path / "mask.nii.gz", ORGANS)
    np.testing.assert_allclose(nib.load(tmp_path / "mask.nii.gz").affine, affine, atol=1e-5)
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "mask.nii.gz")).T, make_organ_labels()
    )


def test_write_mask_matches_itk_grid_of_tilted_series(tmp_path):
    files = save_dicom(tmp_path / "ct", make_dicom_slices(affine=make_tilted_affine()))
    write_mask(
        replace(read_scan(tmp_path / "ct"), array=make_organ_labels()), tmp_path / "mask.nii.gz", ORGANS
    )
    scan, mask = sitk.ReadImage([str(file) for file in files]), sitk.ReadImage(tmp_path / "mask.nii.gz")
    for index in [(0, 0, 0), (39, 0, 0), (0, 33, 0), (39, 33, 8)]:
        points = [image.TransformIndexToPhysicalPoint(index) for image in (scan, mask)]
        np.testing.assert_allclose(*points, atol=0.01)


def test_write_mask_stores_organs_reproducibly(tmp_path):
    organs = ["liver", 'rénal "cyst"', "spleen"]
    for name in ("a.nii.gz", "b.nii.gz"):
        write_mask(Volume(make_organ_labels(), AFFINE), tmp_path / name, organs)
    assert read_mask_organs(tmp_path / "a.nii.gz") == organs
    assert (tmp_path / "a.nii.gz").read_bytes() == (tmp_path / "b.nii.gz").read_bytes()
    assert read_mask_organs(save_nifti(tmp_path / "other.nii.gz", make_organ_labels())) is None


def test_write_mask_rejects_other_formats_without_output(tmp_path):
    with pytest.raises(InputError, match="written as NIfTI"):
        write_mask(Volume(make_organ_labels(), AFFINE), tmp_path / "mask.png", ORGANS)
    assert not list(tmp_path.iterdir())


def test_color_tables_contain_distinct_organ_colors(tmp_path):
    assert len({get_organ_color(name) for name in (*ORGANS, "bladder", "trachea")}) == 16
    write_slicer_color_table(tmp_path / "a.ctbl", ["portal vein", "liver"])
    write_itksnap_labels(tmp_path / "a.txt", ["portal vein", "liver"])
    slicer, snap = ((tmp_path / name).read_text().splitlines() for name in ("a.ctbl", "a.txt"))
    assert slicer[2].split()[:2] == ["1", "portal_vein"] and slicer[3] == "2 liver 225 75 55 255"
    assert snap[3] == '2 225 75 55 1 1 1 "liver"'
