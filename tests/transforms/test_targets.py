import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_ext.transforms.targets import AddTargetsd

TOUCHING = [
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    [0, 1, 1, 1, 1, 1, 0, 0, 0, 0],
    [0, 1, 1, 1, 1, 1, 2, 2, 2, 0],
    [0, 1, 1, 1, 1, 1, 2, 2, 2, 0],
    [0, 1, 1, 1, 1, 1, 2, 2, 2, 0],
    [0, 1, 1, 1, 1, 1, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
]


def compute_targets(labels, heads, spatial_dims):
    result = AddTargetsd("label", heads, spatial_dims)(
        {"label": torch.tensor(np.array(labels), dtype=torch.uint8)[None]}
    )
    return [result[head][0].numpy() for head in heads]


def test_add_targets_separates_touching_organs_in_2d():
    empty = np.zeros_like(TOUCHING)
    contour, distance = compute_targets(np.stack([TOUCHING, empty], axis=-1), ["contour", "distance"], 2)
    assert contour[3, :, 0].tolist() == [0, 1, 0, 0, 0, 1, 1, 0, 1, 0]
    assert distance[3, :, 0] == pytest.approx([0, 1 / 3, 2 / 3, 1, 2 / 3, 1 / 3, 1 / 2, 1, 1 / 2, 0])
    assert not contour[..., 1].any() and not distance[..., 1].any()


def test_add_targets_marks_both_sides_of_a_contact():
    labels = np.zeros((10, 6, 6))
    labels[1:5, 1:5, 1:5], labels[5:9, 1:5, 1:5] = 1, 2
    (boundary,) = compute_targets(labels, ["boundary"], 3)
    assert boundary.sum() == 2 * (4**3 - 2**3)
    assert boundary[:, 2, 2].tolist() == [0, 1, 0, 0, 1, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_add_targets_matches_scipy_erosion(seed):
    labels = np.kron(np.random.default_rng(seed).integers(0, 4, (4, 5, 3)), np.ones((3, 2, 4), int))
    shells = [(labels == n) & ~ndimage.binary_erosion(labels == n, border_value=1) for n in (1, 2, 3)]
    assert np.array_equal(compute_targets(labels, ["boundary"], 3)[0], np.any(shells, axis=0))
