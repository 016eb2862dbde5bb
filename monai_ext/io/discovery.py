"""Find the scans below an input path, give each a unique case name, and list what is skipped."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.channels import (
    CT_CHANNELS,
    FIRST_CHANNEL_SUFFIX,
    find_channel_paths,
    find_secondary_channel_paths,
)
from monai_ext.io.dicom.headers import DicomHeader, read_header
from monai_ext.io.dicom.series import (
    PROJECTION_REASON,
    Series,
    cache_series_files,
    filter_ct_volumes,
    get_series_labels,
    group_series,
    read_headers,
    select_series,
)
from monai_ext.io.files import (
    DETACHED_HEADER_SUFFIXES,
    PAIR_SUFFIXES,
    SLICER_SUFFIXES,
    FileStore,
    get_case_name,
    get_pair_data_path,
    has_suffix,
    is_image_file,
    is_path_list,
    require_content,
    resolve_entry_path,
    walk_visible_files,
)
from monai_ext.io.safe_write import compute_file_digest, compute_text_digest
from monai_ext.io.scans import read_image, start_background_read
from monai_ext.io.tables import read_path_list
from monai_ext.io.volume import VoxelArray, compute_volume_digest

MAX_NAME_BYTES = 150  # File systems allow 255, and output files add suffixes.
# A larger directory is a cohort, where prefetching one scan does not repay a second discovery pass.
MAX_PREFETCH_FILES = 4000
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".mgz", ".mgh", ".mnc", ".gipl", ".gipl.gz", ".vtk", ".vti", ".par", ".brik", ".mrb", ".npy", ".npz"),
    *(".h5", ".hdf5", ".mat", ".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".jp2"),
)
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".7z", ".rar", ".iso", ".zip", ".gz", ".bz2", ".xz", ".zst")
RAW_DATA_SUFFIXES = (".raw", ".zraw", ".raw.gz")
PAIR_DATA_SUFFIXES = (".img", ".img.gz")
# Matches `segmentations/liver.nii.gz`, `labelsTr/case.nii.gz`, `case_mask.nrrd` and the like.
LABEL_PATH_TERMS = re.compile(r"(?<![a-z])(label|mask|seg|annot|gt(?![a-z]))", re.IGNORECASE)
TITLE_REASON = "no such file or directory: taken as a title of the list"
LABEL_MAP_REASON = "a label map, not a scan"
DICOM_LABELS_REASON = "a DICOM SEG or RTSTRUCT, not a scan"
NO_POSITION_REASON = "a localizer, report or image with no position"


@dataclass(frozen=True)
class ScanSource:
    """One case, which `read_scan(path, series=series)` reads.

    Attributes:
        name: the case name, unique within its input.
        path: the file, directory or zip archive.
        series: the token of the DICOM series, or None for other formats.
        aliases: every value of `--series` that matches the series.
        label: the value of `--series` to show to the user.
        channels: the channels that the model reads from it.
    """

    name: str
    path: Path
    series: str | None = None
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)
    label: str = field(default="", compare=False, repr=False)
    channels: tuple[str, ...] = field(default=CT_CHANNELS, compare=False, repr=False)


class SkippedInput(NamedTuple):
    """An image that is not a case. `path` is a file, or the common directory of several files."""

    path: Path
    reason: str


@dataclass
class DiscoveryResult:
    """The contents of an input path.

    Attributes:
        root: the path to which case names are relative: the input, or the common ancestor of listed paths.
        scans: the cases.
        skipped: the images that are not cases.
        dicom_labels: the DICOM SEG and RTSTRUCT files outside zip archives.
    """

    root: Path
    scans: list[ScanSource] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)
    dicom_labels: list[Path] = field(default_factory=list)


def discover_scans(
    path: str | Path, exclude_dir: Path | None = None, series: str | None = None
) -> DiscoveryResult:
    """Find the cases at `path`, sorted by name.

    Names derive from paths, never from headers. An unreadable scan is a case too, and fails when it is read.

    Args:
        path: an image file, a DICOM directory or zip, a directory with any of those at any depth, or a .txt
            file that lists such paths.
        exclude_dir: a directory to ignore, such as an output directory inside `path`.
        series: keep only the DICOM series with this number, token or UID. Other formats are kept.
    """
    require_content(Path(path))
    path = resolve_entry_path(Path(path))
    result = DiscoveryResult(path)
    if is_path_list(path):
        sources = _search_path_list(path, exclude_dir, result)
    else:
        sources = list(
            _search_directory(path, exclude_dir, result) if path.is_dir() else _search_file(path, result)
        )
    sources = _skip_label_maps(_assign_case_names(sources, result.root), result)
    if not sources:
        skipped = "".join(f", only {entry.path.name} ({entry.reason})" for entry in result.skipped[:1])
        raise InputError(
            f"{path}: contains no scan{skipped}. Give NIfTI, NRRD or MHA files, or DICOM directories or zips."
        )
    if series is not None:
        if not any(series in source.aliases for source in sources):
            _check_series_selection(path, series)
        sources = [source for source in sources if series in source.aliases or not source.aliases]
    return replace(result, scans=sorted(sources, key=lambda source: source.name))


def find_scans(
    path: str | Path, exclude_dir: Path | None = None, series: str | None = None
) -> list[ScanSource]:
    """Return only the cases of `discover_scans`."""
    return discover_scans(path, exclude_dir, series).scans


def find_single_scan(path: Path, series: str | None = None) -> ScanSource:
    """Return the only case at `path`. Raise `InputError` if there are several."""
    sources = find_scans(path, series=series)
    if len(sources) == 1:
        return sources[0]
    if all(source.series for source in sources) and not is_path_list(path):
        _check_series_selection(path, series)
    raise InputError(
        f"{path}: contains {len(sources)} scans. Give one of them, or segment them all into a directory."
    )


def group_channel_files(sources: list[ScanSource], channels: Sequence[str]) -> list[ScanSource]:
    """Set the `channels` of `sources`, and make one case, "a", of the files `a_0000`, `a_0001` and so on."""
    if tuple(channels) == CT_CHANNELS:
        return sources
    secondary_paths = find_secondary_channel_paths((source.path for source in sources), len(channels))
    used_names, grouped = {source.name.casefold() for source in sources}, []
    for source in sources:
        if source.path not in secondary_paths:
            name = source.name.removesuffix(FIRST_CHANNEL_SUFFIX)
            name = name if name and name.casefold() not in used_names else source.name
            grouped.append(replace(source, name=name, channels=tuple(channels)))
    return grouped


def prefetch_single_scan(path: Path, orientation: str | None, series: str | None) -> None:
    """If `path` contains exactly one scan, start reading it, so that this overlaps the import of torch.

    Errors are left for `read_scan` to raise.
    """
    with suppress(InputError, OSError):
        if is_path_list(path) or any(
            islice(walk_visible_files(path, lambda _: None), MAX_PREFETCH_FILES, None)
        ):
            return
        source, *other_sources = find_scans(path, series=series)
        if not other_sources:
            start_background_read(source.path, orientation, source.series)


def compute_source_digest(source: ScanSource) -> str:
    """Return a digest of the content of a scan's files, independent of their paths."""
    path, *secondary_paths = find_channel_paths(source.path, len(source.channels))
    if secondary_paths:
        return compute_text_digest(
            [compute_source_digest(ScanSource("", p)) for p in (path, *secondary_paths)]
        )
    if path.is_dir():
        files = [header.file for header in select_series(FileStore(path), source.series).headers]
    elif has_suffix(path, DETACHED_HEADER_SUFFIXES):
        # The header may refer to any file or list of files, so digest the voxels that the reader returns.
        volume = read_image(path, "LPS", np.asarray)
        return compute_text_digest((compute_file_digest(path), compute_volume_digest(volume)))
    elif has_suffix(path, PAIR_SUFFIXES):
        files = [path, get_pair_data_path(path)]
    else:
        files = [path]
    return compute_text_digest((sorted(map(compute_file_digest, files)), source.series))


