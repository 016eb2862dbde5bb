"""Migration of the configs and run records that an earlier release wrote.

A stored config is a released config plus the user's edits. It is migrated by a three-way merge: the edits
relative to the released config (`migrations/<release>.tar.gz`) are applied to the current bundle's config.
The bundles can therefore be restructured freely. Only the names that an edit may mention need an entry in
`migrations/changes.toml`.
"""

import json
import re
import tarfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

from monai_ext import BUNDLES_DIR
from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.io.safe_write import write_atomically
from monai_ext.runs.state import is_started, lock_run

CONFIG_VERSION = 2
RUN_FORMAT_VERSION = 3
MIGRATIONS_DIR = Path(__file__).with_name("migrations")
CHANGES = tomllib.loads((MIGRATIONS_DIR / "changes.toml").read_text(encoding="utf-8"))
WORKFLOW_CONFIGS = ("train.json", "evaluate.json", "inference.json")
DOTTED_NAME = re.compile(r"\bmonai_ext(?:\.\w+)+")

Config = dict[str, Any]


@dataclass(frozen=True)
class ReleasedConfig:
    """A config as a release shipped it, but in current names."""

    bundle_name: str
    file_name: str
    content: Config
    leaves: frozenset[tuple[str, str]]


def read_config(path: Path) -> Config:
    """Read a JSON config or overlay of any release, in the current format."""
    return migrate_config(read_json_object(path), path)


def read_run_record(run_dir: Path) -> dict[str, Any]:
    """Read the `run.json` of any release, with its `identity` in the current format."""
    path = run_dir / "run.json"
    record = read_json_object(path)
    if record.get("format_version", 1) > RUN_FORMAT_VERSION:
        raise InputError(f"{run_dir}: a newer release of monai_ext wrote this run. Upgrade monai_ext.")
    identity = migrate_config(record.get("identity", {}), path)
    return record | {"format_version": RUN_FORMAT_VERSION, "identity": identity}


def read_run_summary(run_dir: Path) -> dict[str, Any]:
    """Read the `summary.json` of any release, in the current format."""
    summary = read_json_object(run_dir / "summary.json")
    return {"val_dice": summary.get("best_val_dice")} | summary  # The only Dice that 0.2.1 stored.


def migrate_config(config: Config, path: Path) -> Config:
    """Return `config`, which was read from `path`, in the current format. A current config is unchanged."""
    version = config.get("config_version", 1)
    if version == CONFIG_VERSION:
        return config
    if version not in range(1, CONFIG_VERSION):
        raise InputError(f"{path}: config_version {version!r} needs a newer release. Upgrade monai_ext.")
    config = _apply_renames(config)
    is_overlay = not config.keys() >= {"network_def", "initialize", "run"}
    if not is_overlay and DOTTED_NAME.search(str(config)):
        config = _merge_workflow_config(config)
    for name, replacement in CHANGES["removed"].items():
        if name in DOTTED_NAME.findall(json.dumps(config, default=str)):
            raise InputError(f"{path}: {name} was edited or added, but no longer exists. Use {replacement}.")
    return config


def upgrade_directory(directory: str | Path) -> list[Path]:
    """Migrate configs on disk, for MONAI's own commands, and return the bundles and runs that changed.

    No file is replaced until all have been read and written, so an error changes nothing.

    Args:
        directory: a run or a copied bundle; or a study or a MONAI Label app, for all that it contains.
    """
    directory = Path(directory).expanduser()
    patterns = ("configs", "runs/*/configs", "model/*/configs", "model/*/runs/*/configs")
    bundle_dirs = sorted(path.parent for pattern in patterns for path in directory.glob(pattern))
    if not bundle_dirs:
        raise InputError(f"{directory}: contains no run or bundle. Specify the parent directory of configs/.")
    return upgrade_bundles(bundle_dirs)


def upgrade_bundles(bundle_dirs: Sequence[Path]) -> list[Path]:
    """Migrate `bundle_dirs` as `upgrade_directory` does, except unrelated bundles and nested runs."""
    updates = {
        path: files
        for path in filter(_uses_monai_ext, bundle_dirs)
        if (files := _migrate_outdated_files(path))
    }
    with ExitStack() as locks, ExitStack() as replacements:
        for bundle_dir, files in updates.items():
            if is_started(bundle_dir):
                locks.enter_context(lock_run(bundle_dir, "Upgrade it after training has ended."))
            for path, content in files.items():
                temporary_path = replacements.enter_context(write_atomically(path))
                temporary_path.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")
    return list(updates)


def _uses_monai_ext(bundle_dir: Path) -> bool:
    return any(b"monai_ext." in path.read_bytes() for path in bundle_dir.glob("configs/[!.]*.json"))


def _migrate_outdated_files(bundle_dir: Path) -> dict[Path, Config]:
    files = {path: read_config(path) for path in sorted(bundle_dir.glob("configs/[!.]*.json"))}
    if is_started(bundle_dir):
        files[bundle_dir / "run.json"] = read_run_record(bundle_dir)
    return {path: content for path, content in files.items() if content != read_json_object(path)}


def _apply_renames(node: Any, node_id: str = "") -> Any:
    """Return a copy of `node` with current targets, arguments, keys and expressions."""
    if isinstance(node, str):
        return _rename_in_text(node)
    if isinstance(node, list):
        return [_apply_renames(item, f"{node_id}#") for item in node]
    if not isinstance(node, dict):
        return node
    target = _rename_in_text(str(node.get("_target_")))
    node = node | CHANGES["replaced"].get(target, {})
    new_keys = CHANGES["arguments"].get(target, {})
    return {
        new_keys.get(key, key) if node_id else _rename_id(key): _apply_renames(value, f"{node_id}#{key}")
        for key, value in node.items()
    }


