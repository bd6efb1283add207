"""The corners of the commit protocol."""

import contextlib
import os
import stat
import time

import pytest

import tffs
from tests.faults.injection import Watched
from tests.faults.scenarios import read_version, tensors, unreferenced_files
from tffs import checkpoint, errors
from tffs.checkpoint import delete_checkpoint
from tffs.checkpoint.formats import probing


def test_the_slower_of_two_writers_gets_a_conflict(root):
    for version in (1, 3):  # To an unused prefix, and then over a checkpoint.
        slower = checkpoint.Writer(f"{root}/model")
        slower.add_all(tensors(version))
        checkpoint.save(f"{root}/model", tensors(version + 1))
        with pytest.raises(errors.ConflictError):
            slower.commit()
        assert read_version(f"{root}/model") == version + 1
        assert not unreferenced_files(f"{root}/model")


def test_a_loser_leaves_alone_a_name_that_a_later_checkpoint_took(s3_url):
    prefix = f"{s3_url}/model"
    loser = checkpoint.Writer(prefix, max_shard_size=100_000)
    loser.add_all(tensors(1))
    loser.add("more", tensors(1)["weights"])  # Finishes the first data file.
    checkpoint.save(prefix, tensors(2))
    delete_checkpoint(prefix)
    with checkpoint.Writer(prefix, max_shard_size=100_000) as writer:
        writer.add_all(tensors(3))
    loser.abort()
    assert read_version(prefix) == 3


def test_a_failed_listing_does_not_expose_the_old_data(tmp_path):
    def around(slot, call):
        if slot == "scan_dir":
            raise errors.FailedPreconditionError("busy")
        return call()

    checkpoint.save(tmp_path / "model", tensors(1))
    with Watched("file", around) as watched, pytest.raises(errors.FailedPreconditionError):
        checkpoint.save(watched.url(f"{tmp_path}/model"), tensors(2))
    assert read_version(f"{tmp_path}/model") == 1


def test_a_save_that_interrupts_a_commit_is_refused_rather_than_stuck(tmp_path):
    def around(slot, call):
        if slot == "rename_file":
            with pytest.raises(errors.FailedPreconditionError, match="signal handler"):
                checkpoint.save(watched.url(f"{tmp_path}/inner"), tensors(2))
        return call()

    with Watched("file", around) as watched:
        checkpoint.save(watched.url(f"{tmp_path}/outer"), tensors(1))
    assert sorted(os.listdir(tmp_path)) == ["outer.data-00000-of-00001", "outer.index"]


