"""Folders that `torch.distributed.checkpoint` wrote.

`.metadata` is a pickle without a checksum. By flattened name, it gives each tensor's dtype, shape
and chunks, the path that the name had in the state, and the range of a `.distcp` file that holds
each chunk or other value. Each such range is a whole `torch.save` archive.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from tffs import errors
from tffs.checkpoint.formats import identify, registry, shards
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.nested import Stored, checked_shape
from tffs.checkpoint.formats.pytorch import opcodes, tensors, unpickler
from tffs.checkpoint.formats.pytorch.contents import Contents
from tffs.checkpoint.formats.pytorch.records import KnownPickles, Record, parsing
from tffs.checkpoint.formats.pytorch.store import PickledCheckpoint
from tffs.checkpoint.formats.pytorch.unpickler import Budget
from tffs.checkpoint.formats.store import Columns, Extent, Piece, read_range
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.tensors.boxes import Box, Selection, intersect
from tffs.checkpoint.tensors.dtypes import Shape
from tffs.registry import filesystem_for
from tffs.vfs.open_files import OpenFiles
from tffs.vfs.stamp import current_stamp, stamp_of

_WHAT = "torch.distributed.checkpoint file"
_END_SIZE = 1536  # Either end of a chunk's archive: all but its values.
_CHUNK_STEPS = 2000
_STEPS_PER_BYTE = 2  # Of `.metadata`, which grows with the number of ranks.


class _Place(NamedTuple):
    url: str
    offset: int
    size: int


def open_source(source: Source, verify: bool) -> "DistributedCheckpoint":
    return DistributedCheckpoint(source.prefix)


class DistributedCheckpoint(PickledCheckpoint):
    format = "dcp"
    has_opaque_bytes = False

    def __init__(self, url: str) -> None:
        self.url = url
        self._fs = fs = filesystem_for(url)
        self._located: dict[str, list[tuple[Box, Extent]]] = {}
        self._chunk_pickles: KnownPickles = {}  # Chunks of one shape have the same.

        def check_metadata() -> None:
            """A later save has data files of the same names, whose checksums hold too."""
            if current_stamp(fs, url) != stamp:
                raise errors.replaced(url)

        self._check_metadata, self.open_files = check_metadata, OpenFiles(fs, check_metadata)
        with fs.new_random_access_file(url) as file, parsing(file, self.format, _WHAT):
            opcodes.check_size(file.size)
            content = read_range(file, 0, file.size)
            budget = Budget(unpickler.MAX_STEPS + _STEPS_PER_BYTE * file.size)
            stamp = stamp_of(file, content)
            fields = unpickler.loads(io.BytesIO(content), budget, lambda _: None).state
            values = self._read_values(fields, budget)
            state = _unflatten(values, fields.get("planner_data") or {}, budget)
            super().__init__(Contents(state, budget))

    def files(self) -> list[str]:
        return [*self._data_urls, self.url]

    def check_current(self) -> None:
        self._check_metadata()
        super().check_current()

    def columns(self, names: Sequence[str], max_size: int) -> Columns | None:
        """Every bulk read starts here, so all of its chunks are found at once."""
        self._find_chunks(names)
        return super().columns(names, max_size)

    def locate(self, name: str) -> Sequence[tuple[Box, Any]]:
        if not _is_chunked(self._leaves[name]):
            return super().locate(name)
        if name not in self._located and (faults := self._find_chunks([name])):
            raise faults[0]
        return self._located[name]

    def pieces_near(self, name: str, selection: Selection) -> list[Piece]:
        """Finding a chunk costs two requests, and a rank needs few of a tensor's chunks."""
        leaf = self._leaves[name]

        def piece(chunk: tuple[Box, _Place]) -> Piece:
            return Piece(name, leaf.dtype, chunk[0], self._extent(leaf, *chunk))

        return self._fs.run_requests(piece, (c for c in leaf.parts if intersect(c[0], selection)))

    def _read_values(self, fields: dict[str, Any], budget: Budget) -> dict[str, Any]:
        """Returns a `Stored` for each tensor, and reads every other value."""
        places = {}
        for index, stored in fields["storage_data"].items():
            if not isinstance(name := index.state["fqn"], str):
                raise ValueError("a name is not text")
            corner = tensors.sizes(index.state.get("offset") or ())
            places[name, corner] = self._place(stored.state)
        self._data_urls = sorted({place.url for place in places.values()})
        values: dict[str, Any] = {}

        def read(name: str) -> None:
            with parsing(self.open_files.get(places[name, ()].url), self.format, _WHAT):
                values[name] = self._record(places[name, ()], budget).value

        for name, entry in fields["state_dict_metadata"].items():
            if entry.name.endswith(".BytesStorageMetadata"):
                values[name] = None
                continue
            budget.spend_on(entry.state["chunks"])
            values[name] = _describe(name, entry.state, places)
        self._fs.run_requests(read, [name for name, value in values.items() if value is None])
        return values

    def _place(self, fields: dict[str, Any]) -> _Place:
        if fields.get("transform_descriptors"):
            raise errors.UnimplementedError(
                "its data went through a stream extension, such as compression; save it without"
            )
        url = shards.url_beside(self.url, fields["relative_path"])
        return _Place(url, *tensors.sizes((fields["offset"], fields["length"])))

    def _record(self, place: _Place, budget: Budget, known: KnownPickles | None = None) -> Record:
        file = self.open_files.get(place.url)
        if place.offset + place.size > file.size:
            raise ValueError(f"it should reach byte {place.offset + place.size}")
        window = Window(file, place.offset, place.size)
        head = window.keep(0, place.size if place.size <= 2 * _END_SIZE else _END_SIZE)
        if not head.startswith(b"PK"):
            other = registry.by_magic(identify.head_of(file))
            if other and other.name == "safetensors":
                cause = "its chunks are in safetensors form; save it in the default form"
                raise errors.UnimplementedError(cause)
        return Record(window, budget, _END_SIZE, known)

    def _find_chunks(self, names: Sequence[str]) -> list[errors.TffsError]:
        """Locates the chunks of these tensors. Returns the faults of those that it could not."""
        faults: list[errors.TffsError] = []
        pending = (name for name in names if name not in self._located)
        found: dict[str, list[tuple[Box, Extent]]]
        found = {name: [] for name in pending if _is_chunked(self._leaves[name])}

        def find(chunk: tuple[str, Box, _Place]) -> None:
            name, box, place = chunk
            try:
                found[name].append((box, self._extent(self._leaves[name], box, place)))
            except (errors.DataLossError, errors.UnimplementedError) as fault:
                faults.append(fault.at(place.url, name))
            except errors.NotFoundError:
                cause = "the data file is missing; copy every .distcp file along with .metadata"
                faults.append(errors.DataLossError(cause, place.url, name))

        self._fs.run_requests(find, [(n, *part) for n in found for part in self._leaves[n].parts])
        failed = {fault.tensor for fault in faults}
        self._located |= {name: parts for name, parts in found.items() if name not in failed}
        return faults

    def _extent(self, leaf: Stored, box: Box, place: _Place) -> Extent:
        with parsing(self.open_files.get(place.url), self.format, _WHAT):
            record = self._record(place, Budget(_CHUNK_STEPS), self._chunk_pickles)
            tensor = tensors.recognise(record.value)
            if (tensor.shape, tensor.dtype.name) != (box.shape, leaf.dtype.name):
                raise ValueError("a chunk's shape or dtype disagrees with .metadata")
            record.locate()
            return record.extent(tensor, self._unpacker)


