"""The result of segmenting one scan."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from monai_ext.errors import select_option
from monai_ext.inferers.diagnostics import DIAGNOSTICS_KEY, NO_ABDOMEN_WARNING, InferenceDiagnostics
from monai_ext.io.discovery import ScanSource
from monai_ext.io.masks import PROBABILITY_STEPS, list_organs_by_id
from monai_ext.io.volume import Volume, iterate_slabs
from monai_ext.results.conversion import convert_to_meta_tensor, convert_to_nibabel, convert_to_sitk
from monai_ext.results.measurements import (
    LABEL_COUNT,
    NOT_FOUND,
    NOT_TRAINED,
    Row,
    compute_organ_table,
    format_table,
)
from monai_ext.results.quality_control import QCResult, assess_case, flag_organ
from monai_ext.transforms.post import find_border_label_ids
from monai_ext.transforms.resample import resample_volume, unwrap_meta_tensor
from monai_ext.transforms.roi import compute_crop_affine, convert_points_to_slices, get_corners

TILE_SIZE = 32


@dataclass(frozen=True)
class ModelInfo:
    """The description of a model that is attached to its results.

    Attributes:
        weights: the path of the weights file.
        organs: label id n of the results is `organs[n - 1]`. An unused id has the name "".
        trained_organs: the organs that the weights can predict.
        selected_organs: the organs that results contain.
        identity: everything except the scan that determines a mask.
        versions: the versions of Python and the libraries.
        notes: warnings about the weights.
        network_organs: the network's organs in its own order, if the results have other ids.
    """

    weights: Path
    organs: list[str]
    trained_organs: list[str]
    selected_organs: list[str]
    identity: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    network_organs: list[str] = field(default_factory=list)

    @property
    def selected_ids(self) -> dict[str, int]:
        return {organ: self.organs.index(organ) + 1 for organ in self.selected_organs}

    @property
    def predicted_ids(self) -> dict[str, int]:
        """The selected organs that were trained. An empty file for any other would imply its absence."""
        return {organ: index for organ, index in self.selected_ids.items() if organ in self.trained_organs}

    def get_network_id(self, organ: str) -> int:
        """Return the channel of `organ` in the network's output."""
        return (self.network_organs or self.organs).index(organ) + 1

    def with_label_ids(self, label_ids: dict[str, int]) -> Self:
        """Return a copy whose results have `label_ids`, and contain no other organ."""
        identity, organs = self.identity | {"label_ids": label_ids}, list_organs_by_id(label_ids)
        model = replace(self, organs=organs, network_organs=self.organs, identity=identity)
        return model.select_organs(self.selected_organs)

    def with_default_orientation(self, orientation: str | None) -> Self:
        """Return a copy with `orientation` in the identity's settings, unless they specify one."""
        settings = self.identity.get("settings", {})
        if orientation is None or settings.get("orientation"):
            return self
        return replace(self, identity=self.identity | {"settings": settings | {"orientation": orientation}})

    def select_organs(self, organs: Iterable[str]) -> Self:
        """Return a copy whose results contain `organs`."""
        selected = sorted(set(organs) & set(self.organs) - {""}, key=self.organs.index)
        if selected == self.selected_organs:
            return self
        return replace(self, selected_organs=selected, identity=self.identity | {"kept_organs": selected})


