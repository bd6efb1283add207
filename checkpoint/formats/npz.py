"""NumPy's .npz: a zip archive with one .npy member for each array. Nothing is ever unpickled.

A member is a magic string, two bytes of version, a header's length (two bytes in version 1, and
four later), the header as a Python literal, and the values.
"""

import ast
import contextlib
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tffs import errors
from tffs.checkpoint.formats import identify, zip_entries, zips
from tffs.checkpoint.formats.crc import ZIP_CRC32
from tffs.checkpoint.formats.flat import Export, FlatCheckpoint, NewFile, Note, Stored, unreadable
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.store import (
    Extent,
    ReadRange,
    Request,
    TensorInfo,
    View,
    bytes_of,
    is_possible_shape,
)
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.values import as_tensor
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter

_NOTE_NAME = "__tffs__"
_MEMBER_SUFFIX = ".npy"
_MAX_HEADER_SIZE = 10_000  # NumPy's limit.
_STEP = 4 << 20
_ALIGNMENT = 64


class _Layout(NamedTuple):
    """What a member's header says."""

    offset: int
    shape: Shape
    is_fortran: bool
    stored: np.dtype[Any]
    dtype: DType


def open_source(source: Source, verify: bool) -> "NpzCheckpoint":
    return NpzCheckpoint(source.prefix)


class NpzCheckpoint(FlatCheckpoint):
    format = "npz"
    algorithm = ZIP_CRC32

    def __init__(self, url: str) -> None:
        self.url = url
        self._unpacker = zips.Unpacker()
        file = self.open_files.get(url)
        with identify.parsing(file, self.format, ".npz file", zip_entries.MALFORMED):
            stored, note = [], None
            for member in zips.Directory(Window(file)).members():
                if member.name != _NOTE_NAME + _MEMBER_SUFFIX:
                    stored.append(self._describe(file, member))
                else:
                    content = self._unpacker.content(member, member.reader(file))
                    note = content[_layout(file, member).offset :].tobytes()
            super().__init__(Stored.of(stored), Note.decode(note), {})

    def close(self) -> None:
        self._unpacker.clear()
        super().close()

    def _describe(self, file: RandomAccessFile, member: zips.Member) -> tuple[TensorInfo, Extent]:
        name = member.name.removesuffix(_MEMBER_SUFFIX)
        layout = _Layout(0, (), False, np.dtype("u1"), unreadable("file"))
        if name != member.name:
            layout = _layout(file, member)
        offset, shape, is_fortran, stored, dtype = layout
        size = member.size - offset
        if dtype.is_readable and math.prod(shape) * stored.itemsize != size:
            raise ValueError(f"the {size} bytes of {name!r} do not match shape {list(shape)}")
        info = TensorInfo(name, dtype, shape, size, 0)
        if member.is_compressed or dtype is dtypes.STRING:
            decode = partial(_decode, self._unpacker, member, layout)
            return info, Extent(self.url, member.offset, member.stored_size, decode=decode)
        view = None
        if is_fortran and dtype.size and size:
            view = View(0, boxes.c_strides(shape[::-1], dtype.size)[::-1])
        initial = ZIP_CRC32.update(member.head(file, offset)) if offset else 0
        place = self.url, member.offset + offset, size, member.checksum, initial
        return info, Extent(*place, is_swapped=not stored.isnative, view=view)


def _layout(file: RandomAccessFile, member: zips.Member) -> _Layout:
    start = member.head(file, 12)
    if not re.match(rb"\x93NUMPY[\1-\3]", start):
        raise ValueError(f"{member.name!r} is not a .npy array")
    first = 10 if start[6] == 1 else 12
    end = first + int.from_bytes(start[8:first], "little")
    if end > min(member.size, _MAX_HEADER_SIZE):
        raise ValueError(f"the header of {member.name!r} is too long")
    try:
        return _parse_header(member.head(file, end)[first:], end)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"the header of {member.name!r} is malformed") from None


@lru_cache(maxsize=256)  # A model's layers tend to be alike.
def _parse_header(text: bytes, end: int) -> _Layout:
    literal = re.sub(r"(?<=\d)L\b", "", text.decode("latin-1"))  # Python 2 marked longs with an L.
    header = ast.literal_eval(literal)
    shape, description = tuple(header["shape"]), header["descr"]
    if not is_possible_shape(shape):
        raise ValueError
    stored, dtype = np.dtype("u1"), unreadable("record")
    if description == "|O":
        dtype = unreadable("pickle")
    elif isinstance(description, str):
        # NumPy writes the types of ml_dtypes as anonymous bytes, or as a type that it cannot read.
        dtype = unreadable(description)
        if re.fullmatch(r"[<>|=]?[biufcSU][1-9][0-9]*", description):
            with contextlib.suppress(TypeError, ValueError):
                dtype, stored = dtypes.as_dtype(np.dtype(description)), np.dtype(description)
    return _Layout(end, shape, bool(header["fortran_order"]), stored, dtype)


