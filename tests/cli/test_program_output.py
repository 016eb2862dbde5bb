"""What programs consume: JSON lines, exit codes, other tools' label ids, and pseudonyms."""

import gzip
import io
import json
import shutil
import sys

import numpy as np
import pytest

from monai_ext.cli.main import main
from monai_ext.io.masks import read_mask_organs
from monai_ext.io.tables import read_csv
from monai_ext.workflows import segment_files
from tests.cli.builders import read_cases_table, read_directory_bytes, read_voxels
from tests.cli.test_cohort import edit_mask
from tests.io.builders import save_nifti

pytestmark = pytest.mark.slow

# The published ids of this project's organs 1 to 14. 0 stands for an organ that the scheme lacks.
PUBLISHED_IDS = {
    "totalsegmentator": [1, 7, 3, 4, 15, 5, 6, 19, 2, 52, 63, 64, 8, 9],
    "amos": [1, 10, 3, 4, 5, 6, 7, 13, 2, 8, 9, 0, 11, 12],
    "btcv": [1, 11, 3, 4, 5, 6, 7, 0, 2, 8, 9, 10, 12, 13],
}


def parse_cases(stdout):
    return {case["case"]: case for case in map(json.loads, stdout.splitlines())}


def test_json_lines_match_tables_on_first_run_and_rerun(segment, phantom, tmp_path):
    shutil.copyfile("in/a.nii.gz", "in/copy.nii.gz")
    (tmp_path / "in/no such file.nii").write_text("text")
    save_nifti(tmp_path / "in/bare.nii", phantom.array, phantom.affine, qform_code=0, sform_code=0)
    status, out, err = segment("in", "out", "--json")
    cases, rows = parse_cases(out), read_cases_table()
    assert status == 1 and "3 segmented" in err and list(cases) == list(rows)
    for name, case in cases.items():
        assert all(case[key] == rows[name][key] for key in ("source", "status", "reason"))
    assert cases["bare"]["reason_codes"] == ["no_orientation"] and cases["bare"]["mask"] is None
    assert cases["no such file"]["reason_codes"] == ["unreadable"]
    assert "duplicate" in cases["copy"]["reason_codes"] and "duplicate" not in cases["a"]["reason_codes"]
    (liver,) = [row for row in cases["a"]["organs"] if row["organ"] == "liver"]
    assert liver["volume_ml"] == pytest.approx((read_voxels(cases["a"]["mask"]) == 6).sum() * 0.22)
    assert '"other"' not in out and segment("in", "out", "--json")[1] == out

    single = parse_cases(segment("in/a.nii.gz", "mask.nii.gz", "--json")[1])
    assert single == {"a": cases["a"] | {"mask": str(tmp_path / "mask.nii.gz")}}


def test_exit_codes_are_distinct(segment, tmp_path):
    (tmp_path / "bad.nii").write_text("text")
    status, out, _ = segment("bad.nii", "mask.nii.gz", "--json")
    assert status == 1 and parse_cases(out)["bad"]["status"] == "failed"
    assert segment("missing", "out", "--json")[:2] == (2, "")
    assert segment("in", "out", "--json", "--device", "cuda:99")[:2] == (3, "")


def test_segment_files_calls_on_case_and_escapes_cp1252_log(segment, phantom_run, tmp_path, monkeypatch):
    (tmp_path / "in/a.nii.gz").rename(tmp_path / "in/患者.nii.gz")
    cases, stdout = [], io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    segment_files("in", "out", phantom_run, on_case=cases.append)
    assert [case["case"] for case in cases] == [
        "b",
        "患者",
    ] and b"\\u60a3\\u8005: " in stdout.buffer.getvalue()


