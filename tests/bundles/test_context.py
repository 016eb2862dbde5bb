"""A config finds its context once, and does not change the calling process."""

import os
import sys
import threading
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from monai.bundle import ConfigParser, ConfigWorkflow

from monai_ext.distributed import init_process_group
from monai_ext.errors import InputError, plain_input_errors
from monai_ext.workflows import segment_files
from monai_ext.zoo.catalog import find_bundle
from tests.runs import TINY, get_config_files, run_config


def get_postprocessing_names(parser):
    return [type(step).__name__ for step in parser.get_parsed_content("postprocessing").transforms]


def test_workflow_parser_keeps_its_context_after_a_change():
    workflow = ConfigWorkflow(get_config_files("unet", "inference"), workflow_type="inference")
    workflow.initialize()
    assert workflow.parser.get_parsed_content("network").metadata.trained_organs
    workflow.parser["clean_up"] = False
    model = workflow.parser.get_parsed_content("model_info")
    assert model.weights == find_bundle("unet") / "models/model.pt"
    assert model.identity["settings"]["clean_up"] is False


def test_bare_parser_requires_bundle_root():
    parser = ConfigParser()
    parser.read_config(get_config_files("unet", "inference"))
    with pytest.raises(InputError, match="Set bundle_root"), plain_input_errors():
        parser.get_parsed_content("weights")


def test_importing_monai_label_does_not_change_the_pipeline(monkeypatch):
    monkeypatch.setitem(sys.modules, "monailabel.tasks", ModuleType("monailabel.tasks"))
    monkeypatch.setenv("MONAI_LABEL_APP_DIR", "app")
    workflow = ConfigWorkflow(get_config_files("unet", "inference"), workflow_type="inference")
    workflow.initialize()
    assert "PlainMaskd" not in get_postprocessing_names(workflow.parser)


@pytest.mark.slow
def test_training_restores_process_state(phantom_dir, tmp_path):
    def get_process_state():
        cudnn = torch.backends.cudnn
        hooks = (sys.excepthook, threading.excepthook)
        return hooks, cudnn.benchmark, cudnn.deterministic, torch.get_num_threads(), dict(os.environ)

    torch.optim.Adam([torch.zeros(1)])  # The first optimizer makes torch set TORCHINDUCTOR_CACHE_DIR.
    before = get_process_state()
    run_config("unet", "train", dataset_dir=str(phantom_dir), output_dir=str(tmp_path / "run"), **TINY)
    assert get_process_state() == before


@pytest.mark.slow
def test_segment_files_keeps_the_callers_process_group(phantom_run, phantom_dir, tmp_path, request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    segment_files(phantom_dir / "imagesTs", tmp_path, phantom_run)
    assert dist.is_initialized() and len(list(tmp_path.glob("*.nii.gz"))) == 1


@pytest.mark.parametrize(("device", "expected_index"), [("cuda", 3), ("cuda:1", 1)])
def test_init_process_group_selects_the_local_ranks_gpu(device, expected_index, monkeypatch):
    selected = []
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout: selected.append(backend))
    init_process_group(device)
    assert selected == [expected_index, "nccl"]
