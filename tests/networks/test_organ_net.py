import copy
from contextlib import nullcontext

import pytest
import torch

from monai_ext.networks._fast.inference import FusedOrganNet, optimize_for_inference
from monai_ext.networks._fast.training import use_optimized_layers
from monai_ext.networks.decoders import DECODERS, PlainDecoder
from monai_ext.networks.organ_net import OrganNet
from monai_ext.organs import ORGANS, PAPER_ORGANS

PAPER_PARAMETERS = {
    "plain": (5_887_113, 5_887_130, 8_238_650),
    "nested": (6_869_673, 6_869_690, 9_221_210),
    "attention": (6_472_431, 6_472_448, 8_823_968),
}
SMALL_FEATURES = (4, 8, 8, 16)


@pytest.mark.parametrize("decoder", PAPER_PARAMETERS)
@pytest.mark.slow
def test_parameter_counts_match_paper(decoder):
    topologies = [{}, {"heads": ["boundary"]}, {"heads": ["boundary"], "task_decoder": True}]
    networks = [OrganNet(PAPER_ORGANS, decoder=decoder, locator_features=[4, 8], **t) for t in topologies]
    assert tuple(network.count_parameters() for network in networks) == PAPER_PARAMETERS[decoder]


@pytest.mark.parametrize("heads", [[], ["distance"], ["contour"], ["contour", "distance"]])
def test_2d_heads_are_configurable(heads):
    network = OrganNet(
        [f"organ_{n}" for n in range(16)], spatial_dims=2, features=SMALL_FEATURES, heads=heads
    )
    image = torch.rand(2, 1, 32, 48)
    channels = {name: output.shape[1] for name, output in network.forward_heads(image).items()}
    assert channels == {"organs": 17} | {head: {"contour": 2, "distance": 1}[head] for head in heads}
    assert network.eval()(image).shape == (2, 17, 32, 48)


def test_task_decoder_runs_only_in_forward_heads():
    network = OrganNet(ORGANS, features=SMALL_FEATURES, heads=["boundary"], task_decoder=True)
    calls = []
    network.task_decoder.register_forward_hook(lambda *_: calls.append(network.training))
    image = torch.rand(1, 1, 16, 16, 16)
    assert network.train()(image).shape == network.eval()(image).shape == (1, 15, 16, 16, 16)
    assert calls == []
    network.train().forward_heads(image)
    assert calls == [True]


@pytest.mark.parametrize("layers", [nullcontext, use_optimized_layers])
@pytest.mark.parametrize("decoder", PAPER_PARAMETERS)
def test_forward_hooks_fire_on_every_layer(decoder, layers):
    network, uncalled = OrganNet(ORGANS, 3, (16, 16, 32), decoder, ["boundary"], task_decoder=True), set()
    for name, layer in network.named_modules():
        if name and not isinstance(layer, torch.nn.ModuleList | torch.nn.ModuleDict):
            uncalled.add(name)
            layer.register_forward_hook(lambda *_, name=name: uncalled.discard(name))
    with layers(network):
        network.forward_heads(torch.rand(1, 1, 16, 8, 8))
    assert not uncalled


def test_fused_network_disables_dropout(monkeypatch):
    class WithDropout(PlainDecoder):
        def forward(self, skips):
            return torch.nn.functional.dropout(super().forward(skips), training=self.training)

    monkeypatch.setitem(DECODERS, "dropout", WithDropout)
    network, image = OrganNet(ORGANS, 3, (4, 8), "dropout"), torch.rand(1, 1, 8, 8, 8)
    fused = FusedOrganNet(network, torch.float32)
    torch.testing.assert_close(fused(image), network.eval()(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("decoder", PAPER_PARAMETERS)
@pytest.mark.parametrize("features", [SMALL_FEATURES, (16, 16, 32)])
@pytest.mark.parametrize("shape", [(40, 16, 24), (8, 16, 16), (32, 48)])
def test_fused_network_matches_logits(decoder, features, shape):
    torch.manual_seed(0)
    network = OrganNet(ORGANS, len(shape), features, decoder)
    for _ in range(10):  # update the running statistics
        network(3 * torch.rand(2, 1, *shape))
    image = torch.rand(2, 1, *shape)
    torch.testing.assert_close(
        FusedOrganNet(network, torch.float32)(image), network.eval()(image), atol=1e-4, rtol=0
    )


def test_fused_network_preserves_skips_of_custom_decoder(monkeypatch):
    class Residual(PlainDecoder):
        def forward(self, skips):
            return super().forward(skips) + skips[0]

    monkeypatch.setitem(DECODERS, "residual", Residual)
    torch.manual_seed(0)
    network, image = OrganNet(ORGANS, 3, (16, 16), "residual").eval(), torch.rand(1, 1, 16, 8, 8)
    torch.testing.assert_close(
        FusedOrganNet(network, torch.float32)(image), network(image), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("decoder", PAPER_PARAMETERS)
@pytest.mark.parametrize("depth", [40, 36])  # 36 is halved to 9, which is odd
def test_fused_network_matches_logits_in_bfloat16(decoder, depth):
    torch.manual_seed(0)
    network, image = OrganNet(ORGANS, 3, SMALL_FEATURES, decoder), torch.rand(1, 1, depth, 8, 8)
    for _ in range(10):
        network(3 * torch.rand(2, 1, 16, 16, 16))
    expected = network.eval()(image)
    assert (FusedOrganNet(network, torch.bfloat16)(image) - expected).abs().max() < 0.1 * expected.std()


@pytest.mark.parametrize("decoder", PAPER_PARAMETERS)
def test_optimized_layers_match_stock_gradients(decoder):
    torch.manual_seed(0)
    optimized = OrganNet(ORGANS, 3, (16, 16, 32), decoder, heads=["boundary"], task_decoder=True)
    image, gradients = torch.rand(2, 1, 20, 8, 12), []
    stock = copy.deepcopy(optimized).double()
    for network, batch in ((stock, image.double()), (optimized, image)):
        with use_optimized_layers(optimized):
            sum(output.square().mean() for output in network.forward_heads(batch).values()).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))
    assert [type(layer) for layer in optimized.modules()] == [type(layer) for layer in stock.modules()]
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


@pytest.mark.slow
def test_unetpp_saved_activations_fit_8_gb_at_grid_144():
    """Half of a 16 GB GPU. The rest is for gradients, the loss, the cases and cuDNN's workspace."""
    with torch.device("meta"):
        network = OrganNet(ORGANS, decoder="nested", heads=["boundary"], task_decoder=True).bfloat16()
        image, saved = torch.empty(1, 1, 144, 144, 144, dtype=torch.bfloat16), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
        network.forward_heads(image)
    assert 1e9 < sum(tensor.nbytes for tensor in saved.values()) < 8e9


def test_optimize_for_inference_runs_overridden_forward():
    class Negated(OrganNet):
        def forward(self, image):
            return -super().forward(image)

    network, image = Negated(ORGANS, features=(4, 8)), torch.rand(1, 1, 8, 8, 8)
    torch.testing.assert_close(optimize_for_inference(network, torch.float32)(image), network.eval()(image))
