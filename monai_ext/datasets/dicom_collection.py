"""Pairing DICOM series with SEG or RTSTRUCT files, in any directories, by the UIDs that those reference."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from monai_ext.errors import InputError
from monai_ext.io.dicom.headers import DicomHeader, read_header
from monai_ext.io.dicom.series import select_series
from monai_ext.io.discovery import DICOM_LABELS_REASON, ScanSource, discover_scans
from monai_ext.io.files import FileStore, is_image_file
from monai_ext.io.segments import open_segments
from monai_ext.io.segments.base import PlanarSegmentFile


@dataclass
class DicomCollection:
    """`labels` has each series' label files, SEG before RTSTRUCT; `patients` its patient's digest, or ""."""

    labels: dict[ScanSource, list[Path]] = field(default_factory=dict)
    patients: dict[ScanSource, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class _SeriesIndex:
    """CT series, indexed by every UID that a label file can reference."""

    def __init__(self) -> None:
        self.by_image: dict[tuple[str, int | None], list[ScanSource]] = defaultdict(list)
        self.by_uid: dict[str, set[ScanSource]] = defaultdict(set)

    def add_series(self, source: ScanSource) -> DicomHeader:
        """Index a series, and return its first header."""
        with FileStore(source.path) as store:
            series = select_series(store, source.series)
        instance_uids = {header.file: header.instance_uid for header in series.headers}
        for header in series.headers:
            self.by_image[header.instance_uid, None].append(source)
            for uid in filter(None, (header.series_uid, header.frame_of_reference)):
                self.by_uid[uid].add(source)
        for frame in series.frames:
            self.by_image[instance_uids[frame.pixels.file], frame.index].append(source)
        return series.headers[0]

    def find_series(self, path: Path) -> ScanSource | None:
        """Match a label file by its referenced images, else by series UID, else by frame of reference."""
        file = open_segments(path)
        if not isinstance(file, PlanarSegmentFile):
            return None
        counts: Counter[ScanSource] = Counter()
        for image, count in file.image_counts.items():
            counts.update(dict.fromkeys(self.by_image.get(image, ()), count))
        candidates = (
            {source for source, count in counts.items() if count == max(counts.values())}
            or {source for uid in file.series_uids for source in self.by_uid.get(uid, ())}
            or self.by_uid.get(file.frame_of_reference, set())
        )
        # Anonymizers can repeat UIDs between patients, whose files are still in separate directories.
        lengths = {source: len(os.path.commonpath([source.path, path])) for source in candidates}
        matches = sorted((s for s in candidates if lengths[s] == max(lengths.values())), key=str)
        if len(matches) > 1:
            raise InputError(
                f"{path}: fits {matches[0].name} and {matches[1].name} equally well. Remove the series that "
                'it was not drawn on, or list the pair with its "series" in a dataset.json.'
            )
        return matches[0] if matches else None


def read_dicom_collection(root: Path) -> DicomCollection:
    """Pair the series and label files under `root`. The result is empty unless it contains both."""
    collection, index = DicomCollection(), _SeriesIndex()
    try:
        inputs = discover_scans(root)
    except InputError:
        return collection
    if not inputs.dicom_labels or not any(source.series for source in inputs.scans):
        return collection
    for source in inputs.scans:
        try:
            if source.series:
                header = index.add_series(source)
                collection.patients[source] = header.patient or header.study
            else:
                collection.skipped.append(f"{source.path}: not a readable DICOM series")
        except InputError as error:
            collection.skipped.append(" ".join(str(error).splitlines()))
    for path in sorted(inputs.dicom_labels, key=lambda path: _read_modality(path) != "SEG"):
        try:
            if match := index.find_series(path):
                collection.labels.setdefault(match, []).append(path)
            else:  # Collections also contain labels of MR and PET.
                collection.skipped.append(f"{path}: refers to no CT series here")
        except InputError as error:
            collection.errors.append(str(error))
    collection.skipped += [
        f"{source.path}: no SEG or RTSTRUCT refers to series {source.label}"
        for source in collection.patients
        if source not in collection.labels
    ]
    collection.skipped += [
        f"{path}: {reason}" for path, reason in inputs.skipped if DICOM_LABELS_REASON not in reason
    ]
    return collection


def find_dicom_labels(directory: Path) -> dict[str, Path]:
    """Return each labelled series' SEG or RTSTRUCT, by the case name that `segment` gives the series.

    The result is empty if `directory` contains label maps, or no DICOM series.
    """
    if any(map(is_image_file, directory.iterdir())):
        return {}
    collection = read_dicom_collection(directory)
    errors = collection.errors + [
        f"{paths[0]}: {paths[1]} labels the same series. Keep one of them in the directory."
        for paths in collection.labels.values()
        if len(paths) > 1 and _read_modality(paths[0]) == _read_modality(paths[1])
    ]
    if errors:
        raise InputError("\n".join(errors))
    return {source.name: paths[0] for source, paths in collection.labels.items()}


def _read_modality(path: Path) -> str:
    header = read_header(FileStore(path), path)
    return header.modality if header else ""
