"""The output directory of a training run, which is itself a bundle."""

import json
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext import __version__
from monai_ext.datasets.checks import describe_changed_cases
from monai_ext.distributed import run_on_rank_zero
from monai_ext.errors import InputError, describe_error
from monai_ext.runs.migration import RUN_FORMAT_VERSION, read_run_record
from monai_ext.runs.state import is_started, lock_run, write_json

# These ids only start a config, so they may differ when a run resumes.
STARTUP_IDS = ("imports", "initialize")
OUTPUT_NAMES = (
    *("configs", "models", "docs", "scripts", "LICENSE"),
    *("before_after.csv", "history.csv", "summary.json", "split.json", "checkpoint.pt"),
)
REMEDY = "Specify a new --output_dir."


class RunDirectory:
    """Manage the output directory of a training run. Nothing is created before `acquire`.

    `training_fingerprints` and `validation_fingerprints` identify the scans that the saved weights record.

    Args:
        output_dir: the run directory, or None to create `<parent>/<name>_<date>_<time>`.
        name: the name of the bundle.
        parent: the directory in which new run directories are created.
    """

    path: Path
    training_fingerprints: np.ndarray
    validation_fingerprints: np.ndarray

    def __init__(self, output_dir: Path | None, name: str, parent: Path = Path("runs")) -> None:
        self.output_dir, self.name, self.parent = output_dir, name, parent
        self._lock = ExitStack()

    @property
    def weights(self) -> Path:
        return self.path / "models" / "model.pt"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def summary(self) -> Path:
        """The file that is written last, and so marks the run as finished."""
        return self.path / "summary.json"

    def acquire(self, identity: dict[str, Any], digests: dict[str, str]) -> None:
        """Lock the directory, provided that it is unused or contains the same run.

        Args:
            identity: the training config and the case names of each split.
            digests: the digest of each case's scan and labels, by case name.
        """
        serialized = json.loads(json.dumps(identity, default=str))
        self.path = run_on_rank_zero(lambda: self._acquire(serialized, digests))

    def release(self) -> None:
        """Unlock the directory."""
        self._lock.close()

    def _acquire(self, identity: dict[str, Any], digests: dict[str, str]) -> Path:
        try:
            path = self.output_dir or self._create_timestamped_directory()
            self._lock_and_register(path, identity, digests)
        except OSError as error:
            self.release()
            raise InputError(f"{describe_error(error)} {REMEDY}") from error
        if mismatch := _describe_mismatch(read_run_record(path), identity, digests):
            self.release()
            raise InputError(f"{path}: {mismatch}. {REMEDY}")
        for temporary_path in path.rglob(".partial-*"):
            temporary_path.unlink()
        return path

    def _lock_and_register(self, path: Path, identity: dict[str, Any], digests: dict[str, str]) -> None:
        if path.is_file() or (not is_started(path) and any((path / name).exists() for name in OUTPUT_NAMES)):
            raise InputError(f"{path}: holds files that a run would replace. {REMEDY}")
        self._lock.enter_context(lock_run(path, REMEDY))
        if not is_started(path):
            versions = {"format_version": RUN_FORMAT_VERSION, "version": __version__}
            write_json(path / "run.json", {**versions, "identity": identity, "digests": digests})

    def _create_timestamped_directory(self) -> Path:
        stem = f"{self.name}_{time.strftime('%Y%m%d_%H%M%S')}"
        Path(self.parent).mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            path = Path(self.parent, stem if attempt == 1 else f"{stem}_{attempt}").resolve()
            with suppress(FileExistsError):
                path.mkdir()
                break
        return path


def _select_compared_settings(identity: dict[str, Any]) -> dict[str, Any]:
    """Drop what may change when a run resumes: its startup ids and its handlers."""
    return {
        key: value | {"handlers": None} if isinstance(value, dict) else value
        for key, value in identity.items()
        if key not in STARTUP_IDS
    }


def _describe_mismatch(record: dict[str, Any], identity: dict[str, Any], digests: dict[str, str]) -> str:
    """Return how the run in `record` differs from `identity` and `digests`, or "" if it is the same run."""
    stored, current = _select_compared_settings(record["identity"]), _select_compared_settings(identity)
    if changed_keys := [key for key in stored | current if stored.get(key) != current.get(key)]:
        return f"holds a run with other {', '.join(changed_keys)}"
    changes = describe_changed_cases(record.get("digests", {}), digests)
    return changes and f"{changes} since this run began"
