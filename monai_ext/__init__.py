"""Abdominal multi-organ CT segmentation as MONAI bundles."""

import getpass
import os
from pathlib import Path
from typing import TYPE_CHECKING

from monai_ext.exports import make_lazy_getattr

if TYPE_CHECKING:
    from monai_ext.workflows.segment import Segmenter

__all__ = ["Segmenter"]
__getattr__ = make_lazy_getattr(__name__, {"Segmenter": "workflows.segment"})
__version__ = "0.7.0"

_PACKAGE_DIR = Path(__file__).resolve().parent
# A wheel has the bundles inside the package. A checkout has them at its root.
BUNDLES_DIR = (_PACKAGE_DIR if (_PACKAGE_DIR / "bundles").is_dir() else _PACKAGE_DIR.parent) / "bundles"

# `import monai` calls getuser(), which raises for a user id with no passwd entry, as in a container.
try:
    getpass.getuser()
except (KeyError, OSError):
    os.environ["USER"] = "nobody"
