"""Running tasks on a few threads.

No thread outlives its `run` or `Pipeline`, so all of this is safe to nest and to fork around. Where
no thread can start, as while Python exits, the caller does the work. A task that waits must do so
in `pause`, which is how a failure or Ctrl-C reaches it.
"""

import _thread
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tffs import errors
from tffs.runtime import gil
from tffs.runtime.cpus import Stopwatch, cpu_count

__all__ = ["Pipeline", "Task", "cpu_count", "pause", "run", "try_start"]

Task = Callable[[], object]

_Result = TypeVar("_Result")
_THREAD_NAME = "tffs-io"
_POLL_SECONDS = 0.05
"""The longest single wait. Ctrl-C that comes just before a wait is noticed only after it."""
_LEAST_WAIT = 0.002  # Seconds.
_LEAST_CONTENDED_WAIT = 0.05  # Starting a thread then takes several turns at the GIL.
_IDLE_SECONDS = 0.02
"""How long a pipeline's thread waits for another task. A new thread can cost more than the task."""
_is_cancelled: ContextVar[Callable[[], object]] = ContextVar("is_cancelled", default=bool)


def pause(seconds: float) -> None:
    """Sleeps, but raises `CancelledError` once this thread's result is no longer wanted."""
    end, is_cancelled = time.monotonic() + seconds, _is_cancelled.get()
    while not is_cancelled():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, _POLL_SECONDS))
    raise errors.CancelledError("the operation was given up")


@contextlib.contextmanager
def _cancelling_when(is_cancelled: Callable[[], object]) -> Iterator[None]:
    earlier = _is_cancelled.set(is_cancelled)
    try:
        yield
    finally:
        _is_cancelled.reset(earlier)


