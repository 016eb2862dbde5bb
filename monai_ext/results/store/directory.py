"""A results directory. The digests in a case's record determine what is skipped and what may be replaced."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from monai_ext.errors import InputError, ResourceError, describe_error
from monai_ext.io.channels import load_scan
from monai_ext.io.discovery import ScanSource
from monai_ext.io.files import is_hidden
from monai_ext.io.safe_write import (
    OverwriteError,
    check_writable,
    compute_file_digest,
    compute_text_digest,
)
from monai_ext.io.volume import compute_volume_digest
from monai_ext.results.measurements import Row, compute_organ_regions, find_label_ids
from monai_ext.results.outputs import Outputs, Writer, get_mask_file, is_export
from monai_ext.results.quality_control import FAILED, FAILURE_PRIORITY, REVIEW, WARNING_PRIORITY, QCResult
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store.cohort import check_cohort_files, flag_duplicate, write_cohort_files
from monai_ext.results.store.corrections import CorrectedSegmentation, assess_edited_mask, read_edited_labels
from monai_ext.results.store.decisions import apply_stored_decisions
from monai_ext.results.store.pseudonyms import PseudonymKey, check_pseudonym_key, write_key_fingerprint
from monai_ext.results.store.records import (
    CaseRecord,
    get_record_file,
    read_failures,
    read_record,
    read_records,
    write_failures,
    write_record,
)
from monai_ext.results.store.scan_index import ScanIndex, compute_image_digest, redact_directories
from monai_ext.results.store.shards import Shard, WriterLock


class ExportError(InputError):
    """An export failed. The case's other files were written."""


class DirectoryMovedError(ResourceError):
    """The results directory was moved or deleted. Unlike a case's failure, this aborts the batch."""


