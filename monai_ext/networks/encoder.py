"""The UNet encoder, shared by all decoders."""

from collections.abc import Sequence
from itertools import pairwise

from monai.networks.layers import Pool
from torch import Tensor, nn

from monai_ext.networks.blocks import ConvUnit


class Encoder(nn.Module):
    """Return the features of every resolution level, the highest resolution first."""

    def __init__(self, spatial_dims: int, features: Sequence[int], in_channels: int = 1) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                ConvUnit(spatial_dims, previous, channels), ConvUnit(spatial_dims, channels, channels)
            )
            for previous, channels in pairwise([in_channels, *features])
        )
        self.pool = Pool["max", spatial_dims](2)

    def forward(self, image: Tensor) -> list[Tensor]:
        skips: list[Tensor] = []
        for level in self.levels:
            skips.append(level(self.pool(skips[-1]) if len(skips) > 0 else image))
        return skips
