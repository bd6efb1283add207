"""`tffs.open`: Python's `io` objects over any filesystem."""

import contextlib
import io
import logging
import opcode
import operator
import re
import sys
import traceback
import warnings
import weakref
from typing import IO, TYPE_CHECKING, Any, TypeVar

from tffs import errors, uri
from tffs.registry import filesystem_for
from tffs.vfs import transfer
from tffs.vfs.files import Handle, RandomAccessFile, WritableFile
from tffs.vfs.filesystem import Filesystem
from tffs.vfs.parts import PartWriter

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

BUFFER_SIZE = 64 << 10

_log = logging.getLogger("tffs")
_T = TypeVar("_T")
_MODE = re.compile(r"[rwax][bt]?\+?")  # Once its letters are in this order.
_UPLOAD: dict[str, Any] = {
    "append": PartWriter.write,
    "close": PartWriter.commit,
    "cleanup": PartWriter.abort,
}


def open(
    url: uri.PathLike,
    mode: str = "r",
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]:
    """Like the built-in `open`, for any URL. Text is UTF-8 unless `encoding` says otherwise.

    Where files appear whole, as on object stores, only `close` publishes: after an exception in
    `with`, or if the file is dropped, the old content stays.
    """
    _check_mode(mode, text_options=(encoding, errors, newline))
    if "b" in mode:
        return open_binary(named_url(url), mode.replace("b", ""))  # type: ignore[no-any-return]
    text_options = encoding or "utf-8", errors, newline
    io.TextIOWrapper(io.BytesIO(), *text_options)  # Fail before truncating.
    binary = open_binary(named_url(url), mode.replace("t", ""))
    text: io.TextIOWrapper
    if isinstance(binary, _Writer):
        text = finish_in_time(_TextWriter(binary, *text_options), binary)
    else:
        text = io.TextIOWrapper(binary, *text_options)
    text.mode = mode  # type: ignore[misc]
    return text


def named_url(path: uri.PathLike) -> str:
    """To the filesystems an empty path is the working directory; from a user it is a mistake."""
    url = uri.as_url(path)
    if not url:
        raise errors.NotFoundError("the path is empty")
    return url


def open_binary(url: str, mode: str, fs: Filesystem | None = None, is_wrapped: bool = False) -> Any:
    """A buffered stream, for a mode without `b`. With `is_wrapped`, a library will close it."""
    fs = fs or filesystem_for(url)
    if fs.supports("open_raw"):
        kind: Any = io.BufferedReader if mode == "r" else io.BufferedWriter
        return (io.BufferedRandom if "+" in mode else kind)(fs.open_raw(url, mode), BUFFER_SIZE)
    if mode == "r":
        return io.BufferedReader(_RawReader(fs, fs.new_random_access_file(url)), BUFFER_SIZE)
    if "+" in mode:
        raise errors.UnimplementedError(f"{fs.scheme}:// files cannot be updated in place", url)
    raw = _RawWriter(fs, _open_writable(fs, url, mode), mode)
    writer = _WrappedWriter if is_wrapped and raw.appears_whole else _Writer
    return finish_in_time(writer(raw, BUFFER_SIZE), raw)


def finish_in_time(outer: _T, inner: object) -> _T:
    """Makes sure that `outer` is finalised before `inner`, in a reference cycle and at exit."""
    weakref.finalize(outer, _finish, weakref.ref(outer), inner)
    return outer


def _finish(reference: "weakref.ref[Any]", _inner: object) -> None:
    if (outer := reference()) is not None:
        outer.__del__()


def _check_mode(mode: str, text_options: tuple[str | None, ...]) -> None:
    if not _MODE.fullmatch("".join(sorted(mode, key="rwaxbt+".find))):
        raise errors.InvalidArgumentError(
            f"invalid mode {mode!r}: use r, w, a or x, and optionally + and one of b and t"
        )
    if "b" in mode and any(option is not None for option in text_options):
        raise errors.InvalidArgumentError("a binary mode takes no encoding, errors or newline")


