"""The program that runs a config: a workflow, MONAI's command line, MONAI Label or MONAI Deploy."""

import gc
import inspect
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_ext.devices import apply_cpu_quota
from monai_ext.errors import (
    InputError,
    describe_error,
    escape_unencodable_output,
    find_input_error,
    is_debug_enabled,
)
from monai_ext.memory import enable_huge_pages
from monai_ext.runs.migration import read_config

# The key of a parser's globals under which its context is cached.
CONTEXT_KEY = "monai_ext_context"
PATH_SETTINGS = (
    "dataset_dir",
    "output_dir",
    "split_file",
    "pseudonym_key",
    "label_scheme",
    "initial_weights",
    "weights",
    "ensemble",
)


@dataclass(frozen=True)
class BundleContext:
    """Describes the program that runs a config. Each config has one, as `@context`.

    Args:
        workflow: None under a bare `ConfigParser`, with which MONAI Label and Deploy run inference.
        is_label: whether MONAI Label started this config.
        deployed_bundle: the bundle directory that MONAI Deploy was given.
    """

    workflow: ConfigWorkflow | None = None
    is_label: bool = False
    deployed_bundle: Path | None = None

    @property
    def bundle_root(self) -> str:
        """The absolute path of the bundle's directory."""
        if self.workflow:
            return str(self.workflow.config_root_path.resolve().parent)
        if self.deployed_bundle:
            return str(self.deployed_bundle.resolve())
        raise InputError(
            "A bare ConfigParser does not know its bundle's directory. Set bundle_root to it, "
            "or call initialize() on the parser's workflow first."
        )

    @property
    def has_case_list(self) -> bool:
        """Whether the training cases were put into the config as a list, as MONAI Label does."""
        return bool(self.workflow and isinstance(self.workflow.parser.get("train#dataset#data"), list))


def find_context() -> BundleContext:
    """Return the context of the config that calls this function.

    MONAI does not pass an expression its parser or workflow, so they are found on the call stack.
    """
    callers = list(_iter_callers())
    parser = next((caller for caller in callers if isinstance(caller, ConfigParser)), None)
    if parser is not None and CONTEXT_KEY in parser.globals:
        return parser.globals[CONTEXT_KEY]
    for caller in callers:
        if isinstance(caller, ConfigWorkflow) and caller.parser is parser:
            # For several GPUs, Label starts new processes, which only their environment identifies.
            under_label = "MONAI_LABEL_APP_DIR" in os.environ or any(
                _is_instance(candidate, "BundleTrainTask") for candidate in callers
            )
            context = BundleContext(caller, is_label=under_label and BundleContext(caller).has_case_list)
            # Cached, since the parser is also used after the workflow's methods have returned.
            caller.parser.globals[CONTEXT_KEY] = context
            return context
        if _is_instance(caller, "BundleInferTask"):
            return BundleContext(is_label=True)
        if _is_instance(caller, "MonaiBundleInferenceOperator"):
            return BundleContext(deployed_bundle=caller.bundle_path)
    return BundleContext()


def _iter_callers() -> Iterator[Any]:
    """Yield the `self` of each method on the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _is_instance(caller: Any, class_name: str) -> bool:
    """Check the class by its name, since MONAI Label and Deploy may not be installed."""
    return any(base.__name__ == class_name for base in type(caller).__mro__)


def read_base_config(workflow: ConfigWorkflow, config_name: str) -> dict[str, Any]:
    """Read `<config_name>.json` without overrides. If it is missing, return the running config."""
    path = workflow.config_root_path / f"{config_name}.json"
    return read_config(path) if path.is_file() else workflow.parser.get()


def configure_command_line(context: BundleContext) -> None:
    """Set up the process if it is `python -m monai.bundle run`. Any other program is left as it is.

    Paths are then taken literally, and invalid input, disk errors and Ctrl-C end in one message.

    Args:
        context: the config's `@context`.
    """
    main_module = getattr(sys.modules["__main__"].__spec__, "name", "")
    if context.workflow is None or main_module != "monai.bundle.__main__":
        return
    enable_huge_pages()
    apply_cpu_quota()
    escape_unencodable_output()
    if not is_debug_enabled():
        sys.excepthook, threading.excepthook = _print_error, _ignore_disk_errors
    context.workflow.parser.update(parse_path_arguments(sys.argv[1:]))
    gc.freeze()  # Scanning all that MONAI imported would take a second at exit.


def parse_path_arguments(argv: list[str]) -> dict[str, str]:
    """Return the path settings in `argv` verbatim. Fire reads 2024_01 as 202401, and run#2 as run."""
    paths = {}
    for argument, next_argument in zip(argv, [*argv[1:], ""], strict=True):
        flag, equals, attached_value = argument.partition("=")
        name, value = flag.lstrip("-").replace("-", "_"), attached_value if equals else next_argument
        is_python_or_config_syntax = re.match(r"""["'{$@]|\[["']|--|(None|null)?$""", value)
        if flag.startswith("-") and name in PATH_SETTINGS and not is_python_or_config_syntax:
            paths[name] = value
    return paths


def _print_error(error_type: type[BaseException], error: BaseException, traceback: Any) -> None:
    root_cause = error
    while root_cause.__cause__:
        root_cause = root_cause.__cause__
    if find_input_error(error) or (isinstance(root_cause, OSError) and root_cause.strerror):
        print(f"error: {describe_error(error)}", file=sys.stderr)
    elif isinstance(error, KeyboardInterrupt):
        print("\nInterrupted.", *getattr(error, "__notes__", ()), file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)


def _ignore_disk_errors(failure: threading.ExceptHookArgs) -> None:
    # TensorBoard's writer thread also passes its error to the main thread, which reports it.
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)
