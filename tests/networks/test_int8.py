import copy
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from monai_ext.networks._fast.int8 import Int8OrganNet, can_run_int8, measure_activation_ranges
from monai_ext.networks.organ_net import OrganNet
from monai_ext.networks.weights import load_network, save_weights
from monai_ext.organs import ORGANS

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 CPU")


def build_calibrated_network(decoder="plain"):
    """Return a random network whose activations have the spread of a trained one's."""
    torch.manual_seed(0)
    network = OrganNet(ORGANS, 3, (8, 16, 16), decoder, locator_features=(4, 8))
    images = torch.rand(4, 1, 16, 16, 16)
    for layer in network.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.5, 4)
    network(images)
    ranges = measure_activation_ranges(network.eval(), [images])
    network.card_bytes.copy_(replace(network.metadata, activation_ranges=ranges).to_tensor())
    return network


@pytest.mark.parametrize("decoder", ["plain", "nested", "attention"])
def test_int8_logits_match_stock_layers_at_any_size(decoder):
    network = build_calibrated_network(decoder)
    quantized = Int8OrganNet(network)
    for batch_size, size in ((1, (16, 24, 16)), (3, (12, 16, 20))):
        image = torch.rand(batch_size, 1, *size)
        expected = network(image)
        assert 0 < (quantized(image) - expected).std() < 0.06 * expected.std()


def test_results_do_not_depend_on_earlier_calls():
    first, second = (Int8OrganNet(build_calibrated_network(name)) for name in ("plain", "nested"))
    image = torch.rand(1, 1, 16, 16, 16)
    logits = first(image)
    expected = logits.clone()
    first(torch.rand(1, 1, 16, 16, 32))
    second(image)
    assert torch.equal(logits, expected) and torch.equal(copy.deepcopy(first)(image), expected)


def test_activation_ranges_apply_only_to_the_weights_they_were_measured_with():
    network = build_calibrated_network()
    assert can_run_int8(network)
    with torch.no_grad():
        network.decoder.blocks[0].first.norm.weight.mul_(1.01)
    assert not can_run_int8(network)


def test_training_drops_activation_ranges(tmp_path):
    network = build_calibrated_network()
    save_weights(network, tmp_path / "model.pt")
    loaded = load_network(tmp_path / "model.pt")
    assert loaded.metadata.activation_ranges == network.metadata.activation_ranges
    loaded.record_training(ORGANS, [32, 32, 32], phantoms=False)
    assert loaded.metadata.activation_ranges is None


def test_signals_are_handled_after_networks_are_freed():
    networks, received = [Int8OrganNet(build_calibrated_network()) for _ in range(2)], []
    while networks:
        networks.pop(0)
    previous_handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert received == [signal.SIGINT]


@pytest.mark.slow
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    # It shadows the real package, so nothing is sent if the test fails.
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for module, exit_code in (("openvino", 1), ("monai_ext.networks._fast.openvino_graph", 0)):
        assert (
            subprocess.run([sys.executable, "-c", f"import {module}"], env=environment).returncode
            == exit_code
        )
