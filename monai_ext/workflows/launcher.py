"""Running a bundle's config from Python."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv

from monai_ext.devices import apply_cpu_quota
from monai_ext.errors import InputError, escape_unencodable_output, plain_input_errors
from monai_ext.runs.migration import migrate_config

ConfigFiles = str | Path | Sequence[str | Path]


def load_workflow(
    files: ConfigFiles, settings: Mapping[str, Any], bundle_logging: bool = True
) -> ConfigWorkflow:
    """Load a config of any release, and return its initialized workflow.

    Args:
        files: a config, optionally followed by overlays.
        settings: overrides, by config id.
        bundle_logging: whether to configure this process's logging from the bundle's `logging.conf`.
    """
    apply_cpu_quota()
    if bundle_logging:
        escape_unencodable_output()
    paths = [Path(file) for file in ([files] if isinstance(files, str | Path) else files)]
    monai_logger = logging.getLogger("monai.bundle.workflows")

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    monai_logger.addFilter(is_error)
    try:
        workflow = ConfigWorkflow(
            str(paths[0]), logging_file=None if bundle_logging else False, workflow_type=None
        )
        configs = [migrate_config(ConfigParser.load_config_file(path), path) for path in paths]
    except ValueError as error:
        raise InputError(f"{paths[0]}: the bundle cannot be read ({error}). Copy it again.") from error
    finally:
        monai_logger.removeFilter(is_error)
    parser = workflow.parser
    parser.set({parser.meta_key: parser[parser.meta_key]})
    for config in configs:
        for key, value in config.items():
            merge_kv(parser, key, value)
    parser.update(dict(settings))
    with plain_input_errors():
        workflow.initialize()
    return workflow


def run_config(files: ConfigFiles, settings: Mapping[str, Any]) -> list[Any]:
    """Run a config as `python -m monai.bundle run` does, and return the values of its `run` expressions."""
    workflow = load_workflow(files, settings)
    with plain_input_errors():
        outputs = workflow.run()
        workflow.finalize()
    return outputs
