"""Migration of each release's configs: in memory, and on disk through `upgrade`."""

import inspect
import json
import os
import re
import shutil
import tarfile
from pathlib import Path
from pydoc import locate

import numpy as np
import pytest
from filelock import FileLock
from monai.bundle import ConfigParser

from monai_ext import BUNDLES_DIR
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.label import app
from monai_ext.runs.migration import MIGRATIONS_DIR, read_config
from monai_ext.zoo.catalog import CATALOG
from tests.ecosystem.builders import edit_json

one_release = pytest.mark.parametrize("release", ["0.3.0"])


@pytest.fixture
def released_dir(release, tmp_path):
    """The configs of the ten bundles, as `copy` wrote them in that release."""
    with tarfile.open(MIGRATIONS_DIR / f"{release}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "bundles"


def read_json(path):
    return json.loads(path.read_bytes())


def read_contents(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def iter_components(node):
    if isinstance(node, dict) and str(node.get("_target_")).startswith("monai_ext."):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from iter_components(child)


def get_target_names(components):
    return [component["_target_"].rpartition(".")[2] for component in components]


def test_current_configs_are_unchanged():
    paths = list(BUNDLES_DIR.glob("*/configs/*.json"))
    assert len(paths) >= 3 * len(CATALOG)
    assert [path for path in paths if read_config(path) != read_json(path)] == []


@pytest.mark.parametrize("file_name", ["train.json", "evaluate.json", "inference.json"])
def test_unedited_config_gets_current_components_and_keeps_its_settings(released_dir, file_name):
    for name in CATALOG:
        path = released_dir / name / "configs" / file_name
        stored, migrated = read_json(path), read_config(path)
        current = read_json(BUNDLES_DIR / name / "configs" / file_name)
        assert migrated.keys() == current.keys()
        assert list(iter_components(migrated)) == list(iter_components(current))
        assert (migrated["organs"], migrated["heads"]) == (stored["organs"], stored["heads"])


def test_migration_preserves_edits_to_components(released_dir):
    config = read_json(released_dir / "unet_tsd/configs/train.json")
    transforms, handlers = config["train"]["preprocessing"]["transforms"], config["train"]["handlers"]
    noise, stats = {"_target_": "RandGaussianNoised", "keys": "image"}, {"_target_": "GarbageCollector"}
    del transforms[get_target_names(transforms).index("RandAppearanced")]
    transforms.insert(-1, noise)
    transforms[0]["given_boxes"] = True
    handlers[get_target_names(handlers).index("Validation")]["interval"] = 3
    handlers.append(stats)
    config["imports"].append("$import math")
    config["optimizer"]["rate"] = "$math.sqrt(@my_rate)"
    config["network_def"]["locator_features"] = [2, 4]
    config["epochs"] = "$@fine_tuning#epochs if @fine_tune else 7"
    config |= {"my_rate": 1e-6, "loss": {"_target_": "DiceLoss"}}
    path = released_dir / "renamed.json"
    path.write_text(json.dumps(config))

    migrated, expected = read_config(path), read_json(BUNDLES_DIR / "unet_tsd/configs/train.json")
    transforms = migrated["train"]["preprocessing"]["transforms"]
    assert transforms[-2] == noise and transforms[0]["given_boxes"] is True
    assert "RandCTIntensityd" not in get_target_names(transforms)
    assert len(transforms) == len(expected["train"]["preprocessing"]["transforms"])
    handlers = expected["train"]["handlers"]
    handlers[get_target_names(handlers).index("ValidationHandler")]["interval"] = 3
    assert migrated["train"]["handlers"] == [*handlers, stats]
    assert migrated["imports"] == [*expected["imports"], "$import math"]
    assert migrated["optimizer"] == expected["optimizer"] | {"learning_rate": "$math.sqrt(@my_rate)"}
    assert migrated["network_def"] == expected["network_def"] | {"locator_features": [2, 4]}
    assert migrated["epochs"] == "$@defaults#epochs if @fine_tune else 7"
    assert (migrated["my_rate"], migrated["loss"]) == (1e-6, {"_target_": "DiceLoss"})


@pytest.mark.parametrize("release", ["0.4.0", "0.5.0"])
def test_migration_keeps_only_edited_fine_tuning_defaults(released_dir):
    path = released_dir / "unet/configs/train.json"
    edit_json(path, fine_tuning=read_json(path)["fine_tuning"] | {"weight_decay": 0.01})
    assert read_config(path)["fine_tuning"] == {"weight_decay": 0.01}


def test_label_overlay_keeps_edits_and_refers_to_existing_ids(released_dir):
    config_dir = released_dir / "unet/configs"
    edit_json(config_dir / "label_fine_tune.json", learning_rate=0.123)
    parser, overlay = (
        ConfigParser(read_config(config_dir / "train.json")),
        read_config(config_dir / "label_fine_tune.json"),
    )
    assert overlay["learning_rate"] == 0.123
    assert [name for name in re.findall(r"@([\w#]+)", json.dumps(overlay)) if name not in parser] == []


def test_overlay_gets_current_names(tmp_path):
    freezer = {
        "_target_": "monai_ext.engines.schedule.NormFreezer",
        "start": "$0 if @host.gives_cases else 1",
    }
    overlay = {
        "+train#handlers": [freezer],
        "optimizer#rate": 0.1,
        "+imports": ["$from monai_ext.bundle import user_path"],
    }
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    assert read_config(tmp_path / "overlay.json") == {
        "+train#handlers": [
            {
                "_target_": "monai_ext.handlers.BatchNormFreezer",
                "start": "$0 if @context.has_case_list else 1",
            }
        ],
        "optimizer#learning_rate": 0.1,
        "+imports": ["$from monai_ext.bundle import resolve_user_path"],
    }


def test_edit_to_removed_component_is_rejected(released_dir):
    path = released_dir / "unet/configs/train.json"
    config = read_json(path)
    config["train"]["handlers"][0]["decay"] = 0.5
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"train\.json: .*RateSchedule.*rate_decay"):
        read_config(path)


def test_config_of_newer_release_is_rejected(tmp_path):
    (tmp_path / "train.json").write_text('{"config_version": 99}')
    with pytest.raises(InputError, match="config_version 99 needs a newer release"):
        read_config(tmp_path / "train.json")


def test_upgrade_changes_only_configs_and_run_record_once(archive_dir, capsys):
    run_dir = archive_dir / "interrupted"
    edit_json(run_dir / "configs/inference.json", window=[-100, 200], note="monai_ext.engines, by Zoë")
    before = read_contents(run_dir)
    assert main(["upgrade", str(run_dir)]) == 0
    after = read_contents(run_dir)
    expected = {
        "run.json",
        *(f"configs/{name}.json" for name in ("train", "evaluate", "inference", "label_fine_tune")),
    }
    assert {name for name in before if before[name] != after[name]} == expected
    edited = json.loads(after["configs/inference.json"])
    assert (edited["window"], edited["note"]) == ([-100, 200], "monai_ext.engines, by Zoë")

    assert main(["upgrade", str(run_dir)]) == 0
    assert "up to date" in capsys.readouterr().out and read_contents(run_dir) == after


def test_upgraded_components_exist_and_accept_their_arguments(archive_dir):
    assert main(["upgrade", str(archive_dir / "finished")]) == 0
    components = list(iter_components(list(map(read_json, archive_dir.glob("finished/configs/*.json")))))
    assert len(components) > 40
    for component in components:
        arguments = {name: value for name, value in component.items() if name[0] != "_"}
        inspect.signature(locate(component["_target_"])).bind(**arguments)


@one_release
def test_label_serve_upgrades_only_served_monai_ext_bundles(archive_dir, monkeypatch):
    models_dir, commands = archive_dir / "app/model", []
    shutil.copytree(archive_dir / "finished", models_dir / "organs")
    shutil.copytree(archive_dir / "finished", models_dir / ".hidden")
    shutil.copytree(archive_dir / "interrupted", models_dir / "organs/runs/previous")
    (models_dir / "organs/runs/previous/configs/train.json").write_text("{")
    (models_dir / "unrelated/configs").mkdir(parents=True)
    (models_dir / "unrelated/configs/metadata.json").write_text('{"version": "1", "version": "2"}')
    (archive_dir / "app/main.py").touch()
    monkeypatch.setattr(app, "_find_app_script", lambda: None)
    monkeypatch.setattr(os, "execv", lambda _, argv: commands.append(argv))
    before = read_contents(models_dir)

    assert main(["label-serve", str(archive_dir / "app"), str(archive_dir)]) == 0
    changed = {name for name, content in read_contents(models_dir).items() if content != before.get(name)}
    assert {name.rpartition("/")[0] for name in changed} == {"organs", "organs/configs"}
    assert "organs,unrelated" in commands[0]
    assert main(["upgrade", str(models_dir / ".hidden")]) == 0
    assert read_contents(models_dir / ".hidden/configs") == read_contents(models_dir / "organs/configs")


@one_release
@pytest.mark.parametrize("cause", ["not valid JSON", "training", "No space", "newer release"])
def test_failed_study_upgrade_changes_nothing(archive_dir, cause, monkeypatch, capsys):
    study_dir = archive_dir / "study"
    run_dir, write_text, lock = (
        study_dir / "runs/unet_tsol_seed0",
        Path.write_text,
        FileLock(archive_dir / "unused"),
    )

    def write_until_disk_is_full(path, *args, **kwargs):
        if path.parent == run_dir:
            raise OSError(28, "No space left on device")
        return write_text(path, *args, **kwargs)

    if cause == "not valid JSON":
        (run_dir / "configs/train.json").write_text("{")
    elif cause == "training":
        lock = FileLock(run_dir / ".lock")
    elif cause == "newer release":
        edit_json(run_dir / "run.json", format_version=99)
    else:
        monkeypatch.setattr(Path, "write_text", write_until_disk_is_full)
    before = read_contents(study_dir)
    with lock:
        assert main(["upgrade", str(study_dir)]) == (3 if cause in ("training", "No space") else 2)
    assert cause in capsys.readouterr().err and read_contents(study_dir) == before


@one_release
def test_upgrade_preserves_nan_setting(archive_dir):
    edit_json(path := archive_dir / "finished/configs/inference.json", fill=float("nan"))
    assert main(["upgrade", str(archive_dir / "finished")]) == 0
    assert np.isnan(read_json(path)["fill"])


def test_upgrade_rejects_directory_without_configs(tmp_path, capsys):
    assert main(["upgrade", str(tmp_path)]) == 2
    assert "contains no run or bundle" in capsys.readouterr().err


def test_copy_of_stored_run_is_up_to_date(archive_dir, capsys):
    assert main(["copy", str(archive_dir / "finished"), str(archive_dir / "copy")]) == 0
    assert main(["upgrade", str(archive_dir / "copy")]) == 0
    assert "up to date" in capsys.readouterr().out
