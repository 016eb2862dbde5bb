"""Stored decisions, as cases.csv, volumes.csv and `measure` report them. The gallbladder is flagged."""

import pytest

from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from monai_ext.results import measure_files
from monai_ext.results.quality_control import assess_case, flag_organ
from monai_ext.results.store.cohort import write_cohort_files
from monai_ext.results.store.decisions import apply_decisions, build_decision, edit_history
from monai_ext.results.store.records import CaseRecord, read_record
from tests.results.test_corrections import ORGANS, Case


def decide(case, organ, decision, comment=""):
    with edit_history(case.output_dir, "a") as history:
        history.append(build_decision(read_record(case.record_path), organ, decision, comment))


def read_outcome(case):
    """Return the case's row and each organ's status, decision and comment, on which the tables must agree."""
    write_cohort_files(case.output_dir)
    measured = measure_files(case.source.path, case.output_dir, case.output_dir.parent / "table.csv").rows
    volumes, measurements = (
        {row["organ"]: (row["status"], row["decision"], row["comment"]) for row in rows}
        for rows in (read_csv(case.output_dir / "volumes.csv"), measured)
    )
    (case_row,) = read_csv(case.output_dir / "cases.csv")
    assert volumes == measurements and measured[0]["case_status"] == case_row["status"]
    assert [case_row[f"{organ}_status"] for organ in ORGANS] == [volumes[organ][0] for organ in ORGANS]
    return case_row, volumes


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([], ("review", "", "doubtful", "ok")),
        ([("gallbladder", "accepted")], ("ok", "accepted", "ok", "ok")),
        ([("gallbladder", "accepted"), ("gallbladder", "")], ("review", "", "doubtful", "ok")),
        ([("liver", "rejected")], ("review", "", "doubtful", "rejected")),
        ([("liver", "rejected"), ("", "accepted")], ("partly rejected", "partly rejected", "ok", "rejected")),
        ([("liver", "accepted"), ("", "rejected")], ("rejected", "rejected", "rejected", "rejected")),
        ([("", "rejected"), ("liver", "accepted")], ("rejected", "rejected", "rejected", "ok")),
    ],
)
def test_decisions_set_statuses(tmp_path, history, expected):
    case = Case(tmp_path)
    for organ, decision in history:
        decide(case, organ, decision)
    row, _ = read_outcome(case)
    assert tuple(row[key] for key in ("status", "decision", "gallbladder_status", "liver_status")) == expected


def test_scan_warning_requires_case_decision(tmp_path):
    case = Case(tmp_path, warnings=("The header is wrong.",))
    decide(case, "gallbladder", "accepted")
    assert read_outcome(case)[0]["status"] == "review"
    decide(case, "", "accepted", "=1+1")
    row, _ = read_outcome(case)
    assert (row["status"], row["comment"]) == ("ok", "=1+1")
    assert "'=1+1" in (case.output_dir / "cases.csv").read_text()


def test_decision_lapses_only_for_changed_organ(tmp_path):
    case = Case(tmp_path)
    decide(case, "spleen", "rejected", "leaks")
    decide(case, "", "accepted")
    assert case.save_edit(case.labels)[0]["decision"] == "partly rejected"
    case.labels[34, 34, 6] = 0
    case.save_edit(case.labels)
    row, organs = read_outcome(case)
    assert (row["status"], row["decision"]) == ("review", "lapsed")
    assert organs["gallbladder"] == ("doubtful", "lapsed", "")
    assert (organs["spleen"], organs["liver"]) == (("rejected", "rejected", "leaks"), ("ok", "accepted", ""))
    decide(case, "gallbladder", "accepted")
    assert read_outcome(case)[0]["decision"] == "partly rejected"


def test_decision_survives_new_segmentation_with_same_voxels(tmp_path):
    case = Case(tmp_path)
    decide(case, "gallbladder", "rejected")
    case.mask_path.unlink()
    assert read_outcome(Case(tmp_path))[1]["gallbladder"] == ("rejected", "rejected", "")


def test_accepted_truncated_organ_is_cut_off():
    row = {"organ": "liver", "volume_ml": 900.0, "mean_hu": 90.0, "status": "cut off", "reason": ""}
    organs = [flag_organ(row, flags=["low confidence"])]
    fields = {"source": "", "series": "", "model": {}, "path_digest": "", "file_digests": {"a.nii.gz": "1"}}
    record = CaseRecord(name="a", qc=assess_case(organs, []), organs=organs, **fields)
    decided = apply_decisions(record, [build_decision(record, "liver", "accepted", "")])
    assert (organs[0]["status"], decided.organs[0]["status"]) == ("doubtful", "cut off")


@pytest.mark.parametrize("text", ["{", "[]", '{"format_version": 1, "decisions": [{}]}'])
def test_damaged_history_is_reported_and_kept(tmp_path, text):
    case = Case(tmp_path)
    decide(case, "", "accepted")
    (path := case.output_dir / "decisions/a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json: is damaged"):
        decide(case, "", "rejected")
    assert path.read_text() == text
