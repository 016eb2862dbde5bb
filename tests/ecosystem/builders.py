"""Small bundles with random weights, for tests that need no training."""

import json

import torch
from monai.bundle import ConfigParser

from monai_ext.cli.main import main
from monai_ext.networks.weights import load_weights, save_weights
from monai_ext.organs import ORGANS


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_narrow_bundle(name, directory, features=(4, 8), grid=32):
    """Copy a bundle without its weights, and set its `features` and `grid`."""
    assert main(["copy", name, str(directory)]) == 0
    (directory / "models" / "model.pt").unlink(missing_ok=True)
    edit_json(directory / "configs" / "inference.json", features=features)
    edit_json(directory / "configs" / "train.json", features=features, grid=grid)
    return directory


def build_network(bundle):
    parser = ConfigParser()
    parser.read_config(bundle / "configs" / "inference.json")
    return parser.get_parsed_content("network_def")


def write_random_weights(bundle, grid=32):
    """Return the network in eval mode. Its batch-norm statistics are random, so an export must keep them."""
    torch.manual_seed(0)
    network = build_network(bundle)
    for name, buffer in network.named_buffers():
        if "running_" in name:
            buffer.uniform_(0.2, 1)
    network.record_training(ORGANS[:-1], [grid] * network.spatial_dims, phantoms=False)
    save_weights(network, bundle / "models" / "model.pt")
    return load_weights(network, bundle / "models" / "model.pt").eval()
