"""A V2 index: a table from each tensor's name, or slice's key, to where its bytes are.

The empty key holds the header. Entries are kept in columns, because an object for each would
take longer to make than loading a small tensor does. A slice's key is found by bisection, since
a rank needs a few hundred of what may be millions.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint import messages
from tffs.checkpoint.formats import table
from tffs.checkpoint.formats.crc import unmask
from tffs.checkpoint.formats.store import decode_name, encode_name
from tffs.checkpoint.formats.wire import pointer, split
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.runtime.caching import cached_property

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
        self.entries, self._dims = _decode_entries(records)
        first = bisect_left(range(len(records.value_starts)), b"\1", 1, key=records.key) - 1
        self.first_named = first
        """The rows before it are those of slices, whose keys start with NUL."""
        keys = split(records.joined_keys, records.key_bounds[first + 1 :], as_text=True)
        self.names: list[str] = keys.tolist()
        """The keys from `first_named` on."""
        self._slices = records if first else None
        named = self.entries[first:]
        may_have_extras = (named["size"] >= LARGE_SIZE) | (named["slice_count"] > 0)
        rows = (first + np.flatnonzero(may_have_extras)).tolist()
        self._with_extras = {row: bytes(records.value(row + 1)) for row in rows}

    @property
    def metadata(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._metadata or b"{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise table.damaged("its metadata is malformed") from error

    def key(self, row: int) -> bytes:
        if self._slices and row < self.first_named:
            return self._slices.key(row + 1)
        return encode_name(self.names[row - self.first_named])

    def find(self, keys: Iterable[bytes]) -> Iterator[int | None]:
        """Yields the row of each key, or None. It is fastest for keys in order."""
        rows, row = range(len(self.entries)), -1
        for key in keys:
            row += 1
            if row not in rows or self.key(row) != key:
                row = bisect_left(rows, key, key=self.key)
            yield row if row in rows and self.key(row) == key else None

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
        if self._slices and row < self.first_named:
            return bytes(self._slices.value(row + 1))
        return self._with_extras.get(row, b"")

    @cached_property
    def _dim_bounds(self) -> Array:
        bounds = np.zeros(len(self.entries) + 1, np.int64)
        bounds[1:] = self.entries["rank"]
        return np.cumsum(bounds, out=bounds)


def _decode_entries(records: table.Records) -> tuple[Array, Array]:
    count = len(records.value_starts) - 1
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
        cause = f"its entry is malformed, or has an impossible shape (rank limit {lib.MAX_RANK})"
        raise table.damaged(cause).at(tensor=decode_name(records.key(decoded + 1)))
    entries["checksum"] = unmask(entries["checksum"].astype(np.uint32))
    dims.resize(entries["rank"].sum(), refcheck=False)
    return entries, dims
