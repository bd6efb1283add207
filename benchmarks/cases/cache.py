"""The disk cache: loading again, loading from many processes, and what filling it costs."""

import shutil
from collections.abc import Iterator

from benchmarks.bench import TFFS, Bench, case, touch_free_memory
from benchmarks.cases.remote import fastest_loads
from benchmarks.harness import Contender, Library, Row
from benchmarks.servers import Store

TOGETHER = Library("cache")
OPENING_SIZE = 128 << 10  # The request for the version of an index brings up to this much of it.
UNCACHED = "tffs without cache_dir"


def cached(bench: Bench, store: Store) -> Store:
    directory = str(bench.folder / "cache")
    return store._replace(environment={**store.environment, "TFFS_CACHE_DIR": directory})


@case("cache-load", "s3")
def load_again(bench: Bench) -> Iterator[Row]:
    store, job = bench.servers.s3, "Load 500 MB from S3 again, with cache_dir"
    uncached, peers = fastest_loads(bench)
    ours, prefix = cached(bench, store).client(TFFS), f"{store.bucket}/model"
    bench.workers.once(ours("load", prefix))
    peers[UNCACHED] = uncached
    timings = bench.time(ours("load", prefix), peers, 3, touch_free_memory)
    yield from timings.rows(job, {name: 5 for name in peers if name != UNCACHED})
    mapped = bench.time(ours("load", prefix, True), {"tffs without mmap": ours("load", prefix)}, 3)
    yield from mapped.rows(f"{job}, mmap")


@case("cache-fill", "s3")
def fill(bench: Bench) -> Iterator[Row]:
    store = bench.servers.s3

    def empty() -> None:
        shutil.rmtree(bench.folder / "cache", ignore_errors=True)
        touch_free_memory()

    for job, function, *arguments in (("Save", "save", "500 MB"), ("Load", "load")):
        ours, uncached = (
            one.client(TFFS)(function, f"{store.bucket}/filled", *arguments)
            for one in (cached(bench, store), store)
        )
        timings = bench.time(ours, {UNCACHED: uncached}, 3, empty)
        yield from timings.rows(f"{job} 500 MB on S3, filling cache_dir")


@case("cache-processes", "s3")
def processes(bench: Bench) -> Iterator[Row]:
    job, (counted, proxy) = (
        "8 processes load 200 MB from S3, with cache_dir",
        bench.servers.counted_s3,
    )

    def together(store: Store):
        directory = str(bench.folder / "cache")
        return store.client(TOGETHER)("load_together", f"{store.bucket}/shared", 8, directory)

    for store in (bench.servers.s3, counted):
        proxy.requests.clear()
        bench.workers.once(store.client(TFFS)("save", f"{store.bucket}/shared", "200 MB"))
    size = sum(request.sent for request in proxy.requests)
    again = cached(bench, counted).client(TFFS)("load", f"{counted.bucket}/shared")

    def fetched(contender: Contender) -> int:
        proxy.requests.clear()
        bench.workers.once(contender)
        return sum(request.received for request in proxy.requests)

    share = fetched(together(cached(bench, counted))) / size
    yield Row(f"{job}: fetched, over its size", share, "bound", 1.05, 1, "x")
    yield Row("Load it again: fetched", fetched(again), "bound", OPENING_SIZE, 1, "B")
    store = bench.servers.s3
    yield from bench.time(together(cached(bench, store)), {UNCACHED: together(store)}, 2).rows(job)
