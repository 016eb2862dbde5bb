"""A disk cache of values computed from cases, shared by all of a user's runs.

An entry's key is a digest of the case's files, the computation's settings and this package's source, so a
stale entry is never found. Entries contain patients' voxels and are unpickled. The directory must therefore
be private to the user, and each entry's SHA-256 digest is verified before it is loaded.
"""

import hashlib
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from monai_ext.errors import InputError
from monai_ext.io.channels import CT_CHANNELS, find_channel_paths
from monai_ext.io.discovery import ScanSource, compute_source_digest
from monai_ext.io.files import (
    DETACHED_HEADER_SUFFIXES,
    PAIR_SUFFIXES,
    FileStore,
    get_pair_data_path,
    has_suffix,
    resolve_entry_path,
)
from monai_ext.io.safe_write import compute_file_digest, compute_text_digest, write_atomically

DIRECTORY_NAME = "monai_ext_cases"
ENTRY_SUFFIX = ".entry"
OBSOLETE_ENTRY_SUFFIX = ".cached"  # The format of 0.5.0.
DIGEST_BYTES = 32
DEFAULT_MAX_GB = 50
MIN_FREE_BYTES = 5e9
MAX_UNUSED_SECONDS = 30 * 24 * 3600
# Smaller entries skip eviction, which lists the whole directory.
MIN_EVICTING_BYTES = 100_000
# On the coarsest file systems, a file younger than this can change again without a new timestamp.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
LIBRARIES = ("monai", "nibabel", "numpy", "pydicom", "scipy", "SimpleITK", "torch")
# Item keys that do not affect a case's voxels.
METADATA_KEYS = ("name", "patient", "split", "drawn", "repeats")


@dataclass(frozen=True)
class CacheDirectory:
    """A private, size-limited directory in which any of the user's processes may add or remove files.

    A file's modification time is the time of its last use. Files used since `open_time` are not evicted,
    or a dataset larger than `max_bytes` would evict itself.
    """

    path: Path
    max_bytes: float
    open_time: float

    @classmethod
    def from_environment(cls) -> Self:
        """Open the directory that `MONAI_EXT_CACHE` and `MONAI_EXT_CACHE_GB` specify."""
        max_gb = os.environ.get("MONAI_EXT_CACHE_GB") or str(DEFAULT_MAX_GB)
        if not max_gb.replace(".", "", 1).isdecimal():
            raise InputError(
                f"MONAI_EXT_CACHE_GB must be a number of gigabytes, or 0 for no cache, got {max_gb!r}."
            )
        return cls(_get_cache_path(), float(max_gb) * 1e9, time.time())

    def ensure_private(self) -> bool:
        """Create the directory if the cache is enabled, and return whether only this user can access it."""
        if not self.max_bytes:
            return False
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.name != "posix":
                return True
            status = self.path.lstat()
            # A directory that others could write to may already contain their pickles.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return False
            if status.st_mode & 0o077:
                self.path.chmod(0o700)
            return not self.path.lstat().st_mode & 0o077
        except OSError:
            return False

    def touch(self, key: str) -> bool:
        """Mark an entry as used, and return whether it exists."""
        with suppress(OSError):
            os.utime(self._get_path(key), (time.time(),) * 2)  # The kernel's timestamp may lag time.time().
        return os.path.isfile(self._get_path(key))  # noqa: PTH113  Path.is_file raises PermissionError.

    def read(self, key: str) -> memoryview | None:
        """Return an entry's payload, or None if it is missing or does not match its digest."""
        with suppress(OSError):
            if self.ensure_private() and self.touch(key):
                content = memoryview(self._get_path(key).read_bytes())
                if content[:DIGEST_BYTES] == _compute_entry_digest(key, content[DIGEST_BYTES:]):
                    return content[DIGEST_BYTES:]
        return None

    def write(self, key: str, payload: bytes) -> bool:
        """Store a payload after its digest. Return False if it does not fit or cannot be written."""
        with suppress(OSError):
            if self.ensure_private() and (len(payload) < MIN_EVICTING_BYTES or self.evict(len(payload))):
                with write_atomically(self._get_path(key)) as temporary_path:
                    temporary_path.write_bytes(_compute_entry_digest(key, payload) + payload)
                return self.touch(key)
        return False

    def evict(self, required_bytes: int = 0) -> bool:
        """Remove expired entries, then the least recently used. Return whether `required_bytes` fit."""
        files = []
        for path in self.path.glob(f"*{ENTRY_SUFFIX}"):  # Includes a killed process's partial files.
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        available_bytes = min(
            self.max_bytes - sum(size for _, size, _ in files),
            shutil.disk_usage(self.path).free - MIN_FREE_BYTES,
        )
        for use_time, size, path in sorted(files):
            is_expired = use_time < time.time() - MAX_UNUSED_SECONDS
            if is_expired or (available_bytes < required_bytes and use_time < self.open_time):
                path.unlink(missing_ok=True)
                available_bytes += size
        return available_bytes >= required_bytes

    def remove_obsolete_entries(self) -> None:
        for path in self.path.glob(f"*{OBSOLETE_ENTRY_SUFFIX}"):
            path.unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self.path / f"{key}{ENTRY_SUFFIX}"


