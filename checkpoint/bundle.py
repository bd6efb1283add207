"""V2 checkpoints ("bundles"): an index, and data files of bare payloads."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tffs import errors
from tffs.checkpoint import boxes, dtypes, paths
from tffs.checkpoint.bundle_data import MAX_ARRAY_RANK, BundleData
from tffs.checkpoint.dtypes import Array, DType
from tffs.checkpoint.formats import identify, table
from tffs.checkpoint.formats.index import Index, decode_name, encode_name
from tffs.checkpoint.formats.slices import decode_slice
from tffs.checkpoint.stamp import Stamp, current_stamp, stamp_of
from tffs.checkpoint.store import (
    Piece,
    Report,
    Request,
    Store,
    TensorInfo,
    raise_fault,
    read_range,
)
from tffs.filesystem import Filesystem
from tffs.registry import filesystem_for

_UNSEEN_READ_LIMIT = 32 << 20  # A larger file must show the magic before it is read.
_ITEM_SIZES = np.array([0, *(dtype.size for dtype in dtypes.ALL), 0])


def _read_index(fs: Filesystem, url: str) -> tuple[Index, Stamp]:
    with fs.new_random_access_file(url) as file:
        if file.size > _UNSEEN_READ_LIMIT and not identify.is_table(file):
            raise identify.not_a_table(file)
        table.check_size(file.size, table.MAX_INDEX_SIZE)
        content = read_range(file, 0, file.size)
        if not identify.has_magic(content):
            raise identify.not_a_table(file)
        stamp = stamp_of(file, content)
    records = table.Table(lambda at, size: content[at : at + size], len(content)).read_all()
    return Index(records), stamp


class BundleStore(Store):
    format = "V2"

    def __init__(self, prefix: str, verify: bool) -> None:
        self.url = url = prefix + paths.INDEX_SUFFIX
        fs = filesystem_for(prefix)
        try:
            self._index, stamp = _read_index(fs, url)
            self._listed_rows = self._find_listed_rows()
        except errors.TffsError as error:
            raise error.at(url)

        def check_current() -> None:
            if current_stamp(fs, url) != stamp:
                raise errors.ReplacedError(
                    "the checkpoint was replaced or deleted while it was open; open it again",
                    prefix,
                )

        self._check_current = check_current
        self._data = BundleData(fs, prefix, self._index, verify, check_current)
        keys = self._index.keys
        is_all_listed = len(self._listed_rows) == len(keys)
        self.names = keys if is_all_listed else [keys[row] for row in self._listed_rows.tolist()]

    @property
    def metadata(self) -> dict[str, Any]:
        return self._index.metadata

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def shapes(self) -> list[list[int]]:
        return self._index.shapes(self._listed_rows)

    def dtypes(self) -> list[DType]:
        numbers = self._index.entries["dtype"][self._listed_rows].tolist()
        return list(map({n: dtypes.from_enum(n) for n in set(numbers)}.__getitem__, numbers))

    def files(self) -> list[str]:
        entries = self._index.entries
        shards = sorted(set(entries["shard"][entries["slice_count"] == 0].tolist()))
        return [*map(self._data.url, shards), self.url]

    def info(self, name: str) -> TensorInfo:
        row = self._rows[name]
        entry = self._index.entry(row)
        dtype = dtypes.from_enum(entry.dtype)
        nbytes = entry.elements * dtype.size or entry.size
        if entry.slice_count and not dtype.size:
            nbytes = sum(self._index.entry(piece.location).size for piece in self.pieces(name))
        return TensorInfo(name, dtype, self._index.shape(row), nbytes, entry.slice_count)

    def pieces(self, name: str) -> list[Piece]:
        index, row = self._index, self._rows[name]
        entry, shape = index.entry(row), index.shape(row)
        dtype = dtypes.from_enum(entry.dtype)
        if not entry.slice_count:
            return [Piece(name, dtype, boxes.whole(shape), row)]
        pieces = []
        for key, box in self._slices(row):
            stored = index.rows.get(key)
            if stored is None:
                raise table.damaged(f"slice {box} is listed but not stored")
            if index.entry(stored).dtype != entry.dtype or index.shape(stored) != box.shape:
                raise table.damaged(f"slice {box} is stored with another dtype or shape")
            pieces.append(Piece(name, dtype, box, stored))
        return pieces

    def check_stored(self, pieces: Sequence[Piece], report: Report) -> list[Piece]:
        return self._data.check_stored(pieces, report)

    def fill(self, requests: Sequence[Request], report: Report) -> None:
        self._data.fill(requests, report)

    def read_plain(self, names: Sequence[str] | None, mmap: bool) -> dict[str, Array | None]:
        if names is None:
            names, rows = self.names, self._listed_rows
        else:
            rows = np.fromiter(map(self._rows.__getitem__, names), np.int64, len(names))
        arrays = np.empty(len(rows), object)
        is_plain = self._is_plain[rows]
        is_small = self._index.entries["size"][rows] <= self._data.small_size
        small = np.flatnonzero(is_plain & is_small)
        arrays[small] = self._data.read_small_arrays(rows[small])
        if mmap:
            large = np.flatnonzero(is_plain & ~is_small).tolist()
            pieces = [piece for number in large for piece in self.pieces(names[number])]
            for number, array in zip(large, self._data.map(pieces, raise_fault), strict=True):
                arrays[number] = array
        return dict(zip(names, arrays.tolist(), strict=True))

    def read_one_plain(self, name: str) -> Array | None:
        row = self._rows[name]
        return self._data.read_small_array(row) if self._is_plain[row] else None

    def verify_plain(self, report: Report) -> list[str]:
        rows = self._listed_rows
        is_small = self._index.entries["size"][rows] <= self._data.small_size
        is_easy = self._is_plain[rows] & is_small
        self._data.verify_small(rows[is_easy], report)
        return [self._index.keys[row] for row in rows[~is_easy].tolist()]

    def check_current(self) -> None:
        self._check_current()

    def close(self) -> None:
        self._data.close()

    @cached_property
    def _rows(self) -> dict[str, int]:
        if self.names is self._index.keys:
            return self._index.rows
        return dict(zip(self.names, self._listed_rows.tolist(), strict=True))

    @cached_property
    def _is_plain(self) -> Array:
        """Which rows are whole numeric tensors whose stored bytes are their bytes in memory."""
        entries = self._index.entries
        item_sizes = _ITEM_SIZES.take(entries["dtype"], mode="clip")
        is_plain: Array = (item_sizes > 0) & (entries["size"] == entries["elements"] * item_sizes)
        is_plain &= (entries["slice_count"] == 0) & (entries["rank"] <= MAX_ARRAY_RANK)
        return is_plain & (self._index.byte_order == "<")

    def _slices(self, row: int) -> list[tuple[str, boxes.Box]]:
        name, shape = encode_name(self._index.keys[row]), self._index.shape(row)
        decoded = (decode_slice(name, shape, one) for one in self._index.extras(row).slices)
        return [(decode_name(key), box) for key, box in decoded]

    def _find_listed_rows(self) -> Array:
        """Every row but those of slices, whose keys start with NUL and so come first."""
        keys, slice_counts = self._index.keys, self._index.entries["slice_count"]
        first_named = bisect_left(keys, "\1")
        if not first_named or first_named == slice_counts.sum():
            return np.arange(first_named, len(keys))
        slice_keys: set[str] = set()
        for row in np.flatnonzero(slice_counts).tolist():
            try:
                slice_keys.update(key for key, _ in self._slices(row))
            except errors.TffsError as error:
                raise error.at(tensor=keys[row])
        return np.array([row for row, key in enumerate(keys) if key not in slice_keys], np.int64)
