"""Label files that name their segments: Slicer's .seg.nrrd, DICOM SEG and RTSTRUCT."""

from pathlib import Path

from monai_ext.io.dicom.headers import DicomHeader, read_header
from monai_ext.io.files import FileStore, has_suffix, is_hidden, is_image_file, require_content
from monai_ext.io.segments.base import Segment, SegmentFile
from monai_ext.io.segments.dicom import DicomSeg, StructureSet
from monai_ext.io.segments.slicer import open_seg_nrrd, write_seg_nrrd

__all__ = [
    "Segment",
    "SegmentFile",
    "is_label_file",
    "open_segments",
    "write_seg_nrrd",
]


def open_segments(path: Path) -> SegmentFile | None:
    """Open a file with named segments. Return None for a plain label map or a directory."""
    require_content(path)
    if path.is_file() and has_suffix(path, (".nrrd", ".nhdr")):
        return open_seg_nrrd(path)
    if header := _read_dicom_label_header(path):
        return DicomSeg(header) if header.modality == "SEG" else StructureSet(path)
    return None


def is_label_file(path: Path) -> bool:
    """Return whether `path` has an image suffix, or contains a DICOM SEG or RTSTRUCT."""
    return is_image_file(path) or _read_dicom_label_header(path) is not None


def _read_dicom_label_header(path: Path) -> DicomHeader | None:
    if is_image_file(path) or has_suffix(path, ".zip") or is_hidden(path.name) or not path.is_file():
        return None
    header = read_header(FileStore(path), path)
    return header if header and header.contains_labels else None
