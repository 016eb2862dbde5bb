"""MONAI Label's real server, through its HTTP interface: `make test-label`."""

import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

pytest.importorskip("monailabel", reason="needs MONAI Label's environment: make test-label")

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.organs import ORGANS
from monai_ext.zoo.catalog import CATALOG
from tests.ecosystem.builders import copy_narrow_bundle
from tests.ecosystem.label_server import start_label_server

pytestmark = pytest.mark.slow

ORDERS = ("RAS", "LPS", "SLA")
IDS = {organ: label_id for label_id, organ in enumerate(ORGANS, 1)}
BTCV_IDS = {
    "spleen": 1,
    "pancreas": 11,
    "left_kidney": 3,
    "gallbladder": 4,
    "esophagus": 5,
    "liver": 6,
    "stomach": 7,
}


def read_btcv_case(real_data, index, organs=BTCV_IDS):
    """A training scan's path, and its labels for `organs` in the model's ids."""
    case = json.loads((real_data / "btcv" / "dataset.json").read_text())["training"][index]
    source = nib.load(real_data / "btcv" / case["label"])
    table = np.zeros(256, np.uint8)
    table[[BTCV_IDS[organ] for organ in organs]] = [IDS[organ] for organ in organs]
    labels = table[np.rint(source.dataobj).astype(np.uint8)]
    return real_data / "btcv" / case["image"], nib.Nifti1Image(labels, source.affine)


@pytest.fixture(scope="module")
def root_dir(tmp_path_factory, real_data):
    """The app, with all ten shipped bundles and a narrow 2D one, and the studies."""
    root_dir = tmp_path_factory.mktemp("label") / "my app #1"
    (root_dir / "studies").mkdir(parents=True)
    for bundle in [
        *CATALOG,
        copy_narrow_bundle("unet2d_complementary", root_dir / "slices", (8, 16, 32), 48),
    ]:
        assert main(["label-add", str(bundle), str(root_dir / "app")]) == 0
    assert main(["label-add", "unet_tsd", str(root_dir / "app"), "--name", "tuned"]) == 0
    assert main(["label-add", "unet_tsd", str(root_dir / "app"), "--name", "mixed_up"]) == 0
    scan = nib.load(real_data / "other" / "abdomen_3mm" / "ct.nii.gz")
    for order in ORDERS:
        reoriented = scan.as_reoriented(ornt_transform(io_orientation(scan.affine), axcodes2ornt(order)))
        nib.save(reoriented, root_dir / "studies" / f"{order}.nii.gz")
    for name, flip in (("mirrored", np.s_[::-1]), ("prone", np.s_[::-1, ::-1])):
        nib.save(
            nib.Nifti1Image(scan.get_fdata()[flip], scan.affine), root_dir / "studies" / f"{name}.nii.gz"
        )
    for index in (0, 1):
        shutil.copyfile(read_btcv_case(real_data, index)[0], root_dir / "studies" / f"case{index}.nii.gz")
    return root_dir


@pytest.fixture(scope="module")
def server(root_dir):
    with start_label_server(root_dir / "app", root_dir / "studies", root_dir.parent) as running:
        yield running


@pytest.fixture
def submit(server, real_data, tmp_path):
    submitted = []

    def submit(index, organs=BTCV_IDS):
        nib.save(read_btcv_case(real_data, index, organs)[1], tmp_path / "label.nii.gz")
        server.submit(f"case{index}", tmp_path / "label.nii.gz")
        submitted.append(f"case{index}")

    yield submit
    for image in submitted:
        server.withdraw(image)


@pytest.fixture
def request_mask(server, root_dir, tmp_path):
    def request_mask(model, image, **params):
        reply = server.infer(model, image, **params)
        assert reply.status_code == 200, server.log.read_text()[-3000:]
        (tmp_path / "reply.nii.gz").write_bytes(reply.content)
        mask, scan = nib.load(tmp_path / "reply.nii.gz"), nib.load(root_dir / "studies" / f"{image}.nii.gz")
        assert mask.get_data_dtype() == np.uint8
        np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-3)
        return np.asarray(mask.dataobj)

    return request_mask


