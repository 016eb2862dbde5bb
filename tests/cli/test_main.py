import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from monai_ext import __version__
from monai_ext.cli.commands import COMMANDS
from monai_ext.cli.main import build_parser, main
from monai_ext.cli.parser import parse_finite_float
from monai_ext.errors import FailedCasesError, InputError, ResourceError

ROOT = Path(__file__).parents[2]


def add_probe_arguments(parser):
    parser.add_argument("scan")
    parser.add_argument("output")
    parser.add_option("margin_mm", "The margin.", type=parse_finite_float, default=1.5)
    parser.add_option("epochs", "The epoch count.", type=int, default=3)
    parser.add_flag("preview", "Write a preview.", True)


@pytest.fixture
def calls(monkeypatch):
    """Register the command `probe`, and return the list of its calls' arguments."""
    recorded = []

    def run_probe(args):
        """Probe a scan."""
        recorded.append((args.scan, args.output, args.margin_mm, args.epochs, args.preview))

    monkeypatch.setitem(COMMANDS, "probe", (add_probe_arguments, run_probe))
    return recorded


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["2024", "a#b,c"], ("2024", "a#b,c", 1.5, 3, True)),
        (["None", "-"], ("None", "-", 1.5, 3, True)),
        (["a", "[1]=é"], ("a", "[1]=é", 1.5, 3, True)),
        (["--", "--a", "-b"], ("--a", "-b", 1.5, 3, True)),
        (["a", "b", "--preview", "false"], ("a", "b", 1.5, 3, False)),
        (["a", "b", "--preview=False"], ("a", "b", 1.5, 3, False)),
        (["a", "--preview", "yes", "b"], ("a", "b", 1.5, 3, True)),
        (["--no-preview", "a", "b"], ("a", "b", 1.5, 3, False)),
        (["--nopreview", "a", "b"], ("a", "b", 1.5, 3, False)),
        (["--preview", "a", "b"], ("a", "b", 1.5, 3, True)),
        (["a", "b", "--margin-mm", "-2", "--epochs=7"], ("a", "b", -2.0, 7, True)),
    ],
)
def test_main_parses_each_spelling(calls, capsys, argv, expected):
    assert main(["probe", *argv]) == 0
    assert repr(calls) == repr([expected])
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["porbe", "a", "b"], "Did you mean probe?"),
        (["probe", "a", "b", "--epoch", "2"], "Did you mean --epochs?"),
        (["probe", "a", "b", "--epochs", "2.5"], "--epochs: invalid int value: '2.5'"),
        (["probe", "a", "b", "--margin_mm", "nan"], "--margin_mm: expected a finite number"),
        (["probe", "a", "b", "--preview=maybe"], "true or false"),
        (["probe", "a", "b", "--epochs"], "--epochs: expected one argument"),
        (["probe", "a", "b", "--epochs=1", "--epochs=2"], "specified twice"),
        (["probe", "a"], "required: output"),
        (["probe", "a", "my", "masks"], "Unexpected arguments: masks"),
    ],
)
def test_main_rejects_invalid_usage_before_running(calls, capsys, argv, message):
    assert main(argv) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 2
    assert calls == []


def test_study_collects_unknown_options_as_settings():
    argv = [
        "study",
        "--grid",
        "[8,8]",
        "data",
        "--dry-run",
        "out",
        "--train#trainer#max_epochs=3",
        "--run",
        "x",
    ]
    args = build_parser().parse_args(argv)
    assert (args.dataset_dir, args.study_dir, args.dry_run) == ("data", "out", True)
    assert args.settings == {"grid": "[8,8]", "train#trainer#max_epochs": "3", "run": "x"}


@pytest.mark.parametrize(
    ("argv", "expected"), [([], "dist"), (["out"], "out"), (["--output_dir", "out"], "out")]
)
def test_pack_takes_output_dir_by_position_or_name(argv, expected):
    assert build_parser().parse_args(["pack", "unet", *argv]).output_dir == expected


def test_parser_accepts_every_documented_command_line():
    text = "\n".join(path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    lines = re.findall(r"^python -m monai_ext (.+)", text.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        line = re.sub(r"\[(--[^]]*)\]", r"\1", line)  # brackets around optional arguments
        argv = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
        assert build_parser().parse_args(argv).run is COMMANDS[argv[0]][1]


def wrap_error(cause):
    error = RuntimeError("applying transform <LoadImaged>")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (InputError("a.nii: empty."), 2, "error: a.nii: empty.\n"),
        (wrap_error(wrap_error(InputError("a.nii: empty."))), 2, "error: a.nii: empty.\n"),
        (wrap_error(PermissionError(13, "Permission denied", "out")), 3, "error: out: Permission denied.\n"),
        (
            wrap_error(KeyError("x")),
            4,
            "error: KeyError: 'x'\nSet MONAI_EXT_DEBUG=1 to print the traceback.\n",
        ),
        (FailedCasesError("1 of 2 scans failed."), 1, "error: 1 of 2 scans failed.\n"),
        (wrap_error(ResourceError("out: is locked.")), 3, "error: out: is locked.\n"),
        (KeyboardInterrupt(), 130, "\nInterrupted.\n"),
    ],
)
def test_main_reports_errors_without_traceback(capsys, monkeypatch, error, exit_code, message):
    def raise_error(args):
        raise error

    monkeypatch.delenv("MONAI_EXT_DEBUG", raising=False)
    monkeypatch.setitem(COMMANDS, "probe", (None, raise_error))
    assert main(["probe"]) == exit_code
    assert capsys.readouterr().err == message


def test_help_describes_arguments_and_runs_nothing(calls, capsys):
    assert main(["probe", "a", "b", "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "scan output Probe a scan." in text and "The margin. (default: 1.5)" in text
    assert calls == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_prints_its_help(name, capsys):
    assert main([name.replace("-", "_"), "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m monai_ext {name}")


def test_version_prints_package_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{__version__}\n"


@pytest.mark.slow
def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "monai_ext", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith("usage:")
    assert "argparse" in imported and not imported & {"torch", "monai", "numpy", "SimpleITK", "matplotlib"}


@pytest.mark.slow
def test_main_escapes_characters_that_stdout_cannot_encode(tmp_path):
    command = [sys.executable, "-m", "monai_ext", "copy", "unet", tmp_path / "肝"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"\\u809d" in subprocess.run(command, capture_output=True, check=True, env=environment).stdout
