"""The stored record of each case. The tables and the review page are derived from these records."""

import json
import marshal
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from monai_ext.io.safe_write import write_atomically
from monai_ext.results.measurements import OrganRegion, Row
from monai_ext.results.outputs import get_mask_file
from monai_ext.results.quality_control import QCResult, assess_case

FORMAT_VERSION = 2
FAILURES_FILE = "records/failures.jsonl"
UNCHECKED_WARNING = "Segmented by a release that did not check its masks. Segment it again to run the checks."


@dataclass(frozen=True, kw_only=True, slots=True)
class CaseRecord:
    """What a results directory stores about one case. A failed case has no scan details, organs or files.

    Attributes:
        source: the scan's path relative to the input directory.
        series: the label of its DICOM series, or "".
        model: `ModelInfo.identity`.
        path_digest: of the scan's absolute path, which may name a patient.
        content_digest: of the scan's files.
        image_digest: of the scan's voxels, whatever their file format. Empty up to 0.5.0.
        world_transform: 4x4, from the header's world coordinates to those inferred from the anatomy.
        warnings: the reasons to review the whole scan, as found during inference.
        organs: the organ table of the mask on disk.
        regions: the voxel digest and bounding box of each organ in the mask on disk. None up to 0.5.0.
        file_digests: of each file as it was written, by relative path.
        correction_digest: of the mask file, if it was edited and then measured.
        predicted_organs: the organ table of the model's mask, if it was edited.
        predicted_regions: as `regions`, for the model's mask.
        input_digest: for a failure, of the input directory's path.
        has_name_collision: for a failure, whether another scan's case has the scan's own name.
        duplicate_of: the first case with the same scan. Set by `read_cohort`, and not stored.
        decision: the reviewer's decision about the case, or "". Set by `apply_decisions`, as is `comment`.
    """

    name: str
    source: str
    series: str
    qc: QCResult
    model: dict[str, Any]
    path_digest: str
    content_digest: str = ""
    image_digest: str = ""
    shape: Sequence[int] = ()
    spacing_mm: Sequence[float] = ()
    world_transform: list[list[float]] | None = None
    notes: Sequence[str] = ()
    versions: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    organs: Sequence[Row] = ()
    regions: dict[str, OrganRegion] | None = None
    file_digests: dict[str, str] = field(default_factory=dict)
    correction_digest: str | None = None
    predicted_organs: Sequence[Row] | None = None
    predicted_regions: dict[str, OrganRegion] | None = None
    input_digest: str = ""
    has_name_collision: bool = False
    duplicate_of: str = ""
    decision: str = ""
    comment: str = ""

    @property
    def orientation(self) -> str | None:
        """The orientation that the user specified for the scan."""
        return self.model.get("settings", {}).get("orientation")


