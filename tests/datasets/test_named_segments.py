"""Slicer, SEG and RTSTRUCT labels, as datasets and as predictions or references."""

import json

import nibabel as nib
import numpy as np
import pydicom
import pytest

from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.errors import InputError
from monai_ext.io.dicom_export import write_dicom_seg, write_rtstruct
from monai_ext.io.masks import write_mask
from monai_ext.io.segments import write_seg_nrrd
from monai_ext.io.volume import Volume
from monai_ext.scoring import score_files
from tests.datasets.builders import list_items
from tests.io.builders import (
    AFFINE,
    LONG_SHAPE,
    convert_to_enhanced,
    make_ct_values,
    make_dicom_slices,
    make_organ_labels,
    make_phase,
    number_slices,
    save_dicom,
    save_nifti,
    save_slicer,
    zip_directory,
)

ORGANS = ["liver", "gallbladder", "left_kidney"]
LIVER, KIDNEY = make_organ_labels() == 1, make_organ_labels() == 3
MASK = Volume(make_organ_labels(), AFFINE)


def build_segment(name, value=1, layer=0, code=None):
    tags = {"Tags": f"TerminologyEntry:List~SCT^123037004^Anatomical Structure~{code}~Codes~^^~^^|"}
    return {"Name": name, "LabelValue": value, "Layer": layer} | (tags if code else {})


def read_slicer_case(root, layers, segments, scheme=None, organs=ORGANS):
    save_nifti(root / "images/a.nii.gz")
    save_slicer(root / "labels/a.seg.nrrd", layers, segments)
    dataset = load_dataset(root, organs, scheme)
    assert not dataset.errors
    (item,) = json.loads(json.dumps(list_items(dataset)))
    return read_case(item, organs), dataset.skipped


@pytest.mark.parametrize("scheme", [None, "liver=1,left_kidney=2"])
def test_segment_names_override_ids_and_empty_segments_are_unannotated(tmp_path, scheme):
    segments = [
        build_segment("Lt Kidney", 1),
        build_segment("LIVER", 2),
        build_segment("Gallbladder", 3),
        build_segment("BODY", 1, 1),
    ]
    case, skipped = read_slicer_case(tmp_path, [KIDNEY + 2 * LIVER, np.ones_like(LIVER)], segments, scheme)
    np.testing.assert_array_equal(case.labels, make_organ_labels())
    assert case.annotated == (True, False, True)
    assert len(skipped) == 1 and "'BODY'" in skipped[0]


@pytest.mark.parametrize(
    ("name", "code", "scheme", "organ"),
    [
        ("Segment_1", "SCT^64033007^Kidney~SCT^7771000^Left", None, "left_kidney"),
        ("Kidney", "SRT^T-71000^Kidney~SRT^G-A100^Right", None, "right_kidney"),
        ("Munuainen L", "SCT^64033007^Munuainen~^^", None, "left_kidney"),
        ("spleen", "SCT^10200004^Liver~^^", None, "spleen"),
        ("Segment_1", None, "spleen=1", "spleen"),
        ("Mass", None, "Mass as liver", "liver"),
        ("My Organ", None, None, "my_organ"),
    ],
)
def test_segments_are_identified_by_code_or_scheme(tmp_path, name, code, scheme, organ):
    organs = ["liver", "spleen", "left_kidney", "right_kidney", "my_organ"]
    case, _ = read_slicer_case(tmp_path, [LIVER], [build_segment(name, code=code)], scheme, organs)
    np.testing.assert_array_equal(case.labels, LIVER * (organs.index(organ) + 1))


@pytest.mark.parametrize(("name", "code"), [("tumor", None), ("LAD", None), ("PTV", "SCT^10200004^Liver~^^")])
def test_segments_of_non_organs_are_skipped(tmp_path, name, code):
    save_nifti(tmp_path / "images/a.nii.gz")
    save_slicer(tmp_path / "labels/a.seg.nrrd", [LIVER], [build_segment(name, code=code)])
    dataset = load_dataset(tmp_path, ["liver", "left_adrenal_gland"], "liver=1")
    assert not list_items(dataset) and repr(name) in dataset.errors[-1]


@pytest.mark.parametrize("organs", [["liver", "aorta"], ["aorta", "liver"]])
def test_segments_merge_tumor_and_keep_vessel(tmp_path, organs):
    vessel = np.zeros_like(LIVER)
    vessel[6, 6, :] = True
    segments = [build_segment("liver"), build_segment("Liver tumor 2", 1, 1), build_segment("A_Aorta", 1, 2)]
    case, skipped = read_slicer_case(tmp_path, [LIVER, KIDNEY, vessel], segments, organs=organs)
    np.testing.assert_array_equal(case.labels == organs.index("aorta") + 1, vessel)
    np.testing.assert_array_equal(case.labels == organs.index("liver") + 1, (LIVER | KIDNEY) & ~vessel)
    assert not skipped


