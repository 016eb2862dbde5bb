import getpass
import os
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import measurements
from benchmarks.gpu.__main__ import build_sections
from benchmarks.gpu.report import REPOSITORY, Section, anonymize_text, write_report

# A late line of each section's output.
EXPECTED_OUTPUT = {
    "environment": "Segmenting is on the",
    "step": "Plain, by operator",
    "forward": "Plain, by operator",
    "short_run": "The second run: 2 steps",
    "scan": "Stock, by operator",
    "candidates": "With fold_frozen_norms",
}


@pytest.mark.slow
def test_write_report_continues_after_crash_error_and_timeout(tmp_path):
    programs = {
        "crash": ("import os; print('before the crash'); os.kill(os.getpid(), 9)", 100),
        "memory": ("bytearray(2**60)", 100),
        "hang": ("import time; time.sleep(600)", 1),
        "valid": ("print('Target: met (4x)')", 100),
    }
    sections = [
        Section(name, [sys.executable, "-c", code], weight, name) for name, (code, weight) in programs.items()
    ]
    assert write_report(sections, tmp_path / "report.txt", seconds=350)
    report = (tmp_path / "report.txt").read_text()
    for part in ("crash (CRASHED with SIGKILL", "before the crash", "memory (FAILED", "MemoryError"):
        assert part in report
    for part in ("hang (timed out", "hang: not measured", "valid (done", "valid: met (4x)"):
        assert part in report


def test_anonymize_text_removes_user_host_and_directories(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Example")
    monkeypatch.setattr(getpass, "getuser", lambda: "aexample")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.clinic.example")
    text = f"""File "{REPOSITORY}/monai_ext/devices.py", line 3
        File "/opt/secret study/lib/python3.12/site-packages/torch/nn/functional.py", line 9
        ../../secret/lib/python3.12/subprocess.py:12: in run
        cannot write /mnt/secret/torchinductor_aexample or '/home/Ada Example/secret/cache.db'
        node7.clinic.example:41 and node7:42 gave up"""
    anonymized = anonymize_text(text)
    assert not any(
        word in anonymized for word in ("secret", "Ada", "xample", "node7", "clinic", str(REPOSITORY))
    )
    assert '"monai_ext/devices.py", line 3' in anonymized and '"torch/nn/functional.py", line 9' in anonymized


@pytest.mark.slow
def test_gpu_report_fails_without_gpu(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--output",
        tmp_path / "report.txt",
        "--seconds",
        "3000",
    ]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=REPOSITORY, env=hidden, capture_output=True, text=True)
    assert result.returncode == 1 and "no CUDA GPU" in result.stderr
    report = (tmp_path / "report.txt").read_text()
    assert f"torch {torch.__version__}" in report and report.count("not measured") == 3


@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
@pytest.mark.slow
def test_measurement_runs_at_rehearsal_size(name, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    (section,) = [section for section in build_sections() if name in section.command]
    getattr(measurements, f"measure_{name}")(measurements.REHEARSAL)
    printed = capsys.readouterr().out
    assert EXPECTED_OUTPUT[name] in printed and "Found 0" not in printed and "loss nan" not in printed
    assert ("Target: only rehearsed" in printed) == bool(section.target)
