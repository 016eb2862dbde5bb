"""Export of a mask as a DICOM RT Structure Set."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from monai_ext.io.dicom.headers import Frame
from monai_ext.io.dicom_export.base import (
    SourceSeries,
    build_instance_arguments,
    build_item,
    build_organ_item,
    read_source_series,
    save_dataset,
    suppress_header_warnings,
)
from monai_ext.io.masks import get_organ_color
from monai_ext.io.volume import Volume

SERIES_NUMBER = 901
STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Planning systems expect this SOP class in a study reference.


def write_rtstruct(
    mask: Volume, organs: Sequence[str], source_path: str | Path, series: str | None, out_path: str | Path
) -> None:
    """Write `mask` as contours on the slices that `read_scan(source_path, series=series)` reads.

    The arguments are those of `write_dicom_seg`. Contours run between voxel centers; holes use keyholes.
    """
    from scipy import ndimage

    with suppress_header_warnings():
        source = read_source_series(mask, Path(source_path), series, Path(out_path))
        structures = _build_structure_set(source)
        bboxes = ndimage.find_objects(source.labels.T, len(organs))
        for label_id, (name, bbox) in enumerate(zip(organs, bboxes, strict=True), 1):
            contours = list(_trace_contours(source, label_id, bbox[::-1])) if bbox else []
            _add_organ(structures, label_id, name, source.format_label(name, label_id), contours)
        save_dataset(structures, Path(out_path))


def _build_structure_set(source: SourceSeries) -> Dataset:
    from highdicom.base import SOPClass

    attributes, now = source.attributes, datetime.now()
    structures = SOPClass(
        study_instance_uid=attributes.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # explicit VR limits a contour to 64 kB
        **build_instance_arguments(source, SERIES_NUMBER),
    )
    structures.copy_patient_and_study_information(attributes)
    series_items = [
        build_item(SeriesInstanceUID=series, ContourImageSequence=references)
        for series, references in source.build_instance_references().items()
    ]
    study = build_item(
        ReferencedSOPClassUID=STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=attributes.StudyInstanceUID,
        RTReferencedSeriesSequence=series_items,
    )
    frame_of_reference = build_item(
        FrameOfReferenceUID=attributes.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )
    structures.update(
        build_item(
            OperatorsName=None,
            FrameOfReferenceUID=attributes.FrameOfReferenceUID,
            PositionReferenceIndicator=None,
            StructureSetLabel="ORGANS",
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ReferencedFrameOfReferenceSequence=[frame_of_reference],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
            ApprovalStatus="UNAPPROVED",
        )
    )
    return structures


def _add_organ(structures: Dataset, label_id: int, name: str, roi_name: str, contours: list[Dataset]) -> None:
    structures.StructureSetROISequence.append(
        build_item(
            ROINumber=label_id,
            ROIName=roi_name,
            ReferencedFrameOfReferenceUID=structures.FrameOfReferenceUID,
            ROIGenerationAlgorithm="AUTOMATIC",
        )
    )
    roi_contour = build_item(ReferencedROINumber=label_id, ROIDisplayColor=list(get_organ_color(name)))
    if contours:  # the sequence may be absent, but not empty
        roi_contour.ContourSequence = contours
    structures.ROIContourSequence.append(roi_contour)
    structures.RTROIObservationsSequence.append(
        build_item(
            ObservationNumber=label_id,
            ReferencedROINumber=label_id,
            RTROIIdentificationCodeSequence=[build_organ_item(name)],
            RTROIInterpretedType="ORGAN",
            ROIInterpreter=None,
        )
    )


def _trace_contours(source: SourceSeries, label_id: int, bbox: tuple[slice, ...]) -> Iterator[Dataset]:
    from contourpy import contour_generator

    origin = np.array([bbox[0].start, bbox[1].start]) - 1
    for k in range(bbox[2].start, bbox[2].stop):
        # Zero padding closes the contour of an organ that touches the image border.
        plane = np.pad(label_id == source.labels[bbox[0], bbox[1], k].T, 1)
        polygons = contour_generator(z=plane, fill_type="OuterOffset").filled(0.5, 1.5)
        for points, offsets in zip(*polygons, strict=True):
            outer, *holes = (ring[:-1] + origin for ring in np.split(points, offsets[1:-1]))
            yield _build_contour(source, source.frames[k], _merge_holes(outer, holes))


def _merge_holes(outline: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """Connect each hole to `outline` through a zero-width channel (the keyhole technique, PS3.3 C.8.8.6.3).

    A channel runs vertically from the hole's leftmost point, between two columns of voxel centers.
    """
    from_leftmost = [np.roll(hole, -np.lexsort(hole.T[::-1])[0], axis=0) for hole in holes]
    for hole in sorted(from_leftmost, key=lambda hole: tuple(hole[0])):
        x, y = hole[0]
        # The channel ends at a vertex of the outline, or at the midpoint of a horizontal edge.
        anchors = np.stack([outline, (outline + np.roll(outline, -1, axis=0)) / 2], axis=1).reshape(-1, 2)
        nearest = np.where((anchors[:, 0] == x) & (anchors[:, 1] < y), anchors[:, 1], -np.inf).argmax()
        anchor, insert_index = anchors[nearest : nearest + 1], nearest // 2 + 1
        keyhole = [anchor[: nearest % 2], hole, hole[:1], anchor]
        outline = np.concatenate([outline[:insert_index], *keyhole, outline[insert_index:]])
    return outline


def _build_contour(source: SourceSeries, frame: Frame, columns_and_rows: np.ndarray) -> Dataset:
    points = frame.position + (columns_and_rows * frame.spacing) @ np.reshape(frame.orientation, (2, 3))
    contour = build_item(
        ContourImageSequence=[source.build_reference(frame)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # pydicom would wrap and validate each float, which would dominate the export time.
    # The transfer syntax has implicit VR, so readers parse these bytes as decimal strings.
    text = "\\".join(map(str, points.round(4).ravel().tolist()))
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour
