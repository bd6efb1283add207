"""Nothing is deleted in doubt."""

import logging
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest

from tests.faults.scenarios import read_version, tensors
from tests.support.runs import BEST, contents, resumed, save_steps, steps_in
from tests.support.servers.proxy import error_reply
from tests.support.tools import report, run
from tffs import checkpoint, errors
from tffs.checkpoint import CheckpointManager, Retention
from tffs.checkpoint.reading import loading
from tffs.checkpoint.training import catalog, deleting, state_file
from tffs.checkpoint.training.retention import Rule
from tffs.vfs import removal

DAY = 24 * 3600


def days_later(days):
    return mock.patch("time.time", return_value=time.time() + days * DAY)


def before_first_call(monkeypatch, module, name, action):
    def interrupted(*arguments):
        monkeypatch.undo()
        action()
        return getattr(module, name)(*arguments)

    monkeypatch.setattr(module, name, interrupted)


def test_a_misread_index_is_neither_deleted_nor_remembered(tmp_path, monkeypatch):
    save_steps(CheckpointManager(tmp_path, 1, **BEST), [1, 2], best=1)
    catalog._read_index.cache_clear()
    path, manager = tmp_path / "ckpt-1.index", CheckpointManager(tmp_path, 1, **BEST)
    sound, status = path.read_bytes(), path.stat()
    for step, content in [(3, sound[:70] + bytes([sound[70] ^ 1]) + sound[71:]), (4, sound)]:
        path.write_bytes(content)  # The file's stamp stays the same.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert save_steps(manager, [step]).steps == [1, step]
        assert manager.best_checkpoint.endswith("-3" if step == 3 else "-1")


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidObjectState"])
def test_an_unreadable_checkpoint_is_kept_and_reported(s3_url, s3_proxy, caplog, code):
    save_steps(CheckpointManager(s3_url), [1, 2])
    catalog._read_index.cache_clear()
    refusal = error_reply(403, code)
    s3_proxy.fault_for = lambda r: refusal if "ckpt-1.index" in r.path else None
    assert save_steps(CheckpointManager(s3_url, 1), [3, 4]).steps == [1, 4]
    assert caplog.text.count("ckpt-1, as it is unreadable") == 1
    assert [bool(one["fault"]) for one in report("list", s3_url)["checkpoints"]] == [True, False]
    s3_proxy.fault_for = lambda request: None
    assert save_steps(CheckpointManager(s3_url, 1), [5]).steps == [5]


def test_a_checkpoint_that_may_not_be_deleted_stops_no_save(s3_url, s3_proxy, caplog):
    refusal = error_reply(403, "AccessDenied")
    s3_proxy.fault_for = lambda r: refusal if r.method == "DELETE" and "-1." in r.path else None
    manager = save_steps(CheckpointManager(s3_url, 1), [1, 2, 3])
    assert manager.steps == [1, 3] and "Did not delete ckpt-1" in caplog.text
    assert manager.prune()[0].rules == {Rule.UNDELETABLE}


@pytest.mark.parametrize("moment", [(loading, "verify"), (deleting, "carry_out")])
@pytest.mark.parametrize("meanwhile", ["save", "rollback", "rm"])
def test_a_verdict_lapses_when_what_it_rests_on_changes(root, monkeypatch, moment, meanwhile):
    manager = save_steps(CheckpointManager(root), [1, 2])
    action = {
        "save": lambda: checkpoint.save(f"{root}/ckpt-1", tensors(7)),
        "rollback": lambda: manager.rollback(1),
        "rm": lambda: checkpoint.delete_checkpoint(f"{root}/ckpt-2"),
    }[meanwhile]
    before_first_call(monkeypatch, *moment, action)
    if meanwhile == "rm" and moment[1] == "verify":
        with pytest.raises(errors.NotFoundError):
            checkpoint.prune(root, Retention(max_to_keep=1))
    elif (meanwhile, moment[1]) == ("rollback", "carry_out") and not state_file.is_locked(root):
        with pytest.raises(errors.FailedPreconditionError, match="begun to delete"):
            checkpoint.prune(root, Retention(max_to_keep=1))
        assert resumed(root) == 2
    else:
        assert checkpoint.prune(root, Retention(max_to_keep=1))[0].reasons
    assert read_version(f"{root}/ckpt-1") == (7 if meanwhile == "save" else 1)


def test_a_rollback_stops_a_prune_that_is_under_way_on_a_store(s3_url, monkeypatch):
    manager = save_steps(CheckpointManager(s3_url), [1, 2, 3, 4])
    before_first_call(monkeypatch, deleting, "_delete_files", lambda: manager.rollback(3))
    checkpoint.prune(s3_url, Retention(max_to_keep=2))
    assert (resumed(s3_url), steps_in(s3_url)) == (3, ([2, 3], [4]))


@pytest.mark.parametrize("is_called_off", [False, True])
def test_a_rollback_to_a_step_whose_deletion_is_in_transit_is_refused(store, is_called_off):
    def hold(request):
        if request.method == "DELETE" and "ckpt-1.index" in request.path:
            if is_called_off:
                manager.rollback(2)
            try:
                manager.rollback(1)
            except errors.FailedPreconditionError as error:
                refusals.append(error.cause)

    manager, refusals = save_steps(CheckpointManager(store.url), [1, 2, 3]), []
    store.proxy.fault_for = hold
    checkpoint.prune(store.url, Retention(max_to_keep=2))
    assert steps_in(store.url) == (([2], [3]) if is_called_off else ([2, 3], []))
    assert "begun to delete step 1" in refusals[0]


