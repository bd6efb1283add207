"""Saves by many processes."""

import gc
import pickle

import numpy as np
import pytest

from tests.faults import processes
from tests.faults.scenarios import on_local_disk, read_version, tensors, unreferenced_files
from tests.support.oracle import assert_all_same, tf_read_all
from tffs import checkpoint, errors, gfile
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.objects.tree import flatten_tree
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.writing.ranks import ShardedSave

WEIGHTS = np.arange(600 * 1000, dtype=np.float32).reshape(600, 1000)


def write_rows(save, rank, first=None, stop=None, weights=WEIGHTS):
    first = 600 * rank // save.ranks if first is None else first
    stop = 600 * (rank + 1) // save.ranks if stop is None else stop
    with pickle.loads(pickle.dumps(save)).writer(rank) as writer:
        writer.add_slice("w", weights[first:stop], full_shape=weights.shape, start=(first, 0))
    return pickle.loads(pickle.dumps(writer.receipt))


def _rank(pipe, save, rank, dies):
    if not dies:
        pipe.send(write_rows(save, rank))
        return
    writer = save.writer(rank)
    writer.add("junk", np.zeros(5_000_000))
    pipe.send("half-way")
    pipe.recv()


def test_processes_make_one_ordinary_checkpoint_though_one_dies(tf, root):
    checkpoint.save(f"{root}/m", tensors(1))
    save, receipts = ShardedSave(f"{root}/m", 3, metadata={"step": 5}), []
    for rank, dies in [(0, False), (1, True), (2, False), (1, False)]:
        with processes.running(_rank, save, rank, dies) as (pipe, _):
            receipts += [processes.receive(pipe)] * (not dies)
        if len(receipts) < 3:
            with pytest.raises(errors.InvalidArgumentError, match="gave no receipt"):
                save.commit(receipts)
        assert read_version(f"{root}/m") == 1
    assert all(len(pickle.dumps(receipt)) < 1000 for receipt in receipts)
    assert save.commit(receipts) == f"{root}/m"
    assert checkpoint.load_checkpoint(root).metadata == {"step": 5}
    assert not unreferenced_files(f"{root}/m")
    with on_local_disk(root) as local:
        np.testing.assert_array_equal(tf.train.load_variable(f"{local}/m", "w"), WEIGHTS)
    if "://" not in root:
        assert "m.data-00002-of-00003" in probing.children(root)


def test_the_commit_moves_no_data_and_other_ranks_fetch_only_their_part(s3_url, s3_proxy):
    weights = np.tile(WEIGHTS, 8)
    save = ShardedSave(f"{s3_url}/m", 3)
    receipts = [write_rows(save, rank, weights=weights) for rank in range(3)]
    s3_proxy.requests.clear()
    save.commit(receipts)
    assert not [request for request in s3_proxy.requests if ".data-" in request.path]
    for rank in range(4):
        s3_proxy.requests.clear()
        rows = slice(150 * rank, 150 * (rank + 1))
        part = checkpoint.load_checkpoint(save.prefix).get_slice("w")[rows]
        np.testing.assert_array_equal(part, weights[rows])
        assert sum(request.received for request in s3_proxy.requests) < 1.5 * part.nbytes


def test_a_commit_on_local_disk_moves_no_data(tmp_path):
    checkpoint.save(tmp_path / "m", tensors(1), max_shard_size=60_000)
    save = ShardedSave(tmp_path / "m", 2)
    receipts = [write_rows(save, rank) for rank in range(2)]
    written = {path.stat().st_ino for path in tmp_path.glob("*-of-00000")}
    save.commit(receipts)
    assert {path.stat().st_ino for path in tmp_path.glob("*.data-*")} == written


def test_a_retried_rank_publishes_the_attempt_whose_receipt_is_given(root):
    save = ShardedSave(f"{root}/m", 2)
    first, stale = write_rows(save, 0), write_rows(save, 1, weights=-WEIGHTS)
    second = write_rows(save, 1)
    with pytest.raises(errors.InvalidArgumentError, match="two attempts of rank 1"):
        save.commit([first, stale, second])
    save.commit([second, first])
    assert not unreferenced_files(save.prefix)
    write_rows(save, 1, weights=-WEIGHTS)  # A straggler.
    np.testing.assert_array_equal(checkpoint.load(save.prefix)["w"], WEIGHTS)


