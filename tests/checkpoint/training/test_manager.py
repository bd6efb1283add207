import os
import shutil
import threading
import time
from unittest import mock

import numpy as np
import pytest

import tffs
from tests.faults.scenarios import read_version, tensors, version_of
from tests.support.servers.proxy import error_reply
from tffs import checkpoint, errors
from tffs.checkpoint import CheckpointManager
from tffs.checkpoint.formats import probing
from tffs.checkpoint.training.catalog import MANAGER_KEY

DAY = 24 * 3600
LATER_RECORD = {"time": time.time() + DAY, "metrics": {}}


def save_steps(manager, steps):
    for step in steps:
        manager.save(step, tensors(step))
    return manager


def listed(directory):
    state = checkpoint.get_checkpoint_state(directory)
    return [os.path.basename(prefix) for prefix in state.all_model_checkpoint_paths]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_resumes_and_prunes_after_a_restart(root):
    directory = f"{root}/run[1]*?é"
    assert CheckpointManager(directory).restore() is None
    save_steps(CheckpointManager(directory, 2), [8, 9])
    manager = save_steps(CheckpointManager(directory, 2), [10])
    restored = manager.restore()
    assert (restored.step, version_of(restored), manager.steps) == (10, 10, [9, 10])
    assert restored.prefix == manager.latest_checkpoint == checkpoint.latest_checkpoint(directory)
    assert version_of(manager.restore(9)) == 9
    assert len(probing.children(directory)) == 5
    with pytest.raises(errors.NotFoundError, match="no checkpoint of step 8"):
        manager.restore(8)


@pytest.mark.parametrize("fixture", ["gcs_url", "azure_url", None])
def test_other_back_ends(request, fixture):
    directory = f"{request.getfixturevalue(fixture) if fixture else 'memory://managed'}/run"
    assert CheckpointManager(directory).restore() is None
    manager = save_steps(CheckpointManager(directory, 2), [1, 2, 3])
    if fixture:
        slower = checkpoint.Writer(manager.latest_checkpoint)
        manager.save(3, tensors(3))
        with pytest.raises(errors.ConflictError):
            slower.commit()
    assert (version_of(manager.restore()), listed(directory)) == (3, ["ckpt-2", "ckpt-3"])
    assert len(probing.children(directory)) == 5


def test_by_default_nothing_is_pruned(ram_url):
    manager = save_steps(CheckpointManager(ram_url), range(12))
    assert manager.steps == list(range(12))
    assert listed(ram_url) == [f"ckpt-{step}" for step in range(12)]
    assert all(reasons for _, reasons in manager.prune())


def test_keeps_every_n_steps_and_the_best(ram_url):
    rules = {"keep_every_n_steps": 5, "keep_best": 2, "best_metric": "loss", "best_mode": "min"}
    losses = {1: 0.9, 2: np.float32(0.25), 3: float("nan"), 4: np.array(0.125), 6: 0.3, 7: 0.4}
    for step in range(1, 10):
        metrics = {"loss": losses[step]} if step in losses else None
        manager = CheckpointManager(ram_url, 2, **rules)
        manager.save(step, tensors(step), metrics=metrics, metadata={"epoch": step})
    assert manager.steps == [2, 4, 5, 8, 9]
    assert manager.best_checkpoint == f"{ram_url}/ckpt-4"
    assert (manager.restore(2).metrics, manager.restore(2).metadata) == (
        {"loss": 0.25},
        {"epoch": 2},
    )
    assert listed(ram_url) == ["ckpt-8", "ckpt-9"]
    highest = CheckpointManager(ram_url, keep_best=1, best_metric="loss", best_mode="max")
    assert [saved.step for saved, reasons in highest.prune(dry_run=True) if reasons] == [2, 9]
    assert manager.steps == [2, 4, 5, 8, 9]
    highest.prune()
    assert manager.steps == [2, 9]


def test_keeps_every_n_hours_even_in_a_copy(tmp_path):
    start = time.time() - DAY
    for step in range(8):
        if step == 5:
            shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
        manager = CheckpointManager(tmp_path / "ab"[step >= 5], 1, keep_every_n_hours=1)
        with mock.patch("time.time", return_value=start + step * 25 * 60):
            manager.save(step, tensors(step))
    assert manager.steps == [0, 3, 6, 7]


@pytest.mark.parametrize("rule", [{}, {"keep_every_n_steps": 1}, {"keep_every_n_hours": 1e-12}])
def test_a_save_makes_no_request_for_each_checkpoint_kept(s3_url, s3_proxy, rule):
    manager, counts = CheckpointManager(s3_url, **rule), []
    for step in range(10):
        s3_proxy.requests.clear()
        manager.save(step, {"w": np.ones(1)})
        counts.append(len(s3_proxy.requests))
    assert counts[9] == counts[4] > 0


