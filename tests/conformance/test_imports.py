"""Import of labels written by third-party software: `make test-conformance`."""

from pathlib import Path

import numpy as np
import pytest

from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.io.segments import open_segments
from monai_ext.io.volume import Volume
from tests.conformance.programs import needs_programs, write_with_dcmqi, write_with_plastimatch
from tests.io.builders import (
    AFFINE,
    LPS,
    make_dicom_slices,
    make_organ_labels,
    number_slices,
    save_dicom,
    save_nifti,
)

pytestmark = [needs_programs, pytest.mark.slow]

ORGANS = ["liver", "gallbladder", "left_kidney"]
# Plastimatch cannot outline what touches the image's edge.
LABELS = np.pad(make_organ_labels()[:-1, :-1], [(0, 1), (0, 1), (0, 0)])
CODED = {1: ("LIVER", ("10200004", "Liver")), 3: ("Segment 3", ("64033007", "Kidney"), ("7771000", "Left"))}
grids = pytest.mark.parametrize("affine", [AFFINE, AFFINE @ np.diag([-1, -1, 1, 1])], ids=["supine", "prone"])


def save_series_and_labels(directory, affine):
    dates = {"StudyDate": "20200101", "StudyTime": "120000", "StudyID": "1"}
    save_dicom(directory / "data/P1/ct", number_slices(make_dicom_slices(affine=affine, **dates)))
    save_dicom(directory / "data/P2/ct", make_dicom_slices(affine=affine))
    return directory / "data/P1/ct", save_nifti(directory / "labels.nii.gz", LABELS, affine)


def assert_dataset_labels(root):
    dataset = load_dataset(root, ORGANS)
    (item,) = dataset.training
    case = read_case(item, ORGANS)
    assert not dataset.errors and "P1" in item["image"] and case.annotated == (True, False, True)
    np.testing.assert_array_equal(case.labels, LABELS)


@grids
@pytest.mark.parametrize(
    "options",
    [(), ("--skip", "0"), ("--segmentationType", "labelmap"), ("--compress", "deflate")],
    ids=["binary", "with empty frames", "label map", "deflated"],
)
def test_load_dataset_reads_dcmqi_seg(tmp_path, affine, options):
    series, labels = save_series_and_labels(tmp_path, affine)
    write_with_dcmqi(labels, CODED, series, tmp_path / "data/seg.dcm", *options)
    assert_dataset_labels(tmp_path / "data")


@grids
def test_load_dataset_reads_plastimatch_rtstruct(tmp_path, affine):
    series, labels = save_series_and_labels(tmp_path, affine)
    write_with_plastimatch(labels, {1: "Liver", 3: "Kidney_L"}, series, tmp_path / "data/rt")
    assert_dataset_labels(tmp_path / "data")


def test_load_dataset_reads_slicerio_layers(tmp_path):
    import slicerio

    save_nifti(tmp_path / "images/a.nii.gz")
    (tmp_path / "labels").mkdir()
    segments = [{"name": name, "layer": n, "labelValue": 1} for n, name in enumerate(["Lt Kidney", "liver"])]
    voxels = np.uint8([LABELS == 3, LABELS == 1])
    segmentation = {"voxels": voxels, "ijkToLPS": LPS @ AFFINE, "encoding": "gzip", "segments": segments}
    slicerio.write_segmentation(str(tmp_path / "labels/a.seg.nrrd"), segmentation)
    (item,) = load_dataset(tmp_path, ORGANS).training
    np.testing.assert_array_equal(read_case(item, ORGANS).labels, LABELS)


def test_open_segments_reads_file_saved_by_slicer():
    import slicerio

    path = Path(slicerio.get_testdata_file("SegmentationOverlapping.seg.nrrd"))
    reference, file = slicerio.read_segmentation(str(path)), open_segments(path)
    grid = Volume(reference["voxels"][0], LPS @ reference["ijkToLPS"])
    assert len({entry["layer"] for entry in reference["segments"]}) == 2
    for segment, entry in zip(file.segments, reference["segments"], strict=True):
        assert segment.name == entry["name"]
        expected = reference["voxels"][entry["layer"]] == entry["labelValue"]
        np.testing.assert_array_equal(file.rasterize([segment.number], grid), expected)
