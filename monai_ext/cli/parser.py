"""An `argparse` parser that accepts the same spellings of an option as `python -m monai.bundle`."""

import argparse
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from monai_ext.errors import InputError, format_suggestion

BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class UsageError(InputError):
    """An invalid command line."""


class CommandParser(argparse.ArgumentParser):
    """Parse one command's arguments.

    `--organ-masks` equals `--organ_masks`, and a flag takes an optional value, as in `--preview false`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self._option_names = {"help"}
        self._flag_names: set[str] = set()
        self._accepts_settings = False

    def add_option(self, name: str, help_text: str, **kwargs: Any) -> None:
        """Add `--name VALUE`. `kwargs` go to `add_argument`."""
        if kwargs.get("default") is not None:
            help_text += " (default: %(default)s)"
        self.add_argument(f"--{name}", help=help_text, **kwargs)
        self._option_names.add(name)

    def add_flag(self, name: str, help_text: str, default: bool | None = False) -> None:
        """Add `--name` and `--no-name`."""
        self.add_option(name, help_text, action=argparse.BooleanOptionalAction, default=default)
        self._flag_names.add(name)

    def add_settings(self, help_text: str) -> None:
        """Accept any other `--name VALUE`, and collect those as strings in the dictionary `settings`."""
        self.add_argument_group("settings", help_text)
        self.set_defaults(settings={})
        self._accepts_settings = True

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # A subparser must reject surplus arguments itself, for the message to name its command.
        namespace, surplus = super().parse_known_args(list(self._normalize_options(args)), namespace)
        if surplus:
            self.error(f"Unexpected arguments: {' '.join(surplus)}. Quote a path that contains spaces.")
        return namespace, surplus

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee {self.prog} --help")

    def _normalize_options(self, argv: Iterable[str]) -> Iterator[str]:
        """Yield `argv` with each option in the spelling that `argparse` knows."""
        remaining, seen_names = list(argv), set()
        while remaining:
            argument = remaining.pop(0)
            if argument == "--":
                yield from (argument, *remaining)
                return
            if not argument.startswith("--"):
                yield argument
                continue
            option, separator, value = argument.partition("=")
            name = option[2:].replace("-", "_")
            if not separator and (negated_name := re.sub(r"^no_?(?=.)", "", name)) in self._flag_names - {
                name
            }:
                name, separator, value = negated_name, "=", "false"
            if name in seen_names:
                self.error(f"--{name} is specified twice.")
            seen_names.add(name)
            if name not in self._option_names:
                self._add_setting(name)
            if name not in self._flag_names:
                yield f"--{name}{separator}{value}"
                continue
            if not separator:
                # Anything else after a flag is a positional argument.
                value = remaining.pop(0) if remaining and remaining[0].lower() in BOOLEAN_VALUES else "true"
            if value.lower() not in BOOLEAN_VALUES:
                self.error(f"--{name} must be true or false, got {value!r}.")
            yield f"--{name}" if BOOLEAN_VALUES[value.lower()] else f"--no-{name}"

    def _add_setting(self, name: str) -> None:
        if not self._accepts_settings:
            self.error(f"Unknown option --{name}.{format_suggestion(name, self._option_names, '--')}")
        self.add_argument(
            f"--{name}", action=_StoreSetting, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )


class _StoreSetting(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.settings = namespace.settings | {self.dest: values}


def parse_finite_float(text: str) -> float:
    """Convert an option's value to a float, rejecting NaN and infinity."""
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")


def parse_name_list(text: str) -> list[str]:
    """Split an option's value, such as `liver,spleen`, at its commas."""
    return text.split(",") if text else []
