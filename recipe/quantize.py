"""From a run's weights to a file that can be shipped: logit biases, and quantization of the large kernels."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from monai_ext.networks.weights import write_weights
from monai_ext.organs import ORGANS

# Below 6 MB by enough for the calibration and the activation ranges, which are added afterwards.
MAX_FILE_BYTES = 5_997_000
MIN_QUANTIZED_SIZE = 50_000
# Kernels with at least this many values take the full step. Smaller ones cost fewer bytes and matter more.
FULL_STEP_SIZE = 800_000
# Quantization steps, in standard deviations of a kernel. The first that gives a small enough file is used.
STEPS = (0.18, 0.25, 0.3, 0.35, 0.42, 0.5, 0.7)
# The boundary decoder only guides further training, and never changes a mask.
TASK_DECODER_STEP_FACTOR = 2.0


def add_logit_biases(state: Mapping[str, Tensor], biases: Mapping[str, float]) -> dict[str, Tensor]:
    """Return `state` with `biases`, by organ, added to the logits of its organ head."""
    offsets = torch.tensor([0.0, *(biases.get(organ, 0.0) for organ in ORGANS)])
    return {**state, "organ_head.bias": state["organ_head.bias"].float() + offsets}


def write_quantized_weights(state: Mapping[str, Tensor], fingerprints: np.ndarray, path: Path) -> None:
    """Write `state` with the finest quantization that fits, and the fingerprints of its training scans."""
    for step in STEPS:
        quantized = {name: _quantize(name, tensor, step) for name, tensor in state.items()}
        write_weights(quantized, path, level=6, fingerprints=fingerprints)
        if path.stat().st_size <= MAX_FILE_BYTES:
            return
    raise ValueError(f"{path} does not fit in {MAX_FILE_BYTES} bytes.")


def _quantize(name: str, tensor: Tensor, step: float) -> Tensor:
    if tensor.numel() <= MIN_QUANTIZED_SIZE:
        return tensor
    values = tensor.float()
    step *= values.std().item() * min(1, math.sqrt(values.numel() / FULL_STEP_SIZE))
    step *= TASK_DECODER_STEP_FACTOR if name.startswith("task_decoder.") else 1
    # Multiples of a power of two leave the low bits of a float16 zero.
    step = 2.0 ** round(math.log2(step))
    return torch.round(values / step) * step + 0.0  # Adding zero turns -0 into 0.
