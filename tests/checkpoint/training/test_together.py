"""`distributed=True`, with a thread for each rank and a dict for the framework's store."""

import logging
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tffs import checkpoint, errors
from tffs.checkpoint.formats import probing
from tffs.checkpoint.training import history
from tffs.checkpoint.writing import mailboxes, meetings, shares
from tffs.runtime import cpus

WEIGHTS = {f"w{n}": np.full((200, 200), n, np.float32) for n in range(6)}
INTRODUCTIONS = ("tffs.question.", "tffs.answer.")


class Cluster:
    """Each rank has a manager, which stays from one `run` to the next."""

    def __init__(self, local, store, directory, size, **options):
        self._local = local
        self.store = store
        self.mailboxes = [mailboxes.in_memory(rank, size, store) for rank in range(size)]
        self.managers = [
            checkpoint.CheckpointManager(directory, distributed=True, **options)
            for _ in range(size)
        ]

    def run(self, function):
        """Returns each rank's result, or its exception."""

        def on_rank(rank):
            self._local.mailbox = self.mailboxes[rank]
            try:
                return function(self.managers[rank], rank)
            except BaseException as error:
                return error

        with ThreadPoolExecutor(len(self.managers)) as pool:
            return list(pool.map(on_rank, range(len(self.managers))))

    def save(self, step, state=WEIGHTS):
        results = self.run(lambda manager, _: manager.save(step, state))
        assert results == [f"{self.managers[0].directory}/ckpt-{step}"] * len(results)


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    local, store = threading.local(), {}
    monkeypatch.setattr(mailboxes, "find", lambda: local.mailbox)
    return lambda size=3, at=tmp_path, **options: Cluster(local, store, at, size, **options)


def assert_all_failed(results, kind, text):
    assert all(isinstance(one, kind) and text in str(one) for one in results), results


def blocking(manager, *arguments):
    return manager.save(*arguments)


def in_background(manager, *arguments):
    manager.save_async(*arguments)
    manager.wait()


each_way = pytest.mark.parametrize("save", [blocking, in_background])


def test_what_all_ranks_hold_is_written_once_and_evenly(cluster, tf, tmp_path):
    ranks = cluster()
    ranks.save(1, {"model": WEIGHTS, "step": 1})
    sizes = [path.stat().st_size for path in tmp_path.glob("*.data-*")]
    assert len(sizes) == 3 and all(320_000 <= size < 340_000 for size in sizes)
    variable = tf.Variable(tf.zeros((200, 200)))
    tf.train.Checkpoint(model={"w4": variable}).read(str(tmp_path / "ckpt-1")).expect_partial()
    assert variable.numpy().min() == 4
    assert all(key.startswith(INTRODUCTIONS) for key in ranks.store)


@each_way
def test_each_rank_gets_back_what_is_under_its_own_name(cluster, root, save):
    def state(rank):
        return {"model": WEIGHTS, f"rank{rank}": {"seen": ["a", rank] * rank}}

    ranks = cluster(at=root)
    ranks.run(lambda manager, rank: save(manager, 5, state(rank)))
    for restored in ranks.run(lambda manager, _: manager.restore()):
        assert restored.step == 5 and restored["model"]["w5"].min() == 5
        for rank in range(3):
            assert restored[f"rank{rank}"] == state(rank)[f"rank{rank}"]


def test_another_ranks_name_may_be_left_out_but_nobodys_may_not(cluster):
    def restore(manager, rank, **options):
        return manager.restore(like={f"rank{rank}": {"seed": -1}}, **options)[f"rank{rank}"]["seed"]

    ranks = cluster()
    ranks.run(lambda manager, rank: manager.save(1, {f"rank{rank}": {"seed": rank}}))
    assert ranks.run(restore) == [0, 1, 2]
    assert_all_failed(cluster(2).run(restore), errors.InvalidArgumentError, "'rank2' is only in")
    assert cluster(2).run(lambda *rank: restore(*rank, partial=True)) == [0, 1]


