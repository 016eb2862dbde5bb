"""The partition of a batch into shards, and the locks by which they share one results directory."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from monai_ext.errors import InputError, ResourceError
from monai_ext.io.discovery import ScanSource
from monai_ext.io.safe_write import acquire_lock, compute_text_digest
from monai_ext.results.store.scan_index import format_relative_path

# A shard appends `-<index>-of-<count>`.
LOCK_FILE = ".monai_ext_busy"
# Never deleted: processes that wait for a deleted lock file would not exclude those that lock its successor.
SHARD_MUTEX_FILE, SHARD_MUTEX_TIMEOUT_S = "records/.shards.lock", 3600


class Shard(NamedTuple):
    """Part `number` of `total`, counted from 0."""

    number: int
    total: int

    def contains(self, source: ScanSource, root: Path | None) -> bool:
        """Hash the path below `root`, so that a scan stays in its shard when others are added or removed."""
        digest = compute_text_digest((format_relative_path(source.path, root or source.path), source.series))
        return int(digest, 16) % self.total == self.number


def parse_shard(text: object) -> Shard:
    match = re.fullmatch(r"(\d+)/(\d+)", str(text).strip())
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"shard must be i/n with i from 0 to n - 1, such as 0/8 to 7/8, got {text!r}.")
    return Shard(int(match[1]), int(match[2]))


class WriterLock:
    """Admit either one unsharded command or one process per shard of the same total to a results directory.

    Each writer holds its own lock file, so a killed shard blocks neither its rerun nor the other shards.
    """

    def __init__(self, directory: Path, shard: Shard | None) -> None:
        self.directory, self.shard = directory, shard
        self.path = directory / (f"{LOCK_FILE}-{shard.number}-of-{shard.total}" if shard else LOCK_FILE)
        self._held_locks = ExitStack()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lock for the block, or raise `ResourceError` if a conflicting writer is running."""
        message = (
            f"{self.directory}: another command is writing to it. Wait for it, or use another directory."
        )
        with self._held_locks:
            with self._serialize_shards():
                self._held_locks.enter_context(acquire_lock(self.path, message, remove=True))
                if any(_is_locked(path) for path in self._list_other_locks() if not self._is_sibling(path)):
                    raise ResourceError(message)
            yield

    @contextmanager
    def finish(self) -> Iterator[bool]:
        """Yield whether no other shard is running. Until the block ends, none starts or finishes."""
        with self._serialize_shards():
            yield not any(_is_locked(path) for path in self._list_other_locks() if self._is_sibling(path))
            if self.shard:  # Inside the mutex, so that the next shard to finish finds this one ended.
                self._held_locks.close()

    def exists(self) -> bool:
        # `acquire_lock` appends ".soft" to the name on file systems without locking.
        return self.path.exists() or Path(f"{self.path}.soft").exists()

    def _list_other_locks(self) -> set[Path]:
        names = {path.name.removesuffix(".soft") for path in self.directory.glob(f"{LOCK_FILE}*")}
        return {self.directory / name for name in names} - {self.path}

    def _is_sibling(self, path: Path) -> bool:
        return self.shard is not None and path.name.endswith(f"-of-{self.shard.total}")

    def _serialize_shards(self) -> AbstractContextManager:
        if self.shard is None:
            return nullcontext()
        message = (
            f"{self.directory}: another shard has been writing its tables for {SHARD_MUTEX_TIMEOUT_S} s."
        )
        return acquire_lock(self.directory / SHARD_MUTEX_FILE, message, SHARD_MUTEX_TIMEOUT_S)


def _is_locked(path: Path) -> bool:
    """Return whether a process holds the lock at `path`. A file that a killed process left is deleted."""
    try:
        with acquire_lock(path, "", remove=True):
            return False
    except ResourceError:
        return True
