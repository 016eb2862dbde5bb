"""Reading JSON files that users write."""

import json
from pathlib import Path
from typing import Any

from monai_ext.errors import InputError


def read_json_object(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`. Reject duplicate keys, of which `json` would keep only the last."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Correct it and save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected one JSON object, in braces.")
    return content


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"the key {key!r} is given twice")
        content[key] = value
    return content
