"""The GPU report's measurements, all of `unet_tsd`. Each prints incrementally, in case it fails.

python -m benchmarks.gpu.measurements NAME [--rehearse]
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import monai
import nibabel as nib
import numpy as np
import torch
from ignite.engine import Events
from torch.profiler import profile

import monai_ext
from benchmarks import stock
from benchmarks.gpu import candidates
from benchmarks.gpu.report import NO_GPU_EXIT_CODE
from benchmarks.steps import (
    StepRunner,
    build_plain_step,
    load_training_workflow,
    measure_median_seconds,
    wait_for_device,
)
from benchmarks.stock import DEVICE, build_plain_network
from monai_ext.datasets.phantoms import make_phantom, write_phantoms
from monai_ext.devices import select_dtype
from monai_ext.networks._fast import inference
from monai_ext.networks._fast.inference import FusedOrganNet
from monai_ext.zoo.catalog import find_bundle

BUNDLE = "unet_tsd"
ON_GPU = DEVICE.type == "cuda"
FULL_RUN_EPOCHS, FULL_RUN_SCANS = 300, 32


class Size(NamedTuple):
    """`scan_side` is in voxels. `scans` counts the short run's phantoms, held-out ones included."""

    grid: int = 144
    repeats: int = 9
    scan_side: int = 512
    scans: int = 12
    epochs: int = 10
    rehearsal: bool = False


REHEARSAL = Size(grid=32, repeats=1, scan_side=128, scans=1, epochs=2, rehearsal=True)


def measure_environment(size: Size) -> None:
    print(f"monai-ext {monai_ext.__version__}, MONAI {monai.__version__}, Python {platform.python_version()}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, {torch.cuda.device_count()} GPUs"
    )
    if shutil.which("nvidia-smi"):
        fields = "name,compute_cap,driver_version,memory.total,memory.used,utilization.gpu"
        subprocess.run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], check=False)
    for work, training in (("Training", True), ("Segmenting", False)):
        print(f"{work} is on the {DEVICE.type} device, in {select_dtype('auto', DEVICE, training)}")
    if size.rehearsal:
        print("This is a rehearsal at a small size. Its figures say nothing of a GPU.")
    elif not ON_GPU:
        sys.exit(NO_GPU_EXIT_CODE)


def measure_step(size: Size) -> None:
    training = StepRunner(BUNDLE, size.grid)
    ours = _print_timing(f"Ours at {size.grid}, with sampling and the localizer", training.step, size.repeats)
    _print_timing("Sampling alone", training.sample_batch, size.repeats)
    _print_profile("Ours", training.step)
    del training
    torch.backends.cudnn.benchmark = False  # torch's default
    plain = build_plain_step(BUNDLE, size.grid)
    ratio = _print_timing("Plain", plain, min(size.repeats, 3)) / ours
    _print_target(size, ratio >= 3, f"{ratio:.1f}x")
    _print_profile("Plain", plain)


@torch.no_grad()
def measure_forward(size: Size) -> None:
    network, fused, image = _build_networks_and_image(size)
    ours = _print_timing(f"Ours at {size.grid}", partial(fused, image), size.repeats)
    _print_target(size, ours <= 0.010, f"{ours * 1000:.1f} ms")
    _print_profile("Ours", partial(fused, image))
    plain = partial(network.forward_heads, image)
    print(f"{_print_timing('Plain', plain, size.repeats) / ours:.1f}x plain")
    _print_profile("Plain", plain)


def measure_short_run(size: Size) -> None:
    """Run the default recipe, scaled down. The first of the two runs includes cuDNN's benchmarking."""
    with tempfile.TemporaryDirectory() as directory:
        phantoms = write_phantoms(Path(directory, "phantoms"), size.scans)
        for name in ("first", "second"):
            steps, stepping, between = _time_run(phantoms, Path(directory, name), size)
            print(
                f"The {name} run: {steps} steps in {stepping:.2f} s, and {between:.2f} s between its epochs"
            )
    minutes = (
        stepping * FULL_RUN_EPOCHS * FULL_RUN_SCANS / steps + between * FULL_RUN_EPOCHS / (size.epochs - 1)
    ) / 60
    _print_target(
        size, minutes <= 5, f"{minutes:.1f} minutes, projected, without reading the scans or validation"
    )


def _time_run(phantoms: Path, output: Path, size: Size) -> tuple[int, float, float]:
    settings = {
        "dataset_dir": str(phantoms),
        "output_dir": str(output),
        "grid": size.grid,
        "epochs": size.epochs,
    }
    workflow, timestamps = load_training_workflow(BUNDLE, **settings), []
    trainer = workflow.parser.get_parsed_content("train#trainer")

    def record_time() -> None:
        wait_for_device()
        timestamps.append(time.perf_counter())

    last_of_epoch = Events.ITERATION_COMPLETED(lambda _, step: step % trainer.state.epoch_length == 0)
    trainer.add_event_handler(Events.EPOCH_STARTED | last_of_epoch, record_time)
    workflow.run()
    spans = np.diff(timestamps)
    return trainer.state.iteration, spans[::2].sum(), spans[1::2].sum()


