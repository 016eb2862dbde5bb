import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from monai_ext.errors import InputError
from monai_ext.io.scans import read_scan
from tests.io.builders import (
    AFFINE,
    LPS,
    convert_to_enhanced,
    encode_slices,
    make_ct_values,
    make_dicom_slices,
    make_tilted_affine,
    save_dicom,
    zip_directory,
)


def assert_reads_as(path, series=None, values=None, affine=AFFINE):
    scan = read_scan(path, series=series)
    assert scan.array.dtype == np.int16
    np.testing.assert_array_equal(scan.array, make_ct_values() if values is None else values)
    np.testing.assert_allclose(scan.affine, affine, atol=0.006)


def get_error_message(path, series=None):
    with pytest.raises(InputError) as error:
        read_scan(path, series=series)
    message = str(error.value)
    assert str(path) in message and "Secret" not in message and len(message.splitlines()) <= 2
    return message


def make_unsigned_slices():
    return make_dicom_slices((make_ct_values() + 1024).astype(np.uint16), RescaleIntercept=-1024)


def make_slices_with_varying_slopes():
    slopes = np.array([1, 0.5, 0.25] * 3)
    slices = make_dicom_slices(((make_ct_values() + 1024) / slopes).astype(np.uint16), RescaleIntercept=-1024)
    for dataset, slope in zip(slices, slopes, strict=True):
        dataset.RescaleSlope = slope
    return slices


def test_read_scan_ignores_nesting_and_non_dicom_files(tmp_path):
    slices, study = make_dicom_slices(), tmp_path / "étude #1"
    save_dicom(study / "a", slices[::2])
    save_dicom(study / "b" / "c", slices[1::2])
    save_dicom(study / "__MACOSX", make_dicom_slices())
    (study / "README.txt").write_text("notes")
    (study / "a" / "empty").touch()
    (study / "a" / "loop").symlink_to(study)
    assert_reads_as(study)
    assert_reads_as(zip_directory(study, tmp_path / "study.ZIP"))


def test_read_scan_ignores_scouts_reports_and_pet(tmp_path):
    slices = make_dicom_slices()
    same_series = {"SeriesInstanceUID": slices[0].SeriesInstanceUID}
    coronal = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    report = make_dicom_slices(SOPClassUID=uid.SecondaryCaptureImageStorage)[:2]
    for dataset in report:
        del dataset.ImagePositionPatient
    save_dicom(tmp_path, slices)
    save_dicom(tmp_path, report, "dose")
    save_dicom(
        tmp_path, make_dicom_slices(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **coronal)[:2], "scout"
    )
    save_dicom(tmp_path, make_dicom_slices(**same_series, **coronal)[:1], "plan")
    save_dicom(tmp_path, make_dicom_slices(Modality="PT"), "pet")
    assert_reads_as(tmp_path)


@pytest.mark.parametrize("tags", [{}, {"SeriesInstanceUID": ""}])
def test_read_scan_lists_and_selects_among_several_series(tmp_path, tags):
    save_dicom(tmp_path, make_dicom_slices(**tags))
    save_dicom(tmp_path, make_dicom_slices(make_ct_values(1)[:, :, :5], SeriesNumber=7, **tags), "late")
    assert "2 (9 slices), 7 (5 slices)" in get_error_message(tmp_path) and "--series 2" in get_error_message(
        tmp_path
    )
    assert "no series 3" in get_error_message(tmp_path, "3")
    assert_reads_as(tmp_path, "2")
    assert_reads_as(tmp_path, "7", make_ct_values(1)[:, :, :5])


