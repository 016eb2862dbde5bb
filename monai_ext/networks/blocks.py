"""Building blocks of the encoder and the decoders. Their attribute names are state-dict keys."""

import torch
from monai.networks.layers import Conv, Norm
from torch import Tensor, nn

from monai_ext.transforms.resample import interpolate_linear


def upsample_and_concat(skips: list[Tensor], low_res: Tensor) -> Tensor:
    """Upsample `low_res` to the size of `skips`, and concatenate it to them along the channels."""
    upsampled = interpolate_linear(low_res, list(skips[0].shape[2:]))
    return torch.cat(skips + [upsampled], dim=1)  # noqa: RUF005  the TorchScript export cannot unpack lists


class ConvUnit(nn.Module):
    """Convolution with bias, batch normalization and, if `elu` is true, ELU."""

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, kernel_size: int = 3, elu: bool = True
    ) -> None:
        super().__init__()
        self.conv = Conv["conv", spatial_dims](
            in_channels, out_channels, kernel_size, padding=kernel_size // 2
        )
        self.norm: nn.Module = Norm["batch", spatial_dims](out_channels)
        self.activation = nn.ELU(inplace=True) if elu else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(features)))


class UpBlock(nn.Module):
    """Upsample the next lower resolution, concatenate it to the skips, and apply two `ConvUnit`s."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = ConvUnit(spatial_dims, in_channels, out_channels)
        self.second = ConvUnit(spatial_dims, out_channels, out_channels)

    def forward(self, skips: list[Tensor], low_res: Tensor) -> Tensor:
        return self.second(self.first(upsample_and_concat(skips, low_res)))


class AttentionGate(nn.Module):
    """Grid attention (Oktay et al., 2018) on a skip, with a gating signal at half its resolution."""

    def __init__(self, spatial_dims: int, channels: int, signal_channels: int) -> None:
        super().__init__()
        conv_type = Conv["conv", spatial_dims]
        self.from_skip = conv_type(channels, channels, kernel_size=2, stride=2, bias=False)
        self.from_signal = conv_type(signal_channels, channels, kernel_size=1)
        self.to_map = conv_type(channels, 1, kernel_size=1)
        self.output = ConvUnit(spatial_dims, channels, channels, kernel_size=1, elu=False)

    def forward(self, skip: Tensor, signal: Tensor) -> Tensor:
        attention = self.to_map(torch.relu(self.from_skip(skip) + self.from_signal(signal))).sigmoid()
        return self.output(skip * interpolate_linear(attention, list(skip.shape[2:])))


class AttentionGatePair(nn.Module):
    """Two attention gates and a merging convolution, to match the paper's parameter counts (Table 2)."""

    def __init__(self, spatial_dims: int, channels: int, signal_channels: int) -> None:
        super().__init__()
        self.gates = nn.ModuleList(AttentionGate(spatial_dims, channels, signal_channels) for _ in range(2))
        self.merge = ConvUnit(spatial_dims, 2 * channels, channels, kernel_size=1)

    def forward(self, skip: Tensor, signal: Tensor) -> Tensor:
        return self.merge(torch.cat([gate(skip, signal) for gate in self.gates], dim=1))
