"""Finding and loading the scan and mask of a case, for display."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from monai_ext.background import run_in_background
from monai_ext.errors import InputError
from monai_ext.io.channels import CT_CHANNELS, load_scan
from monai_ext.io.discovery import ScanSource, discover_scans
from monai_ext.io.labels import read_label_map
from monai_ext.io.safe_write import compute_file_digest
from monai_ext.io.volume import Volume, compute_intensity_range
from monai_ext.metrics.sources import ASSUMED_ORIENTATION, align_labels
from monai_ext.results.measurements import LABEL_COUNT, OrganRegion, compute_organ_regions
from monai_ext.results.outputs import get_mask_file
from monai_ext.results.store.decisions import get_mask_digest
from monai_ext.results.store.pseudonyms import PseudonymKey, check_pseudonym_key
from monai_ext.results.store.records import CaseRecord, get_record_file, read_record
from monai_ext.results.store.scan_index import ScanIndex
from monai_ext.visualization import WINDOW_HU, find_label_center


@dataclass(frozen=True)
class LoadedCase:
    """A scan and its mask, with axes that point right, anterior and superior.

    Attributes:
        record: with the digests of the mask on disk, even if `segment` has not measured it.
        centers: the index of a voxel inside each organ that is present.
        is_measured: whether the record's volumes and statuses are those of the mask on disk.
    """

    record: CaseRecord
    image: np.ndarray
    labels: np.ndarray
    spacing_mm: list[float]
    centers: dict[str, list[int]]
    is_measured: bool

    def encode_slice(self, axis: int, index: int) -> bytes:
        """Return a slice in radiological convention, top row first: int16 HU, then uint8 label ids."""
        image, labels = (
            np.moveaxis(array, axis, 0)[index, ::-1, ::-1].T for array in (self.image, self.labels)
        )
        limits = np.iinfo(np.int16)
        return image.clip(limits.min, limits.max).astype("<i2").tobytes() + labels.tobytes()


class CaseLoader:
    """Load the cases of a results directory.

    Args:
        scans: the input of `segment`.
        results_dir: its output.
        key_path: its `pseudonym_key`, if it had one.
    """

    def __init__(self, scans: Path, results_dir: Path, key_path: Path | None = None) -> None:
        self.scans, self.results_dir = scans, results_dir
        self.key = PseudonymKey(key_path) if key_path else None
        check_pseudonym_key(results_dir, self.key, has_named_cases=True)

    def load_case(self, name: str) -> LoadedCase:
        """Read the case `name`, or raise `InputError` if its scan is missing or has changed."""
        record_path, mask_path = (
            self.results_dir / file for file in (get_record_file(name), get_mask_file(name))
        )
        if (record := read_record(record_path)) is None:
            raise InputError(f"{record_path}: is missing or damaged. Segment the scan again.")
        mask_digest = compute_file_digest(mask_path)
        mask_future = run_in_background(read_label_map, mask_path, ASSUMED_ORIENTATION)
        scan = self._read_scan(record)
        labels = align_labels(mask_future.result(), scan, mask_path)
        if labels.dtype != np.uint8:
            raise InputError(f"{mask_path}: has label ids outside 0 to {LABEL_COUNT - 1}. Correct the mask.")

        label_ids = {row["organ"]: row["id"] for row in record.organs}
        is_measured = mask_digest == get_mask_digest(record)
        regions = record.regions
        if regions is None or not is_measured:
            regions = compute_organ_regions(labels, label_ids)

        # The anatomy may contradict the header, and then determines what is left and right.
        orientation = io_orientation(np.array(record.world_transform or np.eye(4)) @ scan.affine)
        to_ras_index = np.linalg.inv(inv_ornt_aff(orientation, labels.shape))
        centers = {
            organ: apply_affine(to_ras_index, _find_center(labels, label_ids[organ], region))
            .round()
            .astype(int)
            .tolist()
            for organ, region in regions.items()
        }
        # A channel without Hounsfield units is scaled to the default window, as in its preview.
        image = (
            np.interp(scan.array, compute_intensity_range(scan.array), WINDOW_HU)
            if scan.channels
            else scan.array
        )
        return LoadedCase(
            replace(record, regions=regions, correction_digest=mask_digest),
            apply_orientation(image, orientation),
            apply_orientation(labels, orientation),
            scan.spacing[np.argsort(orientation[:, 0])].tolist(),
            centers,
            is_measured,
        )

    def _read_scan(self, record: CaseRecord) -> Volume:
        channels = tuple(record.model.get("channels", CT_CHANNELS))
        for candidate in self._find_candidates(record):
            source = replace(candidate, channels=channels)
            is_unchanged = run_in_background(ScanIndex().is_unchanged, source, record)
            try:
                scan = load_scan(source.path, channels, record.orientation, source.series)
            except InputError:
                if is_unchanged.result():
                    raise
            if is_unchanged.result():
                return scan
        raise InputError(
            f"{self.scans}: has no scan with the content that was segmented as {record.name}. "
            "Give the input of `segment`, or segment the scan again if it has changed."
        )

    def _find_candidates(self, record: CaseRecord) -> Iterator[ScanSource]:
        # The recorded path comes first, because discovery reads every DICOM header of the cohort.
        relative_path = Path(record.source)
        if relative_path.parts and not relative_path.anchor and ".." not in relative_path.parts:
            with suppress(InputError, OSError):
                yield from discover_scans(
                    self.scans / relative_path, self.results_dir, record.series or None
                ).scans
        for key in (record.path_digest, (record.source, record.series), record.name):
            if key in self._sources:
                yield self._sources[key]

    @cached_property
    def _sources(self) -> dict[object, ScanSource]:
        """Every scan of the input, by its path's digest, its relative path with its series, and its name."""
        discovered = discover_scans(self.scans, self.results_dir)
        index = ScanIndex(discovered.root, self.key)
        sources: dict[object, ScanSource] = {}
        for source in discovered.scans:
            relative_path, series, path_digest = index.locate_scan(source)
            sources |= dict.fromkeys((path_digest, (relative_path, series), source.name), source)
        return sources


def _find_center(labels: np.ndarray, label_id: int, region: OrganRegion) -> np.ndarray:
    starts, stops = region.bbox[:3], region.bbox[3:]
    return np.add(starts, find_label_center(labels[tuple(map(slice, starts, stops))], label_id))
