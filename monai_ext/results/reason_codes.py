"""Stable codes for the reasons of cases and organs, and the JSON object that describes a case.

Records of every release store a reason as text, so its codes are derived from that text. The wording may
change, together with its pattern here. A code is never renamed or reused.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.errors import ExitCode, find_input_error, get_exit_code, is_out_of_memory
from monai_ext.io.safe_write import OverwriteError
from monai_ext.results.measurements import OK, Row
from monai_ext.results.store.records import CaseRecord

OTHER = "other"
ORGAN_PATTERNS = {
    "volume_too_small": "mL is below",
    "volume_too_large": "mL is above",
    "density_too_low": "HU is below",
    "density_too_high": "HU is above",
    "low_confidence": "confidence is low|predicted Dice",
    "ensemble_disagrees": "members disagree",
    "missed": "the localizer found it",
    # The next three, `organ_not_found` and `organ_cut_off` occur only in records up to 0.5.0.
    "localizer_disagrees": "predictions differ",
    "fragmented": "is fragmented",
    "components_removed": "post-processing removed",
    "cut_off": "only part of it",
    "implausible_edit": r"\bedit",
}
CASE_PATTERNS = {
    "organ_doubtful": "Doubtful ",
    "organ_not_found": "Not found: ",
    "organ_cut_off": "Cut off: ",
    "no_abdomen": "No abdomen in view",
    "no_body": "not a CT of a body",
    "orientation_corrected": "The body lies as",
    "orientation_uncertain": "The anatomy fits the orientation",
    "small_body": "of an adult's width",
    "duplicate": "The same scan as",
    "export_failed": "was not written",
    "corrected": "corrected by a person",
    "implausible_edit": "(in the|The) edited mask",
    "unchecked": "did not check its masks",
}
# The first match is the code of an `InputError`.
ERROR_PATTERNS = {
    "output_conflict": "another scan of that name|is the input|was edited, and",
    "scan_not_found": "no such file",
    "not_ct": "not Hounsfield units|, not CT",
    "no_orientation": "has no orientation",
    "mirrored": "left and right are swapped",
    "implausible_spacing": "fits no patient|outside the limits",
    "missing_slices": "slices are (missing|lost|unevenly)",
    "unreadable": "damaged|is empty|which is missing|cannot be decoded",
}


def classify_error(error: Exception, scan_path: Path) -> str:
    """Return the code of the error that failed the scan at `scan_path`."""
    if (input_error := find_input_error(error)) is None:
        if is_out_of_memory(error):
            return "out_of_memory"
        return "system_error" if get_exit_code(error) == ExitCode.ENVIRONMENT else "internal_error"
    if isinstance(input_error, OverwriteError):
        return "output_conflict"
    return [*_match_codes(str(input_error).replace(str(scan_path), ""), ERROR_PATTERNS), "invalid_scan"][0]


def describe_case(
    record: CaseRecord, mask_path: Path | None, error_code: str | None = None
) -> dict[str, Any]:
    """Return the JSON object of a case. `mask_path` is None, and `error_code` is set, if the case failed."""
    codes = [error_code] if error_code else _match_codes(record.qc.reason, CASE_PATTERNS)
    return {
        "case": record.name,
        "source": record.source,
        "series": record.series,
        "mask": mask_path and str(mask_path),
        "status": record.qc.status,
        "reason_codes": codes or ([] if record.qc.status == OK else [OTHER]),
        "reason": record.qc.reason,
        "notes": list(record.notes),
        "organs": [row | {"reason_codes": get_organ_codes(row)} for row in record.organs],
    }


def get_organ_codes(row: Row) -> list[str]:
    """Return a code per flag of a doubtful organ. For any other status but `ok`, the status is the code."""
    if not row["reason"]:
        return [] if row["status"] == OK else [row["status"].replace(" ", "_")]
    flags = row["reason"].split("; ")
    return list(dict.fromkeys([*_match_codes(flag, ORGAN_PATTERNS), OTHER][0] for flag in flags))


def _match_codes(text: str, patterns: Mapping[str, str]) -> list[str]:
    return [code for code, pattern in patterns.items() if re.search(pattern, text)]
