"""Building the network that a bundle's config defines, with any code in the bundle's `scripts/`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ext.errors import InputError, describe_error, find_input_error


def expose_scripts(bundle_dir: Path) -> None:
    """Make `scripts` import from `bundle_dir`. Every bundle uses that name, so another's is unloaded."""
    if not (bundle_dir / "scripts").is_dir() or sys.path[:1] == [str(bundle_dir)]:
        return
    sys.path.insert(0, str(bundle_dir))
    for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def build_configured_network(bundle_dir: Path) -> Any:
    """Build the `network_def` of a bundle's or run's inference config, without loading weights."""
    config_path = bundle_dir / "configs" / "inference.json"
    if not config_path.is_file():
        raise InputError(
            f"{config_path}: no such file. These weights need their run's config of the network."
        )
    expose_scripts(bundle_dir)
    parser = ConfigParser(ConfigParser.load_config_file(config_path) | {"bundle_root": str(bundle_dir)})
    try:
        return parser.get_parsed_content("network_def")
    except RuntimeError as error:
        raise find_input_error(error) or InputError(f"{config_path}: {describe_error(error)}") from error