@each_way
@pytest.mark.parametrize(
    "value, message",
    [
        (lambda rank: np.arange(3) + (rank == 2), "0 and 2 hold different values of 'x/y'"),
        (lambda rank: np.zeros(2, "if"[rank % 2]), "different values"),
        (lambda rank: np.zeros((2, 3) if rank else (3, 2)), "different values"),
        (lambda rank: f"worker {rank}", "different values"),
        (lambda rank: True if rank else 1, "'x/y' has other members or types on rank 1"),
        (lambda rank: dict.fromkeys(range(rank + 1), 0), "'x/y' has other members"),
        (lambda rank: None if rank else 3, "'x/y' has other members"),
    ],
)
def test_values_that_differ_between_ranks_are_refused(cluster, tmp_path, save, value, message):
    results = cluster().run(lambda manager, rank: save(manager, 1, {"x": {"y": value(rank)}}))
    assert_all_failed(results, errors.InvalidArgumentError, message)
    assert_all_failed(results, errors.InvalidArgumentError, "f'rank{rank}'")
    assert not list(tmp_path.iterdir())


def test_running_statistics_are_the_first_ranks_but_only_if_all_else_agrees(cluster, caplog):
    def save(manager, rank, weight):
        names = "0.running_mean", "0.running_var", "1.running_mean"
        statistics = {name: np.full(9, rank + 1) for name in names}
        return manager.save(1, {"model": statistics | {"0.weight": np.full(9, weight)}})

    shares._warn_once_of_statistics.cache_clear()
    ranks = cluster()
    refused = ranks.run(lambda manager, rank: save(manager, rank, weight=rank))
    assert_all_failed(refused, errors.InvalidArgumentError, "values of 'model/0.weight', so")
    for _ in range(2):
        prefix = ranks.run(lambda manager, rank: save(manager, rank, weight=1))[0]
    assert all((value == 1).all() for value in checkpoint.load_tree(prefix)["model"].values())
    assert caplog.text.count("BatchNorm statistics differ") == 1


@each_way
@pytest.mark.parametrize("own_first", [False, True])
def test_a_rank_keeps_its_own_statistics_beside_the_models(cluster, tmp_path, save, own_first):
    torch = pytest.importorskip("torch")

    def state(rank):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean.fill_(rank + 1)
        return dict([("model", norm), (f"rank{rank}", norm)][:: -1 if own_first else 1])

    cluster().run(lambda manager, rank: save(manager, 1, state(rank)))
    means = {name: one["running_mean"][0] for name, one in checkpoint.load_tree(tmp_path).items()}
    assert means == {"model": 1, "rank0": 1, "rank1": 2, "rank2": 3}


@each_way
@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("untied_on", [None, 0, 1])
def test_ties_need_not_be_alike_on_all_ranks(cluster, tmp_path, save, incremental, untied_on):
    torch = pytest.importorskip("torch")

    def state(rank, change=0):
        weights = {name: torch.tensor(value) for name, value in WEIGHTS.items()}
        heads = {name: one + change if rank == untied_on else one for name, one in weights.items()}
        return {"embeddings": weights, "heads": heads}

    ranks = cluster(incremental=incremental)
    ranks.run(lambda manager, rank: save(manager, 1, state(rank)))
    for found in checkpoint.load_tree(tmp_path).values():
        np.testing.assert_equal(found, WEIGHTS)
    if untied_on is None:
        assert sum(path.stat().st_size for path in tmp_path.glob("*.data-*")) < 7 * 160_000
    else:
        results = ranks.run(lambda manager, rank: save(manager, 2, state(rank, change=1)))
        assert_all_failed(results, errors.InvalidArgumentError, "different values of 'heads/w0'")


