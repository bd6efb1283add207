"""MessagePack as Flax and Orbax write it, parsed without reading its arrays.

An array is extension 1, or 3 for a NumPy scalar, whose content is the list [shape, dtype's name,
bytes in C order]. Extension 2 is a complex number's [real, imaginary], and 4 is a tuple. An array
of over 1 GiB is a map of `__msgpack_chunked_array__`, its `shape` and its flat `chunks`.

The msgpack library cannot pass over a value without reading it, nor say where its bytes lie.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any

from tffs import errors
from tffs.checkpoint.formats.flat import unreadable
from tffs.checkpoint.formats.nested import Stored, check_limits, checked_shape, numeric_dtype
from tffs.checkpoint.formats.store import Extent
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.tensors import boxes
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import DType, Shape
from tffs.vfs.files import RandomAccessFile

MAX_PLAIN_SIZE = 64 << 20
"""Of all the keys, strings and bytes, which listing holds in memory."""
MALFORMED = ValueError, TypeError, KeyError
"""What `read_tree` raises for a file that is not such a tree."""

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_AHEAD = 256  # Enough for most keys and the header of their array.
_MAX_KEPT_HEADERS = 1000
_CHUNKED = "__msgpack_chunked_array__"
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_SIZED_TAGS = {
    first + step: (kind, struct.Struct(">" + code))
    for first, kind, codes in [
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xCA, "plain", "fdBHIQbhiq"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for step, code in enumerate(codes)
}
"""The kind of value that each tag starts, and the length or the number that follows the tag."""


def read_tree(file: RandomAccessFile) -> Any:
    """Returns Python containers and plain values, with a `Stored` for each array."""
    parser = _Parser(file)
    tree = parser.value(0)
    if parser.position != file.size:
        raise ValueError(f"its tree ends at byte {parser.position:,} of {file.size:,}")
    return tree


class _Parser:
    def __init__(self, file: RandomAccessFile) -> None:
        self.position = 0
        self._url = file.url
        self._window = Window(file)
        self._ahead, self._ahead_at = b"", 0
        self._array_headers: dict[int, tuple[bytes, DType, Box, int]] = {}
        """By an extension's size: the last such array's header, and what that says."""
        self._entries = self._plain_size = 0

    def value(self, depth: int) -> Any:
        kind, number = self._header()
        if kind == "plain":
            return number
        if kind in ("text", "bytes"):
            self._plain_size += number
            if self._plain_size > MAX_PLAIN_SIZE:
                self._window.check_reaches(
                    self.position + number
                )  # A length past the end is damage.
                cause = f"its strings exceed the limit of {MAX_PLAIN_SIZE >> 20} MiB"
                raise errors.ResourceExhaustedError(cause)
            data = self._take(number)
            return data.decode() if kind == "text" else data
        if kind == "extension":
            return self._extension(number, depth)
        self._window.check_reaches(self.position + number)
        self._entries += number
        check_limits(self._entries, depth)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(number)]
        members = {self.value(depth + 1): self.value(depth + 1) for _ in range(number)}
        if len(members) < number or any(isinstance(key, Stored) for key in members):
            raise ValueError("a map's key is repeated, or is an array")
        return _joined(members) if _CHUNKED in members else members

    def _take(self, size: int) -> bytes:
        at = self.position - self._ahead_at
        if at + size > len(self._ahead):
            self._window.check_reaches(self.position + size)
            self._ahead = self._window.read_at(self.position, max(size, _AHEAD))
            self._ahead_at, at = self.position, 0
        self.position += size
        return self._ahead[at : at + size]

    def _header(self) -> tuple[str, Any]:
        """Returns the next value's kind, and its length, or the value itself if it is plain."""
        tag = self._take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return "plain", tag if tag < 0x80 else tag - 0x100
        if tag < 0xA0:
            return "map" if tag < 0x90 else "list", tag & 0xF
        if tag < 0xC0:
            return "text", tag & 0x1F
        if 0xD4 <= tag <= 0xD8:
            return "extension", 1 << tag - 0xD4
        if tag in _SIZED_TAGS:
            kind, layout = _SIZED_TAGS[tag]
            return kind, layout.unpack(self._take(layout.size))[0]
        if tag not in _CONSTANTS:
            raise ValueError(f"byte {self.position - 1:,} starts no value")
        return "plain", _CONSTANTS[tag]

    def _extension(self, size: int, depth: int) -> Any:
        code, end = self._take(1)[0], self.position + size
        self._window.check_reaches(end)
        check_limits(0, depth)
        value: Any
        if code in (_ARRAY, _SCALAR):
            value = self._array(code, size, depth)
        elif code == _COMPLEX:
            value = complex(*self.value(depth + 1))
        elif code == _TUPLE:
            value = tuple(self.value(depth + 1))
        else:
            parts = [(boxes.whole(()), self._skip(size))]
            value = Stored(unreadable(f"extension_{code}"), (), parts, stored_size=size)
        if self.position != end:
            raise ValueError(f"the value that ends at byte {end:,} has the wrong length")
        return value

    def _array(self, code: int, extension_size: int, depth: int) -> Stored:
        """A model's layers tend to be alike, so a header that was seen is not parsed again."""
        start, known = self.position, self._array_headers.get(extension_size)
        if known and self._ahead.startswith(known[0], start - self._ahead_at):
            header, dtype, box, size = known
            self.position += len(header)
        else:
            dtype, box, size = self._array_header(depth)
            if self.position - start < _AHEAD and len(self._array_headers) < _MAX_KEPT_HEADERS:
                header = self._window.read_at(start, self.position - start)
                self._array_headers[extension_size] = header, dtype, box, size
        kind = "numpy.scalar" if code == _SCALAR else ""
        return Stored(dtype, box.shape, [(box, self._skip(size))], kind, size)

    def _array_header(self, depth: int) -> tuple[DType, Box, int]:
        if self._header() != ("list", 3):
            raise ValueError("an array's header is malformed")
        shape, name = checked_shape(self.value(depth + 1)), self.value(depth + 1)
        kind, size = self._header()
        if kind not in ("bytes", "text") or not isinstance(name, str):
            raise ValueError("an array's header is malformed")
        dtype = numeric_dtype(name)
        if dtype.is_readable and math.prod(shape) * dtype.size != size:
            raise ValueError(f"{size:,} bytes do not match {dtype.name} {list(shape)}")
        return dtype, boxes.whole(shape), size

    def _skip(self, size: int) -> Extent:
        self.position += size
        return Extent(self._url, self.position - size, size)


