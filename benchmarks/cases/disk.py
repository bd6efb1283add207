"""Loads and saves on local disk."""

from collections.abc import Iterator

from benchmarks.bench import (
    BARE,
    RUNAI,
    SAFETENSORS,
    TENSORFLOW,
    TFFS,
    Bench,
    Timings,
    case,
    touch_free_memory,
)
from benchmarks.harness import Row

RESTORE, SAVE, DIRECT = "RestoreV2", "SaveV2 + fsync", "bare O_DIRECT loop"
BUNDLE = "tffs, from a bundle"
BOTH_MODES = ("idle", "busy")


@case("load-strings", "disk", "700,000 strings", 1)
@case("load-mid-sized", "disk", "3,000 tensors of 80 KB", 2)
@case("load-odd-shapes", "disk", "1 GB of odd shapes", 2.5)
@case("load-sliced", "core", "1 GB", 2, "save_sliced", " in slices")
@case("load-many", "core", "50,000 tensors", 3)
@case("load-v1", "other", "200 MB", 1, "save_v1", " in V1's format")
def load_from_tensorflow(
    bench: Bench, workload: str, target: float, how: str = "save", remark: str = ""
) -> Iterator[Row]:
    prefix = bench.written(TENSORFLOW, workload, how)
    peers = {RESTORE: TENSORFLOW("load", prefix)}
    timings = bench.time(TFFS("load", prefix), peers, 5, touch_free_memory)
    yield from timings.rows(f"Load {workload}{remark}", {RESTORE: target})


@case("load", "core", False, 2.2)
@case("load-mmap", "core", True, 5)
def load_large(bench: Bench, mmap: bool, target: float) -> Iterator[Row]:
    for writer, library in (("tffs", TFFS), ("TensorFlow", TENSORFLOW)):
        prefix = bench.written(library, "1 GB")
        peers = {RESTORE: TENSORFLOW("load", prefix)}
        timings = bench.time(TFFS("load", prefix, mmap), peers, 5, touch_free_memory)
        verb = "Map and verify" if mmap else "Load"
        yield from timings.rows(f"{verb} 1 GB that {writer} wrote", {RESTORE: target})


@case("list-many", "core")
def list_many(bench: Bench) -> Iterator[Row]:
    prefix, peer = bench.written(TENSORFLOW, "50,000 tensors"), "TensorFlow's reader"
    timings = bench.time(TFFS("both_maps", prefix), {peer: TENSORFLOW("both_maps", prefix)})
    yield from timings.rows("List 50,000 tensors' shapes and dtypes", {peer: 5})


@case("save", "core", "1 GB", {DIRECT: 0.9})
@case("save-many", "core", "50,000 tensors", {SAVE: 2})
@case("save-strings", "other", "700,000 strings", {})
def save(bench: Bench, workload: str, targets: dict[str, float]) -> Iterator[Row]:
    peers = {SAVE: TENSORFLOW("save", bench.out / "tf", workload)}
    if DIRECT in targets:
        peers[DIRECT] = BARE("write_directly", bench.out / "bare", workload)
        peers["safetensors + fsync"] = SAFETENSORS("save", bench.out / "st", workload)
    timings = bench.time(TFFS("save", bench.out / "ours", workload), peers, 4, bench.empty)
    yield from timings.rows(f"Save {workload}, durably", targets)


@case("load-safetensors", "disk", "1 GB")
@case("load-safetensors-mid-sized", "disk", "3,000 tensors of 80 KB")
@case("load-safetensors-many", "disk", "50,000 tensors")
def load_safetensors(bench: Bench, workload: str) -> Iterator[Row]:
    path = bench.written(SAFETENSORS, workload, suffix=".safetensors")
    peers = {
        BUNDLE: TFFS("load", bench.written(TFFS, workload)),
        "safetensors": SAFETENSORS("load", path),
    }
    timings = bench.time(TFFS("load", path), peers, 5, touch_free_memory)
    yield from timings.rows(f"Load {workload} of safetensors", {BUNDLE: 0.95})


@case("load-safetensors-cold-busy", "disk")
def load_safetensors_cold_and_busy(bench: Bench) -> Iterator[Row]:
    path = bench.written(SAFETENSORS, "500 MB", suffix=".safetensors")
    prefix, job = bench.written(TFFS, "500 MB"), "Load 500 MB of safetensors"
    ours, peers = TFFS("load", path), {BUNDLE: TFFS("load", prefix)}
    cold = bench.time(ours, peers, 4, bench.cold(prefix, path))
    yield from cold.rows(f"{job}, cold", {BUNDLE: 0.95})
    yield from bench.time(ours, peers, 3, modes=BOTH_MODES).busy_rows(job, {BUNDLE: 0.95})


@case("load-cold", "disk")
def load_cold(bench: Bench) -> Iterator[Row]:
    prefix = bench.written(TFFS, "500 MB")
    path = bench.written(SAFETENSORS, "500 MB", suffix=".safetensors")
    peers = {"Run:ai": RUNAI("load", path), RESTORE: TENSORFLOW("load", prefix)}
    timings = bench.time(TFFS("load", prefix), peers, 4, bench.cold(prefix, path))
    yield from timings.rows("Load 500 MB, cold", {"Run:ai": 1})
    yield from timings.cpu_rows("Load 500 MB, cold", 0.508)


def against_idle(timings: Timings, job: str, times: float | None) -> Iterator[Row]:
    """`times` is how many times its idle time the job may take."""
    busy, target = timings.ours(mode="busy"), times and 1 / times
    yield Row(f"{job}, busy", busy, "tffs, idle", timings.ours(), target)
    yield from timings.busy_rows(job)


@case("load-busy", "disk")
def load_busy(bench: Bench) -> Iterator[Row]:
    prefix = bench.written(TFFS, "1 GB")
    peers = {RESTORE: TENSORFLOW("load", prefix)}
    timings = bench.time(TFFS("load", prefix), peers, 3, modes=BOTH_MODES)
    yield from against_idle(timings, "Load 1 GB", 3)
    yield from timings.cpu_rows("Load 1 GB", 1.012)


@case("save-busy", "disk")
def save_busy(bench: Bench) -> Iterator[Row]:
    ours = TFFS("save", bench.out / "ours", "500 MB")
    peers = {SAVE: TENSORFLOW("save", bench.out / "tf", "500 MB")}
    timings = bench.time(ours, peers, 2, bench.empty, BOTH_MODES)
    yield from against_idle(timings, "Save 500 MB", None)
    yield from timings.cpu_rows("Save 500 MB", 0.508)


@case("save-async-busy", "disk")
def save_async_busy(bench: Bench) -> Iterator[Row]:
    ours, job = TFFS("save_in_background", bench.out, "500 MB", True), "save_async until durable"
    timings = bench.time(ours, {}, 3, bench.empty, BOTH_MODES)
    yield from against_idle(timings, f"{job}, 500 MB", 5)
    slowdown = timings.ours("slowdown", "busy")
    yield Row(f"{job}: the busy thread's slowdown", slowdown, "no save", 1, None, "x")
