"""Planning reads: small neighbours share a request, and a large extent is cut into ranges.

A plan is plain data, made without touching storage. `engine` runs it.
"""

from collections.abc import Iterator
from itertools import pairwise
from operator import mul
from typing import NamedTuple, Self

import numpy as np

from tffs.checkpoint.formats.store import Extent, Piece, Request, View, bytes_of
from tffs.checkpoint.tensors import boxes
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.ops import Capabilities
from tffs.runtime.memory import READ_BUDGET

_MIN_CHUNK_SIZE = 32 << 10
_MAX_CHUNK_SIZE = 1 << 20
_CHUNKS_PER_EXTENT = 256
_SMALL_SIZE = 256 << 10
_TINY_PER_GATHER = 450  # NumPy gives up the GIL to work on more than 500 items.
_GAPS_PER_GATHER = 16  # A buffer is still large enough that its request costs little.
_CACHED_SIZE = 2 << 20  # A local buffer of this size is still in the CPU's cache when it is copied.


class Limits(NamedTuple):
    """Sizes in bytes, derived from a back end's settings."""

    request: int
    """The largest read straight into the result."""
    buffered: int
    """The largest read into a buffer. Every thread may hold one."""
    small: int
    """Extents up to this size are read whole, together with their neighbours."""
    gap: int
    """The most unwanted bytes to read in order to save a request."""
    gathered: int
    """As `small`, for extents that become the result as they are, and so need no buffer."""
    zone: int
    """As `buffered`, for a gather of such extents that mostly have a request each."""

    @classmethod
    def of(cls, capabilities: Capabilities) -> Self:
        request, gap = capabilities.request_size, capabilities.merge_gap
        buffered = zone = min(request, READ_BUDGET // capabilities.concurrency)
        if not capabilities.remote:
            buffered = min(buffered, _CACHED_SIZE)
        small = min(buffered // 4, max(_SMALL_SIZE, 2 * gap))
        # A gather's requests go one after another, which is too slow for large remote ones.
        return cls(request, buffered, small, gap, small if capabilities.remote else request, zone)

    def for_result(self, sizes: Array) -> Self:
        """Returns the limits for gathering extents of these sizes, which become the result."""
        mean = int(sizes.sum()) // max(1, len(sizes))
        if mean > 2 * self.gap:  # Most have a request each, and so need no buffer.
            return self._replace(buffered=self.zone)
        enough = max(_TINY_PER_GATHER * mean, _GAPS_PER_GATHER * self.gap)
        return self._replace(buffered=min(self.buffered, self.small + enough))


class Range(NamedTuple):
    """One request for part of an extent."""

    start: int
    """Counted from the start of the extent."""
    size: int
    into: memoryview | None = None
    """The result's own memory, if the bytes can go straight there."""
    window: Array | None = None
    """Otherwise, the part of the result to copy from a buffer. None only verifies."""
    view: View | None = None
    """Where the window's elements lie in that buffer."""


class Gather(NamedTuple):
    """Small extents that lie near one another in one file. One thread reads them."""

    file: int
    rows: Array
    starts: Array
    stops: Array
    runs: list[tuple[int, int]]
    """For each request, the first and the end of its extents in the arrays above."""


def chunk_size_for(size: int) -> int:
    """Returns the bytes that each partial checksum of an extent of this size should cover."""
    chunk_size = 1 << max(0, (size - 1) // _CHUNKS_PER_EXTENT).bit_length()
    return min(max(chunk_size, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)


def view_of(piece: Piece) -> View:
    extent: Extent = piece.location
    return extent.view or View(0, boxes.c_strides(piece.box.shape, piece.dtype.size))


def reads_all(request: Request) -> bool:
    """Whether a request's ranges tile its extent, so that the extent's checksum verifies them."""
    piece, selection, out = request
    if out is None or (selection is None and piece.location.view is None):
        return True
    window, view = _in_storage_order(request)
    return out.size * piece.dtype.size == piece.location.size and _is_dense(window, view, piece)


def plan_stream(size: int, step: int) -> list[Range]:
    """Returns ranges that only pass an extent through its checksum."""
    return [Range(start, min(step, size - start)) for start in range(0, size, step)]


def plan_ranges(request: Request, limits: Limits, chunk_size: int = 1) -> list[Range]:
    """Returns the ranges that fill a request. Each covers whole chunks of its extent."""
    piece, extent = request.piece, request.piece.location
    if request.out is None:
        return plan_stream(extent.size, limits.buffered)
    out, view = _in_storage_order(request)
    is_same_layout = out.flags.c_contiguous and _is_dense(out, view, piece)
    is_same_type = out.dtype == piece.dtype.dtype and not extent.is_swapped
    if is_same_layout and is_same_type and chunk_size == 1:
        memory, step = bytes_of(out), limits.request
        parts = ((at, memory[at : at + step]) for at in range(0, len(memory), step))
        return [Range(view.offset + at, len(part), part) for at, part in parts]
    padding = 2 * (chunk_size - 1)
    limit, gap = max(limits.buffered - padding, padding), limits.gap + padding
    ranges = []
    for box, span in boxes.windows(
        boxes.whole(out.shape), view.strides, piece.dtype.size, limit, gap
    ):
        first = view.offset + sum(map(mul, box.start, view.strides))
        start = first - first % chunk_size
        stop = min(first + span + -(first + span) % chunk_size, extent.size)
        window = boxes.view(out, box.slices)
        ranges.append(Range(start, stop - start, None, window, View(first - start, view.strides)))
    return ranges


def plan_gathers(files: Array, offsets: Array, sizes: Array, limits: Limits) -> Iterator[Gather]:
    """Yields a `Gather` for each zone of a file that has any of these small extents."""
    if not len(files):
        return
    order = np.lexsort((offsets, files))
    files, starts, stops = files[order], offsets[order], (offsets + sizes)[order]
    zones = starts // (limits.buffered - limits.small)
    ends_zone = (files[1:] != files[:-1]) | (zones[1:] != zones[:-1])
    # Past this size, copying an extent out of a shared request costs more than its own request.
    is_alone = stops - starts > 2 * limits.gap
    ends_run = is_alone[1:] | is_alone[:-1] | (starts[1:] - stops[:-1] > limits.gap)
    for first, stop in _runs(ends_zone):
        zone, runs = slice(first, stop), _runs(ends_run[first : stop - 1])
        yield Gather(int(files[first]), order[zone], starts[zone], stops[zone], runs)


def _runs(is_last: Array) -> list[tuple[int, int]]:
    """Returns index ranges, given whether each item but the final one ends its range."""
    return list(pairwise([0, *(is_last.nonzero()[0] + 1).tolist(), len(is_last) + 1]))


def _in_storage_order(request: Request) -> tuple[Array, View]:
    """Returns the result with its axes in the stored order, and where its elements lie."""
    piece, selection, out = request
    assert out is not None
    offset, strides = view_of(piece)
    if selection is not None:
        offset += sum(map(mul, (chosen.start for chosen in selection), strides))
    if piece.location.view is not None:
        axes = sorted(range(out.ndim), key=strides.__getitem__, reverse=True)
        out, strides = out.transpose(axes), tuple(strides[axis] for axis in axes)
        selection = selection and tuple(selection[axis] for axis in axes)
    if selection is not None:
        steps = (chosen.step if len(chosen) > 1 else 1 for chosen in selection)
        strides = tuple(map(mul, steps, strides))
    return out, View(offset, strides)


def _is_dense(out: Array, view: View, piece: Piece) -> bool:
    """Whether the elements follow one another in the file, without gaps."""
    dense: Shape = boxes.c_strides(out.shape, piece.dtype.size)
    return all(n == 1 or a == b for n, a, b in zip(out.shape, view.strides, dense, strict=True))
