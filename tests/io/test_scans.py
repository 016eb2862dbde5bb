import gzip
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from monai_ext.errors import InputError
from monai_ext.io.scans import convert_to_scan, read_scan
from monai_ext.io.volume import Volume
from tests.io.builders import AFFINE, SHAPE, list_orientations, make_ct_values, save_nifti


def assert_equals_phantom(scan):
    assert scan.array.dtype == np.int16 and scan.array.flags.writeable
    np.testing.assert_array_equal(scan.array, make_ct_values())
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-4)


def assert_rejected(path, expected_error):
    with pytest.raises(InputError, match=expected_error) as error:
        read_scan(path)
    assert path.name in str(error.value) and len(str(error.value).splitlines()) <= 2


def make_itk_image():
    image = sitk.GetImageFromArray(make_ct_values().T)
    image.SetSpacing((0.75, 1.25, 2.5))
    image.SetOrigin((-14, -31, -90))
    return image


@pytest.mark.parametrize("name", ["ct.nii", "ct.nrrd"])
def test_read_scan_preserves_grid_for_all_48_orientations(tmp_path, name):
    for order in list_orientations():
        image = nib.Nifti1Image(make_ct_values(), AFFINE).as_reoriented(order)
        nib.save(image, tmp_path / "source.nii")
        sitk.WriteImage(sitk.ReadImage(tmp_path / "source.nii"), tmp_path / name)
        scan = read_scan(tmp_path / name)
        np.testing.assert_array_equal(scan.array, image.dataobj)
        np.testing.assert_allclose(scan.affine, image.affine, atol=1e-4)


def test_read_scan_preserves_oblique_skewed_affine(tmp_path):
    affine = AFFINE.copy()
    affine[:3] = Rotation.from_euler("xyz", [12, -7, 30], degrees=True).as_matrix() @ affine[:3]
    affine[0, 1] += 1e-3
    np.testing.assert_allclose(
        read_scan(save_nifti(tmp_path / "ct.nii", affine=affine)).affine, affine, atol=1e-5
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"qoffset_x": 500, "quatern_d": 0},  # the sform wins
        {"sform_code": 0, "srow_x": [9, 0, 0, 0]},
        {"srow_x": 0, "srow_y": 0, "srow_z": 0},  # unless it is unusable
        {"sform_code": 0, "pixdim": [0, 0.75, 1.25, 2.5, 0, 0, 0, 0]},
        {"scl_slope": 0},
        {"vox_offset": 0},
    ],
)
def test_read_scan_tolerates_inconsistent_header(tmp_path, fields):
    assert_equals_phantom(read_scan(save_nifti(tmp_path / "ct.nii.gz", **fields)))


def test_read_scan_requires_orientation_without_qform_and_sform(tmp_path):
    path = save_nifti(tmp_path / "ct.nii.gz", qform_code=0, sform_code=0)
    assert_rejected(path, "left and right are unknown")
    scan = read_scan(path, orientation="sla")
    assert nib.aff2axcodes(scan.affine) == ("S", "L", "A")
    np.testing.assert_allclose(scan.spacing, [0.75, 1.25, 2.5])
    for invalid in ("LRS", "LP", "XYZ"):
        with pytest.raises(InputError, match="not valid"):
            read_scan(path, orientation=invalid)
    assert_equals_phantom(read_scan(save_nifti(path), orientation="SLA"))


