"""Write NIfTI masks and probability maps, with the organ names and colors that viewers display."""

import colorsys
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from monai_ext.errors import InputError
from monai_ext.io.files import NIFTI_SUFFIXES, has_suffix, require_content
from monai_ext.io.nifti import get_header_affine, open_nifti, parse_header
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.volume import Volume, iterate_slabs

# Only these fields are copied from the scan's header, whose text fields may identify the patient.
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
PROBABILITY_STEPS = 255
EXTENSION_PREFIX = b'{"monai_ext_'
ORGANS_EXTENSION_PREFIX = EXTENSION_PREFIX + b'organs":'
SLICER_FIRST_LINE = "# Color table file: id name R G B A"
ITKSNAP_FIRST_LINE = "# ITK-SNAP labels: id R G B opacity visible mesh name"
ORGAN_COLORS = {
    "spleen": (160, 90, 220),
    "pancreas": (250, 210, 40),
    "left_kidney": (40, 130, 240),
    "gallbladder": (50, 190, 80),
    "esophagus": (60, 220, 220),
    "liver": (225, 75, 55),
    "stomach": (250, 140, 200),
    "duodenum": (250, 145, 30),
    "right_kidney": (150, 190, 255),
    "aorta": (255, 0, 110),
    "inferior_vena_cava": (70, 70, 255),
    "portal_vein_and_splenic_vein": (0, 160, 150),
    "right_adrenal_gland": (190, 240, 90),
    "left_adrenal_gland": (255, 225, 190),
}


def get_organ_color(name: str) -> tuple[int, int, int]:
    """Return an organ's 8-bit RGB color. Names outside `ORGAN_COLORS` are hashed to a bright color."""
    if name in ORGAN_COLORS:
        return ORGAN_COLORS[name]
    checksum = zlib.crc32(name.encode())
    hue, saturation = checksum % 360 / 360, 0.45 + (checksum >> 16) % 4 * 0.15
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, 0.92))
    return red, green, blue


def write_mask(mask: Volume, path: str | Path, organs: Sequence[str]) -> None:
    """Write `mask` as uint8 to a NIfTI file. Id n is `organs[n - 1]`, or unused if that is ""."""
    path = Path(path)
    if not has_suffix(path, NIFTI_SUFFIXES):
        raise InputError(f"{path}: masks are written as NIfTI. Give a name that ends in .nii.gz or .nii.")
    if mask.array.dtype != np.uint8 and not 0 <= mask.array.min() <= mask.array.max() <= 255:
        raise ValueError(f"label ids must be in [0, 255], got [{mask.array.min()}, {mask.array.max()}]")
    header = build_geometry_header(mask)
    header.set_slope_inter(1, 0)
    header.set_intent("label")
    table = [
        {"id": n, "name": name, "rgb": get_organ_color(name)} for n, name in enumerate(organs, 1) if name
    ]
    _write_uint8_nifti(header, {"monai_ext_organs": table}, mask.array, path)


def write_probability(quantized: Volume, path: Path, organ: str) -> None:
    """Write probabilities quantized to [0, 255], with a scale factor that maps them to [0, 1]."""
    header = build_geometry_header(quantized)
    header.set_slope_inter(1 / PROBABILITY_STEPS, 0)
    _write_uint8_nifti(header, {"monai_ext_probability": organ}, quantized.array, path)


def _write_uint8_nifti(header: nib.Nifti1Header, extension: dict, array: np.ndarray, path: Path) -> None:
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", json.dumps(extension).encode()))
    header.set_data_dtype(np.uint8)
    is_gzip = has_suffix(path, ".gz")
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        # Without a file name and time in the gzip header, the bytes are reproducible.
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_gzip else nullcontext(file) as stream,
    ):
        header.write_to(stream)
        for slab in iterate_slabs(array.shape):
            stream.write(np.asfortranarray(array[slab], dtype=np.uint8).T.data)


