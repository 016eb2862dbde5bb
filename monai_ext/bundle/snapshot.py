"""Saving the running training config as a bundle in the run directory, and restoring it on resume."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ext import __version__
from monai_ext.bundle.context import BundleContext, read_base_config
from monai_ext.bundle.networks import find_weights_file
from monai_ext.bundle.settings import EXTERNAL_IDS, resolve_user_path
from monai_ext.datasets.discovery import DatasetSplits
from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import write_atomically
from monai_ext.runs.directory import STARTUP_IDS
from monai_ext.runs.migration import read_config, read_run_record
from monai_ext.runs.state import is_started, write_json
from monai_ext.zoo.documents import build_data_format, render_run_card
from monai_ext.zoo.export import PRIVATE_SETTINGS

logger = logging.getLogger(__name__)

# These depend on the machine or the caller, so the snapshot stores the bundle's defaults for them.
TRANSIENT_IDS = (
    *(
        "bundle_root",
        "device",
        "output_dir",
        "num_workers",
        "tracking_uri",
        "save_execute_config",
        "defaults",
    ),
    *("train#dataset#data", "validate#dataset#data", "train#trainer#max_epochs"),
)
LABEL_TRANSIENT_IDS = (
    "training",
    "run_folder",
    "on_phantoms",
    "train#handlers",
    "train#dataset#transform",
    "validate#dataset#transform",
)
HANDLER_IDS = ("train#handlers", "validate#handlers")
INFERENCE_SETTINGS = (
    "organs",
    "channels",
    "window",
    "heads",
    "features",
    "clean_up",
    "working_spacing",
    "whole_scan",
    "grid",
)
EVALUATION_SETTINGS = (
    *INFERENCE_SETTINGS,
    *("dataset_dir", "label_scheme", "split_seed", "split_file", "given_boxes", "protocol"),
)


class BundleSnapshot:
    """Capture the running training config, with its overlays and overrides.

    Args:
        context: the config's `@context`.
        source_dir: the bundle whose files the run directory receives.
        data: the dataset's splits.
        grid: the final spatial size of the network's input.
        epochs: the number of epochs.
        served_weights: the initial weights under MONAI Label, which loads them itself.
    """

    def __init__(
        self,
        context: BundleContext,
        source_dir: Path,
        data: DatasetSplits,
        grid: list[int],
        epochs: int,
        served_weights: Path | None = None,
    ) -> None:
        if (workflow := context.workflow) is None:
            raise InputError("Start training with `python -m monai.bundle run` or a ConfigWorkflow.")
        self.source_dir, self.data = source_dir, data
        resolve = workflow.parser.get_parsed_content
        self.initial_weights = served_weights or find_weights_file(resolve("initial_weights"))
        running = {key: value for key, value in workflow.parser.get().items() if key not in EXTERNAL_IDS}
        # MONAI has rewritten every `#` in the running config as `::`.
        parser = ConfigParser(json.loads(json.dumps(running, default=str).replace("::", "#")))
        defaults = ConfigParser(read_base_config(workflow, "train"))
        transient_ids = TRANSIENT_IDS + (LABEL_TRANSIENT_IDS if context.is_label else ())
        parser.update({key: defaults[key] for key in transient_ids} | {"grid": grid, "epochs": epochs})
        parser.update({key: list(filter(_is_saved_handler, parser[key])) for key in HANDLER_IDS})
        self.config = parser.get()
        # Defaults depend on the kind of run, so their resolved values are saved.
        self.config |= {key: resolve(key) for key, value in self.config.items() if _uses_defaults(value)}
        for key in PRIVATE_SETTINGS:
            if isinstance(self.config[key], str | int):
                path = str(resolve_user_path(self.config[key]))
                if os.path.exists(path):  # noqa: PTH110  pathlib raises on text that is too long for a path
                    self.config[key] = path

    def get_identity(self) -> dict[str, Any]:
        """Return the settings and case names that must match for a run to resume."""
        splits = {"training": self.data.training, "validation": self.data.validation}
        cases = {split: [item["name"] for item in items] for split, items in splits.items()}
        return {**self.config, "cases": cases}

    def write(self, run_dir: Path, trained_organs: list[str]) -> None:
        """Write the bundle's files to `run_dir`, unless it has them, so that resuming preserves edits."""
        card_path = run_dir / "docs" / "README.md"
        if card_path.exists():  # It is written last.
            return
        self._copy_source_files(run_dir)
        self._write_configs(run_dir / "configs")
        self.data.save_split(run_dir / "split.json")
        metadata = self._build_metadata(trained_organs)
        write_json(run_dir / "configs" / "metadata.json", metadata)
        if self.initial_weights:
            metadata["data_source"] += f", starting from weights trained on {metadata['first_trained_on']}"
        with write_atomically(card_path) as temporary_path:
            card = render_run_card(metadata, self.config, len(self.data.training))
            temporary_path.write_text(card, encoding="utf-8")

    def _copy_source_files(self, run_dir: Path) -> None:
        for pattern in ("configs/*.*", "scripts/**/*", "LICENSE"):
            for path in self.source_dir.glob(pattern):
                if path.is_file() and "__pycache__" not in path.parts:
                    with write_atomically(run_dir / path.relative_to(self.source_dir)) as temporary_path:
                        shutil.copyfile(path, temporary_path)

    def _write_configs(self, config_dir: Path) -> None:
        write_json(config_dir / "train.json", self.config)
        definition = self.config["network_def"] | {"grid": "@grid"}
        for name, keys in (("inference.json", INFERENCE_SETTINGS), ("evaluate.json", EVALUATION_SETTINGS)):
            settings = {key: self.config[key] for key in keys if key in self.config}
            config = read_config(config_dir / name) | settings | {"network_def": definition}
            referenced = _find_referenced(definition, self.config)
            config |= {key: value for key, value in referenced.items() if key not in config}
            user_imports = [line for line in self.config["imports"] if "monai_ext" not in line]
            config["imports"] = list(dict.fromkeys([*config["imports"], *user_imports]))
            write_json(config_dir / name, config)

    def _build_metadata(self, trained_organs: list[str]) -> dict[str, Any]:
        metadata = read_json_object(self.source_dir / "configs" / "metadata.json")
        metadata.pop("eval_metrics", None)
        metadata.pop("first_trained_on", None)
        if isinstance(backbone := self.config["network_def"].get("backbone"), dict):
            metadata["description"] = f"Segmentation with the network {backbone.get('_target_')}"
        if self.initial_weights:
            metadata["first_trained_on"] = _read_original_data_source(self.initial_weights)
        data_format = build_data_format(*(self.config[key] for key in ("organs", "grid", "window")))
        if spacing := self.config["spacing"]:
            channels = self.config["channels"]
            modality = ", ".join(channels)
            metadata |= dict.fromkeys(("task", "description"), f"Segmentation in {modality}")
            metadata["image_classes"] = modality
            data_format["outputs"]["pred"]["is_patch_data"] = True
            data_format["inputs"]["image"] |= {
                "format": "magnitude",
                "modality": modality,
                "num_channels": len(channels),
                "is_patch_data": True,
                "channel_def": {str(i): f"{name}, RAS, at {spacing} mm" for i, name in enumerate(channels)},
            }
        return metadata | {
            "network_data_format": data_format,
            "data_source": "generated phantoms" if self.data.synthetic else "the user's own data",
            "trained_organs": trained_organs,
        }


