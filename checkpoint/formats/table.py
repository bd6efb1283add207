"""The sorted table that holds a V2 index or a V1 checkpoint: LevelDB's layout.

    table    data blocks, metaindex block, index block, footer
    block    records, fixed32 restart offsets, fixed32 restart count; then a trailer
    record   varints (shared key bytes, added key bytes, value size), added key bytes, value
    trailer  compression byte (0 none, 1 Snappy), fixed32 masked CRC of the block and that byte
    footer   metaindex handle, index handle, zeros up to 40 bytes, magic
    handle   varints (offset, size without the trailer)

The index block maps a key at or after each data block's last to that block's handle.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import ffi, lib
from tffs.checkpoint.formats.crc import crc, mask
from tffs.checkpoint.formats.store import ReadRange
from tffs.checkpoint.formats.wire import (
    bounds_of,
    encode_varints,
    join,
    pointer,
    split,
    take_varint,
)
from tffs.checkpoint.tensors.dtypes import Array
from tffs.ops import Bytes

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
FOOTER_SIZE = 48
MAX_INDEX_SIZE = 1 << 30
"""Bounds an index as stored, decompressed, and with its keys expanded."""
MAX_BLOCK_SIZE = 3 << 30
"""A V1 block holds one slice of up to 2 GiB, after some smaller ones."""
MAX_SNAPPY_RATIO = 32
"""Snappy's densest element makes 64 bytes from 3."""

_TRAILER = struct.Struct("<BI")
_PLAIN, _SNAPPY = 0, 1
_BLOCK_SIZE = 256 << 10
_RESTART_INTERVAL = 16
_EMPTY_BLOCK = struct.pack("<II", 0, 1)


class Handle(NamedTuple):
    offset: int
    size: int


class Records(NamedTuple):
    """Decoded records, in columns."""

    joined_keys: Array
    key_bounds: Array
    data: memoryview
    value_starts: Array
    value_stops: Array

    def keys(self) -> list[bytes]:
        return list(split(self.joined_keys, self.key_bounds).tolist())

    def key(self, number: int) -> bytes:
        bound = self.key_bounds.item
        return self.joined_keys[bound(number) : bound(number + 1)].tobytes()

    def value(self, number: int) -> memoryview:
        return self.data[self.value_starts[number] : self.value_stops[number]]


def damaged(cause: str) -> errors.DataLossError:
    return errors.DataLossError(f"{cause}; the file is damaged, so restore it from a copy")


class Table:
    """A table whose footer has the magic. Each block is checked before it is decoded."""

    def __init__(self, read: ReadRange, size: int) -> None:
        self._read = read
        self._end = size - FOOTER_SIZE
        _metaindex, rest = _take_handle(read(self._end, FOOTER_SIZE - len(MAGIC)))
        index = decode_records(self._read_block(_take_handle(rest)[0], MAX_INDEX_SIZE))
        self.last_keys = index.keys()
        self.handles = [_take_handle(index.value(n))[0] for n in range(len(self.last_keys))]
        if any(sum(first) > second.offset for first, second in pairwise(self.handles)):
            raise damaged("its blocks overlap")

    def read_block(self, number: int) -> Records:
        return decode_records(self._read_block(self.handles[number], MAX_BLOCK_SIZE))

    def read_all(self) -> Records:
        """Blocks start without a shared prefix, so their records decode as one run."""
        blocks, room = [np.empty(0, np.uint8)], MAX_INDEX_SIZE
        for handle in self.handles:
            blocks.append(np.frombuffer(self._read_block(handle, room), np.uint8))
            room -= len(blocks[-1])
        return decode_records(np.concatenate(blocks).data)  # NumPy asks for huge pages.

    def _read_block(self, handle: Handle, limit: int) -> memoryview:
        """The block's records, without its restart offsets."""
        where = f"the block at offset {handle.offset}"
        if handle.offset + handle.size + _TRAILER.size > self._end:
            raise damaged(f"{where} ends past the end of the file")
        check_size(handle.size, limit)
        stored = self._read(handle.offset, handle.size + _TRAILER.size)
        compression, checksum = _TRAILER.unpack(stored[handle.size :])
        if mask(crc(stored[: handle.size + 1])) != checksum:
            raise damaged(f"{where} fails its checksum")
        block = stored[: handle.size]
        if compression == _SNAPPY:
            block = _decompress(block, limit)
        elif compression != _PLAIN:
            raise errors.UnimplementedError(f"{where} has unknown compression {compression}")
        restarts_size = 4 + 4 * int.from_bytes(block[-4:], "little")
        if restarts_size > len(block):
            raise damaged(f"{where} is malformed")
        return block[:-restarts_size]


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise errors.ResourceExhaustedError(
            f"it exceeds the limit of {MAX_INDEX_SIZE >> 30} GiB for an index, "
            f"or {MAX_BLOCK_SIZE >> 30} GiB for a V1 block"
        )


