"""Command dispatch, error reporting and exit codes."""

import argparse
import os
import sys
from collections.abc import Sequence

from monai_ext import __version__
from monai_ext.cli.commands import COMMANDS
from monai_ext.cli.parser import CommandParser, UsageError
from monai_ext.errors import (
    ExitCode,
    describe_error,
    escape_unencodable_output,
    format_suggestion,
    get_exit_code,
    is_debug_enabled,
)
from monai_ext.memory import enable_huge_pages


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    Args:
        argv: the command and its arguments. With None they come from `sys.argv`, and the command may
            change process-wide state. Otherwise the caller's process is left unchanged.
    """
    if argv is None:
        enable_huge_pages()
        escape_unencodable_output()
    try:
        _run_command(sys.argv[1:] if argv is None else list(argv), owns_process=argv is None)
        sys.stdout.flush()
        return ExitCode.SUCCESS
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Without the redirection, the flush at exit raises the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.BROKEN_PIPE
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return ExitCode.USAGE
    except Exception as error:
        if is_debug_enabled():
            raise
        print(f"error: {describe_error(error)}", file=sys.stderr)
        return get_exit_code(error)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands. A command's description is its function's docstring."""
    parser = argparse.ArgumentParser(
        prog="python -m monai_ext", epilog="Run `%(prog)s COMMAND --help` for a command's arguments."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", parser_class=CommandParser)
    for name, (add_arguments, run) in COMMANDS.items():
        summary = (run.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=run.__doc__)
        subparser.set_defaults(run=run)
        if add_arguments:
            add_arguments(subparser)
    return parser


def _run_command(argv: list[str], owns_process: bool) -> None:
    name = argv[0].replace("_", "-") if argv and argv[0] != "help" else "--help"
    if name not in {*COMMANDS, "--help", "-h", "--version"}:
        hint = format_suggestion(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"Unknown command {argv[0]!r}.{hint}")
    try:
        args = build_parser().parse_args([name, *argv[1:]])
    except SystemExit:  # --help and --version exit after printing
        return
    args.owns_process = owns_process
    args.run(args)
