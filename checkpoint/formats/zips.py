"""The members of a zip archive: where their bytes lie, and inflating those that are compressed."""

import contextlib
import struct
import tempfile
import zlib
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import planner
from tffs.checkpoint.formats.crc import ZIP_CRC32
from tffs.checkpoint.formats.fetching import gather_from
from tffs.checkpoint.formats.store import NO_CHECKSUM, ReadRange, read_range
from tffs.checkpoint.formats.table import damaged
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.formats.zip_entries import MAX_END_SIZE, Entry, read_entries
from tffs.checkpoint.tensors.dtypes import Array
from tffs.ops import Bytes
from tffs.registry import filesystem_for
from tffs.vfs.files import RandomAccessFile

MAX_DEFLATE_RATIO = 1032
"""The most that deflate can achieve. Methods that expand further are not read."""

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Ends in the sizes of the name and the extras after it.
_MAX_IN_MEMORY = 4 << 20
_KEPT_MEMBERS = 2  # A streaming tool starts on one tensor before it has finished another.
_PEEK_SIZE = 512
_STEP = 4 << 20
_ENCRYPTED = 1  # A flag.
_STORED, _DEFLATED = 0, 8


class Member(NamedTuple):
    name: str
    offset: int
    stored_size: int
    size: int
    checksum: int
    is_compressed: bool
    peeked: bytes
    """The first stored bytes, which came with the member's header."""

    def reader(self, file: RandomAccessFile) -> ReadRange:
        """Returns a callback that reads stored bytes, from memory where it can."""

        def read(at: int, size: int) -> memoryview:
            if at + size <= len(self.peeked):
                return memoryview(self.peeked)[at : at + size]
            return read_range(file, self.offset + at, size)

        return read

    def head(self, file: RandomAccessFile, size: int) -> bytes:
        """Returns up to `size` bytes from the start of the content, unverified."""
        head = b""
        for part in self.parts(self.reader(file), max(len(self.peeked), 64)):
            head += part
            if len(head) >= size:
                break
        return head[:size]

    def parts(self, read: ReadRange, step: int = _STEP) -> Iterator[bytes | memoryview]:
        """Yields the content in steps. It is verified once the iterator is exhausted."""
        steps = range(0, self.stored_size, step)
        stored = (read(at, min(step, self.stored_size - at)) for at in steps)
        running = size = 0
        for part in _inflate(stored, step) if self.is_compressed else stored:
            running, size = ZIP_CRC32.update(part, running), size + len(part)
            if size > self.size:
                break
            yield part
        if size != self.size or self.checksum not in (running, NO_CHECKSUM):
            raise damaged("checksum mismatch in its archive member")


@contextlib.contextmanager
def spooled(parts: Iterable[Bytes]) -> Iterator[IO[bytes]]:
    """Gives a temporary file with this content. It has no name, so a kill leaves nothing behind."""
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(parts)
            file.flush()
            yield file
    except errors.TffsError:
        raise
    except OSError as error:
        failure = errors.translate(error, tempfile.gettempdir())
        failure.cause += "; an archive is unpacked here, and TMPDIR can name another folder"
        raise failure from error


