"""Incremental saves beside full ones, and copies that stay in the store."""

from collections.abc import Iterator

from benchmarks.bench import TFFS, Bench, case, touch_free_memory
from benchmarks.cases.remote import GIGABYTES
from benchmarks.harness import Library, Row

REUSE, FULL = Library("reuse"), "tffs, a full save"
_PLAIN = 0.87  # At most 15% slower.


@case("incremental-disk", "reuse", "to disk", 3, "step", "adapter")
@case("incremental-disk-all", "reuse", "to disk", _PLAIN, "step", "")
@case("incremental-disk-first", "reuse", "to disk", _PLAIN, "first_step")
@case("incremental-link", "reuse", "on the S3-like link", 5, "step", "adapter")
@case("incremental-link-all", "reuse", "on the S3-like link", _PLAIN, "step", "")
@case("incremental-link-first", "reuse", "on the S3-like link", _PLAIN, "first_step")
def save(bench: Bench, where: str, target: float, function: str, *changed: str) -> Iterator[Row]:
    library, root = REUSE, str(bench.out)
    if where != "to disk":
        store = bench.servers.s3_link
        library, root = store.client(REUSE), f"{store.bucket}/{function}-{'-'.join(changed)}"
    ours, full = (library(function, f"{root}/{on}", on, *changed) for on in (True, False))
    what = f"{'1%' if changed[0] else 'all'} changed" if changed else "the first of a run"
    peers = {FULL: full}
    if changed == ("adapter",) and where == "to disk":
        peers["bare hashes of tensors and files"] = library("bare_hashes", f"{root}/bare")
    elif changed == ("adapter",):
        peers["bare copy within the store"] = library("bare_copy", f"{root}/bare")
    timings = bench.time(ours, peers, 4, touch_free_memory)
    yield from timings.rows(f"Save 500 MB incrementally {where}, {what}", {FULL: target})
    yield from timings.cpu_rows(f"Save 500 MB incrementally {where}, {what}", GIGABYTES)


@case("copy-in-store", "reuse")
def copy(bench: Bench) -> Iterator[Row]:
    store, proxy = bench.servers.counted_s3
    ours, source = store.client(TFFS), f"{store.bucket}/model"
    bench.workers.once(ours("save", source, "500 MB"))
    for job, contender, bound in (
        ("Copy 500 MB within S3", ours("call", "copy", [source, f"{source}-copy"]), 1),
        (
            "Rename the tensors of 500 MB within S3",
            ours("call", "edit", [source, f"{source}-edit"], {"rename": {"kernel": "w"}}),
            1,
        ),
        (
            "Save 500 MB incrementally to S3, 1% changed",
            store.client(REUSE)("step", f"{store.bucket}/incremental", True, "adapter"),
            3,
        ),
    ):
        with bench.workers.prepared(contender) as worker:
            proxy.requests.clear()
            worker.ask("idle")
        moved = sum(request.sent + request.received for request in proxy.requests)
        yield Row(f"{job}: through the client", moved / GIGABYTES / 1e7, "bound", bound, 1, "%")


@case("copy-link", "reuse")
def copy_time(bench: Bench) -> Iterator[Row]:
    store = bench.servers.s3_link
    ours, source = store.client(TFFS), f"{store.bucket}/source"
    bench.workers.once(bench.servers.s3.client(TFFS)("save", source, "500 MB"))
    paths, overwrite = [source, f"{source}-copy"], {"overwrite": True}
    peers = {"tffs convert, through the client": ours("call", "convert", paths, overwrite)}
    timings = bench.time(ours("call", "copy", paths, overwrite), peers, 3, touch_free_memory)
    yield from timings.rows("Copy 500 MB within a store on the S3-like link")