def test_read_scan_requires_orientation_for_nrrd_without_space(tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 40 34 9\nspacings: 1 2 3\n"
    header += "endian: little\nencoding: raw\n\n"
    (tmp_path / "ct.nrrd").write_bytes(header.encode() + make_ct_values().tobytes("F"))
    assert_rejected(tmp_path / "ct.nrrd", "left and right are unknown")
    np.testing.assert_allclose(read_scan(tmp_path / "ct.nrrd", "LAS").affine, np.diag([-1, 2, 3, 1]))


NRRD_HEADER = "NRRD0004\ntype: short\ndimension: 3\nsizes: 40 34 9\nendian: little\nencoding: raw\n"
NRRD_HEADER += "space: {}\nspace directions: (1,0,0) (0,2,0) (0,0,3)\n\n"
METAIMAGE_HEADER = "NDims = 3\nDimSize = 40 34 9\nElementSpacing = 1 2 3\n{}"
METAIMAGE_HEADER += "ElementType = MET_SHORT\nElementDataFile = LOCAL\n"


@pytest.mark.parametrize(
    ("name", "header", "header_orientation"),
    [
        ("ct.nrrd", NRRD_HEADER.format("3D-right-handed"), None),
        ("ct.nrrd", NRRD_HEADER.format("scanner-xyz"), None),
        ("ct.nrrd", NRRD_HEADER.format("RAS"), "RAS"),
        ("ct.mha", METAIMAGE_HEADER.format(""), None),
        ("ct.mha", METAIMAGE_HEADER.format("AnatomicalOrientation = RAI\n"), None),
        ("ct.mha", METAIMAGE_HEADER.format("Rotation = 1 0 0 0 -1 0 0 0 1\n"), "LAS"),
    ],
    ids=range(6),
)
def test_read_scan_accepts_only_patient_space_as_orientation(tmp_path, name, header, header_orientation):
    (tmp_path / name).write_bytes(header.encode() + make_ct_values().tobytes("F"))
    if header_orientation is None:
        assert_rejected(tmp_path / name, "left and right are unknown")
    scan = read_scan(tmp_path / name, "RPI")
    assert "".join(nib.aff2axcodes(scan.affine)) == (header_orientation or "RPI")
    np.testing.assert_allclose(scan.spacing, [1, 2, 3])


@pytest.mark.parametrize("axis", range(3))
def test_read_scan_rejects_nan_slice_along_any_axis(tmp_path, axis):
    values = make_ct_values().astype(np.float32)
    np.moveaxis(values, axis, 0)[5] = np.nan
    assert_rejected(save_nifti(tmp_path / "ct.nii", values), f"index 5 to 5 along axis {axis}")


@pytest.mark.parametrize(("unit_code", "per_mm"), [(1, 1e-3), (3, 1e3), (1 + 8, 1e-3)])
def test_read_scan_converts_meters_and_microns(tmp_path, unit_code, per_mm):
    affine = np.diag([per_mm, per_mm, per_mm, 1]) @ AFFINE
    assert_equals_phantom(read_scan(save_nifti(tmp_path / "ct.nii", affine=affine, xyzt_units=unit_code)))
    assert_rejected(save_nifti(tmp_path / "ct.nii", affine=affine, xyzt_units=2), "spacing or its unit")


@pytest.mark.parametrize(
    ("name", "values", "fields"),
    [
        ("ct.nii.gz", make_ct_values()[..., None], {}),
        (
            "ct.nii.gz",
            ((make_ct_values() + 1024) * 2).astype(np.uint16),
            {"scl_slope": 0.5, "scl_inter": -1024},
        ),
        ("ct.nii.gz", make_ct_values().astype(np.float64), {}),
        ("ct.nii", make_ct_values().astype(np.int64), {}),
        ("CT.NII.GZ", make_ct_values(), {}),
        ("my scans #2/Zoë é.nii.gz", make_ct_values(), {}),
    ],
)
def test_read_scan_is_independent_of_dtype_and_file_name(tmp_path, name, values, fields):
    assert_equals_phantom(read_scan(save_nifti(tmp_path / name, values, **fields)))


def test_read_scan_accepts_big_endian_nifti_2(tmp_path):
    nib.save(
        nib.Nifti2Image(make_ct_values(), AFFINE, nib.Nifti2Header(endianness=">"), dtype="i2"),
        tmp_path / "a.nii",
    )
    assert_equals_phantom(read_scan(tmp_path / "a.nii"))


@pytest.mark.parametrize("name", ["é #1.nrrd", "é #1.mha", "CT.NRRD", "CT.MHA"])
def test_read_scan_accepts_nrrd_and_mha(tmp_path, name):
    written = tmp_path / ("x" + name[name.index(".") :].lower())
    sitk.WriteImage(make_itk_image(), written, useCompression=True)
    assert_equals_phantom(read_scan(written.rename(tmp_path / name)))


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        (np.stack([make_ct_values()] * 3, -1), "time series"),
        (make_ct_values()[:, :, :1], "one slice"),
        (make_ct_values()[:, :, 0], "one slice"),
        ((make_ct_values() + 1020) / 1740, "not Hounsfield"),
        (((make_ct_values() + 1020) / 7).astype(np.uint8), "not Hounsfield"),
        ((make_ct_values() - make_ct_values().mean()) / make_ct_values().std(), "not Hounsfield"),
        (make_ct_values() + 1024, "1024 had been added"),
        (np.pad(make_ct_values() + 1024, 3, constant_values=-2000), "1024 had been added"),
        (np.full(SHAPE, -1000, np.int16), "every voxel is -1000"),
        (np.full(SHAPE, np.nan), "not Hounsfield"),
        (make_ct_values().astype(np.complex64), "complex"),
    ],
)
def test_read_scan_rejects_non_ct_volume(tmp_path, values, expected_error):
    assert_rejected(save_nifti(tmp_path / "ct.nii.gz", values), expected_error)


