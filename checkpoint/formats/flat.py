"""What formats with a flat list of whole arrays share, and a note of what such a list cannot say.

The note is JSON. It holds the TF2 keys behind readable names, quantized dtypes, the object graph
and metadata, so that converting back gives the checkpoint that was there.
"""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tffs import errors
from tffs.checkpoint.formats.store import (
    Columns,
    Extent,
    OpenCheckpoint,
    Piece,
    TensorInfo,
    sorted_names,
)
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.vfs.parts import PartWriter


class Note(NamedTuple):
    keys: dict[str, str]
    """By stored name."""
    dtypes: dict[str, str]
    metadata: dict[str, Any]
    object_graph: bytes | None
    added: tuple[str, ...] = ()
    """Keys of the file's own metadata that tffs added for other readers, and does not show."""

    def encode(self) -> str | None:
        """Returns None if there is nothing to say."""
        graph = self.object_graph and base64.b64encode(self.object_graph).decode()
        fields = {name: v for name, v in (self._asdict() | {"object_graph": graph}).items() if v}
        return json.dumps(fields) if fields else None

    @classmethod
    def decode(cls, text: str | bytes | None) -> "Note":
        try:
            fields = json.loads(text or "{}")
            keys, kinds, metadata = (dict(fields.get(name, {})) for name in cls._fields[:3])
            if not all(isinstance(value, str) for value in (*keys.values(), *kinds.values())):
                raise ValueError("a name is not text")
            graph = base64.b64decode(fields.get("object_graph") or "")
            return cls(keys, kinds, metadata, graph or None, tuple(fields.get("added", ())))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise errors.DataLossError(f"the note that tffs left is malformed: {error}") from None


class Export(NamedTuple):
    """The tensors to write, under the names that they get in the file."""

    infos: list[TensorInfo]
    """In the order in which their values must be taken. The widest elements come first."""
    chunks: Callable[[TensorInfo], Iterator[Array]]
    """Yields a tensor's values in C order, as contiguous arrays in native byte order."""
    note: Note
    max_shard_size: int | None


class NewFile(NamedTuple):
    url: str
    size: int
    """An estimate."""
    write: Callable[[PartWriter], None]


class Exporter(Protocol):
    """The module of a format that tffs writes, other than the bundle."""

    def objection(self, info: TensorInfo, values: Callable[[], Array] | None = None) -> str | None:
        """Says why the format cannot hold a tensor, if it cannot."""

    def commit_points(self, url: str) -> list[str]:
        """Returns each file whose existence means that a checkpoint has this name."""

    def own_files(self, url: str) -> list[str]:
        """Returns the other files that belong to the checkpoint at a commit point, and no other."""

    def stray_files(self, url: str) -> list[str]:
        """Returns the files that tffs wrote for this name, and that nothing refers to."""

    def plan_files(self, url: str, export: Export) -> list[NewFile]:
        """Returns the files to write, in order. The last is one of the commit points."""


def unreadable(name: str) -> DType:
    """Returns a type that can be listed, but whose values tffs cannot read."""
    return DType(-1, name, 0)


class Stored(NamedTuple):
    """A file's tensors under their stored names, in columns with a row for each."""

    names: Sequence[str]
    dtypes: Sequence[DType]
    shapes: Sequence[Shape]
    sizes: Sequence[int]
    extent: Callable[[int], Extent]
    """Takes a row's number."""

    @classmethod
    def of(cls, tensors: Sequence[tuple[TensorInfo, Extent]]) -> Self:
        names, kinds, shapes, sizes = ([info[n] for info, _ in tensors] for n in range(4))
        return cls(names, kinds, shapes, sizes, lambda row: tensors[row][1])  # type: ignore[arg-type]


class FlatCheckpoint(OpenCheckpoint):
    """Shows whole tensors under the keys and dtypes that the note gives."""

    has_opaque_bytes = True

    def __init__(self, stored: Stored, note: Note, metadata: Mapping[str, Any]) -> None:
        self._metadata = {k: v for k, v in metadata.items() if k not in note.added} | note.metadata
        self._graph, self._extent = note.object_graph, stored.extent
        keys, self._dtypes, self._shapes, self._sizes = map(list[Any], stored[:4])
        for row, name in enumerate(stored.names if note.keys or note.dtypes else ()):
            keys[row] = note.keys.get(name, name)
            if name in note.dtypes and self._dtypes[row].name == note.dtypes[name][1:]:
                self._dtypes[row] = dtypes.as_dtype("q" + self._dtypes[row].name)
        if self._graph:  # It gets the last row.
            keys.append(OBJECT_GRAPH_KEY)
            self._dtypes.append(dtypes.STRING)
            self._shapes.append(())
            self._sizes.append(len(self._graph))
        self._rows: dict[str, int] = dict(zip(keys, count()))
        if len(self._rows) < len(keys):
            repeated = next(key for row, key in enumerate(keys) if self._rows[key] != row)
            raise errors.DataLossError("it is stored twice", tensor=repeated)
        self.names = sorted_names(self._rows)

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def info(self, name: str) -> TensorInfo:
        row = self._rows[name]
        return TensorInfo(name, self._dtypes[row], self._shapes[row], self._sizes[row], 0)

    def pieces(self, name: str) -> list[Piece]:
        row = self._rows[name]
        return [Piece(name, self._dtypes[row], boxes.whole(self._shapes[row]), self._locate(name))]

    def columns(self, names: Sequence[str], max_size: int) -> Columns:
        return columns_of(((*self.info(n)[1:3], self._locate(n)) for n in names), max_size)

    def _locate(self, name: str) -> Extent | Array:
        if self._graph and name == OBJECT_GRAPH_KEY:
            return np.array(self._graph, object)
        return self._extent(self._rows[name])


def columns_of(tensors: Iterable[tuple[DType, Shape, Any]], max_size: int) -> Columns:
    """Takes each tensor's dtype, shape and location, and keeps those that suit `Columns`."""
    numbers: dict[str, int] = {}
    kinds, shapes, cells = [], [], list[int]()
    for position, (dtype, shape, extent) in enumerate(tensors):
        is_extent = dtype.size and isinstance(extent, Extent)
        if is_extent and extent.size <= max_size and extent.is_plain:
            kinds.append(dtype)
            shapes.append(shape)
            cells += (position, numbers.setdefault(extent.url, len(numbers)), *extent[1:5])
    positions, files, offsets, sizes, sums, initials = np.array(cells, np.int64).reshape(-1, 6).T
    return Columns(
        positions,
        files,
        offsets,
        sizes,
        sums,
        initials,
        np.fromiter(kinds, object, len(kinds)),
        lambda some: [shapes[row] for row in some.tolist()],
        dict(enumerate(numbers)),
    )
