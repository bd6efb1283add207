"""Damaged and hostile files give an error that names the cause, never a wrong value."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.support import handmade
from tests.support.handmade import bundle, entry, sliced_vector
from tests.support.oracle import assert_all_same
from tffs import checkpoint, errors

pytestmark = pytest.mark.usefixtures("tf")
TENSORS = {
    "a": np.arange(40, dtype=np.float32),
    "s": np.array([b"one", b"", b"three" * 20], object),
    "v": np.array([checkpoint.Variant(b"\n\1x" * 30)]),
}


def test_every_flipped_bit_and_every_cut(tmp_path, request_size):
    prefix = checkpoint.save(tmp_path / "m", TENSORS)
    for path in tmp_path.iterdir():
        sound = path.read_bytes()
        for at in range(len(sound)):
            flipped = sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]
            for content in (flipped, sound[:at]):
                path.write_bytes(content)
                try:
                    assert_all_same(checkpoint.load(prefix), TENSORS)
                except errors.DataLossError as error:
                    assert error.path == str(path)
                    assert error.tensor or path.suffix == ".index"
                    assert checkpoint.verify(prefix)
                else:  # Only the footer's padding and the unused metaindex go unchecked.
                    assert path.suffix == ".index" and content is flipped and at > len(sound) - 90
        path.write_bytes(sound)


def test_a_damaged_index_block_is_not_a_shorter_list(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {f"{n:060}"[::-1]: np.int8(0) for n in range(10_000)})
    handmade.flip(f"{prefix}.index", 400_000)
    with pytest.raises(errors.DataLossError, match=r"m\.index: the block at offset \d+ fails"):
        checkpoint.list_variables(prefix)


def test_verify_reports_every_fault(tmp_path):
    tensors = {name: np.ones(size) for name, size in zip("abcdef", [9, 9, 10**5] * 2, strict=True)}
    prefix = checkpoint.save(tmp_path / "m", tensors, max_shard_size=900_000)
    first, second = sorted(tmp_path.glob("*.data-*"))
    handmade.flip(first, 0)
    handmade.flip(first, 500_000)
    second.unlink()
    faults = [(fault.tensor, type(fault)) for fault in checkpoint.verify(prefix)]
    lost = errors.DataLossError
    assert faults == [("a", lost), ("c", lost), ("f", errors.NotFoundError)]


@pytest.mark.parametrize(
    ("listed", "stored", "message"),
    [
        ([(0, 2), (5, 1)], None, r"no slice covers \[2:5\] of shape \[6\]"),
        ([(0, 4), (3, 3)], None, r"slices \[0:4\] and \[3:6\] overlap"),
        ([(0, 3), (2, 3)], None, "overlap"),
        ([(0, 3), (0, 3)], None, r"slice \[0:3\] is there twice"),
        ([(0, 3), (3, 4)], None, r"slice \[3:7\] does not fit"),
        ([(0, 3), (3, 3)], [(0, 3)], r"slice \[3:6\] is listed but not stored"),
    ],
)
def test_bad_slices(tmp_path, listed, stored, message):
    prefix = sliced_vector(tmp_path / "m", 6, listed, stored)
    with pytest.raises(errors.DataLossError, match=f"m.index: tensor 'w': .*{message}"):
        checkpoint.load(prefix)
    assert [fault.tensor for fault in checkpoint.verify(prefix)] == ["w"]


def test_a_scalar_that_is_listed_in_many_slices(tmp_path):
    entries = {b"w": entry(4, [], slices=[[]] * 20), b"\0w\0\1\0": entry(4, [], b"x")}
    with pytest.raises(errors.DataLossError, match="stored twice"):
        checkpoint.load_checkpoint(bundle(tmp_path / "m", entries, b"x")).get_slice("w")[()]


def test_the_covered_part_of_a_tensor_with_a_gap_reads(tmp_path):
    stored = checkpoint.load_checkpoint(
        sliced_vector(tmp_path / "m", 6, [(0, 2), (5, 1)])
    ).get_slice("w")
    assert stored[::5].tolist() == [0, 5]
    with pytest.raises(errors.DataLossError, match="no slice covers"):
        stored[1:3]


def test_empty_and_single_slices_read(tmp_path):
    for listed in ([(0, 6)], [(0, 3), (3, 0), (3, 3)]):
        assert checkpoint.load(sliced_vector(tmp_path / "m", 6, listed))["w"].tolist() == [
            *range(6)
        ]


@pytest.mark.parametrize("number", [0, 20, 77, 101])
def test_an_unknown_dtype_spares_the_other_tensors(tmp_path, number):
    entries = {b"good": entry(4, [1], b"x"), b"bad": entry(number, [1], b"x")}
    prefix = bundle(tmp_path / "m", entries, b"x")
    assert len(checkpoint.list_variables(prefix)) == 2
    assert checkpoint.load_variable(prefix, "good") == ord("x")
    with pytest.raises(errors.UnimplementedError, match=r"m\.index: tensor 'bad': .*dtype"):
        checkpoint.load(prefix)


@pytest.mark.parametrize(
    ("dtype", "shape", "fields"),
    [
        (1, [1 << 40], {}),
        (1, [1 << 40], {"size": 1 << 42}),
        (1, [1 << 40, 1 << 40], {}),
        (1, [0, 1 << 62], {"size": 0}),
        (1, [-1], {}),
        (1, [1], {"offset": -4}),
        (1, [1], {"offset": (1 << 63) - 1}),
        (1, [1], {"shard_id": -1}),
        (1, [1] * 65, {}),
        (1, [1] * 255, {}),
        (7, [1 << 33], {}),
        (7, [1 << 33], {"size": 1 << 34}),
        (21, [1 << 33], {}),
        (1, [1 << 40], {"slices": [[(0, 1 << 40)]]}),
    ],
)
def test_sizes_are_checked_before_anything_is_allocated(tmp_path, dtype, shape, fields):
    prefix = bundle(tmp_path / "m", {b"w": entry(dtype, shape, b"abcd", **fields)}, b"abcd")
    tracemalloc.start()
    with pytest.raises((errors.DataLossError, errors.UnimplementedError), match="tensor 'w'"):
        checkpoint.load(prefix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_versions(tmp_path):
    assert checkpoint.load(bundle(tmp_path / "m", {}, version={"producer": 99})) == {}
    for version in ({"min_consumer": 2}, {"bad_consumers": [1]}, {"producer": -1}):
        with pytest.raises(errors.UnimplementedError, match="format version"):
            checkpoint.load(bundle(tmp_path / "m", {}, version=version))


def long_keys():
    size = 1 << 20
    first = b"\0" + handmade.varint(size) + b"\0" + b"k" * size
    more = b"".join(handmade.varint(size + n) + b"\1\0k" for n in range(1100))
    return handmade.table_of_blocks([(b"l", first + more + handmade.block([]), b"\0")])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: handmade.table([(b"w", b"")]), "no header"),
        (lambda: handmade.table([(b"", b""), (b"b", b""), (b"a", b"")]), "out of order"),
        (
            lambda: handmade.table([(b"", b""), (b"w", b"\xff")]),
            "tensor 'w': its entry is malformed",
        ),
        (
            lambda: handmade.table_of_blocks([(b"", handmade.varint(1 << 31), b"\1")]),
            "impossible size",
        ),
        (lambda: handmade.table_of_blocks([(b"", b"12345678", b"\2")]), "unknown compression 2"),
        (long_keys, "exceeds the limit"),
    ],
)
def test_malformed_tables(tmp_path, content, message):
    (tmp_path / "m.index").write_bytes(content())
    with pytest.raises(errors.TffsError, match=f"m.index: .*{message}"):
        checkpoint.load(tmp_path / "m")


def test_an_index_past_the_limit_is_refused_unread(tmp_path, reads):
    index = Path(checkpoint.save(tmp_path / "m", {}) + ".index")
    footer = index.read_bytes()[-48:]
    os.truncate(index, 2 << 30)
    with index.open("ab") as file:
        file.write(footer)
    with pytest.raises(errors.ResourceExhaustedError, match="limit of 1 GiB"):
        checkpoint.load(f"counted://{index}")
    assert sum(reads) < 1000


def test_a_name_behind_a_damaged_graph_is_not_called_missing(tmp_path):
    prefix = checkpoint.save(tmp_path / "m", {"net": {"w": 1.0}})
    data = Path(f"{prefix}.data-00000-of-00001")
    handmade.flip(data, data.read_bytes().index(b"VARIABLE_VALUE"))
    with pytest.raises(errors.DataLossError, match="OBJECT_GRAPH"):
        checkpoint.load(prefix, "a_name/in_the_graph")
