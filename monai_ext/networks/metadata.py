"""The metadata that weights carry, its stored format, and the base class of the networks that hold it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from monai_ext.errors import InputError
from monai_ext.io.channels import CT_CHANNELS
from monai_ext.transforms.roi import DEFAULT_GEOMETRY, GEOMETRY_BY_FORMAT, Geometry

FORMAT_VERSION = 4
# The state-dict key of the metadata: JSON in a uint8 tensor.
METADATA_KEY = "card_bytes"
# The size is fixed because MONAI's loaders silently skip any tensor whose shape differs.
METADATA_BYTES = 8192

# From stored field name to attribute name. Existing weights contain the keys, so only the values may change.
_METADATA_FIELDS = {
    "organs": "organs",
    "window": "window",
    "architecture": "architecture",
    "grid": "grid",
    "trained_organs": "trained_organs",
    "phantoms": "phantoms",
    "close_up": "close_up",
    "working_spacing": "working_spacing",
    "whole_scan": "whole_scan",
    "geometry": "geometry",
    "calibration": "calibration",
    "activation_ranges": "activation_ranges",
    "channels": "channels",
    "spacing": "spacing",
    "multi_component": "multi_component",
    "format_version": "format_version",
}
_GEOMETRY_FIELDS = {
    "locator_spacing": "localizer_spacing",
    "locator_smoothing": "localizer_smoothing",
    "box_margin": "roi_margin",
    "smallest_box": "min_roi_size",
    "column_margin": "refinement_margin",
    "smallest_column": "min_refinement_size",
    "column_reach": "refinement_z_margin",
    "long_organs": "long_organs",
    "thin_organs": "thin_organs",
}


@dataclass(frozen=True)
class ModelMetadata:
    """The training settings that inference must reproduce. Attributes are named after the config keys.

    Attributes:
        organs: organ names, in the order of their label ids from 1.
        window: the Hounsfield values that are scaled to 0 and 1.
        architecture: a description such as "3D plain [16, 32] +boundary +decoder".
        grid: the spatial size to which the ROI is resampled.
        trained_organs: the subset of `organs` that the weights were trained on.
        phantoms: whether the training data were generated phantoms.
        close_up: whether training included refinement crops, so that inference may run a refinement pass.
        working_spacing: finer voxels were averaged to about this many millimeters.
        whole_scan: whether the ROI was the full scan. This and `working_spacing` are None in formats 1 and 2,
            where only the run's config records them.
        geometry: the spacings and margins of the localizer's input and of the ROIs.
        format_version: the version of the stored format.
        calibration: the stored form of the model that predicts each organ's Dice. None if uncalibrated.
        channels: the names of the input's channels. Those that are not CT are normalized per scan.
        spacing: the voxel size in millimeters if training used patches of `grid`, and not the abdominal ROI.
        multi_component: the organs that connected-component post-processing leaves unchanged.
        activation_ranges: the result of `measure_activation_ranges`. Without it, inference is never in int8.
    """

    organs: list[str]
    window: list[float]
    architecture: str
    grid: list[int] | None = None
    trained_organs: list[str] = field(default_factory=list)
    phantoms: bool = False
    close_up: bool = False
    working_spacing: float | None = None
    whole_scan: bool | None = None
    geometry: Geometry = field(default_factory=lambda: DEFAULT_GEOMETRY)
    format_version: int = FORMAT_VERSION
    calibration: dict[str, Any] | None = None
    channels: list[str] = field(default_factory=lambda: list(CT_CHANNELS))
    spacing: list[float] | None = None
    multi_component: list[str] = field(default_factory=list)
    activation_ranges: dict[str, Any] | None = None

    def to_tensor(self) -> Tensor:
        """Serialize to JSON in a uint8 tensor of `METADATA_BYTES`."""
        stored = {key: getattr(self, name) for key, name in _METADATA_FIELDS.items()}
        stored["geometry"] = {key: getattr(self.geometry, name) for key, name in _GEOMETRY_FIELDS.items()}
        for optional_key in ("calibration", "activation_ranges"):
            if stored[optional_key] is None:
                del stored[optional_key]
        if self.format_version < 4:
            del stored["channels"], stored["spacing"], stored["multi_component"]
        encoded = json.dumps(stored).encode()
        if len(encoded) > METADATA_BYTES:
            raise InputError(
                f"The metadata of {len(self.organs)} organs takes {len(encoded)} bytes, and weights store at "
                f"most {METADATA_BYTES}. List fewer organs."
            )
        return torch.frombuffer(bytearray(encoded.ljust(METADATA_BYTES)), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        """Deserialize the result of `to_tensor`, of any format up to `FORMAT_VERSION`."""
        stored = json.loads(tensor.to("cpu", torch.uint8).numpy().tobytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"These weights are in format {version}, and this monai_ext reads up to {FORMAT_VERSION}. "
                "Upgrade monai_ext."
            )
        if geometry := stored.get("geometry"):
            stored["geometry"] = Geometry(**{name: geometry[key] for key, name in _GEOMETRY_FIELDS.items()})
        else:
            stored["geometry"] = GEOMETRY_BY_FORMAT[version]
        return cls(**{name: stored[key] for key, name in _METADATA_FIELDS.items() if key in stored})

    def check_compatible(self, weights_metadata: "ModelMetadata") -> None:
        """Raise `InputError` if the weights belong to a different network. A `grid` of None accepts any."""
        for setting in ("architecture", "organs", "window", "grid"):
            configured, trained = getattr(self, setting), getattr(weights_metadata, setting)
            if configured is not None and configured != trained:
                raise InputError(
                    f"The weights were trained with {setting} {trained}, but the config has {configured}. "
                    "Use the configs of the run that made them."
                )


class SegmentationNetwork(nn.Module):
    """Base class that holds what the pipeline needs beside the layers: the metadata and the localizer.

    A subclass implements `forward`, from images to (batch, 1 + organs, *spatial) logits, and
    `set_trained_classes`. It may assign another `SegmentationNetwork` to `locator`, to find the ROI.

    Args:
        metadata: the organs, window and architecture. If it has a grid, weights of another grid are rejected.
        trained_weights_only: reject a state dict that is not from a training run, even with `strict=False`.
            Bundles set it, because MONAI's loaders would otherwise silently leave random weights.
    """

    __jit_unused_properties__ = ["metadata"]  # noqa: RUF012  read by the TorchScript export only
    card_bytes: Tensor

    def __init__(self, metadata: ModelMetadata, trained_weights_only: bool = False) -> None:
        super().__init__()
        self.required_grid, self.trained_weights_only = metadata.grid, trained_weights_only
        self.locator: SegmentationNetwork | None = None
        self.register_buffer(METADATA_KEY, metadata.to_tensor())

    @property
    def metadata(self) -> ModelMetadata:
        """The organs, window and architecture, and the settings that training has recorded."""
        return ModelMetadata.from_tensor(self.card_bytes)

    def count_parameters(self) -> int:
        """Count the parameters as the papers do: without the localizer."""
        return sum(p.numel() for name, p in self.named_parameters() if not name.startswith("locator."))

    def set_trained_classes(self, is_trained: Sequence[bool]) -> None:
        """Make the probability zero for each organ whose flag in `is_trained` is false, in exports too."""
        raise NotImplementedError(f"Subclass {type(self).__name__} must implement this method.")

    def get_class_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that have one row per class, the localizer's included, by state-dict key."""
        return {name: parameter for name, parameter in self.named_parameters() if "organ_head." in name}

    @torch.no_grad()
    def record_training(
        self,
        trained_organs: Sequence[str],
        grid: list[int] | None,
        phantoms: bool,
        close_up: bool = False,
        working_spacing: float | None = None,
        whole_scan: bool | None = None,
        channels: Sequence[str] = CT_CHANNELS,
        spacing: list[float] | None = None,
        multi_component: Sequence[str] = (),
    ) -> None:
        """Store these `ModelMetadata` fields and the default geometry, and suppress the untrained organs."""
        metadata = replace(
            self.metadata,
            grid=grid,
            trained_organs=list(trained_organs),
            phantoms=phantoms,
            close_up=close_up,
            working_spacing=working_spacing,
            whole_scan=whole_scan,
            channels=list(channels),
            spacing=spacing,
            multi_component=list(multi_component),
            geometry=DEFAULT_GEOMETRY,
            format_version=FORMAT_VERSION,
            # Those of the initial weights do not apply after training.
            calibration=None,
            activation_ranges=None,
        )
        self.card_bytes.copy_(metadata.to_tensor())
        self.set_trained_classes([organ in trained_organs for organ in metadata.organs])
        if self.locator:
            self.locator.record_training(trained_organs, None, phantoms)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load as `nn.Module` does. If `state_dict` has metadata, it must match, and loading is strict."""
        stored = state_dict.get(METADATA_KEY)
        # If no key matches, `monai.bundle.load` passes the network its own randomly initialized state.
        is_own_state = stored is not None and stored.data_ptr() == self.card_bytes.data_ptr()
        if self.trained_weights_only and (
            stored is None or (is_own_state and not self.metadata.trained_organs)
        ):
            raise InputError("These are not monai_ext weights. Use models/model.pt of a training run.")
        if stored is None:
            return super().load_state_dict(state_dict, strict, assign)
        replace(self.metadata, grid=self.required_grid).check_compatible(ModelMetadata.from_tensor(stored))
        try:
            return super().load_state_dict(state_dict, strict=True, assign=assign)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise InputError(f"The weights do not fit the network: {cause}") from error
