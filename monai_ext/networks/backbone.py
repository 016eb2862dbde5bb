"""The adapter that gives any segmentation network the auxiliary heads, the localizer and the metadata."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from monai.inferers import sliding_window_inference
from monai.networks.layers import Conv
from monai.transforms import MapTransform, RandomizableTrait
from monai.utils import convert_to_tensor, ensure_tuple, ensure_tuple_rep
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from monai_ext.errors import InputError, format_suggestion, select_option
from monai_ext.networks.decoders import PlainDecoder
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork
from monai_ext.networks.organ_net import HEAD_CHANNELS, SUPPRESSED_LOGIT, OrganNet
from monai_ext.networks.tracing import (
    LayerCall,
    find_output_layer,
    find_skip_layers,
    hook_layers,
    record_calls,
)
from monai_ext.transforms.resample import interpolate_linear
from monai_ext.transforms.roi import parse_grid_size

# The sides of the test images, each with the multiple that a backbone needs if it first accepts that side.
SIZE_MULTIPLE_BY_SIDE = {48: 16, 96: 32, 128: 64}
# The sides of all the pipeline's crops are multiples of this.
CROP_SIZE_MULTIPLE = 16


class BackboneNet(SegmentationNetwork):
    """Any network from images to logits, with the interface of `OrganNet`.

    The constructor runs `backbone` once, to check its channels and to find its layers. Its code is not
    changed: the heads read its features through hooks that exist only during `forward_heads`.

    Args:
        backbone: maps (batch, in_channels, *spatial) to (batch, 1 + organs, *spatial) logits. Of several
            outputs, as with deep supervision, only the first is used.
        organs: organ names, in the order of their label ids from 1.
        spatial_dims: 3, or 2 for axial slices.
        heads: auxiliary heads, of "boundary", "contour" and "distance".
        task_decoder: give the heads a decoder on the backbone's skips (TSD). Otherwise each head is a
            second output layer (TSOL).
        output_layer: the name of the convolution that computes the logits. By default it is detected.
        skip_layers: the names of the layers that return the skips, or lists of skips, the highest
            resolution first. By default they are detected.
        input_size: the only spatial size that `backbone` accepts, if it has one. Smaller images are padded,
            and larger ones are processed in sliding windows.
        input_transforms: deterministic MONAI transforms of each (in_channels, *spatial) image. Dictionary
            transforms receive it as "image".
        window: the Hounsfield values that are scaled to 0 and 1.
        grid: if specified, weights trained at another spatial size are rejected.
        locator_features: `features` of the localizer, a small 3D `OrganNet` in `locator`. None omits it.
        in_channels: number of input channels.
        trained_weights_only: reject a state dict that is not from a training run, even with `strict=False`.
    """

    logit_offsets: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        organs: Sequence[str],
        spatial_dims: int = 3,
        heads: Sequence[str] = (),
        task_decoder: bool = False,
        output_layer: str | None = None,
        skip_layers: str | Sequence[str] | None = None,
        input_size: int | Sequence[int] | None = None,
        input_transforms: Sequence[Callable] = (),
        window: Sequence[float] = (-125, 275),
        grid: int | Sequence[int] | None = None,
        locator_features: Sequence[int] | None = None,
        in_channels: int = 1,
        trained_weights_only: bool = False,
    ) -> None:
        if not isinstance(backbone, nn.Module):
            raise InputError(f"network_def must be a torch.nn.Module, not a {type(backbone).__name__}.")
        for transform in input_transforms:
            if isinstance(transform, RandomizableTrait):
                raise InputError(
                    f"input_transforms also run in inference, so {type(transform).__name__} cannot be one. "
                    "Put it in after_crop."
                )
        task_decoder = bool(task_decoder and heads)
        stages = " > ".join(type(stage).__name__ for stage in [*input_transforms, backbone])
        branches = "".join(f" +{name}" for name in sorted(heads)) + (" +decoder" if task_decoder else "")
        metadata = ModelMetadata(
            list(organs),
            [float(value) for value in window],
            architecture=f"{spatial_dims}D {stages}{branches}",
            grid=None if grid is None else parse_grid_size(grid, spatial_dims),
        )
        super().__init__(metadata, trained_weights_only)
        self.backbone, self.spatial_dims = backbone, spatial_dims
        self.input_transforms, self.has_input_transforms = list(input_transforms), bool(input_transforms)
        self.input_size = list(ensure_tuple_rep(input_size, spatial_dims)) if input_size else None
        self.size_multiple, self.pads_input = CROP_SIZE_MULTIPLE, False
        # Added to the logits, to start organs as rare and to suppress the untrained ones.
        self.register_buffer("logit_offsets", torch.zeros(1 + len(organs)))

        was_training = backbone.training
        backbone.eval()
        image, calls = self._trace_backbone(in_channels)
        self.output_layer = output_layer or find_output_layer(calls, 1 + len(organs)) or ""
        self.skip_layers = list(ensure_tuple(skip_layers or find_skip_layers(calls, image.shape)))
        self._check_layer_names([*self.skip_layers, self.output_layer], calls)
        self.task_decoder: PlainDecoder | None = None
        if task_decoder:
            with torch.no_grad():
                skips = self._run_with_hooks(image)[1]
            if len(skips) < 2 or not all(isinstance(s, Tensor) and s.dim() == image.dim() for s in skips):
                raise InputError(
                    f"task_decoder needs two or more skips, and {stages} gives {self.skip_layers}. Set "
                    "network_def#skip_layers to the names of the encoder's stages."
                )
            self.task_decoder = PlainDecoder(spatial_dims, [skip.shape[1] for skip in skips])
        backbone.train(was_training)
        self.heads = nn.ModuleDict({name: self._build_head(name) for name in heads})
        if locator_features:
            self.locator = OrganNet(organs, 3, locator_features, window=window, in_channels=in_channels)

    def forward(self, image: Tensor) -> Tensor:
        if self.input_size is not None or self.has_input_transforms:
            return self._compute_logits_eagerly(image)
        return _crop_to_image(self._compute_logits(self._pad_image(image)), image)

    def forward_heads(self, image: Tensor, auxiliary: bool = True) -> dict[str, Tensor]:
        """Return the organ logits as "organs" and, if `auxiliary`, each head's output under its name."""
        if self.has_input_transforms:
            image = torch.stack([self._transform_image(item) for item in image])
        if self.input_size:
            return sliding_window_inference(  # type: ignore[return-value]
                image, self.input_size, len(image), self._compute_outputs, auxiliary=auxiliary
            )
        outputs = self._compute_outputs(self._pad_image(image), auxiliary)
        return {name: _crop_to_image(output, image) for name, output in outputs.items()}

    @torch.no_grad()
    def set_trained_classes(self, is_trained: Sequence[bool]) -> None:
        """Suppress the untrained organs in `logit_offsets`, and restore the newly trained ones."""
        for label_id, trained in enumerate(is_trained, start=1):
            if not trained:
                self.logit_offsets[label_id] = SUPPRESSED_LOGIT
            elif self.logit_offsets[label_id] == SUPPRESSED_LOGIT:
                self.logit_offsets[label_id] = 0

    def get_class_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that have one row per class, the localizer's included, by state-dict key."""
        tensors = super().get_class_tensors() | {"logit_offsets": self.logit_offsets}
        layer = self.backbone.get_submodule(self.output_layer)
        if isinstance(layer, _ConvNd) and not layer.transposed:
            tensors |= dict(layer.named_parameters(f"backbone.{self.output_layer}".rstrip(".")))
        return tensors

    @torch.jit.unused
    def _compute_logits_eagerly(self, image: Tensor) -> Tensor:
        return self.forward_heads(image, auxiliary=False)["organs"]

    def _transform_image(self, image: Tensor) -> Tensor:
        image = image.clone()  # Some transforms work in place.
        for transform in self.input_transforms:
            is_dictionary = isinstance(transform, MapTransform)
            image = transform({"image": image})["image"] if is_dictionary else transform(image)
        return convert_to_tensor(image)

    def _pad_image(self, image: Tensor) -> Tensor:
        if not self.pads_input:
            return image
        padding: list[int] = []
        for side in image.shape[2:]:
            # Two voxels remain at the lowest resolution, as instance normalization requires.
            padded_side = max((side - 1) // self.size_multiple + 1, 2) * self.size_multiple
            padding = [0, padded_side - side] + padding  # noqa: RUF005  TorchScript cannot unpack lists
        return nn.functional.pad(image, padding)

    def _run_backbone(self, image: Tensor) -> Tensor:
        # The pipeline's images are channels-last, on which a backbone's `view` would fail.
        output = self.backbone(image.clone(memory_format=torch.contiguous_format))
        if isinstance(output, Tensor):
            return output[:, 0] if output.dim() > image.dim() else output  # DynUNet stacks its outputs.
        else:
            return output[0]

    def _compute_logits(self, image: Tensor) -> Tensor:
        return self._run_backbone(image) + self.logit_offsets.view([-1] + [1] * self.spatial_dims)

    def _run_with_hooks(self, image: Tensor) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Return the logits, the skips, and the input of the output layer."""
        inputs_by_name, outputs_by_name = {}, {}

        def store_features(name: str, layer: nn.Module, inputs: tuple, output: Any) -> None:
            inputs_by_name[name] = next(iter(inputs), None)
            # A copy, since a decoder may reverse or empty its list of skips.
            outputs_by_name[name] = list(output) if isinstance(output, list | tuple) else [output]

        with hook_layers(self.backbone, {*self.skip_layers, self.output_layer}, store_features):
            logits = self._compute_logits(image)
        skips = [skip for name in self.skip_layers for skip in outputs_by_name[name]]
        return logits, skips, inputs_by_name.get(self.output_layer)

    def _compute_outputs(self, image: Tensor, auxiliary: bool) -> dict[str, Tensor]:
        if not (auxiliary and self.heads):
            return {"organs": self._compute_logits(image)}
        logits, skips, features = self._run_with_hooks(image)
        features = self.task_decoder(skips) if self.task_decoder else features
        outputs = {name: head(features) for name, head in self.heads.items()}
        return {"organs": logits} | {
            name: out if out.shape[2:] == image.shape[2:] else interpolate_linear(out, list(image.shape[2:]))
            for name, out in outputs.items()
        }

    def _build_head(self, name: str) -> nn.Module:
        channels = select_option("head", name, HEAD_CHANNELS)
        if self.task_decoder:
            features = self.task_decoder.get_submodule(
                f"blocks.{len(self.task_decoder.blocks) - 1}.second.conv"
            )
            return Conv["conv", self.spatial_dims](features.out_channels, channels, kernel_size=1)
        layer = self.backbone.get_submodule(self.output_layer)
        if not isinstance(layer, _ConvNd):
            raise InputError(
                f"The {name} head needs the convolution that computes the logits, and "
                f"{type(self.backbone).__name__} has none. Set network_def#output_layer to its name, or set "
                "network_def#task_decoder."
            )
        geometry = {key: getattr(layer, key) for key in ("kernel_size", "stride", "padding", "dilation")}
        if layer.transposed:
            geometry["output_padding"] = layer.output_padding
        conv_type = Conv["convtrans" if layer.transposed else "conv", self.spatial_dims]
        return conv_type(layer.in_channels, channels, **geometry)

    @torch.no_grad()
    def _trace_backbone(self, in_channels: int) -> tuple[Tensor, list[LayerCall]]:
        """Run the backbone on the smallest test image that it accepts, and set `size_multiple`."""
        name, failures = type(self.backbone).__name__, []
        device = next(self.backbone.parameters(), self.logit_offsets).device
        self.logit_offsets = self.logit_offsets.to(device)
        for side, self.size_multiple in SIZE_MULTIPLE_BY_SIDE.items():
            image = torch.zeros(1, in_channels, *self.input_size or [side] * self.spatial_dims, device=device)
            try:
                with record_calls(self.backbone) as calls, _check_first_convolution(self.backbone, image):
                    logits = self._run_backbone(image)
            except (RuntimeError, ValueError, AssertionError, KeyError) as error:
                failures.append(error)
                continue
            if logits.shape[2:] != image.shape[2:]:
                failures.append(ValueError(f"its output has shape {tuple(logits.shape)}"))
                continue
            if logits.shape[1] != (class_count := len(self.logit_offsets)):
                raise InputError(
                    f"{name} has {logits.shape[1]} output channels, but the background and {class_count - 1} "
                    f'organs need {class_count}. In network_def, set them to "$len(@organs) + 1".'
                )
            self.pads_input = self.size_multiple > CROP_SIZE_MULTIPLE
            return image, calls
        raise InputError(
            f"{name} does not map an image of shape {tuple(image.shape)} to logits of that size: "
            f"{failures[-1]!r}. If it takes only one size, set network_def#input_size."
        ) from failures[-1]

    def _check_layer_names(self, names: list[str], calls: list[LayerCall]) -> None:
        called_names = [call.name for call in calls]
        for name in names:
            if name not in called_names:
                raise InputError(
                    f"{type(self.backbone).__name__} runs no layer named '{name}'."
                    + format_suggestion(name, called_names)
                )


def _crop_to_image(output: Tensor, image: Tensor) -> Tensor:
    """Remove the padding of `_pad_image`."""
    for axis in range(2, image.dim()):
        output = output.narrow(axis, 0, image.shape[axis])
    return output


def _check_first_convolution(backbone: nn.Module, image: Tensor) -> ExitStack:
    """Return a context in which a convolution that cannot take `image` raises an `InputError`."""
    name = type(backbone).__name__

    def check_input(layer: nn.Module, inputs: tuple) -> None:
        if not (isinstance(layer, _ConvNd) and inputs and inputs[0].shape == image.shape):
            return
        if (dims := len(layer.kernel_size)) != image.dim() - 2:
            raise InputError(
                f"{name} is {dims}D, but this bundle is {image.dim() - 2}D. Set its spatial_dims."
            )
        if layer.in_channels not in (0, image.shape[1]):  # A lazy layer has 0.
            raise InputError(
                f"{name} takes {layer.in_channels} input channels, but the images have {image.shape[1]}. "
                "Set its in_channels in network_def."
            )

    handles = ExitStack()
    for layer in backbone.modules():
        handles.enter_context(layer.register_forward_pre_hook(check_input))
    return handles
