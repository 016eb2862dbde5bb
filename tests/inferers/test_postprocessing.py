"""Connected-component post-processing, with a fake network that thresholds the image."""

import numpy as np
import pytest
import torch

from monai_ext.inferers.ensemble import PredictionAccumulator
from monai_ext.inferers.passes import PassRunner
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.transforms.resample import resample_volume

AFFINE = np.diag([2.0, 2, 2, 1])
ROI = np.array([[-1.0, -1, -1], [191, 127, 63]])
TAIL_INDEX = (68, 32, 16)
# Thresholds below and above the intensity of the neck.
CONNECTED, DISCONNECTED = 0.4, 0.7


def run_passes(organ, thresholds, **fields):
    """Segment a body of 6400 voxels, a dim neck and a tail of 1200, with one threshold per pass."""
    voxels = torch.zeros(1, 96, 64, 32)
    voxels[0, 30:55, 24:40, 8:24] = 1
    voxels[0, 55:62, 29:35, 13:19] = 0.5
    voxels[0, 62:74, 27:37, 11:21] = 1
    thresholds = iter(thresholds)

    def network(image):
        logits = 1000 * (image - next(thresholds))
        return torch.cat([-logits, logits], dim=1)

    metadata = ModelMetadata([organ], [0, 1], "", grid=[96, 64, 32], trained_organs=[organ], **fields)
    runner = PassRunner(network, metadata, voxels, AFFINE, clean_up=True)
    return metadata, runner.run_refinement_pass(runner.run_coarse_pass(ROI))


def has_tail(prediction):
    return bool(
        resample_volume(prediction.probabilities, prediction.affine, AFFINE, (96, 64, 32))[1][TAIL_INDEX]
        > 0.5
    )


@pytest.mark.parametrize(
    ("organ", "thresholds", "is_kept"),
    [
        ("pancreas", (CONNECTED, DISCONNECTED), True),
        ("portal_vein_and_splenic_vein", (CONNECTED, DISCONNECTED), True),
        ("pancreas", (DISCONNECTED, DISCONNECTED), False),
        ("gallbladder", (CONNECTED, DISCONNECTED), False),
        ("gallbladder", (CONNECTED, CONNECTED), True),
    ],
)
@pytest.mark.parametrize("member_count", [1, 2])
def test_tail_is_kept_if_coarse_pass_connects_it_and_removal_is_reported(
    organ, thresholds, is_kept, member_count
):
    metadata, prediction = run_passes(organ, thresholds)
    if member_count > 1:
        accumulator = PredictionAccumulator([organ], torch.device("cpu"))
        for _ in range(member_count):
            accumulator.add(metadata, prediction)
        prediction = accumulator.compute_prediction(clean_up=True)
    assert has_tail(prediction) == is_kept
    assert prediction.organ_metrics[1].removed_fraction == pytest.approx(
        0 if is_kept else 1200 / 7600, abs=0.01
    )


@pytest.mark.parametrize("is_multi_component", [True, False])
def test_multi_component_class_keeps_small_components(is_multi_component):
    metadata, prediction = run_passes("bone", [DISCONNECTED], multi_component=["bone"] * is_multi_component)
    assert has_tail(prediction) == is_multi_component
    accumulator = PredictionAccumulator(["bone"], torch.device("cpu"))
    accumulator.add(metadata, prediction)
    assert has_tail(accumulator.compute_prediction(clean_up=True)) == is_multi_component
