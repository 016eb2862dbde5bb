"""The file layouts of supported datasets, and the file index against which they are matched."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from monai_ext.errors import InputError
from monai_ext.io.dicom.headers import read_header
from monai_ext.io.discovery import list_skipped_files
from monai_ext.io.files import FileStore, get_case_name, has_suffix, is_hidden, is_image_file

MAX_FILES = 2_000_000

type FileIndex = list[tuple[str, Path]]  # the text that patterns are matched against, and the path
type FileMatch = tuple[dict[str, str], Path]  # the pattern's groups, and the path


@dataclass(frozen=True)
class Layout:
    """`image` and `label` are case-insensitive patterns for the end of a path without its extension.

    A DICOM series is matched by its directory, followed by "/". The patterns' groups are:
    `key`, which pairs an image with its label; `name`, the case name; `patient`, by default the name;
    `split`, a key of `SPLIT_ALIASES`; and `organ`, if there is one mask file per organ.
    """

    name: str
    image: str
    label: str
    scheme: str | None = None  # None: from dataset.json, or specified by the user
    split_sizes: tuple[int, int, int] | None = None  # a paper's training, validation and test case counts
    split_table: str | None = None  # a CSV file with the columns image_id and split
    mri_pattern: str | None = None  # matches the names of cases to skip
    has_unlabeled_images: bool = False
    withdrawn_keys: tuple[str, ...] = ()  # labels whose image is no longer published
    bbox_publisher: str | None = None  # the publisher in cropping.csv
    has_unaligned_labels: bool = False  # the labels' headers do not align them with the scan

    def is_mri(self, name: str) -> bool:
        return bool(self.mri_pattern and re.fullmatch(self.mri_pattern, name, re.IGNORECASE))


_TCIA_IMAGE = r"(?P<name>PANCREAS_(?P<key>\d{4}))(?:/.*/|/)?"
_BTCV_IMAGE = r"(?P<name>img(?P<key>\d{4}))"
_VISCERAL_CASE = r"(?P<patient>\d{8})_\d_(?:CT|MR)[a-z0-9]*_[a-z]+"

# Gibson's two sources may share a directory; each is then split separately.
GIBSON = (
    Layout(
        "gibson_pancreas_ct",
        _TCIA_IMAGE,
        r"label_tcia_multiorgan/label(?P<key>\d{4})",
        scheme="gibson",
        split_sizes=(28, 5, 10),
        has_unlabeled_images=True,
        withdrawn_keys=("0025",),
        bbox_publisher="tcia",
        has_unaligned_labels=True,
    ),
    Layout(
        "gibson_btcv",
        _BTCV_IMAGE,
        r"label_btcv_multiorgan/label(?P<key>\d{4})",
        scheme="gibson",
        split_sizes=(32, 5, 10),
        has_unlabeled_images=True,
        bbox_publisher="synapse",
    ),
)

# The first of these to match both an image and a label is used.
PUBLIC = (
    Layout(
        "pancreas_ct",
        _TCIA_IMAGE,
        r"label(?P<key>\d{4})",
        scheme="pancreas_ct",
        withdrawn_keys=("0025", "0070"),
        bbox_publisher="tcia",
        has_unaligned_labels=True,
    ),
    Layout(
        "btcv",
        rf"(?:Training|(?P<split>Testing))/img/{_BTCV_IMAGE}",
        r"(?:Training|Testing)/label/label(?P<key>\d{4})",
        scheme="btcv",
        bbox_publisher="synapse",
    ),
    Layout(
        "flare22",
        r"(?P<name>(?P<key>FLARE22_Tr_\d{4}))_0000",
        r"(?P<key>FLARE22_Tr_\d{4})",
        scheme="flare22",
    ),
    Layout(
        "totalsegmentator",
        r"(?P<name>(?P<key>[^/]+))/ct",
        r"(?P<key>[^/]+)/segmentations/(?P<organ>[^/]+)",
        scheme="totalsegmentator",
        split_table="meta.csv",
    ),
    Layout(
        "visceral",
        rf"(?:.*(?P<split>silver|gold).*/)?(?P<name>(?P<key>{_VISCERAL_CASE}))",
        rf"(?P<key>{_VISCERAL_CASE})_(?P<organ>\d+)(?:_\d+)?",
        scheme="visceral",
        split_sizes=(67, 7, 23),  # the paper's 74 for training, of which we validate on 7
        mri_pattern=r".*_MR.*",
    ),
)

NNUNET = Layout(
    "nnunet",
    r"images(?P<split>Tr|Val?|Ts)/(?P<name>(?P<key>[^/]+?))(?:_0000)?(?:/.*/|/)?",
    r"labels(?:Tr|Val?|Ts)/(?P<key>[^/]+)",
    mri_pattern=r"amos_0(?!500)[5-9]\d\d",
    bbox_publisher="synapse",
)
# Its dataset.json lists the pairs, so the patterns only find the images that the list omits.
DECATHLON = replace(NNUNET, name="decathlon")

_SPLIT_DIRECTORY = r"(?:(?P<split>train|training|val|valid|validation|test|testing)/)?"
_ROLE = r"(?:image|img|ct|volume|label|mask|segmentation|seg|gt)"
_KEY = rf"(?:{_ROLE}(?:[-_]|(?=\d)))?(?P<key>[^/]+?)(?:[-_ ]{_ROLE})?"
PLAIN = Layout(
    "plain",
    rf"{_SPLIT_DIRECTORY}(?:images?|imgs?|scans|volumes)/(?P<name>{_KEY})(?:_0000)?(?:/.*/|/)?",
    rf"(?:labels?|masks?|segmentations?|segs?)/{_KEY}",
    bbox_publisher="synapse",
)
# Series and their SEG or RTSTRUCT, in any directories, paired by referenced UIDs.
DICOM = Layout("dicom", "", "")
# Each .seg.nrrd in the directory of its scan, as Slicer saves them.
SLICER = Layout("slicer", "", "")


def index_files(root: Path) -> FileIndex:
    """List the images, labels, DICOM series, CSV and JSON files under `root`.

    An entry's text is its path without the extension. It ends in "/" for DICOM, and is "" for CSV and JSON.
    """
    index, visited, file_count = [], set(), 0
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        file_count += len(names)
        if file_count > MAX_FILES:
            raise InputError(f"{root}: contains over {MAX_FILES:,} files. Give the directory of one dataset.")
        if directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        # The prefix includes the name of `root`, which may be "Training" or "gold".
        prefix = directory.relative_to(root.parent).as_posix() + "/"
        paths = [directory / name for name in sorted(names) if not is_hidden(name)]
        images = {path: get_case_name(path) for path in paths if is_image_file(path)}
        index += [(prefix + name, path) for path, name in images.items()]
        index += [("", path) for path in paths if has_suffix(path, (".csv", ".json"))]
        unpacked = {*subdirectories, *images.values()}
        archives = [
            path for path in paths if has_suffix(path, ".zip") and get_case_name(path) not in unpacked
        ]
        index += [(f"{prefix}{get_case_name(path)}/", path) for path in archives]
        other_paths = [path for path in paths if path not in images and not has_suffix(path, ".zip")]
        index += _index_dicom_files(directory, other_paths, prefix)
    return index


def match_files(pattern: str, files: FileIndex) -> list[FileMatch]:
    """Return the files whose text ends in `pattern`, with its groups."""
    regex = re.compile(rf"(?:^|/){pattern}$", re.IGNORECASE)
    return [(match.groupdict(), path) for text, path in files if (match := regex.search(text))]


def list_unsupported_files(images: list[Path]) -> list[str]:
    """Return a message for each image of an unsupported format in the directories of `images`."""
    directories = sorted({image.parent for image in images})
    paths = [path for d in directories for path in sorted(d.iterdir()) if not is_hidden(path.name)]
    other_paths = [path for path in paths if not is_image_file(path) and not has_suffix(path, ".zip")]
    return [f"{path}: {reason}" for path, reason in list_skipped_files(other_paths)]


def _index_dicom_files(directory: Path, paths: list[Path], prefix: str) -> Iterator[tuple[str, Path]]:
    """Yield label files and multi-frame images up to the first slice, which marks `directory` as a series."""
    store = FileStore(directory)
    for path in paths:
        header = None
        with suppress(OSError):
            header = read_header(store, path) if path.is_file() else None
        if header and header.contains_labels:
            yield prefix + get_case_name(path), path
        elif header and len(header.frames) > 1:
            yield f"{prefix}{get_case_name(path)}/", path
        elif header and (header.frames or header.damaged):
            yield prefix, directory
            return
