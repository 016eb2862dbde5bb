"""The attributes that SEG and RTSTRUCT share: patient and study, source image references, organ codes."""

import importlib.util
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, config, dcmread, uid
from pydicom.charset import python_encoding
from pydicom.sr.coding import Code
from pydicom.valuerep import validate_value

from monai_ext import __version__
from monai_ext.errors import InputError, ResourceError
from monai_ext.io.dicom.geometry import SliceStack, stack_frames
from monai_ext.io.dicom.headers import DicomHeader, Frame
from monai_ext.io.dicom.series import select_series
from monai_ext.io.files import FileStore, is_image_file, require_content
from monai_ext.io.labels import resample_labels
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.volume import Volume

PRODUCT_NAME = "monai-ext"
UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
# Type 2 attributes must be present but may be empty. Anonymizers often remove them.
TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"),
    *("StudyDate", "StudyTime", "ReferringPhysicianName"),
)
ENUMERATED_VALUES = {
    "PatientSex": ("M", "F", "O"),
    "PatientIdentityRemoved": ("YES", "NO"),
    "LossyImageCompression": ("00", "01"),
}
# The patient and study groups. Pixel and acquisition groups are not copied.
COPIED_GROUPS = (0x0008, 0x0010, 0x0012, 0x0020, 0x0032, 0x0038)
LOSSY_KEYWORDS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
UTF_8, LATIN_1 = "ISO_IR 192", "ISO_IR 100"
TEXT_VRS = ("PN", "LO", "SH", "ST", "LT", "UC", "UT")
MAX_LABEL_BYTES = 64  # Segment Label and ROI Name have the VR LO.
LATERALITIES = {"left", "right"}
# Organs whose SNOMED CT concept has a different name in pydicom's tables.
CONCEPT_NAMES = {
    "adrenal": "AdrenalGland",
    "gall_bladder": "Gallbladder",
    "oesophagus": "Esophagus",
    "portal_vein_and_splenic_vein": "PortalVein",  # The standard has no code for their union.
    "postcava": "InferiorVenaCava",
    "thyroid_gland": "Thyroid",
    "urinary_bladder": "Bladder",
}


@dataclass(frozen=True)
class SourceSeries:
    """The series that an export references."""

    stack: SliceStack
    frames: list[Frame]  # one per slice
    labels: np.ndarray  # the mask, resampled to `frames`
    attributes: Dataset  # a conformant copy of the first slice's patient and study attributes
    headers: dict[Path, DicomHeader]  # by file, with every UID set

    def build_reference(self, frame: Frame, include_frame_number: bool = True) -> Dataset:
        """Build a sequence item that references `frame`, or its whole instance."""
        header = self.headers[frame.pixels.file]
        item = build_item(
            ReferencedSOPClassUID=header.class_uid, ReferencedSOPInstanceUID=header.instance_uid
        )
        if frame.pixels.frame_count > 1 and include_frame_number:
            item.ReferencedFrameNumber = frame.index + 1
        return item

    def format_label(self, name: str, label_id: int) -> str:
        """Convert an organ name to a valid LO value. A truncated name ends in `~label_id` to stay unique."""
        encoding = python_encoding[self.attributes.SpecificCharacterSet]
        encoded = re.sub(r"[\\\x00-\x1f]", " ", name).encode(encoding, "xmlcharrefreplace")
        suffix = f"~{label_id}" if len(encoded) > MAX_LABEL_BYTES else ""
        return encoded[: MAX_LABEL_BYTES - len(suffix)].decode(encoding, "ignore") + suffix

    def build_instance_references(self) -> dict[str, list[Dataset]]:
        """Build one reference per source instance, grouped by Series Instance UID."""
        references = defaultdict(list)
        for file, frame in {frame.pixels.file: frame for frame in self.frames}.items():
            reference = self.build_reference(frame, include_frame_number=False)
            references[self.headers[file].series_uid].append(reference)
        return references


def require_dicom_extra() -> None:
    """Raise `ResourceError` unless highdicom is installed."""
    if importlib.util.find_spec("highdicom") is None:
        raise ResourceError(
            'DICOM SEG and RTSTRUCT need highdicom, the dicom extra: pip install "highdicom>=0.28"'
        )


@contextmanager
def suppress_header_warnings() -> Iterator[None]:
    """Suppress pydicom's and highdicom's warnings about source headers, which can quote patient names."""
    logger = logging.getLogger("highdicom")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def read_source_series(mask: Volume, path: Path, series: str | None, out_path: Path) -> SourceSeries:
    """Read the headers of a series, and resample `mask` to its slices in patient coordinates."""
    require_dicom_extra()
    require_content(path)
    if is_image_file(path):
        raise InputError(f"{path}: DICOM SEG and RTSTRUCT refer to DICOM slices. Specify a DICOM series.")
    with FileStore(path) as store:
        selected = select_series(store, series)
        if out_path.exists() and out_path.resolve() in {file.resolve() for file in (path, *selected.files)}:
            raise InputError(f"{out_path}: is part of the input. Specify another output path.")
        stack = stack_frames(selected.frames, path)
        frames = [duplicates[0] for duplicates in stack.slices]
        with store.open(frames[0].pixels.file) as stream:
            attributes = _extract_attributes(dcmread(stream, stop_before_pixels=True, force=True))
    headers = {
        header.file: replace(
            header,
            class_uid=header.class_uid or uid.CTImageStorage,
            instance_uid=header.instance_uid or uid.generate_uid(),
            series_uid=header.series_uid or attributes.SeriesInstanceUID,
        )
        for header in selected.headers
    }
    labels = resample_labels(mask, Volume(np.broadcast_to(np.uint8(0), stack.shape), stack.affine))
    if not stack.is_uniform:
        labels = labels[:, :, stack.grid_indices.round().astype(int)]
    return SourceSeries(stack, frames, labels.astype(np.uint8, copy=False), attributes, headers)


