"""A reviewer's decisions: a history per case, and its effect on the case's statuses.

`segment` never writes these files. A decision applies only to the voxels that the reviewer saw.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

from monai_ext.errors import InputError
from monai_ext.io.safe_write import acquire_lock, write_atomically
from monai_ext.results.measurements import DOUBTFUL, NOT_FOUND, NOT_TRAINED, OK, Row, get_coverage_status
from monai_ext.results.outputs import get_mask_file
from monai_ext.results.quality_control import REVIEW, TRUNCATED_FLAG, WARNING_PRIORITY, get_flagged_rows
from monai_ext.results.store.records import CaseRecord, get_record_file, read_record

FORMAT_VERSION = 1
DECISIONS_DIR = "decisions"
LOCK_TIMEOUT_S = 10
ACCEPTED, REJECTED, PARTLY_REJECTED, LAPSED = "accepted", "rejected", "partly rejected", "lapsed"
# The `organ` of a decision about the whole case.
WHOLE_CASE = ""


class Decision(TypedDict):
    """One entry of a case's history, as it is stored.

    Attributes:
        organ: an organ's name, or `WHOLE_CASE`.
        decision: `ACCEPTED`, `REJECTED`, or "" to withdraw the previous decision about `organ`.
        mask: the digest of the mask file that was shown.
        voxels: the digest of each organ that the decision covers.
    """

    id: str
    time: str
    organ: str
    decision: str
    comment: str
    mask: str
    voxels: dict[str, str]


def build_decision(record: CaseRecord, organ: str, decision: str, comment: str) -> Decision:
    """Build a history entry for the mask that `record` describes."""
    digests = _get_organ_digests(record)
    return Decision(
        id=uuid.uuid4().hex,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        organ=organ,
        decision=decision,
        comment=comment,
        mask=get_mask_digest(record),
        voxels=digests if organ == WHOLE_CASE else {organ: digests[organ]},
    )


def read_history(directory: Path, name: str) -> list[Decision]:
    """Read the decisions about the case `name`, oldest first."""
    if not (path := directory / DECISIONS_DIR / f"{name}.json").exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] == FORMAT_VERSION and all(
            entry.keys() >= Decision.__required_keys__ for entry in stored["decisions"]
        ):
            return stored["decisions"]
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(
        f"{path}: is damaged, or from a newer release. Restore it, or delete it to decide again."
    )


@contextmanager
def edit_history(directory: Path, name: str) -> Iterator[list[Decision]]:
    """Yield the case's history under an inter-process lock, and write it to disk after the block."""
    decisions_dir = directory / DECISIONS_DIR
    with acquire_lock(decisions_dir / ".lock", f"{decisions_dir}: is locked.", LOCK_TIMEOUT_S):
        history = read_history(directory, name)
        yield history
        text = json.dumps({"format_version": FORMAT_VERSION, "decisions": history}, indent=2)
        with write_atomically(decisions_dir / f"{name}.json") as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")


def apply_stored_decisions(directory: Path, case: CaseRecord) -> CaseRecord:
    """Apply the history on disk to a compact record of `read_records`."""
    if not (case.organs and (history := read_history(directory, case.name))):
        return case
    record = read_record(directory / get_record_file(case.name)) or case
    return replace(apply_decisions(replace(case, regions=record.regions), history), regions=None)


def apply_decisions(case: CaseRecord, history: Sequence[Decision]) -> CaseRecord:
    """Return `case` with the decision, comment and resulting status of the case and of each organ.

    A decision about the case applies to the organs that have none of their own. Rejecting the case also
    overrides the organs that were accepted before.
    """
    digests, mask_digest = _get_organ_digests(case), get_mask_digest(case)

    def is_current(entry: Decision, organ: str) -> bool:
        # Records of 0.5.0 and earlier have no voxel digests, so only the file's digest can match.
        return organ in entry["voxels"] and (
            entry["mask"] == mask_digest or entry["voxels"][organ] == digests[organ]
        )

    latest: dict[str, Decision] = {}
    for entry in history:
        if entry["organ"] == WHOLE_CASE and entry["decision"] == REJECTED:
            latest = {organ: other for organ, other in latest.items() if other["decision"] != ACCEPTED}
        latest[entry["organ"]] = entry
    latest = {organ: entry for organ, entry in latest.items() if entry["decision"]}

    rows = []
    for row in case.organs:
        organ = row["organ"]
        entries = [latest[key] for key in (organ, WHOLE_CASE) if key in latest and organ in digests]
        if current := next((entry for entry in entries if is_current(entry, organ)), None):
            row = _decide_organ(row, current)
        elif lapsed := next((entry for entry in entries if organ in entry["voxels"]), None):
            row = row | {"decision": LAPSED, "comment": lapsed["comment"]}
        rows.append(row)

    case_entry = latest.get(WHOLE_CASE)
    decisions = {row["organ"]: row.get("decision", "") for row in rows}
    flagged = [row["organ"] for row in get_flagged_rows(case.organs)]
    if case_entry and all(is_current(case_entry, organ) for organ in digests):
        decision = case_entry["decision"]
    elif LAPSED in decisions.values() or (case_entry and case_entry["decision"] == REJECTED):
        decision = LAPSED
    elif (case_entry and all(decisions[organ] for organ in digests)) or (
        flagged and all(decisions[organ] for organ in flagged) and not _has_case_warning(case)
    ):
        decision = ACCEPTED
    else:
        decision = ""
    if decision == ACCEPTED and REJECTED in decisions.values():
        decision = PARTLY_REJECTED

    if decision in (REJECTED, PARTLY_REJECTED):
        status = decision
    elif decision == ACCEPTED and not case.duplicate_of:
        status = OK
    else:
        status = REVIEW if decision == LAPSED or REJECTED in decisions.values() else case.qc.status
    comment = case_entry["comment"] if case_entry else ""
    return replace(case, organs=rows, qc=case.qc._replace(status=status), decision=decision, comment=comment)


def _has_case_warning(case: CaseRecord) -> bool:
    """Return whether a warning about the whole scan requires a decision about the whole case."""
    return bool(case.duplicate_of) or case.qc.review_priority >= WARNING_PRIORITY


def get_mask_digest(record: CaseRecord) -> str:
    """Return the digest of the mask file that `record` describes."""
    return record.correction_digest or record.file_digests[get_mask_file(record.name)]


def _get_organ_digests(record: CaseRecord) -> dict[str, str]:
    # An absent organ has no voxels, so its decision is bound to the scan.
    digests = {
        row["organ"]: "" if row["volume_ml"] else record.content_digest
        for row in record.organs
        if row["status"] != NOT_TRAINED
    }
    return digests | {organ: region.digest for organ, region in (record.regions or {}).items()}


def _decide_organ(row: Row, entry: Decision) -> Row:
    status = row["status"]
    if entry["decision"] == REJECTED:
        status = REJECTED
    elif status == DOUBTFUL and not row["volume_ml"]:
        status = NOT_FOUND
    elif status == DOUBTFUL:
        status = get_coverage_status(row["organ"], TRUNCATED_FLAG in row["reason"])
    return row | {"status": status, "decision": entry["decision"], "comment": entry["comment"]}
