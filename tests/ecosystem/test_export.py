"""MONAI's own export commands, on every bundle."""

import numpy as np
import pytest
import torch
from monai.bundle import ckpt_export, onnx_export

from monai_ext import Segmenter
from monai_ext.errors import InputError
from monai_ext.zoo.catalog import CATALOG
from tests.ecosystem.builders import copy_narrow_bundle, write_random_weights
from tests.runs import TINY, run_config

pytestmark = pytest.mark.slow

# Three levels, the fewest with a nested node and an attention gate.
FEATURES = (2, 4, 8)
GRID = 32


@pytest.fixture(scope="module", params=CATALOG)
def export_case(request, tmp_path_factory):
    """Return the export commands' arguments, an input image and the eager network."""
    bundle = copy_narrow_bundle(request.param, tmp_path_factory.mktemp("export") / request.param, FEATURES)
    network = write_random_weights(bundle, GRID)
    arguments = {
        "net_id": "network_def",
        "ckpt_file": str(bundle / "models" / "model.pt"),
        "config_file": str(bundle / "configs" / "inference.json"),
        "meta_file": str(bundle / "configs" / "metadata.json"),
    }
    return arguments, torch.rand(1, 1, *[GRID] * network.spatial_dims), network.requires_grad_(False)


@pytest.fixture
def no_torchscript(monkeypatch):
    """Make TorchScript's entry points fail, as they will once torch has removed them."""

    def fail_test(*args, **kwargs):
        pytest.fail("TorchScript was used")

    for name in ("script", "trace", "load", "save", "freeze"):
        monkeypatch.setattr(torch.jit, name, fail_test)


def test_training_and_segmenting_need_no_torchscript(phantom_dir, tmp_path, no_torchscript):
    run_config("unet_tsd", "train", dataset_dir=str(phantom_dir), output_dir=str(tmp_path / "run"), **TINY)
    assert (tmp_path / "run" / "models" / "model.pt").is_file()
    assert Segmenter()(min((phantom_dir / "imagesTr").iterdir())).mask.array.any()


def test_torchscript_matches_eager_torch(export_case, tmp_path):
    arguments, image, network = export_case
    ckpt_export(filepath=str(tmp_path / "model.ts"), **arguments)
    scripted = torch.jit.load(tmp_path / "model.ts")
    torch.testing.assert_close(scripted(image), network(image))
    low_res_image = torch.rand(1, 1, 32, 32, 40)
    torch.testing.assert_close(scripted.locator(low_res_image), network.locator(low_res_image))


def test_onnx_matches_eager_torch(export_case, tmp_path, no_torchscript):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    arguments, image, network = export_case
    onnx_export(filepath=str(tmp_path / "model.onnx"), input_shape=list(image.shape), **arguments)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    np.testing.assert_allclose(logits, network(image), atol=1e-5, rtol=1e-5)


def test_export_rejects_weights_of_another_architecture(tmp_path):
    write_random_weights(copy_narrow_bundle("unet_tsol", tmp_path / "source"))
    config = copy_narrow_bundle("unet", tmp_path / "target") / "configs" / "inference.json"
    with pytest.raises(InputError, match="trained with architecture"):
        ckpt_export(
            filepath=str(tmp_path / "model.ts"),
            ckpt_file=str(tmp_path / "source" / "models" / "model.pt"),
            config_file=str(config),
        )
    assert not (tmp_path / "model.ts").exists()