def try_start(thread: threading.Thread) -> bool:
    """Returns False if no thread can start, as while Python 3.12 exits."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class _Helper(threading.Thread):
    """A thread that its caller need not wait for while it starts.

    `start` waits until the new thread runs, which takes 10 ms beside a busy thread. So a bare
    thread, which nothing waits for, makes that call.

    Ctrl-C can end `launch` after the thread was made. So list the helper before `launch`, and
    withdraw its work before `wait`: a thread that has yet to begin then finds nothing to do.
    """

    def __init__(self, work: Task) -> None:
        super().__init__(name=_THREAD_NAME)
        self._work: Task | None = work  # None once it is done.
        self._is_launched = False
        self._ending = threading.Lock()  # Released when the work is done.
        self._ending.acquire()
        self._process = os.getpid()

    def launch(self) -> bool:
        """Returns False if no thread can start, as while Python 3.12 exits."""
        try:
            _thread.start_new_thread(self._start_or_run, ())
        except RuntimeError:
            return False
        self._is_launched = True
        return True

    def run(self) -> None:
        self._is_launched = True
        try:
            if self._work:
                self._work()
        finally:
            self._work = None
            self._ending.release()

    def is_working(self) -> bool:
        return self._is_launched and self._work is not None

    def wait(self) -> None:
        if sys.is_finalizing() or os.getpid() != self._process:  # The thread no longer runs.
            return
        # Before Python 3.13, Ctrl-C during `join` marks a running thread as ended.
        while self.is_working():
            self._ending.acquire(timeout=_POLL_SECONDS)
        if self.is_alive():
            self.join()

    def _start_or_run(self) -> None:
        if not try_start(self):
            self.run()


def run(tasks: Sequence[Task], threads: int, *, at_first: int | None = None) -> None:
    """Runs the tasks, started in order, on the caller's thread and up to `threads - 1` others.

    The first failure or interrupt stops new tasks and cancels each `pause` in the running ones. It
    is raised once those have ended. Every task sees the caller's context variables.

    With `at_first`, threads beyond that many start only if the tasks mostly wait, or up to twice as
    many while the GIL is contended. Threads that outnumber the CPUs otherwise slow each other, by
    preempting the GIL's holder.
    """
    pending = list(reversed(tasks))
    failures: list[BaseException] = []
    is_caller_cancelled = _is_cancelled.get()

    def work(after_each: Task = bool) -> None:
        with _cancelling_when(lambda: failures or is_caller_cancelled()):
            try:
                while not failures:
                    try:
                        task = pending.pop()
                    except IndexError:
                        return
                    task()
                    after_each()
            except BaseException as error:
                failures.append(error)

    def launch(total: int) -> None:
        for _ in range(min(total - len(helpers), len(pending)) - 1):
            helpers.append(_Helper(partial(copy_context().run, work)))
            if not helpers[-1].launch():
                helpers.pop()
                break

    def launch_more_if_waiting() -> None:
        if len(helpers) >= threads - 1:
            return
        is_contended = gil.is_contended()
        least = _LEAST_CONTENDED_WAIT if is_contended else _LEAST_WAIT
        # Each helper may hold the GIL for as long as this thread works.
        if watch.waiting() > (len(helpers) + 0.5) * watch.working() + least:
            launch(threads)
        elif is_contended:
            launch(min(2 * (at_first or threads), threads))

    helpers: list[_Helper] = []
    watch = Stopwatch()
    try:
        launch(min(at_first or threads, threads))
        work(launch_more_if_waiting)
        for helper in helpers:
            helper.wait()
    except BaseException as error:
        failures.insert(0, error)
        for helper in helpers:
            helper.wait()
    if failures:
        pending.clear()  # For a helper that has yet to begin.
        del failures[1:]
        raise failures.pop()


class Pipeline(Generic[_Result]):
    """Runs tasks on up to `threads` threads while one caller submits them and takes their results.

    The caller bounds the memory, by how far it lets `len` grow. Leaving `with` closes it.
    """

    def __init__(self, threads: int) -> None:
        self._max_workers = threads
        self._is_caller_cancelled = _is_cancelled.get()
        self._is_closed = False
        self._idle_seconds = _IDLE_SECONDS
        self._lock = threading.Lock()  # Guards the next two, and adding to the queue.
        self._unfinished = 0  # Tasks.
        self._working = 0  # Threads.
        self._queued: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._workers: list[_Helper] = []
        self._submitted = 0
        self._untaken: dict[int, tuple[Any, BaseException | None] | None] = {}  # None: unfinished.
        self._finished: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = (
            queue.SimpleQueue()
        )

    def __len__(self) -> int:
        """The number of tasks whose results have not been taken."""
        return len(self._untaken)

    def submit(self, task: Callable[[], _Result]) -> None:
        self._submitted += 1
        self._untaken[self._submitted] = None
        with self._lock:
            self._queued.put(partial(self._run, self._submitted, task))
            self._unfinished += 1
            if self._working >= min(self._unfinished, self._max_workers):
                return
            self._working += 1
        worker = _Helper(self._work)
        self._workers = [*filter(_Helper.is_working, self._workers), worker]
        if not worker.launch():
            self.expect_no_more()
            self._work()

    def expect_no_more(self) -> None:
        """Lets each thread end with its last task, so that `close` need not wake it and wait."""
        self._idle_seconds = 0

    def take(self) -> _Result:
        """Waits for the oldest task, and returns its result or raises its failure."""
        oldest = next(iter(self._untaken))
        while self._untaken[oldest] is None:
            self._collect()
        return self._pop(oldest)

    def take_any(self) -> _Result:
        """As `take`, for whichever task finishes first. A caller uses only one of the two."""
        return self._pop(self._collect())

    def has_finished_task(self) -> bool:
        """Whether `take_any` would return without waiting."""
        return not self._finished.empty()

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._workers

    def close(self) -> None:
        """Drops the queued tasks, cancels each `pause` in the running ones, and waits for them."""
        self._is_closed = True
        for _ in self._workers:
            self._queued.put(bool)  # Wakes an idle thread.
        for worker in self._workers:
            worker.wait()
        self._queued = queue.SimpleQueue()
        self._untaken.clear()
        self._finished = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(self) -> int:
        while True:
            try:
                number, result, failure = self._finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            self._untaken[number] = result, failure
            return number

    def _pop(self, number: int) -> _Result:
        result: _Result
        result, failure = self._untaken.pop(number)  # type: ignore[misc]
        if failure is None:
            return result
        try:
            raise failure
        finally:
            del failure  # Its traceback refers to this frame.

    def _work(self) -> None:
        with _cancelling_when(lambda: self._is_closed or self._is_caller_cancelled()):
            while not self._is_closed:
                try:
                    self._queued.get(timeout=self._idle_seconds)()
                except queue.Empty:
                    with self._lock:
                        if self._queued.empty():
                            self._working -= 1
                            return

    def _run(self, number: int, task: Callable[[], _Result]) -> None:
        try:
            self._finish(number, task(), None)
        except BaseException as error:
            self._finish(number, None, error)

    def _finish(self, number: int, result: Any, failure: BaseException | None) -> None:
        with self._lock:
            self._unfinished -= 1
        self._finished.put((number, result, failure))
