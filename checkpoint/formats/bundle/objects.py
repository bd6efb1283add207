"""The payloads of string and variant tensors. Their checksums are not those of their bytes.

    strings   every length as a varint, a fixed32 checksum of the lengths, every content
    variants  for each element: varint size, message, fixed32 checksum so far

The checksum takes in a string's length as 4 bytes (8 if it needs them), and a variant's as 8.
"""

import struct
from collections.abc import Iterable, Iterator

import numpy as np

from tffs.checkpoint.formats.crc import crc, mask
from tffs.checkpoint.formats.store import ReadRange
from tffs.checkpoint.formats.table import damaged
from tffs.checkpoint.formats.wire import (
    decode_varints,
    encode_varints,
    split,
    take_varint,
)
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.variant import Variant

_BATCH_BYTES = 8 << 20
_BATCH_COUNT = 1 << 16


def _lengths_checksum(lengths: Array, byte_order: str) -> tuple[bytes, int]:
    """The stored checksum of the lengths, and the running one after it."""
    running = 0
    for run in np.split(lengths, np.flatnonzero(np.diff(lengths > 0xFFFFFFFF)) + 1):
        width = 8 if len(run) and run[0] >> 32 else 4
        running = crc(run.astype(f"{byte_order}u{width}"), running)
    stored = struct.pack(f"{byte_order}I", mask(running))
    return stored, crc(stored, running)


def encode_string_lengths(lengths: Array) -> tuple[bytes, int]:
    """What precedes the contents, and the checksum to continue over them."""
    stored, running = _lengths_checksum(lengths, "<")
    return encode_varints(lengths) + stored, running


def decode_strings(
    read: ReadRange, size: int, count: int, checksum: int | None, byte_order: str, out: Array | None
) -> Iterator[Array]:
    """Yields the strings in batches, which are parts of `out` if that is given.

    They are verified only once the iterator is exhausted.
    """
    if size == count == 0:
        return
    most = count + size // 128  # Each further byte of a varint stands for 128 or more of content.
    lengths, position = decode_varints(read(0, min(size, most)), count)
    stored, running = _lengths_checksum(lengths, byte_order)
    if position + len(stored) > size or read(position, len(stored)) != stored:
        raise damaged("the lengths of its strings fail their checksum")
    bounds = np.concatenate([np.zeros(1, np.uint64), lengths.cumsum()]) + (position + len(stored))
    if bounds[-1] != size or (bounds[1:] < bounds[:-1]).any():
        raise damaged("the lengths of its strings do not add up to its size")
    first = 0
    while first < count:
        fitting = int(np.searchsorted(bounds, bounds[first] + _BATCH_BYTES, "right")) - 1
        stop = min(max(fitting, first + 1), first + _BATCH_COUNT)
        contents = read(int(bounds[first]), int(bounds[stop] - bounds[first]))
        running = crc(contents, running)
        part = None if out is None else out[first:stop]
        yield split(contents, bounds[first : stop + 1] - bounds[first], part)
        first = stop
    if checksum not in (None, running):
        raise damaged("its strings fail their checksum")


def _variant_checksum(message: bytes, running: int) -> tuple[bytes, int]:
    running = crc(message, crc(struct.pack("<Q", len(message)), running))
    stored = struct.pack("<I", mask(running))
    return stored, crc(stored, running)


def encode_variants(variants: Iterable[Variant]) -> Iterator[tuple[bytes, int]]:
    """Each element's bytes, with the tensor's checksum so far."""
    running = 0
    for variant in variants:
        stored, running = _variant_checksum(variant.serialized, running)
        yield encode_varints([len(variant.serialized)]) + variant.serialized + stored, running


def decode_variants(
    read: ReadRange, size: int, count: int, checksum: int | None
) -> Iterator[list[Variant]]:
    rest, running = read(0, size), 0
    for _ in range(count):
        length, rest = take_varint(rest)
        message = bytes(rest[:length])
        stored, running = _variant_checksum(message, running)
        if rest[length : length + len(stored)] != stored:
            raise damaged("a variant fails its checksum")
        rest = rest[length + len(stored) :]
        yield [Variant(message)]
    if rest or checksum not in (None, running):
        raise damaged("its variants fail their checksum")
