"""The commands beside the scripts that do the same on TensorFlow's reader.

`inspect` is timed as a whole process on both sides. The others leave out imports on both sides,
read files that TensorFlow wrote, and write durably.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import tensorflow as tf
from safetensors.numpy import load_file

from benchmarks import peers, workloads
from benchmarks.harness import Row, compare, within
from benchmarks.workloads import Tensors
from tffs.checkpoint.tools.averaging import average
from tffs.checkpoint.tools.comparing import diff
from tffs.checkpoint.tools.converting import convert
from tffs.checkpoint.tools.editing import edit
from tffs.checkpoint.tools.statistics import stats

PEER = "TensorFlow script"
_TFFS = [sys.executable, "-m", "tffs.cli"]
_PEAK = """
import atexit, re, sys
from tffs import cli
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
cli.main()
"""

read_all = partial(peers.read_each, tf.train.load_checkpoint)


def _each(*prefixes: Path) -> Iterator[tuple]:
    readers = [tf.train.load_checkpoint(str(prefix)) for prefix in prefixes]
    for name in readers[0].get_variable_to_shape_map():
        yield name, *(reader.get_tensor(name) for reader in readers)


def _save(prefix: Path, tensors: Tensors) -> None:
    peers.save_v2(prefix, tensors)()


def script_stats(prefix: Path) -> list:
    return [
        (
            x.min(),
            x.max(),
            x.mean(),
            x.std(),
            (x == 0).sum(),
            np.isnan(x).sum(),
            np.isinf(x).sum(),
            np.histogram(x, 16),
        )
        for _, x in _each(prefix)
    ]


def script_diff(a: Path, b: Path) -> dict:
    return {
        name: (np.count_nonzero(x != y), np.abs(x - y).max())
        for name, x, y in _each(a, b)
        if not np.array_equal(x, y, equal_nan=True)
    }


def script_rename(source: Path, target: Path) -> None:
    _save(target, {name.replace("kernel", "w"): x for name, x in _each(source)})


def script_cast(source: Path, target: Path) -> None:
    _save(target, {name: x.astype(ml_dtypes.bfloat16) for name, x in _each(source)})


def script_average(a: Path, b: Path, target: Path) -> None:
    means = {name: ((x.astype(np.float64) + y) / 2).astype(x.dtype) for name, x, y in _each(a, b)}
    _save(target, means)


def script_to_npz(source: Path, target: Path) -> None:
    np.savez(target, **read_all(source))
    peers.sync([target], target.parent)


def _peak_megabytes(*arguments: object) -> float:
    command = [sys.executable, "-c", _PEAK, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert result.returncode in (0, 1), result.stderr
    return int(result.stderr.split()[-1]) * 1024 / 1e6


def _inspect(prefix: Path) -> Iterator[Row]:
    call = partial(subprocess.run, check=True, capture_output=True)
    theirs = [sys.executable, "-m", "tensorflow.python.tools.inspect_checkpoint"]
    yield from compare(
        "tffs inspect, whole process",
        partial(call, [*_TFFS, "inspect", prefix]),
        {"inspect_checkpoint": partial(call, [*theirs, f"--file_name={prefix}"])},
        {"inspect_checkpoint": 15},
        repeat=3,
    )
    yield within("tffs inspect, peak memory", _peak_megabytes("inspect", prefix), 60, "MB")


def _inputs(workdir: Path) -> list[Path]:
    return [workdir / name for name in ("a", "b", "many", "a.safetensors", "a.npz")]


def run(workdir: Path) -> Iterator[Row]:
    a, b, many, single, archive = _inputs(workdir)
    tensors = workloads.large()
    _save(a, tensors)
    peers.save_safetensors(single, tensors)
    np.savez(archive, **tensors)
    peers.sync([archive], workdir)
    _save(b, {name: array + np.float32(1e-3) for name, array in tensors.items()})
    del tensors
    _save(many, workloads.many(10_000))
    yield from measure(workdir)


def measure(workdir: Path) -> Iterator[Row]:
    a, b, many, single, archive = _inputs(workdir)
    out = workdir / "out"
    new, new_single, new_archive = out / "m", out / "m.safetensors", out / "m.npz"

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    yield from _inspect(a)
    renaming = {"rename": {"kernel": "w"}}
    jobs = {
        "stats": (partial(stats, a), partial(script_stats, a)),
        "diff, equal": (partial(diff, a, a), partial(script_diff, a, a)),
        "diff, all different": (partial(diff, a, b), partial(script_diff, a, b)),
        "edit, rename": (partial(edit, a, new, **renaming), partial(script_rename, a, new)),
        "edit, cast": (partial(edit, a, new, cast="bfloat16"), partial(script_cast, a, new)),
        "average of two": (partial(average, [a, b], new), partial(script_average, a, b, new)),
        "convert to safetensors": (
            partial(convert, a, new_single),
            lambda: peers.save_safetensors(new_single, read_all(a)),
        ),
        "convert from safetensors": (
            partial(convert, single, new),
            lambda: _save(new, load_file(single)),
        ),
        "convert to npz": (
            partial(convert, a, new_archive),
            partial(script_to_npz, a, new_archive),
        ),
        "convert from npz": (
            partial(convert, archive, new),
            lambda: _save(new, dict(np.load(archive))),
        ),
        "stats, 10,000 small": (partial(stats, many), partial(script_stats, many)),
        "diff, 10,000 small": (partial(diff, many, many), partial(script_diff, many, many)),
        "edit, 10,000 small": (
            partial(edit, many, new, **renaming),
            partial(script_rename, many, new),
        ),
    }
    for job, (ours, theirs) in jobs.items():
        yield from compare(job, ours, {PEER: theirs}, {PEER: 2}, repeat=2, before=clear)
    idle = _peak_megabytes("inspect", a)
    for arguments in (
        ("stats", a),
        ("diff", a, b),
        ("edit", a, new, "--cast", "bfloat16"),
        ("average", a, b, "-o", new),
        ("convert", a, new_single),
        ("cp", a, new),
    ):
        clear()
        yield within(f"{arguments[0]}, added memory", _peak_megabytes(*arguments) - idle, 256, "MB")
