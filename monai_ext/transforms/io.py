"""Transforms that load scans and labels, and window them into the networks' working volume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ensure_tuple
from nibabel.orientations import aff2axcodes, io_orientation
from scipy import ndimage
from torch import Tensor

from monai_ext.datasets.cases import read_case
from monai_ext.errors import InputError
from monai_ext.io.body import BodyStatistics, measure_body
from monai_ext.io.channels import CT_CHANNELS, is_ct_channel, load_scan
from monai_ext.io.hounsfield import check_no_blank_slices
from monai_ext.io.scans import IN_MEMORY_NAME
from monai_ext.io.volume import Volume, build_affine, compute_intensity_range, find_superior_axis
from monai_ext.transforms.resample import downsample_by_averaging, unwrap_meta_tensor
from monai_ext.transforms.roi import convert_indices_to_bbox, get_roi_organ_ids

WORKING_SPACING_MM = 1.5
# Meta key of an image's `ScanGeometryInfo`. In the data dictionary it is a suffix: "scan_geometry_info".
GEOMETRY_INFO_KEY = "geometry_info"
# Data and meta key of the organs that will be kept, so that the inferer can skip what they do not need.
REQUESTED_ORGANS_KEY = "requested_organs"
# Meta key of an image's `Windowing`.
WINDOWING_KEY = "windowing"


@dataclass(frozen=True)
class ScanGeometryInfo:
    """What the inferer needs to check a scan's header against its anatomy.

    Attributes:
        name: the scan's path or description, for error messages.
        rotation: 4x4, from the header's world coordinates to those of the specified orientation.
        affine: the scan's affine after `rotation`.
        body: measurements of the patient's cross-section.
    """

    name: str
    rotation: np.ndarray
    affine: np.ndarray
    body: BodyStatistics

    @property
    def ras_spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)[np.argsort(io_orientation(self.affine)[:, 0])]


@dataclass(frozen=True, eq=False, repr=False)
class Windowing:
    """The source and parameters of a working volume, so that the inferer can recompute it for other weights.

    `whole_scan` is true if the image's ROI is the full scan because no ROI was specified.
    """

    scan: Volume
    window: Sequence[float]
    spacing: float
    whole_scan: bool = False

    def compute_volume(self) -> tuple[Tensor, np.ndarray]:
        """Compute the working volume, (channels, i, j, k) in 0..1, and its affine."""
        if not self.scan.channels:
            return self._compute_channel(self.scan.array, self.window)
        channels = [
            self._compute_channel(
                array, self.window if is_ct_channel(name) else compute_intensity_range(array)
            )
            for name, array in self.scan.channels
        ]
        return torch.cat([voxels for voxels, _ in channels]), channels[0][1]

    def _compute_channel(self, array: np.ndarray, window: Sequence[float]) -> tuple[Tensor, np.ndarray]:
        array = array if min(array.strides) >= 0 else array.copy()
        return downsample_by_averaging(torch.from_numpy(array)[None], self.scan.affine, self.spacing, window)


def validate_output_keys(keys: Sequence[Any], output_keys: KeysCollection, argument: str) -> tuple[Any, ...]:
    """Return `output_keys` as a tuple with one entry per key. `argument` names them in the error."""
    if len(output_keys := ensure_tuple(output_keys)) != len(keys):
        raise InputError(f"{argument} must give one key for each of {list(keys)}, not {list(output_keys)}.")
    return output_keys


def _compute_reorientation(orientation: str | None, affine: np.ndarray, name: str) -> np.ndarray:
    """Compute the flips and permutation of the world axes after which `affine` has `orientation`."""
    if orientation is None:
        return np.eye(4)
    source_orientation = "".join(aff2axcodes(affine))
    return build_affine(orientation, (1, 1, 1), name) @ build_affine(source_orientation, (1, 1, 1), name).T


def _convert_to_volume(image: MetaTensor) -> Volume:
    if image.dim() < 3 or image.numel() != image.shape[-3:].numel():
        raise InputError(
            f"the image: has shape {tuple(image.shape)}. Give one 3D scan, with any channel first."
        )
    voxels, affine = unwrap_meta_tensor(image)
    if image.meta.get("space") == "LPS":
        affine = np.diag([-1, -1, 1, 1]) @ affine
    return Volume(voxels.cpu().numpy().reshape(image.shape[-3:]), affine)


class ReadScand(MapTransform):
    """Read and validate a CT scan, and add it as a `Volume` in Hounsfield units, with its `ScanGeometryInfo`.

    The data may contain "series", to select a DICOM series, and "orientation", which overrides the argument.

    Args:
        orientation: axis codes of the array, such as "LPS". They override the header's for the networks.
            The scan and its mask keep the header's affine, so that they overlay.
        keys: keys of paths, or of images in memory: nibabel, SimpleITK, `MetaTensor` or `Volume`.
        scan_keys: output keys of the scans, one per key.
        channels: the names of the scan's channels. Any but a single CT is read without the checks of a CT.
    """

    def __init__(
        self,
        orientation: str | None = None,
        keys: KeysCollection = "image",
        scan_keys: KeysCollection = "scan",
        channels: Sequence[str] = CT_CHANNELS,
    ) -> None:
        super().__init__(keys)
        _compute_reorientation(
            orientation, np.eye(4), IN_MEMORY_NAME
        )  # rejects invalid codes before any scan
        self.orientation, self.channels = orientation, channels
        self.scan_keys = validate_output_keys(self.keys, scan_keys, "scan_keys")

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        result, orientation = dict(data), data.get("orientation") or self.orientation
        for key, scan_key in self.key_iterator(data, self.scan_keys):
            image = _convert_to_volume(data[key]) if isinstance(data[key], MetaTensor) else data[key]
            name = str(image) if isinstance(image, str | Path) else IN_MEMORY_NAME
            scan = load_scan(image, self.channels, orientation, data.get("series"))
            rotation = _compute_reorientation(orientation, scan.affine, name)
            oriented = Volume(scan.array, rotation @ scan.affine)
            body = BodyStatistics(np.nan, exceeds_fov=False, has_fat=False)
            if not scan.channels:
                check_no_blank_slices(scan.array, find_superior_axis(oriented), name)
                body = measure_body(oriented, name)
            info = ScanGeometryInfo(name, rotation, oriented.affine, body)
            result |= {scan_key: scan, f"{scan_key}_{GEOMETRY_INFO_KEY}": info}
        return result


class ReadCased(MapTransform):
    """Read a scan with its labels, which become an (i, j, k) uint8 array on the scan's grid.

    It adds "scan", a `Volume` in Hounsfield units; "annotated", a flag per organ; and "reference_box", (2, 3)
    start and stop indices from the dataset's cropping.csv, or else of the organs' bounding box.

    Args:
        organs: organ names. Label id n stands for `organs[n - 1]`.
        given_boxes: also add the reference box as "box", which overrides the localizer's ROI.
        keys: keys of the scan's path and of the labels' path.
        whole_reference: make the whole scan the reference box, so that every false positive is scored.
    """

    def __init__(
        self,
        organs: Sequence[str],
        given_boxes: bool = False,
        keys: Sequence[str] = ("image", "label"),
        whole_reference: bool = False,
    ) -> None:
        super().__init__(keys)
        self.image_key, self.label_key = keys
        self.organs, self.given_boxes, self.whole_reference = organs, given_boxes, whole_reference

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        case = read_case({**data, "image": data[self.image_key], "label": data[self.label_key]}, self.organs)
        bbox_voxels = self._compute_organ_bbox(case.labels) if case.box is None else case.box
        return {
            **data,
            "scan": case.scan,
            self.label_key: case.labels,
            "annotated": torch.tensor(case.annotated),
            "reference_box": bbox_voxels,
            "box": bbox_voxels if self.given_boxes else None,
        }

    def _compute_organ_bbox(self, labels: np.ndarray) -> np.ndarray:
        regions = ndimage.find_objects(labels, len(self.organs))
        present = [region for label_id in get_roi_organ_ids(self.organs) if (region := regions[label_id - 1])]
        if not present or self.whole_reference:
            return np.array([[0, 0, 0], labels.shape])
        starts, stops = np.array([[(axis.start, axis.stop) for axis in region] for region in present]).T
        return np.stack([starts.min(axis=1), stops.max(axis=1)])


class WindowScand(MapTransform):
    """Compute a scan's working volume, (channels, i, j, k): intensities in 0..1, and fine voxels averaged.

    CT is scaled by `window`, and any other channel by its own percentiles.
    `OrganInferer` recomputes it for weights that record a different window, spacing or `whole_scan`.

    Args:
        window: lowest and highest Hounsfield value.
        box: start and exclusive stop indices of the ROI, in the scan's axes, to override the localizer's.
            A "box" in the data takes precedence.
        spacing: finer voxels are averaged to about this many millimeters. 0 disables the averaging.
        whole_scan: use the full scan as the ROI, unless one is specified.
        keys: keys of the scans from `ReadScand` or `ReadCased`.
        image_keys: output keys of the working volumes, one per key.
    """

    def __init__(
        self,
        window: Sequence[float],
        box: Sequence[Sequence[int]] | None = None,
        spacing: float = WORKING_SPACING_MM,
        whole_scan: bool = False,
        keys: KeysCollection = "scan",
        image_keys: KeysCollection = "image",
    ) -> None:
        super().__init__(keys)
        if np.shape(window) != (2,) or not window[0] < window[1]:
            raise InputError(f"window must be [lowest, highest] in Hounsfield units, not {window}.")
        if box is not None and (np.shape(box) != (2, 3) or not np.less(box[0], box[1]).all()):
            raise InputError(f"box must be [[i, j, k], [i, j, k]], start and then stop indices, not {box}.")
        self.window, self.box, self.spacing, self.whole_scan = window, box, spacing, whole_scan
        self.image_keys = validate_output_keys(self.keys, image_keys, "image_keys")

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        result, bbox_voxels = dict(data), self.box if data.get("box") is None else data["box"]
        for key, image_key in self.key_iterator(data, self.image_keys):
            result[image_key] = self._build_image(
                data[key], data.get(f"{key}_{GEOMETRY_INFO_KEY}"), bbox_voxels
            )
            if REQUESTED_ORGANS_KEY in data:
                result[image_key].meta[REQUESTED_ORGANS_KEY] = data[REQUESTED_ORGANS_KEY]
        return result

    def _build_image(self, scan: Volume, info: ScanGeometryInfo | None, bbox_voxels: Any) -> MetaTensor:
        windowing = Windowing(scan, self.window, self.spacing, self.whole_scan and bbox_voxels is None)
        voxels, affine = windowing.compute_volume()
        meta: dict[str, Any] = {"spatial_shape": np.array(scan.array.shape), "original_affine": scan.affine}
        if info:
            meta[GEOMETRY_INFO_KEY] = info
        if windowing.whole_scan:
            bbox_voxels = [[0, 0, 0], scan.array.shape]
        if bbox_voxels is not None:
            meta["box"] = convert_indices_to_bbox(bbox_voxels, info.affine if info else scan.affine)
        return MetaTensor(voxels, meta={**meta, WINDOWING_KEY: windowing, "affine": torch.as_tensor(affine)})
