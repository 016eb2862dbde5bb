"""Decoders. Each maps the encoder's skips, highest resolution first, to full-resolution features."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from monai_ext.networks.blocks import AttentionGatePair, ConvUnit, UpBlock


def _get_channel_pairs(features: Sequence[int]) -> list[tuple[int, int]]:
    """Return the channel counts of each level and of the next deeper one, from the deepest skip up."""
    return list(pairwise(features))[::-1]


class PlainDecoder(nn.Module):
    """The UNet decoder."""

    def __init__(self, spatial_dims: int, features: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            UpBlock(spatial_dims, channels + deeper, channels)
            for channels, deeper in _get_channel_pairs(features)
        )

    def forward(self, skips: list[Tensor]) -> Tensor:
        features = skips[-1]
        for index, block in enumerate(self.blocks):
            features = block([skips[-2 - index]], features)
        return features


class NestedDecoder(nn.Module):
    """The UNet++ decoder. A node reads all previous nodes of its level and the last of the next level."""

    def __init__(self, spatial_dims: int, features: Sequence[int]) -> None:
        super().__init__()
        depth = len(features)
        nodes = [(level, column) for column in range(1, depth) for level in range(depth - column)]
        self.node_levels = [level for level, _ in nodes]
        self.nodes = nn.ModuleList(
            UpBlock(spatial_dims, column * features[level] + features[level + 1], features[level])
            for level, column in nodes
        )

    def forward(self, skips: list[Tensor]) -> Tensor:
        outputs = [[skip] for skip in skips]
        for index, node in enumerate(self.nodes):
            level = self.node_levels[index]
            outputs[level].append(node(outputs[level], outputs[level + 1][-1]))
        return outputs[0][-1]


class AttentionDecoder(PlainDecoder):
    """The Attention UNet decoder. The next deeper level gates every skip but the full-resolution one."""

    def __init__(self, spatial_dims: int, features: Sequence[int]) -> None:
        super().__init__(spatial_dims, features)
        self.first_signal = ConvUnit(spatial_dims, features[-1], features[-1], kernel_size=1)
        self.gates = nn.ModuleList(
            AttentionGatePair(spatial_dims, channels, deeper)
            for channels, deeper in _get_channel_pairs(features[1:])
        )

    def forward(self, skips: list[Tensor]) -> Tensor:
        features = skips[-1]
        signal = self.first_signal(features)
        for index, (gate, block) in enumerate(zip(self.gates, self.blocks)):  # noqa: B905  no last gate
            features = block([gate(skips[-2 - index], signal)], features)
            signal = features
        return self.blocks[-1]([skips[0]], features)


DECODERS: dict[str, type[PlainDecoder | NestedDecoder]] = {
    "plain": PlainDecoder,
    "nested": NestedDecoder,
    "attention": AttentionDecoder,
}