def segment_locally(bundle, scan, **settings):
    return Segmenter(bundle, **settings)(scan).mask.array


def get_error_detail(reply):
    assert reply.status_code == 422
    return reply.json()["detail"]


def read_state_and_metadata(path):
    state = torch.load(path)
    return state, ModelMetadata.from_tensor(state["card_bytes"])


def test_info_lists_all_bundles_and_organs(server):
    info = server.info()
    for name, spec in CATALOG.items():
        assert info["models"][name]["labels"] == IDS
        assert info["models"][name]["dimension"] == spec.spatial_dims
        assert info["models"][name]["config"]["clean_up"] is True
        assert name in info["trainers"]


def test_server_is_loopback_only_without_cors(server):
    assert {connection.laddr.ip for connection in server.process.net_connections()} == {"127.0.0.1"}
    assert not [name for name in server.info()["models"] if name.startswith("sam")]
    cross_origin_reply = server.client.get("/info/", headers={"Origin": "http://127.0.0.1:1"})
    assert "access-control-allow-origin" not in cross_origin_reply.headers


@pytest.mark.parametrize("order", ORDERS)
def test_mask_matches_segment_command(request_mask, root_dir, tmp_path, order):
    assert (
        main(["segment", str(root_dir / "studies" / f"{order}.nii.gz"), str(tmp_path / "mask.nii.gz")]) == 0
    )
    expected = np.asarray(nib.load(tmp_path / "mask.nii.gz").dataobj)
    assert (expected == IDS["liver"]).any()
    np.testing.assert_array_equal(request_mask("unet_tsd", order), expected)


