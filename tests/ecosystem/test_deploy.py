"""The example application on the real Deploy App SDK: `make test-deploy`."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.uid import CTImageStorage, generate_uid

from monai_ext import Segmenter
from monai_ext.organs import ORGANS

pytestmark = pytest.mark.skipif(
    find_spec("holoscan") is None, reason="needs the Deploy App SDK's environment: make test-deploy"
)

EXAMPLE_APP = Path(__file__).parents[2] / "examples" / "deploy_app.py"
STOCK_APP = Path(__file__).with_name("stock_deploy_app.py")


def copy_with_uids(series, directory):
    """Copy a series with new UIDs and a series number. The SDK's loader skips files without them."""
    directory.mkdir()
    series_uids = {
        key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    for path in series.iterdir():
        image = pydicom.dcmread(path)
        image.update({**series_uids, "SOPClassUID": CTImageStorage, "SOPInstanceUID": generate_uid()})
        image.SeriesNumber = 1
        image.save_as(directory / path.name)
    return directory


@pytest.mark.parametrize("app", [EXAMPLE_APP, STOCK_APP], ids=["example", "stock operators"])
def test_deploy_app_writes_seg_equal_to_segmenter_mask(real_data, tmp_path, app):
    series = real_data / "other" / "dicom_jpeg2000" / "series"
    input_dir = series if app == EXAMPLE_APP else copy_with_uids(series, tmp_path / "series")
    command = [sys.executable, app, "-i", input_dir, "-o", tmp_path / "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]

    assert "needs a review" in process.stderr and (app == STOCK_APP or "Status: review." in process.stdout)
    (seg_path,) = (tmp_path / "out").iterdir()
    seg = pydicom.dcmread(seg_path)
    assert seg.Modality == "SEG"
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == list(ORGANS)

    expected = Segmenter()(series).mask
    assert (expected.array == ORGANS.index("liver") + 1).any()
    # Index each frame by its patient position, not by its order in the file.
    actual = np.zeros_like(expected.array)
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        corner = np.array([*frame.PlanePositionSequence[0].ImagePositionPatient, 1], float) * [-1, -1, 1, 1]
        i, j, k, _ = np.rint(np.linalg.solve(expected.affine, corner)).astype(int)
        assert (i, j) == (0, 0)
        actual[:, :, k][pixels.T > 0] = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    np.testing.assert_array_equal(actual, expected.array)
