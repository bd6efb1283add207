"""Reading what Keras, Flax and Orbax wrote, beside their own loaders."""

from collections.abc import Iterator

from benchmarks.bench import TFFS, Bench, case
from benchmarks.harness import Library, Row

KERAS, FLAX = Library("keras_jax", "keras"), Library("keras_jax", "flax")
ORBAX = Library("frameworks", "orbax")


@case("keras-load-legacy", "keras-jax", ".h5")
@case("keras-load-weights", "keras-jax", ".weights.h5")
@case("keras-load", "keras-jax", ".keras")
def load_keras(bench: Bench, suffix: str) -> Iterator[Row]:
    path, peer = bench.written(KERAS, "500 MB", "keras_save", suffix), "load_weights"
    timings = bench.time(TFFS("load", path), {peer: KERAS("keras_load", path, "500 MB")}, 3)
    yield from timings.rows(f"Load a `{suffix}` file, 500 MB", {peer: 2})


@case("flax-load-many", "keras-jax", "3,000 tensors of 80 KB")
@case("flax-load", "keras-jax", "500 MB")
def load_flax(bench: Bench, workload: str) -> Iterator[Row]:
    path, peer = bench.written(FLAX, workload, "flax_save", ".msgpack"), "msgpack_restore"
    timings = bench.time(TFFS("load", path), {peer: FLAX("flax_load", path)}, 3)
    yield from timings.rows(f"Load a Flax file, {workload}", {peer: 2})


@case("orbax-load-many", "keras-jax", "3,000 tensors of 80 KB")
@case("orbax-load", "keras-jax", "500 MB")
def load_orbax(bench: Bench, workload: str) -> Iterator[Row]:
    folder = bench.written(ORBAX, workload, "orbax_save")
    timings = bench.time(TFFS("load", folder), {"Orbax": ORBAX("orbax_load", folder)}, 3)
    yield from timings.rows(f"Load an Orbax folder, {workload}", {"Orbax": 2})
