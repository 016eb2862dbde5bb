"""CPU convolutions that work on a few slices at a time, without full-size concatenated or upsampled tensors.

Upsampling and convolution are both linear, so along the first two axes they commute, which saves three
quarters of the multiplications:

1. The low-resolution volume is upsampled and convolved along the last axis only. This is done once per *tap*,
   one of the kernel's 3x3 positions on the first two axes, and gives that tap's *products*.
2. Along each of those two axes, one matrix upsamples each tap's products, shifts them by the tap's offset,
   and sums them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

# Thin slabs fit the cache, but each also reads one slice of both neighbors.
MIN_SLAB_SLICES, MIN_SLAB_VALUES = 8, 2**19
# A chunk of this many products amortizes the call overhead and still fits the cache.
CHUNK_PRODUCTS = 2**21
# Enough for one output slice, which depends on up to three, and even, so that it divides among threads.
MIN_CHUNK_SLICES = 4

# Per slab, a view of the output and the values to store in it, both channels-last.
SlabIterator = Iterator[tuple[Tensor, Tensor]]


def allocate_channels_last(like: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Allocate an uninitialized channels-last volume with the batch and spatial size of `like`."""
    return like.new_empty(len(like), *like.shape[2:], channels, dtype=dtype).movedim(-1, 1)


def _get_padded_slab(volume: Tensor, start: int, stop: int) -> Tensor:
    """Return slices `start` to `stop` of `volume`, (i, j, k, channels), with zeros where out of range."""
    slab, padding = volume[max(start, 0) : stop], (max(-start, 0), max(stop - len(volume), 0))
    return pad(slab, (0, 0, 0, 0, 0, 0, *padding)) if any(padding) else slab


def _convolve_slab(slab: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Call oneDNN explicitly: for a small float32 slab, torch would dispatch to a much slower kernel."""
    use_onednn = slab.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    convolve = torch.mkldnn_convolution if use_onednn else torch.conv3d
    return convolve(slab, weight, bias, stride=(1, 1, 1), padding=(0, 1, 1), dilation=(1, 1, 1), groups=1)


def iter_slab_convolution(
    output: Tensor, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> SlabIterator:
    """Convolve the channel concatenation of `inputs`, which are channels-last and of `output`'s size."""
    depth, radius = output.shape[2], weight.shape[2] // 2
    step = max(MIN_SLAB_SLICES, MIN_SLAB_VALUES // output[0, :, 0].numel())
    for target, *sources in zip(*(volume.movedim(1, -1) for volume in (output, *inputs)), strict=True):
        for start in range(0, depth, step):
            stop = min(start + step, depth)
            slabs = [_get_padded_slab(source, start - radius, stop + radius) for source in sources]
            slab = torch.cat(slabs, dim=-1) if len(slabs) > 1 else slabs[0]
            yield (
                target[start:stop],
                _convolve_slab(slab[None].movedim(-1, 1), weight, bias)[0].movedim(0, -1),
            )


def _compute_upsampling_weights(source_size: int, size: int, tap_count: int) -> np.ndarray:
    """Compute each source product's weight in each output voxel: (size, source_size, tap_count)."""
    indices = np.arange(size)[:, None, None] + np.arange(tap_count) - tap_count // 2
    positions = np.clip((indices + 0.5) * source_size / size - 0.5, 0, source_size - 1)
    weights = np.maximum(1 - np.abs(positions - np.arange(source_size)[:, None]), 0)
    return weights * ((indices >= 0) & (indices < size))  # the convolution's zero padding


def _upsample_axis(weights: np.ndarray, values: Tensor) -> Tensor:
    """Map (batch, source_size * tap_count, n) `values` to (batch, size, n)."""
    matrix = values.new_tensor(weights).flatten(1)
    return torch.bmm(matrix.expand(len(values), -1, -1), values)


def _compute_tap_products(slices: Tensor, kernels: Tensor, tap_counts: Sequence[int], length: int) -> Tensor:
    """Map (i, j, k, channels) `slices` to (i, taps along i, j, taps along j, `length`, output channels)."""
    upsampled = _upsample_axis(_compute_upsampling_weights(slices.shape[2], length, 1), slices.flatten(0, 1))
    products = conv2d(upsampled.unflatten(0, slices.shape[:2]).movedim(-1, 1), kernels, padding=(0, 1))
    return products.movedim(1, -1).unflatten(-1, (*tap_counts, -1)).permute(0, 3, 1, 4, 2, 5)


def iter_upsampled_convolution(low_res: Tensor, weight: Tensor, size: Sequence[int]) -> Iterator[Tensor]:
    """Convolve the trilinear upsampling of `low_res`, in chunks of (slices, j, k, output channels).

    Args:
        low_res: (batch, channels, i, j, k), preferably channels-last.
        weight: (output channels, channels, 3 or 1, 3, 3).
        size: spatial size of the result. Chunks are yielded in slice order, one batch item after another.
    """
    tap_counts = weight.shape[2:4]
    kernels = weight.permute(2, 3, 0, 4, 1).flatten(0, 2)[:, None].movedim(-1, 1)
    i_weights, j_weights = map(_compute_upsampling_weights, low_res.shape[2:4], size[:2], tap_counts)
    # Per output slice, the first and the last slice of `low_res` that it depends on.
    first_sources, last_sources = np.array([np.flatnonzero(w.any(axis=1))[[0, -1]] for w in i_weights]).T
    step = max(MIN_CHUNK_SLICES, CHUNK_PRODUCTS // (low_res.shape[3] * size[2] * len(kernels)))
    for volume in low_res.movedim(1, -1):
        pending: list[Tensor] = []
        source_start = start = 0  # the first slice of `low_res` in `pending`, and the next output slice
        for slices in volume.split(step):
            products = torch.cat(
                [*pending, _compute_tap_products(slices, kernels, tap_counts, size[2])]
            ).contiguous()
            source_stop = source_start + len(products)
            stop = int(np.searchsorted(last_sources, source_stop))
            rows = products.view(1, len(products) * tap_counts[0], -1)
            rows = _upsample_axis(i_weights[start:stop, source_start:source_stop], rows)
            chunk = _upsample_axis(j_weights, rows.view(stop - start, j_weights[0].size, -1))
            yield chunk.unflatten(2, (size[2], len(weight)))
            next_source = int(first_sources[stop]) if stop < size[0] else source_stop
            pending, source_start, start = [products[next_source - source_start :]], next_source, stop
