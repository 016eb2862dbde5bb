"""Ablate the kernels of networks/_fast in `unet_tsd`: each is disabled in turn while the others stay enabled.

python -m benchmarks.kernels [forward] [train]

Times are the minimum CPU time on one thread over interleaved runs. Other load on the host still affects them.
"""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.steps import StepRunner
from benchmarks.stock import build_plain_network
from benchmarks.tables import print_table
from monai_ext.devices import select_dtype
from monai_ext.engines.allocator import retain_freed_memory
from monai_ext.networks._fast import convolution, inference, training
from monai_ext.networks.blocks import UpBlock
from monai_ext.transforms.resample import interpolate_linear

INFERENCE_SIZE = (128, 96, 96)
TRAINING_SIZE = 96
UNLIMITED = 2**40
BASELINE = "All enabled"

type Ablation = Callable[[], AbstractContextManager]


def measure_peak_gb(function: Callable[[], object]) -> float:
    """Return the peak memory of the tensors that `function` allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e9


def compare_ablations(
    title: str, function: Callable[[], object], ablations: dict[str, Ablation], repeats: int
) -> None:
    """Print the time and memory of `function` under each ablation, and the fraction that the kernel saves."""
    ablations = {BASELINE: nullcontext, **ablations}
    peak_gb, seconds = {}, dict.fromkeys(ablations, float("inf"))
    for name, ablation in ablations.items():  # This is also the warm-up.
        with ablation():
            peak_gb[name] = measure_peak_gb(function)
    for _ in range(repeats):
        for name, ablation in ablations.items():
            with ablation():
                start = time.process_time()
                function()
                seconds[name] = min(seconds[name], time.process_time() - start)
    savings = {
        name: [f"{1 - costs[BASELINE] / costs[name]:.0%}" for costs in (seconds, peak_gb)]
        for name in ablations
    }
    print_table(
        [title, "CPU s without it", "Tensors without it, GB", "Time saved", "Memory saved"],
        *([name, seconds[name], peak_gb[name], *savings[name]] for name in ablations),
    )


def upsample_then_convolve(block: inference.InPlaceUpBlock, skips: list[Tensor], low_res: Tensor) -> Tensor:
    """Replace `InPlaceUpBlock.forward` with the order of operations of `UpBlock`."""
    return block.second(block.first(*skips, interpolate_linear(low_res, list(skips[0].shape[2:]))))


def benchmark_forward(repeats: int = 5) -> None:
    dtype = select_dtype("auto", torch.device("cpu"), training=False)
    network = inference.FusedOrganNet(build_plain_network("unet_tsd").cpu(), dtype)
    ablations: dict[str, Ablation] = {
        "Slab convolution": partial(patch.object, convolution, "MIN_SLAB_SLICES", UNLIMITED),
        "Convolution before upsampling": partial(
            patch.object, inference.InPlaceUpBlock, "forward", upsample_then_convolve
        ),
        "Chunked head": partial(patch.object, inference, "HEAD_CHUNK_VOXELS", UNLIMITED),
        "Direct oneDNN calls": partial(patch.object, torch, "mkldnn_convolution", torch.conv3d),
    }
    if dtype == torch.float32:
        ablations["Winograd"] = partial(patch.object, inference, "can_use_winograd", lambda _: False)
    image = torch.rand(1, 1, *INFERENCE_SIZE)
    compare_ablations(f"A forward pass, {dtype}", partial(network, image), ablations, repeats)


def benchmark_training_step(repeats: int = 3) -> None:
    run = StepRunner("unet_tsd", TRAINING_SIZE, device="cpu")
    ablations: dict[str, Ablation] = {
        "Convolution before upsampling": partial(
            patch.object, training.OptimizedUpBlock, "forward", UpBlock.forward
        )
    }
    if run.trainer.dtype == torch.float32:
        ablations["Winograd"] = partial(patch.object, training, "can_use_winograd", lambda _: False)
    with retain_freed_memory():
        run.step()  # The first step allocates the optimizer's state.
        compare_ablations(f"A training step, {run.trainer.dtype}", run.step, ablations, repeats)


if __name__ == "__main__":
    torch.set_num_threads(1)
    benchmarks = {"forward": benchmark_forward, "train": benchmark_training_step}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
