"""Train, quantize and score the ten bundles' weights. Repeat the command to resume after an interruption."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

from monai_ext import BUNDLES_DIR
from monai_ext.networks.weights import read_training_fingerprints, read_weights, write_weights
from monai_ext.runs.state import is_finished
from monai_ext.zoo import generate
from monai_ext.zoo.catalog import CATALOG
from recipe.activation_ranges import store_activation_ranges
from recipe.calibration import store_calibration
from recipe.data import SOURCE_DIRECTORIES, list_cases
from recipe.pseudo_labels import write_dataset
from recipe.quantize import add_logit_biases, write_quantized_weights
from recipe.scores import record_scores, score_bundle
from recipe.stages import BTCV_REPEATS, LOGIT_BIASES, NETWORK_2D, SETTINGS, TEACHER

WEIGHTS = Path("models/model.pt")
STEPS = ("label", "train", "quantize", "score")


def prepare_dataset(data_dir: Path, work_dir: Path, jobs: int) -> None:
    """Write the training set with its pseudo-labels, unless it exists, and its split files."""
    cases = list(list_cases(data_dir))
    if not (work_dir / "dataset").exists():
        write_dataset(cases, BUNDLES_DIR / TEACHER / WEIGHTS, work_dir / "dataset", jobs)
    names = [case.name for case in cases for _ in range(BTCV_REPEATS if case.is_btcv else 1)]
    (work_dir / "split.json").write_text(json.dumps({"training": names}), encoding="utf-8")
    names = [case.name for case in cases if case.is_btcv]
    (work_dir / "student_split.json").write_text(json.dumps({"training": names}), encoding="utf-8")


def prepare_initial_weights(name: str, work_dir: Path) -> Path:
    """Return a copy of the shipped weights without `LOGIT_BIASES`, which `quantize_bundle` adds again."""
    shipped, path = BUNDLES_DIR / name / WEIGHTS, work_dir / f"{name}_initial.pt"
    if not path.exists():
        negated_biases = {organ: -bias for organ, bias in LOGIT_BIASES.items()}
        state = add_logit_biases(read_weights(shipped), negated_biases)
        write_weights(state, path, fingerprints=read_training_fingerprints(shipped))
    return path


def train_bundle(name: str, work_dir: Path) -> None:
    """Run or resume the bundle's `train.json` in a process of its own."""
    if is_finished(work_dir / name):
        return
    is_student = name not in (TEACHER, NETWORK_2D)
    settings = SETTINGS[name] | {
        "config_file": BUNDLES_DIR / name / "configs" / "train.json",
        "dataset_dir": work_dir / "dataset",
        "split_file": work_dir / ("student_split.json" if is_student else "split.json"),
        "output_dir": work_dir / name,
        "initial_weights": work_dir / TEACHER if is_student else prepare_initial_weights(name, work_dir),
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    with (work_dir / f"{name}.log").open("a", encoding="utf-8") as log:
        print(f"Training {name}. The log is {log.name}.", flush=True)
        command = [sys.executable, "-m", "monai.bundle", "run", "training", *flags]
        subprocess.run(command, check=True, stdout=log, stderr=subprocess.STDOUT)


def quantize_bundle(name: str, work_dir: Path, data_dir: Path) -> None:
    """Write the run's weights into `bundles/`, with the teacher's localizer so that all find the same ROI."""
    teacher = read_weights(work_dir / TEACHER / WEIGHTS)
    localizer = {key: tensor for key, tensor in teacher.items() if key.startswith("locator.")}
    fingerprints = read_training_fingerprints(work_dir / name / WEIGHTS)
    state = add_logit_biases(read_weights(work_dir / name / WEIGHTS), LOGIT_BIASES) | localizer
    write_quantized_weights(state, fingerprints, BUNDLES_DIR / name / WEIGHTS)
    # The calibration was fitted on a 3D network, and in int8 the 2D one loses up to 0.012 Dice on an organ.
    if CATALOG[name].spatial_dims == 3:
        store_calibration(BUNDLES_DIR / name / WEIGHTS)
        store_activation_ranges(BUNDLES_DIR / name / WEIGHTS, data_dir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("MONAI_EXT_DATA"), help="see docs/weights.md"
    )
    parser.add_argument(
        "--work", type=Path, default="runs/weights", help="directory for the runs and their data"
    )
    parser.add_argument("--bundles", nargs="+", choices=CATALOG, default=list(CATALOG), metavar="NAME")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs; each takes a process")
    args = parser.parse_args()
    if not (args.data and all((args.data / name).is_dir() for name in SOURCE_DIRECTORIES)):
        parser.error(f"give --data, or set MONAI_EXT_DATA: a directory with {', '.join(SOURCE_DIRECTORIES)}")
    data_dir, work_dir = args.data.resolve(), args.work.resolve()

    if {"label", "train"} & set(args.steps):
        prepare_dataset(data_dir, work_dir, args.jobs)
    with ThreadPoolExecutor(args.jobs) as pool:
        if "train" in args.steps:
            train_bundle(TEACHER, work_dir)
            list(pool.map(lambda name: train_bundle(name, work_dir), args.bundles))
        if "quantize" in args.steps:
            list(pool.map(lambda name: quantize_bundle(name, work_dir, data_dir), args.bundles))
    if "score" in args.steps:
        # Separate processes, since scoring holds the GIL.
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as processes:
            scores = processes.map(score_bundle, args.bundles, repeat(data_dir / "btcv"))
            record_scores(dict(zip(args.bundles, scores, strict=True)))
        generate.main()


if __name__ == "__main__":
    main()
