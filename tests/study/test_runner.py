import json
import re
import shutil

import pytest
from filelock import FileLock

from monai_ext import BUNDLES_DIR
from monai_ext.cli.main import main
from monai_ext.datasets.splits import split_into_folds
from monai_ext.handlers.checkpoints import RunCheckpointSaver
from monai_ext.organs import VISCERAL_ORGANS
from monai_ext.study import presets
from monai_ext.study.executors import LocalExecutor
from tests.report.builders import read_table
from tests.runs import change_labels

pytestmark = pytest.mark.slow

TINY = ("--features", "[4,8]", "--grid", "32")


@pytest.fixture
def study(phantom_dir, tmp_path, capsys):
    """A function that runs the command on `tmp_path / "study"`, and returns its exit status and output."""

    def command(*argv, data=phantom_dir):
        status = main(["study", str(data), str(tmp_path / "study"), *argv])
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def submitted(monkeypatch):
    """The list of submitted jobs, which are not run."""
    jobs = []
    monkeypatch.setattr(LocalExecutor, "run", lambda self, planned, *_: jobs.extend(planned))
    return jobs


@pytest.fixture
def in_process(monkeypatch):
    def run(self, jobs, log_dir, on_submit, on_finish):
        for job in jobs:
            on_finish(job, log_dir, job())

    monkeypatch.setattr(LocalExecutor, "run", run)


def read_json(path):
    return json.loads(path.read_text())


def test_study_trains_scores_reports_and_skips_finished_runs(study, tmp_path):
    flags = ("--bundles", "unet_tsd", "--seeds", "4", "--recipe", "paper", "--epochs", "1", *TINY)
    status, output = study(*flags, "--protocol", "box")
    assert status == 0 and output.index("1 new, 0 to resume") < output.index("unet_tsd_seed4: finished")

    study_dir = tmp_path / "study"
    run = study_dir / "runs/unet_tsd_seed4"
    trained = read_json(run / "configs/train.json")
    assert [trained[name] for name in ("seed", "optimizer_name", "grid")] == [4, "adam", [32, 32, 32]]
    assert read_json(run / "split.json") == read_json(study_dir / "split.json")
    assert {(row["case"], row["protocol"]) for row in read_table(run / "eval/scores.csv")} == {
        ("phantom005", "box")
    }
    assert [row["Variant"] for row in read_table(study_dir / "report/overall.csv")] == ["unet_tsd"]
    for name in ("index.html", "overall.md", "overall.tex"):
        assert "Trained on generated phantoms" in (study_dir / "report" / name).read_text(encoding="utf-8")

    status, output = study()
    assert status == 0 and "0 new, 0 to resume, 1 finished" in output and "submitted" not in output


def test_study_reports_failed_run_and_resumes_it(study, tmp_path, in_process, monkeypatch):
    save = RunCheckpointSaver._save

    def save_then_fail(self, trainer):
        save(self, trainer)
        if self.run.path.name == "unet2d_seed0":
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(RunCheckpointSaver, "_save", save_then_fail)
        status, output = study("--bundles", "unet2d,unet2d_contour", "--seeds", "0", "--epochs", "2", *TINY)
    assert status == 1 and re.search(r"Failed runs \(1\).*\nunet2d_seed0: Out of memory", output)
    report = tmp_path / "study/report"
    assert [row["State"] for row in read_table(report / "runs.csv")] == ["unfinished or failed", "evaluated"]

    status, output = study()
    assert status == 0 and "0 new, 1 to resume, 1 finished" in output and "Resuming after epoch 1" in output
    baseline, contour = read_table(report / "cost.csv")
    # The contour head: two classes from four features, with biases.
    assert (baseline["Variant"], contour["Over baseline"]) == ("unet2d", "10")


