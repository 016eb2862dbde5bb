"""Time forward passes and training steps: `unet_tsd` against the plain network, and all bundles."""

import json

from benchmarks.processes import call_in_subprocess, is_cuda_available, measure_process, python
from benchmarks.tables import print_table
from monai_ext.zoo.catalog import CATALOG


def measure_steps(mode: str, variant: str, grid: int, *bundles: str) -> dict[str, dict[str, float]]:
    """Run `benchmarks.steps` in a subprocess, and return its figures by bundle."""
    command = python("benchmarks.steps", mode, variant, grid, 30 if is_cuda_available() else 3, *bundles)
    return json.loads(measure_process(command, huge_pages=variant == "optimized").last_line)


def benchmark_network() -> None:
    rows = []
    for mode, grid in (("forward", 144), ("train", 144 if is_cuda_available() else 96)):
        optimized, plain = (
            measure_steps(mode, variant, grid, "unet_tsd")["unet_tsd"] for variant in ("optimized", "plain")
        )
        data_fraction = f"{optimized['data_seconds'] / optimized['seconds']:.0%}" if mode == "train" else ""
        times = [optimized["seconds"], plain["seconds"], plain["seconds"] / optimized["seconds"]]
        rows.append([f"{mode} at {grid}", *times, data_fraction, optimized.get("gpu_gb", "")])
    print_table(["unet_tsd", "Ours, s", "Plain, s", "Ratio", "Data and targets", "GPU GB"], *rows)


def benchmark_bundles() -> None:
    grid = 144 if is_cuda_available() else 64
    forward = measure_steps("forward", "optimized", 144, *CATALOG)
    train = measure_steps("train", "optimized", grid, *CATALOG)
    print_table(
        [
            "Bundle",
            "Parameters",
            "Forward at 144, s",
            "GFLOP/s",
            f"Training step at {grid}, s",
            "Training GPU GB",
        ],
        *(
            [
                name,
                f"{forward[name]['parameters']:,}",
                forward[name]["seconds"],
                round(forward[name]["gflop"] / forward[name]["seconds"]),
                train[name]["seconds"],
                train[name].get("gpu_gb", ""),
            ]
            for name in CATALOG
        ),
    )
    peak_gflops = call_in_subprocess("benchmarks.steps.measure_peak_gflops")
    print_table(["A large matrix product, GFLOP/s"], [round(peak_gflops)])
