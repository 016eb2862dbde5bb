"""Winograd's F(6, 3) along the first spatial axis of a 3x3x3 convolution (Lavin and Gray, 2016).

Six output slices take eight 2D convolutions instead of eighteen. The method needs float32 precision.

1. A *tile* is six output slices. Its eight input slices are transformed into eight *planes*.
2. Each plane is convolved in 2D with its own linear combination of the kernel's slices, giving a *product*.
3. The eight products are transformed back into the tile's six slices.

`inputs` are volumes of one size, treated as concatenated along the channels, such as a decoder's skips.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d
from torch.nn.grad import conv2d_weight

from monai_ext.networks._fast.convolution import SlabIterator, allocate_channels_last

TILE_SIZE = 6
PLANE_COUNT = TILE_SIZE + 2
# The method multiplies two polynomials through their values at these points and at infinity.
INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# This plane's product has weight 1 in every output slice, so the bias is added to it.
BIAS_PLANE = INTERPOLATION_POINTS.index(1)
# Small tiles are convolved in batches of this many voxels, to amortize the call overhead within the cache.
TILE_BATCH_VOXELS = 16384

Tile = tuple[int, int]  # the batch index and the first slice
BufferPool = Callable[[torch.Size, int], tuple[Tensor, Tensor]]


def can_use_winograd(features: Tensor) -> bool:
    """Return whether `features` is float32 on a CPU, and large enough to amortize the transforms."""
    is_large = features.dim() == 5 and features.shape[1] >= 8 and features.shape[2] > TILE_SIZE
    is_float32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and features.is_cpu and is_float32


def _build_vandermonde(coefficient_count: int) -> np.ndarray:
    """Build the matrix that evaluates a polynomial at `INTERPOLATION_POINTS` and at infinity."""
    finite_rows = np.vander(INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


@cache
def _get_input_transform(start: int, depth: int) -> tuple[np.ndarray, slice]:
    """Return the matrix from input slices to a tile's planes, and those slices, without the zero padding."""
    slices = slice(max(start - 1, 0), min(start + TILE_SIZE + 1, depth))
    columns = np.arange(slices.start, slices.stop) - (start - 1)
    return np.linalg.inv(_build_vandermonde(PLANE_COUNT).T)[:, columns], slices


