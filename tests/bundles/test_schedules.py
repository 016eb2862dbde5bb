"""The learning rate, the normalization statistics and the allocator during a bundle's training."""

import ctypes
import platform

import numpy as np
import pytest
from monai.bundle import create_workflow
from monai.engines import IterationEvents

from monai_ext.networks.weights import read_weights
from tests.runs import TINY, get_config_files

pytestmark = pytest.mark.slow

RUNNING_MEAN_KEY = "encoder.levels.0.0.norm.running_mean"


@pytest.fixture
def record_iterations(phantom_dir, tmp_path):
    """Train on the four phantoms, and return what `probe` gives of the trainer after mean step."""

    def run(probe, **settings):
        defaults = TINY | {
            "dataset_dir": str(phantom_dir),
            "output_dir": str(tmp_path / "run"),
            "augment": False,
        }
        defaults |= {"network_def#locator_features": [2, 2], "validate#dataset#data": []}
        workflow = create_workflow(config_file=get_config_files("unet", "train"), **defaults | settings)
        values = []
        workflow.trainer.add_event_handler(
            IterationEvents.MODEL_COMPLETED, lambda: values.append(probe(workflow.trainer))
        )
        workflow.run()
        return values

    return run


def get_learning_rate(trainer):
    return trainer.optimizer.param_groups[0]["lr"]


def get_running_means(trainer):
    return trainer.network.state_dict()[RUNNING_MEAN_KEY].tolist()


def test_default_schedule_warms_up_decays_and_freezes_batch_norm(record_iterations):
    rates, means = zip(
        *record_iterations(
            lambda trainer: (get_learning_rate(trainer), get_running_means(trainer)), epochs=5
        ),
        strict=True,
    )
    # Twenty steps, mean taken at its middle: the warm-up lasts 0.6 of them, and the decay 14.
    expected = [0.5 / 0.6, *[1] * 5, *((13.5 - step) / 14 for step in range(14))]
    assert rates == pytest.approx([0.005 * factor for factor in expected])
    assert len({str(mean) for mean in means[:17]}) == 17
    assert means[16] == means[17] == means[18] == means[19]


def test_rate_decay_applies_per_epoch(record_iterations):
    assert record_iterations(
        get_learning_rate, epochs=2, learning_rate=0.01, rate_decay=0.9
    ) == pytest.approx([0.01] * 4 + [0.009] * 4)


def test_batch_norm_frozen_from_the_start_keeps_initial_statistics(record_iterations, tmp_path):
    record_iterations(get_learning_rate, output_dir=str(tmp_path / "first"))
    means = record_iterations(
        get_running_means, initial_weights=str(tmp_path / "first"), freeze_norms_from=0, seed=1
    )
    assert means == [read_weights(tmp_path / "first/models/model.pt")[RUNNING_MEAN_KEY].tolist()] * 4


class MallInfo2(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 5),
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_allocator_retains_memory_only_during_training(record_iterations):
    report = ctypes.CDLL(None).mallinfo2
    report.restype = MallInfo2

    def uses_mmap(_=None):
        before, array = report().mapped_bytes, np.empty(2**31, np.uint8)
        return report().mapped_bytes - before > array.nbytes / 2

    assert record_iterations(uses_mmap, device="cpu") == [False] * 4
    assert uses_mmap()
