"""Checking extents against their files and their checksums, and describing each fault."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import identify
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
)
from tffs.checkpoint.tensors.dtypes import Array
from tffs.ops import Bytes
from tffs.registry import filesystem_for


class Tally:
    """The checksums of the parts of one extent, as they are read in any order."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.parts: dict[int, tuple[int, int]] = {}  # From start to checksum and size.
        self.has_bad_chunk = False


class Verifier:
    """Checks the pieces of one open checkpoint. Threads may share it.

    Without `verify` it skips the checksums, but still checks the files' sizes and times.
    """

    def __init__(self, checkpoint: OpenCheckpoint, verify: bool) -> None:
        self._checkpoint = checkpoint
        self._verify = verify
        self._algorithm = checkpoint.algorithm
        self._fs = filesystem_for(checkpoint.url)
        self._file_sizes: dict[str, int] = {}

    def check_stored(self, pieces: Sequence[Piece], report: Report) -> list[Piece]:
        """Returns the pieces that the files have room for. Call it before allocating for them."""
        extents = [piece.location for piece in pieces if isinstance(piece.location, Extent)]
        stored = self._measure({extent.url for extent in extents})
        sound, claimed = [], 0
        for piece in pieces:
            try:
                if isinstance(extent := piece.location, Extent):
                    if not self.is_known_to_be_stored(extent):
                        raise self._not_stored(piece.name, extent)
                    claimed += piece.box.volume * piece.dtype.size if extent.view else extent.size
                else:
                    self._checkpoint.check_stored(piece)
                sound.append(piece)
            except (errors.DataLossError, errors.NotFoundError) as fault:
                report(fault)
        check_sharing(claimed, stored)
        return sound

    def check_stored_rows(self, columns: Columns, names: Sequence[str], report: Report) -> Array:
        """As `check_stored`. Returns the numbers of the rows that the files have room for."""
        total = self._measure(set(columns.urls.values()))
        numbers = sorted(columns.urls)
        ends = np.array([self._file_sizes.get(columns.urls[n], -1) for n in numbers], np.int64)
        is_cut = columns.offsets + columns.sizes > ends[np.searchsorted(numbers, columns.files)]
        for row in np.flatnonzero(is_cut).tolist():
            report(self._not_stored(names[columns.positions[row]], columns.extent(row)))
        stored = np.flatnonzero(~is_cut)
        check_sharing(columns.sizes[stored].sum(), total)
        return stored

    def is_known_to_be_stored(self, extent: Extent) -> bool:
        """False also if no check has measured the extent's file yet."""
        return extent.offset + extent.size <= self._file_sizes.get(extent.url, -1)

    def is_checked(self, extent: Extent) -> bool:
        return self._verify and extent.checksum != NO_CHECKSUM

    def is_sound(self, extent: Extent, payload: Bytes) -> bool:
        if not self.is_checked(extent):
            return True
        return self._algorithm.of(payload, extent.initial) == extent.checksum

    def verify_rows(
        self,
        columns: Columns,
        rows: Array,
        payloads: Sequence[Bytes],
        names: Sequence[str],
        report: Report,
    ) -> None:
        """Reports each of these rows whose payload fails its checksum."""
        expected = columns.checksums[rows].tolist()
        if not self._verify or expected.count(NO_CHECKSUM) == len(rows):
            return
        initials, longest = columns.initials[rows].tolist(), columns.sizes[rows].max()
        found = self._algorithm.of_each(payloads, initials, longest)
        if found != expected:
            for row, actual, stored in zip(rows.tolist(), found, expected, strict=True):
                if stored not in (actual, NO_CHECKSUM):
                    report(self.mismatch(names[columns.positions[row]], columns.extent(row)))

    def add(self, tally: Tally, start: int, data: memoryview) -> None:
        tally.parts[start] = self._algorithm.of(data), len(data)

    def check_chunks(self, tally: Tally, chunks: Chunks, start: int, data: memoryview) -> None:
        """Verifies a run of whole chunks by itself. `judge` reports a failure."""
        first, end = start // chunks.size, -(-(start + len(data)) // chunks.size)
        if self._algorithm.of(data, int(chunks.running[first])) != chunks.running[end]:
            tally.has_bad_chunk = True

    def running_checksums(self, tally: Tally) -> list[int]:
        parts = (tally.parts[start] for start in sorted(tally.parts))
        return self._algorithm.accumulate(tally.piece.location.initial, parts)

    def judge(self, tallies: Iterable[Tally], report: Report) -> None:
        """Reports each extent that has a bad chunk, or whose parts do not give its checksum."""
        for tally in tallies:
            extent = tally.piece.location
            is_wrong = tally.parts and self.running_checksums(tally)[-1] != extent.checksum
            if is_wrong or tally.has_bad_chunk:
                report(self.mismatch(tally.piece.name, extent))

    def verify_enclosing(self, filled: Sequence[Request], report: Report) -> None:
        """Reports the failure of a checksum that covers many pieces at once."""
        if self._verify:
            try:
                self._checkpoint.verify_enclosing(filled)
            except errors.DataLossError as fault:
                report(fault.at(self._checkpoint.url))

    def confirm_unchanged(self, extents: Iterable[Extent]) -> None:
        """Without a checksum, only a local file's time shows that it was rewritten in place."""
        unsummed = (one for one in extents if one.checksum == NO_CHECKSUM)
        verifies = self._checkpoint.verifies_when_decoding
        self._checkpoint.check_times({e.url for e in unsummed if not (e.decode and verifies)})

    def mismatch(self, name: str, extent: Extent) -> errors.TffsError:
        cause = f"checksum mismatch in the {extent.size} bytes at offset {extent.offset}"
        return self._damage(name, extent.url, cause)

    def _measure(self, urls: set[str]) -> int:
        """Learns the sizes of files, and returns their sum. A missing file's stays unknown."""

        def measure(url: str) -> None:
            with contextlib.suppress(errors.NotFoundError):  # Reported for each tensor in it.
                self._file_sizes[url] = self._checkpoint.open_files.get(url).size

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

    def _damage(self, name: str, url: str, cause: str) -> errors.TffsError:
        kind = None
        if url != self._checkpoint.url and self._file_sizes[url] < identify.HEAD_SIZE:
            kind = identify.stand_in(identify.head_of(self._checkpoint.open_files.get(url)))
        advice = f"it looks to be {kind}" if kind else "it is damaged or from another checkpoint"
        return errors.DataLossError(f"{cause}; {advice}", url, name)
