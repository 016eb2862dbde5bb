"""Overlap, surface and trimap metrics of one pair of binary masks."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

SURFACE_TOLERANCE_MM = 2.0
TRIMAP_WIDTHS = (1, 2, 3, 5, 7, 10)
RATIO_COLUMNS = ("dice", "recall", "precision", "surface_dice")
# Keeps a distance equal to a threshold within it, even if the header rounded the spacing.
THRESHOLD_FACTOR = 1 + 1e-5
# One k-d tree query costs about as much as a distance transform of this many voxels.
VOXELS_PER_QUERY = 30
# Beyond these sizes, a k-d tree or a distance transform is cheaper than visiting voxel offsets.
SEARCH_RADIUS_VOXELS = 8
MAX_DILATION_OFFSETS = 10_000
MAX_STEPS = 254  # One more step still fits in uint8.
CHUNK_SIZE = 2**15  # This many points stay in the CPU cache.

_get_area_table = lru_cache(maxsize=8)(create_table_neighbour_code_to_surface_area)


def compute_dice(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Compute the Dice coefficient of two boolean masks of equal shape. It is NaN if both are empty."""
    voxel_count = np.count_nonzero(prediction) + np.count_nonzero(reference)
    return float(2 * np.count_nonzero(prediction & reference) / voxel_count) if voxel_count else np.nan


def get_length_columns(unit: str) -> tuple[str, ...]:
    """Return the columns that depend on the length unit: two distances, then one trimap Dice per width."""
    return (f"avg_hausdorff_{unit}", f"hd95_{unit}", *(f"trimap_dice_{w}_{unit}" for w in TRIMAP_WIDTHS))


def get_worst_scores(diagonal: float, unit: str) -> dict[str, float]:
    """Return the worst possible scores in a field of view whose diagonal is `diagonal`, in `unit`."""
    avg_hausdorff, hd95, *trimap = get_length_columns(unit)
    return dict.fromkeys((*RATIO_COLUMNS, *trimap), 0.0) | {avg_hausdorff: diagonal, hd95: diagonal}


def compute_organ_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray, unit: str
) -> dict[str, float]:
    """Compute all scores of two non-empty boolean masks. `spacing` is in `unit`, the columns' suffix."""
    true_positives = int(np.count_nonzero(prediction & reference))
    reference_count = int(np.count_nonzero(reference))
    prediction_count = int(np.count_nonzero(prediction))
    boundary = _find_boundary(reference)
    fp_distances = _compute_distances(prediction & ~reference, boundary, spacing)
    fn_distances = _compute_distances(reference & ~prediction, _find_boundary(prediction), spacing)
    # ITK's definition: the mean over all voxels of a mask, in which true positives count as zero.
    avg_hausdorff = float(fp_distances.sum() / prediction_count + fn_distances.sum() / reference_count) / 2
    hd95, surface_dice = _compute_surface_scores(prediction, reference, spacing)

    trimap = [compute_dice(prediction & band, reference & band) for band in _iterate_bands(boundary, spacing)]
    recall, precision = true_positives / reference_count, true_positives / prediction_count
    scores = (compute_dice(prediction, reference), recall, precision, surface_dice, avg_hausdorff, hd95)
    return dict(zip(RATIO_COLUMNS + get_length_columns(unit), (*scores, *trimap), strict=True))


def _compute_surface_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray
) -> tuple[float, float]:
    """Compute HD95 and surface Dice, weighting each surface element by its area (Nikolov et al., 2018)."""
    surfaces = _extract_surface(prediction, spacing), _extract_surface(reference, spacing)
    hd95 = matched_area = total_area = 0.0
    for (corners, areas), (target_corners, _) in (surfaces, surfaces[::-1]):
        distances = _compute_distances(corners, target_corners, spacing)
        order = np.argsort(distances)
        rank = np.searchsorted(np.cumsum(areas[order]), 0.95 * areas.sum())
        hd95 = max(hd95, float(distances[order[rank]]))
        matched_area += areas[distances <= SURFACE_TOLERANCE_MM * THRESHOLD_FACTOR].sum()
        total_area += areas.sum()
    return hd95, float(matched_area / total_area)