def test_slicer_request_returns_nrrd(server, root_dir, tmp_path):
    options = server.info()["models"]["unet_tsd"]["config"]
    defaults = {key: value[0] if isinstance(value, list) else value for key, value in options.items()}
    reply = server.infer("unet_tsd", "SLA", **defaults, result_extension=".nrrd", result_dtype="uint8")
    (tmp_path / "reply.nrrd").write_bytes(reply.raise_for_status().content)
    mask, scan = sitk.ReadImage(tmp_path / "reply.nrrd"), sitk.ReadImage(root_dir / "studies" / "SLA.nii.gz")
    assert mask.IsSameImageGeometryAs(scan, 1e-4, 1e-4)
    expected = segment_locally("unet_tsd", root_dir / "studies" / "SLA.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(mask).T, expected)


def test_options_apply_to_one_request(server, request_mask, root_dir):
    options = {"clean_up": False, "precision": "float32"}
    expected = segment_locally("unet_tsd", root_dir / "studies" / "RAS.nii.gz", **options)
    np.testing.assert_array_equal(request_mask("unet_tsd", "RAS", **options), expected)
    assert "Unknown precision 'float8'" in get_error_detail(
        server.infer("unet_tsd", "RAS", precision="float8")
    )
    assert server.infer("unet_tsd", "RAS").status_code == 200


def test_wrong_orientation_is_rejected_or_flagged(server, request_mask):
    expected = request_mask("unet_tsd", "RAS")
    assert "--orientation LAS" in get_error_detail(server.infer("unet_tsd", "mirrored"))
    corrected = request_mask("unet_tsd", "mirrored", orientation="LAS")
    assert compute_dice(corrected[::-1] == IDS["spleen"], expected == IDS["spleen"]) > 0.98
    reply = server.client.post("/infer/unet_tsd", params={"image": "prone", "output": "json"}).json()
    assert reply["status"] == "review" and "lies as LPS" in reply["reason"]


@pytest.mark.parametrize("name", CATALOG)
def test_server_segments_with_each_shipped_bundle(request_mask, real_data, name):
    mask = request_mask(name, "RAS")
    reference = np.asarray(nib.load(real_data / "other" / "abdomen_3mm" / "labels.nii.gz").dataobj)
    for organ, reference_id in (("spleen", 1), ("right_kidney", 2), ("liver", 5), ("aorta", 52)):
        assert compute_dice(mask == IDS[organ], reference == reference_id) > 0.8, organ


def test_untrained_bundle_reports_missing_weights(server):
    assert "no trained weights" in get_error_detail(server.infer("slices", "RAS"))


def test_mismatched_weights_are_rejected(server, root_dir):
    weights = root_dir / "app" / "model" / "mixed_up" / "models" / "model.pt"
    state = torch.load(weights)
    torch.save({key: value for key, value in state.items() if not key.startswith("decoder.")}, weights)
    assert "The weights do not fit the network" in get_error_detail(server.infer("mixed_up", "RAS"))

    shutil.copyfile(root_dir / "app" / "model" / "attunet" / "models" / "model.pt", weights)
    assert "trained with architecture 3D attention" in get_error_detail(server.infer("mixed_up", "RAS"))


def test_fine_tuning_on_one_partial_label(server, submit, request_mask, root_dir):
    bundle = root_dir / "app" / "model" / "tuned"
    previous_bytes = (bundle / "models" / "model.pt").read_bytes()
    previous, previous_metadata = read_state_and_metadata(bundle / "models" / "model.pt")
    before = request_mask("tuned", "RAS")

    submit(0, ["spleen"])
    assert server.train("tuned", max_epochs=3, val_split=0) == "DONE", server.log.read_text()[-3000:]

    state, metadata = read_state_and_metadata(bundle / "models" / "model.pt")
    # What was measured with the served weights does not apply to the new ones.
    assert metadata == replace(previous_metadata, calibration=None, activation_ranges=None)
    assert all(torch.equal(state[key], previous[key]) for key in state if "running_" in key)
    after = request_mask("tuned", "RAS")
    assert (after != before).any()
    (run,) = (bundle / "runs").iterdir()
    np.testing.assert_array_equal(after, segment_locally(run, root_dir / "studies" / "RAS.nii.gz"))
    for organ in ("spleen", "liver", "left_kidney"):
        assert compute_dice(after == IDS[organ], before == IDS[organ]) > 0.9

    assert "BTCV" in json.loads((bundle / "configs" / "metadata.json").read_text())["first_trained_on"]
    (backup,) = (bundle / "models").glob("model_before_*.pt")
    assert backup.read_bytes() == previous_bytes
    np.testing.assert_array_equal(request_mask("tuned", "RAS", model_filename=backup.name), before)


def test_2d_bundle_trains_from_scratch_then_fine_tunes(server, submit, request_mask, root_dir, real_data):
    bundle = root_dir / "app" / "model" / "slices"
    submit(0, ["liver", "spleen"])
    submit(1, ["liver", "left_kidney"])
    # Slicer sends an empty run id, with which MONAI evaluates the whole config.
    assert server.train("slices", max_epochs=25, run_id="") == "DONE", server.log.read_text()[-3000:]

    (run,) = (bundle / "runs").iterdir()
    _, metadata = read_state_and_metadata(bundle / "models" / "model.pt")
    assert (metadata.trained_organs, metadata.grid, metadata.phantoms) == (
        ["spleen", "left_kidney", "liver"],
        [48, 48],
        False,
    )
    first = request_mask("slices", "case0")
    assert (first == IDS["liver"]).any()
    for order in ORDERS:
        expected = segment_locally(run, root_dir / "studies" / f"{order}.nii.gz")
        np.testing.assert_array_equal(request_mask("slices", order), expected)

    assert server.train("slices", max_epochs=2, val_split=0.5) == "DONE", server.log.read_text()[-3000:]
    assert read_state_and_metadata(bundle / "models" / "model.pt")[1] == metadata
    assert (request_mask("slices", "case0") != first).any()
    backup = max((bundle / "models").glob("model_before_*.pt"))
    assert backup.read_bytes() == (run / "models" / "model.pt").read_bytes()
