"""Running read plans on several threads, and verifying what they read.

A range costs two calls that release the GIL, one to read and one to checksum, whatever its size.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import identify, planner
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
    check_sharing,
    raise_fault,
    read_range,
)
from tffs.checkpoint.tensors.casts import cast_each, copy_values
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.registry import filesystem_for
from tffs.runtime import parallel
from tffs.runtime.memory import Arena, Scratch
from tffs.vfs.files import RandomAccessFile

Payload = bytearray | memoryview
_array_over: Callable[..., Array] = np.ndarray
_MAPPED_STEP = 8 << 20


class Tally:
    """The checksums of the parts of one extent, as they are read in any order."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.parts: dict[int, tuple[int, int]] = {}  # From start to checksum and size.
        self.has_bad_chunk = False


Tallies = dict[tuple[str, int], Tally]
"""By file and offset."""


class Engine:
    """Reads the pieces of one open checkpoint. Threads may share it."""

    def __init__(self, checkpoint: OpenCheckpoint, verify: bool) -> None:
        self._checkpoint = checkpoint
        self._verify = verify
        self._file = checkpoint.open_files.get
        self._crc = checkpoint.algorithm.update
        self._fs = filesystem_for(checkpoint.url)
        self._file_sizes: dict[str, int] = {}
        self._surveyed: dict[tuple[str, int, int], Chunks] = {}
        self.limits = Limits.of(self._fs.capabilities)
        self.on_read: Callable[[int], object] = lambda size: None
        """Told the size of each range of a large piece, or of each batch of columns, once read."""

    def check_stored(self, pieces: Sequence[Piece], report: Report) -> list[Piece]:
        """Returns the pieces that the files have room for. Call it before allocating for them."""
        extents = [piece.location for piece in pieces if isinstance(piece.location, Extent)]
        stored = self._measure({extent.url for extent in extents})
        sound, claimed = [], 0
        for piece in pieces:
            try:
                if isinstance(extent := piece.location, Extent):
                    if extent.offset + extent.size > self._file_sizes.get(extent.url, -1):
                        raise self._not_stored(piece.name, extent)
                    claimed += piece.box.volume * piece.dtype.size if extent.view else extent.size
                else:
                    self._checkpoint.check_stored(piece)
                sound.append(piece)
            except (errors.DataLossError, errors.NotFoundError) as fault:
                report(fault)
        check_sharing(claimed, stored)
        return sound

    def fill(
        self,
        requests: Sequence[Request],
        report: Report,
        deferred: Tallies | None = None,
        also: Sequence[parallel.Task] = (),
    ) -> None:
        """Reads and verifies checked pieces. After a fault, a request's `out` may hold anything.

        `deferred` is for a caller that reads all of a tensor, a run of elements at a time. The
        read then stays on the caller's thread, and is verified only by `judge(deferred.values())`.
        `also` are other reads to run on the same threads.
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
        threads = self._fs.capabilities.concurrency if deferred is None else 1
        scratch, tallies = Scratch(), list[Tally]()
        # A decoding cannot be split, so the largest start first and the threads finish together.
        encoded = [request for request in large if request.piece.location.decode]
        encoded.sort(key=lambda request: -request.piece.location.size)
        tasks: list[parallel.Task] = [partial(self._decode, one, None, report) for one in encoded]
        tasks += also
        if deferred is None:
            self._survey([r.piece for r in large if self._needs_chunks(r)], scratch, threads)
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
                    self._survey([piece], scratch, threads)
                    chunks = self._chunks_of(extent)
            ranges = planner.plan_ranges(request, self.limits, chunks.size if chunks else 1)
            tasks += (partial(self._read, one, tally, chunks, scratch) for one in ranges)
        tasks += self._small_tasks(small, report)
        self._run(tasks, threads)
        self.judge(tallies, report)
        self._confirm(request.piece.location for request in small + large)
        if others:
            self._checkpoint.fill(others, report)
        if self._verify:
            try:
                self._checkpoint.verify_enclosing(requests)
            except errors.DataLossError as fault:
                report(fault.at(self._checkpoint.url))

    def judge(self, tallies: Iterable[Tally], report: Report) -> None:
        """Reports each extent whose parts do not add up to its checksum."""
        for tally in tallies:
            extent = tally.piece.location
            if tally.has_bad_chunk or (tally.parts and self._running(tally)[-1] != extent.checksum):
                report(self._mismatch(tally.piece.name, extent))

    def read_one(self, piece: Piece) -> Array | None:
        """Reads a small piece through the block cache, since its neighbours tend to come next.

        Returns None if it needs a planned read, which also describes any fault.
        """
        extent = piece.location
        if not (isinstance(extent, Extent) and extent.is_plain):
            return None
        is_stored = extent.offset + extent.size <= self._file_sizes.get(extent.url, -1)
        if extent.size > self.limits.small or not is_stored:
            return None
        payload = self._file(extent.url).read(extent.offset, extent.size)
        if len(payload) < extent.size or not self._is_sound(extent, payload):
            return None
        self._confirm([extent])
        if self._verify:
            self._checkpoint.verify_enclosing(())
        return _array_over(piece.box.shape, piece.dtype.dtype, payload)

    def read_columns(
        self, columns: Columns, names: Sequence[str], floats_as: DType | None, arrays: Array
    ) -> list[parallel.Task]:
        """Returns tasks that put small tensors at their positions in an object array."""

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

    def visit_columns(
        self,
        columns: Columns,
        names: Sequence[str],
        visit: Callable[[Array, list[Payload]], None],
        report: Report,
        keeps: bool = False,
    ) -> list[parallel.Task]:
        """Returns tasks that verify small tensors, and call `visit` with rows and their bytes.

        `keeps` says that those bytes become the result.
        """
        positions, files, offsets, sizes, checksums, initials, _, _, urls = columns

        def fault(describe: Callable[[str, Extent], errors.TffsError], row: int) -> None:
            extent = Extent(urls[files[row]], int(offsets[row]), int(sizes[row]))
            report(describe(names[positions[row]], extent))

        def read(gather: Gather) -> None:
            url, rows = urls[gather.file], stored[gather.rows]
            payloads = gather_from(self._file(url), gather, arena)
            is_summed = checksums[rows] != NO_CHECKSUM
            if not is_summed.all():
                self._confirm([Extent(url, 0, 0)])
            if self._verify and is_summed.any():
                found = map(self._crc, payloads, initials[rows].tolist())
                is_bad = np.fromiter(found, np.int64, len(rows)) != checksums[rows]
                for row in rows[is_bad & is_summed].tolist():
                    fault(self._mismatch, row)
            visit(rows, payloads)
            self.on_read(int(sizes[rows].sum()))

        total = self._measure(set(urls.values()))
        numbers = sorted(urls)
        ends = np.array([self._file_sizes.get(urls[number], -1) for number in numbers], np.int64)
        is_cut = offsets + sizes > ends[np.searchsorted(numbers, files)]
        for row in np.flatnonzero(is_cut).tolist():
            fault(self._not_stored, row)
        stored = np.flatnonzero(~is_cut)
        check_sharing(sizes[stored].sum(), total)
        arena = Arena(sizes[stored]) if keeps else None
        gathers = planner.plan_gathers(files[stored], offsets[stored], sizes[stored], self.limits)
        return [partial(read, gather) for gather in gathers]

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
        tasks: list[parallel.Task] = []
        for piece in mappable:
            extent = piece.location
            region = regions[extent.url]
            # A framework may write to any array, and a read-only map would then crash it.
            if region is None or region.readonly or len(region) < extent.offset + extent.size:
                continue
            data = region[extent.offset : extent.offset + extent.size]
            arrays[piece.name] = np.frombuffer(data, piece.dtype.dtype).reshape(piece.box.shape)
            if self._is_checked(extent):
                tallies.append(tally := Tally(piece))
                for at in range(0, len(data), _MAPPED_STEP):
                    tasks.append(partial(self._add, tally, at, data[at : at + _MAPPED_STEP]))
        self._run(tasks)
        self.judge(tallies, raise_fault)
        self._confirm(piece.location for piece in pieces if piece.name in arrays)
        return arrays

    def _run(self, tasks: Sequence[parallel.Task], threads: int | None = None) -> None:
        capabilities = self._fs.capabilities
        at_first = None if capabilities.remote or len(tasks) < 2 else parallel.cpu_count()
        parallel.run(tasks, threads or capabilities.concurrency, at_first=at_first)

    def _read(self, planned: Range, tally: Tally, chunks: Chunks | None, scratch: Scratch) -> None:
        start, size, into, window, view = planned
        piece, extent = tally.piece, tally.piece.location
        data = self._file(extent.url).read_exactly(
            extent.offset + start, into or scratch.take(size)
        )
        if chunks:
            before, after = chunks.running[
                [start // chunks.size, -(-(start + size) // chunks.size)]
            ]
            if self._crc(data, int(before)) != after:
                tally.has_bad_chunk = True
        elif self._is_checked(extent):
            self._add(tally, start, data)
        if window is not None and view is not None:
            copy_values(window, _values(piece, window.shape, data, *view), piece.name)
        self.on_read(size)

    def _add(self, tally: Tally, start: int, data: memoryview) -> None:
        tally.parts[start] = self._crc(data), len(data)

    def _running(self, tally: Tally) -> list[int]:
        parts = (tally.parts[start] for start in sorted(tally.parts))
        return self._checkpoint.algorithm.accumulate(tally.piece.location.initial, parts)

    def _small_tasks(self, requests: list[Request], report: Report) -> list[parallel.Task]:
        if not requests:
            return []
        extents = [request.piece.location for request in requests]
        numbers: dict[str, int] = {}
        places = [(numbers.setdefault(e.url, len(numbers)), e.offset, e.size) for e in extents]

        def read(gather: Gather) -> None:
            rows = gather.rows.tolist()
            payloads = gather_from(self._file(extents[rows[0]].url), gather)
            for row, payload in zip(rows, payloads, strict=True):
                request, extent, piece = requests[row], extents[row], requests[row].piece
                if extent.decode:
                    self._decode(request, memoryview(payload), report)
                elif self._is_sound(extent, payload):
                    request.deliver(_values(piece, piece.box.shape, payload, *extent.view or ()))
                else:
                    report(self._mismatch(piece.name, extent))

        files, offsets, sizes = np.array(places, np.int64).T
        gathers = planner.plan_gathers(files, offsets, sizes, self.limits)
        return [partial(read, gather) for gather in gathers]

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

    def _is_checked(self, extent: Extent) -> bool:
        return self._verify and extent.checksum != NO_CHECKSUM

    def _is_sound(self, extent: Extent, payload: Payload) -> bool:
        return not self._is_checked(extent) or self._crc(payload, extent.initial) == extent.checksum

    def _needs_chunks(self, request: Request) -> bool:
        extent = request.piece.location
        return self._is_checked(extent) and not extent.decode and not planner.reads_all(request)

    def _chunks_of(self, extent: Extent) -> Chunks | None:
        return extent.chunks or self._surveyed.get(extent[:3])

    def _survey(self, pieces: list[Piece], scratch: Scratch, threads: int) -> None:
        """Verifies extents that have no chunk checksums, and remembers those of their chunks."""

        def read(tally: Tally, planned: Range, chunk_size: int) -> None:
            url, offset = tally.piece.location[:2]
            data = self._file(url).read_exactly(offset + planned.start, scratch.take(planned.size))
            for at in range(0, len(data), chunk_size):
                self._add(tally, planned.start + at, data[at : at + chunk_size])

        pending = {p.location[:3]: Tally(p) for p in pieces if not self._chunks_of(p.location)}
        tasks: list[parallel.Task] = []
        for (_, _, size), tally in pending.items():
            unit = planner.chunk_size_for(size)
            ranges = planner.plan_stream(size, max(1, self.limits.buffered // unit) * unit)
            tasks += (partial(read, tally, one, unit) for one in ranges)
        if tasks:
            self._run(tasks, threads)
        self.judge(pending.values(), raise_fault)
        for key, tally in pending.items():
            running = np.array(self._running(tally), np.uint32)
            self._surveyed[key] = Chunks(planner.chunk_size_for(key[2]), running)

    def _confirm(self, extents: Iterable[Extent]) -> None:
        """Without a checksum, only a local file's time shows that it was rewritten in place."""
        if not self._fs.capabilities.remote:
            unsummed = (one for one in extents if one.checksum == NO_CHECKSUM)
            verifies = self._checkpoint.verifies_when_decoding
            self._checkpoint.check_times({e.url for e in unsummed if not (e.decode and verifies)})

    def _measure(self, urls: set[str]) -> int:
        """Learns the sizes of files, and returns their sum. A missing file's stays unknown."""

        def measure(url: str) -> None:
            with contextlib.suppress(errors.NotFoundError):  # Reported for each tensor in it.
                self._file_sizes[url] = self._file(url).size

        if unknown := urls.difference(self._file_sizes):
            self._fs.run_requests(measure, unknown)
        return sum(self._file_sizes.get(url, 0) for url in urls)

    def _not_stored(self, name: str, extent: Extent) -> errors.TffsError:
        size = self._file_sizes.get(extent.url)
        if size is None:
            cause = "the data file is missing; copy every .data-* file along with the index"
            return errors.NotFoundError(cause, extent.url, name)
        span = f"bytes {extent.offset} to {extent.offset + extent.size}"
        return self._damage(
            name, extent.url, f"it needs {span}, but the file is cut short at {size}"
        )

    def _mismatch(self, name: str, extent: Extent) -> errors.TffsError:
        cause = f"checksum mismatch in the {extent.size} bytes at offset {extent.offset}"
        return self._damage(name, extent.url, cause)

    def _damage(self, name: str, url: str, cause: str) -> errors.TffsError:
        kind = None
        if url != self._checkpoint.url and self._file_sizes[url] < identify.HEAD_SIZE:
            kind = identify.stand_in(identify.head_of(self._file(url)))
        advice = f"it looks to be {kind}" if kind else "it is damaged or from another checkpoint"
        return errors.DataLossError(f"{cause}; {advice}", url, name)


def gather_from(
    file: RandomAccessFile, gather: Gather, arena: Arena | None = None
) -> list[Payload]:
    """Returns the bytes of each extent in a buffer of its own, so that none keeps another alive."""
    starts, stops = gather.starts.tolist(), gather.stops.tolist()
    take = arena.take if arena else partial(np.empty, dtype=np.uint8)
    # Taken all at once, so that each thread fills its own stretch of the arena.
    own = {at: take(stops[at] - starts[at]).data for at, end in gather.runs if end - at == 1}
    payloads: list[Payload] = []
    for first, end in gather.runs:
        base = starts[first]
        if first in own:
            payloads.append(file.read_exactly(base, own[first]))
            continue
        block = bytearray(max(stops[first:end]) - base)
        file.read_exactly(base, memoryview(block))
        spans = zip(starts[first:end], stops[first:end], strict=True)
        payloads += [block[start - base : stop - base] for start, stop in spans]
    return payloads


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
