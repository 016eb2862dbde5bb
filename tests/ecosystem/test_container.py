"""The Dockerfile's steps and a container's conditions, without a container engine."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the image runs Linux")]

CHECKOUT = Path(__file__).parents[2]
USER_ID = 54_321


def read_instructions(keyword, root=""):
    """Return the arguments of the Dockerfile's `keyword` lines, with their absolute paths under `root`."""
    lines = re.findall(rf"^{keyword} (.*)", (CHECKOUT / "Dockerfile").read_text(), re.MULTILINE)
    return [re.sub(r'(?<=[ ="])/', f"{root}/", line) for line in lines]


def run_command(command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process


@pytest.fixture(scope="module")
def image_dir():
    """Run the COPY and RUN steps under a temporary root. The dependencies are those of this environment."""
    with tempfile.TemporaryDirectory() as name:  # Other users cannot enter pytest's directories.
        root = Path(name)
        root.chmod(0o755)
        assert read_instructions("COPY") == [". /src", "--from=build /opt/monai_ext /opt/monai_ext"]
        for pattern in re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE):
            for path in CHECKOUT.glob(pattern):
                (target := root / "src" / path.relative_to(CHECKOUT)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target)
        step = read_instructions("RUN", root)[0].replace("python", shlex.quote(sys.executable), 1)
        variables = os.environ | {"PIP_ARGS": "--no-deps --no-build-isolation --no-compile"}
        run_command(step, shell=True, env=variables)
        shutil.rmtree(root / "src")
        yield root


@pytest.fixture(scope="module")
def python_home(image_dir):
    """Copy this interpreter into the image, since pyenv installs it in a home that others cannot enter."""
    site_packages, home = Path(sysconfig.get_path("purelib")).resolve(), image_dir / "python"
    if not all(directory.stat().st_mode & stat.S_IXOTH for directory in site_packages.parents):
        pytest.skip(f"other users cannot read {site_packages}")
    stdlib = Path(sysconfig.get_path("stdlib"))
    ignore = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    shutil.copytree(stdlib, home / "lib" / stdlib.name, ignore=ignore)
    (home / "lib" / stdlib.name / "site-packages").symlink_to(site_packages)
    for library in stdlib.parent.glob("lib*.so*"):
        shutil.copy(library, home / "lib")
    (home / "bin").mkdir()
    shutil.copy(sys.executable, home / "bin" / "python")
    return home


@pytest.fixture
def run_in_container(image_dir, request):
    """Return a function that runs Python as a user who has no passwd entry and cannot write the install."""
    if os.geteuid():
        pytest.skip("only root can change the user id")
    home = request.getfixturevalue("python_home")
    for name in ("data", "tmp"):
        (image_dir / name).mkdir(exist_ok=True)
        os.chown(image_dir / name, USER_ID, USER_ID)

    def run_python(*arguments, **variables):
        variables |= {"TMPDIR": f"{image_dir}/tmp", "OMP_NUM_THREADS": "1", "LD_LIBRARY_PATH": f"{home}/lib"}
        user = {"user": USER_ID, "group": USER_ID, "extra_groups": []}
        return run_command([home / "bin/python", *arguments], cwd=image_dir / "data", env=variables, **user)

    return run_python


def test_base_image_has_project_python_version():
    version = (CHECKOUT / ".python-version").read_text().strip()
    assert read_instructions("FROM") == [f"python:{version} AS build", f"python:{version}-slim"]


def test_entrypoint_segments_without_user_name_or_home(image_dir, run_in_container, phantom_dir):
    _, *entrypoint = json.loads(read_instructions("ENTRYPOINT")[0])
    run_entrypoint = partial(run_in_container, *entrypoint, PYTHONPATH=f"{image_dir}/opt/monai_ext")
    listing = run_entrypoint("list").stdout
    assert f"{image_dir}/opt/monai_ext/monai_ext/bundles" in listing
    assert listing.count(" trained ") == 10

    scan = shutil.copyfile(min(phantom_dir.glob("imagesTr/*")), image_dir / "scan.nii.gz")
    run_entrypoint("segment", scan, "results")
    assert np.asarray(nib.load(image_dir / "data/results/scan.nii.gz").dataobj).any()


def test_monai_bundle_trains_with_image_environment(image_dir, run_in_container, phantom_dir):
    variables = dict(line.split("=") for line in read_instructions("ENV", image_dir))
    config = image_dir / "opt/monai_ext/monai_ext/bundles/unet/configs/train.json"
    dataset_dir = shutil.copytree(phantom_dir, image_dir / "phantoms", copy_function=shutil.copyfile)
    dataset_dir.chmod(0o755)
    arguments = (
        f"--config_file {config} --dataset_dir {dataset_dir} --output_dir run --features [4,8] --grid 32"
    )
    # Docker sets HOME to / for such a user.
    run_in_container("-m", "monai.bundle", "run", *arguments.split(), "--epochs", "1", HOME="/", **variables)
    assert json.loads((image_dir / "data/run/summary.json").read_text())["finished"]