def test_a_repeated_commit_or_a_late_abort_destroys_nothing(root):
    save = ShardedSave(f"{root}/m", 2)
    copies = [pickle.loads(pickle.dumps(save)) for _ in range(2)]
    receipts = [write_rows(save, rank) for rank in range(2)]
    assert save.commit(receipts) == save.commit(receipts)
    with pytest.raises(errors.ConflictError):
        copies[0].commit(receipts)
    save.abort(receipts)
    copies[1].abort(receipts)
    np.testing.assert_array_equal(checkpoint.load(save.prefix)["w"], WEIGHTS)


def test_abort_and_conflict_leave_no_files(root):
    saves = [ShardedSave(f"{root}/m", 1) for _ in range(2)]
    saves[0].abort([write_rows(saves[0], 0)])
    assert not probing.children(root)
    checkpoint.save(f"{root}/m", tensors(1))
    with pytest.raises(errors.ConflictError):
        saves[1].commit([write_rows(saves[1], 0)])
    assert read_version(f"{root}/m") == 1 and not unreferenced_files(f"{root}/m")


@pytest.mark.parametrize(
    "second, message",
    [
        (lambda save: write_rows(save, 1, 301), r"no slice covers \[300:301"),
        (lambda save: write_rows(save, 1, 299), "overlap"),
        (lambda save: write_rows(save, 1, 0, 300), "twice"),
        (lambda save: write_rows(save, 1, weights=WEIGHTS.astype("i4")), "different dtypes"),
        (lambda save: save.write(1, {"w": WEIGHTS}), "rank 1 wrote all of it"),
        (lambda save: write_rows(ShardedSave(save.prefix, 2), 1), "another save"),
        (lambda save: None, "not a NoneType"),
    ],
)
def test_receipts_must_cover_each_tensor_exactly(ram_url, second, message):
    save = ShardedSave(f"{ram_url}/m", 2)
    first = write_rows(save, 0)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        save.commit([first, second(save)])
    assert not probing.is_file(f"{ram_url}/m.index")
    save.commit([first, write_rows(save, 1)])
    np.testing.assert_array_equal(checkpoint.load(save.prefix)["w"], WEIGHTS)


def test_two_ranks_cannot_both_write_a_tensor(ram_url):
    save = ShardedSave(f"{ram_url}/m", 2)
    with pytest.raises(errors.InvalidArgumentError, match="'b': ranks 0 and 1 both wrote it"):
        save.commit([save.write(rank, {"b": rank}) for rank in range(2)])


def test_ranks_may_have_nothing_to_write(tf, tmp_path):
    save, receipts = ShardedSave(tmp_path / "m", 3), []
    for rank in range(2):
        with save.writer(rank) as writer:
            writer.add_slice("one", np.ones(1 - rank), full_shape=[1], start=[rank])
            writer.add_slice("none", np.ones((1, 0)), full_shape=[2, 0], start=[rank, 0])
        receipts.append(writer.receipt)
    reader = tf.train.load_checkpoint(save.commit([*receipts, save.write(2, {})]))
    assert reader.get_tensor("one").tolist() == [1] and reader.get_tensor("none").shape == (2, 0)


def test_ranks_share_a_tree_by_its_flat_keys(ram_url):
    save = ShardedSave(f"{ram_url}/m", 2)
    flat = list(flatten_tree({"net": {"a": 1, "b": 2.5}, "step": 3}).items())
    save.commit([save.write(rank, dict(flat[rank::2])) for rank in range(2)])
    assert checkpoint.load_tree(save.prefix) == {"net": {"a": 1, "b": 2.5}, "step": 3}