class Segmentation:
    """A scan's mask, with its organ table and QC status.

    Args:
        data: the output of the bundle's postprocessing: the scan, the mask and the probabilities.
        source: where the scan was read from, or None for an image in memory.
        model: the model that produced `data`.
        save_fn: implements `save`, given this result, the path and the case name.
        input_image: the image in memory that was segmented, whose geometry the conversions reproduce.

    Attributes:
        scan: the input, in Hounsfield units.
        mask: uint8 label ids on the scan's grid. Id n is `organs[n - 1]`.
        warnings: the reasons to review the whole scan.
        notes: the model's notes, followed by `warnings`.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        source: ScanSource | None,
        model: ModelInfo,
        save_fn: Callable[["Segmentation", Path, str | None], None] | None = None,
        input_image: Any = None,
    ) -> None:
        self._input_image = input_image
        self.source, self.model, self.organs, self._save_fn = source, model, model.organs, save_fn
        self.scan: Volume = data["scan"]
        self._labels, self._probabilities = data["pred"].numpy()[0], data["probabilities"].cpu()
        self.diagnostics: InferenceDiagnostics = self._probabilities.meta.get(
            DIAGNOSTICS_KEY, InferenceDiagnostics()
        )
        is_abdominal = not (self.diagnostics.metadata and self.diagnostics.metadata.spacing)
        self.warnings = list(self.diagnostics.warnings) or (
            [NO_ABDOMEN_WARNING] if is_abdominal and not self._labels.max() else []
        )
        self.notes = model.notes + self.warnings

    @cached_property
    def mask(self) -> Volume:
        if self.model.selected_organs == self.organs and not self.model.network_organs:
            return self._make_volume(self._labels)
        return self._make_volume(_remap_labels(self._labels, self._get_id_mapping()))

    @cached_property
    def table(self) -> list[Row]:
        """One row per organ: organ, id, volume_ml, mean_hu, status, reason and predicted_dice."""
        truncated_ids = (
            find_border_label_ids(unwrap_meta_tensor(self._probabilities)[0]) | self.diagnostics.truncated_ids
        )
        truncated_ids = {new for old, new in self._get_id_mapping().items() if old in truncated_ids}
        rows = compute_organ_table(
            self.reoriented_scan, self.mask.array, self.model.selected_ids, truncated_ids
        )
        for row in rows:
            if row["status"] == NOT_FOUND and row["organ"] not in self.model.trained_organs:
                row["status"] = NOT_TRAINED
        return [
            flag_organ(row, self.diagnostics.get_organ_metrics(self.model.get_network_id(row["organ"])))
            for row in rows
        ]

    @cached_property
    def qc(self) -> QCResult:
        return assess_case(self.table, self.warnings)

    @property
    def status(self) -> str:
        """The case's status: "ok" or "review"."""
        return self.qc.status

    @property
    def reason(self) -> str:
        """The explanation of the status "review"."""
        return self.qc.reason

    @property
    def reoriented_scan(self) -> Volume:
        """The scan with the affine inferred from its anatomy, which differs if the header is wrong."""
        return replace(self.scan, affine=self.diagnostics.rotation @ self.scan.affine, header=None)

    def with_model(self, model: ModelInfo) -> Self:
        """Return this result with the organ selection and identity of `model`."""
        if model is self.model:
            return self
        result = copy.copy(self)
        result.model = model
        for cached_name in ("mask", "table", "qc"):
            vars(result).pop(cached_name, None)
        return result

    def organ_mask(self, organ: str) -> Volume:
        """Return the binary mask of `organ`."""
        return self._make_volume((self.mask.array == self._get_label_id(organ)).view(np.uint8))

    def probability(self, organ: str) -> Volume:
        """Return the probability of `organ` on the scan's grid, as float32."""
        array = np.zeros(self.scan.array.shape, np.float32, order="F")
        for region, values in self._resample_probability(organ, 0):
            array.T[region] = values
        return self._make_volume(array)

    def quantize_probability(self, organ: str) -> Volume:
        """Return the probability of `organ` as uint8 steps of 1/255, skipping regions that round to 0."""
        array = np.zeros(self.scan.array.shape, np.uint8, order="F")
        for region, values in self._resample_probability(organ, 0.5 / PROBABILITY_STEPS):
            array.T[region] = values.mul_(PROBABILITY_STEPS).round_().byte()
        return self._make_volume(array)

    def compact_labels(self) -> tuple[Volume, list[str]]:
        """Return the mask with consecutive ids, and its organs, for formats that list every id."""
        label_ids = self.model.predicted_ids
        mapping = {label_id: index for index, label_id in enumerate(label_ids.values(), 1)}
        return self._make_volume(_remap_labels(self.mask.array, mapping)), list(label_ids)

    def to_nibabel(self, volume: Volume | None = None) -> Any:
        """Return the mask, or a `volume` such as `probability("liver")`, as NIfTI on the scan's grid."""
        return convert_to_nibabel(volume or self.mask, self._input_image)

    def to_sitk(self, volume: Volume | None = None) -> Any:
        """Return the mask, or `volume`, as a SimpleITK image on the scan's grid."""
        return convert_to_sitk(volume or self.mask, self._input_image)

    def to_meta_tensor(self, volume: Volume | None = None) -> Any:
        """Return the mask, or `volume`, as a `MetaTensor` like the input tensor, or else channel-first."""
        return convert_to_meta_tensor(volume or self.mask, self._input_image)

    def save(self, path: str | Path, name: str | None = None) -> None:
        """Write the mask to a `.nii.gz` or `.seg.nrrd` file, or all outputs to a directory as case `name`."""
        if self._save_fn is None:
            raise ValueError("save_fn is None. Use Segmenter to create a result that can be saved.")
        self._save_fn(self, Path(path).expanduser(), name)

    def __str__(self) -> str:
        review_lines = [f"Needs a review. {self.reason}"] if self.reason else []
        return "\n".join([format_table(self.table), *self.model.notes, *review_lines])

    def _get_label_id(self, organ: str) -> int:
        return select_option("trained organ", organ, self.model.predicted_ids)

    def _get_id_mapping(self) -> dict[int, int]:
        """Map the network's id of each selected organ to its id in the results."""
        return {self.model.get_network_id(organ): index for organ, index in self.model.selected_ids.items()}

    def _make_volume(self, array: np.ndarray) -> Volume:
        return Volume(array, self.scan.affine, self.scan.header)

    def _resample_probability(
        self, organ: str, threshold: float
    ) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Yield regions of the transposed scan with their values, covering all values above `threshold`."""
        probabilities, affine = unwrap_meta_tensor(self._probabilities)
        channel = probabilities[self.model.get_network_id(self.organs[self._get_label_id(organ) - 1])]
        target_affine, target_shape = self.scan.affine[:, [2, 1, 0, 3]], self.scan.array.shape[::-1]
        for bbox in _find_tile_bboxes(channel.numpy() > threshold):
            # Linear interpolation spreads a voxel as far as its neighbors' centers.
            support = np.array([[axis.start - 1 for axis in bbox], [axis.stop for axis in bbox]])
            region = convert_points_to_slices(
                apply_affine(affine, get_corners(support)), target_affine, target_shape
            )
            if all(size := [axis.stop - axis.start for axis in region]):
                values = resample_volume(
                    channel[None], affine, compute_crop_affine(target_affine, region), size
                )
                yield region, values[0].clamp_(0, 1)


def _find_tile_bboxes(foreground: np.ndarray) -> list[tuple[slice, ...]]:
    """Find one bounding box per tile: a few isolated voxels would make a single box span the whole grid."""
    bboxes = []
    for origin in product(*(range(0, size, TILE_SIZE) for size in foreground.shape)):
        tile = foreground[tuple(slice(start, start + TILE_SIZE) for start in origin)]
        if tile.any():
            (bbox,) = ndimage.find_objects(tile.view(np.uint8))
            bboxes.append(tuple(slice(s.start + i, s.stop + i) for s, i in zip(bbox, origin, strict=True)))
    return bboxes


def _remap_labels(labels: np.ndarray, mapping: Mapping[int, int]) -> np.ndarray:
    """Return `labels` with `mapping` applied. Ids that it omits become background."""
    lookup, remapped = np.zeros(LABEL_COUNT, np.uint8), np.zeros(labels.shape, np.uint8, order="F")
    lookup[list(mapping)] = list(mapping.values())
    for region in iterate_slabs(labels.shape):
        if labels[region].max():
            remapped[region] = lookup[labels[region].T].T
    return remapped
