import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit
import torch
from filelock import FileLock
from submitit.slurm.slurm import SlurmInfoWatcher

from monai_ext.errors import InputError
from monai_ext.study import executors
from monai_ext.study.executors import LocalExecutor, SlurmExecutor, parse_slurm_options
from tests.study.builders import ProbeJob, mock_slurm

LONG_STUDY = """
import signal, sys
from pathlib import Path
from monai_ext.study.executors import LocalExecutor
from tests.study.builders import ProbeJob

signal.signal(signal.SIGINT, signal.default_int_handler)
directory = Path(sys.argv[1])
try:
    jobs = [ProbeJob(directory / name, 120) for name in "abc"]
    LocalExecutor(2).run(jobs, directory / "logs", print, print)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(autouse=True)
def worker_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr(executors, "SLURM_POLL_SECONDS", 0.05)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def run_jobs(executor, jobs, logs):
    failures = {}
    executor.run(
        jobs, logs, lambda *_: None, lambda job, _, error: failures.update({job.run_dir.name: error})
    )
    return failures


def count_max_concurrent(jobs):
    spans = [job.record["span"] for job in jobs]
    return max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans)


@pytest.mark.slow
def test_local_executor_runs_one_job_per_visible_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab12")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    jobs = [ProbeJob(tmp_path / name, 0.5) for name in "abcd"]
    assert run_jobs(LocalExecutor(8), jobs, tmp_path / "logs") == dict.fromkeys("abcd")

    assert {job.record["CUDA_VISIBLE_DEVICES"] for job in jobs} == {"3", "GPU-ab12"}
    for gpu in ("3", "GPU-ab12"):
        assert count_max_concurrent([job for job in jobs if job.record["CUDA_VISIBLE_DEVICES"] == gpu]) == 1


@pytest.mark.slow
def test_local_executor_divides_threads_and_survives_killed_job(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    jobs = [
        ProbeJob(tmp_path / "killed", error="killed"),
        *(ProbeJob(tmp_path / name, 0.5) for name in "abc"),
    ]
    failures = run_jobs(LocalExecutor(2), jobs, tmp_path / "logs")

    assert "terminated externally" in failures.pop("killed") and failures == dict.fromkeys("abc")
    assert count_max_concurrent(jobs[1:]) <= 2
    assert [job.record["OMP_NUM_THREADS"] for job in jobs[1:]] == ["3"] * 3


@pytest.mark.parametrize(("send", "sent"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
@pytest.mark.slow
def test_local_jobs_exit_with_parent(tmp_path, send, sent):
    command = [sys.executable, "-c", LONG_STUDY, tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, start_new_session=True) as study:
        while study.poll() is None and len(list(tmp_path.glob("*/started"))) < 2:
            time.sleep(0.1)
        send(study.pid, sent)
        # The pipe closes only once submitit's controllers, which wait for the jobs, have gone too.
        assert study.communicate(timeout=60)[1] == b""

    assert study.returncode == (130 if sent == signal.SIGINT else -sent)
    assert not (tmp_path / "c").exists()
    for name in "ab":
        with FileLock(tmp_path / name / "alive", timeout=0):
            assert not (tmp_path / name / "record.json").exists()


@pytest.mark.slow
def test_slurm_executor_submits_one_array_with_options(tmp_path, monkeypatch):
    cluster = mock_slurm(tmp_path / "bin", monkeypatch)
    jobs = [ProbeJob(tmp_path / "a", error="No luck."), ProbeJob(tmp_path / "b"), ProbeJob(tmp_path / "c")]
    failures = run_jobs(
        SlurmExecutor(2, {"partition": "long", "time": 90, "gres": "gpu:1"}), jobs, tmp_path / "logs"
    )

    assert failures == {"a": "No luck.", "b": None, "c": None}
    script = (cluster / "submitted.sh").read_text()
    for flag in ("array=0-2%2", "partition=long", "time=90", "gres=gpu:1", "cpus-per-task=8"):
        assert f"#SBATCH --{flag}\n" in script
    assert "gpus-per-node" not in script and not (cluster / "cancelled").exists()


@pytest.mark.parametrize(
    ("text", "expected", "unexpected"),
    [
        (
            "{mem_per_cpu: 4G, cpus_per_gpu: 4}",
            ["--mem-per-cpu=4G", "--cpus-per-gpu=4"],
            ["--mem=", "per-task"],
        ),
        ("{gres: gpu:1, partition: a-100}", ["--gres=gpu:1", "--partition=a-100"], ["gpus-per-node"]),
        ('{time: "12:00:00", setup: module load cuda}', ["--time=720", "\nmodule load cuda\n"], []),
        ("{time: 1-02:30, partition: 'a,b'}", ["--time=1590", "--partition=a,b"], []),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cpus_per_gpu")
def test_slurm_options_reach_sbatch_script(tmp_path, monkeypatch, text, expected, unexpected):
    cluster = mock_slurm(tmp_path / "bin", monkeypatch)
    (cluster / "hold").touch()
    with pytest.raises(SystemExit):
        SlurmExecutor(None, parse_slurm_options(text)).run(
            [ProbeJob(tmp_path / "a")], tmp_path / "logs", lambda *_: sys.exit(), print
        )
    script = (cluster / "submitted.sh").read_text()
    assert all(text in script for text in expected) and not any(text in script for text in unexpected)


@pytest.mark.parametrize(
    ("accounting", "state"),
    [(None, "UNKNOWN"), ("77|PREEMPTED|node1", "PREEMPTED"), ("77|OUT_OF_MEMORY|node1", "OUT_OF_MEMORY")],
    ids=["no accounting", "preempted", "out of memory"],
)
def test_slurm_executor_reports_job_only_after_it_leaves_the_queue(tmp_path, monkeypatch, accounting, state):
    cluster = mock_slurm(tmp_path / "bin", monkeypatch)
    (cluster / "hold").touch()
    if accounting:
        (cluster / "accounting").write_text(accounting)
    timeout, purged = (f"echo '{text}' >&2; exit 1" for text in ("Socket timed out", "Invalid job id"))
    # Queued, briefly missing, requeued or suspended, unreachable twice, ended, purged, and never read.
    responses = ["echo 77", "true", "echo 77", timeout, timeout, "true", purged, "unread"]
    (cluster / "queue").write_text("\n".join(responses))
    monkeypatch.setattr(submitit.SlurmJob, "watcher", SlurmInfoWatcher())

    errors = run_jobs(SlurmExecutor(None, {}), [ProbeJob(tmp_path / "a")], tmp_path / "logs")
    assert errors == {"a": f"The job left the Slurm queue without a result (state {state})."}
    assert (cluster / "queue").read_text() == "unread"


def test_slurm_executor_cancels_jobs_on_interrupt(tmp_path, monkeypatch):
    cluster = mock_slurm(tmp_path / "bin", monkeypatch)
    (cluster / "hold").touch()

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SlurmExecutor(None, {}).run(
            [ProbeJob(tmp_path / name) for name in "ab"], tmp_path / "logs", interrupt, print
        )
    assert (cluster / "cancelled").read_text().split() == ["77_0", "77_1"]


def test_slurm_executor_rejects_invalid_options_and_missing_commands(tmp_path, monkeypatch):
    mock_slurm(tmp_path / "bin", monkeypatch)
    with pytest.raises(InputError, match=r"Slurm rejected.*\ninvalid partition"):
        run_jobs(SlurmExecutor(None, {"partition": "closed"}), [ProbeJob(tmp_path / "a")], tmp_path / "logs")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="Did you mean 'partition'"):
        SlurmExecutor(None, {"partiton": "long"})
    with pytest.raises(InputError, match="requires sbatch"):
        SlurmExecutor(None, {})
