from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.datasets.fingerprints import compute_fingerprint, matches_any_fingerprint
from monai_ext.datasets.phantoms import make_phantom
from monai_ext.io.scans import read_scan
from monai_ext.io.volume import Volume
from monai_ext.networks.weights import append_training_fingerprints, read_training_fingerprints


def test_fingerprint_is_unique_and_invariant_to_axis_order():
    scan, *others = (make_phantom(seed, (8.0, 7.0, 9.0))[0] for seed in range(6))
    for axes, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        stored = nib.Nifti1Image(scan.array, scan.affine).as_reoriented(np.stack([axes, signs], axis=1))
        assert np.array_equal(
            compute_fingerprint(Volume(np.asarray(stored.dataobj), stored.affine)), compute_fingerprint(scan)
        )
    assert not matches_any_fingerprint(
        compute_fingerprint(scan), np.array([compute_fingerprint(other) for other in others])
    )


@pytest.mark.slow
def test_fingerprint_survives_windowing_and_distinguishes_phases(real_data):
    scan = read_scan(real_data / "other/dicom_jpeg2000/series")
    halved = scan.array.reshape(256, 2, 256, 2, -1).mean(axis=(1, 3)).clip(-125, 275).round()
    assert matches_any_fingerprint(
        compute_fingerprint(Volume(halved, scan.affine)), compute_fingerprint(scan)
    )
    first, second = (compute_fingerprint(read_scan(path)) for path in real_data.glob("tcia/images/hcc_002_*"))
    assert not matches_any_fingerprint(first, second)


def test_weights_store_fingerprints_and_remain_loadable(tmp_path):
    path, scans = tmp_path / "model.pt", np.random.default_rng(0).integers(-1, 2, (1200, 512))
    torch.save({"bias": torch.ones(2)}, path)
    assert not len(read_training_fingerprints(path))
    append_training_fingerprints(path, scans[:1000])
    append_training_fingerprints(path, scans[1000:])
    assert sorted(read_training_fingerprints(path).tolist()) == sorted(scans.tolist())
    assert torch.load(path, weights_only=True)["bias"].tolist() == [1, 1]
