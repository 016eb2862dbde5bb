"""`python -m monai.bundle run` takes paths verbatim, and ends with one message on an error."""

import resource
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from monai_ext.bundle.context import parse_path_arguments
from tests.runs import TINY, get_config_files, run_config


def start_training(phantom_dir, working_dir, output_dir, **options):
    command = [
        sys.executable,
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        *get_config_files("unet", "train"),
    ]
    command += ["--dataset_dir", str(phantom_dir), "--output_dir", output_dir]
    command += [f"--{key}={value}" for key, value in (TINY | {"epochs": 300}).items()]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=working_dir, text=True, **streams, **options)


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume(phantom_dir, tmp_path):
    def restore_default_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_training(phantom_dir, tmp_path, "run#2", preexec_fn=restore_default_sigint) as process:
        while process.poll() is None and not list(tmp_path.glob("*/checkpoint.pt")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode and "Traceback" not in stderr
    assert f"repeat the command with --output_dir '{tmp_path / 'run#2'}'" in stderr


@pytest.mark.slow
def test_disk_error_says_how_to_resume(phantom_dir, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with start_training(phantom_dir, tmp_path, "2024_01", preexec_fn=limit_file_size) as process:
        stderr = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in stderr
    assert (
        "File too large" in stderr
        and f"repeat the command with --output_dir {tmp_path / '2024_01'}" in stderr
    )


def test_parse_path_arguments_returns_only_literal_paths():
    argv = [
        "--output_dir=1e3",
        "--dataset-dir",
        "a,b",
        "--seed",
        "1",
        "--split_file",
        "None",
        "--weights",
        "@w",
    ]
    assert parse_path_arguments(argv) == {"output_dir": "1e3", "dataset_dir": "a,b"}


@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.slow
def test_training_keeps_the_users_cudnn_settings(phantom_dir, tmp_path, monkeypatch, request):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    observed = set()

    def record_settings(*_):
        observed.add((torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark))

    with torch.nn.modules.module.register_module_forward_hook(record_settings):
        run_config("unet", "train", dataset_dir=str(phantom_dir), output_dir=str(tmp_path), **TINY)
    assert observed == {(True, False)} and conv.fp32_precision == "ieee"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["train", "evaluate"])
def test_unwritable_output_dir_gives_one_message(config, phantom_run, tmp_path):
    (tmp_path / "file").touch()
    command = [
        sys.executable,
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        *get_config_files(phantom_run, config),
    ]
    result = subprocess.run(
        [*command, "--output_dir", tmp_path / "file/out"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr
    assert f"error: {tmp_path / 'file'}" in result.stderr


@pytest.mark.slow
def test_float32_training_disables_tf32(phantom_dir, tmp_path):
    conv, observed = torch.backends.cudnn.conv, set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: observed.add(conv.fp32_precision)):
        run_config(
            "unet",
            "train",
            dataset_dir=str(phantom_dir),
            output_dir=str(tmp_path),
            precision="float32",
            **TINY,
        )
    assert observed == {"ieee"} and conv.fp32_precision == "tf32"
