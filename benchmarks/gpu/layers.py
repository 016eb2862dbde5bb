"""Subclasses of the stock layers with the same outputs and gradients, which may be faster on a GPU."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from monai_ext.networks.blocks import ConvUnit, UpBlock


@cache
def _build_interpolation_matrix(source: int, target: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build a (target, source) matrix. For a factor of 2 its entries are quarters, exact in 16 bits."""
    return interpolate(torch.eye(source)[None], target, mode="linear")[0].T.contiguous().to(device, dtype)


def upsample_by_matmul(features: Tensor, size: list[int]) -> Tensor:
    """Interpolate linearly with one batched matrix product per axis.

    Unlike `interpolate`, this stays in 16 bits under autocast, and its gradient needs no atomic additions.
    """
    values = features.movedim(1, -1)
    # The last axis has the least efficient products, so it goes first, while the tensor is small.
    for axis, target in reversed(list(enumerate(size, start=1))):
        leading, source, trailing = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
        matrix = _build_interpolation_matrix(source, target, values.dtype, values.device)
        batch = values.reshape(leading.numel(), source, -1)
        values = torch.bmm(matrix.expand(len(batch), -1, -1), batch).view(*leading, target, *trailing)
    return values.movedim(-1, 1)


class MatmulUpBlock(UpBlock):
    def forward(self, skips: list[Tensor], low_res: Tensor) -> Tensor:
        upsampled = upsample_by_matmul(low_res, list(skips[0].shape[2:]))
        return self.second(self.first(torch.cat([*skips, upsampled], dim=1)))


class FoldingConvUnit(ConvUnit):
    """Folds a frozen batch norm into the convolution, differentiably, which saves a pass over the output."""

    def forward(self, features: Tensor) -> Tensor:
        norm, conv = self.norm, self.conv
        if norm.training or not isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            return super().forward(features)
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)  # type: ignore[operator]
        weight = conv.weight * scale.view(-1, *[1] * (conv.weight.dim() - 1))
        bias = torch.addcmul(norm.bias, conv.bias - norm.running_mean, scale)
        return self.activation(conv._conv_forward(features, weight, bias))
