"""Parse the DICOM attributes that are needed to group, position and decode slices."""

import io
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import pydicom
from pydicom import uid
from pydicom.tag import Tag

from monai_ext.io.files import FileStore, has_suffix
from monai_ext.io.safe_write import compute_text_digest

CT_SOP_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
LABEL_MODALITIES = ("SEG", "RTSTRUCT")
# Patient ids that an anonymizer may assign to every patient.
PLACEHOLDER_PATIENT_IDS = ("", "anon", "anonymous", "anonymized", "anonymised", "unknown")
# Vendors' and the standard's terms for maximum and minimum intensity projections and 3D renderings.
PROJECTION_TERMS = re.compile(
    r"(?<![A-Z])((THICK|THIN)?MIP|(MIN|MAX)[ _]?IP|MAXIMUM|MINIMUM|VRT|(VOLUME|SURFACE)_RENDER)(?![A-Z])"
)
PIXEL_DATA_TAGS = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")  # little and big endian
PARSED_TAGS = [
    Tag(keyword)
    for keyword in (
        *("Modality", "ImageType", "StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber"),
        *("SeriesDescription", "FrameOfReferenceUID", "ImagePositionPatient", "ImageOrientationPatient"),
        *("PixelSpacing", "RescaleSlope", "RescaleIntercept", "Rows", "Columns", "NumberOfFrames"),
        *("SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation"),
        *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
        *("SOPClassUID", "SOPInstanceUID", "PatientID", "InstanceNumber", "SliceThickness"),
        *("AcquisitionNumber", "AcquisitionTime", "TemporalPositionIdentifier", "ConvolutionKernel"),
        "VolumeBasedCalculationTechnique",
    )
]
MAX_ZERO_RUN_BYTES = 1 << 20
MAX_CACHED_HEADERS = 20_000


@dataclass(frozen=True)
class PixelEncoding:
    """How a file stores its frames. `offset` is the start of the pixel data, or None in a deflated file."""

    file: Path
    rows: int
    columns: int
    frame_count: int
    bits_allocated: int
    bits_stored: int
    signed: bool
    transfer_syntax: str
    offset: int | None


@dataclass(frozen=True)
class Frame:
    """One slice, with its geometry in LPS millimeters.

    Attributes:
        index: the frame's index within its file.
        orientation: the direction along a row, then the direction down a column.
        spacing: the pixel spacing in the same order.
        slope: RescaleSlope, or None if it is missing. `intercept` is RescaleIntercept, likewise.
        acquisition_key: the attribute values that distinguish phases and reconstructions.
        instance_number: InstanceNumber, or `index` in a multi-frame file.
    """

    pixels: PixelEncoding
    index: int
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    slope: float | None
    intercept: float | None
    acquisition_key: tuple[str, ...]
    instance_number: float | None
    acquisition_time: str
    thickness: float | None


@dataclass(frozen=True)
class DicomHeader:
    """The parsed attributes of one file.

    Attributes:
        fallback_series_key: distinguishes series whose UIDs an anonymizer has removed.
        patient: a digest of PatientID, or "" if that is missing or a placeholder.
        is_projection: whether the pixels are a projection through a slab, such as a MIP.
        frames: empty for a file without positioned slices, such as a scout or a report.
    """

    file: Path
    modality: str = ""
    study: str = ""
    series_uid: str = ""
    series_number: str = ""
    fallback_series_key: str = ""
    patient: str = ""
    class_uid: str = ""
    instance_uid: str = ""
    frame_of_reference: str = ""
    is_projection: bool = False
    frames: tuple[Frame, ...] = ()
    damaged: bool = False

    @property
    def is_secondary_capture(self) -> bool:
        """Whether the SOP class is a single-frame or multi-frame secondary capture."""
        return self.class_uid.startswith(uid.SecondaryCaptureImageStorage)

    @property
    def contains_labels(self) -> bool:
        return self.modality in LABEL_MODALITIES


