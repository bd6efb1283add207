"""Writing payloads into data files, and noting the index entry of each."""

import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, count

import numpy as np

from tffs.checkpoint import messages
from tffs.checkpoint.formats.bundle import objects
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE
from tffs.checkpoint.formats.bundle.layout import Layout
from tffs.checkpoint.formats.bundle.new_index import NewEntries
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.formats.planner import chunk_size_for
from tffs.checkpoint.formats.store import bytes_of
from tffs.checkpoint.formats.summing import SummedExtent
from tffs.checkpoint.formats.wire import JOIN_COUNT, bounds_of
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.runtime import buffers, parallel
from tffs.vfs.parts import PartWriter

_BATCH_SIZE = 256 << 10
_REARRANGE_SIZE = 4 << 20
_TILE_SIZE = 32 << 10
_UNKNOWN_SIZE_GUESS = 32 << 20
_STRINGS_IN_MEMORY = 64 << 20
_ENTRIES_SORTED_MEANWHILE = 1000
_MEMORY_PER_ENTRY = 450  # At the peak of building the index.


def stored_size(dtype: DType, array: Array) -> int:
    if dtype is dtypes.STRING:
        lengths = np.diff(bounds_of(array.ravel().tolist()))
        return len(objects.encode_string_lengths(lengths)[0]) + int(lengths.sum())
    if dtype is dtypes.VARIANT:
        return sum(len(data) for data, _ in objects.encode_variants(array.flat))
    return array.nbytes


class NumberStream:
    """The little-endian, C-order bytes of consecutive arrays, whatever their layout."""

    def __init__(self, dtype: DType, arrays: Iterable[Array]) -> None:
        self._runs = chain.from_iterable(map(partial(contiguous_runs, dtype), arrays))
        self._run = memoryview(b"")

    def take(self, limit: int) -> memoryview:
        """Up to `limit` bytes, valid until the next call. Empty at the end."""
        if not self._run:
            self._run = memoryview(b"")  # Lets go of a used chunk before the next is made.
            self._run = next(self._runs, self._run)
        taken, self._run = self._run[:limit], self._run[limit:]
        return taken


