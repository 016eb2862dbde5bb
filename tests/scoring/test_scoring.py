import json
import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.io.masks import write_mask
from monai_ext.io.volume import Volume
from monai_ext.metrics.files import read_scores
from monai_ext.scoring import score_files

AFFINE = np.diag([-0.8, 1.1, 3.0, 1.0])  # LAS
REGIONS = {"spleen": np.s_[1:4, 2:6, 1:3], "liver": np.s_[6:14, 1:5, 2:7], "duodenum": np.s_[5:8, 8:10, 5:7]}
DEFAULT_IDS = {"spleen": 1, "liver": 6, "duodenum": 8}
FLARE_IDS = {"spleen": 3, "liver": 1, "duodenum": 12}


def build_labels(ids=DEFAULT_IDS):
    array = np.zeros((16, 12, 8), np.uint8)
    for organ, label_id in ids.items():
        array[REGIONS[organ]] = label_id
    return array


def save_labels(path, ids=DEFAULT_IDS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(build_labels(ids), AFFINE), path)
    return path


def score_directory(directory, **settings):
    return score_files(directory / "pred", directory / "ref", directory / "scores.csv", **settings)


def get_dice(scores):
    return {(row["case"], row["organ"]): row["dice"] for row in scores.rows if row["status"] != "absent"}


@pytest.mark.slow
def test_score_command_ignores_file_names_and_axis_order(tmp_path):
    shifted = nib.Nifti1Image(np.roll(build_labels(), 1, axis=2).astype(np.float32), AFFINE)
    nib.save(shifted.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "mine.nii")
    arguments = [
        tmp_path / "mine.nii",
        save_labels(tmp_path / "truth.nii.gz", FLARE_IDS),
        tmp_path / "out/scores.csv",
    ]
    flags = ["--reference_scheme", "flare22", "--organs", "Liver,spleen"]
    output = subprocess.check_output(
        [sys.executable, "-m", "monai_ext", "score", *arguments, *flags], text=True
    )

    liver, spleen = read_scores(tmp_path / "out/scores.csv")
    assert (liver["case"], liver["dice"], liver["hd95_mm"], spleen["dice"]) == ("truth", 0.8, 3, 0.5)
    assert "0.650" in output


@pytest.mark.parametrize(
    ("predicted", "true"),
    [
        ("img000{}.nii.gz", "label000{}"),
        ("case_000{}_0000.nii", "case_000{}"),
        ("case_000{}.nii", "case_000{}"),
        ("PANCREAS_000{}.nii", "label000{}"),
        ("s{0}/s{0}_trans.nii.gz", "s{}_gt"),
    ],
)
def test_score_files_pairs_cases_by_name(tmp_path, predicted, true):
    for index, organ in enumerate(("liver", "spleen")):
        save_labels(tmp_path / "pred" / predicted.format(index), {organ: DEFAULT_IDS[organ]})
        save_labels(tmp_path / "ref" / f"{true.format(index)}.nii.gz", {organ: DEFAULT_IDS[organ]})
    assert get_dice(score_directory(tmp_path)) == {
        (true.format(0), "liver"): 1,
        (true.format(1), "spleen"): 1,
    }


def test_score_files_gives_missing_prediction_worst_scores(tmp_path):
    for name in ("pred/a.nii", "pred/c.nii", "pred/organs/b.nii", "ref/a.nii", "ref/b.nii"):
        save_labels(tmp_path / name)
    (tmp_path / "pred/._b.nii").write_text("Mac OS X")
    scores = score_directory(tmp_path, organs=["liver", "gallbladder"])
    assert get_dice(scores) == {("a", "liver"): 1, ("b", "liver"): 0, ("b", "gallbladder"): 0}
    assert scores.notes[:2] == [
        "No prediction, so given the worst scores: b.",
        "No reference, so not scored: c.",
    ]


def test_score_files_pairs_single_prediction_with_its_reference(tmp_path):
    save_labels(tmp_path / "ref/a.nii"), save_labels(tmp_path / "ref/b.nii")
    scores = score_files(
        save_labels(tmp_path / "b.nii"), tmp_path / "ref", tmp_path / "s.csv", organs=["liver"]
    )
    assert get_dice(scores) == {("b", "liver"): 1}


def test_score_files_reads_scheme_from_dataset_json(tmp_path):
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "background", "1": "Liver", "2": "spleen"}})
    )
    save_labels(tmp_path / "ref/a.nii", {"liver": 1, "spleen": 2}), save_labels(tmp_path / "pred/a.nii")
    scores = score_directory(tmp_path)
    assert [(row["organ"], row["dice"]) for row in scores.rows] == [("spleen", 1), ("liver", 1)]


