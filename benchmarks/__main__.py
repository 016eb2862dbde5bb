"""Measure the figures of docs/performance.md in one run, on the GPU if there is one."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.networks import benchmark_bundles, benchmark_network
from benchmarks.processes import call_in_subprocess, measure_process, python
from benchmarks.scans import benchmark_scans
from benchmarks.start import benchmark_training_start
from benchmarks.tables import print_table
from monai_ext.zoo.catalog import find_bundle

TRAINING_SCAN_COUNT = 32
PARTS_NEEDING_SCAN = {"scans", "ensemble"}
PARTS_NEEDING_DATA = {"precisions", "metrics", "start", "training"}


def benchmark_training(data_dir: Path, epochs: int, work_dir: Path) -> None:
    """Time a full run with the default settings, including the loading of the scans."""
    dataset_dir = call_in_subprocess(
        "benchmarks.inputs.write_training_set", data_dir / "btcv", TRAINING_SCAN_COUNT, work_dir
    )
    config = find_bundle("unet_tsd") / "configs" / "train.json"
    options = ["--config_file", config, "--epochs", epochs, "--output_dir", work_dir / "run"]
    options += ["--dataset_dir", dataset_dir, "--split_file", dataset_dir / "split.json"]
    stats = measure_process(python("monai.bundle", "run", "training", *options))
    print_table(
        ["Training unet_tsd", "Minutes", "Scans per second", "Peak GB"],
        [
            f"{epochs} epochs of {TRAINING_SCAN_COUNT} scans",
            stats.seconds / 60,
            epochs * TRAINING_SCAN_COUNT / stats.seconds,
            stats.peak_gb,
        ],
    )


def run_module(module: str, *arguments: object, **environment: str) -> None:
    """Run a benchmark that prints its own tables, with huge pages as in the commands."""
    environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": "1", **environment}
    subprocess.run(list(map(str, python(module, *arguments))), env=environment, check=True)


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        "network": lambda _: benchmark_network(),
        "scans": lambda work_dir: benchmark_scans(options.scan, options.nnunet, work_dir, options.repeats),
        "ensemble": lambda _: run_module("benchmarks.ensemble", options.scan),
        "bundles": lambda _: benchmark_bundles(),
        "kernels": lambda _: run_module("benchmarks.kernels", CUDA_VISIBLE_DEVICES=""),
        "precisions": lambda _: run_module("benchmarks.precisions", MONAI_EXT_DATA=str(options.data)),
        "metrics": lambda _: call_in_subprocess("benchmarks.metrics.benchmark_metrics", options.data),
        "start": lambda work_dir: benchmark_training_start(
            options.data, options.cases, options.stride, work_dir
        ),
        "training": lambda work_dir: benchmark_training(options.data, options.epochs, work_dir),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="network,scans,ensemble", help=f"any of {','.join(parts)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("MONAI_EXT_DATA"), help="contains btcv/")
    parser.add_argument("--scan", type=Path, help="an abdominal CT; by default BTCV's img0030 under --data")
    parser.add_argument("--nnunet", type=Path, help="a virtual environment that has nnunetv2")
    parser.add_argument("--repeats", type=int, default=3, help="part scans: runs per median")
    parser.add_argument("--cases", type=int, default=1200, help="part start: each case takes 25 MB of disk")
    parser.add_argument("--stride", type=int, default=1, help="part start: keep every n-th voxel")
    parser.add_argument("--epochs", type=int, default=300, help="part training: length of the run")
    options = parser.parse_args()
    selected_parts = options.parts.split(",")
    options.scan = options.scan or (options.data and options.data / "btcv/imagesTs/img0030.nii.gz")
    for name in selected_parts:
        if name not in parts:
            parser.error(f"unknown part {name}. Choose from {','.join(parts)}")
        if name in PARTS_NEEDING_DATA and not options.data:
            parser.error(f"part {name} requires --data")
        if name in PARTS_NEEDING_SCAN and not options.scan:
            parser.error(f"part {name} requires --data or --scan")
    for name in selected_parts:
        with tempfile.TemporaryDirectory() as work_dir:
            parts[name](Path(work_dir))


if __name__ == "__main__":
    main()
