"""Time the start of training on many scans, with a cold cache and then with a warm one."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.processes import call_in_subprocess, measure_process, python
from benchmarks.tables import print_table

# More cases than the in-memory cache holds.
SAMPLE_COUNT = 150
BLOCK_COUNT, MAX_OFFSET_HU = 16, 30


def benchmark_training_start(data_dir: Path, case_count: int, stride: int, work_dir: Path) -> None:
    """Time whole processes that train `unet_tsd` with its defaults, each into a new run directory."""
    call_in_subprocess(
        "benchmarks.start.write_cases", data_dir / "btcv", case_count, stride, work_dir / "data"
    )
    rows: list[list[object]] = []
    for name, sample_count in (
        ("First start", 0),
        ("Second start", 0),
        (f"Then {SAMPLE_COUNT} samples", SAMPLE_COUNT),
    ):
        command = python("benchmarks.start", work_dir / "data", work_dir / f"run{len(rows)}", sample_count)
        run = measure_process(command, MONAI_EXT_CACHE=str(work_dir / "cache"))
        cache_bytes = sum(path.stat().st_size for path in (work_dir / "cache").glob("*/*"))
        rows.append([name, run.seconds, float(run.last_line), run.peak_gb, cache_bytes / 1e9])
    print_table(
        [
            f"{case_count} scans, to the end of the first step",
            "Seconds",
            "CPU seconds",
            "Peak GB",
            "Cache GB",
        ],
        *rows,
    )


def write_cases(btcv_dir: Path, case_count: int, stride: int, work_dir: Path) -> None:
    """Repeat BTCV's training scans. Random offsets per block and slice give each a distinct fingerprint."""
    import nibabel as nib
    import numpy as np

    (work_dir / "images").mkdir(parents=True)
    (work_dir / "labels").mkdir()
    paths, subsampling = sorted((btcv_dir / "imagesTr").iterdir()), (slice(None, None, stride),) * 3
    for first, path in enumerate(paths[:case_count]):
        scan = nib.load(path).slicer[subsampling]
        voxels = np.asfortranarray(scan.dataobj).round().astype(np.int16)
        labels = nib.load(btcv_dir / "labelsTr" / path.name.replace("img", "label")).slicer[subsampling]
        nib.save(labels, work_dir / "labels.nii.gz")
        rows, columns = (np.arange(side) * BLOCK_COUNT // side for side in voxels.shape[:2])
        for index in range(first, case_count, len(paths)):
            shape = (BLOCK_COUNT, BLOCK_COUNT, voxels.shape[2])
            offsets = np.random.default_rng(index).integers(0, MAX_OFFSET_HU, shape, np.int16)
            changed = voxels + offsets[rows][:, columns] * (voxels > voxels.min())
            nib.save(nib.Nifti1Image(changed, scan.affine), work_dir / f"images/case{index:04d}.nii.gz")
            shutil.copyfile(work_dir / "labels.nii.gz", work_dir / f"labels/case{index:04d}.nii.gz")
    (work_dir / "labels.nii.gz").unlink()
    names = [f"case{index:04d}" for index in range(case_count)]
    (work_dir / "split.json").write_text(json.dumps({"training": names}))


def run_first_step(dataset_dir: str, output_dir: str, sample_count: str) -> None:
    """Train for one step, load `sample_count` samples, print the CPU time and exit."""
    from ignite.engine import Events
    from monai.bundle import create_workflow

    from monai_ext.zoo.catalog import find_bundle

    config = str(find_bundle("unet_tsd") / "configs" / "train.json")
    settings = {"dataset_dir": dataset_dir, "label_scheme": "btcv", "split_file": f"{dataset_dir}/split.json"}
    workflow = create_workflow(config_file=config, output_dir=output_dir, **settings)

    @workflow.trainer.on(Events.ITERATION_COMPLETED)
    def sample_and_exit() -> None:
        for batch in workflow.trainer.sampler.get_batches(0)[: int(sample_count)]:
            workflow.train_dataset[batch[0]]
        print(time.process_time(), flush=True)
        os._exit(0)

    workflow.run()


if __name__ == "__main__":
    run_first_step(*sys.argv[1:])
