"""The output files of one case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from monai_ext.errors import InputError
from monai_ext.io.discovery import ScanSource
from monai_ext.io.masks import write_mask, write_probability
from monai_ext.io.safe_write import write_atomically
from monai_ext.results.measurements import DOUBTFUL, OK, Row
from monai_ext.results.quality_control import get_flagged_rows
from monai_ext.visualization import LegendEntry, render_preview

if TYPE_CHECKING:  # The review server imports this module without torch.
    from monai_ext.results.segmentation import ModelInfo, Segmentation

type Writer = Callable[[Segmentation, Path], None]
FILE_PATTERNS = {
    "preview": "previews/*",
    "organ_masks": "organs/*",
    "probabilities": "probabilities/*",
    "dicom_seg": "dicom/*.seg.dcm",
    "rtstruct": "dicom/*.rtstruct.dcm",
    "seg_nrrd": "slicer/*",
}


@dataclass(frozen=True)
class Outputs:
    """Select the files that are written to a results directory in addition to the mask.

    Args:
        preview: an image of three planes through the organs.
        organ_masks: a binary NIfTI mask per organ.
        probabilities: each organ's probability on the scan's grid, as NIfTI in steps of 1/255.
        dicom_seg: a DICOM Segmentation. Requires DICOM input and the `dicom` extra.
        rtstruct: an RT Structure Set, with the same requirements.
        seg_nrrd: a segmentation for 3D Slicer, with names and colors.
        pseudonym_key: a key file outside the results. If specified, all files name cases by pseudonyms.
    """

    preview: bool = True
    organ_masks: bool = False
    probabilities: bool = False
    dicom_seg: bool = False
    rtstruct: bool = False
    seg_nrrd: bool = False
    pseudonym_key: Path | None = None

    def __post_init__(self) -> None:
        if self.dicom_seg or self.rtstruct:
            from monai_ext.io.dicom_export import require_dicom_extra

            require_dicom_extra()
            if self.pseudonym_key:
                raise InputError(
                    "DICOM SEG and RTSTRUCT copy the patient's name and id, so they cannot be pseudonymized. "
                    "Disable dicom_seg and rtstruct, or omit pseudonym_key."
                )

    def check_source(self, source: ScanSource | None) -> None:
        """Raise `InputError` if a DICOM output is requested and `source` is not a DICOM series."""
        if (self.dicom_seg or self.rtstruct) and not (source and source.series):
            raise InputError(
                f"{source.path if source else 'the image'}: is not a DICOM series, which DICOM SEG and "
                "RTSTRUCT reference. Pass the series, or disable dicom_seg and rtstruct."
            )

    def include_existing(self, files: Sequence[str]) -> Self:
        """Return a copy that also enables each output that has a file among `files`."""
        names = [name for name, glob in FILE_PATTERNS.items() if any(fnmatch(file, glob) for file in files)]
        enabled: dict[str, Any] = dict.fromkeys(names, True)
        return replace(self, **enabled)

    def build_writers(self, name: str, model: ModelInfo) -> dict[str, Writer]:
        """Return the writer of each file of the case `name`, by its path in the results directory."""
        writers: dict[str, Writer] = {get_mask_file(name): write_nifti_mask}
        if self.preview:
            writers[get_preview_file(name)] = write_preview
        for organ in model.predicted_ids:
            if self.organ_masks:
                writers[f"organs/{name}/{organ}.nii.gz"] = partial(_write_organ_mask, organ)
            if self.probabilities:
                writers[f"probabilities/{name}/{organ}.nii.gz"] = partial(_write_organ_probability, organ)
        if self.dicom_seg:
            writers[f"dicom/{name}.seg.dcm"] = partial(_write_dicom, "write_dicom_seg")
        if self.rtstruct:
            writers[f"dicom/{name}.rtstruct.dcm"] = partial(_write_dicom, "write_rtstruct")
        if self.seg_nrrd:
            writers[f"slicer/{name}.seg.nrrd"] = write_slicer_mask
        return writers


def get_mask_file(name: str) -> str:
    return f"{name}.nii.gz"


def get_preview_file(name: str) -> str:
    return f"previews/{name}.png"


def is_export(file: str) -> bool:
    """Return whether `file` is the mask in another format, whose failure does not fail the case."""
    return file.startswith(("dicom/", "slicer/"))


def write_nifti_mask(result: Segmentation, path: Path) -> None:
    write_mask(result.mask, path, result.organs)


def write_slicer_mask(result: Segmentation, path: Path) -> None:
    from monai_ext.io.segments import write_seg_nrrd

    write_seg_nrrd(result.mask, path, result.organs)


def write_preview(result: Segmentation, path: Path) -> None:
    """Write three planes through the worst flagged organ, a legend, and the case's name and status."""
    heading = f"{path.stem}: {result.status}. {result.reason}"
    caption = [heading, *(note for note in result.notes if note not in heading)]
    legend = [_build_legend_entry(row) for row in result.table]
    focus_id = next((row["id"] for row in get_flagged_rows(result.table) if row["volume_ml"]), None)
    image = render_preview(
        result.reoriented_scan,
        result.mask.array,
        result.organs,
        legend,
        caption,
        result.status != OK,
        focus_id,
    )
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=1)


def _build_legend_entry(row: Row) -> LegendEntry:
    volume_ml, status = row["volume_ml"], row["status"]
    details = [] if volume_ml is None else [f"{volume_ml:.0f} mL" if volume_ml >= 1 else "under 1 mL"]
    details += [] if status == OK else [status]
    return LegendEntry(row["organ"], ", ".join(details), volume_ml is not None, status == DOUBTFUL)


def _write_organ_mask(organ: str, result: Segmentation, path: Path) -> None:
    write_mask(result.organ_mask(organ), path, [organ])


def _write_organ_probability(organ: str, result: Segmentation, path: Path) -> None:
    write_probability(result.quantize_probability(organ), path, organ)


def _write_dicom(writer_name: str, result: Segmentation, path: Path) -> None:
    from monai_ext.io import dicom_export

    if source := result.source:
        getattr(dicom_export, writer_name)(*result.compact_labels(), source.path, source.series, path)
