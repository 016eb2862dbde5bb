"""The user's stock augmentations, between the transforms of the training pipeline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable, RandomizableTrait

from monai_ext.errors import InputError

SPATIAL_MODULES = ("monai.transforms.spatial.", "monai.transforms.croppad.")
INTENSITY_MODULE = "monai.transforms.intensity."


class RandComposed(Randomizable):
    """Apply dictionary transforms to copies of "image", in float32, and "label", and restore their types.

    Args:
        transforms: the transforms. "image" and "label" are channel-first, with three spatial axes.
        is_cropped: whether the sample has been cropped. Before that, it is sampled by its affine, which
            would undo a spatial transform.
    """

    def __init__(self, transforms: Sequence[Callable], is_cropped: bool = True) -> None:
        self.compose = Compose(transforms)
        for transform in self.compose.flatten().transforms:
            name, module = type(transform).__name__, type(transform).__module__
            if module.startswith(SPATIAL_MODULES) and not is_cropped:
                raise InputError(f"The crop would undo {name} in before_crop. Put it in after_crop.")
            if module.startswith(INTENSITY_MODULE) and not isinstance(transform, RandomizableTrait):
                raise InputError(
                    f"{name} is not random, and before_crop and after_crop apply only in training. Put it in "
                    "input_transforms, which inference applies too."
                )

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        self.compose.set_random_state(seed, state)
        return self

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, label = data["image"], data["label"]
        # The dataset reuses a case's tensors for its next sample.
        result = self.compose({**data, "image": image.float().clone(), "label": label.clone()})
        if not isinstance(result, dict):
            raise InputError("A transform in before_crop or after_crop returned several samples, not one.")
        if not isinstance(image, MetaTensor):
            if result["image"].shape[1:] != result["label"].shape[1:]:
                raise InputError('A spatial transform in after_crop needs the keys "image" and "label".')
            result |= {
                k: result[k].as_tensor() for k in ("image", "label") if isinstance(result[k], MetaTensor)
            }
        if result["label"].is_floating_point() and result["label"].frac().any():
            raise InputError('A transform interpolated the label ids. Set its mode for "label" to "nearest".')
        return result | {"label": result["label"].to(label.dtype)}
