"""Commands on scans and masks: `segment`, `measure` and `score`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from monai_ext.cli.parser import CommandParser, parse_finite_float, parse_name_list
from monai_ext.cli.startup import import_monai
from monai_ext.errors import FailedCasesError

LABEL_SCHEMES = "btcv, gibson, amos, flare22, totalsegmentator, a dataset.json, or liver=1,spleen=2"
# The arguments of `segment` that override the inference config's setting of the same name.
CONFIG_OPTIONS = ("series", "orientation", "device", "precision", "shard")
CONFIG_FLAGS = ("check_anatomy", "close_up", "clean_up", "seg_nrrd")


def _add_reader_options(parser: CommandParser) -> None:
    parser.add_option("series", "The DICOM series number or UID, if there are several series.")
    parser.add_option("orientation", "The axis codes of the array, such as LPS. Overrides the header.")


def add_segment_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "scans",
        help="A NIfTI, NRRD or MHA file, a DICOM directory or zip, or a directory or .txt list of those.",
    )
    parser.add_argument("output", help="A mask path ending in .nii.gz or .seg.nrrd, or a results directory.")
    parser.add_option(
        "bundle",
        "A bundle name, run directory or packed zip. Several (a,b) or a study directory form an ensemble.",
        default="unet_tsd",
    )
    parser.add_option(
        "organs", "Keep only these organs, such as liver,spleen. Their ids stay. Large ones alone are faster."
    )
    parser.add_flag("organ_masks", "Also write a binary mask per organ.")
    parser.add_flag("probabilities", "Also write each organ's probability map, on the scan's grid.")
    parser.add_flag("dicom_seg", "Also write a DICOM SEG, for DICOM input.")
    parser.add_flag("rtstruct", "Also write an RT Structure Set, for DICOM input.")
    parser.add_flag("seg_nrrd", "Also write a .seg.nrrd, which 3D Slicer opens with names and colors.", None)
    parser.add_flag("preview", "Write a preview image of each result.", True)
    _add_reader_options(parser)
    parser.add_flag(
        "check_anatomy",
        "Check the header against the anatomy, and that the scan shows a body. On by default.",
        None,
    )
    parser.add_flag("close_up", "Run the refinement pass over the thin organs. On by default.", None)
    parser.add_flag("clean_up", "Remove each organ's spurious connected components. On by default.", None)
    parser.add_option("device", "cpu, cuda or cuda:1. By default a GPU if there is one.")
    parser.add_option("precision", "float32, bfloat16, float16 or int8. By default the fastest available.")
    parser.add_option(
        "scheme", "Write the label ids of totalsegmentator, amos or btcv, or of any scheme that score takes."
    )
    parser.add_option(
        "pseudonym_key",
        "Name cases by pseudonyms from this key file, outside the results. It is created if missing.",
    )
    parser.add_flag("json", "Print one JSON object per case on stdout, and all other output on stderr.")
    parser.add_option(
        "shard", "Segment only part i of n, such as 3/8, with i from 0. Shards can run at once."
    )
    parser.add_option("slurm", "Run all shards as a Slurm array with these sbatch settings, or {}.")
    parser.add_option(
        "jobs", "Run this many shards at once, on this machine or, by default 8, by --slurm.", type=int
    )


def run_segment_command(args: Namespace) -> None:
    """Segment the abdominal organs in a CT scan or a directory of scans."""
    from monai_ext.io.discovery import prefetch_single_scan
    from monai_ext.io.files import require_content
    from monai_ext.zoo.catalog import find_members

    # Reject a wrong path or bundle name before spending seconds on importing MONAI.
    path = Path(args.scans).expanduser()
    require_content(path)
    members = find_members(args.bundle)
    with _reserve_stdout(args.owns_process) if args.json else nullcontext() as print_case:
        if args.slurm is not None or args.jobs is not None:
            from monai_ext.cli.commands.shard_array import run_shard_array

            run_shard_array(args, print_case)
            return
        if args.owns_process:
            if args.shard is None:
                prefetch_single_scan(path, args.orientation, args.series)
            import_monai(members)
        _segment_scans(args, members, print_case)


@contextmanager
def _reserve_stdout(owns_process: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Send all output to stderr, and yield a function that prints one JSON line on the original stdout."""
    stream = sys.stdout
    if owns_process:  # Native libraries, such as Gloo and NCCL, write to the file descriptor.
        stream = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def print_case(case: dict[str, Any]) -> None:
        stream.write(json.dumps(case, separators=(",", ":")) + "\n")  # One write: shards may share stdout.
        stream.flush()

    with redirect_stdout(sys.stderr):
        yield print_case


