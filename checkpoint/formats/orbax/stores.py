"""The two key-value stores that hold Orbax's arrays: plain files, and TensorStore's OCDBT.

OCDBT is a B+tree. Its manifest and each node are a magic number, a 64-bit length, a version, a
compression method, a body, and a CRC-32C of all that. A body's lists are columns of varints.

    manifest  settings, files, then for each version: number, height, root's file, offset, size
    node      height, files, keys, then each child's or each value's file, offset and size
    files     paths, each split into a base, which a child node's paths are relative to, and a rest

Keys and paths omit the prefix that they share with the one before. A small value lies in its node.
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import zstandard

from tffs import errors, uri
from tffs.checkpoint.formats import wire
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.formats.nested import check_limits
from tffs.checkpoint.formats.store import Extent, decode_name, read_range
from tffs.registry import filesystem_for
from tffs.vfs.open_files import OpenFiles

MANIFEST = "manifest.ocdbt"
MAX_INDEX_SIZE = 64 << 20
"""Of a database's nodes and keys once they are unpacked, and of any file that is read whole."""

Value = Extent | memoryview
"""Where a value lies, or the value itself."""

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_STEP = 1 << 20


def inside(folder: str, path: str) -> str:
    """Returns the URL of a path that a checkpoint states, which must not leave its folder."""
    if {"", ".", ".."} & set(path.split("/")) or not path.isprintable() or uri.parse(path)[0]:
        raise ValueError(f"it names {path[:200]!r}, which is outside its folder")
    return uri.join(folder, path)


def find_file(open_files: OpenFiles, folder: str, key: str) -> Extent | None:
    """Opens a file, which fixes the version that is read later. Returns None if it is missing."""
    url = inside(folder, key)
    try:
        return Extent(url, 0, open_files.get(url).size)
    except errors.TffsError as error:
        if filesystem_for(url).means_absent(error, uri.split(url)[0]):
            return None
        raise


def size_of(value: Value) -> int:
    return value.size if isinstance(value, Extent) else len(value)


def part_of(value: Value, start: int, size: int) -> Value:
    if not 0 <= start <= start + size <= size_of(value):
        raise ValueError("a chunk lies outside its shard")
    if isinstance(value, Extent):
        return Extent(value.url, value.offset + start, size)
    return value[start : start + size]


def content_of(open_files: OpenFiles, value: Value) -> memoryview:
    if not isinstance(value, Extent):
        return value
    file = open_files.get(value.url)
    if value.offset + value.size > file.size:
        raise errors.DataLossError(f"the file is cut short at {file.size} bytes", value.url)
    if value.size > MAX_INDEX_SIZE:
        raise _too_large()
    return read_range(file, value.offset, value.size)


def read_database(open_files: OpenFiles, folder: str, manifest: Extent) -> dict[str, Value]:
    """Returns every key of the latest version."""
    return _Database(open_files, folder).read(manifest)


class _Node(NamedTuple):
    place: Extent
    base: bytes
    height: int
    key_prefix: bytes


