"""Reading named segments. tests/conformance does the same with files that other programs wrote."""

import os

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from pydicom import uid
from pydicom.sr.codedict import codes

from monai_ext.errors import InputError
from monai_ext.io.dicom_export import write_dicom_seg, write_rtstruct
from monai_ext.io.labels import read_label_map
from monai_ext.io.segments import is_label_file, open_segments, write_seg_nrrd
from monai_ext.io.segments.dicom import fill_polygons
from monai_ext.io.volume import Volume
from tests.io.builders import (
    AFFINE,
    LONG_SHAPE,
    SHAPE,
    make_dicom_slices,
    make_organ_labels,
    make_phase,
    make_tilted_affine,
    number_slices,
    save_dicom,
    save_slicer,
)

ORGANS = ["liver", "gallbladder", "left_kidney"]
GRIDS = {"axial": AFFINE, "tilted": make_tilted_affine(), "sagittal": AFFINE[:, [1, 2, 0, 3]]}
GRIDS["feet first"] = AFFINE @ np.diag([-1, 1, -1, 1])
parametrize_writers = pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])


def rasterize_file(path, like):
    file = open_segments(path)
    return sum(n * file.rasterize([segment.number], like) for n, segment in enumerate(file.segments, 1))


def export_labels(directory, write, labels, slices, affine=AFFINE):
    save_dicom(directory / "ct", slices)
    write(Volume(labels, affine), ORGANS, directory / "ct", None, directory / "labels")
    return directory / "labels"


@parametrize_writers
@pytest.mark.parametrize("affine", GRIDS.values(), ids=GRIDS)
def test_rasterize_dicom_in_any_axis_order(tmp_path, write, affine):
    path = export_labels(tmp_path, write, make_organ_labels(), make_dicom_slices(affine=affine), affine)
    for order in ([[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, 1], [2, -1], [0, -1]]):
        reoriented = nib.Nifti1Image(make_organ_labels(), affine).as_reoriented(order)
        like = Volume(np.asarray(reoriented.dataobj), reoriented.affine)
        np.testing.assert_array_equal(rasterize_file(path, like), like.array)
    file = open_segments(path)
    assert [(item.name, file.has_content(item.number)) for item in file.segments] == [
        ("liver", True),
        ("gallbladder", False),
        ("left_kidney", True),
    ]
    assert file.segments[2].code_meaning == "Kidney Left"
    assert is_label_file(path) and not is_label_file(next((tmp_path / "ct").iterdir()))


@parametrize_writers
def test_rasterize_fills_thick_slices_but_not_empty_ones(tmp_path, write):
    labels = np.zeros(LONG_SHAPE, np.uint8)
    labels[4:9, 5:8, :14] = labels[4:9, 5:8, 15] = labels[4:9, 5:8, 20:] = 1
    slices = [item for k, item in enumerate(make_phase(0)) if k > 7 or k % 2 == 0]
    path = export_labels(tmp_path, write, labels, number_slices(slices))
    np.testing.assert_array_equal(rasterize_file(path, Volume(labels, AFFINE)), labels)


