"""Streaming a large file to storage in parallel parts, within a fixed memory budget."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import IO, Self

from tffs import errors
from tffs.ops import Bytes, FileStatistics, Upload
from tffs.runtime import buffers, gil, memory, parallel, threads


class PartWriter:
    """Gathers bytes into an upload's parts, and sends each in the background once it is full.

    One thread at a time may use it. Leaving `with` commits, or aborts after an exception.
    """

    def __init__(self, upload: Upload, url: str, max_in_flight: int | None = None) -> None:
        self.url = url
        self.after_commit: list[Callable[[], object]] = []
        """Callbacks for the moment when the file has become visible."""
        self.version: str | None = None
        """That of the committed file, if the back end gave it."""
        self._upload = upload
        self._concurrency = min(upload.concurrency, max_in_flight or upload.concurrency)
        self._senders: parallel.Pipeline[memoryview] = parallel.Pipeline(self._concurrency)
        self._open = True
        self._number = 0  # Of the part being filled.
        self._offset = 0  # Of that part in the file.
        self._filled = 0
        self._buffer = buffers.take(upload.part_size(0), huge_pages=False)  # Most files are small.
        self._head_size = 0
        self._head_parts: list[memoryview] = []
        self._spool: IO[bytes] | None = None  # Later parts, if they cannot overtake the head.

    def tell(self) -> int:
        return self._offset + self._filled

    def reserve(self, size: int) -> memoryview:
        """Returns the next bytes of the file, from 1 to `size`, for the caller to fill at once."""
        if self._filled == len(self._buffer):
            self._start_next_part()
        space = self._buffer[self._filled : self._filled + size]
        self._filled += len(space)
        return space

    def write(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest.nbytes:
            rest = rest.cast("B")
            space = self.reserve(len(rest))
            space[:] = rest[: len(space)]
            rest = rest[len(space) :]

    def copy_from(self, path: str, statistics: FileStatistics, span: range) -> bool:
        """As `CopyingUpload.copy_from`. If it returns True, only `commit` or `abort` may follow."""
        copy = getattr(self._upload, "copy_from", None)
        if copy is None or self.tell() or not copy(path, statistics, span):
            return False
        self._offset = len(span)
        return True

    def skip_sync(self) -> None:
        """Lets `commit` return before the file is durable, where that is faster."""
        if skip := getattr(self._upload, "skip_sync", None):
            skip()

    def hold_head(self, size: int) -> None:
        """Skips the first `size` bytes of the file, for `fill_head`. Call it before any write.

        If the back end takes parts only in order, the rest waits in a temporary file meanwhile.
        """
        self._head_size = size
        while self.tell() < size:
            self.reserve(size - self.tell())

    def fill_head(self, head: Bytes) -> None:
        """Gives the bytes that `hold_head` skipped. Call it after the last write."""
        rest = memoryview(head).cast("B")
        assert len(rest) == self._head_size
        for part in (*self._head_parts, self._buffer):
            count = min(len(part), len(rest))
            part[:count], rest = rest[:count], rest[count:]

    def commit(self) -> None:
        """Makes the file durable and visible. A failure aborts it."""
        self._check_open()
        try:
            self._senders.expect_no_more()
            self._wait_until(self._concurrency - 1)
            self._send_held_parts()
            self._upload.write_part(self._number, self._offset, self._buffer[: self._filled], True)
            self._wait_until(0)
            self.version = self._upload.complete()
            self._open = False
            buffers.give_back(self._buffer)
        except Exception as error:
            raise errors.translate(error, self.url)
        finally:
            self.abort()
        for callback in self.after_commit:
            callback()

    def abort(self) -> None:
        """Discards the file unless it was committed. A failure to tidy up is not reported."""
        if self._senders.is_own_thread():  # The collector finalises a dropped file on any thread.
            threads.start(self.abort, "tffs-abort")
            return
        self._senders.close()
        self._offset, self._filled, self._buffer = self.tell(), 0, memoryview(b"")
        self._head_parts.clear()
        if self._spool:
            with contextlib.suppress(OSError):
                self._spool.close()
        if self._open:
            self._open = False
            with contextlib.suppress(Exception):
                self._upload.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()

    def _check_open(self) -> None:
        if not self._open:
            raise errors.FailedPreconditionError("the file is closed", self.url)

    def _start_next_part(self) -> None:
        self._check_open()
        try:
            size = self._upload.part_size(self._number + 1)
            self._hand_over_part(size)
            self._number += 1
            self._offset += self._filled
            self._filled = 0
            self._buffer = buffers.take(size)
        except BaseException as error:  # After Ctrl-C too, the buffer may be another file's by now.
            self.abort()
            raise errors.translate(error, self.url) if isinstance(error, Exception) else error

    def _hand_over_part(self, next_size: int) -> None:
        """Sends, holds or spools the full buffer."""
        if self._offset < self._head_size:
            self._head_parts.append(self._buffer)
        elif self._head_parts and self._upload.concurrency == 1:
            import tempfile

            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
            self._spool.write(self._buffer)
            buffers.give_back(self._buffer)
        else:
            limit = max(1, min(self._concurrency, memory.UPLOAD_BUDGET // next_size - 1))
            self._wait_until(limit - 1)
            self._senders.submit(partial(self._send, self._number, self._offset, self._buffer))
            gil.give_way()  # The storage may be idle until the sender runs.

    def _send_held_parts(self) -> None:
        offset = 0
        for number, part in enumerate(self._head_parts):
            offset += len(self._send(number, offset, part))
        if self._spool:
            self._spool.seek(0)
            for number in range(len(self._head_parts), self._number):
                part = buffers.take(self._upload.part_size(number))
                self._spool.readinto(part)  # type: ignore[attr-defined]
                offset += len(self._send(number, offset, part))
                buffers.give_back(part)

    def _send(self, number: int, offset: int, data: memoryview) -> memoryview:
        self._upload.write_part(number, offset, data, False)
        return data

    def _wait_until(self, in_flight: int) -> None:
        """Gives back the buffers of all the parts that have ended, or raises the failure of one."""
        while len(self._senders) > in_flight or self._senders.has_finished_task():
            buffers.give_back(self._senders.take_any())