def test_storage_that_is_not_shared_is_named(tmp_path):
    save = ShardedSave(tmp_path / "m", 1)
    receipt = write_rows(save, 0)
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(errors.AbortedError, match="does not share this storage"):
        save.commit([receipt])
    assert not list(tmp_path.iterdir())


def test_a_manager_prunes_after_a_commit(ram_url):
    manager = checkpoint.CheckpointManager(ram_url, 1)
    for step in (1, 2):
        save = manager.begin(step, 2, metrics={"loss": step})
        manager.commit(save, [write_rows(save, rank) for rank in range(2)])
    assert (manager.steps, manager.restore().metrics) == ([2], {"loss": 2})
    assert checkpoint.latest_checkpoint(ram_url) == save.prefix


def test_a_rank_among_many_needs_only_the_files_of_its_own_part(tmp_path):
    grid = np.arange(144.0).reshape(12, 12)
    save, receipts = ShardedSave(tmp_path / "m", 36), []
    for rank in range(36):
        row, column = 2 * (rank // 6), 2 * (rank % 6)
        with save.writer(rank) as writer:
            for name, values in {"a": grid, "b": -grid}.items():
                block = values[row : row + 2, column : column + 2]
                writer.add_slice(name, block, full_shape=grid.shape, start=(row, column))
        receipts.append(writer.receipt)
    save.commit(receipts)
    with checkpoint.load_checkpoint(save.prefix) as reader:
        for part in [np.s_[3:8, 1:2], np.s_[::5, ::-3], np.s_[4:4], np.s_[11, 11]]:
            np.testing.assert_array_equal(reader.get_slice("b")[part], -grid[part])
        gfile.remove(paths.data_url(save.prefix, 0, 36))
    with checkpoint.load_checkpoint(save.prefix) as reader:
        reader.plan_boxes([("a", Box((2, 0), (10, 12))), ("b", Box((0, 2), (12, 10)))])
        with pytest.raises(errors.NotFoundError, match="data file is missing"):
            reader.plan_boxes([("a", Box((1, 1), (2, 2)))])


def test_an_uneven_mesh_with_replicas_restores_onto_other_ranks(tf, tmp_path):
    """Two copies of a 5 x 4 mesh take turns at the tensors. The last row of ranks holds nothing."""
    whole = {f"w{n}": np.arange(7.0 * (9 + n)).reshape(7, -1) + n for n in range(5)}
    save, receipts = ShardedSave(tmp_path / "m", 40), []
    for rank in range(40):
        copy, row, column = np.unravel_index(rank, (2, 5, 4))
        with save.writer(rank) as writer:
            writer.add("empty", np.ones((0, 3)))
            for name, values in list(whole.items())[copy::2]:
                start = min(2 * row, 7), min(4 * column, values.shape[1])
                block = values[start[0] : start[0] + 2, start[1] : start[1] + 4]
                writer.add_slice(name, block, full_shape=values.shape, start=start)
            writer.add(f"rank{rank}", rank)
        receipts.append(pickle.loads(pickle.dumps(writer.receipt)))
    own = {f"rank{rank}": np.array(rank) for rank in range(40)}
    expected = whole | own | {"empty": np.ones((0, 3))}
    assert_all_same(tf_read_all(tf, save.commit(receipts)), expected)
    assert_all_same(checkpoint.load(save.prefix), expected)
    with checkpoint.load_checkpoint(save.prefix) as reader:
        for first in range(0, 9, 3):
            part = reader.get_slice("w4")[first : first + 3, 3:]
            np.testing.assert_array_equal(part, whole["w4"][first : first + 3, 3:])


def test_a_receipt_gives_the_garbage_collector_no_object_for_each_slice(ram_url):
    with ShardedSave(f"{ram_url}/m", 2).writer(0) as writer:
        for number in range(1000):
            writer.add_slice(f"w{number}", [1.0], full_shape=[2], start=[0])
    message, before = pickle.dumps(writer.receipt), len(gc.get_objects())
    receipt = pickle.loads(message)
    assert len(gc.get_objects()) - before < 100 and receipt == writer.receipt
