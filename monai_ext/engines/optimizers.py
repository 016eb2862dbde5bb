"""The bundles' optimizers and learning-rate schedule."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from monai_ext.engines.muon import Muon
from monai_ext.errors import select_option
from monai_ext.networks.metadata import SegmentationNetwork

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "muon": Muon,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
}
WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.7


def build_optimizer(
    name: str,
    network: SegmentationNetwork,
    learning_rate: float,
    weight_decay: float,
    head_rate_factor: float = 1,
) -> Optimizer:
    """Build an optimizer of all parameters of `network`.

    Args:
        name: "muon", "adam", "adamw" or "rmsprop".
        network: the network to train.
        learning_rate: the peak learning rate.
        weight_decay: applies to kernels only. Biases do not decay, since they suppress untrained organs.
        head_rate_factor: multiplies the organ heads' learning rate. Unless it is 1, they do not decay.
    """
    heads: list[torch.Tensor] = []
    body: list[torch.Tensor] = []
    head_keys = network.get_class_tensors() if head_rate_factor != 1 else {}
    for key, parameter in network.named_parameters():
        (heads if key in head_keys else body).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in body if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in body if parameter.dim() <= 1], "weight_decay": 0.0},
    ]
    if heads:
        groups.append({"params": heads, "weight_decay": 0.0, "lr": learning_rate * head_rate_factor})
    return select_option("optimizer_name", name, OPTIMIZERS)(groups, lr=learning_rate)


def build_lr_scheduler(
    optimizer: Optimizer, max_epochs: int, epoch_length: int, decay: float | None = None
) -> LambdaLR:
    """Build the learning-rate schedule, which is to be stepped after every iteration.

    Args:
        optimizer: its groups' learning rates are the peak rates.
        max_epochs: the length of the run.
        epoch_length: the number of iterations per epoch.
        decay: the factor per epoch of an exponential decay. If None, the rate has a linear warm-up over 3%
            of the run, a plateau, and a linear decay to 0 over the last 70%.
    """
    epoch_length = max(epoch_length, 1)  # Training rejects an empty data set later, with a better message.
    step_count = max_epochs * epoch_length

    def compute_factor(step: int) -> float:
        step = min(step, step_count - 1)
        if decay is not None:
            return decay ** (step // epoch_length)
        progress = (step + 0.5) / step_count
        return min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)

    return LambdaLR(optimizer, compute_factor)
