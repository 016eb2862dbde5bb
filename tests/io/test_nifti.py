import nibabel as nib
import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.io.discovery import discover_scans
from monai_ext.io.labels import read_label_map
from monai_ext.io.scans import read_scan
from tests.io.builders import AFFINE, make_ct_values, make_organ_labels


@pytest.mark.parametrize("name", ["a.hdr", "a.HDR", "a.hdr.gz"])
@pytest.mark.parametrize("image_class", [nib.Nifti1Pair, nib.Nifti2Pair])
def test_discover_scans_returns_pair_as_one_case(tmp_path, name, image_class):
    image_class(make_ct_values(), AFFINE).to_filename(tmp_path / name)
    for path in (tmp_path, *tmp_path.iterdir()):
        result = discover_scans(path)
        assert [(source.name, source.path.name) for source in result.scans] == [
            ("a", name)
        ] and not result.skipped
    scan = read_scan(tmp_path / name)
    np.testing.assert_array_equal(scan.array, make_ct_values())
    np.testing.assert_allclose(scan.affine, AFFINE)


def test_read_label_map_accepts_img_path(tmp_path):
    nib.Nifti1Pair(make_organ_labels(), AFFINE).to_filename(tmp_path / "a.img")
    np.testing.assert_array_equal(read_label_map(tmp_path / "a.img").array, make_organ_labels())


def test_read_scan_requires_orientation_for_analyze(tmp_path):
    nib.Spm2AnalyzeImage(make_ct_values(), AFFINE).to_filename(tmp_path / "a.hdr")
    with pytest.raises(InputError, match="no orientation"):
        read_scan(tmp_path / "a.hdr")
    scan = read_scan(tmp_path / "a.hdr", "LPS")
    np.testing.assert_array_equal(scan.array, make_ct_values())
    np.testing.assert_allclose(scan.affine[:3, :3], AFFINE[:3, :3])


def test_read_scan_rejects_truncated_or_missing_img(tmp_path):
    nib.Nifti1Pair(make_ct_values(), AFFINE).to_filename(tmp_path / "a.hdr")
    (tmp_path / "a.img").write_bytes(bytes(100))
    with pytest.raises(InputError, match="truncated"):
        read_scan(tmp_path / "a.hdr")
    (tmp_path / "a.img").unlink()
    with pytest.raises(InputError, match=r"a\.img, which is missing"):
        read_scan(tmp_path / "a.hdr")
