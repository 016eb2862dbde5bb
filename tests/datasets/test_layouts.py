import json

import nibabel as nib
import numpy as np
import pytest

from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.errors import InputError
from monai_ext.organs import PAPER_ORGANS, VISCERAL_ORGANS
from tests.datasets import builders

AMOS_IDS = (1, 10, 3, 4, 5, 6, 7, 13)
FLARE_IDS = (3, 4, 13, 9, 10, 1, 11, 12)


def assert_dataset_matches(directory, layout, names, ids=builders.MODEL_IDS, axes="RAS", **options):
    dataset = load_dataset(directory, PAPER_ORGANS, **options)
    items = json.loads(json.dumps(builders.list_items(dataset)))
    assert (dataset.layout, dataset.errors, dataset.synthetic) == (layout, [], False)
    assert [item["name"] for item in items] == names
    for item in items:
        case = read_case(item, PAPER_ORGANS)
        assert case.labels.dtype == np.uint8
        np.testing.assert_array_equal(case.labels, builders.make_expected_labels(ids, axes))
        assert case.annotated == tuple(map(bool, ids))
    return dataset


@pytest.mark.parametrize("subdirectory", ["", "RawData", "RawData/Training"])
def test_btcv_layout(tmp_path, subdirectory):
    raw = tmp_path / "RawData"
    builders.save_pair(
        raw / "Training/img/img0001.nii.gz", raw / "Training/label/label0001.nii.gz", builders.BTCV_IDS, "LAS"
    )
    builders.touch_files(raw, "Testing/img/img0061.nii.gz", "Training/img/._img0002.nii.gz")
    assert_dataset_matches(tmp_path / subdirectory, "btcv", ["img0001"], builders.BTCV_IDS, "LAS")


def test_gibson_labels_override_btcv_labels(tmp_path):
    gibson = tmp_path / "label_btcv_multiorgan"
    builders.save_pair(
        tmp_path / "RawData/Training/img/img0001.nii.gz", gibson / "label0001.nii.gz", builders.GIBSON_IDS
    )
    builders.save_pair(
        tmp_path / "RawData/Testing/img/img0061.nii.gz", gibson / "label0061.nii.gz", builders.GIBSON_IDS
    )
    builders.touch_files(
        tmp_path, "RawData/Training/label/label0001.nii.gz", "RawData/Testing/img/img0072.nii.gz"
    )
    assert len(assert_dataset_matches(tmp_path, "gibson_btcv", ["img0001", "img0061"]).training) == 2


def save_tcia_label(path, ids, array_axes, header_axes):
    path.parent.mkdir(parents=True)
    affine = builders.reorient_array(builders.make_label_array(), header_axes).affine.copy()
    affine[:3, 3] = 0
    nib.save(
        nib.Nifti1Image(
            np.asarray(builders.reorient_array(builders.make_label_array(ids), array_axes).dataobj), affine
        ),
        path,
    )


@pytest.mark.parametrize(("array_axes", "header_axes"), [("LAI", "LAI"), ("LPS", "LAI"), ("LPI", "LPS")])
def test_tcia_labels_align_by_liver_intensity(tmp_path, array_axes, header_axes):
    builders.save_dicom(tmp_path / "Pancreas-CT/PANCREAS_0002/study/series")
    save_tcia_label(
        tmp_path / "label_tcia_multiorgan/label0002.nii.gz", builders.GIBSON_IDS, array_axes, header_axes
    )
    builders.touch_files(
        tmp_path, "Pancreas-CT/PANCREAS_0001/s/s/1.dcm", "label_tcia_multiorgan/label0025.nii.gz"
    )
    assert (
        len(assert_dataset_matches(tmp_path, "gibson_pancreas_ct", ["PANCREAS_0002"], axes="LPS").skipped)
        == 2
    )


def test_tcia_alignment_rejects_other_patient(tmp_path):
    builders.save_array(tmp_path / "PANCREAS_0002.nii.gz", builders.make_scan_array())
    builders.save_array(
        tmp_path / "label_tcia_multiorgan/label0002.nii.gz",
        np.roll(builders.make_label_array(builders.GIBSON_IDS), 5, 0),
    )
    with pytest.raises(InputError, match=r"label0002\.nii\.gz.*soft tissue"):
        read_case(load_dataset(tmp_path, PAPER_ORGANS).training[0], PAPER_ORGANS)


def test_pancreas_ct_layout(tmp_path):
    ids = (0, 1, 0, 0, 0, 0, 0, 0)
    builders.save_dicom(tmp_path / "Pancreas-CT/PANCREAS_0002/study/series")
    save_tcia_label(tmp_path / "TCIA_pancreas_labels-02-05-2017/label0002.nii.gz", ids, "LAI", "LAI")
    assert_dataset_matches(tmp_path, "pancreas_ct", ["PANCREAS_0002"], ids, "LPS")


