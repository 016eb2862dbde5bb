"""The abdominal bounding boxes that Gibson et al. published for BTCV and Pancreas-CT, in cropping.csv."""

import re
from pathlib import Path

import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from monai_ext.errors import InputError
from monai_ext.io.tables import read_rows
from monai_ext.io.volume import Volume

# Voxel indices in LPS array order, so "left" is the image's left and the patient's right.
_BOUND_COLUMNS = ("extent_left", "extent_ant", "extent_inf", "extent_right", "extent_post", "extent_sup")
_NUMBER = re.compile(r"\d{1,6}(\.\d+)?([eE]\+?0?\d)?")
# The published header lacks a comma.
_JOINED_COLUMNS = {"extent_rightextent_inf": ("extent_right", "extent_inf")}

type LpsBbox = list[list[int]]  # [start, exclusive stop], as voxel indices in LPS order
type BboxTable = dict[tuple[str, int], LpsBbox]


def read_bboxes(path: Path) -> BboxTable:
    """Read cropping.csv into boxes keyed by the lower-case publisher and its case number."""
    bboxes: BboxTable = {}
    for line, row in read_rows(path, ("publisher", "original_id", *_BOUND_COLUMNS), _JOINED_COLUMNS):
        location, values = f"{path}, line {line}", []
        for column in ("original_id", *_BOUND_COLUMNS):
            text = re.sub(r",(?=00?$)", ".", row[column])  # a decimal comma
            if not _NUMBER.fullmatch(text) or not float(text).is_integer():
                raise InputError(f"{location}: {column} is {row[column]!r}. Give a whole number.")
            values.append(int(float(text)))
        publisher, case_number, bbox = row["publisher"].lower(), values[0], [values[1:4], values[4:]]
        if publisher not in ("tcia", "synapse"):
            raise InputError(f"{location}: publisher is {row['publisher']!r}. Give TCIA or Synapse.")
        if any(start >= stop for start, stop in zip(*bbox, strict=True)):
            raise InputError(f"{location}: the box is empty. Each extent must end after it starts.")
        if bboxes.setdefault((publisher, case_number), bbox) != bbox:
            raise InputError(f"{location}: a second box for case {case_number}. Keep one.")
    if not bboxes:
        raise InputError(f"{path}: has no rows. Download it again, or remove it.")
    return bboxes


def find_case_bbox(bboxes: BboxTable, name: str, publisher: str) -> LpsBbox | None:
    """Look a case up by the last number in `name`. A name that starts with "pancreas" implies TCIA."""
    match = re.search(r"(\d+)\D*$", name)
    publisher = "tcia" if name.lower().startswith("pancreas") else publisher
    return bboxes.get((publisher, int(match[1]))) if match else None


def reorient_bbox(lps_bbox: LpsBbox, scan: Volume, path: str | Path) -> np.ndarray:
    """Convert a box to (2, 3) start and exclusive stop indices into `scan.array`, read from `path`."""
    bbox = np.empty((2, 3), dtype=int)
    for lps_axis, (axis, sign) in enumerate(ornt_transform(axcodes2ornt("LPS"), io_orientation(scan.affine))):
        start, stop = lps_bbox[0][lps_axis], lps_bbox[1][lps_axis]
        size = scan.array.shape[int(axis)]
        bbox[:, int(axis)] = (start, stop) if sign > 0 else (size - stop, size - start)
    clipped = np.clip(bbox, 0, scan.array.shape)
    if np.abs(clipped - bbox).max() > 1:
        raise InputError(
            f"{path}: its box in cropping.csv misses the scan, or reaches past its grid. "
            "If it was cropped or resampled, correct the row or remove the file."
        )
    return clipped