@each_way
@pytest.mark.parametrize("incremental", [False, True])
def test_ranks_that_race_to_save_alone_never_both_succeed(root, monkeypatch, save, incremental):
    def save_as(rank):
        monkeypatch.setattr(mailboxes, "of_framework", lambda: mailboxes.in_memory(rank, 2, {}))
        save(checkpoint.CheckpointManager(root, incremental=incremental), 1, {"shard": rank})

    def let_rank_0_overtake(*arguments, check=history.needs_rollback):
        if is_checked.pop():
            monkeypatch.setattr(history, "needs_rollback", check)
            save_as(0)
        return check(*arguments)

    is_checked = [True] if save is blocking else [True, False]  # `save_async` also looks earlier.
    monkeypatch.setattr(history, "needs_rollback", let_rank_0_overtake)
    with pytest.raises(errors.ConflictError, match="distributed=True"):
        save_as(1)
    assert checkpoint.load(root)["shard"] == 0


def test_metrics_that_differ_are_reported(cluster, caplog):
    ranks = cluster()
    ranks.run(lambda manager, _: manager.save(1, WEIGHTS, metrics={"loss": 7}))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    ranks.run(lambda manager, rank: manager.save(2, WEIGHTS, metrics={"loss": rank + 1}))
    assert "those of rank 0 are recorded" in caplog.text
    assert ranks.managers[2].describe()[1].metrics == {"loss": 1}


@each_way
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("fault", ["value", "step", "other step", "other call", "disk"])
def test_one_ranks_failure_reaches_all_and_leaves_nothing(
    cluster, tmp_path, monkeypatch, save, culprit, fault
):
    ranks, root = cluster(), str(tmp_path)
    ranks.save(1)
    before, write = probing.children(root), shares.write_share

    def write_or_fail(sharded, rank, *rest):
        if rank == culprit and fault == "disk":
            raise errors.ResourceExhaustedError("no space left")
        return write(sharded, rank, *rest)

    def call(manager, rank):
        step, state = 2, WEIGHTS
        if rank == culprit:
            step = {"step": -1, "other step": 3}.get(fault, 2)
            state = {"w": object()} if fault == "value" else WEIGHTS
            if fault == "other call":
                return manager.restore()
        return save(manager, step, state)

    with monkeypatch.context() as patch:
        patch.setattr(shares, "write_share", write_or_fail)
        results = ranks.run(call)
    kind = errors.ResourceExhaustedError if fault == "disk" else errors.InvalidArgumentError
    assert_all_failed(results, kind, "the same calls" if "other" in fault else "")
    assert "other" in fault or f"on rank {culprit}" in str(results[1])
    assert probing.children(root) == before
    ranks.save(2)
    assert all(key.startswith(INTRODUCTIONS) for key in ranks.store)


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("is_first_call", [True, False])
def test_a_rank_that_never_calls_is_an_error(cluster, tmp_path, absent, is_first_call):
    ranks = cluster(timeout=0.3)
    if not is_first_call:
        ranks.save(1)
    results = ranks.run(lambda manager, rank: rank == absent or manager.save(2, WEIGHTS))
    del results[absent]
    assert_all_failed(results, errors.DeadlineExceededError, f"on rank {absent}, nothing has")
    late = ranks.run(lambda manager, rank: rank != absent or manager.save(2, WEIGHTS))[absent]
    assert isinstance(late, errors.TffsError) and not list(tmp_path.glob("ckpt-2*"))


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_rank_is_not_taken_for_dead(cluster, monkeypatch, slow):
    def write_slowly(sharded, rank, *rest, write=shares.write_share):
        time.sleep(2.5 * (rank == slow))
        return write(sharded, rank, *rest)

    monkeypatch.setattr(shares, "write_share", write_slowly)
    cluster(timeout=1).save(1)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_job_that_was_frozen_as_a_whole_takes_no_rank_for_dead(cluster, monkeypatch, slow):
    def write_after_a_freeze(sharded, rank, *rest, write=shares.write_share):
        if rank == slow:
            for _ in range(3):  # The clock jumps, and no rank has had a turn to beat.
                time.sleep(0.05)
                frozen.append(3600)
            time.sleep(0.05)
        return write(sharded, rank, *rest)

    frozen = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(frozen), sleep=time.sleep)
    monkeypatch.setattr(meetings, "time", clock)
    monkeypatch.setattr(shares, "write_share", write_after_a_freeze)
    cluster().save(1)


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_on_one_rank_ends_the_others_wait(cluster, monkeypatch, interrupted):
    def write_or_stop(sharded, rank, *rest, write=shares.write_share):
        if rank == interrupted:
            raise KeyboardInterrupt
        return write(sharded, rank, *rest)

    monkeypatch.setattr(shares, "write_share", write_or_stop)
    ranks = cluster()
    results = ranks.run(lambda manager, _: manager.save(1, WEIGHTS))
    assert isinstance(results.pop(interrupted), KeyboardInterrupt)
    assert_all_failed(results, errors.AbortedError, "KeyboardInterrupt")
    assert ranks.managers[0].steps == []


