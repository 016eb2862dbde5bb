"""The variants that a study can compare, and its predefined designs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from monai_ext import BUNDLES_DIR
from monai_ext.errors import InputError, find_closest_name
from monai_ext.organs import VISCERAL_ORGANS
from monai_ext.zoo.catalog import CATALOG

type Settings = dict[str, Any]

OVERLAY_SUFFIXES = (".json", ".yaml", ".yml")
DEFAULT_BUNDLE = "unet"


@dataclass(frozen=True)
class Variant:
    """A row of the report: a bundle with config overrides, and the variant that it is compared with."""

    bundle: str  # a name in the catalog, or an absolute path
    baseline: str | None = None
    settings: Settings = field(default_factory=dict)
    overlays: tuple[str, ...] = ()  # absolute paths

    @property
    def bundle_dir(self) -> Path:
        return BUNDLES_DIR / self.bundle if self.bundle in CATALOG else Path(self.bundle)

    def list_config_files(self, recipe: str) -> list[Path]:
        """List the training config, the overlays of `recipe` and the variant's overlays, in merge order."""
        files = [self.bundle_dir / "configs" / f"{name}.json" for name in ("train", *RECIPES[recipe][0])]
        return files + [Path(overlay) for overlay in self.overlays]

    def list_user_files(self) -> list[Path]:
        """List the configs and scripts that define the variant and are not shipped with this package."""
        patterns = () if self.bundle in CATALOG else ("configs/*.*", "scripts/**/*.py")
        files = sorted(path for pattern in patterns for path in self.bundle_dir.glob(pattern))
        return [path for path in files if not path.name.startswith(".")] + [*map(Path, self.overlays)]


@dataclass(frozen=True)
class Preset:
    """A predefined design. `settings` apply to every run; validation Dice selects one of `candidates`."""

    variants: tuple[str, ...]
    seeds: tuple[int, ...]
    recipe: str
    protocol: str | None = None
    settings: Settings = field(default_factory=dict)
    candidates: tuple[Settings, ...] = ({},)


BUNDLES_3D = tuple(name for name, entry in CATALOG.items() if entry.spatial_dims == 3)
VARIANTS_2D = {
    "unet2d": Variant("unet2d_complementary", None, {"heads": []}),
    "unet2d_distance": Variant("unet2d_complementary", "unet2d", {"heads": ["distance"]}),
    "unet2d_contour": Variant("unet2d_complementary", "unet2d", {"heads": ["contour"]}),
    "unet2d_complementary": Variant("unet2d_complementary", "unet2d"),
}
VARIANTS = {
    name: Variant(name, name.partition("_")[0] if CATALOG[name].heads else None) for name in BUNDLES_3D
} | VARIANTS_2D

# Each recipe's overlays on train.json, and its default scoring protocol.
RECIPES = {"ours": ((), "native"), "paper": (("paper",), "paper")}

PRESETS = {
    "default": Preset(("unet", "unet_tsol", "unet_tsd"), (0, 1, 2), "ours"),
    "paper3d": Preset(
        BUNDLES_3D,
        (0, 1, 2, 3, 4),
        "paper",
        candidates=tuple({"boundary_weight": weight} for weight in (0.0, 0.5, 1.0, 1.5, 2.0)),
    ),
    "paper3d_training": Preset(
        ("unet", "unetpp", "attunet"),
        (0,),
        "paper",
        candidates=(
            {},
            {"optimizer_name": "rmsprop"},
            {"learning_rate": 0.01},
            {"dice_weight": 0.0, "cross_entropy_weight": 1.0},
        ),
    ),
    "paper2d": Preset(tuple(VARIANTS_2D), (0,), "paper", "native", {"organs": list(VISCERAL_ORGANS)}),
}

# The default soft-tissue window clips lung to the same value as fat, and saturates dense bone.
WIDE_WINDOW = [-1000, 1000]
WIDE_WINDOW_ORGANS = {"left_lung", "right_lung", "trachea", "sternum", "first_lumbar_vertebra"}


def parse_variant(entry: str, known: Mapping[str, Variant]) -> tuple[str, Variant]:
    """Parse one entry of `--bundles`, `BUNDLE[+OVERLAY...]`, into a variant and its name.

    Args:
        entry: BUNDLE is a name in `known` or a bundle directory. If it is omitted, it is `DEFAULT_BUNDLE`.
        known: the predefined variants and those that the study already has, by name.
    """
    if entry in VARIANTS or (entry in known and not Path(entry).exists()):
        return entry, known[entry]
    path = Path(entry).expanduser()
    if path.is_dir():
        if not (path / "configs" / "train.json").is_file():
            raise InputError(f"{entry}: is not a bundle directory, since it has no configs/train.json.")
        name = _sanitize_name(path.resolve().name)
        name, variant = f"{name}_custom" if name in (*VARIANTS, "all") else name, Variant(str(path.resolve()))
    elif path.suffix.lower() in OVERLAY_SUFFIXES:
        # An existing file is never split, because its path may contain a plus sign.
        base_entry, _, overlay = ("", "", entry) if path.is_file() else entry.rpartition("+")
        if not (path := Path(overlay).expanduser()).is_file():
            raise InputError(f"{overlay}: no such overlay file.")
        base_name, base = parse_variant(base_entry or DEFAULT_BUNDLE, known)
        name = f"{base_name}+{_sanitize_name(path.stem)}"
        variant = replace(base, baseline=base_name, overlays=(*base.overlays, str(path.resolve())))
    else:
        raise InputError(
            f"Unknown bundle '{entry}': it is not a bundle's name, a directory or an overlay file. "
            f"Did you mean '{find_closest_name(entry, known)}'?"
        )
    if known.get(name, variant) != variant:
        raise InputError(f"{entry}: the study already has a different variant named '{name}'. Rename one.")
    return name, variant


def _sanitize_name(name: str) -> str:
    """Make `name` usable in a run directory's name, which a leading dot would hide."""
    return re.sub(r"^\.|[^\w.-]", "_", name)
