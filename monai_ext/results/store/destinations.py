"""Saving to a single mask file or to a results directory, according to the output path."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from monai_ext.errors import InputError
from monai_ext.io import masks
from monai_ext.io.discovery import ScanSource
from monai_ext.io.files import ITK_SUFFIXES, NIFTI_SUFFIXES, get_case_name, has_suffix
from monai_ext.io.masks import read_mask_organs
from monai_ext.io.safe_write import OverwriteGuard, check_first_lines, check_writable
from monai_ext.results.measurements import Row
from monai_ext.results.outputs import Outputs, write_nifti_mask, write_slicer_mask
from monai_ext.results.quality_control import FAILED, FAILURE_PRIORITY, QCResult
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store.directory import ExportError, ResultsDirectory
from monai_ext.results.store.records import CaseRecord
from monai_ext.results.store.shards import Shard

logger = logging.getLogger(__name__)

MASK_SUFFIXES = (*NIFTI_SUFFIXES, ".seg.nrrd")


class MaskFile:
    """Store one mask, with color tables if it is NIfTI. The methods are those of `ResultsDirectory`."""

    def __init__(self, path: Path, model: ModelInfo, outputs: Outputs) -> None:
        self.path, self.model, self.outputs = path, model, outputs
        self.is_nifti = has_suffix(path, NIFTI_SUFFIXES)
        self.color_tables = (
            masks.get_color_table_first_lines(path.with_name(get_case_name(path))) if self.is_nifti else {}
        )
        self.guard = OverwriteGuard(path.parent)
        self.remeasured_names: set[str] = set()
        self._messages: list[str] = []
        self._result: Segmentation | None = None

    def prepare(self, sources: Sequence[ScanSource], keep_names: bool = False) -> list[ScanSource]:
        if extras := [
            name for name, enabled in asdict(self.outputs).items() if enabled and name != "preview"
        ]:
            raise InputError(
                f"{self.path}: is one file, but {extras[0]} writes more. Use an output directory."
            )
        check_writable(self.path.parent)
        if self.path.exists() and any(
            scan.path.exists() and self.path.samefile(scan.path) for scan in sources
        ):
            raise InputError(f"{self.path}: is the input. Write the mask to another path.")
        self.guard.check([self.path])
        check_first_lines(self.color_tables)
        return list(sources)

    def lock(self) -> AbstractContextManager:
        return nullcontext()

    def get_orientation(self, source: ScanSource | None) -> str | None:
        return None

    def list_organs(self, source: ScanSource) -> list[str]:
        return self.model.selected_organs

    def is_complete(self, source: ScanSource) -> bool:
        return False

    def write(self, result: Segmentation, name: str) -> Segmentation:
        has_same_ids = (
            self.path.exists() and self.path.stat().st_size and read_mask_organs(self.path) == result.organs
        )
        with self.guard.writing(self.path) as temporary_path:
            (write_nifti_mask if self.is_nifti else write_slicer_mask)(result, temporary_path)
        writers = (masks.write_slicer_color_table, masks.write_itksnap_labels)
        for path, write in zip(self.color_tables, writers, strict=False):
            if not (has_same_ids and path.exists()):  # A user's colors stay while the ids are unchanged.
                self._messages += self.guard.back_up([path])
                with self.guard.writing(path) as temporary_path:
                    write(temporary_path, result.organs)
        self._result = result
        return result

    def read_case(self, source: ScanSource, error: str | None = None) -> tuple[CaseRecord, Path | None]:
        record = CaseRecord(
            name=source.name,
            source=source.path.name,
            series=source.label,
            qc=QCResult(FAILED, error or "", FAILURE_PRIORITY),
            model={},
            path_digest="",
        )
        if error or (result := self._result) is None:
            return record, None
        return replace(record, qc=result.qc, notes=result.notes, organs=result.table), self.path

    def finalize(
        self, errors: Mapping[ScanSource, str | None], skipped: Sequence[Row] | None = None
    ) -> list[str]:
        return self._messages


def open_destination(
    path: Path, model: ModelInfo, outputs: Outputs, input_root: Path | None = None, shard: Shard | None = None
) -> MaskFile | ResultsDirectory:
    """Return a `MaskFile` if `path` has one of `MASK_SUFFIXES`, and otherwise a `ResultsDirectory`."""
    if has_suffix(path, MASK_SUFFIXES):
        return MaskFile(path, model, outputs)
    if has_suffix(path, (*ITK_SUFFIXES, ".dcm")):
        raise InputError(
            f"{path}: masks are written as NIfTI, or for Slicer. "
            "Use a name that ends in .nii.gz or .seg.nrrd, or a directory."
        )
    return ResultsDirectory(path, model, outputs, input_root, shard)


def save_result(result: Segmentation, path: Path, name: str | None, outputs: Outputs) -> None:
    """Save one result. With `outputs` bound, this is the `save_fn` of a `Segmentation`.

    Args:
        result: the result to save.
        path: a mask file or a results directory.
        name: the case name. By default, the name that the scan already has in the directory, or its own.
        outputs: the files to write to a directory.
    """
    destination = open_destination(path, result.model, outputs)
    sources = [replace(result.source, name=name or result.source.name)] if result.source else []
    sources = destination.prepare(sources, keep_names=name is not None)
    with destination.lock():
        export_error = None
        try:
            destination.write(result, sources[0].name if sources else name or "scan")
        except ExportError as error:
            export_error = error
        for message in destination.finalize(dict.fromkeys(sources)):
            logger.warning(message)
    if export_error:
        raise export_error
