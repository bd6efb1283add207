"""How many CPUs this process may really use, and how much a thread gets of one."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_sharers = ContextVar("sharers", default=1)


def cpu_count() -> int:
    """The CPUs that the process may run on, or fewer if its container has a CPU quota."""
    return math.ceil(min(len(_allowed()), cgroup_quota()) / _sharers.get())


def identity() -> str:
    """Returns a name that is equal for processes which run on the same CPUs."""
    return f"{os.uname().nodename} {hash(_allowed())}"


@contextlib.contextmanager
def shared_among(processes: int) -> Iterator[None]:
    """Makes `cpu_count` give only this process's share, while others do the same work beside it."""
    earlier = _sharers.set(processes)
    try:
        yield
    finally:
        _sharers.reset(earlier)


def _allowed() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


class Stopwatch:
    """Splits the time since its creation, for the one thread that creates and reads it."""

    def __init__(self) -> None:
        self._start, self._cpu = time.monotonic(), time.thread_time()

    def working(self) -> float:
        return time.thread_time() - self._cpu

    def waiting(self) -> float:
        """Returns the seconds spent waiting for anything: a device, the GIL or a CPU."""
        return time.monotonic() - self._start - self.working()


@functools.cache
def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest quota, in CPUs, of the process's cgroup and its ancestors; infinite if none."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in Path(membership).read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                quotas += [_quota(Path(root, controllers, one)) for one in (group, *group.parents)]
    return min(quotas)


def _quota(group: Path) -> float:
    """Reads the file of cgroup v2, or the two of v1. They say "max" or -1 for no limit."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf
