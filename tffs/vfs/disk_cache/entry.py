"""Reading one version of an object through its entry, and mapping the entry."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import partial

from tffs import errors
from tffs.ops import Capabilities
from tffs.runtime import buffers, memory, parallel
from tffs.vfs.cache import Fetch
from tffs.vfs.disk_cache import layout, locks
from tffs.vfs.disk_cache.folder import CacheFolder
from tffs.vfs.disk_cache.layout import BLOCK_SIZE, Layout, blocks_in, part_of, runs_of

_FEW_BLOCKS = 4  # Copying these out of a buffer costs less than a request for each partial one.
_TOUCH_SECONDS = 5.0
_is_bypassed = ContextVar("is_bypassed", default=False)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Sends reads to the store, for a caller that must know what the store itself holds."""
    earlier = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(earlier)


class Entry:
    """One open file's way through the disk tier. Safe to share between threads.

    Each call opens the entry anew, so it has its own locks, and no descriptor is kept.
    """

    def __init__(
        self, folder: CacheFolder, name: str, shape: Layout, capabilities: Capabilities
    ) -> None:
        self._folder = folder
        self._name = name
        self._layout = shape
        self._capabilities = capabilities
        self._can_store = True
        self._waits = True
        self._next_touch = 0.0

    def read_into(self, fetch: Fetch, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self._layout.size - offset)]
        if not buffer or _is_bypassed.get():
            return fetch(offset, buffer)
        end, blocks = offset + len(buffer), blocks_in(offset, len(buffer))
        with self._opened() as descriptor:
            if descriptor is None:
                return fetch(offset, buffer)
            records = self._layout.records(descriptor, blocks)
            if not (records or self._can_store):
                return fetch(offset, buffer)
            for part in self._parts(offset, end):
                span = self._layout.span_of(part)
                start, stop = max(span.start, offset), min(span.stop, end)
                wanted = buffer[start - offset : stop - offset]
                data = wanted if len(wanted) == len(span) else memoryview(bytearray(len(span)))
                if missing := self._load(descriptor, part, data, records):
                    self._obtain(descriptor, fetch, part, data, missing)
                if data is not wanted:
                    wanted[:] = data[start - span.start : stop - span.start]
        return len(buffer)

    def map(self, fetch: Fetch, spans: Iterable[range]) -> memoryview | None:
        """Returns a copy-on-write map of the object, in which only these spans are verified.

        Returns None if the cache cannot hold them.
        """
        from tffs.runtime.mapping import map_privately  # It imports ctypes.

        needed = sorted({index for span in spans for index in blocks_in(span.start, len(span))})
        limit = memory.READ_BUDGET // self._capabilities.concurrency
        step = max(1, min(self._capabilities.request_size, limit) // BLOCK_SIZE)
        parts = [run[at : at + step] for run in runs_of(needed) for at in range(0, len(run), step)]

        def fill(part: range) -> None:
            if self._can_store:
                span = self._layout.span_of(part)
                with buffers.lent(len(span), step * BLOCK_SIZE) as scratch:
                    self.read_into(fetch, span.start, scratch)

        def unsound(descriptor: int, region: memoryview, parts: list[range]) -> list[range]:
            found = []

            def check(part: range) -> None:
                records = self._layout.records(descriptor, part)
                data = region[part.start * BLOCK_SIZE : part.stop * BLOCK_SIZE]
                if len(records) < len(part) or layout.damaged(data, part, records):
                    found.append(part)

            parallel.run([partial(check, part) for part in parts], parallel.cpu_count())
            return sorted(found, key=min)

        with self._opened() as descriptor:
            if descriptor is None:
                return None
            try:
                self._extend(descriptor)  # Touching a map past the file's end would be a crash.
                region = map_privately(descriptor, self._layout.size)
            except (OSError, errors.UnimplementedError):
                return None
            missing = unsound(descriptor, region, parts)
            parallel.run([partial(fill, part) for part in missing], self._capabilities.concurrency)
            return None if unsound(descriptor, region, missing) else region

    def _parts(self, offset: int, end: int) -> list[range]:
        """Splits a read into its whole blocks, which need no buffer, and the partial ones."""
        blocks = blocks_in(offset, end - offset)
        if len(blocks) <= _FEW_BLOCKS:
            return [blocks]
        stop = blocks.stop if end == self._layout.size else end // BLOCK_SIZE
        whole = range(-(-offset // BLOCK_SIZE), stop)
        edges = range(blocks.start, whole.start), range(whole.stop, blocks.stop)
        return [part for part in (whole, *edges) if part]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int | None]:
        """Yields None if the entry cannot be opened."""
        with contextlib.ExitStack() as stack:
            descriptor = None
            with self._surviving_the_disk():
                descriptor = stack.enter_context(self._folder.open(self._name, self._can_store))
                if time.monotonic() >= self._next_touch:
                    self._next_touch = time.monotonic() + _TOUCH_SECONDS
                    os.utime(descriptor, ns=(time.time_ns(),) * 2)
            yield descriptor

    def _load(
        self, descriptor: int, blocks: range, data: memoryview, records: dict[int, layout.Checksums]
    ) -> set[int]:
        """Reads those blocks that have records. Returns the ones that are absent or damaged."""
        missing = set(blocks)
        for run in runs_of(filter(records.__contains__, blocks)):
            space = part_of(data, blocks, run)
            with contextlib.suppress(OSError):
                if os.preadv(descriptor, [space], run.start * BLOCK_SIZE) == len(space):
                    missing -= set(run).difference(layout.damaged(space, run, records))
        return missing

    def _obtain(
        self, descriptor: int, fetch: Fetch, blocks: range, data: memoryview, missing: set[int]
    ) -> None:
        """Fetches the missing blocks that nobody else is fetching, and waits for the others.

        It holds no claim while it waits, so readers cannot deadlock.
        """
        wait = locks.Wait()
        while True:
            try:
                runs = list(runs_of(sorted(missing)))
                if self._waits and self._can_store:
                    runs = [part for run in runs for part in locks.claim(descriptor, run)]
                for run in runs:
                    space = part_of(data, blocks, run)
                    records = self._layout.records(descriptor, run)  # The last holder's.
                    for absent in runs_of(sorted(self._load(descriptor, run, space, records))):
                        self._download(descriptor, fetch, absent, part_of(space, run, absent))
                    missing.difference_update(run)
            finally:
                locks.release(descriptor)
            if not missing:
                return
            if not wait.pause(os.fstat(descriptor).st_blocks):
                self._waits = False

    def _download(self, descriptor: int, fetch: Fetch, blocks: range, data: memoryview) -> None:
        offset = blocks.start * BLOCK_SIZE
        if fetch(offset, data) < len(data):
            cause = "the file shrank while it was read; open it again"
            raise errors.ReplacedError(cause, self._layout.label)
        if self._can_store:
            checksums = layout.checksums_of(data)
            with self._surviving_the_disk(), self._folder.room_for(len(data), self._name):
                self._extend(descriptor)
                layout.write_all(descriptor, data, offset)
                self._layout.write_records(descriptor, blocks.start, checksums)

    def _extend(self, descriptor: int) -> None:
        if os.fstat(descriptor).st_size < self._layout.file_size:
            self._layout.write_label(descriptor)

    @contextlib.contextmanager
    def _surviving_the_disk(self) -> Iterator[None]:
        """After a failure, this open file still reads the entry but adds nothing to it."""
        try:
            yield
        except OSError as error:
            self._can_store = False
            self._folder.report(error)
