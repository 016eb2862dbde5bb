"""Export of a mask as a DICOM Segmentation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from monai_ext import __version__
from monai_ext.io.dicom.geometry import compute_normal
from monai_ext.io.dicom_export.base import (
    PRODUCT_NAME,
    UID_KEYWORDS,
    SourceSeries,
    build_instance_arguments,
    build_item,
    build_organ_item,
    read_source_series,
    save_dataset,
    suppress_header_warnings,
)
from monai_ext.io.masks import get_organ_color
from monai_ext.io.volume import LPS_TO_RAS, Volume

SERIES_NUMBER = 900


def write_dicom_seg(
    mask: Volume, organs: Sequence[str], source_path: str | Path, series: str | None, out_path: str | Path
) -> None:
    """Write a mask as a binary DICOM SEG that references the slices of a series.

    Args:
        mask: 3D label map in any axis order. Its affine maps it to the series.
        organs: label id n is `organs[n - 1]`.
        source_path: the series, as a directory, a zip or one multi-frame file.
        series: selects one of several series, as in `read_scan`.
        out_path: output file.
    """
    with suppress_header_warnings():
        source = read_source_series(mask, Path(source_path), series, Path(out_path))
        import highdicom

        segmentation = highdicom.seg.Segmentation(
            source_images=_build_placeholder_images(source),
            pixel_array=source.labels.T,
            segmentation_type="BINARY",
            segment_descriptions=[
                _build_segment_description(source, label_id, name) for label_id, name in enumerate(organs, 1)
            ],
            content_label="ORGANS",
            **build_instance_arguments(source, SERIES_NUMBER),
        )
        _set_source_references(segmentation, source)
        save_dataset(segmentation, Path(out_path))


def _build_placeholder_images(source: SourceSeries) -> list[Dataset]:
    """Build one consistent single-frame CT header per slice, because highdicom accepts no other source.

    The slice spacing is computed from the positions, as its tags are often wrong. Image n has the UID 1.n.
    """
    first_frame = source.frames[0]
    spacing = abs(compute_normal(first_frame) @ (LPS_TO_RAS @ source.stack.affine)[:3, 2])
    shared = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "Rows": first_frame.pixels.rows,
        "Columns": first_frame.pixels.columns,
        "ImageOrientationPatient": _format_decimals(*first_frame.orientation),
        "PixelSpacing": _format_decimals(*reversed(first_frame.spacing)),
        "SliceThickness": _format_decimals(round(spacing, 6)),
        "SpacingBetweenSlices": _format_decimals(round(spacing, 6)),
        **{keyword: source.attributes.get(keyword) for keyword in UID_KEYWORDS},
    }
    images = [
        build_item(**shared, SOPInstanceUID=f"1.{n}", ImagePositionPatient=_format_decimals(*frame.position))
        for n, frame in enumerate(source.frames)
    ]
    for element in source.attributes:
        images[0].setdefault(element.tag, element)
    return images


def _format_decimals(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _set_source_references(segmentation: Dataset, source: SourceSeries) -> None:
    """Replace the references to placeholder images with references to the source images."""
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        (derivation,) = group.DerivationImageSequence
        (placeholder,) = derivation.SourceImageSequence
        frame = source.frames[int(placeholder.ReferencedSOPInstanceUID.removeprefix("1."))]
        derivation.SourceImageSequence = [
            build_item(**{element.keyword: element.value for element in placeholder})
        ]
        derivation.SourceImageSequence[0].update(source.build_reference(frame))
    by_series = source.build_instance_references()
    segmentation.SourceImageSequence = [image for images in by_series.values() for image in images]
    segmentation.ReferencedSeriesSequence = [
        build_item(SeriesInstanceUID=series, ReferencedInstanceSequence=references)
        for series, references in by_series.items()
    ]


def _build_segment_description(source: SourceSeries, label_id: int, name: str) -> Any:
    import highdicom
    from pydicom.sr.codedict import codes

    description: Any = highdicom.seg.SegmentDescription(
        segment_number=label_id,
        segment_label=source.format_label(name, label_id),
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=codes.SCT.Organ,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            PRODUCT_NAME, codes.DCM.ArtificialIntelligence, __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*get_organ_color(name)),
    )
    description.SegmentedPropertyTypeCodeSequence = [build_organ_item(name)]
    return description
