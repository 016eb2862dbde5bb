"""Inference-only copies of networks. `OrganNet` gets fused normalization and in-place CPU blocks."""

import copy
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from monai_ext.devices import disable_tf32
from monai_ext.networks._fast.convolution import (
    SlabIterator,
    allocate_channels_last,
    iter_slab_convolution,
    iter_upsampled_convolution,
)
from monai_ext.networks._fast.training import OptimizedUpBlock, get_channels_last_format
from monai_ext.networks._fast.winograd import can_use_winograd, iter_winograd_convolution
from monai_ext.networks.blocks import ConvUnit, UpBlock
from monai_ext.networks.decoders import AttentionDecoder, NestedDecoder, PlainDecoder
from monai_ext.networks.organ_net import OrganNet

# These decoders do not read the full-resolution skip after their last block, so that block may overwrite it.
SKIP_OVERWRITING_DECODERS = (PlainDecoder, NestedDecoder, AttentionDecoder)
# On a CPU the head processes this many voxels at a time, so that their float32 copy stays in the cache.
HEAD_CHUNK_VOXELS = 2**14


def optimize_for_inference(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a copy of any `network`, in eval mode, that computes in `dtype` and returns float32 logits."""
    return FusedOrganNet(network, dtype) if has_stock_forward(network) else AutocastNet(network, dtype)


def has_stock_forward(network: nn.Module) -> TypeGuard[OrganNet]:
    """Return whether `network` computes its encoder, decoder and organ head, and nothing else."""
    return isinstance(network, OrganNet) and type(network).forward is OrganNet.forward


def build_fused_layers(network: OrganNet) -> nn.Sequential:
    """Return a copy of the encoder and the decoder, in eval mode and with their normalization fused."""
    layers = _copy_sharing_parameters(nn.Sequential(network.encoder, network.decoder)).eval()
    for unit in [module for module in layers.modules() if isinstance(module, ConvUnit)]:
        conv, norm = unit.conv, unit.norm
        norm_state = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm_state)  # type: ignore
        unit.norm = nn.Identity()
    return layers


def compute_checksums(network: nn.Module) -> list[int]:
    """Sum each tensor's bits as int32, which is exact and much faster than optimizing the network again."""
    tensors = network.state_dict().values()
    return torch.stack(
        [tensor.float().view(torch.int32).sum(dtype=torch.int32) for tensor in tensors]
    ).tolist()


class AutocastNet(nn.Module):
    """The unmodified layers of `network`, in eval mode and under autocast."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = _copy_sharing_parameters(network).eval(), dtype

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        autocast = torch.autocast(image.device.type, self.dtype, enabled=self.dtype != torch.float32)
        with autocast, disable_tf32(self.dtype):
            return self.network(image).float()


class FusedOrganNet(nn.Module):
    """The organ branch of `network`, with normalization fused into channels-last convolutions in `dtype`.

    The first convolution and the head stay in float32: rounding the image changes more voxels of the mask
    than rounding all the features does.
    """

    def __init__(self, network: OrganNet, dtype: torch.dtype) -> None:
        super().__init__()
        self.spatial_dims, self.dtype = network.spatial_dims, dtype
        self.memory_format = get_channels_last_format(network.spatial_dims)
        self.body, self.head = build_fused_layers(network), copy.deepcopy(network.organ_head)
        stem = self.body.get_submodule("0.levels.0.0")
        float32_conv = copy.deepcopy(stem.conv).to(memory_format=self.memory_format)  # type: ignore[call-overload]
        self.body.to(dtype=dtype, memory_format=self.memory_format)  # type: ignore[call-overload]
        stem.conv, stem.norm = float32_conv, Cast(dtype)
        if self.head.weight.is_cpu:
            _replace_with_in_place_blocks(self.body[0], self.body[1], dtype)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        with disable_tf32(self.dtype):
            features = self.body(image.to(memory_format=self.memory_format)).movedim(1, -1)
        voxels, weight, bias = features.flatten(0, -2), self.head.weight.flatten(1), self.head.bias[:, None]
        logits = weight.new_empty(len(weight), len(voxels))  # contiguous per class, for a fast softmax
        step = HEAD_CHUNK_VOXELS if voxels.is_cpu else len(voxels)
        for chunk, target in zip(voxels.split(step), logits.split(step, dim=1), strict=True):
            torch.addmm(bias, weight, chunk.float().T, out=target)
        return logits.unflatten(1, features.shape[:-1]).transpose(0, 1)


class Cast(nn.Module):
    """Convert the input to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, features: Tensor) -> Tensor:
        return features.to(self.dtype)


class InPlaceConvUnit(nn.Module):
    """Convolution and ELU of the concatenated inputs and the upsampled `low_res`, one slab at a time.

    Args:
        conv: kernel size 3, with its normalization fused, in the dtype of the inputs.
        dtype: dtype of the output.
        overwrite: store the output in the first input, which must have as many channels and no other reader.
    """

    def __init__(self, conv: nn.Conv2d | nn.Conv3d, dtype: torch.dtype, overwrite: bool) -> None:
        super().__init__()
        self.conv, self.dtype, self.overwrite = conv, dtype, overwrite

    def forward(self, *inputs: Tensor, low_res: Tensor | None = None) -> Tensor:
        is_2d, channels = inputs[0].dim() == 4, sum(features.shape[1] for features in inputs)
        weight = self.conv.weight.data[:, :, None] if is_2d else self.conv.weight.data
        convolve = iter_winograd_convolution if can_use_winograd(inputs[0]) else iter_slab_convolution
        volumes = [_convert_to_volume(features) for features in inputs]
        output = volumes[0] if self.overwrite else allocate_channels_last(volumes[0], len(weight), self.dtype)
        input_weight = weight[:, :channels].contiguous(memory_format=torch.channels_last_3d)
        slabs = convolve(output, volumes, input_weight, self.conv.bias)  # type: ignore[arg-type]
        if low_res is not None:
            chunks = iter_upsampled_convolution(
                _convert_to_volume(low_res), weight[:, channels:], output.shape[2:]
            )
            slabs = _add_chunks(slabs, chunks)
        # The next slab reads this one's last input slice, so it is computed before that is overwritten.
        for (target, values), _ in pairwise(chain(slabs, [None])):  # type: ignore[misc]
            target.copy_(nn.functional.elu_(values))
        return output[0].transpose(0, 1) if is_2d else output


class InPlaceUpBlock(nn.Module):
    """An `UpBlock` whose first unit includes the upsampling and the concatenation."""

    def __init__(self, first: InPlaceConvUnit, second: InPlaceConvUnit) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, skips: list[Tensor], low_res: Tensor) -> Tensor:
        return self.second(self.first(*skips, low_res=low_res))


def _add_chunks(slabs: SlabIterator, chunks: Iterator[Tensor]) -> SlabIterator:
    """Add `chunks` to `slabs`. Both cover the same slices in order, but may be split at different indices."""
    addends = chain.from_iterable(chunks)
    for target, values in slabs:
        for slice_values in values:
            slice_values += next(addends).view_as(slice_values)
        yield target, values


def _convert_to_volume(features: Tensor) -> Tensor:
    """Return channels-last 3D `features`. A 2D batch becomes one volume, for a kernel one slice thick."""
    volume = features.transpose(0, 1)[None] if features.dim() == 4 else features
    return volume.contiguous(memory_format=torch.channels_last_3d)


def _copy_sharing_parameters[Module: nn.Module](module: Module) -> Module:
    """Deep-copy `module` except for its parameters' memory, which fusion replaces and never writes to."""
    return copy.deepcopy(module, memo={id(p): nn.Parameter(p.data) for p in module.parameters()})


def _replace_with_in_place_blocks(encoder: Any, decoder: Any, dtype: torch.dtype) -> None:
    for level in encoder.levels:
        level[0] = InPlaceConvUnit(level[0].conv, dtype, overwrite=False)
        level[1] = InPlaceConvUnit(level[1].conv, dtype, overwrite=True)
    for blocks in [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]:
        for index, block in enumerate(blocks):
            if type(block) is UpBlock or type(block) is OptimizedUpBlock:  # the latter during training
                overwrite = type(decoder) in SKIP_OVERWRITING_DECODERS and block is blocks[-1]
                blocks[index] = InPlaceUpBlock(
                    InPlaceConvUnit(block.first.conv, dtype, overwrite=overwrite),
                    InPlaceConvUnit(block.second.conv, dtype, overwrite=True),
                )
