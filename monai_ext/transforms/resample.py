"""Interpolation between grids. Volumes are (channels, i, j, k); an affine maps indices to millimeters."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from monai_ext.devices import to_device_tensor

# Voxels per chunk. On a CPU, temporaries this small stay in the cache and the allocator reuses them.
CPU_CHUNK_VOXELS, GPU_CHUNK_VOXELS = 2**18, 2**21
# Grids are treated as axis-aligned if that displaces no sample by this many voxels.
MAX_AXIS_DRIFT = 0.01


def unwrap_meta_tensor(image: MetaTensor) -> tuple[Tensor, np.ndarray]:
    """Split `image` into a plain tensor and its 4x4 affine."""
    return image.as_tensor(), image.affine.cpu().numpy().reshape(4, 4)


def make_meta_tensor(volume: Tensor, affine: np.ndarray) -> MetaTensor:
    """Attach `affine` to `volume` without copying it."""
    return MetaTensor(volume, torch.as_tensor(affine))


def interpolate_linear(features: Tensor, size: list[int]) -> Tensor:
    """Resize a batch of 2D or 3D feature maps to `size`, keeping its dtype."""
    mode = "trilinear" if features.dim() == 5 else "bilinear"
    # CUDA's autocast returns float32 here, which would double the largest tensors.
    return interpolate(features, size=size, mode=mode, align_corners=False).to(features.dtype)


def build_point_grid(coordinates: Sequence[Tensor]) -> Tensor:
    """Build the Cartesian product of three axes' `coordinates`, as (i, j, k, 3)."""
    return torch.stack(torch.meshgrid(*coordinates, indexing="ij"), dim=-1)


