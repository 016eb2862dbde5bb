"""Subclasses of the stock layers that compute the same outputs and gradients faster during training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from monai_ext.networks._fast.convolution import iter_upsampled_convolution
from monai_ext.networks._fast.winograd import can_use_winograd, convolve_winograd
from monai_ext.networks.blocks import ConvUnit, UpBlock


def get_channels_last_format(spatial_dims: int) -> torch.memory_format:
    """Return the channels-last memory format for 2D or 3D tensors."""
    return torch.channels_last_3d if spatial_dims == 3 else torch.channels_last


class OptimizedConv3d(nn.Conv3d):
    """A 3x3x3 convolution. It also accepts `(*skips, low_res)`, and then includes `upsample_and_concat`."""

    def forward(self, features: Tensor | tuple[Tensor, ...]) -> Tensor:  # type: ignore[override]
        if not isinstance(features, tuple):
            return self._convolve([features], self.weight)
        *skips, low_res = features
        skip_weight, low_res_weight = self.weight.split(
            [self.in_channels - low_res.shape[1], low_res.shape[1]], dim=1
        )
        slices = torch.cat(list(iter_upsampled_convolution(low_res, low_res_weight, skips[0].shape[2:])))
        return self._convolve(skips, skip_weight) + slices.unflatten(0, (len(low_res), -1)).movedim(-1, 1)

    def _convolve(self, inputs: Sequence[Tensor], weight: Tensor) -> Tensor:
        if can_use_winograd(inputs[0]):
            return convolve_winograd(inputs, weight, self.bias)  # type: ignore[arg-type]
        features = torch.cat(list(inputs), dim=1) if len(inputs) > 1 else inputs[0]
        if features.is_cpu and features.shape[2] == 2:
            # For two slices, as at the deepest level of a grid of 32, oneDNN's bfloat16 weight gradient is
            # wrong and sometimes NaN (torch 2.11 and 2.13).
            with torch.autocast("cpu", enabled=False):
                return self._conv_forward(features.to(weight.dtype), weight, self.bias)
        return self._conv_forward(features, weight, self.bias)


class BackboneConv3d(OptimizedConv3d):
    """An `OptimizedConv3d` for any network: its bias is optional, and its output is contiguous."""

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        if can_use_winograd(features):
            bias = self.weight.new_zeros(self.out_channels) if self.bias is None else self.bias
            return convolve_winograd([features], self.weight, bias).contiguous()
        return super().forward(features)


def _is_standard_convolution(layer: nn.Module) -> bool:
    """Tell whether `layer` is a dense 3x3x3 convolution that keeps the size by zero padding."""
    return (
        type(layer) is nn.Conv3d
        and layer.kernel_size == (3, 3, 3)
        and layer.stride == layer.padding == layer.dilation == (1, 1, 1)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
    )


class OptimizedUpBlock(UpBlock):
    """An `UpBlock` that, on a CPU, leaves upsampling and concatenation to its first convolution."""

    def forward(self, skips: list[Tensor], low_res: Tensor) -> Tensor:
        if low_res.is_cpu and isinstance(self.first.conv, OptimizedConv3d):
            return self.second(self.first((*skips, low_res)))
        return super().forward(skips, low_res)


def select_optimized_classes(network: nn.Module) -> dict[nn.Module, type[nn.Module]]:
    """Return the faster subclass for each layer of `network` that has one. Any network is accepted."""
    classes: dict[nn.Module, type[nn.Module]] = {}
    for module in network.modules():
        if type(module) is UpBlock:
            classes[module] = OptimizedUpBlock
        elif isinstance(module, ConvUnit) and module.conv.kernel_size == (3, 3, 3):
            classes[module.conv] = OptimizedConv3d
        elif module not in classes and _is_standard_convolution(module):
            classes[module] = BackboneConv3d
    return classes


@contextmanager
def use_optimized_layers(network: nn.Module) -> Iterator[None]:
    """Switch the layers to `select_optimized_classes` within the context. Parameters and hooks are kept."""
    optimized_classes = select_optimized_classes(network)
    original_classes = {layer: type(layer) for layer in optimized_classes}
    try:
        for layer, layer_class in optimized_classes.items():
            layer.__class__ = layer_class
        yield
    finally:
        for layer, layer_class in original_classes.items():
            layer.__class__ = layer_class
