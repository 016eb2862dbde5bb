"""QC flags of organs and cases. A flag never changes a mask, because an unusual organ may be diseased."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from monai_ext.inferers.diagnostics import DiceEstimate, OrganQualityMetrics
from monai_ext.results.measurements import CUT_OFF, DOUBTFUL, OK, Row

REVIEW, FAILED = "review", "failed"
# Contributions to `review_priority`. A warning applies to the whole scan, so it outranks all organ flags.
# A doubtful organ adds up to twice `ORGAN_PRIORITY`, the more the lower its predicted Dice.
ORGAN_PRIORITY, WARNING_PRIORITY, FAILURE_PRIORITY = 10, 1_000, 1_000_000
MISSED_FLAG = "it is absent from the mask, but the localizer found it"
# In the reason of a doubtful organ that is also cut off.
TRUNCATED_FLAG = "only part of it is in the mask"


class QCResult(NamedTuple):
    """A case's status and its explanation. `review_priority` orders a cohort: the highest is the worst."""

    status: str
    reason: str
    review_priority: int


class PlausibleRanges(NamedTuple):
    """An adult organ's volume and mean density in any contrast phase. They apply to masks from any source."""

    volume_ml: tuple[float, float] = (0, inf)
    mean_hu: tuple[float, float] = (-inf, inf)
    # An absent organ counts as missed if the localizer found a plausible volume, and at least this much.
    min_missed_ml: float = 10.0


_KIDNEY = PlausibleRanges((50, 450), (5, 320))
_ADRENAL = PlausibleRanges((1, 20), (-40, 200), min_missed_ml=1)
PLAUSIBLE_RANGES = {
    "spleen": PlausibleRanges((40, 2500), (15, 230)),
    "pancreas": PlausibleRanges((20, 200), (-40, 220)),
    "left_kidney": _KIDNEY,
    "right_kidney": _KIDNEY,
    "gallbladder": PlausibleRanges((4, 200), (-25, 85)),
    "esophagus": PlausibleRanges((0, 100)),
    "liver": PlausibleRanges((700, 4500), (-20, 200)),
    "stomach": PlausibleRanges((50, 2500)),
    "duodenum": PlausibleRanges((15, 200)),
    "aorta": PlausibleRanges((0, 600), (10, 800)),
    "inferior_vena_cava": PlausibleRanges((0, 300), (10, 500)),
    "portal_vein_and_splenic_vein": PlausibleRanges((5, 150), (10, 400)),
    "right_adrenal_gland": _ADRENAL,
    "left_adrenal_gland": _ADRENAL,
}
# A cut-off organ under this fraction of its minimum volume is out of view, so its low Dice is no QC flag.
SLIVER_FRACTION = 0.25


def flag_organ(row: Row, metrics: OrganQualityMetrics | None = None, flags: Sequence[str] = ()) -> Row:
    """Return `row` with its `predicted_dice`, and as `doubtful` if it has `flags` or fails a check."""
    ranges = PLAUSIBLE_RANGES.get(row["organ"], PlausibleRanges())
    row = row | {"predicted_dice": None}
    if row["volume_ml"] is None:
        if metrics and metrics.localizer_ml >= max(ranges.volume_ml[0], ranges.min_missed_ml):
            return row | {"status": DOUBTFUL, "reason": MISSED_FLAG}
        return row
    flags = [*flags, *_check_ranges(row, ranges)]
    if metrics and (estimate := metrics.estimate):
        row["predicted_dice"] = round(estimate.dice, 3) if estimate.is_calibrated else None
        if row["status"] != CUT_OFF or row["volume_ml"] >= SLIVER_FRACTION * ranges.volume_ml[0]:
            flags += _check_estimate(estimate, metrics.inter_member_dice)
    if not flags:
        return row
    if row["status"] == CUT_OFF:
        flags.append(TRUNCATED_FLAG)
    return row | {"status": DOUBTFUL, "reason": "; ".join(flags)}


def get_flagged_rows(table: Sequence[Row]) -> list[Row]:
    """Return the rows of the organs that are a reason for review, lowest predicted Dice first."""
    flagged = (row for row in table if row["status"] == DOUBTFUL)
    return sorted(flagged, key=lambda row: row.get("predicted_dice") or 0)


def assess_case(table: Sequence[Row], warnings: Sequence[str]) -> QCResult:
    """Return `ok` if there are no `warnings` and no organ is doubtful. Organs may be cut off or absent."""
    flagged = get_flagged_rows(table)
    organs_by_reason: dict[str, list[str]] = {}
    for row in flagged:
        organs_by_reason.setdefault(row["reason"], []).append(row["organ"].replace("_", " "))
    sentences = [
        *warnings,
        *(f"Doubtful {', '.join(organs)}: {reason}." for reason, organs in organs_by_reason.items()),
    ]
    organ_priority = sum(round(ORGAN_PRIORITY * (2 - (row.get("predicted_dice") or 0))) for row in flagged)
    priority = WARNING_PRIORITY * len(warnings) + min(organ_priority, WARNING_PRIORITY - 1)
    return QCResult(REVIEW if sentences else OK, " ".join(sentences), priority)


def _check_ranges(row: Row, ranges: PlausibleRanges) -> list[str]:
    volume_ml, mean_hu = row["volume_ml"], row["mean_hu"]
    (min_ml, max_ml), (min_hu, max_hu) = ranges.volume_ml, ranges.mean_hu
    volume = f"volume {volume_ml:.{0 if volume_ml >= 10 else 1}f} mL"
    checks = {
        f"{volume} is below {min_ml} mL": volume_ml < min_ml and row["status"] == OK,
        f"{volume} is above {max_ml} mL": volume_ml > max_ml,
    }
    if mean_hu is not None:
        checks[f"mean density {mean_hu:.0f} HU is below {min_hu} HU"] = mean_hu < min_hu
        checks[f"mean density {mean_hu:.0f} HU is above {max_hu} HU"] = mean_hu > max_hu
    return [flag for flag, is_violated in checks.items() if is_violated]


def _check_estimate(estimate: DiceEstimate, inter_member_dice: float | None) -> list[str]:
    if estimate.dice >= estimate.min_dice:
        return []
    if inter_member_dice is not None and inter_member_dice < estimate.min_dice:
        return ["the ensemble's members disagree"]
    if not estimate.is_calibrated:
        return ["the model's confidence is low"]
    return [f"predicted Dice {estimate.dice:.2f} is under the limit of {estimate.min_dice:.2f}"]
