"""Finding input scans, and matching them to the cases of a results directory."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nibabel.orientations import apply_orientation, io_orientation

from monai_ext.errors import InputError
from monai_ext.io.discovery import ScanSource, SkippedInput, compute_source_digest, discover_scans
from monai_ext.io.files import get_case_name
from monai_ext.io.masks import is_monai_ext_output
from monai_ext.io.safe_write import compute_text_digest
from monai_ext.io.volume import Volume
from monai_ext.results.store.pseudonyms import PSEUDONYM_LENGTH, SOURCE_PREFIX, PseudonymKey
from monai_ext.results.store.records import CaseRecord, get_record_file

RESULT_SKIP_REASON = "a mask or probability that monai_ext wrote"
DIGEST_SAMPLES_PER_AXIS = 64


def find_input_scans(
    path: Path, exclude: Path, series: str | None
) -> tuple[list[ScanSource], list[SkippedInput], Path]:
    """Return the scans in `path`, the skipped images including previous results, and their root.

    If there are only results, they are returned as scans, so that reading each reports the error.
    """
    discovered = discover_scans(path, exclude, series)
    result_paths = {source.path for source in discovered.scans if _is_result_file(source.path)}
    if not (scans := [source for source in discovered.scans if source.path not in result_paths]):
        return discovered.scans, discovered.skipped, discovered.root
    results = [SkippedInput(file, RESULT_SKIP_REASON) for file in sorted(result_paths)]
    return scans, [*discovered.skipped, *results], discovered.root


def format_relative_path(path: Path, root: Path) -> str:
    """Format `path` for a table, without the directories above `root`, which may name a patient or a user."""
    return path.relative_to(root).as_posix() if root in path.parents else path.name


def redact_directories(message: str, *directories: Path) -> str:
    """Return `message` as one line, with its paths relative to `directories`."""
    for directory in sorted(directories, key=lambda path: -len(path.parts)):
        if directory != directory.parent:
            message = message.replace(f"{directory}{os.sep}", "")
    return " ".join(message.splitlines())


def compute_path_digest(source: ScanSource, digest_fn: Callable[[object], str] = compute_text_digest) -> str:
    return digest_fn((source.path.resolve(), source.series))


def compute_image_digest(scan: Volume) -> str:
    """Digest a regular sample of the voxels in RAS order, which is the same in every file format."""
    array = apply_orientation(scan.array, io_orientation(scan.affine))
    sample = array[tuple(slice(None, None, max(1, size // DIGEST_SAMPLES_PER_AXIS)) for size in array.shape)]
    return hashlib.sha256(str(array.shape).encode() + sample.astype("<f4").tobytes()).hexdigest()


class ScanIndex:
    """Match scans to case records, so that a scan keeps its case when it moves or others are added.

    Args:
        root: the input path that the user specified. Only paths relative to it are stored as text.
        key: if specified, it replaces the names and paths of cases with keyed digests.
    """

    def __init__(self, root: Path | None = None, key: PseudonymKey | None = None) -> None:
        self.root, self.key = root, key
        self.digest_fn = key.compute_digest if key else compute_text_digest
        self._path_digests: dict[tuple[Path, str | None], str] = {}
        self._recorded_paths: dict[str, str] = {}
        self._content_digests: dict[tuple[Path, str | None], str] = {}

    def get_path_digest(self, source: ScanSource) -> str:
        """Return the digest of the scan's resolved path. It is cached, since resolving accesses the disk."""
        if (key := (source.path, source.series)) not in self._path_digests:
            self._path_digests[key] = compute_path_digest(source, self.digest_fn)
        return self._path_digests[key]

    def make_unique_name(self, source: ScanSource) -> str:
        """Return a case name for a scan whose default name belongs to another case."""
        return f"{source.name}_{self.get_path_digest(source)[:8]}"

    def get_content_digest(self, source: ScanSource) -> str:
        """Return the digest of the scan's files. It is cached, so the next run detects a later change."""
        if (key := (source.path, source.series)) not in self._content_digests:
            self._content_digests[key] = compute_source_digest(source)
        return self._content_digests[key]

    def is_same_scan(self, source: ScanSource, record: CaseRecord) -> bool:
        """Return whether `source` has the path or the content of the record's scan."""
        return self.get_path_digest(source) == record.path_digest or self.is_unchanged(source, record)

    def is_unchanged(self, source: ScanSource, record: CaseRecord) -> bool:
        """Return whether `source` is readable and has the content of the record's scan."""
        with suppress(InputError, OSError):
            return self.get_content_digest(source) == record.content_digest
        return False

    def locate_scan(self, source: ScanSource) -> tuple[str, str, str]:
        """Return the `source`, `series` and `path_digest` of the scan's record."""
        path, path_digest = (
            format_relative_path(source.path, self.root or source.path),
            self.get_path_digest(source),
        )
        recorded = self._recorded_paths.get(path_digest, "")
        if self.key:
            return recorded or self.key.format_source(path), source.label, path_digest
        # A scan that is rerun alone keeps the longer relative path that it has in its cohort.
        return recorded if recorded.endswith(f"/{path}") else path, source.label or "", path_digest

    def assign_names(
        self,
        sources: Sequence[ScanSource],
        records: Mapping[str, CaseRecord],
        failures: Sequence[CaseRecord],
        is_selected: Callable[[ScanSource], bool] = lambda source: True,
    ) -> list[ScanSource]:
        """Return `sources`, each with the name of its existing case or else an unused one.

        A source that `is_selected` rejects, as in another shard, reserves its name without being read.
        """
        if self.key:
            sources = [
                replace(source, name=f"case_{self.get_path_digest(source)[:PSEUDONYM_LENGTH]}")
                for source in sources
            ]
        by_path = {failure.path_digest: failure for failure in failures if not failure.has_name_collision}
        by_path |= {record.path_digest: record for record in records.values()}
        self._recorded_paths = {digest: record.source for digest, record in by_path.items()}
        names = {
            source: match.name for source in sources if (match := by_path.get(self.get_path_digest(source)))
        }
        # After the input directory has moved, the relative path and the content identify a scan.
        unmatched = sorted(records.keys() - names.values())
        by_origin = {(records[name].source, records[name].series): records[name] for name in unmatched}
        for source in sources:
            record = None if source in names else by_origin.pop(self.locate_scan(source)[:2], None)
            if record and (not is_selected(source) or self.is_unchanged(source, record)):
                names[source] = record.name
        if self.key is None:
            names |= self._match_pseudonymized_cases(sources, records)
        used_names = {name.casefold() for name in names.values()}
        for source in sources:
            if source not in names and source.name.casefold() in used_names:
                names[source] = self.make_unique_name(source)
        return [replace(source, name=names.get(source, source.name)) for source in sources]

    def _match_pseudonymized_cases(
        self, sources: Sequence[ScanSource], records: Mapping[str, CaseRecord]
    ) -> dict[ScanSource, str]:
        """Match by content, so that a command that only reads the results does not need their key."""
        candidates, names = defaultdict(list), {}
        for record in records.values():
            if record.source.startswith(SOURCE_PREFIX):
                candidates[record.content_digest].append(record.name)
        for source in sources if candidates else ():
            with suppress(InputError, OSError):
                if matches := candidates[self.get_content_digest(source)]:
                    names[source] = matches.pop(0)
        return names


def _is_result_file(path: Path) -> bool:
    # An editor drops the header extension that marks a mask, but the case's record still identifies it.
    return is_monai_ext_output(path) or (path.parent / get_record_file(get_case_name(path))).is_file()
