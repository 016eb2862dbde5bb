"""The example scripts, `list` and `copy`, run outside the checkout."""

import runpy
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_ext import BUNDLES_DIR, Segmenter
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.zoo.catalog import CATALOG

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def scan(phantom_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return min((phantom_dir / "imagesTr").iterdir())


def test_python_and_workflow_examples_write_equal_masks(scan, phantom_run, monkeypatch, capsys):
    for script, *arguments in (
        ("python_call.py", scan, "called.nii.gz", phantom_run),
        ("config_workflow.py", phantom_run, scan, "masks"),
    ):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    mask = np.asarray(nib.load("called.nii.gz").dataobj)
    np.testing.assert_array_equal(nib.load(Path("masks", scan.name)).dataobj, mask)
    liver = np.asarray(nib.load(scan.parents[1] / "labelsTr" / scan.name).dataobj) == 6
    assert (mask[liver] == 6).mean() > 0.5
    assert "liver" in capsys.readouterr().out


def test_segmenter_accepts_meta_tensor_in_lps(scan, phantom_run):
    image, segment = nib.load(scan), Segmenter(phantom_run)
    voxels = torch.from_numpy(np.asarray(image.dataobj))[None]
    in_lps = MetaTensor(voxels, meta={"affine": np.diag([-1, -1, 1, 1]) @ image.affine, "space": "LPS"})
    np.testing.assert_array_equal(segment(in_lps).mask.array, segment(scan).mask.array)
    with pytest.raises(InputError, match="one 3D scan"):
        segment(MetaTensor(voxels.expand(2, -1, -1, -1), image.affine))


def test_list_prints_every_bundle_as_trained(capsys):
    assert main(["list"]) == 0
    rows = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[: len(CATALOG)])
    assert rows == dict.fromkeys(CATALOG, "trained")


def test_copy_is_complete_and_never_overwrites(tmp_path, capsys):
    assert main(["copy", "unet_tsd", str(tmp_path / "mine")]) == 0
    for name in ("LICENSE", "configs/train.json", "configs/logging.conf", "models/model.pt"):
        assert (tmp_path / "mine" / name).read_bytes() == (BUNDLES_DIR / "unet_tsd" / name).read_bytes()
    assert main(["copy", "unet", str(tmp_path / "mine")]) == 2
    assert "exists already" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
