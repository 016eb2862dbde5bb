import pytest
import torch

from benchmarks.gpu.candidates import substitute_layers
from benchmarks.gpu.layers import FoldingConvUnit, MatmulUpBlock, upsample_by_matmul
from monai_ext.networks import OrganNet


@pytest.mark.parametrize(("source", "target"), [((3, 4, 5), (6, 8, 10)), ((2, 4), (5, 8))])
def test_upsample_by_matmul_matches_interpolate(source, target):
    features, mode = torch.rand(2, 3, *source), "trilinear" if len(source) == 3 else "bilinear"
    expected = torch.nn.functional.interpolate(features, target, mode=mode)
    torch.testing.assert_close(upsample_by_matmul(features, list(target)), expected)


@pytest.mark.parametrize("subclass", [FoldingConvUnit, MatmulUpBlock])
def test_gpu_layers_match_stock_outputs_and_gradients(subclass):
    torch.manual_seed(0)
    network, image = OrganNet(["liver"], features=[2, 4, 6], decoder="attention"), torch.rand(1, 1, 8, 8, 8)
    network(image)  # Gives the normalization layers nontrivial statistics.

    def compute_output_and_gradients():
        output = network.eval()(image)
        return output, torch.autograd.grad(output.square().mean(), network.parameters())

    expected = compute_output_and_gradients()
    with substitute_layers(network, subclass):
        assert any(isinstance(layer, subclass) for layer in network.modules())
        torch.testing.assert_close(compute_output_and_gradients(), expected)
