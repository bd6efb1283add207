"""Planning an incremental save: which files of the base stay, and how the rest is laid out.

A file can be reused only if everything in it is unchanged. So large numeric tensors that have not
been seen to change go into many files, each with tensors of a similar size, and the index gets
their hashes. Those that have changed share a file, which is written while the others are taken
over. All else is left to the save's ordinary writer, as is everything if all of them have changed.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.formats.bundle.data_writer import DataFiles, NumberStream
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE
from tffs.checkpoint.formats.bundle.layout import ALIGNMENT, Layout
from tffs.checkpoint.formats.bundle.new_index import NewEntries
from tffs.checkpoint.formats.bundle.tensor_writer import SlicedTensor, key_of
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.formats.slices import MAX_SLICED_RANK, slice_key
from tffs.checkpoint.tensors import boxes, dtypes, frameworks
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import DType, Shape
from tffs.checkpoint.tensors.values import Chunked, ChunkStream, as_tensor, stated_numbers
from tffs.checkpoint.writing import reuse
from tffs.checkpoint.writing.attachments import AttachedFile, NewFile
from tffs.checkpoint.writing.commit import SHARD_IDS, Transaction
from tffs.runtime import memory, parallel
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.parts import PartWriter

_FILES = 128  # A change then costs under 1% more than its size, until it has a file of its own.
_FILES_OF_ALL_RANKS = 4096
_MIN_FILE_SIZE = 2 << 20
_WRITING_BUDGET = memory.UPLOAD_BUDGET + (40 << 20)  # Small files fill a large one's pauses.
_STORE_PART = 8 << 20
_LOCAL_PARTS = 80 << 20  # At least what an upload to a disk holds.
_WAITING_THREADS = 2  # Beside one for each CPU, since a disk's writers also wait for it.


class Place(NamedTuple):
    """Where a value belongs."""

    name: str
    box: Box | None = None
    """None for all of a tensor."""
    full_shape: Shape = ()
    is_exclusive: bool = False
    """Whether no other rank can hold the same."""

    def __str__(self) -> str:
        return self.name


@dataclass(eq=False)
class _Part:
    """What becomes one entry of the index: a value, or a piece of it that fits a shard."""

    key: bytes
    dtype: DType
    box: Box
    """Within its tensor."""
    value: Any
    cut: Box | None
    """Within the value, unless it is all of that."""
    is_on_device: bool
    has_changed: bool = False
    same: reuse.Payload | None = None
    """The base's payload, if the hashes are equal."""

    @property
    def size(self) -> int:
        return self.box.volume * self.dtype.size

    def numbers(self) -> NumberStream:
        value = self.value if self.is_on_device else as_tensor(self.value, self.dtype)[1]
        value = value if self.cut is None else value[self.cut.slices]
        chunks = _device_chunks(value) or [value]
        return NumberStream(self.dtype, ChunkStream(chunks, self.dtype, self.box.shape))

    def compare(self, old: reuse.Payload | None) -> None:
        """A checksum can show a change, and guides the layout. Only a hash shows equality."""
        if old is None:
            return
        self.has_changed = True
        if (old.entry.dtype, old.shape) != (self.dtype.as_datatype_enum, self.box.shape):
            return
        numbers, digest, checksum = self.numbers(), reuse.new_hash(), 0
        data = numbers.take(old.chunk_size or reuse.HASH_STEP)
        if len(data) == old.chunk_size and crc(data).to_bytes(4, "little") != old.running_crcs[:4]:
            return
        while data:
            if old.digest:
                digest.update(data)
            else:
                checksum = crc(data, checksum)
            data = numbers.take(reuse.HASH_STEP)
        if old.digest == digest.digest() and old.entry.size == self.size:
            self.same = old
        self.has_changed = not self.same if old.digest else checksum != old.entry.checksum


class _File(NamedTuple):
    parts: list[_Part]
    base: reuse.BaseFile | None = None

    @property
    def size(self) -> int:
        return sum(part.size + -part.size % ALIGNMENT for part in self.parts)


class _Job(NamedTuple):
    run: Callable[[], None]
    memory: int
    """The most bytes that its buffers hold."""


