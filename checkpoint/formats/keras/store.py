"""An open Keras checkpoint.

A .keras file is a zip archive of `config.json`, `metadata.json` and `model.weights.h5`. Sharded
weights have a JSON index, whose `weight_map` gives the files that hold each group.
"""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from tffs import errors
from tffs.checkpoint.formats import identify, registry, shards, zip_entries, zips
from tffs.checkpoint.formats.crc import ZIP_CRC32
from tffs.checkpoint.formats.enclosure import Enclosure
from tffs.checkpoint.formats.keras import hdf5, naming
from tffs.checkpoint.formats.keras.hdf5 import Contents, Place
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.nested import NestedCheckpoint, PlainTree, parse_json
from tffs.checkpoint.formats.store import Columns, Extent, Report, Request
from tffs.checkpoint.formats.window import Window
from tffs.vfs.files import RandomAccessFile

_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"
_MALFORMED = (*hdf5.MALFORMED, *zip_entries.MALFORMED, *shards.MALFORMED)


def open_source(source: Source, verify: bool) -> "KerasCheckpoint":
    return KerasCheckpoint(source.prefix)


class KerasCheckpoint(NestedCheckpoint):
    has_opaque_bytes = True
    has_numbered_layers = True

    def __init__(self, url: str) -> None:
        self.url = url
        self._shards: list[str] = []
        self._enclosure: Enclosure | None = None
        file = self.open_files.get(url)
        head = identify.head_of(file)
        is_archive = head.startswith(b"PK") or registry.by_name(url) is registry.KERAS
        self.format = "keras" if is_archive and not head.startswith(b"\x89HDF") else "hdf5"
        with self._parsing(file):
            if self.format == "keras":
                contents = self._read_archive(file)
            elif re.match(rb"\s*\{", head):
                contents = self._read_shards(file)
            else:
                contents = self._read_file(file)
            names = naming.readable_names(contents)
            if len(set(names.values())) < len(names):
                names = {path: "/".join(path) for path in names}
            tree = {names[path]: stored for path, stored in contents.datasets.items()}
            super().__init__(PlainTree(tree), contents.metadata)

    def files(self) -> list[str]:
        return [*self._shards, self.url]

    def columns(self, names: Sequence[str], max_size: int) -> Columns | None:
        """An archive's checksum is computed from requests, which would not hold these tensors."""
        return None if self._enclosure else super().columns(names, max_size)

    def fill(self, requests: Sequence[Request], report: Report) -> None:
        super().fill(requests, report)
        self.check_times(self.files())

    def verify_enclosing(self, filled: Sequence[Request]) -> None:
        super().verify_enclosing(filled)
        if self._enclosure:
            self._enclosure.verify(filled)

    def _parsing(self, file: RandomAccessFile) -> contextlib.AbstractContextManager[None]:
        what = ".keras file" if self.format == "keras" else "HDF5 file"
        return identify.parsing(file, self.format, what, _MALFORMED)

    def _place(self, url: str, start: int, size: int) -> Place:
        return Place(
            size,
            lambda: Window(self.open_files.get(url), start, size).read_exactly,
            lambda at, count: Extent(url, start + at, count),
        )

    def _read_file(self, file: RandomAccessFile) -> Contents:
        with self._parsing(file):
            return hdf5.read_contents(self._place(file.url, 0, file.size))

    def _read_shards(self, index: RandomAccessFile) -> Contents:
        fields = parse_json(index.size, partial(index.read, 0, index.size))
        listed = {
            group: [shards.url_beside(index.url, name) for name in _as_list(names)]
            for group, names in fields["weight_map"].items()
        }
        urls = {url for some in listed.values() for url in some}
        found = shards.read_each(self, urls, self._read_file)
        self._shards, merged = list(found), Contents({}, {}, set(), {})
        for contents in found.values():
            if repeated := merged.datasets.keys() & contents.datasets.keys():
                raise ValueError(f"{'/'.join(min(repeated))!r} is in two shards")
            merged.datasets.update(contents.datasets)
            merged.own_names.update(contents.own_names)
        groups = {"/".join(path[:-1]) for path in merged.datasets}
        if missing := {group.lstrip("/") for group in listed} - groups:
            raise ValueError(f"no shard holds {min(missing)!r}")
        return merged

    def _read_archive(self, file: RandomAccessFile) -> Contents:
        found = zips.Directory(Window(file)).members({_WEIGHTS, _CONFIG, _METADATA})
        members = {member.name: member for member in found}
        if _WEIGHTS not in members:
            raise errors.UnimplementedError(f"tffs reads a .keras file only if it has {_WEIGHTS}")

        def read_json(name: str) -> Any:
            if (member := members.get(name)) is None:
                return {}
            return parse_json(member.size, lambda: b"".join(member.parts(member.reader(file))))

        weights = members[_WEIGHTS]
        if weights.is_compressed:
            content = zips.Unpacker().content(weights, weights.reader(file)).data
            place = Place(weights.size, lambda: lambda at, size: content[at : at + size], None)
        else:
            place = self._place(self.url, weights.offset, weights.size)
            whole = Extent(self.url, weights.offset, weights.size, weights.checksum)
            self._enclosure = Enclosure(self.open_files, whole, ZIP_CRC32)
        contents = hdf5.read_contents(place)
        contents.metadata.update(read_json(_METADATA))
        if not contents.own_names:
            contents.own_names.update(naming.names_in_config(read_json(_CONFIG)))
        return contents


def _as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
