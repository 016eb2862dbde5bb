"""Truncation by padding, erosion and bounding boxes, on synthetic masks."""

import numpy as np
import pytest
from scipy import ndimage

from monai_ext.io.volume import Volume
from monai_ext.results.measurements import erode_mask, find_label_regions, find_truncated_ids

SHAPE = (80, 80, 60)
X, Y, Z = np.ogrid[:80, :80, :60]
RADIUS = np.hypot(X - 39.5, Y - 39.5)


@pytest.fixture
def phantom():
    """Label 1 is central. Label 2 is 10 voxels from the nearest face."""
    image = np.random.default_rng(0).integers(-100, 100, SHAPE, dtype=np.int16)
    labels = np.zeros(SHAPE, np.uint8)
    labels[34:46, 34:46, 6:16], labels[54:70, 32:48, 34:50] = 1, 2
    return image, labels


def find_ids(image, labels, spacing=1.5):
    return find_truncated_ids(Volume(image, np.diag([spacing] * 3 + [1])), labels)


@pytest.mark.parametrize("spacing", [0.8, 1.5, 3.0])
@pytest.mark.parametrize("fill_hu", [-3024, -1024, 0])
@pytest.mark.parametrize(
    "padding",
    [
        Z > 44 + 0.05 * (Y - 40),
        Z > 44 + 0.6 * (X - 60),
        RADIUS > 46 - 0.5 * Z,
        np.where(Z > 40, 24, 40) < RADIUS,
    ],
    ids=["3_degrees", "30_degrees", "cone", "stepped_circle"],
)
def test_find_truncated_ids_detects_padding(phantom, padding, fill_hu, spacing):
    image, labels = phantom
    assert find_ids(image, labels, spacing) == set()
    assert find_ids(np.where(padding, fill_hu, image), labels * ~padding, spacing) == {2}


def test_find_truncated_ids_detects_circle_inside_other_padding(phantom):
    image, labels = phantom
    outside = np.broadcast_to(RADIUS > 24, SHAPE)
    image[outside], labels[outside] = -3024, 0
    image, labels = (
        ndimage.rotate(array, 20, order=0, cval=fill) for array, fill in ((image, -1024), (labels, 0))
    )
    assert find_ids(image, labels) == {2}


def test_find_truncated_ids_ignores_clipped_lung(phantom):
    image, labels = phantom
    image[20:72, 20:60, 50:] = -1024  # Constant, adjacent to label 2, and open to the top face.
    assert find_ids(image, labels) == set()


@pytest.mark.parametrize("seed", range(10))
def test_erode_mask_matches_distance_transform(seed):
    rng = np.random.default_rng(seed)
    mask = ndimage.gaussian_filter(rng.normal(size=rng.integers(8, 24, 3)), 2) > -0.08
    spacing, radius_mm = rng.uniform(0.5, 3, 3), rng.uniform(0, 6)
    depth_mm = ndimage.distance_transform_edt(np.pad(mask, 1), spacing)[1:-1, 1:-1, 1:-1]
    np.testing.assert_array_equal(erode_mask(mask, spacing, radius_mm), depth_mm > radius_mm)


@pytest.mark.parametrize("order", ["C", "F"])
def test_label_regions_match_scipy(phantom, order):
    labels = phantom[1].copy(order)
    assert find_label_regions(labels, 3) == ndimage.find_objects(labels, 3)
    assert find_label_regions(labels * 0, 2) == [None, None]
