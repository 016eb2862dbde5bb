"""The settings of a running config: their validation, their defaults, and the paths among them."""

import inspect
import json
import re
from copy import deepcopy
from pathlib import Path
from pydoc import locate
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from monai_ext import BUNDLES_DIR
from monai_ext.bundle.context import BundleContext, read_base_config
from monai_ext.errors import InputError, find_closest_name
from monai_ext.organs import normalize_organ_name

# The ids that MONAI and MONAI Label add to a config.
EXTERNAL_IDS = {
    "_meta_",
    "run_name",
    "experiment_name",
    "tracking_uri",
    "save_execute_config",
    "is_not_rank0",
}
POSITIVE_INTEGERS = (
    "epochs",
    "batch_size",
    "repeats",
    "slices",
    "val_interval",
    "auxiliary_interval",
    "locator_interval",
)
NON_NEGATIVE_NUMBERS = (
    "seed",
    "split_seed",
    "num_workers",
    "learning_rate",
    "weight_decay",
    "working_spacing",
)
# Booleans whose defaults are references or expressions.
BOOLEANS = ("close_up", "fine_tune")
# Dictionaries whose keys are the user's choice.
OPEN_DICTIONARIES = ("key_metric", "additional_metrics", "head_weights")
# Arguments of torch's DataLoader that conflict with its batch sampler, and the settings that replace them.
REPLACED_ARGUMENTS = {
    "train#dataloader#batch_size": "batch_size",
    "train#dataloader#shuffle": "seed",
    "train#dataloader#sampler": "train#sampler",
    "train#dataloader#drop_last": "train#sampler",
}


def resolve_user_path(value: Any) -> Any:
    """Convert a path setting to an absolute `Path`. Fire turns 2024 into a number, and MONAI `#` into `::`.

    Args:
        value: the setting's value. None is returned as None.
    """
    if value is None:
        return None
    path = Path(str(value).replace("::", "#")).expanduser()
    # A link to a file keeps its own name, which gives the case's name and the format.
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def check_settings(context: BundleContext, config_name: str) -> None:
    """Reject unknown settings and invalid values, which MONAI accepts, and parse text such as "false".

    Args:
        context: the config's `@context`.
        config_name: "train", "evaluate" or "inference": the file that defines the valid settings.
    """
    if (workflow := context.workflow) is None:
        return
    config, base_config = workflow.parser.get(), read_base_config(workflow, config_name)
    referenced_ids = set(re.findall(r"@([\w#]+)", json.dumps(config, default=str).replace("::", "#")))
    allowed_ids = {id_.partition("#")[0] for id_ in referenced_ids} | _read_shared_ids(workflow, config_name)
    for key in sorted(config.keys() - base_config.keys() - allowed_ids - EXTERNAL_IDS):
        raise InputError(f"Unknown setting '{key}'. Did you mean '{find_closest_name(key, base_config)}'?")
    _check_arguments(config, base_config, referenced_ids)
    parsed = {
        key: _parse_value(key, config[key], default)
        for key, default in base_config.items()
        if key not in EXTERNAL_IDS
    }
    workflow.parser.update({key: value for key, value in parsed.items() if value is not config[key]})


def _read_shared_ids(workflow: ConfigWorkflow, config_name: str) -> set[str]:
    """Return the ids of paper.json, which overlays any config, and of train.json, which evaluate.json may."""
    names = ["paper", "train"] if config_name == "evaluate" else ["paper"]
    paths = [workflow.config_root_path / f"{name}.json" for name in names]
    return {key for path in paths if path.is_file() for key in ConfigParser.load_config_file(path)}


