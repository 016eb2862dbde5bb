"""Process-wide memory allocator settings. Only entry points apply them; library calls do not."""

import os


def enable_huge_pages() -> None:
    """Make torch allocate large tensors on transparent huge pages, which reduces page faults on Linux.

    Call it before the first tensor is created: torch reads the environment variable once.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
