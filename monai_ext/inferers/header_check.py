"""Validation of a scan's orientation and spacing against its anatomy.

The localizer is most confident on an upright body of adult size, so permuted and rescaled copies are scored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import from_matvec
from nibabel.orientations import aff2axcodes
from torch import Tensor

from monai_ext.errors import InputError
from monai_ext.inferers.localization import LocalizationResult, LocalizerPass
from monai_ext.io.body import build_spacing_error
from monai_ext.transforms.io import ScanGeometryInfo

# Thresholds on the mean Dice between the network and the localizer. Most valid scans exceed the first and
# skip the search. Mirrored scans reach about the second, and other permutations stay well below it.
VALID_HEADER_DICE, MIRRORED_HEADER_DICE = 0.65, 0.5
CONFIDENT_PROB = 0.9
# Another orientation needs this ratio to the header's score, and these absolute values. On partial views,
# wrong permutations have reached the header's score; without an abdomen, a score of 16.
MIN_SCORE_RATIO, MIN_ORIENTATION_SCORE, MIN_ORIENTATION_CONFIDENCE = 1.2, 28.0, 0.6

# Typical height over width. No disease stretches or flattens two of these organs twofold.
TYPICAL_ASPECT_RATIOS = {"liver": 0.85, "spleen": 1.15, "left_kidney": 1.6, "right_kidney": 1.6}
MAX_STRETCH, MIN_ORGAN_DICE, MIN_ORGAN_POINTS = 2.0, 0.5, 50
TRUNCATION_MARGIN_MM = 10.0
# The pixel and slice spacings that a header may have had before it was reset to 1 mm.
TYPICAL_SPACINGS_MM = ((0.75, 2.5), (1.0, 2.5), (0.75, 5.0))
# Many scans do have 1 mm slices. With a full abdomen their `confident_size` is about 220, and about half of
# that if thicker slices are labeled 1 mm.
FULL_ABDOMEN_SIZE = 170.0
ADULT_CROSS_SECTION_M2 = 0.065
# A body that needs less than `MIN_ZOOM` is segmented as it is. `MAX_ZOOM` scales a newborn to an adult.
MIN_ZOOM, NEWBORN_ZOOM, MAX_ZOOM = 1.3, 2.6, 4.0
OVERSIZED_BODY_ZOOM = 0.62
# Another scale must show a full abdomen, with clearly higher confidence than the header's scale.
MIN_RESCALED_SIZE, MIN_RESCALED_CONFIDENCE, MIN_CONFIDENCE_GAIN = 90.0, 0.68, 0.1
# A smaller gain suffices if an untruncated organ is flattened.
MIN_CONFIRMING_GAIN = 0.04


class LocalizerConfidence(NamedTuple):
    """Sums over the organs of the square root of a voxel count, so that the liver does not dominate."""

    confident_size: float
    total_size: float

    @property
    def fraction(self) -> float:
        """From 0 to 1, independent of the size of the body and of the field of view."""
        return self.confident_size / max(self.total_size, 1)

    @property
    def score(self) -> float:
        return self.confident_size * self.fraction

    @property
    def is_reliable(self) -> bool:
        return self.score >= MIN_ORIENTATION_SCORE and self.fraction >= MIN_ORIENTATION_CONFIDENCE


def compute_confidence(logits: Tensor, image: Tensor) -> LocalizerConfidence:
    """Compute the confidence of the localizer's `logits` for `image`, (1, i, j, k)."""
    probability, labels = torch.softmax(logits, dim=0).max(dim=0)
    foreground = (labels > 0) & (image[0] > 0)
    masks = (foreground & (probability > CONFIDENT_PROB), foreground)
    return LocalizerConfidence(*(float(torch.bincount(labels[mask]).sqrt().sum()) for mask in masks))


class AxisPermutation(NamedTuple):
    """Output axis n is input axis `order[n]`, flipped if `signs[n]` is -1. The axes are R, A and S."""

    order: tuple[int, ...]
    signs: tuple[int, ...]

    @property
    def matrix(self) -> np.ndarray:
        return from_matvec(np.diag(self.signs) @ np.eye(3)[list(self.order)])

    def apply(self, image: Tensor) -> Tensor:
        permuted = image.permute(0, *(axis + 1 for axis in self.order))
        return permuted.flip([axis for axis, sign in enumerate(self.signs, 1) if sign < 0])


