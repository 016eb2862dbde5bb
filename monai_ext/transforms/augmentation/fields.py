"""Smoothing and random fields on (i, j, k) volumes, for intensity augmentation."""

import torch
from numpy.random import RandomState
from torch import Tensor

from monai_ext.transforms.resample import interpolate_linear

# The few slices of a 2D sample are not adjacent, so an axis shorter than this is never filtered.
MIN_FILTER_SIZE = 32


def add_curvature_(volume: Tensor, axis: int, weight: float) -> None:
    """Add `weight` times the second difference along `axis`, in place. Positive blurs, negative sharpens."""
    if (size := volume.shape[axis]) >= MIN_FILTER_SIZE:
        volume.narrow(axis, 1, size - 2).add_(volume.diff(n=2, dim=axis), alpha=weight)


def smooth_volume(volume: Tensor) -> Tensor:
    """Return a float32 copy that is filtered with the kernel (1, 2, 1) / 4 along each axis."""
    volume = volume.to(torch.float32, copy=True)
    for axis in range(volume.dim()):
        add_curvature_(volume, axis, 0.25)
    return volume


def sample_white_noise(like: Tensor, shape: tuple[int, ...], rng: RandomState) -> Tensor:
    """Sample standard normal values on the device of `like`, seeded from `rng`."""
    generator = torch.Generator(like.device).manual_seed(rng.randint(2**31))
    return torch.randn(shape, generator=generator, device=like.device)


def sample_smooth_field(like: Tensor, control_count: int, std: float, rng: RandomState) -> Tensor:
    """Interpolate `control_count` normal values per axis to the shape of `like`."""
    controls = sample_white_noise(like, (1, 1, *[control_count] * 3), rng) * std
    return interpolate_linear(controls, list(like.shape))[0, 0]
