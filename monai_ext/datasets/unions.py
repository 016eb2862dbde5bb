"""Labels that are the union of a left and a right organ, such as WORD's one "adrenal" label."""

from collections.abc import Collection

import numpy as np
from scipy import ndimage

from monai_ext.io.volume import Volume

# Two components are the two sides if their centroids are this far apart, which no split organ's parts are.
MIN_SIDE_DISTANCE_MM = 40.0
# A component with this fraction on each side of the midline, such as a horseshoe kidney, is cut there.
MIN_SPANNING_FRACTION = 0.25
MIN_SIDE_SIZE_RATIO = 0.1
BODY_SAMPLES_PER_AXIS = 64


def find_unions(names: Collection[str], organs: Collection[str]) -> dict[str, list[str]]:
    """Map each label of `names` to the left and right organ that it stands for, if those are the classes."""
    unions = {}
    for name in names:
        stem = name.removesuffix("s")
        sides = [f"{side}_{'adrenal_gland' if stem == 'adrenal' else stem}" for side in ("left", "right")]
        if name not in organs and all(side in organs and side not in names for side in sides):
            unions[name] = sides
    return unions


def split_union(labels: np.ndarray, union_id: int, side_ids: list[int], scan: Volume) -> None:
    """Replace `union_id` in place by the left or the right id of `side_ids`, by each component's position."""
    indices = np.argwhere(labels == union_id)
    if not len(indices):
        return
    start, stop = indices.min(axis=0), indices.max(axis=0) + 1
    component_map, _ = ndimage.label(labels[tuple(map(slice, start, stop))] == union_id, np.ones((3, 3, 3)))
    components, x_mm = component_map[tuple((indices - start).T)] - 1, indices @ scan.affine[0, :3]
    sizes = np.bincount(components)
    centroids = (np.bincount(components, x_mm) / sizes)[sizes >= MIN_SIDE_SIZE_RATIO * sizes.max()]
    has_both_sides = np.ptp(centroids) >= MIN_SIDE_DISTANCE_MM
    is_right = x_mm > ((centroids.min() + centroids.max()) / 2 if has_both_sides else _find_body_center(scan))
    right_fraction = (np.bincount(components, is_right) / sizes)[components]
    is_spanning = np.minimum(right_fraction, 1 - right_fraction) >= MIN_SPANNING_FRACTION
    labels[tuple(indices.T)] = np.take(side_ids, np.where(is_spanning, is_right, right_fraction > 0.5))


def _find_body_center(scan: Volume) -> float:
    """Return the centroid of the voxels above the mean intensity along R, in mm from the first voxel."""
    steps = np.maximum(np.array(scan.array.shape) // BODY_SAMPLES_PER_AXIS, 1)
    sample = scan.array[tuple(slice(None, None, step) for step in steps)]
    return float(np.argwhere(sample > sample.mean()).mean(axis=0) * steps @ scan.affine[0, :3])
