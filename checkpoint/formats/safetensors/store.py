"""A model's files: one, or shards and an index whose `weight_map` gives each tensor's file."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import probing, registry
from tffs.checkpoint.formats.flat import Export, FlatCheckpoint, NewFile, Note, Stored
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.registry import SHARD_INDEX_SUFFIX
from tffs.checkpoint.formats.safetensors import layout
from tffs.checkpoint.formats.shards import check_complete, read_each, read_index
from tffs.checkpoint.formats.store import Columns, TensorInfo
from tffs.registry import filesystem_for
from tffs.vfs.files import RandomAccessFile

objection = layout.objection

_SUFFIX = ".safetensors"
_FRAMEWORKS = "pt", "tf", "flax", "mlx"  # What transformers accepts as the metadata's `format`.


def open_source(source: Source, verify: bool) -> "SafetensorsCheckpoint":
    return SafetensorsCheckpoint(source.prefix)


class SafetensorsCheckpoint(FlatCheckpoint):
    format = "safetensors"

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            if registry.file_name(url).endswith(".json"):
                headers = self._read_shards()
            else:
                headers = {url: layout.read_header(self.open_files.get(url))}
            self._urls = list(headers)
            checksums = [header.checksums for header in headers.values()]
            metadata: dict[str, Any] = {}
            names, kinds, places = list[str](), list[layout.Kind](), [np.empty(0, layout.PLACE)]
            for number, header in enumerate(headers.values()):
                header.places["file"] = number
                metadata |= header.metadata
                names += header.names
                kinds += header.kinds
                places.append(header.places)
            self._places = np.concatenate(places)
            types, shapes = [kind.dtype for kind in kinds], [kind.shape for kind in kinds]
            extent = partial(layout.extent_of, self._urls, self._places, checksums)
            stored = Stored(names, types, shapes, self._places["size"].tolist(), extent)
            super().__init__(stored, Note.decode(metadata.pop(layout.NOTE_KEY, None)), metadata)
        except errors.TffsError as error:
            self.close()
            raise error.at(url)

    def files(self) -> list[str]:
        return list(dict.fromkeys([*self._urls, self.url]))

    def columns(self, names: Sequence[str], max_size: int) -> Columns:
        rows = list(map(self._rows.__getitem__, names))
        types = np.fromiter(map(self._dtypes.__getitem__, rows), object, len(rows))
        positions = np.flatnonzero([dtype.size for dtype in types.tolist()])
        chosen = np.array(rows, np.int64)[positions]
        is_small = self._places["size"][chosen] <= max_size
        positions, chosen = positions[is_small], chosen[is_small]
        files, offsets, sizes, checksums = (
            self._places[n][chosen] for n in layout.PLACE_FIELDS[:4]
        )
        return Columns(
            positions,
            files,
            offsets,
            sizes,
            checksums,
            np.broadcast_to(0, len(chosen)),
            types[positions],
            lambda some: map(self._shapes.__getitem__, chosen[some].tolist()),
            {number: self._urls[number] for number in set(files.tolist())},
        )

    def _read_shards(self) -> dict[str, layout.Header]:
        """The index decides: a tensor that it omits, or places in another shard, is not shown."""
        listed = read_index(self.open_files.get(self.url), self.format)
        headers = read_each(self, listed.values(), layout.read_header)
        for url, header in headers.items():
            is_shown = [listed.get(name) == url for name in header.names]
            headers[url] = header._replace(
                names=list(compress(header.names, is_shown)),
                kinds=list(compress(header.kinds, is_shown)),
                places=header.places[np.array(is_shown, bool)],
            )
        check_complete(listed, chain.from_iterable(one.names for one in headers.values()))
        return headers


def commit_points(url: str) -> list[str]:
    single = url.removesuffix(SHARD_INDEX_SUFFIX)
    return [single, single + SHARD_INDEX_SUFFIX]


def own_files(url: str) -> list[str]:
    """Returns the shards that an index lists and that are named after it. Others may be shared."""
    if not url.endswith(SHARD_INDEX_SUFFIX):
        return []
    return sorted(_named_after(url, _shards_listed_by(url)))


def stray_files(url: str) -> list[str]:
    """Returns the shards that tffs wrote under this name, and that no index beside them lists."""
    directory, stem = uri.split(_stem(url))
    strays = _named_after(url, (uri.join(directory, n) for n in probing.children(directory, stem)))
    for name in probing.children(directory, "") if strays else ():
        if f"{_SUFFIX}.index" in name:  # Also a backup, or a variant's.
            strays -= _shards_listed_by(uri.join(directory, name))

    def is_ours(shard: str) -> bool:
        with filesystem_for(shard).new_random_access_file(shard) as file:
            return layout.is_sealed(file)

    return sorted(filter(is_ours, strays))


def _shards_listed_by(index: str) -> set[str]:
    with filesystem_for(index).new_random_access_file(index) as file:
        return set(read_index(file, "safetensors").values())


def _named_after(url: str, files: Iterable[str]) -> set[str]:
    own = re.escape(_stem(url)) + r"(-[0-9a-f]{8})?-[0-9]{5}-of-[0-9]{5}" + re.escape(_SUFFIX)
    return set(filter(re.compile(own).fullmatch, files))


def plan_files(url: str, export: Export) -> list[NewFile]:
    """Shards never take the names of existing files, so the index is the one commit point."""
    metadata, note = _metadata(export.note)
    if not (export.max_shard_size or url.endswith(SHARD_INDEX_SUFFIX)):
        return [layout.plan_file(url, export.infos, export, metadata | note)]
    shards: list[list[TensorInfo]] = [[]]
    room = limit = export.max_shard_size or math.inf
    for info in export.infos:  # No tensor is ever split.
        if shards[-1] and info.nbytes > room:
            shards.append([])
            room = limit
        shards[-1].append(info)
        room -= info.nbytes
    urls = _unused_shard_urls(_stem(url), len(shards))
    files = [
        layout.plan_file(shard_url, shard, export, metadata | (note if shard is shards[0] else {}))
        for shard_url, shard in zip(urls, shards, strict=True)
    ]
    placed = zip((uri.split(shard_url)[1] for shard_url in urls), shards, strict=True)
    index = {
        "metadata": {"total_size": sum(info.nbytes for info in export.infos)},
        "weight_map": {info.name: file for file, shard in placed for info in shard},
    }
    content = json.dumps(index, indent=2).encode()
    return [*files, NewFile(commit_points(url)[1], len(content), lambda file: file.write(content))]


def plan_copy(url: str, index: RandomAccessFile, shards: list[str]) -> tuple[list[str], NewFile]:
    """Returns a new URL for each shard of a model that is copied to `url`, and their index."""
    urls = _unused_shard_urls(_stem(url), len(shards))
    names = {old: uri.split(new)[1] for old, new in zip(shards, urls, strict=True)}
    content = bytes(index.read(0, index.size, bulk=True))
    fields = json.loads(content)
    placed = {tensor: names[shard] for tensor, shard in read_index(index, "safetensors").items()}
    if placed != fields["weight_map"]:
        content = json.dumps(fields | {"weight_map": placed}, indent=2).encode()
    return urls, NewFile(commit_points(url)[1], len(content), lambda file: file.write(content))


def _stem(url: str) -> str:
    return url.removesuffix(SHARD_INDEX_SUFFIX).removesuffix(_SUFFIX)


def _metadata(note: Note) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the entries that every shard gets, and the note's entry, which one is enough for."""
    plain = {
        key: value
        for key, value in note.metadata.items()
        if isinstance(value, str) and key not in (layout.NOTE_KEY, layout.CHECKSUMS_KEY)
        if key != "format" or value in _FRAMEWORKS
    }
    rest = {key: value for key, value in note.metadata.items() if key not in plain}
    added = () if "format" in plain else ("format",)
    encoded = note._replace(metadata=rest, added=added).encode()
    return {"format": "pt"} | plain, {layout.NOTE_KEY: encoded} if encoded else {}


def _unused_shard_urls(stem: str, count: int) -> list[str]:
    endings = [f"-{n:05d}-of-{count:05d}{_SUFFIX}" for n in range(1, count + 1)]
    directory, name = uri.split(stem)
    if probing.children(directory, name).keys() & {name + ending for ending in endings}:
        stem += f"-{os.urandom(4).hex()}"
    return [stem + ending for ending in endings]
