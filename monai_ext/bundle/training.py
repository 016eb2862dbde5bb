"""A training run from start to end: check the data, acquire the run's directory, and train or resume."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.utils import path_to_sqlite_uri

from monai_ext.bundle.context import BundleContext
from monai_ext.bundle.data import check_cases, find_training_fingerprints
from monai_ext.bundle.fine_tuning import initialize_new_organs, report_changes
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.bundle.snapshot import BundleSnapshot
from monai_ext.datasets.checks import DataCheck
from monai_ext.datasets.discovery import DatasetSplits
from monai_ext.datasets.fingerprints import matches_any_fingerprint
from monai_ext.datasets.loaders import CaseDataset
from monai_ext.datasets.planning import find_multi_component_classes
from monai_ext.datasets.schemes import describe_unselected_labels
from monai_ext.distributed import get_rank, run_on_rank_zero
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.engines.trainer import MultiTaskTrainer
from monai_ext.errors import InputError, describe_error
from monai_ext.handlers.checkpoints import resume_from_checkpoint
from monai_ext.handlers.progress import RunSummaryWriter
from monai_ext.io.channels import CT_CHANNELS
from monai_ext.io.files import get_case_name
from monai_ext.networks.weights import read_metadata
from monai_ext.runs.directory import RunDirectory
from monai_ext.runs.migration import read_run_record
from monai_ext.runs.state import is_finished, is_started
from monai_ext.transforms.roi import parse_grid_size

logger = logging.getLogger(__name__)

MAX_LOGGED_OMISSIONS = 10


def select_grid(device: torch.device | str, run: Any, cpu: list[int], gpu: list[int]) -> list[int]:
    """Select the default grid by device. A started run keeps its own, so it can move between devices.

    Args:
        device: the device to train on.
        run: the `output_dir` setting.
        cpu: the spatial size on a CPU.
        gpu: the spatial size on any other device.
    """
    run_dir = resolve_user_path(run)
    if (
        run_dir
        and is_started(run_dir)
        and (grid := read_run_record(run_dir)["identity"].get("grid")) in (cpu, gpu)
    ):
        return grid
    return cpu if torch.device(device).type == "cpu" else gpu


def get_tracking_uri(output_dir: Any) -> str:
    """Return the URI of the database that `--tracking mlflow` writes to.

    Args:
        output_dir: the directory of `mlruns.db`. None stands for `runs/`, where unnamed runs go.
    """
    return path_to_sqlite_uri(resolve_user_path(output_dir or "runs") / "mlruns.db")


def run_training(
    context: BundleContext,
    trainer: MultiTaskTrainer,
    validator: ScanEvaluator,
    data: DatasetSplits,
    run: RunDirectory,
    bundle_root: str,
    grid: int | Sequence[int],
    close_up: bool = False,
    keep_known_organs: bool = False,
    served_weights: Path | None = None,
    fine_tune: bool = False,
    working_spacing: float | None = None,
    whole_scan: bool | None = None,
    summary_writer: RunSummaryWriter | None = None,
    channels: Sequence[str] = CT_CHANNELS,
    spacing: list[float] | None = None,
) -> Path:
    """Check the data, train or resume, and return the run's directory.

    Args:
        context: the config's `@context`.
        trainer: the `CaseDataset` of its data loader has the training cases.
        validator: the evaluator of the validation cases.
        data: the data set, with its test cases and the problems found so far.
        run: the directory to acquire and write to.
        bundle_root: the bundle whose files are copied into the run.
        grid: the final spatial size, as one side or one per axis. The weights record it.
        close_up: whether training includes the refinement pass's ROIs. The weights record it.
        keep_known_organs: keep predicting the initial weights' organs, even if no case contains them.
        served_weights: the initial weights under MONAI Label, which loads them itself.
        fine_tune: whether the initial weights already segment, so that new organs start as background.
        working_spacing: the preprocessing's voxel spacing in mm. The weights record it.
        whole_scan: whether the ROI is the whole scan. The weights record it.
        summary_writer: the TensorBoard writer to open for the time of training.
        channels: the names of the input's channels. The weights record them.
        spacing: the voxel size in mm, if the samples are patches. The weights record it.
    """
    if get_rank() > 0:
        logging.getLogger("monai_ext").setLevel(logging.WARNING)
    network, state = trainer.network, trainer.state
    dataset: CaseDataset = trainer.data_loader.dataset  # type: ignore[assignment]
    data = replace(
        data,
        training=_complete_items(dataset.data, "training"),
        validation=_complete_items(validator.data_loader.dataset.data, "validation"),
    )
    shape = parse_grid_size(grid, network.spatial_dims)
    bundle = BundleSnapshot(context, Path(bundle_root), data, shape, state.max_epochs, served_weights)
    initial_weights = bundle.initial_weights
    check = _check_all_splits(data, network.metadata.organs)
    initial_fingerprints = (
        find_training_fingerprints(initial_weights) if initial_weights else check.get_fingerprints()
    )
    initial = read_metadata(initial_weights) if initial_weights else None
    if initial and initial.channels != list(channels):
        initial = None  # Its layers are a starting point, but it cannot segment these scans.
    initial_organs = initial.trained_organs if initial else []
    trained_organs = _load_cases(
        dataset, network.metadata.organs, initial_organs if keep_known_organs else []
    )
    multi_component = find_multi_component_classes(
        check.get_statistics("training"), trained_organs, initial.multi_component if initial else ()
    )

    def prepare_network() -> None:
        if fine_tune and initial_weights and state.epoch == 0:
            initialize_new_organs(network, [organ for organ in trained_organs if organ not in initial_organs])
        record_training()

    def record_training() -> None:
        network.record_training(
            trained_organs,
            shape,
            data.synthetic,
            close_up,
            working_spacing,
            whole_scan,
            channels,
            spacing,
            multi_component,
        )

    run.acquire(bundle.get_identity(), check.get_digests("training", "validation"))
    run.training_fingerprints = np.concatenate([initial_fingerprints, check.get_fingerprints("training")])
    run.validation_fingerprints = check.get_fingerprints("validation")
    with _release_on_exit(run):
        if run_on_rank_zero(lambda: is_finished(run.path)):
            logger.info("This run has already finished.")
        else:
            run_on_rank_zero(lambda: bundle.write(run.path, trained_organs))
            logger.info(
                f"{'Fine-tuning' if fine_tune else 'Training'} on {len(data.training)} cases, validating on "
                f"{len(data.validation)}; {state.max_epochs} epochs, "
                f"learning rate {trainer.optimizer.defaults['lr']:g}, "
                f"grid {shape}, {state.device}, {str(trainer.dtype).removeprefix('torch.')}.\n"
                f"If interrupted, repeat the command with --output_dir {shlex.quote(str(run.path))}"
            )
            resume_from_checkpoint(trainer, run)
            # Added after the config's handlers, which may load other weights.
            trainer.add_event_handler(Events.STARTED, prepare_network)
            # A stock optimizer's weight decay would shrink the biases that suppress the untrained organs.
            trainer.add_event_handler(Events.EPOCH_COMPLETED, record_training)
            with summary_writer.open(first_epoch=state.epoch + 1) if summary_writer else nullcontext():
                trainer.run()
            if initial_weights and initial and get_rank() == 0:
                held_out = [
                    case.item
                    for case in check.cases
                    if case.item["split"] == "validation"
                    and not matches_any_fingerprint(case.fingerprint, initial_fingerprints)
                ]
                report_changes(initial_weights, run, held_out, state.device)
    if data.synthetic:
        logger.info(
            "These weights come from phantoms and are marked so. For real CT, train with --dataset_dir."
        )
    logger.info(
        f"To use it:\npython -m monai_ext segment SCAN MASK.nii.gz --bundle {shlex.quote(str(run.path))}"
    )
    return run.path


def _complete_items(items: Sequence[dict], split: str) -> list[dict]:
    """Add "name" and "split", which the items of a list in the config may lack."""
    return [{"name": get_case_name(item["image"]), **item, "split": split} for item in items]


def _check_all_splits(data: DatasetSplits, organs: list[str]) -> DataCheck:
    """Check every case, including the test cases, and log the labels that are not trained."""
    items = [*data.training, *data.validation]
    # Lists that replace the data set's own splits may contain some of its test cases.
    names = {item["name"] for item in items}
    items += [item for item in data.test if item["name"] not in names]
    logger.info(f"Checking {len(items)} cases.")
    check = check_cases(items, organs, data)
    if not data.training:
        raise InputError("There are no training cases. Check --dataset_dir and its split.")
    omissions = describe_unselected_labels(items, organs) + data.skipped
    for line in omissions[:MAX_LOGGED_OMISSIONS]:
        logger.info(f"Left out: {line}")
    if len(omissions) > MAX_LOGGED_OMISSIONS:
        logger.info(f"`python -m monai_ext check` lists all {len(omissions)} that are left out.")
    return check


def _load_cases(dataset: CaseDataset, organs: list[str], kept_organs: Sequence[str]) -> list[str]:
    """Load the training cases, and return the `organs` that they contain or that are in `kept_organs`."""
    if problems := dataset.load():
        raise InputError("\n".join(problems))
    presence = zip(organs, dataset.get_organ_presence(), strict=True)
    trained_organs = [organ for organ, is_present in presence if is_present or organ in kept_organs]
    if not trained_organs:
        raise InputError(
            f"No training label contains any of {', '.join(organs)}. Check the labels and --organs."
        )
    if untrained := [organ for organ in organs if organ not in trained_organs]:
        logger.info(
            f"Not annotated in the training cases, so neither learnt nor predicted: {', '.join(untrained)}."
        )
    if dropped := [organ for organ in kept_organs if organ not in organs]:
        logger.info(f"Known to the initial weights, but not among --organs: {', '.join(dropped)}.")
    return trained_organs


@contextmanager
def _release_on_exit(run: RunDirectory) -> Iterator[None]:
    """Release the run's directory on exit. After Ctrl-C or a disk error, say how to resume."""
    advice = f"To resume, repeat the command with --output_dir {shlex.quote(str(run.path))}"
    try:
        yield
    except KeyboardInterrupt as interruption:
        interruption.add_note(advice)
        raise
    except OSError as error:
        raise InputError(f"Training stopped: {describe_error(error)}\n{advice}") from error
    finally:
        run.release()
