"""The one keeper of working buffers, which spares each read and upload the cost of new pages.

A new buffer's pages must be found and cleared, which in a virtual machine can take longer than
filling them. Kept buffers count against `memory.BUFFER_BUDGET` together with those in use, and
are freed once they lie idle. Nothing here waits for a lock, so a finalizer may give a buffer back.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tffs.runtime import memory, threads

if TYPE_CHECKING:
    import numpy as np

_IDLE_SECONDS = 30.0
_KEPT_FOR_GOOD = 32 << 20  # So few bytes are not worth a thread that frees them.
_LEAST_SIZE = 64 << 10

# Both are by the `id` of a buffer's mapping.
_sizes: dict[int, int] = {}  # Of every buffer that exists, kept or in use.
_kept: dict[int, tuple[memoryview, float]] = {}  # And since when, oldest first. To pop is to own.
_watching: dict[int, threading.Lock] = {}  # By process: a fork may copy a held one.
os.register_at_fork(after_in_child=_kept.clear)


def take(size: int, *, huge_pages: bool = True) -> memoryview:
    """As `memory.allocate`, but the bytes are uninitialised. The caller need not give them back."""
    for key, (buffer, _) in reversed(_kept.copy().items()):
        if len(buffer) == size and (found := _kept.pop(key, None)):
            return found[0]
    make_room(size)
    buffer = memory.allocate(size, huge_pages=huge_pages)
    _sizes[id(buffer.obj)] = size
    weakref.finalize(buffer.obj, _sizes.pop, id(buffer.obj)).atexit = False
    watching = _watching.setdefault(os.getpid(), threading.Lock())
    if _total() > _KEPT_FOR_GOOD and not watching.locked():
        threads.start(lambda: _free_idle_buffers(watching), "tffs-buffers", daemon=True)
    return buffer


def give_back(buffer: memoryview) -> None:
    """Keeps a whole buffer from `take`, which nothing uses any more."""
    _kept[id(buffer.obj)] = buffer, time.monotonic()
    _free_oldest(sum(len(one) for one, _ in _kept.copy().values()) - memory.BUFFER_BUDGET)


def make_room(size: int) -> None:
    """Frees kept buffers until `size` more bytes fit the budget, or none is left."""
    _free_oldest(_total() + size - memory.BUFFER_BUDGET)


@contextlib.contextmanager
def lent(size: int, most: int = 0) -> Iterator[memoryview]:
    """Lends uninitialised bytes for a block. Loans with the same upper bound share buffers."""
    buffer = take(_rounded(max(size, most)))
    yield buffer[:size]
    give_back(buffer)  # Not after a failure, whose traceback may hold a view.


def empty_array(shape: tuple[int, ...], dtype: "np.dtype[Any]") -> "np.ndarray[Any, Any]":
    """As `numpy.empty`, for a short-lived array. Its last view to go gives the buffer back."""
    import numpy as np

    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_SIZE:
        return np.empty(shape, dtype)
    buffer = take(_rounded(size))
    base = np.frombuffer(buffer, np.uint8, size)  # NumPy makes it every view's base.
    weakref.finalize(base, give_back, buffer).atexit = False
    return base.view(dtype).reshape(shape)


def _rounded(size: int) -> int:
    """Returns a power of two, so that there are few sizes. Untouched pages cost nothing."""
    return 1 << (max(size, _LEAST_SIZE) - 1).bit_length()


def _total() -> int:
    return sum(_sizes.copy().values())


def _free_oldest(excess: int) -> None:
    for key in _kept.copy() if excess > 0 else ():
        if excess > 0 and (found := _kept.pop(key, None)):
            excess -= len(found[0])


def _free_idle_buffers(watching: threading.Lock) -> None:
    while _total() > _KEPT_FOR_GOOD and watching.acquire(blocking=False):
        start = time.monotonic()
        time.sleep(_IDLE_SECONDS)
        _free_oldest(sum(len(one) for one, since in _kept.copy().values() if since < start))
        watching.release()