def test_score_files_reads_scheme_from_mask_header(tmp_path):
    write_mask(
        Volume(build_labels({"liver": 1, "spleen": 2}), AFFINE),
        tmp_path / "pred/a.nii.gz",
        ["liver", "spleen"],
    )
    save_labels(tmp_path / "ref/a.nii")
    assert get_dice(score_directory(tmp_path)) == {
        ("a", "spleen"): 1,
        ("a", "liver"): 1,
        ("a", "duodenum"): 0,
    }


def test_score_files_notes_organ_absent_from_all_references(tmp_path):
    save_labels(tmp_path / "pred/a.nii"), save_labels(tmp_path / "ref/a.nii", {"spleen": 1, "liver": 6})
    scores = score_directory(tmp_path)
    assert get_dice(scores)["a", "duodenum"] == 0
    assert "No reference has any duodenum" in scores.notes[-1]


def test_score_files_accepts_one_file_per_organ(tmp_path):
    for organ in ("liver", "spleen"):
        save_labels(tmp_path / f"ref/s1/segmentations/{organ}.nii.gz", {organ: 1})
    for organ in ("liver", "duodenum"):
        save_labels(tmp_path / f"pred/s1/{organ}.nii.gz", {organ: 255})
    assert get_dice(score_directory(tmp_path)) == {("s1", "spleen"): 0, ("s1", "liver"): 1}


def save_unoriented(path, array):
    image = nib.Nifti1Image(array, None)
    image.header.set_zooms((0.8, 1.1, 3.0))
    nib.save(image, path)


@pytest.mark.parametrize("sides", [["ref"], ["pred"], ["ref", "pred"]])
def test_score_files_compares_unoriented_files_by_voxel(tmp_path, sides):
    save_labels(tmp_path / "pred/a.nii"), save_labels(tmp_path / "ref/a.nii")
    for side in sides:
        save_unoriented(tmp_path / side / "a.nii", build_labels())
    scores = score_directory(tmp_path)
    assert list(get_dice(scores).values()) == [1, 1, 1]
    assert "voxel for voxel" in scores.notes[-1]


def write_boxes(directory, row):
    header = "publisher,original_id,extent_left,extent_right,extent_ant,extent_post,extent_inf,extent_sup"
    (directory / "cropping.csv").write_text(f"{header}\nTCIA,7,0,2,0,2,0,2\n{row}\n")


def test_score_files_reads_boxes_in_lps_order(tmp_path):
    (
        save_labels(tmp_path / "pred/img0007.nii"),
        save_labels(tmp_path / "ref/label0007.nii", {"spleen": 1, "liver": 6}),
    )
    write_boxes(tmp_path, "Synapse,0007,0,16,5,12,0,8")
    assert get_dice(score_directory(tmp_path, protocol="box")) == {
        ("label0007", "spleen"): 1,
        ("label0007", "liver"): 1,
    }


@pytest.mark.parametrize(
    ("prepare", "settings", "message"),
    [
        (lambda d: save_labels(d / "ref/7.nii", FLARE_IDS), {}, "id 12.*--reference_scheme"),
        (lambda d: save_labels(d / "pred/7.nii", FLARE_IDS), {}, "id 12.*--prediction_scheme"),
        (lambda d: save_labels(d / "pred/7_seg.nii"), {}, "also matches 7"),
        (lambda d: save_unoriented(d / "ref/7.nii", build_labels()[1:]), {}, "differs .* in size"),
        (lambda d: save_labels(d / "pred/7.nii.gz"), {}, "same case"),
        (lambda d: (d / "pred/7.nii").rename(d / "pred/8.nii"), {}, "no prediction name"),
        (lambda d: (d / "pred/7.nii").unlink(), {}, "contains no masks"),
        (lambda d: (d / "pred/7.nii").write_bytes(b""), {}, "7.nii.*empty"),
        (lambda d: None, {"organs": ["livre"]}, "does not annotate livre"),
        (lambda d: None, {"protocol": "paper"}, "requires --boxes"),
        (lambda d: None, {"boxes": "cropping.csv"}, "uses no box"),
        (lambda d: write_boxes(d, "Synapse,8,0,9,0,9,0,8"), {"protocol": "box"}, "no box for 7"),
        (lambda d: write_boxes(d, "Synapse,7,0,90,0,9,0,8"), {"protocol": "box"}, "past its grid"),
    ],
)
def test_score_files_rejects_ambiguous_input_without_writing(tmp_path, prepare, settings, message):
    save_labels(tmp_path / "pred/7.nii"), save_labels(tmp_path / "ref/7.nii")
    prepare(tmp_path)
    with pytest.raises(InputError, match=message):
        score_directory(tmp_path, **settings)
    assert not (tmp_path / "scores.csv").exists()


