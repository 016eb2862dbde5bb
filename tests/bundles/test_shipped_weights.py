"""The shipped weights, on real CT."""

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext import Segmenter
from monai_ext.datasets.fingerprints import compute_fingerprint, matches_any_fingerprint
from monai_ext.errors import InputError
from monai_ext.io.labels import read_label_map, resample_labels
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks._fast import convolution
from monai_ext.networks._fast.int8 import can_run_int8
from monai_ext.networks.weights import load_network, read_training_fingerprints
from monai_ext.zoo.catalog import CATALOG, find_bundle

pytestmark = pytest.mark.slow

TOTALSEGMENTATOR_IDS = {"spleen": 1, "left_kidney": 3, "liver": 5}
EXTERNAL_SCAN = "other/abdomen_3mm/ct.nii.gz"
needs_x86 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 needs an x86 CPU")


def compute_agreement(mask, expected):
    return (mask == expected)[(mask > 0) | (expected > 0)].mean()


@pytest.fixture(scope="module")
def segment():
    return Segmenter()


@pytest.fixture(scope="module")
def float32_mask(real_data):
    return Segmenter(precision="float32")(real_data / EXTERNAL_SCAN).mask.array


@pytest.mark.parametrize("name", CATALOG)
def test_weights_record_training_fingerprints(real_data, name):
    fingerprints = read_training_fingerprints(find_bundle(name) / "models" / "model.pt")
    assert len(fingerprints) == 36
    assert matches_any_fingerprint(
        compute_fingerprint(read_scan(real_data / "btcv" / "imagesTr" / "img0039.nii.gz")), fingerprints
    )


def test_refinement_pass_extends_long_organs_into_chest(segment, real_data):
    scan = real_data / "btcv" / "imagesTr" / "img0040.nii.gz"
    refined, coarse = (segmenter(scan).mask.array for segmenter in (segment, Segmenter(close_up=False)))
    liver_top = np.argwhere(refined == 6)[:, 2].max()
    for organ in (5, 10):  # The slices are 3 mm apart.
        assert np.argwhere(refined == organ)[:, 2].max() > liver_top + 25
        assert np.argwhere(coarse == organ)[:, 2].max() < liver_top + 20


@pytest.mark.parametrize(
    ("directory", "image", "organs"),
    [
        ("abdomen_3mm", "ct.nii.gz", ["liver", "spleen", "left_kidney"]),
        ("dicom_jpeg2000", "series", ["liver", "spleen"]),
    ],
)
def test_weights_generalize_to_another_hospital(segment, real_data, directory, image, organs):
    result = segment(real_data / "other" / directory / image)
    labels = resample_labels(read_label_map(real_data / "other" / directory / "labels.nii.gz"), result.mask)
    for organ in organs:
        assert compute_dice(result.organ_mask(organ).array > 0, labels == TOTALSEGMENTATOR_IDS[organ]) >= 0.9
    statuses = {row["organ"]: row["status"] for row in result.table}
    assert statuses["liver"] == "cut off" and "not trained" not in statuses.values()


def test_bfloat16_agrees_with_float32(real_data, float32_mask, monkeypatch):
    def emulate_bfloat16(function):
        """Rounded operands, summed in float32. torch's own emulation takes minutes."""
        return lambda *operands, **options: function(*(x.float() for x in operands), **options).to(
            operands[0].dtype
        )

    monkeypatch.setattr(torch, "bmm", emulate_bfloat16(torch.bmm))
    for name in ("conv2d", "_convolve_slab"):
        monkeypatch.setattr(convolution, name, emulate_bfloat16(getattr(convolution, name)))
    mask = Segmenter(precision="bfloat16")(real_data / EXTERNAL_SCAN).mask.array
    assert compute_agreement(mask, float32_mask) >= 0.999


@needs_x86
@pytest.mark.parametrize("name", CATALOG)
def test_shipped_3d_weights_run_in_int8(name):
    network = load_network(find_bundle(name) / "models" / "model.pt")
    assert can_run_int8(network) == (CATALOG[name].spatial_dims == 3)


@needs_x86
def test_default_int8_agrees_with_float32(segment, real_data, float32_mask):
    mask = segment(real_data / EXTERNAL_SCAN).mask.array
    assert 0.995 <= compute_agreement(mask, float32_mask) < 1
    for label_id in np.unique(float32_mask):
        assert compute_dice(mask == label_id, float32_mask == label_id) > 0.97


def test_int8_is_refused_for_weights_without_activation_ranges(phantom_run, phantom_dir):
    with pytest.raises(InputError, match="int8 needs the unmodified weights"):
        Segmenter(phantom_run, precision="int8")(next((phantom_dir / "imagesTs").iterdir()))


def test_neck_and_pelvis_have_no_organs(segment, real_data):
    pelvis = nib.load(real_data / "btcv" / "imagesTr" / "img0007.nii.gz").slicer[:, :, :55]
    for scan in (real_data / "other" / "neck_oblique" / "ct.nii.gz", pelvis):
        assert not segment(scan).mask.array.any()


def test_masks_do_not_depend_on_scan_extent(segment, real_data):
    scan = read_scan(real_data / "btcv" / "imagesTr" / "img0040.nii.gz")
    full = segment(scan).mask.array[:, :, 55:145]
    shifted = scan.affine @ nib.affines.from_matvec(np.eye(3), [0, 0, 55])
    part = segment(Volume(scan.array[:, :, 55:145], shifted)).mask.array
    for organ in (1, 3, 6, 7):
        assert compute_dice(full == organ, part == organ) > 0.93
