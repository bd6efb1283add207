"""Loading sliced and V1 checkpoints that TensorFlow wrote, and reading parts of tensors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers, workloads
from benchmarks.harness import Row, compare
from tffs import checkpoint


def load_beside_restore(job: str, prefix: Path, tensors, target: float, repeat=5) -> list[Row]:
    theirs = {"RestoreV2": peers.restore_v2(prefix, tensors)}
    return compare(job, partial(checkpoint.load, prefix), theirs, {"RestoreV2": target}, repeat)


def read_rows(prefix: Path, rows: slice) -> np.ndarray:
    with checkpoint.load_checkpoint(prefix) as reader:
        return reader.get_slice("embedding")[rows]


def run(workdir: Path) -> Iterator[Row]:
    large = workloads.large()
    axes = {name: int(name.endswith(("qkv/kernel", "up/kernel"))) for name in large}
    peers.save_sliced(workdir / "sliced", large, axes, shards=4)
    yield from load_beside_restore("load sliced", workdir / "sliced", large, 2)

    v1_workloads = {
        "large": large,
        "2,000 small tensors": workloads.many(2000),
        "80 MB of int64": {"ids": np.random.default_rng(0).integers(0, 1 << 40, 10_000_000)},
    }
    for label, tensors in v1_workloads.items():
        peers.save_v1(workdir / "v1", tensors)
        yield from load_beside_restore(f"load V1, {label}", workdir / "v1", tensors, 1, repeat=3)

    embedding = {"embedding": large["embedding"]}
    checkpoint.save(workdir / "ours", embedding)
    peers.save_v2(workdir / "tf", embedding)()
    for writer, prefix in (("tffs", workdir / "ours"), ("TensorFlow", workdir / "tf")):
        theirs = {"RestoreV2": peers.restore_v2(prefix, embedding, ["50257 1024 20000,500:-"])}
        ours = partial(read_rows, prefix, slice(20000, 20500))
        yield from compare(f"read 1% of a tensor's rows, written by {writer}", ours, theirs)
