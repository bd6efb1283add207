"""Other checkpointers, background and Dask saves, partial reads, and the native interfaces."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import (
    BARE,
    RUNAI,
    SAFETENSORS,
    TENSORFLOW,
    TFFS,
    Bench,
    case,
    touch_free_memory,
)
from benchmarks.harness import Library, Row

CHECKPOINTERS = {
    "Orbax": (Library("frameworks", "orbax"), "orbax"),
    "torch DCP": (Library("frameworks", "torch"), "dcp"),
    "TensorStore": (Library("frameworks", "tensorstore"), "tensorstore"),
}
EXAMPLE_PLUGIN = Path(__file__).parents[2] / "examples/c_plugin/disk.c"


@case("frameworks-save", "other")
def save(bench: Bench) -> Iterator[Row]:
    peers = {
        peer: library(f"{name}_save", bench.out / name, "500 MB")
        for peer, (library, name) in CHECKPOINTERS.items()
    }
    timings = bench.time(TFFS("save", bench.out / "model", "500 MB"), peers, 3, bench.empty)
    yield from timings.rows("Save 500 MB, durably")


@case("frameworks-load", "other")
def load(bench: Bench) -> Iterator[Row]:
    peers = {
        peer: library(f"{name}_load", bench.written(library, "500 MB", f"{name}_save"))
        for peer, (library, name) in CHECKPOINTERS.items()
    }
    prefix = bench.written(TFFS, "500 MB")
    path = bench.written(SAFETENSORS, "500 MB", suffix=".safetensors")
    peers["RestoreV2"] = TENSORFLOW("load", prefix)
    peers["safetensors"], peers["Run:ai"] = SAFETENSORS("load", path), RUNAI("load", path)
    yield from bench.time(TFFS("load", prefix), peers, 3, touch_free_memory).rows("Load 500 MB")


@case("pause-many", "other", "50,000 tensors")
@case("pause", "other", "1 GB")
def pause(bench: Bench, workload: str) -> Iterator[Row]:
    ours, peer = TFFS("save_in_background", bench.out, workload, False), "parallel memory copy"
    timings = bench.time(ours, {peer: BARE("copy_memory", workload)}, 4, bench.empty)
    yield from timings.rows(f"The pause of `save_async`, {workload}", {peer: 1 / 1.3})


@case("dask", "other")
def dask(bench: Bench) -> Iterator[Row]:
    ours, gathering = (TFFS("save_dask", bench.out / "model", gather) for gather in (False, True))
    timings = bench.time(ours, {"gather, then save": gathering}, 3, bench.empty)
    yield from timings.rows("Save 256 MiB from two Dask workers")


@case("read-rows", "other")
def read_rows(bench: Bench) -> Iterator[Row]:
    rows = bench.written(TFFS, "1 GB"), "embedding", 20_000, 500
    timings = bench.time(TFFS("read_rows", *rows), {"RestoreV2": TENSORFLOW("read_rows", *rows)})
    yield from timings.rows("Read 1% of a tensor's rows")


@case("c-plugin", "other")
def c_plugin(bench: Bench) -> Iterator[Row]:
    import tffs.native

    library, prefix = bench.folder / "libdisk.so", bench.written(TFFS, "500 MB")
    options = ["-O2", "-shared", "-fPIC", "-I", tffs.native.get_include()]
    subprocess.run(["cc", *options, EXAMPLE_PLUGIN, "-o", library], check=True)
    peer = "the local plugin"
    timings = bench.time(
        TFFS("load_through_c_plugin", library, prefix), {peer: TFFS("load", prefix)}
    )
    yield from timings.rows("Load 500 MB through a C plugin", {peer: 0.87})


@case("bridge", "other")
def bridge(bench: Bench) -> Iterator[Row]:
    prefix = bench.written(TFFS, "500 MB")
    peers = {"TensorFlow's local files": TENSORFLOW("load", prefix)}
    timings = bench.time(TFFS("restore_through_bridge", prefix), peers, 3)
    yield from timings.rows("RestoreV2 of 500 MB through the bridge")
