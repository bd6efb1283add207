"""Open local files: readers, writers, maps and uploads."""

import contextlib
import errno
import fcntl
import os
import stat

from tffs import errors
from tffs._loops import ffi, lib
from tffs.ops import Access, FileStatistics
from tffs.plugins.local import mounts, permissions

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_BULK_SIZE = 1 << 20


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
    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.status = os.fstat(self.descriptor)
        self.statistics = statistics_of(self.status)
        if self.statistics.is_directory:
            self.cleanup()
            raise errors.FailedPreconditionError("it is a directory")

    def read(self, offset: int, buffer: memoryview) -> int:
        # Network and FUSE mounts have no block device, and mapping their files can be slow.
        if len(buffer) >= _BULK_SIZE and os.major(self.status.st_dev):
            with ffi.from_buffer("uint8_t[]", buffer, require_writable=True) as target:
                count: int = lib.read_in_huge_pages(self.descriptor, target, len(target), offset)
            if count >= 0:  # Otherwise the plain read raises the error.
                return count
        return os.preadv(self.descriptor, (buffer,), offset)

    def map(self) -> memoryview:
        from tffs.runtime.mapping import map_privately  # It imports ctypes.

        return map_privately(self.descriptor, self.statistics.length)

    def cleanup(self) -> None:
        os.close(self.descriptor)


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
    mount, gets plain writes, in order, and no sync before the end.
    """

    _descriptor = -1

    def __init__(self, path: str, exclusive: bool, access: Access | None) -> None:
        self._path = path
        self._is_new = self._syncs = exclusive
        self.concurrency = 16 if exclusive and not mount_to_write(path).is_bucket else 1
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL if exclusive else os.O_WRONLY
        self._descriptor = os.open(path, flags, 0o600 if access else 0o666)
        if exclusive and access:
            permissions.apply(self._descriptor, access)
        if self.concurrency > 1:
            with contextlib.suppress(OSError):  # Not every filesystem takes O_DIRECT.
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _O_DIRECT)

    def skip_sync(self) -> None:
        self._syncs = False

    def part_size(self, number: int) -> int:
        return 4 << 20 if number else 256 << 10

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if self.concurrency == 1:
            _write_all(self._descriptor, data)
            return
        while data:
            try:
                count = os.pwrite(self._descriptor, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # O_DIRECT takes whole blocks only.
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
                count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count
        if self._syncs and number % 8 == 7 and not last:
            sync_descriptor(self._descriptor)  # The disk flushes while the caller still produces.

    def complete(self) -> None:
        if self._syncs:
            sync_descriptor(self._descriptor)
        self._close()

    def abort(self) -> None:
        try:
            self._close()
        finally:
            if self._is_new:
                os.unlink(self._path)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = _close
