"""Identify input files by name, and list and open them in directories and zip archives."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

from monai_ext.errors import InputError

NIFTI_SUFFIXES = (".nii.gz", ".nii")
NRRD_SUFFIXES = (".nrrd", ".nhdr")
ITK_SUFFIXES = (*NRRD_SUFFIXES, ".mha", ".mhd")
PAIR_SUFFIXES = (".hdr", ".hdr.gz")
IMAGE_SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES + PAIR_SUFFIXES
DETACHED_HEADER_SUFFIXES = (".nhdr", ".mhd")
SLICER_SUFFIXES = (".seg.nrrd", ".seg.nhdr")
DICOM_SUFFIXES = (".seg.dcm", ".rtstruct.dcm", ".dcm")


def has_suffix(path: str | Path, suffixes: str | tuple[str, ...]) -> bool:
    """Return whether the file name ends in one of the lowercase `suffixes`, ignoring case."""
    return Path(path).name.lower().endswith(suffixes)


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dot file or the metadata directory that macOS adds to zip archives."""
    return name.startswith(".") or name == "__MACOSX"


def is_image_file(path: str | Path) -> bool:
    """Return whether `path` has the name of a NIfTI, Analyze, NRRD or MetaImage file. It need not exist."""
    return has_suffix(path, IMAGE_SUFFIXES) and not is_hidden(Path(path).name)


def is_path_list(path: Path) -> bool:
    """Return whether `path` is a .txt file, which as an input is a list of paths."""
    return has_suffix(path, ".txt") and path.is_file()


def get_case_name(path: str | Path) -> str:
    """Return the file name without its format suffix: `a/Case.1.NII.GZ` gives `Case.1`."""
    name = Path(path).name
    for suffix in (*SLICER_SUFFIXES, *IMAGE_SUFFIXES, *DICOM_SUFFIXES, ".zip"):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def resolve_entry_path(path: Path) -> Path:
    """Return the path that readers open: the .hdr of an .img, the directory of a DICOMDIR, or `path`."""
    if path.name.upper() == "DICOMDIR" and path.is_file():
        return path.parent
    return _find_sibling(path, ".img", ".hdr") or path


def get_pair_data_path(header_path: Path) -> Path:
    """Return the .img path that belongs to an .hdr file. It need not exist."""
    default_path = header_path.with_name(f"{get_case_name(header_path)}.img")
    return _find_sibling(header_path, ".hdr", ".img") or default_path


def _find_sibling(path: Path, suffix: str, sibling_suffix: str) -> Path | None:
    """Find the file with the stem of `path` and `sibling_suffix`. Either file may be gzipped."""
    if not has_suffix(path, (suffix, f"{suffix}.gz")):
        return None
    stem = path.name[: path.name.lower().rindex(suffix)]
    endings = (sibling_suffix, f"{sibling_suffix}.gz")
    candidates = (path.with_name(stem + ending) for ending in (*endings, *map(str.upper, endings)))
    return next(filter(Path.is_file, candidates), None)


def require_content(path: Path) -> None:
    """Raise `InputError` if `path` does not exist or is an empty file."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path}: the file is empty. Copy or export it again.")


def walk_visible_files(
    root: Path, on_error: Callable[[OSError], object], exclude_dir: Path | None = None
) -> Iterator[Path]:
    """Yield the non-hidden files below `root` in sorted order, following symlinks that form no cycle."""
    excluded = exclude_dir.resolve() if exclude_dir else None
    for directory_name, subdirectories, file_names in os.walk(root, onerror=on_error, followlinks=True):
        directory = Path(directory_name)
        if directory != root and (directory.resolve() == excluded or _is_symlink_cycle(directory)):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        yield from (directory / name for name in sorted(file_names) if not is_hidden(name))


def _is_symlink_cycle(directory: Path) -> bool:
    return directory.is_symlink() and directory.resolve() in map(Path.resolve, directory.parents)


class FileStore:
    """List and open the files of a directory, a zip archive or a single file through one interface.

    An archive is never extracted to disk. Its members have paths such as `archive.zip/inner/name`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path = resolve_entry_path(path)
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[Path, zipfile.ZipInfo] = {}
        if path.is_file() and has_suffix(path, ".zip"):
            with self._translate_zip_errors():
                self._archive = zipfile.ZipFile(path)
            for member in self._archive.infolist():
                parts = [part for part in member.filename.split("/") if part not in ("", ".")]
                if not member.is_dir() and not any(map(is_hidden, parts)):
                    self._members[path.joinpath(*parts)] = member

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._archive:
            self._archive.close()

    def list_files(self) -> list[Path]:
        """Return the non-hidden files in sorted order."""
        if self._archive:
            return sorted(self._members)
        if self.path.is_dir():
            return [file for file in walk_visible_files(self.path, _raise_error) if file.is_file()]
        return [self.path]

    def get_version(self, file: Path) -> tuple[int, ...]:
        """Return a value that changes whenever `file` is modified or replaced."""
        status = (self.path if self._archive else file).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @contextmanager
    def open(self, file: Path) -> Iterator["io.BufferedReader[Any]"]:
        """Open `file` for binary reading."""
        if not self._archive:
            with file.open("rb") as stream:
                yield stream
            return
        # zipfile raises RuntimeError for encryption and for unsupported compression methods.
        with self._translate_zip_errors(RuntimeError):
            member = self._archive.open(self._members[file])
        with self._translate_zip_errors(), io.BufferedReader(cast(io.RawIOBase, member)) as stream:
            yield stream

    @contextmanager
    def _translate_zip_errors(self, *extra_types: type[Exception]) -> Iterator[None]:
        error_types: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError, *extra_types)
        try:
            yield
        except error_types as error:
            raise InputError(
                f"{self.path}: the zip is damaged, encrypted or uses an unsupported compression method. "
                "Copy it again, or extract it and give the directory."
            ) from error


def _raise_error(error: OSError) -> None:
    raise error
