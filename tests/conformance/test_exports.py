"""Validation of exports with third-party software: `make test-conformance`."""

import nibabel as nib
import numpy as np
import pytest
from pydicom import uid

from monai_ext.io.dicom_export import write_dicom_seg, write_rtstruct
from monai_ext.io.labels import read_label_map, resample_labels
from monai_ext.io.masks import get_organ_color
from monai_ext.io.scans import read_scan
from monai_ext.io.segments import write_seg_nrrd
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS
from tests.conformance.programs import (
    list_dciodvfy_errors,
    needs_programs,
    read_with_dcmqi,
    read_with_plastimatch,
)
from tests.io.builders import (
    AFFINE,
    LONG_SHAPE,
    convert_to_enhanced,
    make_dataset,
    make_organ_labels,
    make_phase,
    make_tilted_affine,
    number_slices,
    save_dicom,
    save_nifti,
)

pytestmark = [needs_programs, pytest.mark.slow, pytest.mark.filterwarnings("ignore:Invalid value")]

LABELS = np.pad(make_organ_labels(), [(0, 0), (0, 0), (2, LONG_SHAPE[2] - 11)])
LABELS[12:30, 16:24, 14:20] = 14
LABELS[14:22, 18:23, 15:19], LABELS[24:26, 18:20, 15], LABELS[17:19, 20, 16] = 0, 0, 14  # holes and an island
FEET_FIRST = AFFINE @ np.diag([-1, 1, -1, 1])
UNEVEN_SLICE_INDICES = [0, 2, 4, 6, *range(8, 24)]


def build_nonconformant_series():
    procedure = make_dataset(CodeValue="1", CodingSchemeDesignator="99X", CodeMeaning="Foie, côté")
    slices = make_phase(
        0, SpecificCharacterSet="ISO_IR 100", ProcedureCodeSequence=[procedure], PatientSex="U"
    )
    for n, entry in enumerate(slices):
        entry.update({"PatientBirthDate": "00000000", "StudyTime": "12:30:00", "SpacingBetweenSlices": -9})
        entry.ImageOrientationPatient[5], entry.SliceThickness = n % 2 * 1e-6, None
    return slices


def build_series_with_uid_per_slice():
    slices = make_phase(0)
    for entry in slices:
        entry.SeriesInstanceUID = uid.generate_uid()
    return slices


# The slices, the series to choose among them, and its grid.
SERIES = {
    "axial": (lambda: make_phase(0), None, AFFINE),
    "feet first": (lambda: make_phase(0, FEET_FIRST), None, FEET_FIRST),
    "nonconformant": (build_nonconformant_series, None, AFFINE),
    "second phase": (lambda: number_slices(make_phase(0) + make_phase(1)), "2b", AFFINE),
    "overlapping acquisitions": (
        lambda: number_slices(make_phase(0)[:15] + make_phase(1)[12:]),
        None,
        AFFINE,
    ),
    "spacing changes": (
        lambda: number_slices([e for k, e in enumerate(make_phase(0)) if k in UNEVEN_SLICE_INDICES]),
        None,
        AFFINE,
    ),
    "uid per slice": (build_series_with_uid_per_slice, None, AFFINE),
    "enhanced": (lambda: convert_to_enhanced(make_phase(0)), None, AFFINE),
    "tilted": (lambda: make_phase(0, make_tilted_affine()), None, make_tilted_affine()),
}


def export_labels(write, name, directory, labels=LABELS):
    make, series, affine = SERIES[name]
    save_dicom(directory / "ct", make())
    write(Volume(labels, affine), ORGANS, directory / "ct", series, directory / "out.dcm")
    return directory / "out.dcm"


def assert_same_voxels(points, labels, affine):
    actual = np.zeros_like(labels)
    for organ, centers in points.items():
        indices = nib.affines.apply_affine(np.linalg.inv(affine), centers)
        np.testing.assert_allclose(indices, indices.round(), atol=0.01)
        actual[tuple(indices.round().astype(int).T)] = ORGANS.index(organ) + 1
    np.testing.assert_array_equal(actual, labels)


def get_expected_labels(name):
    return (
        LABELS * np.isin(range(LONG_SHAPE[2]), UNEVEN_SLICE_INDICES) if name == "spacing changes" else LABELS
    )


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
@pytest.mark.parametrize("name", SERIES)
def test_dciodvfy_finds_no_error(tmp_path, write, name):
    assert list_dciodvfy_errors(export_labels(write, name, tmp_path)) == []


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
def test_dciodvfy_finds_no_error_for_empty_mask(tmp_path, write):
    assert list_dciodvfy_errors(export_labels(write, "axial", tmp_path, 0 * LABELS)) == []


# Neither program has a sheared grid, which a tilted series needs.
@pytest.mark.parametrize("name", sorted(SERIES.keys() - {"tilted"}))
def test_dcmqi_reads_every_voxel(tmp_path, name):
    points = read_with_dcmqi(export_labels(write_dicom_seg, name, tmp_path), tmp_path / "read")
    assert_same_voxels(points, get_expected_labels(name), SERIES[name][2])


@pytest.mark.parametrize("name", sorted(SERIES.keys() - {"tilted"}))
def test_plastimatch_reads_every_voxel(tmp_path, name):
    structures, affine = export_labels(write_rtstruct, name, tmp_path), SERIES[name][2]
    grid = save_nifti(tmp_path / "grid.nii", LABELS, affine)
    points = read_with_plastimatch(structures, grid, tmp_path / "read")
    assert_same_voxels(points, get_expected_labels(name), affine)


def test_exports_of_real_series_are_conformant(real_data, tmp_path):
    directory = real_data / "other/dicom_jpeg2000"
    scan = read_scan(directory / "series")
    reference = resample_labels(read_label_map(directory / "labels.nii.gz"), scan)
    labels = np.uint8((reference == 1) + 6 * (reference == 5) + 7 * (reference == 6))
    for name, write in (("seg", write_dicom_seg), ("rt", write_rtstruct)):
        write(Volume(labels, scan.affine), ORGANS, directory / "series", None, tmp_path / name)
        assert list_dciodvfy_errors(tmp_path / name) == []
    assert_same_voxels(read_with_dcmqi(tmp_path / "seg", tmp_path / "a"), labels, scan.affine)
    grid = save_nifti(tmp_path / "grid.nii", labels, scan.affine)
    assert_same_voxels(read_with_plastimatch(tmp_path / "rt", grid, tmp_path / "b"), labels, scan.affine)


def test_slicerio_reads_names_colours_codes_and_voxels(tmp_path):
    import slicerio

    write_seg_nrrd(Volume(LABELS, make_tilted_affine()), tmp_path / "a.seg.nrrd", ORGANS)
    read = slicerio.read_segmentation(str(tmp_path / "a.seg.nrrd"))
    np.testing.assert_array_equal(read["voxels"], LABELS)
    np.testing.assert_allclose(read["ijkToLPS"], np.diag([-1, -1, 1, 1]) @ make_tilted_affine(), atol=1e-9)
    assert [(entry["labelValue"], entry["name"]) for entry in read["segments"]] == list(enumerate(ORGANS, 1))
    kidney = read["segments"][2]
    np.testing.assert_allclose(np.multiply(kidney["color"], 255), get_organ_color("left_kidney"), atol=0.01)
    assert (kidney["terminology"]["type"][1], kidney["terminology"]["typeModifier"][1]) == (
        "64033007",
        "7771000",
    )
