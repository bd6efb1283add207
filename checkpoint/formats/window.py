"""Reading the headers that a format scatters between its payloads, in few and small requests."""

import io
from bisect import bisect, insort
from typing import Any

from tffs import errors
from tffs.checkpoint.formats.store import read_range
from tffs.registry import filesystem_for
from tffs.runtime.caching import cached_property
from tffs.vfs.files import RandomAccessFile

MAX_READ_SIZE = 64 << 20
"""Bounds a zip archive's list of members (about a million of them), and a tar member's header."""

_LOCAL_FETCH = 512
_REMOTE_FETCH = 4 << 10
_MAX_FETCH = 4 << 20
_MAX_NEAR = 128 << 10
_MAX_KEPT = 16 << 20


class Window(io.RawIOBase):
    """`size` bytes of a file from `start` on, by default all of it, behind a small cache.

    Fetches double in size while the headers lie close together, where a request for each would
    take longer than the payloads between them. It is also a stream, for the parsers of Python's
    standard library. Threads may share it only through the methods that take an offset.
    """

    def __init__(self, file: RandomAccessFile, start: int = 0, size: int | None = None) -> None:
        self.file = file
        self.start = start
        self.size = file.size - start if size is None else size
        self._position = 0
        self._blocks: list[tuple[int, bytes]] = []  # Sorted by their offsets.
        self._kept_size = 0
        self._fetch_size = 0
        self._fetched_to = -_MAX_FETCH

    def keep(self, offset: int, size: int) -> bytes:
        """Fetches just this range, and serves later reads within it from memory."""
        data = self._fetch(offset, size)
        self._kept_size += len(data)
        if self._kept_size > _MAX_KEPT:
            self._blocks, self._kept_size = [], len(data)
        insort(self._blocks, (offset, data))
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        """Returns up to `size` bytes; fewer only at the end."""
        stop, blocks = min(offset + size, self.size), self._blocks
        if number := bisect(blocks, (offset + 1,)):
            first, data = blocks[number - 1]
            if first <= offset and stop <= first + len(data):
                return data[offset - first : stop - first]
        if size > _MAX_NEAR or stop <= offset:
            return self._fetch(offset, size)
        first_size, near = self._fetch_limits
        is_near = -size <= offset - self._fetched_to <= near
        self._fetch_size = min(2 * self._fetch_size, _MAX_FETCH) if is_near else first_size
        data = self.keep(offset, max(size, self._fetch_size))
        self._fetched_to = offset + len(data)
        return data[:size]

    def read_exactly(self, offset: int, size: int) -> bytes:
        self.check_reaches(offset + size)
        return self.read_at(offset, size)

    def check_reaches(self, end: int) -> None:
        if end > self.size:
            raise ValueError(f"it needs {end:,} bytes, but has {self.size:,}")

    def read(self, size: int = -1) -> bytes:
        left = self.size - self._position
        size = left if size < 0 else min(size, left)
        if size > MAX_READ_SIZE:
            cause = f"its list of members exceeds the limit of {MAX_READ_SIZE >> 20} MiB"
            raise errors.ResourceExhaustedError(cause, self.file.url)
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer)[: max(0, self.size - self._position)]
        self.file.read_exactly(self.start + self._position, part)
        self._position += len(part)
        return len(part)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    @cached_property
    def _fetch_limits(self) -> tuple[int, int]:
        """The size of a lone fetch, and the longest gap across which fetches double."""
        capabilities = filesystem_for(self.file.url).capabilities
        first_size = _REMOTE_FETCH if capabilities.remote else _LOCAL_FETCH
        return first_size, min(capabilities.merge_gap, _MAX_NEAR)

    def _fetch(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        return bytes(read_range(self.file, self.start + offset, size)) if size > 0 else b""
