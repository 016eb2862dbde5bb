"""The runs and studies of each release still segment, evaluate, resume and fine-tune."""

import json

import nibabel as nib
import numpy as np
import pytest

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from monai_ext.networks.weights import read_metadata, read_weights
from monai_ext.organs import ORGANS, PAPER_ORGANS
from monai_ext.study.executors import LocalExecutor
from tests.ecosystem.builders import edit_json
from tests.ecosystem.test_label_training import train_like_label
from tests.past.archives import RECORDED_SETTINGS
from tests.runs import run_config

pytestmark = pytest.mark.slow

LIVER = 6


@pytest.fixture
def recorded_organs(release):
    return list(PAPER_ORGANS if release == "0.2.1" else ORGANS)


@pytest.fixture
def in_process_jobs(monkeypatch):
    monkeypatch.setattr(
        LocalExecutor, "run", lambda _, jobs, logs, __, on_end: [on_end(job, logs, job()) for job in jobs]
    )


def read_dice_by_organ(scores_path):
    return {row["organ"]: float(row["dice"]) for row in read_csv(scores_path)}


def read_array(path):
    return np.asarray(nib.load(path).dataobj)


def test_run_segments_identically_before_and_after_upgrade(archive_dir, phantom_dir, tmp_path):
    run_dir, scan_path = archive_dir / "finished", phantom_dir / "imagesTs/phantom005.nii.gz"
    contents = {path: path.read_bytes() for path in run_dir.rglob("*.*")}
    mask = Segmenter(run_dir, check_anatomy=False)(scan_path).mask.array
    liver, reference = mask == LIVER, read_array(phantom_dir / "labelsTs" / scan_path.name) == LIVER
    assert 2 * (liver & reference).sum() / (liver.sum() + reference.sum()) > 0.85
    assert {path: path.read_bytes() for path in run_dir.rglob("*.*")} == contents

    assert main(["upgrade", str(run_dir)]) == 0
    paths = {"dataset_dir": str(scan_path), "output_dir": str(tmp_path / "mask.nii.gz")}
    run_config(run_dir, "inference", check_anatomy=False, **paths)
    np.testing.assert_array_equal(read_array(tmp_path / "mask.nii.gz"), mask)


def test_evaluation_reproduces_recorded_scores(archive_dir, release, recorded_organs):
    run_dir = archive_dir / "finished"
    recorded = read_dice_by_organ(run_dir / "eval/scores.csv")
    assert main(["upgrade", str(run_dir)]) == 0
    run_config(run_dir, "evaluate")
    current = read_dice_by_organ(run_dir / "eval/scores.csv")
    assert list(current) == recorded_organs
    for organ in ("liver", "spleen", "left_kidney"):
        assert current[organ] == pytest.approx(recorded[organ], abs=0.005 if release == "0.5.0" else 0.1)
    if release == "0.2.1":  # It wrote no manifest, so its scores are backed up.
        assert list(map(read_dice_by_organ, run_dir.glob("eval/earlier_*/scores.csv"))) == [recorded]


def test_fine_tuned_run_excludes_original_training_cases_from_scores(archive_dir, phantom_dir):
    split_path, run_dir = archive_dir / "split.json", archive_dir / "tuned"
    split_path.write_text(json.dumps({"training": ["phantom004"], "test": ["phantom000", "phantom005"]}))
    paths = {
        "dataset_dir": phantom_dir,
        "initial_weights": archive_dir / "finished",
        "split_file": split_path,
        "output_dir": run_dir,
    }
    settings = RECORDED_SETTINGS | {"epochs": 1} | {key: str(path) for key, path in paths.items()}
    run_config("unet_tsd", "train", **settings)
    run_config(run_dir, "evaluate")
    assert {row["case"] for row in read_csv(run_dir / "eval/scores.csv")} == {"phantom005"}


