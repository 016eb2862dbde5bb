"""Reading DICOM SEG and RTSTRUCT with pydicom. highdicom cannot be installed together with MONAI Label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from warnings import catch_warnings

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from monai_ext.errors import InputError
from monai_ext.io.dicom.geometry import compute_normal, project_positions
from monai_ext.io.dicom.headers import DicomHeader
from monai_ext.io.labels import resample_labels
from monai_ext.io.segments.base import CrossSection, PlanarSegmentFile, Segment
from monai_ext.io.volume import Volume, validate_spatial_shape

CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
MAX_OUT_OF_PLANE_MM = 0.5


class DicomSeg(PlanarSegmentFile):
    """A binary, fractional or label map DICOM Segmentation. Fractions are thresholded at half the maximum."""

    def __init__(self, header: DicomHeader) -> None:
        self.path, self._frames = header.file, header.frames
        self.frame_of_reference = header.frame_of_reference
        with _reject_corrupt_file(self.path, "DICOM SEG"):
            data = pydicom.dcmread(self.path, force=True, stop_before_pixels=True)
            self.normal, self._is_label_map = (
                compute_normal(self._frames[0]),
                data.SegmentationType == "LABELMAP",
            )
            self._threshold = (data.get("MaximumFractionalValue") or 1) / 2
            self.segments = [
                _build_segment(
                    int(item.SegmentNumber),
                    item.get("SegmentLabel"),
                    item.get("SegmentedPropertyTypeCodeSequence"),
                    item,
                    *item.get("AnatomicRegionSequence") or [],
                )
                for item in data.SegmentSequence
                if item.SegmentNumber != data.get("PixelPaddingValue", 0)  # a label map's background
            ]
            self.series_uids = {item.SeriesInstanceUID for item in data.get("ReferencedSeriesSequence") or []}
            self._read_functional_groups(data)
        pixels = self._frames[0].pixels
        validate_spatial_shape((max(pixels.columns, 2), max(pixels.rows, 2), 2), self.path)

    def has_content(self, number: int) -> bool:
        return any(self._decode_frame(section).any() for section in self.sections if section.number == number)

    def compute_slice_geometry(self) -> tuple[np.ndarray, tuple[int, int]]:
        positions = project_positions(self._frames, self.normal)
        lowest, highest = self._frames[positions.argmin()], self._frames[positions.argmax()]
        affine = np.eye(4)
        affine[:3, :2] = np.reshape(lowest.orientation, (2, 3)).T * lowest.spacing
        extent = np.subtract(highest.position, lowest.position)
        affine[:3, 2] = extent / np.ptp(positions) if len(self._plane_positions) > 1 else self.normal
        affine[:3, 3] = lowest.position
        return affine, (lowest.pixels.columns, lowest.pixels.rows)

    def rasterize_slice(
        self, sections: list[CrossSection], affine: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        mask = np.zeros((*shape, 1), np.uint8, order="F")
        for section in sections:
            frame_affine = affine.copy()
            frame_affine[:3, :2] = np.reshape(section.content.orientation, (2, 3)).T * section.content.spacing
            frame_affine[:3, 3] = section.point
            frame = Volume(self._decode_frame(section).T[:, :, None].view(np.uint8), frame_affine)
            with suppress(InputError):  # The frame does not overlap the grid.
                mask |= resample_labels(frame, Volume(mask, affine))
        return mask[:, :, 0].view(bool)

    def _read_functional_groups(self, data: Dataset) -> None:
        shared = next(iter(data.get("SharedFunctionalGroupsSequence") or []), Dataset())
        measures = next(iter(shared.get("PixelMeasuresSequence") or []), Dataset())
        self.header_spacing = abs(float(measures.get("SpacingBetweenSlices") or 0)) or None
        self.sections, self.image_counts = [], Counter()
        for frame, group in zip(self._frames, data.PerFrameFunctionalGroupsSequence, strict=True):
            if self._is_label_map:
                numbers = [segment.number for segment in self.segments]
            else:
                (item,) = group.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
                numbers = [int(item.ReferencedSegmentNumber)]
            self.sections += [CrossSection(number, np.array(frame.position), frame) for number in numbers]
            for derivation in group.get("DerivationImageSequence") or []:
                self.image_counts.update(_iterate_references(derivation.get("SourceImageSequence")))
        if not self.image_counts:
            for series in data.get("ReferencedSeriesSequence") or []:
                self.image_counts.update(_iterate_references(series.get("ReferencedInstanceSequence")))

    def _decode_frame(self, section: CrossSection) -> np.ndarray:
        """Return the section's boolean mask, indexed (row, column)."""
        pixels, index = section.content.pixels, section.content.index
        if self._pixel_data.ndim == 1:
            # 1-bit frames are packed without padding. Unpacking all of them at once could exhaust memory.
            size = pixels.rows * pixels.columns
            byte_offset, bit_offset = divmod(index * size, 8)
            bits = np.unpackbits(
                self._pixel_data[byte_offset : byte_offset + size // 8 + 2], bitorder="little"
            )
            return bits[bit_offset : bit_offset + size].reshape(pixels.rows, pixels.columns).view(bool)
        frame = self._pixel_data[index]
        return frame == section.number if self._is_label_map else frame >= self._threshold

    @cached_property
    def _pixel_data(self) -> np.ndarray:
        pixels = self._frames[0].pixels
        with _reject_corrupt_file(self.path, "DICOM SEG"):
            data = pydicom.dcmread(self.path, force=True)
            syntax = data.file_meta.TransferSyntaxUID
            if pixels.bits_allocated == 1 and not syntax.is_compressed:
                if 8 * len(data.PixelData) < pixels.frame_count * pixels.rows * pixels.columns:
                    raise EOFError
                return np.frombuffer(data.PixelData, np.uint8)
            try:
                return data.pixel_array.reshape(pixels.frame_count, pixels.rows, pixels.columns)
            except (RuntimeError, NotImplementedError) as error:
                raise InputError(
                    f"{self.path}: its frames ({syntax.name}) cannot be decoded. Export it uncompressed."
                ) from error


class StructureSet(PlanarSegmentFile):
    """A DICOM RT Structure Set. A voxel belongs to a structure if its center is inside the contours.

    A contour inside another is a hole. Points and open contours are ignored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reject_corrupt_file(path, "RT Structure Set"):
            data = pydicom.dcmread(path, force=True)
            element = data.get_item("ROIContourSequence")
            if isinstance(element, RawDataElement) and len(element.value or b"") < element.length:
                raise EOFError  # pydicom would return the contours before the truncation.
            observations = {o.ReferencedROINumber: o for o in data.get("RTROIObservationsSequence") or []}
            self.segments = []
            for roi in data.StructureSetROISequence:
                observation = observations.get(roi.ROINumber, Dataset())
                codes = observation.get("RTROIIdentificationCodeSequence")
                self.segments.append(
                    _build_segment(int(roi.ROINumber), roi.get("ROIName"), codes, observation)
                )
                self.frame_of_reference = str(roi.get("ReferencedFrameOfReferenceUID") or "")
            self._contours = [
                (int(roi.ReferencedROINumber), contour)
                for roi in data.ROIContourSequence
                for contour in roi.get("ContourSequence") or []
                if contour.ContourGeometricType in CLOSED_CONTOUR_TYPES and contour.NumberOfContourPoints > 2
            ]
            self._read_references(data)
        if not self.segments:
            raise InputError(f"{path}: has no structures. Export it again.")

    @cached_property
    def sections(self) -> list[CrossSection]:  # type: ignore[override]
        """The contours, without duplicates, which would cancel under the even-odd rule."""
        with _reject_corrupt_file(self.path, "RT Structure Set"):
            # Parsed from the raw bytes, since pydicom would create an object for each coordinate.
            texts = dict.fromkeys((n, contour.get_item("ContourData").value) for n, contour in self._contours)
            polygons = [(n, np.array(t.strip(b"\0 ").split(b"\\"), float).reshape(-1, 3)) for n, t in texts]
            return [CrossSection(number, points.mean(axis=0), points) for number, points in polygons]

    @cached_property
    def normal(self) -> np.ndarray:  # type: ignore[override]
        """The unit normal of the contours' planes."""
        centered = np.concatenate([section.content - section.point for section in self.sections])
        normal = np.linalg.eigh(centered.T @ centered)[1][:, 0]
        if np.abs(centered @ normal).max() > MAX_OUT_OF_PLANE_MM:
            raise InputError(f"{self.path}: its contours are not parallel. Export them on one CT series.")
        return normal * np.sign(normal[np.abs(normal).argmax()])

    def has_content(self, number: int) -> bool:
        return any(roi_number == number for roi_number, _ in self._contours)

    def compute_slice_geometry(self) -> tuple[np.ndarray, tuple[int, int]]:
        # 1 mm pixels on integer coordinates, so that two structure sets of one scan get the same voxels.
        row_axis = np.eye(3)[int(abs(self.normal[0]) > 0.7)]
        row_axis = row_axis - self.normal * (self.normal @ row_axis)
        row_axis /= np.linalg.norm(row_axis)
        axes = np.column_stack([row_axis, np.cross(self.normal, row_axis)])
        points = np.concatenate([section.content for section in self.sections]) @ axes
        start, stop = np.floor(points.min(axis=0)) - 1, np.ceil(points.max(axis=0)) + 2
        affine = np.eye(4)
        affine[:3] = np.column_stack([axes, self.normal, axes @ start])
        return affine, (int(stop[0] - start[0]), int(stop[1] - start[1]))

    def rasterize_slice(
        self, sections: list[CrossSection], affine: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        inverse = np.linalg.inv(affine)[:2]
        return fill_polygons(
            [section.content @ inverse[:, :3].T + inverse[:, 3] for section in sections], shape
        )

    def _read_references(self, data: Dataset) -> None:
        referenced_series = [
            series
            for frame_of_reference in data.get("ReferencedFrameOfReferenceSequence") or []
            for study in frame_of_reference.get("RTReferencedStudySequence") or []
            for series in study.get("RTReferencedSeriesSequence") or []
        ]
        self.series_uids = {str(series.get("SeriesInstanceUID")) for series in referenced_series}
        for parents in ([contour for _, contour in self._contours], referenced_series):
            items = [item for parent in parents for item in parent.get("ContourImageSequence") or []]
            self.image_counts = Counter(_iterate_references(items))
            if self.image_counts:
                break


def fill_polygons(polygons: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask, indexed (x, y), of the pixel centers that are inside an odd number of `polygons`."""
    x0, y0 = np.concatenate(polygons).T
    x1, y1 = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).T
    # An edge crosses the rows from its lower end, inclusive, to its upper end, exclusive.
    start, stop = np.ceil(np.sort([y0, y1], axis=0)).clip(0, shape[1]).astype(int)
    row_counts = stop - start
    edge = np.repeat(np.arange(len(row_counts)), row_counts)
    y = start[edge] + np.arange(len(edge)) - np.repeat(np.cumsum(row_counts) - row_counts, row_counts)
    x = x0[edge] + (y - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((shape[1], shape[0] + 1), bool)
    np.logical_xor.at(crossings, (y, np.ceil(x).clip(0, shape[0]).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1].T


@contextmanager
def _reject_corrupt_file(path: Path, format_name: str) -> Iterator[None]:
    """Convert pydicom's many exception types to InputError. Silence its warnings, which quote the header."""
    try:
        with catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path}: this {format_name} is truncated, damaged or incomplete. Copy or export it again."
        ) from error


def _build_segment(number: int, name: object, codes: Sequence[Dataset] | None, *items: Dataset) -> Segment:
    """Describe a segment by `codes[0]`, with the first laterality modifier in that code or in `items`."""
    if not codes:
        return Segment(number, str(name or ""))
    modifiers = [
        modifier.get("CodeMeaning", "")
        for item in (codes[0], *items)
        for keyword in ("SegmentedPropertyTypeModifierCodeSequence", "AnatomicRegionModifierSequence")
        for modifier in item.get(keyword) or []
    ]
    meaning = " ".join([codes[0].get("CodeMeaning", ""), *modifiers[:1]])
    return Segment(number, str(name or ""), meaning, codes[0].get("CodeValue", ""))


def _iterate_references(items: Sequence[Dataset] | None) -> Iterator[tuple[str, int | None]]:
    """Yield the SOP instance UID and the 0-based frame index, if any, of each referenced image."""
    for item in items or []:
        frame = item.get("ReferencedFrameNumber")
        yield str(item.get("ReferencedSOPInstanceUID")), frame - 1 if isinstance(frame, int) else None