class _PackedRows(Sequence[Row]):
    """A read-only organ table, serialized in memory: as dictionaries, the rows dominate a cohort's size."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._row_count, self._content = len(rows), marshal.dumps(list(rows))

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[Row]:
        return iter(marshal.loads(self._content))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


# The stored key of each attribute. Keys never change: every release's records must remain readable.
COMMON_KEYS = {"name": "case", "source": "source", "series": "series", "model": "model"}
QC_KEYS = {"status": "status", "reason": "reason", "review_priority": "concern"}
CASE_KEYS = COMMON_KEYS | {
    "notes": "notes",
    "versions": "versions",
    "warnings": "warnings",
    "world_transform": "turn",
    "organs": "organs",
    "correction_digest": "corrected",
    "predicted_organs": "predicted",
    "file_digests": "files",
}
# Each organ's region is stored as [digest, bbox].
REGION_KEYS = {"regions": "regions", "predicted_regions": "predicted_regions"}
SCAN_KEYS = {
    "content_digest": "content",
    "image_digest": "image",
    "path_digest": "place",
    "shape": "shape",
    "spacing_mm": "spacing_mm",
}
FAILURE_KEYS = COMMON_KEYS | {
    "has_name_collision": "is_namesake",
    "input_digest": "input",
    "path_digest": "place",
}


def get_record_file(name: str) -> str:
    return f"records/{name}.json"


def read_record(path: Path) -> CaseRecord | None:
    """Read a record. Return None if `path` is not one, or if it lists a file outside its directory."""
    try:
        stored = json.loads(path.read_bytes())
        if any(Path(file).is_absolute() or ".." in Path(file).parts for file in stored["files"]):
            return None
        if stored["format_version"] == 1:
            stored = _migrate_format_1(stored)
        elif stored["format_version"] != FORMAT_VERSION:
            return None
        if "warnings" not in stored:  # Up to 0.5.0, they are the notes that the reason repeats.
            notes = [] if stored["corrected"] else stored["notes"]
            stored["warnings"] = [note for note in notes if note in stored["reason"]]
        fields = _deserialize(stored, CASE_KEYS) | _deserialize(stored["scan"], SCAN_KEYS)
        for attribute, regions in _deserialize(stored, REGION_KEYS).items():
            fields[attribute] = regions and {organ: OrganRegion(*values) for organ, values in regions.items()}
        return CaseRecord(qc=QCResult(**_deserialize(stored, QC_KEYS)), **fields)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_record(record: CaseRecord, path: Path) -> None:
    stored = (
        {"format_version": FORMAT_VERSION}
        | _serialize(record.qc, QC_KEYS)
        | _serialize(record, CASE_KEYS | REGION_KEYS)
    )
    _write_text(path, json.dumps(stored | {"scan": _serialize(record, SCAN_KEYS)}, indent=2) + "\n")


def read_records(directory: Path) -> dict[str, CaseRecord]:
    """Read the records of the cases whose mask exists, by case name, in a compact form for large cohorts.

    The versions, the world transform and the prediction's details are omitted: use `read_record` for those.
    """
    records: dict[str, CaseRecord] = {}
    models: dict[str, dict[str, Any]] = {}
    for record in filter(None, map(read_record, sorted((directory / "records").glob("*.json")))):
        if (directory / get_mask_file(record.name)).exists():
            for row in record.organs:
                row.update(organ=sys.intern(row["organ"]), status=sys.intern(row["status"]))
            records[record.name] = replace(
                record,
                model=models.setdefault(json.dumps(record.model), record.model),
                organs=_PackedRows(record.organs),
                versions={},
                world_transform=None,
                regions=None,
                predicted_organs=None,
                predicted_regions=None,
            )
    return records


def read_failures(directory: Path) -> list[CaseRecord]:
    """Read the records of the scans whose last attempt failed."""
    path = directory / FAILURES_FILE
    return [
        CaseRecord(qc=QCResult(**_deserialize(stored, QC_KEYS)), **_deserialize(stored, FAILURE_KEYS))
        for stored in map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    ]


def write_failures(directory: Path, failures: Iterable[CaseRecord]) -> None:
    stored = (_serialize(failure, FAILURE_KEYS) | _serialize(failure.qc, QC_KEYS) for failure in failures)
    if text := "".join(f"{json.dumps(entry)}\n" for entry in stored):
        _write_text(directory / FAILURES_FILE, text)
    else:
        (directory / FAILURES_FILE).unlink(missing_ok=True)


def _serialize(value: object, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, attribute) for attribute, key in keys.items()}


def _deserialize(stored: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {attribute: stored[key] for attribute, key in keys.items() if key in stored}


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the source and QC result that format 1 lacks, and replace its volume of 0 for an absent organ."""
    organs = [row | {"volume_ml": row["volume_ml"] or None, "reason": ""} for row in stored["organs"]]
    qc = _serialize(assess_case(organs, [UNCHECKED_WARNING]), QC_KEYS)
    return stored | qc | {"source": "", "series": "", "organs": organs, "warnings": [UNCHECKED_WARNING]}


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
