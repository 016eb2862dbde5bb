import logging
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from monai_ext import Segmenter
from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from monai_ext.io.volume import Volume
from tests.ecosystem.builders import copy_narrow_bundle
from tests.runs import run_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def segmenter(phantom_run):
    return Segmenter(phantom_run)


@pytest.fixture
def scan(phantom_dir):
    return next((phantom_dir / "imagesTs").iterdir())


def test_package_import_loads_no_heavy_library():
    code = "import sys, monai_ext; sys.exit(bool({'numpy', 'torch'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_segmenter_matches_config_for_paths_and_images(segmenter, scan, phantom_run, tmp_path):
    run_config(phantom_run, "inference", dataset_dir=str(scan), output_dir=str(tmp_path))
    expected, image = np.asarray(nib.load(tmp_path / scan.name).dataobj), nib.load(scan)
    assert expected.any()
    for source in (scan, str(scan), image, sitk.ReadImage(scan), Volume(image.get_fdata(), image.affine)):
        mask = segmenter(source).mask
        np.testing.assert_allclose(mask.affine, image.affine, atol=1e-4)
        assert mask.array.dtype == np.uint8 and (mask.array != expected).mean() < 1e-5


def test_segmenter_preserves_logging_and_prints_nothing(phantom_run, capfd, caplog, recwarn):
    handlers = list(logging.root.handlers)
    Segmenter(phantom_run)
    assert logging.root.handlers == handlers and not recwarn
    assert all("phantoms" in line for line in [*"".join(capfd.readouterr()).splitlines(), *caplog.messages])


def test_save_handles_name_collisions_of_in_memory_images(segmenter, scan, tmp_path):
    full, cropped = segmenter(nib.load(scan)), segmenter(nib.load(scan).slicer[:, :, 4:])
    full.save(tmp_path)
    with pytest.raises(InputError, match="another scan of that name"):
        cropped.save(tmp_path)
    with pytest.raises(InputError, match="is not a valid case name"):
        cropped.save(tmp_path, name="../part")
    cropped.save(tmp_path, name="part")
    assert {row["case"] for row in read_csv(tmp_path / "volumes.csv")} == {"scan", "part"}
    np.testing.assert_array_equal(nib.load(tmp_path / "part.nii.gz").dataobj, cropped.mask.array)
    with pytest.raises(InputError, match="is the input"):
        segmenter(scan).save(scan)


def test_segmenter_raises_unwrapped_input_errors(segmenter, phantom_run, tmp_path):
    with pytest.raises(InputError, match="has no affine"):
        segmenter(np.zeros((9, 9, 9)))
    with pytest.raises(InputError, match="Did you mean 'keep_organs'"):
        Segmenter(phantom_run, keep_organ=["liver"])
    with pytest.raises(InputError, match="needs training"):
        Segmenter(copy_narrow_bundle("attunet", tmp_path / "attunet"))


def test_default_bundle_segments_real_dicom(real_data):
    segmenter = Segmenter()
    series = segmenter(real_data / "other/dicom_jpeg2000/series")
    rows = {row["organ"]: row for row in series.table}
    assert series.mask.array.shape == (512, 512, 20) and rows["liver"]["status"] == "cut off"
    assert len(rows) == 14 and rows["aorta"]["status"] == "cut off"
