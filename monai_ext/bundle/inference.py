"""The inputs of an inference config: its scans, and the description of its model that results record."""

import json
import logging
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import monai
import nibabel
import numpy as np
import torch

from monai_ext import __version__
from monai_ext.bundle.context import BundleContext
from monai_ext.bundle.networks import PHANTOM_WARNING
from monai_ext.bundle.settings import resolve_user_path
from monai_ext.datasets.schemes import read_label_ids
from monai_ext.errors import InputError, select_option
from monai_ext.io.channels import CT_CHANNELS
from monai_ext.io.discovery import ScanSource, find_single_scan, group_channel_files
from monai_ext.io.files import has_suffix, resolve_entry_path
from monai_ext.io.safe_write import compute_file_digest, compute_text_digest
from monai_ext.networks.ensemble import Ensemble, get_members, get_weights_paths
from monai_ext.networks.organ_net import OrganNet
from monai_ext.organs import normalize_organ_name
from monai_ext.results.measurements import LABEL_COUNT
from monai_ext.results.segmentation import ModelInfo
from monai_ext.results.store.destinations import MASK_SUFFIXES
from monai_ext.results.store.scan_index import find_input_scans, format_relative_path
from monai_ext.results.store.shards import Shard, parse_shard
from monai_ext.results.transforms import SKIP_QC_KEY
from monai_ext.runs.state import is_unfinished

logger = logging.getLogger(__name__)

MAX_LOGGED_SKIPS = 20
PIPELINE_IDS = ("preprocessing", "inferer", "postprocessing")
UNFINISHED_WARNING = "The training run has not finished: these are its best weights so far."


class ScanList(list[dict[str, Any]]):
    """A data set's items, with the input path `root` and the rows of what was `skipped` under it.

    With a `shard`, only its scans are items. `sources` always has all scans, since they share case names.
    """

    def __init__(
        self,
        sources: Sequence[ScanSource],
        root: Path,
        skipped: list[dict[str, str]] | None,
        shard: Shard | None = None,
    ) -> None:
        super().__init__(
            {"name": source.name, "image": str(source.path), "series": source.series, "source": source}
            | {SKIP_QC_KEY: True}
            for source in sources
            if shard is None or shard.contains(source, root)
        )
        self.sources, self.root, self.skipped, self.shard = sources, root, skipped, shard


def list_input_scans(
    dataset_dir: Any,
    output_dir: Path,
    series: Any = None,
    shard: Any = None,
    channels: Sequence[str] = CT_CHANNELS,
) -> list[dict[str, Any]]:
    """Return a data set item for each scan to segment.

    Args:
        dataset_dir: a scan, or a directory of scans. None gives no items, so that tools which supply their
            own scans can build the config.
        output_dir: the results directory, or the path of one mask. Its files are never taken as input.
        series: take only the DICOM series with this number, token or UID.
        shard: take only part i of n, specified as "i/n" with i from 0.
        channels: the names of the model's input channels.
    """
    if dataset_dir is None:
        return []
    shard = None if shard is None else parse_shard(shard)
    path, series = resolve_entry_path(resolve_user_path(dataset_dir)), None if series is None else str(series)
    if has_suffix(output_dir, MASK_SUFFIXES):
        if shard:
            raise InputError(f"{output_dir}: is one mask, but shards fill a results directory. Specify one.")
        return ScanList(group_channel_files([find_single_scan(path, series)], channels), path, None)
    if path.is_dir() and path.resolve() == output_dir.resolve():
        raise InputError(f"{path}: holds the input, which masks could replace. Write to another directory.")
    sources, skipped, root = find_input_scans(path, output_dir, series)
    sources = group_channel_files(sources, channels)
    rows = [{"source": format_relative_path(entry.path, root), "reason": entry.reason} for entry in skipped]
    for row in rows[:MAX_LOGGED_SKIPS]:
        logger.info(f"Not segmented: {row['source']}: {row['reason']}")
    if len(rows) > MAX_LOGGED_SKIPS:
        logger.info(f"Not segmented: {len(rows) - MAX_LOGGED_SKIPS} more, which skipped.csv lists")
    # Segmenting one scan of a cohort again must not replace the cohort's skipped.csv.
    return ScanList(sources, root, rows if rows or len(sources) > 1 else None, shard)


