"""Post-processing: argmax, connected components, and resampling of the mask to the scan's grid."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from monai_ext.transforms.io import validate_output_keys
from monai_ext.transforms.resample import make_meta_tensor, resample_volume, unwrap_meta_tensor
from monai_ext.transforms.roi import (
    compute_bounds,
    compute_crop_affine,
    convert_points_to_slices,
    get_corners,
)

# Components of at least this fraction of the largest are kept: the scan's edge can split an organ in two.
MIN_COMPONENT_FRACTION = 0.25
MIN_COMPONENT_ML = 0.5
SLAB_VOXELS = 2**23
# On a CPU, the argmax runs on this many voxels at a time, so that the gathered copy stays small.
ARGMAX_CHUNK_VOXELS = 2**16

# From a label id and a component's voxel indices, (n, 3), to whether the component must be kept.
ComponentPredicate = Callable[[int, np.ndarray], bool]


def compute_argmax(logits: Tensor) -> np.ndarray:
    """Compute the uint8 label map of (classes, ...) logits or probabilities."""
    return logits.max(dim=0).indices.to(torch.uint8).cpu().numpy()


def compute_label_map(probabilities: Tensor) -> np.ndarray:
    """Compute the argmax of `probabilities`, skipping the voxels whose background has at least 0.5."""
    voxels = probabilities.flatten(1)
    candidates = torch.nonzero(voxels[0] < 0.5)[:, 0]
    labels = np.zeros(probabilities.shape[1:], np.uint8)
    for indices in candidates.split(ARGMAX_CHUNK_VOXELS) if voxels.is_cpu else [candidates]:
        gathered = voxels.gather(1, indices.expand(len(voxels), -1))
        labels.reshape(-1)[indices.cpu().numpy()] = compute_argmax(gathered)
    return labels


def find_border_label_ids(probabilities: Tensor) -> set[int]:
    """Find the organs that are the argmax somewhere in the outermost voxel layer of `probabilities`."""
    faces = (compute_argmax(probabilities.select(axis, index)) for axis in (1, 2, 3) for index in (0, -1))
    return {label_id for face in faces for label_id in np.unique(face).tolist()} - {0}


def find_spurious_components(
    labels: np.ndarray,
    voxel_ml: float,
    should_keep: ComponentPredicate | None = None,
    exempt_ids: Collection[int] = (),
) -> np.ndarray:
    """Return a mask of the spurious connected components of each organ but those of `exempt_ids`.

    A component is spurious if it is under `MIN_COMPONENT_ML`, or if it is under `MIN_COMPONENT_FRACTION` of
    its organ's largest and `should_keep` does not accept it.
    """
    spurious = np.zeros(labels.shape, bool)
    for label_id, region in enumerate(ndimage.find_objects(labels), start=1):
        if region is None or label_id in exempt_ids:
            continue
        components, _ = ndimage.label(labels[region] == label_id)
        sizes = np.bincount(components[components > 0])
        is_tiny = sizes < MIN_COMPONENT_ML / voxel_ml
        is_spurious = is_tiny | (sizes < MIN_COMPONENT_FRACTION * sizes.max())
        if should_keep:
            offset = [axis.start for axis in region]
            for index in np.flatnonzero(is_spurious & ~is_tiny):
                is_spurious[index] = not should_keep(label_id, np.argwhere(components == index) + offset)
        if is_spurious[1:].any():
            spurious[region] |= is_spurious[components] & (components > 0)
    return spurious


def remove_spurious_components(
    probabilities: Tensor,
    labels: np.ndarray,
    affine: np.ndarray,
    should_keep: ComponentPredicate | None = None,
    exempt_ids: Collection[int] = (),
) -> dict[int, float]:
    """Set spurious components to background, in place, in `probabilities` and in their argmax `labels`.

    Returns:
        The removed fraction of each organ that lost at least `MIN_COMPONENT_ML`, by label id.
    """
    voxel_ml = np.linalg.det(affine) / 1000
    indices: Any = np.nonzero(find_spurious_components(labels, voxel_ml, should_keep, exempt_ids))
    removed_counts = np.bincount(labels[indices])
    removed_fractions = {
        label_id: float(removed_counts[label_id] / np.count_nonzero(labels == label_id))
        for label_id in np.flatnonzero(removed_counts * voxel_ml >= MIN_COMPONENT_ML).tolist()
    }
    probabilities[:, *indices] = torch.eye(len(probabilities), 1, device=probabilities.device)
    labels[indices] = 0
    return removed_fractions


def restore_mask(
    probabilities: Tensor, affine: np.ndarray, scan_affine: np.ndarray, shape: Sequence[int]
) -> Tensor:
    """Compute the argmax of `probabilities` interpolated to the grid of `scan_affine` and `shape`.

    Each organ is interpolated only within the bounding box in which it is the argmax.
    """
    # NIfTI is Fortran-ordered, so a mask that is computed transposed can be written without a copy.
    scan_affine, shape = scan_affine[:, [2, 1, 0, 3]], list(shape)[::-1]
    mask = torch.from_numpy(np.zeros(shape, np.uint8))  # NumPy leaves unwritten pages unallocated
    organ_regions = {}
    for label_id, bbox in enumerate(ndimage.find_objects(compute_label_map(probabilities)), start=1):
        if bbox is not None:
            corners = get_corners(np.array([[axis.start - 1 for axis in bbox], [axis.stop for axis in bbox]]))
            organ_regions[label_id] = convert_points_to_slices(
                apply_affine(affine, corners), scan_affine, shape
            )

    step = max(1, SLAB_VOXELS // (shape[1] * shape[2]))
    for start in range(0, shape[0], step):
        slab, max_margin = mask[start : start + step], None
        for label_id, (slices, *in_plane) in organ_regions.items():
            region = (slice(max(slices.start - start, 0), max(slices.stop - start, 0)), *in_plane)
            if not slab[region].numel():
                continue
            max_margin = probabilities.new_zeros(slab.shape) if max_margin is None else max_margin
            target_affine = compute_crop_affine(
                scan_affine, (slice(start + region[0].start, None), *in_plane)
            )
            margin = _resample_margin(probabilities, affine, label_id, target_affine, slab[region].shape)
            slab[region].masked_fill_((margin > max_margin[region]).cpu(), label_id)
            max_margin[region].clamp_(min=margin)
    return mask.permute(2, 1, 0)


def _resample_margin(
    probabilities: Tensor, affine: np.ndarray, label_id: int, target_affine: np.ndarray, shape: Sequence[int]
) -> Tensor:
    """Resample the organ's probability minus the background's. Subtracting first halves the work."""
    corners = get_corners(np.array([[0, 0, 0], np.subtract(shape, 1)]))
    lower, upper = compute_bounds(apply_affine(np.linalg.solve(affine, target_affine), corners))
    start = np.clip(np.floor(lower), 0, np.subtract(probabilities.shape[1:], 1)).astype(int)
    region = tuple(map(slice, start.tolist(), np.maximum(np.ceil(upper).astype(int), start) + 1))
    margin = probabilities[label_id][region] - probabilities[0][region]
    return resample_volume(margin[None], compute_crop_affine(affine, region), target_affine, shape)[0]


class RestoreMaskd(MapTransform):
    """Convert `OrganInferer`'s probabilities, (1 + organs, i, j, k), to a uint8 mask on the scan's grid.

    Args:
        keys: keys of the probabilities. Each is replaced by its mask, (1, i, j, k).
        image_key: key of the image from `WindowScand`, whose meta contains the scan's affine and shape.
        probability_keys: output keys that keep the probabilities, one per key.
    """

    def __init__(
        self,
        keys: KeysCollection = "pred",
        image_key: str = "image",
        probability_keys: KeysCollection = "probabilities",
    ) -> None:
        super().__init__(keys)
        self.image_key = image_key
        self.probability_keys = validate_output_keys(self.keys, probability_keys, "probability_keys")

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        result, meta = dict(data), data[self.image_key].meta
        affine, shape = np.asarray(meta["original_affine"]), meta["spatial_shape"].tolist()
        for key, probability_key in self.key_iterator(result, self.probability_keys):
            result[probability_key] = probabilities = result[key]
            mask = restore_mask(*unwrap_meta_tensor(probabilities), affine, shape)
            result[key] = make_meta_tensor(mask[None], affine)
        return result
