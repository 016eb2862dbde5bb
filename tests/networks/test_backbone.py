import pytest
import torch
from monai.networks import nets
from torch import nn

from monai_ext.errors import InputError
from monai_ext.networks import BackboneNet
from monai_ext.networks._fast.training import BackboneConv3d, use_optimized_layers
from monai_ext.networks.weights import read_weights, save_weights

ORGANS = ["liver", "spleen"]
# In 2D, which is much cheaper and runs the same code.
BACKBONES = {
    "SegResNet": lambda: nets.SegResNet(2, out_channels=3),
    "SegResNetDS": lambda: nets.SegResNetDS(2, init_filters=4, out_channels=3, dsdepth=2),
    "UNet": lambda: nets.UNet(2, 1, 3, (4, 8, 8), (2, 2), num_res_units=2),
    "BasicUNetPlusPlus": lambda: nets.BasicUNetPlusPlus(2, 1, 3, (4,) * 6),
    "AttentionUnet": lambda: nets.AttentionUnet(2, 1, 3, (4, 4, 4), (2, 2)),
    "DynUNet": lambda: nets.DynUNet(2, 1, 3, [3] * 6, [1] + [2] * 5, [2] * 5, [4] * 6, deep_supervision=True),
    "SwinUNETR": lambda: nets.SwinUNETR(1, 3, feature_size=12, depths=(1, 1, 1, 1), spatial_dims=2),
    "UNETR": lambda: nets.UNETR(1, 3, 32, 2, hidden_size=12, mlp_dim=8, num_heads=2, spatial_dims=2),
}


@pytest.mark.parametrize("task_decoder", [False, True])
@pytest.mark.parametrize("name", BACKBONES)
def test_heads_train_the_backbone_at_any_crop_size(name, task_decoder):
    if name.endswith("UNETR"):
        pytest.importorskip("einops")
    heads = ["boundary", "contour", "distance"]
    input_size = 32 if name in ("UNETR", "AttentionUnet") else None
    network = BackboneNet(BACKBONES[name](), ORGANS, 2, heads, task_decoder, input_size=input_size)
    image = torch.rand(2, 1, 48, 32)
    outputs = network.forward_heads(image)
    channels = {"organs": 3, "boundary": 1, "contour": 2, "distance": 1}
    assert {head: out.shape for head, out in outputs.items()} == {
        head: (2, count, 48, 32) for head, count in channels.items()
    }
    outputs["boundary"].square().mean().backward()
    assert any(p.grad is not None and p.grad.any() for p in network.backbone.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in network.modules())
    torch.testing.assert_close(network.eval()(image), network.forward_heads(image)["organs"])


def test_task_decoder_reads_segresnets_encoder_and_leaves_its_logits():
    backbone, image = BACKBONES["SegResNet"](), torch.rand(1, 1, 32, 32)
    network, received = BackboneNet(backbone, ORGANS, 2, ["boundary"], task_decoder=True), []
    network.task_decoder.register_forward_pre_hook(lambda _, inputs: received.extend(inputs[0]))
    assert torch.equal(network.forward_heads(image)["organs"], backbone(image))
    torch.testing.assert_close(received, backbone.encode(image)[1])
    assert network.output_layer == "conv_final.2.conv"


def test_skip_layers_may_name_an_encoder_that_returns_a_list():
    network = BackboneNet(BACKBONES["SegResNetDS"](), ORGANS, 2, ["boundary"], True, skip_layers="encoder")
    assert [block.second.conv.out_channels for block in network.task_decoder.blocks] == [16, 8, 4]


def test_untrained_organ_has_zero_probability_also_in_torchscript():
    network, image = BackboneNet(BACKBONES["SegResNet"](), ORGANS, 2).eval(), torch.rand(1, 1, 32, 32)
    network.record_training(["spleen"], [32, 32], phantoms=False)
    probabilities = torch.jit.script(network)(image).softmax(1)
    assert not probabilities[:, 1].any()
    torch.testing.assert_close(probabilities[:, [0, 2]], network.backbone(image)[:, [0, 2]].softmax(1))


@pytest.mark.parametrize(
    ("backbone", "arguments", "message"),
    [
        (nn.Conv2d(1, 5, 1), {}, "has 5 output channels.* need 3"),
        (nn.Conv2d(4, 3, 1), {}, "takes 4 input channels, but the images have 1"),
        (nn.Conv3d(1, 3, 1), {}, "is 3D, but this bundle is 2D"),
        (nn.Conv2d(1, 3, 3), {}, "does not map an image"),
        (nn.Conv2d(1, 3, 1), {"heads": ["boundary"], "task_decoder": True}, "needs two or more skips"),
        (nn.Conv2d(1, 3, 1), {"skip_layers": ["encoder"]}, "no layer named 'encoder'"),
    ],
)
def test_unusable_backbone_raises_input_error(backbone, arguments, message):
    with pytest.raises(InputError, match=message):
        BackboneNet(backbone, ORGANS, 2, **arguments)


def test_save_weights_keeps_integer_buffers_exact(tmp_path):
    backbone = nn.Conv2d(1, 3, 1)
    backbone.register_buffer("position_index", torch.tensor([[2049]]))  # float16 has no 2049
    save_weights(BackboneNet(backbone, ORGANS, 2), tmp_path / "model.pt")
    assert read_weights(tmp_path / "model.pt")["backbone.position_index"].item() == 2049


def test_optimized_convolution_matches_a_backbones_own():
    layer, features = nn.Conv3d(8, 4, 3, padding=1, bias=False), torch.rand(1, 8, 9, 6, 5)
    expected = layer(features)
    with use_optimized_layers(layer):
        assert type(layer) is BackboneConv3d
        actual = layer(features)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_stride=True)
    gradients = [torch.autograd.grad(output.square().sum(), layer.weight)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)
