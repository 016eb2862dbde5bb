"""The readers in this file use only patient coordinates, and share no code with the writers."""

import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon

from monai_ext.errors import InputError
from monai_ext.io.dicom_export import write_dicom_seg, write_rtstruct
from monai_ext.io.volume import Volume
from tests.io.builders import (
    AFFINE,
    LONG_SHAPE,
    LPS,
    PATIENT,
    SHAPE,
    convert_to_enhanced,
    make_dataset,
    make_dicom_slices,
    make_organ_labels,
    make_phase,
    make_tilted_affine,
    number_slices,
    save_dicom,
    zip_directory,
)

ORGANS = ["liver", "gallbladder", "left_kidney"]
SERIES = {
    "axial": AFFINE,
    "flipped": AFFINE @ np.diag([-1, 1, 1, 1]),
    "prone, feet first": AFFINE @ np.diag([-1, -1, -1, 1]),
    "tilted": make_tilted_affine(),
    "sagittal": AFFINE[:, [1, 2, 0, 3]],
}


def to_voxel_indices(points_lps, affine):
    return nib.affines.apply_affine(np.linalg.inv(LPS @ affine), points_lps)


def read_seg(path, affine):
    seg, labels = pydicom.dcmread(path), np.zeros(SHAPE, np.uint8)
    shared = seg.SharedFunctionalGroupsSequence[0]
    along_row, down_column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    for pixels, frame in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        offsets = np.argwhere(pixels) @ np.array([down_column * row_mm, along_row * column_mm])
        indices = to_voxel_indices(offsets + frame.PlanePositionSequence[0].ImagePositionPatient, affine)
        np.testing.assert_allclose(indices, indices.round(), atol=0.01)
        labels[tuple(indices.round().astype(int).T)] = frame.SegmentIdentificationSequence[
            0
        ].ReferencedSegmentNumber
    return labels


def read_rtstruct(path, affine):
    labels, centers = np.zeros(SHAPE, np.uint8), list(np.ndindex(SHAPE[:2]))
    for organ in pydicom.dcmread(path).ROIContourSequence:
        inside = np.zeros(SHAPE, bool)
        for contour in organ.get("ContourSequence", []):
            indices = to_voxel_indices(
                np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)), affine
            )
            k = round(indices[0, 2])
            np.testing.assert_allclose(indices[:, 2], k, atol=0.01)
            inside[:, :, k] |= Polygon(indices[:, :2]).contains_points(centers).reshape(SHAPE[:2])
        labels[inside] = organ.ReferencedROINumber
    return labels


both_formats = pytest.mark.parametrize(
    ("write", "read"), [(write_dicom_seg, read_seg), (write_rtstruct, read_rtstruct)]
)


