"""Results of synthetic masks with known volumes and positions."""

from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext.errors import InputError
from monai_ext.io.masks import get_organ_color
from monai_ext.io.tables import read_csv
from monai_ext.io.volume import Volume
from monai_ext.results.outputs import Outputs
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store import save_result
from monai_ext.transforms.resample import make_meta_tensor
from monai_ext.visualization import LINE_HEIGHT, PADDING, PANEL_SIZE

ORGANS = ["liver", "spleen", "gallbladder", "duodenum"]
AFFINE = from_matvec(np.diag([2.0, 2.5, 4.0]), [-60, -60, 30])
SHAPE = (60, 48, 20)


@pytest.fixture(autouse=True)
def disable_plausible_ranges(monkeypatch):
    monkeypatch.setattr("monai_ext.results.quality_control.PLAUSIBLE_RANGES", {})


def make_result(
    liver=np.s_[35:45, 20:28, 5:10], roi=np.s_[:, :, :], circle=False, flip=False, scores=None, **outputs
):
    """Build a result with the liver at the patient's right and the spleen at the left."""
    values = np.random.default_rng(0).integers(-90, -70, SHAPE, dtype=np.int16)
    labels = np.zeros(SHAPE, np.uint8)
    labels[liver], values[liver] = 1, 100
    labels[15:20, 22:26, 6:8], values[15:20, 22:26, 6], values[15:20, 22:26, 7] = 2, 40, 61
    if circle:
        i, j = np.ogrid[:60, :48]
        outside = np.hypot(2 * (i - 29.5), 2.5 * (j - 23.5)) > 45
        labels[outside], values[outside] = 0, -3024
    one_hot = torch.eye(5)[torch.from_numpy(labels[roi]).long()].movedim(-1, 0)
    corner = from_matvec(np.eye(3), [axis.start or 0 for axis in roi])
    affine = AFFINE @ from_matvec(np.diag([-1, 1, 1]), [59, 0, 0]) if flip else AFFINE
    values, labels = (np.ascontiguousarray(array[::-1]) if flip else array for array in (values, labels))
    case = {"scan": Volume(values, affine), "pred": torch.from_numpy(labels)[None]}
    model = ModelInfo(Path("model.pt"), ORGANS, ORGANS[:3], ORGANS)
    case["probabilities"] = make_meta_tensor(one_hot, AFFINE @ corner) if scores is None else scores
    return Segmentation(case, None, model, partial(save_result, outputs=Outputs(**outputs)))


def test_table_distinguishes_not_found_from_not_trained(tmp_path):
    result = make_result(organ_masks=True)
    result.save(tmp_path)
    assert [list(row.values())[1:6] for row in read_csv(tmp_path / "volumes.csv")] == [
        ["liver", "1", "8.0", "100.0", "ok"],
        ["spleen", "2", "0.8", "50.5", "ok"],
        ["gallbladder", "3", "", "", "not found"],
        ["duodenum", "4", "", "", "not trained"],
    ]
    assert {path.name for path in (tmp_path / "organs/scan").iterdir()} == {f"{o}.nii.gz" for o in ORGANS[:3]}
    assert str(result).splitlines()[-1].split() == ["duodenum", "not", "trained"]
    assert (result.status, result.reason) == ("ok", "")
    with pytest.raises(InputError, match="duodenum"):
        result.probability("duodenum")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ({"liver": np.s_[35:45, 20:28, 15:]}, "cut off"),
        ({"liver": np.s_[35:45, :8, 5:10]}, "cut off"),
        ({"roi": np.s_[5:45, 5:40, 2:15]}, "cut off"),
        ({"roi": np.s_[5:46, 5:40, 2:15]}, "ok"),
        ({"liver": np.s_[45:55, 20:28, 5:10], "circle": True}, "cut off"),
        ({"liver": np.s_[45:55, 20:28, 5:10]}, "ok"),
        ({"circle": True}, "ok"),
    ],
)
def test_table_marks_truncated_organs(arguments, status):
    liver, spleen, *_ = make_result(**arguments).table
    assert (liver["status"], spleen["status"]) == (status, "ok") and liver["volume_ml"] > 0


@pytest.mark.parametrize("flip", [False, True])
def test_probability_is_on_scan_grid(flip):
    result = make_result(roi=np.s_[5:50, 7:40, 2:15], flip=flip)
    np.testing.assert_allclose(result.probability("liver").array, result.mask.array == 1, atol=1e-5)


@pytest.mark.parametrize("degrees", [0, 20])
def test_saved_probability_matches_dense_interpolation(tmp_path, degrees):
    random = np.random.default_rng(0)
    liver = random.random((70, 40, 36), np.float32) * (random.random((70, 40, 36)) < 0.001) + np.float32(1e-3)
    rotation = Rotation.from_euler("xz", [degrees, degrees], degrees=True).as_matrix()
    affine = from_matvec(rotation * [1.5, 2.5, 2.0], [-40, -50, 20])
    scores = torch.zeros(5, *liver.shape)
    scores[0], scores[1] = torch.from_numpy(1 - liver), torch.from_numpy(liver)
    make_result(scores=make_meta_tensor(scores, affine), probabilities=True).save(tmp_path)
    to_source = np.linalg.solve(affine, AFFINE)
    expected = ndimage.affine_transform(liver, to_source, output_shape=SHAPE, order=1, mode="grid-constant")
    written = nib.load(tmp_path / "probabilities/scan/liver.nii.gz").get_fdata()
    assert expected.max() > 0.3
    np.testing.assert_allclose(written, expected, atol=0.51 / 255)


@pytest.mark.parametrize("flip", [False, True])
def test_preview_uses_radiological_convention(tmp_path, flip):
    make_result(flip=flip).save(tmp_path)
    top = PADDING + LINE_HEIGHT
    axial = np.asarray(Image.open(tmp_path / "previews/scan.png"))[
        top : top + PANEL_SIZE, PADDING : PADDING + PANEL_SIZE
    ]
    for organ, span in (("liver", (15, 25)), ("spleen", (40, 45))):
        columns = np.nonzero((axial == get_organ_color(organ)).all(axis=-1))[1]
        np.testing.assert_allclose([columns.min(), columns.max()], np.multiply(span, PANEL_SIZE / 60), atol=2)
