"""Rollbacks, and which checkpoint is the latest."""

import os
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.faults.scenarios import tensors, version_of
from tests.support.runs import BEST, contents, resumed, save_steps, steps_in
from tests.support.servers.proxy import error_reply
from tests.support.tools import report, run
from tffs import checkpoint, errors
from tffs.checkpoint import CheckpointManager
from tffs.checkpoint.formats import state
from tffs.checkpoint.training.catalog import MANAGER_KEY
from tffs.checkpoint.training.pruning import Housekeeper

FIRST_RELEASE_RUN = Path(__file__).parents[2] / "compatibility/format_1/run"


@pytest.mark.parametrize("go_back", ["restore", "rollback"])
def test_a_run_goes_on_from_an_earlier_step(root, go_back):
    save_steps(CheckpointManager(root, 3), [100, 200, 300])
    manager = CheckpointManager(root, 3)
    getattr(manager, go_back)(100)
    assert resumed(root) == (100 if go_back == "rollback" else 300)
    save_steps(manager, [110, 120, 130])
    assert (resumed(root), steps_in(root)) == (130, ([110, 120, 130], [200, 300]))
    restarted = save_steps(CheckpointManager(root, 3), [200, 310])
    assert (restarted.steps, steps_in(root)[1]) == ([130, 200, 310], [300])
    assert len(contents(root)) == 9


def test_a_fallback_rolls_back_at_the_next_save(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, 3), [10, 20, 30])
    os.remove(tmp_path / "ckpt-30.index")
    (tmp_path / "ckpt-20.data-00000-of-00001").write_bytes(b"cut")
    assert manager.restore(fallback=True).step == 10
    manager.save_async(11, tensors(11)).result()
    assert (resumed(tmp_path), steps_in(tmp_path)) == (11, ([10, 11], [20]))
    assert (tmp_path / "ckpt-30.data-00000-of-00001").exists()


def test_damage_that_a_fallback_passed_over_takes_no_sound_checkpoints_place(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path, 2), [10, 20])
    (tmp_path / "ckpt-20.data-00000-of-00001").write_bytes(b"cut")
    manager.restore(fallback=True)
    save_steps(manager, [25])
    assert (resumed(tmp_path), steps_in(tmp_path)) == (25, ([10, 25], [20]))


def test_restoring_a_step_to_evaluate_it_sets_nothing_aside(ram_url):
    manager = save_steps(CheckpointManager(ram_url), [10, 20])
    manager.restore(10, fallback=True)
    save_steps(manager, [25])
    assert (resumed(ram_url), steps_in(ram_url)) == (25, ([10, 20, 25], []))


@pytest.mark.parametrize("call", ["save", "save_async", "begin"])
@pytest.mark.parametrize("restored", [None, 20, 30])
def test_any_other_save_below_the_latest_is_refused_before_it_writes(tmp_path, call, restored):
    save_steps(CheckpointManager(tmp_path), [10, 20, 30])
    manager, before = CheckpointManager(tmp_path, 1), contents(tmp_path)
    if restored:
        manager.restore(restored)
    with pytest.raises(errors.FailedPreconditionError, match=r"below the latest, step 30.*restore"):
        getattr(manager, call)(15, 2 if call == "begin" else tensors(15))
    assert contents(tmp_path) == before


def test_a_restore_allows_one_rollback_and_a_stale_job_none(ram_url):
    stale, manager = CheckpointManager(ram_url), save_steps(CheckpointManager(ram_url), [10])
    stale.restore()
    save_steps(manager, [20]).restore(10)
    save_steps(manager, [12, 14])
    for refused in (manager, stale):
        with pytest.raises(errors.FailedPreconditionError):
            refused.save_async(13, tensors(13)).result()
    assert steps_in(ram_url) == ([10, 12, 14], [20])


def test_what_is_set_aside_counts_toward_no_rule_and_can_be_taken_back(ram_url):
    manager = save_steps(CheckpointManager(ram_url, 1, **BEST), [1, 2], best=1)
    manager.save(3, tensors(3), metrics={"loss": -1})
    assert manager.steps == [3]
    save_steps(manager, [4]).rollback(3)
    manager.save(3, tensors(3), metrics={"loss": 5})
    assert (manager.best_checkpoint, version_of(manager.restore(4))) == (f"{ram_url}/ckpt-3", 4)
    assert [reasons for _, reasons in manager.prune()][-1] == ["set aside by a rollback"]
    manager.rollback(4)
    assert (resumed(ram_url), steps_in(ram_url)) == (4, ([3, 4], []))


