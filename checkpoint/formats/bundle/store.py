"""V2 checkpoints ("bundles"): an index, and data files of bare payloads."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, Self

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import identify, paths, probing, table
from tffs.checkpoint.formats.bundle import objects
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE, Entry, Index
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.slices import Cut
from tffs.checkpoint.formats.store import (
    FREE_SIZE,
    MAX_ARRAY_RANK,
    Chunks,
    Columns,
    Extent,
    OpenCheckpoint,
    Piece,
    ReadRange,
    Request,
    TensorInfo,
    check_sharing,
    decode_name,
    read_range,
)
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.registry import filesystem_for
from tffs.runtime.caching import cached_property
from tffs.vfs.open_files import OpenFiles
from tffs.vfs.stamp import Stamp, current_stamp, stamp_of

_UNSEEN_READ_LIMIT = 32 << 20  # A larger file must show the magic before it is read.
_MAX_CHUNK_SIZE = 16 << 20
_CUTS_KEPT = 64
_MAX_SHARDS_TOLD_APART = 1 << 20
_TINY_SIZE = 128 << 10  # An index of up to this size is kept in memory.
_SMALL_DATA_SIZE = 2 << 20  # Up to this size, another request costs more than the bytes.
_MAX_HELD_DATA_SIZE = 16 << 20  # Small data files stay in memory while they are open.


def open_source(source: Source, verify: bool) -> "BundleCheckpoint":
    return BundleCheckpoint(source.prefix, verify)


def objection(info: TensorInfo, values: object = None) -> str | None:
    """Says why a bundle cannot hold a tensor, if it cannot."""
    if info.name < "\1":
        return "its name"
    return None if info.dtype.is_readable and info.dtype in dtypes.ALL else info.dtype.name


def _read_index(url: str) -> tuple[table.Records, Stamp, bytes | None]:
    """Also returns the content, if it is tiny and has a version."""
    with probing.open_file(url) as file:
        if file.size > _UNSEEN_READ_LIMIT and not identify.is_table(file):
            raise identify.not_a_table(file)
        table.check_size(file.size, table.MAX_INDEX_SIZE)
        content = read_range(file, 0, file.size)
        if not identify.has_magic(content):
            raise identify.not_a_table(file)
        stamp = stamp_of(file, content)
    records = table.Table(lambda at, size: content[at : at + size], len(content)).read_all()
    kept = bytes(content) if stamp.version and len(content) <= _TINY_SIZE else None
    return records, stamp, kept


def _check_stamp(prefix: str, stamp: Stamp) -> None:
    if current_stamp(filesystem_for(prefix), prefix + paths.INDEX_SUFFIX) != stamp:
        raise errors.replaced(prefix)


class BundleCheckpoint(OpenCheckpoint):
    format = "V2"

    def __init__(self, prefix: str, verify: bool) -> None:
        self.url = url = prefix + paths.INDEX_SUFFIX
        self._prefix = prefix
        self._verify = verify
        self._urls: dict[int, str] = {}
        self._cut = lru_cache(_CUTS_KEPT)(Cut)  # A model's layers tend to be cut alike.
        fs = filesystem_for(prefix)
        with errors.at(url):
            records, self._stamp, self._content = _read_index(url)
            self.index = Index(records)
            del records
            self._listed_rows, self.names = self._find_listed()
            self._check_sharing()
        # Without checksums, only the index can show that a data file is from a later save.
        check = partial(_check_stamp, prefix, self._stamp)
        self.open_files = OpenFiles(fs) if verify else OpenFiles(fs, check)
        self.open_files.check_index = check
        if fs.capabilities.remote:
            size = int((self.index.entries["offset"] + self.index.entries["size"]).max(initial=0))
            if size <= _SMALL_DATA_SIZE and size * len(self.used_shards()) <= _MAX_HELD_DATA_SIZE:
                self.open_files.small_size = size

    @property
    def metadata(self) -> dict[str, Any]:
        return self.index.metadata

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    def shapes(self) -> list[list[int]]:
        return self.index.shapes(self._listed_rows)

    def dtypes(self) -> list[DType]:
        return list(self._dtypes.tolist())

    def files(self) -> list[str]:
        return [*map(self._data_url, self.used_shards()), self.url]

    def used_shards(self) -> list[int]:
        entries = self.index.entries
        return sorted(set(entries["shard"][entries["slice_count"] == 0].tolist()))

    def over_copies(self, prefix: str, urls: Mapping[int, str]) -> Self:
        """Returns a checkpoint with this index that reads each used shard from another URL."""
        store = copy.copy(self)
        store._urls, store._verify = dict(urls), True
        store.url, store.open_files = prefix + paths.INDEX_SUFFIX, OpenFiles(filesystem_for(prefix))
        store.open_files.small_size = self.open_files.small_size
        return store

    def info(self, name: str) -> TensorInfo:
        row = self._row(name)
        entry = self.index.entry(row)
        dtype = dtypes.from_enum(entry.dtype)
        nbytes = entry.elements * dtype.size or entry.size
        if entry.slice_count and not dtype.size:
            nbytes = sum(piece.location.size for piece in self.pieces(name))
        return TensorInfo(name, dtype, self.index.shape(row), nbytes, entry.slice_count)

    def infos(self) -> list[TensorInfo]:
        """Builds them from the index's columns, which is several times faster than `info`."""
        sizes = self._listed["size"].tolist()
        columns = zip(self.names, self.dtypes(), map(tuple, self.shapes()), sizes, repeat(0))
        infos = list(map(TensorInfo._make, columns))
        for number in np.flatnonzero(~self._is_plain).tolist():
            name = self.names[number]
            try:
                infos[number] = self.info(name)
            except errors.TffsError as error:
                raise error.at(self.url, name)
        return infos

    def pieces(self, name: str) -> list[Piece]:
        row = self._row(name)
        entry = self.index.entry(row)
        if not entry.slice_count:
            return [self._piece(name, boxes.whole(self.index.shape(row)), row, entry)]
        return self._stored_slices(name, row, None)

    def pieces_near(self, name: str, selection: boxes.Selection) -> list[Piece]:
        return self._stored_slices(name, self._row(name), selection)

    def _stored_slices(self, name: str, row: int, near: boxes.Selection | None) -> list[Piece]:
        index, entry, pieces = self.index, self.index.entry(row), []
        for stored, box in self._slices(row, near):
            if stored is None:
                raise table.damaged(f"slice {box} is listed but not stored")
            slice_entry = index.entry(stored)
            if slice_entry.dtype != entry.dtype or index.shape(stored) != box.shape:
                raise table.damaged(f"slice {box} is stored with another dtype or shape")
            pieces.append(self._piece(name, box, stored, slice_entry))
        return pieces

    def columns(self, names: Sequence[str], max_size: int) -> Columns:
        entries, listed = self._listed, np.arange(len(names))
        if names is not self.names:
            listed = np.fromiter(map(self._positions.__getitem__, names), np.int64, len(names))
        positions = np.flatnonzero(self._is_plain[listed] & (entries["size"][listed] <= max_size))
        is_all = names is self.names and len(positions) == len(entries)
        chosen = slice(None) if is_all else listed[positions]  # A slice copies no column.
        rows, shards = self._listed_rows[chosen], entries["shard"][chosen]
        return Columns(
            positions,
            shards,
            entries["offset"][chosen],
            entries["size"][chosen],
            entries["checksum"][chosen],
            np.broadcast_to(0, len(rows)),
            self._dtypes[chosen],
            lambda some: self.index.shapes(rows[some]),
            {shard: self._data_url(shard) for shard in set(shards.tolist())},
        )

    def read_index_file(self) -> bytes | bytearray:
        """Returns the bytes of the index that was opened, or raises `ReplacedError`."""
        if self._content is not None:
            return self._content
        with probing.open_file(self.url) as file:
            content = file.read(0, file.size, bulk=True)
            if stamp_of(file, content) != self._stamp:
                raise errors.replaced(self._prefix)
        if not self._stamp.version:  # Then nothing pinned the read to one version.
            self.check_current()
        return content

    def check_current(self) -> None:
        _check_stamp(self._prefix, self._stamp)

    def _data_url(self, shard: int) -> str:
        if shard not in self._urls:
            self._urls[shard] = paths.data_url(self._prefix, shard, self.index.shard_count)
        return self._urls[shard]

    def _piece(self, name: str, box: boxes.Box, row: int, entry: Entry) -> Piece:
        dtype, order = dtypes.from_enum(entry.dtype), self.index.byte_order
        if entry.size != entry.elements * dtype.size if dtype.size else entry.size < entry.elements:
            raise table.damaged(f"its {entry.size} bytes do not match shape {list(box.shape)}")
        place = self._data_url(entry.shard), entry.offset, entry.size, entry.checksum
        if not dtype.size:
            decode = partial(_decode_objects, order, self._verify)
            return Piece(name, dtype, box, Extent(*place, decode=decode))
        chunks = self._chunks(row, entry) if entry.size >= LARGE_SIZE else None
        return Piece(name, dtype, box, Extent(*place, 0, chunks, order == ">"))

    def _chunks(self, row: int, entry: Entry) -> Chunks | None:
        """Returns the chunk checksums that tffs added to an entry, if they agree with it."""
        extras = self.index.extras(row)
        size, stored = extras.chunk_size, extras.running_crcs
        if not 0 < size <= _MAX_CHUNK_SIZE or len(stored) != 4 * -(-entry.size // size):
            return None
        running = np.frombuffer(bytes(4) + stored, "<u4")
        return Chunks(size, running) if running[-1] == entry.checksum else None

    def _check_sharing(self) -> None:
        entries = self.index.entries
        if (claimed := entries["size"].sum(dtype=float)) > FREE_SIZE:
            shards = np.minimum(entries["shard"], _MAX_SHARDS_TOLD_APART)
            ends = np.zeros(shards.max() + 1, np.int64)
            np.maximum.at(ends, shards, entries["offset"] + entries["size"])
            check_sharing(claimed, ends.sum(dtype=float))

    def _row(self, name: str) -> int:
        return int(self._listed_rows.item(self._positions[name]))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def _listed(self) -> Array:
        """The entry of each name. The columns below follow it."""
        index = self.index
        is_usual = self.names is index.names
        return index.entries[slice(index.first_named, None) if is_usual else self._listed_rows]

    @cached_property
    def _dtype_table(self) -> tuple[list[DType], Array]:
        """The distinct dtypes, and each row's position among them."""
        numbers = self._listed["dtype"]
        distinct = np.unique(numbers)
        positions = np.searchsorted(distinct, numbers).astype(np.min_scalar_type(len(distinct)))
        return list(map(dtypes.from_enum, distinct.tolist())), positions

    @cached_property
    def _dtypes(self) -> Array:
        distinct, positions = self._dtype_table
        return np.fromiter(distinct, object, len(distinct)).take(positions)

    @cached_property
    def _is_plain(self) -> Array:
        """Which rows are whole numeric tensors whose stored bytes are their bytes in memory."""
        entries, (distinct, positions) = self._listed, self._dtype_table
        item_sizes = np.array([dtype.size for dtype in distinct], np.int64)[positions]
        is_plain: Array = (item_sizes > 0) & (entries["size"] == entries["elements"] * item_sizes)
        is_plain &= (entries["slice_count"] == 0) & (entries["rank"] <= MAX_ARRAY_RANK)
        return is_plain & (self.index.byte_order == "<")

    def _slices(self, row: int, near: boxes.Selection | None) -> list[tuple[int | None, boxes.Box]]:
        """Returns the row, if there is one, and the box of each slice that an entry lists."""
        index = self.index
        listed = self._cut(index.shape(row), index.serialized_extras(row)).slices(
            index.key(row), near
        )
        rows = index.find(key for key, _ in listed)
        return list(zip(rows, (box for _, box in listed), strict=True))

    def _find_listed(self) -> tuple[Array, list[str]]:
        """Returns the row and the name of every entry but those of listed slices."""
        index, slice_counts = self.index, self.index.entries["slice_count"]
        if not index.first_named or index.first_named == slice_counts.sum():
            return np.arange(index.first_named, len(slice_counts)), index.names
        of_slices: set[int | None] = set()
        for row in np.flatnonzero(slice_counts).tolist():
            with errors.at(tensor=decode_name(index.key(row))):
                of_slices.update(stored for stored, _ in self._slices(row, None))
        rows = [row for row in range(len(slice_counts)) if row not in of_slices]
        return np.array(rows, np.int64), [decode_name(index.key(row)) for row in rows]


def _decode_objects(byte_order: str, verify: bool, request: Request, read: ReadRange) -> None:
    piece, extent = request.piece, request.piece.location
    arguments = read, extent.size, piece.box.volume, extent.checksum if verify else None
    if piece.dtype is dtypes.STRING:
        request.deliver_batches(
            objects.decode_strings(*arguments, byte_order, request.flat_objects())
        )
    elif byte_order == ">":
        raise errors.UnimplementedError("big-endian variants cannot be read")
    else:
        request.deliver_batches(objects.decode_variants(*arguments))
