"""The refinement pass, with a fake network that labels an analytic label_points."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine

from monai_ext.inferers.localization import EMPTY_LOCALIZATION
from monai_ext.inferers.passes import CoarsePassResult, Prediction, refine_probabilities
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.transforms.roi import compute_bounds, compute_roi_affine

ORGANS = ["liver", "pancreas", "aorta"]
LIVER, PANCREAS, AORTA = 1, 2, 3
GRID = (48, 32, 32)


def get_voxel_centers(affine, shape):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def label_points(points):
    """Label a spherical liver, a false positive far above it, a spherical pancreas and an infinite aorta."""
    labels = np.zeros(points.shape[:-1], np.uint8)
    for organ, center, radius in (
        (LIVER, (90, 0, 20), 50),
        (LIVER, (0, 40, 250), 20),
        (PANCREAS, (-30, 30, 0), 16),
    ):
        labels[np.linalg.norm(points - center, axis=-1) < radius] = organ
    x, y, _ = np.moveaxis(points, -1, 0)
    labels[np.hypot(x, y + 30) < 14] = AORTA
    return labels


def run_both_passes(roi, z_range_mm):
    def predict(bbox, shape):
        affine = compute_roi_affine(bbox, shape)
        labels = torch.from_numpy(label_points(get_voxel_centers(affine, shape)))
        return torch.nn.functional.one_hot(labels.long(), 4).movedim(-1, 0).float()

    prediction = Prediction(predict(roi, GRID), compute_roi_affine(roi, GRID), {})
    labels = prediction.probabilities.argmax(0).numpy()
    coarse = CoarsePassResult(prediction, labels, roi, np.array(z_range_mm), EMPTY_LOCALIZATION, {})
    return refine_probabilities(predict, coarse, ModelMetadata(ORGANS, [0, 1], ""), 16)


@pytest.mark.parametrize("seed", range(4))
def test_refinement_keeps_positions_and_extends_only_long_organs(seed):
    roi = np.array([[-160, -110, -110], [170, 110, 120]]) + np.random.default_rng(seed).uniform(
        -15, 15, (2, 3)
    )
    probabilities, affine = run_both_passes(roi, [-170, 300])
    points, labels = get_voxel_centers(affine, probabilities.shape[1:]), probabilities.argmax(0).numpy()

    assert (np.diag(affine)[:2] < 0.75 * (roi[1] - roi[0])[:2] / GRID[:2]).all()
    assert points[labels == LIVER].mean(axis=0) == pytest.approx([90, 0, 20], abs=1)
    assert points[labels == PANCREAS].mean(axis=0) == pytest.approx([-30, 30, 0], abs=1.5)
    assert compute_bounds(points[labels == AORTA])[:, 2] == pytest.approx([-170, 300], abs=affine[2, 2])
    assert probabilities.sum(0).numpy() == pytest.approx(1, abs=1e-4)
