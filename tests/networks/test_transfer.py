"""Transfer of a plain UNet's weights to other architectures."""

import pytest
import torch

from monai_ext.networks.organ_net import OrganNet
from monai_ext.networks.transfer import transfer_weights
from monai_ext.networks.weights import load_weights, save_weights

ORGANS, FEATURES = ["liver", "spleen"], (4, 8, 12, 16)


@pytest.fixture
def source(tmp_path):
    """A TSD network with positive encoder features, on which ELU is the identity, and its weights file."""
    torch.manual_seed(0)
    network = OrganNet(ORGANS, features=FEATURES, heads=["boundary"], task_decoder=True)
    for level in network.encoder.levels:
        torch.nn.init.constant_(level[1].norm.bias, 3.0)
    network.record_training(ORGANS, [32] * 3, phantoms=False)
    save_weights(network, tmp_path / "model.pt")
    return load_weights(network, tmp_path / "model.pt").eval(), tmp_path / "model.pt"


@pytest.mark.parametrize("decoder", ["plain", "nested", "attention"])
def test_transfer_preserves_logits_for_each_decoder(source, decoder):
    network, image = OrganNet(ORGANS, features=FEATURES, decoder=decoder).eval(), torch.rand(1, 1, 16, 16, 16)
    transfer_weights(network, source[1])
    torch.testing.assert_close(network(image), source[0](image), atol=1e-4, rtol=0)


def test_transfer_to_2d_matches_stack_of_identical_slices(source):
    network, image = OrganNet(ORGANS, 2, FEATURES).eval(), torch.rand(1, 1, 16, 16)
    transfer_weights(network, source[1])
    stack = image[..., None].expand(-1, -1, -1, -1, 128)  # the center's receptive field excludes the padding
    torch.testing.assert_close(network(image), source[0](stack)[..., 64], atol=1e-4, rtol=0)


@pytest.mark.parametrize("task_decoder", [True, False])
def test_transfer_keeps_head_only_on_same_decoder(source, task_decoder):
    network = OrganNet(ORGANS, features=FEATURES, heads=["boundary"], task_decoder=task_decoder)
    transfer_weights(network, source[1])
    assert torch.equal(network.heads["boundary"].weight, source[0].heads["boundary"].weight * task_decoder)