def test_a_rollback_to_a_missing_or_damaged_step_changes_nothing(tmp_path):
    with pytest.raises(errors.NotFoundError, match="no checkpoint of step 1"):
        CheckpointManager(tmp_path / "none").rollback(1)
    manager = save_steps(CheckpointManager(tmp_path), [1, 3])
    (tmp_path / "ckpt-1.index").write_bytes(b"cut")
    before = contents(tmp_path)
    for step, error in [(1, errors.DataLossError), (2, errors.NotFoundError)]:
        with pytest.raises(error, match=f"step {step}"):
            manager.rollback(step)
    assert contents(tmp_path) == before


def test_a_folder_without_a_state_file_rolls_back(tmp_path):
    for step in (1, 2, 3):
        checkpoint.save(tmp_path / f"ckpt-{step}", tensors(step))
    CheckpointManager(tmp_path).rollback(2)
    assert resumed(tmp_path) == 2
    save_steps(CheckpointManager(tmp_path, 1), [4])
    assert steps_in(tmp_path) == ([4], [3])


def test_deleting_the_whole_line_does_not_revive_what_was_set_aside(tmp_path):
    manager = save_steps(CheckpointManager(tmp_path), [1, 2])
    manager.rollback(1)
    checkpoint.delete_checkpoint(tmp_path / "ckpt-1")
    with pytest.raises(errors.FailedPreconditionError, match=r"\[2\], were set aside"):
        manager.restore()
    checkpoint.delete_checkpoint(tmp_path / "ckpt-2")
    assert manager.restore() is None and not os.listdir(tmp_path)


def test_the_commands_agree(tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2, 3]).rollback(2)
    listed = report("list", tmp_path)["checkpoints"]
    assert [one["set_aside"] for one in listed] == [False, False, True]
    assert re.search("ckpt-3 .* set aside", run("list", tmp_path).stdout)
    run("prune", tmp_path, "--keep", 1)
    assert (resumed(tmp_path), steps_in(tmp_path)) == (2, ([2], [3]))


def test_copying_an_old_step_into_a_run_does_not_take_it_back(tmp_path):
    old = save_steps(CheckpointManager(tmp_path / "archive"), [5]).latest_checkpoint
    save_steps(CheckpointManager(tmp_path / "run"), [10])
    checkpoint.copy(old, tmp_path / "run")
    assert (resumed(tmp_path / "run"), steps_in(tmp_path / "run")) == (10, ([5, 10], []))


def test_all_agree_on_a_save_that_was_killed_before_it_was_listed(root):
    manager = save_steps(CheckpointManager(root), [1, 9])
    manager.rollback(1)
    killed = mock.patch.object(Housekeeper, "after_save", side_effect=KeyboardInterrupt)
    with killed, pytest.raises(KeyboardInterrupt):
        save_steps(manager, [2])
    assert checkpoint.get_checkpoint_state(root).model_checkpoint_path == f"{root}/ckpt-1"
    assert f"{root}/ckpt-2" in run("inspect", root).output
    assert resumed(root) == 2
    assert checkpoint.get_checkpoint_state(root).model_checkpoint_path == f"{root}/ckpt-2"


def test_all_agree_on_a_step_that_is_copied_to_the_top(tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2])
    shutil.copy(tmp_path / "checkpoint", tmp_path / "checkpoint.backup")
    checkpoint.copy(tmp_path / "ckpt-1", tmp_path / "ckpt-3")
    assert resumed(tmp_path) == 1
    assert version_of(checkpoint.load(tmp_path / "checkpoint.backup")) == 2


def test_a_folder_that_may_not_be_listed_still_loads(s3_url, s3_proxy):
    save_steps(CheckpointManager(s3_url), [1])
    denied = error_reply(403, "AccessDenied")
    s3_proxy.fault_for = lambda request: denied if "list-type" in request.target else None
    assert version_of(checkpoint.load(s3_url)) == 1


