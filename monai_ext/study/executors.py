"""Jobs, and their execution through submitit on the local machine or on Slurm.

Worker processes import this module before their GPU is selected, so it must not import torch.
"""

import logging
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import submitit
from fire.parser import DefaultParseValue
from submitit.core.utils import FailedJobError, UncompletedJobError, environment_variables
from submitit.helpers import Checkpointable

from monai_ext.background import limit_to_cpu_quota
from monai_ext.datasets.splits import are_test_cases
from monai_ext.errors import InputError, ResourceError, describe_error, find_closest_name, find_input_error
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import acquire_lock
from monai_ext.runs.state import is_finished, is_started
from monai_ext.study.presets import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
SLURM_POLL_SECONDS = 30
LOCAL_TIMEOUT_MINUTES = 365 * 24 * 60
SLURM_DEFAULTS = {"job_name": "study", "time": 24 * 60, "gpus_per_node": 1, "cpus_per_task": 8, "mem": "32G"}
# Options that request the same resource as a default. sbatch would reject the pair, or add them up.
SLURM_ALTERNATIVES = {
    "gpus_per_node": {"gres", "gpus", "gpus_per_task", "num_gpus"},
    "cpus_per_task": {"cpus_per_gpu"},
    "mem": {"mem_per_cpu", "mem_per_gpu"},
}
# A quoted string, or a colon followed by an unquoted value, such as `: gpu:1`.
_OPTION_VALUE = re.compile(r"""("[^"]*"|'[^']*')|:\s*([^\s"'\[{][^,}]*)""")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


class JobState(StrEnum):
    NEW = "new"
    STARTED = "to resume"
    FINISHED = "finished"


@dataclass
class Job(Checkpointable):
    """One training and its evaluation. A repeated call resumes it, so Slurm can requeue it unchanged."""

    run_dir: Path
    bundle: str
    variant: str
    seed: int
    candidate: Settings  # the searched settings only
    config_files: list[str]
    overrides: Settings  # all overrides of the training config
    protocol: str
    fold: int | None = None

    @property
    def state(self) -> JobState:
        scores, cases = self.run_dir / "eval" / "scores.csv", self.run_dir / "eval" / "cases.json"
        is_evaluated = scores.exists() and cases.exists() and is_finished(self.run_dir)
        if is_evaluated and are_test_cases(read_json_object(cases).get("cases", [])):
            return JobState.FINISHED
        return JobState.STARTED if is_started(self.run_dir) else JobState.NEW

    def __call__(self) -> str | None:
        """Train and evaluate. Return an error message on failure, and None on success."""
        from monai_ext.workflows.launcher import run_config

        try:
            if not is_finished(self.run_dir):
                overrides = self.overrides | {"seed": self.seed, "output_dir": str(self.run_dir)}
                run_config(self.config_files, overrides)
            configs = self.run_dir / "configs"
            precision = read_json_object(configs / "train.json")["precision"]
            run_config(configs / "evaluate.json", {"protocol": self.protocol, "precision": precision})
        except Exception as error:
            traceback.print_exc()
            # The second line explains how to get a traceback, which the log already has.
            return str(find_input_error(error) or describe_error(error).partition("\n")[0])
        return None


# Both callbacks receive the job and its log file. The last argument is the job's return value, or else a
# message that says how it was terminated.
type SubmitCallback = Callable[[Any, Path], None]
type FinishCallback = Callable[[Any, Path, Any], None]