def test_slicer_layout_pairs_by_directory(tmp_path):
    for scan, label in (("p1/3 Abdomen", "p1/Segmentation"), ("a", "a"), ("b", "b"), ("c", "Segmentation")):
        save_nifti(tmp_path / f"{scan}.nii.gz")
        write_seg_nrrd(MASK, tmp_path / f"{label}.seg.nrrd", ORGANS)
    dataset = load_dataset(tmp_path, ORGANS)
    pairs = [(item["name"], item["label"].removeprefix(f"{tmp_path}/")) for item in list_items(dataset)]
    assert pairs == [("a", "a.seg.nrrd"), ("b", "b.seg.nrrd"), ("p1_3 Abdomen", "p1/Segmentation.seg.nrrd")]
    assert len(dataset.errors) == len(dataset.skipped) == 1 and "c.nii.gz" in dataset.skipped[0]


def test_read_case_uses_segment_names_of_bare_item(tmp_path):
    label = save_slicer(tmp_path / "a.seg.nrrd", [KIDNEY], [build_segment("Kidney_L")])
    case = read_case({"image": str(save_nifti(tmp_path / "a.nii")), "label": str(label)}, ORGANS)
    np.testing.assert_array_equal(case.labels, 3 * KIDNEY)


def test_dicom_collection_pairs_tcia_layout(tmp_path):
    labels = np.pad(make_organ_labels(), [(0, 0), (0, 0), (0, LONG_SHAPE[2] - 9)])
    save_dicom(
        tmp_path / "P1/study/ct", number_slices(make_phase(0, PatientID="P1") + make_phase(1, PatientID="P1"))
    )
    write_dicom_seg(Volume(labels, AFFINE), ORGANS, tmp_path / "P1", "2b", tmp_path / "P1/study/seg/1-1.dcm")
    save_dicom(tmp_path / "P2/visit1", make_dicom_slices(make_ct_values(2), PatientID="P2"))
    write_rtstruct(MASK, ORGANS, tmp_path / "P2/visit1", None, tmp_path / "P2/visit1/RS")
    save_dicom(
        tmp_path / "P2/visit2", convert_to_enhanced(make_dicom_slices(make_ct_values(3), PatientID="P2"))
    )
    for organ, organ_mask in (("liver", LIVER), ("left_kidney", KIDNEY)):
        volume = Volume(organ_mask.view(np.uint8), AFFINE)
        write_dicom_seg(volume, [organ], tmp_path / "P2/visit2", None, tmp_path / f"elsewhere/{organ}.dcm")

    dataset = load_dataset(tmp_path, ORGANS)
    items = list_items(dataset)
    assert not dataset.errors and [item["name"] for item in items] == [
        "P1_series2b",
        "P2_visit1",
        "P2_visit2",
    ]
    assert items[0]["patient"] != items[1]["patient"] == items[2]["patient"] != "P2"
    assert len(dataset.skipped) == 1 and "series 2a" in dataset.skipped[0]
    for item, values in zip(
        items, [make_ct_values(1, LONG_SHAPE), make_ct_values(2), make_ct_values(3)], strict=True
    ):
        case = read_case(item, ORGANS)
        np.testing.assert_array_equal(case.scan.array, values)
        np.testing.assert_array_equal(case.labels[:, :, :9], make_organ_labels())


def test_dicom_references_override_names_and_reject_ambiguity(tmp_path):
    for name, other, seed in (("a", "b", 0), ("b", "a", 1)):
        save_dicom(tmp_path / "images" / name, make_dicom_slices(make_ct_values(seed)))
        write_rtstruct(MASK, ORGANS, tmp_path / "images" / name, None, tmp_path / f"labels/{other}.dcm")
    items = list_items(load_dataset(tmp_path, ORGANS))
    assert [(item["name"], item["label"][-5:]) for item in items] == [("a", "b.dcm"), ("b", "a.dcm")]
    save_dicom(tmp_path / "images/c", number_slices(make_phase(0) + make_phase(1)))
    write_rtstruct(MASK, ORGANS, tmp_path / "images/c", "2a", tmp_path / "labels/c.dcm")
    structures = pydicom.dcmread(tmp_path / "labels/c.dcm")
    structures.walk(lambda data, element: element.keyword == "ContourImageSequence" and data.pop(element.tag))
    structures.save_as(tmp_path / "labels/c.dcm")
    (error,) = load_dataset(tmp_path, ORGANS).errors
    assert "equally well" in error