def test_study_extension_keeps_settings_and_split(study, tmp_path, submitted, phantom_dir):
    data, runs = shutil.copytree(phantom_dir, tmp_path / "data"), tmp_path / "study/runs"
    study("--bundles", "all", "--seeds", "0", "--boundary_weight", "2", *TINY, data=data)
    assert len(submitted) == 10
    assert read_json(runs / "attunet_tsol_seed0/job.json")["baseline"] == "attunet"
    assert read_json(runs / "unet2d_complementary_seed0/job.json")["baseline"] is None

    dataset_json = read_json(data / "dataset.json")
    dataset_json["test"], dataset_json["validation"] = dataset_json["validation"], dataset_json["test"]
    (data / "dataset.json").write_text(json.dumps(dataset_json))
    submitted.clear()
    assert study("--bundles", "unet,unet_tsd,unet2d", "--seeds", "0-2", "--grid", "32", data=data)[0] == 0
    assert len(submitted) == 9 and len(list(runs.iterdir())) == 10 + 2 + 2 + 3
    assert {job.variant: job.overrides.get("boundary_weight") for job in submitted} == {
        "unet": None,
        "unet_tsd": 2,
        "unet2d": None,
    }
    assert all(job.overrides["features"] == [4, 8] for job in submitted)
    assert read_json(tmp_path / "study/split.json")["test"] == ["phantom005"]
    assert read_json(runs / "unet2d_complementary_seed0/job.json")["baseline"] == "unet2d"

    for change, message in [
        (("--grid", "48"), "grid is 32, not 48"),
        (("--epochs", "3"), "epochs is the bundle's, not 3"),
        (("--recipe", "paper"), "recipe is ours, not paper"),
    ]:
        status, output = study(*change, data=data)
        assert status == 2 and message in output
    assert "dataset_dir is" in study()[1]
    with FileLock(tmp_path / "study/.lock"):
        assert "already running" in study("--bundles", "unet", data=data)[1]
    assert len(submitted) == 9


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ((), 3 * 3),
        (("--preset", "paper3d"), (3 + 6 * 5) * 5),
        (("--preset", "paper3d", "--boundary_weight", "1", "--bundles", "unet,unet_tsd"), 2 * 5),
        (("--preset", "paper3d_training"), 3 * 4),
        (("--preset", "paper2d"), 4),
        (
            ("--bundles", "unet,unet_tsd", "--search", "{boundary_weight: [1, 1.0, 2], keep: [best, last]}"),
            18,
        ),
    ],
)
def test_dry_run_counts_runs_without_writing(study, tmp_path, flags, runs):
    status, output = study(*flags, *TINY, "--dry_run")
    assert status == 0 and f" {runs} new," in output
    assert not (tmp_path / "study").exists()


def test_study_widens_window_only_for_lung_or_bone(study, submitted):
    assert "window" not in study("--preset", "paper2d", *TINY, "--dry_run")[1]
    study("--preset", "paper2d", "--label_scheme", "spleen=1,left_lung=2", *TINY)
    assert {job.variant: job.overrides.get("heads") for job in submitted} == {
        "unet2d": [],
        "unet2d_distance": ["distance"],
        "unet2d_contour": ["contour"],
        "unet2d_complementary": None,
    }
    for job in submitted:
        assert (job.overrides["window"], job.overrides["organs"]) == ([-1000, 1000], list(VISCERAL_ORGANS))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--epoch", "3"), "Did you mean 'epochs'"),
        (("--bundle", "unet"), "Did you mean 'bundles'"),
        (("--bundles", "unet_tds"), "Did you mean 'unet_tsd'"),
        (("--train#trainer#max_epoch", "3"), "Did you mean 'train#trainer#max_epochs'"),
        (("--search", "{lerning_rate: [1]}"), "Did you mean 'learning_rate'"),
        (("--search", "{optimizer_name: [adam, adm]}"), "Unknown optimizer_name 'adm'"),
        (("--search", "epochs"), "takes lists of values"),
        (("--search", "{epochs: [1, 2]}", "--epochs", "1"), "cannot be in --search"),
        (("--seed", "1"), "Use --seeds"),
        (("--seeds", "2-0"), "--seeds takes"),
        (("--epochs", "0"), "epochs must be"),
        (("--grid", "50"), "multiples of 16"),
        (("--preset", "paper"), "Choose from: default, paper3d"),
        (("--protocol", "boxes"), "Unknown scoring protocol"),
        (("--jobs", "0"), "1 or more"),
        (("--folds", "1"), "2 or more"),
        (("--folds", "7"), "6 patients cannot fill 7 folds"),
        (("--split_seed", "3"), "would have no effect"),
    ],
)
def test_study_rejects_invalid_setting_without_writing(study, tmp_path, submitted, flags, message):
    status, output = study(*flags)
    assert status == 2 and message in output
    assert not (tmp_path / "study").exists()


