from functools import cache

import pytest
import torch

from monai_ext.transforms import RandCTIntensityd
from monai_ext.transforms.augmentation import intensity

WINDOW = (-125, 275)
# These span the whole body, so they would hide whether an organ's own augmentation stays inside it.
ARTIFACT_PROBS = ("METAL_PROB", "LOW_DOSE_PROB", "FLUID_PROB", "CHOLECYSTECTOMY_PROB")


def augment_phantom(organs, slices=32, background=0.4, count=40, **constants):
    """Return `count` samples of a square body in air with organ 1 at 35 HU: Hounsfield units, and labels."""
    image, label = torch.zeros(1, 40, 40, slices), torch.zeros(1, 40, 40, slices, dtype=torch.uint8)
    image[:, 4:36, 4:36], image[:, 10:30, 10:30], label[:, 10:30, 10:30] = background, 0.4, 1
    originals = image.clone(), label.clone()
    transform = RandCTIntensityd(["image"], ["label"], WINDOW)
    case = {"image": image, "label": label, "organ_ids": {name: n for n, name in enumerate(organs, 1)}}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(intensity, name, value)
        samples = [transform.set_random_state(seed)(case) for seed in range(count)]
    assert torch.equal(image, originals[0]) and torch.equal(label, originals[1])
    return torch.cat([s["image"] for s in samples]) * 400 - 125, torch.cat([s["label"] for s in samples])


@cache
def augment_organ(organ):
    return augment_phantom([organ], **dict.fromkeys(ARTIFACT_PROBS, 0))[0]


def augment_with_only(probability_name, organ="spleen", background=0.4, **constants):
    disabled = {name: 0 for name in vars(intensity) if name.endswith("_PROB")}
    fixed = {"LOG_CONTRAST_STD": 0, "OFFSET_STD_HU": 0, "LESIONS": {}, probability_name: 1}
    return augment_phantom([organ], background=background, count=8, **disabled | fixed | constants)


@pytest.mark.parametrize("slices", [1, 32])
def test_intensity_keeps_air_and_window(slices):
    hu, _ = augment_phantom(["stomach", "liver"], slices)
    assert hu.min() >= -125 and hu.max() <= 275 and (hu[:, :4] == -125).all()


def test_gastric_gas_is_anterior_and_only_in_the_stomach():
    def count_samples_with_gas(organ):
        return [int((augment_organ(organ)[:, 14:26, row].mean((1, 2)) < -110).sum()) for row in (11, 28, 33)]

    posterior, anterior, outside = count_samples_with_gas("stomach")
    assert (posterior, outside) == (0, 0) and 4 <= anterior <= 20
    assert count_samples_with_gas("spleen") == [0, 0, 0]


def test_steatosis_affects_liver_but_not_spleen():
    def compute_min_contrast(organ):
        hu = augment_organ(organ)
        inside, outside = hu[:, 14:26, 14:26].flatten(1), hu[:, 6:8, 6:34].flatten(1)
        return (inside.median(1).values - outside.median(1).values).min()

    assert compute_min_contrast("liver") < -20 and compute_min_contrast("spleen") > -10


def test_oral_contrast_fills_only_unlabeled_tissue():
    hu, _ = augment_with_only("BOWEL_PROB", BOWEL_CONTRAST_PROB=1)
    assert (hu[:, 5:8].amax((1, 2, 3)) > 150).all() and (hu[:, 10:30, 10:30] - 35).abs().max() < 0.01


def test_gallstones_stay_inside_the_gallbladder():
    hu = augment_organ("gallbladder")
    has_stones = hu[:, 11:29, 11:29].amax((1, 2, 3)) > 170
    assert 1 <= has_stones.sum() <= 8 and hu[has_stones][:, 5:8].median() < 100


def test_cholecystectomy_replaces_gallbladder_by_fat_in_image_and_label():
    hu, labels = augment_with_only("CHOLECYSTECTOMY_PROB", "gallbladder")
    assert not labels.any() and hu[:, 11:29, 11:29].max() < -30
    assert (hu[:, 5:8, 5:35] - 35).abs().max() < 0.01
    assert augment_with_only("CHOLECYSTECTOMY_PROB", "spleen")[1][:, 10:30, 10:30].all()


def test_ascites_replaces_fat_next_to_organs():
    hu, _ = augment_with_only("FLUID_PROB", background=0.0625, ASCITES_CONTROLS=(20, 21))
    assert (hu[:, 9, 12:28].mean((1, 2)) > -60).all() and (hu[:, 4, 12:28] + 100).abs().max() < 0.01
    assert (hu[:, 12:28, 12:28].mean((1, 2, 3)) - 35).abs().max() < 1 and (hu[:, :4] == -125).all()


def test_metal_streaks_are_bright_and_dark_and_constant_along_z():
    hu, _ = augment_with_only("METAL_PROB", METAL_HALF_HEIGHT=(1, 1))
    body = hu[:, 4:36, 4:36]
    assert (body.amax((1, 2, 3)) > 70).all() and (body.amin((1, 2, 3)) < 0).all()
    assert body.std(dim=3).max() < 0.01


def test_low_dose_noise_has_the_configured_deviation():
    hu, _ = augment_with_only("NOISE_PROB", LOW_DOSE_PROB=1, LOW_DOSE_STD_HU=(50, 50))
    assert hu[:, 4:36, 4:36].std().item() == pytest.approx(50, abs=1)
