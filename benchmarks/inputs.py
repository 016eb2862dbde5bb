"""Benchmark inputs derived from real scans."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
from isal import igzip
from nibabel.affines import apply_affine, from_matvec
from pydicom import uid
from pydicom.encaps import encapsulate
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext.io.scans import read_scan
from monai_ext.io.volume import LPS_TO_RAS

AIR_NOISE_HU = 8
ENCODERS = {
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, level=0, codecformat="j2k", reversible=True),
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, predictor=1),
}


def write_copies(scan: Path, count: int, output_dir: Path) -> Path:
    """Write `scan` `count` times, as int16, and return the directory."""
    volume = read_scan(scan)
    first = _write_int16_nifti(
        volume.array, volume.affine, output_dir / f"{count}_scans" / "scan0_0000.nii.gz"
    )
    for index in range(1, count):
        shutil.copy(first, first.with_name(f"scan{index}_0000.nii.gz"))
    return first.parent


def write_training_set(btcv_dir: Path, count: int, output_dir: Path) -> Path:
    """Repeat BTCV's training scans to `count` cases, with a split that trains on all of them."""
    description, dataset_dir = json.loads((btcv_dir / "dataset.json").read_bytes()), output_dir / "cases"
    items = []
    for index, item in zip(range(count), cycle(description["training"])):
        items.append({key: f"{key}sTr/case{index}.nii.gz" for key in ("image", "label")})
        for key, name in items[-1].items():
            (dataset_dir / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(btcv_dir / item[key], dataset_dir / name)
    (dataset_dir / "dataset.json").write_text(
        json.dumps({"labels": description["labels"], "training": items})
    )
    split = {"training": [f"case{index}" for index in range(count)], "validation": [], "test": []}
    (dataset_dir / "split.json").write_text(json.dumps(split))
    return dataset_dir


def write_whole_body(scan: Path, output_dir: Path, slice_count: int = 1500) -> Path:
    """Write `scan` at a third of its slice spacing, with its lowest slices repeated to `slice_count`."""
    volume = read_scan(scan)
    added_count = slice_count - 3 * volume.array.shape[2]
    indices = np.concatenate([np.arange(added_count) % 20, np.arange(slice_count - added_count) // 3])
    return _write_int16_nifti(
        volume.array.T[indices].T, volume.affine @ np.diag([1, 1, 1 / 3, 1]), output_dir / "whole_body.nii.gz"
    )


def write_oblique(scan: Path, output_dir: Path, degrees: Sequence[float] = (12, 0, 8)) -> Path:
    """Write `scan` resampled to a grid that is rotated about its center, by `degrees` about x, y and z."""
    volume = read_scan(scan)
    center = apply_affine(volume.affine, np.array(volume.array.shape) / 2)
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    affine = from_matvec(rotation, center - rotation @ center) @ volume.affine
    to_source = np.linalg.solve(volume.affine, affine)
    array = ndimage.affine_transform(volume.array, to_source, order=1, cval=volume.array.min())
    return _write_int16_nifti(array, affine, output_dir / "oblique.nii.gz")


def write_dicom_series(scan: Path, output_dir: Path, syntax: str = uid.ExplicitVRLittleEndian) -> Path:
    """Write `scan` as DICOM. Noise is added to clipped air, which would decode unrealistically fast."""
    volume, series_dir, rng = read_scan(scan), output_dir / syntax, np.random.default_rng(0)
    series_dir.mkdir()
    lps, min_hu = LPS_TO_RAS @ volume.affine, volume.array.min()
    data = pydicom.Dataset()
    data.file_meta = pydicom.dataset.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = syntax
    data.SOPClassUID, data.Modality = uid.CTImageStorage, "CT"
    data.StudyInstanceUID, data.SeriesInstanceUID, data.FrameOfReferenceUID = "2.25.1", "2.25.2", "2.25.3"
    data.ImageOrientationPatient = (lps[:3, :2] / volume.spacing[:2]).T.ravel().round(7).tolist()
    data.PixelSpacing = volume.spacing[1::-1].round(7).tolist()
    data.Columns, data.Rows, count = volume.array.shape
    data.SamplesPerPixel, data.PhotometricInterpretation, data.PixelRepresentation = 1, "MONOCHROME2", 0
    data.BitsAllocated, data.BitsStored, data.HighBit = 16, 12, 11
    data.RescaleSlope, data.RescaleIntercept = 1, -1024
    for index in range(count):
        plane = volume.array[:, :, index].T
        plane = np.where(plane == min_hu, rng.normal(-1000, AIR_NOISE_HU, plane.shape), plane)
        stored = np.clip(plane + 1024, 0, 4095).astype(np.uint16)
        data.SOPInstanceUID = f"2.25.4{index}"
        data.ImagePositionPatient = apply_affine(lps, (0, 0, index)).round(4).tolist()
        if syntax in ENCODERS:
            data.add_new("PixelData", "OB", encapsulate([ENCODERS[syntax](stored, bitspersample=12)]))
        else:
            data.add_new("PixelData", "OW", stored.tobytes())
        data.save_as(series_dir / f"{index}.dcm", enforce_file_format=True)
    return series_dir


def compute_mask_bbox(mask: Path) -> list[list[int]]:
    """Return the organs' bounding box with a margin of 10 mm, as voxel indices."""
    image = nib.load(mask)
    indices, margin = np.argwhere(np.asarray(image.dataobj)), np.ceil(10 / np.array(image.header.get_zooms()))
    return np.clip([indices.min(0) - margin, indices.max(0) + margin], 0, image.shape).astype(int).tolist()


def _write_int16_nifti(array: np.ndarray, affine: np.ndarray, path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    with igzip.open(path, "wb") as file:
        file.write(nib.Nifti1Image(array.round().astype(np.int16, copy=False), affine).to_bytes())
    return path
