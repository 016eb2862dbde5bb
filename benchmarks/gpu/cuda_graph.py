"""Replay of a function's kernels from CUDA graphs, which removes the CPU cost of launching each one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Calls that run eagerly before a capture, so that cuDNN has selected its algorithms.
WARMUP_CALLS = 2


class Capture(NamedTuple):
    """A graph with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any
    gradients: list[Tensor | None]


class CUDAGraphFunction:
    """Wraps `function(inputs, *args)`, and captures one graph for each input signature and `args`.

    The function must not synchronize with the host, and its Python side effects are not replayed. Its
    output is overwritten by the next call, so a caller that keeps a tensor must clone it.

    Args:
        function: takes a mapping of CUDA tensors, and hashable arguments that select its code path.
        parameters: those whose `grad` the function sets. They must have no gradient before a call.
    """

    def __init__(self, function: Callable[..., Any], parameters: Iterable[Tensor] = ()) -> None:
        self.function, self.parameters = function, list(parameters)
        self.captures: dict[Hashable, Capture] = {}
        self.call_counts: Counter[Hashable] = Counter()

    def __call__(self, inputs: Mapping[Any, Tensor], *args: Hashable, state: Hashable = None) -> Any:
        """Call the function. `state` is whatever else its code path depends on, such as training modes."""
        signature = (args, state, *((key, value.shape, value.dtype) for key, value in inputs.items()))
        self.call_counts[signature] += 1
        if self.call_counts[signature] <= WARMUP_CALLS:
            return self.function(inputs, *args)
        with torch.cuda.device(next(iter(inputs.values())).device):
            if signature not in self.captures:
                self.captures[signature] = self._capture_graph(inputs, args)
            capture = self.captures[signature]
            torch._foreach_copy_(capture.inputs, list(inputs.values()))
            capture.graph.replay()
        for parameter, gradient in zip(self.parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return capture.output

    def _capture_graph(self, inputs: Mapping[Any, Tensor], args: tuple) -> Capture:
        static_inputs = {key: value.clone() for key, value in inputs.items()}
        # The graphs never run concurrently, so they share the first one's memory pool.
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as NCCL's watchdog, use CUDA during the capture.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = self.function(static_inputs, *args)
        gradients = [parameter.grad for parameter in self.parameters]
        return Capture(graph, list(static_inputs.values()), output, gradients)
