import tracemalloc

import numpy as np
import pytest

from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS
from monai_ext.pictures import save_figure, three_planes
from tests.datasets import builders as b


def make_liver_figure(axes="RAS", name="mask", title="title"):
    scan, liver = (
        b.reorient_array(a, axes) for a in (b.make_scan_array(), b.make_label_array((0, 0, 0, 0, 0, 6, 0, 0)))
    )
    return three_planes(
        Volume(np.asarray(scan.dataobj), scan.affine), {name: np.asarray(liver.dataobj)}, ORGANS, title
    )


@pytest.mark.parametrize("axes", ["RAS", "LPS", "SLA", "PIR"])
def test_three_planes_uses_radiological_convention(axes):
    # The liver spans 28-44 of 48 mm rightwards, 9-36 of 60 mm forwards and 30-55 of 60 mm upwards.
    expected = [("RL", 48, [4, 9], [20, 36]), ("RL", 48, [4, 30], [20, 55]), ("AP", 60, [24, 30], [51, 55])]
    for panel, (sides, width, low, high) in zip(make_liver_figure(axes).axes, expected, strict=True):
        ends = np.concatenate(panel.collections[0].get_segments())
        np.testing.assert_allclose([ends.min(0), ends.max(0)], [low, high])
        assert (panel.get_xlim(), panel.get_ylim(), panel.get_aspect()) == ((0, width), (0, 60), 1)
        assert "".join(t.get_text() for t in sorted(panel.texts, key=lambda t: t.get_position())) == sides
        pixels = panel.images[0].get_array()
        column, row = (ends.mean(0) / (width, 60) * pixels.shape[::-1]).astype(int)
        assert pixels[row, column] > 50


def test_three_planes_does_not_parse_mathtext(tmp_path):
    save_figure(make_liver_figure(name=r"$\nope{$", title=r"$a_$ <b>"), tmp_path / "view.png")
    assert (tmp_path / "view.png").read_bytes().startswith(b"\x89PNG")


def test_three_planes_draws_row_for_empty_mask():
    empty = np.zeros(b.SHAPE, np.uint8)
    figure = three_planes(Volume(b.make_scan_array(), b.AFFINE), {"a": empty, "b": empty}, ORGANS, "")
    assert [len(panel.collections) for panel in figure.axes] == [0] * 6
    assert len(figure.legends[0].get_texts()) == 14


def test_three_planes_does_not_copy_scan():
    make_liver_figure()
    shape, column = (512, 512, 1500), np.zeros(1500, np.uint8)
    column[700:720] = 6
    scan = Volume(np.broadcast_to(np.int16(0), shape), np.diag([-0.8, 0.8, 1, 1]))
    tracemalloc.start()
    three_planes(scan, {"mask": np.broadcast_to(column, shape)}, ORGANS, "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.prod(shape) / 10
