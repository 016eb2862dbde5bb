"""Read NIfTI files, NIfTI .hdr/.img pairs and Analyze images, streaming the voxels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import Opener
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from monai_ext.errors import InputError
from monai_ext.io.files import get_pair_data_path, has_suffix
from monai_ext.io.volume import (
    Volume,
    VoxelConverter,
    build_affine,
    check_affine,
    is_well_conditioned,
    validate_spatial_shape,
)

MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # meters and microns; any other code means millimeters
DEFLATE_ERROR = cast(type[Exception], isal_zlib.error)  # isal's stub declares it as an instance.
READ_ERRORS = (OSError, EOFError, ValueError, KeyError, DEFLATE_ERROR, HeaderDataError, WrapStructError)


def get_header_class(header_bytes: bytes) -> type[nib.Nifti1Header]:
    """Return the NIfTI-1 or NIfTI-2 header class, given at least the first 8 bytes of a header."""
    return nib.Nifti2Header if header_bytes[4:7] in (b"n+2", b"ni2") else nib.Nifti1Header


def parse_header(header_bytes: bytes) -> nib.Nifti1Header:
    """Parse a NIfTI-1 or NIfTI-2 header without nibabel's automatic fixes."""
    header_class = get_header_class(header_bytes)
    return header_class(header_bytes[: header_class.sizeof_hdr], check=False)


@contextmanager
def open_nifti(path: Path) -> Iterator[tuple[nib.Nifti1Header, Any]]:
    """Yield the header and the open stream. Read errors inside the block become `InputError` too."""
    with igzip.open(path) if has_suffix(path, ".gz") else path.open("rb") as stream:
        try:
            header_class = get_header_class(stream.read(8))
            stream.seek(0)
            header = header_class.from_fileobj(stream, check=False)
            if header["magic"] != header_class.single_magic:
                raise ValueError("missing NIfTI magic string")
            yield header, stream
        except READ_ERRORS as error:
            raise InputError(
                f"{path}: is truncated, damaged or not a NIfTI file. Copy or export it again."
            ) from error


def _get_mm_per_unit(header: nib.Nifti1Header) -> float:
    return MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1.0)


def get_header_affine(header: nib.Nifti1Header) -> np.ndarray | None:
    """Return the affine in RAS millimeters: the sform if it is set and usable, else the qform, else None."""
    if header["sform_code"] > 0 and (is_well_conditioned(header.get_sform()) or header["qform_code"] <= 0):
        affine = header.get_sform()
    elif header["qform_code"] > 0:
        header = header.copy()
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard treats qfac 0 as 1
        header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
        affine = header.get_qform()
    else:
        return None
    affine[:3] *= _get_mm_per_unit(header)
    return affine


def build_nifti_volume(
    header: nib.Nifti1Header, voxels: Any, name: object, orientation: str | None, convert: VoxelConverter
) -> Volume:
    """Validate `header`, then load `voxels`, which is an array or a nibabel proxy."""
    shape = validate_spatial_shape(voxels.shape, name)
    if voxels.dtype.kind not in "biuf":
        raise InputError(f"{name}: contains RGB or complex voxels. Save one scalar per voxel.")
    affine = get_header_affine(header)
    if affine is None:
        affine = build_affine(orientation, header["pixdim"][1:4] * _get_mm_per_unit(header), name)
    check_affine(affine, shape, name)
    return Volume(convert(voxels.reshape(shape)), affine, header.binaryblock)


def read_nifti(path: Path, orientation: str | None, convert: VoxelConverter) -> Volume:
    """Read a .nii or .nii.gz file."""
    with open_nifti(path) as (header, stream):
        header.set_data_offset(max(header.get_data_offset(), header.single_vox_offset))
        proxy = ArrayProxy(stream, header, mmap=False)
        volume = build_nifti_volume(header, proxy, path, orientation, convert)
        stream.read(1)  # gzip verifies its checksum at the end of the stream
    return volume


def read_nifti_pair(path: Path, orientation: str | None, convert: VoxelConverter) -> Volume:
    """Read a NIfTI or Analyze pair, given its .hdr file. Analyze has no orientation."""
    data_path = get_pair_data_path(path)
    if not data_path.is_file():
        raise InputError(f"{path}: the voxel data is in {data_path.name}, which is missing. Copy both files.")
    try:
        with Opener(str(path)) as stream:
            header = parse_header(stream.read(nib.Nifti2Header.sizeof_hdr))
        if header["sizeof_hdr"] != header.sizeof_hdr:
            raise ValueError("neither NIfTI nor Analyze")
        if header["magic"] != header.pair_magic:  # Analyze uses these bytes for other fields
            header["qform_code"] = header["sform_code"] = header["xyzt_units"] = 0
        with Opener(str(data_path)) as stream:
            proxy = ArrayProxy(stream.fobj, header, mmap=False)
            return build_nifti_volume(header, proxy, path, orientation, convert)
    except READ_ERRORS as error:
        raise InputError(
            f"{path}: this file or {data_path.name} is truncated, damaged, or neither NIfTI nor Analyze. "
            "Copy or export both again."
        ) from error
