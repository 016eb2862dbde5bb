"""Wall time and peak memory of subprocesses."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class ProcessStats:
    seconds: float
    peak_gb: float
    last_line: str
    cpu_seconds: float


def measure_process(command: Sequence[object], huge_pages: bool = False, **environment: str) -> ProcessStats:
    """Run `command` to its end. `huge_pages` enables them for a script, as the commands do for themselves."""
    environment = {**os.environ, **({"THP_MEM_ALLOC_ENABLE": "1"} if huge_pages else {}), **environment}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
        lines = output.read().splitlines() or [""]
    peak_gb = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return ProcessStats(seconds, peak_gb, lines[-1], usage.ru_utime + usage.ru_stime)


def python(module: str, *arguments: object) -> list[object]:
    """Return the command line that runs `module` in this interpreter."""
    return [sys.executable, "-m", module, *arguments]


def call_in_subprocess(function: str, *arguments: Any) -> Any:
    """Call `function`, a dotted name. This process must stay small: children inherit its peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_by_name, function, *arguments).result()


def _call_by_name(function: str, *arguments: Any) -> Any:
    return resolve_name(function)(*arguments)


@cache
def is_cuda_available() -> bool:
    return call_in_subprocess("torch.cuda.is_available")
