"""safetensors: a little-endian 64-bit length, a JSON header of that length, and the payloads.

The header maps each name to `dtype`, `shape` and `data_offsets`, and `__metadata__` to strings.
Payloads tile the rest of the file exactly. A sharded model has an index, whose `weight_map` gives
each name's file.

The format has no checksums, so tffs puts its own first in the metadata, as base64 of 32-bit
little-endian CRC-32Cs: that of the rest of the header, then for each tensor in the header's order
its running checksum after each MiB and at its end. They count only after exactly the bytes of
`_SEAL`. A tool that saves the file again with this metadata writes other white space, so stale
checksums are ignored.
"""

import base64
import json
import math
import os
import re
import struct
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import identify, probing, registry
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.formats.flat import Export, FlatCheckpoint, NewFile, Note, Stored, unreadable
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.registry import SHARD_INDEX_SUFFIX
from tffs.checkpoint.formats.shards import MALFORMED, check_complete, read_each, read_index, unique
from tffs.checkpoint.formats.store import (
    NO_CHECKSUM,
    Chunks,
    Columns,
    Extent,
    TensorInfo,
    bytes_of,
    is_possible_shape,
    read_range,
)
from tffs.checkpoint.formats.summing import SummedExtent
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.registry import filesystem_for
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter

MAX_HEADER_SIZE = 100_000_000  # The reference library's limit.

