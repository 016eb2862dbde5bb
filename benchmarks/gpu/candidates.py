"""Optimizations that have not been measured on a GPU, and so are not in the product.

Each function returns a context manager, within which the trainer's step uses that optimization.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.gpu.cuda_graph import CUDAGraphFunction
from benchmarks.gpu.layers import FoldingConvUnit, MatmulUpBlock
from monai_ext.engines import MultiTaskTrainer, muon


@contextmanager
def substitute_layers(network: nn.Module, subclass: type[nn.Module]) -> Iterator[None]:
    """Switch each layer of `network` whose class is the base of `subclass` to `subclass`."""
    (base,) = subclass.__bases__
    layers = [layer for layer in network.modules() if type(layer) is base]
    for layer in layers:
        layer.__class__ = subclass
    yield
    for layer in layers:
        layer.__class__ = base


def upsample_by_matmul(trainer: MultiTaskTrainer) -> AbstractContextManager:
    return substitute_layers(trainer.network, MatmulUpBlock)


def fold_frozen_norms(trainer: MultiTaskTrainer) -> AbstractContextManager:
    return substitute_layers(trainer.network, FoldingConvUnit)


@contextmanager
def replay_cuda_graphs(trainer: MultiTaskTrainer) -> Iterator[None]:
    """Replay the forward and backward passes from one graph, and Muon's orthogonalization from another."""
    compute_gradients, orthogonalize = trainer.compute_gradients, muon.orthogonalize_kernels

    def compute_detached(batch: dict[str, Tensor], auxiliary: bool) -> list[dict[str, Tensor]]:
        # An autograd node that outlives the step would tie the capture to the default stream.
        results = compute_gradients(batch, auxiliary)
        trainer.state.output = None
        return [{name: tensor.detach() for name, tensor in result.items()} for result in results]

    passes = CUDAGraphFunction(compute_detached, trainer.network.parameters())
    updates = CUDAGraphFunction(lambda kernels: orthogonalize(list(kernels.values())))

    def replay_passes(batch: dict[str, Tensor], auxiliary: bool) -> tuple[dict[str, Tensor], ...]:
        outputs, terms = passes(batch, auxiliary)
        # The trainer keeps the terms for the epoch, and the next replay would overwrite them.
        return outputs, {name: term.clone() for name, term in terms.items()}

    with (
        patch.object(trainer, "compute_gradients", replay_passes),
        patch.object(muon, "orthogonalize_kernels", lambda kernels: updates(dict(enumerate(kernels)))),
    ):
        yield


def compile_network(trainer: MultiTaskTrainer) -> AbstractContextManager:
    # Inductor takes minutes on a CPU, so a rehearsal only traces.
    backend = "inductor" if trainer.state.device.type == "cuda" else "eager"
    compiled = torch.compile(trainer.network.forward_heads, backend=backend)
    return patch.object(trainer.network, "forward_heads", compiled)
