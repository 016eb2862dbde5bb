"""The weights file: a bare state dict, as MONAI's tools expect, and the training scans' fingerprints."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_ext.datasets.fingerprints import FINGERPRINT_SIZE
from monai_ext.errors import InputError
from monai_ext.io.safe_write import write_atomically
from monai_ext.networks.definition import build_configured_network
from monai_ext.networks.metadata import METADATA_KEY, ModelMetadata, SegmentationNetwork
from monai_ext.networks.organ_net import OrganNet

# An extra member of the file's zip archive. `torch.load` ignores it, so the state dict's size stays fixed.
FINGERPRINTS_MEMBER = "extra/seen_scans"


def save_weights(network: nn.Module, path: Path) -> None:
    """Write the state dict of `network` with `write_weights`."""
    write_weights(network.state_dict(), path)


def write_weights(
    state: Mapping[str, Tensor], path: Path, level: int = 1, fingerprints: np.ndarray | None = None
) -> None:
    """Write `state` and any `fingerprints` atomically, with float16 kernels and deflate `level`."""
    state = {
        name: (tensor.half() if tensor.dim() > 1 and tensor.is_floating_point() else tensor)
        .cpu()
        .contiguous()
        for name, tensor in state.items()
    }
    buffer = io.BytesIO()
    torch.save(state, buffer)
    with write_atomically(path) as temporary_path:
        with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(temporary_path, "w") as compressed:
            for name in source.namelist():
                compressed.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED, level)
        if fingerprints is not None:
            append_training_fingerprints(temporary_path, fingerprints)


def require_weights(path: Path) -> None:
    """Raise an `InputError` that says how to train the bundle, unless the weights file `path` exists."""
    if not path.is_file():
        config_path = path.parent.parent / "configs" / "train.json"
        raise InputError(
            f"{path}: no such weights, so this bundle needs training first:\n"
            f"python -m monai.bundle run training --config_file {config_path} --dataset_dir YOUR_DATA"
        )


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict onto the CPU. Raise `InputError` if it is missing, corrupt or has no metadata."""
    require_weights(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, IndexError, KeyError) as error:
        raise InputError(f"{path}: not readable as weights. Copy or download the file again.") from error
    if not isinstance(state, dict) or METADATA_KEY not in state:
        raise InputError(f"{path}: not monai_ext weights. Use models/model.pt of a training run.")
    return state


def read_metadata(path: Path) -> ModelMetadata:
    """Read the metadata of the weights file `path`."""
    return ModelMetadata.from_tensor(read_weights(path)[METADATA_KEY])


def update_metadata(path: Path, **fields: Any) -> None:
    """Rewrite the weights file `path` with these `ModelMetadata` fields, keeping its fingerprints."""
    state, fingerprints = read_weights(path), read_training_fingerprints(path)
    metadata = replace(ModelMetadata.from_tensor(state[METADATA_KEY]), **fields)
    write_weights(state | {METADATA_KEY: metadata.to_tensor()}, path, level=6, fingerprints=fingerprints)


def load_weights[Network: nn.Module](
    network: Network, path: Path, state: Mapping[str, Tensor] | None = None
) -> Network:
    """Load the file `path` into `network`. Pass its content as `state` if it has already been read."""
    state = state or read_weights(path)
    try:
        network.load_state_dict(state)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return network


def load_network(path: Path) -> SegmentationNetwork:
    """Build the network of a weights file, in eval mode on the CPU.

    The metadata describes an `OrganNet` in full. Any other network is built from its run's config.
    """
    state = read_weights(path)
    if "encoder.levels.0.0.conv.weight" not in state:
        return load_weights(build_configured_network(path.absolute().parent.parent), path, state).eval()
    metadata = ModelMetadata.from_tensor(state[METADATA_KEY])
    dimensions, decoder, *_ = metadata.architecture.split()  # such as "3D plain [16, 32] +boundary +decoder"
    branches = re.findall(r"\+(\w+)", metadata.architecture)
    network = OrganNet(
        metadata.organs,
        int(dimensions[0]),
        _parse_features(metadata),
        decoder,
        heads=[name for name in branches if name != "decoder"],
        task_decoder="decoder" in branches,
        window=metadata.window,
        in_channels=len(metadata.channels),
        locator_features=_parse_features(ModelMetadata.from_tensor(state[f"locator.{METADATA_KEY}"])),
    )
    return load_weights(network, path, state).eval()


def _parse_features(metadata: ModelMetadata) -> list[int]:
    return json.loads(re.findall(r"\[.*\]", metadata.architecture)[0])


def read_training_fingerprints(path: Path) -> np.ndarray:
    """Read the training scans' fingerprints, (scans, `FINGERPRINT_SIZE`). Format 1 files have none."""
    content = b""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = b"".join(
                archive.read(name) for name in archive.namelist() if FINGERPRINTS_MEMBER in name
            )
    return np.frombuffer(content, np.int8).reshape(-1, FINGERPRINT_SIZE)


def append_training_fingerprints(path: Path, fingerprints: np.ndarray) -> None:
    """Append `fingerprints` to the file in place, deduplicated and sorted to hide the order of the cases."""
    with zipfile.ZipFile(path, "a") as archive:
        names = archive.namelist()
        root = names[0].partition("/")[0]  # `torch.load` requires all members to be in one directory
        index = sum(FINGERPRINTS_MEMBER in name for name in names)
        rows = np.unique(np.asarray(fingerprints, np.int8).reshape(-1, FINGERPRINT_SIZE), axis=0)
        member = zipfile.ZipInfo(f"{root}/{FINGERPRINTS_MEMBER}.{index}")
        archive.writestr(member, rows.tobytes(), zipfile.ZIP_DEFLATED)
