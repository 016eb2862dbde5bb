"""The state of a run directory. This module avoids torch, so that a study job can query it cheaply."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import acquire_lock, write_atomically


def is_started(run_dir: Path) -> bool:
    """Return whether `run_dir` contains a run, finished or not. A copied bundle contains none."""
    return (run_dir / "run.json").is_file()


def is_finished(run_dir: Path) -> bool:
    """Return whether the run in `run_dir` has completed its last epoch."""
    summary_path = run_dir / "summary.json"
    return summary_path.is_file() and read_json_object(summary_path).get("finished") is True


def is_unfinished(run_dir: Path) -> bool:
    """Return whether `run_dir` contains a run that is in progress or was interrupted."""
    return is_started(run_dir) and not is_finished(run_dir)


def lock_run(run_dir: Path, remedy: str) -> AbstractContextManager[Path]:
    """Lock `run_dir` against other processes. `remedy` ends the error message if it is already locked."""
    return acquire_lock(run_dir / ".lock", f"{run_dir}: another process is training here. {remedy}")


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, converting values that JSON lacks to strings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=4, default=str) + "\n", encoding="utf-8")
