"""Varints, protobuf fields without copying, and passing arrays to the C loops."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np

from tffs import errors
from tffs._loops import ffi, lib
from tffs.checkpoint.tensors.dtypes import Array
from tffs.ops import Bytes

MAX_VARINT_SIZE = 10
JOIN_COUNT = 4096
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.


def pointer(buffer: Bytes | Array, kind: str = "uint8_t") -> Any:
    return ffi.from_buffer(f"{kind}[]", buffer)


def bounds_of(items: Sequence[Sized]) -> Array:
    """Where each item starts when they are joined, and then the total."""
    bounds = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=bounds[1:])
    return bounds


def join(items: Sequence[bytes]) -> bytes:
    """As `b"".join`, which needs 80 bytes of scratch for every item that it is given at once."""
    groups = (items[first : first + JOIN_COUNT] for first in range(0, len(items), JOIN_COUNT))
    return b"".join(map(b"".join, groups))


def split(
    data: Bytes | Array, bounds: Array, out: Array | None = None, *, as_text: bool = False
) -> Array:
    """Returns an object array of the parts between neighbouring bounds, which must not decrease.

    They are `bytes`, or else text as from `decode_name`.
    """
    bounds = np.ascontiguousarray(bounds, np.int64)
    assert 0 <= bounds[0] <= bounds[-1] <= len(data)
    parts = np.empty(len(bounds) - 1, object) if out is None else out
    assert parts.dtype == object and parts.flags.c_contiguous and len(parts) == len(bounds) - 1
    slots = ffi.cast("void**", parts.__array_interface__["data"][0])
    inputs = pointer(data, "char"), pointer(bounds, "int64_t"), len(parts), as_text
    if not lib.split_into_objects(*inputs, slots):
        raise MemoryError
    return parts


def decode_varints(data: Bytes, count: int) -> tuple[Array, int]:
    """The first `count` varints, and the bytes that they take."""
    if count <= len(data):
        values = np.empty(count, np.uint64)
        used = lib.decode_varints(pointer(data), len(data), pointer(values, "uint64_t"), count)
        if used >= 0:
            return values, used
    raise errors.DataLossError("a list of numbers is malformed or too short; the file is damaged")


def encode_varints(numbers: Sequence[int] | Array) -> bytes:
    values = np.asarray(numbers, np.uint64)
    out = np.empty(MAX_VARINT_SIZE * len(values), np.uint8)
    return out[
        : lib.encode_varints(pointer(values, "uint64_t"), len(values), pointer(out))
    ].tobytes()


def take_varint(data: memoryview) -> tuple[int, memoryview]:
    """The first varint, and the data after it."""
    if data and data[0] < 128:
        return data[0], data[1:]
    values, used = decode_varints(data, 1)
    return int(values[0]), data[used:]


def fields(message: memoryview, wanted: int) -> Iterator[memoryview]:
    """Views of one field's values. Joined, a repeated number's values are its packed form."""
    while message:
        tag, message = take_varint(message)
        if tag & 7 == 0:
            size = len(message) - len(take_varint(message)[1])
        elif tag & 7 == 2:
            size, message = take_varint(message)
        else:
            size = _FIXED_SIZES.get(tag & 7, len(message) + 1)
        if size > len(message):
            raise errors.DataLossError("a record is malformed; the file is damaged")
        if tag >> 3 == wanted:
            yield message[:size]
        message = message[size:]