def test_study_rejects_split_without_test_or_validation_cases(study, tmp_path, submitted):
    split = tmp_path / "split.json"
    split.write_text('{"training": ["phantom000"]}')
    assert "no test cases" in study("--split_file", str(split))[1]
    split.write_text('{"training": ["phantom000"], "test": ["phantom005"]}')
    assert "no validation cases" in study("--split_file", str(split), "--preset", "paper3d")[1]


def test_study_warns_about_changed_configs(study, tmp_path, submitted, monkeypatch):
    bundles = tmp_path / "bundles"
    shutil.copytree(BUNDLES_DIR, bundles, ignore=shutil.ignore_patterns("models"))
    monkeypatch.setattr(presets, "BUNDLES_DIR", bundles)
    study("--bundles", "unet,unet_tsd", "--seeds", "0", *TINY)
    (tmp_path / "study/runs/unet_seed0/run.json").touch()
    assert "Warning" not in study("--dry_run")[1]
    for config in bundles.glob("*/configs/train.json"):
        config.write_text(json.dumps(read_json(config) | {"learning_rate": 0.123}))
    assert "the configs of unet have changed" in study("--dry_run")[1]


def test_cross_validation_tests_every_patient_once(study, tmp_path, in_process):
    flags = ("--bundles", "unet,unet_tsol", "--seeds", "0", "--epochs", "1", *TINY)
    assert study("--folds", "2", "--network_def#locator_features", "[2,2]", *flags)[0] == 0
    study_dir = tmp_path / "study"
    tested = []
    for fold in range(2):
        split = read_json(study_dir / f"runs/unet_fold{fold}_seed0/split.json")
        assert [len(split[name]) for name in ("training", "validation", "test")] == [2, 1, 3]
        assert split == read_json(study_dir / f"runs/unet_tsol_fold{fold}_seed0/split.json")
        tested += {
            row["case"] for row in read_table(study_dir / f"runs/unet_fold{fold}_seed0/eval/scores.csv")
        }
    assert sorted(tested) == [f"phantom00{n}" for n in range(6)]
    page = (study_dir / "report/index.html").read_text(encoding="utf-8")
    assert "Test patients: 6, each in one of 2 folds" in page and "not all scored" not in page
    assert "| unet_tsol | unet | 6 |" in (study_dir / "report/difference_dice.md").read_text(encoding="utf-8")
    design = (study_dir / "report/design.md").read_text(encoding="utf-8")
    assert all(row in design for row in ("| Data | phantoms |", "| epochs | 1 |", "| monai_ext |"))
    assert "0 new, 0 to resume, 4 finished" in study()[1]
    assert "folds is 2, not 3" in study("--folds", "3")[1]


def test_fold_splits_keeps_patient_scans_together():
    items = [{"name": f"{patient}{n}", "patient": patient} for patient in "abcdefg" for n in range(2)]
    folds = split_into_folds(items, 3, seed=0)
    assert sorted(item["name"] for fold in folds for item in fold["test"]) == [i["name"] for i in items]
    for fold in folds:
        assert sum(len({item["patient"] for item in part}) for part in fold.values()) == 7


def test_study_rejects_changed_labels(study, tmp_path, submitted, phantom_dir):
    data = shutil.copytree(phantom_dir, tmp_path / "data")
    study("--bundles", "unet", *TINY, data=data)
    change_labels(data / "labelsTs/phantom005.nii.gz")
    assert "the labels or scans of phantom005 have changed" in study(data=data)[1]


def test_study_rejects_unmanaged_directory(study, tmp_path, submitted):
    (tmp_path / "study/runs").mkdir(parents=True)
    assert "is not a study" in study()[1]
    assert [path.name for path in (tmp_path / "study").iterdir()] == ["runs"]


