"""Organ volumes, Hounsfield statistics, and truncation by the field of view."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from monai_ext.io.volume import Volume, find_superior_axis, iterate_slabs
from monai_ext.organs import LONG_ORGANS

OK, CUT_OFF, DOUBTFUL, NOT_FOUND, NOT_TRAINED = "ok", "cut off", "doubtful", "not found", "not trained"
STATISTICS = ("volume_ml", "mean_hu", "median_hu", "sd_hu")
CORE_STATISTICS = tuple(f"core_{name}" for name in STATISTICS)
LABEL_COUNT = 256
# The network's voxels are about 2 mm, so the mask of a truncated organ may end this far from the border.
BORDER_MARGIN_MM = 3.0
SAMPLE_COUNT = 16
AIR_HU = -1000

type Row = dict[str, Any]


class OrganRegion(NamedTuple):
    """A digest of an organ's voxels, and their bounding box as three start and three stop indices."""

    digest: str
    bbox: list[int]


def compute_voxel_ml(scan: Volume) -> float:
    return float(abs(np.linalg.det(scan.affine[:3, :3]))) / 1000


def compute_organ_table(
    scan: Volume, mask: np.ndarray, label_ids: Mapping[str, int], truncated_ids: Collection[int] = ()
) -> list[Row]:
    """Compute one row per organ. An absent organ's volume is None, because 0 would bias a cohort's mean.

    Args:
        scan: in Hounsfield units. If it has other channels, "mean_hu" is None.
        mask: label ids on the grid of `scan`.
        label_ids: the id of each organ to measure.
        truncated_ids: ids known to be truncated, in addition to those at the border of the field of view.
    """
    counts, hu_sums = _sum_by_label(scan.array, mask)
    # The constant background of a skull-stripped MRI is not the padding of a CT's field of view.
    truncated_ids = set(truncated_ids) | (set() if scan.channels else find_truncated_ids(scan, mask))
    rows = []
    for organ, label_id in label_ids.items():
        row: Row = {"organ": organ, "id": label_id, "volume_ml": None, "mean_hu": None, "status": NOT_FOUND}
        if counts[label_id]:
            row["volume_ml"] = round(float(counts[label_id]) * compute_voxel_ml(scan), 3)
            row["mean_hu"] = None if scan.channels else round(float(hu_sums[label_id] / counts[label_id]), 1)
            row["status"] = get_coverage_status(organ, label_id in truncated_ids)
        rows.append(row | {"reason": ""})
    return rows


def find_label_regions(mask: np.ndarray, max_id: int) -> list[tuple[slice, ...] | None]:
    """Return what `ndimage.find_objects` does, several times faster for a long mask in Fortran order."""
    planes = mask.T
    if not (z_indices := np.flatnonzero(planes.max(axis=(1, 2)))).size:
        return [None] * max_id
    first, last = z_indices[[0, -1]].tolist()
    return [
        region and (region[2], region[1], slice(region[0].start + first, region[0].stop + first))
        for region in ndimage.find_objects(planes[first : last + 1], max_id)
    ]


def compute_organ_regions(mask: np.ndarray, label_ids: Mapping[str, int]) -> dict[str, OrganRegion]:
    """Compute the region of each organ of `label_ids` that is present in `mask`."""
    slices_by_id, regions = find_label_regions(mask, LABEL_COUNT), {}
    for organ, label_id in label_ids.items():
        if slices := slices_by_id[label_id - 1]:
            bbox = [axis.start for axis in slices] + [axis.stop for axis in slices]
            digest = hashlib.sha256(str(bbox).encode() + np.packbits(label_id == mask[slices].T).tobytes())
            regions[organ] = OrganRegion(digest.hexdigest()[:32], bbox)
    return regions


def get_coverage_status(organ: str, is_truncated: bool) -> str:
    """Return the status of a segmented organ before QC. `LONG_ORGANS` always extend beyond the abdomen."""
    return CUT_OFF if is_truncated or organ in LONG_ORGANS else OK


def compute_organ_statistics(
    scan: Volume, region: tuple[slice, ...], organ_mask: np.ndarray, core_mm: float
) -> Row:
    """Compute `STATISTICS`, and `CORE_STATISTICS` unless the organ is too thin to have a core.

    Args:
        scan: in Hounsfield units.
        region: the organ's bounding box in `scan`.
        organ_mask: boolean, in the shape of `region`.
        core_mm: the erosion depth of the core, which excludes the partial-volume voxels at the surface.
    """
    # Transposed, since scans are in Fortran order and boolean indexing iterates in C order.
    image, organ_mask = scan.array[region].T, organ_mask.T
    # The tolerance excludes a depth of exactly `core_mm`, however the header rounds the spacing.
    core_mask = erode_mask(organ_mask, scan.spacing[::-1], core_mm + 1e-3)
    row: Row = {}
    for columns, selection in ((STATISTICS, organ_mask), (CORE_STATISTICS, core_mask)):
        if (hu := image[selection].astype(float)).size:
            volume_ml = round(hu.size * compute_voxel_ml(scan), 3)
            statistics = (round(float(reduce(hu)), 2) for reduce in (np.mean, np.median, np.std))
            row |= dict(zip(columns, (volume_ml, *statistics), strict=True))
    return row


