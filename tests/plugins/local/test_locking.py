"""A folder's lock."""

import fcntl
import os
import subprocess
import sys
import threading

import pytest

import tffs
from tffs import checkpoint, errors
from tffs.plugins.local import locking
from tffs.registry import filesystem_for


@pytest.fixture
def holder(tmp_path):
    script = """if True:
        import sys, tffs.registry
        with tffs.registry.filesystem_for("/").lock_dir(sys.argv[1]):
            print(flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_users_own_lock_on_the_folder_does_not_stop_a_save(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    checkpoint.save(tmp_path / "model", {"a": 1})
    os.close(descriptor)
    assert sorted(os.listdir(tmp_path)) == ["model.data-00000-of-00001", "model.index"]


def test_a_wait_is_logged_and_bounded(tmp_path, holder, monkeypatch, caplog):
    monkeypatch.setattr(locking, "_WARN_AFTER_SECONDS", 0)
    tffs.configure("file", lock_seconds=0.1)
    try:
        with pytest.raises(errors.DeadlineExceededError, match=r"\.tffs-lock: another process"):
            checkpoint.save(tmp_path / "model", {"a": 1})
    finally:
        tffs.configure("file")
    assert caplog.text.count("Waiting up to") == 1
    assert os.listdir(tmp_path) == [locking.NAME]


def test_a_dead_holders_file_is_taken_over_and_removed(tmp_path, holder):
    holder.kill()
    with filesystem_for("/").lock_dir(str(tmp_path)):
        assert holder.wait() < 0
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("major", [8, 0], ids=["disk", "network mount"])
def test_holders_never_overlap_though_each_deletes_the_file(tmp_path, monkeypatch, major):
    monkeypatch.setattr(os, "major", lambda device: major)
    inside, overlaps = [], []

    def contend():
        for _ in range(100):
            with locking.holding(str(tmp_path), 60):
                inside.append(1)
                os.listdir(tmp_path)
                overlaps.append(len(inside) > 1)
                inside.pop()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [False] * 400 and not os.listdir(tmp_path)


@pytest.mark.parametrize(("folder_mode", "mode"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o666)])
def test_whoever_may_change_the_folder_may_take_the_lock(tmp_path, folder_mode, mode):
    tmp_path.chmod(folder_mode)
    with locking.holding(str(tmp_path), 1):
        assert (tmp_path / locking.NAME).stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_locks_place_is_not_written_through(tmp_path, link):
    (tmp_path / "notes").write_text("kept")
    link(tmp_path / "notes", tmp_path / locking.NAME)
    with pytest.raises(errors.FailedPreconditionError):
        checkpoint.save(tmp_path / "model", {"a": 1})
    assert (tmp_path / "notes").read_text() == "kept"


def test_ctrl_c_before_the_file_is_deleted_still_frees_the_lock(tmp_path, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), locking.holding(str(tmp_path), 0):
        monkeypatch.setattr(os, "unlink", interrupt)
    monkeypatch.undo()
    with locking.holding(str(tmp_path), 0):
        pass
    assert os.listdir(tmp_path) == []
