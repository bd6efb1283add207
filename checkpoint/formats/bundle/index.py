"""A V2 index: a table from each tensor's name, or slice's key, to where its bytes are.

The empty key holds the header. Entries are kept in columns, because an object for each would
take longer to make than loading a small tensor does.
"""

import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint import messages
from tffs.checkpoint.formats import table
from tffs.checkpoint.formats.crc import unmask
from tffs.checkpoint.formats.wire import pointer, split
from tffs.checkpoint.tensors.dtypes import Array, Shape

LARGE_SIZE = 64 << 10
"""From this size on, tffs aligns a payload, and gives a numeric one chunk checksums."""

_BIG_ENDIAN = 1


class Entry(NamedTuple):
    """Laid out as `Entry` in csrc/loops.h. The checksum is unmasked."""

    dtype: int
    shard: int
    rank: int
    slice_count: int
    offset: int
    size: int
    checksum: int
    elements: int


ENTRY = np.dtype(list(zip(Entry._fields, [np.int32] * 4 + [np.int64] * 4, strict=True)))


class Index:
    """A parsed index. Row numbers follow key order and leave out the header."""

    def __init__(self, records: table.Records) -> None:
        if records.key_bounds[:2].tolist() != [0, 0]:
            raise table.damaged("it has no header")
        if bytes(records.value(0)[:1]) == b"\n":
            raise errors.InvalidArgumentError("it is a V1 checkpoint; drop `.index` from its name")
        header = messages.parse("BundleHeader", records.value(0))
        messages.check_version(header.version)
        self.shard_count: int = header.num_shards
        self.byte_order = ">" if header.endianness == _BIG_ENDIAN else "<"
        self._metadata: bytes = header.metadata
        keys = split(records.joined_keys, records.key_bounds[1:], as_text=True)
        self.keys: list[str] = keys.tolist()
        self.entries, self._dims = self._decode_entries(records)
        may_have_extras = (self.entries["size"] >= LARGE_SIZE) | (self.entries["slice_count"] > 0)
        rows = np.flatnonzero(may_have_extras).tolist()
        self._with_extras = {row: bytes(records.value(row + 1)) for row in rows}

    @property
    def metadata(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._metadata or b"{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise table.damaged("its metadata is malformed") from error

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.keys, range(len(self.keys)), strict=True))

    def entry(self, row: int) -> Entry:
        return Entry._make(self.entries.item(row))

    def shape(self, row: int) -> Shape:
        bound = self._dim_bounds.item
        return tuple(self._dims[bound(row) : bound(row + 1)].tolist())

    def shapes(self, rows: Array) -> list[list[int]]:
        """Those of one rank are made in one call, which is twice as fast as slicing a list."""
        starts, ranks = self._dim_bounds[rows], self.entries["rank"][rows]
        shapes = np.empty(len(rows), object)
        for rank in np.flatnonzero(np.bincount(ranks)).tolist():
            alike = np.flatnonzero(ranks == rank)
            made = self._dims[starts[alike, None] + np.arange(rank)].tolist()
            shapes[alike] = np.fromiter(made, object, len(alike))
        return list(shapes.tolist())

    def extras(self, row: int) -> Any:
        return messages.parse("EntryExtras", self.serialized_extras(row))

    def serialized_extras(self, row: int) -> bytes:
        return self._with_extras.get(row, b"")

    @cached_property
    def _dim_bounds(self) -> Array:
        return np.concatenate([[0], self.entries["rank"].cumsum()])

    def _decode_entries(self, records: table.Records) -> tuple[Array, Array]:
        count = len(self.keys)
        entries = np.empty(count, ENTRY)
        dims = np.empty(min(len(records.data) // 2, count * lib.MAX_RANK), np.int64)
        decoded = lib.decode_entries(
            pointer(records.data),
            pointer(records.value_starts[1:], "int64_t"),
            pointer(records.value_stops[1:], "int64_t"),
            count,
            pointer(entries, "Entry"),
            pointer(dims, "int64_t"),
        )
        if decoded < count:
            cause = (
                f"its entry is malformed, or has an impossible shape (rank limit {lib.MAX_RANK})"
            )
            raise table.damaged(cause).at(tensor=self.keys[decoded])
        entries["checksum"] = unmask(entries["checksum"])
        return entries, dims[: entries["rank"].sum()].copy()
