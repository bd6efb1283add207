"""Building a V2 index."""

import json
import os
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint import messages
from tffs.checkpoint.formats import table
from tffs.checkpoint.formats.bundle.index import ENTRY, Index
from tffs.checkpoint.formats.crc import mask
from tffs.checkpoint.formats.slices import encode_slices
from tffs.checkpoint.formats.wire import bounds_of, encode_varints, join, pointer
from tffs.checkpoint.tensors.boxes import BoxArray, check_cover
from tffs.checkpoint.tensors.dtypes import Shape
from tffs.ops import Bytes

_SAVE_ID_SIZE = 16
_SHARD_ID_TAG = 3 << 3  # Field 3 of an entry, a varint.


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


class PackedEntries(NamedTuple):
    """Entries in the buffers that the C loops take, which is also how a rank sends them."""

    keys: tuple[bytes, ...]
    entries: bytes
    dims: bytes
    extras: bytes
    extra_bounds: bytes


class NewIndex:
    """Sorted entries, which lack only the ids of their data files.

    Each part comes with the position of its first data file. `left_out` are rows of the joined
    parts, and the keys of all others must be unique.
    """

    def __init__(
        self, parts: Sequence[tuple[PackedEntries, int]], left_out: Collection[int] = ()
    ) -> None:
        self._parts = parts
        self._keys = keys = [b"", *chain.from_iterable(part.keys for part, _ in parts)]
        order = np.fromiter(sorted(range(len(keys)), key=keys.__getitem__), np.int64, len(keys))
        self._order = order[~np.isin(order - 1, [*left_out])] if left_out else order

    def stored_size(self) -> int:
        """Returns the size of the data files."""
        size = 0
        for part, _ in self._parts:
            entries = np.frombuffer(part.entries, ENTRY)
            ends = np.zeros(entries["shard"].max(initial=0) + 2, np.int64)  # The last is for -1.
            np.maximum.at(ends, entries["shard"], entries["offset"] + entries["size"])
            size += int(ends.sum())
        return size

    def encode(self, shard_ids: Sequence[int], shard_count: int, metadata: bytes) -> bytearray:
        """The index file, with a fresh save id."""
        header = messages.new(
            "BundleHeader",
            num_shards=shard_count,
            version={"producer": 1},
            save_id=os.urandom(_SAVE_ID_SIZE),
            metadata=metadata,
        ).SerializeToString()
        room = sum(13 * len(part.dims) // 8 + len(part.extras) for part, _ in self._parts)
        values = np.empty(len(header) + 64 * len(self._keys) + room, np.uint8)
        values.data[: len(header)] = header
        bounds = np.zeros(len(self._keys) + 1, np.int64)
        bounds[1] = len(header)
        ids, row = np.array([*shard_ids, 0]), 1
        for part, first_shard in self._parts:
            entries = np.frombuffer(bytearray(part.entries), ENTRY)
            entries["shard"] = ids[first_shard:][entries["shard"]]
            lib.encode_entries(
                pointer(entries, "Entry"),
                len(entries),
                pointer(part.dims, "int64_t"),
                pointer(part.extras),
                pointer(part.extra_bounds, "int64_t"),
                pointer(values),
                pointer(bounds[row:], "int64_t"),
            )
            row += len(entries)
        return table.build(self._keys, values, bounds, self._order)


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
        self._sorted: tuple[int, NewIndex] | None = None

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

    def extend(self, other: "NewEntries", shards: list[int]) -> None:
        """Appends the entries of `other`, with these shards in place of their own."""
        self.keys += other.keys
        self.dtypes += other.dtypes
        self.shapes += other.shapes
        self.shards += shards
        self.offsets += other.offsets
        self.sizes += other.sizes
        self.checksums += other.checksums
        self.extras |= other.extras

    def repeat(self, row: int, key: bytes) -> None:
        """Appends a copy of an entry under another key."""
        place = self.shards[row], self.offsets[row], self.sizes[row], self.checksums[row]
        extras = self.extras.get(self.keys[row], b"")
        self.append(key, self.dtypes[row], self.shapes[row], *place, extras)

    def list_slices(self, tensors: Iterable[tuple[bytes, int, Shape, BoxArray]]) -> None:
        """Appends the entry that lists each tensor's slices, which must cover it exactly."""
        lists: dict[tuple[Shape, bytes], bytes] = {}  # A model's layers tend to be cut alike.
        for key, dtype, shape, boxes in tensors:
            listed = encode_slices(boxes)
            if (shape, listed) not in lists:
                with errors.at(tensor=key.decode()):
                    check_cover(shape, boxes)
            self.append(key, dtype, shape, extras=lists.setdefault((shape, listed), listed))

    def pack(self) -> PackedEntries:
        count = len(self.keys)
        entries = np.zeros(count, ENTRY)
        entries["dtype"] = np.fromiter(self.dtypes, np.int32, count)
        entries["shard"] = np.fromiter(self.shards, np.int32, count)
        entries["rank"] = np.fromiter(map(len, self.shapes), np.int32, count)
        entries["offset"] = self.offsets
        entries["size"] = self.sizes
        entries["checksum"] = np.where(entries["shard"] < 0, 0, mask(np.asarray(self.checksums)))
        dims = np.fromiter(chain.from_iterable(self.shapes), np.int64)
        extras = list(map(self.extras.get, self.keys, repeat(b"")))
        buffers = entries.tobytes(), dims.tobytes(), join(extras), bounds_of(extras).tobytes()
        return PackedEntries(tuple(self.keys), *buffers)

    def sort(self) -> NewIndex:
        """The slow part of building the index. It is redone only if entries were added since."""
        if self._sorted is None or self._sorted[0] != len(self.keys):
            self._sorted = len(self.keys), NewIndex([(self.pack(), 0)])
        return self._sorted[1]


def renumbered(
    index: Index, content: Bytes, old_ids: list[int], new_ids: Sequence[int], count: int
) -> Bytes:
    """An index's content as it is, unless the data files had to take other names."""
    if old_ids == list(new_ids) and count == index.shard_count:
        return content
    view = memoryview(content)
    records = table.Table(lambda at, size: view[at : at + size], len(view)).read_all()
    header = messages.parse("BundleHeader", records.value(0))
    header.num_shards, header.save_id = count, os.urandom(_SAVE_ID_SIZE)
    # In a protobuf message, a field that comes again overrides the earlier one.
    pairs = zip(old_ids, new_ids, strict=True)
    endings = {old: encode_varints([_SHARD_ID_TAG, new]) for old, new in pairs}
    values = [header.SerializeToString()] + [
        bytes(records.value(row)) + endings.get(shard, b"")
        for row, shard in enumerate(index.entries["shard"].tolist(), 1)
    ]
    return table.build(records.keys(), join(values), bounds_of(values))
