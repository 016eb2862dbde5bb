"""Training that MONAI Label starts: fine-tuning the served weights, and replacing them."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv

from monai_ext.bundle.context import BundleContext
from monai_ext.bundle.fine_tuning import INITIAL_MASK, compare_weights, format_changes
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.bundle.training import run_training
from monai_ext.distributed import run_on_rank_zero
from monai_ext.errors import InputError
from monai_ext.io.safe_write import OverwriteGuard, write_atomically
from monai_ext.networks.weights import read_metadata
from monai_ext.runs.migration import read_config

logger = logging.getLogger(__name__)

LABEL_OVERLAY = "label_fine_tune.json"
# The number of cases on which new weights are checked before they are served. Validation cases come first.
MAX_CHECKED_CASES = 3
# A bundle that was copied from a run may still refer to that run's data.
DATA_SETTINGS = ("dataset_dir", "label_scheme", "split_file", "output_dir")


def adapt_to_label(context: BundleContext) -> None:
    """Make the running training config fine-tune on MONAI Label's cases, if MONAI Label started it.

    Args:
        context: the config's `@context`.
    """
    # Slicer's empty run id makes MONAI evaluate `initialize` again, when the cases are no longer a list.
    if not (context.workflow and context.is_label and context.has_case_list):
        return
    parser = context.workflow.parser
    bundle_dir = resolve_user_path(parser["bundle_root"])
    parser.update(dict.fromkeys(DATA_SETTINGS) | {"on_phantoms": False, "given_boxes": False})
    parser["run_folder#parent"] = bundle_dir / "runs"
    parser["training#_target_"] = "monai_ext.label.train_and_serve"
    if weights_path := _resolve_served_weights(parser):
        _apply_fine_tuning(parser, bundle_dir, weights_path)
    for split, weights in (("train", weights_path), ("validate", None)):
        dataset = parser[f"{split}#dataset"]
        arguments = {"organs": "@organs", "weights": weights, "device": "@device"}
        if isinstance(dataset["data"], list):
            dataset["data"] = {
                "_target_": "monai_ext.label.load_label_cases",
                "cases": dataset["data"],
                **arguments,
            }
        dataset["transform"] = {
            "_target_": "monai_ext.label.insert_partial_label_transforms",
            "preprocessing": dataset["transform"],
            **arguments,
        }
    parser.parse(reset=True)


def train_and_serve(bundle_root: str, **kwargs: Any) -> Path:
    """Train in a new run directory, and copy the resulting weights into the served bundle.

    Args:
        bundle_root: the bundle that MONAI Label serves.
        kwargs: the other arguments of the config's `training` component.
    """
    bundle_dir = resolve_user_path(bundle_root)
    run_dir = run_training(bundle_root=str(bundle_dir), **kwargs)
    if previous_weights := kwargs.get("served_weights"):
        trainer, validator = kwargs["trainer"], kwargs["validator"]
        items = [*validator.data_loader.dataset.data, *trainer.data_loader.dataset.data]
        run_on_rank_zero(lambda: _check_for_collapse(previous_weights, run_dir, items, trainer.state.device))
    run_on_rank_zero(lambda: _install_weights(run_dir, bundle_dir))
    return run_dir


def _resolve_served_weights(parser: ConfigParser) -> Path | None:
    """Return the weights in the `CheckpointLoader` that MONAI Label adds, or remove it if they are blank."""
    handlers = parser["train#handlers"]
    for loader in [handler for handler in handlers if handler.get("_target_") == "CheckpointLoader"]:
        loader["load_path"] = weights_path = resolve_user_path(loader["load_path"])
        if read_metadata(weights_path).trained_organs:
            return weights_path
        handlers.remove(loader)
    return None


def _apply_fine_tuning(parser: ConfigParser, bundle_dir: Path, weights_path: Path) -> None:
    metadata = read_metadata(weights_path)
    parser.update({"grid": metadata.grid, "close_up": metadata.close_up, "initial_weights": None})
    parser["training"] |= {"served_weights": weights_path, "keep_known_organs": True}
    for key, value in read_config(bundle_dir / "configs" / LABEL_OVERLAY).items():
        merge_kv(parser, key, value)


def _check_for_collapse(
    previous_weights: Path, run_dir: Path, items: list[dict], device: torch.device
) -> None:
    """Raise `InputError` if the run's weights lost an organ, unless an annotator deleted it on purpose."""
    new_weights = run_dir / "models" / "model.pt"
    organs = read_metadata(new_weights).organs
    deleted = {organs[label_id - 1] for item in items for label_id in item.get("deleted_ids", [])}
    changes = compare_weights(previous_weights, new_weights, items[:MAX_CHECKED_CASES], device)
    collapsed = [
        change
        for change in changes
        if change.collapsed and not (change.organ in deleted and change.reference == INITIAL_MASK)
    ]
    if collapsed:
        raise InputError(
            "The new weights have lost organs, so the previous weights are still served:\n"
            f"{format_changes(collapsed)}\n"
            f"Check the labels, or lower the learning_rate in {LABEL_OVERLAY}. The run is kept in {run_dir}"
        )


def _install_weights(run_dir: Path, bundle_dir: Path) -> None:
    """Back up the served weights, and replace them and their descriptions with the run's."""
    served_path = bundle_dir / "models" / "model.pt"
    if served_path.exists():
        # MONAI Label defaults to the shortest file name, so the backup is served only on request.
        backup_path = served_path.with_name(f"model_before_{run_dir.name}.pt")
        with write_atomically(backup_path) as temporary_path:
            shutil.copyfile(served_path, temporary_path)
        logger.info(f"The previous weights are kept as {backup_path}")
    with write_atomically(served_path) as temporary_path:
        shutil.copyfile(run_dir / "models" / "model.pt", temporary_path)
    guard, names = OverwriteGuard(bundle_dir), ("configs/metadata.json", "docs/README.md")
    guard.back_up(bundle_dir / name for name in names)
    for name in names:
        with guard.writing(bundle_dir / name) as temporary_path:
            shutil.copyfile(run_dir / name, temporary_path)
    logger.info("MONAI Label's next request uses the new weights.")
