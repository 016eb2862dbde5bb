"""Tuning of glibc's allocator, so that one iteration on a CPU reuses the memory of the previous one."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
RETAINING_PARAMETERS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# glibc has no getter for these, and stops adapting its two thresholds once any parameter is set. These are
# its default, and the highest thresholds that it adapts to in a process that frees large arrays.
DEFAULT_PARAMETERS = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 32 * 2**20, M_TRIM_THRESHOLD: 64 * 2**20}
TUNING_VARIABLES = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process until the block exits, which avoids page faults on new pages.

    This does nothing if the environment already tunes the allocator.
    """
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in TUNING_VARIABLES):
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in RETAINING_PARAMETERS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in DEFAULT_PARAMETERS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