def test_score_files_overwrites_only_score_files(tmp_path):
    prediction, reference = save_labels(tmp_path / "pred/a.nii"), save_labels(tmp_path / "ref/a.nii")
    assert score_directory(tmp_path) == score_directory(tmp_path)
    (tmp_path / "scores.csv").write_text("patient,age\n")
    with pytest.raises(InputError, match="not a score file"):
        score_directory(tmp_path)
    with pytest.raises(InputError, match=r"ends in \.csv"):
        score_files(prediction, reference, reference)


def test_score_files_skips_unannotated_optional_organs(tmp_path):
    (
        save_labels(tmp_path / "ref/a.nii", {"liver": 6}),
        save_labels(tmp_path / "pred/a.nii", {"liver": 6, "spleen": 10}),
    )
    assert get_dice(score_directory(tmp_path, prediction_scheme="ours", reference_scheme="ours")) == {
        ("a", "liver"): 1
    }


def test_read_scores_accepts_file_saved_by_r(tmp_path):
    save_labels(tmp_path / "ref/a.nii"), save_labels(tmp_path / "pred/a.nii")
    score_directory(tmp_path)
    clean = (tmp_path / "scores.csv").read_text()
    saved = (
        re.sub(r"(?<=,)(?=,)", "NA", clean).replace("left_kidney", "Left Kidney ").replace("found", "Found")
    )
    (tmp_path / "saved.csv").write_text(saved)
    assert "NA" in saved and read_scores(tmp_path / "saved.csv") == read_scores(tmp_path / "scores.csv")


def test_score_files_backs_up_edited_score_file(tmp_path):
    save_labels(tmp_path / "pred/a.nii"), save_labels(tmp_path / "ref/a.nii")
    score_directory(tmp_path)
    edited = (tmp_path / "scores.csv").read_text() + "my remark"
    (tmp_path / "scores.csv").write_text(edited)
    assert "were moved to" in score_directory(tmp_path).notes[-1]
    assert [path.read_text() for path in tmp_path.glob("earlier_*/scores.csv")] == [edited]


def test_score_files_pads_cropped_reference(tmp_path):
    save_labels(tmp_path / "pred/a.nii", {"liver": 6, "spleen": 6})
    reference_path = save_labels(tmp_path / "ref/a.nii", {"liver": 6})
    expected = score_directory(tmp_path, organs=["liver"]).rows
    nib.save(nib.Nifti1Image(build_labels({"liver": 6}), AFFINE).slicer[REGIONS["liver"]], reference_path)
    (row,) = score_directory(tmp_path, organs=["liver"]).rows
    assert row == pytest.approx(expected[0]) and row["dice"] == pytest.approx(2 * 160 / (2 * 160 + 24))


def save_organs(directory, **regions):
    for organ, region in regions.items():
        array = np.zeros((16, 12, 8), np.uint8)
        array[region] = 1
        directory.mkdir(exist_ok=True)
        nib.save(nib.Nifti1Image(array, AFFINE), directory / f"{organ}.nii.gz")


def test_score_files_scores_overlapping_organs_separately(tmp_path):
    save_organs(tmp_path / "ref", liver=REGIONS["liver"], tumour=np.s_[7:11, 2:4, 3:5])
    save_organs(tmp_path / "pred", liver=REGIONS["liver"], tumour=np.s_[9:13, 2:4, 3:5])
    assert get_dice(score_directory(tmp_path)) == {("ref", "liver"): 1, ("ref", "tumour"): 0.5}
    (tmp_path / "pred/tumour.nii.gz").unlink()
    assert get_dice(score_directory(tmp_path)) == {("ref", "liver"): 1, ("ref", "tumour"): 0}


def test_score_files_disambiguates_case_named_like_organ(tmp_path):
    for name in ("liver", "a", "b"):
        save_labels(tmp_path / f"pred/{name}.nii"), save_labels(tmp_path / f"ref/{name}.nii")
    assert {case for case, _ in get_dice(score_directory(tmp_path))} == {"liver", "a", "b"}
    save_labels(tmp_path / "ref/liver.nii", {"liver": 6})
    with pytest.raises(InputError, match="may be a case like a"):
        score_directory(tmp_path)


@pytest.mark.slow
def test_score_files_btcv_reference_matches_itself(real_data, tmp_path):
    label = real_data / "btcv/labelsTr/label0023.nii.gz"
    rows = score_files(
        label,
        label,
        tmp_path / "s.csv",
        prediction_scheme="btcv",
        organs=["gallbladder", "pancreas"],
        protocol="paper",
    ).rows
    assert [(row["status"], row["dice"]) for row in rows] == [("absent", None), ("found", 1)]
