"""Saving on another thread while training goes on."""

import atexit
import json
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from tffs import _loops, errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.bundle.new_index import encode_metadata
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.objects import tree
from tffs.checkpoint.writing.saving import save_to
from tffs.checkpoint.writing.snapshot import Snapshots
from tffs.checkpoint.writing.writer import checked_shard_size
from tffs.runtime import exiting

_savers: "weakref.WeakSet[BackgroundSaver]" = weakref.WeakSet()
_unnoticed: set[object] = set()
"""A token for each save that failed without the program learning of it."""


class _SaveFuture(Future[str]):
    """Asking for the outcome counts as noticing a failure."""

    def __init__(self) -> None:
        super().__init__()
        self.token = object()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        _unnoticed.discard(self.token)
        return failure

    def result(self, timeout: float | None = None) -> str:
        self.exception(timeout)
        return super().result()


class BackgroundSaver:
    """Runs one save at a time, so that there is one snapshot and saves finish in order."""

    def __init__(self) -> None:
        self._reset()
        _savers.add(self)

    def __reduce__(self) -> tuple[type["BackgroundSaver"], tuple[()]]:
        """A copy has no save in progress."""
        return BackgroundSaver, ()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._snapshots = Snapshots()
        self._pending: Future[str] | None = None

    def start(
        self,
        prefix: str,
        tensors: Mapping[str, Any],
        metadata: Mapping[str, Any] | None,
        write: Callable[[Mapping[str, Any], Mapping[str, Any]], object],
    ) -> "Future[str]":
        """Copies the tensors and metadata, and calls `write` with the copies on another thread.

        It first waits for the previous save, and raises that one's failure instead of starting.
        """
        with self._lock:
            self.wait()
            with errors.at(prefix):
                recorded = json.loads(encode_metadata(metadata) or b"{}")
                flat = tree.as_flat(tensors)[0]
            return self.run(prefix, flat, lambda copies: write(copies, recorded))

    def run(
        self, prefix: str, flat: Mapping[Any, Any], write: Callable[[Mapping[Any, Any]], object]
    ) -> "Future[str]":
        """Copies a flat mapping's values, and calls `write` with the copies on another thread."""
        with self._lock:
            self.wait()
            with errors.at(prefix):
                snapshot = self._snapshots.take(flat)

            def work() -> str:
                try:
                    write(snapshot.tensors())
                finally:
                    self._snapshots.release(snapshot)
                return prefix

            return self._run_in_thread(work)

    def wait(self, *, raises: bool = True) -> None:
        """Waits for the save in progress. Its failure is raised here once."""
        if (pending := self._pending) is None:
            return
        Future.exception(pending)  # Waits, and leaves a failure unnoticed.
        if raises:
            if self._pending is pending:
                self._pending = None
            pending.result()

    def _run_in_thread(self, work: Callable[[], str]) -> "Future[str]":
        """After Ctrl-C in here, the save either never begins or is the one that `wait` awaits."""
        future = _SaveFuture()
        claim = threading.Lock()  # Taken once: to begin the save, or to call it off.

        def run() -> None:
            if claim.acquire(blocking=False):
                _settle(future, work)

        try:
            self._pending = future
            is_in_background = exiting.run_in_background(run)
        except BaseException:
            if claim.acquire(blocking=False):
                self._pending = None
            raise
        if not is_in_background and exiting.has_begun():
            _fail_exit_if_unnoticed()  # Python is exiting, and our exit hook may have run already.
        return future


def _settle(future: _SaveFuture, work: Callable[[], str]) -> None:
    try:
        result = work()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They hold parts of the snapshot.
        error.add_note("This is the failure of a background save.")
        logging.getLogger("tffs").error("A background save failed: %s", error)
        _unnoticed.add(future.token)
        future.set_exception(error)
    else:
        future.set_result(result)


def _fail_exit_if_unnoticed() -> None:
    """Python's exit hooks can neither see nor set the status, so this needs one of C's."""
    if _unnoticed and threading.current_thread() is threading.main_thread():
        _loops.lib.fail_a_successful_exit()


def _forget_parents_saves() -> None:
    _unnoticed.clear()
    for saver in _savers:
        saver._reset()


atexit.register(_fail_exit_if_unnoticed)
os.register_at_fork(after_in_child=_forget_parents_saves)
_saver = BackgroundSaver()


def save_async(
    path: uri.PathLike,
    tensors: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    max_shard_size: int | None = None,
    base: uri.PathLike | None = None,
    progress: Progress | None = None,
) -> "Future[str]":
    """As `save`, but returns once the tensors are copied. The future gives the prefix.

    It first waits for the previous call's save, and raises if that failed. A normal exit waits too,
    and a status of 0 becomes 1 if a save failed and the program never asked.
    """
    prefix, size = paths.destination(path), checked_shard_size(max_shard_size)
    if base is not None:
        base = paths.absolute(paths.expand(base))
    options: dict[str, Any] = {"max_shard_size": size, "base": base, "progress": progress}
    write = partial(save_to, paths.absolute(prefix), **options)
    return _saver.start(prefix, tensors, metadata, write)
