"""Background threads, and the number of threads that a container's CPU quota can run."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def run_in_background[Result](function: Callable[..., Result], *args: Any) -> Future[Result]:
    """Call `function(*args)` in a new thread that exits when the call returns.

    An idle pool thread would keep its OpenMP threads, which slow CPU inference by about 10%.
    """
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *args)
    executor.shutdown(wait=False)
    return future


def limit_to_cpu_quota(thread_count: int) -> int:
    """Return `thread_count`, or the cgroup's quota in CPUs, rounded up, if that is lower.

    A quota, as from `docker run --cpus` or a Kubernetes limit, does not change `os.cpu_count()`.
    """
    return min([thread_count, *map(math.ceil, _read_cpu_quotas())])


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the quota of this process's cgroup and of each ancestor that has one, for cgroup v1 and v2."""
    entries = CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    for _, controllers, path in (entry.split(":", 2) for entry in entries):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for directory in (CGROUP_ROOT / controllers / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError):  # A container mounts its own cgroup as the root.
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
