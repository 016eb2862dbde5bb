import json

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.zoo.catalog import CATALOG
from tests.runs import run_config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

# Together these three have every kind of layer and head.
FLOAT16_BUNDLES = ["attunet_tsd", "unetpp_tsol", "unet2d_complementary"]
CASES = [*((name, "float16") for name in FLOAT16_BUNDLES), *((name, "auto") for name in CATALOG)]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_bundle_trains_on_cuda_and_segments_as_on_cpu(name, precision, phantom_dir, tmp_path):
    run_dir = tmp_path / "run"
    settings = {"grid": 48, "epochs": 30, "precision": precision}
    workflow = run_config(name, "train", dataset_dir=str(phantom_dir), output_dir=str(run_dir), **settings)
    assert workflow.trainer.state.device.type == "cuda"
    assert json.loads((run_dir / "summary.json").read_text())["best_val_dice"] > 0.4

    (scan,) = (phantom_dir / "imagesTs").iterdir()
    for device, options in (("cuda", {}), ("cpu", {"precision": "float32"})):
        output_dir = str(tmp_path / device)
        run_config(
            run_dir, "inference", dataset_dir=str(scan), output_dir=output_dir, device=device, **options
        )
    gpu, cpu = (np.asarray(nib.load(tmp_path / device / scan.name).dataobj) for device in ("cuda", "cpu"))
    assert (gpu == cpu)[cpu > 0].mean() > 0.995