def build_geometry_header(mask: Volume) -> nib.Nifti1Header:
    """Build a header from the scan's geometry fields, or from `mask.affine` if the grids differ."""
    if mask.header is not None:
        scan_header = parse_header(mask.header)
        scan_affine = get_header_affine(scan_header)
        has_same_affine = scan_affine is None or np.allclose(scan_affine, mask.affine, atol=1e-3)
        if has_same_affine and scan_header.get_data_shape()[:3] == mask.array.shape:
            header = type(scan_header)()
            header.set_data_shape(mask.array.shape)
            for field in GEOMETRY_FIELDS:
                header[field] = scan_header[field]
            return header
    header = nib.Nifti1Header()
    header.set_data_shape(mask.array.shape)
    header.set_qform(_remove_shear(mask.affine), "scanner")
    header.set_sform(mask.affine, "scanner")
    header.set_xyzt_units("mm")
    return header


def _remove_shear(affine: np.ndarray) -> np.ndarray:
    """Align the slice axis with the slice normal, as ITK does for gantry tilt. A qform has no shear."""
    normal, step = np.cross(affine[:3, 0], affine[:3, 1]), affine[:3, 2]
    orthogonal = np.array(affine, dtype=float)
    orthogonal[:3, 2] = normal / np.linalg.norm(normal) * np.linalg.norm(step) * np.sign(normal @ step)
    return orthogonal


def is_monai_ext_output(path: Path) -> bool:
    """Return whether the file has this module's header extension. Viewers drop it when they save a mask."""
    if not has_suffix(path, NIFTI_SUFFIXES):
        return False
    try:
        with open_nifti(path) as (header, _):
            is_marked = any(extension.content.startswith(EXTENSION_PREFIX) for extension in header.extensions)
            return is_marked and header.get_data_dtype() == np.uint8
    except (InputError, OSError):
        return False


def read_mask_organs(path: str | Path) -> list[str] | None:
    """Return the organ names stored in a mask, ordered by label id from 1, or None if it has none.

    An unused id, as in masks with another tool's label scheme, has the name "".

    Args:
        path: the mask file. Only its header is read.
    """
    path = Path(path)
    require_content(path)
    if not has_suffix(path, NIFTI_SUFFIXES):
        return None
    with open_nifti(path) as (header, _):
        for extension in header.extensions:
            if extension.content.startswith(ORGANS_EXTENSION_PREFIX):
                table = json.loads(extension.content)["monai_ext_organs"]
                return list_organs_by_id({organ["name"]: organ["id"] for organ in table})
    return None


def list_organs_by_id(label_ids: Mapping[str, int]) -> list[str]:
    """Return the list in which label id n is at index n - 1, with "" for unused ids."""
    names = {label_id: organ for organ, label_id in label_ids.items()}
    return [names.get(label_id, "") for label_id in range(1, max(names, default=0) + 1)]


def get_color_table_first_lines(stem: Path) -> dict[Path, str]:
    """Map the Slicer and ITK-SNAP table paths for `stem`, in that order, to their first lines."""
    return {Path(f"{stem}.ctbl"): SLICER_FIRST_LINE, Path(f"{stem}.itksnap.txt"): ITKSNAP_FIRST_LINE}


def write_slicer_color_table(path: str | Path, organs: Sequence[str]) -> None:
    """Write a 3D Slicer color table (.ctbl). Label id n is `organs[n - 1]`."""
    rows = [f"{label_id} {name} {rgb} 255" for label_id, name, rgb in _format_color_entries(organs)]
    _write_lines(path, [SLICER_FIRST_LINE, "0 background 0 0 0 0", *rows])


def write_itksnap_labels(path: str | Path, organs: Sequence[str]) -> None:
    """Write an ITK-SNAP label description file. Label id n is `organs[n - 1]`."""
    rows = [f'{label_id} {rgb} 1 1 1 "{name}"' for label_id, name, rgb in _format_color_entries(organs)]
    _write_lines(path, [ITKSNAP_FIRST_LINE, '0 0 0 0 0 0 0 "Clear Label"', *rows])


def _format_color_entries(organs: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    for label_id, name in enumerate(organs, 1):
        if name:  # Neither format can escape a space or a quote.
            yield label_id, re.sub(r'[\s"]', "_", name), " ".join(map(str, get_organ_color(name)))


def _write_lines(path: str | Path, lines: list[str]) -> None:
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", encoding="utf-8")
