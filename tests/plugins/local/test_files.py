"""Large reads of local files, which go through a map's page faults first."""

import fcntl
import os

import pytest

from tffs.plugins.local.files import Reader
from tffs.registry import filesystem_for


@pytest.mark.parametrize("length", [6 << 20, (3 << 20) + 5, 0])
@pytest.mark.parametrize("offset", [0, (1 << 20) + 3, 7 << 20])
def test_a_large_read_of_a_cold_file_that_has_shrunk(tmp_path, length, offset):
    content = os.urandom(6 << 20)
    (tmp_path / "file").write_bytes(content)
    reader, buffer = Reader(str(tmp_path / "file")), bytearray(4 << 20)
    os.truncate(tmp_path / "file", length)
    os.fsync(reader.descriptor)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(reader.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    count = reader.read(offset, memoryview(buffer))
    reader.cleanup()
    assert buffer[:count] == content[:length][offset : offset + len(buffer)]


@pytest.mark.parametrize("expected", [None, 1, 9 << 20, 1 << 40])
@pytest.mark.parametrize("size", [(8 << 20) + (256 << 10), (17 << 20) + 5])
def test_an_upload_has_its_own_size_whatever_was_expected(tmp_path, expected, size):
    path, content = tmp_path / "a", os.urandom(size)
    with filesystem_for(str(path)).new_upload(str(path), expected, True) as upload:
        upload.write(content)
    assert path.read_bytes() == content
    assert path.stat().st_blocks * 512 < size + (1 << 20)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="there is no direct I/O")
@pytest.mark.parametrize(("size", "is_durable"), [(1000, True), (8192, True), (5 << 20, False)])
def test_a_small_or_unsynced_upload_is_not_direct(tmp_path, monkeypatch, size, is_durable):
    path, content, flags, pwrite = tmp_path / "a", os.urandom(size), [], os.pwrite

    def watched(descriptor, *arguments):
        flags.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        return pwrite(descriptor, *arguments)

    monkeypatch.setattr(os, "pwrite", watched)
    with filesystem_for(str(path)).new_upload(str(path), size, True) as upload:
        if not is_durable:
            upload.skip_sync()
        upload.write(content)
    assert set(flags) == {0} and path.read_bytes() == content


def test_a_reader_that_is_dropped_closes_its_file(tmp_path):
    (tmp_path / "file").touch()
    descriptor = Reader(str(tmp_path / "file")).descriptor
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
