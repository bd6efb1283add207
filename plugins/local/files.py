"""Open local files: readers, writers, maps and uploads."""

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import threading
import time
from collections.abc import Sequence

from tffs import errors
from tffs._loops import ffi, lib
from tffs.ops import Access, FileStatistics, Span
from tffs.plugins.local import mounts, permissions
from tffs.runtime import gil

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_RESERVED_AHEAD = 256 << 20
_IN_FLIGHT_SIZE = 64 << 20
_PART_SIZE = 4 << 20
_FIRST_PART_SIZES = 256 << 10, _PART_SIZE  # The disk is idle until the first parts are full.
_LARGE_SIZE, _LARGE_PART_SIZE = 128 << 20, 16 << 20  # Each part may wait twice for the GIL.


def sync_descriptor(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def statistics_of(status: os.stat_result) -> FileStatistics:
    return FileStatistics(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))


def mount_to_write(path: str) -> mounts.Mount:
    if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe.
        return mounts.Mount()
    return mounts.mount_of(os.path.dirname(path))


class Reader:
    descriptor = -1

    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.status = os.fstat(self.descriptor)
        self.statistics = statistics_of(self.status)
        if self.statistics.is_directory:
            self.cleanup()
            raise errors.FailedPreconditionError("it is a directory")

    def read(self, offset: int, buffer: memoryview) -> int:
        if len(buffer) >= lib.BULK_SIZE and (count := self.read_spans([(offset, buffer)])):
            return count
        return os.preadv(self.descriptor, (buffer,), offset)  # This raises any error.

    def read_spans(self, spans: Sequence[Span]) -> int:
        # Network and FUSE mounts have no block device, and mapping their files can be slow.
        in_huge_pages = os.major(self.status.st_dev) > 0
        lent = [(at, len(data), ffi.from_buffer(data, require_writable=True)) for at, data in spans]
        finished = ffi.new("double*")
        count: int = lib.read_spans(self.descriptor, lent, len(lent), in_huge_pages, finished)
        gil.note_wait(time.clock_gettime(time.CLOCK_MONOTONIC) - finished[0])
        return count

    def map(self) -> memoryview:
        from tffs.runtime.mapping import map_privately  # It imports ctypes.

        return map_privately(self.descriptor, self.statistics.length)

    def cleanup(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = cleanup  # Ctrl-C can come before the reader has an owner.


class Writer:
    def __init__(self, path: str, mode: str) -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115 - closed by close or cleanup

    def append(self, data: memoryview) -> None:
        _write_all(self._file.fileno(), data)

    def tell(self) -> int:
        return self._file.tell()

    def sync(self) -> None:
        sync_descriptor(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    cleanup = close


class Region:
    def __init__(self, path: str) -> None:
        reader = Reader(path)
        try:
            self._memory = reader.map()
        finally:
            reader.cleanup()

    def data(self) -> memoryview:
        return self._memory

    def length(self) -> int:
        return len(self._memory)


class Upload:
    """Positional writes that go around the page cache, which saves a copy and most of the sync.

    The file is new if `exclusive`, and is otherwise a device or a pipe. That, or a file on a bucket
    mount, gets plain writes, in order, and no sync before the end. A file of one part, or one that
    need not be durable, is faster through the page cache.
    """

    _descriptor = -1

    def __init__(self, path: str, size: int | None, exclusive: bool, access: Access | None) -> None:
        self._path = path
        self._is_new = self._syncs = exclusive
        self._expected_size = size or 0
        self._part_size = _LARGE_PART_SIZE if self._expected_size >= _LARGE_SIZE else _PART_SIZE
        is_parallel = exclusive and not mount_to_write(path).is_bucket
        self.concurrency = _IN_FLIGHT_SIZE // self._part_size if is_parallel else 1
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL if exclusive else os.O_WRONLY
        self._descriptor = os.open(path, flags, 0o600 if access else 0o666)
        if exclusive and access:
            permissions.apply(self._descriptor, access)
        self._may_go_direct, self._is_direct = bool(_O_DIRECT), False
        self._reserved = self._size = 0
        self._preparing = threading.Lock()

    def skip_sync(self) -> None:
        self._syncs = self._may_go_direct = False

    def part_size(self, number: int) -> int:
        return _FIRST_PART_SIZES[number] if number < len(_FIRST_PART_SIZES) else self._part_size

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if self.concurrency == 1:
            _write_all(self._descriptor, data)
            return
        if not last:
            self._prepare(offset + len(data))
        else:
            self._size = offset + len(data)
            if self._is_direct and (tail := len(data) % mmap.PAGESIZE):
                self._write_at(offset, data[:-tail])
                self._set_direct(False)  # O_DIRECT takes whole blocks only.
                offset, data = self._size - tail, data[-tail:]
        self._write_at(offset, data)
        if self._syncs and number % 4 == 3 and not (last or self._is_direct):
            sync_descriptor(self._descriptor)  # The disk flushes while the caller still produces.

    def complete(self) -> None:
        if self._reserved > self._size:
            os.ftruncate(self._descriptor, self._size)
        if self._syncs:
            sync_descriptor(self._descriptor)
        self._close()

    def abort(self) -> None:
        try:
            self._close()
        finally:
            if self._is_new:
                os.unlink(self._path)

    def _prepare(self, stop: int) -> None:
        """Starts direct I/O, and allocates ahead: writes that extend a file run one at a time.

        Allocating waits for the writes in flight, so it precedes the first.
        """
        with self._preparing:
            if self._may_go_direct:
                self._may_go_direct = False
                with contextlib.suppress(OSError):  # Not every filesystem takes O_DIRECT.
                    self._set_direct(True)
            if self._is_direct and self._reserved < stop < self._expected_size:
                self._reserved = min(stop + _RESERVED_AHEAD, self._expected_size)
                lib.reserve_blocks(self._descriptor, self._reserved)

    def _set_direct(self, is_direct: bool) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _O_DIRECT if is_direct else 0)
        self._is_direct = is_direct

    def _write_at(self, offset: int, data: memoryview) -> None:
        while data:
            try:
                count = os.pwrite(self._descriptor, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._set_direct(False)  # The range is not aligned as this filesystem needs.
                count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = _close
