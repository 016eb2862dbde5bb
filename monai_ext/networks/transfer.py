"""Transfer learning: initialize a network from weights of other organs or of another architecture."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monai_ext.networks.blocks import AttentionGatePair
from monai_ext.networks.decoders import AttentionDecoder, NestedDecoder
from monai_ext.networks.metadata import METADATA_KEY, ModelMetadata, SegmentationNetwork
from monai_ext.networks.organ_net import OrganNet
from monai_ext.networks.weights import read_weights

StateDict = dict[str, Tensor]


@torch.no_grad()
def transfer_weights(network: SegmentationNetwork, path: Path) -> float:
    """Copy the matching layers from the file `path`, and organs by name. Return the fraction copied."""
    source_state = convert_state_dict(network, read_weights(path))
    source_metadata, organs = ModelMetadata.from_tensor(source_state[METADATA_KEY]), network.metadata.organs
    shared_organs = [organ for organ in organs if organ in source_metadata.trained_organs]
    target_ids = [0, *(organs.index(organ) + 1 for organ in shared_organs)]
    source_ids = [0, *(source_metadata.organs.index(organ) + 1 for organ in shared_organs)]
    class_tensors, copied_count = network.get_class_tensors(), 0
    for name, target in network.state_dict().items():
        source = source_state.get(name)
        if source is None or name.endswith(METADATA_KEY) or source.shape[1:] != target.shape[1:]:
            continue
        if name in class_tensors:
            target[target_ids] = source[source_ids].to(target)
        elif source.shape == target.shape:
            target.copy_(source)
            copied_count += target.numel()
    return copied_count / sum(tensor.numel() for tensor in network.state_dict().values())


def convert_state_dict(network: Any, source: StateDict) -> StateDict:
    """Adapt `source` to the layers of `network`. From a plain 3D UNet, this nearly preserves the masks."""
    target = network.state_dict()
    # On a stack of identical slices, a 3D kernel equals the 2D kernel that is its sum over the slices.
    state = {
        name: tensor.float().sum(-1) if tensor.dim() == 5 and target.get(name, tensor).dim() == 4 else tensor
        for name, tensor in source.items()
    }
    if any(name.startswith("task_decoder.") for name in state) != (network.task_decoder is not None):
        # The source's heads were trained on a different decoder's features.
        state = {name: tensor for name, tensor in state.items() if not name.startswith("heads.")}
    # New heads start at zero: the gradients of random outputs would degrade the pretrained layers.
    for name, head in network.heads.items():
        state.setdefault(f"heads.{name}.weight", torch.zeros_like(head.weight))
    if not isinstance(network, OrganNet):
        return state
    is_plain = not any(name.startswith(("decoder.nodes.", "decoder.gates.")) for name in state)
    encoder_names = [name for name in target if name.startswith("encoder.")]
    if not is_plain or any(
        name not in state or state[name].shape != target[name].shape for name in encoder_names
    ):
        return state
    if isinstance(network.decoder, NestedDecoder):
        state |= _convert_to_nested(network.decoder, state)
    elif isinstance(network.decoder, AttentionDecoder):
        for index, gate_pair in enumerate(network.decoder.gates):
            gate_state = _build_identity_gates(gate_pair)  # type: ignore[arg-type]
            state |= {f"decoder.gates.{index}.{name}": tensor for name, tensor in gate_state.items()}
    return state


def _convert_to_nested(decoder: NestedDecoder, plain_state: StateDict) -> StateDict:
    """Give each UNet++ node its level's UNet block, with zero weights for the intermediate nodes' channels.

    The last node of each level then computes the same function as the UNet block.
    """
    deepest_level, state = max(decoder.node_levels), {}
    for index, (level, node) in enumerate(zip(decoder.node_levels, decoder.nodes, strict=True)):
        for name, target in node.state_dict().items():
            source = plain_state.get(f"decoder.blocks.{deepest_level - level}.{name}", target)
            if name == "first.conv.weight" and source.shape[1] < target.shape[1]:
                skip_weight, low_res_weight = source.tensor_split([len(source)], dim=1)
                zeros = source.new_zeros(len(source), target.shape[1] - source.shape[1], *target.shape[2:])
                source = torch.cat([skip_weight, zeros, low_res_weight], dim=1)
            state[f"decoder.nodes.{index}.{name}"] = source
    return state


def _build_identity_gates(gate_pair: AttentionGatePair) -> StateDict:
    """Build weights with which each gate passes half of the skip, and the merge adds the two halves."""
    state = {}
    for name, layer in gate_pair.named_modules():
        if not isinstance(layer, nn.Conv2d | nn.Conv3d):
            continue
        if name.endswith("to_map"):
            state[f"{name}.weight"] = torch.zeros_like(layer.weight)
        elif name.endswith(".conv"):
            identity = torch.eye(layer.out_channels).repeat(1, layer.in_channels // layer.out_channels)
            state[f"{name}.weight"] = identity.reshape(layer.weight.shape)
            # Mark the statistics as estimated, so that frozen normalization layers stay the identity.
            state[name.removesuffix("conv") + "norm.num_batches_tracked"] = torch.tensor(1)
        else:
            continue
        state[f"{name}.bias"] = torch.zeros(layer.out_channels)
    return state