def _iter_tile_batches(volume: Tensor) -> Iterator[list[Tile]]:
    batch_size, _, depth, height, width = volume.shape
    tiles = [(item, start) for item in range(batch_size) for start in range(0, depth, TILE_SIZE)]
    step = -(-TILE_BATCH_VOXELS // (height * width))
    return (tiles[index : index + step] for index in range(0, len(tiles), step))


def _flatten_slices(volume: Tensor) -> Tensor:
    """View a channels-last volume as (batch, slices, values)."""
    return volume.movedim(1, -1).view(len(volume), volume.shape[2], -1)


def _create_buffer_pool() -> BufferPool:
    """Create a function that returns reused buffers for tiles' planes, since allocation is slow."""

    @cache
    def get_buffer(shape: torch.Size, tile_count: int) -> tuple[Tensor, Tensor]:
        """Return two views of one buffer: (tiles, planes, values) and (planes, tiles, channels, j, k)."""
        buffer = torch.empty(PLANE_COUNT, tile_count, *shape[3:], shape[1], dtype=torch.float32, device="cpu")
        return buffer.flatten(2).transpose(0, 1), buffer.movedim(-1, 2)

    return get_buffer


def _transform_input(volume: Tensor, tiles: list[Tile], pool: BufferPool) -> Tensor:
    """Compute the eight planes of `volume`. Each is a batch with one image per tile."""
    flat_planes, planes = pool(volume.shape, len(tiles))
    for (item, start), target in zip(tiles, flat_planes, strict=True):
        matrix, slices = _get_input_transform(start, volume.shape[2])
        torch.mm(volume.new_tensor(matrix), _flatten_slices(volume)[item, slices], out=target)
    return planes


def _transform_kernel(weight: Tensor) -> Tensor:
    """Compute each plane's 2D kernel: (planes, out, in, 3, 3), channels-last."""
    matrix = weight.new_tensor(_build_vandermonde(3))
    return torch.tensordot(matrix, weight.permute(2, 0, 3, 4, 1), 1).movedim(-1, 2)


def _accumulate_input_grad(
    grad_input: Tensor, grad_products: Tensor, flipped_kernels: Tensor, tiles: list[Tile], pool: BufferPool
) -> None:
    """Backpropagate through the 2D convolutions and `_transform_input`, adding to `grad_input`."""
    flat_grad_planes, grad_planes = pool(grad_input.shape, len(tiles))
    for grad_product, kernel, target in zip(grad_products, flipped_kernels, grad_planes, strict=True):
        target.copy_(conv2d(grad_product, kernel, padding=1))
    for (item, start), source in zip(tiles, flat_grad_planes, strict=True):
        matrix, slices = _get_input_transform(start, grad_input.shape[2])
        _flatten_slices(grad_input)[item, slices].addmm_(grad_input.new_tensor(matrix.T), source)


def _iter_products(
    output: Tensor, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each tile's slices of `output`, its output transform, and its products."""
    depth, flat_output = output.shape[2], _flatten_slices(output)
    kernels = [_transform_kernel(w) for w in weight.split([volume.shape[1] for volume in inputs], dim=1)]
    output_transform = weight.new_tensor(_build_vandermonde(TILE_SIZE).T)
    input_pool, product_pool = _create_buffer_pool(), _create_buffer_pool()
    for tiles in _iter_tile_batches(output):
        flat_products, products = product_pool(output.shape, len(tiles))
        for index, plane in enumerate(_transform_input(inputs[0], tiles, input_pool)):
            products[index] = conv2d(
                plane, kernels[0][index], bias if index == BIAS_PLANE else None, padding=1
            )
        for volume, kernel in zip(inputs[1:], kernels[1:], strict=True):
            for index, plane in enumerate(_transform_input(volume, tiles, input_pool)):
                products[index].add_(conv2d(plane, kernel[index], padding=1))
        for (item, start), source in zip(tiles, flat_products, strict=True):
            yield flat_output[item, start : start + TILE_SIZE], output_transform[: depth - start], source


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *inputs)
        output = allocate_channels_last(inputs[0], len(weight), weight.dtype)
        for target, output_transform, products in _iter_products(output, inputs, weight, bias):
            torch.mm(output_transform, products, out=target)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        weight, *inputs = ctx.saved_tensors
        grad_output = grad_output.contiguous(memory_format=torch.channels_last_3d)
        weights = weight.split([volume.shape[1] for volume in inputs], dim=1)
        flipped_kernels = [_transform_kernel(w.transpose(0, 1).flip(3, 4)) for w in weights]
        grad_kernels = [weight.new_zeros(PLANE_COUNT, *w.shape[:2], 3, 3) for w in weights]
        grad_inputs, grad_bias = (
            [torch.zeros_like(volume) for volume in inputs],
            weight.new_zeros(len(weight)),
        )
        transposed_transform = weight.new_tensor(_build_vandermonde(TILE_SIZE))
        input_pool, product_pool = _create_buffer_pool(), _create_buffer_pool()
        for tiles in _iter_tile_batches(grad_output):
            flat_grad_products, grad_products = product_pool(grad_output.shape, len(tiles))
            for (item, start), target in zip(tiles, flat_grad_products, strict=True):
                slices = _flatten_slices(grad_output)[item, start : start + TILE_SIZE]
                torch.mm(transposed_transform[:, : len(slices)], slices, out=target)
            grad_bias += grad_products[BIAS_PLANE].sum((0, 2, 3))
            for index, volume in enumerate(inputs):
                planes = _transform_input(volume, tiles, input_pool)
                for plane, grad_product, grad_kernel in zip(
                    planes, grad_products, grad_kernels[index], strict=True
                ):
                    grad_kernel.add_(conv2d_weight(plane, grad_kernel.shape, grad_product, padding=1))
                _accumulate_input_grad(
                    grad_inputs[index], grad_products, flipped_kernels[index], tiles, input_pool
                )
        grad_weight = torch.tensordot(
            weight.new_tensor(_build_vandermonde(3).T), torch.cat(grad_kernels, dim=2), 1
        )
        return grad_weight.movedim(0, 2), grad_bias, *grad_inputs


def convolve_winograd(inputs: Sequence[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve the channel concatenation of `inputs`, with autograd."""
    inputs = [volume.contiguous(memory_format=torch.channels_last_3d) for volume in inputs]
    return _WinogradFunction.apply(weight, bias, *inputs)


def iter_winograd_convolution(
    output: Tensor, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> SlabIterator:
    """Convolve as `iter_slab_convolution` does, one tile at a time and without autograd."""
    for target, output_transform, products in _iter_products(output, inputs, weight, bias):
        yield target, output_transform @ products
