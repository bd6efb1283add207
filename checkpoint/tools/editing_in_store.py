"""Renaming and selecting within one store, which copies the stretches of data files that stay.

Each stretch becomes a data file, so no byte of a dropped tensor comes along. A store that copies
only whole files can keep those from which nothing is dropped.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from tffs.checkpoint import messages
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE
from tffs.checkpoint.formats.bundle.layout import ALIGNMENT, why_unsliceable
from tffs.checkpoint.formats.bundle.new_index import NewEntries
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.bundle.tensor_writer import SlicedTensor
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.formats.slices import slice_key
from tffs.checkpoint.formats.store import Piece, encode_name, is_text
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tools.copying.in_store import Span, copy_spans, stays_in_store
from tffs.checkpoint.writing.attachments import AttachedFile, NewFile
from tffs.checkpoint.writing.commit import Transaction
from tffs.checkpoint.writing.destinations import Destination, PrefixDestination
from tffs.registry import filesystem_for

_MIN_STRETCH = 256 << 10
_MAX_STRETCHES = 4096


class _Stretch(NamedTuple):
    url: str
    span: range
    pieces: list[Piece]


def plan(
    reader: CheckpointReader,
    target: Destination,
    keys: Mapping[str, str],
    drops: bool,
    progress: Progress | None,
) -> "Stretches | None":
    """`keys` has the new key of each tensor whose bytes stay. `drops` is whether any is dropped."""
    store = reader.store
    if not (isinstance(store, BundleCheckpoint) and isinstance(target, PrefixDestination)):
        return None
    size = sum(info.nbytes for info in store.infos() if info.name in keys)
    replaces_another = target.base is not None and target.prefix != reader.prefix
    if not stays_in_store(reader.prefix, target.prefix, size, replaces_another):
        return None
    stretches = Stretches(store, keys, drops, progress)
    return stretches if stretches.count and store.index.byte_order == "<" else None


class Stretches:
    """An `Attachment` of the tensors whose old keys are in `taken`."""

    def __init__(
        self,
        store: BundleCheckpoint,
        keys: Mapping[str, str],
        drops: bool,
        progress: Progress | None,
    ) -> None:
        self._store, self._keys, self._progress = store, keys, progress
        self._fs = fs = filesystem_for(store.url)
        infos = {info.name: info for info in store.infos()}
        pieces = {name: store.pieces(name) for name in infos}
        wanted = {
            name
            for name, info in infos.items()
            if name in keys
            and is_text(keys[name])
            and not (len(pieces[name]) > 1 and why_unsliceable(info.dtype, len(info.shape)))
        }
        stored = [piece for cut in pieces.values() for piece in cut if piece.location.size]
        stored.sort(key=lambda piece: piece.location[:2])
        urls = list({piece.location.url for piece in stored if piece.name in wanted})
        self._statistics = dict(zip(urls, fs.run_requests(fs.stat, urls), strict=True))
        found: list[_Stretch] = []
        for url, in_file in groupby(stored, lambda piece: piece.location.url):
            if url in self._statistics:
                found += self._stretches(url, list(in_file), wanted, drops)
        found.sort(key=lambda stretch: -len(stretch.span))
        found = [one for one in found[:_MAX_STRETCHES] if len(one.span) >= _MIN_STRETCH]
        while True:  # A tensor stays in the store with all of its slices, or not at all.
            copied = {id(piece) for stretch in found for piece in stretch.pieces}
            names = {piece.name for stretch in found for piece in stretch.pieces}
            self.taken = {name for name in names if copied.issuperset(map(id, pieces[name]))}
            if self.taken == names:
                break
            found = [one for one in found if all(p.name in self.taken for p in one.pieces)]
        self._found = sorted(found, key=lambda one: (one.url, one.span.start))
        self.count = len(found)
        self._size = sum(infos[name].nbytes for name in self.taken)
        self._total = sum(info.nbytes for name, info in infos.items() if name in keys)
        self._whole = {
            name for name in self.taken if pieces[name][0].box.shape == infos[name].shape
        }
        self.sliced = {
            encode_name(keys[name]): SlicedTensor(
                infos[name].dtype, infos[name].shape, [piece.box for piece in pieces[name]]
            )
            for name in self.taken - self._whole
        }

    def _stretches(
        self, url: str, pieces: list[Piece], wanted: set[str], drops: bool
    ) -> Iterator[_Stretch]:
        """Takes a file's pieces, in order."""
        size = self._statistics[url].length
        if max(piece.location.offset + piece.location.size for piece in pieces) > size:
            return  # Reading it will say which tensor is cut.
        kept = [piece for piece in pieces if piece.name in wanted]
        left = {piece.name for piece in pieces} - wanted
        if (ranges_above := self._fs.capabilities.copies_ranges_above) is None:
            # After a mere renaming, the old object graph is all that would stay behind unlisted.
            if not left or (left == {OBJECT_GRAPH_KEY} and not drops):
                yield _Stretch(url, range(size), kept)
            return
        starts = {piece.location.offset for piece in kept}  # A tied tensor keeps its bytes.
        for is_kept, run in groupby(pieces, lambda piece: piece.location.offset in starts):
            members = [piece for piece in run if piece.name in wanted]
            if is_kept and (members := _from_aligned_start(members)):
                stop = max(piece.location.offset + piece.location.size for piece in members)
                span = range(members[0].location.offset, stop)
                if len(span) == size or size > ranges_above:
                    yield _Stretch(url, span, members)

    def store(self, transaction: Transaction, new_file: NewFile) -> list[AttachedFile]:
        """Raises `DeclinedError` if the store will not copy."""
        spans = [Span(url, self._statistics[url], span) for url, span, _ in self._found]
        meter = Meter(lambda done, _: self._report(done), self._size)
        urls = copy_spans(self._store, spans, new_file, meter.advance)
        meter.finish()
        return list(map(AttachedFile, urls, map(self._entries, self._found)))

    def report_rest(self, done: int, _total: int) -> None:
        """The `Progress` of the tensors that are not taken. They are written after the copies."""
        self._report(self._size + done)

    def _report(self, done: int) -> None:
        if self._progress:
            self._progress(done, self._total)

    def _entries(self, stretch: _Stretch) -> NewEntries:
        entries = NewEntries()
        for piece in stretch.pieces:
            extent, key, extras = piece.location, encode_name(self._keys[piece.name]), b""
            if chunks := extent.chunks:
                sums = {"chunk_size": chunks.size, "running_crcs": chunks.running[1:].tobytes()}
                extras = messages.new("EntryExtras", **sums).SerializeToString()
            key = key if piece.name in self._whole else slice_key(key, piece.box)
            place = extent.offset - stretch.span.start, extent.size, extent.checksum
            entries.append(key, piece.dtype.as_datatype_enum, piece.box.shape, 0, *place, extras)
        return entries


def _from_aligned_start(pieces: list[Piece]) -> list[Piece]:
    """Leaves out small pieces at the start that would shift aligned ones off their pages."""
    for number, piece in enumerate(pieces):
        if piece.location.size >= LARGE_SIZE:
            is_shifted = (
                pieces[0].location.offset % ALIGNMENT and not piece.location.offset % ALIGNMENT
            )
            return pieces[number:] if is_shifted else pieces
    return pieces
