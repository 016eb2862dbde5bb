import numpy as np
import pytest

from monai_ext.datasets.cases import LabeledScan
from monai_ext.datasets.planning import (
    CaseStatistics,
    find_multi_component_classes,
    plan_grid,
    plan_spacing,
    plan_window,
)
from monai_ext.io.volume import Volume

DEFAULT_GRID = [128, 96, 96]


def make_statistics(spacing, shape):
    return [CaseStatistics(np.array(spacing, float), np.multiply(spacing, shape), None, [])] * 3


def test_small_scan_is_one_patch_at_its_own_spacing():
    cases = make_statistics([1, 1, 1], [35, 50, 36])
    assert plan_grid(cases, DEFAULT_GRID) == [48, 64, 48]
    assert plan_spacing(cases, [48, 64, 48]) == [1, 1, 1]


def test_large_scan_is_coarsened_along_its_finest_axes():
    cases = make_statistics([0.7, 0.7, 5], [512, 512, 100])
    grid = plan_grid(cases, DEFAULT_GRID)
    x, y, z = spacing = plan_spacing(cases, grid)
    assert np.prod(grid) <= np.prod(DEFAULT_GRID) and grid[2] < min(grid[:2])
    assert 0.7 < x == y < z == 5
    assert np.prod(cases[0].extent / spacing) == pytest.approx(8 * np.prod(grid), rel=0.07)


def test_statistics_give_window_spacing_and_multi_component_classes():
    organs = ["liver", "bone", "heart", "cochlea", "tumor"]
    labels = np.zeros((40, 30, 20), np.uint8)
    labels[0:4, :, 5:], labels[6:10, :, 5:] = 1, 1
    labels[12:16, :, 5:], labels[18, :, 5:] = 2, 2
    labels[22:30, :, 5:], labels[32, 0, 0] = 3, 3  # One stray voxel.
    labels[35, 5:7, 5:7] = 4
    image = np.select([labels == 2, labels > 0], [700, 40], -1000)
    affine = np.array([[0, 0, 3.0, 0], [2, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    statistics = CaseStatistics.from_case(LabeledScan(Volume(image, affine), labels, ()), organs)
    assert (statistics.spacing.tolist(), statistics.extent.tolist()) == ([3, 2, 1], [60, 80, 30])
    assert plan_window([statistics]) == [-10, 750]
    assert find_multi_component_classes([statistics], organs) == ["bone", "cochlea", "tumor"]