def _is_chunked(leaf: Stored) -> bool:
    """False for a tensor within one of the other values, which are read on opening."""
    return not leaf.parts or isinstance(leaf.parts[0][1], _Place)


def _describe(name: str, fields: dict[str, Any], places: dict[tuple[str, Shape], _Place]) -> Stored:
    """Returns a tensor with its chunks, apart from the empty ones of ranks that hold no part."""
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype, shape = tensors.dtype_named(dtype.name), checked_shape(fields["size"])
    chunks = []
    for chunk in fields["chunks"]:
        box = Box(tensors.sizes(chunk.state["offsets"]), tensors.sizes(chunk.state["sizes"]))
        if box.volume:
            if any(at + n > end for at, n, end in zip(box.start, box.shape, shape, strict=True)):
                raise ValueError(f"a chunk of {name!r} lies outside it")
            chunks.append((box, places[name, box.start]))
    return Stored(dtype, shape, chunks)


def _unflatten(values: dict[str, Any], paths: Any, budget: Budget) -> Any:
    """Returns the state as it was nested. In a path, an integer is a position in a list."""

    class Branch(dict[str | int, Any]):
        pass

    def finish(node: Any) -> Any:
        if not isinstance(node, Branch):
            return node
        if node and node.keys() == set(range(len(node))):
            return [finish(node[position]) for position in range(len(node))]
        return {key: finish(child) for key, child in node.items()}

    root = Branch()
    for name, value in values.items():
        path = paths.get(name, (name,)) if isinstance(paths, dict) else (name,)
        budget.spend_on(path)
        if not all(type(key) is str or tensors.sizes([key]) for key in path):
            raise ValueError(f"the path of {name!r} is malformed")
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, Branch())
        if not isinstance(node, Branch) or node.setdefault(path[-1], value) is not value:
            raise ValueError(f"the path of {name!r} is taken")
    return finish(root)