def edit_state(directory, old, new, lines=1):
    path = directory / "checkpoint"
    path.write_text(path.read_text().replace(f'"{old}"', f'"{new}"', lines))


@pytest.mark.parametrize("lines", [1, 2])
@pytest.mark.parametrize("rules", [{}, {"max_to_keep": 1, "keep_every_n_steps": 1}])
def test_editing_the_state_file_by_hand_is_a_rollback(tmp_path, rules, lines):
    save_steps(CheckpointManager(tmp_path, **rules), [1, 3, 4])
    edit_state(tmp_path, "ckpt-4", "ckpt-1", lines)
    assert resumed(tmp_path) == 1
    save_steps(CheckpointManager(tmp_path, 1), [2])
    assert (resumed(tmp_path), steps_in(tmp_path)) == (2, ([2], [3, 4]))
    edit_state(tmp_path, "ckpt-2", "ckpt-3")
    assert (resumed(tmp_path), steps_in(tmp_path)) == (3, ([2, 3], [4]))


def test_editing_the_first_releases_state_file_sets_its_milestones_aside(tmp_path):
    run_folder = shutil.copytree(FIRST_RELEASE_RUN, tmp_path / "run")
    edit_state(run_folder, "ckpt-60", "ckpt-20")
    assert CheckpointManager(run_folder).steps == [20]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_state_file_does_not_undo_a_rollback_unnoticed(tmp_path, lose):
    manager = save_steps(CheckpointManager(tmp_path), [100, 200])
    manager.restore(100)
    save_steps(manager, [110])
    lose(tmp_path / "checkpoint")
    with pytest.raises(errors.FailedPreconditionError, match="110 was saved after step 200"):
        manager.restore()
    manager.rollback(110)
    assert (resumed(tmp_path), steps_in(tmp_path)) == (110, ([100, 110], [200]))


def test_a_state_file_that_is_misread_once_changes_no_history(ram_url):
    save_steps(CheckpointManager(ram_url), [1, 3]).rollback(1)
    content = contents(ram_url)["checkpoint"]
    for at in range(len(content)):
        flipped = bytes([*content[:at], content[at] ^ 1, *content[at + 1 :]])
        with mock.patch.object(state, "read_content", side_effect=[flipped, content]):
            assert steps_in(ram_url) == ([1], [3])


def test_tensorflows_manager_follows_a_rollback_and_loses_nothing_of_it(tf, tmp_path):
    ours = CheckpointManager(tmp_path, 3)
    for step in (100, 200, 300):
        ours.save(step, {"layer": {"w": np.float32(step)}})
    ours.rollback(100)
    model = tf.train.Checkpoint(layer={"w": tf.Variable(0.0)})
    theirs = tf.train.CheckpointManager(model, tmp_path, 1)
    assert theirs.restore_or_initialize() == tf.train.latest_checkpoint(tmp_path)
    assert model.layer["w"].numpy() == 100
    with mock.patch("time.time", return_value=time.time() + 1):
        theirs.save(110)
        assert steps_in(tmp_path) == ([110], [200, 300])
        theirs.save(210)
    save_steps(CheckpointManager(tmp_path, 1), [220])
    assert (resumed(tmp_path), steps_in(tmp_path)) == (220, ([200, 220], [300]))


def test_follows_tensorflow_when_that_goes_back(tf, tmp_path):
    theirs = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(0.0)), tmp_path, 5)
    for step in (1, 5, 2):
        theirs.save(step)
    assert CheckpointManager(tmp_path).restore().step == 2
    checkpoint.save(tmp_path / "ckpt-9", tensors(9))
    os.utime(tmp_path / "ckpt-9.index", (0, time.time() + 1))
    assert steps_in(tmp_path) == ([1, 2, 9], [5])


@pytest.mark.parametrize("name", ["cp-0005.ckpt", "model.ckpt", "weights", "old/ckpt-5"])
def test_a_checkpoint_under_another_name_is_no_reason_to_start_afresh(tmp_path, name):
    checkpoint.save(tmp_path / name, tensors(5))
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n')
    with pytest.raises(errors.FailedPreconditionError, match=name):
        CheckpointManager(tmp_path).restore()
    assert CheckpointManager(tmp_path, checkpoint_name="new").restore() is None