def build_instance_arguments(source: SourceSeries, series_number: int) -> dict[str, Any]:
    """Build highdicom's arguments for a new instance in a new series."""
    return {
        "series_instance_uid": uid.generate_uid(),
        "series_number": series_number,
        "sop_instance_uid": uid.generate_uid(),
        "instance_number": 1,
        "manufacturer": PRODUCT_NAME,
        "manufacturer_model_name": PRODUCT_NAME,
        "software_versions": __version__,
        "device_serial_number": "0",
        "series_description": "Organs (research use only)",
        "specific_character_set": source.attributes.SpecificCharacterSet,
    }


def save_dataset(dataset: Dataset, path: Path) -> None:
    """Write `dataset` atomically as a DICOM file."""
    with write_atomically(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def build_item(**values: Any) -> Dataset:
    """Build a sequence item from DICOM keywords and their values."""
    item = Dataset()
    item.update(values)  # type: ignore[arg-type]  # pydicom also accepts keywords
    return item


def get_organ_code(name: str) -> tuple[Code, Code | None]:
    """Return an organ's SNOMED CT concept and its laterality, if any. An unknown name maps to "Organ"."""
    from pydicom.sr.codedict import codes

    words = name.lower().replace(" ", "_").split("_")
    laterality = next((getattr(codes.SCT, word.title()) for word in words if word in LATERALITIES), None)
    organ = "_".join(word for word in words if word not in LATERALITIES)
    concept = CONCEPT_NAMES.get(organ, organ.title().replace("_", ""))
    return getattr(codes.SCT, concept, codes.SCT.Organ), laterality


def build_organ_item(name: str) -> Dataset:
    """Build the code sequence item of an organ, with its laterality as a modifier."""
    item, *modifiers = (
        build_item(
            CodeValue=code.value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning
        )
        for code in get_organ_code(name)
        if code is not None
    )
    if modifiers:
        item.SegmentedPropertyTypeModifierCodeSequence = modifiers
    return item


def _extract_attributes(image: Dataset) -> Dataset:
    """Copy the patient and study attributes of `image`, made conformant so that archives accept them."""
    tags = [tag for tag in image.keys() if tag.group in COPIED_GROUPS]  # noqa: SIM118
    attributes = _copy_valid_elements(image, [*tags, *LOSSY_KEYWORDS])
    attributes.SOPClassUID = uid.CTImageStorage
    instance_uid = attributes.get("SOPInstanceUID") or image.file_meta.get("MediaStorageSOPInstanceUID")
    attributes.SOPInstanceUID = instance_uid or uid.generate_uid()
    for keyword in UID_KEYWORDS:
        if not attributes.get(keyword):  # Deterministic, so that all exports of a series agree.
            setattr(attributes, keyword, uid.generate_uid(entropy_srcs=[keyword, attributes.SOPInstanceUID]))
    for keyword in TYPE_2_KEYWORDS:
        attributes.setdefault(keyword, None)
    is_declared = image.get("SpecificCharacterSet") not in (None, "", "ISO_IR 6")
    attributes.SpecificCharacterSet = UTF_8 if is_declared else _decode_undeclared_text(attributes)
    return attributes


def _decode_undeclared_text(attributes: Dataset) -> str:
    """Return a character set that writes text of an undeclared encoding with its original bytes.

    pydicom has decoded such text as Latin-1, which is lossless. Valid UTF-8 is decoded again, in place.
    """
    elements = [element for element in attributes.iterall() if element.VR in TEXT_VRS and element.VM]
    texts = ["\\".join(map(str, e.value if e.VM > 1 else [e.value])) for e in elements]
    try:
        decoded = [text.encode("latin-1").decode("utf-8") for text in texts]
    except UnicodeError:
        return LATIN_1
    for element, text in zip(elements, decoded, strict=True):
        element.value = text
    return UTF_8


def _copy_valid_elements(dataset: Dataset, tags: Iterable) -> Dataset:
    """Copy public elements with their text decoded. An element that cannot be corrected is dropped."""
    copy = Dataset()
    for tag in tags:
        with suppress(KeyError, ValueError):
            element = dataset[tag]
            if element.is_private or element.keyword == "SpecificCharacterSet":
                continue
            if element.VR != "SQ":
                copy.add_new(element.tag, element.VR, _normalize_value(element))
            elif items := [*filter(None, (_copy_valid_elements(i, list(i.keys())) for i in element.value))]:
                copy.add_new(element.tag, "SQ", items)
    return copy


def _normalize_value(element: DataElement) -> object:
    """Correct dates, times, ages and code strings. Free text is unchanged, because archives match on it."""
    if element.VR == "PN" and element.VM == 1:
        return str(element.value)
    if element.VM != 1 or element.VR not in ("DA", "TM", "AS", "CS", "DS", "IS"):
        return element.value
    text = str(element.value).strip().upper()
    if element.VR == "DA":
        text = re.sub(r"^(\d{4})[-./](\d\d)[-./]", r"\1\2", text)
        datetime.strptime(text, "%Y%m%d")
    elif element.VR == "TM":
        text = text.replace(":", "")
    elif element.VR == "AS":
        text = text.zfill(4)
    elif element.keyword == "PatientSex":
        text = {"MALE": "M", "FEMALE": "F"}.get(text, text)
    if text not in ENUMERATED_VALUES.get(element.keyword, [text]):
        raise ValueError(f"{text!r} is not an enumerated value of {element.keyword}")
    validate_value(element.VR, text, config.RAISE)
    return text
