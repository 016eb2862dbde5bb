"""Training on the organs that the data names, while keeping those that the initial weights know."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.io.tables import read_csv
from monai_ext.networks.weights import read_metadata
from monai_ext.organs import ORGANS
from tests.runs import TINY, run_config

pytestmark = pytest.mark.slow

SPLEEN, LEFT_KIDNEY, LIVER, STOMACH = 1, 3, 6, 7


@pytest.fixture(scope="module")
def custom_data(phantom_dir, tmp_path_factory):
    """The phantoms with only the liver and the spleen, and the fat around the spleen as a new organ."""
    data = shutil.copytree(phantom_dir, tmp_path_factory.mktemp("own") / "data")
    for path in data.glob("labelsT?/*.nii.gz"):
        old, scan = np.asarray(nib.load(path).dataobj), nib.load(str(path).replace("/labelsT", "/imagesT"))
        fat = ndimage.binary_dilation(old == SPLEEN, iterations=8) & (old == 0) & (scan.get_fdata() < -30)
        new = np.select([old == LIVER, old == SPLEEN, fat], [1, 2, 3])
        nib.save(nib.Nifti1Image(new.astype(np.uint8), scan.affine), path)
    listing = json.loads((data / "dataset.json").read_text())
    listing["labels"] = {"1": "liver", "2": "spleen", "3": "Fat"}
    (data / "dataset.json").write_text(json.dumps(listing))
    return data


def test_fine_tuning_keeps_initial_organs_and_adds_new_ones(custom_data, phantom_run, tmp_path):
    run = tmp_path / "run"
    settings = {"features": [8, 16, 32], "val_interval": 100}
    run_config(
        "unet",
        "train",
        dataset_dir=str(custom_data),
        output_dir=str(run),
        initial_weights=str(phantom_run),
        **settings,
    )
    metadata = read_metadata(run / "models/model.pt")
    assert metadata.organs == [*ORGANS, "fat"] == metadata.trained_organs
    mask = Segmenter(run)(custom_data / "imagesTs/phantom005.nii.gz").mask.array
    assert {LIVER, SPLEEN, LEFT_KIDNEY, STOMACH} <= set(np.unique(mask))

    changes = {row["organ"]: row for row in read_csv(run / "before_after.csv")}
    assert (changes["liver"]["against"], changes["left_kidney"]["against"]) == ("labels", "earlier mask")
    assert float(changes["liver"]["before"]) > 0.8 and float(changes["fat"]["before"]) == 0
    assert float(changes["left_kidney"]["after"]) > 0.6 and float(changes["fat"]["after"]) > 0.4

    stored = json.loads((run / "configs/train.json").read_text())
    assert (stored["grid"], stored["epochs"], stored["freeze_norms_from"]) == ([32, 32, 32], 59, 0)
    assert stored["learning_rate"] == pytest.approx(0.0004 + 0.0006 * 2 / 7, abs=1e-6)  # for four scans

    assert main(["pack", str(run), str(tmp_path / "dist")]) == 0
    (packed_card,) = tmp_path.glob("dist/*/docs/README.md")
    assert "starting from weights trained on generated phantoms" in packed_card.read_text()


def test_explicit_organs_are_kept_and_others_are_logged(custom_data, tmp_path, capsys):
    bundle = tmp_path / "bundle"
    assert main(["copy", "unet", str(bundle)]) == 0
    (bundle / "scripts").mkdir()
    (bundle / "scripts/mine.py").write_text("OWN = True\n")
    run_config(
        bundle,
        "train",
        dataset_dir=str(custom_data),
        output_dir=str(tmp_path / "run"),
        organs="liver",
        **TINY,
    )
    assert read_metadata(tmp_path / "run/models/model.pt").organs == ["liver"]
    assert "Left out: spleen, fat: annotated" in "".join(capsys.readouterr())
    assert (tmp_path / "run/scripts/mine.py").read_text() == "OWN = True\n"
