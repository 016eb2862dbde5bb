"""Commands on bundles: `list`, `copy`, `pack`, `export`, `upgrade`, `label-add` and `label-serve`."""

import shlex
from argparse import SUPPRESS, Namespace
from importlib.util import find_spec
from pathlib import Path

from monai_ext import BUNDLES_DIR
from monai_ext.cli.parser import CommandParser
from monai_ext.errors import ResourceError, plain_input_errors
from monai_ext.zoo.catalog import CATALOG, find_bundle

BUNDLE_HELP = "A bundle name, a run directory, or a zip written by `pack`."


def run_list_command(args: Namespace) -> None:
    """List the bundles, whether each has weights, and their directory."""
    width = max(map(len, CATALOG))
    for name, entry in CATALOG.items():
        state = "trained" if (BUNDLES_DIR / name / "models" / "model.pt").is_file() else "untrained"
        print(f"{name:{width}}  {state:9}  {entry.title}")
    print(f"\nThey are in {BUNDLES_DIR}\nTo edit one: python -m monai_ext copy NAME DIRECTORY")


def add_copy_arguments(parser: CommandParser) -> None:
    parser.add_argument("bundle", help=BUNDLE_HELP)
    parser.add_argument("directory", help="The root directory of the copy.")


def run_copy_command(args: Namespace) -> None:
    """Copy a bundle and its weights to a directory where you can edit it."""
    from monai_ext.zoo.export import copy_bundle, stage_directory

    source, target = find_bundle(args.bundle), Path(args.directory).expanduser()
    with stage_directory(target.resolve()) as staging_dir:
        copy_bundle(source, staging_dir)
    config = shlex.quote(str(target / "configs" / "train.json"))
    print(f"Copied to {target}. To train it:")
    print(f"python -m monai.bundle run training --config_file {config} --dataset_dir DATA")


def add_pack_arguments(parser: CommandParser) -> None:
    parser.add_argument("bundle", help=BUNDLE_HELP)
    parser.add_option(
        "output_dir", "The directory for the zip, its checksum and the Hugging Face files.", default="dist"
    )
    parser.add_argument("output_dir", nargs="?", default=SUPPRESS, help="The same as --output_dir.")
    parser.add_option("name", "The name to publish under. By default the bundle's.")
    parser.add_option("version", "Such as 1.0.0. By default the bundle's.")


def run_pack_command(args: Namespace) -> None:
    """Pack a bundle or a run for publishing, without dataset paths, case names or logs."""
    from monai_ext.zoo.export import pack_bundle

    source = find_bundle(args.bundle)
    archive = pack_bundle(source, Path(args.output_dir).expanduser(), args.name, args.version)
    print(f"For a GitHub release: {archive} and {archive.name}.sha256")
    print(f"For Hugging Face: {archive.with_suffix('')}")
    if not (source / "models" / "model.pt").is_file():
        print("This bundle has no weights, so whoever downloads it has to train it.")


def add_export_arguments(parser: CommandParser) -> None:
    parser.add_argument("bundle", help=BUNDLE_HELP)
    parser.add_argument("output_dir", help="A new or empty directory.")


def run_export_command(args: Namespace) -> None:
    """Export the network and its localizer to ONNX and torch.export, with the pipeline's constants."""
    source, output_dir = find_bundle(args.bundle), Path(args.output_dir).expanduser()
    if find_spec("onnxscript") is None:
        raise ResourceError("Export needs the onnx extra: pip install onnx onnxscript")
    from monai_ext.workflows.launcher import load_workflow
    from monai_ext.zoo.export import stage_directory
    from monai_ext.zoo.portable import export_pipeline

    with stage_directory(output_dir.resolve()) as staging_dir, plain_input_errors():
        workflow = load_workflow(source / "configs" / "inference.json", {"device": "cpu"}, False)
        export_pipeline(workflow.parser, staging_dir)
    print(f"Exported to {output_dir}. examples/segment_onnx.py shows how to segment a scan with it.")


def add_upgrade_arguments(parser: CommandParser) -> None:
    parser.add_argument("directory", help="A run, a copy of a bundle, a study or a MONAI Label app.")


def run_upgrade_command(args: Namespace) -> None:
    """Migrate a previous release's configs on disk, so that MONAI's own commands can run them.

    Weights, settings and results do not change. The commands of monai_ext need no upgrade.
    """
    from monai_ext.runs.migration import upgrade_directory

    upgraded = upgrade_directory(args.directory)
    print("\n".join(f"Upgraded {bundle}" for bundle in upgraded) or f"{args.directory} is up to date.")


def add_label_add_arguments(parser: CommandParser) -> None:
    parser.add_argument("bundle", help=BUNDLE_HELP)
    parser.add_argument("app", help="The app directory. It is created if it does not exist.")
    parser.add_option("name", "The model name in Label. By default the name of the bundle directory.")


def run_label_add_command(args: Namespace) -> None:
    """Copy a bundle into a MONAI Label app."""
    from monai_ext.label.app import add_bundle_to_app

    model_dir = add_bundle_to_app(find_bundle(args.bundle), Path(args.app).expanduser(), args.name)
    print(f"Added {model_dir}. To start the server:")
    print(f"python -m monai_ext label-serve {shlex.quote(args.app)} SCANS")


def add_label_serve_arguments(parser: CommandParser) -> None:
    parser.add_argument("app", help="The directory created by label-add. Every bundle in it is served.")
    parser.add_argument("studies", help="The directory of scans. Label saves submitted labels there too.")
    parser.add_option("port", "The port to listen on.", type=int, default=8000)


def run_label_serve_command(args: Namespace) -> None:
    """Start MONAI Label on 127.0.0.1, with its requests to external hosts disabled."""
    from monai_ext.label.app import serve_app

    serve_app(Path(args.app).expanduser(), Path(args.studies).expanduser(), args.port)
