"""The labeled cases and the organs that a config trains or evaluates on."""

import atexit
import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser
from torch.nn import Module

from monai_ext.bundle.context import BundleContext, read_base_config
from monai_ext.bundle.networks import find_weights_file
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.datasets.checks import DataCheck, check_data
from monai_ext.datasets.discovery import DatasetSplits, load_dataset
from monai_ext.datasets.fingerprints import matches_any_fingerprint
from monai_ext.datasets.phantoms import write_phantoms
from monai_ext.datasets.planning import find_task_classes, get_channels
from monai_ext.datasets.schemes import find_additional_organs
from monai_ext.datasets.splits import SPLITS, read_split_file
from monai_ext.errors import InputError, select_option
from monai_ext.io.json_file import read_json_object
from monai_ext.networks.ensemble import get_weights_paths
from monai_ext.networks.weights import read_metadata, read_training_fingerprints

logger = logging.getLogger(__name__)

type Item = dict[str, Any]


def needs_phantoms(context: BundleContext, dataset_dir: Any) -> bool:
    """Tell whether a config was given no data, either as `dataset_dir` or as a list of cases.

    Args:
        context: the config's `@context`.
        dataset_dir: that setting's value.
    """
    return dataset_dir is None and not context.has_case_list


def load_labeled_data(
    dataset_dir: Any,
    organs: Sequence[str],
    on_phantoms: bool,
    label_scheme: Any = None,
    split_seed: int = 0,
    split_file: Any = None,
    split_unions: bool = True,
) -> DatasetSplits:
    """Load the data set in `dataset_dir`, or generate phantoms. With neither, all splits are empty.

    Args:
        dataset_dir: a directory in any layout of docs/datasets.md, or None.
        organs: the model's organs, in the order of their label ids from 1.
        on_phantoms: generate phantoms instead of loading a data set.
        label_scheme: maps the label ids to organs, if the data set does not.
        split_seed: the seed of the split, if the data set has none.
        split_file: a JSON file that lists the cases of each split.
        split_unions: divide a label such as "kidney" between the left and right organ, if `organs` has those.
    """
    if on_phantoms:
        logger.info("No --dataset_dir was given, so this runs on generated phantoms, not on real CT.")
        directory = tempfile.mkdtemp(prefix="phantoms_")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        return load_dataset(write_phantoms(directory), organs)
    if dataset_dir is None:
        return DatasetSplits([], [], [], layout="lists")
    return load_dataset(
        resolve_user_path(dataset_dir),
        organs,
        label_scheme,
        split_seed,
        resolve_user_path(split_file),
        split_unions,
    )


def add_organs(context: BundleContext) -> None:
    """Extend a training config's `organs` by those of its initial weights, and those that its data names.

    For a task other than abdominal CT, the data's labels replace the bundle's organs.

    Args:
        context: the config's `@context`.
    """
    if (workflow := context.workflow) is None or not workflow.parser.get("add_organs") or context.is_label:
        return
    parser = workflow.parser
    if parser["organs"] != read_base_config(workflow, "train")["organs"]:
        parser["add_organs"] = False  # So that the run's stored config keeps the user's list too.
        return
    organs = base_organs = list(parser.get_parsed_content("organs"))
    if task_classes := find_config_task_classes(parser):
        organs = task_classes
        logger.info(f"The classes are the dataset's labels: {', '.join(organs)}.")
    else:
        if weights := find_weights_file(parser.get_parsed_content("initial_weights")):
            organs = list(dict.fromkeys([*organs, *read_metadata(weights).trained_organs]))
        if parser["dataset_dir"] is not None:
            items = _list_items(parser.get_parsed_content("data"))
            organs = organs + find_additional_organs(items, organs, parser["adapt_to_data"])
        if organs != base_organs:
            logger.info(f"Added to the bundle's organs: {', '.join(organs[len(base_organs) :])}.")
    if organs != base_organs:
        parser["organs"] = organs
        parser.parse(reset=True)


def find_config_task_classes(parser: ConfigParser) -> list[str]:
    """Return the classes of a training config whose data is not abdominal CT, and none for any other.

    Initial weights for the data's channels keep their classes, and abdominal ones also their pipeline.
    """
    if parser["dataset_dir"] is None or not parser["adapt_to_data"]:
        return []
    items = _list_items(parser.get_parsed_content("data"))
    classes = find_task_classes(items)
    if classes and (weights := find_weights_file(parser.get_parsed_content("initial_weights"))):
        metadata = read_metadata(weights)
        if metadata.channels == get_channels(items):
            return list(dict.fromkeys([*metadata.trained_organs, *classes])) if metadata.spacing else []
    return classes


