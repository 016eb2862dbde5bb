"""Adding bundles to MONAI Label's `monaibundle` app, and serving it."""

import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from monai_ext.errors import InputError
from monai_ext.io.safe_write import write_atomically
from monai_ext.runs.migration import upgrade_bundles
from monai_ext.zoo.export import copy_bundle, stage_directory

HOST = "127.0.0.1"
APPLICATION = "monai_ext.label.server:application"
# By default, MONAI Label downloads models from its zoo and from Hugging Face.
OFFLINE_SETTINGS = {"zoo_source": "local", "sam2": "false"}
# MONAI Label selects another task type for a model whose name contains one of these.
RESERVED_WORDS = ("deepedit", "deepgrow", "detection", "classification")


def add_bundle_to_app(bundle_dir: Path, app_dir: Path, name: str | None = None) -> Path:
    """Copy a bundle into an app, and return the directory of the copy.

    Args:
        bundle_dir: a bundle or a run.
        app_dir: the app, which is created if it does not exist.
        name: the model's name in MONAI Label. Defaults to the name of `bundle_dir`.
    """
    name = name or bundle_dir.name
    if not re.fullmatch(r"\w[\w.-]*", name) or any(word in name.lower() for word in RESERVED_WORDS):
        raise InputError(
            f"MONAI Label would misread the name '{name}'. Specify a --name of letters, digits, _ and -, "
            f"without {', '.join(RESERVED_WORDS)}."
        )
    script_path = _find_app_script()
    with stage_directory(app_dir / "model" / name) as staging_dir:
        copy_bundle(bundle_dir, staging_dir)
        _ensure_weights(staging_dir, bundle_dir / "models" / "model.pt")
        if not (app_dir / "main.py").exists():
            with write_atomically(app_dir / "main.py") as temporary_path:
                shutil.copyfile(script_path, temporary_path)
    return app_dir / "model" / name


def serve_app(app_dir: Path, studies_dir: Path, port: int) -> None:
    """Replace this process with a MONAI Label server for all bundles in an app.

    Args:
        app_dir: an app that `add_bundle_to_app` created.
        studies_dir: the directory of scans, in which submitted labels are also saved.
        port: the TCP port on the loopback interface.
    """
    _find_app_script()
    bundle_dirs = sorted(path.parents[1] for path in app_dir.glob("model/[!.]*/configs/metadata.json"))
    if not bundle_dirs or not (app_dir / "main.py").is_file():
        raise InputError(
            f"{app_dir}: not an app with bundles. Run: python -m monai_ext label-add unet_tsd APP"
        )
    if not studies_dir.is_dir():
        raise InputError(f"{studies_dir}: no such directory. Specify the directory that contains the scans.")
    if not 0 < port < 2**16:
        raise InputError(f"--port must be from 1 to 65535, not {port}.")
    # MONAI Label reads the configs itself, so they must be migrated on disk.
    for bundle_dir in upgrade_bundles(bundle_dirs):
        print(f"Upgraded {bundle_dir}", flush=True)
    argv = [sys.executable, "-m", "monailabel.main", "start_server", f"--host={HOST}", f"--port={port}"]
    argv += [f"--app={app_dir}", f"--studies={studies_dir}", f"--uvicorn_app={APPLICATION}"]
    for setting in {"models": ",".join(path.name for path in bundle_dirs), **OFFLINE_SETTINGS}.items():
        argv += ["--conf", *setting]
    os.execv(sys.executable, argv)


def _find_app_script() -> Path:
    """Return the `main.py` of the installed `monaibundle` sample app."""
    try:
        files = metadata.files("monailabel") or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.match("sample-apps/monaibundle/main.py"):
            return Path(file.locate())
    raise InputError("MONAI Label is not installed in this environment. See docs/monai-label.md.")


def _ensure_weights(bundle_dir: Path, source_weights: Path) -> None:
    """Validate `source_weights`, or write zeros, since MONAI Label lists no model without weights."""
    from monai_ext.networks.definition import build_configured_network  # slow to import
    from monai_ext.networks.weights import load_weights, save_weights

    network = build_configured_network(bundle_dir)
    if source_weights.exists():
        load_weights(network, source_weights)
        return
    for parameter in network.parameters():
        parameter.detach().zero_()
    save_weights(network, bundle_dir / "models" / "model.pt")
