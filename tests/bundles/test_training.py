"""Training: reproducibility, resuming, and the rejection of invalid settings and data."""

import json
import shutil
import subprocess
import sys
import time
from copy import deepcopy

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import create_workflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate

from monai_ext.errors import InputError
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.networks.weights import read_weights
from tests.runs import TINY, get_config_files, run_config

pytestmark = pytest.mark.slow


@pytest.fixture
def train(phantom_dir, tmp_path):
    def run(name="run", **settings):
        defaults = TINY | {"dataset_dir": str(phantom_dir), "output_dir": str(tmp_path / name)}
        run_config("unet_tsd", "train", **defaults | settings)
        return tmp_path / name

    return run


def read_weights_bytes(run):
    return (run / "models" / "model.pt").read_bytes()


def read_run_metadata(run):
    return ModelMetadata.from_tensor(read_weights(run / "models" / "model.pt")["card_bytes"])


def test_training_learns_and_logs_to_tensorboard(phantom_run):
    summary = json.loads((phantom_run / "summary.json").read_text())
    assert summary["best_val_dice"] > 0.4
    assert read_run_metadata(phantom_run).phantoms and read_run_metadata(phantom_run).working_spacing == 1.5
    tags = EventAccumulator(str(phantom_run / "logs")).Reload().Tags()
    assert {"loss", "loss_boundary", "learning_rate", "val_mean_dice", "val_dice_liver"} <= set(
        tags["scalars"]
    )
    assert tags["images"] == ["overlay"]


def test_seed_reproduces_a_run_with_or_without_workers(train):
    spawned = {"num_workers": 1, "train#dataloader#multiprocessing_context": "spawn"}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    try:
        first, again, other = train("first"), train("again", **spawned), train("other", seed=1)
    finally:
        torch.set_num_threads(threads)
    assert read_weights_bytes(first) == read_weights_bytes(again) != read_weights_bytes(other)


def test_killed_run_resumes_to_identical_weights(train, phantom_dir, tmp_path):
    settings = TINY | {"epochs": 4, "freeze_norms_from": 0.5}
    run = tmp_path / "killed"
    command = [sys.executable, "-m", "monai.bundle", "run", "training"]
    command += ["--config_file", *get_config_files("unet_tsd", "train"), f"--dataset_dir={phantom_dir}"]
    command += [f"--output_dir={run}", *(f"--{key}={value}" for key, value in settings.items())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (run / "checkpoint.pt").exists():
            time.sleep(0.01)
        process.kill()
    assert (run / "checkpoint.pt").exists() and not (run / "summary.json").exists()
    train("killed", **settings)
    uninterrupted = train("uninterrupted", **settings)
    assert read_weights_bytes(run) == read_weights_bytes(uninterrupted)
    assert (run / "history.csv").read_text() == (uninterrupted / "history.csv").read_text()


def test_non_finite_loss_stops_and_keeps_finite_weights(phantom_dir, tmp_path):
    settings = TINY | {"epochs": 3, "dataset_dir": str(phantom_dir), "output_dir": str(tmp_path)}
    workflow = create_workflow(config_file=get_config_files("unet", "train"), **settings)
    head_weight = workflow.trainer.network.organ_head.weight.data
    workflow.trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: head_weight.fill_(float("nan")))
    with pytest.raises(RuntimeError) as raised:
        workflow.run()
    assert "finite in epoch 2" in str(raised.value.__cause__)
    assert all(tensor.isfinite().all() for tensor in read_weights(tmp_path / "models" / "model.pt").values())


