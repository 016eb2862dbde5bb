"""MONAI's own handlers and metrics, attached by an overlay as in any bundle."""

import json
import logging

import pytest
from ignite.engine import Events
from monai.bundle import create_workflow
from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.errors import plain_input_errors
from monai_ext.io.tables import read_csv
from tests.runs import TINY, get_config_files, run_config

pytestmark = pytest.mark.slow

GET_LOSS = "$monai.handlers.from_engine(['loss'], first=True)"
GET_MASKS = "$monai.handlers.from_engine(['pred', 'label'])"
MEAN_DICE = {"_target_": "MeanDice", "include_background": False, "output_transform": GET_MASKS}
STEP_LR = {
    "_target_": "torch.optim.lr_scheduler.StepLR",
    "optimizer": "@optimizer",
    "step_size": 1,
    "gamma": 0.5,
}


@pytest.fixture
def build_workflow(phantom_dir, tmp_path):
    """Return a function that initializes a workflow of four iterations per epoch, with an overlay."""

    def build(overlay, **settings):
        (tmp_path / "overlay.json").write_text(json.dumps(overlay))
        defaults = TINY | {"dataset_dir": str(phantom_dir), "output_dir": str(tmp_path / "run")}
        defaults |= {"network_def#locator_features": [2, 2], "augment": False, "given_boxes": True}
        config_files = [*get_config_files("unet_tsol", "train"), str(tmp_path / "overlay.json")]
        with plain_input_errors():
            return create_workflow(config_file=config_files, **defaults | settings)

    return build


def record_learning_rates(trainer):
    rates = []
    trainer.on(IterationEvents.BACKWARD_COMPLETED)(
        lambda: rates.append(trainer.optimizer.param_groups[0]["lr"])
    )
    return rates


def test_engines_fire_iteration_events_with_monai_keys(build_workflow):
    workflow = build_workflow({})
    trainer, evaluator = workflow.trainer, workflow.evaluator
    assert isinstance(trainer, SupervisedTrainer) and isinstance(evaluator, SupervisedEvaluator)
    calls = {trainer: [], evaluator: []}

    def record(engine, event):
        output = engine.state.output
        item = output[0] if isinstance(output, list) else output
        shapes = {key: item[key].dim() for key in ("image", "label", "pred", "loss") if key in item}
        calls[engine].append((event.name, shapes))

    for engine in calls:
        for event in IterationEvents:
            engine.add_event_handler(event, record, event)
    workflow.run()
    batched, decollated = ({"image": dim, "label": dim, "pred": dim} for dim in (5, 4))
    assert calls[trainer] == 4 * [
        ("FORWARD_COMPLETED", batched),
        ("LOSS_COMPLETED", batched | {"loss": 0}),
        ("BACKWARD_COMPLETED", batched | {"loss": 0}),
        ("MODEL_COMPLETED", decollated | {"loss": 0}),
    ]
    assert calls[evaluator] == [("FORWARD_COMPLETED", batched), ("MODEL_COMPLETED", decollated)]


def test_stats_and_tensorboard_handlers_log_each_iteration(build_workflow, tmp_path):
    handlers = [
        {"_target_": "StatsHandler", "name": "stats", "tag_name": "train_loss", "output_transform": GET_LOSS},
        {
            "_target_": "TensorBoardStatsHandler",
            "log_dir": str(tmp_path / "tb"),
            "output_transform": GET_LOSS,
        },
    ]
    workflow = build_workflow({"+train#handlers": handlers})
    log_handler = logging.FileHandler(tmp_path / "stats.log")
    logging.getLogger("stats").addHandler(log_handler)
    workflow.run()
    logging.getLogger("stats").removeHandler(log_handler)
    log_handler.close()

    losses = [event.value for event in EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("Loss")]
    (row,) = read_csv(tmp_path / "run/history.csv")
    assert len(losses) == 4 and sum(losses) / 4 == pytest.approx(float(row["loss"]), rel=1e-4)
    assert f"Epoch: 1/1, Iter: 4/4 -- train_loss: {losses[-1]:.4f}" in (tmp_path / "stats.log").read_text()