@both_formats
@pytest.mark.parametrize("affine", SERIES.values(), ids=SERIES)
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_export_preserves_patient_coordinates(tmp_path, write, read, affine, is_enhanced):
    slices = make_dicom_slices(affine=affine)
    save_dicom(tmp_path / "ct", convert_to_enhanced(slices[4:] + slices[:4]) if is_enhanced else slices)
    reoriented = nib.Nifti1Image(make_organ_labels(), affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    write(
        Volume(np.asarray(reoriented.dataobj), reoriented.affine),
        ORGANS,
        tmp_path / "ct",
        None,
        tmp_path / "out.dcm",
    )
    np.testing.assert_array_equal(read(tmp_path / "out.dcm", affine), make_organ_labels())


@both_formats
def test_export_empty_mask_on_anonymized_zip(tmp_path, write, read, caplog):
    slices = make_dicom_slices(StudyInstanceUID="", SeriesInstanceUID="")
    for dataset in slices:
        del dataset.PatientName, dataset.FrameOfReferenceUID, dataset.SliceThickness
    save_dicom(tmp_path / "ct", slices)
    source = zip_directory(tmp_path / "ct", tmp_path / "ct.zip")
    write(Volume(np.zeros(SHAPE, np.uint8), AFFINE), ORGANS, source, None, tmp_path / "out.dcm")
    assert not read(tmp_path / "out.dcm", AFFINE).any() and not caplog.records


@both_formats
def test_export_corrects_or_clears_invalid_attributes(tmp_path, write, read):
    with pytest.warns(UserWarning):
        slices = make_dicom_slices(
            PatientSex="U", SpacingBetweenSlices=-9, SliceThickness=None, PatientAge="45Y"
        )
        for n, dataset in enumerate(slices):
            dataset.update(
                {"PatientBirthDate": "00000000", "StudyTime": "12:30:00", "StudyDate": "2020.01.31"}
            )
            dataset.ImageOrientationPatient[5] = n % 2 * 1e-6
            dataset.FrameOfReferenceUID = f"2.25.{n}"
    save_dicom(tmp_path / "ct", slices)
    write(Volume(make_organ_labels(), AFFINE), ORGANS, tmp_path / "ct", None, tmp_path / "out.dcm")
    np.testing.assert_array_equal(read(tmp_path / "out.dcm", AFFINE), make_organ_labels())
    out = pydicom.dcmread(tmp_path / "out.dcm")
    assert (out.PatientSex, out.PatientBirthDate, out.PatientAge) == ("", "", "045Y")
    assert (out.StudyDate, out.StudyTime) == ("20200131", "123000")
    if write is write_dicom_seg:
        (measures,) = out.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
        assert measures.SpacingBetweenSlices == measures.SliceThickness == 2.5


@both_formats
@pytest.mark.parametrize(
    ("character_set", "text"), [("ISO_IR 100", "Foie, côté"), (["", "ISO 2022 IR 87"], "腹部")]
)
def test_export_preserves_text_in_copied_sequences(tmp_path, write, read, character_set, text):
    procedure = make_dataset(CodeValue="1", CodingSchemeDesignator="99X", CodeMeaning=text)
    slices = make_dicom_slices(
        SpecificCharacterSet=character_set, PatientName=text, ProcedureCodeSequence=[procedure]
    )
    save_dicom(tmp_path / "ct", slices)
    write(Volume(make_organ_labels(), AFFINE), ORGANS, tmp_path / "ct", None, tmp_path / "out.dcm")
    out = pydicom.dcmread(tmp_path / "out.dcm")
    assert out.PatientName == out.ProcedureCodeSequence[0].CodeMeaning == text


def test_export_references_selected_phase_with_uneven_spacing(tmp_path):
    slice_indices = [0, 2, 4, 6, *range(8, 24)]
    late = [dataset for k, dataset in enumerate(make_phase(1)) if k in slice_indices]
    save_dicom(tmp_path / "ct", number_slices(make_phase(0) + late))
    labels = np.zeros(LONG_SHAPE, np.uint8)
    for k in range(24):
        labels[: k + 1, :2, k] = 1
    write_dicom_seg(Volume(labels, AFFINE), ["liver"], tmp_path / "ct", "2b", tmp_path / "seg")
    write_rtstruct(Volume(labels, AFFINE), ["liver"], tmp_path / "ct", "2b", tmp_path / "rt")
    expected = {dataset.SOPInstanceUID: dataset.ImagePositionPatient[2] for dataset in late}
    seg, z_positions = pydicom.dcmread(tmp_path / "seg"), {}
    for pixels, group in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        z_position = group.PlanePositionSequence[0].ImagePositionPatient[2]
        z_positions[group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID] = (
            z_position
        )
        assert pixels.sum() == 2 * ((z_position + 90) / 2.5 + 1)
    contours = pydicom.dcmread(tmp_path / "rt").ROIContourSequence[0].ContourSequence
    assert z_positions == expected
    assert {
        c.ContourImageSequence[0].ReferencedSOPInstanceUID: c.ContourData[2] for c in contours
    } == expected


@pytest.mark.parametrize("seed", range(5))
def test_rtstruct_keyholes_preserve_holes(tmp_path, seed):
    labels = np.uint8(np.random.default_rng(seed).random(SHAPE) < np.linspace(0.4, 0.95, SHAPE[2]))
    save_dicom(tmp_path / "ct")
    write_rtstruct(Volume(labels, AFFINE), ORGANS, tmp_path / "ct", None, tmp_path / "rt")
    np.testing.assert_array_equal(read_rtstruct(tmp_path / "rt", AFFINE), labels)
    assert "ContourSequence" not in pydicom.dcmread(tmp_path / "rt").ROIContourSequence[1]


def test_export_writes_codes_and_references(tmp_path):
    slices = make_dicom_slices(PatientName="Zoë^Ü", SpecificCharacterSet="ISO_IR 100")
    save_dicom(tmp_path / "ct", slices)
    save_dicom(tmp_path / "ct", make_dicom_slices(SeriesNumber=3, PatientName=PATIENT), "other")
    for name, write in [("seg", write_dicom_seg), ("rt", write_rtstruct)]:
        write(
            Volume(make_organ_labels(), AFFINE), [*ORGANS, "my_lesion"], tmp_path / "ct", "2", tmp_path / name
        )
    seg, rt = pydicom.dcmread(tmp_path / "seg"), pydicom.dcmread(tmp_path / "rt")
    for written, codes in [
        (seg, [dataset.SegmentedPropertyTypeCodeSequence[0] for dataset in seg.SegmentSequence]),
        (rt, [dataset.RTROIIdentificationCodeSequence[0] for dataset in rt.RTROIObservationsSequence]),
    ]:
        assert [code.CodeValue for code in codes] == ["10200004", "28231008", "64033007", "91772007"]
        assert codes[2].SegmentedPropertyTypeModifierCodeSequence[0].CodeValue == "7771000"
        for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
            assert written.get(keyword) == slices[0].get(keyword)
    z_positions = {dataset.SOPInstanceUID: dataset.ImagePositionPatient[2] for dataset in slices}
    for contour in rt.ROIContourSequence[0].ContourSequence:
        assert z_positions[contour.ContourImageSequence[0].ReferencedSOPInstanceUID] == contour.ContourData[2]


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
def test_export_rejects_input_path_and_missing_extra(tmp_path, write, monkeypatch):
    mask, files = Volume(make_organ_labels(), AFFINE), save_dicom(tmp_path)
    with pytest.raises(InputError, match="part of the input"):
        write(mask, ORGANS, tmp_path, None, files[0])
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(InputError, match="dicom extra"):
        write(mask, ORGANS, tmp_path, None, tmp_path / "out.dcm")
    assert sorted(tmp_path.iterdir()) == sorted(files)


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
@pytest.mark.parametrize(
    ("text", "encoding"), [("Müller^Zoë", "utf-8"), ("Müller^Zoë", "latin-1"), ("王^小东", "gbk")]
)
def test_export_preserves_bytes_of_text_without_character_set(tmp_path, write, text, encoding):
    encoded = text.encode(encoding)
    slices = make_dicom_slices(PatientName=encoded, PatientID=encoded)
    assert "SpecificCharacterSet" not in slices[0]
    save_dicom(tmp_path / "ct", slices)
    write(
        Volume(make_organ_labels(), AFFINE), ["肝", *ORGANS[1:]], tmp_path / "ct", None, tmp_path / "out.dcm"
    )
    exported = pydicom.dcmread(tmp_path / "out.dcm")
    for keyword in ("PatientName", "PatientID"):
        assert exported.get_item(keyword).value.rstrip(b" ") == encoded
    assert (exported.PatientName == text) == (encoding != "gbk")


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
def test_export_shortens_long_organ_names(tmp_path, write):
    organs = ["a" * 69 + "x", "a" * 69 + "y", "肝" * 30, "b" * 64, "left\\right"]
    save_dicom(tmp_path / "ct")
    write(Volume(make_organ_labels(), AFFINE), organs, tmp_path / "ct", None, tmp_path / "out.dcm")
    exported = pydicom.dcmread(tmp_path / "out.dcm")
    names = [entry.value for entry in exported.iterall() if entry.keyword in ("SegmentLabel", "ROIName")]
    assert names == ["a" * 62 + "~1", "a" * 62 + "~2", "肝" * 20 + "~3", "b" * 64, "left right"]
