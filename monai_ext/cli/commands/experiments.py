"""Commands around training: `demo`, `check`, `study` and `report`."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

from fire.parser import DefaultParseValue

from monai_ext.cli.parser import CommandParser, parse_name_list
from monai_ext.errors import FailedCasesError
from monai_ext.organs import ORGANS, VISCERAL_ORGANS, normalize_organ_name


def add_demo_arguments(parser: CommandParser) -> None:
    parser.add_option("bundle", "The bundle to train.", default="unet_tsd")
    parser.add_option("output_dir", "The run directory. By default a new one under runs/.")


def run_demo_command(args: Namespace) -> None:
    """Train briefly on generated phantoms, segment the test phantoms, print their Dice and plot one."""
    from monai_ext.datasets.cases import read_case
    from monai_ext.io.labels import read_label_map
    from monai_ext.pictures import save_figure, three_planes
    from monai_ext.workflows.launcher import run_config
    from monai_ext.zoo.catalog import find_bundle

    (run_dir,) = run_config(
        find_bundle(args.bundle) / "configs" / "train.json", {"output_dir": args.output_dir}
    )
    run_config(run_dir / "configs" / "evaluate.json", {})
    evaluation = json.loads((run_dir / "eval" / "cases.json").read_bytes())
    item, organs = evaluation["cases"][0], evaluation["organs"]
    case = read_case(item, organs)
    prediction = read_label_map(run_dir / "eval" / "masks" / f"{item['name']}.nii.gz").array
    figure = three_planes(
        case.scan, {"reference": case.labels, "prediction": prediction}, organs, "A test phantom"
    )
    save_figure(figure, run_dir / "demo.png")
    print(f"Figure: {run_dir / 'demo.png'}")


def add_check_arguments(parser: CommandParser) -> None:
    parser.add_argument("dataset_dir", help="The dataset directory, as downloaded.")
    parser.add_option(
        "output_dir", "The directory for the tables and contact sheets.", default="dataset_check"
    )
    parser.add_option(
        "label_scheme",
        "If the dataset defines none: a name such as btcv, a dataset.json, or liver=1,spleen=2.",
    )
    parser.add_option(
        "organs",
        "Such as liver,spleen, or `visceral` for the 2D paper's 16. By default those that training uses.",
        type=parse_name_list,
    )
    parser.add_option(
        "split_seed", "The seed of the split, if the dataset defines none.", type=int, default=0
    )
    parser.add_option("split_file", "A saved split to use instead.")


def run_check_command(args: Namespace) -> None:
    """Report a labeled dataset's cases, spacings, organ occupancy and errors, with overlays."""
    from monai_ext.datasets.discovery import load_dataset
    from monai_ext.datasets.planning import find_task_classes
    from monai_ext.datasets.schemes import find_additional_organs
    from monai_ext.datasets.summary import summarize_dataset

    requested = tuple(dict.fromkeys(filter(None, map(normalize_organ_name, args.organs or ()))))
    organs = VISCERAL_ORGANS if requested == ("visceral",) else requested or ORGANS
    options = (args.label_scheme, args.split_seed, args.split_file)
    dataset = load_dataset(args.dataset_dir, organs, *options)
    if not requested:
        cases = [*dataset.training, *dataset.validation, *dataset.test]
        organs = tuple(find_task_classes(cases)) or (*organs, *find_additional_organs(cases, organs))
        if organs != ORGANS:
            dataset = load_dataset(args.dataset_dir, organs, *options)
    summary = summarize_dataset(dataset, organs, Path(args.output_dir))
    print(f"{summary.format_text()}\n\nTables and contact sheets: {args.output_dir}")
    if summary.errors:
        raise FailedCasesError(
            "\n".join([f"Problems to fix before training ({len(summary.errors)}):", *summary.errors])
        )
    advice = f"Training can start, but first review the warnings above ({len(summary.warnings)})."
    print(advice if summary.warnings else "No problems found.")


def add_study_arguments(parser: CommandParser) -> None:
    parser.add_argument("dataset_dir", help="A labeled dataset directory, as downloaded.")
    parser.add_argument("study_dir", help="The directory for the runs and the report.")
    parser.add_option(
        "preset",
        "default (UNet, TSOL and TSD with three seeds), paper3d (nine networks, five seeds, five lambdas), "
        "paper3d_training (Tables S1 and S2) or paper2d (four arms).",
    )
    parser.add_option(
        "bundles",
        "Comma-separated bundle names, directories or BUNDLE+overlay.json, or `all`. Replaces the preset's.",
    )
    parser.add_option("seeds", "Such as 0,1,2 or 0-2. Replaces the preset's.")
    parser.add_option(
        "folds", "Cross-validate with this many folds of patients. By default one split.", type=int
    )
    parser.add_option("recipe", "ours or paper. By default the preset's.")
    parser.add_option("protocol", "The scoring protocol: native, box or paper. By default the recipe's.")
    parser.add_option(
        "search",
        "Candidate values by setting, selected on validation. See docs/study.md.",
        type=DefaultParseValue,
    )
    parser.add_option(
        "jobs", "The number of concurrent runs. By default one per GPU, or one on the CPU.", type=int
    )
    parser.add_option("slurm", "Run on Slurm with these sbatch settings. See docs/study.md.")
    parser.add_flag("dry_run", "Validate the settings and print the plan. Write and start nothing.")
    parser.add_settings(
        "Any setting of the training configs applies to all runs, such as --grid 96 --epochs 100."
    )


def run_study_command(args: Namespace) -> None:
    """Train and score several networks and seeds on the same cases, and write a report that compares them.

    Repeat the command to resume a study. Specify other bundles or seeds to extend it.
    """
    from monai_ext.study.design import parse_seeds
    from monai_ext.study.executors import parse_slurm_options
    from monai_ext.study.runner import PATH_SETTINGS, run_study

    bundles = None if args.bundles is None else [name.strip() for name in args.bundles.strip("[]").split(",")]
    outcome = run_study(
        args.dataset_dir,
        args.study_dir,
        preset=args.preset,
        bundles=bundles,
        seeds=None if args.seeds is None else parse_seeds(args.seeds),
        folds=args.folds,
        recipe=args.recipe,
        protocol=args.protocol,
        # A path stays a string, even if it looks like a number or another Python literal.
        settings={
            name: text if name in PATH_SETTINGS else DefaultParseValue(text)
            for name, text in args.settings.items()
        },
        search=args.search,
        jobs=args.jobs,
        slurm=None if args.slurm is None else parse_slurm_options(args.slurm),
        dry_run=args.dry_run,
        say=partial(print, flush=True),
    )
    print(f"Report: {outcome.report}" if outcome.report else "This was a dry run: nothing was started.")
    if outcome.failures:
        lines = [f"{name}: {cause}" for name, cause in outcome.failures.items()]
        raise FailedCasesError(
            "\n".join([f"Failed runs ({len(lines)}), which the same command retries:", *lines])
        )


def add_report_arguments(parser: CommandParser) -> None:
    parser.add_argument("study_dir", help="The study directory. The report is written to its report/.")


def run_report_command(args: Namespace) -> None:
    """Write a study's report: one HTML page, and its tables as CSV, LaTeX and Markdown."""
    from monai_ext.report import write_report

    print(f"Wrote {write_report(args.study_dir)}")
