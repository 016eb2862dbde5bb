"""Read and write NRRD and MetaImage files with SimpleITK.

ITK receives only ASCII paths: it aborts on a path that is not UTF-8, and fails on non-ASCII ones on Windows.
"""

import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import SimpleITK as sitk

from monai_ext.errors import InputError
from monai_ext.io.files import NRRD_SUFFIXES, has_suffix
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.volume import (
    LPS_TO_RAS,
    Volume,
    VoxelConverter,
    build_affine,
    check_affine,
    validate_spatial_shape,
)

STDERR_FD = 2
MAX_HEADER_BYTES = 2**20
# NRRD's other spaces, such as 3D-right-handed and scanner-xyz, are not patient coordinates.
NRRD_PATIENT_SPACE = re.compile(rb"^space:\s*(right|left|RAS|LAS|LPS)", re.MULTILINE | re.IGNORECASE)
# MetaImage has three names for the direction matrix. ITK ignores AnatomicalOrientation.
METAIMAGE_DIRECTION = re.compile(rb"^\s*(TransformMatrix|Rotation|Orientation)\s*[=:]", re.MULTILINE)
DATA_FILE_FIELD = re.compile(rb"^\s*(?:data ?file:|ElementDataFile\s*=)[ \t]*([^\r\n]*)", re.MULTILINE)
_stderr_lock = threading.Lock()


def read_itk_image(path: Path, orientation: str | None, convert: VoxelConverter) -> Volume:
    """Read an NRRD or MetaImage file. `orientation` applies only if the header has none."""
    is_nrrd = has_suffix(path, NRRD_SUFFIXES)
    try:
        with open_itk_reader(path) as reader:
            shape, affine = _get_geometry(reader, reader.GetNumberOfComponents(), path)
            if not header_has_orientation(path):
                affine = build_affine(orientation, reader.GetSpacing(), path)
            check_affine(affine, shape, path)
            image = reader.Execute()
    except (RuntimeError, ValueError, FileNotFoundError) as error:
        raise InputError(
            f"{path}: is truncated, damaged or not {'an NRRD' if is_nrrd else 'a MetaImage'} file. "
            "Copy or export it again."
        ) from error
    return Volume(convert(_get_writable_view(image).reshape(shape)), affine)


@contextmanager
def open_itk_reader(path: Path) -> Iterator[sitk.ImageFileReader]:
    """Yield a reader that has read the header of `path`. Call its `Execute` inside the block."""
    is_nrrd = has_suffix(path, NRRD_SUFFIXES)
    with _alias_as_ascii(path) as ascii_path, nullcontext() if is_nrrd else _suppress_stderr():
        reader = sitk.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(str(ascii_path))
        reader.ReadImageInformation()
        yield reader


def write_nrrd(image: sitk.Image, path: Path) -> None:
    """Write `image` atomically as a compressed NRRD file."""
    with TemporaryDirectory() as directory, write_atomically(path) as temporary_path:
        ascii_path = Path(directory, "image.nrrd")
        sitk.WriteImage(image, str(ascii_path), useCompression=True, compressionLevel=1)
        shutil.copyfile(ascii_path, temporary_path)


def build_itk_image(volume: Volume) -> sitk.Image:
    """Copy `volume` to a SimpleITK image, whose coordinates are LPS."""
    image, lps_affine = sitk.GetImageFromArray(volume.array.T), LPS_TO_RAS @ volume.affine
    image.SetSpacing(volume.spacing.tolist())
    image.SetDirection((lps_affine[:3, :3] / volume.spacing).ravel().tolist())
    image.SetOrigin(lps_affine[:3, 3].tolist())
    return image


def convert_itk_image(image: sitk.Image, name: object, convert: VoxelConverter) -> Volume:
    """Convert a SimpleITK image to a `Volume`. `convert` receives a read-only view of its voxels."""
    shape, affine = _get_geometry(image, image.GetNumberOfComponentsPerPixel(), name)
    check_affine(affine, shape, name)
    return Volume(convert(sitk.GetArrayViewFromImage(image).T.reshape(shape)), affine)