class LocalExecutor:
    """Run one job per GPU, or `max_jobs` on the CPU. submitit alone would start all jobs at once."""

    def __init__(self, max_jobs: int | None, use_gpus: bool = True) -> None:
        import torch

        gpu_count = torch.cuda.device_count() if use_gpus else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:gpu_count] if visible else [str(index) for index in range(gpu_count)]
        self.slots = gpus[:max_jobs] or [""] * (max_jobs or 1)  # each worker's CUDA_VISIBLE_DEVICES
        self.thread_count = max(1, limit_to_cpu_quota(torch.get_num_threads()) // len(self.slots))

    def __str__(self) -> str:
        device = f"GPU {', '.join(self.slots)}" if self.slots[0] else "the CPU"
        return f"{len(self.slots)} at a time on {device}; threads per job: {self.thread_count}"

    def run(
        self, jobs: Sequence[Callable], log_dir: Path, on_submit: SubmitCallback, on_finish: FinishCallback
    ) -> None:
        """Run `jobs` in order, and return when all have ended."""
        executor = submitit.LocalExecutor(log_dir)
        executor.update_parameters(timeout_min=LOCAL_TIMEOUT_MINUTES, stderr_to_stdout=True)
        pending = list(jobs)
        running: dict[int, tuple[Callable, submitit.Job]] = {}
        with tempfile.TemporaryDirectory(prefix="study_") as temporary_dir:
            parent_lock = Path(temporary_dir, "parent.lock")
            try:
                with acquire_lock(parent_lock, f"{parent_lock}: is locked."):
                    while pending or running:
                        for slot, gpu in enumerate(self.slots):
                            if slot in running and running[slot][1].done():
                                _report_result(*running.pop(slot), on_finish)
                            if slot not in running and pending:
                                job = pending.pop(0)
                                running[slot] = job, self._submit_job(executor, job, gpu, parent_lock)
                                on_submit(job, running[slot][1].paths.stdout)
                        time.sleep(POLL_SECONDS)
            finally:
                while not all(handle.done() for _, handle in running.values()):
                    time.sleep(POLL_SECONDS)

    def _submit_job(
        self, executor: submitit.Executor, job: Callable, gpu: str, parent_lock: Path
    ) -> submitit.Job:
        # Workers inherit the signal mask, so Ctrl-C reaches only this process and prints no tracebacks.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with environment_variables(OMP_NUM_THREADS=self.thread_count, MKL_NUM_THREADS=self.thread_count):
                return executor.submit(_run_worker, job, gpu, parent_lock)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class SlurmExecutor:
    """Run jobs as one Slurm job array. `options` are parameters of `submitit.SlurmExecutor`."""

    def __init__(self, max_jobs: int | None, options: Any, **defaults: Any) -> None:
        parameters = _build_parameters(options, SLURM_DEFAULTS | defaults)
        self.parameters = ({"array_parallelism": max_jobs} if max_jobs else {}) | parameters
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise ResourceError(
                "--slurm requires sbatch, srun and squeue on the PATH. Omit it to run locally."
            )

    def __str__(self) -> str:
        return "Slurm, " + ", ".join(f"{name}={value}" for name, value in self.parameters.items())

    def run(
        self, jobs: Sequence[Callable], log_dir: Path, on_submit: SubmitCallback, on_finish: FinishCallback
    ) -> None:
        """Submit `jobs`, and return when all have ended. An exception cancels the remaining jobs."""
        executor = submitit.SlurmExecutor(log_dir)
        executor.update_parameters(**self.parameters | {"stderr_to_stdout": True})
        try:
            queued = list(zip(jobs, executor.submit_array(jobs), strict=True))
        except FailedJobError as error:
            raise ResourceError(f"Slurm rejected the jobs. Check --slurm.\n{error}".strip()) from error
        try:
            for job, handle in queued:
                on_submit(job, handle.paths.stdout)
            array_id = queued[0][1].job_id.partition("_")[0]
            missing_ids: set[str] = set()
            while queued:
                time.sleep(SLURM_POLL_SECONDS)
                queued_ids = _list_queued_jobs(array_id)
                for job, handle in list(queued):
                    is_missing = queued_ids is not None and handle.job_id not in queued_ids
                    # A job must be missing twice, because a network file system shows its result late.
                    has_ended = is_missing and handle.job_id in missing_ids
                    (missing_ids.add if is_missing else missing_ids.discard)(handle.job_id)
                    if has_ended or handle.paths.result_pickle.exists():
                        queued.remove((job, handle))
                        _report_slurm_result(job, handle, on_finish)
        finally:
            for _, handle in queued:
                handle.cancel(check=False)


def parse_slurm_options(text: str) -> Any:
    """Parse the value of `--slurm`, in which a string needs quotes only if it contains a comma."""

    def quote_value(match: re.Match) -> str:
        if match[1] or re.fullmatch(r"\d+|True|False|None", match[2].strip()):
            return match[0]
        return f": {match[2].strip()!r}"

    return DefaultParseValue(_OPTION_VALUE.sub(quote_value, text))


def _build_parameters(options: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """Validate Slurm `options`, and add the defaults that do not conflict with them."""
    if not isinstance(options, dict):
        raise InputError('--slurm takes values by name, as in "{partition: gpu, time: 720}", or "{}".')
    known = submitit.SlurmExecutor._valid_parameters()
    for name in sorted(options.keys() - known):
        raise InputError(f"Unknown Slurm setting '{name}'. Did you mean '{find_closest_name(name, known)}'?")
    specified = {name.replace("-", "_") for name in (*options, *options.get("additional_parameters", ()))}
    defaults = {k: v for k, v in defaults.items() if specified.isdisjoint(SLURM_ALTERNATIVES.get(k, ()))}
    parameters = defaults | options
    for name in ("setup", "teardown", "srun_args"):
        if isinstance(parameters.get(name), str):
            parameters[name] = [parameters[name]]
    # submitit needs the time as a number when it requeues a job.
    return parameters | {"time": _parse_minutes(parameters["time"])}


def _parse_minutes(duration: Any) -> int:
    if not (match := _SLURM_TIME.fullmatch(str(duration))):
        raise InputError(f"Slurm's time must be minutes, HH:MM:SS or D-HH:MM:SS, not {duration!r}.")
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    starts_with_hours = days or len(numbers) == 3
    hours, minutes, seconds = ([0] * (not starts_with_hours) + numbers + [0, 0])[:3]
    return (24 * int(days or 0) + hours) * 60 + minutes + math.ceil(seconds / 60)


def _list_queued_jobs(array_id: str) -> set[str] | None:
    """List the ids of an array's pending, running and suspended jobs. Return None if `squeue` fails.

    submitit uses `sacct`, which requires accounting and does not say whether a preempted job is requeued.
    """
    command = ["squeue", "--all", "--array", "--noheader", "--format=%i", f"--jobs={array_id}"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    # Slurm purges a job's id a few minutes after it ends.
    if process.returncode == 0 or "Invalid job id" in process.stderr:
        return set(process.stdout.split())
    logger.warning(f"squeue failed and will be retried: {process.stderr.strip()}")
    return None


def _run_worker(job: Callable, gpu: str, parent_lock: Path) -> Any:
    """Run `job` on `gpu`. Exit as soon as `parent_lock` is released, which even SIGKILL causes."""

    def exit_with_parent() -> None:
        with acquire_lock(parent_lock, f"{parent_lock}: is locked.", timeout=-1):
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    # submitit's `visible_gpus` does not accept UUIDs, which MIG and some clusters require.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    return job()


def _report_result(job: Callable, handle: submitit.Job, on_finish: FinishCallback) -> None:
    try:
        error = handle.result()
    except UncompletedJobError:
        error = "The job was terminated externally, possibly by a memory or time limit."
    on_finish(job, handle.paths.stdout, error)


def _report_slurm_result(job: Callable, handle: submitit.Job, on_finish: FinishCallback) -> None:
    # `done` refreshes the file system's cache. Without a result file, `result` could wait indefinitely.
    if handle.done() and handle.paths.result_pickle.exists():
        _report_result(job, handle, on_finish)
    else:
        state = handle.watcher.get_state(handle.job_id, mode="force")
        on_finish(job, handle.paths.stdout, f"The job left the Slurm queue without a result (state {state}).")
