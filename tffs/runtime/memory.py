"""Memory budgets, and allocating and copying large blocks."""

import contextlib
import mmap
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

from tffs.runtime import gil

READ_BUDGET = 96 << 20
"""The scratch memory of one load, beside its result."""
STREAM_BUDGET = 48 << 20
"""What a tool may have read ahead of what it is writing."""
COPY_BUDGET = 64 << 20
"""What a copy fetches at once from remote storage."""
UPLOAD_BUDGET = 160 << 20
"""The parts of one file that are being filled or sent."""
BUFFER_BUDGET = UPLOAD_BUDGET + STREAM_BUDGET
"""`buffers` keeps a buffer only while it fits in this, together with those in use."""

_ARENA_SIZES = range(32 << 10, 32 << 20)  # The allocator packs smaller ones, and maps larger ones.
_MIN_ARENA_SIZE = 16 << 20
_ALIGNMENT = 64
_BRIEF_COPY_SIZE = 1 << 20
_COPY_STEP = 512 << 10
"""Past the size of a core's cache, glibc may copy in a slower way, which reads the target first."""


class Arena:
    """Memory for the arrays of one load. Threads may share it.

    Arrays of middling size would each get small pages, and faulting those in takes longer than
    reading into them. Here they share huge pages, and each gives its part back when it is dropped.
    """

    def __init__(self, sizes: Any = ()) -> None:
        """`sizes` has the bytes of each array that will be taken."""
        import numpy as np

        sizes = np.asarray(sizes, np.int64)
        shared = sizes[(sizes >= _ARENA_SIZES.start) & (sizes < _ARENA_SIZES.stop)]
        total = int((shared + -shared % _ALIGNMENT).sum())
        self._memory: Any = b""
        self._taken = 0
        self._lock = threading.Lock()
        if total >= _MIN_ARENA_SIZE:
            with contextlib.suppress(OSError):  # Each array then reports the lack of memory.
                self._memory = allocate(total).obj

    def take(self, sizes: Sequence[int]) -> list[Any]:
        """Returns a NumPy array of uninitialised bytes for each size. They lie side by side."""
        import numpy as np

        arrays = []
        with self._lock:
            for size in sizes:
                start = self._taken
                if size not in _ARENA_SIZES or start + size > len(self._memory):
                    arrays.append(np.empty(size, np.uint8))
                    continue
                self._taken += size + -size % _ALIGNMENT
                # NumPy makes this array the base of every view of it.
                arrays.append(np.ndarray(size, np.uint8, self._memory, start))
                loan = _Loan(arrays[-1], _Loan.give_back)
                loan.memory, loan.start, loan.stop = self._memory, start, start + size
                _Loan.open[id(loan)] = loan
        return arrays


class _Loan(weakref.ref[Any]):
    """An array's part of an arena. `weakref.finalize` would take a tenth of a load to set up."""

    __slots__ = "memory", "start", "stop"
    open: ClassVar[dict[int, "_Loan"]] = {}  # A reference must outlive its array to be called.
    memory: mmap.mmap
    start: int
    stop: int

    def give_back(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Frees the pages that lie wholly within the part. At exit, globals may be gone."""
        del self.open[id(self)]
        if is_exiting():
            return
        start = self.start + -self.start % mmap.PAGESIZE
        stop = self.stop - self.stop % mmap.PAGESIZE
        advise(self.memory, "MADV_NOHUGEPAGE")  # Or the kernel would fill the hole again.
        if start < stop:
            advise(self.memory, "MADV_DONTNEED", start, stop - start)


def copy(target: memoryview, source: memoryview) -> None:
    """Copies bytes, and lets other threads run meanwhile unless the GIL is contended."""
    import numpy as np

    for start in range(0, len(source), _COPY_STEP):
        step = slice(start, start + _COPY_STEP)
        if len(source) <= _BRIEF_COPY_SIZE or gil.is_contended():
            target[step] = source[step]
        else:
            started = time.monotonic()
            np.copyto(np.asarray(target[step]), np.asarray(source[step]))
            gil.note_wait(time.monotonic() - started)  # The copy itself is far shorter than a wait.


@cache  # The effect lasts as long as the process.
def recycle_temporaries(size: int) -> None:
    """Has the allocator reuse up to `size` bytes of freed arrays, and not return them each time.

    glibc keeps twice as much as the largest block that has been freed: see "dynamic mmap
    threshold" in mallopt(3). Below that, a loop's temporaries get new pages in every round.
    """
    import numpy as np

    np.empty(size // 2, np.uint8)


def allocate(size: int, *, huge_pages: bool = True) -> memoryview:
    """Returns page-aligned memory. Huge pages pay off only in a buffer that will be filled."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        advise(memory, "MADV_HUGEPAGE")
    return memoryview(memory)


def advise(memory: mmap.mmap, advice: str, *span: int) -> None:
    """Gives the kernel a hint, by the name of its `MADV_` constant. Not every system knows each."""
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(getattr(mmap, advice), *span)
