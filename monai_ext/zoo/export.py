"""Copying and packing a bundle or run, without any details of its training data."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import compute_file_digest, write_atomically
from monai_ext.runs.migration import read_config
from monai_ext.runs.state import is_unfinished
from monai_ext.zoo.documents import format_config

# An allowlist, because a run also contains case names, logs, figures and masks.
BUNDLE_FILES = (
    "LICENSE",
    "configs/*.json",
    "configs/*.conf",
    "docs/README.md",
    "models/model.pt",
    "scripts/**/*.py",
)
# MONAI Label writes this config for torchrun, and it lists the training cases.
LABEL_TORCHRUN_CONFIG = "monailabel_train.json"
PRIVATE_SETTINGS = ("dataset_dir", "split_file", "label_scheme", "initial_weights")
# At the start of a setting, or of a string inside an expression.
ABSOLUTE_PATH = re.compile(r"""(?:^|(?<![+] )(?<![+])['"])(?:[/~]|[A-Za-z]:[\\/]|\\\\)[\w./\\]""")
HUB_HEADER = "---\nlicense: apache-2.0\nlibrary_name: monai\npipeline_tag: image-segmentation\n---\n\n"


@contextmanager
def stage_directory(output_dir: Path) -> Iterator[Path]:
    """Yield a temporary directory whose content moves to `output_dir` if the block succeeds.

    `output_dir` must be absent or empty. An existing one is filled in place and never replaced, since it
    may be a shell's working directory or a mount point.
    """
    exists = output_dir.exists()
    if exists and (output_dir.is_file() or any(output_dir.iterdir())):
        raise InputError(f"{output_dir}: exists already. Specify a new or empty directory.")
    output_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".partial-", dir=output_dir if exists else output_dir.parent
    ) as root:
        (staging_dir := Path(root, "bundle")).mkdir()
        yield staging_dir
        if exists:
            for path in list(staging_dir.iterdir()):
                path.replace(output_dir / path.name)
        else:
            staging_dir.replace(output_dir)


def copy_bundle(source_dir: Path, output_dir: Path) -> None:
    """Copy the migrated configs, model card, license, scripts and weights of `source_dir` to `output_dir`."""
    for path in sorted(path for pattern in BUNDLE_FILES for path in source_dir.glob(pattern)):
        if path.name == LABEL_TORCHRUN_CONFIG or path.name.startswith("."):
            continue
        output_path = output_dir / path.relative_to(source_dir)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            output_path.write_text(
                format_config(_clear_private_settings(read_config(path))), encoding="utf-8"
            )
        else:
            shutil.copyfile(path, output_path)


def pack_bundle(
    source_dir: Path, output_dir: Path, name: str | None = None, version: str | None = None
) -> Path:
    """Pack a bundle for `monai.bundle.download`, and return the path of the zip.

    This writes `<name>_v<version>` as a Hugging Face repository, a `.zip` and a `.zip.sha256`.

    Args:
        source_dir: a bundle or a finished run.
        output_dir: the directory of the three outputs.
        name: the name to publish under. Defaults to the one in `metadata.json`.
        version: such as "1.0.0". Defaults to the one in `metadata.json`.
    """
    metadata = read_json_object(source_dir / "configs" / "metadata.json")
    name, version = name or metadata["name"], version or metadata["version"]
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a bundle. Specify a --name of letters, digits, _ and -.")
    if not re.fullmatch(r"\d+\.\d+\.\d+", version, re.ASCII):
        raise InputError(f"'{version}' is not a version. Specify a --version such as 1.0.0.")
    if is_unfinished(source_dir):
        raise InputError(f"{source_dir}: this run has not finished. Resume it, or wait for it.")
    archive_path = output_dir / f"{name}_v{version}.zip"
    checksum_path = archive_path.with_name(f"{archive_path.name}.sha256")
    for path in filter(Path.exists, (archive_path, checksum_path)):
        raise InputError(f"{path}: exists already. Specify a new --version or another directory.")

    changelog = {version: f"Version {version}"} | metadata["changelog"]
    metadata |= {"name": name, "version": version, "changelog": changelog}
    with stage_directory(archive_path.with_suffix("")) as bundle_dir:
        copy_bundle(source_dir, bundle_dir)
        (bundle_dir / "configs" / "metadata.json").write_text(format_config(metadata), encoding="utf-8")
        for path in sorted(bundle_dir.glob("configs/*.json")):
            for config_id in _find_absolute_paths(read_json_object(path)):
                raise InputError(
                    f"{source_dir / 'configs' / path.name}: {config_id} contains an absolute path. "
                    "Remove it, or make it relative to @bundle_root."
                )
        _write_zip(bundle_dir, name, archive_path)
        model_card = (bundle_dir / "docs" / "README.md").read_bytes()
        (bundle_dir / "README.md").write_bytes(HUB_HEADER.encode() + model_card)
    with write_atomically(checksum_path) as temporary_path:
        temporary_path.write_text(f"{compute_file_digest(archive_path)}  {archive_path.name}\n", "utf-8")
    return archive_path


def _clear_private_settings(node: Any, key: str = "") -> Any:
    if key in PRIVATE_SETTINGS and not str(node).startswith(("@", "$")):
        return None
    if isinstance(node, dict):
        return {name: _clear_private_settings(value, name.rpartition("#")[2]) for name, value in node.items()}
    return [_clear_private_settings(item) for item in node] if isinstance(node, list) else node


def _find_absolute_paths(node: Any, config_id: str = "") -> Iterator[str]:
    """Yield the id of each string in `node` that contains an absolute path."""
    if isinstance(node, str) and ABSOLUTE_PATH.search(node):
        yield config_id.lstrip("#")
    elif isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _find_absolute_paths(value, f"{config_id}#{key}")


def _write_zip(bundle_dir: Path, root_name: str, archive_path: Path) -> None:
    """Write a zip without timestamps, so that its checksum is reproducible."""
    with write_atomically(archive_path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for path in sorted(filter(Path.is_file, bundle_dir.rglob("*"))):
            info = zipfile.ZipInfo(f"{root_name}/{path.relative_to(bundle_dir).as_posix()}")
            info.external_attr = 0o100644 << 16
            archive.writestr(info, path.read_bytes(), zipfile.ZIP_DEFLATED)
