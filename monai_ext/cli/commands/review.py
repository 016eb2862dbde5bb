"""The `review` command."""

import signal
from argparse import Namespace
from pathlib import Path

from monai_ext.cli.parser import CommandParser


def add_review_arguments(parser: CommandParser) -> None:
    parser.add_argument("scans", help="The scans that were given to segment.")
    parser.add_argument("results", help="The results directory that segment wrote.")
    parser.add_option("port", "The port on 127.0.0.1. 0 selects a free one.", type=int, default=0)
    parser.add_option("pseudonym_key", "The key file that was given to segment, if any.", type=Path)
    parser.add_flag("browser", "Open the viewer in the default browser.", True)


def run_review_command(args: Namespace) -> None:
    """View the masks in a browser, worst case first, and accept or reject them."""
    from monai_ext.review.server import serve_review

    if args.owns_process:  # Like Ctrl+C, SIGTERM then updates the tables before the exit.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    key_path = args.pseudonym_key and args.pseudonym_key.expanduser()
    serve_review(
        Path(args.scans).expanduser(), Path(args.results).expanduser(), args.port, args.browser, key_path
    )
