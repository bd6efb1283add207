"""Turning requests for pieces into the steps that read, verify and deliver them."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import fetching, planner
from tffs.checkpoint.formats.fetching import Fetch, Payload, Step, start_gather
from tffs.checkpoint.formats.planner import Gather, Limits, Range
from tffs.checkpoint.formats.store import (
    NO_CHECKSUM,
    Chunks,
    Columns,
    Extent,
    OpenCheckpoint,
    Piece,
    Report,
    Request,
    raise_fault,
    read_range,
)
from tffs.checkpoint.formats.verifier import Tally, Verifier
from tffs.checkpoint.tensors.casts import cast_each, copy_values
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.registry import filesystem_for
from tffs.runtime import buffers
from tffs.runtime.memory import Arena

_array_over: Callable[..., Array] = np.ndarray
_MAPPED_STEP = 8 << 20
_TINY_SIZE = 4 << 10
_THREADS_FOR_TINY = 4  # More would only leave more freed buffers in the allocator's heaps.

Tallies = dict[tuple[str, int], Tally]
"""By file and offset."""


class ColumnReads(NamedTuple):
    """The planned reads of `Columns`, which `Engine.fill` runs."""

    steps: Sequence[Step] = ()
    unsummed: Sequence[Extent] = ()
    """An extent without a checksum from each file that has any."""
    are_tiny: bool = False
    """Whether their time goes to Python's work for each tensor, which threads cannot share."""

    def joined(self, other: "ColumnReads") -> "ColumnReads":
        are_tiny = all(one.are_tiny for one in (self, other) if one.steps)
        return ColumnReads([*self.steps, *other.steps], [*self.unsummed, *other.unsummed], are_tiny)


NO_COLUMNS = ColumnReads()