def _check_arguments(node: Any, base_node: Any, referenced_ids: set[str], prefix: str = "") -> None:
    """Reject a nested override that nothing would use, such as `train#trainer#max_epoch`."""
    if not isinstance(node, dict) or not isinstance(base_node, dict):
        return
    for key in node.keys() - base_node.keys() if prefix else ():
        id_, valid_keys = f"{prefix}{key}", set(base_node)
        if id_ in REPLACED_ARGUMENTS and "batch_sampler" in node:
            raise InputError(
                f"'{id_}' cannot be set, since a sampler forms the batches. Set '{REPLACED_ARGUMENTS[id_]}'."
            )
        if "_target_" in node:
            target = locate(node["_target_"])
            if node["_target_"] != base_node.get("_target_") or not callable(target) or key.startswith("_"):
                continue
            valid_keys |= set(inspect.signature(target).parameters)
        if key not in valid_keys and id_ not in referenced_ids:
            raise InputError(
                f"Unknown setting '{id_}'. Did you mean '{prefix}{find_closest_name(key, valid_keys)}'?"
            )
    for key in (node.keys() & base_node.keys()).difference(OPEN_DICTIONARIES):
        # `fine_tuning` may set whatever `defaults` has.
        base_child = base_node[key] or base_node.get("defaults") if key == "fine_tuning" else base_node[key]
        _check_arguments(node[key], base_child, referenced_ids, f"{prefix}{key}#")


def _parse_value(key: str, value: Any, default: Any) -> Any:
    """Return `value` as the type that setting `key` takes, or raise an `InputError`."""
    if isinstance(value, str) and value.startswith(("$", "@")):
        return value
    if (isinstance(default, bool) or key in BOOLEANS) and not isinstance(value, bool):
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise InputError(f"{key} must be true or false, not {value!r}.")
        return str(value).lower() in ("true", "1")
    if isinstance(value, str) and value.lower() in ("null", "none"):
        return [] if isinstance(default, list) else None
    if key in ("organs", "heads"):
        names = list(
            map(normalize_organ_name, value.strip("[]").split(",") if isinstance(value, str) else value)
        )
        if len(set(names)) < len(names) or (key == "organs" and not 0 < len(names) < 256):
            raise InputError(f"{key} must list each name once, not {value}.")
        return value if names == value else names
    if key in POSITIVE_INTEGERS and not (type(value) is int and value > 0):
        raise InputError(f"{key} must be an integer above 0, not {value!r}.")
    is_non_negative = key in NON_NEGATIVE_NUMBERS or key.endswith(("_weight", "_factor"))
    if is_non_negative and not (type(value) in (int, float) and value >= 0):
        raise InputError(f"{key} must be a number, 0 or more, not {value!r}.")
    return value


def apply_default_overlays(context: BundleContext) -> None:
    """Adapt a training config's defaults to the kind of run.

    `defaults` takes the values of phantoms.json if `on_phantoms` is true, and of fine_tune.json and then
    `fine_tuning` if `fine_tune` is. A setting that the user has set no longer refers to `defaults`, so it
    keeps its value. An `LrScheduleHandler` that an overlay appends replaces the default one.

    Args:
        context: the config's `@context`.
    """
    if (workflow := context.workflow) is None or "defaults" not in workflow.parser:
        return
    parser = workflow.parser
    # A workflow is initialized again after each change of a property, so this starts from the original.
    defaults = deepcopy(parser.globals.setdefault("monai_ext_defaults", parser["defaults"]))
    if parser.get_parsed_content("on_phantoms"):
        defaults |= _read_overlay_defaults(workflow, "phantoms.json")
    # Evaluating `fine_tune` builds `network_def`, and a backbone keeps that random initialization.
    torch.manual_seed(parser.get_parsed_content("seed"))
    if parser.get_parsed_content("fine_tune"):
        defaults |= _read_overlay_defaults(workflow, "fine_tune.json") | parser["fine_tuning"]
    handlers = parser["train#handlers"]
    schedules = [
        handler
        for handler in handlers
        if isinstance(handler, dict) and str(handler.get("_target_")).endswith("LrScheduleHandler")
    ]
    replaces_schedule = len(schedules) > 1 and schedules[0].get("lr_scheduler") == "@lr_scheduler"
    if replaces_schedule:
        handlers.remove(schedules[0])
    # Under Slicer's empty run id this runs again while MONAI resolves the config, which a reset would break.
    if replaces_schedule or defaults != parser["defaults"]:
        parser["defaults"] = defaults
        parser.parse(reset=True)


def _read_overlay_defaults(workflow: ConfigWorkflow, file_name: str) -> dict[str, Any]:
    """Read an overlay beside the running config or else, for a config on its own, in the shipped bundle."""
    path = workflow.config_root_path / file_name
    if not path.is_file():
        path = BUNDLES_DIR / workflow.parser["run_folder#name"] / "configs" / file_name
    return ConfigParser.load_config_file(path)["+defaults"]
