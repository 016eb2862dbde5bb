"""The catalog of bundles, and the resolution of bundle names and paths."""

import atexit
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_ext import BUNDLES_DIR
from monai_ext.errors import InputError, find_closest_name

MAX_EXTRACTED_BYTES = 2**31

Bundles = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class BundleSpec:
    """The architecture of a bundle, and its paper's figures. For 3D networks, those are the ones for BTCV.

    Attributes:
        heads: the names of the auxiliary heads.
        task_decoder: whether the auxiliary heads have a decoder of their own.
        boundary_weight: the weight of the boundary loss, which the paper calls lambda.
    """

    title: str
    decoder: str
    heads: tuple[str, ...]
    task_decoder: bool
    boundary_weight: float | None
    paper_batch_size: int
    paper_dice: float
    spatial_dims: int = 3


BOUNDARY = ("boundary",)
CATALOG = {
    "unet": BundleSpec("3D UNet", "plain", (), False, None, 4, 0.753),
    "unet_tsol": BundleSpec("3D UNet with a boundary head", "plain", BOUNDARY, False, 1.5, 2, 0.775),
    "unet_tsd": BundleSpec("3D UNet with a boundary decoder", "plain", BOUNDARY, True, 1.5, 2, 0.776),
    "unetpp": BundleSpec("3D UNet++", "nested", (), False, None, 1, 0.715),
    "unetpp_tsol": BundleSpec("3D UNet++ with a boundary head", "nested", BOUNDARY, False, 0.5, 1, 0.741),
    "unetpp_tsd": BundleSpec("3D UNet++ with a boundary decoder", "nested", BOUNDARY, True, 1.5, 1, 0.723),
    "attunet": BundleSpec("3D Attention UNet", "attention", (), False, None, 4, 0.752),
    "attunet_tsol": BundleSpec(
        "3D Attention UNet with a boundary head", "attention", BOUNDARY, False, 2.0, 2, 0.769
    ),
    "attunet_tsd": BundleSpec(
        "3D Attention UNet with a boundary decoder", "attention", BOUNDARY, True, 1.0, 2, 0.778
    ),
    "unet2d_complementary": BundleSpec(
        "2D U-Net with contour and distance heads",
        "plain",
        ("contour", "distance"),
        False,
        None,
        4,
        0.9018,
        2,
    ),
}


def find_bundle(name_or_path: str | Path) -> Path:
    """Return the directory of a bundle. An existing path takes precedence over a catalog name.

    Args:
        name_or_path: a catalog name, the directory of a run or copied bundle, or a zip that `pack` wrote.
    """
    path = Path(name_or_path).expanduser()
    if path.is_file() and path.suffix.lower() == ".zip":
        return _extract_bundle(path)
    if (path / "configs" / "inference.json").is_file():
        return path.resolve()
    if str(name_or_path) in CATALOG:
        return BUNDLES_DIR / name_or_path
    if path.suffix.lower() == ".zip":
        raise InputError(f"{name_or_path}: no such file. Specify a zip that `pack` wrote.")
    raise InputError(
        f"{name_or_path}: neither a run directory, a bundle's zip nor a bundle's name. "
        f"The nearest name is {find_closest_name(path.name, CATALOG)}."
    )


def find_members(bundles: Bundles) -> list[Path]:
    """Return the directories of an ensemble's members, in order and without duplicates.

    Args:
        bundles: arguments of `find_bundle`, as a list or as comma-separated text. A study directory
            expands to the runs of its best variant.
    """
    if isinstance(bundles, str):
        bundles = list(_split_names(bundles))
    paths = dict.fromkeys(
        Path(name).expanduser() for name in ([bundles] if isinstance(bundles, Path) else bundles)
    )
    if not paths:
        raise InputError("No bundle was specified. Specify one, or several for an ensemble.")
    return list(dict.fromkeys(find_bundle(member) for path in paths for member in _expand_study(path)))


def _split_names(text: str) -> Iterator[str]:
    """Split `text` at commas, except those within an existing path."""
    parts = text.split(",")
    while parts:
        prefixes = (",".join(parts[:count]) for count in range(len(parts), 0, -1))
        candidates = (name for prefix in prefixes for name in (prefix, prefix.strip()))
        # pathlib would raise on text that is too long for a file name.
        existing = (name for name in candidates if os.path.exists(os.path.expanduser(name)))  # noqa: PTH110, PTH111
        name = next(existing, parts[0].strip())
        del parts[: name.count(",") + 1]
        if name:
            yield name


def _expand_study(path: Path) -> list[Path]:
    if not (path / "study.json").is_file():
        return [path]
    from monai_ext.runs.study_runs import find_best_runs  # slow to import

    return find_best_runs(path)


def _extract_bundle(archive_path: Path) -> Path:
    """Extract a packed bundle to a temporary directory, which is deleted when the process exits."""
    temporary_dir = Path(tempfile.mkdtemp(prefix="monai_ext-"))
    atexit.register(shutil.rmtree, temporary_dir, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive_path) as archive:
            configs = [
                name for name in archive.namelist() if Path(name).parts[1:] == ("configs", "inference.json")
            ]
            if len(configs) != 1 or sum(info.file_size for info in archive.infolist()) > MAX_EXTRACTED_BYTES:
                raise InputError(
                    f"{archive_path}: expected one bundle of under 2 GiB. Specify a zip that `pack` wrote."
                )
            archive.extractall(temporary_dir)
            return Path(archive.extract(configs[0], temporary_dir)).parents[1]
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive_path}: the zip is damaged. Copy or download it again.") from error
