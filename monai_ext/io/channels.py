"""Read scans other than one CT: MRI, or several channels in a 4D NIfTI or in nnU-Net's numbered files."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy

from monai_ext.errors import InputError
from monai_ext.io.files import get_case_name, has_suffix, require_content
from monai_ext.io.hounsfield import check_hounsfield
from monai_ext.io.nifti import build_nifti_volume, open_nifti
from monai_ext.io.scans import IN_MEMORY_NAME, convert_image, convert_to_scan, read_image, read_scan
from monai_ext.io.volume import Volume, VoxelArray

CT_CHANNELS = ("CT",)
FIRST_CHANNEL_SUFFIX = "_0000"
AFFINE_TOLERANCE_MM = 0.01


def is_ct_channel(name: str) -> bool:
    """Return whether a channel's name, such as "CT", "CTA" or "venous CT", denotes Hounsfield units."""
    return bool(re.search(r"(?<![a-z])(?:ce|nc)?ct(?:a|ce)?(?![a-z])", name, re.IGNORECASE))


def load_scan(
    image: Any,
    channels: Sequence[str] = CT_CHANNELS,
    orientation: str | None = None,
    series: str | None = None,
) -> Volume:
    """Load a scan that has `channels`. Only CT channels are checked for Hounsfield units.

    Args:
        image: a path, which for numbered files is that of `_0000`, or an image in memory.
        channels: the channels' names, in the order of the last axis or of the files' numbers.
        orientation: the direction of each array axis, such as "LPS". Used only if the header has none.
        series: the DICOM series to read. DICOM is read for `CT_CHANNELS` only.
    """
    is_path = isinstance(image, str | Path)
    if tuple(channels) == CT_CHANNELS:
        return read_scan(image, orientation, series) if is_path else convert_to_scan(image, orientation)
    if is_path:
        require_content(Path(image))
        paths = find_channel_paths(Path(image), len(channels))
        volumes = [volume for path in paths for volume in _read_volumes(path, orientation)]
    else:
        is_4d = isinstance(image, nib.Nifti1Pair) and image.ndim == 4
        parts = nib.four_to_three(image) if is_4d else [image]
        volumes = [convert_image(part, orientation, _convert_intensities) for part in parts]
    return _merge_channels(volumes, channels, image if is_path else IN_MEMORY_NAME)


def find_channel_paths(path: Path, channel_count: int) -> list[Path]:
    """Return `path`, followed by `_0001` and so on if it is the 3D `_0000` file of several channels."""
    stem = get_case_name(path)
    if channel_count == 1 or not stem.endswith(FIRST_CHANNEL_SUFFIX) or _is_4d_nifti(path):
        return [path]
    prefix, suffix = stem.removesuffix(FIRST_CHANNEL_SUFFIX), path.name[len(stem) :]
    return [path.with_name(f"{prefix}_{index:04d}{suffix}") for index in range(channel_count)]


def find_secondary_channel_paths(paths: Iterable[Path], channel_count: int) -> set[Path]:
    """Return the files that are read along with a `_0000` file in `paths`, and so are not cases."""
    return {secondary for path in paths for secondary in find_channel_paths(path, channel_count)[1:]}


def _is_4d_nifti(path: Path) -> bool:
    with suppress(InputError, OSError):  # Reading the voxels reports the error.
        if has_suffix(path, (".nii", ".nii.gz")):
            with open_nifti(path) as (header, _):
                return header["dim"][0] == 4 and header["dim"][4] > 1
    return False


def _read_volumes(path: Path, orientation: str | None) -> list[Volume]:
    if not _is_4d_nifti(path):
        return [read_image(path, orientation, _convert_intensities)]
    with open_nifti(path) as (header, stream):
        header.set_data_offset(max(header.get_data_offset(), header.single_vox_offset))
        channels = np.moveaxis(np.asarray(ArrayProxy(stream, header, mmap=False)), -1, 0)
        stream.read(1)  # gzip verifies its checksum at the end of the stream
    return [build_nifti_volume(header, array, path, orientation, _convert_intensities) for array in channels]


def _convert_intensities(voxels: VoxelArray) -> np.ndarray:
    """Return a float32 copy in which non-finite voxels, such as those outside a brain mask, are 0."""
    return np.nan_to_num(np.asarray(voxels).astype(np.float32), copy=False, posinf=0, neginf=0)


def _merge_channels(volumes: list[Volume], channels: Sequence[str], name: object) -> Volume:
    if len(volumes) != len(channels):
        raise InputError(
            f"{name}: has {len(volumes)} channel(s), not the {len(channels)} of {', '.join(channels)}. "
            "Give a 4D NIfTI with the channels last, or the first of the files case_0000, case_0001, ..."
        )
    first = volumes[0]
    for channel, volume in zip(channels, volumes, strict=True):
        has_same_affine = np.allclose(volume.affine, first.affine, rtol=0, atol=AFFINE_TOLERANCE_MM)
        if volume.array.shape != first.array.shape or not has_same_affine:
            raise InputError(
                f"{name}: channel {channel} is on another grid than {channels[0]}. Register and resample it."
            )
        if is_ct_channel(channel):
            check_hounsfield(volume.array, name)
    return replace(first, channels=tuple(zip(channels, (volume.array for volume in volumes), strict=True)))
