"""The GPU code paths on a simulated GPU. `test_cuda.py` runs them on a real one."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import create_workflow
from torch.utils.data import default_collate

from monai_ext import Segmenter
from monai_ext.datasets.loaders import SampleSpec
from tests.pretend_gpu import pretend_gpu
from tests.runs import TINY, get_config_files, run_config

ON_GPU = {"device": "cuda", "precision": "float32"}


def test_pretend_gpu_enforces_cuda_rules():
    with pretend_gpu() as sync_calls:
        gpu_tensor = torch.ones(2, device="cuda") * 2
        with pytest.raises(RuntimeError, match="same device"):
            gpu_tensor + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            gpu_tensor[1:].numpy()
        assert (gpu_tensor + gpu_tensor.new_tensor([1, 2])).cpu().tolist() == [3, 4]
    assert sync_calls == ["new_tensor", "to"]


@pytest.mark.parametrize("name", ["unetpp_tsol", "attunet_tsd", "unet2d_complementary"])
@pytest.mark.slow
def test_gpu_trained_run_segments_on_the_cpu(name, phantom_dir, tmp_path):
    with pretend_gpu():
        settings = {"dataset_dir": str(phantom_dir), "output_dir": str(tmp_path), **TINY, **ON_GPU}
        assert run_config(name, "train", **settings).trainer.network.card_bytes.is_cuda
        assert not any(tensor.is_cuda for tensor in torch.load(tmp_path / "models" / "model.pt").values())
    (scan,) = (phantom_dir / "imagesTs").iterdir()
    assert Segmenter(tmp_path, device="cpu")(scan).mask.array.shape == nib.load(scan).shape


@pytest.mark.slow
def test_training_iteration_never_synchronizes(phantom_dir):
    with pretend_gpu() as sync_calls:
        settings = {"dataset_dir": str(phantom_dir), **TINY, **ON_GPU}
        workflow = create_workflow(config_file=get_config_files("unet_tsd", "train"), **settings)
        trainer, dataset = workflow.trainer, workflow.train_dataset
        dataset.load()
        assert all(dataset[case]["image"].is_cuda for case in range(len(dataset)))
        sync_calls.clear()
        for seed in range(12):
            trainer._iteration(trainer, default_collate([dataset[SampleSpec(0, seed, progress=0.5)]]))
    assert sync_calls == []


@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.slow
def test_gpu_inference_matches_the_cpu(precision, phantom_run, phantom_dir, tmp_path):
    (scan,) = (phantom_dir / "imagesTs").iterdir()
    with pretend_gpu():
        settings = {"dataset_dir": str(scan), "output_dir": str(tmp_path), "probabilities": True}
        run_config(phantom_run, "inference", device="cuda", precision=precision, **settings)
    cpu = Segmenter(phantom_run, device="cpu", precision="float32")(scan).mask.array
    gpu = np.asarray(nib.load(tmp_path / scan.name).dataobj)
    assert (gpu == cpu)[cpu > 0].mean() > 0.999