def erode_mask(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the voxels of `mask` that are more than `radius_mm` from any voxel outside it.

    This is a separable distance transform that stops at `radius_mm`. SciPy's full one takes several times
    the time and memory.
    """
    squared = np.where(np.pad(mask, 1), np.float32(np.inf), np.float32(0))
    for axis, step_mm in enumerate(spacing.tolist()):
        target = np.moveaxis(squared, axis, 0)
        source = target.copy(order="K")
        for offset in range(1, min(int(radius_mm / step_mm) + 1, len(source))):
            shifted = source + (offset * step_mm) ** 2
            np.minimum(target[offset:], shifted[:-offset], out=target[offset:])
            np.minimum(target[:-offset], shifted[offset:], out=target[:-offset])
    return squared[1:-1, 1:-1, 1:-1] > radius_mm**2


def format_table(rows: list[Row]) -> str:
    """Format an organ table for a terminal."""
    width = max(len("organ"), *(len(row["organ"]) for row in rows))
    dice_heading = "  predicted Dice" if any(row.get("predicted_dice") is not None for row in rows) else ""
    lines = [f"{'organ':{width}}  {'mL':>7}  {'mean HU':>7}{dice_heading}"]
    for row in rows:
        volume, density = ("" if row[key] is None else f"{row[key]:.1f}" for key in ("volume_ml", "mean_hu"))
        dice = "" if row.get("predicted_dice") is None else f"{row['predicted_dice']:.2f}"
        status = "" if row["status"] == OK else row["status"]
        line = f"{row['organ']:{width}}  {volume:>7}  {density:>7}{dice.rjust(len(dice_heading))}  {status}"
        lines.append(line.rstrip())
    return "\n".join(lines)


def find_label_ids(labels: np.ndarray) -> set[int]:
    return set(np.unique(labels[labels > 0]).tolist())


def find_truncated_ids(scan: Volume, mask: np.ndarray) -> set[int]:
    """Find the label ids within `BORDER_MARGIN_MM` of the scan's faces or of its padding."""
    margins = np.maximum(np.round(BORDER_MARGIN_MM / scan.spacing), 1).astype(int)
    label_ids = _find_ids_near_padding(scan, mask, margins)
    for axis, margin in enumerate(margins):
        image_planes, mask_planes = np.moveaxis(scan.array, axis, 0), np.moveaxis(mask, axis, 0)
        for step in (1, -1):
            label_ids |= find_label_ids(mask_planes[::step][: _count_blank(image_planes[::step]) + margin])
    return label_ids


def _count_blank(planes: np.ndarray) -> int:
    """Count the leading planes of constant value, from a subsample of each."""
    row_step, column_step = (max(1, size // SAMPLE_COUNT) for size in planes.shape[1:])
    samples = planes[:, ::row_step, ::column_step]
    return int(np.argmax(samples.min(axis=(1, 2)) < samples.max(axis=(1, 2))))


def _find_ids_near_padding(scan: Volume, mask: np.ndarray, margins: np.ndarray) -> set[int]:
    """Find the ids next to padding, on a grid subsampled by `margins`.

    The field of view is convex in each axial slice, be it a circle of any radius or a rotated box. So a
    padding voxel is in a constant run that reaches the border along both in-plane axes, unlike gas.
    """
    subsample = tuple(slice(None, None, margin) for margin in margins)
    image, labels = (
        np.moveaxis(array[subsample], find_superior_axis(scan), 0) for array in (scan.array, mask)
    )
    if not (z_indices := np.flatnonzero(labels.any(axis=(1, 2)))).size:
        return set()
    z_range = slice(max(z_indices[0] - 1, 0), z_indices[-1] + 2)
    # A rotated scan may have one fill value outside its circle and another outside its original box.
    image = np.maximum(image[z_range], AIR_HU)
    padding = _find_border_runs(image, 1) & _find_border_runs(image, 2) & (labels[z_range] == 0)
    return find_label_ids(labels[z_range][ndimage.maximum_filter(padding, 3)])


def _find_border_runs(image: np.ndarray, axis: int) -> np.ndarray:
    """Return the voxels in a run of equal values that starts at either end of `axis`."""
    leading, trailing = (
        np.logical_and.accumulate(array == array.take([0], axis), axis)
        for array in (image, np.flip(image, axis))
    )
    return leading | np.flip(trailing, axis)


def _sum_by_label(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel count and the sum of `image` for each label id."""
    counts, sums = np.zeros(LABEL_COUNT, np.int64), np.zeros(LABEL_COUNT)
    for region in iterate_slabs(mask.shape):
        slab = mask[region].T
        if (foreground := slab > 0).any():
            label_ids = slab[foreground].astype(np.intp)
            counts += np.bincount(label_ids, minlength=LABEL_COUNT)
            sums += np.bincount(label_ids, image[region].T[foreground], LABEL_COUNT)
    return counts, sums