def test_a_remembered_checkpoint_is_looked_at_again_before_it_counts(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, 2, keep_every_n_steps=10), [10, 20, 30, 40])
    save_steps(manager, [41, 42, 43])
    for step in (40, 42, 43):
        checkpoint.delete_checkpoint(tmp_path / f"ckpt-{step}")
    checkpoint.save(tmp_path / "ckpt-19", tensors(19), metadata={MANAGER_KEY: LATER_RECORD})
    os.remove(tmp_path / "ckpt-30.data-00000-of-00001")
    os.remove(tmp_path / "ckpt-20.data-00000-of-00001")
    assert save_steps(manager, [31]).steps == [10, 19, 20, 30, 31]


def test_a_copied_folder_leaves_the_original_alone(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    save_steps(CheckpointManager(original), [1, 2, 3])
    state = original / "checkpoint"
    state.write_text(state.read_text().replace('"ckpt', f'"{original}/ckpt'))
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("ckpt-1.*"))
    before = {path: path.read_bytes() for path in original.iterdir()}
    assert save_steps(CheckpointManager(copy, 2), [4]).steps == [3, 4]
    assert str(original) not in (copy / "checkpoint").read_text()
    assert {path: path.read_bytes() for path in original.iterdir()} == before


@pytest.mark.parametrize("damage", ["data", "index", "no data", "no index", "empty index"])
def test_damage_is_an_error_that_names_the_newest_sound_one(tmp_path, damage):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2, 3])
    flip_a_bit(tmp_path / "ckpt-2.data-00000-of-00001")
    path = tmp_path / ("ckpt-3.index" if "index" in damage else "ckpt-3.data-00000-of-00001")
    {"no": os.remove, "empty": lambda path: path.write_bytes(b"")}.get(
        damage.split()[0], flip_a_bit
    )(path)
    with pytest.raises(errors.DataLossError, match=r"step 3 is damaged.*sound one is .*ckpt-1,"):
        manager.restore()
    assert manager.restore(fallback=True).step == 1
    flip_a_bit(tmp_path / "ckpt-1.index")
    with pytest.raises(errors.DataLossError, match="no earlier one is sound"):
        manager.restore(fallback=True)


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2, 3, 4])
    os.remove(tmp_path / "ckpt-4.data-00000-of-00001")
    flip_a_bit(tmp_path / "ckpt-3.index")
    CheckpointManager(tmp_path, 1).prune()
    assert CheckpointManager(tmp_path).steps == [2, 3, 4]


def test_pruning_never_trusts_the_latest_unread(tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2, 3])
    flip_a_bit(tmp_path / "ckpt-3.data-00000-of-00001")
    CheckpointManager(tmp_path, 1).prune()
    assert CheckpointManager(tmp_path).steps == [2, 3]


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("failing", ["list-type", "ckpt-2.index", "ckpt-2.data"])
def test_an_outage_is_no_reason_to_go_back(s3_url, s3_proxy, failing, status):
    manager = save_steps(CheckpointManager(s3_url), [1, 2])
    reply = error_reply(status, "AccessDenied" if status == 403 else "ServiceUnavailable")
    s3_proxy.fault_for = lambda request: reply if failing in request.target else None
    tffs.configure("s3", retry_seconds=0)
    try:
        with pytest.raises((errors.UnavailableError, errors.PermissionDeniedError)):
            manager.restore(fallback=True)
    finally:
        tffs.configure("s3", retry_seconds=None)


def test_a_missing_bucket_is_no_reason_to_start_afresh(s3_server):
    with pytest.raises(errors.NotFoundError, match="bucket"):
        CheckpointManager("s3://no-such-bucket/run").restore()


def test_another_name_is_no_reason_to_start_afresh(ram_url):
    save_steps(CheckpointManager(ram_url, 1, checkpoint_name="model.ckpt"), [7])
    with pytest.raises(errors.FailedPreconditionError, match=r"checkpoint_name='model\.ckpt'"):
        CheckpointManager(ram_url).restore()
    assert CheckpointManager(ram_url, checkpoint_name="ckpt").restore() is None
    save_steps(CheckpointManager(ram_url, 1), [1, 2])
    assert listed(ram_url) == ["model.ckpt-7", "ckpt-2"]


def test_restores_while_another_manager_prunes(tmp_path):
    trainer = save_steps(CheckpointManager(tmp_path, 1), [0])
    thread = threading.Thread(target=save_steps, args=(trainer, range(1, 80)))
    thread.start()
    seen = [0]
    while thread.is_alive():
        seen.append(version_of(CheckpointManager(tmp_path).restore()))
    assert seen == sorted(seen) and trainer.steps == [79]


