"""The peers' ways to save and load. Their inputs are converted beforehand, off the clock."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

from benchmarks.workloads import Tensors

Job = Callable[[], object]


def sync(paths: Iterable[str | Path], directory: Path) -> None:
    for path in [*paths, directory]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def save_v2_unsynced(prefix: Path | str, tensors: Tensors) -> Job:
    names, specs = tf.constant(list(tensors)), tf.constant([""] * len(tensors))
    values = [tf.constant(array) for array in tensors.values()]
    return lambda: tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=values
    )


def save_v2(prefix: Path, tensors: Tensors) -> Job:
    write = save_v2_unsynced(prefix, tensors)

    def save() -> None:
        write()
        sync([f"{prefix}.index", f"{prefix}.data-00000-of-00001"], prefix.parent)

    return save


def restore_v2(prefix: Path | str, tensors: Tensors, specs: Sequence[str] | None = None) -> Job:
    names, slices = tf.constant(list(tensors)), tf.constant(specs or [""] * len(tensors))
    dtypes = [tf.string if a.dtype == object else tf.as_dtype(a.dtype) for a in tensors.values()]
    return lambda: tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=slices, dtypes=dtypes
    )


def read_each(open_reader: Callable[[str], object], prefix: Path) -> Tensors:
    reader = open_reader(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def save_safetensors(path: Path, tensors: Tensors) -> None:
    safetensors.numpy.save_file(tensors, path)
    sync([path], path.parent)


def save_sliced(prefix: Path, tensors: Tensors, axes: dict[str, int], shards: int) -> None:
    """TensorFlow cuts each tensor along its axis, with one slice in each shard."""
    parts = [f"{prefix}_part{number}" for number in range(shards)]
    for number, part in enumerate(parts):
        specs, values = [], []
        for name, array in tensors.items():
            cuts = np.linspace(0, array.shape[axes[name]], shards + 1).astype(int)
            extents = ["-"] * array.ndim
            extents[axes[name]] = f"{cuts[number]},{cuts[number + 1] - cuts[number]}"
            specs.append(" ".join([*map(str, array.shape), ":".join(extents)]))
            values.append(array.take(range(cuts[number], cuts[number + 1]), axes[name]))
        tf.raw_ops.SaveV2(
            prefix=part, tensor_names=list(tensors), shape_and_slices=specs, tensors=values
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
    )
    sync(glob.glob(f"{glob.escape(str(prefix))}.*"), prefix.parent)


def save_v1(path: Path, tensors: Tensors) -> None:
    tf.raw_ops.Save(filename=str(path), tensor_names=list(tensors), data=list(tensors.values()))
    sync([path], path.parent)
