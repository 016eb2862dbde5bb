"""The overlays and commands of docs/tutorial-own-network.md, at a small size."""

import re
import shlex
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser

from monai_ext.cli.main import main
from monai_ext.networks.weights import load_network, read_weights
from monai_ext.study.executors import LocalExecutor
from tests.report.builders import read_table

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial-own-network.md"
SMALL_STUDY = (
    "--grid 32 --epochs 1 --close_up false --locator_interval 4 --network_def#locator_features [2,2]"
)


@pytest.mark.slow
def test_tutorial_reports_segresnet_with_and_without_boundary_task(phantom_dir, tmp_path, monkeypatch):
    def run_in_process(self, jobs, log_dir, on_submit, on_finish):
        for job in jobs:
            on_finish(job, log_dir, job())

    monkeypatch.setattr(LocalExecutor, "run", run_in_process)
    monkeypatch.chdir(tmp_path)
    text = TUTORIAL.read_text(encoding="utf-8")
    for name, overlay in re.findall(r"as `(\w+\.json)`.*?```json\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(overlay)
    placeholders = {"DATA": str(phantom_dir), "SCAN": str(min(phantom_dir.glob("images*/*")))}
    for command in re.findall(r"^python -m monai_ext (.*)", text, re.MULTILINE):
        argv = [placeholders.get(argument, argument) for argument in shlex.split(command)]
        assert main(argv + (SMALL_STUDY.split() if argv[0] == "study" else [])) == 0, command

    variants = [row["Variant"] for row in read_table(tmp_path / "my_study/report/overall.csv")]
    assert variants == ["unet+segresnet", "unet+segresnet+boundary"]
    assert Path("mask.nii.gz").is_file() and Path("ensemble.nii.gz").is_file()
    run_dirs = [tmp_path / f"my_study/runs/{variant}_seed0" for variant in variants]
    networks = [load_network(run_dir / "models/model.pt") for run_dir in run_dirs]
    architectures = [network.metadata.architecture for network in networks]
    assert architectures == ["3D SegResNet", "3D SegResNet +boundary +decoder"]

    # MONAI Label builds `network_def` without `initialize`, copies it, and loads the weights itself.
    parser = ConfigParser(ConfigParser.load_config_file(run_dirs[1] / "configs/inference.json"))
    served = deepcopy(parser.get_parsed_content("network_def"))
    served.load_state_dict(read_weights(run_dirs[1] / "models/model.pt"), strict=False)
    image = torch.rand(1, 1, 32, 32, 32)
    assert torch.equal(served.eval()(image), networks[1](image))
