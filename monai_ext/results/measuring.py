"""The `measure` command: volumes and Hounsfield statistics of masks from any source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from monai_ext.datasets.dicom_collection import find_dicom_labels
from monai_ext.datasets.schemes import LabelScheme
from monai_ext.errors import InputError, describe_error, is_debug_enabled
from monai_ext.io.discovery import ScanSource
from monai_ext.io.safe_write import OverwriteGuard, check_writable, compute_file_digest
from monai_ext.io.scans import read_scan
from monai_ext.io.tables import write_csv
from monai_ext.io.volume import Volume
from monai_ext.metrics.pairing import find_cases, pair_cases
from monai_ext.metrics.sources import MaskSource, align_labels, open_mask_source
from monai_ext.organs import normalize_organ_name
from monai_ext.results.measurements import (
    CORE_STATISTICS,
    LABEL_COUNT,
    NOT_FOUND,
    NOT_TRAINED,
    STATISTICS,
    Row,
    compute_organ_statistics,
    find_label_regions,
    find_truncated_ids,
    get_coverage_status,
)
from monai_ext.results.outputs import get_mask_file
from monai_ext.results.quality_control import FAILED, REVIEW, flag_organ
from monai_ext.results.store.cohort import DECISION_COLUMNS, read_cohort
from monai_ext.results.store.decisions import REJECTED, apply_decisions, read_history
from monai_ext.results.store.records import (
    CaseRecord,
    get_record_file,
    read_failures,
    read_record,
    read_records,
)
from monai_ext.results.store.scan_index import (
    ScanIndex,
    compute_image_digest,
    find_input_scans,
    redact_directories,
)

COLUMNS = (
    "case",
    "organ",
    *STATISTICS,
    *CORE_STATISTICS,
    "status",
    "reason",
    "case_status",
    "duplicate_of",
    "predicted_dice",
    *DECISION_COLUMNS,
)
RECORDED_COLUMNS = ("status", "reason", "predicted_dice", *DECISION_COLUMNS)
MAX_LISTED_NAMES = 10


class MeasurementReport(NamedTuple):
    """The rows written, messages for the user, and the error of each failed case."""

    rows: list[Row]
    notes: list[str]
    failures: dict[str, str]


@dataclass(frozen=True)
class MaskPair:
    """A scan with its mask and, in a results directory, its record. Without a mask, `error` says why."""

    source: ScanSource
    mask: MaskSource | None = None
    record: CaseRecord | None = None
    error: str = ""


def measure_files(
    scans: str | Path,
    masks: str | Path,
    table_csv: str | Path,
    *,
    scheme: str | None = None,
    organs: Sequence[str] | None = None,
    core_mm: float = 5.0,
    series: str | None = None,
    orientation: str | None = None,
) -> MeasurementReport:
    """Write one row per case and organ. A case that cannot be measured gets one row with the error.

    Args:
        scans: a scan, or a directory of scans.
        masks: a results directory, or any masks that `score_files` accepts, paired with the scans by name.
        table_csv: the path of the table to write.
        scheme: the mapping of label ids to organs, for masks that do not specify one.
        organs: the organs to measure. By default, all.
        core_mm: the erosion depth that defines an organ's core.
        series: the DICOM series to read, if there are several.
        orientation: the axis codes, such as "LPS", for scans that do not specify them.
    """
    scans, masks, table_csv = (Path(path).expanduser().absolute() for path in (scans, masks, table_csv))
    if table_csv.suffix.lower() != ".csv":
        raise InputError(f"{table_csv}: the table is written as CSV. Use a file name that ends in .csv.")
    if core_mm < 0:
        raise InputError(f"--core_mm must be 0 or more, got {core_mm:g}.")
    check_writable(table_csv.parent)
    guard = OverwriteGuard(table_csv.parent)
    guard.check([table_csv])
    sources, _, input_root = find_input_scans(scans, masks, series)
    if masks.is_dir() and (cohort := read_cohort(masks)):
        pairs, notes = _pair_by_record(sources, input_root, masks, cohort)
    else:
        pairs, notes = _pair_by_name(sources, masks, scheme)
    if origins := sorted({pair.mask.scheme_origin for pair in pairs if pair.mask}):
        notes.append(f"The organs were named by {' and '.join(origins)}.")
    requested = _validate_organs(organs or [], pairs)

    rows: list[Row] = []
    failures: dict[str, str] = {}
    names_by_digest: dict[str, str] = {}
    for pair in tqdm(
        sorted(pairs, key=lambda pair: pair.source.name), unit="case", leave=False, disable=None
    ):
        try:
            rows += _measure_case(pair, requested, core_mm, orientation, names_by_digest)
        except Exception as error:
            if is_debug_enabled():
                raise
            failures[pair.source.name] = message = " ".join(describe_error(error).splitlines())
            reason = redact_directories(message, scans.parent, masks.parent)
            rows.append({"case": pair.source.name, "status": FAILED, "reason": reason, "case_status": FAILED})
    if len(pairs) == len(failures) == 1:
        raise InputError(*failures.values())
    with guard.writing(table_csv) as temporary_path:
        write_csv(temporary_path, rows, COLUMNS)
    return MeasurementReport(rows, notes, failures)


def _pair_by_record(
    sources: list[ScanSource], input_root: Path, directory: Path, cohort: list[CaseRecord]
) -> tuple[list[MaskPair], list[str]]:
    index, records = ScanIndex(input_root), {record.name: record for record in cohort}
    pairs = []
    for source in index.assign_names(sources, read_records(directory), read_failures(directory)):
        record = records.pop(source.name, None)
        if record is None or record.qc.status == FAILED:
            pairs.append(MaskPair(source, error=record.qc.reason if record else "It has not been segmented."))
        elif not index.is_unchanged(source, record):
            pairs.append(MaskPair(source, error="The scan differs from the one segmented. Segment it again."))
        else:
            # An editor drops the organ names from a mask's header, so the ids come from the record.
            scheme = LabelScheme({row["organ"]: [row["id"]] for row in record.organs})
            mask = MaskSource(
                directory / get_mask_file(source.name), scheme, "the directory's records", "--scheme"
            )
            pairs.append(MaskPair(source, mask, record))
    return pairs, _format_names("No scan was given for", list(records))


def _pair_by_name(
    sources: list[ScanSource], masks: Path, scheme: str | None
) -> tuple[list[MaskPair], list[str]]:
    mask_paths = (find_dicom_labels(masks) if masks.is_dir() else {}) or find_cases(masks)
    excluded = set(mask_paths.values())
    scans = {
        source.name: source for source in sources if excluded.isdisjoint((source.path, source.path.parent))
    }
    if len(scans) == 1 and masks in excluded:
        scan_names = dict.fromkeys(mask_paths, next(iter(scans)))
    else:
        matches = pair_cases({name: Path(name) for name in scans}, mask_paths)
        scan_names = {mask_name: path.name for mask_name, path in matches.items()}
    if not scan_names:
        raise InputError(
            f"{masks}: no mask name, such as {next(iter(mask_paths))}, matches a scan name, such as "
            f"{sources[0].name}. Name each mask as its scan."
        )
    mask_dir = masks if masks.is_dir() else masks.parent
    dataset_json = next(
        filter(Path.is_file, (mask_dir / "dataset.json", mask_dir.parent / "dataset.json")), None
    )
    pairs = []
    for mask_name, name in scan_names.items():
        try:
            pairs.append(
                MaskPair(
                    scans[name], open_mask_source(mask_paths[mask_name], scheme, dataset_json, "--scheme")
                )
            )
        except InputError as error:
            pairs.append(MaskPair(scans[name], error=str(error)))
    notes = _format_names("No mask, so not measured", sorted(scans.keys() - scan_names.values()))
    return pairs, notes + _format_names(
        "No scan was given for", sorted(mask_paths.keys() - scan_names.keys())
    )


def _format_names(heading: str, names: list[str]) -> list[str]:
    remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return [f"{heading}: {', '.join(names[:MAX_LISTED_NAMES])}{remainder}."] if names else []


def _validate_organs(organs: Sequence[str], pairs: Sequence[MaskPair]) -> list[str]:
    """Return the canonical names of `organs`, each of which must be in some mask's scheme."""
    available = {organ for pair in pairs if pair.mask for organ in pair.mask.scheme.ids}
    names = list(map(normalize_organ_name, organs))
    if unknown := [name for name in names if name not in available]:
        raise InputError(f"No mask has {unknown[0]}. Choose --organs from: {', '.join(sorted(available))}.")
    return names


