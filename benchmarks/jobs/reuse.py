"""A run that changes a share of its weights between saves, and the least that such a save costs."""

import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import xxhash

from benchmarks import workloads
from benchmarks.jobs import Job, Pending
from tffs import checkpoint

_OBJECTS = 32


def _model() -> workloads.Tensors:
    """500 MB of weights, and 5 MB of adapters among them."""
    tensors = {}
    for name, weights in workloads.make("500 MB").items():
        tensors[name] = weights
        if name.endswith("kernel"):
            tensors[f"{name}/adapter"] = workloads.noise(52, 1024)
    return tensors


def step(folder: str, incremental: bool, changed: str) -> Job:
    """Saves the next step, in which the tensors with `changed` in their names differ."""
    tensors, steps = _model(), itertools.count()
    manager = checkpoint.CheckpointManager(folder, incremental=incremental)

    def train() -> None:
        for name in tensors:
            if changed in name:
                tensors[name] += 1
        for prefix in manager.checkpoints[:-1]:
            checkpoint.delete_checkpoint(prefix)

    def job() -> Pending:
        manager.save(next(steps), tensors)
        return Pending(train)

    job().wait()
    return job


def first_step(folder: str, incremental: bool) -> Job:
    tensors, runs = _model(), itertools.count()

    def job() -> Pending:
        manager = checkpoint.CheckpointManager(f"{folder}/{next(runs)}", incremental=incremental)
        prefix = manager.save(0, tensors)
        return Pending(lambda: checkpoint.delete_checkpoint(prefix))

    return job


def bare_hashes(path: str) -> Job:
    """Reads every tensor, to see that it is unchanged, and its stored bytes, to see them sound."""
    pieces = workloads.pieces("500 MB")
    with open(path, "w+b") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
        stored = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    step = len(stored) // _OBJECTS
    pieces += [stored[start : start + step] for start in range(0, len(stored), step)]

    def job() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda piece: xxhash.xxh3_128().update(piece), pieces))

    return job


def bare_copy(url: str) -> Job:
    """Has S3 copy the unchanged bytes by one round of `CopyObject`, with no condition or index."""
    from botocore.config import Config
    from botocore.session import get_session

    client = get_session().create_client("s3", config=Config(max_pool_connections=_OBJECTS))
    bucket, name = url.removeprefix("s3://").split("/", 1)
    size = sum(map(len, workloads.pieces("500 MB")))
    content = workloads.noise(size // _OBJECTS // 4).tobytes()

    def for_each_object(request) -> None:
        with ThreadPoolExecutor(_OBJECTS) as pool:
            list(pool.map(request, (f"{name}/{number}" for number in range(_OBJECTS))))

    def copy(key: str) -> None:
        client.copy_object(Bucket=bucket, Key=f"{key}-copy", CopySource=f"{bucket}/{key}")

    def delete_copy(key: str) -> None:
        client.delete_object(Bucket=bucket, Key=f"{key}-copy")

    def job() -> Pending:
        for_each_object(copy)
        return Pending(lambda: for_each_object(delete_copy))

    for_each_object(lambda key: client.put_object(Bucket=bucket, Key=key, Body=content))
    return job
