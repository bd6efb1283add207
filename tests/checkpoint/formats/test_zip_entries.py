"""The list of an archive's members, against `zipfile`."""

import zipfile

import pytest

from tffs.checkpoint.formats import probing, zip_entries
from tffs.checkpoint.formats.window import Window


def entries_of(path):
    with probing.open_file(str(path)) as file:
        return zip_entries.read_entries(Window(file), zip_entries.MAX_END_SIZE)


@pytest.mark.parametrize("zip64_from", [2**31 - 1, 300, 0])
@pytest.mark.parametrize("comment", [b"", b"x" * 0xFFFF], ids=["bare", "commented"])
def test_entries_are_as_zipfile_lists_them(tmp_path, monkeypatch, zip64_from, comment):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    with zipfile.ZipFile(path := tmp_path / "m.zip", "w") as archive:
        archive.comment = comment
        for name, size, method in ("a", 0, 0), ("é/b", 5000, 8), ("c", 400, 0), ("d", 7, 8):
            info = zipfile.ZipInfo(name)
            info.extra, info.comment = b"\xfe\xca\2\0ab", b"note"
            archive.writestr(info, bytes(size), method)
    with zipfile.ZipFile(path) as archive:
        expected = [
            (i.header_offset, i.filename, i.compress_type, i.CRC, i.compress_size, i.file_size)
            for i in archive.infolist()
        ]
    assert [(*entry[:2], *entry[4:]) for entry in entries_of(path)] == expected


def test_an_archive_may_be_empty_but_not_the_end_of_another_file(tmp_path):
    zipfile.ZipFile(path := tmp_path / "m.zip", "w").close()
    assert entries_of(path) == []
    path.write_bytes(b"before" + path.read_bytes())
    with pytest.raises(ValueError, match="does not fit"):
        entries_of(path)
