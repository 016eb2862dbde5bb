"""The optimized convolutions, against torch's convolution in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv3d, elu, interpolate

from monai_ext.networks._fast import convolution, winograd
from monai_ext.networks._fast.inference import InPlaceConvUnit
from monai_ext.networks._fast.training import OptimizedConv3d


def assert_matches_torch(output, volumes, weight, bias):
    upsampled = [interpolate(volume.double(), volumes[0].shape[2:], mode="trilinear") for volume in volumes]
    reference = conv3d(torch.cat(upsampled, dim=1), weight.double(), bias.double(), padding=1)
    grad_output, leaves = torch.randn(output.shape), [*volumes, weight, bias]
    actual_values = [output, *torch.autograd.grad(output, leaves, grad_output)]
    expected_values = [reference.float(), *torch.autograd.grad(reference, leaves, grad_output.double())]
    for actual, expected in zip(actual_values, expected_values, strict=True):
        torch.testing.assert_close(actual, expected, atol=5e-5 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("batch", "in_channels", "out_channels", "depth"),
    [(1, 1, 16, 5), (2, 48, 16, 4), (2, 8, 8, 1), (1, 16, 16, 12), (2, 16, 32, 7), (1, 32, 1, 17)],
)
def test_optimized_conv_matches_torch_values_and_gradients(batch, in_channels, out_channels, depth):
    torch.manual_seed(0)
    conv, image = (
        OptimizedConv3d(in_channels, out_channels, 3, padding=1),
        torch.randn(batch, in_channels, depth, 6, 7, requires_grad=True),
    )
    assert_matches_torch(conv(image), [image], conv.weight, conv.bias)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_optimized_conv_weight_gradient_in_bfloat16(depth):
    torch.manual_seed(0)
    conv, image = OptimizedConv3d(16, 32, 3, padding=1), torch.randn(1, depth, 4, 4, 16).movedim(-1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(image)
    reference = conv3d(image.double(), conv.weight.double(), conv.bias.double(), padding=1)
    actual, expected = (
        torch.autograd.grad(result.square().sum(), conv.weight)[0] for result in (output, reference)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("seed", range(20))
def test_optimized_conv_includes_upsampling_and_concatenation(seed, monkeypatch):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(winograd, "TILE_BATCH_VOXELS", int(rng.choice([1, 60, 10_000])))
    monkeypatch.setattr(convolution, "CHUNK_PRODUCTS", int(rng.choice([1, 1, 10**6])))
    batch, size = rng.integers(1, 4), rng.integers(2, (27, 8, 8))
    sizes = [size] * rng.integers(1, 4) + [size // 2]
    volumes = [torch.randn(batch, rng.integers(1, 20), *shape, requires_grad=True) for shape in sizes]
    conv = OptimizedConv3d(sum(volume.shape[1] for volume in volumes), rng.integers(1, 20), 3, padding=1)
    assert_matches_torch(conv(tuple(volumes)), volumes, conv.weight, conv.bias)


@pytest.mark.parametrize("low_res", [(1, 1, 1), (2, 2, 2), (2, 3, 2), (4, 2, 3), (9, 6, 6)])
def test_fused_upsampling_gradients_in_bfloat16(low_res, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(convolution, "CHUNK_PRODUCTS", 1)
    shapes = [(1, *(2 * size for size in low_res), 16), (1, *low_res, 32)]
    volumes = [torch.randn(shape).bfloat16().movedim(-1, 1).requires_grad_() for shape in shapes]
    conv = OptimizedConv3d(48, 16, 3, padding=1)
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(tuple(volumes))
    upsampled = torch.cat(
        [interpolate(volume.double(), output.shape[2:], mode="trilinear") for volume in volumes], dim=1
    )
    reference = conv3d(upsampled, conv.weight.double(), conv.bias.double(), padding=1)
    actual_values, expected_values = (
        torch.autograd.grad(result.square().sum(), [*volumes, conv.weight]) for result in (output, reference)
    )
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert (actual - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("channels", [5, 16])  # by slabs, and by Winograd's method
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_in_place_unit_matches_torch_and_overwrites_only_on_request(seed, channels, monkeypatch):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(winograd, "TILE_BATCH_VOXELS", int(rng.choice([1, 60, 10_000])))
    monkeypatch.setattr(convolution, "MIN_SLAB_VALUES", 1)
    monkeypatch.setattr(convolution, "CHUNK_PRODUCTS", 1)
    batch, size, overwrite = rng.integers(1, 4), rng.integers(2, (27, 8, 8)), seed % 3 > 0
    volumes = [torch.randn(batch, *shape, channels).movedim(-1, 1) for shape in (size, size, size // 2)]
    conv = torch.nn.Conv3d(3 * channels, channels, 3, padding=1)
    expected = elu(conv(torch.cat([interpolate(p, size.tolist(), mode="trilinear") for p in volumes], dim=1)))
    before = volumes[0].clone()
    actual = InPlaceConvUnit(conv, torch.float32, overwrite)(*volumes[:-1], low_res=volumes[-1])
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
    assert torch.equal(volumes[0], actual if overwrite else before)
