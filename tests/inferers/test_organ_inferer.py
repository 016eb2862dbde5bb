"""From an uncropped scan to its mask, with a small network trained on the phantoms."""

from dataclasses import replace
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext import Segmenter
from monai_ext.datasets.phantoms import make_phantom
from monai_ext.inferers import OrganInferer, organ_inferer
from monai_ext.inferers.passes import PassRunner
from monai_ext.io.volume import Volume
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks import SegmentationNetwork
from monai_ext.networks.weights import load_network
from monai_ext.transforms import ReadScand, RestoreMaskd, WindowScand
from monai_ext.transforms.resample import unwrap_meta_tensor
from monai_ext.transforms.roi import compute_volume_bbox

pytestmark = pytest.mark.slow

LIVER = 6


@pytest.fixture(scope="module")
def segment(phantom_run):
    segmenter = Segmenter(phantom_run)
    return lambda image: segmenter(image).mask.array


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(seed=1234)


def test_inferer_segments_liver_of_unseen_phantom(segment, phantom):
    scan, labels = phantom
    assert compute_dice(segment(scan) == LIVER, labels == LIVER) > 0.8


@pytest.mark.parametrize("seed", range(6))
def test_mask_is_invariant_to_axis_order(segment, phantom, seed):
    rng = np.random.default_rng(seed)
    order = np.stack([rng.permutation(3), rng.choice([-1, 1], 3)], axis=1)
    expected = segment(phantom[0])
    stored = nib.Nifti1Image(phantom[0].array, phantom[0].affine).as_reoriented(order)
    assert (segment(stored) != nib.apply_orientation(expected, order)).sum() < 0.001 * (expected > 0).sum()


def test_inferer_segments_oblique_scan(segment, phantom):
    scan, labels = phantom
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xz", [15, 25], degrees=True).as_matrix()
    to_source = np.linalg.inv(scan.affine) @ rotation @ scan.affine
    voxels = ndimage.affine_transform(scan.array, to_source, order=1, cval=-1000)
    liver = ndimage.affine_transform(labels, to_source, order=0) == LIVER
    assert compute_dice(segment(Volume(voxels, rotation @ scan.affine)) == LIVER, liver) > 0.8


def test_roi_expands_when_organ_is_truncated(segment, phantom, monkeypatch):
    scan, labels = phantom
    localize = organ_inferer.localize_organs

    def localize_without_right_side(*arguments):
        localization = localize(*arguments)
        selected = localization.points[:, 0] < localization.points[:, 0].max() - 35
        return localization._replace(
            points=localization.points[selected], label_ids=localization.label_ids[selected]
        )

    monkeypatch.setattr(organ_inferer, "localize_organs", localize_without_right_side)
    rightmost = [np.argwhere(mask == LIVER)[:, 0].max() for mask in (segment(scan), labels)]
    assert abs(rightmost[0] - rightmost[1]) <= 3


def test_specified_roi_overrides_localizer(phantom_run, phantom):
    scan, labels = phantom
    organs = np.argwhere(labels)
    start, stop = organs.min(axis=0), organs.max(axis=0)
    stop[0] -= 10
    mask = Segmenter(phantom_run, box=[start.tolist(), stop.tolist()])(scan).mask.array
    assert mask[: stop[0]].any() and not mask[stop[0] + 2 :].any()


@pytest.fixture
def network(phantom_run):
    return load_network(phantom_run / "models/model.pt")


def run_coarse_pass(network, scan, **metadata_fields):
    """Store `metadata_fields` in the weights, and return the probabilities and their ROI."""
    network.card_bytes.copy_(replace(network.metadata, **metadata_fields).to_tensor())
    image = WindowScand((-125, 275))({"scan": scan})["image"]
    probabilities, affine = unwrap_meta_tensor(
        OrganInferer(close_up=False, max_roi_expansions=0)(image[None], network)[0]
    )
    return probabilities, compute_volume_bbox(probabilities.shape[1:], affine)


def test_preprocessing_follows_weights_metadata(network, phantom):
    scan, geometry = phantom[0], replace(network.metadata.geometry, min_roi_size=[0, 0, 0])
    probabilities, roi = run_coarse_pass(network, scan, geometry=geometry)
    wider = replace(geometry, roi_margin=np.add(geometry.roi_margin, [[-5], [9]]).tolist())
    assert run_coarse_pass(network, scan, geometry=wider)[1] == pytest.approx(roi + np.array([[-5], [9]]))

    _, coarser = run_coarse_pass(network, scan, geometry=replace(geometry, localizer_spacing=7.5))
    voxels = np.diff(coarser - geometry.roi_margin, axis=0) / 7.5
    assert voxels == pytest.approx(voxels.round())

    blurred, _ = run_coarse_pass(network, scan, geometry=geometry, working_spacing=9)
    assert (blurred - probabilities).abs().max() > 0.1
    scan_bbox = compute_volume_bbox(scan.array.shape, scan.affine)
    assert run_coarse_pass(network, scan, whole_scan=True)[1] == pytest.approx(scan_bbox)


def test_inferer_detects_in_place_weight_updates(network, phantom):
    inferer, image = OrganInferer(), WindowScand((-125, 275))({"scan": phantom[0]})["image"][None]
    before = inferer(image, network)
    network.organ_head.bias.data[LIVER] += 1
    after = inferer(image, network)
    assert not torch.equal(before, after) and torch.equal(after, OrganInferer()(image, network))


def test_transforms_accept_custom_keys(network, segment, phantom):
    case = ReadScand(keys="ct", scan_keys="read")({"ct": phantom[0]})
    case = WindowScand((-125, 275), keys="read", image_keys="input")(case)
    case["output"] = OrganInferer()(case["input"][None], network)[0]
    case = RestoreMaskd("output", image_key="input", probability_keys="soft")(case)
    np.testing.assert_array_equal(case["output"][0], segment(phantom[0]))
    assert len(case["soft"]) == 15 and not {"image", "scan", "pred", "probabilities"} & case.keys()


def test_roi_does_not_expand_for_organ_near_border(real_data):
    """The stomach ends 5 mm from the anterior face of the localizer's ROI."""
    with mock.patch.object(
        PassRunner, "run_coarse_pass", autospec=True, side_effect=PassRunner.run_coarse_pass
    ) as coarse_pass:
        result = Segmenter(close_up=False)(real_data / "btcv/imagesTr/img0007.nii.gz")
    assert coarse_pass.call_count == 1
    assert {row["organ"]: row["status"] for row in result.table}["stomach"] == "ok"


def test_inferer_accepts_network_that_is_not_organ_net(network, phantom):
    class WrappedNetwork(SegmentationNetwork):
        def __init__(self, source):
            super().__init__(source.metadata)
            dropout = torch.nn.Dropout()  # changes the result unless the inferer uses eval mode
            self.layers = torch.nn.Sequential(source.encoder, source.decoder, dropout, source.organ_head)

        def forward(self, image):
            return self.layers(image)

    wrapped = WrappedNetwork(network).train()
    wrapped.locator = WrappedNetwork(network.locator).train()
    inferer, image = OrganInferer("float32"), WindowScand((-125, 275))({"scan": phantom[0]})["image"][None]
    actual, expected = (inferer(image, model).argmax(1) for model in (wrapped, network))
    assert (actual != expected).sum() < 0.001 * (expected > 0).sum()
    assert wrapped.training