def test_a_run_goes_on_from_a_step_whose_deletion_was_killed(root):
    manager = save_steps(CheckpointManager(root), [1, 5])
    with mock.patch.object(deleting, "carry_out", return_value={}):
        checkpoint.prune(root, Retention(max_to_keep=1))
    manager.restore(1)
    save_steps(manager, [2])
    assert (resumed(root), steps_in(root)) == (2, ([1, 2], [5]))


def test_rm_spares_a_checkpoint_that_is_saved_again_meanwhile(root, monkeypatch):
    manager = save_steps(CheckpointManager(root), [1, 2])
    before_first_call(monkeypatch, deleting, "carry_out", lambda: manager.save(2, tensors(7)))
    with pytest.raises(errors.ConflictError):
        checkpoint.delete_checkpoint(f"{root}/ckpt-2")
    assert resumed(root) == 7


def test_each_deletion_is_logged_with_its_reason(ram_url, caplog):
    with caplog.at_level(logging.INFO, "tffs"):
        save_steps(CheckpointManager(ram_url, 1), [1, 2])
        checkpoint.delete_checkpoint(f"{ram_url}/ckpt-2")
    for file in ("index", "data-00000-of-00001"):
        assert f"ckpt-1.{file}: no rule keeps it (max_to_keep=1)" in caplog.text
        assert f"ckpt-2.{file}: its deletion was asked for" in caplog.text


def test_rm_of_the_latest_keeps_what_tensorflow_preserved(tf, tmp_path):
    model = tf.train.Checkpoint(w=tf.Variable(0.0))
    prefixes = [model.save(f"{tmp_path}/ckpt") for _ in range(5)]
    run("rm", prefixes[4])
    assert tf.train.latest_checkpoint(tmp_path) == prefixes[3]
    assert save_steps(CheckpointManager(tmp_path, 1), [6, 7]).steps == [1, 2, 3, 4, 7]


@pytest.mark.parametrize("rules", [{}, {"max_to_keep": 1}])
def test_shards_whose_index_is_yet_to_arrive_stay(tmp_path, rules):
    checkpoint.save(tmp_path / "old/ckpt-1", tensors(1), max_shard_size=50_000)
    manager = save_steps(CheckpointManager(tmp_path / "run", **rules), [1, 2])
    if not rules:
        checkpoint.delete_checkpoint(tmp_path / "run/ckpt-1")
    for path in tmp_path.glob("old/*.data-*"):
        os.utime(shutil.move(path, tmp_path / "run"), (0, time.time() - 2 * DAY))
    save_steps(manager, [3])
    shutil.move(tmp_path / "old/ckpt-1.index", tmp_path / "run")
    assert read_version(f"{tmp_path}/run/ckpt-1") == 1


def test_what_a_killed_deletion_left_is_cleared(root):
    manager = save_steps(CheckpointManager(root, 1), [1])
    killed = mock.patch.object(removal, "delete_files", side_effect=KeyboardInterrupt)
    with killed, pytest.raises(KeyboardInterrupt):
        save_steps(manager, [2])
    assert "ckpt-1.data-00000-of-00001" in contents(save_steps(manager, [3]).directory)
    with days_later(2):
        save_steps(manager, [4, 5])
    assert len(contents(root)) == 3 and b"deleting" not in contents(root)["checkpoint"]


def test_the_shards_of_a_dead_save_to_a_store_are_cleared(s3_url):
    manager = save_steps(CheckpointManager(s3_url, 1), [1])
    with manager.begin(2, 2).writer(0) as writer:
        writer.add("w", np.ones(1))
    assert len(contents(save_steps(manager, [3]).directory)) == 4
    with days_later(2):
        assert len(contents(save_steps(manager, [4]).directory)) == 3


def test_prune_spares_what_the_runs_manager_keeps(tmp_path):
    manager = CheckpointManager(tmp_path, 5, keep_every_n_steps=10, **BEST)
    save_steps(manager, [10, 11, 12, 13, 14, 15, 16], best=13)
    verdicts = report("prune", tmp_path, "--keep", 2)["checkpoints"]
    assert verdicts[0]["kept_for"] == ["kept by the run's manager"]
    assert manager.steps == [10, 13, 15, 16]
    run("prune", tmp_path, "--keep", 2, "--include-managed")
    assert manager.steps == [15, 16]


def test_a_clock_that_is_behind_changes_no_verdict(ram_url):
    save_steps(CheckpointManager(ram_url, 1, **BEST), [1])
    with mock.patch("time.time", return_value=time.time() - 120):
        for step, loss in [(2, 0.5), (3, 0.9), (4, 0.4), (5, 0.9), (6, 0.3), (7, 0.9)]:
            CheckpointManager(ram_url, 1, **BEST).save(step, tensors(step), metrics={"loss": loss})
    assert steps_in(ram_url) == ([6, 7], [])


def test_a_save_opens_no_index_for_open_ended_shard_names(s3_url, s3_proxy):
    manager, counts = CheckpointManager(s3_url), []
    for step in range(0, 10, 2):
        with checkpoint.Writer(f"{s3_url}/ckpt-{step}", max_shard_size=8) as writer:
            writer.add_all({"a": np.ones(1), "b": np.ones(1)})
        s3_proxy.requests.clear()
        save_steps(manager, [step + 1])
        counts.append(len(s3_proxy.requests))
    assert any(name.endswith("-of-99999") for name in contents(s3_url))
    assert counts[4] == counts[1]