def _check_series_selection(path: Path, series: str | None) -> None:
    """Raise an `InputError` that lists the available series, unless `series` selects exactly one."""
    if is_path_list(path):
        raise InputError(f"{path}: no listed path has a DICOM series {series}. Correct or omit --series.")
    if is_image_file(path):
        raise InputError(f"{path}: is not DICOM, so it has no series {series}. Omit --series.")
    with FileStore(path) as store:
        select_series(store, series)


# The `_search_*` functions set `ScanSource.name` to the suffix that distinguishes the series at one path.
def _search_file(file: Path, result: DiscoveryResult) -> list[ScanSource]:
    if is_image_file(file):
        return [ScanSource("", file)]
    try:
        with FileStore(file) as store:
            headers = read_headers(store)
            all_series = group_series(headers)
            if not (cases := _select_cases(all_series)):
                return [ScanSource("", file)]
            other_files = set(store.list_files()) - {header.file for header in headers}
            result.skipped += _list_skipped_dicom(headers, all_series, cases)
            result.skipped += list_skipped_files(sorted(other_files))
            return _build_series_sources(store, cases)
    except (InputError, OSError):
        return [ScanSource("", file)]


def _search_directory(root: Path, exclude_dir: Path | None, result: DiscoveryResult) -> Iterator[ScanSource]:
    walk_errors: list[OSError] = []
    headers: list[DicomHeader] = []
    other_files: list[Path] = []
    store = FileStore(root)
    for file in walk_visible_files(root, walk_errors.append, exclude_dir):
        if has_suffix(file, SLICER_SUFFIXES):
            other_files.append(file)
        elif is_image_file(file) or has_suffix(file, ".zip"):
            yield from _search_file(file, result)
        elif header := _try_read_header(store, file):
            headers.append(header)
        else:
            other_files.append(file)
    all_series = group_series(headers)
    cases, cases_by_path = _select_cases(all_series), defaultdict(list)
    result.skipped += _list_skipped_dicom(headers, all_series, cases) + list_skipped_files(other_files)
    result.dicom_labels += [header.file for header in headers if header.contains_labels]
    for series in cases:
        cases_by_path[Path(os.path.commonpath(series.files))].append(series)
    for path, series_list in cases_by_path.items():
        yield from _build_series_sources(FileStore(path), series_list)
    # A directory with only damaged files becomes a case, so that its failure is reported.
    series_dirs = {header.file.parent for series in all_series for header in series.headers}
    damaged_files = {header.file.parent: header.file for header in headers if header.damaged}
    yield from (ScanSource("", file) for parent, file in damaged_files.items() if parent not in series_dirs)
    yield from (ScanSource("", Path(error.filename)) for error in walk_errors)


