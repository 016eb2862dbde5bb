"""The predicted Dice of calibrated weights, from training or from the recipe, against the true Dice."""

import json
import shutil
from statistics import fmean

import numpy as np
import pytest

from monai_ext import Segmenter
from monai_ext.datasets.phantoms import make_phantom, write_phantoms
from monai_ext.io.labels import read_label_map
from monai_ext.io.scans import read_scan
from monai_ext.io.tables import read_csv
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.weights import read_metadata, read_training_fingerprints, read_weights
from monai_ext.zoo.catalog import find_bundle
from recipe.calibration import store_calibration
from recipe.degradations import DEGRADATIONS, LabeledScan
from tests.runs import run_config

pytestmark = pytest.mark.slow


def test_run_is_calibrated_on_unseen_validation_cases(phantom_run, tmp_path):
    data_dir = write_phantoms(tmp_path / "data", count=4, seed=1)
    description = json.loads((data_dir / "dataset.json").read_text())
    cases = description["training"] + description["validation"] + description["test"]

    def train(name, initial_run, training_cases, validation_cases):
        splits = {"training": training_cases, "validation": validation_cases, "test": []}
        (data_dir / "dataset.json").write_text(json.dumps(description | splits | {"synthetic": False}))
        settings = {"features": [8, 16, 32], "grid": 32, "epochs": 1, "learning_rate": 1e-5}
        paths = {"dataset_dir": data_dir, "output_dir": tmp_path / name, "initial_weights": initial_run}
        run_config("unet_tsd", "train", **settings, **{key: str(path) for key, path in paths.items()})
        return json.loads((tmp_path / name / "summary.json").read_text())["calibrated"]

    assert train("first", phantom_run, cases[:1], cases[1:])
    scan, labels = make_phantom(7)
    result = Segmenter(tmp_path / "first", check_anatomy=False)(scan)
    errors = [
        abs(row["predicted_dice"] - compute_dice(result.mask.array == row["id"], labels == row["id"]))
        for row in result.table
        if row["predicted_dice"] is not None
    ]
    assert len(errors) >= 4 and fmean(errors) < 0.1

    # One of these validation cases trained the initial weights, which leaves too few.
    assert not train("second", tmp_path / "first", cases[3:], cases[:3])
    assert read_metadata(tmp_path / "second/models/model.pt").calibration is None


def test_stored_calibration_predicts_dice_under_metal_streaks(real_data, tmp_path):
    bundle = shutil.copytree(find_bundle("unet_tsd"), tmp_path / "bundle")
    weights = bundle / "models/model.pt"
    state, fingerprints = read_weights(weights), read_training_fingerprints(weights)
    store_calibration(weights)
    changed = {key for key, tensor in read_weights(weights).items() if not tensor.equal(state[key])}
    assert changed <= {"card_bytes"}
    np.testing.assert_array_equal(read_training_fingerprints(weights), fingerprints)

    scan, labels = (real_data / "more" / name / "btcv_0004.nii.gz" for name in ("images", "labels"))
    case = DEGRADATIONS["Metal streaks"](LabeledScan(read_scan(scan), read_label_map(labels).array))
    result = Segmenter(bundle)(case.scan)
    result.save(tmp_path / "results")
    rows = {row["organ"]: row for row in read_csv(tmp_path / "results/volumes.csv")}
    (case_row,) = read_csv(tmp_path / "results/cases.csv")
    for organ in ("liver", "spleen", "left_kidney", "right_kidney"):
        row, label_id = rows[organ], int(rows[organ]["id"])
        dice = compute_dice(result.mask.array == label_id, case.labels == label_id)
        assert float(row["predicted_dice"]) == pytest.approx(dice, abs=0.15)
        assert case_row[f"{organ}_predicted_dice"] == row["predicted_dice"]
        assert dice > 0.8 or row["status"] == "doubtful"