def header_has_orientation(path: Path) -> bool:
    """Return whether an NRRD or MetaImage header has patient orientation. Without it, ITK assumes LPS."""
    pattern = NRRD_PATIENT_SPACE if has_suffix(path, NRRD_SUFFIXES) else METAIMAGE_DIRECTION
    return bool(pattern.search(_read_header_bytes(path)))


def _read_header_bytes(path: Path) -> bytes:
    """Return the text header, without any voxel data that follows it."""
    with path.open("rb") as file:
        content = file.read(MAX_HEADER_BYTES)
    end = rb"(?<=\n)\r?\n" if has_suffix(path, NRRD_SUFFIXES) else rb"(?i)ElementDataFile\s*=\s*LOCAL\s"
    return re.split(end, content, maxsplit=1)[0]


@contextmanager
def _alias_as_ascii(path: Path) -> Iterator[Path]:
    """Yield `path` if it is ASCII, otherwise an equivalent file in a temporary directory."""
    if str(path).isascii():
        yield path
        return
    with TemporaryDirectory() as directory:
        alias, header = Path(directory, f"image{path.suffix.lower()}"), _read_header_bytes(path)
        if field := DATA_FILE_FIELD.search(header):
            alias.write_bytes(_link_data_files(field, path.parent, Path(directory)))
        else:
            _link_or_copy(path, alias)
        yield alias


def _link_data_files(field: re.Match[bytes], source_dir: Path, target_dir: Path) -> bytes:
    """Link the data files of a detached header into `target_dir`, and return the header with their names."""
    header, value = field.string, field[1].strip()
    if value.startswith(b"LIST"):
        names = [line.strip() for line in header[field.end() :].splitlines() if line.strip()]
        new_value, remainder = b"\n".join([value, *(b"%d.raw" % n for n in range(len(names)))]), b"\n"
    elif numbered := re.fullmatch(rb"(.*%\d*d.*?) +(-?\d+) +(-?\d+) +(-?\d+)( +\d+)?", value):
        start, stop, step = map(int, numbered.group(2, 3, 4))
        names = [numbered[1] % n for n in range(start, stop + (1 if step > 0 else -1), step)]
        new_value, remainder = (
            b"%%d.raw 0 %d 1%s" % (len(names) - 1, numbered[5] or b""),
            header[field.end() :],
        )
    else:
        names, new_value, remainder = [value], b"0.raw", header[field.end() :]
    for index, name in enumerate(names):
        _link_or_copy(source_dir / os.fsdecode(name), target_dir / f"{index}.raw")
    return header[: field.start(1)] + new_value + remainder


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source.absolute())
    except OSError:  # Windows requires a privilege for symlinks
        shutil.copyfile(source, target)


def _get_geometry(image: Any, channel_count: int, name: object) -> tuple[tuple[int, int, int], np.ndarray]:
    """Return the shape and RAS affine of an image, or of a reader that has read the header."""
    shape = validate_spatial_shape([*image.GetSize(), *([channel_count] if channel_count > 1 else [])], name)
    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes[:3, :3], image.GetOrigin()[:3]
    return shape, LPS_TO_RAS @ affine


def _get_writable_view(image: sitk.Image) -> np.ndarray:
    """Return the image's buffer as a writable array that keeps the image alive, to avoid a copy."""
    interface = dict(sitk.GetArrayViewFromImage(image).__array_interface__)
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=image)).T


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which ITK's MetaImage reader prints unconditionally."""
    with _stderr_lock, Path(os.devnull).open("wb") as devnull:
        original_fd = os.dup(STDERR_FD)
        os.dup2(devnull.fileno(), STDERR_FD)
        try:
            yield
        finally:
            os.dup2(original_fd, STDERR_FD)
            os.close(original_fd)