def measure_scan(size: Size) -> None:
    """Time one scan from file to file, with the bundle loaded."""
    phantom, labels = make_phantom(0, spacing=(3, 300 / 128, 3))
    zoom = size.scan_side // 128
    voxels = phantom.array.repeat(zoom, 0).repeat(zoom, 1)
    organs = np.argwhere(labels) * [zoom, zoom, 1]
    box = json.dumps([organs.min(0).tolist(), organs.max(0).tolist()])
    segmenter = monai_ext.Segmenter(BUNDLE)
    with tempfile.TemporaryDirectory() as scans, tempfile.TemporaryDirectory() as masks:
        file = Path(scans, "phantom.nii.gz")
        nib.save(nib.Nifti1Image(voxels, phantom.affine @ np.diag([1 / zoom, 1 / zoom, 1, 1])), file)

        def segment() -> np.ndarray:
            result = segmenter(file)
            result.save(Path(tempfile.mkdtemp(dir=masks), file.name))
            return result.mask.array

        ours = _print_timing(f"Ours, on a phantom of {voxels.shape}", segment, min(size.repeats, 3))
        print(f"Found {np.count_nonzero(np.unique(_print_profile('Ours', segment)))} organs")
        weights = str(find_bundle(BUNDLE) / "models" / "model.pt")
        run_stock = partial(stock.main, scans, masks, weights, box, size.grid)
        print(f"{_print_timing('Stock, which also loads its weights', run_stock, 1) / ours:.1f}x stock")
        _print_profile("Stock", run_stock)


def measure_candidates(size: Size) -> None:
    layers = [candidates.upsample_by_matmul, candidates.fold_frozen_norms]
    _compare_candidates([*layers, candidates.replay_cuda_graphs] if ON_GPU else layers, size)


def measure_compile(size: Size) -> None:
    _compare_candidates([candidates.compile_network], size)


def _compare_candidates(patches: list[Callable], size: Size) -> None:
    """Time a training step with frozen normalization, adding one candidate after another."""
    training = StepRunner(BUNDLE, size.grid)
    training.trainer.network.eval()
    baseline = _print_timing("Without candidates", training.step, size.repeats)
    with ExitStack() as stack:
        for apply_patch in patches:
            stack.enter_context(apply_patch(training.trainer))
            speedup = baseline / _print_timing(f"With {apply_patch.__name__}", training.step, size.repeats)
            print(f"Speedup {speedup:.2f}x, last loss {training.trainer.losses[-1]['loss']:.3g}")


def _build_networks_and_image(size: Size) -> tuple[torch.nn.Module, FusedOrganNet, torch.Tensor]:
    network, image = build_plain_network(BUNDLE).eval(), torch.rand(1, 1, *[size.grid] * 3, device=DEVICE)
    with patch.object(inference, "_replace_with_in_place_blocks"):  # as on a GPU
        return network, FusedOrganNet(network, select_dtype("auto", DEVICE, training=False)), image


def _print_timing(title: str, work: Callable[[], object], repeats: int) -> float:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    median = measure_median_seconds(work, repeats)
    extra = time.perf_counter() - started - median * (repeats + 1)
    memory = torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else 0
    print(f"{title}: {median * 1000:.1f} ms, {max(extra, 0):.1f} s to warm up, {memory:.1f} GB on the GPU")
    return median


def _print_profile(title: str, work: Callable[[], Any]) -> Any:
    """Print the slowest operators, and return the result of `work`."""
    with profile() as profiler:
        result = work()
        wait_for_device()
    operators = [event for event in profiler.key_averages() if event.device_type.name == "CPU"]
    for clock, where in (("self_device_time_total", "GPU"), ("self_cpu_time_total", "CPU")):
        spent = sorted(((getattr(op, clock) / 1000, op.count, op.key) for op in operators), reverse=True)
        print(f"\n{title}, by operator: {sum(ms for ms, _, _ in spent):.1f} ms on the {where}")
        for ms, calls, name in (row for row in spent[:15] if row[0]):
            print(f"{ms:10.2f} ms {calls:6} calls  {name[:80]}")
    print()
    return result


def _print_target(size: Size, met: bool, figure: str) -> None:
    print(f"Target: {'only rehearsed' if size.rehearsal else 'met' if met else 'MISSED'} ({figure})")


MEASUREMENTS = (
    measure_environment,
    measure_step,
    measure_forward,
    measure_short_run,
    measure_scan,
    measure_candidates,
    measure_compile,
)

if __name__ == "__main__":
    {function.__name__: function for function in MEASUREMENTS}[f"measure_{sys.argv[1]}"](
        REHEARSAL if "--rehearse" in sys.argv else Size()
    )