def sample_at_points(volume: Tensor, affine: np.ndarray, points: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate `volume` at `points`, (i, j, k, 3) in millimeters. Points outside it give zero."""
    matrix = to_device_tensor(points, _compute_normalizing_matrix(volume, affine))
    grid = points @ matrix[:, :3].T + matrix[:, 3]
    return grid_sample(volume[None].float(), grid[None], mode, align_corners=False)[0]


def _compute_normalizing_matrix(volume: Tensor, affine: np.ndarray) -> np.ndarray:
    """Compute the 3x4 matrix from millimeters to `grid_sample` coordinates: -1 to 1, last axis first."""
    size = np.array(volume.shape[1:])
    return (from_matvec(np.diag(2 / size), 1 / size - 1) @ np.linalg.inv(affine))[[2, 1, 0]]


def resample_volume(
    volume: Tensor, affine: np.ndarray, target_affine: np.ndarray, shape: Sequence[int]
) -> Tensor:
    """Resample `volume` trilinearly to the grid of `target_affine` and `shape`, in float32, zero-padded."""
    target_to_source = np.linalg.inv(affine) @ target_affine
    source_axes = np.abs(target_to_source[:3, :3]).argmax(axis=0)
    drift = np.abs(target_to_source[:3, :3]) * shape
    drift[source_axes, range(3)] = 0
    if drift.max() < MAX_AXIS_DRIFT and len(set(source_axes)) == 3:
        return _resample_separable(volume, target_to_source, source_axes, shape)
    return _resample_oblique(volume.float(), target_to_source, shape)


def _resample_separable(
    volume: Tensor, target_to_source: np.ndarray, source_axes: np.ndarray, shape: Sequence[int]
) -> Tensor:
    """Interpolate between axis-aligned grids with one matrix product per axis."""
    volume = volume.permute(0, *(source_axes + 1).tolist())
    matrices, region = [], [slice(None)]
    for axis, (source_axis, size) in enumerate(zip(source_axes, shape, strict=True)):
        positions = target_to_source[source_axis, axis] * np.arange(size) + target_to_source[source_axis, 3]
        max_index = volume.shape[axis + 1] - 1
        first, last = np.clip([np.floor(positions.min()), np.ceil(positions.max())], 0, max_index).astype(int)
        region.append(slice(first, last + 1))
        matrices.append(np.maximum(1 - np.abs(positions[:, None] - np.arange(first, last + 1)), 0))
    volume = volume[tuple(region)].float()
    for matrix in matrices:
        volume = torch.tensordot(volume, to_device_tensor(volume, matrix), dims=([1], [1]))
    return volume


def _resample_oblique(volume: Tensor, target_to_source: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Interpolate with one plane per batch item, since CPU `grid_sample` parallelizes only over the batch."""
    *steps, origin = _compute_normalizing_matrix(volume, np.linalg.inv(target_to_source)).T
    i, j, k = (np.outer(np.arange(size), step) for size, step in zip(shape, steps, strict=True))
    plane_origins, plane = to_device_tensor(volume, origin + i), to_device_tensor(volume, j[:, None] + k)
    result = volume.new_empty(len(volume), *shape)
    batch_size = max(torch.get_num_threads(), _get_chunk_voxels(volume) // (shape[1] * shape[2]))
    for chunk, origins in zip(result.split(batch_size, dim=1), plane_origins.split(batch_size), strict=True):
        grid = (plane + origins[:, None, None])[:, None]
        planes = grid_sample(volume.expand(len(grid), *volume.shape), grid, align_corners=False)
        chunk.copy_(planes[:, :, 0].transpose(0, 1))
    return result


def _get_chunk_voxels(volume: Tensor) -> int:
    return CPU_CHUNK_VOXELS if volume.is_cpu else GPU_CHUNK_VOXELS


def _compute_downsampling_factors(affine: np.ndarray, shape: Sequence[int], spacing: float) -> np.ndarray:
    # 0.501, not 0.5, so that source spacings of 1.0 mm and 1.00001 mm round to the same factor.
    return np.clip(np.floor(spacing / np.linalg.norm(affine[:3, :3], axis=0) + 0.501), 1, shape).astype(int)


def downsample_by_averaging(
    volume: Tensor, affine: np.ndarray, spacing: float, window: Sequence[float] | None = None
) -> tuple[Tensor, np.ndarray]:
    """Average blocks of a one-channel `volume` to about `spacing` mm, and return the result with its affine.

    The blocks do not depend on the order or direction of the axes. The result's axes are in memory order.
    If `window` is specified, values are first clamped to it, and it is scaled to 0..1.
    """
    axis_order = np.argsort(volume.stride()[1:], kind="stable")[::-1].tolist()
    voxels, affine = volume[0].permute(axis_order), affine[:, [*axis_order, 3]]
    factors = _compute_downsampling_factors(affine, voxels.shape, spacing)
    shape = np.array(voxels.shape) // factors
    is_flipped = affine[np.abs(affine[:3, :3]).argmax(axis=0), range(3)] < 0
    offset = (voxels.shape - shape * factors) * is_flipped
    voxels = voxels[tuple(map(slice, offset, offset + shape * factors))]

    result = torch.empty(*shape.tolist(), device=volume.device)
    step = max(1, _get_chunk_voxels(volume) // int(voxels[0].numel() * factors[0]))
    for start in range(0, len(result), step):
        slab = voxels[start * factors[0] : (start + step) * factors[0]].float()
        slab = slab if window is None else slab.clamp(window[0], window[1])
        for axis, factor in enumerate(factors.tolist()):
            first, *rest = slab.unflatten(axis, (-1, factor)).unbind(axis + 1)
            slab = sum(rest, first)
        torch.div(slab, float(factors.prod()), out=result[start : start + step])
    if window is not None:
        result.sub_(window[0]).div_(window[1] - window[0])
    return result[None], affine @ from_matvec(np.diag(factors.astype(float)), offset + (factors - 1) / 2)


def subsample_labels(labels: Tensor, affine: np.ndarray, spacing: float) -> tuple[Tensor, np.ndarray]:
    """Take every n-th voxel of `labels`, to about `spacing` mm, and return the result with its affine."""
    i, j, k = factors = _compute_downsampling_factors(affine, labels.shape[1:], spacing).tolist()
    return labels[:, ::i, ::j, ::k].contiguous(), affine @ np.diag([*factors, 1])
