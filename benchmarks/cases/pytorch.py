"""Reading what PyTorch wrote, beside its own loaders."""

from collections.abc import Iterator

from benchmarks.bench import TFFS, Bench, case
from benchmarks.harness import Library, Row

TORCH = Library("pytorch", "torch")
DCP = Library("frameworks", "torch")


@case("torch-load-legacy", "pytorch", "500 MB", "save_legacy")
@case("torch-load-many", "pytorch", "3,000 tensors of 80 KB", "save")
@case("torch-load", "pytorch", "500 MB", "save")
def load_saved(bench: Bench, workload: str, how: str) -> Iterator[Row]:
    path = bench.written(TORCH, workload, how, ".pt")
    timings = bench.time(TFFS("load", path), {"torch.load": TORCH("load", path)}, 3)
    kind = "torch.save file" if how == "save" else "pre-1.6 torch.save file"
    yield from timings.rows(f"Load a {kind}, {workload}", {"torch.load": 2})


@case("dcp-load-many", "pytorch", "3,000 tensors of 80 KB")
@case("dcp-load", "pytorch", "500 MB")
def load_distributed(bench: Bench, workload: str) -> Iterator[Row]:
    folder = bench.written(DCP, workload, "dcp_save")
    timings = bench.time(TFFS("load", folder), {"torch DCP": DCP("dcp_load", folder)}, 3)
    yield from timings.rows(f"Load a DCP folder, {workload}", {"torch DCP": 2})
