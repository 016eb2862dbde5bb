"""Time the shipped `unet_tsd` from scan file to mask file, with each command in a separate process."""

import compileall
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import monai_ext
from benchmarks.nnunet import time_nnunet
from benchmarks.processes import ProcessStats, call_in_subprocess, is_cuda_available, measure_process, python
from benchmarks.tables import print_table
from monai_ext.zoo.catalog import find_bundle

SEGMENT, STOCK = "`segment`", "Stock"
JPEG_2000, JPEG_LOSSLESS = "1.2.840.10008.1.2.4.90", "1.2.840.10008.1.2.4.70"
LARGE_ORGANS = ("--organs", "liver,spleen")
BUNDLE = find_bundle("unet_tsd")


def benchmark_scans(scan: Path, nnunet_venv: Path | None, work_dir: Path, repeats: int) -> None:
    compileall.compile_dir(Path(monai_ext.__file__).parent, quiet=1)  # as an installation does
    (scan,) = call_in_subprocess("benchmarks.inputs.write_copies", scan, 1, work_dir).iterdir()
    _compare_pipelines(scan, nnunet_venv, work_dir, repeats)
    _compare_formats(scan, work_dir, repeats)
    _time_table_commands(work_dir / "whole_body.nii.gz", work_dir, repeats)
    profile = json.loads(
        measure_process(python("benchmarks.stages", BUNDLE, scan), huge_pages=True).last_line
    )
    print_table(
        [*(f"{stage}, s" for stage in profile["stages"]), "Agreement with eager float32", "GPU GB"],
        [*profile["stages"].values(), f"{profile['agreement']:.4%}", profile["gpu_gb"]],
    )


def _compare_pipelines(scan: Path, nnunet_venv: Path | None, work_dir: Path, repeats: int) -> None:
    mask = work_dir / "mask.nii.gz"
    measure_process(python("monai_ext", "segment", scan, mask))  # also warms the file cache
    bbox = json.dumps(call_in_subprocess("benchmarks.inputs.compute_mask_bbox", mask))

    def run_stock(source: Path) -> ProcessStats:
        output_dir, weights = tempfile.mkdtemp(dir=work_dir), BUNDLE / "models" / "model.pt"
        return measure_process(python("benchmarks.stock", source, output_dir, weights, bbox))

    def run_bundle(source: Path) -> ProcessStats:
        output_dir, config = tempfile.mkdtemp(dir=work_dir), BUNDLE / "configs" / "inference.json"
        options = ["--config_file", config, "--dataset_dir", source, "--output_dir", output_dir]
        return measure_process(python("monai.bundle", "run", *options))

    commands = {
        SEGMENT: partial(_run_segment, work_dir),
        "`segment --organs liver,spleen`": lambda source: _run_segment(work_dir, source, *LARGE_ORGANS),
        "`segment --precision float32`": lambda source: _run_segment(work_dir, source, "--precision=float32"),
        "`monai.bundle run`": run_bundle,
        STOCK: run_stock,
    }
    counts = dict.fromkeys(commands, 21) if is_cuda_available() else dict.fromkeys(commands, 6) | {STOCK: 2}
    batch_dirs = {
        count: call_in_subprocess("benchmarks.inputs.write_copies", scan, count, work_dir)
        for count in set(counts.values())
    } | {1: scan.parent}
    runs = {
        (name, count): partial(run, batch_dirs[count])
        for name, run in commands.items()
        for count in (1, counts[name])
    }
    medians = _measure_medians(runs, repeats)
    marginal_seconds = {
        name: (medians[name, count].seconds - medians[name, 1].seconds) / (count - 1)
        for name, count in counts.items()
    }

    def format_row(name: str, stats: ProcessStats) -> list[object]:
        return [name, stats.seconds, medians[STOCK, 1].seconds / stats.seconds, stats.peak_gb]

    rows = [
        [*format_row(name, medians[name, 1]), seconds, marginal_seconds[STOCK] / seconds]
        for name, seconds in marginal_seconds.items()
    ]
    if nnunet_venv:
        stats = time_nnunet(
            nnunet_venv, scan.parent, mask, work_dir, "cuda" if is_cuda_available() else "cpu"
        )
        rows.append([*format_row("nnU-Net `3d_lowres`", stats), "", ""])
    print_table(
        ["Whole process", "One scan, s", "Speedup", "Peak GB", "Each further scan, s", "Speedup"], *rows
    )


def _compare_formats(scan: Path, work_dir: Path, repeats: int) -> None:
    def write_input(kind: str, *arguments: object) -> Path:
        return call_in_subprocess(f"benchmarks.inputs.write_{kind}", scan, work_dir, *arguments)

    series = write_input("dicom_series")
    variants: dict[str, list[object]] = {
        "NIfTI": [scan],
        "DICOM": [series],
        "DICOM, JPEG Lossless": [write_input("dicom_series", JPEG_LOSSLESS)],
        "DICOM, JPEG 2000": [write_input("dicom_series", JPEG_2000)],
        "Whole body, 1500 slices": [write_input("whole_body")],
        "Oblique": [write_input("oblique")],
        **{f"`--{name}`": [scan, f"--{name}"] for name in ("organ_masks", "probabilities", "seg_nrrd")},
        **{f"DICOM, `--{name}`": [series, f"--{name}"] for name in ("dicom_seg", "rtstruct")},
    }
    runs = {name: partial(_run_segment, work_dir, *argv) for name, argv in variants.items()}
    medians = _measure_medians(runs, repeats)
    print_table(
        [SEGMENT, "Seconds", "Against NIfTI", "Peak GB"],
        *(
            [name, stats.seconds, stats.seconds / medians["NIfTI"].seconds, stats.peak_gb]
            for name, stats in medians.items()
        ),
    )


def _time_table_commands(scan: Path, work_dir: Path, repeats: int) -> None:
    mask = work_dir / "whole_body_mask.nii.gz"
    measure_process(python("monai_ext", "segment", scan, mask))

    def run_command(name: str, source: Path) -> ProcessStats:
        table = Path(tempfile.mkdtemp(dir=work_dir), "table.csv")
        return measure_process(python("monai_ext", name, source, mask, table))

    runs = {name: partial(run_command, name, source) for name, source in (("measure", scan), ("score", mask))}
    medians = _measure_medians(runs, repeats)
    print_table(
        ["1500 slices", "Seconds", "CPU seconds", "Peak GB"],
        *([f"`{name}`", stats.seconds, stats.cpu_seconds, stats.peak_gb] for name, stats in medians.items()),
    )


def _run_segment(work_dir: Path, source: object, *options: object) -> ProcessStats:
    return measure_process(python("monai_ext", "segment", source, tempfile.mkdtemp(dir=work_dir), *options))


def _measure_medians[Key](
    runs: Mapping[Key, Callable[[], ProcessStats]], repeats: int
) -> dict[Key, ProcessStats]:
    """Interleave the runs, so that a change in the host's load affects all of them."""
    rounds = [{key: run() for key, run in runs.items()} for _ in range(repeats)]
    return {
        key: sorted((results[key] for results in rounds), key=lambda stats: stats.seconds)[repeats // 2]
        for key in runs
    }