def _measure_case(
    pair: MaskPair,
    requested: list[str],
    core_mm: float,
    orientation: str | None,
    names_by_digest: dict[str, str],
) -> list[Row]:
    """Measure one case, and add its scan to `names_by_digest`, by which duplicates are detected."""
    source, mask, record = pair.source, pair.mask, pair.record
    if mask is None:
        raise InputError(pair.error)
    scan = read_scan(source.path, (record.orientation if record else None) or orientation, source.series)
    organs = [organ for organ in mask.scheme.ids if not requested or organ in requested]
    rows = list(_measure_organs(scan, mask, organs, core_mm))
    if record is None:
        rows = list(map(flag_organ, rows))
    else:
        if compute_file_digest(mask.path) != record.file_digests[mask.path.name]:
            record = _assess_edit(scan, mask.path, record)
        # The recorded statuses also reflect the model's quality metrics, which the mask does not contain.
        flags = {row["organ"]: {key: row.get(key, "") for key in RECORDED_COLUMNS} for row in record.organs}
        rows = [row | flags[row["organ"]] for row in rows if flags[row["organ"]]["status"] != NOT_TRAINED]
    case = {"case_status": record.qc.status if record else "", "duplicate_of": ""}
    first_name = names_by_digest.setdefault(compute_image_digest(scan), source.name)
    if (original := (record.duplicate_of if record else "") or first_name) != source.name:
        case = {
            "case_status": REJECTED if case["case_status"] == REJECTED else REVIEW,
            "duplicate_of": original,
        }
    return [{"case": source.name, **row, **case} for row in rows]


