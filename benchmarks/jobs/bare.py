"""The machine's own limits: moving the bytes with no format and no checksum."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.jobs import Job, durably

_STEP = 8 << 20
_THREADS = 8


def write_directly(path: str, workload: str, share: float = 1) -> Job:
    """`O_DIRECT` writes of as many bytes as a share of the workload has, from aligned memory."""
    size = int(share * sum(map(len, workloads.pieces(workload)))) // mmap.PAGESIZE * mmap.PAGESIZE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    data = memoryview(memory)
    np.frombuffer(memory, np.float32)[:] = workloads.noise(size // 4)

    def write() -> None:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(file, 0, size)
        with ThreadPoolExecutor(_THREADS) as pool:
            starts = range(0, size, _STEP)
            list(pool.map(lambda at: os.pwrite(file, data[at : at + _STEP], at), starts))
        os.close(file)

    return durably(write, path)


def save_npz(path: str, workload: str) -> Job:
    return durably(partial(np.savez, path, **workloads.make(workload)), path)


def copy_memory(workload: str) -> Job:
    """Large arrays in pieces on every core; small ones on this thread, which is faster for them."""
    arrays = workloads.make(workload).values()
    small = [array for array in arrays if array.nbytes < 1 << 20]
    sources = [
        piece
        for array in arrays
        if array.nbytes >= 1 << 20
        for piece in np.array_split(array, -(-array.nbytes // (16 << 20)))
    ]
    targets = [piece.copy() for piece in sources]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    return lambda: ([array.copy() for array in small], list(pool.map(np.copyto, targets, sources)))
