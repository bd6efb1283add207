"""Reading what PyTorch, Keras, Flax and Orbax wrote, beside their own loaders."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.bench import TFFS, Bench, case, touch_free_memory
from benchmarks.harness import Library, Row

LARGE, MANY = "500 MB", "3,000 tensors of 80 KB"


class Loader(NamedTuple):
    name: str
    library: Library
    job: str


TORCH = Loader("torch.load", Library("pytorch", "torch"), "load")
DCP = Loader("torch DCP", Library("frameworks", "torch"), "dcp_load")
KERAS = Loader("load_weights", Library("keras_jax", "keras"), "keras_load")
FLAX = Loader("msgpack_restore", Library("keras_jax", "flax"), "flax_load")
ORBAX = Loader("Orbax", Library("frameworks", "orbax"), "orbax_load")


@case("orbax-load-many", "keras-jax", "an Orbax folder", MANY, ORBAX, "orbax_save")
@case("orbax-load", "keras-jax", "an Orbax folder", LARGE, ORBAX, "orbax_save")
@case("flax-load-many", "keras-jax", "a Flax file", MANY, FLAX, "flax_save", ".msgpack")
@case("flax-load", "keras-jax", "a Flax file", LARGE, FLAX, "flax_save", ".msgpack")
@case("keras-load-legacy", "keras-jax", "a `.h5` file", LARGE, KERAS, "keras_save", ".h5")
@case(
    "keras-load-weights",
    "keras-jax",
    "a `.weights.h5` file",
    LARGE,
    KERAS,
    "keras_save",
    ".weights.h5",
)
@case("keras-load", "keras-jax", "a `.keras` file", LARGE, KERAS, "keras_save", ".keras")
@case("dcp-load-many", "pytorch", "a DCP folder", MANY, DCP, "dcp_save")
@case("dcp-load", "pytorch", "a DCP folder", LARGE, DCP, "dcp_save")
@case(
    "torch-load-legacy", "pytorch", "a pre-1.6 torch.save file", LARGE, TORCH, "save_legacy", ".pt"
)
@case("torch-load-many", "pytorch", "a torch.save file", MANY, TORCH, "save", ".pt")
@case("torch-load", "pytorch", "a torch.save file", LARGE, TORCH, "save", ".pt")
def load(
    bench: Bench, what: str, workload: str, loader: Loader, saver: str, suffix: str = ""
) -> Iterator[Row]:
    path = bench.written(loader.library, workload, saver, suffix)
    model = [workload] if loader is KERAS else []  # Keras loads into a model that is built.
    peer = loader.library(loader.job, path, *model)
    timings = bench.time(TFFS("load", path), {loader.name: peer}, 3, touch_free_memory)
    yield from timings.rows(f"Load {what}, {workload}", {loader.name: 2})
