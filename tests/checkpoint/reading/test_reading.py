"""Partial reads, casts, maps, and readers under threads, forks and overwrites."""

import gc
import os
import resource
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from tests.support import handmade, oracle
from tests.support.oracle import assert_all_same, assert_same, random_array
from tests.support.strategies import seeded, shapes, slicings
from tffs import checkpoint, errors
from tffs.checkpoint.tensors import dtypes
from tffs.runtime import buffers

MATRIX = np.arange(2000 * 1001, dtype=np.float32).reshape(2000, 1001)


@pytest.fixture(params=["tffs", "TensorFlow"])
def matrix(request, tf, tmp_path):
    if request.param == "tffs":
        return checkpoint.save(tmp_path / "m", {"w": MATRIX})
    return oracle.tf_save(tf, tmp_path / "m", {"w": MATRIX})


@seeded(200)
@given(data=st.data(), name=st.sampled_from(["int8", "complex64", "string"]), shape=shapes())
def test_basic_indexing(tf, tmp_path, request_size, data, name, shape):
    array = random_array(dtypes.as_dtype(name), shape)
    if shape and array.size:
        oracle.tf_save_slices(tf, tmp_path / "m", array, data.draw(slicings(shape)))
    else:
        oracle.tf_save(tf, tmp_path / "m", {"w": array})
    with checkpoint.load_checkpoint(tmp_path / "m") as reader:
        for _ in range(4):
            index = data.draw(basic_indices(shape, allow_newaxis=True))
            part = reader.get_slice("w")[index]
            assert type(part) is type(array[index])
            assert_same(part, array[index])


@seeded(60)
@given(index=basic_indices(MATRIX.shape))
def test_basic_indexing_across_chunks(matrix, index):
    assert_same(checkpoint.load_checkpoint(matrix).get_slice("w")[index], MATRIX[index])


@pytest.mark.parametrize("index", [2000, (0, 0, 0), (..., ...), [0, 1], True, 1.0, slice(0, 1, 0)])
def test_bad_indices(matrix, index):
    with pytest.raises((errors.OutOfRangeError, errors.InvalidArgumentError), match="tensor 'w'"):
        checkpoint.load_checkpoint(matrix).get_slice("w")[index]


def test_a_hundredth_of_the_rows_fetches_about_a_hundredth(tmp_path, reads):
    array = np.tile(MATRIX, (10, 1))
    prefix = checkpoint.save(tmp_path / "m", {"w": array})
    for index, share in ((np.s_[7000:7200], 0.02), (np.s_[::5000], 0.04)):
        reads.clear()
        assert_same(
            checkpoint.load_checkpoint(f"counted://{prefix}").get_slice("w")[index], array[index]
        )
        assert sum(reads) < share * array.nbytes


def test_a_piece_without_chunk_checksums_is_streamed_only_once(tf, tmp_path, reads):
    prefix = oracle.tf_save(tf, tmp_path / "m", {"w": MATRIX})
    stored = checkpoint.load_checkpoint(f"counted://{prefix}").get_slice("w")
    for row in range(0, 2000, 200):
        assert_same(stored[row], MATRIX[row])
    assert MATRIX.nbytes < sum(reads) < 1.1 * MATRIX.nbytes


@pytest.mark.parametrize(
    ("merge_gap", "requests"), [(None, 3), (1 << 20, 1)], ids=["disk", "store"]
)
def test_neighbours_share_requests(tmp_path, reads, configure, merge_gap, requests):
    """On disk, tiny tensors are read 256 KiB at a time, so that threads share the work."""
    prefix = checkpoint.save(tmp_path / "m", {f"w{n}": np.full(16, n) for n in range(5000)})
    configure("counted", merge_gap=merge_gap)
    assert len(checkpoint.load(f"counted://{prefix}")) == 5000
    assert len(reads) == 1 + requests  # The first is for the index.


def test_partial_reads_are_verified(matrix):
    handmade.flip(f"{matrix}.data-00000-of-00001", 1001 * 4 * 1500)
    for index in (1500, np.s_[1400:1600, 3], np.s_[::500]):
        with pytest.raises(errors.DataLossError, match="'w': checksum mismatch"):
            checkpoint.load_checkpoint(matrix).get_slice("w")[index]
    for options in ({}, {"mmap": True}, {"dtype": "float64"}):
        with pytest.raises(errors.DataLossError, match="'w': checksum mismatch"):
            checkpoint.load(matrix, **options)
    assert (checkpoint.load(matrix, verify=False)["w"] != MATRIX).sum() == 1
    assert_same(checkpoint.load_checkpoint(matrix, verify=False).get_slice("w")[5:9], MATRIX[5:9])