def test_training_never_overwrites_weights(train, phantom_dir, tmp_path, monkeypatch):
    run = train()
    before = (run / "models" / "model.pt").stat().st_mtime_ns
    train()
    with pytest.raises(InputError, match="holds a run with other seed"):
        train(seed=1)
    (run / "run.json").unlink()  # now it is like a shipped bundle
    with pytest.raises(InputError, match="would replace"):
        train()
    monkeypatch.chdir(tmp_path)
    run_config(run, "train", epochs=1)
    assert len(list((tmp_path / "runs").glob("unet_tsd_*/models/model.pt"))) == 1
    assert (run / "models" / "model.pt").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"train#trainer#max_epoch": 3}, "Did you mean 'train#trainer#max_epochs'"),
        ({"train#dataloader#batch_size": 2}, "Set 'batch_size'"),
        ({"fine_tuning#epoch": 3}, "Did you mean 'fine_tuning#epochs'"),
        ({"epochs": 0}, "above 0"),
        ({"grid": 50}, "multiples of 16"),
        ({"grid_ramp": [[0, 0.5]]}, "must end at the whole grid"),
        ({"augment": "maybe"}, "true or false"),
        ({"optimizer_name": "sgd"}, "Choose from"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(train, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train(**setting)
    assert not list(tmp_path.iterdir())


def test_data_errors_are_listed_by_file(train, phantom_dir, tmp_path):
    data = shutil.copytree(phantom_dir, tmp_path / "data")
    images, labels = sorted((data / "imagesTr").iterdir()), sorted((data / "labelsTr").iterdir())
    labels[0].unlink()
    images[1].write_bytes(images[1].read_bytes()[:5000])
    labels[-1].write_bytes(b"")
    with pytest.raises(InputError) as raised:
        train(dataset_dir=str(data))
    assert all(path.name in str(raised.value) for path in (labels[0], images[1], labels[-1]))
    assert not (tmp_path / "run").exists()


def test_training_on_one_short_case_trains_only_annotated_organ(train, phantom_dir, tmp_path):
    data = tmp_path / "data #1"
    for kind in ("images", "labels"):
        (data / kind).mkdir(parents=True)
        volume = nib.load(sorted((phantom_dir / f"{kind}Tr").iterdir())[0])
        nib.save(volume.slicer[:, :, 40:52], data / kind / "a.nii.gz")
    labels = nib.load(data / "labels" / "a.nii.gz")
    liver = nib.Nifti1Image((np.asarray(labels.dataobj) == 6).astype(np.uint8), labels.affine)
    nib.save(liver, data / "labels" / "a.nii.gz")
    run = train("out #1", dataset_dir=str(data), label_scheme="liver=1", augment="false")
    assert read_run_metadata(run).trained_organs == ["liver"] and not read_run_metadata(run).phantoms
    assert json.loads((run / "configs" / "train.json").read_text())["augment"] is False


def test_fine_tuning_with_other_organs_reuses_initial_weights(train, phantom_run):
    settings = {"features": [8, 16, 32], "organs": "liver,Left Kidney", "learning_rate": 1e-4}
    settings["network_def#locator_features"] = [8, 16, 32, 64]  # those of `phantom_run`
    tuned, fresh = train("tuned", initial_weights=str(phantom_run), **settings), train("fresh", **settings)
    assert read_run_metadata(tuned).organs == ["liver", "left_kidney"]
    dice = [json.loads((run / "summary.json").read_text())["best_val_dice"] for run in (tuned, fresh)]
    assert dice[0] > 0.6 > 0.3 > dice[1]


def test_bfloat16_loss_matches_float32(phantom_dir):
    # Very narrow, as most processors only emulate bfloat16.
    settings = TINY | {"dataset_dir": str(phantom_dir), "network_def#locator_features": [2, 2]}
    losses = []
    for precision in ("float32", "bfloat16"):
        workflow = create_workflow(
            config_file=get_config_files("unet_tsd", "train"), precision=precision, **settings
        )
        trainer, batch = workflow.trainer, default_collate([workflow.train_dataset[0]])
        outputs, terms = trainer.compute_gradients(trainer.prepare_batch(batch, "cpu"), auxiliary=True)
        assert outputs["organs"].dtype == getattr(torch, precision)
        losses.append(terms["loss"].item())
        assert all(parameter.grad.isfinite().all() for parameter in trainer.network.parameters())
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_float32_checkpoint_loads_in_float16(phantom_dir):
    settings = TINY | {
        "config_file": get_config_files("unet", "train"),
        "dataset_dir": str(phantom_dir),
        "epochs": 2,
    }
    source = create_workflow(precision="float32", seed=1, **settings).trainer
    source.state.history = [{"epoch": 1}]
    target = create_workflow(precision="float16", **settings).trainer
    target.load_checkpoint(source.get_checkpoint())
    assert target.loss_scaler.is_enabled() and (target.state.epoch, target.state.iteration) == (1, 4)
    assert torch.equal(target.network.organ_head.weight, source.network.organ_head.weight)


def test_checkpoint_without_scheduler_state_continues_the_schedule(phantom_dir):
    settings = TINY | {"dataset_dir": str(phantom_dir), "epochs": 5, "learning_rate": 0.01, "rate_decay": 0.5}
    trainer = create_workflow(config_file=get_config_files("unet", "train"), **settings).trainer
    checkpoint = deepcopy(trainer.get_checkpoint()) | {"history": [{"epoch": 1}, {"epoch": 2}]}
    del checkpoint["lr_schedulers"]
    trainer.load_checkpoint(checkpoint)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.0025)
