"""One tree that Orbax saved: a checkpoint, or one item of a checkpoint that has several.

`_METADATA` lists each leaf's path and type. An array's keys start with its path, joined by dots.
Strings are in `_strings.json`. Early versions kept the tree and its small values in the
MessagePack file `checkpoint`, with a placeholder for each other array.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tffs import errors
from tffs.checkpoint.formats import msgpack_tree
from tffs.checkpoint.formats.flat import unreadable
from tffs.checkpoint.formats.nested import Stored, check_limits, parse_json
from tffs.checkpoint.formats.orbax import stores, zarr
from tffs.checkpoint.formats.orbax.chunks import Decoder
from tffs.checkpoint.formats.orbax.stores import Value
from tffs.checkpoint.formats.step_folders import AGGREGATE
from tffs.checkpoint.formats.store import Extent, check_sharing
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import Shape
from tffs.registry import filesystem_for
from tffs.runtime.caching import cached_property
from tffs.vfs.open_files import OpenFiles

METADATA = "_METADATA"

_STRINGS = "_strings.json"
_PLACEHOLDER = "PLACEHOLDER://"
_IN_SEQUENCE = 1
_EMPTY: dict[str, Callable[[], Any]] = {"Dict": dict, "List": list, "Tuple": tuple}
_NOTHING = "None", "NamedTuple", "placeholder"
_ARRAYS = "jax.Array", "np.ndarray", "scalar"


def read_json(open_files: OpenFiles, folder: str, name: str) -> Any:
    """Returns None if the file is missing."""
    if (file := stores.find_file(open_files, folder, name)) is None:
        return None
    with errors.at(file.url):
        return parse_json(file.size, partial(stores.content_of, open_files, file))


@dataclass
class _Array:
    """A leaf whose chunks are being looked up."""

    name: str
    kind: str
    layout: zarr.Layout | None = None
    chunks: list[tuple[Box, Value | None]] = field(default_factory=list)


class _Sequence(dict[int, Any]):
    """A list whose members arrive in any order."""


class TreeReader:
    def __init__(self, open_files: OpenFiles, folder: str, decoder: Decoder) -> None:
        self._open_files = open_files
        self._folder = folder
        self._decoder = decoder
        self._arrays: list[_Array] = []
        self._database: dict[str, Value] | None = None
        self.fields = read_json(open_files, folder, METADATA)
        """Of `_METADATA`, or None."""

    @property
    def is_tree(self) -> bool:
        return self.fields is not None or self._aggregate is not None

    def data_files(self) -> set[str]:
        values = (value for array in self._arrays for _, value in array.chunks)
        return {value.url for value in values if isinstance(value, Extent)}

    def read(self) -> Any:
        """Returns the tree, with a `Stored` for each array."""
        if self.fields is None:
            tree = _map_leaves(self._from_placeholder, self._aggregate)
        else:
            tree = self._from_metadata()
        if self._arrays:
            self._find_chunks()
        return _map_leaves(self._finished, tree)

    @cached_property
    def _aggregate(self) -> Any:
        file = stores.find_file(self._open_files, self._folder, AGGREGATE)
        return file and msgpack_tree.read_tree(self._open_files.get(file.url))

    @cached_property
    def _strings(self) -> Any:
        return read_json(self._open_files, self._folder, _STRINGS)

    def _from_placeholder(self, leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            self._arrays.append(leaf := _Array(leaf.removeprefix(_PLACEHOLDER), "np.ndarray"))
        return leaf

    def _from_metadata(self) -> Any:
        root: dict[Any, Any] = {}
        check_limits(len(self.fields["tree_metadata"]))
        for entry in self.fields["tree_metadata"].values():
            steps = entry["key_metadata"]
            check_limits(0, len(steps))
            parent, key, path = root, None, []
            for step in steps:
                is_listed = step["key_type"] == _IN_SEQUENCE
                parent = parent.setdefault(key, _Sequence() if is_listed else {})
                path.append(key := int(step["key"]) if is_listed else step["key"])
            parent[key] = self._leaf(path, entry["value_metadata"])
        return root.get(None, {})

    def _leaf(self, path: list[Any], fields: Any) -> Any:
        kind, name = fields["value_type"], ".".join(map(str, path))
        if kind in _EMPTY or kind in _NOTHING:
            return _EMPTY[kind]() if kind in _EMPTY else None
        if fields.get("skip_deserialize"):
            value = self._aggregate
            for key in path:
                value = value[key if isinstance(value, list | tuple) or key in value else str(key)]
            return value
        if kind == "string":  # TensorStore takes the name for a JSON pointer.
            value = self._strings
            for key in name.split("/"):
                value = value[key.replace("~1", "/").replace("~0", "~")]
            return value
        self._arrays.append(array := _Array(name, str(kind)))
        return array

    def _find_chunks(self) -> None:
        if manifest := stores.find_file(self._open_files, self._folder, stores.MANIFEST):
            self._database = stores.read_database(self._open_files, self._folder, manifest)
        run_requests = filesystem_for(self._folder).run_requests
        run_requests(self._describe, self._arrays)
        described = [(a, a.layout) for a in self._arrays if a.layout and not a.layout.objection]
        check_limits(sum(layout.chunk_count for _, layout in described))
        keys = ((array, layout, *key) for array, layout in described for key in layout.cells())
        run_requests(lambda one: self._add_chunks(*one), keys)
        absent = stored = 0
        for array, layout in described:
            array.chunks.sort(key=lambda chunk: chunk[0])
            absent += sum(box.volume for box, v in array.chunks if v is None) * layout.dtype.size
            stored += sum(stores.size_of(v) for _, v in array.chunks if v is not None)
        check_sharing(absent, stored)

    def _find(self, key: str) -> Value | None:
        if self._database is None:
            return stores.find_file(self._open_files, self._folder, key)
        return self._database.get(key)

    def _describe(self, array: _Array) -> None:
        version = 3 if (self.fields or {}).get("use_zarr3") else 2
        if (value := self._find(f"{array.name}/{zarr.DESCRIPTIONS[version]}")) is not None:
            array.layout = zarr.parse(stores.content_of(self._open_files, value))
        elif array.kind in _ARRAYS:
            cause = f"the Orbax array {array.name!r} is missing; copy the whole folder"
            raise errors.DataLossError(cause, self._folder)

    def _add_chunks(self, array: _Array, layout: zarr.Layout, key: str, corner: Shape) -> None:
        read = partial(stores.content_of, self._open_files)
        chunks = layout.chunks_in(self._find(f"{array.name}/{key}"), corner, read)
        if (self.fields or {}).get("store_array_data_equal_to_fill_value"):
            chunks = [chunk for chunk in chunks if chunk[1] is not None]  # The others were lost.
        array.chunks.extend(chunks)

    def _finished(self, leaf: Any) -> Any:
        if not isinstance(leaf, _Array):
            return leaf
        if leaf.layout is None:  # The user's own handler saved it.
            return Stored(unreadable(leaf.kind[:32]), (), [])
        stored = leaf.layout.stored(leaf.chunks, self._decoder)
        if leaf.kind == "scalar" and stored.dtype.size and not stored.shape:
            number = stored.dtype.dtype.type(0).item()
            return replace(stored, python_type=type(number).__name__)
        return stored


def _map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, _Sequence):
        is_whole = node.keys() == set(range(len(node)))
        node = [node[position] for position in range(len(node))] if is_whole else dict(node)
    if isinstance(node, dict):
        return {key: _map_leaves(function, child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_map_leaves(function, child) for child in node)
    return function(node)
