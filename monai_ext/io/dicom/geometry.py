"""Derive the voxel grid of a series from its slice positions, and detect missing slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.dicom.headers import Frame
from monai_ext.io.volume import LPS_TO_RAS, check_affine, validate_spatial_shape

SAME_POSITION_MM = 0.03
# Some scanners round positions to 0.1 mm.
POSITION_TOLERANCE_MM, POSITION_TOLERANCE_FRACTION = 0.11, 0.1
# This many consecutive equal gaps define a slice spacing. Fewer may be caused by missing slices.
MIN_UNIFORM_GAPS = 3
# A gap larger than this multiple of the spacing may contain a missing slice.
MAX_GAP_RATIO = 1.7


@dataclass(frozen=True)
class SliceStack:
    """The slices of a series on a uniform grid indexed (column, row, slice).

    Attributes:
        slices: for each slice position in ascending order, its frame followed by any duplicates.
        grid_indices: the fractional slice index of each position: 0, 1, 2, ... unless the spacing varies.
    """

    slices: list[list[Frame]]
    shape: tuple[int, int, int]
    affine: np.ndarray
    grid_indices: np.ndarray

    @property
    def is_uniform(self) -> bool:
        return np.array_equal(self.grid_indices, np.arange(self.shape[2]))


def compute_normal(frame: Frame) -> np.ndarray:
    """Return the slice normal in LPS coordinates."""
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def project_positions(frames: Sequence[Frame], normal: np.ndarray) -> np.ndarray:
    """Return each frame's position along `normal`, in millimeters."""
    return np.array([frame.position for frame in frames]) @ normal


def find_unique_positions(positions: np.ndarray) -> np.ndarray:
    """Sort `positions`, dropping those within `SAME_POSITION_MM` of their predecessor."""
    ordered = np.sort(positions)
    return ordered[np.diff(ordered, prepend=-np.inf) >= SAME_POSITION_MM]


def get_position_tolerance(spacing: float) -> float:
    """Return the accepted position error in millimeters at a slice `spacing`."""
    return max(POSITION_TOLERANCE_MM, POSITION_TOLERANCE_FRACTION * spacing)


def find_uniform_runs(gaps: np.ndarray) -> list[slice]:
    """Return the runs of at least `MIN_UNIFORM_GAPS` equal `gaps`."""
    changes = [n for n in range(1, len(gaps)) if abs(gaps[n] - gaps[n - 1]) > get_position_tolerance(gaps[n])]
    runs = map(slice, [0, *changes], [*changes, len(gaps)])
    return [run for run in runs if run.stop - run.start >= MIN_UNIFORM_GAPS]


def compute_local_spacing(gaps: np.ndarray) -> np.ndarray:
    """Return for each gap the spacing of its uniform run, else the larger of the adjacent runs, else 0."""
    preceding, following = np.zeros(len(gaps)), np.zeros(len(gaps))
    runs = find_uniform_runs(gaps)
    for run in runs:
        preceding[run.start :] = gaps[run].mean()
    for run in reversed(runs):
        following[: run.stop] = gaps[run].mean()
    return np.maximum(preceding, following)


def stack_frames(frames: list[Frame], name: object) -> SliceStack:
    """Sort `frames` along their normal and fit a uniform grid to them.

    Gantry tilt gives a sheared affine. If the slice spacing varies, the grid has the finest spacing.
    """
    sizes = np.array([(*frame.spacing, frame.pixels.rows, frame.pixels.columns) for frame in frames])
    if np.ptp(sizes, axis=0).max() > 1e-3:
        raise InputError(
            f"{name}: the slices of the series differ in orientation, size or pixel spacing. "
            "Export a single reconstruction."
        )
    first = frames[0]
    normal = compute_normal(first)
    slices: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: float(normal @ frame.position)):
        if slices and np.linalg.norm(np.subtract(frame.position, slices[-1][0].position)) < SAME_POSITION_MM:
            slices[-1].append(frame)
        else:
            slices.append([frame])
    validate_spatial_shape((first.pixels.columns, first.pixels.rows, len(slices)), name)
    origin, step, indices = _fit_grid([duplicates[0] for duplicates in slices], name)
    shape = validate_spatial_shape((first.pixels.columns, first.pixels.rows, round(indices[-1]) + 1), name)
    affine = np.eye(4)
    affine[:3, :2] = np.reshape(first.orientation, (2, 3)).T * first.spacing
    affine[:3, 2], affine[:3, 3] = step, origin
    check_affine(affine, shape, name)
    return SliceStack(slices, shape, LPS_TO_RAS @ affine, indices)


