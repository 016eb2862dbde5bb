"""Checks of labelled data, shared by `check`, training, MONAI Label, evaluation and studies."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from monai_ext.datasets.cache import CaseCache
from monai_ext.datasets.cases import LabeledScan, map_cases, read_case
from monai_ext.datasets.fingerprints import (
    FINGERPRINT_SIZE,
    MIN_DUPLICATE_SIMILARITY,
    compute_fingerprint,
    compute_similarity,
)
from monai_ext.datasets.planning import CaseStatistics
from monai_ext.errors import InputError

READER_THREADS = 2
SAMPLE_SPACING_MM = 3.0
SOLID_ORGANS = ("liver", "spleen", "left_kidney", "right_kidney")
MAX_FAT_HU = -60
# Valid labels have under 4% of the solid organs on fat or air, even with metal artifacts.
MAX_FAT_FRACTION = 0.2
# A smaller volume may be at the scan's edge, with partial volume of lung.
MIN_SOLID_ML = 5.0
RIGHT, ANTERIOR, SUPERIOR = range(3)  # the axes of RAS
AXIS_PHRASES = {RIGHT: "to the right of", ANTERIOR: "in front of", SUPERIOR: "above"}
# In almost every patient, the first organ's centroid is lower along the axis than the second's.
EXPECTED_ORDER = (
    ("spleen", "liver", RIGHT),
    ("left_kidney", "right_kidney", RIGHT),
    ("left_adrenal_gland", "right_adrenal_gland", RIGHT),
    ("aorta", "inferior_vena_cava", RIGHT),
    ("pancreas", "gallbladder", RIGHT),
    ("left_lung", "right_lung", RIGHT),
    ("left_kidney", "pancreas", ANTERIOR),
    ("aorta", "portal_vein_and_splenic_vein", ANTERIOR),
    ("pancreas", "esophagus", SUPERIOR),
    ("duodenum", "esophagus", SUPERIOR),
)
# Far above these organs' usual volumes in disease, and below a liver's.
MAX_VOLUMES_ML = {"gallbladder": 700, "esophagus": 500, "pancreas": 700, "duodenum": 700}
MAX_VOLUMES_ML |= dict.fromkeys(("left_adrenal_gland", "right_adrenal_gland"), 300)

type Item = dict[str, Any]


class LabelAnomalies(NamedTuple):
    """Messages that suggest misaligned or mirrored labels, or a wrong label scheme.

    Only `misaligned` cannot be true anatomy: situs inversus, for example, gives all of `mirrored`.
    """

    is_empty: bool
    misaligned: list[str]
    mirrored: list[str]
    atypical: list[str]


@dataclass(frozen=True)
class CheckedCase:
    """What the checks need of a case. `digest` depends on its voxels, not on their format or axis order."""

    item: Item
    fingerprint: np.ndarray
    digest: str
    anomalies: LabelAnomalies
    statistics: CaseStatistics

    @classmethod
    def from_case(cls, item: Item, case: LabeledScan, organs: Sequence[str]) -> Self:
        fingerprint = compute_fingerprint(case.scan)
        ras_labels = apply_orientation(case.labels, io_orientation(case.scan.affine))
        digest = hashlib.sha256(fingerprint.tobytes() + bytes(case.annotated))
        digest.update(np.asfortranarray(ras_labels).T.data)
        anomalies, statistics = find_label_anomalies(case, organs), CaseStatistics.from_case(case, organs)
        return cls(item, fingerprint, digest.hexdigest()[:16], anomalies, statistics)


class DataCheck:
    """The result of checking cases: `errors` would corrupt a model or a score; `warnings` may be anatomy.

    Args:
        cases: the readable cases. Each item has a "name" and a "split".
        errors: the errors found so far.
    """

    def __init__(self, cases: Sequence[CheckedCase], errors: Iterable[str] = ()) -> None:
        self.cases, self.errors = list(cases), list(errors)
        self.warnings: list[str] = []
        self._report_anomalies()
        for original, duplicate in self.find_duplicate_scans():
            messages = self.warnings if original["split"] == duplicate["split"] else self.errors
            messages.append(
                f"{duplicate['image']}: is the same scan as {original['image']} ({original['split']}). "
                "Keep one."
            )

    def raise_on_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(["The data cannot be used as it is:", *self.errors]))

    def get_fingerprints(self, *splits: str) -> np.ndarray:
        """Return the (n, FINGERPRINT_SIZE) fingerprints of the cases in `splits`."""
        rows = [case.fingerprint for case in self.cases if case.item["split"] in splits]
        return np.array(rows, np.int8).reshape(-1, FINGERPRINT_SIZE)

    def get_statistics(self, *splits: str) -> list[CaseStatistics]:
        """Return the statistics of the cases in `splits`."""
        return [case.statistics for case in self.cases if case.item["split"] in splits]

    def get_digests(self, *splits: str) -> dict[str, str]:
        """Return the digests of the cases in `splits`, by case name."""
        return {case.item["name"]: case.digest for case in self.cases if case.item["split"] in splits}

    def find_duplicate_scans(self) -> list[tuple[Item, Item]]:
        fingerprints = np.array([case.fingerprint for case in self.cases])
        is_duplicate = compute_similarity(fingerprints, fingerprints) >= MIN_DUPLICATE_SIMILARITY
        return [(self.cases[i].item, self.cases[j].item) for i, j in np.argwhere(np.triu(is_duplicate, 1))]

    def _report_anomalies(self) -> None:
        # Atypical anatomy is rare, whereas a wrong scheme or a mirrored export affects a whole dataset.
        counts = Counter(m for case in self.cases for m in case.anomalies.mirrored + case.anomalies.atypical)
        for case in self.cases:
            is_empty, misaligned, mirrored, atypical = case.anomalies
            if is_empty:
                self.warnings.append(f"{case.item['label']}: contains none of the organs.")
            elif messages := misaligned + mirrored + atypical:
                is_widespread = any(counts[m] > max(len(self.cases) / 2, 1) for m in mirrored + atypical)
                is_error = misaligned or is_widespread or len(atypical) + bool(mirrored) > 1
                (self.errors if is_error else self.warnings).append(
                    f"{case.item['label']}: {'; '.join(messages)}. "
                    "Check the label scheme, and that the labels kept their scan's origin and orientation."
                )


def check_data(items: Sequence[Item], organs: Sequence[str], errors: Iterable[str] = ()) -> DataCheck:
    """Check all items, reading only those that are not cached, and only a few at a time."""
    cache = CaseCache()

    def check_case(item: Item) -> CheckedCase:
        # The item is not cached: its name and paths can differ between runs, and may identify a patient.
        entry = cache.get_entry(item, ("check", list(organs)))
        case = entry.read_or_compute(lambda: CheckedCase.from_case({}, read_case(item, organs), organs))
        return replace(case, item=item)

    cases, read_errors = map_cases(check_case, items, READER_THREADS)
    return DataCheck(cases, [*errors, *read_errors])


def describe_changed_cases(previous: Mapping[str, str], current: Mapping[str, str]) -> str:
    """Return a clause that names the cases whose digests differ, or "" if there are none."""
    names = [name for name, digest in current.items() if previous.get(name, digest) != digest]
    remainder = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"the labels or scans of {', '.join(names[:5])}{remainder} have changed" if names else ""


def find_label_anomalies(case: LabeledScan, organs: Sequence[str]) -> LabelAnomalies:
    """Compare the labels' intensities, relative positions and volumes with normal anatomy."""
    strides = np.maximum(SAMPLE_SPACING_MM // case.scan.spacing, 1).astype(int)
    subsample = tuple(slice(None, None, stride) for stride in strides)
    axes = case.scan.affine[:3, :3] * strides
    voxel_ml = abs(np.linalg.det(axes)) / 1000
    foreground = np.nonzero(case.labels[subsample])
    label_ids, indices = case.labels[subsample][foreground], np.stack(foreground)
    masks = {organ: mask for i, organ in enumerate(organs, 1) if (mask := label_ids == i).any()}
    centroids = {organ: axes @ indices[:, mask].mean(axis=1) for organ, mask in masks.items()}
    anomalies = LabelAnomalies(not masks and not case.labels.any(), [], [], [])

    solid_ids = [i for i, organ in enumerate(organs, 1) if organ in SOLID_ORGANS and not case.scan.channels]
    is_fat = case.scan.array[subsample][foreground][np.isin(label_ids, solid_ids)] < MAX_FAT_HU
    if len(is_fat) * voxel_ml >= MIN_SOLID_ML and is_fat.mean() > MAX_FAT_FRACTION:
        anomalies.misaligned.append(f"{is_fat.mean():.0%} of its liver, spleen and kidneys lie on fat or air")
    for first, second, axis in EXPECTED_ORDER:
        if first in masks and second in masks and centroids[first][axis] > centroids[second][axis]:
            messages = anomalies.mirrored if axis == RIGHT else anomalies.atypical
            messages.append(f"the {first} lies {AXIS_PHRASES[axis]} the {second}")
    for organ, max_ml in MAX_VOLUMES_ML.items():
        if organ in masks and masks[organ].sum() * voxel_ml > max_ml:
            anomalies.atypical.append(f"the {organ} is over {max_ml} mL")
    return anomalies
