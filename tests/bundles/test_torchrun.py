"""Two gloo ranks on loopback."""

import json
import os
import subprocess
import sys

import pytest
import torch

from monai_ext.errors import InputError
from monai_ext.metrics.files import read_scores
from tests.runs import run_config

# Each process pays for its imports once, and then runs the configs in turn.
SCRIPT = """
import os, sys, torch
from tests.runs import TINY, run_config
data, trained, out = sys.argv[1:]
workflow = run_config("unet_tsd", "train", "multi_gpu_train", dataset_dir=data, **TINY | {"epochs": 2})
torch.save(workflow.trainer.network.state_dict(), f"{out}/rank{os.environ['RANK']}.pt")
for split in ("test", "all"):
    run_config(trained, "evaluate", "multi_gpu_evaluate", split=split, output_dir=f"{out}/{split}")
run_config(trained, "inference", dataset_dir=f"{data}/imagesTr", output_dir=f"{out}/masks")
"""


@pytest.mark.slow
def test_ranks_train_one_model_and_count_each_case_once(phantom_dir, phantom_run, tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    launcher += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    environment = {"PYTHONPATH": str(pytestconfig.rootpath), "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, "script.py", phantom_dir, phantom_run, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True, timeout=600)

    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads((run / "summary.json").read_text())["finished"]
    assert len(list((run / "logs").iterdir())) == 1
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first)

    assert len(read_scores(tmp_path / "test" / "scores.csv")) == 14
    run_config(phantom_run, "evaluate", split="all", output_dir=str(tmp_path / "alone"))
    distributed_rows, single_rows = (read_scores(tmp_path / name / "scores.csv") for name in ("all", "alone"))
    assert [row["case"] for row in distributed_rows] == [row["case"] for row in single_rows]
    assert [row["dice"] for row in distributed_rows] == pytest.approx(
        [row["dice"] for row in single_rows], abs=0.01
    )
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 5


def test_multi_gpu_config_requires_torchrun(phantom_dir):
    with pytest.raises(InputError, match="torchrun"):
        run_config("unet", "train", "multi_gpu_train", dataset_dir=str(phantom_dir))