def contiguous_runs(dtype: DType, array: Array) -> Iterator[memoryview]:
    """Yields an array's bytes in C order. Each run is valid until the next is taken."""
    if not array.size:
        return
    if array.flags.c_contiguous and array.dtype.isnative:
        yield bytes_of(array)
        return
    scratch = np.empty(min(array.size, _REARRANGE_SIZE // dtype.size), dtype.dtype)
    for box in boxes.split(boxes.whole(array.shape), dtype.size, _REARRANGE_SIZE):
        run = scratch[: box.volume]
        _rearrange(run.reshape(box.shape), boxes.view(array, box.slices))
        yield bytes_of(run)


def _rearrange(out: Array, source: Array) -> None:
    """NumPy copies a transposed array with a cache miss an element; small tiles avoid that."""
    steps = [
        abs(step) for step, n in zip(source.strides, source.shape, strict=True) if n > 1 and step
    ]
    if not steps or abs(source.strides[-1]) <= min(steps):
        np.copyto(out, source)
        return
    width = max(32, _TILE_SIZE * out.shape[-1] // out.nbytes)
    for at in range(0, out.shape[-1], width):
        np.copyto(out[..., at : at + width], source[..., at : at + width].copy("K"))


class DataFiles:
    """Checksums are taken from the copy that is written, so they hold even if an array changes."""

    def __init__(self, open_shard: Callable[[int], PartWriter], layout: Layout) -> None:
        self.entries = NewEntries()
        self.layout = layout
        self._open_shard = open_shard
        self._file: PartWriter | None = None
        self._shard = -1
        self._batch: list[bytes] = []
        self._batch_room = -1
        self._shapes: dict[Shape, Shape] = {}  # Tensors of one shape share its tuple.
        self._rows: dict[bytes, int] = {}  # Of the entries so far, once `add_again` needs them.

    def add_small(self, key: bytes, dtype_number: int, array: Array) -> bool:
        """Takes a native-order numeric array if it is small and fits the batch in hand."""
        size = array.nbytes
        if size > self._batch_room:
            self._write_batch()
            self._batch_room = min(_BATCH_SIZE, self.layout.room)
        if size > self._batch_room or size >= LARGE_SIZE:
            return False
        self._batch_room -= size
        self._batch.append(array.tobytes())
        entries = self.entries
        entries.keys.append(key)
        entries.dtypes.append(dtype_number)
        shape = array.shape
        entries.shapes.append(self._shapes.setdefault(shape, shape))
        return True

    def add_numbers(
        self,
        key: bytes,
        dtype: DType,
        numbers: NumberStream,
        shape: Callable[[], Shape],
        size: int | None,
        on_copy: Callable[[memoryview], object] | None = None,
    ) -> None:
        """Writes the next `size` bytes of a stream, or all of it. `shape` is called afterwards.

        `on_copy` is shown the very bytes that go to the file.
        """
        file = self._place(_UNKNOWN_SIZE_GUESS if size is None else size)
        start = file.tell()
        chunk_size = chunk_size_for(_UNKNOWN_SIZE_GUESS if size is None else size)
        extent = SummedExtent(file, chunk_size, on_copy)
        limit = sys.maxsize if size is None else size
        while extent.size < limit and (data := numbers.take(limit - extent.size)):
            extent.write(data)
            del data
        extras = b""
        if extent.size >= LARGE_SIZE:
            running = extent.running_checksums()
            packed = struct.pack(f"<{len(running)}I", *running)
            message = messages.new("EntryExtras", chunk_size=chunk_size, running_crcs=packed)
            extras = message.SerializeToString()
        self._note(key, dtype, shape(), start, extent.checksum, extras)

    def attach(self, entries: NewEntries) -> None:
        """Takes a finished file's entries as the next shard's. It precedes every other call."""
        self.entries.extend(entries, [self.layout.shard] * len(entries.keys))
        self.layout.shard += 1

    def add_again(self, key: bytes, first: bytes) -> None:
        """Adds an entry for the very bytes that were written for `first`."""
        self._write_batch()
        known = len(self._rows)
        self._rows.update(zip(self.entries.keys[known:], count(known)))
        self.entries.repeat(self._rows[first], key)

    def add_strings(self, key: bytes, arrays: Iterable[Array], shape: Callable[[], Shape]) -> None:
        """The lengths precede all the contents, so chunks wait in a spool until the last is in."""
        all_lengths = [np.zeros(0, np.int64)]
        with tempfile.SpooledTemporaryFile(_STRINGS_IN_MEMORY) as spool:
            contents: Iterable[bytes] = iter(partial(spool.read, _REARRANGE_SIZE), b"")
            for array in arrays:
                strings = array.ravel().tolist()
                all_lengths.append(np.diff(bounds_of(strings)))
                if isinstance(arrays, list):  # The whole tensor is at hand.
                    contents = _joined(strings, all_lengths[-1])
                else:
                    spool.writelines(_joined(strings, all_lengths[-1]))
            spool.seek(0)
            lengths = np.concatenate(all_lengths)
            head, checksum = objects.encode_string_lengths(lengths)
            file = self._place(len(head) + int(lengths.sum()))
            start = file.tell()
            file.write(head)
            for content in contents:
                checksum = crc(content, checksum)
                file.write(content)
        self._note(key, dtypes.STRING, shape(), start, checksum)

    def add_variants(self, key: bytes, arrays: Iterable[Array], shape: Callable[[], Shape]) -> None:
        encoded = list(objects.encode_variants(chain.from_iterable(a.flat for a in arrays)))
        file = self._place(sum(len(data) for data, _ in encoded))
        start = file.tell()
        for data, _ in encoded:
            file.write(data)
        self._note(key, dtypes.VARIANT, shape(), start, encoded[-1][1] if encoded else 0)

    def finish(self) -> None:
        """Makes every data file durable. There is always at least one."""
        if self.layout.shard and self._file is None and not self._batch:
            return  # Attached files hold everything.
        file = self._place(0)
        is_worth_a_thread = len(self.entries.keys) > _ENTRIES_SORTED_MEANWHILE
        parallel.run([file.commit, self.entries.sort] if is_worth_a_thread else [file.commit], 2)
        buffers.make_room(len(self.entries.keys) * _MEMORY_PER_ENTRY)

    def abort(self) -> None:
        if self._file is not None:
            self._file.abort()

    def _place(self, size: int) -> PartWriter:
        self._write_batch()
        self.layout.place(size)
        file = self._current_file()
        file.write(bytes(self.layout.position - file.tell()))
        return file

    def _current_file(self) -> PartWriter:
        if self._file is None or self._shard != self.layout.shard:
            if self._file is not None:
                self._file.commit()
            self._shard = self.layout.shard
            self._file = self._open_shard(self._shard)
        return self._file

    def _note(
        self, key: bytes, dtype: DType, shape: Shape, start: int, checksum: int, extras: bytes = b""
    ) -> None:
        self.layout.position = self._current_file().tell()
        place = self._shard, start, self.layout.position - start
        self.entries.append(key, dtype.as_datatype_enum, shape, *place, checksum, extras)

    def _write_batch(self) -> None:
        batch, entries = self._batch, self.entries
        self._batch, self._batch_room = [], -1
        if batch:
            self._current_file().write(b"".join(batch))
            sizes = list(map(len, batch))
            entries.offsets.fromlist(list(accumulate(sizes, initial=self.layout.position)))
            self.layout.position = entries.offsets.pop()
            entries.sizes.fromlist(sizes)
            entries.shards += [self._shard] * len(batch)
            entries.checksums.fromlist(list(map(crc, batch)))


def _joined(strings: list[bytes], lengths: Array) -> Iterator[bytes]:
    for first in range(0, len(strings), JOIN_COUNT):
        group = strings[first : first + JOIN_COUNT]
        if lengths[first : first + JOIN_COUNT].sum() <= _REARRANGE_SIZE:
            yield b"".join(group)
        else:
            yield from group
