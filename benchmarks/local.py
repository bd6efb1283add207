"""The main workloads on local disk."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

from benchmarks import peers, workloads
from benchmarks.harness import Row, compare, empty, within
from benchmarks.memory import extra_megabytes
from tffs import checkpoint

TARGETS = {"large": {"load": 2.2, "save": 2.0}, "many": {"load": 3.0, "save": 2.0}}


def both_maps(open_reader, prefix: Path) -> object:
    reader = open_reader(str(prefix))
    return reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()


def bare_read(path: str) -> np.ndarray:
    """The limit for a cold load: eight threads that read, with no format and no checksum."""
    out = np.empty(os.path.getsize(path), np.uint8)
    step = 8 << 20
    with open(path, "rb") as file, ThreadPoolExecutor(8) as pool:
        for start in range(0, len(out), step):
            pool.submit(os.preadv, file.fileno(), [out[start : start + step]], start)
    return out


def saves(label: str, tensors: workloads.Tensors, folder: Path) -> Iterator[Row]:
    ours = partial(checkpoint.save, folder / "ours", tensors)
    theirs = {
        "SaveV2 + fsync": peers.save_v2(folder / "tf", tensors),
        "safetensors + fsync": partial(peers.save_safetensors, folder / "st", tensors),
    }
    targets = {"SaveV2 + fsync": TARGETS[label]["save"]}
    yield from compare(
        f"save {label}, durable", ours, theirs, targets, before=partial(empty, folder)
    )
    for save in (ours, *theirs.values()):
        save()
    yield from compare(f"save {label} over the old one", ours, theirs, repeat=3)


def loads(label: str, tensors: workloads.Tensors, folder: Path) -> Iterator[Row]:
    for writer, prefix in (("tffs", folder / "ours"), ("TensorFlow", folder / "tf")):
        theirs = {"RestoreV2": peers.restore_v2(prefix, tensors)}
        load = partial(checkpoint.load, prefix)
        job = f"load {label}, written by {writer}"
        if label == "large":
            mapped = partial(load, mmap=True)
            yield from compare(f"{job}, verified mmap", mapped, theirs, {"RestoreV2": 5})
        if writer == "TensorFlow":
            theirs["safetensors"] = partial(safetensors.numpy.load_file, folder / "st")
        yield from compare(job, load, theirs, {"RestoreV2": TARGETS[label]["load"]})
    yield from compare(
        f"load {label}, one get_tensor at a time",
        partial(peers.read_each, checkpoint.load_checkpoint, prefix),
        {"TF reader": partial(peers.read_each, tf.train.load_checkpoint, prefix)},
        repeat=2,
    )
    if label == "many":
        ours = partial(both_maps, checkpoint.load_checkpoint, prefix)
        theirs = {"TF reader": partial(both_maps, tf.train.load_checkpoint, prefix)}
        yield from compare("open many, build both maps", ours, theirs, {"TF reader": 5})
    else:
        theirs = {
            "RestoreV2": theirs["RestoreV2"],
            "bare read": partial(bare_read, f"{prefix}.data-00000-of-00001"),
        }
        cold = partial(peers.drop_cache, folder)
        yield from compare("load large, cold cache", load, theirs, {"bare read": 0.9}, 3, cold)


def memory(label: str, folder: Path) -> Iterator[Row]:
    prefix = str(folder / "ours")
    saving = extra_megabytes(f"checkpoint.save({prefix!r}, given)", f"given = workloads.{label}()")
    yield within(f"save {label}, extra memory", saving, 256, "MB")
    loading = extra_megabytes(f"checkpoint.load({prefix!r})")
    yield within(f"load {label}, memory beyond the result", loading, 128, "MB")
    verifying = extra_megabytes(f"checkpoint.verify({prefix!r})")
    yield within(f"verify {label}, extra memory", verifying, 256, "MB")


def run(workdir: Path) -> Iterator[Row]:
    for label in TARGETS:
        tensors, folder = getattr(workloads, label)(), workdir / label
        yield from saves(label, tensors, folder)
        yield from loads(label, tensors, folder)
        yield from memory(label, folder)
        shutil.rmtree(folder)