@pytest.mark.parametrize("scheme", PUBLISHED_IDS)
def test_scheme_changes_only_label_ids(segment, scheme):
    argv = ["--json", "--probabilities", "--seg_nrrd"]
    expected = parse_cases(segment("in/a.nii.gz", "ours", *argv)[1])["a"]["organs"]
    actual = parse_cases(segment("in/a.nii.gz", "out", "--scheme", scheme, *argv)[1])["a"]["organs"]
    lookup = np.array([0, *PUBLISHED_IDS[scheme]])
    np.testing.assert_array_equal(read_voxels("out/a.nii.gz"), lookup[read_voxels("ours/a.nii.gz")])
    renumbered = [row | {"id": lookup[row["id"]]} for row in expected if lookup[row["id"]]]
    assert actual == sorted(renumbered, key=lambda row: row["id"])
    assert read_mask_organs("out/a.nii.gz")[lookup[2] - 1] == "pancreas"
    np.testing.assert_array_equal(
        *(read_voxels(f"{directory}/probabilities/a/pancreas.nii.gz") for directory in ("ours", "out"))
    )
    for prediction in ("out/a.nii.gz", "out/slicer/a.seg.nrrd"):
        assert main(["score", prediction, "ours/a.nii.gz", "scores.csv", "--organs", "liver,pancreas"]) == 0
        assert [float(row["dice"]) for row in read_csv("scores.csv")] == [1, 1]


def test_scheme_results_resume_and_accept_edits(segment, tmp_path):
    argv = ["in/a.nii.gz", "out", "--scheme", "totalsegmentator", "--organ_masks"]
    segment(*argv)
    assert (
        "\n52 aorta " in (tmp_path / "out/labels.ctbl").read_text() and "1 already done" in segment(*argv)[1]
    )
    status, _, err = segment("in/b.nii.gz", "out")
    assert status == 2 and "another model or scheme" in err
    mask = edit_mask("out/a.nii.gz", lambda mask: mask.__setitem__(mask == 1, 0))
    assert "1 corrected and remeasured" in segment(*argv)[1] and read_cases_table()["a"]["spleen_ml"] == ""
    np.testing.assert_array_equal(read_voxels("out/organs/a/liver.nii.gz"), mask == 5)


def test_pseudonymized_results_contain_no_input_name(segment, tmp_path):
    (tmp_path / "in/a.nii.gz").rename(tmp_path / "in/Smith.nii.gz")
    for name in ("Smith_bad.nii", "Smith1.png", "Smith2.png"):
        (tmp_path / "in" / name).write_text("text")
    status, out, err = segment("in", "out", "--pseudonym_key", "keys/study", "--json", "--seg_nrrd")
    assert status == 1 and "Smith_bad.nii: is truncated" in err and "Smith" not in out
    for path, content in read_directory_bytes(tmp_path / "out").items():
        assert b"Smith" not in bytes(path) + (gzip.decompress(content) if path.suffix == ".gz" else content)
    assert len(read_csv("out/skipped.csv")) == 1
    names = {row["source"].rpartition("/")[2]: row["case"] for row in read_csv("keys/study.csv")}
    assert set(names.values()) == read_cases_table().keys() == parse_cases(out).keys()
    assert read_cases_table()[names["Smith_bad.nii"]]["reason"].startswith("unreadable")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("keys/study*")} == {0o600}

    segment("in/Smith.nii.gz", "subset", "--pseudonym_key", "keys/study")
    segment("in/Smith.nii.gz", "other", "--pseudonym_key", "keys/other")
    assert list(read_cases_table("subset")) == [names["Smith.nii.gz"]] != list(read_cases_table("other"))


def test_pseudonymized_results_require_their_key_only_for_writing(segment, tmp_path):
    segment("in", "out", "--pseudonym_key", "key")
    rows = read_cases_table()
    (tmp_path / "in").rename(tmp_path / "moved")
    assert "2 already done" in segment("moved", "out", "--pseudonym_key", "key")[1]
    for argv in ([], ["--pseudonym_key", "new_key"]):
        status, _, err = segment("moved", "out", *argv)
        assert status == 2 and "Specify their --pseudonym_key" in err and read_cases_table() == rows
    assert main(["measure", "moved", "out", "table.csv", "--organs", "liver"]) == 0
    assert {row["case"]: row["volume_ml"] for row in read_csv("table.csv")} == {
        name: row["liver_ml"] for name, row in rows.items()
    }
    segment("moved/a.nii.gz", "named")
    assert "without pseudonyms" in segment("moved", "named", "--pseudonym_key", "key")[2]
