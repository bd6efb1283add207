"""Shapes of checkpoint other than the main workloads, on local disk and in memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import tensorflow as tf

from benchmarks import peers, workloads
from benchmarks.harness import Row, best_times, compare, empty, within
from benchmarks.memory import extra_megabytes
from benchmarks.workloads import Tensors, noise
from tffs import checkpoint, gfile


def save_and_load(label: str, tensors: Tensors, folder: Path, repeat: int = 3) -> Iterator[Row]:
    save, their_save = (
        partial(checkpoint.save, folder / "ours", tensors),
        peers.save_v2(folder / "tf", tensors),
    )
    before = partial(empty, folder)
    yield from compare(f"save {label}", save, {"SaveV2 + fsync": their_save}, None, repeat, before)
    del save, their_save
    theirs = {"RestoreV2": peers.restore_v2(folder / "tf", tensors)}
    yield from compare(
        f"load {label}", partial(checkpoint.load, folder / "tf"), theirs, None, repeat
    )
    empty(folder)


def huge(folder: Path) -> Iterator[Row]:
    tensors = {"table": np.tile(noise(10_000, 1024), (122, 1))}
    yield from save_and_load("one 5 GB tensor", tensors, folder, repeat=2)
    del tensors
    prefix = repr(str(folder / "ours"))
    chunks = "(np.ones((10_000, 1024), 'f4') for _ in range(122))"
    streaming = extra_megabytes(f"checkpoint.save({prefix}, {{'table': {chunks}}})")
    yield within("stream one 5 GB tensor, extra memory", streaming, 256, "MB")
    loading = extra_megabytes(f"checkpoint.load({prefix})")
    yield within("load one 5 GB tensor, memory beyond the result", loading, 128, "MB")


def numerous(folder: Path) -> Iterator[Row]:
    yield from save_and_load("500,000 tensors", workloads.many(500_000), folder, repeat=2)
    prefix = repr(str(folder / "ours"))
    given = "given = workloads.many(500_000)"
    saving = extra_megabytes(f"checkpoint.save({prefix}, given)", given)
    yield within("save 500,000 tensors, extra memory", saving, 256, "MB")
    loading = extra_megabytes(f"checkpoint.load({prefix})")
    yield within("load 500,000 tensors, memory beyond the result", loading, 128, "MB")


def kinds(folder: Path) -> Iterator[Row]:
    words = np.array([b"word-%d" % (n * n) for n in range(1_000_000)], object)
    yield from save_and_load("a million strings", {"vocabulary": words}, folder)
    prefix = checkpoint.save(folder / "ours", {"vocabulary": words})
    theirs = {"TF reader": partial(peers.read_each, tf.train.load_checkpoint, prefix)}
    yield from compare(
        "load a million strings, as Python objects", partial(checkpoint.load, prefix), theirs
    )
    halves = {f"layer{n}": noise(2000, 3001, dtype=ml_dtypes.bfloat16) for n in range(30)}
    yield from save_and_load("360 MB of bfloat16", halves, folder)
    sizes = np.random.default_rng(0).lognormal(8, 2, 5000).clip(0, 1e6).astype(int)
    pool = noise(1_000_000)
    mixed = {
        f"{n * 7919 % 5000}/größe": pool[:size].astype("fdih"[n % 4])
        for n, size in enumerate(sizes)
    }
    yield from save_and_load("5,000 tensors of mixed sizes and dtypes", mixed, folder)


def layouts(folder: Path) -> Iterator[Row]:
    turned = {f"layer{n}": noise(4096, 2048).T for n in range(12)}
    theirs = {"SaveV2 + fsync": lambda: peers.save_v2(folder / "tf", turned)()}
    ours = partial(checkpoint.save, folder / "ours", turned)
    yield from compare("save 400 MB, transposed", ours, theirs, None, 3, partial(empty, folder))
    cases = {
        "400 MB in column slices": ({"w": noise(50_000, 2000)}, 1, 8),
        "200 shards": ({f"w{n}": noise(20_000, 500) for n in range(5)}, 0, 200),
    }
    for label, (tensors, axis, shards) in cases.items():
        empty(folder)
        peers.save_sliced(folder / "tf", tensors, dict.fromkeys(tensors, axis), shards)
        theirs = {"RestoreV2": peers.restore_v2(folder / "tf", tensors)}
        yield from compare(
            f"load {label}", partial(checkpoint.load, folder / "tf"), theirs, None, 3
        )
    ours = partial(checkpoint.save, folder / "ours", tensors, max_shard_size=1_000_000)
    theirs = {
        "SaveV2 + fsync": partial(
            peers.save_sliced, folder / "tf", tensors, dict.fromkeys(tensors, 0), 200
        )
    }
    yield from compare("save 200 shards", ours, theirs, None, 3, partial(empty, folder))


def tiny(folder: Path) -> Iterator[Row]:
    tensors = {f"w{n}": noise(8, 8) for n in range(5)}
    prefixes = [folder / f"step-{step}" for step in range(1000)]
    their_saves = [peers.save_v2(prefix, tensors) for prefix in prefixes]
    yield from compare(
        "1,000 saves of a tiny checkpoint",
        lambda: [checkpoint.save(prefix, tensors) for prefix in prefixes],
        {"SaveV2 + fsync": lambda: [save() for save in their_saves]},
        repeat=2,
        before=partial(empty, folder),
    )
    restores = [peers.restore_v2(prefix, tensors) for prefix in prefixes]
    yield from compare(
        "1,000 loads of a tiny checkpoint",
        lambda: [checkpoint.load(prefix) for prefix in prefixes],
        {
            "RestoreV2": lambda: [restore() for restore in restores],
            "TF reader": lambda: [peers.read_each(tf.train.load_checkpoint, p) for p in prefixes],
        },
        repeat=3,
    )


def in_memory(_: Path) -> Iterator[Row]:
    def clear() -> None:
        for files in (gfile, tf.io.gfile):
            if files.exists("ram://bench"):
                files.rmtree("ram://bench")
            files.makedirs("ram://bench")

    prefix = "ram://bench/model"
    cases = {"400 MB": {f"w{n}": noise(2500, 1000) for n in range(40)}, "many": workloads.many()}
    for label, tensors in cases.items():
        ours, theirs = (
            partial(checkpoint.save, prefix, tensors),
            peers.save_v2_unsynced(prefix, tensors),
        )
        yield from compare(f"save {label} to ram://", ours, {"SaveV2": theirs}, None, 3, clear)
        ours()
        restore = {"RestoreV2": peers.restore_v2(prefix, tensors)}
        yield from compare(
            f"load {label} from ram://", partial(checkpoint.load, prefix), restore, None, 3
        )
    clear()


def scaling(folder: Path) -> Iterator[Row]:
    """Ten times the job, beside ten times the time of the usual one."""
    cases = {
        "tensors": (workloads.many(), workloads.many(500_000)),
        "bytes": ({"w": noise(75_000, 1000)}, {"w": np.tile(noise(75_000, 1000), (10, 1))}),
    }
    for label, (usual, tenfold) in cases.items():
        jobs = {"usual": usual, "tenfold": tenfold}
        saves = {job: partial(checkpoint.save, folder / job, jobs[job]) for job in jobs}
        times = {"save": best_times(saves, 2, partial(empty, folder))}
        saves["usual"]()
        times["load"] = best_times({job: partial(checkpoint.load, folder / job) for job in jobs}, 3)
        for verb, best in times.items():
            yield Row(
                f"{verb} ten times the {label}", best["tenfold"], "tffs x 10", 10 * best["usual"]
            )


GROUPS = (huge, numerous, kinds, layouts, tiny, in_memory, scaling)


def run(workdir: Path) -> Iterator[Row]:
    for group in GROUPS:
        empty(workdir / "files")
        yield from group(workdir / "files")
