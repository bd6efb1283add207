"""Open files: a plugin's handle, its op table, and the URL that errors name."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

from tffs import errors
from tffs.ops import Bytes, Capabilities, FileStatistics, Span
from tffs.runtime import parallel
from tffs.runtime.caching import cached_property
from tffs.vfs.cache import CachedReader
from tffs.vfs.disk_cache import Entry

_Ops = Mapping[str, Callable[..., Any]]


class Handle:
    """A plugin's object and its slots. `cleanup` runs once, when the last reference is gone.

    A call in progress holds a reference, so closing a file never pulls it from under a read.
    """

    def __init__(self, url: str, ops: _Ops, value: Any, owner: object) -> None:
        """`owner` is the filesystem, which must outlive its files."""
        self.url = url
        self.ops = ops
        self.value = value
        self.release = weakref.finalize(self, lambda _owner: ops["cleanup"](value), owner)

    def call(self, slot: str, *arguments: Any) -> Any:
        if slot not in self.ops:
            raise errors.UnimplementedError(f"this filesystem's files have no {slot}", self.url)
        try:
            return self.ops[slot](self.value, *arguments)
        except Exception as error:
            raise errors.translate(error, self.url)
        finally:
            del self  # A traceback must not delay the cleanup.


class _OpenFile:
    def __init__(self, handle: Handle) -> None:
        self.url = handle.url
        self._ops = handle.ops
        self._handle: Handle | None = handle

    @property
    def closed(self) -> bool:
        return self._handle is None

    def call(self, slot: str, *arguments: Any) -> Any:
        """Runs one of the plugin's slots on this file."""
        return self._open_handle().call(slot, *arguments)

    def _open_handle(self) -> Handle:
        handle = self._handle
        if handle is None:
            raise errors.FailedPreconditionError("the file is closed", self.url)
        return handle

    def __enter__(self) -> Self:
        return self


