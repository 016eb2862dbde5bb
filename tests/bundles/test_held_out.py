"""Evaluation scores only scans that the weights were not trained on, and overwrites no file of the user's."""

import json
import shutil

import nibabel as nib
import pytest

from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from tests.runs import TINY, change_labels, run_config

pytestmark = pytest.mark.slow

NARROW = TINY | {"network_def#locator_features": [2, 2], "label_scheme": "ours"}


@pytest.fixture
def data(phantom_dir, tmp_path):
    """The six phantoms in images/ and masks/, with no given split."""
    for side, source in (("images", "images"), ("masks", "labels")):
        (tmp_path / "data" / side).mkdir(parents=True)
        for path in phantom_dir.glob(f"{source}T?/*.nii.gz"):
            shutil.copyfile(path, tmp_path / "data" / side / path.name)
    return tmp_path / "data"


def train(data, run="run", **settings):
    run = data.parent / run
    run_config("unet", "train", dataset_dir=str(data), output_dir=str(run), **NARROW | settings)
    return run


def evaluate_cases(run, **settings):
    run_config(run, "evaluate", **settings)
    return sorted({row["case"] for row in read_csv(run / "eval/scores.csv")})


def copy_mirrored(data, source, name):
    for side in ("images", "masks"):
        reoriented = nib.load(data / side / f"{source}.nii.gz").as_reoriented([[1, -1], [0, -1], [2, 1]])
        nib.save(reoriented, data / side / f"{name}.nii.gz")


def write_split_file(data, **splits):
    (data.parent / "split.json").write_text(json.dumps(splits))
    return str(data.parent / "split.json")


def test_evaluation_never_overwrites_user_files(data, tmp_path):
    run = train(data)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/scores.csv").write_text("patient,grade\n")
    before = {path: path.read_bytes() for path in [*data.glob("*/*"), tmp_path / "other/scores.csv"]}
    with pytest.raises(InputError, match="holds the data set's own files"):
        evaluate_cases(run, output_dir=str(data))
    with pytest.raises(InputError, match="made or changed by another program"):
        evaluate_cases(run, output_dir=str(tmp_path / "other"))
    assert all(path.read_bytes() == content for path, content in before.items())

    (case,) = evaluate_cases(run)
    (run / f"eval/masks/{case}.nii.gz").write_text("corrected")
    evaluate_cases(run)
    assert [path.read_text() for path in run.glob("eval/earlier_*/**/*.*")] == ["corrected"]


def test_saved_split_survives_data_changes_and_changed_labels_block_resuming(data):
    run = train(data)
    split = json.loads((run / "split.json").read_text())
    change_labels(data / "masks" / f"{split['training'][0]}.nii.gz")
    with pytest.raises(InputError, match=f"labels or scans of {split['training'][0]} have changed"):
        train(data)
    for side in ("images", "masks"):
        (data / side / f"{split['validation'][0]}.nii.gz").rename(data / side / "newcomer.nii.gz")
    for seed in range(3):
        assert evaluate_cases(run, split_seed=seed) == split["test"]


def test_reoriented_duplicate_in_two_splits_is_rejected(data):
    copy_mirrored(data, "phantom000", "copy")
    with pytest.raises(InputError, match=r"copy\.nii\.gz: is the same scan as .*phantom000"):
        train(data, split_file=write_split_file(data, training=["phantom000"], test=["copy"]))


def test_test_scores_exclude_training_scans_of_initial_weights(data):
    first = train(data, "first", split_file=write_split_file(data, training=["phantom000"]))
    copy_mirrored(data, "phantom000", "copy")
    split = write_split_file(data, training=["phantom001"], test=["copy", "phantom002"])
    second = train(data, "second", split_file=split, initial_weights=str(first))
    assert evaluate_cases(second) == ["phantom002"]
    with pytest.raises(InputError, match="was trained on every test case"):
        evaluate_cases(first, split_file=write_split_file(data, test=["copy"]))


def test_misaligned_labels_stop_training_and_evaluation(data):
    run = train(data)
    for path in (data / "masks").iterdir():
        labels = nib.load(path)
        nib.save(nib.Nifti1Image(labels.dataobj[:], nib.affines.from_matvec(labels.affine[:3, :3])), path)
    for action in (lambda: train(data, "again"), lambda: evaluate_cases(run)):
        with pytest.raises(InputError, match=r"masks/phantom00\d\.nii\.gz: has its scan's size"):
            action()
    assert not (data.parent / "again").exists()