ALL_PERMUTATIONS = [
    AxisPermutation(*pair) for pair in product(permutations(range(3)), product((1, -1), repeat=3))
]
AXIAL_PERMUTATIONS = [permutation for permutation in ALL_PERMUTATIONS if permutation.order[2] == 2]
IDENTITY, LEFT_RIGHT_FLIP = AxisPermutation((0, 1, 2), (1, 1, 1)), AxisPermutation((0, 1, 2), (-1, 1, 1))


class HeaderCorrection(NamedTuple):
    """A 4x4 `rotation`, then a `zoom`, to apply before segmenting, and the `warnings` that report them."""

    warnings: tuple[str, ...] = ()
    rotation: np.ndarray = np.eye(4)
    zoom: float = 1.0

    @property
    def matrix(self) -> np.ndarray:
        return np.diag([self.zoom, self.zoom, self.zoom, 1]) @ self.rotation


class HeaderCheck:
    """Check a scan's geometry. `localizer_pass` is on the scan as the header, or the user, orients it."""

    def __init__(self, localizer_pass: LocalizerPass, info: ScanGeometryInfo) -> None:
        self.localizer_pass, self.info = localizer_pass, info

    def validate_slice_spacing(
        self, localization: LocalizationResult, localizer_dice: Mapping[int, float], organs: Sequence[str]
    ) -> None:
        """Raise `InputError` if the organs' aspect ratios show the slice spacing to be off severalfold."""
        stretches, z_ranges = [], []
        for label_id, organ in enumerate(organs, 1):
            points = localization.points[localization.label_ids == label_id]
            is_reliable = (
                len(points) >= MIN_ORGAN_POINTS and localizer_dice.get(label_id, 0) >= MIN_ORGAN_DICE
            )
            if is_reliable and organ in TYPICAL_ASPECT_RATIOS:
                width, depth, height = points.std(axis=0)
                stretches.append(height / np.sqrt(width * depth) / TYPICAL_ASPECT_RATIOS[organ])
                z_ranges.append((points[:, 2].min(), points[:, 2].max()))
        if len(stretches) < 2:
            return
        if (stretch := np.median(stretches)) > MAX_STRETCH:
            raise self._build_spacing_error(f"the organs would be {stretch:.0f} times as tall as usual")
        if stretch < 1 / MAX_STRETCH:
            # An organ that the scan truncates is flat whatever the spacing.
            untruncated = np.compress([self._is_within_body(*z_range) for z_range in z_ranges], stretches)
            if len(untruncated) > 1 and (stretch := np.median(untruncated)) < 1 / MAX_STRETCH:
                raise self._build_spacing_error(f"the organs would be {stretch:.0%} as tall as usual")
            if min(untruncated, default=1) < 1 / MAX_STRETCH:
                self._reject_reset_spacing(MIN_CONFIRMING_GAIN)

    def find_correction(self, mean_dice: float) -> HeaderCorrection:
        """Find the correction, which is the identity if the header fits the anatomy.

        Raises `InputError` for a mirror image or an implausible spacing. `mean_dice` is between the network
        and the localizer, averaged over the organs, since the liver would dominate a pooled Dice.
        """
        if mean_dice >= VALID_HEADER_DICE:
            return HeaderCorrection()
        return self._correct_orientation(mean_dice) or self._correct_scale() or HeaderCorrection()

    def _search_orientation(self, try_flip_first: bool) -> tuple[AxisPermutation, bool]:
        """Return the best of the 48 permutations, and whether it is clearly better than the header's.

        The likelier ones are tried first, and the rest only if the identity does not score best among them.
        """
        image, confidences = self.localizer_pass.low_res_image[0], {IDENTITY: self._header_confidence}
        for candidates in ([[LEFT_RIGHT_FLIP]] if try_flip_first else []) + [
            AXIAL_PERMUTATIONS,
            ALL_PERMUTATIONS,
        ]:
            for permutation in candidates:
                if permutation not in confidences:
                    permuted = permutation.apply(image)
                    logits = self.localizer_pass.localizer(permuted[None])[0]
                    confidences[permutation] = compute_confidence(logits, permuted)
            best = max(confidences, key=lambda permutation: confidences[permutation].score)
            if best == IDENTITY and (try_flip_first or confidences[best].is_reliable):
                break
        if not confidences[best].is_reliable:
            return IDENTITY, False
        return best, confidences[best].score >= MIN_SCORE_RATIO * confidences[IDENTITY].score

    def _correct_orientation(self, mean_dice: float) -> HeaderCorrection | None:
        permutation, is_clear = self._search_orientation(try_flip_first=mean_dice >= MIRRORED_HEADER_DICE)
        if permutation == IDENTITY:
            return None
        specified = "".join(aff2axcodes(self.info.affine))
        detected = "".join(aff2axcodes(permutation.matrix @ self.info.affine))
        if not is_clear:
            return HeaderCorrection(
                (f"The anatomy fits the orientation {detected} slightly better than {specified}.",)
            )
        if permutation == LEFT_RIGHT_FLIP:
            raise InputError(
                f"{self.info.name}: left and right are swapped against its orientation, {specified}: either "
                "that is wrong, or the patient has situs inversus.\n"
                f"Segment this scan alone with --orientation {detected}. In situs inversus, organs named "
                "left then lie at the patient's right."
            )
        warning = (
            f"The body lies as {detected}, not {specified} as stated, and was segmented as it lies. "
            f"To confirm that, segment it alone with --orientation {detected}."
        )
        return HeaderCorrection((warning,), permutation.matrix)

    def _correct_scale(self) -> HeaderCorrection | None:
        self._reject_reset_spacing(MIN_CONFIDENCE_GAIN)
        if self.info.body.exceeds_fov:
            return None
        zoom = min(np.sqrt(ADULT_CROSS_SECTION_M2 / max(self.info.body.cross_section_m2, 1e-6)), MAX_ZOOM)
        if OVERSIZED_BODY_ZOOM < zoom < MIN_ZOOM or not self._is_better_scale(
            [zoom] * 3, MIN_CONFIDENCE_GAIN
        ):
            return None
        if zoom < 1:
            raise self._build_spacing_error(f"the organs would be {1 / zoom:.1f} times as wide as usual")
        if self._is_1_mm.all() and zoom >= NEWBORN_ZOOM:
            raise self._build_spacing_error("the body is tiny, as if the spacing had been reset to 1 mm")
        warning = (
            f"The body is {1 / zoom:.0%} of an adult's width, and was enlarged for the network. "
            "If the patient is not a child, the spacing is wrong, and so are the volumes."
        )
        return HeaderCorrection((warning,), zoom=float(zoom))

    def _reject_reset_spacing(self, min_gain: float) -> None:
        if not self._is_1_mm[2] or self._header_confidence.confident_size >= FULL_ABDOMEN_SIZE:
            return
        scales = {(xy if self._is_1_mm.all() else 1, z) for xy, z in TYPICAL_SPACINGS_MM}
        if any(self._is_better_scale((xy, xy, z), min_gain) for xy, z in sorted(scales)):
            raise self._build_spacing_error("the organs are flat, as if the spacing had been reset to 1 mm")

    @property
    def _is_1_mm(self) -> np.ndarray:
        return np.abs(self.info.ras_spacing - 1) < 1e-4

    @cached_property
    def _header_confidence(self) -> LocalizerConfidence:
        return compute_confidence(self.localizer_pass.logits, self.localizer_pass.low_res_image[0])

    def _is_within_body(self, z_min: float, z_max: float) -> bool:
        """Return whether the scan shows the body both below `z_min` and above `z_max`, in millimeters."""
        image, affine = self.localizer_pass.low_res_image
        areas = (image[0] > 0).sum(dim=(0, 1)).cpu().numpy()
        body_z = affine[2, 3] + affine[2, 2] * np.flatnonzero(areas > areas.max() / 2)
        return body_z.min() + TRUNCATION_MARGIN_MM < z_min and z_max < body_z.max() - TRUNCATION_MARGIN_MM

    def _is_better_scale(self, scales: Sequence[float], min_gain: float) -> bool:
        scaled = replace(self.localizer_pass, affine=np.diag([*scales, 1]) @ self.localizer_pass.affine)
        confidence = compute_confidence(scaled.logits, scaled.low_res_image[0])
        min_fraction = max(MIN_RESCALED_CONFIDENCE, self._header_confidence.fraction + min_gain)
        return confidence.confident_size >= MIN_RESCALED_SIZE and confidence.fraction >= min_fraction

    def _build_spacing_error(self, reason: str) -> InputError:
        return build_spacing_error(np.linalg.norm(self.info.affine[:3, :3], axis=0), self.info.name, reason)