@parametrize_writers
def test_rasterize_resamples_oblique_grid_and_rejects_disjoint_grid(tmp_path, write):
    labels = np.zeros(LONG_SHAPE, np.uint8)
    labels[10:30, 10:22, 8:16] = 1
    path = export_labels(tmp_path, write, labels, make_phase(0))
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(x=0.2))
    center = nib.affines.from_matvec(np.eye(3), (AFFINE @ [20, 16, 12, 1])[:3])
    like = Volume(labels, center @ rotation @ np.linalg.inv(center) @ AFFINE)
    assert rasterize_file(path, like).sum() == pytest.approx(labels.sum(), rel=0.05)
    with pytest.raises(InputError, match="outside the scan"):
        rasterize_file(path, Volume(labels, nib.affines.from_matvec(np.eye(3), [0, 0, 500]) @ AFFINE))


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_dicom_seg_decodes_frames_not_aligned_to_bytes(tmp_path, kind, syntax):
    labels = make_organ_labels()[:39, :33].clip(0, 2)
    blanks = dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), "")
    slices = make_dicom_slices(labels.astype(np.int16), StudyDate="", StudyTime="", **blanks)
    descriptions = [
        highdicom.seg.SegmentDescription(n, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for n, name in enumerate(ORGANS[:2], 1)
    ]
    probabilities = np.stack([np.where(n == labels.T, 0.6, 0.4) for n in (1, 2)], axis=-1)
    pixels = probabilities if kind == "FRACTIONAL" else labels.T
    identity = (uid.generate_uid(), 1, uid.generate_uid(), 1, "maker", "model", "1", "1")
    seg = highdicom.seg.Segmentation(
        slices, pixels, kind, descriptions, *identity, transfer_syntax_uid=syntax
    )
    seg.save_as(tmp_path / "seg")
    np.testing.assert_array_equal(rasterize_file(tmp_path / "seg", Volume(labels, AFFINE)), labels)


@parametrize_writers
def test_open_segments_rejects_truncated_dicom(tmp_path, write):
    path = export_labels(tmp_path, write, make_organ_labels(), make_dicom_slices())
    content = path.read_bytes()
    for fraction in (0.3, 0.5, 0.7, 0.9):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(InputError, match="truncated"):
            rasterize_file(path, Volume(make_organ_labels(), AFFINE))


def test_structure_set_handles_nested_duplicate_and_open_contours(tmp_path):
    def build_square(low, high, kind="CLOSED_PLANAR"):
        corners = [(low, low, 3), (high, low, 3), (high, high, 3), (low, high, 3)]
        contour = pydicom.Dataset()
        contour.ContourGeometricType, contour.NumberOfContourPoints = kind, 4
        contour.ContourData = (nib.affines.apply_affine(AFFINE, corners) * [-1, -1, 1]).ravel().tolist()
        return contour

    path = export_labels(tmp_path, write_rtstruct, np.zeros(SHAPE, np.uint8), make_dicom_slices())
    structures = pydicom.dcmread(path)
    rings = [
        build_square(1.5, 9.5),
        build_square(1.5, 9.5),
        build_square(3.5, 6.5),
        build_square(20, 30, "OPEN_PLANAR"),
    ]
    structures.ROIContourSequence[0].ContourSequence = rings
    del structures.file_meta, structures.RTROIObservationsSequence  # as old planning systems write it
    structures.preamble = None
    structures.save_as(path)
    expected = np.zeros(SHAPE, np.uint8)
    expected[2:10, 2:10, 3], expected[4:7, 4:7, 3] = 1, 0
    np.testing.assert_array_equal(rasterize_file(path, Volume(expected, AFFINE)), expected)


@pytest.mark.parametrize("seed", range(10))
def test_fill_polygons_matches_matplotlib(seed):
    polygon = np.random.default_rng(seed).uniform(-5, 25, (12, 2))
    expected = Polygon(polygon).contains_points(list(np.ndindex(20, 17))).reshape(20, 17)
    np.testing.assert_array_equal(fill_polygons([polygon], (20, 17)), expected)


@pytest.mark.parametrize("is_old", [False, True])
def test_seg_nrrd_reads_cropped_layers(tmp_path, is_old):
    layers = [np.ones((6, 5, 1)), np.pad(np.ones((2, 1, 1)), [(2, 2), (2, 2), (0, 0)])]
    segments = [{"Name": "liver"}, {"Name": "côté"}]
    if not is_old:
        segments = [fields | {"Layer": n, "LabelValue": 1} for n, fields in enumerate(segments)]
    cropped = AFFINE @ nib.affines.from_matvec(np.eye(3), [10, 20, 4])
    file = open_segments(save_slicer(tmp_path / "a.seg.nrrd", layers, segments, cropped))
    like = Volume(make_organ_labels(), AFFINE)
    assert [item.name for item in file.segments] == ["liver", "côté"]
    assert file.rasterize([0], like).sum() == 30
    assert np.argwhere(file.rasterize([1], like)).tolist() == [[12, 22, 4], [13, 22, 4]]


@pytest.mark.parametrize("affine", GRIDS.values(), ids=GRIDS)
def test_write_seg_nrrd_is_also_label_map(tmp_path, affine):
    write_seg_nrrd(Volume(make_organ_labels(), affine), tmp_path / "a.seg.nrrd", ORGANS)
    label_map = read_label_map(tmp_path / "a.seg.nrrd")
    np.testing.assert_array_equal(label_map.array, make_organ_labels())
    np.testing.assert_allclose(label_map.affine, affine, atol=1e-9)
    np.testing.assert_array_equal(rasterize_file(tmp_path / "a.seg.nrrd", label_map), make_organ_labels())
    assert open_segments(tmp_path / "a.seg.nrrd").segments[2].code_meaning == "Kidney Left"


def test_seg_nrrd_round_trips_under_non_utf8_path(tmp_path):
    mask, path = Volume(make_organ_labels(), AFFINE), tmp_path / os.fsdecode(b"M\xfcller.seg.nrrd")
    write_seg_nrrd(mask, path, ORGANS)
    np.testing.assert_array_equal(rasterize_file(path, mask), mask.array)
