"""Reading and editing the dynamic linking tables of a 64-bit little-endian ELF library."""

import struct
from typing import NamedTuple

from tffs import errors

NEEDED, SONAME, RPATH, SYMBOLIC, RUNPATH, RELACOUNT = 1, 14, 15, 16, 29, 0x6FFFFFF9

_MAGIC = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xH")  # The section table's offset and length.
_SECTION = struct.Struct("<4xI16xQQI20x")  # Type, offset, size and linked section.
_SYMBOL = struct.Struct("<IBxH16x")  # Name, binding and type, and section.
_ENTRY = struct.Struct("<qQ")  # Tag and value.
_DYNAMIC_SECTION, _SYMBOL_SECTION, _WEAK = 6, 11, 2


class Symbol(NamedTuple):
    name: str
    name_offset: int
    is_import: bool
    is_weak: bool


class Library:
    """A library's bytes. Edits change `image` in place, and never its length."""

    def __init__(self, image: bytearray) -> None:
        if not image.startswith(_MAGIC):
            raise errors.InvalidArgumentError("it is not a 64-bit Linux shared library")
        self.image = image
        try:
            start, count = _HEADER.unpack_from(image)
            sections = [
                _SECTION.unpack_from(image, start + n * _SECTION.size) for n in range(count)
            ]
            by_type = {kind: (slice(at, at + size), link) for kind, at, size, link in sections}
            self._dynamic, strings = by_type[_DYNAMIC_SECTION]
            self._strings = sections[strings][1]
            self.entries = [e for e in _ENTRY.iter_unpack(image[self._dynamic]) if e[0]]
            self.symbols = [
                Symbol(self.string(name), name, section == 0, info >> 4 == _WEAK)
                for name, info, section in _SYMBOL.iter_unpack(image[by_type[_SYMBOL_SECTION][0]])
            ]
        except (struct.error, LookupError, ValueError, OverflowError) as error:
            raise errors.InvalidArgumentError(
                "it has no dynamic linking sections: it is cut short, or not a shared library"
            ) from error

    def string(self, offset: int) -> str:
        start = self._strings + offset
        return self.image[start : self.image.index(0, start)].decode(errors="surrogateescape")

    def strings(self, *tags: int) -> dict[str, int]:
        """The strings that dynamic entries name, each with its offset."""
        return {self.string(value): value for tag, value in self.entries if tag in tags}

    def overwrite_string(self, offset: int, text: bytes) -> None:
        start = self._strings + offset
        self.image[start : start + len(text)] = text

    def set_entries(self, entries: list[tuple[int, int]]) -> None:
        """Stores as many dynamic entries as there is room for."""
        room = self._dynamic.stop - self._dynamic.start
        packed = b"".join(_ENTRY.pack(*entry) for entry in entries)
        self.image[self._dynamic] = packed[: room - _ENTRY.size].ljust(room, b"\0")
