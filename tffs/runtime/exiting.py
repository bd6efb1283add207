"""Background work that Python's exit waits for."""

import contextlib
import importlib
import threading
from collections.abc import Callable

from tffs.runtime import threads

_THREAD_NAME = "tffs-save"


def has_begun() -> bool:
    """Whether Python is exiting."""
    # Before Python 3.13, Ctrl-C during `is_alive` marks the main thread as ended, for good.
    flag: bool | None = getattr(threading, "_SHUTTING_DOWN", None)
    return not threading.main_thread().is_alive() if flag is None else flag


def run_in_background(work: Callable[[], object]) -> bool:
    """Starts `work` on a thread. If Python is exiting, runs it here instead and returns False."""
    gate = threading.Lock()

    def run() -> None:
        with gate:
            work()

    if not has_begun():
        with gate:  # Otherwise the work would hold the GIL while `start` waits to return.
            if threads.start(run, _THREAD_NAME):
                return True
    work()
    return False


def _wait_for_background_work() -> None:
    while running := [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]:
        running[0].join()


# Python shuts executors down before it joins threads, and storage clients and Dask need theirs.
# These hooks run in reverse order, and cannot be added once the exit has begun. There is no
# public way to add one; without it, the exit still waits for the thread.
with contextlib.suppress(RuntimeError, AttributeError):
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_wait_for_background_work)  # type: ignore[attr-defined]
