"""An HDF5 file as h5py's C library reads it, screened for damage that the library cannot survive.

The library trusts some lengths and links. Given wrong ones it loops for ever, takes gigabytes, or
overflows its stack. Each structure that it reads starts with a magic number, so those fields are
checked here on their way in. All this assumes lengths and addresses of 64 bits, as h5py writes.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import Any

from tffs import errors
from tffs.checkpoint.formats.table import damaged
from tffs.ops import Bytes

TEXT_ATTRIBUTES = "name", "keras_version", "backend"
"""The only attributes that may be read, since only theirs are checked."""

_STRINGS_HEADER = struct.Struct("<H6xQ")
_NAMES_HEADER = struct.Struct("<8xQQQ")
_FREE_BLOCK = struct.Struct("<QQ")
_NO_FREE_BLOCK = 1
_NODE_HEADER = struct.Struct("<4xBBH16x")  # A B-tree node's kind, level and number of children.
_GROUP_KEY_SIZE = 8
_CHUNK_KEYS = 65  # In a node of chunks, whose keys grow with the dataset's rank.
_FILTERED_INDEX = re.compile(rb"FRHP\0..(?!\0\0)..", re.DOTALL)
"""The header of a heap of links or attributes with filters, for which HDF5 may load a plugin."""
_ATTRIBUTE = re.compile(
    rb"(?s)([\1-\3]).(.\0....).?(?:%s)" % "|".join(TEXT_ATTRIBUTES).encode(),
)
"""Its version; the sizes of its name, datatype and dataspace; and its name. The rest follows."""
_MAX_MATCH_SIZE = 32
_VARIABLE_LENGTH = 9  # A class of datatype.


class Stream(io.RawIOBase):
    """`failure` is the storage's error or a check's, which h5py may hide."""

    def __init__(
        self, read: Callable[[int, int], Bytes], size: int, reads_attributes: bool
    ) -> None:
        """Attributes are checked only if any will be read: finding them slows large reads."""
        self._reads_attributes = reads_attributes
        self._read = read
        self._size = size
        self._position = 0
        self._levels: dict[int, int] = {}  # Of B-tree nodes, by address, as `_parents` is.
        self._parents: dict[int, tuple[int, int]] = {}
        self.failure: errors.TffsError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position)
        if size <= 0:
            raise ValueError("it is cut short")
        try:
            data = self._read(self._position, size)
            self._check(data)
        except errors.TffsError as error:
            self.failure = error
            raise
        memoryview(buffer).cast("B")[:size] = data
        self._position += size
        return size

    def _check(self, data: Bytes) -> None:
        if data[:5] == b"GCOL\1":
            self._check_strings()
        elif data[:5] == b"HEAP\0":
            self._check_names(data)
        elif data[:5] in (b"TREE\0", b"TREE\1"):
            self._check_node(data)
        elif _FILTERED_INDEX.match(data):
            raise errors.UnimplementedError("tffs does not read a group whose index is filtered")
        elif self._reads_attributes:
            size = min(len(data) + _MAX_MATCH_SIZE, self._size - self._position)
            for found in _ATTRIBUTE.finditer(self._read(self._position, size)):
                self._check_attribute(found)

    def _check_attribute(self, found: re.Match[bytes]) -> None:
        """Refuses a string that is longer than the file, before HDF5 allocates for it."""
        version, sizes = found[1][0], struct.unpack("<3H", found[2])
        name, datatype, dataspace = (n + -n % 8 if version == 1 else n for n in sizes)
        at = self._position + found.start() + 8 + (version == 3) + name
        kind, element_size = struct.unpack("<B11xI", self._read(at, 16))
        if kind & 0xF == _VARIABLE_LENGTH:
            length = int.from_bytes(self._read(at + datatype + dataspace, 4), "little")
            if max(length, 1) * element_size > self._size:
                raise damaged("an attribute is longer than the file")

    def _check_node(self, node: Bytes) -> None:
        """Refuses a B-tree that is no tree. After the header, keys and children alternate."""
        has_chunks, level, count = _NODE_HEADER.unpack_from(node)
        is_sound = self._levels.setdefault(self._position, level) == level
        step, rest = _GROUP_KEY_SIZE + 8, 0
        if has_chunks:
            step, rest = divmod(len(node) - _NODE_HEADER.size + 8, _CHUNK_KEYS)
        if level and rest:
            raise errors.UnimplementedError("tffs does not read B-trees of an unusual width")
        for number in range(count if level else 0):
            (child,) = struct.unpack_from("<Q", node, _NODE_HEADER.size + (number + 1) * step - 8)
            parent = self._position, number
            is_sound &= self._parents.setdefault(child, parent) == parent
            is_sound &= self._levels.setdefault(child, level - 1) == level - 1
        if not is_sound:
            raise damaged("a B-tree's nodes do not form a tree")

    def _check_strings(self) -> None:
        """Refuses a heap of strings with an entry that HDF5 would never get past.

        A heap's header, and each entry's, is 16 bytes that end in a size. Entry 0 is free space.
        """
        size = _STRINGS_HEADER.unpack(self._read(self._position, _STRINGS_HEADER.size))[1]
        heap, at = self._read(self._position, size), _STRINGS_HEADER.size
        while at + _STRINGS_HEADER.size <= size:
            number, length = _STRINGS_HEADER.unpack_from(heap, at)
            step = _STRINGS_HEADER.size + length + -length % 8 if number else length
            if not 0 < step <= size - at:
                raise damaged("its heap of strings is malformed")
            at += step

    def _check_names(self, header: Bytes) -> None:
        """Refuses a group's heap of names whose list of free blocks is a loop."""
        size, free, address = _NAMES_HEADER.unpack_from(header)
        heap, seen = self._read(address, size), set()
        while free != _NO_FREE_BLOCK and free + _FREE_BLOCK.size <= size:
            if free in seen:
                raise damaged("its heap of names is malformed")
            seen.add(free)
            free = _FREE_BLOCK.unpack_from(heap, free)[0]
