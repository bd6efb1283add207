"""Reading tensors in order and in bounded memory, a batch ahead of the work on them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from tffs import parallel
from tffs.checkpoint import boxes
from tffs.checkpoint.dtypes import Array
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.store import TensorInfo
from tffs.registry import filesystem_for

Progress = Callable[[int, int], object]
"""Told the bytes done and the bytes in all."""

BLOCK_LENGTH = 1 << 17
"""Elements to compute on at once: few enough that the temporaries stay in the CPU's cache."""

_LOCAL_BATCH_SIZE = 16 << 20
_REMOTE_BATCH_SIZE = 32 << 20
_TENSOR_OVERHEAD = 512
_Result = TypeVar("_Result")


class Part(NamedTuple):
    """A whole tensor, or its next elements in C order."""

    info: TensorInfo
    start: int
    """The elements that came before."""
    arrays: Sequence[Array]
    """One from each reader, of the tensor's rank."""

    @property
    def is_last(self) -> bool:
        return self.start + self.arrays[0].size == self.info.size


@contextlib.contextmanager
def stream(
    readers: Sequence[CheckpointReader],
    infos: Sequence[TensorInfo],
    progress: Progress | None = None,
) -> Iterator[Iterator[Part]]:
    """The same verified parts from each reader. No read starts before the first part is wanted."""

    def parts() -> Iterator[Part]:
        done, total = 0, sum(info.nbytes for info in infos)
        reads = _plan(readers, infos)
        ahead = next(map(pool.submit, reads), None)
        while ahead:
            batch = ahead.result()
            ahead = next(map(pool.submit, reads), None)
            batch.reverse()
            while batch:
                info, _, arrays = batch[-1]
                done += arrays[0].size * info.dtype.size or info.nbytes
                del arrays
                yield batch.pop()
            if progress:
                progress(done, total)

    with ThreadPoolExecutor(1, "tffs-read-ahead") as pool:
        yield parts()


def map_blocks(work: Callable[..., _Result], *arrays: Array) -> list[_Result]:
    """`work(start, *blocks)` for each run of elements of equally shaped arrays, on every core."""
    flat = [array.reshape(-1) for array in arrays]
    starts = range(0, arrays[0].size, BLOCK_LENGTH)
    if len(starts) == 1:
        return [work(0, *flat)]
    results: dict[int, _Result] = {}

    def run(start: int) -> None:
        results[start] = work(start, *(array[start : start + BLOCK_LENGTH] for array in flat))

    parallel.run([partial(run, start) for start in starts], parallel.cpu_count())
    return [results[start] for start in starts]


def _plan(
    readers: Sequence[CheckpointReader], infos: Iterable[TensorInfo]
) -> Iterator[Callable[[], list[Part]]]:
    def read_whole(group: list[TensorInfo]) -> list[Part]:
        loaded = [reader.get_tensors([info.name for info in group]) for reader in readers]
        return [Part(info, 0, [tensors[info.name] for tensors in loaded]) for info in group]

    def read_box(info: TensorInfo, start: int, box: boxes.Box) -> list[Part]:
        return [Part(info, start, [reader.get_slice(info.name)[box.slices] for reader in readers])]

    is_remote = any(filesystem_for(reader.prefix).capabilities.remote for reader in readers)
    limit = (_REMOTE_BATCH_SIZE if is_remote else _LOCAL_BATCH_SIZE) // min(len(readers), 2)
    limit = min(limit, _REMOTE_BATCH_SIZE // len(readers))
    group: list[TensorInfo] = []
    filled = 0
    for info in infos:
        if group and filled + info.nbytes > limit:
            yield partial(read_whole, group)
            group, filled = [], 0
        if info.nbytes > limit and info.dtype.size:
            start = 0
            for box in boxes.split(boxes.whole(info.shape), info.dtype.size, limit):
                yield partial(read_box, info, start, box)
                start += box.volume
        else:
            group.append(info)
            filled += info.nbytes + _TENSOR_OVERHEAD
    if group:
        yield partial(read_whole, group)


def chunks_of_next(parts: Iterator[Part]) -> Iterator[Array]:
    """The chunks of the tensor whose turn it is."""
    for part in parts:
        yield part.arrays[0]
        if part.is_last:
            return