def test_partial_reads_have_bounded_memory(tf, tmp_path, configure, monkeypatch):
    configure("file", concurrency=8)  # Each thread has a buffer, and a busy machine starts more.
    prefix = oracle.tf_save(tf, tmp_path / "m", {"w": np.tile(MATRIX, (12, 1))})
    buffers._kept.clear()
    monkeypatch.setattr(buffers, "_sizes", {})  # tracemalloc does not see these.
    tracemalloc.start()
    column = checkpoint.load_checkpoint(prefix).get_slice("w")[:, 5]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(column, np.tile(MATRIX[:, 5], 12))
    assert peak + buffers._total() < 24 << 20


def test_iter_chunks(matrix):
    for limit in (3000, 1_000_000):
        chunks = list(checkpoint.load_checkpoint(matrix).iter_chunks("w", limit))
        assert max(chunk.nbytes for chunk in chunks) <= limit
        assert_same(np.concatenate([chunk.ravel() for chunk in chunks]), MATRIX.ravel())


def test_read_into(matrix):
    reader = checkpoint.load_checkpoint(matrix)
    for out in (np.empty_like(MATRIX), np.empty_like(MATRIX, order="F")):
        reader.read_into("w", out)
        assert_same(out, MATRIX)
    wide = np.zeros(MATRIX.shape)
    for unfit in (wide, MATRIX[:1].copy(), np.broadcast_to(MATRIX, MATRIX.shape), [0]):
        with pytest.raises(errors.InvalidArgumentError, match="tensor 'w'"):
            reader.read_into("w", unfit)
    reader.read_into("w", wide, cast=True)
    assert_same(wide, MATRIX.astype(float))


def test_casts(tmp_path, request_size):
    weights = np.linspace(-3, 3, 600).astype(ml_dtypes.bfloat16)
    prefix = checkpoint.save(tmp_path / "m", {"w": weights, "step": 1 << 40, "s": b"x"})
    expected = {"w": weights.astype(np.float32), "step": np.int64(1 << 40), "s": b"x"}
    assert_all_same(checkpoint.load(prefix, dtype=np.float32), expected)
    reader = checkpoint.load_checkpoint(prefix)
    assert_same(reader.get_tensor("w", "float32"), expected["w"])
    assert_same(reader.get_slice("w", np.float32)[7:500], expected["w"][7:500])
    for name, dtype in (("step", np.int32), ("w", np.int64), ("s", np.float32)):
        with pytest.raises(errors.InvalidArgumentError, match=f"'{name}': casting"):
            reader.get_tensor(name, dtype)


def test_maps_are_private_aligned_and_outlive_an_overwrite(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {"odd": np.int8(1), "w": MATRIX})
    mapped = checkpoint.load(prefix, mmap=True)
    with open("/proc/self/maps") as maps:
        assert f"{prefix}.data" in maps.read()
    assert mapped["w"].ctypes.data % 64 == 0
    checkpoint.load(prefix, mmap=True)["w"][:] = 0
    assert_same(checkpoint.load(prefix)["w"], MATRIX)
    checkpoint.save(prefix, {"w": -MATRIX})
    gc.collect()
    assert_same(mapped["w"], MATRIX)


def test_an_unaligned_tensor_is_copied_rather_than_mapped(tf, tmp_path):
    prefix = oracle.tf_save(tf, tmp_path / "m", {"odd": np.ones(1, np.int8), "w": MATRIX})
    mapped = checkpoint.load(prefix, mmap=True)["w"]
    assert mapped.flags.aligned
    assert_same(mapped, MATRIX)


def test_one_tensor_does_not_keep_the_others_alive(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {f"w{n}": MATRIX[n] for n in range(2000)})
    checkpoint.load(prefix)
    tracemalloc.start()
    kept = checkpoint.load(prefix)["w7"]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept.flags.writeable and kept.flags.aligned
    assert held < 100_000


def test_more_shards_than_the_process_may_open(tmp_path):
    array = np.arange(400)
    prefix = checkpoint.save(tmp_path / "m", {"w": array}, max_shard_size=8)
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 200, limits[1]))
    try:
        assert_same(checkpoint.load(prefix)["w"], array)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("verify", [True, False])
def test_an_overwrite_is_never_damage_or_a_mix(tmp_path, verify):
    prefix = checkpoint.save(tmp_path / "m", {"a": 1, "b": 1})
    used, unused = (checkpoint.load_checkpoint(prefix, verify=verify) for _ in range(2))
    assert used.get_tensor("a") == 1
    checkpoint.save(prefix, {"a": 2, "b": 2})
    assert used.get_tensor("b") == 1
    with pytest.raises(errors.ReplacedError):
        unused.get_tensor("b")


def test_a_closed_reader_refuses(matrix):
    with checkpoint.load_checkpoint(matrix) as reader:
        pass
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        reader.get_tensor("w")
