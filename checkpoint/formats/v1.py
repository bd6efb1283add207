"""V1 checkpoints: one table for each shard, with the values inside.

The empty key lists the slices in that file. Every other key is a slice's, and its value nests
`SavedTensorSlices.data` (2), `SavedSlice.data` (3) and one typed field of a `TensorProto`.
Block checksums are the only ones, so the unit of reading is a whole block.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint import messages
from tffs.checkpoint.formats import identify, table, wire
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.slices import Cut
from tffs.checkpoint.formats.store import (
    OpenCheckpoint,
    Piece,
    Report,
    Request,
    TensorInfo,
    decode_name,
    encode_name,
    is_possible_shape,
    read_range,
)
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.registry import filesystem_for
from tffs.runtime import parallel
from tffs.runtime.memory import READ_BUDGET

_SLICES_FIELD = 4
_RAW_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13, "uint32": 16, "uint64": 17}
_VARINT_FIELDS |= dict.fromkeys(["int32", "int16", "int8", "uint16", "uint8"], 7)
_VARINT_FIELDS |= dict.fromkeys(["qint32", "qint16", "qint8", "quint16", "quint8"], 7)


class _Tensor(NamedTuple):
    dtype: DType
    shape: Shape
    listings: list[tuple[str, Any]]
    """The URL of each file that has slices of it, with the `V1Tensor` message that lists them."""


class _Location(NamedTuple):
    url: str
    block: int
    key: bytes


class V1Checkpoint(OpenCheckpoint):
    format = "V1"

    def __init__(self, source: Source) -> None:
        self.url = source.prefix
        self._fs = filesystem_for(self.url)
        self._tables: dict[str, table.Table] = {}
        self._tensors: dict[str, _Tensor] = {}
        # Neighbouring tensors share a block, and are often asked for one after another.
        self._last_block: tuple[str, int, dict[bytes, memoryview]] = ("", 0, {})
        for url in source.v1_files:
            try:
                self._add_shard(url)
            except errors.NotFoundError:
                raise errors.NotFoundError("this shard of the checkpoint is missing", url) from None
            except errors.TffsError as error:
                raise error.at(url)
        self.names = sorted(self._tensors, key=encode_name)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def files(self) -> list[str]:
        return list(self._tables)

    def info(self, name: str) -> TensorInfo:
        dtype, shape, listings = self._tensors[name]
        count = sum(len(listed.slice) for _, listed in listings)
        slice_count = count if count > 1 else 0
        return TensorInfo(name, dtype, shape, math.prod(shape) * dtype.size, slice_count)

    def pieces(self, name: str) -> list[Piece]:
        dtype, shape, listings = self._tensors[name]
        pieces = []
        for url, listed in listings:
            cut = Cut(shape, listed.SerializeToString(), _SLICES_FIELD)
            for key, box in cut.slices(encode_name(name)):
                block = bisect_left(self._tables[url].last_keys, key)
                pieces.append(Piece(name, dtype, box, _Location(url, block, key)))
        return pieces

    def check_stored(self, piece: Piece) -> None:
        if piece.box.volume > table.MAX_SNAPPY_RATIO * self._block_size(*piece.location[:2]):
            raise _no_values(piece).at(piece.location.url, piece.name)

    def fill(self, requests: Sequence[Request], report: Report) -> None:
        by_block = defaultdict(list)
        for request in requests:
            by_block[request.piece.location[:2]].append(request)
        # Blocks that would strain the memory budget together are read one at a time.
        threads = min(self._fs.capabilities.concurrency, max(2, parallel.cpu_count()))
        small: list[parallel.Task] = []
        large: list[parallel.Task] = []
        for (url, block), group in by_block.items():
            tasks = small if self._block_size(url, block) * threads <= READ_BUDGET else large
            tasks.append(partial(self._fill_from_block, url, block, group, report))
        parallel.run(small, threads)
        parallel.run(large, 1)
        self.check_times({url for url, _ in by_block})  # Blocks written over these verify too.

    def close(self) -> None:
        self._last_block = ("", 0, {})
        super().close()

    def _add_shard(self, url: str) -> None:
        files = self.open_files
        file = files.get(url)
        if not identify.is_table(file):
            raise identify.not_a_table(file)
        self._tables[url] = table.Table(lambda *span: read_range(files.get(url), *span), file.size)
        header = self._read_block(url, 0).get(b"")
        if header is None:
            raise table.damaged("it is a table with no checkpoint header")
        if bytes(header[:1]) == b"\x08":
            raise errors.InvalidArgumentError("it is a V2 index, whose name must end in `.index`")
        meta = messages.parse("V1Header", header).meta
        messages.check_version(meta.versions)
        for listed in meta.tensor:
            name, dtype = decode_name(listed.name), dtypes.from_enum(listed.type)
            shape = tuple(dim.size for dim in listed.shape.dim)
            if listed.shape.unknown_rank or not is_possible_shape(shape, lib.MAX_RANK):
                raise table.damaged("its shape is impossible").at(url, name)
            tensor = self._tensors.setdefault(name, _Tensor(dtype, shape, []))
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                raise table.damaged("another shard gives it another dtype or shape").at(url, name)
            tensor.listings.append((url, listed))

    def _block_size(self, url: str, block: int) -> int:
        handles = self._tables[url].handles
        return (
            min(handles[block].size, self.open_files.get(url).size) if block < len(handles) else 0
        )

    def _read_block(self, url: str, block: int) -> dict[bytes, memoryview]:
        last_url, last_block, values = self._last_block
        if (last_url, last_block) != (url, block):
            self._last_block, values = ("", 0, {}), {}
            if self._block_size(url, block):
                records = self._tables[url].read_block(block)
                values = {key: records.value(n) for n, key in enumerate(records.keys())}
            self._last_block = (url, block, values)
        return values

    def _fill_from_block(
        self, url: str, block: int, requests: list[Request], report: Report
    ) -> None:
        try:
            values = self._read_block(url, block)
        except errors.DataLossError as error:
            for name in dict.fromkeys(request.piece.name for request in requests):
                report(errors.DataLossError(error.cause, url, name))
            return
        for request in requests:
            piece = request.piece
            try:
                request.deliver(_decode(piece, values.get(piece.location.key)))
            except (errors.DataLossError, errors.UnimplementedError) as error:
                report(error.at(url, piece.name))


def open_source(source: Source, verify: bool) -> V1Checkpoint:
    """Block checksums are always verified."""
    return V1Checkpoint(source)


def _no_values(piece: Piece) -> errors.DataLossError:
    return table.damaged(f"the stored values do not match slice {piece.box}")


def _decode(piece: Piece, record: memoryview | None) -> Array:
    if record is None:
        raise _no_values(piece)
    dtype, count = piece.dtype, piece.box.volume
    tensor = _field(_field(record, 2), 3)
    values: Array
    if dtype is dtypes.STRING:
        values = np.fromiter(messages.parse("V1Strings", tensor).string_val, object)
        is_exact = len(values) == count
    elif dtype.name in _RAW_FIELDS:
        packed = _field(tensor, _RAW_FIELDS[dtype.name])
        is_exact = len(packed) == count * dtype.size
        values = np.frombuffer(packed, dtype.dtype, len(packed) // dtype.size)
    elif dtype.name in _VARINT_FIELDS:
        packed = _field(tensor, _VARINT_FIELDS[dtype.name])
        numbers, used = wire.decode_varints(packed, count)
        is_exact = used == len(packed)
        values = numbers.astype(f"u{dtype.size}", copy=False).view(dtype.dtype)
    else:
        raise errors.UnimplementedError(f"V1 checkpoints have no encoding for {dtype.name}")
    if not is_exact:
        raise _no_values(piece)
    return values.reshape(piece.box.shape)


def _field(message: memoryview, number: int) -> memoryview:
    parts = list(wire.fields(message, number))
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
