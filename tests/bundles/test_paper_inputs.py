"""The network's inputs under `paper.json`."""

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser

from monai_ext.transforms.resample import unwrap_meta_tensor
from tests.runs import get_config_files


@pytest.fixture
def fine_case(tmp_path):
    """40 x 40 x 30 voxels of 1 mm, with a small liver."""
    labels = np.zeros((40, 40, 30), np.uint8)
    labels[10:20, 10:20, 10:20] = 6
    scan = np.where(labels, 100, -100) + np.random.default_rng(0).integers(-9, 9, labels.shape)
    for name, array in (("image", scan.astype(np.int16)), ("label", labels)):
        nib.save(nib.Nifti1Image(array, np.eye(4)), tmp_path / f"{name}.nii")
    return {name: str(tmp_path / f"{name}.nii") for name in ("image", "label")}


def build_preprocessing(bundle, split):
    parser = ConfigParser(ConfigParser.load_config_files(get_config_files(bundle, "train", "paper")))
    return parser.get_parsed_content(f"{split}#preprocessing")


def test_paper_preprocessing_keeps_fine_voxels(fine_case):
    assert build_preprocessing("unet", "validate")(fine_case)["image"].numel() == 40 * 40 * 30
    cached = build_preprocessing("unet", "train")(fine_case, end=3)
    for key in ("image", "label"):
        assert np.linalg.norm(unwrap_meta_tensor(cached[key])[1][:3, :3], axis=0) == pytest.approx(1)


def test_2d_paper_preprocessing_does_not_crop(fine_case):
    full_bbox = [[-0.5, -0.5, -0.5], [39.5, 39.5, 29.5]]
    assert (
        build_preprocessing("unet2d_complementary", "validate")(fine_case)["image"].meta["box"].tolist()
        == full_bbox
    )
    assert build_preprocessing("unet2d_complementary", "train")(fine_case, end=3)["box"].tolist() == full_bbox