def _assess_edit(scan: Volume, mask_path: Path, summary: CaseRecord) -> CaseRecord:
    """Assess an edited mask against the case's full record, as a rerun of `segment` would."""
    # Imported here, since it loads torch and MONAI, which take longer than measuring does.
    from monai_ext.results.store.corrections import assess_edited_mask, read_edited_labels

    record = read_record(mask_path.parent / get_record_file(summary.name)) or summary
    labels = read_edited_labels(mask_path, scan, LABEL_COUNT - 1)
    assessed = assess_edited_mask(scan, labels, record, {row["organ"]: row["id"] for row in record.organs})
    assessed = replace(
        assessed, duplicate_of=summary.duplicate_of, correction_digest=compute_file_digest(mask_path)
    )
    return apply_decisions(assessed, read_history(mask_path.parent, summary.name))


def _measure_organs(scan: Volume, mask: MaskSource, organs: list[str], core_mm: float) -> Iterator[Row]:
    # Each batch must fit in one uint8 label map.
    for batch in batched(organs, 1 if mask.may_overlap else LABEL_COUNT - 1):
        labels = align_labels(mask.read(batch, like=scan), scan, mask.path)
        truncated_ids = find_truncated_ids(scan, labels)
        regions = find_label_regions(labels, len(batch))
        for label_id, (organ, region) in enumerate(zip(batch, regions, strict=True), 1):
            row: Row = {"organ": organ, "volume_ml": None, "status": NOT_FOUND, "reason": ""}
            if region is not None:
                row |= compute_organ_statistics(scan, region, labels[region] == label_id, core_mm)
                row["status"] = get_coverage_status(organ, label_id in truncated_ids)
            yield row