_SUFFIX = ".safetensors"
_METADATA_KEY = "__metadata__"
_NOTE_KEY = "tffs"
_CHECKSUMS_KEY = "tffs.crc32c"
_SEAL = b'{"__metadata__":{"tffs.crc32c" \t: "'
_CHUNK_SIZE = 1 << 20
_LENGTH_SIZE = 8
_FRAMEWORKS = "pt", "tf", "flax", "mlx"  # What transformers accepts as the metadata's `format`.
_TAGS = {
    **{"bool": "BOOL", "uint8": "U8", "int8": "I8"},
    **{"float8_e5m2": "F8_E5M2", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
    **{"int16": "I16", "uint16": "U16", "float16": "F16", "bfloat16": "BF16"},
    **{"int32": "I32", "uint32": "U32", "float32": "F32"},
    **{"complex64": "C64", "float64": "F64", "int64": "I64", "uint64": "U64"},
}
_DTYPES = {tag: dtypes.as_dtype(name) for name, tag in _TAGS.items()}

_Sizes = TypeVar("_Sizes", int, Array)
_PLACE_FIELDS = "file", "offset", "size", "checksum", "first"
_PLACE = np.dtype([(name, np.int64) for name in _PLACE_FIELDS])
"""`first` is where a tensor's running checksums start among those of its file."""


class _Kind(NamedTuple):
    dtype: DType
    shape: Shape
    size: int | None
    """The bytes that the shape takes, or None for a dtype that tffs cannot read."""


class _Header(NamedTuple):
    """Tensors are in columns: making objects for each takes longer than loading a small one."""

    metadata: dict[str, Any]
    names: list[str]
    kinds: list[_Kind]
    places: Array
    checksums: Array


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
                headers = {url: _read_header(self.open_files.get(url))}
            self._urls = list(headers)
            checksums = [header.checksums for header in headers.values()]
            metadata: dict[str, Any] = {}
            names, kinds, places = list[str](), list[_Kind](), [np.empty(0, _PLACE)]
            for number, header in enumerate(headers.values()):
                header.places["file"] = number
                metadata |= header.metadata
                names += header.names
                kinds += header.kinds
                places.append(header.places)
            self._places = np.concatenate(places)
            types, shapes = [kind.dtype for kind in kinds], [kind.shape for kind in kinds]
            extent = partial(_extent, self._urls, self._places, checksums)
            stored = Stored(names, types, shapes, self._places["size"].tolist(), extent)
            super().__init__(stored, Note.decode(metadata.pop(_NOTE_KEY, None)), metadata)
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
        files, offsets, sizes, checksums = (self._places[n][chosen] for n in _PLACE_FIELDS[:4])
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

    def _read_shards(self) -> dict[str, _Header]:
        """The index decides: a tensor that it omits, or places in another shard, is not shown."""
        listed = read_index(self.open_files.get(self.url), self.format)
        headers = read_each(self, listed.values(), _read_header)
        for url, header in headers.items():
            is_shown = [listed.get(name) == url for name in header.names]
            headers[url] = header._replace(
                names=list(compress(header.names, is_shown)),
                kinds=list(compress(header.kinds, is_shown)),
                places=header.places[np.array(is_shown, bool)],
            )
        check_complete(listed, chain.from_iterable(one.names for one in headers.values()))
        return headers


def _extent(urls: list[str], places: Array, checksums: list[Array], row: int) -> Extent:
    file, offset, size, checksum, first = places.item(row)
    chunks = None
    if checksum != NO_CHECKSUM and size > _CHUNK_SIZE:
        running = checksums[file][first : first + _chunk_count(size)]
        chunks = Chunks(_CHUNK_SIZE, np.concatenate([[0], running]))
    return Extent(urls[file], offset, size, checksum, chunks=chunks)


def _read_header(file: RandomAccessFile) -> _Header:
    with identify.parsing(file, "safetensors", "safetensors file", (*MALFORMED, OverflowError)):
        length = int.from_bytes(file.read(0, _LENGTH_SIZE, bulk=True), "little")
        base = _LENGTH_SIZE + length
        if length > MAX_HEADER_SIZE or base > file.size:
            raise ValueError(f"its header claims {length} bytes")
        text = bytes(read_range(file, _LENGTH_SIZE, length))
        entries = _Entries()
        header = json.loads(text.decode(), object_pairs_hook=entries.take)
        metadata = dict(header.pop(_METADATA_KEY, None) or {})
        names, kinds, places = list(header), entries.kinds, entries.places(header)
        _check_tiling(names, places, base, file.size)
        places["offset"] += base
        encoded, checksums = metadata.pop(_CHECKSUMS_KEY, ""), np.empty(0, "<u4")
        if text.startswith(_SEAL):
            checksums = np.frombuffer(base64.b64decode(encoded), "<u4")
            _add_checksums(places, checksums, text[len(_SEAL) + len(encoded) :])
    return _Header(metadata, names, kinds, places, checksums)


class _Entries:
    """Collects a header's entries as they are parsed.

    Keeping their dicts and lists until the end would double the time, in garbage collections.
    """

    _TAKEN = object()

    def __init__(self) -> None:
        self.kinds: list[_Kind] = []
        self._bounds: list[int] = []
        self._known: dict[tuple[Any, ...], _Kind] = {}

    def take(self, pairs: list[tuple[str, Any]]) -> object:
        """An `object_pairs_hook` that takes a sound entry, and returns any other object."""
        fields = unique(pairs)
        if type(bounds := fields.get("data_offsets")) is not list:
            return fields
        key, (start, stop) = (fields["dtype"], *fields["shape"]), bounds
        if (kind := self._known.get(key)) is None:
            if not is_possible_shape(shape := key[1:]):
                return fields
            dtype = _DTYPES.get(key[0]) or unreadable(str(key[0]))
            size = math.prod(shape) * dtype.size if dtype.size else None
            kind = self._known[key] = _Kind(dtype, shape, size)
        is_sound = type(start) is type(stop) is int and 0 <= start <= stop
        if not is_sound or kind.size not in (stop - start, None):
            return fields
        self.kinds.append(kind)
        self._bounds += bounds
        return self._TAKEN

    def places(self, header: dict[str, Any]) -> Array:
        """Raises unless the entries that were taken are just those of the header."""
        for name, entry in header.items():
            if entry is not self._TAKEN:
                raise ValueError(f"the shape and offsets of {name!r} do not agree")
        starts, stops = np.array(self._bounds, np.int64).reshape(-1, 2).T
        if len(starts) != len(header):
            raise ValueError("an entry lies within another")
        places = np.zeros(len(header), _PLACE)
        places["offset"], places["size"], places["checksum"] = starts, stops - starts, NO_CHECKSUM
        return places


def _check_tiling(names: list[str], places: Array, base: int, file_size: int) -> None:
    order = np.lexsort((places["size"], places["offset"]))
    bounds = np.concatenate([[0], places["size"][order].cumsum()])
    if len(misplaced := np.flatnonzero(places["offset"][order] != bounds[:-1])):
        name = names[order[misplaced[0]]]
        raise ValueError(f"{name!r} overlaps another tensor, or follows a gap")
    if (end := base + int(bounds[-1])) != file_size:
        raise ValueError(f"its tensors end at byte {end}, but it has {file_size}")


def _chunk_count(size: _Sizes) -> _Sizes:
    return -(-size // _CHUNK_SIZE)


def _add_checksums(places: Array, checksums: Array, rest_of_header: bytes) -> None:
    counts = _chunk_count(places["size"])
    if len(checksums) != 1 + counts.sum() or checksums[0] != crc(rest_of_header):
        raise ValueError("its header fails its checksum")
    lasts = counts.cumsum()
    places["first"] = lasts - counts + 1
    places["checksum"] = np.where(counts > 0, checksums[lasts], 0)


def objection(info: TensorInfo, values: object = None) -> str | None:
    if info.name == _METADATA_KEY:
        return "its name"
    return None if _tag_of(info) else info.dtype.name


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
            return file.read(_LENGTH_SIZE, len(_SEAL)) == _SEAL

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
        return [_plan_file(url, export.infos, export, metadata | note)]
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
        _plan_file(shard_url, shard, export, metadata | (note if shard is shards[0] else {}))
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


def _tag_of(info: TensorInfo) -> str | None:
    return _TAGS.get(info.dtype.name.removeprefix("q"))


def _stem(url: str) -> str:
    return url.removesuffix(SHARD_INDEX_SUFFIX).removesuffix(_SUFFIX)


def _metadata(note: Note) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the entries that every shard gets, and the note's entry, which one is enough for."""
    plain = {
        key: value
        for key, value in note.metadata.items()
        if isinstance(value, str) and key not in (_NOTE_KEY, _CHECKSUMS_KEY)
        if key != "format" or value in _FRAMEWORKS
    }
    rest = {key: value for key, value in note.metadata.items() if key not in plain}
    added = () if "format" in plain else ("format",)
    encoded = note._replace(metadata=rest, added=added).encode()
    return {"format": "pt"} | plain, {_NOTE_KEY: encoded} if encoded else {}


def _unused_shard_urls(stem: str, count: int) -> list[str]:
    endings = [f"-{n:05d}-of-{count:05d}{_SUFFIX}" for n in range(1, count + 1)]
    directory, name = uri.split(stem)
    if probing.children(directory, name).keys() & {name + ending for ending in endings}:
        stem += f"-{os.urandom(4).hex()}"
    return [stem + ending for ending in endings]


def _plan_file(
    url: str, infos: Sequence[TensorInfo], export: Export, metadata: dict[str, str]
) -> NewFile:
    header: dict[str, Any] = {_METADATA_KEY: {_CHECKSUMS_KEY: "", **metadata}}
    size = 0
    for info in infos:
        offsets = [size, size := size + info.nbytes]
        header[info.name] = {"dtype": _tag_of(info), "shape": info.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    rest = text[text.index(b':""') + 2 :]  # From the quote that closes the checksums.
    count = 1 + sum(_chunk_count(info.nbytes) for info in infos)
    length = len(_SEAL) + len(base64.b64encode(bytes(4 * count))) + len(rest)
    rest += b" " * (-length % _LENGTH_SIZE)
    length += -length % _LENGTH_SIZE
    if length > MAX_HEADER_SIZE:
        cause = f"the header would exceed {MAX_HEADER_SIZE} bytes; set a maximum shard size"
        raise errors.InvalidArgumentError(cause, url)
    return NewFile(url, _LENGTH_SIZE + length + size, partial(_write, infos, export, length, rest))


def _write(
    infos: Sequence[TensorInfo], export: Export, length: int, rest: bytes, file: PartWriter
) -> None:
    file.hold_head(_LENGTH_SIZE + length)
    checksums = [crc(rest)]
    for info in infos:
        extent = SummedExtent(file, _CHUNK_SIZE)
        for data in map(bytes_of, export.chunks(info)):
            extent.write(data)
        checksums += extent.running_checksums()
    encoded = base64.b64encode(struct.pack(f"<{len(checksums)}I", *checksums))
    file.fill_head(length.to_bytes(_LENGTH_SIZE, "little") + _SEAL + encoded + rest)