def test_a_folder_that_someone_else_made_is_synced_too(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    checkpoint.save(tmp_path / "a/b/model", tensors(1))
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= synced


def test_a_deletion_during_an_overwrite_leaves_no_index_without_data(s3_url):
    def around(slot, call):
        if slot == "put_if_version":
            delete_checkpoint(f"{s3_url}/model")
        return call()

    checkpoint.save(f"{s3_url}/model", tensors(1))
    with Watched("s3", around) as watched, pytest.raises(errors.ConflictError):
        checkpoint.save(watched.url(f"{s3_url}/model"), tensors(2))
    assert not probing.children(s3_url)


def test_a_save_to_a_store_clears_leftovers_and_misses_no_earlier_shard(s3_server, s3_url):
    prefix = f"{s3_url}/model"
    s3_server.put(f"{prefix}.data-00007-of-00001", b"left by a kill")
    checkpoint.save(prefix, tensors(1))
    assert not unreferenced_files(prefix)
    writer = checkpoint.Writer(prefix, max_shard_size=100_000)
    writer.add_all(tensors(2))
    writer.add("more", tensors(2)["weights"])  # Finishes the first data file.
    tffs.gfile.remove(min(unreferenced_files(prefix)))
    with pytest.raises(errors.AbortedError, match="missing"):
        writer.commit()
    assert read_version(prefix) == 1


@pytest.mark.parametrize("is_overwrite", [False, True])
def test_two_winners_in_turn_leave_a_whole_checkpoint(tmp_path, configure, is_overwrite):
    configure("file", locking=False)
    prefix, rivals = f"{tmp_path}/model", [2]
    if is_overwrite:
        checkpoint.save(prefix, tensors(1))

    def around(slot, call):  # The rival does all of its save after our last look.
        if slot in ("rename_file", "link_file") and rivals:
            checkpoint.save(prefix, tensors(rivals.pop()))
        return call()

    with Watched("file", around) as watched, contextlib.suppress(errors.ConflictError):
        tffs.configure(watched.scheme, locking=False)
        checkpoint.save(watched.url(prefix), tensors(3))
    assert read_version(prefix) == (3 if is_overwrite else 2)
    for url in unreferenced_files(prefix):
        os.utime(url, (0, time.time() - 25 * 3600))
    checkpoint.save(prefix, tensors(4))
    assert not unreferenced_files(prefix)


def test_old_data_that_may_not_be_deleted_is_reported(tmp_path, caplog):
    def around(slot, call):
        if slot == "delete_file":
            raise errors.PermissionDeniedError("no right to delete")
        return call()

    checkpoint.save(tmp_path / "model", tensors(1))
    with Watched("file", around, basic=True) as watched:
        checkpoint.save(watched.url(f"{tmp_path}/model"), tensors(2))
    assert read_version(f"{tmp_path}/model") == 2
    assert "model.data-00000-of-00001" in caplog.text and "no right to delete" in caplog.text


def test_what_a_save_deletes_is_logged(root, caplog):
    checkpoint.save(f"{root}/model", tensors(1))
    with caplog.at_level("INFO", "tffs"):
        checkpoint.save(f"{root}/model", tensors(2))
    assert f"Deleted {root}/model.data-00000-of-00001: a newer save" in caplog.text


def test_an_exception_inside_with_aborts_the_upload(s3_server, s3_url, s3_proxy):
    with pytest.raises(ZeroDivisionError), checkpoint.Writer(f"{s3_url}/model") as writer:
        writer.add("first", tensors(1, columns=60_000)["weights"])
        while not any("uploadId" in sent.target for sent in s3_proxy.requests):
            time.sleep(0.01)  # A part that is still queued would just be dropped.
        writer.add("second", 1 / 0)
    assert s3_server.names(s3_url) == []
    on_the_upload = [sent.method for sent in s3_proxy.requests if "uploadId" in sent.target]
    assert on_the_upload[-1] == "DELETE" and "POST" not in on_the_upload


def test_a_name_just_within_the_limit(tmp_path):
    name = "n" * (os.pathconf(tmp_path, "PC_NAME_MAX") - len("-1.data-00000-of-00001"))
    manager = checkpoint.CheckpointManager(tmp_path, 1, checkpoint_name=name)
    for step, version in [(1, 1), (1, 2), (2, 3)]:
        assert read_version(manager.save(step, tensors(version))) == version
    assert len(os.listdir(tmp_path)) == 3


def test_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        for version in (1, 2):
            checkpoint.CheckpointManager(tmp_path).save(1, tensors(version))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}


def test_without_an_atomic_replace_only_new_prefixes_are_taken(tmp_path):
    with Watched("file", basic=True) as watched:
        tffs.configure(watched.scheme, atomic_rename=False)
        directory = watched.url(str(tmp_path))
        manager = checkpoint.CheckpointManager(directory, 1)
        manager.save(1, tensors(1))
        with pytest.raises(errors.FailedPreconditionError, match="no atomic way"):
            manager.save(1, tensors(2))
        assert read_version(manager.latest_checkpoint) == 1
        (tmp_path / "ckpt-2.index").write_bytes(b"cut short by a crash")
        assert read_version(manager.save(2, tensors(2))) == 2
        assert len(probing.children(directory)) == 3
