"""Reading one large numeric piece in parallel ranges, verifying each while it is in the cache."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np

from tffs.checkpoint import boxes
from tffs.checkpoint.boxes import Box
from tffs.checkpoint.dtypes import Array, DType, Shape
from tffs.checkpoint.formats.crc import accumulate, crc
from tffs.checkpoint.store import Request, read_exactly
from tffs.files import RandomAccessFile
from tffs.ops import Capabilities
from tffs.parallel import Task

_MIN_TASK_SIZE = 8 << 20  # Threads that share a huge page would wait for each other's faults.
_MIN_CHUNK_SIZE = 32 << 10
_MAX_CHUNK_SIZE = 1 << 20
_CHUNKS_PER_PIECE = 256


class Chunks(NamedTuple):
    """A piece's checksum up to each multiple of `size`, from 0, and then up to its end.

    Any run of chunks can be verified by continuing from the checksum before it.
    """

    size: int
    running: Array


def chunk_size_for(piece_size: int) -> int:
    size = 1 << max(0, (piece_size - 1) // _CHUNKS_PER_PIECE).bit_length()
    return min(max(size, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)


class Scratch(threading.local):
    """One reusable buffer for each thread."""

    _memory = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if len(self._memory) < size:
            self._memory = np.empty(size, np.uint8).data
        return self._memory[:size]


def to_native_order(data: memoryview | bytearray, dtype: DType) -> None:
    """Swaps big-endian numbers in place; each half of a complex number by itself."""
    width = dtype.size // 2 if dtype.is_complex else dtype.size
    np.frombuffer(data, f"u{width}").byteswap(inplace=True)


def bytes_of(array: Array) -> memoryview:
    """A flat view of a C-contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8).data


class Transfer:
    """Plans the tasks that read a stored piece. After they ran, `is_sound` gives the verdict."""

    def __init__(
        self,
        file: Callable[[], RandomAccessFile],
        offset: int,
        size: int,
        checksum: int | None,
        is_swapped: bool,
        capabilities: Capabilities,
        scratch: Scratch,
    ) -> None:
        self._file = file
        self._offset = offset
        self._size = size
        self._checksum = checksum
        self._is_swapped = is_swapped
        self._request_size = capabilities.request_size
        self._merge_gap = capabilities.merge_gap
        self._scratch = scratch
        self._parts: dict[int, tuple[int, int]] = {}  # From start to checksum and size.
        self._has_bad_chunk = False

    def whole(self, request: Request) -> Iterator[Task]:
        out, dtype = request.out, request.piece.dtype
        if out is None:
            yield from self._in_order(self._request_size, None)
        elif out.flags.c_contiguous and out.dtype == dtype.dtype and not self._is_swapped:
            yield from self._in_order(self._request_size, bytes_of(out))
        else:
            strides = boxes.c_strides(out.shape, dtype.size)
            for window in self._windows(out, 0, strides, dtype, self._request_size, np.inf):
                yield partial(self._copy_window, *window, strides, dtype, None)

    def partial(self, request: Request, chunks: Chunks | None) -> Iterator[Task]:
        """Reads only the chunks that the selection touches. Without `chunks`, verifies nothing."""
        piece, selection, out = request
        assert selection is not None and out is not None
        dense = boxes.c_strides(piece.box.shape, piece.dtype.size)
        first = sum(map(mul, (chosen.start for chosen in selection), dense))
        steps = (chosen.step if len(chosen) > 1 else 1 for chosen in selection)
        strides = tuple(map(mul, steps, dense))
        chunk_size = chunks.size if chunks else 0
        limit = max(self._request_size, 4 * chunk_size)
        max_gap = self._merge_gap + 2 * chunk_size
        for window in self._windows(out, first, strides, piece.dtype, limit, max_gap):
            yield partial(self._copy_window, *window, strides, piece.dtype, chunks)

    def survey(self) -> Iterator[Task]:
        """Streams the piece through its checksum, after which `chunks` are known."""
        return self._in_order(chunk_size_for(self._size), None, keep_steps=True)

    def mapped(self, data: memoryview) -> Iterator[Task]:
        def check(start: int) -> None:
            part = data[start : start + _MIN_TASK_SIZE]
            self._parts[start] = crc(part), len(part)

        return (partial(check, start) for start in range(0, self._size, _MIN_TASK_SIZE))

    def chunks(self) -> Chunks:
        return Chunks(chunk_size_for(self._size), np.array([0, *self._running()], np.uint32))

    def is_sound(self) -> bool:
        if self._checksum is None or not self._parts:
            return not self._has_bad_chunk
        return self._running()[-1] == self._checksum

    def _running(self) -> list[int]:
        return accumulate(self._parts[start] for start in sorted(self._parts))

    def _in_order(
        self, step: int, out: memoryview | None, keep_steps: bool = False
    ) -> Iterator[Task]:
        request_size = max(step, self._request_size // step * step)

        def read(start: int, stop: int) -> None:
            file, running = self._file(), 0
            for at in range(start, stop, request_size):
                size = min(request_size, stop - at)
                data = self._scratch.take(size) if out is None else out[at : at + size]
                read_exactly(file, self._offset + at, data)
                if keep_steps:
                    for inner in range(0, size, step):
                        chunk = data[inner : inner + step]
                        self._parts[at + inner] = crc(chunk), len(chunk)
                elif self._checksum is not None:
                    running = crc(data, running)
            if not keep_steps:
                self._parts[start] = running, stop - start

        span = max(1, _MIN_TASK_SIZE // request_size) * request_size
        for start in range(0, self._size, span):
            yield partial(read, start, min(start + span, self._size))

    @staticmethod
    def _windows(
        out: Array, first: int, strides: Shape, dtype: DType, limit: int, max_gap: float
    ) -> Iterator[tuple[int, int, Array]]:
        """The start and size of each byte range to read, and the part of `out` that it fills."""
        everything = Box((0,) * out.ndim, out.shape)
        for box, span in boxes.windows(everything, strides, dtype.size, limit, max_gap):
            yield first + sum(map(mul, box.start, strides)), span, boxes.view(out, box.slices)

    def _copy_window(
        self, start: int, size: int, out: Array, strides: Shape, dtype: DType, chunks: Chunks | None
    ) -> None:
        low, high = start, start + size
        if chunks:
            first, stop = low // chunks.size, -(-high // chunks.size)
            low, high = first * chunks.size, min(stop * chunks.size, self._size)
        data = read_exactly(self._file(), self._offset + low, self._scratch.take(high - low))
        if chunks:
            if crc(data, int(chunks.running[first])) != chunks.running[stop]:
                self._has_bad_chunk = True
        elif self._checksum is not None:
            self._parts[start] = crc(data), size
        data = data[start - low :][:size]
        if self._is_swapped:
            to_native_order(data, dtype)
        np.copyto(out, np.ndarray(out.shape, dtype.dtype, data, 0, strides), casting="unsafe")
