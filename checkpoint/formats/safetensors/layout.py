"""One file: a little-endian 64-bit length, a JSON header of that length, and the payloads.

The header maps each name to `dtype`, `shape` and `data_offsets`, and `__metadata__` to strings.
Payloads tile the rest of the file exactly.

The format has no checksums, so tffs puts its own first in the metadata, as base64 of 32-bit
little-endian CRC-32Cs: that of the rest of the header, then for each tensor in the header's order
its running checksum after each MiB and at its end. They count only after exactly the bytes of
`_SEAL`. A tool that saves the file again with this metadata writes other white space, so stale
checksums are ignored.
"""

import base64
import json
import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import identify
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.formats.flat import Export, NewFile, unreadable
from tffs.checkpoint.formats.shards import MALFORMED, unique
from tffs.checkpoint.formats.store import (
    NO_CHECKSUM,
    Chunks,
    Extent,
    TensorInfo,
    bytes_of,
    is_possible_shape,
    read_range,
)
from tffs.checkpoint.formats.summing import SummedExtent
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter

MAX_HEADER_SIZE = 100_000_000  # The reference library's limit.

_METADATA_KEY = "__metadata__"
NOTE_KEY = "tffs"
CHECKSUMS_KEY = "tffs.crc32c"
_SEAL = b'{"__metadata__":{"tffs.crc32c" \t: "'
_CHUNK_SIZE = 1 << 20
_LENGTH_SIZE = 8
_TAGS = {
    **{"bool": "BOOL", "uint8": "U8", "int8": "I8"},
    **{"float8_e5m2": "F8_E5M2", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
    **{"int16": "I16", "uint16": "U16", "float16": "F16", "bfloat16": "BF16"},
    **{"int32": "I32", "uint32": "U32", "float32": "F32"},
    **{"complex64": "C64", "float64": "F64", "int64": "I64", "uint64": "U64"},
}
_DTYPES = {tag: dtypes.as_dtype(name) for name, tag in _TAGS.items()}

_Sizes = TypeVar("_Sizes", int, Array)
PLACE_FIELDS = "file", "offset", "size", "checksum", "first"
PLACE = np.dtype([(name, np.int64) for name in PLACE_FIELDS])
"""`first` is where a tensor's running checksums start among those of its file."""


class Kind(NamedTuple):
    dtype: DType
    shape: Shape
    size: int | None
    """The bytes that the shape takes, or None for a dtype that tffs cannot read."""


class Header(NamedTuple):
    """Tensors are in columns: making objects for each takes longer than loading a small one."""

    metadata: dict[str, Any]
    names: list[str]
    kinds: list[Kind]
    places: Array
    checksums: Array


def extent_of(urls: list[str], places: Array, checksums: list[Array], row: int) -> Extent:
    file, offset, size, checksum, first = places.item(row)
    chunks = None
    if checksum != NO_CHECKSUM and size > _CHUNK_SIZE:
        running = checksums[file][first : first + _chunk_count(size)]
        chunks = Chunks(_CHUNK_SIZE, np.concatenate([[0], running]))
    return Extent(urls[file], offset, size, checksum, chunks=chunks)


def read_header(file: RandomAccessFile) -> Header:
    with identify.parsing(file, "safetensors", "safetensors file", (*MALFORMED, OverflowError)):
        length = int.from_bytes(file.read(0, _LENGTH_SIZE, bulk=True), "little")
        base = _LENGTH_SIZE + length
        if length > MAX_HEADER_SIZE or base > file.size:
            raise ValueError(f"its header claims {length} bytes")
        text = bytes(read_range(file, _LENGTH_SIZE, length))
        entries = _Entries()
        header = json.loads(text.decode(), object_pairs_hook=entries.take)
        metadata = dict(header.pop(_METADATA_KEY, None) or {})
        names, kinds, places = list(header), entries.kinds, entries.places(header)
        _check_tiling(names, places, base, file.size)
        places["offset"] += base
        encoded, checksums = metadata.pop(CHECKSUMS_KEY, ""), np.empty(0, "<u4")
        if text.startswith(_SEAL):
            checksums = np.frombuffer(base64.b64decode(encoded), "<u4")
            _add_checksums(places, checksums, text[len(_SEAL) + len(encoded) :])
    return Header(metadata, names, kinds, places, checksums)


class _Entries:
    """Collects a header's entries as they are parsed.

    Keeping their dicts and lists until the end would double the time, in garbage collections.
    """

    _TAKEN = object()

    def __init__(self) -> None:
        self.kinds: list[Kind] = []
        self._bounds: list[int] = []
        self._known: dict[tuple[Any, ...], Kind] = {}

    def take(self, pairs: list[tuple[str, Any]]) -> object:
        """An `object_pairs_hook` that takes a sound entry, and returns any other object."""
        fields = unique(pairs)
        if type(bounds := fields.get("data_offsets")) is not list:
            return fields
        key, (start, stop) = (fields["dtype"], *fields["shape"]), bounds
        if (kind := self._known.get(key)) is None:
            if not is_possible_shape(shape := key[1:]):
                return fields
            dtype = _DTYPES.get(key[0]) or unreadable(str(key[0]))
            size = math.prod(shape) * dtype.size if dtype.size else None
            kind = self._known[key] = Kind(dtype, shape, size)
        is_sound = type(start) is type(stop) is int and 0 <= start <= stop
        if not is_sound or kind.size not in (stop - start, None):
            return fields
        self.kinds.append(kind)
        self._bounds += bounds
        return self._TAKEN

    def places(self, header: dict[str, Any]) -> Array:
        """Raises unless the entries that were taken are just those of the header."""
        for name, entry in header.items():
            if entry is not self._TAKEN:
                raise ValueError(f"the shape and offsets of {name!r} do not agree")
        starts, stops = np.array(self._bounds, np.int64).reshape(-1, 2).T
        if len(starts) != len(header):
            raise ValueError("an entry lies within another")
        places = np.zeros(len(header), PLACE)
        places["offset"], places["size"], places["checksum"] = starts, stops - starts, NO_CHECKSUM
        return places


def _check_tiling(names: list[str], places: Array, base: int, file_size: int) -> None:
    order = np.lexsort((places["size"], places["offset"]))
    bounds = np.concatenate([[0], places["size"][order].cumsum()])
    if len(misplaced := np.flatnonzero(places["offset"][order] != bounds[:-1])):
        name = names[order[misplaced[0]]]
        raise ValueError(f"{name!r} overlaps another tensor, or follows a gap")
    if (end := base + int(bounds[-1])) != file_size:
        raise ValueError(f"its tensors end at byte {end}, but it has {file_size}")


def _chunk_count(size: _Sizes) -> _Sizes:
    return -(-size // _CHUNK_SIZE)


def _add_checksums(places: Array, checksums: Array, rest_of_header: bytes) -> None:
    counts = _chunk_count(places["size"])
    if len(checksums) != 1 + counts.sum() or checksums[0] != crc(rest_of_header):
        raise ValueError("its header fails its checksum")
    lasts = counts.cumsum()
    places["first"] = lasts - counts + 1
    places["checksum"] = np.where(counts > 0, checksums[lasts], 0)


def objection(info: TensorInfo, values: object = None) -> str | None:
    if info.name == _METADATA_KEY:
        return "its name"
    return None if _tag_of(info) else info.dtype.name


def is_sealed(file: RandomAccessFile) -> bool:
    """Whether tffs wrote the file."""
    return file.read(_LENGTH_SIZE, len(_SEAL)) == _SEAL


def _tag_of(info: TensorInfo) -> str | None:
    return _TAGS.get(info.dtype.name.removeprefix("q"))


def plan_file(
    url: str, infos: Sequence[TensorInfo], export: Export, metadata: dict[str, str]
) -> NewFile:
    header: dict[str, Any] = {_METADATA_KEY: {CHECKSUMS_KEY: "", **metadata}}
    size = 0
    for info in infos:
        offsets = [size, size := size + info.nbytes]
        header[info.name] = {"dtype": _tag_of(info), "shape": info.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    rest = text[text.index(b':""') + 2 :]  # From the quote that closes the checksums.
    count = 1 + sum(_chunk_count(info.nbytes) for info in infos)
    length = len(_SEAL) + len(base64.b64encode(bytes(4 * count))) + len(rest)
    rest += b" " * (-length % _LENGTH_SIZE)
    length += -length % _LENGTH_SIZE
    if length > MAX_HEADER_SIZE:
        cause = f"the header would exceed {MAX_HEADER_SIZE} bytes; set a maximum shard size"
        raise errors.InvalidArgumentError(cause, url)
    return NewFile(url, _LENGTH_SIZE + length + size, partial(_write, infos, export, length, rest))


def _write(
    infos: Sequence[TensorInfo], export: Export, length: int, rest: bytes, file: PartWriter
) -> None:
    file.hold_head(_LENGTH_SIZE + length)
    checksums = [crc(rest)]
    for info in infos:
        extent = SummedExtent(file, _CHUNK_SIZE)
        for data in map(bytes_of, export.chunks(info)):
            extent.write(data)
        checksums += extent.running_checksums()
    encoded = base64.b64encode(struct.pack(f"<{len(checksums)}I", *checksums))
    file.fill_head(length.to_bytes(_LENGTH_SIZE, "little") + _SEAL + encoded + rest)
