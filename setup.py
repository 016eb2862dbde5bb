"""Copy `bundles/` into the built package. All other settings are in setup.cfg."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# An allowlist, because a bundle that was run in place also contains masks and scores.
BUNDLE_FILES = ("LICENSE", "configs/*", "docs/README.md", "models/model.pt")


class BuildWithBundles(build_py):
    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        package = Path(self.build_lib, "monai_ext")
        # Otherwise the wheel would include modules that were deleted since the previous build.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for pattern in BUNDLE_FILES:
            for path in Path("bundles").glob(f"*/{pattern}"):
                (package / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, package / path)


setup(cmdclass={"build_py": BuildWithBundles})
