"""The main steps on the oldest libraries that setup.cfg allows: `make test-minimums`."""

import configparser
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from monai_ext.cli.main import main
from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.io.masks import read_mask_organs
from monai_ext.io.segments import write_seg_nrrd
from monai_ext.io.tables import read_csv
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS
from tests.io.builders import AFFINE, make_ct_values, make_organ_labels
from tests.runs import TINY, run_config

ROOT = Path(__file__).parents[2]
NEWEST_PYTHON = os.environ.get("MONAI_EXT_NEWEST_PYTHON")
pytestmark = pytest.mark.skipif(not NEWEST_PYTHON, reason="needs the oldest libraries: make test-minimums")

# Writing DICOM needs pydicom 3.
WRITE_COLLECTION = """
import sys
from pathlib import Path
from pydicom import uid
from monai_ext.io.dicom_export import write_dicom_seg, write_rtstruct
from monai_ext.io.volume import Volume
from tests.io.builders import AFFINE, encode_slices, make_dicom_slices, make_organ_labels, save_dicom

for write, syntax in ((write_dicom_seg, uid.RLELossless), (write_rtstruct, uid.ImplicitVRLittleEndian)):
    directory = Path(sys.argv[1], write.__name__)
    save_dicom(directory, encode_slices(make_dicom_slices(), syntax))
    write(Volume(make_organ_labels(), AFFINE), sys.argv[2:], directory, None, directory / "labels")
"""


def test_installed_versions_equal_lower_bounds():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    for requirement in map(Requirement, setup["options"]["install_requires"].strip().splitlines()):
        (minimum,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        assert Version(Version(version(requirement.name)).public) == Version(minimum), requirement.name


def test_check_train_segment_and_score(phantom_dir, tmp_path):
    assert main(["check", str(phantom_dir), "--output_dir", str(tmp_path / "check")]) == 0
    run_config("unet_tsd", "train", dataset_dir=str(phantom_dir), output_dir=str(tmp_path / "run"), **TINY)
    (case,) = load_dataset(phantom_dir, ORGANS).test
    assert main(["segment", case["image"], str(tmp_path / "out")]) == 0
    (mask,) = (tmp_path / "out").glob("*.nii.gz")
    assert read_mask_organs(mask) == list(ORGANS)
    assert main(["score", str(mask), case["label"], str(tmp_path / "scores.csv")]) == 0
    assert "liver" in {row["organ"] for row in read_csv(tmp_path / "scores.csv")}


def test_read_case_reads_dicom_series_and_named_labels(tmp_path):
    subprocess.run([NEWEST_PYTHON, "-c", WRITE_COLLECTION, tmp_path, *ORGANS[:3]], cwd=ROOT, check=True)
    items = load_dataset(tmp_path, ORGANS).training
    write_seg_nrrd(Volume(make_organ_labels(), AFFINE), tmp_path / "a.seg.nrrd", ORGANS)
    assert len(items) == 2
    for item in [*items, {"image": items[0]["image"], "label": str(tmp_path / "a.seg.nrrd")}]:
        case = read_case(item, ORGANS)
        np.testing.assert_array_equal(case.scan.array, make_ct_values())
        np.testing.assert_array_equal(case.labels, make_organ_labels())
