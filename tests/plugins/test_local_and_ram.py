"""What the local and ram plugins do beyond the conformance suite."""

import errno
import gc
import os

import pytest

from tffs import checkpoint, errors, gfile
from tffs.registry import filesystem_for

LOCAL = filesystem_for("/")


def test_offsets_past_4_gib(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(5 << 30)
        file.write(b"tail")
    with LOCAL.new_random_access_file(f"{tmp_path}/sparse") as file:
        assert (file.size, file.read((5 << 30) - 1, 10)) == ((5 << 30) + 4, b"\0tail")


def test_dot_dot_follows_a_link(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "real/file").write_text("real")
    (tmp_path / "file").write_text("wrong")
    (tmp_path / "link").symlink_to("real/inner")
    for prefix in ("", "file://", "file://localhost"):
        assert LOCAL.read_file(f"{prefix}{tmp_path}/link/../file") == b"real"


def test_no_descriptor_leaks(tmp_path):
    url = f"{tmp_path}/file"
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(3):
        LOCAL.new_writable_file(url).append(b"dropped")
        LOCAL.new_random_access_file(url)
        LOCAL.new_read_only_memory_region_from_file(url)
        LOCAL.new_upload(url).abort()
        gfile.copy(url, f"{url}2", overwrite=True)
        for failing in (LOCAL.new_random_access_file, LOCAL.new_upload):
            with pytest.raises(errors.FailedPreconditionError):
                failing(str(tmp_path))
    assert len(os.listdir("/dev/fd")) <= before


def test_a_map_keeps_its_content_when_the_file_is_replaced(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    region = LOCAL.new_read_only_memory_region_from_file(f"{tmp_path}/file")
    with LOCAL.new_upload(f"{tmp_path}/file") as upload:
        upload.write(b"new")
    assert (region.readonly, region) == (True, b"old")


def test_an_overwrite_copies_nothing_where_there_are_no_hard_links(tmp_path, monkeypatch, caplog):
    def refuse(source, target):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    for version in (1, 2, 3):
        checkpoint.save(tmp_path / "model", {"version": version})
        assert checkpoint.load(tmp_path / "model")["version"] == version
        assert len(os.listdir(tmp_path)) == 2
    assert not caplog.records


def test_an_open_ram_file_keeps_its_content(ram_url):
    gfile.GFile(f"{ram_url}/file", "w").write("old")
    with filesystem_for(ram_url).new_random_access_file(f"{ram_url}/file") as file:
        gfile.GFile(f"{ram_url}/file", "w").write("newer")
        assert file.read(0, 10) == b"old"


def test_a_ram_directory_cannot_move_into_itself(ram_url):
    gfile.GFile(f"{ram_url}/a/file", "w").write("data")
    with pytest.raises(errors.FailedPreconditionError):
        gfile.rename(f"{ram_url}/a", f"{ram_url}/a/b")
    assert gfile.listdir(f"{ram_url}/a") == ["file"]


@pytest.mark.parametrize("folder", ["missing", "file"])
def test_a_failed_replacement_names_the_file_and_not_its_draft(tmp_path, folder):
    (tmp_path / "file").write_bytes(b"x")
    with pytest.raises(errors.TffsError) as raised:
        LOCAL.new_upload(f"{tmp_path}/{folder}/new")
    assert raised.value.path == f"{tmp_path}/{folder}/new"


def test_an_upload_is_synced_but_a_plain_copy_is_not(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    with LOCAL.new_upload(f"{tmp_path}/file") as upload:
        upload.write(bytes(40 << 20))
    assert synced
    synced.clear()
    gfile.copy(tmp_path / "file", tmp_path / "copy")
    assert not synced and (tmp_path / "copy").read_bytes() == bytes(40 << 20)