def _take_handle(data: memoryview) -> tuple[Handle, memoryview]:
    offset, data = take_varint(data)
    size, data = take_varint(data)
    return Handle(offset, size), data


def _decompress(block: memoryview, limit: int) -> memoryview:
    import cramjam

    size = take_varint(block)[0]
    if size > MAX_SNAPPY_RATIO * len(block):
        raise damaged("a Snappy block claims an impossible size")
    check_size(size, limit)
    out = bytearray(size)
    try:
        cramjam.snappy.decompress_raw_into(bytes(block), out)
    except cramjam.DecompressionError as error:
        raise damaged("a Snappy block is malformed") from error
    return memoryview(out)


def decode_records(data: memoryview) -> Records:
    key_bytes = ffi.new("int64_t*")
    arguments = pointer(data), len(data), key_bytes
    count = lib.decode_records(*arguments, ffi.NULL, ffi.NULL, ffi.NULL, ffi.NULL)
    if count >= 0:
        check_size(key_bytes[0], MAX_INDEX_SIZE)
        keys = np.empty(key_bytes[0] + 1, np.uint8)
        bounds, starts, stops = columns = np.zeros((3, count + 1), np.int64)
        outputs = (pointer(column, "int64_t") for column in columns)
        count = lib.decode_records(*arguments, pointer(keys), *outputs)
    if count < 0:
        raise damaged("its records are malformed or out of order")
    return Records(keys[:-1], bounds, data, starts[:-1], stops[:-1])


def build(
    keys: Sequence[bytes], values: Bytes | Array, value_bounds: Array, order: Array | None = None
) -> bytearray:
    """The table that TensorFlow would write, byte for byte, for keys and their values.

    `order` lists the records to write by ascending key. Without it, the keys are sorted already.
    """
    order = np.arange(len(keys)) if order is None else order
    table = bytearray()

    def append(block: Bytes) -> bytes:
        handle = encode_varints([len(table), len(block)])
        table.extend(block)
        table.extend(_TRAILER.pack(_PLAIN, mask(crc(bytes([_PLAIN]), crc(block)))))
        return handle

    separators, handles = [], []
    records = keys, values, value_bounds, order
    for block, stop in _encode_blocks(*records, _RESTART_INTERVAL, _BLOCK_SIZE):
        handles.append(append(block))
        following = keys[order[stop]] if stop < len(order) else None
        separators.append(_separator(keys[order[stop - 1]], following))
    records = separators, b"".join(handles), bounds_of(handles), np.arange(len(handles))
    [(index, _)] = _encode_blocks(*records, 1, 1 << 62)
    footer = append(_EMPTY_BLOCK) + append(index)
    table.extend(footer.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)
    check_size(len(table), MAX_INDEX_SIZE)
    return table


def _encode_blocks(
    keys: Sequence[bytes],
    values: Bytes | Array,
    value_bounds: Array,
    order: Array,
    interval: int,
    limit: int,
) -> Iterator[tuple[memoryview, int]]:
    """Yields each block, valid until the next, with the place in `order` that follows it."""
    key_bounds = bounds_of(keys)
    check_size(key_bounds[-1], MAX_INDEX_SIZE)
    inputs = (
        *(pointer(join(keys)), pointer(key_bounds, "int64_t")),
        *(pointer(values), pointer(value_bounds, "int64_t")),
        pointer(order, "int64_t"),
    )
    room = np.empty(key_bounds[-1] + value_bounds[-1] + 40 * len(keys), np.uint8).data
    restarts = pointer(np.empty(len(keys), np.uint32), "uint32_t")
    stop = ffi.new("int64_t*")
    while stop[0] < len(order):
        size = lib.encode_block(*inputs, stop, len(order), interval, limit, pointer(room), restarts)
        yield room[:size], stop[0]


def _separator(last: bytes, following: bytes | None) -> bytes:
    """A short key from `last` up to, but not including, `following`."""
    if following is None:
        at, ceiling = len(last) - len(last.lstrip(b"\xff")), 256
    else:
        at = next(
            (i for i, (a, b) in enumerate(zip(last, following, strict=False)) if a != b), len(last)
        )
        ceiling = following[at]
    return last[:at] + bytes([last[at] + 1]) if at < len(last) and last[at] + 1 < ceiling else last
