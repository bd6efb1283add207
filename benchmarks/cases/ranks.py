"""A sharded state on two ranks, and how a save by thousands of ranks scales."""

import os
import shutil
from collections.abc import Iterator

from benchmarks.bench import Bench, case, touch_free_memory
from benchmarks.harness import Library, Row

RANKS = Library("ranks")
PEERS = {"torch": ("torch DCP", "dcp"), "jax": ("Orbax", "orbax")}
_FEW_RANKS = 512
_ROUNDS = 3


@case("ranks-jax-restore", "ranks", "jax", "tffs", "restore")
@case("ranks-jax-save", "ranks", "jax", "tffs", "save")
@case("ranks-dcp-restore", "ranks", "torch", "tffs.torch", "restore")
@case("ranks-dcp-save", "ranks", "torch", "tffs.torch", "save")
@case("ranks-torch-restore", "ranks", "torch", "tffs", "restore")
@case("ranks-torch-save", "ranks", "torch", "tffs", "save")
def two_ranks(bench: Bench, framework: str, library: str, action: str) -> Iterator[Row]:
    peer, its_library = PEERS[framework]
    ours, theirs, bare = (
        RANKS("on_two_ranks", f"{framework} {name} {action}", bench.out / name, "500 MB")
        for name in (library, its_library, "bare")
    )
    peers = {peer: theirs}
    if (framework, action) == ("torch", "save"):
        peers["bare O_DIRECT loops"] = bare
    bench.empty()
    timings = bench.time(ours, peers, 5, bench.empty if action == "save" else os.sync)
    yield from timings.rows(f"2 {framework} ranks {action} 500 MB with {library}", {peer: 2})


@case("ranks-4096", "scale", 4096)
def many_ranks(bench: Bench, ranks: int) -> Iterator[Row]:
    """Holds each cost against that of fewer ranks, scaled up as the index has grown."""
    few, few_size = _costs(bench, _FEW_RANKS)
    many, size = _costs(bench, ranks)
    yield Row(
        f"{ranks:,} ranks: the index", size / 1e6, f"{_FEW_RANKS} ranks", few_size / 1e6, unit="MB"
    )
    for (job, unit), cost in many.items():
        scaled = few[job, unit] * size / few_size
        yield Row(f"{ranks:,} ranks: {job}", cost, f"{_FEW_RANKS} ranks, scaled", scaled, unit=unit)


def _costs(bench: Bench, ranks: int) -> tuple[dict[tuple[str, str], float], int]:
    """Returns the least of each cost over a few fresh processes, and the size of the index."""
    bench.empty()
    folder, uncommitted, costs = bench.out / "save", bench.out / "uncommitted", {}
    prefix = folder / "model"
    bench.workers.once(RANKS("write_receipts", prefix, ranks))
    shutil.copytree(folder, uncommitted, copy_function=os.link)
    jobs = {
        "commit": RANKS("commit", prefix),
        "one rank opens and reads its part": RANKS("read_own_rows", prefix, ranks // 2),
    }
    for _ in range(_ROUNDS):
        shutil.rmtree(folder)
        shutil.copytree(uncommitted, folder, copy_function=os.link)
        for job, contender in jobs.items():
            with bench.workers.prepared(contender) as worker:
                touch_free_memory()
                figures = worker.ask("memory")
            costs.setdefault((f"{job}, CPU", "s"), []).append(figures["cpu"])
            costs.setdefault((f"{job}, memory", "MB"), []).append(figures["megabytes"])
    return {cost: min(rounds) for cost, rounds in costs.items()}, os.path.getsize(f"{prefix}.index")
