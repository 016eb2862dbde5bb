"""Classes, spacing, patch size and CT window for a task other than abdominal CT, derived from its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel.orientations import io_orientation
from scipy import ndimage

from monai_ext.datasets.cases import LabeledScan
from monai_ext.datasets.schemes import get_label_names, is_lesion
from monai_ext.io.channels import CT_CHANNELS, is_ct_channel
from monai_ext.organs import ORGANS

MAX_CLASS_COUNT = 255
# The spacing is increased until the median scan is at most this many patches long, so a patch has context.
MAX_PATCHES_PER_AXIS = 2
SPACING_GROWTH = 1.03
GRID_MULTIPLE, MIN_GRID_SIZE = 16, 32
# Of the labelled voxels, as in nnU-Net. The margin keeps their contrast with the adjacent tissue.
WINDOW_PERCENTILES, WINDOW_MARGIN_HU = (0.5, 99.5), 50
# A few stray voxels in a label do not make a second component.
MAX_STRAY_FRACTION = 0.01
# Twice the volume under which post-processing removes any component.
MIN_SINGLE_COMPONENT_ML = 1.0


@dataclass(frozen=True)
class CaseStatistics:
    """What planning needs of a case.

    Attributes:
        spacing: voxel size in mm along R, A and S.
        extent: size of the scan in mm along R, A and S.
        foreground_hu: `WINDOW_PERCENTILES` of the labelled voxels. None without a CT channel or labels.
        multi_component: the classes beyond `ORGANS` whose label connected-component post-processing could
            damage, since it has several components or is tiny.
    """

    spacing: np.ndarray
    extent: np.ndarray
    foreground_hu: np.ndarray | None
    multi_component: list[str]

    @classmethod
    def from_case(cls, case: LabeledScan, organs: Sequence[str]) -> Self:
        scan, labels = case.scan, case.labels
        ras_axes = np.argsort(io_orientation(scan.affine)[:, 0])
        foreground = labels.T > 0  # Both arrays are usually in Fortran order.
        channels = scan.channels or [(CT_CHANNELS[0], scan.array)]
        hu = np.ravel([array.T[foreground] for name, array in channels if is_ct_channel(name)])
        min_voxel_count = 1000 * MIN_SINGLE_COMPONENT_ML / abs(np.linalg.det(scan.affine))
        regions = ndimage.find_objects(labels, len(organs)) if set(organs) - set(ORGANS) else []
        multi_component = []
        for label_id, (organ, region) in enumerate(zip(organs, regions, strict=False), start=1):
            if region and organ not in ORGANS:
                mask = labels[region] == label_id
                sizes = np.bincount(ndimage.label(mask)[0][mask])
                if sizes.max() < max((1 - MAX_STRAY_FRACTION) * sizes.sum(), min_voxel_count):
                    multi_component.append(organ)
        return cls(
            scan.spacing[ras_axes],
            (scan.spacing * labels.shape)[ras_axes],
            np.percentile(hu, WINDOW_PERCENTILES) if hu.size else None,
            multi_component,
        )


def get_channels(items: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of a dataset's channels."""
    return list(items[0].get("channels", CT_CHANNELS) if items else CT_CHANNELS)


def find_task_classes(items: Sequence[dict[str, Any]]) -> list[str]:
    """Return all labels of a dataset that is not abdominal CT, and none for one that is."""
    names = list(dict.fromkeys(name for item in items for name in get_label_names(item)))
    is_abdominal_ct = get_channels(items) == list(CT_CHANNELS) and not set(ORGANS).isdisjoint(names)
    return [] if is_abdominal_ct else names[:MAX_CLASS_COUNT]


def find_multi_component_classes(
    cases: Sequence[CaseStatistics], organs: Sequence[str], known: Sequence[str] = ()
) -> list[str]:
    """Return the `organs` that may have several components: lesions, `known` ones, and those in `cases`."""
    observed = {*known, *(organ for case in cases for organ in case.multi_component)}
    return [organ for organ in organs if organ in observed or is_lesion(organ)]


def plan_window(cases: Sequence[CaseStatistics]) -> list[int] | None:
    """Plan the CT window from the range of most cases' labelled voxels. None if there is no CT channel."""
    if not (ranges := [case.foreground_hu for case in cases if case.foreground_hu is not None]):
        return None
    lows, highs = np.transpose(ranges)
    return [
        round(np.percentile(lows, 10) - WINDOW_MARGIN_HU),
        round(np.percentile(highs, 90) + WINDOW_MARGIN_HU),
    ]


def plan_spacing(cases: Sequence[CaseStatistics], grid: Sequence[int]) -> list[float]:
    """Plan the voxel size for patches of `grid`: the median, with its finest axes coarsened if necessary."""
    spacing, extent = np.median([(case.spacing, case.extent) for case in cases], axis=0)
    patch_axes = spacing[: len(grid)]  # A view: a 2D network keeps the slice spacing.
    while np.prod(extent[: len(grid)] / patch_axes) > np.prod(MAX_PATCHES_PER_AXIS * np.array(grid)):
        np.maximum(patch_axes, SPACING_GROWTH * patch_axes.min(), out=patch_axes)
    return spacing.round(3).tolist()


def plan_grid(
    cases: Sequence[CaseStatistics], default_grid: Sequence[int], spacing: Sequence[float] | None = None
) -> list[int]:
    """Plan the patch size: the median scan's shape at `spacing`, within the voxel count of `default_grid`."""
    axes = slice(len(default_grid))
    voxel_size = np.array(spacing or plan_spacing(cases, default_grid))[axes]
    shape = np.median([case.extent for case in cases], axis=0)[axes] / voxel_size
    grid = np.maximum(GRID_MULTIPLE * np.ceil(shape.round() / GRID_MULTIPLE), MIN_GRID_SIZE).astype(int)
    while grid.prod() > np.prod(default_grid):
        grid[np.argmax(grid * voxel_size * (grid > MIN_GRID_SIZE))] -= GRID_MULTIPLE
    return grid.tolist()
