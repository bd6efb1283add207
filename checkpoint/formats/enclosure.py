"""One checksum over many tensors, as an archive has for a member that is itself a checkpoint."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial

from tffs.checkpoint.formats.crc import Algorithm
from tffs.checkpoint.formats.planner import Limits
from tffs.checkpoint.formats.store import NO_CHECKSUM, Extent, Request, bytes_of
from tffs.checkpoint.formats.table import damaged
from tffs.registry import filesystem_for
from tffs.runtime import buffers, parallel
from tffs.vfs.open_files import OpenFiles

_Segment = tuple[int, int, memoryview | None]
"""An offset in the file, a size, and those bytes if they are in memory already."""

_Checks = dict[str, Callable[[], object]]
_postponed: ContextVar[_Checks | None] = ContextVar("postponed", default=None)


@contextlib.contextmanager
def postponing() -> Iterator[_Checks]:
    """Lets a checkpoint be listed without reading all of the archive members that hold it.

    Gives the checks that were put off, by member. Run them before any tensor is returned.
    """
    checks: _Checks = {}
    earlier = _postponed.set(checks)
    try:
        yield checks
    finally:
        _postponed.reset(earlier)


def postpone(member: str, check: Callable[[], object]) -> bool:
    """Returns whether `postponing` took over the check."""
    if (checks := _postponed.get()) is not None:
        checks[member] = check
    return checks is not None


class Enclosure:
    """Verifies an extent once, before any of the tensors within it is returned."""

    def __init__(self, open_files: OpenFiles, extent: Extent, algorithm: Algorithm) -> None:
        self._open_files = open_files
        self._extent = extent
        self._algorithm = algorithm
        self._is_verified = extent.checksum == NO_CHECKSUM
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork may copy a held one.

    def verify(self, filled: Sequence[Request]) -> None:
        """Reads only what the requests, which were just filled, do not hold."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._is_verified:
                return
            capabilities = filesystem_for(self._extent.url).capabilities
            batch_size = Limits.of(capabilities).buffered
            batches = list(self._batches(filled, batch_size))
            sums = [(0, 0)] * len(batches)

            def add(number: int) -> None:
                running = total = 0
                with buffers.lent(batch_size) as scratch:
                    for offset, size, data in batches[number]:
                        if data is None:
                            file = self._open_files.get(self._extent.url)
                            data = file.read_exactly(offset, scratch[:size])
                        running, total = self._algorithm.update(data, running), total + size
                sums[number] = running, total

            parallel.run([partial(add, n) for n in range(len(batches))], capabilities.concurrency)
            if self._algorithm.accumulate(0, sums)[-1] != self._extent.checksum:
                raise damaged("checksum mismatch in the archive member that holds the weights")
            self._is_verified = True

    def _batches(self, filled: Sequence[Request], batch_size: int) -> Iterator[list[_Segment]]:
        """Cuts the extent into equal parts, whose checksums are quick to combine."""
        batch: list[_Segment] = []
        room = batch_size
        for offset, size, data in self._segments(filled):
            done = 0
            while done < size:
                count = min(room, size - done)
                batch.append((offset + done, count, data and data[done : done + count]))
                done, room = done + count, room - count
                if not room:
                    yield batch
                    batch, room = [], batch_size
        yield batch

    def _segments(self, filled: Sequence[Request]) -> Iterator[_Segment]:
        at, end = self._extent.offset, self._extent.offset + self._extent.size
        held = {
            piece.location.offset: bytes_of(out)
            for piece, selection, out in filled
            if isinstance(piece.location, Extent) and piece.location.is_plain and selection is None
            if out is not None and out.flags.c_contiguous and out.dtype == piece.dtype.dtype
        }
        for offset in sorted(held):
            if offset >= at:
                yield at, offset - at, None
                yield offset, len(held[offset]), held[offset]
                at = offset + len(held[offset])
        yield at, end - at, None
