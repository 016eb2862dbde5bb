"""`python -m monai_ext export`, and the example that segments with its files."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.datasets.phantoms import make_phantom
from monai_ext.networks.weights import load_network, save_weights
from monai_ext.organs import ORGANS
from tests.ecosystem.builders import copy_narrow_bundle, edit_json, write_random_weights

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
SCAN, LABELS = make_phantom(7, (5.0, 5.0, 5.0))


@pytest.fixture(scope="module")
def export_dir(phantom_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert main(["export", str(phantom_run), str(directory)]) == 0
    return directory


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Return a function that segments a nibabel image while torch, MONAI and monai_ext cannot be imported."""
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")

    def segment_image(directory, image):
        paths = [str(path) for path in (directory, tmp_path / "scan.nii", tmp_path / "mask.nii")]
        nib.save(image, paths[1])
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["", *paths])
            for name in [name for name in sys.modules if name.startswith(("torch", "monai"))]:
                patch.setitem(sys.modules, name, None)
            runpy.run_path(str(CHECKOUT / "examples" / "segment_onnx.py"), run_name="__main__")
        mask = nib.load(paths[2])
        np.testing.assert_allclose(mask.affine, image.affine, atol=1e-4)
        assert mask.get_data_dtype() == np.uint8
        return np.array(mask.dataobj)

    return segment_image


def assert_masks_match(mask, expected):
    assert expected.any()
    assert (mask != expected).sum() < 0.002 * np.count_nonzero(expected)


def build_long_scan():
    return nib.Nifti1Image(np.pad(SCAN.array, [(0, 0), (0, 0), (70, 30)], "edge"), SCAN.affine)


def build_oblique_scan():
    rotation = nib.affines.from_matvec(Rotation.from_euler("xz", [6, -9], degrees=True).as_matrix())
    return nib.Nifti1Image(SCAN.array, rotation @ SCAN.affine).as_reoriented([[2, -1], [0, -1], [1, 1]])


def build_fine_scan():
    """Return 0.7 mm voxels from right to left, which are averaged in pairs with one left over."""
    array = np.repeat(SCAN.array, 7, axis=0)
    image = nib.Nifti1Image(array[: len(array) - 1 | 1], SCAN.affine @ np.diag([1 / 7, 1, 1, 1]))
    return image.as_reoriented([[0, -1], [1, 1], [2, 1]])


@pytest.mark.parametrize("build_scan", [build_long_scan, build_oblique_scan, build_fine_scan])
def test_example_matches_segmenter(build_scan, export_dir, phantom_run, run_example):
    image = build_scan()
    expected = Segmenter(phantom_run, precision="float32")(image).mask.array
    assert_masks_match(run_example(export_dir, image), expected)


def test_example_matches_segmenter_with_2d_whole_scan_weights(tmp_path, run_example):
    bundle = copy_narrow_bundle("unet2d_complementary", tmp_path / "bundle")
    config_path = bundle / "configs" / "inference.json"
    network_def = json.loads(config_path.read_text())["network_def"] | {"locator_features": [2, 4]}
    edit_json(config_path, network_def=network_def, clean_up=False)
    network = write_random_weights(bundle)
    network.record_training(ORGANS[:-1], [32, 32], phantoms=True, close_up=True, whole_scan=True)
    with torch.no_grad():  # Random weights must favor an organ that starts the refinement pass.
        network.organ_head.bias[ORGANS.index("pancreas") + 1] += 2
    save_weights(network, bundle / "models" / "model.pt")
    assert main(["export", str(bundle), str(tmp_path / "export")]) == 0
    image = nib.Nifti1Image(SCAN.array, SCAN.affine).slicer[:, :, 30:50]
    expected = Segmenter(bundle, precision="float32")(image).mask.array
    assert_masks_match(run_example(tmp_path / "export", image), expected)


def test_export_of_own_network_matches_eager_torch(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    bundle = copy_narrow_bundle("unet", tmp_path / "bundle")
    backbone = {"init_filters": 8, "out_channels": 15, "blocks_down": [1, 1], "blocks_up": [1]}
    network_def = {"backbone": {"_target_": "SegResNet", **backbone}, "organs": "@organs"}
    edit_json(
        bundle / "configs" / "inference.json",
        network_def={"_target_": "monai_ext.networks.BackboneNet", "locator_features": [2], **network_def},
    )
    network = write_random_weights(bundle)
    network.record_training(ORGANS[:-1], [32] * 3, phantoms=False, close_up=True)
    save_weights(network, bundle / "models" / "model.pt")
    assert main(["export", str(bundle), str(tmp_path / "export")]) == 0
    image = torch.rand(1, 1, 32, 32, 48)
    session = onnxruntime.InferenceSession(tmp_path / "export" / "network.onnx")
    (probabilities,) = session.run(["probabilities"], {"image": image.numpy()})
    np.testing.assert_allclose(probabilities, network(image).softmax(1).detach(), atol=1e-4)
    assert not probabilities[:, -1].any()  # the untrained organ


def test_example_writes_empty_mask_without_abdomen(export_dir, run_example, capsys):
    assert not run_example(export_dir, nib.Nifti1Image(np.full_like(SCAN.array, -1000), SCAN.affine)).any()
    assert "No abdomen" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("image", "changes", "message"),
    [
        (nib.Nifti1Image(LABELS, SCAN.affine), {}, "not a CT"),
        (nib.Nifti1Image(SCAN.array, None), {}, "sform or a qform"),
        (nib.Nifti1Image(SCAN.array, SCAN.affine), {"channels": ["T2"]}, "T2"),
        (nib.Nifti1Image(SCAN.array, SCAN.affine), {"patch_spacing": [1, 1, 1]}, "patch_spacing"),
        (nib.Nifti1Image(SCAN.array, SCAN.affine), {"custom_transforms": ["Flipd"]}, "Flipd"),
    ],
)
def test_example_rejects_unsupported_input(image, changes, message, export_dir, run_example, tmp_path):
    directory = shutil.copytree(export_dir, tmp_path / "export")
    edit_json(directory / "pipeline.json", **changes)
    with pytest.raises(SystemExit, match=message):
        run_example(directory, image)
    assert not (tmp_path / "mask.nii").exists()


def test_exported_programs_match_eager_torch_at_other_sizes(export_dir, phantom_run):
    network = load_network(phantom_run / "models" / "model.pt").requires_grad_(False)
    for name, module, shape in (
        ("network", network, (32, 32, 80)),
        ("localizer", network.locator, (32, 40, 48)),
    ):
        image = torch.rand(1, 1, *shape)
        outputs = torch.export.load(export_dir / f"{name}.pt2").module()(image)
        torch.testing.assert_close(outputs, {"probabilities": module(image).softmax(1)})


def test_export_contains_no_local_paths(export_dir):
    paths = list(export_dir.iterdir())
    assert len(paths) == 5
    assert not [path.name for path in paths if bytes(CHECKOUT) in path.read_bytes()]


def test_export_rejects_bundle_without_weights(tmp_path, capsys):
    assert main(["export", str(copy_narrow_bundle("unet", tmp_path / "bundle")), str(tmp_path / "export")])
    assert "needs training first" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