def _search_path_list(list_path: Path, exclude_dir: Path | None, result: DiscoveryResult) -> list[ScanSource]:
    """Search each listed path, and set `result.root`. A listed DICOM slice selects its series."""
    paths = list(map(resolve_entry_path, read_path_list(list_path)))
    title_count = len(list(takewhile(lambda path: _is_title(path, list_path), paths)))
    result.skipped += [SkippedInput(path, TITLE_REASON) for path in paths[:title_count]]
    del paths[:title_count]
    sources: list[ScanSource] = []
    series_uids: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        if path.is_dir():
            sources += list(_search_directory(path, exclude_dir, result)) or [ScanSource("", path)]
        elif header := _read_slice_header(path):
            series_uids[path.parent].add(header.series_uid)
        else:
            sources += _search_file(path, result)
    for directory, uids in series_uids.items():
        candidates = _search_directory(directory, exclude_dir, result)
        sources += [source for source in candidates if not uids.isdisjoint(source.aliases)]
    if len({path.anchor for path in paths}) > 1:
        raise InputError(f"{list_path}: lists paths on several drives. Use one list per drive.")
    if sources:
        result.root = Path(os.path.commonpath({*paths, *(source.path for source in sources)}))
    # A path may be listed both directly and through its directory.
    result.skipped = list(dict.fromkeys(result.skipped))
    return list({(source.path, source.series): source for source in sources}.values())


def _is_title(path: Path, list_path: Path) -> bool:
    """Return whether a list entry is text without a directory or image suffix that names no file."""
    is_bare_name = path.parent == Path(os.path.normpath(list_path.absolute().parent))
    return is_bare_name and get_case_name(path) == path.name and not path.exists()


def _read_slice_header(path: Path) -> DicomHeader | None:
    """Return the header if `path` is a readable DICOM file with at most one frame."""
    if is_image_file(path) or has_suffix(path, ".zip"):
        return None
    header = _try_read_header(FileStore(path), path)
    return header if header and not header.damaged and len(header.frames) <= 1 else None


def _try_read_header(store: FileStore, file: Path) -> DicomHeader | None:
    try:
        return read_header(store, file) if file.is_file() else None
    except OSError:
        return DicomHeader(file, damaged=True)


def _select_cases(all_series: list[Series]) -> list[Series]:
    """Return the CT volumes, plus one series per study without any, so that its failure is reported."""
    cases = filter_ct_volumes(all_series)
    studies = {series.study for series in cases}
    fallbacks = {series.study: series for series in all_series if series.study not in studies}
    return [*cases, *fallbacks.values()]


def _build_series_sources(store: FileStore, series_list: list[Series]) -> list[ScanSource]:
    cache_series_files(store, series_list)
    return [
        ScanSource(
            f"_series{label}" if len(series_list) > 1 else "", store.path, series.token, series.aliases, label
        )
        for label, series in zip(get_series_labels(series_list), series_list, strict=True)
    ]


def _assign_case_names(sources: list[ScanSource], root: Path) -> list[ScanSource]:
    """Name each source after its path below `root`. Colliding and overlong names get a digest."""
    paths = {source.path for source in sources}
    case_counts = Counter(ancestor for path in paths for ancestor in (path, *path.parents))
    names = [_build_path_name(source.path, root, case_counts) + source.name for source in sources]
    name_counts = Counter(map(str.casefold, names))
    named_sources = []
    for source, name in zip(sources, names, strict=True):
        if name_counts[name.casefold()] > 1 or len(os.fsencode(name)) > MAX_NAME_BYTES:
            origin = os.fsencode(f"{source.path.relative_to(root).as_posix()}:{source.series}")
            stem = os.fsencode(name)[:MAX_NAME_BYTES].decode(errors="ignore")
            name = f"{stem}_{hashlib.sha256(origin).hexdigest()[:8]}"
        named_sources.append(replace(source, name=name))
    return named_sources


