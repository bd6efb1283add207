"""Uploads for a back end that has only writable files."""

from tffs.vfs.dispatch import Dispatcher

_PART_SIZE = 8 << 20


class _InOrder:
    concurrency = 1

    def part_size(self, number: int) -> int:
        return _PART_SIZE


class AppendingUpload(_InOrder):
    """Writes straight to a file that is new, or that appears whole when it is closed."""

    def __init__(self, fs: Dispatcher, url: str) -> None:
        self._fs = fs
        self._file = fs.new_writable_file(url)

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if data:
            self._file.append(data)

    def complete(self) -> None:
        self._file.sync()
        self._file.close()

    def abort(self) -> None:
        self._file.abandon()
        if not self._fs.capabilities.atomic_write:
            self._fs.delete_file(self._file.url)


class SpoolingUpload(_InOrder):
    """Replaces a file where nothing is atomic: it is truncated only once every byte is at hand."""

    def __init__(self, fs: Dispatcher, url: str) -> None:
        import tempfile

        self._fs = fs
        self._url = url
        self._spool = tempfile.SpooledTemporaryFile(_PART_SIZE)  # noqa: SIM115

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        self._spool.write(data)

    def complete(self) -> None:
        self._spool.seek(0)
        with self._spool, self._fs.new_writable_file(self._url) as file:
            while data := self._spool.read(_PART_SIZE):
                file.append(data)
            file.sync()

    def abort(self) -> None:
        self._spool.close()