def copy_bundle(name, destination):
    shutil.copytree(BUNDLES_DIR / name, destination, ignore=shutil.ignore_patterns("models"))
    return destination / "configs" / "train.json"


def test_study_compares_bundle_directory_and_overlay(study, tmp_path, in_process, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = copy_bundle("unet", tmp_path / "my_bundle")
    config.write_text(json.dumps(read_json(config) | {"learning_rate": 0.002}))
    (tmp_path / "narrow.json").write_text('{"learning_rate": 0.003, "window": [-100, 200]}')
    flags = ("--folds", "2", "--seeds", "0", "--epochs", "1", *TINY)
    status, output = study("--bundles", "my_bundle,my_bundle+narrow.json", *flags)
    assert status == 0, output

    runs = tmp_path / "study/runs"
    for name, learning_rate in {"my_bundle": 0.002, "my_bundle+narrow": 0.003}.items():
        assert read_json(runs / f"{name}_fold1_seed0/configs/train.json")["learning_rate"] == learning_rate
    (row,) = read_table(tmp_path / "study/report/difference_dice.csv")
    assert (row["Variant"], row["Baseline"], row["Patients"]) == ("my_bundle+narrow", "my_bundle", "6")

    monkeypatch.chdir(tmp_path / "study")
    status, output = study()
    assert status == 0 and "0 new, 0 to resume, 4 finished" in output and "changed" not in output


def test_study_assigns_names_and_baselines_to_custom_variants(study, tmp_path, submitted, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_bundle("unet_tsd", tmp_path / "unet_tsd")
    (tmp_path / "a.json").write_text('{"my_rate": 0.01, "learning_rate": "@my_rate"}')
    (tmp_path / "b.yaml").write_text("weight_decay: 0.1")
    entries = "a.json+b.yaml,unet,attunet,a.json,attunet+a.json,./unet_tsd"
    status, output = study("--bundles", entries, "--seeds", "0", "--my_rate", "0.02", *TINY)
    assert status == 0, output
    assert "the study overrides my_rate in the overlays of unet+a." in output

    records = [read_json(job.run_dir / "job.json") for job in submitted]
    assert {record["variant"]: record["baseline"] for record in records} == {
        "unet+a+b": "unet+a",
        "unet": None,
        "attunet": None,
        "unet+a": "unet",
        "attunet+a": "attunet",
        "unet_tsd_custom": "unet",
    }
    assert [job.overrides.get("my_rate") for job in submitted] == [0.02, None, None, 0.02, 0.02, None]


@pytest.mark.parametrize("path", ["mine/configs/train.json", "mine/scripts/network.py", "overlay.json"])
def test_study_rejects_edited_custom_variant_on_resume(study, tmp_path, submitted, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    copy_bundle("unet", tmp_path / "mine")
    (tmp_path / "mine/scripts").mkdir(exist_ok=True)
    (tmp_path / "mine/scripts/network.py").touch()
    (tmp_path / "overlay.json").write_text("{}")
    assert study("--bundles", "mine+overlay.json", "--seeds", "0-1", *TINY)[0] == 0
    run_dir = submitted[0].run_dir
    (run_dir / "run.json").touch()
    with (tmp_path / path).open("a") as file:
        file.write("\n")

    status, output = study()
    assert status == 2 and "the files of mine+overlay have changed" in output and len(submitted) == 2
    shutil.rmtree(run_dir)
    assert study()[0] == 0


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("missing.json", "missing.json: no such overlay file"),
        ("other", "has no configs/train.json"),
        ("unet_tds+a.json", "Did you mean 'unet_tsd'"),
        ("a.json,other/a.json", "different variant named 'unet+a'"),
        ("other/a.json", "is not a valid config"),
    ],
)
def test_study_rejects_invalid_custom_variant(study, tmp_path, monkeypatch, entries, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "a.json").write_text("{}")
    (tmp_path / "other/a.json").write_text("{")
    status, output = study("--bundles", entries)
    assert status == 2 and message in output and not (tmp_path / "study").exists()
