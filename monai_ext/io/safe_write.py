"""Write files without losing data: atomic writes, digests, file locks and the overwrite guard."""

import errno
import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from monai_ext.errors import InputError, ResourceError

MANIFEST_NAME = ".monai_ext_written"
FLOCK_UNAVAILABLE_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class OverwriteError(InputError):
    """An output path contains a file that another program created or modified."""

    def __init__(self, path: Path, other_count: int = 0) -> None:
        super().__init__(path, other_count)

    def __str__(self) -> str:
        path, other_count = self.args
        others = f" (and {other_count} more)" if other_count else ""
        return (
            f"{path}{others}: was made or changed by another program, so it is kept. "
            "Move it, or write somewhere else."
        )


def compute_text_digest(value: object) -> str:
    """Return the SHA-256 hex digest of `ascii(value)`."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary sibling of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def acquire_lock(path: Path, busy_message: str, timeout: float = 0, remove: bool = False) -> Iterator[Path]:
    """Hold an exclusive inter-process lock for the block, and yield the lock file in use.

    The operating system releases the lock when the process ends. On a file system without `flock`, such as
    NFS without a lock daemon, the lock is the existence of `<path>.soft`, which can outlive a killed process.

    Args:
        path: the lock file. Its directory is created.
        busy_message: the message of the `ResourceError` that is raised on timeout.
        timeout: seconds to wait for the lock. A negative value waits indefinitely.
        remove: whether to delete the lock file on release.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock: BaseFileLock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout)
    except Timeout as error:
        raise ResourceError(busy_message) from error
    except OSError as error:
        if error.errno not in FLOCK_UNAVAILABLE_ERRNOS:
            raise
        lock = SoftFileLock(f"{path}.soft", thread_local=False)
        try:
            lock.acquire(timeout)
        except Timeout as error:
            raise ResourceError(
                f"{busy_message} If that process has ended, delete {lock.lock_file}."
            ) from error
    try:
        yield Path(lock.lock_file)
    finally:
        if remove:
            # After the release, this could delete the file that the next process has locked.
            with suppress(OSError):
                path.unlink()
        lock.release()


def check_writable(directory: Path) -> None:
    """Raise `InputError` unless `directory` is writable or can be created."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing}: is a file. Give a directory, or a mask's name that ends in .nii.gz.")
    if not os.access(existing, os.W_OK):
        raise ResourceError(f"{existing}: cannot be written to. Choose another directory.")


def check_first_lines(first_lines: Mapping[Path, str]) -> None:
    """Raise `OverwriteError` if a path exists and does not start with its expected first line.

    This guards files that have no manifest. Edits below the first line are not detected.
    """
    for path, first_line in first_lines.items():
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(first_line.encode())):
            raise OverwriteError(path)


class OverwriteGuard:
    """Allow a file to be replaced only if this package wrote it and it is unmodified.

    A hidden manifest has one digest of relative path and content per written file, so the directory can be
    moved and the manifest reveals no case name.

    Args:
        directory: contains the manifest. Every path passed to a method must start with it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def may_replace(self, path: Path) -> bool:
        """Return whether `path` is missing, empty or recorded in the manifest with its current content."""
        if not path.exists():
            return True
        return path.is_file() and (not path.stat().st_size or self._build_entry(path, path) in self._entries)

    def check(self, paths: Iterable[Path]) -> None:
        """Raise `OverwriteError` unless all `paths` may be replaced."""
        if unmanaged := [path for path in paths if not self.may_replace(path)]:
            raise OverwriteError(unmanaged[0], len(unmanaged) - 1)

    def back_up(self, paths: Iterable[Path]) -> list[str]:
        """Move the `paths` that may not be replaced into a new subdirectory, and return a notice if any."""
        if not (unmanaged := [path for path in paths if not self.may_replace(path)]):
            return []
        backup_dir = Path(tempfile.mkdtemp(prefix=time.strftime("earlier_%Y%m%d_"), dir=self.directory))
        backup_dir.chmod(self.directory.stat().st_mode)
        for path in unmanaged:
            backup_path = backup_dir / path.relative_to(self.directory)
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            path.rename(backup_path)
        return [f"Files that may have been edited were moved to {backup_dir}"]

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Write `path` as `write_atomically` does, checking and recording it at the end of the block."""
        with write_atomically(path) as temporary_path:
            yield temporary_path
            self.check([path])
            # Record before the rename: if the process is killed in between, both versions are recorded.
            self.record(path, temporary_path)

    def record(self, path: Path, content: Path | None = None) -> None:
        """Add `path` to the manifest. `content` is a file that is about to be renamed to `path`."""
        entry = self._build_entry(path, content or path)
        if entry not in self._entries:
            with (self.directory / MANIFEST_NAME).open("a", encoding="ascii") as manifest:
                manifest.write(f"{entry}\n")
            self._entries.add(entry)

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete the `paths` that may be replaced."""
        for path in list(filter(self.may_replace, paths)):
            path.unlink(missing_ok=True)

    def _build_entry(self, path: Path, content: Path) -> str:
        relative_path = path.relative_to(self.directory).as_posix()
        return compute_text_digest((relative_path, compute_file_digest(content)))

    @cached_property
    def _entries(self) -> set[str]:
        manifest = self.directory / MANIFEST_NAME
        return set(manifest.read_text("ascii", errors="replace").split()) if manifest.exists() else set()
