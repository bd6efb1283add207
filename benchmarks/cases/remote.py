"""Loads and saves on object stores: MinIO over TLS, unless a case says otherwise."""

from collections.abc import Iterator

from benchmarks.bench import RUNAI, SAFETENSORS, TFFS, Bench, case, touch_free_memory
from benchmarks.harness import Contender, Library, Row
from benchmarks.servers import Store

CLIENTS = Library("s3_clients")
AWSCRT = Library("s3_clients", "awscrt")
CONNECTOR = Library("frameworks", "s3torchconnector")
GIGABYTES = 0.508  # Of the workload "500 MB".


def saves(store: Store, workload: str) -> dict[str, Contender]:
    raw = f"{store.bucket}/raw"
    return {
        "tffs": store.client(TFFS)("save", f"{store.bucket}/model", workload),
        "awscrt": store.client(AWSCRT)("awscrt_save", raw, workload),
        "obstore": store.client(CLIENTS)("obstore_save", raw, workload),
        "s3fs file": store.client(CLIENTS)("s3fs_save", raw, workload),
        "s3torchconnector": store.client(CONNECTOR)(
            "s3torchconnector_save", f"{store.bucket}/dcp", workload
        ),
    }


def loads(bench: Bench, store: Store, workload: str) -> dict[str, Contender]:
    """Stores the workload first."""
    writers, raw = saves(bench.servers.s3, workload), f"{store.bucket}/raw"
    for name in ("tffs", "obstore"):
        bench.workers.once(bench.as_writer(writers[name]))
    return {
        "tffs": store.client(TFFS)("load", f"{store.bucket}/model"),
        "awscrt": store.client(AWSCRT)("awscrt_load", raw, workload),
        "obstore": store.client(CLIENTS)("obstore_load", raw),
        "s3fs file": store.client(CLIENTS)("s3fs_load", raw, workload),
    }


def only(contenders: dict[str, Contender], *peers: str) -> tuple[Contender, dict[str, Contender]]:
    return contenders["tffs"], {name: contenders[name] for name in peers}


def fastest_loads(bench: Bench) -> tuple[Contender, dict[str, Contender]]:
    """Returns tffs and its fastest peers, for 500 MB on MinIO."""
    store = bench.servers.s3
    ours, peers = only(loads(bench, store, "500 MB"), "awscrt", "obstore")
    if RUNAI.is_installed:
        url = f"{store.bucket}/model.safetensors"
        path = bench.written(SAFETENSORS, "500 MB", suffix=".safetensors")
        bench.workers.once(store.client(CLIENTS)("upload", path, url))
        peers["Run:ai"] = store.client(RUNAI)("load", url)
    return ours, peers


@case("s3-load", "s3")
def load(bench: Bench) -> Iterator[Row]:
    job, timings = "Load 500 MB from S3", bench.time(*fastest_loads(bench), 5, touch_free_memory)
    yield from timings.rows(job, {"awscrt": 1, "Run:ai": 2})
    yield from timings.cpu_rows(job, GIGABYTES, {"awscrt": 1})


@case("s3-save", "s3")
def save(bench: Bench) -> Iterator[Row]:
    contenders, job = saves(bench.servers.s3, "500 MB"), "Save 500 MB to S3"
    ours, peers = only(contenders, "awscrt", "obstore", "s3torchconnector")
    timings = bench.time(ours, peers, 3, touch_free_memory)
    yield from timings.rows(job, {"obstore": 0.95, "s3torchconnector": 2})
    yield Row(f"{job}: client CPU", timings.ours("cpu") / GIGABYTES, "bound", 0.6, 1, "s/GB")
    yield from timings.cpu_rows(job, GIGABYTES)


@case("s3-load-busy-50", "s3", "50 MB")
@case("s3-load-busy-200", "s3", "200 MB")
def load_busy(bench: Bench, workload: str) -> Iterator[Row]:
    ours, peers = only(loads(bench, bench.servers.s3, workload), "awscrt", "obstore")
    timings = bench.time(ours, peers, 5, modes=["busy"])
    yield from timings.busy_rows(f"Load {workload} from S3", {"awscrt": 0.9})


@case("s3-save-busy-50", "s3", "50 MB")
@case("s3-save-busy-200", "s3", "200 MB")
def save_busy(bench: Bench, workload: str) -> Iterator[Row]:
    ours, peers = only(saves(bench.servers.s3, workload), "awscrt", "obstore")
    timings = bench.time(ours, peers, 4, modes=["busy"])
    yield from timings.busy_rows(f"Save {workload} to S3", {"awscrt": 0.9})


@case("link-load", "core", "Load 1 GB from")
@case("link-save", "core", "Save 1 GB to")
def on_the_link(bench: Bench, job: str) -> Iterator[Row]:
    """One round, because the link, and not this machine's noise, sets these times."""
    store = bench.servers.s3_link
    contenders = loads(bench, store, "1 GB") if "Load" in job else saves(store, "1 GB")
    timings = bench.time(*only(contenders, "s3fs file", "obstore"), 1, touch_free_memory)
    yield from timings.rows(f"{job} the S3-like link", {"s3fs file": 5})


@case("gcs-save", "s3")
def gcs_save(bench: Bench) -> Iterator[Row]:
    """Both without TLS, which the emulator lacks."""
    ours, on_s3 = (
        saves(store, "200 MB")["tffs"]
        for store in (bench.servers.plain_gcs_link, bench.servers.plain_s3_link)
    )
    timings = bench.time(ours, {"tffs, to S3": on_s3}, 2)
    yield from timings.rows("Save 200 MB to GCS on the S3-like link", {"tffs, to S3": 1 / 1.2})


@case("s3-small-reads", "other")
def small_reads(bench: Bench) -> Iterator[Row]:
    store, peer = bench.servers.s3, "tffs without its cache"
    cached, uncached = (
        store.client(TFFS)("small_reads", f"{store.bucket}/small-{use}", use)
        for use in (True, False)
    )
    yield from bench.time(cached, {peer: uncached}, 1).rows("500 small reads from S3")


@case("s3-requests", "s3")
def requests(bench: Bench) -> Iterator[Row]:
    store, proxy = bench.servers.counted_s3
    ours, root = store.client(TFFS), store.bucket
    prefix, new = f"{root}/run/ckpt-1", f"{root}/new-{{}}/model"
    bench.workers.once(bench.as_writer(ours("save_step", f"{root}/run", "20 KB")))
    folders = iter(range(1000))

    def count(side: Contender) -> int:
        function, paths, keywords = side.arguments
        paths = [path.format(next(folders)) for path in paths]
        job = side.library(side.function, new.format(next(folders)), function, paths, keywords)
        with bench.workers.prepared(job) as worker:
            proxy.requests.clear()
            worker.ask("idle")
            return len(proxy.requests)

    for job, bound, *call in (
        ("load a small prefix", 3, "load", [prefix], {}),
        ("load its folder", 5, "load", [f"{root}/run"], {}),
        ("save it", 6, "save", [new], {}),
        ("edit it", 10, "edit", [prefix, new], {"rename": {"kernel": "w"}}),
        ("copy it", 12, "copy", [prefix, new], {}),
    ):
        contender = ours("call_after_a_save", *call)
        yield from bench.within(f"Requests to {job}", bound, "requests", contender, count)
