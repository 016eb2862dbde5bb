"""Group DICOM files into series and acquisitions, and select the one to read.

An acquisition is a set of slices that covers the patient once: one phase, reconstruction or reformat.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.dicom.geometry import (
    SAME_POSITION_MM,
    compute_normal,
    find_unique_positions,
    project_positions,
)
from monai_ext.io.dicom.headers import DicomHeader, Frame, read_header
from monai_ext.io.files import FileStore
from monai_ext.io.safe_write import compute_text_digest

type Frames = list[Frame]

MAX_BOLUS_TRACKING_PLANES = 4
# A group with at most this many planes is not a scan, but a reformat's reference image or a resent slice.
MAX_SPURIOUS_PLANES = 2
GEOMETRY_TOLERANCE = 1e-3
# A slice within this fraction of the spacing from another one overlaps it. Interleaved slices are at 0.5.
OVERLAP_DISTANCE_FRACTION = 0.6
# Parts of one acquisition overlap by at most this fraction of the shorter part. Phases overlap by more.
MAX_OVERLAP_FRACTION = 0.5
MAX_IN_PLANE_OFFSET_MM = 0.5
# Instance numbers are treated as unordered if their monotonic runs are shorter than this on average.
MIN_MEAN_RUN_LENGTH = 5
PROJECTION_REASON = "an intensity projection (MIP, MinIP) or rendering, which distorts organ volumes"


@dataclass(frozen=True)
class Series:
    """A DICOM series, or one acquisition of a series that has several.

    Attributes:
        token: a digest that selects the series and, unlike its UID, is safe to display.
        letter: identifies the acquisition within its series, or is "" if there is only one.
        headers: the files of this acquisition.
        files: the files of all acquisitions of the series.
        damaged: the unreadable files that may belong to the series.
    """

    token: str
    letter: str
    headers: tuple[DicomHeader, ...]
    frames: Frames
    plane_count: int
    files: tuple[Path, ...]
    damaged: tuple[Path, ...]

    @property
    def number(self) -> str:
        return self.headers[0].series_number

    @property
    def modality(self) -> str:
        return self.headers[0].modality or "CT"

    @property
    def is_projection(self) -> bool:
        return self.headers[0].is_projection

    @property
    def study(self) -> object:
        return self.headers[0].study or self.headers[0].file.parent

    @property
    def aliases(self) -> tuple[str, ...]:
        """The values of `--series` that match this series."""
        return self.token, self.number + self.letter, self.number, self.headers[0].series_uid


def select_series(store: FileStore, requested: str | None) -> Series:
    """Return the CT series whose number, token or UID is `requested`, or the only one if that is None."""
    if requested is not None and (cached := _load_cached_series(store, str(requested))):
        return cached
    headers = read_headers(store)
    candidates = group_series(headers)
    volumes = filter_ct_volumes(candidates)
    cache_series_files(store, volumes)
    if requested is not None and candidates:
        candidates = [series for series in candidates if str(requested) in series.aliases]
        if not candidates:
            available = _format_series_list(volumes) or "none"
            raise InputError(f"{store.path}: has no series {requested}. Its CT series are: {available}.")
    matches = filter_ct_volumes(candidates)
    if len(matches) > 1:
        raise InputError(
            f"{store.path}: contains {len(matches)} CT series or phases: {_format_series_list(matches)}.\n"
            f"Choose one, as in --series {get_series_labels(matches)[0]}, or segment all into a directory."
        )
    damaged = matches[0].damaged if matches else [header.file for header in headers if header.damaged]
    if damaged:
        raise build_damaged_file_error(damaged[0])
    if not matches:
        raise InputError(f"{store.path}: {_explain_missing_volume(candidates, headers)}")
    return matches[0]


def read_headers(store: FileStore, files: Iterable[Path] | None = None) -> list[DicomHeader]:
    """Read the headers of the DICOM files among `files`, which defaults to all files in `store`."""
    return [header for file in files or store.list_files() if (header := read_header(store, file))]


def filter_ct_volumes(series_list: list[Series]) -> list[Series]:
    """Return the CT volumes. Secondary captures and very thin series count only if a study has no other."""
    volumes = [
        series
        for series in series_list
        if series.modality == "CT" and series.plane_count > 1 and not series.is_projection
    ]

    def is_preferred(series: Series) -> bool:
        return series.plane_count > MAX_BOLUS_TRACKING_PLANES and not series.headers[0].is_secondary_capture

    studies = {series.study for series in volumes if is_preferred(series)}
    return [series for series in volumes if is_preferred(series) or series.study not in studies]


def get_series_labels(series_list: list[Series]) -> list[str]:
    """Return each `--series` value: the series number and letter if that is unique, else the token."""
    labels = [series.number + series.letter for series in series_list]
    counts = Counter(labels)
    return [
        label if series.number.isdigit() and counts[label] == 1 else series.token
        for series, label in zip(series_list, labels, strict=True)
    ]


def build_damaged_file_error(file: Path) -> InputError:
    """Build the error for an unreadable DICOM file."""
    return InputError(f"{file}: this DICOM file is truncated or damaged. Copy or export the series again.")


def _explain_missing_volume(series_list: list[Series], headers: list[DicomHeader]) -> str:
    if modalities := sorted({series.modality for series in series_list} - {"CT"}):
        return f"the modality is {' and '.join(modalities)}, not CT. Give a CT scan."
    if any(series.is_projection for series in series_list):
        return f"the series is {PROJECTION_REASON}. Give the original axial series."
    if len({series.headers[0].series_uid for series in series_list}) > MAX_SPURIOUS_PLANES:
        return (
            f"contains {len(series_list)} single slices with different series UIDs. "
            "If they are one series, put them in one directory; otherwise export the series again."
        )
    if series_list:
        return "contains only one slice. Give the directory with the complete series."
    if any(header.contains_labels for header in headers):
        return "contains labels (DICOM SEG or RTSTRUCT) but no scan. Give the CT series."
    if headers:
        return "contains only localizers, reports or images with no position. Give a CT series."
    return "contains no DICOM image. Give a NIfTI, NRRD or MHA file, or a DICOM directory or zip."


def _format_series_list(series_list: list[Series]) -> str:
    pairs = zip(get_series_labels(series_list), series_list, strict=True)
    return ", ".join(f"{label} ({len(series.frames)} slices)" for label, series in pairs)


# Maps (store path, token) to the files of a series and the versions of their directories. Without it,
# reading each case in a shared directory would parse the headers of all the others.
_series_files_cache: dict[tuple[Path, str], tuple[list[str], dict[Path, tuple[int, ...]]]] = {}


def cache_series_files(store: FileStore, series_list: list[Series]) -> None:
    """Cache the files of each series for `select_series`, until one of their directories changes."""
    for series in series_list:
        paths = {store.path} if store.path.is_file() else {store.path, *(f.parent for f in series.files)}
        versions = {path: store.get_version(path) for path in paths}
        _series_files_cache[store.path, series.token] = (
            list(map(str, series.files + series.damaged)),
            versions,
        )


def _load_cached_series(store: FileStore, token: str) -> Series | None:
    files, versions = _series_files_cache.get((store.path, token), ([], {}))
    with suppress(FileNotFoundError):
        if files and all(store.get_version(path) == version for path, version in versions.items()):
            volumes = filter_ct_volumes(group_series(read_headers(store, map(Path, files))))
            return next((series for series in volumes if series.token == token and not series.damaged), None)
    return None


def group_series(headers: Iterable[DicomHeader]) -> list[Series]:
    """Group the positioned slices of any modality into series, in the order of their first files."""
    groups: dict[object, list[DicomHeader]] = defaultdict(list)
    damaged_by_directory = defaultdict(list)
    for header in headers:
        if header.damaged:
            damaged_by_directory[header.file.parent].append(header)
        elif header.frames and not header.contains_labels:
            key: object = header.series_uid or (
                header.file.parent.resolve(),
                header.series_number,
                header.fallback_series_key,
            )
            groups[key].append(header)
    series_list = []
    for key, members in _merge_single_slice_series(groups).items():
        has_mixed_uids = members[0].series_uid != members[-1].series_uid
        # Match by prefix: a file may be truncated before or inside its UID.
        damaged = sorted(
            header.file
            for directory in {member.file.parent for member in members}
            for header in damaged_by_directory[directory]
            if has_mixed_uids or members[0].series_uid.startswith(header.series_uid)
        )
        series_list += _build_series(key, members, tuple(damaged))
    return series_list


def _merge_single_slice_series(groups: dict[object, list[DicomHeader]]) -> dict[object, list[DicomHeader]]:
    """Merge slices to which an anonymizer gave separate series UIDs, under the smallest of those UIDs."""
    single_slices = defaultdict(list)
    for first, *others in groups.values():
        if not others and len(first.frames) == 1 and first.series_uid:
            single_slices[first.file.parent, first.patient, first.modality, first.series_number].append(first)
    merged = dict(groups)
    for members in single_slices.values():
        if len(members) > MAX_SPURIOUS_PLANES:
            for member in members:
                del merged[member.series_uid]
            merged[min(member.series_uid for member in members)] = members
    return merged


def _build_series(key: object, members: list[DicomHeader], damaged: tuple[Path, ...]) -> list[Series]:
    """Build one `Series` per acquisition. If only one is not spurious, it gets no letter."""
    acquisitions = [(frames, _count_planes(frames)) for frames in _split_acquisitions(members)]
    acquisitions.sort(key=lambda acquisition: acquisition[1] <= MAX_SPURIOUS_PLANES)
    is_multiphase = sum(plane_count > MAX_SPURIOUS_PLANES for _, plane_count in acquisitions) > 1
    all_files, series_list = tuple(member.file for member in members), []
    for index, (frames, plane_count) in enumerate(acquisitions):
        has_letter = is_multiphase or index > 0
        token = compute_text_digest((key, index) if has_letter else key)[:8]
        letter = ascii_lowercase[index : index + 1] if has_letter else ""
        files = {frame.pixels.file for frame in frames}
        headers = tuple(member for member in members if member.file in files)
        series_list.append(Series(token, letter, headers, frames, plane_count, all_files, damaged))
    return series_list


def _count_planes(frames: Frames) -> int:
    return len(find_unique_positions(project_positions(frames, compute_normal(frames[0]))))


def _split_acquisitions(members: list[DicomHeader]) -> list[Frames]:
    frames = [frame for member in members for frame in member.frames]
    if members[0].modality not in ("CT", ""):
        return [frames]
    # An anonymizer may give several patients one series UID, or every slice a different patient id.
    frames_by_patient: dict[str, Frames] = defaultdict(list)
    for member in members:
        frames_by_patient[member.patient] += member.frames
    patients = frames_by_patient.values() if 2 * len(frames_by_patient) <= len(frames) else [frames]
    return [acquisition for group in patients for acquisition in _split_patient_frames(group)]


def _split_patient_frames(frames: Frames) -> list[Frames]:
    """Split one patient's frames of one series into acquisitions, in acquisition order."""
    acquisitions = []
    for group in _split_by_geometry(sorted(frames, key=_get_sort_key)):
        normal = compute_normal(group[0])
        parts = [
            part
            for run in _split_by_instance_number(group, normal)
            for part in _merge_parts(_split_by_acquisition_key(run), normal)
        ]
        for merged in _merge_parts(parts, normal):
            acquisitions += _split_repeated_positions(merged, normal)
    return sorted(acquisitions, key=lambda acquisition: min(map(_get_sort_key, acquisition)))


