import gc
import os
import sys
from pathlib import Path

import pytest
from absl import logging as absl_logging
from filelock import FileLock

# onnxruntime reads this when it is imported, which can be before any fixture runs.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Garbage collection would take a third of the time of importing MONAI.
gc.set_threshold(100_000)
# A bundle's logging.conf closes all handlers. Under `capsys`, absl's would close pytest's own stream.
absl_logging.get_absl_handler().python_handler.stream = sys.__stderr__


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark every test that needs the trained network as slow, before `-m` selects tests."""
    training_paths = set()
    for item in items:
        if "phantom_run" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
            training_paths.add(item.path)
    # The first xdist worker then trains it, while the others run tests that need not wait for it.
    items.sort(key=lambda item: item.path not in training_paths)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real CT (btcv/, other/), which is not part of the repository."""
    directory = os.environ.get("MONAI_EXT_DATA")
    if not directory:
        pytest.skip("needs real CT: set MONAI_EXT_DATA")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def shared_tmp(tmp_path_factory):
    """Return a temporary directory that all xdist workers share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(shared_tmp):
    """Keep tests out of the user's case cache, and disable MLflow's telemetry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONAI_EXT_CACHE", str(shared_tmp / "cache"))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield


@pytest.fixture(scope="session")
def phantom_root(shared_tmp):
    """Return the parent of the phantoms and their run. With MONAI_EXT_PHANTOMS, pytest calls share them."""
    return Path(os.environ.get("MONAI_EXT_PHANTOMS", shared_tmp))


@pytest.fixture(scope="session")
def phantom_dir(phantom_root):
    """Return a dataset of four training phantoms, one validation phantom and one test phantom."""
    from monai_ext.datasets.phantoms import write_phantoms

    directory = phantom_root / "phantoms"
    with FileLock(phantom_root / "phantoms.lock"):
        return directory if (directory / "dataset.json").exists() else write_phantoms(directory, count=6)


@pytest.fixture(scope="session")
def phantom_run(phantom_root, phantom_dir):
    """Return the run of a narrow unet_tsd trained on the phantoms. Tests must not modify it."""
    from tests.runs import run_config

    directory = phantom_root / "phantom_run"
    settings = {"features": [8, 16, 32], "grid": 32, "epochs": 56, "learning_rate": 0.01}
    with FileLock(phantom_root / "phantom_run.lock"):
        run_config("unet_tsd", "train", dataset_dir=str(phantom_dir), output_dir=str(directory), **settings)
    return directory
