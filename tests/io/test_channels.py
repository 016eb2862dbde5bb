import nibabel as nib
import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.io.channels import load_scan
from monai_ext.io.discovery import compute_source_digest, find_scans, group_channel_files

CHANNELS = ["T1", "T2"]
AFFINE = np.diag([1.0, 2, 3, 1])
VOXELS = np.random.default_rng(0).uniform(0, 3000, (6, 5, 4, 2)).astype(np.float32)


def write_numbered_files(directory, voxels=VOXELS):
    for index in range(2):
        nib.save(nib.Nifti1Image(voxels[..., index], AFFINE), directory / f"a_000{index}.nii.gz")
    return directory / "a_0000.nii.gz"


def test_load_scan_reads_4d_and_numbered_files_alike(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    nib.save(image, tmp_path / "b_0000.nii.gz")
    for source in (write_numbered_files(tmp_path), tmp_path / "b_0000.nii.gz", image):
        scan = load_scan(source, CHANNELS)
        names, arrays = zip(*scan.channels, strict=True)
        assert list(names) == CHANNELS and np.array_equal(np.stack(arrays, -1), VOXELS)
        assert np.array_equal(scan.affine, AFFINE)


def test_load_scan_rejects_wrong_channels(tmp_path):
    path = write_numbered_files(tmp_path)
    with pytest.raises(InputError, match="not Hounsfield units"):
        load_scan(path, ["T1", "CT"])
    with pytest.raises(InputError, match=r"a_0002\.nii\.gz: no such file"):
        load_scan(path, [*CHANNELS, "FLAIR"])
    with pytest.raises(InputError, match=r"has 1 channel\(s\), not the 2 of T1, T2"):
        load_scan(tmp_path / "a_0001.nii.gz", CHANNELS)
    nib.save(nib.Nifti1Image(VOXELS[..., 1], np.eye(4)), tmp_path / "a_0001.nii.gz")
    with pytest.raises(InputError, match="T2 is on another grid than T1"):
        load_scan(path, CHANNELS)


def test_numbered_files_are_one_case_whose_digest_covers_all(tmp_path):
    write_numbered_files(tmp_path)
    (source,) = group_channel_files(find_scans(tmp_path), CHANNELS)
    digest = compute_source_digest(source)
    write_numbered_files(tmp_path, VOXELS + np.float32([0, 1]))
    assert source.name == "a" and compute_source_digest(source) != digest
