"""Run commands in sequence under one timeout, and write their output to one file."""

import getpass
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
# A command exits with this code if it finds no GPU. The remaining sections are then skipped.
NO_GPU_EXIT_CODE = 77
# Time for an interrupted command to print its traceback.
GRACE_PERIOD_SECONDS = 3
MAX_OUTPUT_CHARACTERS = 20_000


class Section(NamedTuple):
    """`weight` sets its fraction of the remaining time. It reports on `target` in a line "Target: ..."."""

    title: str
    command: Sequence[object]
    weight: float
    target: str = ""


def write_report(sections: Sequence[Section], file: Path, seconds: float) -> bool:
    """Run `sections`, rewriting `file` after each one, and return whether there was a GPU."""
    deadline, texts = time.monotonic() + seconds, []
    targets = {section.target: "not measured" for section in sections if section.target}
    for index, section in enumerate(sections):
        started = time.monotonic()
        timeout = (deadline - started) * section.weight / sum(other.weight for other in sections[index:])
        print(f"{section.title}: ", end="", flush=True)
        exit_code, output = _run_command(section.command, timeout - GRACE_PERIOD_SECONDS)
        outcome = f"{_format_exit_code(exit_code)}, {time.monotonic() - started:.0f} s"
        print(outcome)
        for verdict in re.findall(r"^Target: (.*)", output, flags=re.MULTILINE):
            targets[section.target] = verdict
        texts.append(f"== {section.title} ({outcome})\n\n{_truncate_output(anonymize_text(output))}\n")
        summary = "".join(f"{target}: {verdict}\n" for target, verdict in targets.items())
        file.write_text("\n".join([f"== Targets\n\n{summary}", *texts]), encoding="utf-8")
        if exit_code == NO_GPU_EXIT_CODE:
            return False
    return True


def _run_command(command: Sequence[object], seconds: float) -> tuple[int | None, str]:
    """Return the command's exit code, or None after a timeout, and its output."""
    # Its files are removed even if it is killed. A crash prints Python's stack.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        tempfile.TemporaryFile() as output,
    ):
        settings = {
            "TMPDIR": directory,
            "MONAI_EXT_CACHE": directory,
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=REPOSITORY,
            env=os.environ | settings,
            start_new_session=True,
        )
        try:
            exit_code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            exit_code = None
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_PERIOD_SECONDS)
        finally:
            # Its children may hold GPU memory. It is not awaited, since the driver can block it.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return exit_code, output.read().decode(errors="replace")


def _format_exit_code(exit_code: int | None) -> str:
    if exit_code is None:
        return "timed out"
    if exit_code < 0:
        return f"CRASHED with {signal.Signals(-exit_code).name}"
    return {0: "done", NO_GPU_EXIT_CODE: "no CUDA GPU"}.get(exit_code, "FAILED")


def _truncate_output(text: str) -> str:
    half = MAX_OUTPUT_CHARACTERS // 2
    return text.strip() if len(text) <= MAX_OUTPUT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def anonymize_text(text: str) -> str:
    """Remove user names, host names, and directories outside the project and its libraries."""
    text = re.sub(r"""[^\n"']*/(?:site|dist)-packages/""", "", text).replace(f"{REPOSITORY}/", "")
    for directory in (REPOSITORY, sys.prefix, sys.base_prefix, tempfile.gettempdir(), Path.home()):
        if Path(directory).name:  # These may have spaces, which the pattern below would stop at.
            text = text.replace(str(directory), "/directory")
    text = re.sub(r"""(?<![\w.])(?:\.\.)?(?:/[^\s/"':,]+)+/""", ".../", text)
    names = {socket.gethostname(), socket.gethostname().split(".")[0], Path.home().name}
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return text
