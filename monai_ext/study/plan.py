"""Expansion of a design into data splits and jobs, which are validated before any job starts."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ext.datasets.checks import DataCheck, check_data, describe_changed_cases
from monai_ext.datasets.discovery import DatasetSplits
from monai_ext.datasets.schemes import get_annotated_names
from monai_ext.datasets.splits import SPLITS, split_into_folds
from monai_ext.errors import InputError, describe_error
from monai_ext.io.json_file import read_json_object
from monai_ext.runs.migration import read_run_record
from monai_ext.runs.state import is_started, write_json
from monai_ext.study.design import RESERVED_SETTINGS, StudyDesign, filter_settings, read_config_keys
from monai_ext.study.executors import Job, JobState
from monai_ext.study.presets import VARIANTS, WIDE_WINDOW, WIDE_WINDOW_ORGANS, Settings, Variant
from monai_ext.transforms.roi import parse_grid_size
from monai_ext.workflows.launcher import load_workflow
from monai_ext.zoo.catalog import CATALOG

CASE_DIGESTS_FILE = "digests.json"


@dataclass(frozen=True)
class StudyData:
    """The validated cases of a study. `splits` is keyed by fold index, or by None for a single split."""

    dataset: DatasetSplits
    splits: dict[int | None, DatasetSplits]
    organs: list[str]
    check: DataCheck

    def save(self, study_dir: Path) -> None:
        """Write the splits and case digests that `study_dir` does not contain yet."""
        for fold, dataset in ({None: self.dataset} | self.splits).items():
            if not (path := get_split_path(study_dir, fold)).exists():
                dataset.save_split(path)
        if not (path := study_dir / CASE_DIGESTS_FILE).exists():
            write_json(path, {"organs": self.organs, "cases": self.check.get_digests(*SPLITS)})


def get_split_path(study_dir: Path, fold: int | None) -> Path:
    """Return the split file of `fold`, or of the whole study if `fold` is None."""
    return study_dir / ("split.json" if fold is None else f"folds/fold{fold}.json")


def load_study_data(design: StudyDesign, job: Job, split_file: str | None, study_dir: Path) -> StudyData:
    """Read and split the cases of `job`'s config. Reject invalid cases and cases that have changed."""
    with _open_job_config(job, split_file) as config:
        dataset, organs = config.get_parsed_content("data"), config.get_parsed_content("organs")
    items = [*dataset.training, *dataset.validation, *dataset.test]
    annotated = {name for item in items for name in get_annotated_names(item)}
    digests_path = study_dir / CASE_DIGESTS_FILE
    stored = read_json_object(digests_path) if digests_path.exists() else {}
    organs = stored.get("organs", [organ for organ in organs if organ in annotated] or organs)
    check = check_data(items, organs, dataset.errors)
    check.raise_on_errors()
    if changed := describe_changed_cases(stored.get("cases", {}), check.get_digests(*SPLITS)):
        raise InputError(f"{study_dir}: {changed} since this study started. Use a new directory.")
    if design.folds is None:
        _validate_split(design, dataset, is_new=not get_split_path(study_dir, None).exists())
        return StudyData(dataset, {None: dataset}, organs, check)
    for original, duplicate in check.find_duplicate_scans():
        if original["patient"] != duplicate["patient"]:
            raise InputError(
                f"{duplicate['image']}: is the same scan as {original['image']}, and they could be assigned "
                "to different folds. Remove one."
            )
    folds = split_into_folds(items, design.folds, design.settings.get("split_seed", 0))
    return StudyData(dataset, {k: replace(dataset, **fold) for k, fold in enumerate(folds)}, organs, check)


