"""A V2 index: a table from each tensor's name, or slice's key, to where its bytes are.

The empty key holds the header. Entries are kept in columns, because an object for each would
take longer to make than loading a small tensor does.
"""

import json
import os
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint.dtypes import Array, Shape
from tffs.checkpoint.formats import messages, table
from tffs.checkpoint.formats.crc import mask, unmask
from tffs.checkpoint.formats.wire import bounds_of, pointer

LARGE_SIZE = 64 << 10
"""From this size on, tffs aligns a payload, and gives a numeric one chunk checksums."""

_SAVE_ID_SIZE = 16
_BIG_ENDIAN = 1


class Entry(NamedTuple):
    """Laid out as `Entry` in csrc/loops.h. The checksum is unmasked."""

    dtype: int
    shard: int
    offset: int
    size: int
    checksum: int
    rank: int
    elements: int
    slice_count: int


ENTRY = np.dtype([(name, np.int64) for name in Entry._fields])


def decode_name(key: bytes) -> str:
    """Keys are bytes. Those that are not UTF-8 keep their bytes as lone surrogates."""
    return key.decode(errors="surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class Index:
    """A parsed index. Row numbers follow key order and leave out the header."""

    def __init__(self, records: table.Records) -> None:
        if records.key_bounds[:2] != [0, 0]:
            raise table.damaged("it has no header")
        if bytes(records.value(0)[:1]) == b"\n":
            raise errors.InvalidArgumentError("it is a V1 checkpoint; drop `.index` from its name")
        header = messages.parse("BundleHeader", records.value(0))
        messages.check_version(header.version)
        self.shard_count: int = header.num_shards
        self.byte_order = ">" if header.endianness == _BIG_ENDIAN else "<"
        self._metadata: bytes = header.metadata
        self.keys = _decode_keys(records.joined_keys, records.key_bounds[1:])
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
        return tuple(self._dims[bound(row) : bound(row + 1)])

    def shapes(self, rows: Array) -> list[list[int]]:
        dims, bounds = self._dims, self._dim_bounds
        spans = zip(bounds[rows].tolist(), bounds[rows + 1].tolist(), strict=True)
        return [dims[start:stop] for start, stop in spans]

    def extras(self, row: int) -> Any:
        return messages.parse("EntryExtras", self._with_extras.get(row, b""))

    @cached_property
    def _dim_bounds(self) -> Array:
        return np.concatenate([[0], self.entries["rank"].cumsum()])

    def _decode_entries(self, records: table.Records) -> tuple[Array, list[int]]:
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
        return entries, dims[: entries["rank"].sum()].tolist()


def _decode_keys(joined: bytes, bounds: list[int]) -> list[str]:
    if not joined.isascii():
        return [decode_name(joined[start:stop]) for start, stop in pairwise(bounds)]
    text = joined.decode()
    return [text[start:stop] for start, stop in pairwise(bounds)]


def encode_metadata(metadata: Mapping[str, Any] | None) -> bytes:
    """JSON. Keys must be strings already, so that what is read back equals what was saved."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise TypeError("keys must be strings")
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    try:
        return json.dumps(plain(dict(metadata))).encode() if metadata else b""
    except (TypeError, ValueError, RecursionError) as error:
        raise errors.InvalidArgumentError(f"metadata must be a JSON object: {error}") from None


def _int64s() -> "array[int]":
    return array("q")


class _Sorted(NamedTuple):
    keys: list[bytes]
    entries: Array
    shards: Array
    dims: Array
    extras: bytes
    extra_bounds: Array


@dataclass
class NewEntries:
    """The entries of an index that is being written, in columns, in any order."""

    keys: list[bytes] = field(default_factory=list)
    dtypes: list[int] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    shards: list[int] = field(default_factory=list)
    """Positions in the list of data files; -1 for the entry that lists a tensor's slices."""
    offsets: "array[int]" = field(default_factory=_int64s)
    sizes: "array[int]" = field(default_factory=_int64s)
    checksums: "array[int]" = field(default_factory=_int64s)
    extras: dict[bytes, bytes] = field(default_factory=dict)
    """Serialised `EntryExtras`, by key."""

    def __post_init__(self) -> None:
        self._sorted: _Sorted | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sorted": None}

    def append(
        self,
        key: bytes,
        dtype: int,
        shape: Shape,
        shard: int = -1,
        offset: int = 0,
        size: int = 0,
        checksum: int = 0,
        extras: bytes = b"",
    ) -> None:
        self.keys.append(key)
        self.dtypes.append(dtype)
        self.shapes.append(shape)
        self.shards.append(shard)
        self.offsets.append(offset)
        self.sizes.append(size)
        self.checksums.append(checksum)
        if extras:
            self.extras[key] = extras

    def sort(self) -> None:
        """Does the slow part of `encode`, which is redone only if entries were added since."""
        count = len(self.keys)
        if self._sorted is not None and len(self._sorted.keys) == count:
            return
        order = sorted(range(count), key=self.keys.__getitem__)
        keys = list(map(self.keys.__getitem__, order))
        shapes = list(map(self.shapes.__getitem__, order))
        rows = np.fromiter(order, np.int64, count)
        del order

        def column(values: Sequence[int]) -> Array:
            return np.array(values, np.int64)[rows]

        entries = np.zeros(count, ENTRY)
        entries["dtype"] = column(self.dtypes)
        shards = column(self.shards)
        entries["offset"] = column(self.offsets)
        entries["size"] = column(self.sizes)
        entries["checksum"] = np.where(shards < 0, 0, mask(column(self.checksums)))
        entries["rank"] = np.diff(bounds_of(shapes))
        dims = np.fromiter(chain.from_iterable(shapes), np.int64)
        extras = [b""] * count
        for key, serialized in self.extras.items():
            extras[bisect_left(keys, key)] = serialized
        self._sorted = _Sorted(keys, entries, shards, dims, b"".join(extras), bounds_of(extras))

    def encode(self, shard_ids: Sequence[int], shard_count: int, metadata: bytes) -> bytearray:
        """The index file, with a fresh save id. Keys must be unique."""
        self.sort()
        assert self._sorted is not None
        keys, entries, shards, dims, extras, extra_bounds = self._sorted
        entries["shard"] = np.array([*shard_ids, 0])[shards]
        header = messages.new(
            "BundleHeader",
            num_shards=shard_count,
            version={"producer": 1},
            save_id=os.urandom(_SAVE_ID_SIZE),
            metadata=metadata,
        ).SerializeToString()
        values = np.empty(len(header) + 64 * len(keys) + 13 * len(dims) + len(extras), np.uint8)
        values.data[: len(header)] = header
        bounds = np.zeros(len(keys) + 2, np.int64)
        bounds[1] = len(header)
        lib.encode_entries(
            pointer(entries, "Entry"),
            len(keys),
            pointer(dims, "int64_t"),
            pointer(extras),
            pointer(extra_bounds, "int64_t"),
            pointer(values),
            pointer(bounds[1:], "int64_t"),
        )
        return table.build([b"", *keys], values, bounds)