def test_restarted_ranks_ignore_what_is_left_in_the_store(cluster):
    ranks = cluster(timeout=0.3)
    ranks.run(lambda manager, rank: rank == 2 or manager.save(1, {"stale": 1}))
    assert len(ranks.store) > 2
    cluster().save(1)
    assert checkpoint.load(ranks.managers[0].latest_checkpoint).keys() == WEIGHTS.keys()


def test_a_first_call_that_is_overtaken_by_another_still_meets_rank_0(cluster):
    first = cluster(2, timeout=5)
    is_asking, is_overtaken, follower = threading.Event(), threading.Event(), first.mailboxes[1]

    def get_late(key):
        if key.startswith("tffs.answer."):
            is_asking.set()
            is_overtaken.wait()
            assert follower.get(key), "the answer is gone, so this call would wait for ever"
        return follower.get(key)

    def call(manager, rank):
        slow = meetings.Meeting(follower._replace(get=get_late) if rank else first.mailboxes[0], 5)
        with ThreadPoolExecutor(1) as pool, slow:
            if rank:
                joining = pool.submit(slow.gather, lambda: "late")
                is_asking.wait()
            manager.save(1, WEIGHTS)
            if rank:
                joining.result()
                return slow.reply()
            is_overtaken.set()
            return slow.reply(slow.gather(lambda: "early"))

    assert first.run(call) == [["early", "late"]] * 2


def test_long_messages_go_in_parts(cluster, monkeypatch):
    monkeypatch.setattr(meetings, "_PART_SIZE", 100)
    ranks = cluster()
    ranks.save(1)
    assert all(key.startswith(INTRODUCTIONS) for key in ranks.store)


def test_a_message_can_name_none_but_our_classes(cluster):
    ranks = cluster(2, timeout=0.3)
    ranks.save(1)
    key = f"tffs.{ranks.mailboxes[0].session.shared_name}.1.0.1"
    ranks.store[key] = bytes(4) + pickle.dumps(print)
    [error, _] = ranks.run(lambda manager, rank: rank or manager.restore())
    assert "builtins.print" in str(error)


@each_way
def test_the_runs_history_rules_hold(cluster, save):
    ranks = cluster(max_to_keep=3)
    assert ranks.run(lambda manager, _: manager.restore()) == [None] * 3
    for step in (10, 20, 30, 40):
        ranks.save(step)
    refused = ranks.run(lambda manager, _: save(manager, 25, WEIGHTS))
    assert_all_failed(refused, errors.FailedPreconditionError, "below the latest")
    assert ranks.run(lambda manager, _: manager.restore(20).step) == [20] * 3
    ranks.run(lambda manager, _: save(manager, 25, WEIGHTS))
    assert ranks.run(lambda manager, _: manager.steps) == [[20, 25]] * 3
    assert ranks.run(lambda manager, _: manager.rollback(20) or manager.restore().step) == [20] * 3


