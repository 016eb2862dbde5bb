"""A container of trained networks whose probabilities are averaged."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from monai_ext.errors import InputError
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork

MAX_ORGAN_COUNT = 255


class Ensemble(nn.Module):
    """Networks for `OrganInferer` to average. There is no `forward`, because each member has its own grid.

    `metadata` lists the first member's organs under their label ids, then those that later members add.

    Args:
        members: trained networks, each with its localizer.
        weights: the file that each member was loaded from.
    """

    def __init__(self, members: Sequence[SegmentationNetwork], weights: Sequence[Path]) -> None:
        super().__init__()
        self.members, self.weights = nn.ModuleList(members), list(weights)
        first = members[0].metadata
        trained = dict.fromkeys(organ for member in members for organ in member.metadata.trained_organs)
        organs = list(dict.fromkeys([*first.organs, *trained]))
        if len(organs) > MAX_ORGAN_COUNT:
            raise InputError(
                f"The ensemble has {len(organs)} organs, and a uint8 mask stores at most {MAX_ORGAN_COUNT}. "
                "Use fewer members."
            )
        self.metadata = ModelMetadata(
            organs,
            first.window,
            f"ensemble of {len(members)}",
            trained_organs=[organ for organ in organs if organ in trained],
            phantoms=any(member.metadata.phantoms for member in members),
            channels=first.channels,
            spacing=first.spacing,
        )


def get_members(network: SegmentationNetwork | Ensemble) -> list[SegmentationNetwork]:
    """Return the members of an ensemble, or a list of the single `network`."""
    return list(network.members) if isinstance(network, Ensemble) else [network]  # type: ignore[arg-type]


def get_weights_paths(network: nn.Module | None, default_path: Path) -> list[Path]:
    """Return the weights files of an ensemble's members, or `[default_path]` for any other network."""
    return network.weights if isinstance(network, Ensemble) else [default_path]
