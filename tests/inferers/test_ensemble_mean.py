"""Ensemble averaging, on members with analytic probabilities."""

from itertools import combinations

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine

from monai_ext.inferers.ensemble import ProbabilityAccumulator
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.transforms.roi import compute_roi_affine

ORGANS = ["liver", "spleen", "aorta"]
ROI = np.array([[-60.0, -50, -40], [60, 50, 40]])


def get_voxel_centers(affine, shape):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def make_gaussian(center, height=1.0):
    return lambda points: height * np.exp(-(np.linalg.norm(points - center, axis=-1) ** 2) / 200)


def compute_tube_mask(points):
    return 1.0 * (np.linalg.norm(points[..., :2], axis=-1) < 15)


def average_members(*members):
    """Average members given as (ROI, shape, {organ: probability function, or None if untrained})."""
    accumulator = ProbabilityAccumulator(ORGANS, torch.device("cpu"))
    for roi, shape, organs in members:
        affine = compute_roi_affine(roi, shape)
        values = np.array(
            [
                (function or make_gaussian(0, 0))(get_voxel_centers(affine, shape))
                for function in organs.values()
            ],
            np.float32,
        )
        metadata = ModelMetadata(
            list(organs), [0, 1], "", trained_organs=[name for name, function in organs.items() if function]
        )
        accumulator.add(
            metadata, torch.from_numpy(np.concatenate([1 - values.sum(0, keepdims=True), values])), affine
        )
    probabilities, affine = accumulator.compute_mean()
    return (
        probabilities.numpy(),
        get_voxel_centers(affine, probabilities.shape[1:]),
        accumulator.compute_inter_member_dice(),
    )


@pytest.mark.parametrize("seed", range(4))
def test_mean_covers_members_trained_on_each_organ(seed):
    rng = np.random.default_rng(seed)
    livers = [make_gaussian(rng.uniform(-4, 4, 3) - [25, 0, 0], rng.uniform(0.5, 1)) for _ in range(3)]
    spleen = make_gaussian([25, 0, 0])
    member_organs = [
        {"liver": livers[0], "spleen": None},
        {"spleen": spleen, "liver": livers[1]},
        {"liver": livers[2]},
    ]
    members = [
        (ROI + rng.uniform(-8, 8, (2, 3)), rng.integers(40, 80, 3), organs) for organs in member_organs
    ]
    probabilities, points, inter_member_dice = average_members(*members)
    np.testing.assert_allclose(
        probabilities[1], np.mean([liver(points) for liver in livers], axis=0), atol=0.03
    )
    np.testing.assert_allclose(probabilities[2], spleen(points), atol=0.03)
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)
    assert not probabilities[3].any() and 2 not in inter_member_dice


def test_mean_uses_finest_grid():
    _, points, _ = average_members(
        *((ROI, shape, {"liver": make_gaussian(0)}) for shape in ([20, 20, 20], [60, 50, 40]))
    )
    assert points[1, 1, 1] - points[0, 0, 0] == pytest.approx([2, 2, 2])


def test_short_member_keeps_long_organ_and_outvotes_false_positive():
    tall = ROI + np.array([[0, 0, 0], [0, 0, 160]])
    short = (ROI, [40, 40, 40], {"aorta": compute_tube_mask, "liver": make_gaussian(0, 0)})
    probabilities, points, inter_member_dice = average_members(
        short,
        short,
        (tall, [40, 40, 120], {"aorta": compute_tube_mask, "liver": make_gaussian([45, 0, 120])}),
    )
    on_axis = np.linalg.norm(points[..., :2], axis=-1) < 10
    assert points[..., 2].max() == pytest.approx(199) and probabilities[3][on_axis].min() > 0.99
    assert probabilities[1].max() == pytest.approx(1 / 3, abs=0.02)
    assert inter_member_dice == {3: pytest.approx(1), 1: 0}


def test_conflicting_members_share_probability():
    probabilities, *_ = average_members(
        (ROI, [40] * 3, {"liver": compute_tube_mask}), (ROI, [40] * 3, {"spleen": compute_tube_mask})
    )
    assert probabilities[:, 20, 20, 20] == pytest.approx([0, 0.5, 0.5, 0])


def test_inter_member_dice_pools_all_pairs():
    livers = [make_gaussian([shift, 0, 0]) for shift in (0, 4, 11)]
    _, points, inter_member_dice = average_members(
        *((ROI, [60, 50, 40], {"liver": liver}) for liver in livers)
    )
    pairs = list(combinations([liver(points) > 0.5 for liver in livers], 2))
    dice = 2 * sum((a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert inter_member_dice == {1: pytest.approx(dice)} and 0.3 < dice < 0.8