def test_load_dataset_finds_every_scan_format(tmp_path):
    images = tmp_path / "data/images"
    save_dicom(images / "bare/study/ct")
    save_dicom(images / "bare/study/pet", make_dicom_slices(Modality="PT"))
    zip_directory(images / "bare", images / "zipped.zip")
    save_dicom(images, convert_to_enhanced(make_dicom_slices()))[0].rename(images / "frames.dcm")
    nib.Nifti1Pair(make_ct_values(), AFFINE).to_filename(images / "pair.hdr")
    (images / "other.mgz").write_text("x")
    for name in ("bare", "frames", "zipped"):
        write_seg_nrrd(MASK, tmp_path / f"data/labels/{name}.seg.nrrd", ORGANS)
    write_dicom_seg(MASK, ORGANS, images / "bare", None, tmp_path / "data/labels/pair.seg.dcm")
    dataset = load_dataset(tmp_path / "data", ORGANS)
    assert not dataset.errors and len(list_items(dataset)) == 4
    assert len(dataset.skipped) == 1 and "other.mgz" in dataset.skipped[0]
    for item in list_items(dataset):
        np.testing.assert_array_equal(read_case(item, ORGANS).labels, make_organ_labels())


def save_labels(file_format, labels, directory, name):
    """Save the labels in `file_format`. Slicer's are cropped to their extent."""
    mask, path = Volume(labels, AFFINE), directory / f"{name}.{file_format}"
    if file_format == "nii":
        write_mask(mask, path, ORGANS)
    elif file_format == "seg.nrrd":
        low, high = np.argwhere(labels).min(axis=0), np.argwhere(labels).max(axis=0) + 1
        cropped = AFFINE @ nib.affines.from_matvec(np.eye(3), low)
        save_slicer(path, [labels[tuple(map(slice, low, high))]], [build_segment("Liver")], cropped)
    else:
        (write_dicom_seg if file_format == "seg.dcm" else write_rtstruct)(
            mask, ORGANS, directory / "ct", None, path
        )
    return path


FORMATS = ["nii", "seg.nrrd", "seg.dcm", "rtstruct.dcm"]


@pytest.mark.parametrize("reference_format", FORMATS)
@pytest.mark.parametrize("prediction_format", FORMATS)
def test_score_files_agrees_across_formats(tmp_path, prediction_format, reference_format):
    reference, predicted = np.zeros((2, *LIVER.shape), np.uint8)
    reference[4:20, 4:20, 1:5], predicted[12:36, 4:20, 3:9] = 1, 1
    save_dicom(tmp_path / "ct")
    files = (
        save_labels(prediction_format, predicted, tmp_path, "p"),
        save_labels(reference_format, reference, tmp_path, "t"),
    )
    (row,) = score_files(*files, tmp_path / "scores.csv", organs=["liver"]).rows
    # A structure set has no voxels of its own, and gets 1 mm ones unless the other side is a label map.
    tolerance = 0.06 if reference_format == "rtstruct.dcm" and prediction_format != "nii" else 1e-6
    assert (row["recall"], row["precision"]) == pytest.approx((1 / 4, 1 / 9), rel=tolerance)


def test_score_files_reads_dicom_collection(tmp_path):
    for seed, patient in enumerate(("P1", "P2")):
        ct = tmp_path / "collection" / patient / "ct"
        save_dicom(ct, make_dicom_slices(make_ct_values(seed)))
        write_rtstruct(MASK, ["liver", "spleen", "Couch"], ct, None, ct.parent / "rt/1-1.dcm")
        write_mask(Volume(np.uint8(LIVER * (1 - seed)), AFFINE), tmp_path / f"out/{patient}.nii.gz", ORGANS)
    scores = score_files(tmp_path / "out", tmp_path / "collection", tmp_path / "scores.csv")
    assert [(row["case"], row["organ"], row["dice"]) for row in scores.rows] == [
        ("P1", "liver", 1),
        ("P2", "liver", 0),
    ]
    assert any("Couch" in note for note in scores.notes)
    write_rtstruct(MASK, ORGANS, ct, None, ct.parent / "rt/1-2.dcm")
    with pytest.raises(InputError, match="labels the same series"):
        score_files(tmp_path / "out", tmp_path / "collection", tmp_path / "scores.csv")