class ResultsDirectory:
    """Store cases in a directory.

    `is_complete` and `write` access only their own case's files, so processes can call them concurrently for
    different cases. Only `finalize` writes files that cases share.

    Args:
        path: the directory.
        model: the model of the new results.
        outputs: the files to write for each case.
        input_root: the input path that the user specified. Scans are listed relative to it.
        shard: the part of the input that this process writes, while other processes write the rest.

    Attributes:
        remeasured_names: the cases whose edited mask `is_complete` has measured.
    """

    def __init__(
        self,
        path: Path,
        model: ModelInfo,
        outputs: Outputs,
        input_root: Path | None = None,
        shard: Shard | None = None,
    ) -> None:
        self.path, self.model, self.outputs = path, model, outputs
        self.index = ScanIndex(
            input_root, PseudonymKey(outputs.pseudonym_key) if outputs.pseudonym_key else None
        )
        self._shard, self._writer_lock = shard, WriterLock(path, shard)
        self._input_digests: set[str] = set()
        self._original_names: dict[str, str] = {}
        self.remeasured_names: set[str] = set()

    def prepare(self, sources: Sequence[ScanSource], keep_names: bool = False) -> list[ScanSource]:
        """Validate the directory before any inference, and return `sources` with their case names."""
        check_writable(self.path)
        check_cohort_files(self.path)
        records, failures = read_records(self.path), read_failures(self.path)
        check_pseudonym_key(self.path, self.index.key, bool(records or failures))
        self._check_label_ids(records.values())
        if not keep_names:
            sources = self.index.assign_names(sources, records, failures, self._is_in_shard)
        if len(sources) == 1:  # In a batch, a conflict fails only its own case.
            self.outputs.check_source(sources[0])
            self._read_matching_record(sources[0].name, sources[0])
        if key := self.index.key:
            key.add_to_table(sources)
            write_key_fingerprint(self.path, key)
        self._input_digests = set(map(self.index.get_path_digest, sources))
        # The cases that this process may rewrite are added by `read_case`, once they are current.
        for name in records.keys() - {source.name for source in filter(self._is_in_shard, sources)}:
            flag_duplicate(records[name], self._original_names)
        return list(sources)

    def lock(self) -> AbstractContextManager:
        """Exclude all commands but the other shards. One process of a distributed run holds the lock."""
        return self._writer_lock.hold()

    def read_case(self, source: ScanSource, error: str | None = None) -> tuple[CaseRecord, Path | None]:
        """Return the case as the tables will list it, and its mask's path unless it failed with `error`."""
        if error or (record := read_record(self.path / get_record_file(source.name))) is None:
            return self._build_failure(source, error or "Its record was deleted."), None
        record = apply_stored_decisions(self.path, flag_duplicate(record, self._original_names))
        return record, self.path / get_mask_file(source.name)

    def get_orientation(self, source: ScanSource | None) -> str | None:
        """Return the orientation that was specified for this scan in a previous run, if it is unchanged."""
        record = read_record(self.path / get_record_file(source.name)) if source else None
        return record.orientation if source and record and self.index.is_unchanged(source, record) else None

    def list_organs(self, source: ScanSource) -> list[str]:
        """List the organs that `write` will store: the requested ones, and those that the case has."""
        record = read_record(self.path / get_record_file(source.name))
        return self._merge_request(record, source)[0].selected_organs

    def is_complete(self, source: ScanSource) -> bool:
        """Return whether all requested outputs of `source` are up to date. An edited mask is remeasured."""
        self.outputs.check_source(source)
        content_digest = self.index.get_content_digest(source)  # Before the scan is read.
        if (record := self._read_matching_record(source.name, source)) is None:
            return False
        if correction_digest := self._find_correction(record):
            if record.content_digest != content_digest:
                raise InputError(
                    f"{self.path / get_mask_file(source.name)}: was edited, and its scan has changed since. "
                    "Move the mask out of the directory to segment the scan again."
                )
            record = self._remeasure(source, record, correction_digest)
            if record.correction_digest:
                return True
        model, outputs = self._merge_request(record, source)
        if (
            record.content_digest != content_digest
            or record.model != model.identity
            or record.correction_digest
        ):
            return False
        if is_complete := self._has_files(record, outputs.build_writers(source.name, model)):
            self._update_location(source, record)
        return is_complete

    def write(self, result: Segmentation, name: str) -> Segmentation:
        """Write `result` as the case `name`, and return it with the organs that were written."""
        if is_hidden(name) or Path(name).name != name:
            raise InputError(
                f"name={name!r} is not a valid case name. Use a file name without a leading dot."
            )
        source = result.source
        self.outputs.check_source(source)
        content_digest = (
            self.index.get_content_digest(source) if source else compute_volume_digest(result.scan)
        )
        previous = self._read_matching_record(name, source, content_digest)
        if previous and self._find_correction(previous):
            raise OverwriteError(self.path / get_mask_file(name))
        model, outputs = self._merge_request(previous, source and replace(source, name=name))
        result = result.with_model(model)
        relative_path, series, path_digest = (
            self.index.locate_scan(source) if source else ("", "", content_digest)
        )
        regions = compute_organ_regions(result.mask.array, model.selected_ids)
        record = CaseRecord(
            name=name,
            source=relative_path,
            series=series,
            qc=result.qc,
            model=model.identity,
            path_digest=path_digest,
            content_digest=content_digest,
            image_digest=compute_image_digest(result.scan),
            shape=result.scan.array.shape,
            spacing_mm=result.scan.spacing.tolist(),
            world_transform=result.diagnostics.rotation.tolist(),
            notes=result.notes,
            versions=model.versions,
            warnings=result.warnings,
            organs=result.table,
            regions=regions,
            predicted_regions=regions,
        )
        self._commit(result, record, outputs.build_writers(name, model), previous)
        return result

    def finalize(
        self, errors: Mapping[ScanSource, str | None], skipped: Sequence[Row] | None = None
    ) -> list[str]:
        """Update the failure list and the summary files, and return messages for the user.

        Only the last running shard writes the summary files, since that reads every record.

        Args:
            errors: the error of each attempted scan, or None where it succeeded.
            skipped: the rows of skipped.csv. None leaves that file unchanged.
        """
        self._require_lock()
        path_digests, names = set(map(self.index.get_path_digest, errors)), {source.name for source in errors}
        root = self.index.root

        def is_pending(failure: CaseRecord) -> bool:
            if failure.path_digest in path_digests or failure.name in names:
                return False
            if failure.path_digest in self._input_digests:  # It belongs to another shard.
                return True
            is_same_input = root is not None and failure.input_digest == self.index.digest_fn(root)
            return not (root and is_same_input and root.is_dir() and not (root / failure.source).exists())

        new_failures = [self._build_failure(source, error) for source, error in errors.items() if error]
        if skipped and self.index.key:
            skipped = list(map(self.index.key.redact_skipped_row, skipped))
        with self._writer_lock.finish() as is_last:
            write_failures(self.path, [*filter(is_pending, read_failures(self.path)), *new_failures])
            if not is_last:
                return ["Other shards are running. The last one to end writes the tables."]
            return write_cohort_files(self.path, self.model.organs, skipped)

    def _is_in_shard(self, source: ScanSource) -> bool:
        return self._shard is None or self._shard.contains(source, self.index.root)

    def _build_failure(self, source: ScanSource, error: str) -> CaseRecord:
        reason = redact_directories(error, self.path, (self.index.root or source.path).parent)
        record, has_name_collision = read_record(self.path / get_record_file(source.name)), False
        if record and (self.path / get_mask_file(source.name)).exists():
            has_name_collision = not self.index.is_same_scan(source, record)
            reason += "" if has_name_collision else " The mask in the directory is from an earlier run."
        relative_path, series, path_digest = self.index.locate_scan(source)
        return CaseRecord(
            name=self.index.make_unique_name(source) if has_name_collision else source.name,
            source=relative_path,
            series=series,
            qc=QCResult(FAILED, reason, FAILURE_PRIORITY),
            model=self.model.identity,
            path_digest=path_digest,
            input_digest=self.index.digest_fn(self.index.root),
            has_name_collision=has_name_collision,
        )

    def _merge_request(
        self, record: CaseRecord | None, source: ScanSource | None
    ) -> tuple[ModelInfo, Outputs]:
        """Add the case's existing organs and outputs to the request, so a narrower rerun loses nothing."""
        if record is None:
            return self.model, self.outputs
        files = [file for file in record.file_digests if (self.path / file).exists()]
        organs = [row["organ"] for row in record.organs] if get_mask_file(record.name) in files else []
        model = self.model.select_organs([*self.model.selected_organs, *organs])
        return model.with_default_orientation(self.get_orientation(source)), self.outputs.include_existing(
            files
        )

    def _has_files(self, record: CaseRecord, files: Iterable[str]) -> bool:
        return all(file in record.file_digests and (self.path / file).exists() for file in files)

    def _find_correction(self, record: CaseRecord) -> str | None:
        """Return the digest of the case's mask file if it differs from the one that was written."""
        file = get_mask_file(record.name)
        digest = compute_file_digest(self.path / file) if (self.path / file).is_file() else None
        return None if digest == record.file_digests.get(file) else digest

    def _remeasure(self, source: ScanSource, record: CaseRecord, mask_digest: str) -> CaseRecord:
        """Update the record and the derived files after the mask file has changed, and return the record.

        A file with the predicted voxels is not a correction, and takes the place of the original file.
        """
        mask_file, record_path = get_mask_file(source.name), self.path / get_record_file(source.name)
        organs = [row["organ"] for row in record.organs]
        model = replace(self.model.select_organs(organs), trained_organs=record.model["trained_organs"])
        _, outputs = self._merge_request(record, source)
        writers = replace(outputs, probabilities=False).build_writers(source.name, model)
        del writers[mask_file]
        previous = self._update_location(source, record)
        is_assessed = previous.correction_digest == mask_digest and previous.regions is not None
        if is_assessed and self._has_files(previous, writers):
            return previous

        scan = load_scan(source.path, source.channels, previous.orientation, source.series)
        labels = read_edited_labels(self.path / mask_file, scan, len(model.organs))
        model = model.select_organs([*organs, *(model.organs[index - 1] for index in find_label_ids(labels))])
        record = assess_edited_mask(scan, labels, previous, model.selected_ids)
        if record.regions == record.predicted_regions:
            digests = previous.file_digests | {mask_file: mask_digest}
            record = replace(record, correction_digest=None, predicted_organs=None, file_digests=digests)
            if previous.correction_digest is None:
                self._require_lock()
                write_record(record, record_path)
                return record
        else:
            record = replace(record, correction_digest=mask_digest)
        unchanged = {file: digest for file, digest in record.file_digests.items() if file not in writers}
        result = CorrectedSegmentation(scan, labels, source, model, record)
        self.remeasured_names.add(source.name)
        return self._commit(result, replace(record, file_digests=unchanged), writers, previous)

    def _update_location(self, source: ScanSource, record: CaseRecord) -> CaseRecord:
        """Store the scan's current path in its record, and return that record."""
        relative_path, series, path_digest = self.index.locate_scan(source)
        updated = replace(record, source=relative_path, series=series, path_digest=path_digest)
        if updated != record:
            self._require_lock()
            write_record(updated, self.path / get_record_file(record.name))
        return updated

    def _commit(
        self,
        result: Segmentation,
        record: CaseRecord,
        writers: dict[str, Writer],
        previous: CaseRecord | None,
    ) -> CaseRecord:
        """Stage the files and move them into place, the mask last. The files that `record` lists are kept."""
        self._require_lock()
        staging_dir = self.path / f".partial-{compute_text_digest(record.name)[:16]}"
        record_file, digests, export_errors = get_record_file(record.name), {}, []
        try:
            for file, write in writers.items():
                try:
                    write(result, staging_dir / file)
                    digests[file] = compute_file_digest(staging_dir / file)
                except Exception as error:
                    if not is_export(file):
                        raise
                    export_errors.append(f"{file} was not written: {' '.join(describe_error(error).split())}")
            outdated = previous.file_digests.keys() - record.file_digests.keys() if previous else set()
            record = replace(record, file_digests=record.file_digests | digests)
            if export_errors:
                reason = " ".join([record.qc.reason, *export_errors]).strip()
                record = replace(
                    record, qc=QCResult(REVIEW, reason, record.qc.review_priority + WARNING_PRIORITY)
                )
            write_record(record, staging_dir / record_file)
            self._require_lock()
            # Checked again, because a user may have saved an edit during inference.
            self._check_unmodified(outdated | writers.keys(), previous)
            for file in outdated:
                (self.path / file).unlink(missing_ok=True)
            for file in (record_file, *reversed(digests)):
                (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                (staging_dir / file).replace(self.path / file)
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)
        if export_errors:
            raise ExportError(f"{' '.join(export_errors)} The mask was kept.")
        return record

    def _read_matching_record(
        self, name: str, source: ScanSource | None, content_digest: str | None = None
    ) -> CaseRecord | None:
        """Read the record of the case `name`, and raise if its files belong to another scan or program.

        An image in memory has no `source`, and is identified by `content_digest`.
        """
        record_path, mask_path = self.path / get_record_file(name), self.path / get_mask_file(name)
        if source and mask_path.exists() and mask_path.samefile(source.path):
            raise InputError(
                f"{mask_path}: is the input, and its mask would replace it. Use another directory."
            )
        record = read_record(record_path)
        if record is None:
            if record_path.exists():
                raise OverwriteError(record_path)
            self._check_unmodified(self.outputs.build_writers(name, self.model), None)
        elif mask_path.exists() and not (
            self.index.is_same_scan(source, record) if source else record.content_digest == content_digest
        ):
            raise InputError(f"{mask_path}: is the mask of another scan of that name. Use another directory.")
        return record

    def _check_unmodified(self, files: Iterable[str], record: CaseRecord | None) -> None:
        for file in sorted(files):
            path, expected_digest = self.path / file, record.file_digests.get(file) if record else None
            if path.exists() and not (path.is_file() and compute_file_digest(path) == expected_digest):
                raise OverwriteError(path)

    def _check_label_ids(self, records: Iterable[CaseRecord]) -> None:
        """Require each label id to be the same organ in all masks, since they share one color table."""
        expected = dict(enumerate(self.model.organs, 1))
        for label_id, organ in sorted(
            {(row["id"], row["organ"]) for record in records for row in record.organs}
        ):
            if expected.get(label_id) != organ:
                raise InputError(
                    f"{self.path}: contains masks of another model or scheme, in which id {label_id} is "
                    f"{organ}; here it would be {expected.get(label_id) or 'no organ'}. "
                    "Use another directory."
                )

    def _require_lock(self) -> None:
        if not self._writer_lock.exists():
            raise DirectoryMovedError(
                f"{self.path}: was moved or deleted while results were being written to it. "
                "Run the command again with its new path: completed cases are skipped."
            )