class _Body:
    """The unparsed rest of a manifest or a node."""

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self._data):
            raise ValueError("its index ends too soon")
        taken, self._data = self._data[:size], self._data[size:]
        return taken

    def numbers(self, count: int) -> list[int]:
        check_limits(count)
        values, size = wire.decode_varints(self._data, count)
        self.take(size)
        return list(values.tolist())

    def number(self) -> int:
        return self.numbers(1)[0]

    def strings(self, sizes: list[int]) -> list[memoryview]:
        joined = self.take(sum(sizes))
        return [joined[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


class _Database:
    def __init__(self, open_files: OpenFiles, folder: str) -> None:
        self._open_files = open_files
        self._folder = folder
        self._size = self._entries = 0

    def read(self, manifest: Extent) -> dict[str, Value]:
        values: dict[str, Value] = {}
        read = partial(content_of, self._open_files)
        level = self._root(self._unpack(read(manifest), _MANIFEST_MAGIC))
        while level:
            self._spend(sum(node.place.size for node in level))
            places = (node.place for node in level)
            stored = filesystem_for(self._folder).run_requests(read, places)
            nodes = zip(level, stored, strict=True)
            level = [child for node, data in nodes for child in self._visit(node, data, values)]
        return values

    def _root(self, body: _Body) -> list[_Node]:
        body.take(16)  # The database's id.
        if body.number():
            raise errors.UnimplementedError("tffs cannot read an OCDBT with numbered manifests")
        body.numbers(2), body.take(1)  # Sizes for writing.
        body.take(4 if body.number() else 0)  # The level of compression.
        files, count = self._files(body, b""), body.number()
        body.numbers(count)
        height, (file, offset, size) = body.take(count)[-1], self._places(body, count)[-1]
        if not body.numbers(count)[-1]:  # The count of keys. An empty tree has no root.
            return []
        base, url = files[file]
        return [_Node(Extent(url, offset, size), base, height, b"")]

    def _visit(self, node: _Node, stored: memoryview, values: dict[str, Value]) -> list[_Node]:
        """Adds a leaf's values, or returns an inner node's children."""
        body = self._unpack(stored, _NODE_MAGIC)
        if body.take(1)[0] != node.height:
            raise ValueError("a node of its index has the wrong height")
        files, count = self._files(body, node.base), body.number()
        self._entries += count
        check_limits(self._entries)
        keys, common_sizes = self._strings(body, count, node.key_prefix, bool(node.height))
        if node.height:
            children = zip(keys, common_sizes, self._places(body, count), strict=True)
            return [
                _Node(Extent(files[file][1], at, size), files[file][0], node.height - 1, key[:n])
                for key, n, (file, at, size) in children
            ]
        entries = list(zip(keys, body.numbers(count), body.numbers(count), strict=True))
        apart = [(key, size) for key, size, is_apart in entries if is_apart]
        places = zip(apart, body.numbers(len(apart)), body.numbers(len(apart)), strict=True)
        for (key, size), file, offset in places:
            values[decode_name(key)] = Extent(files[file][1], offset, size)
        inline = {decode_name(key): size for key, size, is_apart in entries if not is_apart}
        values.update(zip(inline, body.strings(list(inline.values())), strict=True))
        return []

    def _places(self, body: _Body, count: int) -> list[tuple[int, int, int]]:
        return list(zip(body.numbers(count), body.numbers(count), body.numbers(count), strict=True))

    def _files(self, body: _Body, base: bytes) -> list[tuple[bytes, str]]:
        """Returns each file's base and URL. The root of an empty version has no path."""
        paths, base_sizes = self._strings(body, body.number(), base, True)
        urls = [inside(self._folder, decode_name(path)) if path else "" for path in paths]
        return [(path[:n], url) for path, n, url in zip(paths, base_sizes, urls, strict=True)]

    def _strings(
        self, body: _Body, count: int, prefix: bytes, has_cuts: bool
    ) -> tuple[list[bytes], list[int]]:
        """Returns keys or paths, each after `prefix`, and the place at which each is split."""
        shared, sizes = [0, *body.numbers(max(0, count - 1))][:count], body.numbers(count)
        cuts = [len(prefix) + size for size in body.numbers(count if has_cuts else 0)]
        self._spend(sum(shared) + count * len(prefix))
        strings, last = [], prefix
        for size, rest in zip(shared, body.strings(sizes), strict=True):
            strings.append(last := last[: len(prefix) + size] + rest)
        return strings, cuts

    def _unpack(self, data: memoryview, magic: bytes) -> _Body:
        is_whole = data[:12] == magic + len(data).to_bytes(8, "little") and len(data) >= 18
        if not is_whole or crc(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("checksum mismatch in its OCDBT index")
        version, method = data[12:14]
        if version or method > 1:
            raise errors.UnimplementedError("its OCDBT is of a later version than tffs reads")
        if not method:
            return _Body(bytes(data[14:-4]))
        parts = []
        for part in zstandard.ZstdDecompressor().read_to_iter(data[14:-4], write_size=_STEP):
            self._spend(len(part))
            parts.append(part)
        return _Body(b"".join(parts))

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > MAX_INDEX_SIZE:
            raise _too_large()


def _too_large() -> errors.TffsError:
    cause = f"its index exceeds the limit of {MAX_INDEX_SIZE >> 20} MiB"
    return errors.ResourceExhaustedError(cause)
