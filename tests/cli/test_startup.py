"""`segment` as a process, which imports MONAI without its optional packages."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from monai_ext import Segmenter
from monai_ext.cli.startup import uses_only_zoo_components
from monai_ext.io.discovery import prefetch_single_scan
from monai_ext.io.scans import prefetched_scans, read_scan
from monai_ext.zoo.catalog import CATALOG, find_bundle
from tests.cli.builders import read_voxels
from tests.io.builders import make_ct_values, make_dicom_slices, save_dicom, save_nifti

# The part of scikit-image that MONAI's KeepLargestConnectedComponent needs.
SKIMAGE_MEASURE = """
from scipy import ndimage

def label(mask, connectivity, return_num):
    return ndimage.label(mask)
"""
CALL_MAIN_AS_LIBRARY = """
import os, sys
from monai_ext.cli.main import main

assert main(["segment", *sys.argv[1:]]) == 0
assert "THP_MEM_ALLOC_ENABLE" not in os.environ
from monai.visualize.img2tensorboard import SummaryWriter
assert SummaryWriter.__module__.startswith("torch.utils.tensorboard")
"""


def run_segment_process(*argv, **environment):
    """Return the completed process, the names of the modules it imported, and the rest of its stderr."""
    command = [sys.executable, "-X", "importtime", "-m", "monai_ext", "segment", *map(str, argv)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    lines = process.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    return process, imported, "\n".join(line for line in lines if not line.startswith("import time:"))


def copy_and_edit_bundle(bundle_dir, target_dir, edit_config):
    path = shutil.copytree(bundle_dir, target_dir) / "configs/inference.json"
    config = json.loads(path.read_bytes())
    edit_config(config)
    path.write_text(json.dumps(config))
    return target_dir


@pytest.fixture
def scan_path(phantom, tmp_path):
    return save_nifti(tmp_path / "in/a.nii.gz", phantom.array, phantom.affine)


@pytest.mark.slow
def test_segment_process_matches_library_mask(scan_path, phantom_run, tmp_path):
    (tmp_path / "in/b.nii.gz").write_text("no scan")
    process, imported, stderr = run_segment_process(
        tmp_path / "in", tmp_path / "out", "--bundle", phantom_run
    )
    assert process.returncode == 1 and "1 of 2 scans failed" in stderr, stderr
    assert "1 segmented" in process.stdout
    expected = Segmenter(phantom_run)(scan_path).mask.array
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/a.nii.gz"), expected)
    assert "torch._C" in imported
    assert not imported & {"sympy", "matplotlib.cbook", "SimpleITK._SimpleITK", "mlflow.version"}


@pytest.mark.slow
def test_segment_process_imports_optional_package_of_added_transform(scan_path, phantom_run, tmp_path):
    (tmp_path / "skimage").mkdir()
    (tmp_path / "skimage/__init__.py").write_text("__version__ = '0.25.0'")
    (tmp_path / "skimage/measure.py").write_text(SKIMAGE_MEASURE)
    transform = {"_target_": "KeepLargestConnectedComponentd", "keys": "pred", "is_onehot": False}
    bundle_dir = copy_and_edit_bundle(
        phantom_run,
        tmp_path / "copy",
        lambda config: config["postprocessing"]["transforms"].append(transform),
    )
    mask_path, python_path = tmp_path / "mask.nii.gz", os.pathsep.join([str(tmp_path), *sys.path])
    process, _, stderr = run_segment_process(
        scan_path, mask_path, "--bundle", bundle_dir, PYTHONPATH=python_path
    )
    assert process.returncode == 0, stderr
    assert read_voxels(mask_path).any()


@pytest.mark.slow
def test_main_with_argv_leaves_process_unchanged(scan_path, phantom_run, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    argv = [scan_path, tmp_path / "mask.nii.gz", "--bundle", phantom_run]
    subprocess.run([sys.executable, "-c", CALL_MAIN_AS_LIBRARY, *argv], check=True, env=environment)
    assert read_voxels(tmp_path / "mask.nii.gz").any()


@pytest.mark.parametrize("name", CATALOG)
def test_shipped_bundle_uses_only_zoo_components(name):
    assert uses_only_zoo_components(find_bundle(name))


@pytest.mark.parametrize(
    "addition",
    [
        {"extra": [{"_target_": "FillHolesd"}]},
        {"extra": {"_target_": "scripts.Mine"}},
        {"inferer#_target_": "SlidingWindowInferer"},
        {"extra": "$monai.transforms.FillHoles()"},
        {"imports": ["$import scripts"]},
        {"imports": ["$from monai.transforms import FillHoles"]},
        {"extra": "%other.json#postprocessing"},
    ],
)
def test_uses_only_zoo_components_detects_other_code(tmp_path, addition):
    source_dir = find_bundle("unet2d_complementary")
    bundle_dir = copy_and_edit_bundle(source_dir, tmp_path / "copy", lambda config: config.update(addition))
    assert not uses_only_zoo_components(bundle_dir)


@pytest.mark.parametrize("late_slice_count", [0, 3])
def test_read_scan_includes_slices_added_after_prefetch(tmp_path, late_slice_count):
    slices = make_dicom_slices()
    save_dicom(tmp_path, slices[late_slice_count:])
    prefetch_single_scan(tmp_path, None, None)
    ((path, orientation, series), get_prefetched), *others = prefetched_scans.items()
    assert get_prefetched().array.shape[2] == 9 - late_slice_count and not others
    save_dicom(tmp_path, slices[:late_slice_count], "late")
    np.testing.assert_array_equal(read_scan(path, orientation, series).array, make_ct_values())
    assert not prefetched_scans
