"""What `save` and `Writer` take, and what they refuse."""

import os

import numpy as np
import pytest

from tests.support.oracle import assert_all_same, assert_same, random_array, tf_read_all
from tffs import checkpoint, errors
from tffs.checkpoint.formats import probing
from tffs.checkpoint.tensors import dtypes


@pytest.fixture(params=["local", "ram", "s3"])
def prefix(request, tmp_path):
    folder = (
        tmp_path if request.param == "local" else request.getfixturevalue(f"{request.param}_url")
    )
    return f"{folder}/run/m"


def test_plain_values(tf, tmp_path):
    given = {
        "int": 7,
        "float": 0.1,
        "bool": True,
        "scalar": np.float16(2),
        "bytes": b"ends in NUL\0",
        "str": "é\0",
        "list": [[1, 2]],
        "strings": ["a", b"b\0"],
        "unicode": np.array(["x", "é"]),
        "größe/名": np.zeros((0, 3)),
    }
    expected = given | {
        "str": "é\0".encode(),
        "strings": np.array([b"a", b"b\0"], object),
        "unicode": np.array([b"x", "é".encode()], object),
    }
    assert_all_same(tf_read_all(tf, checkpoint.save(tmp_path / "m", given)), expected)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        [1 << 70],
        [1, "a"],
        [[1], [1, 2]],
        "\ud800",
        np.ones(2, np.longdouble),
        np.ones(2, "M8[s]"),
        np.ones(2, "i4,i4"),
        np.ma.masked_array([1, 2], [0, 1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unsupported_value_loses_nothing(prefix, value):
    checkpoint.save(prefix, {"w": 1})
    with pytest.raises(errors.InvalidArgumentError, match="run/m: tensor 'bad'"):
        checkpoint.save(prefix, {"w": np.ones(100_000), "bad": value})
    assert checkpoint.load(prefix) == {"w": 1}
    assert len(probing.children(prefix.removesuffix("/m"))) == 2


@pytest.mark.parametrize("name", ["", "\0w", 5, b"w", "\udcff", "taken"])
def test_a_bad_name_leaves_the_writer_usable(tmp_path, name):
    with checkpoint.Writer(tmp_path / "m") as writer:
        writer.add("taken", np.ones(2))
        with pytest.raises(errors.InvalidArgumentError, match="name"):
            writer.add(name, np.ones(2))
    assert list(checkpoint.load(tmp_path / "m")) == ["taken"]


@pytest.mark.parametrize("name", ["folder", "folder/", "m.index", "m.data-00000-of-00001", "."])
def test_a_destination_is_never_guessed(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(errors.InvalidArgumentError, match="prefix"):
        checkpoint.save(f"{tmp_path}/{name}", {})


def test_an_empty_checkpoint(tf, tmp_path):
    assert tf.train.list_variables(checkpoint.save(tmp_path / "m", {})) == []
    assert checkpoint.load(tmp_path / "m") == {}


def test_metadata(prefix):
    checkpoint.save(prefix, {}, metadata={"loss": np.float32(0.5), "é": {"steps": (1, 2)}})
    assert checkpoint.load_checkpoint(prefix).metadata == {"loss": 0.5, "é": {"steps": [1, 2]}}
    for bad in ({1: 2}, {"a": object()}):
        with pytest.raises(errors.InvalidArgumentError, match="metadata"):
            checkpoint.save(prefix, {}, metadata=bad)


@pytest.mark.parametrize("streaming", [False, True])
def test_max_shard_size(prefix, streaming):
    tensors = {
        f"w{n}": np.arange(size) for n, size in enumerate([5, 40_000, 0, 3000, 9000, 12_500])
    }
    tensors |= {"cube": np.ones((2, 3, 20_000)), "words": random_array(dtypes.STRING, (900,))}
    if streaming:
        with checkpoint.Writer(prefix, max_shard_size=100_000) as writer:
            for name, array in tensors.items():
                writer.add(name, array)
    else:
        checkpoint.save(prefix, tensors, max_shard_size=100_000)
    assert_all_same(checkpoint.load(prefix), tensors)
    shards = checkpoint.load_checkpoint(prefix).files()[:-1]
    assert max(probing.stat(url).length for url in shards) <= 100_000
    if not (streaming and prefix.startswith("s3")):
        assert shards == [f"{prefix}.data-{n:05}-of-{len(shards):05}" for n in range(len(shards))]


@pytest.mark.parametrize("name", ["float16", "int64", "string"])
@pytest.mark.parametrize("limit", [None, 70_000])
def test_row_chunks(tf, tmp_path, name, limit):
    array = random_array(dtypes.as_dtype(name), (50, 30) if name == "string" else (900, 70))

    def chunks():
        reused = np.empty_like(array)
        for part in np.split(array, [1, 1, 30]):
            reused[: len(part)] = part
            yield reused[: len(part)]

    with checkpoint.Writer(tmp_path / "m", max_shard_size=limit) as writer:
        writer.add("w", chunks(), shape=array.shape if limit else None)
    assert_all_same(tf_read_all(tf, tmp_path / "m"), {"w": array})
    assert_same(checkpoint.load_checkpoint(tmp_path / "m").get_slice("w")[40:45], array[40:45])


@pytest.mark.parametrize(
    ("chunks", "shape"),
    [
        ([np.ones((1, 2)), np.ones((1, 3))], None),
        ([np.ones((1, 2)), np.ones((1, 2), np.float32)], None),
        ([np.ones((1, 2))], (2, 2)),
        ([np.ones((1, 2))] * 3, (2, 2)),
        ([np.ones((2, 1))] * 2, (2, 2)),
    ],
)
def test_chunks_that_do_not_add_up_publish_nothing(tmp_path, chunks, shape):
    writer = checkpoint.Writer(tmp_path / "m")
    with pytest.raises(errors.InvalidArgumentError, match="tensor 'w'"):
        writer.add("w", iter(chunks), shape=shape)
    with pytest.raises(errors.FailedPreconditionError, match="aborted"):
        writer.commit()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([(0, 0), (2, 0), (0, 2)], r"no slice covers \[2:4, 2:4\]"),
        ([(0, 0), (1, 1), (0, 2), (2, 2)], "overlap"),
        ([(0, 0), (0, 0), (0, 2), (2, 2)], "twice"),
        ([(3, 3)], "does not fit"),
        ([(0,)], "does not fit"),
    ],
)
def test_slices_must_cover_the_tensor_exactly(tmp_path, starts, message):
    with (
        pytest.raises(errors.InvalidArgumentError, match=f"tensor 'w': .*{message}"),
        checkpoint.Writer(tmp_path / "m") as writer,
    ):
        for start in starts:
            writer.add_slice("w", np.ones((2, 2)), full_shape=(4, 4), start=start)
    assert os.listdir(tmp_path) == []


def test_empty_slices(tf, tmp_path):
    with checkpoint.Writer(tmp_path / "m") as writer:
        for rows in (0, 2, 0):
            writer.add_slice("w", np.ones((rows, 3)), full_shape=(2, 3), start=(0, 0))
            writer.add_slice("none", np.ones((rows, 0)), full_shape=(2, 0), start=(0, 0))
    assert_all_same(
        tf_read_all(tf, tmp_path / "m"), {"w": np.ones((2, 3)), "none": np.ones((2, 0))}
    )


def test_an_array_may_change_as_soon_as_it_is_added(tmp_path):
    arrays = {"small": np.ones(3), "large": np.ones(3_000_000)}
    with checkpoint.Writer(tmp_path / "m") as writer:
        for name, array in arrays.items():
            writer.add(name, array)
            array[:] = 2
    assert all((array == 1).all() for array in checkpoint.load(tmp_path / "m").values())
