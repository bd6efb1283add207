"""`GFile`, with the methods and the lazy opening of TensorFlow's."""

import codecs
import io
from typing import Any, Self

from tffs import errors, uri
from tffs.registry import filesystem_for
from tffs.streams import finish_in_time, named_url, open_binary
from tffs.vfs.dispatch import naming

_MODES = frozenset(("r", "w", "a", "r+", "w+", "a+"))
_LARGE_READ = 16 << 20


class GFile:
    """A file that opens on first use. Text is UTF-8, and positions and counts are in bytes.

    With `+`, writes go to the end and reads have their own position, which starts at 0.
    """

    def __init__(self, name: uri.PathLike, mode: str = "r") -> None:
        self._reader: Any = None
        self._writer: Any = None
        self._sought = False
        self.closed = False
        self.name = name
        self.mode = mode
        self._url = named_url(name)
        self._binary = "b" in mode
        self._access = mode.replace("b", "")
        if self._access not in _MODES:
            raise errors.InvalidArgumentError(
                f"the mode is {mode!r}, not r, w, a, r+, w+ or a+ with an optional b", self._url
            )

    def read(self, n: int | None = -1) -> Any:
        """Up to `n` bytes, or all the rest. Text runs on to the end of a character."""
        data = self._read_bytes(-1 if n is None else n)
        if self._binary:
            return data
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            if error.end < len(data):
                raise
        decoder = codecs.getincrementaldecoder("utf-8")()
        text = decoder.decode(data)
        while decoder.getstate()[0]:
            byte = self._read_bytes(1)
            text += decoder.decode(byte, final=not byte)
        return text

    def readline(self) -> Any:
        """The next line with its ending, which in text is `\\n` for `\\r\\n` too."""
        try:
            line = self._open_reader().readline()
        except OSError as error:
            raise errors.translate(error, self._url)
        return line if self._binary else line.decode().replace("\r\n", "\n")

    def readlines(self) -> list[Any]:
        """Returns the remaining lines, each with its ending."""
        if self._binary:
            return io.BytesIO(self.read()).readlines()
        return io.StringIO(self.read().replace("\r\n", "\n"), newline="\n").readlines()

    def write(self, file_content: str | bytes | bytearray | memoryview) -> None:
        """Takes text or bytes in any mode."""
        data = file_content.encode() if isinstance(file_content, str) else file_content
        memoryview(data)  # Refuse a wrong type before truncating.
        try:
            self._open_writer().write(data)
            if self._reader is not None:
                self._writer.flush()
        except OSError as error:
            raise errors.translate(error, self._url)

    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> None:
        """Moves the read position. `position` is TensorFlow's older name for `offset`."""
        if (offset is None) == (position is None):
            raise TypeError("seek() takes exactly one of offset and position")
        if whence not in (0, 1, 2):
            raise errors.InvalidArgumentError(f"whence is {whence}, not 0, 1 or 2", self._url)
        reader = self._open_reader()
        size = self._length(reader)
        target = (0, reader.tell(), size)[whence] + (offset or position or 0)
        if target < 0:
            raise errors.InvalidArgumentError("cannot seek before the start", self._url)
        reader.seek(min(target, size))
        self._sought = self._access == "w+"
        if target > size:
            raise errors.OutOfRangeError(f"cannot seek to {target} in {size} bytes", self._url)

    def tell(self) -> int:
        """The read position, or in a file that is only written, its length."""
        if self._access in ("w", "a"):
            return int(self._open_writer().tell())
        return int(self._open_reader().tell()) if self._reader or self._access[0] == "r" else 0

    def size(self) -> int:
        """Returns the file's length in bytes, with what has been written so far."""
        if self._writer is not None:
            return int(self._writer.tell())
        return filesystem_for(self._url).stat(self._url).length

    def seekable(self) -> bool:
        """Returns True, as TensorFlow's does."""
        return True

    def flush(self) -> None:
        """Hands buffered bytes to the back end. An object store shows nothing until `close`."""
        if self._writer is not None:
            with naming(self._url):
                self._writer.flush()

    def close(self) -> None:
        """Publishes what was written, even if that is nothing."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """After an exception, a back end whose files appear whole keeps the old content."""
        try:
            if self._access[0] != "r" and not (self._writer or self.closed or kind):
                self._open_writer()
            if self._reader is not None:
                self._reader.close()
            if self._writer is not None:
                self._writer.__exit__(kind, None, None)
        except OSError as error:
            raise errors.translate(error, self._url)
        finally:
            self._reader = self._writer = None
            self.closed = True

    def __del__(self) -> None:
        """As in TensorFlow, `GFile(name, "w").write(data)` needs no `close`."""
        if self._reader is not None or self._writer is not None:
            self.__exit__(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def __repr__(self) -> str:
        return f"GFile({uri.redact(self._url)!r}, {self.mode!r})"

    def _read_bytes(self, n: int) -> bytes:
        reader = self._open_reader()
        try:
            if n > _LARGE_READ:  # The reader allocates all that it is asked for.
                n = min(n, max(self._length(reader) - reader.tell(), _LARGE_READ))
            return bytes(reader.read(n))
        except (OSError, ValueError) as error:
            raise errors.translate(error, self._url)

    def _open_reader(self) -> Any:
        if self._reader is not None:
            return self._reader
        if self._access in ("w", "a"):
            raise errors.PermissionDeniedError("the file is not open for reading", self._url)
        if self._access in ("w+", "a+") and not self.closed:
            if filesystem_for(self._url).capabilities.atomic_write:
                raise errors.UnimplementedError(
                    "this file cannot be read until it is closed; open it again with 'r'", self._url
                )
            self._open_writer().flush()
        self._reader = open_binary(self._url, "r")
        return self._reader

    def _open_writer(self) -> Any:
        if self._access == "r":
            raise errors.PermissionDeniedError("the file is not open for writing", self._url)
        if self.closed:
            raise errors.FailedPreconditionError("the file is closed", self._url)
        if self._access == "r+" or (self._sought and self._reader.tell() != self._writer.tell()):
            raise errors.UnimplementedError(
                "GFile cannot write in place; use the mode 'w' or 'a', or tffs.open", self._url
            )
        self._sought = False
        if self._writer is None:
            self._writer = open_binary(self._url, self._access[0])
            if type(self._writer) is not io.BufferedWriter:  # That one flushes when it is dropped.
                finish_in_time(self, self._writer)
        return self._writer

    def _length(self, reader: Any) -> int:
        """Asks beneath the buffer, which a seek to the end would empty."""
        with naming(self._url):
            position = reader.raw.tell()
            length: int = reader.raw.seek(0, io.SEEK_END)
            reader.raw.seek(position)
        return length
