"""How long a background save holds training up, and saves by Dask workers."""

import gc
import itertools
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.harness import Row, compare
from benchmarks.workloads import Tensors
from tests.servers.s3 import s3_server
from tffs import checkpoint, parallel

_COPY = "parallel memory copy"
_COPY_TARGET = 1 / 1.3
_PIECE_SIZE = 16 << 20

Start = Callable[[], Callable[[], object]]
"""Starts a save, and returns what waits for it."""


def _best_pauses(contenders: Mapping[str, Start], repeat: int) -> dict[str, float]:
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeat):
        for name, start in contenders.items():
            gc.collect()
            began = time.perf_counter()
            wait = start()
            best[name] = min(best[name], time.perf_counter() - began)
            wait()
            del wait
    return best


def _copy(pool: ThreadPoolExecutor, sources: Tensors, targets: Tensors | None) -> Callable:
    """Large arrays in pieces on every core; small ones on this thread, which is faster for them."""
    copies, pieces = {}, []
    for name, source in sources.items():
        if source.nbytes < 1 << 20:
            copies[name] = source.copy()
        else:
            target = copies[name] = targets[name] if targets else np.empty_like(source)
            count = -(-source.nbytes // _PIECE_SIZE)
            pieces += zip(np.array_split(target, count), np.array_split(source, count), strict=True)
    list(pool.map(lambda piece: np.copyto(*piece), pieces))
    return copies.clear


def _pauses(workdir: Path, name: str, tensors: Tensors) -> Iterator[Row]:
    import tensorflow as tf

    steps = itertools.count()
    ours = checkpoint.CheckpointManager(workdir / f"{name}-ours", 1)
    model = tf.train.Checkpoint(**{key: tf.Variable(array) for key, array in tensors.items()})
    theirs = tf.train.CheckpointManager(model, str(workdir / f"{name}-theirs"), 1)
    buffers = {key: array.copy() for key, array in tensors.items()}

    def start_theirs() -> Callable[[], object]:
        theirs.save(options=tf.train.CheckpointOptions(enable_async=True))
        return theirs.sync

    def start_first() -> Callable[[], object]:
        manager = checkpoint.CheckpointManager(ours.directory, 1)
        return manager.save_async(next(steps), tensors).result

    with ThreadPoolExecutor(parallel.cpu_count()) as pool:
        contenders = {
            "tffs": lambda: ours.save_async(next(steps), tensors).result,
            "TensorFlow async": start_theirs,
            _COPY: partial(_copy, pool, tensors, buffers),
        }
        best = _best_pauses(contenders, repeat=5)
        job = f"save_async pause, {name}"
        yield Row(job, best["tffs"], "TensorFlow async", best["TensorFlow async"])
        yield Row(job, best["tffs"], _COPY, best[_COPY], _COPY_TARGET)
        buffers.clear()
        best = _best_pauses({"tffs": start_first, _COPY: partial(_copy, pool, tensors, None)}, 4)
        yield Row(f"{job}, into new memory", best["tffs"], _COPY, best[_COPY], _COPY_TARGET)
    for folder in workdir.glob(f"{name}-*"):
        shutil.rmtree(folder)


def _dask_saves(workers: int, prefixes: Mapping[str, str]) -> Iterator[Row]:
    import dask.array as da
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    with distributed.Client(n_workers=workers, threads_per_worker=1, **options):
        generator = da.random.default_rng(0)
        table = generator.random((131_072, 1024), "float32", chunks=(16_384, -1)).persist()
        distributed.wait(table)
        for store, prefix in prefixes.items():
            yield from compare(
                f"Dask save, 512 MiB, {workers} workers, {store}",
                partial(checkpoint.save, prefix, {"table": table}),
                {"gather, then save": lambda p=prefix: checkpoint.save(p, {"t": table.compute()})},
                repeat=3,
            )


def run(workdir: Path) -> Iterator[Row]:
    with s3_server(workdir) as server:
        prefixes = {"local": f"{workdir}/dask/model", "MinIO": f"{server.new_bucket()}/model"}
        for workers in (1, 2, 4):
            yield from _dask_saves(workers, prefixes)
    yield from _pauses(workdir, "large", workloads.large())
    yield from _pauses(workdir, "2,000 small", workloads.many(2000))
