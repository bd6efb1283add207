import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.faults.injection import Watched
from tests.faults.scenarios import read_version, tensors, version_of
from tffs import checkpoint, errors
from tffs.checkpoint.writing.background import save_async
from tffs.runtime import exiting, parallel


@pytest.fixture
def held(tmp_path):
    """A folder whose writes wait for an event, and fail while `failure` is set."""

    def around(slot, call):
        if slot == "new_upload":
            assert watched.go.wait(60)
            if watched.failure:
                raise watched.failure
        return call()

    with Watched("file", around) as watched:
        watched.go, watched.failure = threading.Event(), None
        watched.directory = watched.url(str(tmp_path))
        yield watched
        watched.go.set()


def test_later_changes_do_not_reach_the_checkpoint(held):
    large = np.arange(6_000_000, dtype=np.float32).reshape(2000, 3000)
    arrays = {"large": large, "transposed": large.T, "swapped": large[:99].astype(">f4")}
    arrays |= {"small": np.ones(3), "text": np.array([bytearray(b"ab"), "c"], object)}
    arrays |= {"odd": np.arange(70_001, dtype=np.uint8), "empty": np.ones((0, 3))}
    arrays |= {"after": -large[:1500], "small, transposed": large[:5, :7].T, "one": np.array(7)}
    expected = {name: array.copy() for name, array in arrays.items() if name != "text"}
    row, metadata = np.zeros((1, 2)), {"history": [1]}
    rows = (np.add(row, 1, out=row) for _ in range(2))
    tree = {"nested": arrays, "rows": rows}
    future = save_async(f"{held.directory}/m", tree, metadata=metadata)
    arrays["text"][0][:] = b"xy"
    for array in (*arrays.values(), row):
        array[...] = 0
    for container in (arrays, tree, metadata["history"]):
        container.clear()
    assert not future.done() and not future.cancel()
    held.go.set()
    loaded = checkpoint.load_tree(future.result())
    for name, array in expected.items():
        np.testing.assert_array_equal(loaded["nested"][name], array)
    assert loaded["nested"]["text"].tolist() == [b"ab", b"c"]
    assert loaded["rows"].tolist() == [[1, 1], [2, 2]]
    assert checkpoint.load_checkpoint(future.result()).metadata == {"history": [1]}


def test_saves_finish_in_order_and_are_pruned(root):
    with checkpoint.CheckpointManager(root, 3) as manager:
        futures = [manager.save_async(step, tensors(step, 4096)) for step in range(5)]
    assert all(future.done() for future in futures)
    assert [version_of(manager.restore(step)) for step in manager.steps] == [2, 3, 4]


@pytest.mark.parametrize("call", ["save", "save_async", "restore", "wait", "exit"])
def test_a_failure_surfaces_on_the_future_and_once_on_the_next_call(held, call):
    manager = checkpoint.CheckpointManager(held.directory)
    held.failure = errors.ResourceExhaustedError("the disk is full")
    future = manager.save_async(1, tensors(1))
    held.go.set()
    assert isinstance(future.exception(), errors.ResourceExhaustedError)
    held.failure = None
    with pytest.raises(errors.ResourceExhaustedError, match="ckpt-1"), manager:
        if call != "exit":
            getattr(manager, call)(*[2, tensors(2)] * call.startswith("save"))
            pytest.fail("the call did not raise")
    manager.save_async(3, tensors(3))
    assert manager.steps == [3]


def test_a_bad_argument_is_raised_at_once(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="'w'"):
        save_async(tmp_path / "m", {"w": object()})
    assert read_version(save_async(tmp_path / "m", tensors(1)).result()) == 1


def test_a_change_of_directory_does_not_redirect_a_save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    future = save_async("run/m", tensors(1))
    monkeypatch.chdir(tmp_path.parent)
    future.result()
    assert read_version(f"{tmp_path}/run/m") == 1


def test_a_normal_exit_waits(root):
    script = """
import sys
from tests.faults.scenarios import tensors
from tffs import checkpoint
checkpoint.CheckpointManager(sys.argv[1]).save_async(1, tensors(1, 60_000))
"""
    # A host name makes the client use an executor, which Python shuts down early in an exit.
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    environment = {**os.environ, "AWS_ENDPOINT_URL": endpoint}
    subprocess.run([sys.executable, "-c", script, root], check=True, env=environment)
    assert read_version(checkpoint.latest_checkpoint(root)) == 1


