"""Listing, pruning and deleting, without a manager."""

import os
import shutil

import pytest

from tests.faults.scenarios import read_version, tensors
from tffs import checkpoint, errors
from tffs.checkpoint import Retention, delete_checkpoint, list_checkpoints, prune
from tffs.checkpoint.formats import probing
from tffs.checkpoint.training.history import add_to_state


def save_v1(tf, prefix, steps, sharded=False, **options):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.Variable([1.0, 2.0], name="w").initializer)
        saver = v1.train.Saver(write_version=1, sharded=sharded, **options)
        return [saver.save(session, str(prefix), step) for step in steps]


def test_deletes_exactly_one_checkpoint(root):
    for name in ("m", "m-1", "m-10", "m-1.ema"):
        add_to_state(checkpoint.save(f"{root}/{name}", tensors(1), max_shard_size=60_000))
    before = probing.children(root).keys()
    planned = delete_checkpoint(f"{root}/m-1", dry_run=True)
    assert probing.children(root).keys() == before
    assert delete_checkpoint(f"{root}/m-1") == planned
    assert {f"{root}/{name}" for name in before - probing.children(root).keys()} == set(planned)
    assert [read_version(saved.prefix) for saved in list_checkpoints(root)] == [1, 1, 1]
    delete_checkpoint(f"{root}/m-1.ema")
    assert checkpoint.latest_checkpoint(root) == f"{root}/m-10"


@pytest.mark.parametrize("name", ["", "run", "run/m.index", "run/m*", "notes", "faiss", "records"])
def test_refuses_what_is_not_exactly_a_checkpoint(tmp_path, name):
    add_to_state(checkpoint.save(tmp_path / "run/m", tensors(1)))
    for other in ("notes", "faiss.index", "records-00000-of-00001"):
        (tmp_path / other).write_text("someone else's")
    before = set(tmp_path.rglob("*"))
    with pytest.raises((errors.InvalidArgumentError, errors.NotFoundError)):
        delete_checkpoint(tmp_path / name)
    assert set(tmp_path.rglob("*")) == before


def test_deletes_a_link_and_not_what_it_points_to(tmp_path):
    checkpoint.save(tmp_path / "real/m", tensors(1))
    shutil.copytree(tmp_path / "real", tmp_path / "links", copy_function=os.symlink)
    delete_checkpoint(tmp_path / "links/m")
    assert not os.listdir(tmp_path / "links") and read_version(f"{tmp_path}/real/m") == 1


@pytest.mark.parametrize("sharded", [False, True])
def test_v1_checkpoints_are_listed_pruned_restored_and_deleted(tf, tmp_path, sharded):
    prefixes = save_v1(tf, tmp_path / "model", [1, 2, 3], sharded)
    assert [(s.prefix, s.step) for s in list_checkpoints(tmp_path)] == [
        *zip(prefixes, [1, 2, 3], strict=True)
    ]
    prune(tmp_path, Retention(max_to_keep=2))
    assert checkpoint.CheckpointManager(tmp_path, checkpoint_name="model").restore().step == 3
    with pytest.raises(errors.FailedPreconditionError, match="checkpoint_name='model'"):
        checkpoint.CheckpointManager(tmp_path).restore()
    delete_checkpoint(tmp_path / "model-3")
    assert tf.train.latest_checkpoint(tmp_path) == prefixes[1]
    delete_checkpoint(prefixes[1])
    assert os.listdir(tmp_path) == []


def test_what_a_saver_preserved_stays_unless_asked(tf, tmp_path):
    save_v1(tf, tmp_path / "model", [1, 2, 3, 4], max_to_keep=2, keep_checkpoint_every_n_hours=0)
    for _ in range(2):
        prune(tmp_path, Retention(max_to_keep=1))
        found = list_checkpoints(tmp_path)
        assert [(s.step, s.is_preserved) for s in found] == [(1, True), (2, True), (4, False)]
    prune(tmp_path, Retention(max_to_keep=1, keep_preserved=False))
    assert [saved.step for saved in list_checkpoints(tmp_path)] == [4]


def test_prunes_each_series_apart_and_a_dry_run_changes_nothing(tmp_path):
    for name in ("a-1", "a-2", "b-1", "b-02", "final"):
        checkpoint.save(tmp_path / name, tensors(1))
    before = os.listdir(tmp_path)
    planned = prune(tmp_path, Retention(max_to_keep=1), dry_run=True)
    assert [saved.name for saved, reasons in planned if not reasons] == ["a-1", "b-1"]
    assert os.listdir(tmp_path) == before
    prune(tmp_path, Retention(max_to_keep=1))
    assert [saved.name for saved in list_checkpoints(tmp_path)] == ["a-2", "b-02", "final"]


def test_a_misspelt_metric_prunes_nothing(tmp_path):
    manager = checkpoint.CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, tensors(step), metrics={"loss": step})
    rules = {"keep_best": 1, "best_metric": "los", "best_mode": "min"}
    with pytest.raises(errors.InvalidArgumentError, match="'loss'"):
        prune(tmp_path, Retention(**rules))
    with pytest.raises(errors.InvalidArgumentError, match="'loss'"):
        checkpoint.CheckpointManager(tmp_path, **rules).prune()
    checkpoint.CheckpointManager(tmp_path, **rules).save(3, tensors(3), metrics={"loss": 3})
    assert manager.steps == [1, 2, 3]


def test_lists_every_folder_of_the_corpus(corpus):
    folders = {path.parent for path in corpus.rglob("*.index")}
    for directory in folders:
        names = {saved.name for saved in list_checkpoints(directory)}
        assert names >= {path.stem for path in directory.glob("*.index")}
        assert all(reasons for _, reasons in prune(directory, Retention(), dry_run=True))
    assert folders