class Increment:
    """An `Attachment` of the values in `taken`. The caller writes the others as usual."""

    def __init__(
        self,
        transaction: Transaction,
        base: reuse.Base,
        values: Mapping[Place, Any],
        max_shard_size: int | None,
        advance: Callable[[int], object],
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._advance = advance
        self._ids = SHARD_IDS[rank::ranks] if ranks > 1 else SHARD_IDS
        self._layout = Layout(max_shard_size, transaction.fs.capabilities.max_file_size)
        self._wanted_files = min(_FILES, _FILES_OF_ALL_RANKS // ranks)
        can_reuse = transaction.fs.capabilities.copies_in_store or reuse.can_link(transaction)
        candidates = values.items() if can_reuse and self._wanted_files else ()
        parts = {place: cut for place, value in candidates if (cut := self._cut(place, value))}
        every = [part for cut in parts.values() for part in cut]
        self._is_on_device = any(part.is_on_device for part in every)
        largest_first = sorted(every, key=lambda part: -part.size)
        payloads, base_files = base.describe(part.key for part in every)
        comparisons = [partial(part.compare, payloads.get(part.key)) for part in largest_first]
        parallel.run(comparisons, 1 if self._is_on_device else parallel.cpu_count())
        if all(part.has_changed for part in every):
            parts, every = {}, []

        self.taken = set(parts)
        self.sliced: dict[bytes, SlicedTensor] = {}
        for place, cut in parts.items():
            if cut[0].key != (key := key_of(place.name)):
                tensor = SlicedTensor(cut[0].dtype, _full_shape(place, values[place]))
                self.sliced.setdefault(key, tensor).boxes += [part.box for part in cut]
        self._files = self._reusable(base_files, every)
        reused = {part for file in self._files for part in file.parts}
        size = max(_MIN_FILE_SIZE, sum(part.size for part in every) // max(1, self._wanted_files))
        self._files += self._grouped([part for part in every if part not in reused], size)
        self.count = len(self._files)

    def store(self, transaction: Transaction, new_file: NewFile) -> list[AttachedFile]:
        fs, stored = transaction.fs, dict[int, AttachedFile]()
        is_linked, access = not fs.capabilities.copies_in_store, None
        # A disk's files are filled in turn. Filled together, they would all wait for it together.
        fillers = _threads(fs) if fs.capabilities.remote else max(1, parallel.cpu_count() // 2)
        turns = threading.Semaphore(fillers)

        def take_over(number: int, parts: list[_Part], base: reuse.BaseFile) -> None:
            url, version = None, ""
            if is_linked:
                url = reuse.link(transaction, base, self._ids, access)
            elif reuse.copy(fs, base, upload := new_file(number, base.size)):
                url, version = upload.url, _version_of(fs, upload)
            if url:
                stored[number] = AttachedFile(url, _entries_in_base(parts, version))
                self._advance(sum(part.size for part in parts))

        def write(number: int) -> None:
            file = self._files[number]
            upload = new_file(number, file.size)
            stored[number] = _write(fs, file.parts, upload, turns, self._advance)

        def writes(numbers: Iterable[int]) -> list[_Job]:
            """Largest first, so that no thread is left with a large one at the end."""
            sizes = {number: self._files[number].size for number in numbers}
            return [
                _Job(partial(write, number), _memory_to_write(fs, size))
                for number, size in sorted(sizes.items(), key=lambda item: -item[1])
            ]

        files = list(enumerate(self._files))
        takeovers = [_Job(partial(take_over, n, f.parts, f.base), 0) for n, f in files if f.base]
        new = [] if self._is_on_device else [number for number, file in files if not file.base]
        with contextlib.ExitStack() as stack:
            if takeovers and is_linked:
                # A new file shows the access that this save's files get. While it is there, its
                # age also keeps the links from being cleared as what a dead save left.
                sample = new_file(0, 0)
                stack.callback(sample.abort)
                access = fs.get_access(sample.url)
            _run_within_budget(fs, writes(new) + takeovers)
        rest = writes(number for number, _ in files if number not in stored)
        if self._is_on_device:  # Only the caller's thread has the user's device and stream.
            parallel.run([job.run for job in rest], 1)
        else:
            _run_within_budget(fs, rest)
        return [stored[number] for number, _ in files]

    def _cut(self, place: Place, value: Any) -> list[_Part]:
        """Returns nothing for a value that is small, is not numeric, or can be read only once."""
        if getattr(value, "nbytes", LARGE_SIZE) < LARGE_SIZE or isinstance(value, Chunked):
            return []
        if (dtype := stated_numbers(value)) not in dtypes.ALL or dtype is None:
            return []
        shape, full_shape = tuple(map(int, value.shape)), _full_shape(place, value)
        if math.prod(shape) * dtype.size < LARGE_SIZE:
            return []
        if place.box and (len(shape) > MAX_SLICED_RANK or not place.box.fits(full_shape)):
            return []  # The writer says what is wrong.
        is_on_device = _device_chunks(value) is not None
        try:
            key = key_of(place.name)
            dtype = dtype if is_on_device else as_tensor(value)[0]
        except errors.TffsError as error:
            raise error.at(tensor=str(place.name))
        if place.box and shape != full_shape:
            return [_Part(slice_key(key, place.box), dtype, place.box, value, None, is_on_device)]
        cuts = self._layout.cut(dtype, boxes.whole(shape))
        if len(cuts) == 1:
            return [_Part(key, dtype, cuts[0], value, None, is_on_device)]
        return [_Part(slice_key(key, cut), dtype, cut, value, cut, is_on_device) for cut in cuts]

    def _reusable(self, files: list[reuse.BaseFile], parts: list[_Part]) -> list[_File]:
        """The largest files all of whose payloads are still wanted. Others are merged anew."""
        same = {(p.same.entry.shard, p.same.entry.offset): p for p in parts if p.same}
        found = []
        for file in sorted(files, key=lambda file: -file.size):
            places = [(old.entry.shard, offset) for offset, old in file.payloads.items()]
            fits = file.size <= self._layout.max_shard_size or len(places) == 1
            if fits and all(place in same for place in places):
                found.append(_File([same[place] for place in places], file))
        return found[: 2 * self._wanted_files]

    def _grouped(self, parts: list[_Part], size: int) -> Iterator[_File]:
        """Fills files of about `size` bytes with parts of one magnitude, and one with the changed.

        Small adapters and the large weights beside them seldom change together.
        """

        def magnitude(part: _Part) -> int:
            return 0 if part.has_changed else 1 + part.size.bit_length() // 2

        for of_unchanged, alike in groupby(sorted(parts, key=magnitude), magnitude):
            limit = min(size if of_unchanged else math.inf, self._layout.max_shard_size)
            group: list[_Part] = []
            filled = 0
            for part in alike:
                if group and filled + part.size > limit:
                    yield _File(group)
                    group, filled = [], 0
                group.append(part)
                filled += part.size + -part.size % ALIGNMENT
            yield _File(group)


def _device_chunks(value: Any) -> Iterator[Any] | None:
    adapter = frameworks.of_tensor(value)
    return adapter.device_chunks(value) if adapter else None


def _full_shape(place: Place, value: Any) -> Shape:
    return place.full_shape if place.box else tuple(map(int, value.shape))


def _threads(fs: Dispatcher) -> int:
    is_remote = fs.capabilities.remote
    return fs.capabilities.concurrency if is_remote else parallel.cpu_count() + _WAITING_THREADS


def _memory_to_write(fs: Dispatcher, size: int) -> int:
    if not fs.capabilities.remote:
        return min(size, _LOCAL_PARTS)
    if size <= _STORE_PART:  # A sole part is copied, and the allocator is slow to return the copy.
        return _STORE_PART + 2 * size
    return min(-(-size // _STORE_PART) * _STORE_PART, memory.UPLOAD_BUDGET)


def _run_within_budget(fs: Dispatcher, jobs: list[_Job]) -> None:
    """Starts each job, in order, as soon as earlier ones leave it the memory."""

    def run(job: _Job) -> int:
        job.run()
        return job.memory

    held = 0
    with parallel.Pipeline[int](_threads(fs)) as running:
        for job in jobs:
            while held + job.memory > _WRITING_BUDGET:
                held -= running.take_any()
            held += job.memory
            running.submit(partial(run, job))
        while running:
            running.take_any()


def _version_of(fs: Dispatcher, upload: PartWriter) -> str:
    if not fs.capabilities.copies_in_store:
        return ""
    return upload.version or fs.stat(upload.url).version or ""


def _write(
    fs: Dispatcher,
    parts: list[_Part],
    upload: PartWriter,
    turns: threading.Semaphore,
    advance: Callable[[int], object],
) -> AttachedFile:
    """Hashes are taken from the copy that is written, so they hold even if an array changes."""
    data = DataFiles(lambda _: upload, Layout(None))
    digests = {part.key: reuse.new_hash() for part in parts if not part.has_changed}

    def on_copy(key: bytes, copied: memoryview) -> None:
        parallel.pause(0)  # This is where Ctrl-C, or another file's failure, stops the thread.
        if key in digests:
            digests[key].update(copied)
        advance(len(copied))

    with upload, turns:  # The turn ends before the commit.
        for part in parts:
            shape, observe = partial(tuple, part.box.shape), partial(on_copy, part.key)
            data.add_numbers(part.key, part.dtype, part.numbers(), shape, part.size, observe)
    version = _version_of(fs, upload)
    for key in digests.keys() & data.entries.extras.keys():
        added = messages.new("EntryExtras", digest=digests[key].digest(), file_version=version)
        data.entries.extras[key] += added.SerializeToString()
    return AttachedFile(upload.url, data.entries)


def _entries_in_base(parts: list[_Part], version: str) -> NewEntries:
    entries = NewEntries()
    for part in parts:
        assert part.same is not None
        entry, shape, chunk_size, running, digest, _ = part.same
        sums = {"chunk_size": chunk_size, "running_crcs": running, "digest": digest}
        extras = messages.new("EntryExtras", **sums, file_version=version).SerializeToString()
        place = entry.offset, entry.size, entry.checksum
        entries.append(part.key, entry.dtype, shape, 0, *place, extras)
    return entries
