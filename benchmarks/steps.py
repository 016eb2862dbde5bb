"""Time forward passes or training steps in this process, and print the figures as a line of JSON.

python -m benchmarks.steps {forward,train} {optimized,plain} GRID REPEATS BUNDLE...
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
from monai.bundle import ConfigWorkflow
from monai.losses import DiceCELoss
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.stock import DEVICE, build_plain_network
from monai_ext.datasets.loaders import SampleSpec
from monai_ext.datasets.phantoms import write_phantoms
from monai_ext.devices import select_dtype
from monai_ext.engines.allocator import retain_freed_memory
from monai_ext.inferers.passes import SLICE_BATCH_SIZE
from monai_ext.networks._fast.inference import FusedOrganNet
from monai_ext.networks._fast.training import use_optimized_layers
from monai_ext.workflows.launcher import load_workflow
from monai_ext.zoo.catalog import CATALOG, find_bundle

SLICE_COUNT_2D = 96  # an ROI 240 mm tall


def wait_for_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median wall time of `function`, after one warm-up call."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        function()
        wait_for_device()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def load_training_workflow(name: str, **settings: object) -> ConfigWorkflow:
    return load_workflow(find_bundle(name) / "configs" / "train.json", settings, bundle_logging=False)


@torch.no_grad()
def measure_forward(name: str, optimized: bool, grid: int, repeats: int) -> dict[str, float]:
    is_2d = CATALOG[name].spatial_dims == 2
    images = torch.rand((SLICE_COUNT_2D, 1, 192, 192) if is_2d else (1, 1, grid, grid, grid), device=DEVICE)
    network, dtype = build_plain_network(name).eval(), select_dtype("auto", DEVICE, training=False)
    predict = FusedOrganNet(network, dtype) if optimized else network.forward_heads
    return {
        "seconds": measure_median_seconds(
            lambda: [predict(batch) for batch in images.split(SLICE_BATCH_SIZE)], repeats
        ),
        "parameters": network.count_parameters(),
        "gflop": _count_gflop(name, images),
    }


def _count_gflop(name: str, images: torch.Tensor) -> float:
    """Count the operations of the organ branch with direct convolutions."""
    with FlopCounterMode(display=False) as counter:
        build_plain_network(name).to("meta").eval()(images.to("meta"))
    return counter.get_total_flops() / 1e9


def measure_peak_gflops() -> float:
    """Return the throughput of a large matrix product in the default precision of inference."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.rand(side, side, device=DEVICE, dtype=select_dtype("auto", DEVICE, training=False))
    return 2 * side**3 / measure_median_seconds(lambda: matrix @ matrix, 9) / 1e9


def measure_training_step(name: str, optimized: bool, grid: int, repeats: int) -> dict[str, float]:
    """Time a step. Only the optimized one includes sampling, augmentation, targets and the localizer."""
    if not optimized:
        return {"seconds": measure_median_seconds(build_plain_step(name, grid), repeats)}
    training = StepRunner(name, 192 if CATALOG[name].spatial_dims == 2 else grid)
    with retain_freed_memory():
        return {
            "seconds": measure_median_seconds(training.step, repeats),
            "data_seconds": measure_median_seconds(training.sample_batch, 3),
        }


class StepRunner:
    """A bundle's trainer on one phantom, whose iterations are run without the engine's loop."""

    def __init__(self, name: str, grid: int, **settings: object) -> None:
        with tempfile.TemporaryDirectory() as temp_dir:
            phantoms = write_phantoms(temp_dir, 1)
            workflow = load_training_workflow(
                name, dataset_dir=str(phantoms), grid=grid, grid_ramp=[], **settings
            )
            self.trainer, self.dataset = map(
                workflow.parser.get_parsed_content, ("train#trainer", "train#dataset")
            )
            self.dataset.load()
        torch.backends.cudnn.benchmark = True  # as in a run

    def sample_batch(self) -> dict[str, torch.Tensor]:
        return default_collate(
            [self.dataset[SampleSpec(0, seed)] for seed in range(self.trainer.sampler.batch_size)]
        )

    def step(self) -> None:
        with use_optimized_layers(self.trainer.network):
            self.trainer._iteration(self.trainer, self.sample_batch())


def build_plain_step(name: str, grid: int) -> Callable[[], None]:
    network, loss = build_plain_network(name), DiceCELoss(to_onehot_y=True, softmax=True, squared_pred=True)
    optimizer = torch.optim.Adam(network.parameters())
    image = torch.rand(1, 1, grid, grid, grid, device=DEVICE)
    label, boundary = (image * 9).floor(), image.round()

    def step() -> None:
        optimizer.zero_grad()
        outputs = network.forward_heads(image)
        boundary_loss = torch.nn.functional.binary_cross_entropy_with_logits(outputs["boundary"], boundary)
        (loss(outputs["organs"], label) + boundary_loss).backward()
        optimizer.step()

    return step


def main(mode: str, variant: str, grid: str, repeats: str, *names: str) -> None:
    measure, results = {"forward": measure_forward, "train": measure_training_step}[mode], {}
    for name in names:
        results[name] = measure(name, variant == "optimized", int(grid), int(repeats))
        if DEVICE.type == "cuda":
            results[name]["gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
            torch.cuda.reset_peak_memory_stats()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