@pytest.mark.parametrize("window", [(-125, 275), (-160, 240), (-17, 201), (-200, 1000), (-1000, 400)])
def test_convert_to_scan_accepts_clipped_ct(window):
    clipped = make_ct_values().clip(*window)
    np.testing.assert_array_equal(convert_to_scan(Volume(clipped, AFFINE)).array, clipped)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize(
    ("byte_count", "expected_error"), [(0, "is empty"), (60, "truncated"), (-900, "truncated")]
)
def test_read_scan_rejects_truncated_file(tmp_path, suffix, byte_count, expected_error):
    path = tmp_path / f"ct{suffix}"
    sitk.WriteImage(make_itk_image(), path)
    path.write_bytes(path.read_bytes()[:byte_count])
    assert_rejected(path, expected_error)


def test_read_scan_rejects_missing_and_corrupt_files(tmp_path):
    path = tmp_path / "ct.nii.gz"
    assert_rejected(path, "no such file")
    path.write_text("<html>Not found</html>" * 50)
    assert_rejected(path, "not a NIfTI")
    stored = bytearray(gzip.compress(save_nifti(tmp_path / "ct.nii").read_bytes(), compresslevel=0))
    stored[5000] ^= 1
    path.write_bytes(stored)
    assert_rejected(path, "damaged")


def test_read_scan_rejects_oversized_volume_from_header(tmp_path):
    assert_rejected(
        save_nifti(tmp_path / "ct.nii", dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "above the limit"
    )
    header = "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "ct.mha").write_text(header)
    assert_rejected(tmp_path / "ct.mha", "above the limit")


def test_read_scan_tolerates_padding_metal_and_nan(tmp_path):
    expected = make_ct_values().clip(-1000, 700)
    expected[15:25, 10:20] = 55
    corrupted = expected.astype(np.float32)
    corrupted[:2], corrupted[7, 7, 2] = -3024, 30000
    corrupted[18, 14, 4], corrupted[19, 14, 4], corrupted[20, 17, 0], corrupted[:, -4:] = (
        np.nan,
        np.nan,
        np.inf,
        np.nan,
    )
    scan = read_scan(save_nifti(tmp_path / "ct.nii.gz", corrupted))
    assert scan.array.dtype == np.int16
    np.testing.assert_array_equal(scan.array.clip(-500, 500), expected.clip(-500, 500))


@pytest.mark.parametrize("last_slice_value", [0.5, 40000])
def test_read_scan_promotes_to_float32_when_int16_is_lossy(tmp_path, last_slice_value):
    values = make_ct_values(shape=(200, 200, 60)).astype(np.float64)
    values[5, 6, -1] = last_slice_value
    scan = read_scan(save_nifti(tmp_path / "ct.nii", values))
    assert scan.array.dtype == np.float32
    np.testing.assert_array_equal(scan.array, values)


@pytest.mark.slow
def test_read_scan_peak_memory_is_one_copy(tmp_path):
    values = np.tile(make_ct_values(shape=(128, 128, 10)) // 100 * 100, (1, 1, 150))
    path = save_nifti(tmp_path / "body.nii.gz", values)
    tracemalloc.start()
    scan = read_scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(scan.array, values) and peak < 1.3 * values.nbytes


def test_convert_to_scan_accepts_in_memory_images(tmp_path):
    with_nan = make_ct_values().astype(float)
    with_nan[10, 20, 4] = np.nan
    assert np.isfinite(convert_to_scan(Volume(with_nan, AFFINE)).array).all() and np.isnan(
        with_nan[10, 20, 4]
    )
    assert_equals_phantom(convert_to_scan(Volume(make_ct_values().astype(float)[..., None], AFFINE)))
    assert_equals_phantom(convert_to_scan(nib.Nifti1Image(make_ct_values(), AFFINE)))
    assert_equals_phantom(convert_to_scan(nib.load(save_nifti(tmp_path / "ct.nii.gz"))))
    assert_equals_phantom(convert_to_scan(make_itk_image()))
    for image, expected_error in [
        (make_ct_values(), "has no affine"),
        (nib.Nifti1Image(make_ct_values(), None), "left"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            convert_to_scan(image)


@pytest.mark.slow
def test_read_scan_imports_no_heavy_library_for_nifti(tmp_path):
    code = "import sys; from monai_ext.io.scans import read_scan; read_scan(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, save_nifti(tmp_path / "a.nii.gz")], text=True
    )
    assert "nibabel" in loaded.split()
    assert not {"torch", "monai", "SimpleITK", "scipy.ndimage"} & set(loaded.split())


@pytest.mark.slow
def test_read_scan_matches_nibabel_on_real_scans(real_data):
    paths = [*real_data.glob("other/*/ct.nii.gz"), *real_data.glob("btcv/imagesTr/*.nii.gz")]
    assert len(paths) > 3
    for path in paths:
        scan, image = read_scan(path), nib.load(path)
        assert np.abs(scan.array - image.get_fdata(dtype=np.float32)).max() < 1e-3
        np.testing.assert_allclose(scan.affine, image.affine)
        with pytest.raises(InputError, match="1024 had been added"):
            convert_to_scan(Volume(scan.array + 1024, scan.affine))
