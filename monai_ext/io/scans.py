"""Load a CT scan from disk or memory as a validated `Volume` in Hounsfield units.

SimpleITK and pydicom are imported on first use, since reading NIfTI needs neither.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from monai_ext.background import run_in_background
from monai_ext.errors import InputError
from monai_ext.io.files import (
    IMAGE_SUFFIXES,
    ITK_SUFFIXES,
    PAIR_SUFFIXES,
    FileStore,
    has_suffix,
    require_content,
    resolve_entry_path,
)
from monai_ext.io.hounsfield import check_hounsfield, convert_to_hounsfield
from monai_ext.io.nifti import build_nifti_volume, read_nifti, read_nifti_pair
from monai_ext.io.volume import (
    Volume,
    VoxelConverter,
    check_affine,
    validate_spatial_shape,
)

IN_MEMORY_NAME = "the image"

# Maps (path, orientation, series) to a function that waits for the prefetched scan, or returns None.
prefetched_scans: dict[tuple[Path, str | None, str | None], Callable[[], Volume | None]] = {}


def read_scan(path: str | Path, orientation: str | None = None, series: str | None = None) -> Volume:
    """Read a CT scan in Hounsfield units and in the file's axis order, as int16 or float32.

    Args:
        path: a NIfTI, NRRD or MetaImage file, or DICOM as a directory, a zip or one multi-frame file.
        orientation: the direction of each array axis, such as "LPS". Used only if the header has none.
        series: the number, token or UID of the DICOM series to read, if there are several.
    """
    get_prefetched = prefetched_scans.pop((Path(path).resolve(), orientation, series), None)
    return (get_prefetched and get_prefetched()) or _read_scan_from_disk(Path(path), orientation, series)


def _read_scan_from_disk(path: Path, orientation: str | None, series: str | None) -> Volume:
    require_content(path)
    path = resolve_entry_path(path)
    if path.is_file() and has_suffix(path, IMAGE_SUFFIXES):
        scan = read_image(path, orientation, partial(convert_to_hounsfield, name=path))
    else:
        from monai_ext.io.dicom.reader import read_dicom

        scan = read_dicom(path, series)
    check_hounsfield(scan.array, path)
    return scan


def read_image(path: Path, orientation: str | None, convert: VoxelConverter) -> Volume:
    """Read a NIfTI, Analyze, NRRD or MetaImage file, choosing the reader by suffix."""
    require_content(path)
    path = resolve_entry_path(path)
    if not (path.is_file() and has_suffix(path, IMAGE_SUFFIXES)):
        raise InputError(f"{path}: is not an image file. Expected a suffix in {', '.join(IMAGE_SUFFIXES)}.")
    if has_suffix(path, ITK_SUFFIXES):
        from monai_ext.io.itk_images import read_itk_image

        return read_itk_image(path, orientation, convert)
    return (read_nifti_pair if has_suffix(path, PAIR_SUFFIXES) else read_nifti)(path, orientation, convert)


def convert_to_scan(image: Any, orientation: str | None = None) -> Volume:
    """Validate and convert a `Volume`, a nibabel image or a SimpleITK image, as `read_scan` does a file.

    `image` is not modified, but the result may share its memory if it is int16.
    """

    def convert(voxels: Any) -> np.ndarray:
        # Load a nibabel proxy at once: it would decompress its file from the start for every slab.
        return convert_to_hounsfield(np.asarray(voxels), IN_MEMORY_NAME)

    scan = convert_image(image, orientation, convert)
    check_hounsfield(scan.array, IN_MEMORY_NAME)
    return scan


def convert_image(image: Any, orientation: str | None, convert: VoxelConverter) -> Volume:
    """Validate the geometry of an image in memory, and convert its voxels, as `read_image` does a file."""
    if isinstance(image, nib.Nifti1Pair):
        image.update_header()
        return build_nifti_volume(image.header, image.dataobj, IN_MEMORY_NAME, orientation, convert)
    if isinstance(image, nib.spatialimages.SpatialImage):
        image = Volume(np.asarray(image.dataobj), image.affine)
    if isinstance(image, Volume):
        shape = validate_spatial_shape(image.array.shape, IN_MEMORY_NAME)
        affine = np.asarray(image.affine, dtype=float)
        check_affine(affine, shape, IN_MEMORY_NAME)
        return Volume(convert(image.array.reshape(shape)), affine, image.header)
    if hasattr(image, "GetPixelID"):
        from monai_ext.io.itk_images import convert_itk_image

        return convert_itk_image(image, IN_MEMORY_NAME, convert)
    raise InputError(
        f"An image of type {type(image).__name__} has no affine. "
        "Give a nibabel image, a SimpleITK image or Volume(array, affine)."
    )


def start_background_read(path: Path, orientation: str | None, series: str | None) -> None:
    """Start reading a scan in a thread, for a later `read_scan` call with the same arguments."""
    versions = _get_file_versions(path)
    future = run_in_background(_read_scan_from_disk, path, orientation, series)

    def get_prefetched() -> Volume | None:
        # A series that was still being copied may have gained slices. `read_scan` reproduces any error.
        return future.result() if not future.exception() and _get_file_versions(path) == versions else None

    prefetched_scans[path.resolve(), orientation, series] = get_prefetched


def _get_file_versions(path: Path) -> dict[Path, tuple[int, ...]]:
    with FileStore(path) as store:
        return {file: store.get_version(file) for file in store.list_files()}