class Unpacker:
    """Gives the verified content of members.

    Compressed bytes cannot be entered midway, so a large member goes into a temporary file, which
    is kept for the next partial read.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], Array] = {}

    def content(self, member: Member, read: ReadRange, url: str = "") -> Array:
        """`url` tells the archives apart, if there are several."""
        if member.size <= _MAX_IN_MEMORY:
            return np.frombuffer(b"".join(member.parts(read)), np.uint8)
        content = self._kept.get((url, member.offset))
        if content is None:
            with spooled(member.parts(read)) as file:
                content = self._kept[url, member.offset] = np.asarray(np.memmap(file, mode="r"))
            for oldest in list(self._kept)[:-_KEPT_MEMBERS]:
                self._kept.pop(oldest, None)
        return content

    def clear(self) -> None:
        self._kept.clear()


class Directory:
    """The list of members that ends an archive. `tail_size` bytes of the end come in one read."""

    def __init__(self, window: Window, tail_size: int = MAX_END_SIZE) -> None:
        self._window = window
        self.file = window.file
        entries = read_entries(window, tail_size)
        self.entries = {entry.name: entry for entry in entries}
        """By name, in the order of the file."""
        if len(self.entries) < len(entries):
            raise ValueError("its members overlap, or share a name")

    def members(self, names: Container[str] | None = None) -> list[Member]:
        """Returns all members, or those named. They lie within the archive and share no bytes."""
        entries = [e for name, e in self.entries.items() if names is None or name in names]
        start, size = self._window.start, self._window.size
        if size < self.file.size:  # One of many archives in a file, whose start is at hand.
            headers = [self._window.read_at(e.header_offset, _peek_size(e)) for e in entries]
        else:
            headers = _read_headers(self.file, entries)
        members, end = [], start
        for entry, header in zip(entries, headers, strict=True):
            if start + entry.header_offset < end:
                raise ValueError("its members overlap")
            members.append(member := _member(entry, header, start))
            end = member.offset + member.stored_size
        if end > start + size:
            raise ValueError("it is cut short")
        return members


def _peek_size(entry: Entry) -> int:
    return _PEEK_SIZE + len(entry.stored_name)


def _read_headers(file: RandomAccessFile, entries: list[Entry]) -> list[bytes]:
    """Returns each member's own header, with the bytes that follow it."""
    fs = filesystem_for(file.url)
    starts = np.array([entry.header_offset for entry in entries], np.int64)
    sizes = np.minimum(np.array(list(map(_peek_size, entries)), np.int64), file.size - starts)
    # Listing should not fetch the payloads between headers, as a read would to save requests.
    limits = planner.Limits.of(fs.capabilities)
    limits = limits._replace(gap=min(limits.gap, 16 << 10))
    if not fs.capabilities.remote and file.size > limits.gap * len(entries):
        # Most lie too far apart to share a read, so planning would cost more than it saves.
        block = memoryview(bytearray(int(sizes.sum())))
        buffers = [block[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()])]
        file.read_spans(list(zip(starts.tolist(), buffers, strict=True)))
        return list(map(memoryview.tobytes, buffers))
    headers = [b""] * len(entries)

    def read(gather: planner.Gather) -> None:
        for row, header in zip(gather.rows.tolist(), gather_from(file, gather), strict=True):
            headers[row] = bytes(header)

    gathers = planner.plan_gathers(np.zeros_like(starts), starts, sizes, limits)
    fs.run_requests(read, gathers)
    return headers


def _member(entry: Entry, header: bytes, archive_start: int) -> Member:
    header_offset, name, stored_name, flags, method, checksum, stored, size = entry
    magic, name_size, extras_size = _LOCAL_HEADER.unpack_from(header)
    name_end = _LOCAL_HEADER.size + name_size
    if magic != b"PK\3\4" or header[_LOCAL_HEADER.size : name_end] != stored_name:
        raise ValueError(f"the header of {name!r} disagrees with the list of members")
    is_compressed = method == _DEFLATED
    if flags & _ENCRYPTED or not (is_compressed or method == _STORED):
        raise errors.UnimplementedError(
            f"member {name!r} is encrypted, or compressed by a method other than "
            "deflate, whose expansion has no useful limit; pack it again with plain zip"
        )
    if size > MAX_DEFLATE_RATIO * stored if is_compressed else size != stored:
        raise ValueError(f"member {name!r} claims an impossible size")
    start = name_end + extras_size
    offset, peeked = archive_start + header_offset + start, header[start : start + stored]
    return Member(name, offset, stored, size, checksum, is_compressed, peeked)


def _inflate(stored: Iterator[memoryview], step: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for data in stored:
            part = inflater.decompress(data, step)
            while part and not inflater.eof:
                yield part
                part = inflater.decompress(inflater.unconsumed_tail, step)
            yield part
            if inflater.eof:
                return
    except zlib.error as error:
        raise damaged(f"its archive member does not inflate ({error})") from None