@pytest.mark.parametrize(
    "syntax",
    [
        uid.JPEG2000Lossless,
        uid.JPEGLSLossless,
        uid.RLELossless,
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
    ],
    ids=lambda syntax: syntax.keyword,
)
def test_read_scan_decodes_transfer_syntax(tmp_path, syntax, capfd):
    save_dicom(tmp_path / "ct", encode_slices(make_unsigned_slices(), syntax))
    assert_reads_as(tmp_path / "ct")
    assert_reads_as(zip_directory(tmp_path / "ct", tmp_path / "ct.zip"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
def test_read_scan_decodes_signed_values(tmp_path, syntax):
    save_dicom(tmp_path, encode_slices(make_dicom_slices(), syntax))
    assert_reads_as(tmp_path)


def test_read_scan_ignores_unused_high_bits(tmp_path):
    save_dicom(tmp_path, make_dicom_slices(make_ct_values() & 0x0FFF | 0x4000, BitsStored=12, HighBit=11))
    assert_reads_as(tmp_path)


def test_read_scan_accepts_missing_preamble(tmp_path):
    for k, dataset in enumerate(make_dicom_slices()):
        del dataset.file_meta
        dataset.save_as(tmp_path / str(k), implicit_vr=True, little_endian=True)
    assert_reads_as(tmp_path)


def test_read_scan_applies_per_slice_slope(tmp_path):
    save_dicom(tmp_path, make_slices_with_varying_slopes())
    assert_reads_as(tmp_path)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_read_scan_sorts_and_rescales_enhanced_frames(tmp_path, syntax):
    slices = make_slices_with_varying_slopes()
    (file,) = save_dicom(tmp_path, encode_slices(convert_to_enhanced(slices[4:] + slices[:4]), syntax))
    assert_reads_as(file)
    assert_reads_as(tmp_path)


def test_read_scan_tolerates_position_jitter_and_duplicate_slice(tmp_path):
    slices = make_dicom_slices()
    save_dicom(tmp_path, slices[3:4], "copy")
    for dataset, shift in zip(slices, np.random.default_rng(0).choice([-0.005, 0.005], (9, 3)), strict=True):
        dataset.ImagePositionPatient = (dataset.ImagePositionPatient + shift).round(4).tolist()
    save_dicom(tmp_path, slices)
    assert_reads_as(tmp_path)


def test_read_scan_decodes_more_frames_than_queue_length(tmp_path):
    values = make_ct_values(shape=(20, 16, 70))
    save_dicom(tmp_path, make_dicom_slices(values))
    assert_reads_as(tmp_path, values=values)


@pytest.mark.parametrize(
    "affine", [make_tilted_affine(), AFFINE[:, [1, 2, 0, 3]]], ids=["tilted", "sagittal"]
)
def test_read_scan_keeps_source_slice_grid(tmp_path, affine):
    save_dicom(tmp_path, make_dicom_slices(affine=affine))
    assert_reads_as(tmp_path, affine=affine)


def test_read_scan_rejects_missing_slices(tmp_path):
    files = save_dicom(tmp_path)
    files[4].unlink()
    message = get_error_message(tmp_path)
    assert "slices are missing: a gap of 5 mm, not 2.5 mm" in message
    assert files[3].name in message and files[5].name in message


def test_read_scan_rejects_irregular_spacing_and_mixed_sizes(tmp_path):
    slices = make_dicom_slices()
    for dataset in slices[1::2]:
        dataset.ImagePositionPatient[2] -= 0.5
    save_dicom(tmp_path, slices)
    assert "unevenly spaced" in get_error_message(tmp_path)
    slices[2].PixelSpacing = [1, 1]
    save_dicom(tmp_path, slices)
    assert "differ in orientation, size or pixel spacing" in get_error_message(tmp_path)


def test_read_scan_rejects_conflicting_duplicates(tmp_path):
    slices = make_dicom_slices()
    files = save_dicom(tmp_path, slices)
    save_dicom(
        tmp_path,
        make_dicom_slices(make_ct_values(1), SeriesInstanceUID=slices[0].SeriesInstanceUID)[2:3],
        "late",
    )
    assert f"{files[2].name} and late0 contain different images" in get_error_message(tmp_path)


def test_read_scan_rejects_mr_single_slice_and_empty_directory(tmp_path):
    assert "no DICOM image" in get_error_message(tmp_path)
    assert "one slice" in get_error_message(save_dicom(tmp_path)[0])
    save_dicom(tmp_path, make_dicom_slices(Modality="MR", SOPClassUID=uid.MRImageStorage))
    assert "modality is MR" in get_error_message(tmp_path)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_read_scan_rejects_last_slice_truncated_at_any_offset(tmp_path, syntax):
    file = save_dicom(tmp_path, encode_slices(make_dicom_slices(make_ct_values()[:, :, :3]), syntax))[-1]
    content = file.read_bytes()
    for byte_count in [*range(132, 1100, 23), len(content) - 100]:
        file.write_bytes(content[:byte_count])
        assert f"{file.name}: this DICOM file is truncated" in get_error_message(tmp_path)


def test_read_scan_rejects_truncated_zip(tmp_path):
    save_dicom(tmp_path / "ct")
    path = zip_directory(tmp_path / "ct", tmp_path / "ct.zip")
    path.write_bytes(path.read_bytes()[:-500])
    assert "zip is damaged" in get_error_message(path)


def test_read_scan_rejects_oversized_series_from_headers(tmp_path):
    save_dicom(tmp_path, make_dicom_slices(Rows=60000, Columns=60000))
    assert "above the limit" in get_error_message(tmp_path)


@pytest.mark.slow
def test_read_scan_matches_itk_on_real_series(real_data):
    directory = real_data / "other/dicom_jpeg2000/series"
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    affine = np.diag([*image.GetSpacing()[:2], 2, 1])
    affine[:3, 3] = image.GetOrigin()
    assert_reads_as(directory, values=sitk.GetArrayFromImage(image).T, affine=LPS @ affine)


@pytest.mark.parametrize("keyword", ["RescaleSlope", "RescaleIntercept"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_read_scan_rejects_slice_without_rescale_attribute(tmp_path, keyword, is_empty):
    slices = make_slices_with_varying_slopes()
    if is_empty:
        setattr(slices[4], keyword, None)
    else:
        delattr(slices[4], keyword)
    files = save_dicom(tmp_path, slices)
    assert f"{files[4].name}: {keyword} is missing in 1 of 9 slices" in get_error_message(tmp_path)


def test_read_scan_rejects_enhanced_frame_without_rescale_macro(tmp_path):
    (dataset,) = convert_to_enhanced(make_unsigned_slices())
    del dataset.PerFrameFunctionalGroupsSequence[4].PixelValueTransformationSequence
    save_dicom(tmp_path, [dataset])
    assert "RescaleIntercept is missing in 1 of 9 slices" in get_error_message(tmp_path)


@pytest.mark.parametrize("slice_count", [1, 9])
def test_read_scan_accepts_missing_rescale_attributes_equal_to_defaults(tmp_path, slice_count):
    slices = make_dicom_slices()
    for dataset in slices[:slice_count]:
        del dataset.RescaleSlope, dataset.RescaleIntercept
    save_dicom(tmp_path, slices)
    assert_reads_as(tmp_path)
