"""The exceptions that users see, their exit codes, and the formatting of error messages."""

import difflib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum

__all__ = ["FailedCasesError", "InputError", "ResourceError", "plain_input_errors"]


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILED_CASES = 1
    USAGE = 2
    ENVIRONMENT = 3
    INTERNAL = 4
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class InputError(Exception):
    """An invalid file or setting. The message names it, the cause and the remedy."""

    exit_code = ExitCode.USAGE


class FailedCasesError(InputError):
    """A command ran to its end, but some of its cases or runs failed."""

    exit_code = ExitCode.FAILED_CASES


class ResourceError(InputError):
    """A device, package, directory, lock or scheduler is unavailable. The same command may work elsewhere."""

    exit_code = ExitCode.ENVIRONMENT


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def find_input_error(error: BaseException | None) -> InputError | None:
    """Return the first `InputError` in the `__cause__` chain of `error`, or None."""
    return next((cause for cause in _iter_causes(error) if isinstance(cause, InputError)), None)


@contextmanager
def plain_input_errors() -> Iterator[None]:
    """Re-raise an `InputError` that MONAI's transforms or config parser wrapped in a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if cause := find_input_error(error):
            raise cause from cause.__cause__
        raise


def get_exit_code(error: BaseException) -> ExitCode:
    """Return the exit code for the root cause of `error`."""
    if input_error := find_input_error(error):
        return input_error.exit_code
    has_external_cause = any(isinstance(cause, OSError | ImportError) for cause in _iter_causes(error))
    return ExitCode.ENVIRONMENT if has_external_cause or is_out_of_memory(error) else ExitCode.INTERNAL


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. torch raises `RuntimeError` for that, on the CPU and on a GPU."""
    return any(
        isinstance(cause, MemoryError)
        or (
            isinstance(cause, RuntimeError)
            and ("out of memory" in str(cause) or "allocate memory" in str(cause))
        )
        for cause in _iter_causes(error)
    )


def escape_unencodable_output() -> None:
    """Make stdout escape the characters that its encoding lacks, such as those of a CJK path in cp1252."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def is_debug_enabled() -> bool:
    """Return whether `MONAI_EXT_DEBUG` requests tracebacks instead of short messages."""
    return bool(os.environ.get("MONAI_EXT_DEBUG"))


def describe_error(error: BaseException) -> str:
    """Format the root cause of `error` as a short message without a traceback."""
    if input_error := find_input_error(error):
        return str(input_error)
    causes = list(_iter_causes(error))
    for cause in reversed(causes):
        if isinstance(cause, OSError) and cause.strerror:
            path = cause.filename2 or cause.filename
            return f"{path}: {cause.strerror}." if path else f"{cause.strerror}."
        if isinstance(cause, MemoryError):
            return "Out of memory. Close other programs, or use a smaller scan or grid."
    first_line = str(causes[-1]).strip().partition("\n")[0]
    return f"{type(causes[-1]).__name__}: {first_line}\nSet MONAI_EXT_DEBUG=1 to print the traceback."


def find_closest_name(name: str, candidates: Iterable[str], cutoff: float = 0) -> str:
    """Return the candidate most similar to `name`, or "" if no similarity (0 to 1) reaches `cutoff`."""
    return next(iter(difflib.get_close_matches(name, list(candidates), n=1, cutoff=cutoff)), "")


def format_suggestion(name: str, candidates: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" for the candidate closest to `name`, or "" if none is similar."""
    closest_name = find_closest_name(name.lower(), candidates, cutoff=0.5)
    return f" Did you mean {prefix}{closest_name}?" if closest_name else ""


def select_option[T](setting: str, name: str, options: Mapping[str, T]) -> T:
    """Return `options[name]`, or raise an `InputError` that lists the valid values of `setting`."""
    if name not in options:
        raise InputError(f"Unknown {setting} '{name}'. Choose from: {', '.join(options)}.")
    return options[name]