def check_cases(items: Sequence[Item], organs: Sequence[str], data: DatasetSplits) -> DataCheck:
    """Read `items`, log the warnings, and raise one error that lists their problems and those of `data`."""
    check = check_data(items, list(organs), data.errors)
    check.raise_on_errors()
    for warning in check.warnings:
        logger.warning(f"Warning: {warning}")
    return check


def select_evaluation_cases(
    data: DatasetSplits, split: str, trained_split: str, weights: Any = None, network: Module | None = None
) -> list[Item]:
    """Return the checked cases of `split`. Test cases exclude every scan that the weights were trained on.

    Args:
        data: the result of `load_labeled_data`.
        split: "test", "validation", "training" or "all".
        trained_split: the path of the run's `split.json`, which applies if `data` is the run's own data.
        weights: the path of the weights file. By default, that of the run which has `trained_split`.
        network: the result of `load_trained_network`. An ensemble's members replace `weights`.
    """
    split_path = resolve_user_path(trained_split)
    weights_path = resolve_user_path(weights) or split_path.parent / "models" / "model.pt"
    weights_paths = get_weights_paths(network, weights_path)
    items = _apply_saved_split(_list_items(data), read_split_file(split_path) if split_path.is_file() else {})
    by_split = {name: [item for item in items if item["split"] == name] for name in SPLITS}
    cases = select_option("split", split, by_split | {"all": items})
    if not cases and not data.errors:
        raise InputError(f"The data set has no {split} cases. Choose --split validation, training or all.")
    if not weights_paths[0].is_file():  # MONAI also builds configs only to inspect them.
        return cases
    organs = dict.fromkeys(organ for path in weights_paths for organ in read_metadata(path).organs)
    check = check_cases(cases, list(organs), data)
    if split != "test":
        return cases

    candidates = [item for item in items if item["split"]]
    fingerprints = np.concatenate([find_training_fingerprints(path, candidates) for path in weights_paths])
    trained_names = [
        case.item["name"] for case in check.cases if matches_any_fingerprint(case.fingerprint, fingerprints)
    ]
    held_out = [item for item in cases if item["name"] not in trained_names]
    if not held_out:
        model = (
            f"{weights_paths[0]}:" if len(weights_paths) == 1 else "The ensemble, in one member or another,"
        )
        raise InputError(f"{model} was trained on every test case. Give scans that it has not seen.")
    if trained_names:
        logger.warning(f"Not scored, since these weights were trained on them: {', '.join(trained_names)}.")
    return held_out


def _list_items(data: DatasetSplits) -> list[Item]:
    return [*data.training, *data.validation, *data.test]


def _apply_saved_split(items: list[Item], saved_split: dict[str, str]) -> list[Item]:
    """Apply a run's split if most names match, whatever was added or removed. New cases are in no split."""
    names = {item["name"] for item in items}
    if 2 * len(names & saved_split.keys()) <= min(len(names), len(saved_split)):
        return items
    if missing := [name for name, split in saved_split.items() if split == "test" and name not in names]:
        logger.warning(f"These test cases of the run are no longer in the data set: {', '.join(missing)}.")
    return [item | {"split": saved_split.get(item["name"])} for item in items]


def find_training_fingerprints(weights: Path, candidates: Sequence[Item] = ()) -> np.ndarray:
    """Return the fingerprints of the scans that `weights` were trained on.

    If the file records none, they are computed from the training scans of its run.

    Args:
        weights: a weights file.
        candidates: items among which to find those scans by name, if the run's data has moved.
    """
    fingerprints, run_dir = read_training_fingerprints(weights), weights.parent.parent
    if not len(fingerprints) and (run_dir / "split.json").is_file():
        config = read_json_object(run_dir / "configs" / "train.json")
        saved_split = read_split_file(run_dir / "split.json")
        with suppress(InputError):  # The data, and below the initial weights, may no longer exist.
            data = load_dataset(str(config["dataset_dir"]), config["organs"], config["label_scheme"])
            candidates = _list_items(data)
        trained_items = [item for item in candidates if saved_split.get(item["name"]) == "training"]
        fingerprints = check_data(trained_items, config["organs"]).get_fingerprints(*SPLITS)
        with suppress(InputError):
            if initial_weights := find_weights_file(config["initial_weights"]):
                fingerprints = np.concatenate([fingerprints, find_training_fingerprints(initial_weights)])
    if not len(fingerprints):
        logger.warning(f"{weights} does not record its training scans. Keep them out of your test cases.")
    return fingerprints