def list_jobs(design: StudyDesign, seeds: dict[str, list[int]], study_dir: Path) -> list[Job]:
    """List jobs by seed and then by fold, so that an interrupted study still compares all variants."""
    jobs = []
    folds: Sequence[int | None] = range(design.folds) if design.folds else [None]
    # Fine-tuning takes its grid from the initial weights.
    grids = {} if "initial_weights" in design.settings | design.search else _read_run_grids(study_dir)
    inherited = {} if _runs_adapt_to_data(study_dir) else {"adapt_to_data": False}
    for name, variant_seeds in seeds.items():
        variant = design.variants[name]
        files = [str(path) for path in variant.list_config_files(design.recipe)]
        keys = read_config_keys(files)
        shared = inherited | grids.get(_get_grid_group(name), {}) | filter_settings(design.settings, keys)
        shared |= variant.settings | {"dataset_dir": design.dataset_dir}
        for candidate, seed, fold in product(design.list_candidates(keys), variant_seeds, folds):
            stem = "_".join([name, *(_slugify_setting(*setting) for setting in sorted(candidate.items()))])
            run_dir = study_dir / "runs" / f"{stem}{'' if fold is None else f'_fold{fold}'}_seed{seed}"
            overrides = shared | candidate | {"split_file": str(get_split_path(study_dir, fold))}
            jobs.append(
                Job(run_dir, variant.bundle, name, seed, candidate, files, overrides, design.protocol, fold)
            )
    return sorted(jobs, key=lambda job: (job.seed, job.fold or 0))


def widen_window(design: StudyDesign, organs: Sequence[str]) -> StudyDesign:
    """Set a wide intensity window if `organs` include lung or bone and `design` specifies no window."""
    if WIDE_WINDOW_ORGANS.isdisjoint(organs) or "window" in design.settings | design.search:
        return design
    return replace(design, settings=design.settings | {"window": WIDE_WINDOW})


def update_config_digests(design: StudyDesign, study_dir: Path) -> tuple[StudyDesign, list[str]]:
    """Record a digest of each shipped bundle and of each custom variant's own files.

    Returns:
        The updated design, and the names of those that have changed since one of their runs started.
    """
    files_by_name: dict[str, list[Path]] = {}
    started: set[str] = set()
    for job in list_jobs(design, design.seeds, study_dir):
        sources = {}
        if job.bundle in CATALOG:
            sources[job.bundle] = Variant(job.bundle).list_config_files(design.recipe)
        if job.variant in design.custom_variants:
            sources[job.variant] = design.custom_variants[job.variant].list_user_files()
        files_by_name |= sources
        if job.state != JobState.NEW:
            started.update(sources)
    current = {
        name: hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
        for name, files in files_by_name.items()
    }
    digests = current | {name: digest for name, digest in design.config_digests.items() if name in started}
    changed = [name for name in current if current[name] != digests[name]]
    return replace(design, config_digests=digests), changed


def validate_jobs(jobs: Sequence[Job], data: StudyData, split_file: str | None) -> None:
    """Initialize the config, network and optimizer of each distinct unfinished job."""
    if not all(split.validation for split in data.splits.values()) and any(job.candidate for job in jobs):
        raise InputError("A search has no validation cases to select by. Specify a --split_file with some.")
    distinct = {(job.variant, str(job.candidate)): job for job in jobs if job.state != JobState.FINISHED}
    for job in distinct.values():
        with _open_job_config(job, split_file) as config:
            parse_grid_size(config.get_parsed_content("grid"), config.get("network_def#spatial_dims", 3))
            config.get_parsed_content("optimizer")


