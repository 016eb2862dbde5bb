"""`segment --jobs` and `--slurm`: local processes or a Slurm array, which each run `segment --shard`."""

import json
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from submitit.helpers import Checkpointable

from monai_ext.errors import (
    ExitCode,
    FailedCasesError,
    InputError,
    ResourceError,
    describe_error,
    get_exit_code,
)
from monai_ext.io.safe_write import check_writable
from monai_ext.study.executors import LocalExecutor, SlurmExecutor, parse_slurm_options

DEFAULT_SHARD_COUNT = 8


@dataclass
class ShardJob(Checkpointable):
    """One shard. A repeated call resumes it, so Slurm can requeue it unchanged."""

    args: Namespace
    json_path: Path

    def __call__(self) -> tuple[ExitCode, str] | None:
        """Write the cases to `json_path`. On failure, return the exit code and the error message."""
        try:
            with self.json_path.open("w", encoding="ascii") as file, redirect_stdout(file):
                self.args.run(self.args)
        except Exception as error:
            traceback.print_exc()
            return get_exit_code(error), describe_error(error)
        return None


def _build_executor(args: Namespace, shard_count: int) -> LocalExecutor | SlurmExecutor:
    use_gpus = args.device != "cpu"
    if args.slurm is not None:
        options = parse_slurm_options(args.slurm)
        return SlurmExecutor(None, options, job_name="segment", gpus_per_node=1 if use_gpus else None)
    if args.device not in (None, "cpu", "cuda"):
        raise InputError("--jobs gives each shard its own GPU. Omit --device, and set CUDA_VISIBLE_DEVICES.")
    return LocalExecutor(shard_count, use_gpus)


def run_shard_array(args: Namespace, on_case: Callable[[dict[str, Any]], None] | None) -> None:
    """Submit the shards of a `segment` command, wait for them, and raise their errors as one.

    Args:
        args: the command's arguments.
        on_case: receives the JSON object of each case of a shard when that shard ends.
    """
    shard_count = DEFAULT_SHARD_COUNT if args.jobs is None else args.jobs
    if args.shard is not None or shard_count < 1:
        raise InputError("--jobs sets the number of shards, 1 or more, and runs them all. Omit --shard.")
    executor = _build_executor(args, shard_count)
    # Outside the results, since logs contain absolute paths, which may name patients.
    output_dir = Path(args.output).expanduser().resolve()
    log_root = output_dir.with_name(f"{output_dir.name}_logs")
    check_writable(output_dir)
    log_root.mkdir(parents=True, exist_ok=True)
    log_dir = Path(mkdtemp(prefix="array_", dir=log_root))
    shard_settings = vars(args) | {"slurm": None, "jobs": None, "json": True, "owns_process": True}
    jobs = [
        ShardJob(
            Namespace(**shard_settings | {"shard": f"{index}/{shard_count}"}), log_dir / f"{index}.jsonl"
        )
        for index in range(shard_count)
    ]
    failures: list[tuple[ExitCode, str]] = []

    def report_submission(job: ShardJob, log_path: Path) -> None:
        print(f"Shard {job.args.shard}: submitted. Log: {log_path}", flush=True)

    def report_result(job: ShardJob, log_path: Path, result: tuple[ExitCode, str] | str | None) -> None:
        # The last line of a killed shard may be incomplete.
        lines = job.json_path.read_text("ascii").split("\n")[:-1] if job.json_path.exists() else []
        if on_case:
            for line in lines:
                on_case(json.loads(line))
        print(f"Shard {job.args.shard}: {'FAILED' if result else 'done'}, {len(lines)} cases", flush=True)
        if result:
            exit_code, message = (ExitCode.ENVIRONMENT, result) if isinstance(result, str) else result
            failures.append((exit_code, f"Shard {job.args.shard} ({log_path}): {message}"))

    executor.run(jobs, log_dir, report_submission, report_result)
    if failures:
        exit_codes, messages = zip(*failures, strict=True)
        error_types = {ExitCode.FAILED_CASES: FailedCasesError, ExitCode.USAGE: InputError}
        heading = f"Errors in {len(failures)} of {shard_count} shards, which the same command retries:"
        raise error_types.get(max(exit_codes), ResourceError)("\n".join([heading, *messages]))