def _extract_surface(mask: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the voxel corners on the surface, and the surface area at each, in C order."""
    # The eight voxels around a corner are the bits of its marching-cubes code.
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:, :, :-1] * np.uint8(2) + codes[:, :, 1:]
    codes = codes[:, :-1] * np.uint8(4) + codes[:, 1:]
    codes = codes[:-1] * np.uint8(16) + codes[1:]
    corners = (codes != 0) & (codes != 255)
    return corners, _get_area_table(tuple(spacing))[codes[corners]]


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Find the voxels of a 3D mask that share a face with the background or with the array's border."""
    interior = mask[1:-1, 1:-1, 1:-1].copy()
    for axis in range(3):
        for shift in (slice(None, -2), slice(2, None)):
            interior &= mask[tuple(shift if other == axis else slice(1, -1) for other in range(3))]
    boundary = mask.copy()
    boundary[1:-1, 1:-1, 1:-1] ^= interior
    return boundary


def _iterate_bands(boundary: np.ndarray, spacing: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the mask of the voxels within each of `TRIMAP_WIDTHS` of `boundary`.

    A ball is a union of runs along the last axis. So `boundary` is dilated along that axis, packed into
    bits and shifted along the other two, which is exact and much cheaper than a distance transform.
    """
    radii = np.array(TRIMAP_WIDTHS) * THRESHOLD_FACTOR
    offsets, squared_lengths = _list_plane_offsets(radii.max(), spacing[:2], boundary.shape[:2])
    if len(offsets) > MAX_DILATION_OFFSETS:
        distances = ndimage.distance_transform_edt(~boundary, spacing)
        yield from (distances <= radius for radius in radii)
        return
    remainders = radii[:, None] ** 2 - squared_lengths
    half_runs = np.where(remainders < 0, -1, np.sqrt(np.abs(remainders)) // spacing[2])
    half_runs = np.minimum(half_runs, boundary.shape[2] - 1).astype(int)  # by width and offset
    dilated = boundary.copy()
    bands = np.zeros((len(radii), *np.packbits(dilated, axis=2).shape), np.uint8)
    for half_run in range(half_runs.max() + 1):
        if half_run:
            dilated[:, :, half_run:] |= boundary[:, :, :-half_run]
            dilated[:, :, :-half_run] |= boundary[:, :, half_run:]
        bits = np.packbits(dilated, axis=2)
        for band_index, offset_index in np.argwhere(half_runs == half_run):
            offset = offsets[offset_index]
            bands[band_index][_get_overlap_slices(offset)] |= bits[_get_overlap_slices(-offset)]
    yield from (np.unpackbits(band, axis=2, count=boundary.shape[2]).view(bool) for band in bands)


def _get_overlap_slices(offset: np.ndarray) -> tuple[slice, ...]:
    """Return the region of an array that it still covers after a shift by `offset`."""
    return tuple(slice(step, None) if step >= 0 else slice(step) for step in offset.tolist())


def _list_plane_offsets(
    radius: float, spacing: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """List the 2D voxel offsets within `radius` that fit in `shape`, and their ascending squared lengths."""
    limits = np.minimum(radius // spacing, np.subtract(shape, 1)).astype(int)
    offsets = np.indices((2 * limits + 1).tolist()).reshape(2, -1).T - limits
    squared_lengths = np.square(offsets * spacing).sum(axis=1)
    order = np.argsort(squared_lengths)[: np.count_nonzero(squared_lengths <= radius**2)]
    return offsets[order], squared_lengths[order]


def _compute_distances(sources: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute the exact distance from each voxel of `sources`, in C order, to the nearest of `targets`."""
    points = np.column_stack(np.unravel_index(np.flatnonzero(sources), sources.shape))
    distances = _search_neighborhood(points, targets, spacing)
    is_far = np.isinf(distances)
    if len(points := points[is_far]) * VOXELS_PER_QUERY > targets.size:
        nearest = ndimage.distance_transform_edt(
            ~targets, spacing, return_distances=False, return_indices=True
        )
        distances[is_far] = np.linalg.norm((nearest[:, *points.T].T - points) * spacing, axis=1)
    elif len(points):
        target_points = np.column_stack(np.unravel_index(np.flatnonzero(targets), targets.shape))
        tree = KDTree(target_points * spacing, 32, balanced_tree=False)
        distances[is_far] = tree.query(points * spacing)[0]
    return distances


def _search_neighborhood(points: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute exact distances for the `points` near `targets`, as most are. The others get infinity.

    The distance along the first axis is computed for all voxels. Each point then visits its neighbors in
    the other two axes, nearest first, until no farther one can lower its distance.
    """
    radius = min(SEARCH_RADIUS_VOXELS * np.sqrt(spacing[1:].prod()), (MAX_STEPS - 1) * spacing[0])
    offsets, squared_lengths = _list_plane_offsets(radius, spacing[1:], targets.shape[1:])
    margins = np.array([0, *offsets.max(axis=0)])
    steps = np.pad(targets, np.column_stack([margins, margins])).view(np.uint8)
    steps ^= 1
    steps *= MAX_STEPS
    for planes in (steps, steps[::-1]):
        for previous, plane in pairwise(planes):
            np.minimum(plane, previous + 1, out=plane)
    squared_steps = np.square(np.arange(MAX_STEPS + 1) * spacing[0])
    flat_steps, shifts = steps.ravel(), offsets @ [steps.shape[2], 1]

    squared = np.full(len(points), np.inf)
    for start in range(0, len(points), CHUNK_SIZE):
        indices = np.ravel_multi_index(tuple((points[start : start + CHUNK_SIZE] + margins).T), steps.shape)
        active, best = start + np.arange(len(indices)), np.full(len(indices), np.inf)
        for count, (shift, squared_length) in enumerate(zip(shifts, squared_lengths, strict=True)):
            if count % 8 == 1:  # Dropping finished points costs as much as several offsets.
                squared[active] = best
                remaining = np.flatnonzero(best > squared_length)
                active, best, indices = active[remaining], best[remaining], indices[remaining]
                if not len(active):
                    break
            candidates = (squared_steps + squared_length).take(flat_steps.take(indices + shift))
            np.minimum(best, candidates, out=best)
        squared[active] = best
    return np.where(squared < radius**2, np.sqrt(squared), np.inf)