def format_plan(design: StudyDesign, data: StudyData, jobs: Sequence[Job]) -> str:
    """Format the data, the settings and the state of each job for the terminal."""
    dataset = data.dataset
    settings = _format_settings({name: value for name, value in design.settings.items() if name != "organs"})
    lines = [
        f"Data:     {design.dataset_dir}{' (phantoms, not real CT)' if dataset.synthetic else ''}"
        + (f"; {len(dataset.skipped)} excluded" if dataset.skipped else ""),
        *(f"Warning:  {warning}" for warning in data.check.warnings),
        *(
            f"{'Split:' if fold is None else f'Fold {fold}:':10}"
            + ", ".join(f"{len(getattr(split, name))} {name}" for name in SPLITS)
            for fold, split in data.splits.items()
        ),
        f"Organs:   {', '.join(data.organs)}",
        f"Design:   preset {design.preset}, recipe {design.recipe}, scoring protocol {design.protocol}",
        f"Settings: {settings or 'the defaults'}",
        "",
    ]
    seeds_by_label = defaultdict(list)
    for job in jobs:
        fold = "" if job.fold is None else f" fold {job.fold}"
        state = "" if job.state == JobState.NEW else f" ({job.state})"
        seeds_by_label[f"{job.variant}{fold} {_format_settings(job.candidate)}"].append(f"{job.seed}{state}")
    for name in dict.fromkeys(job.variant for job in jobs if job.variant in design.custom_variants):
        variant, baseline = design.custom_variants[name], design.get_baseline(name)
        definition = " + ".join([variant.bundle, *variant.overlays])
        lines.insert(-1, f"Variant:  {name} is {definition}; baseline: {baseline or 'none'}")
        overrides = design.settings | design.search | variant.settings | RESERVED_SETTINGS
        if "heads" not in variant.settings:  # It is reserved as a flag, but an overlay may set it.
            del overrides["heads"]
        if replaced := filter_settings(overrides, read_config_keys(variant.overlays)):
            lines.insert(
                -1, f"Warning:  the study overrides {', '.join(replaced)} in the overlays of {name}."
            )
    width = max(map(len, seeds_by_label))
    lines += [f"  {label:{width}}  seeds {', '.join(seeds)}" for label, seeds in seeds_by_label.items()]
    counts = Counter(job.state for job in jobs)
    return "\n".join([*lines, "", f"Runs:     {', '.join(f'{counts[state]} {state}' for state in JobState)}"])


def _validate_split(design: StudyDesign, dataset: DatasetSplits, is_new: bool) -> None:
    for split in ("training", "test"):
        if not getattr(dataset, split):
            raise InputError(
                f"{design.dataset_dir}: has no {split} cases. Add cases, or specify --folds or --split_file."
            )
    is_random = any(item.get("drawn") for item in dataset.validation + dataset.test)
    if is_new and "split_seed" in design.settings and (design.settings.get("split_file") or not is_random):
        raise InputError(
            f"{design.dataset_dir}: has a predefined split, so --split_seed would have no effect. "
            "Omit it, or use --folds."
        )


def _read_run_grids(study_dir: Path) -> dict[int | str, Settings]:
    """Read the started runs' `grid`, by grid group. The default varies by device and release."""
    grids = {}
    for run_dir in filter(is_started, sorted(study_dir.glob("runs/*"))):
        with suppress(InputError, KeyError):  # A corrupt record fails only its own job.
            group = _get_grid_group(read_json_object(run_dir / "job.json")["variant"])
            grids[group] = {"grid": read_run_record(run_dir)["identity"]["grid"]}
    return grids


def _runs_adapt_to_data(study_dir: Path) -> bool:
    """Return False if a started run predates `adapt_to_data`, so that new runs get the same classes."""
    for run_dir in filter(is_started, sorted(study_dir.glob("runs/*"))):
        with suppress(InputError, KeyError):
            return read_run_record(run_dir)["identity"]["adapt_to_data"]
    return True


def _get_grid_group(name: str) -> int | str:
    """Predefined variants share a grid by number of dimensions. A custom variant may define its own."""
    return CATALOG[VARIANTS[name].bundle].spatial_dims if name in VARIANTS else name


@contextmanager
def _open_job_config(job: Job, split_file: str | None, **overrides: Any) -> Iterator[ConfigParser]:
    """Initialize the training config of `job` on the CPU, with logging disabled."""
    logging.disable(logging.WARNING)
    try:
        overrides |= {"split_file": split_file, "seed": job.seed, "device": "cpu"}
        yield load_workflow(job.config_files, job.overrides | overrides, bundle_logging=False).parser
    except Exception as error:
        raise InputError(f"{job.variant}: {describe_error(error)}") from error
    finally:
        logging.disable(logging.NOTSET)


def _slugify_setting(name: str, value: Any) -> str:
    """Format a setting as part of a directory name."""
    text = f"{name}-{value}"
    if re.fullmatch(r"[a-z0-9_.-]{1,40}", text):
        return text
    return f"{re.findall(r'[a-z0-9_]+', name)[-1]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _format_settings(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
