"""The files that summarize a results directory: the tables, the review page and the color tables."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import numpy as np

from monai_ext.io import masks
from monai_ext.io.safe_write import (
    OverwriteError,
    OverwriteGuard,
    acquire_lock,
    compute_file_digest,
    write_atomically,
)
from monai_ext.io.tables import write_csv
from monai_ext.results.measurements import CUT_OFF, OK, Row
from monai_ext.results.outputs import get_preview_file
from monai_ext.results.quality_control import REVIEW, WARNING_PRIORITY, QCResult
from monai_ext.results.store.decisions import LAPSED, apply_stored_decisions
from monai_ext.results.store.records import CaseRecord, read_failures, read_records

CASES_FILE, VOLUMES_FILE, SKIPPED_FILE, REVIEW_PAGE = "cases.csv", "volumes.csv", "skipped.csv", "review.html"
DECISION_COLUMNS = ("decision", "comment")
CASE_COLUMNS = ("case", "source", "series", "spacing_mm", "model", "status", "reason")
ORGAN_KEY_BY_SUFFIX = {"ml": "volume_ml", "status": "status", "predicted_dice": "predicted_dice"}
VOLUME_COLUMNS = (
    "case",
    "organ",
    "id",
    "volume_ml",
    "mean_hu",
    "status",
    "notes",
    "reason",
    "predicted_dice",
    *DECISION_COLUMNS,
)
# The digest of each summary file as it was last generated.
DIGESTS_FILE = "records/shared.digests"
SUMMARY_LOCK_FILE, SUMMARY_LOCK_TIMEOUT_S = ".monai_ext_summary", 600

# An outlier's log volume has a robust z-score above this, in a cohort of at least this size.
OUTLIER_Z_SCORE, MIN_OUTLIER_COHORT_SIZE = 3.5, 8
MAD_TO_STD = 1.4826
# Organ volumes differ by at least 20% between adults. A small cohort often underestimates that.
MIN_LOG_STD = 0.2
# With many organs per case, the z-score is raised until at most this fraction of cases has an outlier.
MAX_OUTLIER_FRACTION = 0.1


def read_cohort(directory: Path) -> list[CaseRecord]:
    """Read the cases in order of name, with duplicates and decisions. A failure supersedes a success."""
    records = read_records(directory) | {failure.name: failure for failure in read_failures(directory)}
    original_names: dict[str, str] = {}
    return [
        apply_stored_decisions(directory, flag_duplicate(records[name], original_names))
        for name in sorted(records)
    ]


def flag_duplicate(case: CaseRecord, original_names: dict[str, str]) -> CaseRecord:
    """Add `case` to `original_names`, the first name by scan digest, and flag it unless it is the first."""
    # Older records have only the digest of the files, and failures have neither.
    digests = list(filter(None, (case.content_digest, case.image_digest)))
    original_names |= {digest: min(original_names.get(digest, case.name), case.name) for digest in digests}
    if (original := min(map(original_names.__getitem__, digests), default=case.name)) == case.name:
        return case
    warning = f"The same scan as the case {original}."
    qc = QCResult(REVIEW, f"{warning} {case.qc.reason}".strip(), case.qc.review_priority + WARNING_PRIORITY)
    return replace(case, qc=qc, notes=[*case.notes, warning], duplicate_of=original)


def check_cohort_files(directory: Path) -> None:
    """Raise `OverwriteError` if `directory` has no records but has a file with a summary file's name."""
    if not any((directory / "records").glob("*")):
        paths = [directory / name for name in (CASES_FILE, VOLUMES_FILE, REVIEW_PAGE, SKIPPED_FILE)]
        for path in (*paths, *masks.get_color_table_first_lines(directory / "labels")):
            if path.exists():
                raise OverwriteError(path)


def write_cohort_files(
    directory: Path, organs: Sequence[str] = (), skipped: Sequence[Row] | None = None
) -> list[str]:
    """Regenerate the summary files, and return messages about edited files that were backed up.

    Concurrent calls are serialized, so the last one reads the latest records and decisions.

    Args:
        directory: the results directory.
        organs: the model's organs, for the color tables. If empty, those are left unchanged.
        skipped: the rows of skipped.csv. None leaves that file unchanged.
    """
    message = f"{directory}: another process is writing its tables."
    with acquire_lock(directory / SUMMARY_LOCK_FILE, message, SUMMARY_LOCK_TIMEOUT_S, remove=True):
        return _replace_outdated_files(directory, _build_writers(directory, organs, skipped))


def _build_writers(
    directory: Path, organs: Sequence[str], skipped: Sequence[Row] | None
) -> dict[str, Callable[[Path], None]]:
    cases = read_cohort(directory)
    label_ids = {row["organ"]: row["id"] for case in cases for row in case.organs}
    table_organs = sorted(label_ids, key=label_ids.__getitem__)
    organ_columns = (f"{organ}_{suffix}" for suffix in ORGAN_KEY_BY_SUFFIX for organ in table_organs)
    columns = [*CASE_COLUMNS, *organ_columns, *DECISION_COLUMNS]
    volume_rows = (
        {"case": case.name, **row, "notes": " ".join(case.notes)} for case in cases for row in case.organs
    )
    slicer_path, itksnap_path = masks.get_color_table_first_lines(directory / "labels")
    writers: dict[str, Callable[[Path], None]] = {
        CASES_FILE: partial(write_csv, rows=map(_build_case_row, cases), columns=columns),
        VOLUMES_FILE: partial(write_csv, rows=volume_rows, columns=VOLUME_COLUMNS),
        REVIEW_PAGE: partial(write_review_page, cases=cases, organs=table_organs),
    }
    if organs:
        writers[slicer_path.name] = partial(masks.write_slicer_color_table, organs=organs)
        writers[itksnap_path.name] = partial(masks.write_itksnap_labels, organs=organs)
    if skipped or (skipped is not None and (directory / SKIPPED_FILE).exists()):
        writers[SKIPPED_FILE] = partial(write_csv, rows=skipped, columns=("source", "reason"))
    return writers