def test_gibson_layouts_use_paper_split_sizes(tmp_path):
    for n in range(1, 44):
        builders.touch_files(
            tmp_path, f"PANCREAS_{n:04d}/a/b/1.dcm", f"label_tcia_multiorgan/label{n:04d}.nii.gz"
        )
    assert builders.get_split_sizes(load_dataset(tmp_path, PAPER_ORGANS)) == (28, 5, 10)
    (tmp_path / "PANCREAS_0025/a/b/1.dcm").unlink()
    assert builders.get_split_sizes(load_dataset(tmp_path, PAPER_ORGANS)) == (27, 5, 10)
    for n in range(1, 48):
        builders.touch_files(tmp_path, f"img/img{n:04d}.nii.gz", f"label_btcv_multiorgan/label{n:04d}.nii.gz")
    both = load_dataset(tmp_path, PAPER_ORGANS)
    assert (builders.get_split_sizes(both), both.errors) == ((27 + 32, 10, 20), [])
    assert all(
        ("tcia" in item["label"]) == ("PANCREAS" in item["name"]) for item in builders.list_items(both)
    )


def test_gibson_layout_requires_images(tmp_path):
    builders.touch_files(tmp_path, "label_btcv_multiorgan/label0001.nii.gz")
    with pytest.raises(InputError, match="no images"):
        load_dataset(tmp_path, PAPER_ORGANS)


def test_amos_layout_skips_mri_and_maps_ids(tmp_path):
    directory = tmp_path / "amos22"
    names = {"1": "spleen", "10": "pancreas", "3": "left kidney", "4": "gall bladder", "5": "esophagus"}
    names |= {"6": "liver", "7": "stomach", "13": "duodenum", "14": "bladder"}
    builders.write_decathlon(
        directory, ["amos_0001", "amos_0507"], AMOS_IDS, labels=names, test=["./imagesTs/amos_0002.nii.gz"]
    )
    labels = builders.make_label_array(AMOS_IDS)
    labels[0, 0, 0] = 14
    builders.save_array(directory / "labelsTr/amos_0001.nii.gz", labels)
    assert "amos_0507.nii.gz: MRI" in assert_dataset_matches(tmp_path, "decathlon", ["amos_0001"]).skipped[0]


def test_decathlon_layout_merges_tumor_into_organ(tmp_path):
    ids = (0, 0, 0, 0, 0, 1, 0, 0)
    builders.write_decathlon(
        tmp_path, ["liver_0"], ids, labels={"0": "background", "1": "liver", "2": "cancer"}
    )
    labels = builders.make_label_array(ids)
    labels[16, 5, 7] = 2
    builders.save_array(tmp_path / "labelsTr/liver_0.nii.gz", labels)
    assert_dataset_matches(tmp_path, "decathlon", ["liver_0"], ids)


def test_nnunet_layout(tmp_path):
    builders.save_pair(tmp_path / "imagesTr/x_1_0000.nii.gz", tmp_path / "labelsTr/x_1.nii.gz", FLARE_IDS)
    builders.save_pair(tmp_path / "imagesTs/x_2_0000.nii.gz", tmp_path / "labelsTs/x_2.nii.gz", FLARE_IDS)
    builders.touch_files(tmp_path, "imagesTs/x_3_0000.nii.gz")
    builders.write_dataset_json(
        tmp_path, channel_names={"0": "CT"}, labels=dict(zip(PAPER_ORGANS, FLARE_IDS, strict=True))
    )
    assert builders.get_split_sizes(assert_dataset_matches(tmp_path, "nnunet", ["x_1", "x_2"])) == (1, 0, 1)


def test_nnunet_1_layout_omits_channel_suffix(tmp_path):
    builders.write_decathlon(tmp_path, ["a"])
    (tmp_path / "imagesTr/a.nii.gz").rename(tmp_path / "imagesTr/a_0000.nii.gz")
    assert_dataset_matches(tmp_path, "decathlon", ["a"])


def test_flare22_layout(tmp_path):
    name = "FLARE22_Tr_0001"
    builders.save_pair(tmp_path / f"images/{name}_0000.nii.gz", tmp_path / f"labels/{name}.nii.gz", FLARE_IDS)
    assert_dataset_matches(tmp_path, "flare22", [name])


def test_totalsegmentator_layout(tmp_path):
    for subject in ("s0001", "s0002", "s0003"):
        builders.save_array(tmp_path / subject / "ct.nii.gz", builders.make_scan_array())
        builders.touch_files(tmp_path, f"{subject}/segmentations/kidney_right.nii.gz")
        for label_id, organ in enumerate(PAPER_ORGANS, 1):
            file = f"{subject}/segmentations/{organ.replace('left_kidney', 'kidney_left')}.nii.gz"
            builders.save_array(tmp_path / file, (builders.make_label_array() == label_id).astype(np.uint8))
    meta = "\ufeffimage_id;age;split\ns0003;61,0;train\ns0001;;test\ns0002;45;val\n"
    (tmp_path / "meta.csv").write_text(meta, encoding="utf-8")
    dataset = assert_dataset_matches(tmp_path, "totalsegmentator", ["s0001", "s0002", "s0003"])
    assert [item["split"] for item in builders.list_items(dataset)] == ["test", "validation", "training"]