def _get_sort_key(frame: Frame) -> tuple[object, ...]:
    # Compare lengths first, so that acquisition "10" follows "9".
    acquisition_key = [(len(value), value) for value in frame.acquisition_key]
    return acquisition_key, frame.instance_number or 0, frame.acquisition_time


def _split_by_geometry(frames: Frames) -> list[Frames]:
    """Split by orientation and size. Outliers in size join the largest group, which is rejected later."""
    groups = []
    for parallel in _cluster_frames(frames, [frame.orientation for frame in frames]):
        sizes = [(*frame.spacing, frame.pixels.rows, frame.pixels.columns) for frame in parallel]
        largest, *others = sorted(_cluster_frames(parallel, sizes), key=len, reverse=True)
        outliers = [frame for group in others if len(group) <= MAX_SPURIOUS_PLANES for frame in group]
        groups += [largest + outliers, *(group for group in others if len(group) > MAX_SPURIOUS_PLANES)]
    return groups


def _cluster_frames(frames: Frames, features: list[tuple[float, ...]]) -> list[Frames]:
    values, remaining, clusters = np.array(features), np.arange(len(frames)), []
    while len(remaining):
        is_member = np.abs(values[remaining] - values[remaining[0]]).max(axis=1) < GEOMETRY_TOLERANCE
        is_member[0] = True  # also if its features are NaN
        clusters.append([frames[index] for index in remaining[is_member]])
        remaining = remaining[~is_member]
    return clusters


