"""The study workflow: validate, print the plan, run the unfinished jobs and write the report."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError
from monai_ext.io.safe_write import acquire_lock
from monai_ext.report import write_report
from monai_ext.runs.state import write_json
from monai_ext.runs.study_runs import JOB_FORMAT_VERSION
from monai_ext.study import plan
from monai_ext.study.design import StudyDesign, resolve_design, write_design
from monai_ext.study.executors import Job, JobState, LocalExecutor, SlurmExecutor
from monai_ext.study.presets import Settings

PATH_SETTINGS = ("split_file", "label_scheme", "initial_weights")


@dataclass(frozen=True)
class StudyResult:
    """The result of `run_study`."""

    report: Path | None  # None after a dry run
    failures: dict[str, str]  # the error message and log file, by run name


def run_study(
    dataset_dir: str | Path,
    study_dir: str | Path,
    *,
    preset: str | None = None,
    bundles: Sequence[str | Path] | None = None,
    seeds: Sequence[int] | None = None,
    folds: int | None = None,
    recipe: str | None = None,
    protocol: str | None = None,
    settings: Settings | None = None,
    search: dict[str, list[Any]] | None = None,
    jobs: int | None = None,
    slurm: dict[str, Any] | None = None,
    dry_run: bool = False,
    say: Callable[[str], None] = print,
) -> StudyResult:
    """Start, resume or extend a study. An omitted argument defaults to its stored value, or to the preset's.

    Args:
        dataset_dir: directory of the labelled dataset.
        study_dir: output directory for the runs and the report.
        preset: predefined design, such as "default" or "paper3d".
        bundles: networks to compare: bundle names, bundle directories, or "BUNDLE+overlay.json". An overlay
            without a bundle applies to "unet".
        seeds: random seeds. Each network is trained once per seed.
        folds: number of cross-validation folds, split by patient.
        recipe: "ours" or "paper".
        protocol: scoring protocol: "native", "box" or "paper".
        settings: overrides of the training config for every run.
        search: candidate values by setting. Validation Dice selects among them.
        jobs: maximum number of concurrent runs.
        slurm: Slurm options. If None, the runs are local.
        dry_run: only validate the data and settings, and print the plan.
        say: callback for progress messages.
    """
    study_dir = Path(study_dir).expanduser().resolve()
    if "%" in str(study_dir):
        raise InputError(f"{study_dir}: submitit treats % in a path as a pattern. Use a path without it.")
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be 1 or more, not {jobs}.")
    options = {"preset": preset, "recipe": recipe, "protocol": protocol, "search": search, "folds": folds}
    options["dataset_dir"] = str(Path(dataset_dir).expanduser().resolve())
    design, names = resolve_design(study_dir, options, _resolve_paths(settings or {}), bundles or ())
    selected = design.select_seeds(None if bundles is None else names, seeds)
    executor = LocalExecutor(jobs) if slurm is None else SlurmExecutor(jobs, slurm)

    split_path = plan.get_split_path(study_dir, None)
    split_file = str(split_path) if split_path.exists() else design.settings.get("split_file")
    say("Reading and checking the cases.")
    data = plan.load_study_data(design, plan.list_jobs(design, selected, study_dir)[0], split_file, study_dir)
    if not design.seeds:
        design = plan.widen_window(design, data.organs)
    planned = plan.list_jobs(design, selected, study_dir)
    plan.validate_jobs(planned, data, split_file)
    design, changed = plan.update_config_digests(design.add_seeds(selected), study_dir)
    say(f"{plan.format_plan(design, data, planned)}\nJobs:     {executor}")
    unfinished = [job for job in planned if job.state != JobState.FINISHED]
    if edited := sorted(design.custom_variants.keys() & changed & {job.variant for job in unfinished}):
        raise InputError(
            f"{study_dir}: the files of {', '.join(edited)} have changed since the first runs, so new runs "
            "would not be comparable. Restore the files, delete those run directories, "
            "or add the edited version under another name."
        )
    if changed:
        say(
            f"Warning: the configs of {', '.join(changed)} have changed since their first runs. "
            "Delete those run directories to repeat them, or new runs may not be comparable."
        )
    if dry_run:
        return StudyResult(None, {})

    busy_message = f"{study_dir}: this study is already running. Wait for it, or stop it."
    with acquire_lock(study_dir / ".lock", busy_message), _interrupt_on_signals():
        write_design(design, study_dir)
        data.save(study_dir)
        _write_job_records(design, study_dir)
        failures = _run_jobs(executor, unfinished, study_dir / "logs", say) if unfinished else {}
        return StudyResult(write_report(study_dir), failures)


def _resolve_paths(settings: Settings) -> Settings:
    """Make path settings absolute, because a study may be resumed from another working directory."""
    paths = {
        name: Path(str(settings[name])).expanduser()
        for name in PATH_SETTINGS
        if name in settings and len(str(settings[name])) < 256
    }
    return settings | {name: str(path.resolve()) for name, path in paths.items() if path.exists()}


def _write_job_records(design: StudyDesign, study_dir: Path) -> None:
    """Write `job.json` for every run, including previous runs whose baseline has just been added."""
    for job in plan.list_jobs(design, design.seeds, study_dir):
        record = {
            "format_version": JOB_FORMAT_VERSION,
            "bundle": job.bundle,
            "variant": job.variant,
            "baseline": design.get_baseline(job.variant),
            "seed": job.seed,
            "fold": job.fold,
            "settings": job.candidate,
        }
        write_json(job.run_dir / "job.json", record)


def _run_jobs(
    executor: LocalExecutor | SlurmExecutor, jobs: Sequence[Job], log_dir: Path, say: Callable[[str], None]
) -> dict[str, str]:
    errors: dict[str, str | None] = {}

    def on_submit(job: Job, log_file: Path) -> None:
        say(f"{job.run_dir.name}: submitted, logging to {log_file}")

    def on_finish(job: Job, log_file: Path, error: str | None) -> None:
        errors[job.run_dir.name] = error and f"{error} (log: {log_file})"
        say(f"[{len(errors)}/{len(jobs)}] {job.run_dir.name}: {f'failed: {error}' if error else 'finished'}")

    say("\nCtrl-C stops all jobs, and the same command resumes them.")
    executor.run(jobs, log_dir, on_submit, on_finish)
    return {name: error for name, error in errors.items() if error}


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, unless they are handled or ignored, as by nohup."""
    signals = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    unhandled = [signum for signum in signals if signal.getsignal(signum) == signal.SIG_DFL]
    for signum in unhandled:
        signal.signal(signum, signal.default_int_handler)
    try:
        yield
    finally:
        for signum in unhandled:
            signal.signal(signum, signal.SIG_DFL)