def _build_path_name(path: Path, root: Path, case_counts: Counter[Path]) -> str:
    """Join the components below `root`. For DICOM, stop at the first directory with no other case."""
    if not is_image_file(path) and not has_suffix(path, ".zip"):
        while path != root and case_counts[path.parent] == 1:
            path = path.parent
    parts = path.relative_to(root).parts or (root.resolve().name if root.is_dir() else root.name,)
    return "_".join([*parts[:-1], get_case_name(parts[-1])]) or "scan"


def _skip_label_maps(sources: list[ScanSource], result: DiscoveryResult) -> list[ScanSource]:
    """Return the `sources` that are not label maps, and add the others to `result.skipped`."""
    label_paths = {source.path for source in sources if _is_label_map(source.path, result.root)}
    result.skipped += _group_skipped_files((path, LABEL_MAP_REASON) for path in sorted(label_paths))
    return [source for source in sources if source.path not in label_paths]


def _is_label_map(path: Path, root: Path) -> bool:
    """Return whether the path below `root` names labels, and the first slice has no negative value.

    The name alone would skip a CT in `segmented/`. The values alone would need every file to be read.
    """
    if not (is_image_file(path) and LABEL_PATH_TERMS.search(str(path.relative_to(root)))):
        return False

    def get_first_slice(voxels: VoxelArray) -> np.ndarray:
        return np.asarray(voxels[:, :, :1])

    try:
        return bool(read_image(path, "LPS", get_first_slice).array.min() >= 0)
    except (InputError, OSError):
        return False


def _list_skipped_dicom(
    headers: list[DicomHeader], all_series: list[Series], cases: list[Series]
) -> list[SkippedInput]:
    """List the series that are not in `cases`, and the DICOM files that belong to no series."""
    case_tokens = {series.token for series in cases}
    skipped = [
        _build_skipped_entry([header.file for header in series.headers], _get_series_skip_reason(series))
        for series in all_series
        if series.token not in case_tokens
    ]
    return skipped + _group_skipped_files(
        (header.file, DICOM_LABELS_REASON if header.contains_labels else NO_POSITION_REASON)
        for header in headers
        if not header.damaged and (header.contains_labels or not header.frames)
    )


def list_skipped_files(files: list[Path]) -> list[SkippedInput]:
    """List the `files` that may contain an image, given that none of them is a case or DICOM."""
    return _group_skipped_files((file, reason) for file in files if (reason := _get_file_skip_reason(file)))


def _get_series_skip_reason(series: Series) -> str:
    if series.modality != "CT":
        return f"the modality is {series.modality}, not CT"
    if series.is_projection:
        return PROJECTION_REASON
    if series.headers[0].is_secondary_capture:
        return "screen captures, such as a scanner's summary"
    return f"too thin for a scan, with {series.plane_count} slice position{'s' * (series.plane_count > 1)}"


def _get_file_skip_reason(file: Path) -> str | None:
    if has_suffix(file, SLICER_SUFFIXES):
        return "a Slicer segmentation, not a scan"
    if is_image_file(file):
        return "only DICOM is read from a zip: unpack it"
    if has_suffix(file, UNSUPPORTED_IMAGE_SUFFIXES):
        return "this format is not read: convert it to NIfTI"
    if has_suffix(file, PAIR_DATA_SUFFIXES):
        return "voxels with no .hdr file" if resolve_entry_path(file) == file else None
    if has_suffix(file, RAW_DATA_SUFFIXES):
        stem = get_case_name(file).rpartition(".")[0].removesuffix(".raw")
        has_header = any(file.with_name(stem + suffix).exists() for suffix in DETACHED_HEADER_SUFFIXES)
        return None if has_header else "voxels with no .mhd or .nhdr file of the same name"
    return "this archive is not read: unpack it" if has_suffix(file, ARCHIVE_SUFFIXES) else None


def _group_skipped_files(reasons: Iterable[tuple[Path, str]]) -> list[SkippedInput]:
    """Build one entry per directory and reason."""
    groups = defaultdict(list)
    for file, reason in reasons:
        groups[file.parent, reason].append(file)
    return [_build_skipped_entry(files, reason) for (_, reason), files in groups.items()]


def _build_skipped_entry(files: list[Path], reason: str) -> SkippedInput:
    if len(files) == 1:
        return SkippedInput(files[0], reason)
    directory = Path(os.path.commonpath(files))
    return SkippedInput(directory, f"{len(files)} files such as {files[0].name}: {reason}")