def test_damage_that_one_rank_meets_makes_all_fall_back(cluster, tmp_path):
    ranks = cluster()
    for step in (1, 2):
        ranks.run(lambda m, rank, step=step: m.save(step, {f"r{rank}": {"w": np.full(999, step)}}))
    damaged = tmp_path / "ckpt-2.data-00002-of-00003"
    damaged.write_bytes(bytes(damaged.stat().st_size))

    def restore(manager, rank, **options):
        own = {f"r{rank}": {"w": np.zeros(999, int)}}
        return manager.restore(into=own, **options).step, own[f"r{rank}"]["w"].max()

    assert_all_failed(ranks.run(restore), errors.DataLossError, "restore(fallback=True)")
    assert ranks.run(lambda *rank: restore(*rank, fallback=True)) == [(1, 1)] * 3


def test_ranks_that_run_on_the_same_cpus_share_them_while_they_restore(cluster, monkeypatch):
    def cpus_while_restoring(manager, rank):
        host.name, seen = "ab"[rank // 3], set()
        manager.restore(progress=lambda *_: seen.add(cpus.cpu_count()))
        return seen, cpus.cpu_count()

    ranks, host = cluster(4), threading.local()
    ranks.save(1)
    monkeypatch.setattr(cpus, "identity", lambda: host.name)
    monkeypatch.setattr(cpus, "cgroup_quota", lambda: 12)
    monkeypatch.setattr(cpus, "_allowed", lambda: range(16))
    assert ranks.run(cpus_while_restoring) == [({4}, 12)] * 3 + [({12}, 12)]


def test_ranks_never_restore_two_versions_of_a_step(cluster, tmp_path):
    ranks = cluster(2)
    ranks.save(1, {"x": {"value": 1}})

    class Overwriting:
        def state_dict(self):
            return {"value": 0}

        def load_state_dict(self, state):
            checkpoint.save(tmp_path / "ckpt-1", {"x": {"value": 2}})

    def restore(manager, rank):
        return manager.restore(into={"x": Overwriting() if rank else {"value": 0}})

    assert_all_failed(ranks.run(restore), errors.ReplacedError, "restore again")


def test_without_a_framework_there_is_one_rank_unless_more_were_launched(tmp_path, monkeypatch):
    manager = checkpoint.CheckpointManager(tmp_path, distributed=True)
    manager.save(1, WEIGHTS)
    assert manager.restore().keys() == WEIGHTS.keys()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(errors.FailedPreconditionError, match="init_process_group"):
        manager.save(2, WEIGHTS)


def test_no_framework_is_imported(tmp_path):
    program = """
import sys
from tffs import checkpoint
with checkpoint.CheckpointManager(sys.argv[1], distributed=True) as manager:
    manager.save_async(1, {"a": {"b": 1}})
    assert manager.restore(like={"a": {"b": 0}})["a"] == {"b": 1}
assert not {"torch", "jax", "flax", "keras", "tensorflow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_save_reports_each_ranks_progress_and_logs_one_line(cluster, caplog, call):
    def save(manager, rank):
        calls = []
        getattr(manager, call)(1, WEIGHTS, progress=lambda *counts: calls.append(counts))
        manager.wait()
        return calls[0], calls[-1]

    with caplog.at_level(logging.INFO, "tffs"):
        assert cluster().run(save) == [((160_000, 320_000), (320_000, 320_000))] * 3
    assert caplog.text.count("Saved ") == 1


@each_way
def test_an_incremental_save_links_what_has_not_changed(cluster, tmp_path, save):
    ranks, changed = cluster(incremental=True), WEIGHTS | {"new": np.arange(9)}
    ranks.save(1)
    assert not any(
        isinstance(r, BaseException) for r in ranks.run(lambda m, _: save(m, 2, changed))
    )
    files = [path.stat() for path in tmp_path.glob("ckpt-2.data-*")]
    assert sum(file.st_size for file in files if file.st_nlink == 1) == changed["new"].nbytes
    np.testing.assert_equal(checkpoint.load(tmp_path), changed)
