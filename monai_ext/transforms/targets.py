"""Training targets of the auxiliary heads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from scipy import ndimage
from torch import Tensor

from monai_ext.errors import select_option


def compute_boundary_map(label: Tensor, spatial_dims: int) -> Tensor:
    """Subtract from each organ its own erosion by one face neighbor, so that both sides of a contact are set.

    This is the 3D paper's boundary and, in two dimensions, the 2D paper's contour. The image border is not
    a boundary.

    Args:
        label: label map of shape (1, *spatial).
        spatial_dims: number of leading spatial axes along which to erode.
    """
    boundary = torch.zeros_like(label, dtype=torch.bool)
    for axis in range(1, spatial_dims + 1):
        differs = label.diff(dim=axis) != 0
        for offset in (0, 1):
            boundary.narrow(axis, offset, differs.shape[axis]).logical_or_(differs)
    return boundary & (label > 0)


def compute_distance_map(label: Tensor, spatial_dims: int) -> Tensor:
    """Compute each organ's Euclidean distance transform, divided by its maximum. The background is 0.

    Args:
        label: label map of shape (1, *spatial).
        spatial_dims: if `label` has one more spatial axis, each slice along the last is transformed alone.
    """
    label_map = label[0].cpu().numpy().astype(np.uint8, copy=False)
    distances = np.zeros(label_map.shape, np.float32)
    is_stack = label_map.ndim > spatial_dims
    for index in [np.s_[..., k] for k in range(label_map.shape[-1])] if is_stack else [np.s_[...]]:
        for label_id, bbox in enumerate(ndimage.find_objects(label_map[index]), start=1):
            if bbox is not None:
                region = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in bbox)
                distance = ndimage.distance_transform_edt(label_map[index][region] == label_id)
                distances[index][region] += distance / distance.max()
    return torch.from_numpy(distances)[None].to(label.device)


TARGETS = {
    "boundary": compute_boundary_map,
    "contour": compute_boundary_map,
    "distance": compute_distance_map,
}


class AddTargetsd(MapTransform):
    """Add each head's target under the head's name, in the label's shape. Apply it after spatial transforms.

    Args:
        keys: key of one label map of shape (1, *spatial).
        heads: any of "boundary", "contour" and "distance".
        spatial_dims: with 2, a label map with three spatial axes is a stack of slices along the last.
    """

    def __init__(
        self, keys: KeysCollection = "label", heads: Sequence[str] = (), spatial_dims: int = 3
    ) -> None:
        super().__init__(keys)
        if len(self.keys) != 1:
            raise ValueError(f"keys must name one label map, since targets are named by head. Got {keys}.")
        self.targets = {head: select_option("head", head, TARGETS) for head in heads}
        self.spatial_dims = spatial_dims

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        label = data[str(self.keys[0])]
        return {**data, **{head: compute(label, self.spatial_dims) for head, compute in self.targets.items()}}