def describe_model(
    context: BundleContext,
    network: OrganNet | Ensemble,
    weights: Any,
    keep_organs: Any = None,
    mask_scheme: Any = None,
) -> ModelInfo:
    """Describe the weights and settings, which results record so that a rerun can skip finished cases.

    Args:
        context: the config's `@context`.
        network: the result of `load_trained_network`.
        weights: the path of its weights file. An ensemble has its own paths.
        keep_organs: the organs to keep in the results, as a list or separated by commas. By default all.
        mask_scheme: the label scheme of the masks, such as "amos". By default the network's ids.
    """
    metadata, paths = network.metadata, get_weights_paths(network, resolve_user_path(weights))
    warnings = [PHANTOM_WARNING] if metadata.phantoms else []
    is_finished = not any(is_unfinished(path.parent.parent) for path in paths)
    if not is_finished:
        logger.warning(UNFINISHED_WARNING)
        warnings.append(UNFINISHED_WARNING)
    kept_organs = _select_organs(keep_organs, metadata.organs)
    if paths[0].is_file() and not set(kept_organs) & set(metadata.trained_organs):
        raise InputError(
            f"These weights were not trained for {', '.join(kept_organs)}. "
            f"Choose from: {', '.join(metadata.trained_organs)}."
        )
    identity = {
        "monai_ext": __version__,
        "architecture": metadata.architecture,
        **_describe_weights(network, paths),
        "phantoms": metadata.phantoms,
        "training_finished": is_finished,
        "trained_organs": metadata.trained_organs,
        "kept_organs": kept_organs,
        **_describe_pipeline(context),
    }
    if tuple(metadata.channels) != CT_CHANNELS:
        identity["channels"] = metadata.channels
    libraries = {module.__name__: str(module.__version__) for module in (monai, torch, np, nibabel)}
    versions = {"monai_ext": __version__, **libraries, "python": platform.python_version()}
    identity = json.loads(json.dumps(identity, default=str))  # As it compares once it has been stored.
    model = ModelInfo(
        paths[0], metadata.organs, metadata.trained_organs, kept_organs, identity, versions, warnings
    )
    return model if mask_scheme is None else _apply_scheme(model, mask_scheme)


def _apply_scheme(model: ModelInfo, scheme: Any) -> ModelInfo:
    """Return `model` with the label ids of `scheme`, and without the organs that have no id in it."""
    label_ids = {organ: index for organ, index in read_label_ids(scheme).items() if organ in model.organs}
    if label_ids.keys().isdisjoint(model.predicted_ids):
        raise InputError(f"The scheme {scheme} has no id for {', '.join(model.predicted_ids)}.")
    if max(label_ids.values()) >= LABEL_COUNT or len(set(label_ids.values())) < len(label_ids):
        raise InputError(f"The scheme {scheme} must give each organ its own id below {LABEL_COUNT}.")
    if omitted := [organ for organ in model.predicted_ids if organ not in label_ids]:
        logger.warning(f"Omitted from the results, since {scheme} has no id for them: {', '.join(omitted)}")
    return model.with_label_ids(label_ids)


def _describe_weights(network: OrganNet | Ensemble, paths: list[Path]) -> dict[str, Any]:
    if not isinstance(network, Ensemble):
        return {"weights_sha256": compute_file_digest(paths[0]) if paths[0].is_file() else None}
    members = [
        {
            "weights_sha256": compute_file_digest(path),
            "architecture": member.metadata.architecture,
            "working_spacing": member.metadata.working_spacing,
            "whole_scan": member.metadata.whole_scan,
        }
        for member, path in zip(get_members(network), paths, strict=True)
    ]
    return {"weights_sha256": compute_text_digest(json.dumps(members)), "members": members}


def _select_organs(requested: Any, organs: list[str]) -> list[str]:
    names = requested.split(",") if isinstance(requested, str) else requested or []
    available = {organ: organ for organ in organs}
    selected = {
        select_option("organ", name, available) for name in map(normalize_organ_name, map(str, names)) if name
    }
    return [organ for organ in organs if organ in selected or not selected]


def _describe_pipeline(context: BundleContext) -> dict[str, Any]:
    """Return the settings that the pipeline refers to, and a digest of its config with all overrides."""
    if (workflow := context.workflow) is None:
        return {}
    config = workflow.parser.get()
    referenced, pending_ids = {}, list(PIPELINE_IDS)
    while pending_ids:
        if (key := pending_ids.pop()) in config and key not in referenced and key != "context":
            referenced[key] = config[key]
            pending_ids += re.findall(r"@(\w+)", json.dumps(config[key], default=str))
    settings = {key: value for key, value in sorted(referenced.items()) if not isinstance(value, dict)}
    referenced.pop("orientation", None)  # Results record it per scan.
    return {"settings": settings, "pipeline_sha256": compute_text_digest(json.dumps(referenced, default=str))}
