"""A faster `import monai` for a `segment` process.

MONAI imports every optional package that is installed. Blocking those that inference does not use saves
seconds, but MONAI then treats them as missing. So only a process that runs the zoo's components does it.
"""

import gc
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from monai_ext import BUNDLES_DIR

BLOCKED_MODULES = frozenset(
    {
        *("scipy.signal", "scipy.sparse", "scipy.spatial", "scipy.optimize", "skimage", "sklearn", "cv2"),
        *("matplotlib", "tensorboard", "tensorboardX", "torch.utils.tensorboard", "mlflow", "clearml", "nni"),
        *("torchvision", "torchio", "transformers", "lpips", "einops", "onnx", "onnxruntime", "itk"),
        *("SimpleITK", "jsonschema", "requests", "gdown", "huggingface_hub", "optuna", "zarr", "lmdb"),
        *("tifffile", "pandas", "h5py", "nrrd"),
    }
)
# Ignite imports this, and with it FSDP and SymPy, for one class that it uses only to save checkpoints.
STUBBED_MODULE = "torch.distributed.optim"
# A `%` macro can include any part of another file.
EXTERNAL_EXPRESSION = re.compile(r"%|\$.*(import|\b(monai|torch)\b)", re.DOTALL)
INTERNAL_IMPORT = re.compile(r"\$from monai_ext[\w.]* import [\w, ]+")


def import_monai(bundle_dirs: Sequence[Path]) -> None:
    """Import MONAI without its optional packages, unless a bundle in `bundle_dirs` may need them."""
    if "monai" in sys.modules:
        return
    # Idle OpenMP threads would spin on the cores that OpenVINO and the background threads need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imports create little garbage, and scanning their objects, now and at exit, takes a second.
    gc.disable()
    import_module("torch")
    with _block_optional_imports() if all(map(uses_only_zoo_components, bundle_dirs)) else nullcontext():
        for package in ("bundle", "engines", "handlers"):
            import_module(f"monai.{package}")
    gc.freeze()
    gc.enable()


def uses_only_zoo_components(bundle_dir: Path) -> bool:
    """Return whether the inference config refers only to our code and to what the default bundle uses."""
    try:
        return _read_external_references(bundle_dir) <= _read_external_references(BUNDLES_DIR / "unet_tsd")
    except (OSError, ValueError):  # Loading the bundle reports the error.
        return False


def _read_external_references(bundle_dir: Path) -> set[str]:
    config = json.loads((bundle_dir / "configs" / "inference.json").read_bytes())
    return set(_iter_external_references(config))


def _iter_external_references(node: Any, key: str = "") -> Iterator[str]:
    """Yield the targets, expressions and macros in `node` that can run code outside `monai_ext`."""
    match node:
        case dict():
            for child_key, child in node.items():
                yield from _iter_external_references(child, child_key)
        case list():
            for child in node:
                yield from _iter_external_references(child)
        case str() if key.endswith("_target_"):
            if not node.startswith("monai_ext."):
                yield node
        case str() if EXTERNAL_EXPRESSION.match(node) and not INTERNAL_IMPORT.fullmatch(node):
            yield node


class _BlockingFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname in BLOCKED_MODULES:
            # With `name=`, Python 3.15 would import the parent package to format the traceback.
            raise ModuleNotFoundError(f"{fullname} is not imported during start-up")


@contextmanager
def _block_optional_imports() -> Iterator[None]:
    finder, stub = _BlockingFinder(), ModuleType(STUBBED_MODULE)
    vars(stub)["ZeroRedundancyOptimizer"] = type("ZeroRedundancyOptimizer", (), {})
    sys.meta_path.insert(0, finder)
    sys.modules.setdefault(STUBBED_MODULE, stub)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if sys.modules[STUBBED_MODULE] is stub:
            del sys.modules[STUBBED_MODULE]
