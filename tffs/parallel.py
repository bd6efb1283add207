"""Running tasks on a few threads."""

import os
import threading
from collections.abc import Callable, Sequence

Task = Callable[[], object]


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(tasks: Sequence[Task], threads: int) -> None:
    """Runs the tasks, started in order, on the caller's thread and up to `threads - 1` others.

    The first failure stops new tasks, and is raised once the running ones have ended. No thread
    outlives the call, so it is safe to nest, to fork around, and to use while Python exits.
    """
    pending = list(reversed(tasks))
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                task = pending.pop()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                failures.append(error)

    helpers: list[threading.Thread] = []
    try:
        while pending and len(helpers) < min(threads, len(tasks)) - 1:
            helper = threading.Thread(target=work, name="tffs-io")
            helper.start()
            helpers.append(helper)
        work()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    if failures:
        del failures[1:]
        raise failures.pop()
