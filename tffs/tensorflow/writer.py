"""A writable file that behaves as TensorFlow's callers expect."""

import os

from tffs import errors
from tffs.files import WritableFile
from tffs.filesystem import Filesystem


class Writer:
    """TensorFlow expects a flush to make bytes visible: that is how TensorBoard follows a run.

    Where only closing publishes, a flush therefore closes, and the next append reopens the file.
    After a failure the file has a gap, so it is abandoned and never published.
    """

    def __init__(self, fs: Filesystem, url: str, *, append: bool) -> None:
        self.url = url
        self._pid = os.getpid()
        self._fs = fs
        self._file = fs.new_appendable_file(url) if append else fs.new_writable_file(url)
        self._flush_closes = fs.capabilities.atomic_write and fs.supports("new_appendable_file")
        self._position = None if append else 0
        self._closed = False
        self._failure: errors.TffsError | None = None

    @property
    def needs_close(self) -> bool:
        """A forked child leaves its parent's files alone."""
        return not self._closed and not self._failure and self._pid == os.getpid()

    def append(self, data: memoryview) -> None:
        if self._closed:
            raise errors.FailedPreconditionError("the file is closed", self.url)
        with self:
            self._open_file().append(data)
        if self._position is not None:
            self._position += len(data)

    def tell(self) -> int:
        if self._position is None:
            self._position = self._open_file().tell()
        return self._position

    def flush(self, *, durable: bool) -> None:
        with self:
            if self._file.closed:
                return
            if durable:
                self._file.sync()
            else:
                self._file.flush()
            if self._flush_closes:
                self._file.close()

    def close(self) -> None:
        with self:
            self._closed = True
            self._file.close()

    def _open_file(self) -> WritableFile:
        if self._file.closed:
            self._file = self._fs.new_appendable_file(self.url)
        return self._file

    def __enter__(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if not isinstance(error, errors.TffsError):
            error = errors.CancelledError("it was interrupted")
        self._failure = type(error)(f"an earlier write failed: {error.cause}", self.url)
        self._file.abandon()