def _fit_grid(frames: list[Frame], name: object) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the origin and step vector of a uniform grid, and the index of each frame on it."""
    positions = np.array([frame.position for frame in frames])

    def fits_positions(origin: np.ndarray, step: np.ndarray, indices: np.ndarray) -> bool:
        residuals = np.linalg.norm(positions - origin - np.outer(indices, step), axis=1)
        return bool(residuals.max() <= get_position_tolerance(float(np.linalg.norm(step))))

    extent = positions[-1] - positions[0]
    grid = positions[0], extent / (len(frames) - 1), np.arange(len(frames), dtype=float)
    if fits_positions(*grid):
        return grid
    distances = (positions - positions[0]) @ extent / np.linalg.norm(extent)
    gaps = np.diff(distances)
    _check_no_missing_slices(frames, gaps, name)
    finest = min(find_uniform_runs(gaps), key=lambda run: (gaps[run].mean().round(2), run.start - run.stop))
    step = extent / np.linalg.norm(extent) * gaps[finest].mean()
    indices = (distances - distances[finest.start]) / gaps[finest].mean()
    shift = round(indices[0])
    grid = positions[finest.start] + shift * step, step, indices - shift
    if not fits_positions(*grid):
        raise InputError(
            f"{name}: the slices have different in-plane offsets. Export a single reconstruction."
        )
    return grid


def _check_no_missing_slices(frames: list[Frame], gaps: np.ndarray, name: object) -> None:
    """Raise `InputError` unless a change of slice spacing explains the unequal `gaps`."""
    local_spacing = compute_local_spacing(gaps)
    if not local_spacing.any():
        median_gap = float(np.quantile(gaps, 0.5, method="lower"))
        index = int(np.abs(gaps - median_gap).argmax())
        raise _build_gap_error(frames[index : index + 2], gaps[index], median_gap, name)
    min_spacing = local_spacing.min()
    for index in np.flatnonzero(gaps > MAX_GAP_RATIO * min_spacing).tolist():
        pair, gap = frames[index : index + 2], gaps[index]
        if gap > MAX_GAP_RATIO * local_spacing[index]:
            raise _build_gap_error(pair, gap, local_spacing[index], name)
        if not _are_consecutive(pair, gap, min_spacing):
            raise _build_gap_error(pair, gap, min_spacing, name)


def _are_consecutive(pair: list[Frame], gap: float, min_spacing: float) -> bool:
    """Distinguish a larger spacing from regularly missing slices, which skip instance numbers."""
    if pair[0].acquisition_key != pair[1].acquisition_key:
        return True
    lower, upper = (frame.instance_number for frame in pair)
    if lower is not None and upper is not None and lower != upper:
        return abs(upper - lower) != round(gap / min_spacing)
    return any(frame.thickness and frame.thickness >= gap - get_position_tolerance(gap) for frame in pair)


def _build_gap_error(pair: list[Frame], gap: float, expected_gap: float, name: object) -> InputError:
    lower, upper = (frame.pixels.file.name for frame in pair)
    reason = "slices are missing" if gap > MAX_GAP_RATIO * expected_gap else "the slices are unevenly spaced"
    return InputError(
        f"{name}: {reason}: a gap of {gap:.3g} mm, not {expected_gap:.3g} mm, lies between {lower} "
        f"(z = {pair[0].position[2]:g} mm) and {upper}.\nExport the complete series again."
    )
