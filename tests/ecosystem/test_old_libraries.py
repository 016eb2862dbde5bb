"""The core package on pydicom 2, which MONAI Label needs: `make test-label`."""

import nibabel as nib
import numpy as np
import pydicom
import pytest

from monai_ext.cli.main import main
from monai_ext.io.labels import read_label_map, resample_labels
from monai_ext.io.scans import read_scan

pytest.importorskip("monailabel", reason="needs MONAI Label's environment: make test-label")


def test_label_environment_has_pydicom_2():
    assert pydicom.__version__.startswith("2.4.")


def test_segment_and_score_compressed_series(real_data, tmp_path):
    case_dir = real_data / "other" / "dicom_jpeg2000"
    assert main(["segment", str(case_dir / "series"), str(tmp_path / "masks")]) == 0
    (mask,) = (tmp_path / "masks").glob("*.nii.gz")
    scan = read_scan(case_dir / "series")
    liver = resample_labels(read_label_map(case_dir / "labels.nii.gz"), scan) == 5
    assert 30 < np.median(scan.array[liver]) < 200
    assert nib.load(mask).shape == scan.array.shape
    assert (np.asarray(nib.load(mask).dataobj) == 6).any()

    files = [str(mask), str(case_dir / "labels.nii.gz"), str(tmp_path / "scores.csv")]
    assert main(["score", *files, "--reference_scheme", "liver=5"]) == 0
    assert "liver" in (tmp_path / "scores.csv").read_text()