@pytest.mark.parametrize(
    "name", ["step_5.safetensors", "checkpoint-5/model.safetensors", "5/_CHECKPOINT_METADATA"]
)
def test_another_librarys_run_is_no_reason_to_start_afresh(tmp_path, name):
    checkpoint.save(tmp_path / "base.safetensors", {"w": [1.0]})
    checkpoint.save(tmp_path / "7/seed", {"w": [1.0]})
    assert CheckpointManager(tmp_path).restore() is None
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / "base.safetensors").rename(tmp_path / name)
    with pytest.raises(errors.FailedPreconditionError, match=r"5.*read it with load_tree"):
        CheckpointManager(tmp_path).restore()
    assert CheckpointManager(tmp_path, checkpoint_name="ckpt").restore() is None
    assert version_of(save_steps(CheckpointManager(tmp_path), [5]).restore()) == 5


def test_a_steps_prefix_is_no_new_run(tmp_path):
    prefix = CheckpointManager(tmp_path).save(5, tensors(5))
    with pytest.raises(errors.FailedPreconditionError, match="the folder above"):
        CheckpointManager(prefix).restore()


def test_a_name_that_nearly_matches_is_no_reason_to_start_afresh(tmp_path):
    checkpoint.save(tmp_path / "cp-0005.ckpt", tensors(5))
    with pytest.raises(errors.FailedPreconditionError, match=r"cp-0005\.ckpt"):
        CheckpointManager(tmp_path, checkpoint_name="cp").restore()


def test_another_tools_index_is_no_checkpoint(tmp_path):
    for name in ("faiss.index", "faiss-1.index", "faiss-2.index"):
        (tmp_path / name).write_bytes(b"IxF2" * 100)
    assert CheckpointManager(tmp_path).restore() is None
    checkpoint.save(tmp_path / "model", tensors(1))
    assert version_of(checkpoint.load(tmp_path)) == 1
    verdicts = checkpoint.prune(tmp_path, checkpoint.Retention(max_to_keep=1))
    assert [saved.name for saved, _ in verdicts] == ["model"] and len(os.listdir(tmp_path)) == 5


def test_a_state_file_that_cannot_be_read_is_never_taken_for_none(tmp_path):
    save_steps(CheckpointManager(tmp_path), [1, 2]).rollback(1)
    refusal = errors.FailedPreconditionError("a gateway answered")
    with (
        mock.patch.object(state, "read_content", side_effect=refusal),
        pytest.raises(type(refusal)),
    ):
        CheckpointManager(tmp_path).restore()
    path = tmp_path / "checkpoint"
    path.write_bytes(b"\0" * 30 + path.read_bytes()[30:])
    with pytest.raises(errors.DataLossError, match="mend or delete it"):
        CheckpointManager(tmp_path).restore()


def test_a_folder_named_checkpoint_hides_no_checkpoint(tmp_path):
    checkpoint.save(tmp_path / "ckpt-1", tensors(1))
    (tmp_path / "checkpoint").mkdir()
    assert CheckpointManager(tmp_path).restore().step == 1


def test_a_run_of_the_first_release_is_pruned_and_rolled_back(tmp_path):
    """It has a best at step 20 and a milestone at 30, and recorded no rules."""
    run_folder = shutil.copytree(FIRST_RELEASE_RUN, tmp_path / "run")
    run("prune", run_folder, "--keep", 1)
    manager = CheckpointManager(run_folder, 1)
    assert manager.steps == [20, 30, 60]
    manager.rollback(30)
    save_steps(manager, [31])
    assert (resumed(run_folder), steps_in(run_folder)) == (31, ([31], [60]))


def test_a_lower_step_that_the_first_release_saved_last_stays(tmp_path):
    for step, saved_at in [(200, 1), (300, 2), (130, 3)]:
        record = {MANAGER_KEY: {"time": saved_at, "metrics": {}}}
        checkpoint.save(tmp_path / f"ckpt-{step}", tensors(step), metadata=record)
    assert [reasons for _, reasons in CheckpointManager(tmp_path, 1).prune()] == [
        ["last saved"],
        [],
        ["latest"],
    ]