class Engine:
    """Reads the pieces of one open checkpoint. Threads may share it."""

    def __init__(self, checkpoint: OpenCheckpoint, verify: bool) -> None:
        self._checkpoint = checkpoint
        self._file = checkpoint.open_files.get
        self._capabilities = filesystem_for(checkpoint.url).capabilities
        self._surveyed: dict[tuple[str, int, int], Chunks] = {}
        self.verifier = Verifier(checkpoint, verify)
        self.limits = Limits.of(self._capabilities)
        self.on_read: Callable[[int], object] = lambda size: None
        """Told the size of each range of a large piece, or of each batch of columns, once read."""

    def fill(
        self,
        requests: Sequence[Request],
        report: Report,
        deferred: Tallies | None = None,
        also: ColumnReads = NO_COLUMNS,
    ) -> None:
        """Reads and verifies checked pieces. After a fault, a request's `out` may hold anything.

        `deferred` is for a caller that reads all of a tensor, a run of elements at a time. The
        read then stays on the caller's thread, and is verified only once the verifier judges it.
        `also` runs on the same threads.
        """
        small, large, others = [], [], []
        for request in requests:
            extent = request.piece.location
            if not isinstance(extent, Extent):
                others.append(request)
            elif extent.size > self.limits.small or (request.selection and extent.chunks):
                large.append(request)
            else:
                small.append(request)
        large.sort(key=lambda request: request.piece.location[:2])
        threads = self._capabilities.concurrency if deferred is None else 1
        if also.are_tiny and not (large or self._capabilities.remote):
            threads = min(threads, _THREADS_FOR_TINY)
        tallies: list[Tally] = []
        # A decoding cannot be split, so the largest start first and the threads finish together.
        encoded = [request for request in large if request.piece.location.decode]
        encoded.sort(key=lambda request: -request.piece.location.size)
        steps: list[Step] = [partial(self._decode, one, None, report) for one in encoded]
        if deferred is None:
            self._survey([r.piece for r in large if self._needs_chunks(r)], threads)
        for request in large:
            piece, extent = request.piece, request.piece.location
            if extent.decode:
                continue
            tally, chunks = Tally(piece), None
            if deferred is not None and extent.view is None:
                tally = deferred.setdefault(extent[:2], tally)
            else:
                tallies.append(tally)
                if self._needs_chunks(request):
                    self._survey([piece], threads)
                    chunks = self._chunks_of(extent)
            ranges = planner.plan_ranges(request, self.limits, chunks.size if chunks else 1)
            steps += (partial(self._start_range, one, tally, chunks) for one in ranges)
        # Last, since a small read of a cold file keeps the kernel from caching a huge page there.
        steps += [*also.steps, *self._small_steps(small, report)]
        fetching.run(steps, self._capabilities, threads)
        self.verifier.judge(tallies, report)
        extents = [request.piece.location for request in small + large]
        self.verifier.confirm_unchanged([*extents, *also.unsummed])
        if others:
            self._checkpoint.fill(others, report)
        self.verifier.verify_enclosing(requests, report)

    def read_one(self, piece: Piece) -> Array | None:
        """Reads a small piece through the block cache, since its neighbours tend to come next.

        Returns None if it needs a planned read, which also describes any fault.
        """
        extent = piece.location
        if not (isinstance(extent, Extent) and extent.is_plain):
            return None
        if extent.size > self.limits.small or not self.verifier.is_known_to_be_stored(extent):
            return None
        payload = self._file(extent.url).read(extent.offset, extent.size)
        if len(payload) < extent.size or not self.verifier.is_sound(extent, payload):
            return None
        self.verifier.confirm_unchanged([extent])
        self.verifier.verify_enclosing((), raise_fault)
        return _array_over(piece.box.shape, piece.dtype.dtype, payload)

    def read_columns(
        self, columns: Columns, names: Sequence[str], floats_as: DType | None, arrays: Array
    ) -> ColumnReads:
        """Plans to put small tensors at their positions in an object array."""

        def deliver(rows: Array, payloads: list[Payload]) -> None:
            kinds = columns.dtypes[rows].tolist()
            numpy_types = map(attrgetter("dtype"), kinds)
            made = map(_array_over, columns.shapes(rows), numpy_types, payloads)
            positions = columns.positions[rows]
            arrays[positions] = np.fromiter(made, object, len(rows))
            if floats_as is None:
                return
            for dtype in set(kinds) - {floats_as}:  # Now, so that stored values do not pile up.
                if dtype.is_floating:
                    alike = positions[[kind is dtype for kind in kinds]]
                    named = [names[position] for position in alike.tolist()]
                    cast = cast_each(arrays[alike].tolist(), floats_as.dtype, named)
                    arrays[alike] = np.fromiter(cast, object, len(alike))

        return self.visit_columns(columns, names, deliver, raise_fault, keeps=floats_as is None)

    def copy_columns(
        self, columns: Columns, names: Sequence[str], outs: Sequence[Array]
    ) -> ColumnReads:
        """Plans to copy small tensors into arrays of their shapes, in any layout and dtype."""

        def deliver(rows: Array, payloads: list[Payload]) -> None:
            positions, kinds = columns.positions[rows].tolist(), columns.dtypes[rows].tolist()
            for position, kind, payload in zip(positions, kinds, payloads, strict=True):
                out = outs[position]
                copy_values(out, _array_over(out.shape, kind.dtype, payload), names[position])

        return self.visit_columns(columns, names, deliver, raise_fault)

    def visit_columns(
        self,
        columns: Columns,
        names: Sequence[str],
        visit: Callable[[Array, list[Payload]], None],
        report: Report,
        keeps: bool = False,
    ) -> ColumnReads:
        """Plans to verify small tensors, and to call `visit` with rows and their bytes.

        `keeps` says that those bytes become the result.
        """

        def start(gather: Gather) -> Fetch:
            file = self._file(columns.urls[gather.file])
            return start_gather(file, gather, partial(use, stored[gather.rows]), arena)

        def use(rows: Array, payloads: list[Payload]) -> None:
            self.verifier.verify_rows(columns, rows, payloads, names, report)
            visit(rows, payloads)
            self.on_read(int(columns.sizes[rows].sum()))

        stored = self.verifier.check_stored_rows(columns, names, report)
        chosen = slice(None) if len(stored) == len(columns.files) else stored  # It saves copies.
        files, sizes = columns.files[chosen], columns.sizes[chosen]
        arena = Arena(sizes) if keeps else None
        limits = self.limits.for_result(sizes) if keeps else self.limits
        gathers = planner.plan_gathers(files, columns.offsets[chosen], sizes, limits)
        unsummed = stored[columns.checksums[chosen] == NO_CHECKSUM]
        firsts = unsummed[np.unique(columns.files[unsummed], return_index=True)[1]]
        steps = [partial(start, gather) for gather in gathers]
        are_tiny = bool(sizes.sum() < _TINY_SIZE * len(sizes))
        return ColumnReads(steps, list(map(columns.extent, firsts)), are_tiny)

    def map(self, pieces: Sequence[Piece]) -> dict[str, Array]:
        """Returns verified, copy-on-write maps of those checked pieces that can be mapped."""
        mappable, spans = [], dict[str, list[range]]()
        for piece in pieces:
            extent = piece.location
            if not isinstance(extent, Extent) or not extent.is_plain:
                continue
            if extent.size <= self.limits.small or extent.offset % piece.dtype.dtype.alignment:
                continue
            mappable.append(piece)
            span = range(extent.offset, extent.offset + extent.size)
            spans.setdefault(extent.url, []).append(span)
        regions = {url: self._checkpoint.open_files.map(url, spans[url]) for url in spans}
        arrays, tallies = {}, []
        steps: list[Step] = []
        for piece in mappable:
            extent = piece.location
            region = regions[extent.url]
            # A framework may write to any array, and a read-only map would then crash it.
            if region is None or region.readonly or len(region) < extent.offset + extent.size:
                continue
            data = region[extent.offset : extent.offset + extent.size]
            arrays[piece.name] = np.frombuffer(data, piece.dtype.dtype).reshape(piece.box.shape)
            if self.verifier.is_checked(extent):
                tallies.append(tally := Tally(piece))
                add = partial(self.verifier.add, tally)
                for at in range(0, len(data), _MAPPED_STEP):
                    steps.append(partial(add, at, data[at : at + _MAPPED_STEP]))
        fetching.run(steps, self._capabilities, self._capabilities.concurrency)
        self.verifier.judge(tallies, raise_fault)
        self.verifier.confirm_unchanged(piece.location for piece in pieces if piece.name in arrays)
        return arrays

    def _start_range(self, planned: Range, tally: Tally, chunks: Chunks | None) -> Fetch | None:
        start, size, into, window, view = planned
        piece, extent = tally.piece, tally.piece.location
        file = self._file(extent.url)

        def finish(data: memoryview) -> None:
            if chunks:
                self.verifier.check_chunks(tally, chunks, start, data)
            elif self.verifier.is_checked(extent):
                self.verifier.add(tally, start, data)
            if window is not None and view is not None:
                copy_values(window, _values(piece, window.shape, data, *view), piece.name)
            self.on_read(size)

        if into:
            return Fetch(file, [(extent.offset + start, into)], partial(finish, into))
        with buffers.lent(size, self.limits.buffered) as scratch:
            finish(file.read_exactly(extent.offset + start, scratch))
        return None

    def _small_steps(self, requests: list[Request], report: Report) -> list[Step]:
        if not requests:
            return []
        extents = [request.piece.location for request in requests]
        numbers: dict[str, int] = {}
        places = [(numbers.setdefault(e.url, len(numbers)), e.offset, e.size) for e in extents]

        def start(gather: Gather) -> Fetch:
            rows = gather.rows.tolist()
            return start_gather(self._file(extents[rows[0]].url), gather, partial(use, rows))

        def use(rows: list[int], payloads: list[Payload]) -> None:
            for row, payload in zip(rows, payloads, strict=True):
                request, extent, piece = requests[row], extents[row], requests[row].piece
                if extent.decode:
                    self._decode(request, memoryview(payload), report)
                elif self.verifier.is_sound(extent, payload):
                    request.deliver(_values(piece, piece.box.shape, payload, *extent.view or ()))
                else:
                    report(self.verifier.mismatch(piece.name, extent))

        files, offsets, sizes = np.array(places, np.int64).T
        gathers = planner.plan_gathers(files, offsets, sizes, self.limits)
        return [partial(start, gather) for gather in gathers]

    def _decode(self, request: Request, payload: memoryview | None, report: Report) -> None:
        extent = request.piece.location

        def read(at: int, size: int) -> memoryview:
            if payload is not None:
                return payload[at : at + size]
            return read_range(self._file(extent.url), extent.offset + at, size)

        try:
            extent.decode(request, read)
        except (errors.DataLossError, errors.UnimplementedError) as error:
            error.cause = f"at offset {extent.offset}, {error.cause}"
            report(error.at(extent.url, request.piece.name))

    def _needs_chunks(self, request: Request) -> bool:
        extent = request.piece.location
        is_summed = self.verifier.is_checked(extent) and not extent.decode
        return is_summed and not planner.reads_all(request)

    def _chunks_of(self, extent: Extent) -> Chunks | None:
        return extent.chunks or self._surveyed.get(extent[:3])

    def _survey(self, pieces: list[Piece], threads: int) -> None:
        """Verifies extents that have no chunk checksums, and remembers those of their chunks."""

        def read(tally: Tally, planned: Range, chunk_size: int) -> None:
            url, offset = tally.piece.location[:2]
            with buffers.lent(planned.size, self.limits.buffered) as data:
                self._file(url).read_exactly(offset + planned.start, data)
                for at in range(0, len(data), chunk_size):
                    self.verifier.add(tally, planned.start + at, data[at : at + chunk_size])

        pending = {p.location[:3]: Tally(p) for p in pieces if not self._chunks_of(p.location)}
        steps: list[Step] = []
        for (_, _, size), tally in pending.items():
            unit = planner.chunk_size_for(size)
            ranges = planner.plan_stream(size, max(1, self.limits.buffered // unit) * unit)
            steps += (partial(read, tally, one, unit) for one in ranges)
        if steps:
            fetching.run(steps, self._capabilities, threads)
        self.verifier.judge(pending.values(), raise_fault)
        for key, tally in pending.items():
            running = np.array(self.verifier.running_checksums(tally), np.uint32)
            self._surveyed[key] = Chunks(planner.chunk_size_for(key[2]), running)


def _values(
    piece: Piece,
    shape: Sequence[int],
    data: Payload,
    offset: int = 0,
    strides: Sequence[int] | None = None,
) -> Array:
    """Returns a piece's numbers over a buffer, which it first swaps to native order in place."""
    dtype = piece.dtype
    if piece.location.is_swapped:
        width = dtype.size // 2 if dtype.is_complex else dtype.size  # Each half by itself.
        count = (len(data) - offset) // width
        np.frombuffer(data, f"u{width}", count, offset).byteswap(inplace=True)
    return _array_over(shape, dtype.dtype, data, offset, strides)