def _split_by_instance_number(frames: Frames, normal: np.ndarray) -> list[Frames]:
    """Split where position reverses along increasing instance numbers, unless those are unordered."""
    frames_by_number: dict[float, Frames] = defaultdict(list)
    for frame in frames:
        if frame.instance_number is None:
            return [frames]
        frames_by_number[frame.instance_number].append(frame)
    groups = [frames_by_number[number] for number in sorted(frames_by_number)]
    if any(
        len(group) > 1 and np.ptp(project_positions(group, normal)) >= SAME_POSITION_MM for group in groups
    ):
        return [frames]
    gaps = np.diff(project_positions([group[0] for group in groups], normal))
    starts = [0]
    for index, gap in enumerate(gaps):
        if abs(gap) < SAME_POSITION_MM or gap * gaps[starts[-1]] < 0:
            starts.append(index + 1)
    runs = list(pairwise([*starts, len(groups)]))
    run_gaps = [np.abs(gaps[start : stop - 1]) for start, stop in runs if stop - start > 1]
    has_jumps = any(steps.max() > 3 * np.median(steps) for steps in run_gaps)
    if has_jumps or len(runs) * MIN_MEAN_RUN_LENGTH > len(groups):
        return [frames]
    return [[frame for group in groups[start:stop] for frame in group] for start, stop in runs]


