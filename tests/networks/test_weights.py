import json
from dataclasses import astuple, replace

import pytest
import torch

from monai_ext.errors import InputError
from monai_ext.networks.metadata import METADATA_BYTES, ModelMetadata
from monai_ext.networks.organ_net import OrganNet
from monai_ext.networks.transfer import transfer_weights
from monai_ext.networks.weights import load_weights, save_weights

SETTINGS = {"organs": ["liver", "spleen", "duodenum"], "features": [4, 8], "locator_features": [4, 8]}


@pytest.fixture
def saved(tmp_path):
    network = OrganNet(**SETTINGS)
    network.record_training(["liver", "spleen"], [32, 32, 32], phantoms=True)
    save_weights(network, tmp_path / "model.pt")
    return network, tmp_path / "model.pt"


def test_weights_round_trip_with_metadata(saved):
    original, path = saved
    network = load_weights(OrganNet(**SETTINGS), path).eval()
    assert (network.metadata.trained_organs, network.metadata.grid) == (["liver", "spleen"], [32, 32, 32])
    assert network.metadata.phantoms
    image = torch.rand(1, 1, 8, 8, 8)
    torch.testing.assert_close(network(image), original.eval()(image), atol=2e-3, rtol=0)


def test_untrained_organ_has_zero_probability(saved):
    network = load_weights(OrganNet(**SETTINGS), saved[1]).eval()
    for module in (network, network.locator):
        assert module(100 * torch.randn(1, 1, 8, 8, 8)).softmax(1)[:, 3].max() == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"organs": ["spleen", "liver", "duodenum"]}, "organs"),
        ({"window": [-1000, 1000]}, "window"),
        ({"grid": 48}, "grid"),
        ({"decoder": "nested"}, "architecture"),
        ({"heads": ["boundary"]}, "architecture"),
        ({"locator_features": [8, 8]}, "do not fit"),
    ],
)
def test_mismatched_weights_are_rejected_even_if_not_strict(saved, change, message):
    with pytest.raises(InputError, match=message):
        OrganNet(**SETTINGS | change).load_state_dict(torch.load(saved[1]), strict=False)


def test_load_weights_distinguishes_invalid_files(saved, tmp_path):
    network, path = saved
    (tmp_path / "truncated.pt").write_bytes(path.read_bytes()[:2000])
    torch.save({"model": network.state_dict()}, tmp_path / "wrapped.pt")
    newer = replace(network.metadata, format_version=99).to_tensor()
    torch.save(network.state_dict() | {"card_bytes": newer}, tmp_path / "newer.pt")
    causes = {
        "none": "needs training",
        "truncated": "not readable",
        "wrapped": "not monai_ext",
        "newer": "Upgrade",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.pt.*{cause}"):
            load_weights(OrganNet(**SETTINGS), tmp_path / f"{name}.pt")


def test_transfer_matches_trained_organs_by_name(saved):
    original, path = saved
    network = OrganNet(["duodenum", "aorta", "liver"], features=[4, 8], heads=["boundary"])
    initial_bias = network.organ_head.bias.clone()
    assert transfer_weights(network, path) > 0.2
    kernel = "encoder.levels.1.0.conv.weight"
    assert torch.equal(network.state_dict()[kernel], original.state_dict()[kernel].half().float())
    assert torch.equal(network.organ_head.bias[[0, 3]], original.organ_head.bias[[0, 1]])
    assert torch.equal(network.organ_head.bias[1:3], initial_bias[1:3])


def test_partial_state_dict_loads_unless_trained_weights_only(saved):
    trained, network = saved[0], OrganNet(**SETTINGS)
    network.load_state_dict(network.state_dict())
    encoder = {name: tensor for name, tensor in trained.state_dict().items() if name.startswith("encoder.")}
    assert "organ_head.bias" in network.load_state_dict(encoder, strict=False).missing_keys
    assert torch.equal(network.encoder.levels[0][0].conv.weight, trained.encoder.levels[0][0].conv.weight)

    bundle_network = OrganNet(**SETTINGS, trained_weights_only=True)
    for state in (encoder, bundle_network.state_dict()):
        with pytest.raises(InputError, match="not monai_ext weights"):
            bundle_network.load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("version", "long_organs"), [(1, ["esophagus"]), (2, ["esophagus", "aorta", "inferior_vena_cava"])]
)
def test_old_formats_use_their_fixed_geometry(version, long_organs):
    fields = {"organs": ["liver"], "window": [0, 1], "architecture": "", "format_version": version}
    metadata = ModelMetadata.from_tensor(
        torch.tensor(list(json.dumps(fields).encode().ljust(METADATA_BYTES)))
    )
    geometry = metadata.geometry
    assert (geometry.localizer_spacing, geometry.long_organs) == (7, long_organs)
    assert (geometry.roi_margin, geometry.min_roi_size) == ([[-14] * 3, [14, 14, 26]], [250, 170, 180])
    assert (geometry.refinement_margin, geometry.min_refinement_size) == ([[-12, -20], [12, 12]], [190, 140])
    assert geometry.refinement_z_margin == [-60, 220] and metadata.working_spacing is None


def test_stored_geometry_is_independent_of_default(saved, monkeypatch):
    trained_with = saved[0].metadata.geometry
    monkeypatch.setattr(
        "monai_ext.networks.metadata.DEFAULT_GEOMETRY", replace(trained_with, localizer_spacing=5.0)
    )
    network = load_weights(OrganNet(**SETTINGS), saved[1])
    assert network.metadata.geometry == trained_with
    network.record_training(["liver"], [32] * 3, False, working_spacing=0, whole_scan=True)
    metadata = network.metadata
    assert (metadata.geometry.localizer_spacing, metadata.working_spacing, metadata.whole_scan) == (
        5,
        0,
        True,
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"format_version": 3},
        {"channels": ["T1"], "spacing": [1.0, 1.0, 2.0], "multi_component": ["b"], "format_version": 4},
    ],
)
def test_metadata_serializer_keeps_stored_field_names(fields):
    geometry = {
        "locator_spacing": 1.0,
        "locator_smoothing": 2.0,
        "box_margin": [[3.0]],
        "smallest_box": [4.0],
        "column_margin": [[5.0]],
        "smallest_column": [6.0],
        "column_reach": [7.0],
        "long_organs": ["a"],
        "thin_organs": ["b"],
    }
    stored = {
        "organs": ["a", "b"],
        "window": [0.0, 1.0],
        "architecture": "3D plain [4]",
        "grid": [32, 32, 48],
        "trained_organs": ["b"],
        "phantoms": False,
        "close_up": True,
        "working_spacing": 1.5,
        "whole_scan": None,
        "geometry": geometry,
        **fields,
    }
    tensor = torch.tensor(list(json.dumps(stored).encode().ljust(8192)), dtype=torch.uint8)
    metadata = ModelMetadata.from_tensor(tensor)
    assert astuple(metadata.geometry) == tuple(geometry.values())
    assert torch.equal(metadata.to_tensor(), tensor)


def test_metadata_rejects_too_many_organs():
    with pytest.raises(InputError, match=r"2000 organs.*8192"):
        OrganNet([f"organ_{index}" for index in range(2000)], features=[4, 8])
