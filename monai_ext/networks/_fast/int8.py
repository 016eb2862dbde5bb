"""Int8 inference of a 3D `OrganNet` on x86 CPUs with OpenVINO, and the activation ranges that it needs."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_ext.networks._fast.inference import (
    FusedOrganNet,
    InPlaceConvUnit,
    build_fused_layers,
    compute_checksums,
    has_stock_forward,
)
from monai_ext.networks.metadata import SegmentationNetwork
from monai_ext.networks.organ_net import OrganNet


@torch.no_grad()
def measure_activation_ranges(network: OrganNet, images: Iterable[Tensor]) -> dict[str, Any]:
    """Run `network` on the batches `images`, and return the value for `ModelMetadata.activation_ranges`.

    Returns:
        "maxima" has a hexadecimal string for each ELU in order of execution, with each channel's maximum,
        rounded up, as a byte. "checksum" identifies the weights that they were measured with.
    """
    layers = FusedOrganNet(network, torch.float32).body
    maxima: dict[nn.Module, Tensor] = {}

    def record_maxima(activation: nn.Module, _: Any, features: Tensor) -> None:
        batch_maxima = features.movedim(1, -1).flatten(0, -2).amax(0)
        maxima[activation] = batch_maxima.maximum(maxima.get(activation, batch_maxima))

    for layer in layers.modules():
        if isinstance(layer, nn.ELU | InPlaceConvUnit):
            layer.register_forward_hook(record_maxima)
    for image in images:
        layers(image)
    return {
        "maxima": [bytes(values.ceil().clamp(min=0).int().tolist()).hex() for values in maxima.values()],
        "checksum": _compute_body_checksum(network),
    }


def can_run_int8(network: SegmentationNetwork) -> bool:
    """Return whether `network` is on an x86 CPU, and has activation ranges for its current weights."""
    ranges = network.metadata.activation_ranges
    return bool(
        ranges
        and has_stock_forward(network)
        and network.card_bytes.is_cpu
        and torch.cpu.get_capabilities().get("avx2")
        and find_spec("openvino")
        # A user's own training loop changes the weights and leaves the metadata.
        and ranges["checksum"] == _compute_body_checksum(network)
    )


def _compute_body_checksum(network: Any) -> int:
    return sum(compute_checksums(network.encoder) + compute_checksums(network.decoder))


class Int8OrganNet(nn.Module):
    """The organ branch of `network`, compiled by OpenVINO. `can_run_int8(network)` must be true.

    The first convolution and the head stay in float32, as in `FusedOrganNet`.
    """

    def __init__(self, network: OrganNet) -> None:
        from monai_ext.networks._fast.openvino_graph import CompiledLayers

        super().__init__()
        ranges: Any = network.metadata.activation_ranges
        maxima = [np.frombuffer(bytes.fromhex(text), np.uint8) for text in ranges["maxima"]]
        layers = build_fused_layers(network).append(network.organ_head)
        self.layers = CompiledLayers(layers, len(network.metadata.channels), maxima)

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)
