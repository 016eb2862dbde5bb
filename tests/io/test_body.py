import numpy as np
import pytest
from scipy import ndimage

from monai_ext.io.body import measure_body
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume

WINDOWS = [(-1024, 3071), (-125, 275)]


def make_cylinder(core_hu, shell_hu, noise_hu, window):
    """Return a blurred, noisy cylinder in air, 30 cm in diameter, with a core of 22 cm."""
    radius = 2 * np.hypot(*np.ogrid[-90:90, -85:85])
    plane = ndimage.gaussian_filter(
        np.select([radius < 110, radius < 150], [core_hu, shell_hu], -1000.0), 0.7
    )
    array = plane[..., None] + np.random.default_rng(0).normal(0, noise_hu, (*plane.shape, 6))
    return Volume(array.clip(*window), np.diag([2.0, 2, 5, 1]))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("noise_hu", [0, 10])
@pytest.mark.parametrize("fat_hu", [-100, -30, -15, -10, -6])
def test_measure_body_detects_normal_and_edematous_fat(fat_hu, noise_hu, window):
    assert measure_body(make_cylinder(45, fat_hu, noise_hu, window), "ct").has_fat


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("core_hu", "shell_hu"),
    [(0, 0), (-8, -8), (45, 45), (60, 0)],
    ids=["water", "offset", "gel", "iodine_map"],
)
def test_measure_body_finds_no_fat_in_phantom(core_hu, shell_hu, window):
    assert not measure_body(make_cylinder(core_hu, shell_hu, 5, window), "ct").has_fat


def test_measure_body_detects_fat_at_minus_10_hu_in_real_scan(real_data):
    scan = read_scan(real_data / "other/abdomen_3mm/ct.nii.gz")
    array = np.where((scan.array > -200) & (scan.array < -10), -10, scan.array)
    assert measure_body(Volume(array, scan.affine), "ct").has_fat