def test_visceral_layout(tmp_path):
    ids, name = (86, 170, 29663, 187, 0, 58, 0, 0), "10000100_1_CTce_ThAb"
    builders.save_array(tmp_path / f"volumes/{name}.nii.gz", builders.make_scan_array())
    for label_id, radlex in enumerate(ids, 1):
        if radlex:
            builders.save_array(
                tmp_path / f"masks/{name}_{radlex}_6.nii.gz",
                (builders.make_label_array() == label_id).astype(np.uint8),
            )
    builders.touch_files(
        tmp_path, "volumes/10000011_3_MRT1_wb.nii.gz", "masks/10000011_3_MRT1_wb_58_6.nii.gz"
    )
    dataset = assert_dataset_matches(tmp_path, "visceral", [name], ids)
    case = read_case(dataset.training[0], VISCERAL_ORGANS)
    assert {o for o, is_annotated in zip(VISCERAL_ORGANS, case.annotated, strict=True) if is_annotated} == {
        "liver",
        "spleen",
        "left_kidney",
    }


def test_visceral_layout_tests_on_gold_corpus(tmp_path):
    for n in range(97):
        stem = f"silver_and_gold/{'GoldCorpus' if n < 23 else 'SilverCorpus'}/ct/{10000000 + n}_1_CT_wb"
        builders.touch_files(tmp_path, f"{stem}.nii.gz", f"{stem}_58_4.nii.gz")
    dataset = load_dataset(tmp_path, VISCERAL_ORGANS)
    assert builders.get_split_sizes(dataset) == (67, 7, 23)
    assert all("GoldCorpus" in item["image"] for item in dataset.test)
    assert builders.get_split_sizes(
        load_dataset(tmp_path / "silver_and_gold/GoldCorpus", VISCERAL_ORGANS)
    ) == (
        16,
        2,
        5,
    )


@pytest.mark.parametrize(
    ("image", "label", "name"),
    [
        ("images/é #1.nii.gz", "labels/é #1.nii", "é #1"),
        ("img/img07.nii.gz", "label/label07.nii.gz", "img07"),
        ("train/Images/p1_ct.nii.gz", "train/Masks/p1_seg.nii.gz", "p1_ct"),
        ("images/ct_1_0000.nii.gz", "labels/ct_1.nii.gz", "ct_1"),
    ],
)
def test_plain_layout_requires_scheme(tmp_path, image, label, name):
    builders.save_pair(tmp_path / image, tmp_path / label, AMOS_IDS)
    with pytest.raises(InputError, match="label_scheme"):
        load_dataset(tmp_path, PAPER_ORGANS)
    assert_dataset_matches(tmp_path, "plain", [name], label_scheme="amos")
    assert_dataset_matches(
        tmp_path, "plain", [name], (1, 0, 0, 0, 0, 6, 0, 0), label_scheme="Liver=6, spleen=1"
    )


def test_plain_layout_reads_dicom(tmp_path):
    builders.save_dicom(tmp_path / "images/p1/series")
    builders.save_array(tmp_path / "labels/p1.nii.gz", builders.make_label_array())
    assert_dataset_matches(tmp_path, "plain", ["p1"], axes="LPS", label_scheme="ours")


def test_tcia_alignment_handles_real_fatty_liver(real_data, tmp_path):
    (tmp_path / "PANCREAS_0002.nii.gz").symlink_to(real_data / "btcv/imagesTr/img0028.nii.gz")
    reference = nib.load(real_data / "btcv/labelsTr/label0028.nii.gz")
    ids = np.asarray(reference.dataobj)
    (tmp_path / "label_tcia_multiorgan").mkdir()
    nib.save(
        nib.Nifti1Image(ids[:, ::-1, ::-1], reference.affine),
        tmp_path / "label_tcia_multiorgan/label0002.nii",
    )
    case = read_case(load_dataset(tmp_path, PAPER_ORGANS).training[0], ["liver"])
    np.testing.assert_array_equal(case.labels, ids == 6)


@pytest.mark.slow
def test_btcv_layout_reads_real_data(real_data):
    dataset = load_dataset(real_data / "btcv", PAPER_ORGANS)
    assert (builders.get_split_sizes(dataset), dataset.errors) == ((11, 1, 3), [])
    case = read_case(dataset.test[0], PAPER_ORGANS)  # its label file states no orientation
    liver = case.labels == PAPER_ORGANS.index("liver") + 1
    assert 60 < np.median(case.scan.array[liver]) < 180
    abdominal = (case.labels > 0) & (case.labels != PAPER_ORGANS.index("esophagus") + 1)
    assert abdominal[tuple(map(slice, *case.box))].sum() > 0.97 * abdominal.sum()
    assert case.annotated == (True,) * 7 + (False,)
