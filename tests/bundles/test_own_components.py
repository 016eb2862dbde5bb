"""An overlay brings its own network, loss, optimizer or transforms, and the rest of the pipeline works."""

import json
import shutil

import pytest
import torch
from ignite.engine import Events

from monai_ext.bundle.components import BACKBONE_NET
from monai_ext.errors import InputError, plain_input_errors
from monai_ext.networks.weights import load_network, read_weights
from monai_ext.workflows.launcher import load_workflow
from monai_ext.workflows.segment import Segmenter
from monai_ext.zoo.catalog import find_bundle
from tests.runs import TINY, get_config_files

pytestmark = pytest.mark.slow

SMALL = TINY | {"network_def#locator_features": [2, 2], "locator_interval": 4, "close_up": False}
SCRIPT = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self, width, class_count):
        layers = [nn.Conv3d(1, width, 3, padding=1), nn.Dropout(0.2), nn.Conv3d(width, class_count, 1)]
        super().__init__(*layers)
"""
OVERLAY = {
    "width": 3,
    "network_def": {
        "_target_": "scripts.mine.Network",
        "width": "@width",
        "class_count": "$len(@organs) + 1",
    },
    "network_def#locator_features": [2, 2],
    "loss": {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True},
    "optimizer": {"_target_": "torch.optim.AdamW", "params": "$@network.parameters()", "weight_decay": 5},
    "input_transforms": [{"_target_": "NormalizeIntensityd", "keys": "image"}],
    "before_crop": [{"_target_": "RandShiftIntensityd", "keys": "image", "offsets": 0.1, "prob": 1}],
    "after_crop": [
        {
            "_target_": "RandRotated",
            "keys": ["image", "label"],
            "range_z": 0.1,
            "mode": ["bilinear", "nearest"],
        }
    ],
    "epochs": 2,
}


def load_config(bundle, **settings):
    small = {key: value for key, value in SMALL.items() if key not in settings and "#" not in key}
    locator = {} if "network_def" in settings else {"network_def#locator_features": [2, 2]}
    return load_workflow(get_config_files(bundle, "train"), small | locator | settings, bundle_logging=False)


@pytest.fixture(scope="module")
def own_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("own") / "bundle"
    shutil.copytree(find_bundle("unet_tsol"), directory, ignore=shutil.ignore_patterns("models"))
    (directory / "scripts").mkdir(exist_ok=True)
    (directory / "scripts" / "mine.py").write_text(SCRIPT)
    return directory


@pytest.fixture(scope="module")
def own_run(own_bundle, phantom_dir):
    workflow = load_config(
        own_bundle, dataset_dir=str(phantom_dir), output_dir=str(own_bundle.parent / "run"), **OVERLAY
    )
    workflow.run()
    return own_bundle.parent / "run"


def test_stock_loss_keeps_auxiliary_terms(own_run):
    assert {"loss_organs", "loss_boundary", "loss_locator"} <= set(
        (own_run / "history.csv").read_text().splitlines()[0].split(",")
    )
    config = json.loads((own_run / "configs" / "train.json").read_text())
    assert config["loss"]["organ_loss"] == OVERLAY["loss"]
    assert config["loss"]["head_weights"] == {"boundary": "@boundary_weight"}
    assert config["network_def"]["_target_"] == BACKBONE_NET


def test_resumed_run_with_dropout_equals_uninterrupted_run(own_run, own_bundle, phantom_dir, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    settings = OVERLAY | {"dataset_dir": str(phantom_dir), "output_dir": str(tmp_path / "run")}
    workflow = load_config(own_bundle, **settings)
    workflow.parser.get_parsed_content("train#trainer").add_event_handler(
        Events.EPOCH_STARTED(once=2), interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        workflow.run()
    assert (tmp_path / "run" / "checkpoint.pt").exists()
    load_config(own_bundle, **settings).run()
    actual, expected = (read_weights(run / "models" / "model.pt") for run in (tmp_path / "run", own_run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_run_applies_input_transforms_in_inference(own_run):
    network, image = load_network(own_run / "models" / "model.pt"), torch.rand(1, 1, 32, 32, 32)
    assert network.metadata.architecture == "3D NormalizeIntensityd > Network +boundary"
    torch.testing.assert_close(network(image), network(3 * image + 2), atol=1e-3, rtol=0)


def test_run_segments_and_fine_tunes(own_run, phantom_dir):
    assert Segmenter(own_run)(next(phantom_dir.glob("images*/*"))).mask.array.ndim == 3
    parser = load_config(
        own_run, initial_weights=str(own_run), dataset_dir=str(phantom_dir), **OVERLAY
    ).parser
    expected = read_weights(own_run / "models" / "model.pt")["backbone.0.weight"].float()
    assert parser.get_parsed_content("fine_tune")
    assert torch.equal(parser.get_parsed_content("network").backbone[0].weight, expected)


def test_weights_without_their_run_raise_input_error(own_run, tmp_path):
    with pytest.raises(InputError, match="need their run's config"):
        load_network(shutil.copyfile(own_run / "models" / "model.pt", tmp_path / "model.pt"))


def test_seed_determines_the_backbones_initialization(phantom_dir):
    definition = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 15, "kernel_size": 1}
    settings = {"network_def": definition, "dataset_dir": str(phantom_dir)}
    first, same, other = (
        load_config("unet", seed=seed, **settings).parser.get_parsed_content("network").backbone.weight
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, same) and not torch.equal(first, other)


def test_stock_weight_decay_leaves_untrained_organs_suppressed(phantom_dir, tmp_path):
    settings = {key: OVERLAY[key] for key in ("optimizer", "loss")} | {"organs": ["liver", "trachea"]}
    load_config("unet", dataset_dir=str(phantom_dir), output_dir=str(tmp_path), **settings).run()
    assert read_weights(tmp_path / "models" / "model.pt")["organ_head.bias"][2] == -10_000


NORMALIZE = {"_target_": "NormalizeIntensityd", "keys": "image"}
FLIP = {"_target_": "RandFlipd", "keys": ["image", "label"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network_def": {"_target_": "SegResNet"}}, "has 2 output channels.* need 15"),
        ({"network_def": {"_target_": "mine.Missing"}}, "Cannot import 'mine.Missing'"),
        ({"loss": {"_target_": "DiceLoss"}}, 'needs "softmax": true'),
        ({"train#preprocessing#transforms#1": NORMALIZE}, "cannot follow the reader.* input_transforms"),
        ({"after_crop": [NORMALIZE]}, "is not random.* input_transforms"),
        ({"before_crop": [FLIP]}, "would undo RandFlipd.* after_crop"),
        ({"input_transforms": [FLIP]}, "also run in inference.* after_crop"),
    ],
)
def test_unusable_component_raises_one_message(settings, message, phantom_dir):
    with pytest.raises(InputError, match=message), plain_input_errors():
        load_config("unet", dataset_dir=str(phantom_dir), **settings).parser.get_parsed_content(
            "train#trainer"
        )
