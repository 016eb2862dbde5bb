"""The networks that configs train and run, with their initial or trained weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.bundle.settings import resolve_user_path
from monai_ext.errors import InputError
from monai_ext.inferers.pseudo_labels import AddPseudoLabelsd
from monai_ext.networks._fast.training import get_channels_last_format
from monai_ext.networks.ensemble import Ensemble
from monai_ext.networks.metadata import SegmentationNetwork
from monai_ext.networks.transfer import transfer_weights
from monai_ext.networks.weights import load_network, load_weights, require_weights
from monai_ext.runs.migration import read_config
from monai_ext.transforms.io import WORKING_SPACING_MM
from monai_ext.zoo.catalog import find_bundle, find_members

logger = logging.getLogger(__name__)

# The initial logit of a rare class, relative to the background's: about 2% of its probability.
RARE_CLASS_LOGIT = -4.0
PHANTOM_WARNING = "These weights were trained on phantoms. Their masks of real CT mean nothing."


def load_trained_network(
    network: SegmentationNetwork, weights: Any, device: torch.device | str, ensemble: Any = None
) -> SegmentationNetwork | Ensemble:
    """Load `weights` into `network`, or load an ensemble instead, and return it in eval mode.

    Missing weights raise only when the network is called, since MONAI's `check_properties` builds it.

    Args:
        network: the config's `network_def`.
        weights: the path of its weights file.
        device: the device to move it to.
        ensemble: bundle names, run directories, zip files or studies, as a list or separated by commas.
    """
    trained: SegmentationNetwork | Ensemble
    if ensemble:
        is_list = isinstance(ensemble, list | tuple)
        directories = find_members(
            list(map(_unescape_name, ensemble)) if is_list else _unescape_name(ensemble)
        )
        logger.info(f"The ensemble's members: {', '.join(directory.name for directory in directories)}.")
        paths = [directory / "models" / "model.pt" for directory in directories]
        trained = Ensemble([_load_member(path) for path in paths], paths)
    elif (path := resolve_user_path(weights)).is_file():
        trained = load_weights(network, path)
    else:
        network.register_forward_pre_hook(lambda *_: require_weights(path))
        return network
    if trained.metadata.phantoms:
        logger.warning(PHANTOM_WARNING)
    return trained.to(device).eval()


def _unescape_name(name: Any) -> str | Path:
    """Undo Fire's conversion of 2024 to a number, and MONAI's of `#` to `::`."""
    return name if isinstance(name, Path) else str(name).replace("::", "#")


def _load_member(weights: Path) -> SegmentationNetwork:
    """Load an ensemble's member. Preprocessing that its weights do not record is read from its config."""
    network = load_network(weights)
    if network.metadata.working_spacing is None:
        config = read_config(weights.parent.parent / "configs" / "inference.json")
        metadata = replace(
            network.metadata,
            working_spacing=config.get("working_spacing", WORKING_SPACING_MM),
            whole_scan=config.get("whole_scan", False),
        )
        network.card_bytes.copy_(metadata.to_tensor())
    return network


def find_weights_file(weights: Any) -> Path | None:
    """Return the weights file that a path, a run directory or a bundle name refers to. None gives None."""
    path = resolve_user_path(weights)
    if path is None or path.is_file():
        return path
    return find_bundle(_unescape_name(weights)) / "models" / "model.pt"


def is_class_bias(key: str) -> bool:
    """Tell whether the state-dict `key` is that of the last offsets to a network's or localizer's logits."""
    return key.removeprefix("locator.") in ("organ_head.bias", "logit_offsets")


@torch.no_grad()
def initialize_network(
    network: SegmentationNetwork,
    device: torch.device | str,
    seed: int,
    start_at_background: bool,
    initial_weights: Any,
) -> SegmentationNetwork:
    """Initialize `network` from `seed`, then from `initial_weights` wherever their layers match.

    Args:
        network: the config's `network_def`.
        device: the device to train on.
        seed: the seed of the random initialization.
        start_at_background: bias the heads, so that training need not first learn that organs are rare.
        initial_weights: a weights file, a run directory, a bundle name, or None.
    """
    # A backbone keeps its own initialization, which may be pretrained, and its own memory format.
    convolutions = [
        module
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d | nn.Conv3d) and name.partition(".")[0] != "backbone"
    ]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for convolution in convolutions:
            convolution.reset_parameters()
    if start_at_background:
        for name, bias in network.state_dict().items():
            if is_class_bias(name) or name == "heads.contour.bias":
                bias[1:] = RARE_CLASS_LOGIT
            elif name == "heads.boundary.bias":
                bias[:] = RARE_CLASS_LOGIT
    if path := find_weights_file(initial_weights):
        if not (fraction := transfer_weights(network, path)):
            raise InputError(f"{path}: no layer matches this network. Leave out --initial_weights.")
        logger.info(f"Starting from {path}, which fills {fraction:.0%} of this network.")
    for convolution in convolutions:
        convolution.to(memory_format=get_channels_last_format(convolution.weight.dim() - 2))  # type: ignore[call-overload]
    return network.to(device)


def build_pseudo_labeler(weights: Any, organs: Sequence[str], device: torch.device | str) -> AddPseudoLabelsd:
    """Build the transform that fills a case's unannotated organs in with the predictions of `weights`.

    Args:
        weights: a weights file, a run directory or a bundle name.
        organs: the run's organs, in the order of their label ids.
        device: the device on which to predict.
    """
    return AddPseudoLabelsd(load_network(find_weights_file(weights)).to(device), organs)  # type: ignore[arg-type]