def _split_by_acquisition_key(frames: Frames) -> list[Frames]:
    groups: dict[tuple[str, ...], Frames] = defaultdict(list)
    for frame in frames:
        groups[frame.acquisition_key].append(frame)
    # Some scanners increment AcquisitionNumber for every slice.
    return [frames] if 2 * len(groups) > len(frames) else list(groups.values())


def _merge_parts(parts: list[Frames], normal: np.ndarray) -> list[Frames]:
    """Merge each part into the latest acquisition that it continues, or start a new acquisition."""
    acquisitions: list[Frames] = []
    for part in parts:
        for index in reversed(range(len(acquisitions))):
            if merged := _try_merge_pair(acquisitions[index], part, normal):
                acquisitions[index] = merged
                break
        else:
            acquisitions.append(part)
    return acquisitions


def _try_merge_pair(first: Frames, second: Frames, normal: np.ndarray) -> Frames | None:
    """Merge two parts, preferring the longer where they overlap. Return None for separate acquisitions."""
    longer, shorter = sorted((first, second), key=lambda part: -np.ptp(project_positions(part, normal)))
    planes = find_unique_positions(project_positions(longer, normal))
    if len(planes) > 1 and _compute_in_plane_offset(longer, shorter[0], normal) > MAX_IN_PLANE_OFFSET_MM:
        return None
    radius = OVERLAP_DISTANCE_FRACTION * np.median(np.diff(planes)) if len(planes) > 1 else SAME_POSITION_MM
    overlaps = np.abs(project_positions(shorter, normal)[:, None] - planes).min(axis=1) < radius
    if overlaps.mean() <= MAX_OVERLAP_FRACTION:
        return longer + [frame for frame, overlap in zip(shorter, overlaps, strict=True) if not overlap]
    is_resent = (
        len(shorter) <= MAX_SPURIOUS_PLANES and shorter[0].acquisition_key == longer[0].acquisition_key
    )
    # `read_dicom` rejects duplicates whose pixel values differ.
    return longer + shorter if is_resent else None


def _compute_in_plane_offset(frames: Frames, frame: Frame, normal: np.ndarray) -> float:
    """Return the distance in millimeters from `frame` to the line through the positions of `frames`."""
    positions = project_positions(frames, normal)
    start = np.array(frames[positions.argmin()].position)
    direction = frames[positions.argmax()].position - start
    return float(np.linalg.norm(np.cross(frame.position - start, direction)) / np.linalg.norm(direction))


def _split_repeated_positions(frames: Frames, normal: np.ndarray) -> list[Frames]:
    """Split untagged phases: every position occurs equally often, with different numbers or times."""
    positions = project_positions(frames, normal)
    planes = find_unique_positions(positions)
    if len(planes) <= MAX_SPURIOUS_PLANES or len(planes) == len(frames):
        return [frames]
    repeats_by_plane: list[dict[tuple[float, str], Frames]] = [defaultdict(list) for _ in planes]
    for frame, plane_index in zip(frames, np.searchsorted(planes, positions, side="right") - 1, strict=True):
        repeats_by_plane[plane_index][frame.instance_number or 0, frame.acquisition_time].append(frame)
    if len(set(map(len, repeats_by_plane))) > 1:
        return [frames]
    phases = zip(*([repeats[key] for key in sorted(repeats)] for repeats in repeats_by_plane), strict=True)
    return [[frame for duplicates in phase for frame in duplicates] for phase in phases]
