"""Adapting a training config to a task other than abdominal CT."""

import logging
from typing import Any

import numpy as np
from monai.bundle import ConfigParser

from monai_ext.bundle.context import BundleContext, read_base_config
from monai_ext.bundle.data import find_config_task_classes
from monai_ext.bundle.networks import find_weights_file
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.datasets.checks import check_data
from monai_ext.datasets.planning import get_channels, plan_grid, plan_spacing, plan_window
from monai_ext.errors import InputError
from monai_ext.networks.weights import read_metadata
from monai_ext.runs.migration import read_run_record
from monai_ext.runs.state import is_started
from monai_ext.transforms.roi import parse_grid_size

logger = logging.getLogger(__name__)

PLANNED_SETTINGS = ("window", "grid", "spacing", "working_spacing")


def plan_task(context: BundleContext) -> None:
    """Switch a training config to patches, unless its data is abdominal CT and `spacing` is null.

    Each of `PLANNED_SETTINGS` that the user has not set comes from initial weights of the same kind, or else
    from the training cases. A run's own config already has the values.

    Args:
        context: the config's `@context`.
    """
    if (workflow := context.workflow) is None or workflow.parser["dataset_dir"] is None:
        return
    parser, base_config = workflow.parser, read_base_config(workflow, "train")
    if not (cases := parser.get_parsed_content("data").training):
        return
    channels = get_channels(cases)
    if base_config["spacing"] is None and (parser["spacing"] is not None or find_config_task_classes(parser)):
        specified = {
            key: parser.get_parsed_content(key)
            for key in PLANNED_SETTINGS
            if str(parser[key]).replace("::", "#") != str(base_config[key])
        }
        plan = _plan_settings(parser, _read_initial_plan(parser, channels) | specified)
        logger.info(f"Planned for {', '.join(channels)}: {', '.join(f'{k} {v}' for k, v in plan.items())}.")
        parser.update(plan | {"channels": channels, "whole_scan": True, "close_up": False})
        parser.parse(reset=True)
    if channels != parser["channels"]:
        raise InputError(
            f"The dataset's channels are {', '.join(channels)}, but the config's are "
            f"{', '.join(parser['channels'])}. Train a catalog bundle, with adapt_to_data true."
        )


def _read_initial_plan(parser: ConfigParser, channels: list[str]) -> dict[str, Any]:
    """Return the initial weights' settings, if they were trained on patches of `channels` in as many axes."""
    if weights := find_weights_file(parser.get_parsed_content("initial_weights")):
        metadata = read_metadata(weights)
        has_same_axes = len(metadata.grid or ()) == parser.get_parsed_content("network_def#spatial_dims")
        if metadata.spacing and metadata.channels == channels and has_same_axes:
            return {key: getattr(metadata, key) for key in PLANNED_SETTINGS}
    return {}


def _plan_settings(parser: ConfigParser, specified: dict[str, Any]) -> dict[str, Any]:
    resolve = parser.get_parsed_content
    check = check_data(resolve("data").training, resolve("organs"), resolve("data").errors)
    check.raise_on_errors()
    cases, spatial_dims = check.get_statistics("training"), resolve("network_def#spatial_dims")
    run_dir = resolve_user_path(resolve("output_dir"))
    # The default grid depends on the device, and a started run may move to another.
    started = read_run_record(run_dir)["identity"] if run_dir and is_started(run_dir) else {}
    spacing = None if specified.get("spacing") is None else _parse_spacing(specified["spacing"])
    grid = parse_grid_size(
        specified.get("grid")
        or (started.get("spacing") and started["grid"])
        or plan_grid(cases, parse_grid_size(resolve("grid"), spatial_dims), spacing),
        spatial_dims,
    )
    spacing = spacing or plan_spacing(cases, grid)
    plan = {
        "grid": grid,
        "spacing": spacing,
        "working_spacing": specified.get("working_spacing", min(spacing)),
    }
    window = specified.get("window") or plan_window(cases)
    return plan | ({"window": window} if window else {})


def _parse_spacing(value: Any) -> list[float]:
    sizes = list(value) if isinstance(value, list | tuple) else [value] * 3
    if len(sizes) != 3 or not all(type(size) in (int, float) and 0 < size < np.inf for size in sizes):
        raise InputError(f"spacing must be one or three voxel sizes in mm, above 0, not {value!r}.")
    return list(map(float, sizes))