def test_a_save_that_starts_during_the_exit_is_finished(tmp_path):
    script = """
import atexit, sys
from tests.faults.scenarios import tensors
from tffs import checkpoint
atexit.register(lambda: checkpoint.save_async(sys.argv[1], tensors(1, 60_000)))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m"], check=True)
    assert read_version(f"{tmp_path}/m") == 1


@pytest.mark.parametrize(
    "ending, status",
    [
        ("start()", 1),
        ("atexit.register(start)", 1),
        ("with suppress(KeyError), manager: start(); raise KeyError", 1),
        ("start(); sys.exit(0)", 1),
        ("start(); sys.exit(42)", 42),
        ("start(); raise SystemExit(3)", 3),
        ("start().exception()", 0),
        ("with suppress(errors.TffsError), manager: start()", 0),
    ],
)
def test_a_failure_that_nobody_asked_about_fails_the_exit(tmp_path, ending, status):
    script = f"""
import atexit, ctypes, sys
from contextlib import suppress
atexit.register(ctypes.CDLL(None).puts, b"other hooks run")  # Into C's buffer.
from tffs import checkpoint, errors
manager = checkpoint.CheckpointManager(sys.argv[1])
start = lambda: manager.save_async(1, dict(w=1))
{ending}
"""
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", script, tmp_path / "file/run"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (status, "other hooks run\n")
    assert "A background save failed" in ended.stderr and "Traceback" not in ended.stderr


def test_a_save_from_a_signal_handler_does_not_share_a_snapshot(held, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        futures.append(manager.save_async(2, tensors(2)))
        parallel.run(*arguments)

    manager, futures = checkpoint.CheckpointManager(held.directory), []
    monkeypatch.setattr(parallel, "run", interrupted)
    futures.append(manager.save_async(1, tensors(1)))
    held.go.set()
    assert [read_version(future.result()) for future in futures] == [2, 1]


def test_a_manager_can_be_pickled_during_a_save(held):
    manager = checkpoint.CheckpointManager(held.directory, 2)
    manager.save_async(1, tensors(1))
    copy = pickle.loads(pickle.dumps(manager))
    assert (copy.steps, copy.retention) == ([], manager.retention)
    held.go.set()
    manager.wait()


def test_a_forked_child_neither_waits_for_its_parents_save_nor_spoils_it(tmp_path):
    script = """
import os, sys, threading
from tests.faults.injection import Watched
from tests.faults.scenarios import tensors
from tffs import checkpoint

reached, go = threading.Event(), threading.Event()
def around(slot, call):
    if slot == "complete":
        reached.set()
        go.wait()
    return call()

watched = Watched("file", around).__enter__()
manager = checkpoint.CheckpointManager(watched.url(sys.argv[1]))
manager.save_async(1, tensors(1))
reached.wait()
if not os.fork():
    sys.exit(len(manager.steps))
status = os.wait()[1]
go.set()
sys.exit(bool(status))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)
    assert read_version(f"{tmp_path}/ckpt-1") == 1


def test_a_save_needs_no_new_thread(root, monkeypatch):
    """Python 3.12 starts none once the exit has begun."""

    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr("_thread.start_new_thread", refuse)
        prefix = checkpoint.CheckpointManager(root, 1).save(1, tensors(1, 60_000))
    assert read_version(prefix) == 1


@pytest.mark.parametrize("moment", ["before its thread", "before it begins", "once it has begun"])
def test_a_save_interrupted_as_it_starts_never_races_the_next(tmp_path, monkeypatch, moment):
    begun, threads, steps = threading.Event(), [], []

    def progress(done, total):
        begun.set()
        parallel.pause(0.1)
        steps.append("first")

    def start_then_interrupt(run):
        threads.append(threading.Thread(target=run))
        if moment == "once it has begun":
            threads[0].start()
            assert begun.wait(10)
        raise KeyboardInterrupt

    manager = checkpoint.CheckpointManager(tmp_path)
    monkeypatch.setattr(exiting, "run_in_background", start_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        manager.save_async(1, {"w": np.zeros(3)}, progress=progress)
    manager.wait()
    steps.append("second")
    manager.save(1, {"w": np.ones(3)})
    if moment == "before it begins":
        threads[0].start()
    if threads[0].ident:
        threads[0].join()
    assert manager.restore()["w"].tolist() == [1, 1, 1]
    assert steps[-1] == "second"