def _decode(
    unpacker: zips.Unpacker,
    member: zips.Member,
    layout: _Layout,
    request: Request,
    read: ReadRange,
) -> None:
    if request.out is None:
        for _ in member.parts(read):
            pass
        return
    content, order = unpacker.content(member, read), "F" if layout.is_fortran else "C"
    make: Callable[..., Array] = np.ndarray
    values = make(request.piece.box.shape, layout.stored, content, layout.offset, order=order)
    if layout.stored.kind == "U" and values.size:  # NumPy crashes on a code that Unicode lacks.
        codes = np.frombuffer(content, layout.stored.byteorder + "u4", offset=layout.offset)
        if codes.max() > 0x10FFFF:
            raise errors.DataLossError("its strings are not valid text")
    request.deliver(as_tensor(values)[1])


def objection(info: TensorInfo, values: Callable[[], Array] | None = None) -> str | None:
    if info.name == _NOTE_NAME or "\0" in info.name:
        return "its name"
    if info.dtype is dtypes.STRING:
        is_lossy = values is not None and any(s.endswith(b"\0") for s in values().flat)
        return "a string that ends in NUL" if is_lossy else None
    # NumPy would store the types of ml_dtypes as anonymous bytes.
    is_numpys = info.dtype.size and hasattr(np, info.dtype.name.removeprefix("q"))
    return None if is_numpys else info.dtype.name


def commit_points(url: str) -> list[str]:
    return [url]


def own_files(url: str) -> list[str]:
    return []


def stray_files(url: str) -> list[str]:
    return []


def plan_files(url: str, export: Export) -> list[NewFile]:
    if export.max_shard_size:
        raise errors.InvalidArgumentError("an .npz file cannot be sharded", url)
    return [NewFile(url, sum(info.nbytes + 512 for info in export.infos), partial(_write, export))]


class _Sink(io.RawIOBase):
    """An upload as a file that cannot seek, which makes `zipfile` write strictly in order."""

    def __init__(self, upload: PartWriter) -> None:
        self.upload: PartWriter | None = upload

    def write(self, data: Any) -> int:
        if self.upload:
            self.upload.write(data)
        return len(data)


def _write(export: Export, upload: PartWriter) -> None:
    sink: Any = _Sink(upload)
    with zipfile.ZipFile(sink, "w") as archive:

        def add(name: str, shape: Shape, dtype: np.dtype[Any], chunks: Iterator[Array]) -> None:
            with archive.open(name + _MEMBER_SUFFIX, "w", force_zip64=True) as member:
                try:
                    _write_header(member, shape, dtype, upload.tell())
                    for data in map(bytes_of, chunks):
                        for start in range(0, len(data), _STEP):
                            # A copy, so that the checksum holds even if the array changes.
                            member.write(bytes(data[start : start + _STEP]))
                except BaseException:
                    sink.upload = None  # Closing must not add to an upload that has failed.
                    raise

        for info in export.infos:
            if info.dtype is dtypes.STRING:
                strings = _fixed_width(info, export.chunks(info))
                add(info.name, info.shape, strings.dtype, iter([strings]))
            else:
                add(info.name, info.shape, info.dtype.dtype, export.chunks(info))
        if note := export.note.encode():
            add(_NOTE_NAME, (), (text := np.array(note.encode())).dtype, iter([text]))


def _fixed_width(info: TensorInfo, chunks: Iterator[Array]) -> Array:
    strings = np.concatenate([np.empty(0, object), *chunks], axis=None)
    if reason := objection(info, lambda: strings):
        raise errors.InvalidArgumentError(f"an .npz file cannot hold {reason}", tensor=info.name)
    return strings.astype(bytes)


def _write_header(member: IO[bytes], shape: Shape, dtype: np.dtype[Any], position: int) -> None:
    """Pads it so that the values are aligned in the archive, and so can be mapped."""
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(position + npy.MAGIC_LEN + 3 + len(text)) % _ALIGNMENT) + b"\n"
    member.write(npy.magic(1, 0) + len(text).to_bytes(2, "little") + text)
