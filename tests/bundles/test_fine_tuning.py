"""The defaults that depend on the initial weights, the number of scans and the device."""

import json

import pytest
from monai.bundle import create_workflow

from monai_ext import __version__
from monai_ext.bundle import can_fine_tune
from monai_ext.errors import InputError, plain_input_errors
from monai_ext.networks import OrganNet
from monai_ext.organs import ORGANS
from tests.runs import get_config_files

SETTING_IDS = ("epochs", "grid", "close_up", "learning_rate", "head_rate_factor", "freeze_norms_from")


def resolve_settings(scans, bundle="unet_tsd", overlays=(), **overrides):
    settings = {"initial_weights": bundle, "train#dataset#data": [{}] * scans} | overrides
    with plain_input_errors():
        parser = create_workflow(config_file=get_config_files(bundle, "train", *overlays), **settings).parser
        return [parser.get_parsed_content(name) for name in SETTING_IDS]


@pytest.mark.slow
def test_fine_tuning_defaults_follow_weights_and_scan_count():
    assert resolve_settings(2) == [100, [128, 96, 96], True, 0.0004, 25, 0]
    assert resolve_settings(20) == [26, [128, 96, 96], True, 0.001, 10, 0]
    assert resolve_settings(2, "unet2d_complementary")[:2] == [100, [128, 96]]


@pytest.mark.slow
def test_overrides_win_even_if_equal_to_from_scratch_defaults():
    overrides = dict(zip(SETTING_IDS, [300, 144, "false", 0.005, 1, "null"], strict=True))
    assert resolve_settings(2, **overrides) == [300, 144, False, 0.005, 1, None]
    assert resolve_settings(2, overlays=["paper"]) == [300, 144, False, 0.001, 1, None]


@pytest.mark.slow
def test_fine_tune_can_be_disabled_and_needs_weights():
    assert resolve_settings(2, fine_tune="false") == resolve_settings(2, initial_weights=None)
    assert resolve_settings(2, initial_weights=None, device="cuda")[:4] == [300, [144, 144, 144], True, 0.005]
    with pytest.raises(InputError, match="nothing to fine-tune"):
        resolve_settings(2, initial_weights=None, fine_tune=True)


@pytest.mark.slow
def test_default_grid_depends_on_device_unless_resuming(tmp_path):
    def resolve_grid(device, started_with=None):
        if started_with:
            (tmp_path / "run.json").write_text(
                json.dumps({"version": __version__, "identity": {"grid": started_with}})
            )
        return resolve_settings(2, initial_weights=None, device=device, output_dir=str(tmp_path))[1]

    small, large = [128, 96, 96], [144, 144, 144]
    assert (resolve_grid("cpu"), resolve_grid("cuda:1")) == (small, large)
    assert (resolve_grid("cpu", started_with=large), resolve_grid("cuda", started_with=small)) == (
        large,
        small,
    )
    assert resolve_grid("cpu", started_with=[64, 64, 64]) == small


@pytest.mark.parametrize(
    ("weights", "network", "expected"),
    [
        ("unet", {"heads": ["boundary"], "task_decoder": True}, True),
        ("unet", {"decoder": "nested"}, True),
        ("unet", {"decoder": "attention"}, True),
        ("unetpp", {}, False),
        ("unet", {"spatial_dims": 2}, False),
        ("unet", {"window": [-1000, 1000]}, False),
        ("unet", {"features": [16, 32, 48]}, False),
    ],
)
def test_can_fine_tune_requires_matching_weights(weights, network, expected):
    assert can_fine_tune(weights, OrganNet(ORGANS, **network)) is expected


@pytest.mark.slow
def test_fine_tune_overlay_can_be_given_and_adjusted():
    assert resolve_settings(2, overlays=["fine_tune"]) == resolve_settings(2)
    assert resolve_settings(2, **{"fine_tuning#learning_rate": 0.002})[3:5] == [0.002, 5]


def test_phantom_defaults_revert_when_dataset_is_set(phantom_dir):
    workflow = create_workflow(config_file=get_config_files("unet", "train"))
    assert workflow.parser.get_parsed_content("epochs") == 25
    workflow.dataset_dir = str(phantom_dir)
    workflow.initialize()
    assert workflow.parser.get_parsed_content("epochs") == 300