def restore_run_config(context: BundleContext) -> None:
    """Switch to the config saved in `output_dir`, if another release started this bundle's run there.

    The bundle's defaults may have changed since. The user's overrides still apply, so a changed setting is
    rejected as for any run.

    Args:
        context: the training config's `@context`.
    """
    if (workflow := context.workflow) is None:
        return
    parser = workflow.parser
    run_dir = resolve_user_path(parser.get_parsed_content("output_dir"))
    if not (run_dir and is_started(run_dir) and (run_dir / "configs" / "train.json").is_file()):
        return
    is_current = read_run_record(run_dir).get("version") == __version__
    saved = ConfigParser(read_config(run_dir / "configs" / "train.json"))
    if is_current or saved.get("run_folder#name") != parser.get("run_folder#name"):
        return
    logger.info(f"Another release of monai_ext started {run_dir}. Resuming with its saved config.")
    overrides = _find_overrides(parser.get(), read_base_config(workflow, "train"))
    saved.update({key: value for key, value in overrides if key in saved})
    # MONAI is iterating over the running config's `initialize`, so that list must be preserved.
    parser.config = saved.get() | {key: parser[key] for key in (parser.meta_key, *STARTUP_IDS)}
    workflow.config_root_path = run_dir / "configs"
    parser.parse(reset=True)


def _find_referenced(node: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Return the top-level entries of `config` that `node` refers to, directly or through others."""
    referenced = {key: config[key] for key in re.findall(r"@(\w+)", json.dumps(node)) if key in config}
    remaining = {key: value for key, value in config.items() if key not in referenced}
    return referenced and referenced | _find_referenced(referenced, remaining)


def _uses_defaults(value: Any) -> bool:
    return isinstance(value, str) and "@defaults" in value


def _is_saved_handler(handler: Any) -> bool:
    """Exclude Python objects, which JSON reduces to text, and the handlers that `--tracking` adds."""
    if isinstance(handler, dict):
        return not str(handler.get("_target_")).endswith("MLFlowHandler")
    return str(handler).startswith(("$", "@"))


def _find_overrides(
    running: dict[str, Any], defaults: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in running.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            yield from _find_overrides(value, defaults[key], f"{prefix}{key}::")
        elif str(value).replace("#", "::") != str(defaults.get(key)).replace("#", "::"):
            yield f"{prefix}{key}", value


def _read_original_data_source(weights_path: Path) -> str:
    """Return the data credit at the start of a chain of fine-tuning runs."""
    path = weights_path.parent.parent / "configs" / "metadata.json"
    metadata = read_json_object(path) if path.is_file() else {}
    return metadata.get("first_trained_on") or metadata.get("data_source") or "data that they do not state"