@dataclass(frozen=True)
class FileState:
    """The state of an image file, a header and data pair, or a DICOM directory.

    `version` changes when any of its files is written, replaced, added or removed.
    """

    path: Path
    version: str
    change_time_ns: int

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        path = resolve_entry_path(Path(path))
        if has_suffix(
            path, DETACHED_HEADER_SUFFIXES
        ):  # The header can name any data file, so it must be read.
            return cls(path, compute_source_digest(ScanSource("", path)), 0)
        statuses = {str(file): file.stat() for file in _list_image_files(path)}
        versions = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()]
        return cls(
            path, compute_text_digest(versions), max((s.st_ctime_ns for s in statuses.values()), default=0)
        )

    def compute_digest(self) -> str:
        """Hash the files' content, regardless of their names."""
        if has_suffix(self.path, DETACHED_HEADER_SUFFIXES):
            return self.version
        return compute_text_digest(sorted(map(compute_file_digest, _list_image_files(self.path))))


@dataclass(frozen=True)
class CacheEntry:
    """A handle to one cached value. Without a `directory`, it never exists and stores nothing."""

    directory: CacheDirectory | None = None
    key: str = ""
    file_states: tuple[FileState, ...] = ()

    def derive_entry(self, name: str) -> Self:
        """Return the handle to another value of the same case."""
        return replace(self, key=compute_text_digest((self.key, name)))

    def exists(self) -> bool:
        return self.directory is not None and self.directory.touch(self.key)

    def read(self) -> Any:
        """Return the value, or None if it is missing or corrupt."""
        payload = self.directory.read(self.key) if self.directory else None
        return None if payload is None else pickle.loads(payload)

    def write(self, value: Any) -> bool:
        """Store `value`, unless the case's files changed during its computation. Return whether it was."""
        with suppress(OSError, InputError):
            if self.directory and all(FileState.from_path(s.path) == s for s in set(self.file_states)):
                return self.directory.write(self.key, pickle.dumps(value))
        return False

    def read_or_compute[T](self, compute: Callable[[], T]) -> T:
        if (value := self.read()) is None:
            self.write(value := compute())
        return value


class CaseCache:
    """Map cases to cache entries. Each file is inspected once, so create an instance per pass over the cases.

    Args:
        directory: the directory of a previous pass, whose entries then remain protected from eviction.
    """

    def __init__(self, directory: CacheDirectory | None = None) -> None:
        self.directory = directory or CacheDirectory.from_environment()
        self.is_enabled = self.directory.ensure_private()
        self._get_file_state = cache(FileState.from_path)
        self._get_file_digest = cache(FileState.compute_digest)
        if directory is None:
            with suppress(OSError):
                self.directory.remove_obsolete_entries()
                if self.is_enabled:
                    self.directory.evict()

    def get_entry(self, item: dict[str, Any], settings: object) -> CacheEntry:
        """Return the entry for one computation on one case.

        Args:
            item: a data list item from `load_dataset`.
            settings: plain values that distinguish this computation from any other.
        """
        # If the files are missing or unreadable, `read_case` reports why.
        with suppress(KeyError, TypeError, OSError, InputError):
            if self.is_enabled:
                paths, fields = _separate_paths(item)
                entry = CacheEntry(self.directory, "", tuple(map(self._get_file_state, paths)))
                key = compute_text_digest(
                    (self._get_content_digest(entry), fields, settings, _compute_code_digest())
                )
                return replace(entry, key=key)
        return CacheEntry()

    def _get_content_digest(self, entry: CacheEntry) -> str:
        """Hash a case's files. The digest is itself cached for as long as their versions are unchanged."""
        states = entry.file_states

        def compute_digest() -> str:
            return compute_text_digest([self._get_file_digest(state) for state in states])

        age_ns = self.directory.open_time * 1e9 - max(state.change_time_ns for state in states)
        if age_ns < TIMESTAMP_RESOLUTION_NS:
            return compute_digest()
        return entry.derive_entry(compute_text_digest([s.version for s in states])).read_or_compute(
            compute_digest
        )


def _get_cache_path() -> Path:
    with suppress(RuntimeError):  # Raised for a user id with neither $HOME nor a passwd entry.
        if parent := os.environ.get("MONAI_EXT_CACHE") or os.environ.get("XDG_CACHE_HOME"):
            return Path(parent, DIRECTORY_NAME).expanduser().resolve()
        home = Path.home()
        if os.access(home / ".cache", os.W_OK) or os.access(home, os.W_OK):
            return (home / ".cache" / DIRECTORY_NAME).resolve()
    # Not resolved, so that `ensure_private` rejects a symbolic link in the shared directory.
    return Path(tempfile.gettempdir(), f"{DIRECTORY_NAME}_{os.geteuid()}")


def _compute_entry_digest(key: str, payload: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()


@cache
def _compute_code_digest() -> str:
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_text_digest(
        ([compute_file_digest(module) for module in modules], [version(name) for name in LIBRARIES])
    )


def _list_image_files(path: Path) -> list[Path]:
    if path.is_dir():
        return FileStore(path).list_files()
    return [path, get_pair_data_path(path)] if has_suffix(path, PAIR_SUFFIXES) else [path]


def _separate_paths(item: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the paths that `read_case` opens, and the item's other fields that affect its result."""
    fields = {key: value for key, value in item.items() if key not in (*METADATA_KEYS, "image", "label")}
    if "segments" in item:
        label_paths = [path for path, _ in item["segments"].values()]
        fields["segments"] = {organ: numbers for organ, (_, numbers) in item["segments"].items()}
    elif "masks" in item:
        label_paths, fields["masks"] = list(item["masks"].values()), list(item["masks"])
    else:
        label_paths = [item["label"]]
    image_paths = find_channel_paths(Path(item["image"]), len(item.get("channels", CT_CHANNELS)))
    return [*map(str, image_paths), *label_paths], fields
