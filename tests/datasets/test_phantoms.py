import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.datasets.phantoms import make_phantom, write_phantoms
from monai_ext.errors import InputError
from monai_ext.organs import ORGANS
from tests.datasets import builders

AORTA, VENA_CAVA = 10, 11
ADULT_ML = [(100, 500), (40, 140), (90, 260), (10, 60), (10, 50), (1000, 2800), (150, 800), (30, 120)]
ADULT_ML += [(90, 260), (60, 260), (50, 180), (15, 70), (2, 12), (2, 12)]


@pytest.mark.parametrize("seed", range(5))
def test_make_phantom_has_adult_anatomy(seed):
    scan, labels = make_phantom(seed)
    masks = {organ: labels == n for n, organ in enumerate(ORGANS, 1)}
    for mask, (min_ml, max_ml) in zip(masks.values(), ADULT_ML, strict=True):
        assert min_ml < mask.sum() * scan.spacing.prod() / 1000 < max_ml
    centroids = {organ: apply_affine(scan.affine, np.argwhere(mask).mean(0)) for organ, mask in masks.items()}
    assert centroids["spleen"][0] < centroids["stomach"][0] < centroids["duodenum"][0] < centroids["liver"][0]
    assert centroids["left_kidney"][1] < centroids["pancreas"][1] < centroids["gallbladder"][1]
    assert centroids["duodenum"][2] < centroids["stomach"][2] < centroids["esophagus"][2]
    for first, second in (("liver", "gallbladder"), ("pancreas", "duodenum"), ("stomach", "esophagus")):
        assert (ndimage.binary_dilation(masks[first]) & masks[second]).any()
    assert abs(np.median(scan.array[masks["liver"]]) - np.median(scan.array[masks["spleen"]])) < 30
    assert scan.array[0, 0].mean() < -950
    for end in (0, -1):
        assert (
            set(np.unique(labels[..., end])) <= {0, AORTA, VENA_CAVA}
            and (scan.array[..., end] > -200).mean() > 0.1
        )


def test_make_phantom_is_determined_by_seed():
    scan, labels = make_phantom(1)
    np.testing.assert_array_equal(make_phantom(1)[0].array, scan.array)
    coarse, coarse_labels = make_phantom(1, spacing=(7, 8, 9))
    liver_mm3 = (labels == 6).sum() * scan.spacing.prod()
    assert (coarse_labels == 6).sum() * coarse.spacing.prod() == pytest.approx(liver_mm3, rel=0.03)
    assert (make_phantom(2)[1] == 6).sum() != (labels == 6).sum()


@pytest.mark.slow
def test_write_phantoms_marks_dataset_synthetic(tmp_path):
    dataset = load_dataset(write_phantoms(tmp_path, count=4), ORGANS)
    assert (dataset.synthetic, dataset.errors, builders.get_split_sizes(dataset)) == (True, [], (2, 1, 1))
    counts = [
        tuple(np.bincount(read_case(item, ORGANS).labels.ravel())) for item in builders.list_items(dataset)
    ]
    assert len(set(counts)) == 4 and all(len(count) == 15 and all(count) for count in counts)


def test_write_phantoms_rejects_existing_dataset(tmp_path):
    builders.write_decathlon(tmp_path)
    with pytest.raises(InputError, match="another dataset"):
        write_phantoms(tmp_path, count=1)
    assert not load_dataset(tmp_path, ORGANS).synthetic