class _ZeroRunLimiter(io.RawIOBase):
    """Abort on a long run of zero bytes, which pydicom would parse as empty elements for minutes."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._zero_count = stream, 0
        self.name = ""  # pydicom reads this attribute

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        # A larger read is one element's value, which may validly be all zeros.
        is_zero_run = len(chunk) <= io.DEFAULT_BUFFER_SIZE and not any(chunk)
        self._zero_count = self._zero_count + len(chunk) if is_zero_run else 0
        if self._zero_count > MAX_ZERO_RUN_BYTES:
            raise ValueError(f"the header contains over {MAX_ZERO_RUN_BYTES} consecutive zero bytes")
        buffer[: len(chunk)] = chunk
        return len(chunk)


# Discovery, reading and export each need the same headers.
_header_cache: dict[tuple[Any, ...], DicomHeader | None] = {}


def read_header(store: FileStore, file: Path) -> DicomHeader | None:
    """Return the header of `file`, or None if it is not DICOM."""
    key = (file, *store.get_version(file))
    header = _header_cache.get(key)
    if header is None:
        with store.open(file) as stream:
            header = _parse_header(stream, file)
        if header is None and has_suffix(file, ".dcm"):
            header = DicomHeader(file, damaged=True)
        if len(_header_cache) >= MAX_CACHED_HEADERS:
            _header_cache.clear()
        _header_cache[key] = header
    return header


def _parse_header(stream: BinaryIO, file: Path) -> DicomHeader | None:
    prefix = stream.read(132)
    has_preamble = prefix[128:] == b"DICM"
    # Legacy files omit the preamble and start with an element of group 2 or 8.
    if not (has_preamble or prefix[:2] in (b"\x02\x00", b"\x08\x00")) or file.name.upper() == "DICOMDIR":
        return None
    stream.seek(0)
    stream, header = io.BufferedReader(_ZeroRunLimiter(stream)), DicomHeader(file)
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings may quote patient data
            dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True, specific_tags=PARSED_TAGS)
            patient_id = _get_text(dataset, "PatientID").strip()
            is_placeholder = patient_id.lower().strip("0-") in PLACEHOLDER_PATIENT_IDS
            frame_of_reference = _get_text(dataset, "FrameOfReferenceUID")
            class_uid, instance_uid = (
                _get_text(dataset, keyword) or _get_text(dataset.file_meta, f"MediaStorage{keyword}")
                for keyword in ("SOPClassUID", "SOPInstanceUID")
            )
            header = DicomHeader(
                file,
                modality=_get_text(dataset, "Modality"),
                study=_get_text(dataset, "StudyInstanceUID"),
                series_uid=_get_text(dataset, "SeriesInstanceUID"),
                series_number=_get_text(dataset, "SeriesNumber"),
                fallback_series_key=frame_of_reference + _get_text(dataset, "SeriesDescription"),
                patient="" if is_placeholder else compute_text_digest(patient_id),
                class_uid=class_uid,
                instance_uid=instance_uid,
                frame_of_reference=frame_of_reference,
                is_projection=_is_projection(dataset),
            )
            return replace(header, frames=_parse_frames(dataset, stream, file))
    except Exception:  # pydicom raises many exception types for a truncated or corrupt file
        return replace(header, damaged=True) if has_preamble else None


def _get_text(dataset: pydicom.Dataset, keyword: str) -> str:
    """Return an attribute as a string, or "" if it is missing or invalid for its VR."""
    try:
        value = dataset.get(keyword)
    except ValueError:
        return ""
    return "" if value is None else str(value)


def _get_number(dataset: pydicom.Dataset, keyword: str) -> float | None:
    try:
        return float(_get_text(dataset, keyword))
    except ValueError:
        return None


def _is_projection(dataset: pydicom.Dataset) -> bool:
    image_type = _get_text(dataset, "ImageType").upper()
    # The description of an original series may name a protocol that also produces a MIP.
    description = _get_text(dataset, "SeriesDescription").upper() if "DERIVED" in image_type else ""
    technique = _get_text(dataset, "VolumeBasedCalculationTechnique")
    return bool(PROJECTION_TERMS.search(f"{image_type} {technique} {description}"))


def _parse_frames(dataset: pydicom.FileDataset, stream: BinaryIO, file: Path) -> tuple[Frame, ...]:
    if "LOCALIZER" in _get_text(dataset, "ImageType").upper() or _get_text(dataset, "Modality") == "RTSTRUCT":
        return ()
    # A truncated file may contain only a prefix of its SOP class UID.
    class_uid = _get_text(dataset.file_meta, "MediaStorageSOPClassUID")
    is_ct_class = any(ct_class.startswith(class_uid) for ct_class in CT_SOP_CLASSES)
    frame_groups = dataset.get("PerFrameFunctionalGroupsSequence")
    has_position = bool(frame_groups or dataset.get("ImagePositionPatient"))
    is_slice = has_position and dataset.get("SamplesPerPixel", 1) == 1
    if not is_slice and not is_ct_class:
        return ()
    syntax = dataset.file_meta.get("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    # This raises for a truncated CT file, even one whose position was cut off.
    offset = None if syntax == uid.DeflatedExplicitVRLittleEndian else _find_pixel_offset(stream)
    if not is_slice:
        return ()
    pixels = PixelEncoding(
        file,
        rows=int(dataset.Rows),
        columns=int(dataset.Columns),
        frame_count=int(dataset.get("NumberOfFrames") or 1),
        bits_allocated=int(dataset.BitsAllocated),
        bits_stored=int(dataset.get("BitsStored") or dataset.BitsAllocated),
        signed=dataset.PixelRepresentation == 1,
        transfer_syntax=syntax,
        offset=offset,
    )
    frame_groups = frame_groups or [dataset]
    if len(frame_groups) != pixels.frame_count and is_ct_class:
        raise ValueError(f"{len(frame_groups)} positions for {pixels.frame_count} frames")
    shared_groups = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    return tuple(
        _parse_frame(pixels, index, [group, *shared_groups], dataset)
        for index, group in enumerate(frame_groups)
    )


def _find_pixel_offset(stream: BinaryIO) -> int:
    """Return the offset of the PixelData value, given a stream positioned at that element."""
    start, element = stream.tell(), stream.read(8)
    if element[:4] not in PIXEL_DATA_TAGS:
        raise ValueError("missing PixelData")
    return start + (12 if element[4:6] in (b"OW", b"OB", b"UN") else 8)


def _parse_frame(
    pixels: PixelEncoding, index: int, groups: list[pydicom.Dataset], dataset: pydicom.Dataset
) -> Frame:
    def get_macro(keyword: str) -> pydicom.Dataset:
        """Return the per-frame or shared functional group macro, or the top level of a classic file."""
        return next((group[keyword][0] for group in groups if group.get(keyword)), dataset)

    measures, content = get_macro("PixelMeasuresSequence"), get_macro("FrameContentSequence")
    rescale = get_macro("PixelValueTransformationSequence")
    slope, intercept = rescale.get("RescaleSlope"), rescale.get("RescaleIntercept")
    x, y, z = map(float, get_macro("PlanePositionSequence").ImagePositionPatient)
    row_spacing, column_spacing = map(float, measures.PixelSpacing)
    orientation = tuple(map(float, get_macro("PlaneOrientationSequence").ImageOrientationPatient))
    if len(orientation) != 6:
        raise ValueError(f"ImageOrientationPatient has {len(orientation)} values, expected 6")
    acquisition_key = (
        _get_text(dataset, "AcquisitionNumber"),
        _get_text(dataset, "TemporalPositionIdentifier"),
        *(_get_text(content, key) for key in ("FrameAcquisitionNumber", "TemporalPositionIndex", "StackID")),
        _get_text(get_macro("CTReconstructionSequence"), "ConvolutionKernel"),
        _get_text(dataset, "ImageType"),
    )
    acquisition_time = _get_text(content, "FrameAcquisitionDateTime") or _get_text(dataset, "AcquisitionTime")
    return Frame(
        pixels,
        index,
        position=(x, y, z),
        orientation=orientation,
        spacing=(column_spacing, row_spacing),
        slope=None if slope in (None, "", 0) else float(slope),
        intercept=None if intercept in (None, "") else float(intercept),
        acquisition_key=_intern_key(acquisition_key),
        instance_number=index if pixels.frame_count > 1 else _get_number(dataset, "InstanceNumber"),
        acquisition_time=acquisition_time,
        thickness=_get_number(measures, "SliceThickness"),
    )


@lru_cache(maxsize=64)
def _intern_key(key: tuple[str, ...]) -> tuple[str, ...]:
    """Share one tuple among the slices of an acquisition, since a batch may have a million slices."""
    return key
