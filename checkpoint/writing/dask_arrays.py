"""Dask arrays, saved and loaded by the workers that hold their blocks."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.bundle.layout import why_unsliceable
from tffs.checkpoint.reading.loading import with_reader
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.checkpoint.tensors.frameworks import is_dask_array_type
from tffs.checkpoint.tensors.values import Chunked
from tffs.checkpoint.writing.commit import MAX_SHARDS
from tffs.checkpoint.writing.ranks import Receipt, ShardedSave
from tffs.registry import filesystem_for
from tffs.vfs.stamp import Stamp, current_stamp

_GROUP_SIZE = 32 << 20  # Smaller blocks share a data file, though that may move them to a worker.
_STREAM_SIZE = 64 << 20


class _Place(NamedTuple):
    """Where a block belongs."""

    name: str
    dtype: np.dtype[Any]
    full_shape: Shape
    start: Shape
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def save_on_workers(
    prefix: str, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None
) -> str:
    """Each block becomes a slice. The caller writes the rest, and what TensorFlow cannot slice."""
    import dask

    spread = {name: value for name, value in tensors.items() if _is_spread(name, value)}
    rest = as_streams({name: value for name, value in tensors.items() if name not in spread})
    groups = _group(spread)
    save = ShardedSave(prefix, len(groups) + bool(rest), metadata=metadata)
    # Dask would take the tuples and dataclasses among its arguments apart.
    tasks = [
        dask.delayed(_GroupWriter(save, rank, places), name="tffs-save")(*blocks)
        for rank, (places, blocks) in enumerate(groups)
    ]
    receipts = [save.write(len(groups), rest)] if rest else []
    try:
        receipts += dask.compute(*tasks)
        return save.commit(receipts)
    except BaseException:
        save.abort(receipts)
        raise


def as_streams(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Has each Dask array pass through the caller in order, a piece at a time."""
    return {
        name: Chunked(_dtype_of(name, value), value.shape, _pieces(value))
        if is_dask_array_type(type(value))
        else value
        for name, value in tensors.items()
    }


def _dtype_of(name: str, array: Any) -> dtypes.DType:
    with errors.at(tensor=str(name)):
        if any(map(math.isnan, array.shape)):
            raise errors.InvalidArgumentError("its shape is unknown; call compute_chunk_sizes()")
        return dtypes.as_dtype(array.dtype)


def _pieces(array: Any) -> Iterator[Array]:
    if not array.ndim:
        yield np.asarray(array.compute(), array.dtype)
    elif array.size:
        rows = max(1, _STREAM_SIZE * len(array) // array.nbytes)
        for first in range(0, len(array), rows):
            yield array[first : first + rows].compute()


def _is_spread(name: str, value: Any) -> bool:
    if not is_dask_array_type(type(value)):
        return False
    dtype = _dtype_of(name, value)
    is_whole = value.npartitions == 1 and dtype.size > 0
    return bool(value.size) and (is_whole or not why_unsliceable(dtype, value.ndim))


def _group(arrays: Mapping[str, Any]) -> list[tuple[list[_Place], list[Any]]]:
    """The places and the delayed blocks of each rank."""
    total = sum(array.nbytes for array in arrays.values())
    limit = max(_GROUP_SIZE, 2 * total // (MAX_SHARDS - 2) + 1)  # Two neighbours exceed it.
    groups: list[tuple[list[_Place], list[Any]]] = []
    filled = sys.maxsize
    for name, array in arrays.items():
        starts = product(*(accumulate(lengths[:-1], initial=0) for lengths in array.chunks))
        blocks = array.to_delayed(optimize_graph=False).flat
        for start, shape, block in zip(starts, product(*array.chunks), blocks, strict=True):
            place = _Place(name, array.dtype, array.shape, start, shape)
            if filled + place.nbytes > limit:
                groups.append(([], []))
                filled = 0
            groups[-1][0].append(place)
            groups[-1][1].append(block)
            filled += place.nbytes
    return groups


class _GroupWriter:
    def __init__(self, save: ShardedSave, rank: int, places: list[_Place]) -> None:
        self._save, self._rank, self._places = save, rank, places

    def __call__(self, *blocks: Any) -> Receipt:
        size = sum(place.nbytes for place in self._places)
        with self._save.writer(self._rank, size=size) as writer:
            for (name, dtype, full_shape, start, shape), block in zip(
                self._places, blocks, strict=True
            ):
                if shape == full_shape:
                    writer.add(name, block, shape=shape, dtype=dtype)
                else:  # The commit finds any block that is not the size that Dask declared.
                    writer.add_slice(name, block, full_shape=full_shape, start=start, dtype=dtype)
        return writer.receipt


class _StoredArray:
    """A tensor of one version of a checkpoint, which any process can index."""

    def __init__(self, reader: CheckpointReader, name: str, stamp: Stamp | None) -> None:
        info = reader.info(name)
        self.shape, self.ndim, self.dtype = info.shape, len(info.shape), info.dtype.dtype
        self.source = paths.absolute(reader.prefix), name, stamp

    def __getitem__(self, index: Any) -> Array:
        prefix, name, stamp = self.source
        with _open_version(prefix, stamp) as reader:
            return np.asarray(reader.get_slice(name)[index], self.dtype)


def _stamp(reader: CheckpointReader) -> Stamp | None:
    url = reader.prefix + paths.INDEX_SUFFIX if reader.format == "V2" else reader.files()[0]
    return current_stamp(filesystem_for(url), url)


@contextlib.contextmanager
def _open_version(prefix: str, stamp: Stamp | None) -> Iterator[CheckpointReader]:
    """Opens the checkpoint, and raises unless it is still the version that `stamp` describes."""
    with CheckpointReader(prefix) as reader:
        if _stamp(reader) != stamp:
            raise errors.ReplacedError(
                "the checkpoint was replaced after load_dask; load it again", prefix
            )
        yield reader


def load_dask(
    path: uri.PathLike, names: Iterable[str] | str | None = None, *, chunks: Any = "auto"
) -> dict[str, Any]:
    """Returns all the tensors, or those named, as Dask arrays. Each block reads its own part.

    `chunks` is as in `dask.array.from_array`, or a mapping from tensor names to such values.
    """
    try:
        import dask.array
        from dask.tokenize import tokenize
    except ImportError as error:
        raise errors.UnimplementedError("load_dask needs the `dask` extra of tffs") from error

    wanted = None if names is None else [names] if isinstance(names, str) else list(names)
    is_by_name = isinstance(chunks, Mapping) and all(isinstance(key, str) for key in chunks)

    def as_dask(stored: _StoredArray, name: str) -> Any:
        cut = chunks.get(name, "auto") if is_by_name else chunks
        if cut == "auto" and (stored.dtype.hasobject or 0 in stored.shape):
            cut = -1
        key = f"tffs-load-{tokenize(stored.source, cut)}"
        meta = np.empty((0,) * stored.ndim, stored.dtype)
        return dask.array.from_array(stored, cut, name=key, fancy=False, meta=meta)

    def read(found: CheckpointReader) -> dict[str, Any]:
        with _open_version(found.prefix, stamp := _stamp(found)) as reader:
            chosen = reader if wanted is None else wanted
            return {name: as_dask(_StoredArray(reader, name, stamp), name) for name in chosen}

    return with_reader(path, read)
