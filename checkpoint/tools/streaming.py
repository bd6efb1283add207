"""Working through tensors in parts, in order, in bounded memory and on every core.

A thread reads a part into a reused buffer, and works on it while it is in the CPU's cache. A large
tensor is verified with its last part, so nothing may be published before the stream has ended.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors import boxes
from tffs.checkpoint.tensors.dtypes import Array
from tffs.registry import filesystem_for
from tffs.runtime import buffers, parallel
from tffs.runtime.memory import STREAM_BUDGET, recycle_temporaries

Work = Callable[..., Any]
"""Takes a `TensorInfo`, the count of elements before the part, and an array from each source."""
Sources = Mapping[CheckpointReader, Mapping[str, str]]
"""For each reader, its keys for the tensors that are read from it, by their names in the stream."""

BLOCK_LENGTH = 1 << 17
"""Elements to compute on at once: few enough that the temporaries stay in the CPU's cache."""

_TEMPORARIES_SIZE = 8 * 8 * BLOCK_LENGTH  # Eight blocks of float64.
_LOCAL_PART_SIZE = 4 << 20  # Larger parts leave the CPU's cache before they are used.
_MAX_LOCAL_THREADS = 8
_MAX_REQUESTS = 12  # More would cut the budget into parts too small to be worth a round trip.
_TENSOR_OVERHEAD = 512


class Part(NamedTuple):
    """What the work gave for a whole tensor, or for its next elements in C order."""

    info: TensorInfo
    is_last: bool
    result: Any


class _Job(NamedTuple):
    size: int
    """Bytes from each reader."""
    read: Callable[[], Any]
    """Runs on any thread, ahead of its turn."""
    finish: Callable[[Any], Iterator[Part]]
    """Runs in turn, on what `read` returned."""


def unchanged(_info: TensorInfo, _start: int, values: Array) -> Array:
    return values


@contextlib.contextmanager
def stream(
    sources: CheckpointReader | Sources,
    infos: Sequence[TensorInfo],
    progress: Progress | None = None,
    work: Work = unchanged,
) -> Iterator[Iterator[Part]]:
    """The parts of these tensors. No read starts before the first part is wanted."""
    if isinstance(sources, CheckpointReader):
        sources = {sources: {info.name: info.name for info in infos}}
    recycle_temporaries(_TEMPORARIES_SIZE)
    schedule = _Schedule(sources, work)
    pipeline: parallel.Pipeline[Any] = parallel.Pipeline(schedule.threads)

    def parts() -> Iterator[Part]:
        done, total, in_flight = 0, sum(info.nbytes for info in infos), 0
        jobs = schedule.jobs(infos)
        pending: deque[_Job] = deque()
        while True:
            while len(pending) < schedule.window and in_flight < schedule.budget:
                if (job := next(jobs, None)) is None:
                    break
                pending.append(job)
                pipeline.submit(job.read)
                in_flight += job.size
            if not pending:
                return
            job = pending.popleft()
            result = pipeline.take()
            done += job.size
            if progress:  # First, since a writer does not come back after the last part.
                progress(done, total)
            yield from job.finish(result)
            del result
            in_flight -= job.size

    with pipeline:
        yield parts()


def blocks(*arrays: Array) -> Iterator[tuple[Any, ...]]:
    """Each short run of equally shaped, contiguous arrays: its start, and a flat view of each."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, arrays[0].size, BLOCK_LENGTH):
        yield start, *(array[start : start + BLOCK_LENGTH] for array in flat)


class _Schedule:
    """Cuts tensors into jobs that fit the memory budget. The readers plan each job's reads."""

    def __init__(self, sources: Sources, work: Work) -> None:
        self._sources = sources
        self._work = work
        capabilities = [filesystem_for(reader.prefix).capabilities for reader in sources]
        requests = max((one.concurrency for one in capabilities if one.remote), default=0)
        requests = min(requests, _MAX_REQUESTS)
        self.threads = requests or min(parallel.cpu_count(), _MAX_LOCAL_THREADS)
        self.window = requests or 2 * self.threads + 1
        self.budget = STREAM_BUDGET // (len(sources) or 1)
        self._part_size = self.budget // self.window
        if not requests:
            self._part_size = min(self._part_size, _LOCAL_PART_SIZE)
        self._one_at_a_time = threading.Lock()

    def jobs(self, infos: Sequence[TensorInfo]) -> Iterator[_Job]:
        group: list[TensorInfo] = []
        filled = 0
        for info in infos:
            is_large = info.dtype.size and info.nbytes > self._part_size // 4
            if group and (is_large or filled + info.nbytes > self._part_size):
                yield self._small(group)
                group, filled = [], 0
            if is_large:
                yield from self._large(info)
            else:
                group.append(info)
                filled += info.nbytes + _TENSOR_OVERHEAD
        if group:
            yield self._small(group)

    def _small(self, group: list[TensorInfo]) -> _Job:
        """Reads a group on any thread, but works on it in turn: that would hold the GIL anyway."""

        def read() -> dict[str, list[Array]]:
            arrays: dict[str, list[Array]] = {info.name: [] for info in group}
            for reader, keys in self._sources.items():
                names = [name for name in arrays if name in keys]
                loaded = reader.get_tensors([keys[name] for name in names]) if names else {}
                for name in names:
                    arrays[name].append(loaded[keys[name]])
            return arrays

        def finish(arrays: dict[str, list[Array]]) -> Iterator[Part]:
            return (Part(info, True, self._work(info, 0, *arrays[info.name])) for info in group)

        return _Job(sum(info.nbytes for info in group), read, finish)

    def _large(self, info: TensorInfo) -> Iterator[_Job]:
        stored = [(r, keys[info.name]) for r, keys in self._sources.items() if info.name in keys]
        sweeps = [(reader.sweep(key), reader.info(key).dtype.dtype) for reader, key in stored]
        is_direct = all(sweep.is_direct for sweep, _ in sweeps)

        def read(box: boxes.Box, start: int) -> Any:
            arrays = []
            for sweep, dtype in sweeps:
                if is_direct:
                    arrays.append(sweep.read(box, buffers.empty_array(box.shape, dtype)))
                else:
                    with self._one_at_a_time:
                        arrays.append(sweep.read(box, np.empty(box.shape, dtype)))
            return self._work(info, start, *arrays)

        def finish(is_last: bool, result: Any) -> Iterator[Part]:
            for sweep, _ in sweeps if is_last else ():
                sweep.finish()
            yield Part(info, is_last, result)

        start, width = 0, info.dtype.size
        strides = boxes.c_strides(info.shape, width)
        size = self._part_size if is_direct else self.budget // 3
        for box, nbytes in boxes.windows(boxes.whole(info.shape), strides, width, size):
            is_last = start + box.volume == info.size
            yield _Job(nbytes, partial(read, box, start), partial(finish, is_last))
            start += box.volume