class _RawReader(io.RawIOBase):
    mode = "rb"

    def __init__(self, fs: Filesystem, file: RandomAccessFile) -> None:
        self.name = uri.redact(file.url)
        self._fs = fs
        self._may_be_longer = transfer.may_exceed_size(fs)
        self._position = 0
        self._file = file
        self._size = file.size  # Opening may be lazy; this reports a missing file now.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._may_be_longer and self._file.read(self._size, 1):
            self._size = max(self._size, self._fs.stat(self._file.url).length)
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if whence not in starts:
            raise errors.InvalidArgumentError(f"whence is {whence}, not 0, 1 or 2", self.name)
        position = starts[whence] + operator.index(offset)
        if position < 0:  # An OSError, as on a disk: zipfile relies on that for short files.
            raise errors.FailedPreconditionError("cannot seek before the start", self.name)
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        count = min(len(view), self._size - self._position)
        if count > self._fs.capabilities.request_size:
            self._file.read_in_parallel(self._position, view[:count])
        else:
            count = self._file.read_into(self._position, view)
        self._position += count
        if count:
            self._size = max(self._size, self._position)
        return count

    def readall(self) -> bytes:
        # BytesIO lends its bytes for filling and then hands them over without a copy.
        known = io.BytesIO(bytes(max(0, self._size - self._position)))
        with known.getbuffer() as view:
            count = self.readinto(view) if view else 0
        known.truncate(count)
        return known.getvalue() + (super().readall() if self._may_be_longer else b"")

    def close(self) -> None:
        super().close()
        self._file.close()


class _RawWriter(io.RawIOBase):
    """Once `is_abandoned`, it never calls the plugin's `flush` or `close`, which may publish."""

    def __init__(self, fs: Filesystem, file: WritableFile, mode: str) -> None:
        self.name = uri.redact(file.url)
        self.mode = mode + "b"
        self.appears_whole = fs.capabilities.atomic_write or mode == "x"
        self.is_abandoned = True  # Until nothing more can fail here.
        self._file = file
        self._position = _end_of(fs, file) if mode == "a" else 0
        self.is_abandoned = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data)
        if not (self.is_abandoned and self.appears_whole):
            self._file.append(view)
        self._position += view.nbytes
        return view.nbytes

    def flush_to_storage(self) -> None:
        if not self.is_abandoned:
            self._file.flush()

    def close(self) -> None:
        super().close()
        (self._file.abandon if self.is_abandoned else self._file.close)()


def _open_writable(fs: Filesystem, url: str, mode: str) -> WritableFile:
    if mode != "x":
        return fs.new_appendable_file(url) if mode == "a" else fs.new_writable_file(url)
    if fs.exists(url):  # The upload itself may not notice until it is complete.
        raise errors.AlreadyExistsError("the file exists", url)
    return WritableFile(Handle(url, _UPLOAD, fs.new_upload(url, exclusive=True), fs))


def _end_of(fs: Filesystem, file: WritableFile) -> int:
    with contextlib.suppress(errors.UnimplementedError):
        return file.tell()
    return fs.get_file_size(file.url) if fs.exists(file.url) else 0


class _PublishedByClose:
    """What both writers do on the ways out that bypass a plain `close`."""

    closed: Any
    close: Any

    @property
    def _raw_writer(self) -> _RawWriter:
        raw: _RawWriter = getattr(self, "buffer", self).raw  # type: ignore[union-attr]
        return raw

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self._raw_writer.is_abandoned = True
        self.close()

    def __del__(self) -> None:
        try:
            if self.closed:
                return
        except ValueError:  # Detached.
            return
        raw = self._raw_writer
        raw.is_abandoned = dropped = raw.is_abandoned or raw.appears_whole
        self.close()
        if dropped:
            message = f"{raw.name} was never closed, so nothing was written to it; use `with`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Writer(_PublishedByClose, io.BufferedWriter):
    def flush(self) -> None:
        super().flush()
        self._raw_writer.flush_to_storage()


class _WrappedWriter(_Writer):
    """Discards the file if it is closed by a `with` block that an exception is leaving.

    The wrappers of fsspec, pandas and `io` call `close` from their `__exit__` and pass on no
    exception, so only the stack shows that the file is incomplete.
    """

    def __init__(self, raw: _RawWriter, buffer_size: int) -> None:
        super().__init__(raw, buffer_size)
        self._failing_at_open = _failing_blocks()  # An `__exit__` may write a file of its own.

    def close(self) -> None:
        raw = self._raw_writer
        if not (self.closed or raw.is_abandoned) and _failing_blocks() > self._failing_at_open:
            raw.is_abandoned = True
            _log.warning("Discarded %s, since an exception interrupted its writing", raw.name)
        super().close()


def _failing_blocks() -> int:
    """Counts this thread's `with` statements that are calling `__exit__` with an exception."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    running = [opcode.opname[frame.f_code.co_code[frame.f_lasti]] for frame in frames]
    return running.count("WITH_EXCEPT_START")


class _TextWriter(_PublishedByClose, io.TextIOWrapper):
    def __init__(self, binary: Any, *options: Any) -> None:
        # Only over a seekable stream does the base class offer `tell`, and put a byte order mark
        # at the start of the file and nowhere else. It asks once.
        binary.seekable = lambda: True
        super().__init__(binary, *options)
        del binary.seekable
