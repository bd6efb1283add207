"""The list of members that ends a zip archive, which PKWARE's APPNOTE calls the central directory.

`zipfile` takes several times as long over it, which matters where each tensor is a member, or an
archive of its own. It also takes a damaged length for the end of the list.
"""

import struct
from typing import NamedTuple

from tffs.checkpoint.formats.window import Window

MAX_END_SIZE = 22 + 0xFFFF
"""The record that ends an archive, with the longest comment."""
MALFORMED = struct.error, ValueError, OverflowError
"""What parsing raises for a file that is not a sound archive."""

_END = struct.Struct("<10xHII2x")  # The number of members, and the list's size and offset.
_END_64 = struct.Struct("<4s28xQQQ4s16x")  # The same, and the locator that leads to `_END`.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_EXTRA = struct.Struct("<HH")
_ZIP64_EXTRA = 1
_IN_ZIP64 = 0xFFFFFFFF
_UTF8_NAME = 0x800


class Entry(NamedTuple):
    header_offset: int
    name: str
    stored_name: bytes
    flags: int
    method: int
    checksum: int
    stored_size: int
    size: int


def read_entries(window: Window, tail_size: int = MAX_END_SIZE) -> list[Entry]:
    """Returns them in the order of the file. `tail_size` bytes of the end come in one read."""
    count, start, end = _find_list(window, tail_size)
    window.seek(start)
    data, at, entries = window.read(end - start), 0, []
    while at < len(data):
        magic, flags, method, checksum, stored, size, name_size, extras, comment, offset = (
            _ENTRY.unpack_from(data, at)
        )
        if magic != b"PK\1\2":
            raise ValueError("its list of members is malformed")
        at += _ENTRY.size + name_size
        name = data[at - name_size : at]
        if _IN_ZIP64 in (size, stored, offset):
            size, stored, offset = _widened((size, stored, offset), data[at : at + extras])
        text = name.decode("utf-8" if flags & _UTF8_NAME or name.isascii() else "cp437")
        entries.append(Entry(offset, text, name, flags, method, checksum, stored, size))
        at += extras + comment
    if at != len(data) or count not in (0xFFFF, len(entries), len(entries) & 0xFFFF):
        raise ValueError(f"it should have {count} members, but lists {len(entries)}")
    entries.sort()
    if entries and (entries[0].header_offset or entries[-1].header_offset >= start):
        raise ValueError("its list of members does not fit it")
    return entries


def _find_list(window: Window, tail_size: int) -> tuple[int, int, int]:
    """Returns the number of members, and where their list starts and ends."""
    first = max(0, window.size - tail_size)
    tail = window.keep(first, tail_size)
    if (at := tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))) < 0:
        raise ValueError("it has no list of members")
    (count, size, start), end = _END.unpack_from(tail, at), first + at
    if end >= _END_64.size:
        magic, *wide, locator = _END_64.unpack(window.read_at(end - _END_64.size, _END_64.size))
        if (magic, locator) == (b"PK\6\6", b"PK\6\7"):
            (count, size, start), end = wide, end - _END_64.size
    if start + size != end:  # As in a cut archive, whose last member is an archive too.
        raise ValueError("its list of members does not fit it")
    return count, start, end


def _widened(numbers: tuple[int, int, int], extras: bytes) -> list[int]:
    """Replaces each number that did not fit 32 bits with the next one of the Zip64 extra field."""
    at = 0
    while (header := _EXTRA.unpack_from(extras, at))[0] != _ZIP64_EXTRA:
        at += _EXTRA.size + header[1]
    field = extras[at + _EXTRA.size :][: header[1]]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", field))
    return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
