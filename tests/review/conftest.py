"""A synthetic results directory, and `review` running on it as a subprocess."""

import signal
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.io import Volume, read_scan
from monai_ext.io.discovery import ScanSource, compute_source_digest
from monai_ext.io.masks import write_mask
from monai_ext.io.safe_write import compute_file_digest
from monai_ext.io.tables import read_csv
from monai_ext.results.measurements import compute_organ_regions, compute_organ_table
from monai_ext.results.quality_control import FAILURE_PRIORITY, QCResult, assess_case
from monai_ext.results.store.cohort import write_cohort_files
from monai_ext.results.store.records import CaseRecord, write_failures, write_record
from monai_ext.results.store.scan_index import compute_image_digest, compute_path_digest

# Indices along the right, anterior and superior axes.
BLOCKS = {
    "spleen": np.s_[4:15, 4:15, 20:32],
    "gallbladder": np.s_[34:39, 34:39, 6:12],
    "liver": np.s_[30:55, 10:35, 16:34],
}
LABEL_IDS = {organ: index for index, organ in enumerate(BLOCKS, 1)}
MARKUP_NAME = "<img src=x onerror=alert(1)> #é%20"


class Cohort:
    def __init__(self, directory):
        self.directory, self.scans, self.results = directory, directory / "scans", directory / "results"
        self.process, self.url, self.log_path = None, "", directory / "stderr.log"
        self.scans.mkdir()
        self.add_case(MARKUP_NAME)
        self.add_case("mild", ["spleen"])
        self.add_case("worst", ["gallbladder", "liver"], axes="SLP")
        qc = QCResult("failed", "It is truncated.", FAILURE_PRIORITY)
        write_failures(
            self.results, [CaseRecord(name="broken", source="", series="", qc=qc, model={}, path_digest="")]
        )
        write_cohort_files(self.results, list(BLOCKS))

    def add_case(self, name, flagged=(), axes="RAS"):
        labels = np.zeros((60, 48, 40), np.uint8)
        for organ, block in BLOCKS.items():
            labels[block] = LABEL_IDS[organ]
        image = np.array([-90, 100, 20, 140], np.int16)[labels]
        # Without noise, the background would be padding, and the scans would be duplicates.
        image[labels == 0] -= np.random.default_rng(list(name.encode())).integers(
            0, 30, (labels == 0).sum(), np.int16
        )
        orientation = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", axes)))
        source = ScanSource(name, self.scans / f"{name}.nii.gz")
        nib.save(nib.Nifti1Image(image, np.diag([5.0, 5, 5, 1])).as_reoriented(orientation), source.path)
        scan, labels = read_scan(source.path), nib.apply_orientation(labels, orientation)
        write_mask(Volume(labels, scan.affine), mask_path := self.results / f"{name}.nii.gz", list(BLOCKS))
        flag = {"status": "doubtful", "reason": "it is fragmented", "predicted_dice": 0.42}
        organs = [
            row | flag if row["organ"] in flagged else row
            for row in compute_organ_table(scan, labels, LABEL_IDS)
        ]
        record = CaseRecord(
            name=name,
            source=source.path.name,
            series="",
            qc=assess_case(organs, []),
            model={},
            path_digest=compute_path_digest(source),
            content_digest=compute_source_digest(source),
            image_digest=compute_image_digest(scan),
            organs=organs,
            regions=compute_organ_regions(labels, LABEL_IDS),
            file_digests={mask_path.name: compute_file_digest(mask_path)},
        )
        write_record(record, self.results / f"records/{name}.json")

    def start_server(self, scans=None):
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "monai_ext",
            "review",
            scans or self.scans,
            self.results,
            "--no-browser",
        ]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        first_line = self.process.stdout.readline()
        assert first_line.startswith("Review at "), self.log_path.read_text()[-2000:]
        self.url = first_line.split()[-1]

    def stop_server(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        self.process.communicate(timeout=300)
        return self.process.returncode

    def erase_voxel(self, name, organ):
        mask = nib.load(path := self.results / f"{name}.nii.gz")
        labels = np.asarray(mask.dataobj)
        labels[tuple(np.argwhere(labels == LABEL_IDS[organ])[0])] = 0
        nib.save(nib.Nifti1Image(labels, mask.affine), path)

    def read_cases(self):
        return {row["case"]: row for row in read_csv(self.results / "cases.csv")}


@pytest.fixture
def cohort(tmp_path):
    cohort = Cohort(tmp_path)
    yield cohort
    if cohort.process and cohort.process.poll() is None:
        cohort.stop_server(signal.SIGKILL)
