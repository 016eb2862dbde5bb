"""The installed package on the newest Python, outside the checkout: `make test-wheel`."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from monai_ext.datasets.phantoms import write_phantoms
from monai_ext.zoo.catalog import CATALOG

CHECKOUT = Path(__file__).parents[2]
PYTHON = os.environ.get("MONAI_EXT_WHEEL_PYTHON")
WEIGHTS = [f"bundles/{name}/models/model.pt" for name in CATALOG]

pytestmark = pytest.mark.skipif(not PYTHON, reason="needs an environment to install into: make test-wheel")


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout


def run_python(*arguments, cwd):
    return run_command(CHECKOUT / PYTHON, "-E", *arguments, cwd=cwd)


def install_package(requirement, cwd):
    """Return the installed package's directory, and the content of each of its files."""
    # `make test-wheel` has installed the dependencies from the package's own metadata.
    flags = ("--no-deps", "--no-compile", "--force-reinstall")
    run_python("-m", "pip", "install", *flags, requirement, cwd=cwd)
    package_dir = Path(run_python("-c", "import monai_ext; print(*monai_ext.__path__)", cwd=cwd).strip())
    assert package_dir.is_relative_to((CHECKOUT / PYTHON).parents[1].resolve())
    paths = [path for path in package_dir.rglob("*.*") if path.is_file() and path.suffix != ".pyc"]
    return package_dir, {path.relative_to(package_dir): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a git repository with the checkout's current files in one commit."""
    directory = tmp_path_factory.mktemp("repository")
    names = run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in names.split("\0"):
        if (CHECKOUT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(CHECKOUT / name, directory / name)
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    identity = ("-c", "user.name=test", "-c", "user.email=")
    run_command("git", *identity, "commit", "--no-gpg-sign", "-m", "All", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository):
    """Build the wheel from the source distribution, which tests that too."""
    (repository / "bundles" / "unet_tsd" / "eval").mkdir()
    (repository / "bundles" / "unet_tsd" / "eval" / "scores.csv").write_text("case\n")
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    (path,) = repository.glob("dist/*.whl")
    return path


def test_wheel_contains_all_package_files_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        for weights in WEIGHTS:
            assert archive.read(f"monai_ext/{weights}") == (CHECKOUT / weights).read_bytes()
    assert set(run_command("git", "ls-files", "monai_ext", cwd=repository).splitlines()) <= set(names)
    assert not [name for name in names if not name.startswith("monai_ext") or "/eval/" in name]


def test_git_url_installs_same_files_as_wheel(repository, wheel, tmp_path):
    assert install_package(f"git+{repository.as_uri()}", tmp_path)[1] == install_package(wheel, tmp_path)[1]


def test_installed_package_lists_copies_trains_and_segments(wheel, tmp_path):
    package_dir, _ = install_package(wheel, tmp_path)
    listing = run_command(CHECKOUT / Path(PYTHON).with_name("monai-ext"), "list", cwd=tmp_path)
    assert [line.split()[0] for line in listing.splitlines()[: len(CATALOG)]] == list(CATALOG)
    assert str(package_dir / "bundles") in listing

    run_python("-m", "monai_ext", "copy", "unet_tsol", "mine", cwd=tmp_path)
    scan = min((write_phantoms(tmp_path / "data", count=3) / "imagesTr").iterdir())
    training = "run training --config_file mine/configs/train.json --dataset_dir data --output_dir run"
    run_python(
        "-m", "monai.bundle", *f"{training} --features [4,8] --grid 32 --epochs 1".split(), cwd=tmp_path
    )
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["finished"]

    run_python("-m", "monai_ext", "segment", scan, "mask.nii.gz", "--bundle", "run", cwd=tmp_path)
    assert nib.load(tmp_path / "mask.nii.gz").shape == nib.load(scan).shape


def test_package_from_git_url_segments_real_liver(repository, real_data, tmp_path):
    install_package(f"git+{repository.as_uri()}", tmp_path)
    case_dir = real_data / "other" / "abdomen_3mm"
    run_python("-m", "monai_ext", "segment", case_dir / "ct.nii.gz", "mask.nii.gz", cwd=tmp_path)
    liver = np.asarray(nib.load(case_dir / "labels.nii.gz").dataobj) == 5
    assert (np.asarray(nib.load(tmp_path / "mask.nii.gz").dataobj)[liver] == 6).mean() > 0.5