def _rename_id(config_id: str) -> str:
    """Rename the start of `config_id`, which may have an overlay's "+" prefix."""
    for old, new in CHANGES["ids"].items():
        config_id = re.sub(rf"^(\+?){old}\b", rf"\g<1>{new}", config_id)
    return config_id


@cache
def _rename_in_text(text: str) -> str:
    if match := re.fullmatch(r"\$from (monai_ext[\w.]*) import (\w+)", text):
        module, _, name = _rename_dotted_name(f"{match[1]}.{match[2]}").rpartition(".")
        return f"$from {module} import {name}"
    if not text.startswith(("$", "@", "%")):
        return _rename_dotted_name(text)
    for old, new in CHANGES["expressions"].items():
        text = re.sub(rf"(?<!\w){re.escape(old)}", new, text)
    return re.sub(r"(?<=[@%])[\w#]+", lambda match: _rename_id(match[0]), text)


def _rename_dotted_name(name: str) -> str:
    while (new_name := CHANGES["names"].get(name.removeprefix("monai_ext."))) and DOTTED_NAME.match(name):
        name = f"monai_ext.{new_name}"
    return name


@cache
def _load_released_configs() -> list[ReleasedConfig]:
    """Load the current configs, followed by those of each release from newest to oldest."""
    files = [(path, path.read_bytes()) for path in sorted(BUNDLES_DIR.glob("*/configs/*.json"))]
    for archive_path in sorted(MIGRATIONS_DIR.glob("*.tar.gz"), reverse=True):
        with tarfile.open(archive_path) as archive:
            files += [
                (Path(info.name), file.read()) for info in archive if (file := archive.extractfile(info))
            ]
    configs = []
    for path, text in files:
        if path.name in WORKFLOW_CONFIGS:
            content = _apply_renames(json.loads(text))
            configs.append(
                ReleasedConfig(path.parts[-3], path.name, content, frozenset(_iter_leaves(content)))
            )
    return configs


def _iter_leaves(node: Any, node_id: str = "") -> Iterator[tuple[str, str]]:
    """Yield the id and value of each leaf. Ids omit list indices, so an insertion shifts nothing."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _iter_leaves(value, f"{node_id}#{key}")
    elif isinstance(node, list):
        for item in node:
            yield from _iter_leaves(item, node_id)
    else:
        yield node_id, str(node)


def _find_nearest_release(config: Config) -> ReleasedConfig:
    """Find the origin of `config` by content, since it states no release and its file may be renamed."""
    leaves = frozenset(_iter_leaves(config))
    return min(_load_released_configs(), key=lambda released: len(leaves ^ released.leaves))


def _merge_workflow_config(stored: Config) -> Config:
    released = _find_nearest_release(stored)
    current = read_json_object(BUNDLES_DIR / released.bundle_name / "configs" / released.file_name)
    implicit_settings = CHANGES["implicit_settings"].get(released.file_name, {})
    # A setting keeps its value even if that was the default, so that a run keeps its recipe.
    settings = {key: value for key, value in stored.items() if key in current and _is_literal(value)}
    absent_settings = {key: value for key, value in implicit_settings.items() if key not in stored}
    return _merge(released.content, stored, current) | absent_settings | settings


def _is_literal(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_literal, value))
    return not isinstance(value, dict) and not str(value).startswith(("$", "@", "%"))


def _merge(released: Any, stored: Any, current: Any) -> Any:
    """Apply to `current` the edits that turn `released` into `stored`."""
    nodes = (released, stored, current)
    if stored == released:
        return current
    if all(isinstance(node, dict) for node in nodes) and stored.get("_target_") == released.get("_target_"):
        return _merge_dicts(*nodes)
    if all(isinstance(node, list) for node in nodes) and not _is_literal(released):
        return _merge_lists(*nodes)
    return stored


def _merge_dicts(released: Config, stored: Config, current: Config) -> Config:
    merged = {key: value for key, value in current.items() if key in stored or key not in released}
    for key, value in stored.items():
        if key in released and key in current:
            merged[key] = _merge(released[key], value, current[key])
        elif key not in released or value != released[key]:
            merged[key] = value
    return merged


def _merge_lists(released: list[Any], stored: list[Any], current: list[Any]) -> list[Any]:
    """Merge lists of transforms, handlers or expressions, whose items are matched by `_target_`."""
    released_keys, stored_keys = list(map(_get_item_key, released)), list(map(_get_item_key, stored))
    blocks = SequenceMatcher(a=released_keys, b=stored_keys, autojunk=False).get_matching_blocks()
    origins = {block.b + offset: block.a + offset for block in blocks for offset in range(block.size)}
    deleted_keys = set(released_keys) - {released_keys[index] for index in origins.values()}
    merged = [item for item in current if _get_item_key(item) not in deleted_keys]

    # In reverse, so that an added item is inserted before the item that followed it.
    position, merged_keys = len(merged), list(map(_get_item_key, merged))
    for index, item in reversed(list(enumerate(stored))):
        if index in origins and stored_keys[index] in merged_keys:
            position = merged_keys.index(stored_keys[index])
            merged[position] = _merge(released[origins[index]], item, merged[position])
        elif index not in origins or item != released[origins[index]]:
            merged.insert(position, item)
            merged_keys.insert(position, "")
    return merged


def _get_item_key(item: Any) -> str:
    return str(item.get("_target_") if isinstance(item, dict) else item)