@pytest.mark.parametrize("output_dir", ["named_run", None])
def test_mlflow_tracking_logs_training_and_validation(build_workflow, output_dir, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    workflow = build_workflow({"output_dir": output_dir}, tracking="mlflow", output_dir=output_dir)
    (run_dir,) = workflow.run()

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / (output_dir or 'runs') / 'mlruns.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    (row,) = read_csv(run_dir / "history.csv")
    assert run.info.status == "FINISHED"
    assert len(client.get_metric_history(run.info.run_id, "train_loss")) == 4
    for name in ("loss", "val_mean_dice"):
        assert run.data.metrics[name] == pytest.approx(float(row[name]), abs=1e-5)
    assert "MLFlowHandler" not in (run_dir / "configs/train.json").read_text()


def test_added_validation_handler_is_recorded_in_history(build_workflow, tmp_path):
    handler = {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 2}
    build_workflow({"+train#handlers": [handler]}, epochs=3).run()
    assert [bool(row["val_mean_dice"]) for row in read_csv(tmp_path / "run/history.csv")] == [
        False,
        True,
        True,
    ]


def test_added_lr_schedule_replaces_the_default_and_resumes(build_workflow):
    overlay = {
        "lr_scheduler": STEP_LR,
        "+train#handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"}],
    }
    settings = {"epochs": 3, "learning_rate": 0.01, "validate#dataset#data": []}
    interrupted = build_workflow(overlay, **settings)
    rates = record_learning_rates(interrupted.trainer)

    @interrupted.trainer.on(Events.EPOCH_STARTED(once=2))
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted.run()
    resumed = build_workflow(overlay, **settings)
    resumed_rates = record_learning_rates(resumed.trainer)
    resumed.run()
    assert rates + resumed_rates == pytest.approx([0.01] * 4 + [0.005] * 4 + [0.0025] * 4)


def test_early_stop_on_validation_finishes_the_run(build_workflow, tmp_path):
    overlay = {
        "early_stop": {
            "_target_": "EarlyStopHandler",
            "patience": 1,
            "min_delta": 1.0,
            "score_function": "$lambda engine: engine.state.metrics['val_mean_dice']",
        },
        "+validate#handlers": ["@early_stop"],
        "+initialize": ["$@early_stop.set_trainer(@train#trainer)"],
    }
    build_workflow(overlay, epochs=9, val_interval=1).run()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["finished"], summary["kept_epoch"]) == (True, 2)
    assert not (tmp_path / "run/checkpoint.pt").exists()


def test_termination_within_an_epoch_still_validates_and_saves(build_workflow, tmp_path):
    workflow = build_workflow({}, epochs=9)
    workflow.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=6), workflow.trainer.terminate)
    workflow.run()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["kept_epoch"] == 2 and summary["val_dice"] is not None


def test_mean_dice_serves_as_key_metric_of_both_engines(build_workflow, tmp_path):
    overlay = {
        "validate#key_metric": {"stock_dice": MEAN_DICE | {"num_classes": 15}},
        "train#postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
        "train#key_metric": {"train_dice": MEAN_DICE | {"num_classes": 15}},
    }
    workflow = build_workflow(overlay, epochs=2, val_interval=1, keep="best")
    workflow.run()
    history = read_csv(tmp_path / "run/history.csv")
    assert all(0 <= float(row["train_dice"]) <= 1 for row in history)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["kept_epoch"] == workflow.evaluator.state.best_metric_epoch
    assert float(history[-1]["stock_dice"]) == pytest.approx(
        workflow.evaluator.state.metrics["stock_dice"], abs=1e-5
    )


@pytest.mark.parametrize("one_hot", [False, True])
def test_mean_dice_agrees_with_evaluation_scores(one_hot, phantom_run, tmp_path):
    overlay = {
        "validate#additional_metrics": {"stock_dice": MEAN_DICE | ({} if one_hot else {"num_classes": 15})}
    }
    if one_hot:
        transform = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "to_onehot": 15}
        overlay["+validate#postprocessing#transforms"] = [transform]
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    workflow = run_config(
        phantom_run, "evaluate", str(tmp_path / "overlay"), output_dir=str(tmp_path / "eval")
    )
    dice = [float(row["dice"]) for row in read_csv(tmp_path / "eval/scores.csv")]
    assert max(dice) > 0.8
    assert workflow.evaluator.state.metrics["stock_dice"] == pytest.approx(sum(dice) / len(dice), abs=1e-4)