class RandomAccessFile(_OpenFile):
    """A file open for reading, from any number of threads."""

    def __init__(
        self, handle: Handle, stat: Callable[[str], FileStatistics], capabilities: Capabilities
    ) -> None:
        super().__init__(handle)
        self._capabilities = capabilities
        self._stat = stat
        self.cached_reader: CachedReader | None = None
        self.disk_entry: Entry | None = None
        is_wrapped = handle.ops.get("read") is not getattr(type(handle.value), "read", None)
        self.reads_spans = "read_spans" in handle.ops and not is_wrapped
        """False too if another plugin has wrapped `read`, which `read_spans` would pass by."""

    @cached_property
    def statistics(self) -> FileStatistics:
        """The file as it was when first asked."""
        if "stat_open_file" in self._ops:
            return cast(FileStatistics, self.call("stat_open_file"))
        # The path may name another object by now, so its version says nothing.
        return self._stat(self.url)._replace(version=None)

    @property
    def size(self) -> int:
        return self.statistics.length

    def read_into(self, offset: int, buffer: memoryview, *, bulk: bool = False) -> int:
        """Fills a byte buffer and returns the count, which is short only at the end of the file.

        A `bulk` read fetches exactly this range: it passes by the blocks in memory.
        """
        if bulk or self.cached_reader is None or self._handle is None:
            return self._fetch(offset, buffer)
        return self.cached_reader.read_into(self._fetch, offset, buffer)

    def _fetch(self, offset: int, buffer: memoryview) -> int:
        if self._capabilities.remote and len(buffer) > self._capabilities.request_size:
            return self._fetch_in_parallel(offset, buffer)
        return self._fetch_range(offset, buffer)

    def _fetch_in_parallel(self, offset: int, buffer: memoryview) -> int:
        step, threads = self._capabilities.request_size, self._capabilities.concurrency
        if not self._capabilities.remote:
            threads = min(threads, parallel.cpu_count())
        ends = [len(buffer)]

        def fetch(start: int) -> None:
            piece = buffer[start : start + step]
            if start < min(ends):
                count = self._fetch_range(offset + start, piece)
                if count < len(piece):
                    ends.append(start + count)

        parallel.run([partial(fetch, start) for start in range(0, len(buffer), step)], threads)
        return min(ends)

    def map_cached(self, spans: Iterable[range]) -> memoryview | None:
        """Maps the file from the disk tier, if that can hold the spans. Only they are valid."""
        return self.disk_entry.map(self._read_plugin, spans) if self.disk_entry else None

    def _fetch_range(self, offset: int, buffer: memoryview) -> int:
        if self.disk_entry is None or self._handle is None:
            return self._read_plugin(offset, buffer)
        return self.disk_entry.read_into(self._read_plugin, offset, buffer)

    def _read_plugin(self, offset: int, buffer: memoryview) -> int:
        filled, wanted = 0, len(buffer)
        while filled < wanted:
            count = self.call("read", offset + filled, buffer[filled:])
            if not isinstance(count, int) or not 0 <= count <= wanted - filled:
                raise errors.InternalError(f"the plugin's read returned {count!r}", self.url)
            if count == 0:
                break
            filled += count
        return filled

    def read_exactly(self, offset: int, buffer: memoryview) -> memoryview:
        """Fills and returns a byte buffer, by a bulk read of a range that the file had."""
        return self._whole(buffer, self._fetch(offset, buffer))

    def read_spans(self, spans: Sequence[Span]) -> None:
        """As `read_exactly` for each, in one call if the plugin has that."""
        if self.reads_spans and self.disk_entry is None:
            with contextlib.suppress(errors.TffsError):  # The single reads then decide.
                if self.call("read_spans", spans) == sum(len(data) for _, data in spans):
                    return
        for offset, buffer in spans:
            self.read_exactly(offset, buffer)

    def read_in_parallel(self, offset: int, buffer: memoryview) -> memoryview:
        """As `read_exactly`, on several threads even from a local disk."""
        return self._whole(buffer, self._fetch_in_parallel(offset, buffer))

    def _whole(self, buffer: memoryview, count: int) -> memoryview:
        if count < len(buffer):
            raise errors.ReplacedError("the file shrank while it was read; open it again", self.url)
        return buffer

    def read(self, offset: int, size: int, *, bulk: bool = False) -> bytearray:
        """Up to `size` bytes; fewer only at the end of the file."""
        data = bytearray(size)
        count = self.read_into(offset, memoryview(data), bulk=bulk)
        return data if count == size else data[:count]

    def close(self) -> None:
        self._handle = None
        if self.cached_reader is not None:
            self.cached_reader.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class WritableFile(_OpenFile):
    """A file open for writing, by one thread at a time.

    Only `close` publishes. An exception inside `with`, or dropping the file, abandons it. A failed
    write leaves a gap, so every later call raises that failure, and `close` abandons the file.
    """

    def __init__(self, handle: Handle, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__(handle)
        self._on_change = on_change
        self._failure: BaseException | None = None

    def append(self, data: Bytes) -> None:
        self._write("append", memoryview(data).cast("B"))

    def tell(self) -> int:
        return int(self.call("tell"))

    def flush(self) -> None:
        self._write("flush")
        self._on_change()

    def sync(self) -> None:
        self._write("sync" if "sync" in self._ops else "flush")
        self._on_change()

    def close(self) -> None:
        if self._handle is not None:
            try:
                self._write("close")
                self._on_change()
            finally:
                self.abandon()

    def abandon(self) -> None:
        """Lets go without closing. An object store keeps its old content; a disk, what it got."""
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.release()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    def _write(self, slot: str, *arguments: memoryview) -> None:
        if self._failure:
            raise self._failure
        if slot == "flush" and not self.closed and slot not in self._ops:
            return  # The plugin does not buffer.
        try:
            self.call(slot, *arguments)
        except BaseException as error:
            self._failure = error
            raise


def view_of_region(handle: Handle) -> memoryview:
    """A read-only view of a memory region, which stays mapped while anything refers to it."""
    import numpy as np  # Its arrays are the one buffer type that can own another object.

    class Region(np.ndarray[Any, Any]):
        owner: Handle

    handle.release.atexit = False  # Arrays may be read until the very end.
    region = np.frombuffer(handle.call("data"), np.uint8, handle.call("length")).view(Region)
    region.owner = handle
    return region.data.toreadonly()
