"""Running the steps of a read on several threads, and giving up the GIL as seldom as pays.

A thread usually makes one step's requests at a time, and works on the bytes while they are in the
CPU's cache. While the GIL is contended, it makes the local requests of many steps in one call.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress, groupby
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np

from tffs.checkpoint.formats.planner import Gather
from tffs.ops import Capabilities, Span
from tffs.runtime import gil, parallel
from tffs.runtime.memory import READ_BUDGET, Arena
from tffs.vfs.files import RandomAccessFile

Payload = bytearray | memoryview

_BATCH_SIZE = 128 << 20
_MAX_BATCH_FILES = 16  # A batch keeps its files open.
_LEAST_BATCHES = 4  # So that one thread does not take all the steps.


class Fetch(NamedTuple):
    """Buffers to fill from one file, and what to do once they are full."""

    file: RandomAccessFile
    spans: list[Span]
    finish: Callable[[], object]
    buffered: int = 0
    """How many of the bytes are not the result's own, and so count against the memory budget."""


Step = Callable[[], Fetch | None]
"""Allocates for a `Fetch`, or does all of its work at once and returns None."""


def run(steps: Sequence[Step], capabilities: Capabilities, threads: int) -> None:
    """Runs the steps, started in order. A failure is raised as by `parallel.run`."""
    pending = deque(steps)
    most = 1 if capabilities.remote else max(1, len(steps) // _LEAST_BATCHES)
    max_buffered = READ_BUDGET // capabilities.concurrency // 4  # The heap keeps what is freed.

    def work() -> None:
        batch = _take(pending, most if gil.is_contended() else 1, max_buffered)
        for file, fetches in groupby(batch, attrgetter("file")):
            file.read_spans([span for fetch in fetches for span in fetch.spans])
        for fetch in batch:
            with gil.keeping() if len(batch) > 1 else nullcontext():
                fetch.finish()

    at_first = None if capabilities.remote or len(steps) < 2 else parallel.cpu_count()
    parallel.run([work] * len(steps), threads, at_first=at_first)


def _take(pending: deque[Step], most: int, max_buffered: int) -> list[Fetch]:
    """Starts up to `most` steps, until their fetches are enough for one call."""
    batch: list[Fetch] = []
    size = buffered = 0
    files = set()
    while len(batch) < most and size < _BATCH_SIZE and buffered < max_buffered:
        try:
            step = pending.popleft()
        except IndexError:
            break
        if (fetch := step()) is None:
            break
        batch.append(fetch)
        size += sum(len(buffer) for _, buffer in fetch.spans)
        buffered += fetch.buffered
        files.add(fetch.file)
        if len(files) == _MAX_BATCH_FILES:
            break
    return batch


def start_gather(
    file: RandomAccessFile,
    gather: Gather,
    use: Callable[[list[Payload]], object],
    arena: Arena | None = None,
) -> Fetch:
    """Gives `use` each extent's bytes in a buffer of its own, so that none keeps another alive.

    With `arena`, those buffers become the result.
    """
    starts, stops = gather.starts.tolist(), gather.stops.tolist()
    sizes = [max(stops[first:end]) - starts[first] for first, end in gather.runs]
    is_alone = [end - first == 1 for first, end in gather.runs]
    own_sizes = list(compress(sizes, is_alone))
    own = iter(arena.take(own_sizes) if arena else map(partial(np.empty, dtype="u1"), own_sizes))
    spans = [
        (starts[first], next(own).data if alone else memoryview(bytearray(size)))
        for (first, _), size, alone in zip(gather.runs, sizes, is_alone, strict=True)
    ]

    def finish() -> None:
        payloads: list[Payload] = []
        for (first, end), (base, buffer) in zip(gather.runs, spans, strict=True):
            if end - first == 1:
                payloads.append(buffer)
            else:
                block = cast(bytearray, buffer.obj)  # Its slices are copies.
                bounds = zip(starts[first:end], stops[first:end], strict=True)
                payloads += [block[start - base : stop - base] for start, stop in bounds]
        use(payloads)

    return Fetch(file, spans, finish, sum(sizes) - (sum(own_sizes) if arena else 0))


def gather_from(file: RandomAccessFile, gather: Gather) -> list[Payload]:
    """Returns the bytes of each extent, read on this thread."""
    payloads: list[Payload] = []
    fetch = start_gather(file, gather, payloads.extend)
    file.read_spans(fetch.spans)
    fetch.finish()
    return payloads
