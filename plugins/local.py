"""Local paths and `file://`."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import stat
from collections.abc import Iterator

from tffs import errors, uri
from tffs.ops import FileStatistics, Plugin

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _statistics(status: os.stat_result) -> FileStatistics:
    return FileStatistics(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))


class _Reader:
    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.statistics = _statistics(os.fstat(self.descriptor))
        if self.statistics.is_directory:
            self.cleanup()
            raise errors.FailedPreconditionError("it is a directory")

    def read(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self.descriptor, (buffer,), offset)

    def cleanup(self) -> None:
        os.close(self.descriptor)


class _Writer:
    def __init__(self, path: str, mode: str) -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115 - closed by close or cleanup

    def append(self, data: memoryview) -> None:
        while data:
            data = data[self._file.write(data) :]

    def tell(self) -> int:
        return self._file.tell()

    def sync(self) -> None:
        _sync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    cleanup = close


class _Region:
    def __init__(self, path: str) -> None:
        reader = _Reader(path)
        try:
            self._memory = mmap.mmap(reader.descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            reader.cleanup()

    def data(self) -> memoryview:
        return memoryview(self._memory)

    def length(self) -> int:
        return len(self._memory)


class _Upload:
    """Positional writes that go around the page cache, which saves a copy and most of the sync."""

    concurrency = 3

    def __init__(self, path: str, exclusive: bool) -> None:
        self._path = path
        self._file = open(path, "xb" if exclusive else "wb", buffering=0)  # noqa: SIM115
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        with contextlib.suppress(OSError):  # Not every filesystem takes O_DIRECT.
            fcntl.fcntl(self._file, fcntl.F_SETFL, _O_DIRECT)

    def part_size(self, number: int) -> int:
        return 4 << 20 if number else 256 << 10

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        while data:
            try:
                count = os.pwrite(self._file.fileno(), data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                fcntl.fcntl(self._file, fcntl.F_SETFL, 0)  # O_DIRECT takes whole blocks only.
                count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[count:], offset + count

    def complete(self) -> None:
        if self._is_regular:
            _sync(self._file.fileno())
        self._file.close()

    def abort(self) -> None:
        try:
            if self._is_regular:
                os.unlink(self._path)
        finally:
            self._file.close()


class LocalFilesystem:
    """`locking=False` is for filesystems without `flock`, where saves must then not race."""

    def __init__(self, locking: bool = True) -> None:
        self._locking = locking

    def translate_name(self, url: str) -> str:
        """Leaves `..` to the kernel, because it may follow a symbolic link."""
        scheme, host, path = uri.parse(url)
        if not scheme:
            return url or "."
        return (path if host == "localhost" else host + path) or "/"

    def new_random_access_file(self, path: str) -> _Reader:
        return _Reader(path)

    def new_writable_file(self, path: str) -> _Writer:
        return _Writer(path, "wb")

    def new_appendable_file(self, path: str) -> _Writer:
        return _Writer(path, "ab")

    def new_read_only_memory_region_from_file(self, path: str) -> _Region:
        return _Region(path)

    def create_dir(self, path: str) -> None:
        os.mkdir(path)

    def delete_file(self, path: str) -> None:
        os.unlink(path)

    def delete_dir(self, path: str) -> None:
        os.rmdir(path)

    def delete_recursively(self, path: str) -> None:
        """Removes symbolic links, never what they point to."""
        path = path.rstrip("/") or path
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):
            shutil.rmtree(path)  # Fails on the first thing that could not be deleted.

    def rename_file(self, source: str, target: str) -> None:
        os.replace(source, target)

    def copy_file(self, source: str, target: str) -> None:
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(source, target)

    def stat(self, path: str) -> FileStatistics:
        return _statistics(os.stat(path))

    def path_exists(self, path: str) -> None:
        os.stat(path)

    def get_children(self, path: str) -> list[str]:
        return os.listdir(path)

    def stat_open_file(self, file: _Reader) -> FileStatistics:
        return file.statistics

    def scan_dir(self, path: str, name_prefix: str) -> dict[str, bool]:
        with os.scandir(path) as entries:
            return {e.name: e.is_dir() for e in entries if e.name.startswith(name_prefix)}

    def new_upload(self, path: str, size: int | None, exclusive: bool) -> _Upload:
        return _Upload(path, exclusive)

    @contextlib.contextmanager
    def lock_dir(self, path: str) -> Iterator[None]:
        if not self._locking:
            yield
            return
        with _opened(path) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                raise errors.UnimplementedError(
                    f"cannot lock the directory ({error.strerror}); if only one process saves to "
                    "a prefix at a time, call tffs.configure('file', locking=False)"
                ) from error
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.

    def link_file(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            shutil.copyfile(source, target)
            with _opened(target) as descriptor:
                _sync(descriptor)

    def sync_dir(self, path: str) -> None:
        with _opened(path) as descriptor:
            try:
                _sync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # It has nothing to sync.
                    raise


plugin = Plugin.from_classes(LocalFilesystem, _Reader, _Writer, _Region, atomic_rename=True)