def test_racing_managers_lose_no_entry_of_the_state_file(root):
    managers = [CheckpointManager(root, checkpoint_name=name) for name in "abcd"]
    threads = [threading.Thread(target=save_steps, args=(one, [1, 2])) for one in managers]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert sorted(listed(root)) == [f"{name}-{step}" for name in "abcd" for step in (1, 2)]


def test_takes_over_from_tensorflow_and_hands_back(tf, tmp_path):
    variable = tf.Variable(0.0)
    model = tf.train.Checkpoint(layer={"w": variable})
    theirs = tf.train.CheckpointManager(model, tmp_path, 2, keep_checkpoint_every_n_hours=1)
    for step in (1, 2, 3, 4):
        with mock.patch("time.time", return_value=time.time() + 3600 + step):
            variable.assign(step)
            theirs.save(step)
    ours = CheckpointManager(tmp_path, 2, keep_every_n_steps=5)
    assert ours.steps == [1, 3, 4] and ours.restore()["layer"]["w"] == 4
    with mock.patch("time.time", return_value=time.time() + 3700):
        for step in (5, 6, 7):
            ours.save(step, {"layer": {"w": np.float32(step)}, "save_counter": step})
        assert ours.steps == [1, 5, 6, 7]
        theirs = tf.train.CheckpointManager(model, tmp_path, 2)
    assert theirs.checkpoints == ours.checkpoints[-2:]
    model.restore(theirs.latest_checkpoint).assert_consumed()
    assert variable.numpy() == 7
    theirs.save()
    assert ours.steps == [1, 5, 7, 8]


def test_never_prunes_one_of_ours_that_tensorflow_preserved(tf, tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2])
    model = tf.train.Checkpoint(w=tf.Variable(0.0))
    tf.train.CheckpointManager(model, tmp_path, 2, keep_checkpoint_every_n_hours=1e-9).save(3)
    assert save_steps(CheckpointManager(tmp_path, 1), [4]).steps == [1, 4]


def test_clears_leftovers_once_they_are_a_day_old(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1])
    stale = [
        "ckpt-1.data-00007-of-00000",
        "ckpt-2.data-00003-of-00000",
        ".tffs-0123456789abcdef.tmp",
        "ckpt-3.index.tempstate123",
        "ckpt-3_temp/part-00000-of-00001.index",
        "checkpoint.tmp" + "a" * 32,
    ]
    foreign = ["other-2.data-00000-of-00001", "ckpt-2.notes", "ckpt-4_temp/notes.txt"]
    in_progress = ["ckpt-5.data-00000-of-00000", "ckpt-5.data-00001-of-00000"]
    for name in stale + foreign + in_progress:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("left")
    manager.save(6, tensors(6))
    assert all((tmp_path / name).exists() for name in stale)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, time.time() - (DAY - 60 if path.name == in_progress[1] else DAY + 60)))
    manager.save(7, tensors(7))
    remaining = [name for name in stale + foreign + in_progress if (tmp_path / name).exists()]
    assert remaining == foreign + in_progress and not (tmp_path / "ckpt-3_temp").exists()
    assert read_version(f"{tmp_path}/ckpt-1") == 1


@pytest.mark.parametrize("content", [b"", b"\0" * 100, b'model_checkpoint_path: "ck'])
def test_mends_a_state_file_that_a_crash_left(tmp_path, content):
    manager = save_steps(CheckpointManager(tmp_path, 2), [1, 2])
    (tmp_path / "checkpoint").write_bytes(content)
    assert manager.restore().step == 2
    manager.save(3, tensors(3))
    assert listed(tmp_path) == ["ckpt-2", "ckpt-3"]


def test_never_replaces_another_file_named_checkpoint(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"\x80\x04 a pickled model")
    with pytest.raises(errors.DataLossError, match=r"ckpt-1 is saved, but.*pickle"):
        CheckpointManager(tmp_path).save(1, tensors(1))
    assert (tmp_path / "checkpoint").read_bytes().endswith(b"model")


@pytest.mark.parametrize(
    "options",
    [
        {"max_to_keep": 0},
        {"max_to_keep": 1.5},
        {"keep_every_n_hours": float("nan")},
        {"keep_best": 1, "best_metric": "loss"},
        {"checkpoint_name": "../ckpt"},
    ],
)
def test_refuses_bad_options(tmp_path, options):
    with pytest.raises(errors.InvalidArgumentError):
        CheckpointManager(tmp_path, **options)


@pytest.mark.parametrize(
    "step, loss", [(-1, 0), (1.0, 0), ("1", 0), (True, 0), (1, "x"), (1, [1, 2])]
)
def test_refuses_bad_steps_and_metrics(tmp_path, step, loss):
    with pytest.raises(errors.InvalidArgumentError):
        CheckpointManager(tmp_path).save(step, tensors(1), metrics={"loss": loss})
    assert not os.listdir(tmp_path)