@pytest.mark.parametrize("use_saved_config", [False, True])
def test_interrupted_run_resumes_with_its_recipe(
    archive_dir, phantom_dir, release, recorded_organs, use_saved_config
):
    run_dir = archive_dir / "interrupted"
    if use_saved_config:
        assert main(["upgrade", str(run_dir)]) == 0
    (first_epoch,), config = read_csv(run_dir / "history.csv"), (run_dir / "configs/train.json").read_text()
    if use_saved_config:
        run_config(run_dir, "train", output_dir=str(run_dir))
    else:
        settings = RECORDED_SETTINGS | {"dataset_dir": str(phantom_dir), "output_dir": str(run_dir)}
        with pytest.raises(InputError, match="run with other seed"):
            run_config("unet_tsd", "train", seed=1, **settings)
        run_config("unet_tsd", "train", **settings)
    history = read_csv(run_dir / "history.csv")
    assert len(history) == 3 and history[0]["loss"] == first_epoch["loss"]
    assert float(history[-1]["loss"]) < float(first_epoch["loss"])
    metadata = read_metadata(run_dir / "models/model.pt")
    assert (metadata.trained_organs, metadata.close_up) == (recorded_organs, release != "0.2.1")
    assert (run_dir / "configs/train.json").read_text() == config


@pytest.mark.usefixtures("in_process_jobs")
def test_study_reports_and_resumes(archive_dir, phantom_dir, recorded_organs):
    study_dir = archive_dir / "study"
    recorded = read_csv(study_dir / "report/overall.csv")
    assert main(["report", str(study_dir)]) == 0
    assert read_csv(study_dir / "report/overall.csv") == recorded

    assert main(["study", str(phantom_dir), str(study_dir)]) == 0
    finished, resumed = map(read_dice_by_organ, sorted(study_dir.glob("runs/*/eval/scores.csv")))
    assert list(finished) == list(resumed) == recorded_organs
    assert "unet_tsol" in (study_dir / "report/difference_dice.csv").read_text()
    assert json.loads((study_dir / "study.json").read_text())["seeds"] == {"unet": [0], "unet_tsol": [0]}


@pytest.mark.usefixtures("in_process_jobs")
@pytest.mark.parametrize("release", ["0.2.1", "0.3.0"])
def test_new_study_runs_keep_the_grid_of_existing_runs(archive_dir, phantom_dir):
    study_dir = archive_dir / "study"
    settings = json.loads((study_dir / "study.json").read_bytes())["settings"]
    assert settings.pop("grid") == 32
    edit_json(study_dir / "study.json", settings=settings)
    assert main(["study", str(phantom_dir), str(study_dir), "--bundles", "unet", "--seeds", "1"]) == 0
    assert read_metadata(study_dir / "runs/unet_seed1/models/model.pt").grid == [32, 32, 32]


@pytest.mark.parametrize("started_by_label", [False, True])
def test_upgraded_bundle_fine_tunes_its_own_weights(archive_dir, phantom_dir, started_by_label, monkeypatch):
    bundle_dir = archive_dir / "finished"
    assert main(["upgrade", str(bundle_dir)]) == 0
    weights_path = bundle_dir / "models/model.pt"
    initial = read_weights(weights_path)
    if started_by_label:
        monkeypatch.setenv("MONAI_LABEL_APP_DIR", str(archive_dir))
        reference, label_path = (
            nib.load(phantom_dir / "labelsTs/phantom005.nii.gz"),
            archive_dir / "liver.nii.gz",
        )
        liver = np.where(np.asarray(reference.dataobj) == LIVER, LIVER, 0).astype(np.uint8)
        nib.save(nib.Nifti1Image(liver, reference.affine), label_path)
        # At the default rate two steps erase these toy weights' spurious kidney, which is reported as a loss.
        overlay_path = bundle_dir / "configs/label_fine_tune.json"
        rates = {"learning_rate": 1e-5, "head_rate_factor": 1}
        overlay_path.write_text(json.dumps(json.loads(overlay_path.read_text()) | rates))
        train_like_label(bundle_dir, phantom_dir, label=str(label_path))
    else:
        settings = {"initial_weights": str(bundle_dir), "output_dir": str(archive_dir / "tuned")}
        run_config(bundle_dir, "train", epochs=1, learning_rate=1e-4, **settings)
        weights_path = archive_dir / "tuned/models/model.pt"
    change = (read_weights(weights_path)["organ_head.weight"] - initial["organ_head.weight"]).norm()
    assert 0 < change < 0.5 * initial["organ_head.weight"].norm()