def _segment_scans(args: Namespace, members: list[Path], on_case: Callable | None) -> None:
    from monai_ext.workflows.segment import segment_files

    settings = {name: getattr(args, name) for name in (*CONFIG_OPTIONS, *CONFIG_FLAGS)} | {
        "keep_organs": args.organs,
        "mask_scheme": args.scheme,
        "pseudonym_key": None if args.pseudonym_key is None else Path(args.pseudonym_key),
        "on_case": on_case,
    }
    segment_files(
        args.scans,
        args.output,
        members,
        organ_masks=args.organ_masks,
        probabilities=args.probabilities,
        dicom_seg=args.dicom_seg,
        rtstruct=args.rtstruct,
        preview=args.preview,
        # The bundle's config decides whatever the command line leaves unspecified.
        **{name: value for name, value in settings.items() if value is not None},
    )


def add_measure_arguments(parser: CommandParser) -> None:
    parser.add_argument("scans", help="A CT scan, or a directory or .txt list of scans, as for segment.")
    parser.add_argument(
        "masks", help="A results directory, a mask, or a directory of masks named as their scans."
    )
    parser.add_argument("table_csv", help="The CSV file to write, with a row per case and organ.")
    parser.add_option(
        "scheme", f"The label scheme: {LABEL_SCHEMES}. By default the one in the masks, else our ids 1 to 8."
    )
    parser.add_option("organs", "Measure only these organs, such as liver,spleen.", type=parse_name_list)
    parser.add_option(
        "core_mm",
        "The depth below an organ's surface at which its core starts.",
        type=parse_finite_float,
        default=5.0,
    )
    _add_reader_options(parser)


def run_measure_command(args: Namespace) -> None:
    """Measure each organ's volume and Hounsfield values in masks from any source."""
    from monai_ext.results.measuring import measure_files

    rows, notes, failures = measure_files(
        args.scans,
        args.masks,
        args.table_csv,
        scheme=args.scheme,
        organs=args.organs or None,
        core_mm=args.core_mm,
        series=args.series,
        orientation=args.orientation,
    )
    case_count = len({row["case"] for row in rows})
    print(*notes, f"{case_count - len(failures)} measured: {args.table_csv}", sep="\n")
    if failures:
        lines = [f"  {name}: {error}" for name, error in failures.items()]
        raise FailedCasesError(
            "\n".join([f"{len(failures)} of {case_count} cases were not measured:", *lines])
        )


def add_score_arguments(parser: CommandParser) -> None:
    parser.add_argument("predictions", help="A mask or a directory of masks.")
    parser.add_argument(
        "references", help="A label map or a directory of them, paired with the masks by name."
    )
    parser.add_argument("scores_csv", help="The CSV file to write.")
    parser.add_option(
        "prediction_scheme",
        f"The label scheme of the predictions: {LABEL_SCHEMES}. By default the one in the masks, else ours.",
    )
    parser.add_option(
        "reference_scheme", "The same for the references. A dataset.json beside them also defines it."
    )
    parser.add_option(
        "organs",
        "Such as liver,spleen. By default the organs that the references annotate.",
        type=parse_name_list,
    )
    parser.add_option(
        "protocol",
        "native (the whole scan), box (inside the ROI) or paper (the ROI at 144^3 voxels).",
        default="native",
    )
    parser.add_option("boxes", "The cropping.csv with the ROIs. By default the one beside the references.")


def run_score_command(args: Namespace) -> None:
    """Score masks from any source against references, per case and organ."""
    from monai_ext.metrics.files import summarise
    from monai_ext.scoring import score_files

    scores = score_files(
        args.predictions,
        args.references,
        args.scores_csv,
        prediction_scheme=args.prediction_scheme,
        reference_scheme=args.reference_scheme,
        organs=args.organs or None,
        protocol=args.protocol,
        boxes=args.boxes,
    )
    print(summarise(scores.rows), "", *scores.notes, f"Wrote {args.scores_csv}", sep="\n")
