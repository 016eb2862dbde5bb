"""Collective operations for the processes that torchrun starts. All are no-ops in a single process."""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monai_ext.errors import InputError

__all__ = ["init_process_group"]

# Long, since ranks with fewer scans to load or segment wait for the others.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


def init_process_group(device: torch.device | str) -> None:
    """Create the default process group under torchrun, and destroy it at exit.

    A group that the caller has already created is used as it is, and is never destroyed.

    Args:
        device: this rank's device, which selects the backend.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    device = torch.device(device)
    if device.type == "cuda":
        # A bare "cuda" means the current device, which is GPU 0 on every rank until it is set.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if device.index is None else device.index)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_shard[Item](items: Sequence[Item]) -> list[Item]:
    """Return this rank's items. Each item goes to exactly one rank, so a shard may be empty."""
    return list(items[get_rank() :: get_world_size()])


def all_gather_items[Item](items: list[Item]) -> list[Item]:
    """Concatenate the `items` of all ranks, on every rank."""
    if get_world_size() == 1:
        return items
    shards: list[Any] = [None] * get_world_size()
    dist.all_gather_object(shards, items)
    return [item for shard in shards for item in shard]


def run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 only. Every rank returns its result or raises its `InputError`."""
    outcomes: list[Any] = []
    if get_rank() == 0:
        try:
            outcomes = [function()]
        except InputError as error:
            outcomes = [error]
    (outcome,) = all_gather_items(outcomes)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


@torch.no_grad()
def all_reduce_mean(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over the ranks. All are sent in one message."""
    if get_world_size() == 1:
        return
    tensors = list(tensors)
    flattened = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
    dist.all_reduce(flattened)
    for tensor, mean in zip(tensors, flattened.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))
