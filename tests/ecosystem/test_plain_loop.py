"""The network, its targets and its loss without a bundle."""

import runpy
from pathlib import Path

import pytest
import torch
from monai.losses import DiceCELoss
from monai.utils import set_determinism

from monai_ext.networks import OrganNet
from monai_ext.transforms import AddTargetsd


@pytest.mark.slow
def test_plain_loop_example_learns_its_task(capsys):
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "plain_loop.py"))
    finally:
        set_determinism(None)
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


def test_stock_loss_trains_only_organ_head_path():
    network = OrganNet(["lesion"], 2, (4, 8), heads=["contour"], task_decoder=True, in_channels=3)
    labels = torch.ones(2, 1, 8, 8)
    DiceCELoss(to_onehot_y=True, softmax=True)(network(torch.rand(2, 3, 8, 8)), labels).backward()
    modules_with_gradients = {
        name.split(".")[0] for name, parameter in network.named_parameters() if parameter.grad is not None
    }
    assert modules_with_gradients == {"encoder", "decoder", "organ_head"}


def test_add_targets_accepts_2d_float_labels():
    label = torch.zeros(1, 7, 7)
    label[:, 2:5, 2:5] = 1
    targets = AddTargetsd("seg", ["contour", "distance"], spatial_dims=2)({"seg": label})
    assert targets["contour"].sum() == 8
    assert targets["distance"][0, 3].tolist() == [0, 0, 0.5, 1, 0.5, 0, 0]
