"""CT intensity augmentation: contrast phases, pathology, gut contents, artifacts and scanner settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Randomizable
from torch import Tensor
from torch.nn.functional import interpolate

from monai_ext.datasets.schemes import is_lesion
from monai_ext.devices import to_device_tensor
from monai_ext.transforms.augmentation.fields import (
    add_curvature_,
    sample_smooth_field,
    sample_white_noise,
    smooth_volume,
)
from monai_ext.transforms.resample import interpolate_linear

# A pair is the range of a uniform distribution. *_CONTROLS counts a random field's control points per axis.
AIR_HU, FAT_HU, UNENHANCED_HU, BONE_HU = -1000.0, -100.0, 35.0, 250.0
# Width of the transition from soft tissue to bone, and to fat.
TRANSITION_HU = 40.0
# Windowed intensities below this are air or padding, and keep their value.
AIR_THRESHOLD = 0.05
TEXTURE_CONTROLS, TEXTURE_STD_HU = 32, (5.0, 40.0)

LOG_CONTRAST_STD, OFFSET_STD_HU = 0.1, 10.0
NOISE_PROB, NOISE_STD_HU, LOW_DOSE_PROB, LOW_DOSE_STD_HU = 0.45, (0.0, 20.0), 0.25, (20.0, 55.0)
BLUR_PROB, BLUR_WEIGHT = 0.15, (-0.15, 0.3)

# The contrast phase is a gain on the enhancement. Organs differ more where the gain is high.
WEAK_PHASE_PROB, WEAK_GAIN, DEFAULT_GAIN = 0.25, (0.0, 0.6), (0.7, 1.35)
ORGAN_GAIN_PROB, ORGAN_GAIN_STD, ORGAN_GAIN_STD_SLOPE = 0.3, 0.15, 0.1
REGIONAL_GAIN_PROB, REGIONAL_GAIN_CONTROLS, REGIONAL_LOG_GAIN_STD = 0.4, 8, 0.3

STEATOSIS_ORGANS, STEATOSIS_PROB, MAX_FAT_FRACTION, FAT_FRACTION_STD = ("liver", "pancreas"), 0.15, 0.4, 0.25
DENSE_BILE_PROB, MAX_BILE_OFFSET_HU = 0.3, 40.0
CHOLECYSTECTOMY_PROB, GALLBLADDER_FOSSA_HU = 0.08, (-110.0, -60.0)
# Probability and density of tumors, cysts, sludge and stones, by organ.
LESIONS = {
    "liver": (0.25, (10.0, 150.0)),
    "left_kidney": (0.08, (0.0, 90.0)),
    "right_kidney": (0.08, (0.0, 90.0)),
    "gallbladder": (0.1, (40.0, 300.0)),
}
# A lesion lies where a random field exceeds a threshold. The slope sets the sharpness of its edge.
LESION_CONTROLS, LESION_THRESHOLD, LESION_SLOPE, LESION_TEXTURE_CONTROLS = (
    (4, 16),
    (0.2, 0.9),
    (5.0, 20.0),
    40,
)

# The lumen is where the smoothed stomach mask exceeds a threshold, which leaves a wall.
GASTRIC_CONTENT_PROB, LUMEN_THRESHOLD, LUMEN_SLOPE = 0.3, (0.6, 0.8), 5
GASTRIC_FLUID_PROB, WATER_PROB, WATER_HU, ORAL_CONTRAST_HU = 0.5, 0.6, (0.0, 40.0), (100.0, 400.0)
# The fraction of the lumen below the gas level. Above 1 there is no gas.
FILLED_FRACTION = (0.1, 1.1)
BOWEL_PROB, BOWEL_CONTROLS, BOWEL_THRESHOLD, BOWEL_SLOPE = 0.2, 12, (0.4, 0.9), 4
BOWEL_CONTRAST_PROB, BOWEL_CONTRAST_HU, BOWEL_TEXTURE_STD_HU = 0.65, (150.0, 350.0), 50.0

# Fluid replaces fat around the organs (ascites), or everywhere (anasarca).
FLUID_PROB, ANASARCA_PROB, ASCITES_HU, ANASARCA_HU = 0.12, 0.35, (-5.0, 25.0), (-60.0, 5.0)
ASCITES_CONTROLS, ASCITES_THRESHOLD, ASCITES_SLOPE = (6, 20), (0.02, 0.2), 20
# Fat may be as dark as the window's lower end, so air is told from it by the local mean intensity.
MAX_AIR_MEAN = 0.02

# Streaks radiate in plane from an implant. Positions and lengths are fractions of the crop's size.
METAL_PROB, METAL_POSITION, METAL_RADIUS, METAL_HALF_HEIGHT = 0.1, (0.1, 0.9), (0.005, 0.025), (0.05, 0.5)
STREAK_COUNT, STREAK_STD_HU, STREAK_LENGTH = (16, 96), (60.0, 350.0), (0.08, 0.5)


class RandCTIntensityd(Randomizable, MapTransform):
    """Randomly change the intensities of windowed (0 to 1) CT, guided by its labels. Air and padding stay 0.

    The second spatial axis points anteriorly. The "organ_ids" item maps organ names to label ids. A simulated
    cholecystectomy also removes the gallbladder from the label map.

    Args:
        keys: of the images, each (crops, i, j, k). Every crop is augmented independently.
        label_keys: of their label maps, in the same order and shapes.
        window: the Hounsfield values that 0 and 1 stand for.
    """

    def __init__(self, keys: Sequence[str], label_keys: Sequence[str], window: Sequence[float]) -> None:
        MapTransform.__init__(self, keys)
        self.label_keys, self.window = label_keys, window

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        result = dict(data)
        for key, label_key in zip(map(str, self.keys), self.label_keys, strict=True):
            crops = zip(result[key], result[label_key], strict=True)
            images, labels = zip(
                *(self._augment_crop(*crop, data["organ_ids"]) for crop in crops), strict=True
            )
            result[key], result[label_key] = torch.stack(images), torch.stack(labels)
        return result

    def _augment_crop(self, image: Tensor, label: Tensor, ids: Mapping[str, int]) -> tuple[Tensor, Tensor]:
        # These change which voxels count as air, so they act on the windowed image.
        if "gallbladder" in ids and self.R.rand() < CHOLECYSTECTOMY_PROB:
            image, label = self._remove_organ(image, label, ids["gallbladder"])
        if self.R.rand() < FLUID_PROB:
            image = self._add_fluid(image, label)
        if "stomach" in ids and self.R.rand() < GASTRIC_CONTENT_PROB:
            image = self._replace_gastric_content(image, label == ids["stomach"])
        if self.R.rand() < BOWEL_PROB:
            image = self._replace_bowel_content(image, label)

        hu = self._add_steatosis(self._scale_enhancement(self._convert_to_hu(image), label), label, ids)
        if "gallbladder" in ids and self.R.rand() < DENSE_BILE_PROB:
            hu += smooth_volume(label == ids["gallbladder"]) * self.R.uniform(0, MAX_BILE_OFFSET_HU)
        # A simulated lesion keeps its organ's label, which would contradict a lesion class.
        for organ, (probability, hu_range) in () if any(map(is_lesion, ids)) else LESIONS.items():
            if organ in ids and self.R.rand() < probability:
                hu = self._add_lesions(hu, label == ids[organ], self.R.uniform(*hu_range))
        if self.R.rand() < METAL_PROB:
            hu += self._sample_metal_artifact(hu)
        augmented = self._apply_window(self._simulate_scanner(hu))
        return augmented.lerp(image, (1 - image * (1 / AIR_THRESHOLD)).clamp(min=0)), label

    def _convert_to_hu(self, image: Tensor) -> Tensor:
        low, high = self.window
        return image * (high - low) + low

    def _apply_window(self, hu: Tensor) -> Tensor:
        low, high = self.window
        return ((hu - low) / (high - low)).clamp(0, 1)

    def _sample_texture(self, like: Tensor, mean_hu: float, std_hu: float) -> Tensor:
        """Sample a windowed image of heterogeneous tissue."""
        return self._apply_window(mean_hu + sample_smooth_field(like, TEXTURE_CONTROLS, std_hu, self.R))

    def _simulate_scanner(self, hu: Tensor) -> Tensor:
        """Vary the reconstruction kernel, the calibration and the dose."""
        for axis in range(hu.dim()):
            if self.R.rand() < BLUR_PROB:
                add_curvature_(hu, axis, self.R.uniform(*BLUR_WEIGHT))
        contrast, offset = np.exp(self.R.normal(0, LOG_CONTRAST_STD)), self.R.normal(0, OFFSET_STD_HU)
        hu = hu * contrast + (UNENHANCED_HU * (1 - contrast) + offset)
        if self.R.rand() < NOISE_PROB:
            std = self.R.uniform(*LOW_DOSE_STD_HU if self.R.rand() < LOW_DOSE_PROB else NOISE_STD_HU)
            hu.add_(sample_white_noise(hu, hu.shape, self.R), alpha=std)
        return hu

    def _scale_enhancement(self, hu: Tensor, label: Tensor) -> Tensor:
        """Scale what the contrast agent adds to soft tissue: globally, and sometimes by organ or region."""
        gain: Any = self.R.uniform(*WEAK_GAIN if self.R.rand() < WEAK_PHASE_PROB else DEFAULT_GAIN)
        if self.R.rand() < ORGAN_GAIN_PROB:
            organ_gains = np.abs(self.R.normal(gain, ORGAN_GAIN_STD + ORGAN_GAIN_STD_SLOPE * gain, 255))
            gain = to_device_tensor(hu, np.append(gain, organ_gains))[label.long()]
        if self.R.rand() < REGIONAL_GAIN_PROB:
            gain = gain * sample_smooth_field(hu, REGIONAL_GAIN_CONTROLS, REGIONAL_LOG_GAIN_STD, self.R).exp()
        enhancement = (hu - UNENHANCED_HU).clamp(min=0) * ((BONE_HU - hu) / TRANSITION_HU).clamp(0, 1)
        return hu + enhancement * (gain - 1)

    def _add_steatosis(self, hu: Tensor, label: Tensor, ids: Mapping[str, int]) -> Tensor:
        for organ in STEATOSIS_ORGANS:
            if organ in ids and self.R.rand() < STEATOSIS_PROB:
                fat_fraction = smooth_volume(label == ids[organ]) * self.R.uniform(0, MAX_FAT_FRACTION)
                fat_fraction *= 1 + sample_smooth_field(hu, TEXTURE_CONTROLS, FAT_FRACTION_STD, self.R)
                hu = hu + fat_fraction * (FAT_HU - hu)
        return hu

    def _add_lesions(self, hu: Tensor, organ_mask: Tensor, lesion_hu: float) -> Tensor:
        """Add textured lesions inside the organ, from many small ones to one that fills a lobe."""
        field = sample_smooth_field(hu, self.R.randint(*LESION_CONTROLS), 1.0, self.R)
        lesions = ((field - self.R.uniform(*LESION_THRESHOLD)) * self.R.uniform(*LESION_SLOPE)).clamp(0, 1)
        interior = (2 * smooth_volume(organ_mask) - 1).clamp(min=0)
        texture = sample_smooth_field(hu, LESION_TEXTURE_CONTROLS, self.R.uniform(*TEXTURE_STD_HU), self.R)
        return hu.lerp(lesion_hu + texture, lesions * interior)

    def _remove_organ(self, image: Tensor, label: Tensor, label_id: int) -> tuple[Tensor, Tensor]:
        """Replace an organ by fat, with the partial volume voxels around it."""
        mask = label == label_id
        weight = (3 * smooth_volume(mask)).clamp(max=1) * (mask | (label == 0))
        fat = self._sample_texture(image, self.R.uniform(*GALLBLADDER_FOSSA_HU), TEXTURE_STD_HU[0])
        return image.lerp(fat, weight), label * ~mask

    def _add_fluid(self, image: Tensor, label: Tensor) -> Tensor:
        """Raise fat to the density of fluid, which removes most of the contrast at the organs' surfaces."""
        is_anasarca = self.R.rand() < ANASARCA_PROB
        fluid_hu = self.R.uniform(*ANASARCA_HU if is_anasarca else ASCITES_HU)
        fluid = self._sample_texture(image, fluid_hu, TEXTURE_STD_HU[0])
        weight = (smooth_volume(image) / MAX_AIR_MEAN).clamp(max=1) * (image > 0)
        if not is_anasarca:
            size = [self.R.randint(*ASCITES_CONTROLS)] * 3
            organ_fraction = interpolate((label > 0).float()[None, None], size, mode="area")
            proximity = interpolate_linear(organ_fraction, list(image.shape))[0, 0]
            weight *= ((proximity - self.R.uniform(*ASCITES_THRESHOLD)) * ASCITES_SLOPE).clamp(0, 1)
        return image.lerp(torch.maximum(image, fluid), weight)

    def _replace_gastric_content(self, image: Tensor, stomach_mask: Tensor) -> Tensor:
        """Fill the lumen with water or oral contrast, and with gas above a level."""
        lumen = ((smooth_volume(stomach_mask) - self.R.uniform(*LUMEN_THRESHOLD)) * LUMEN_SLOPE).clamp(0, 1)
        if self.R.rand() < GASTRIC_FLUID_PROB:
            fluid_hu = self.R.uniform(*WATER_HU if self.R.rand() < WATER_PROB else ORAL_CONTRAST_HU)
            image = image.lerp(self._sample_texture(image, fluid_hu, self.R.uniform(*TEXTURE_STD_HU)), lumen)
        cumulative_volume = lumen.sum((0, 2)).cumsum(0)
        is_gas = cumulative_volume > cumulative_volume[-1] * self.R.uniform(*FILLED_FRACTION)
        return image * (1 - lumen * is_gas[:, None])

    def _replace_bowel_content(self, image: Tensor, label: Tensor) -> Tensor:
        """Add patches of oral contrast or gas to unlabeled soft tissue."""
        soft_tissue = (self._convert_to_hu(image) / TRANSITION_HU + 1).clamp(0, 1)
        background = (1 - 3 * smooth_volume(label > 0)).clamp(min=0)
        field = sample_smooth_field(image, BOWEL_CONTROLS, 1.0, self.R) - self.R.uniform(*BOWEL_THRESHOLD)
        content_hu = self.R.uniform(*BOWEL_CONTRAST_HU) if self.R.rand() < BOWEL_CONTRAST_PROB else AIR_HU
        content = self._sample_texture(image, content_hu, BOWEL_TEXTURE_STD_HU)
        return image.lerp(content, soft_tissue * background * (BOWEL_SLOPE * field).clamp(0, 1))

    def _sample_metal_artifact(self, like: Tensor) -> Tensor:
        """Sample an implant with bright and dark streaks, in Hounsfield units to be added."""
        x, y, z = ((np.arange(size) + 0.5) / size - self.R.uniform(*METAL_POSITION) for size in like.shape)
        distance, angle = np.hypot(x[:, None], y), np.arctan2(y, x[:, None])
        # A streak is a line through the implant, so the profile has a period of pi.
        profile = self.R.normal(0, self.R.uniform(*STREAK_STD_HU), self.R.randint(*STREAK_COUNT))
        streaks = np.interp(angle, np.arange(len(profile)) * np.pi / len(profile), profile, period=np.pi)
        plane = streaks / (1 + distance / self.R.uniform(*STREAK_LENGTH))
        plane[distance < self.R.uniform(*METAL_RADIUS)] = -AIR_HU
        in_slab = np.abs(z) < self.R.uniform(*METAL_HALF_HEIGHT)
        return to_device_tensor(like, plane)[..., None] * to_device_tensor(like, in_slab)