def write_review_page(path: Path, cases: Sequence[CaseRecord], organs: Sequence[str]) -> None:
    """Write a self-contained page, whose script renders the cohort from embedded JSON."""
    entries = [_build_page_entry(case, organs) for case in cases]
    data = {
        "organs": _summarize_organs(organs, entries),
        "cases": entries,
        "notes": sorted({note for case in cases for note in case.notes if note not in case.qc.reason}),
    }
    assets = resources.files("monai_ext.results") / "page"
    html, style, script = ((assets / f"review.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    # Escaping "<" prevents a case name from closing the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    path.write_text(Template(html).substitute(style=style, script=script, data=text), encoding="utf-8")


def _replace_outdated_files(directory: Path, writers: Mapping[str, Callable[[Path], None]]) -> list[str]:
    """Replace each file whose generated content has changed. An edited file is left until then."""
    digests_path = directory / DIGESTS_FILE
    previous = json.loads(digests_path.read_bytes()) if digests_path.exists() else {}
    guard = OverwriteGuard(directory)
    with TemporaryDirectory(prefix=".partial-", dir=directory) as staging_dir:
        for name, write in writers.items():
            write(Path(staging_dir, name))
        current = {name: compute_file_digest(Path(staging_dir, name)) for name in writers}
        outdated = [
            directory / name
            for name, digest in current.items()
            if digest != previous.get(name) or not (directory / name).exists()
        ]
        messages = guard.back_up(outdated)
        for path in outdated:
            with guard.writing(path) as temporary_path:
                Path(staging_dir, path.name).replace(temporary_path)
    with write_atomically(digests_path) as temporary_path:
        temporary_path.write_text(json.dumps(previous | current, indent=2) + "\n", encoding="utf-8")
    return messages


def _describe_case(case: CaseRecord) -> Row:
    origin = {"case": case.name, "source": case.source, "series": case.series}
    return origin | {
        "status": case.qc.status,
        "reason": case.qc.reason,
        "decision": case.decision,
        "comment": case.comment,
    }


def _build_case_row(case: CaseRecord) -> Row:
    row = _describe_case(case)
    row["model"] = (case.model.get("weights_sha256") or "")[:12]
    row["spacing_mm"] = "x".join(f"{spacing:.3g}" for spacing in case.spacing_mm)
    for organ in case.organs:
        row |= {f"{organ['organ']}_{suffix}": organ.get(key) for suffix, key in ORGAN_KEY_BY_SUFFIX.items()}
    return row


def _build_page_entry(case: CaseRecord, organs: Sequence[str]) -> dict[str, Any]:
    cells = {row["organ"]: (row["volume_ml"], row["status"]) for row in case.organs}
    preview = get_preview_file(case.name)
    return _describe_case(case) | {
        "priority": case.qc.review_priority if case.decision in ("", LAPSED) else 0,
        "preview": quote(os.fsencode(preview)) if preview in case.file_digests else None,
        # Arrays in the order of `organs` keep a large cohort's page small.
        "organs": [cells.get(organ, (None, "")) for organ in organs],
    }


def _summarize_organs(organs: Sequence[str], entries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Compute each organ's median and inlier range from its volumes with status `ok`."""
    cells = np.array([entry["organs"] for entry in entries], object).reshape(len(entries), len(organs), 2)
    log_volumes, statuses = np.ma.log(np.ma.masked_invalid(cells[..., 0].astype(float))), cells[..., 1]
    reference = np.ma.masked_where(statuses != OK, log_volumes)
    medians = np.ma.median(reference, axis=0)
    stds = np.ma.maximum(MAD_TO_STD * np.ma.median(abs(reference - medians), axis=0), MIN_LOG_STD)
    stds = np.ma.masked_where(reference.count(axis=0) < MIN_OUTLIER_COHORT_SIZE, stds)
    z_scores = ((log_volumes - medians) / stds).filled(0)
    # A truncated organ is expected to be small.
    case_scores = np.where(statuses == CUT_OFF, z_scores, abs(z_scores)).max(axis=1, initial=0)
    limit_score = np.quantile(case_scores, 1 - MAX_OUTLIER_FRACTION, method="lower") if entries else 0
    radii = stds * max(OUTLIER_Z_SCORE, limit_score + 1e-6)
    return [
        {
            "name": organ.replace("_", " "),
            "median": None if median is None else math.exp(median),
            "inlierRange": radius and [math.exp(median - radius), math.exp(median + radius)],
        }
        for organ, median, radius in zip(organs, medians.tolist(), radii.tolist(), strict=True)
    ]