def _joined(chunked: dict[str, Any]) -> Stored:
    """Returns the one array that a map of flat chunks stands for."""

    def in_order(members: Any) -> list[Any]:
        return [members[str(number)] for number in range(len(members))]

    shape, chunks = checked_shape(in_order(chunked["shape"])), in_order(chunked["chunks"])
    is_flat = all(isinstance(c, Stored) and len(c.shape) == len(c.parts) == 1 for c in chunks)
    if not is_flat or len({chunk.dtype for chunk in chunks}) != 1:
        raise ValueError("an array's chunks are malformed")
    if sum(chunk.shape[0] for chunk in chunks) != math.prod(shape):
        raise ValueError(f"an array's chunks do not match its shape {list(shape)}")
    dtype, parts, first = chunks[0].dtype, [], 0
    for chunk in chunks:
        url, offset = chunk.parts[0][1][:2]
        for box in _boxes_between(first, first + chunk.shape[0], shape):
            parts.append((box, Extent(url, offset, box.volume * dtype.size)))
            offset += box.volume * dtype.size
        first += chunk.shape[0]
    return Stored(dtype, shape, parts)


def _boxes_between(first: int, stop: int, shape: Shape) -> Iterator[Box]:
    """Yields, in order, boxes that cover a run of elements in C order."""
    strides = boxes.c_strides(shape, 1)
    if not shape and first < stop:
        yield boxes.whole(())
    while shape and first < stop:
        axis = next(a for a, n in enumerate(strides) if first % n == 0 and first + n <= stop)
        start = tuple(first // stride % n for stride, n in zip(strides, shape, strict=True))
        count = min((stop - first) // strides[axis], shape[axis] - start[axis])
        yield Box(start, (*[1] * axis, count, *shape[axis + 1 :]))
        first += count * strides[axis]
