"""Copying tensors aside, as fast as memory allows, so that their owner can go on changing them."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import ffi, lib
from tffs.checkpoint.formats.bundle.layout import ALIGNMENT
from tffs.checkpoint.formats.store import bytes_of
from tffs.checkpoint.tensors import boxes, dtypes, ties
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.frameworks import is_dask_array_type
from tffs.checkpoint.tensors.values import Chunked, ChunkStream, as_tensor
from tffs.runtime import parallel
from tffs.runtime.memory import advise

_SMALL_SIZE = 64 << 10
_MAX_COPIED_WITH_GIL = 500  # Elements. NumPy releases the GIL to copy more.
_PIECE_SIZE = 16 << 20
_MAX_SHARE_SIZE = 256 << 20  # Ctrl-C waits for the copy of one share.
_MAX_THREADS = 16
_PLAIN = frozenset(map(np.dtype, "?bBhHiIqQefd"))


class Snapshot(NamedTuple):
    """Names and values stay in two lists, so that the background thread builds the mapping."""

    names: list[str]
    values: list[Any]
    memory: mmap.mmap | None

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values, strict=True))


class Snapshots:
    """Reuses a released snapshot's memory, since touching new memory is slower than the copy."""

    def __init__(self) -> None:
        self._spare: mmap.mmap | None = None

    def take(self, tensors: Mapping[str, Any]) -> Snapshot:
        """Copies a flat mapping."""
        names, values = list(tensors), list(tensors.values())
        copies: list[Any] = [
            (value.copy() if value.size <= _MAX_COPIED_WITH_GIL else _copy_if_small(value))
            if type(value) is np.ndarray and value.dtype in _PLAIN
            else None
            for value in values
        ]
        large: dict[int, Array | Chunked] = {}
        pending = [number for number, copy in enumerate(copies) if copy is None]
        prepared = ties.prepare({names[number]: values[number] for number in pending})
        for number, value in zip(pending, prepared.values(), strict=True):
            try:
                if _is_large_stream(value):
                    large[number] = value
                    continue
                copies[number] = _copy_lazy(value)
                if copies[number] is None:
                    array = _as_array(value)
                    copies[number] = (
                        array.copy() if array.dtype.hasobject else _copy_if_small(array)
                    )
                    if copies[number] is None:
                        large[number] = array
            except errors.TffsError as error:
                raise error.at(tensor=str(names[number]))
        if not large:
            return Snapshot(names, copies, None)
        memory = self._reserve(sum(map(_padded_size, large.values())))
        named = [(str(names[number]), value) for number, value in large.items()]
        for number, copy in zip(large, _copy_into(memory, named), strict=True):
            copies[number] = copy
        return Snapshot(names, copies, memory)

    def release(self, snapshot: Snapshot) -> None:
        """The system may take the memory back, should it run short before the next snapshot."""
        snapshot.values.clear()
        if snapshot.memory is not None:
            advise(snapshot.memory, "MADV_FREE")
            self._spare = snapshot.memory

    def _reserve(self, size: int) -> mmap.mmap:
        memory, self._spare = self._spare, None
        if memory is None or not size <= len(memory) <= 2 * size:
            del memory
            try:
                memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except OSError as error:
                raise errors.ResourceExhaustedError(
                    f"no memory for a snapshot of {size:,} bytes; `save` needs none"
                ) from error
            advise(memory, "MADV_HUGEPAGE")
        return memory


def _size_of(value: Array | Chunked) -> int:
    return math.prod(map(int, value.shape)) * dtypes.as_dtype(value.dtype).size


def _padded_size(value: Array | Chunked) -> int:
    return _size_of(value) + -_size_of(value) % ALIGNMENT


def _is_large_stream(value: Any) -> bool:
    """Whether its chunks, as from an accelerator, go straight into the snapshot's memory."""
    is_stream = isinstance(value, Chunked) and not dtypes.as_dtype(value.dtype).is_quantized
    return is_stream and _size_of(value) >= _SMALL_SIZE


def _copy_if_small(array: Array) -> Array | None:
    """Keeps the GIL, since getting it back from a busy thread takes 5 ms."""
    is_small = array.nbytes < _SMALL_SIZE
    return np.ndarray(array.shape, array.dtype, array.tobytes()) if is_small else None


def _copy_into(memory: mmap.mmap, values: Iterable[tuple[str, Array | Chunked]]) -> list[Array]:
    """Each thread copies its share of the contiguous arrays in one call, which needs no GIL."""
    copies, spans, tasks, offset = [], [], [], 0
    for name, value in values:
        dtype = dtypes.as_dtype(value.dtype).dtype if isinstance(value, Chunked) else value.dtype
        copies.append(copy := np.ndarray(value.shape, dtype, memory, offset))
        if isinstance(value, Chunked):  # On this thread, whose device and stream are the user's.
            _drain(name, value.chunks, copy)
        elif value.flags.c_contiguous:
            spans.append((offset, value.nbytes, ffi.from_buffer(bytes_of(value))))
        else:
            for box in boxes.split(boxes.whole(value.shape), value.itemsize, _PIECE_SIZE):
                tasks.append(partial(np.copyto, copy[box.slices], value[box.slices]))
        offset += _padded_size(value)
    threads = min(parallel.cpu_count(), _MAX_THREADS)
    share = min(max(_PIECE_SIZE, -(-offset // threads)), _MAX_SHARE_SIZE)
    copy_part = partial(
        lib.copy_spans, ffi.from_buffer(memory), ffi.new("Span[]", spans), len(spans)
    )
    tasks += [partial(copy_part, start, start + share) for start in range(0, offset, share)]
    parallel.run(tasks, threads)
    return copies


def _drain(name: str, chunks: Iterable[Any], out: Array) -> None:
    rest = out.reshape(-1)
    with errors.at(tensor=name):
        for chunk in ChunkStream(chunks, dtypes.as_dtype(out.dtype), out.shape):
            np.copyto(rest[: chunk.size].reshape(chunk.shape), chunk)
            rest = rest[chunk.size :]


def _copy_lazy(value: Any) -> Any:
    """Chunks are drawn now, since their source may change. None if the value is not lazy."""
    if isinstance(value, Chunked):
        return value._replace(chunks=[_as_array(chunk).copy() for chunk in value.chunks])
    if isinstance(value, ties.Tie):
        return value
    if isinstance(value, Iterator):
        return iter([_as_array(chunk).copy() for chunk in value])
    return value.copy() if is_dask_array_type(type(value)) else None


def _as_array(value: Any) -> Array:
    """A quantized tensor becomes a record of one field, as in TensorFlow, to keep its dtype."""
    dtype, array = as_tensor(value)
    return array.view([(dtype.name, array.dtype)]) if dtype.is_quantized else array
