"""What formats that store a tree of Python containers share: naming its leaves, and nesting."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tffs import errors
from tffs.checkpoint.formats.flat import columns_of, unreadable
from tffs.checkpoint.formats.store import (
    Columns,
    OpenCheckpoint,
    Piece,
    Report,
    Request,
    TensorInfo,
    is_possible_shape,
    sorted_names,
)
from tffs.checkpoint.objects.keys import Path
from tffs.checkpoint.objects.nodes import PathBudget
from tffs.checkpoint.objects.placeholder import Placeholder
from tffs.checkpoint.objects.python_types import rebuild_leaf
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import DType, Shape
from tffs.ops import Bytes

MAX_DEPTH = 100
MAX_ENTRIES = 1_000_000
"""Of containers and leaves together."""
MAX_JSON_SIZE = 64 << 20

ROOT_NAME = "value"
"""The tensor's name if the tree is one leaf."""

_NUMERIC_DTYPES = {one.name: one for one in (*dtypes.ALL, dtypes.E8M0) if one.size}


@dataclass(slots=True, eq=False)
class Stored:
    """A leaf whose values stay in storage until they are read."""

    dtype: DType
    shape: Shape
    parts: Sequence[tuple[Box, Any]]
    """Each box's location: an `Extent`, its values, or a function that fills a `Request`.
    A format that overrides `locate` may have others."""
    python_type: str = ""
    """What the tree holds, as `objects.python_types` names it. By default, an array."""
    stored_size: int = 0
    """Only for a dtype whose elements have no fixed size."""


def checked_shape(lengths: Any) -> Shape:
    """Returns a shape that a file states. Raises `ValueError` unless an array can have it."""
    if not is_possible_shape(shape := tuple(lengths)):
        raise ValueError("an array has an impossible shape")
    return shape


def numeric_dtype(name: str) -> DType:
    """Returns the type that NumPy or ml_dtypes calls by this name, or else an unreadable one."""
    return _NUMERIC_DTYPES.get(name) or unreadable(name[:32])


def check_limits(entries: int, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise errors.ResourceExhaustedError(f"its nesting exceeds the limit of {MAX_DEPTH} levels")
    if entries > MAX_ENTRIES:
        raise errors.ResourceExhaustedError(f"it exceeds the limit of {MAX_ENTRIES:,} entries")


def parse_json(size: int, read: Callable[[], Bytes]) -> Any:
    """Calls `read` only if `size` is within the limit."""
    if size > MAX_JSON_SIZE:
        cause = f"its JSON exceeds the limit of {MAX_JSON_SIZE >> 20} MiB"
        raise errors.ResourceExhaustedError(cause)
    return json.loads(bytes(read()))


@dataclass(slots=True, eq=False)
class Slot:
    """Where a tree has a tensor."""

    name: str


class NamedTree:
    """A tree whose tensors have been taken out and named. A subclass's walk sets `root`."""

    root: Any
    """A copy of the tree, with a `Slot` in the place of each tensor."""

    def __init__(self) -> None:
        self.leaves: dict[str, Stored] = {}
        self._spellings: dict[str, int] = {}

    def add(self, name: str, leaf: Stored) -> Slot:
        name = self.unused(name, self.leaves)
        self.leaves[name] = leaf
        return Slot(name)

    def unused(self, name: str, taken: Mapping[Any, Any]) -> str:
        """Adds `#2`, `#3` and so on to a name that is taken, since `a/b` can be one key or two."""
        unused = name
        while unused in taken:
            count = self._spellings[name] = self._spellings.get(name, 1) + 1
            unused = f"{name}#{count}"
        return unused

    def nest(self, tensors: Mapping[str, Any]) -> Any:
        """Returns a new tree, with these values for its tensors."""

        def fill(node: Any) -> Any:
            if isinstance(node, Slot):
                return rebuild_leaf(self.leaves[node.name].python_type, tensors[node.name])
            if isinstance(node, Placeholder):
                return Placeholder(node.name, fill(node.contents))
            if isinstance(node, dict):
                return {key: fill(child) for key, child in node.items()}
            return type(node)(map(fill, node)) if type(node) in (list, tuple, set) else node

        return fill(self.root)


class PlainTree(NamedTree):
    """Takes each leaf of dicts, lists and tuples for a tensor, named by its path.

    A leaf is a `Stored`, None, which is no tensor, or a Python number, `str` or `bytes`.
    """

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self._entries = 0
        self._budget = PathBudget(errors.ResourceExhaustedError, "that is the limit")
        self.root = self._walk(tree, (), 0)

    def _walk(self, node: Any, path: Path, size: int) -> Any:
        self._entries += 1
        check_limits(self._entries, len(path))
        if node is None:
            return None
        if not isinstance(node, (dict, list, tuple)):
            leaf = node if isinstance(node, Stored) else _as_scalar(node)
            return self.add("/".join(path) if path else ROOT_NAME, leaf)
        children = {
            key: self._walk(child, *self._budget.extend(path, size, str(key)))
            for key, child in (node.items() if isinstance(node, dict) else enumerate(node))
        }
        return children if isinstance(node, dict) else type(node)(children.values())


class NestedCheckpoint(OpenCheckpoint):
    """Shows the leaves of a tree as tensors."""

    def __init__(self, tree: NamedTree, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._tree = tree
        self._leaves = tree.leaves
        self.names = sorted_names(tree.leaves)

    def __contains__(self, name: str) -> bool:
        return name in self._leaves

    def info(self, name: str) -> TensorInfo:
        leaf = self._leaves[name]
        nbytes = math.prod(leaf.shape) * leaf.dtype.size or leaf.stored_size
        slice_count = len(leaf.parts) if len(leaf.parts) > 1 else 0
        return TensorInfo(name, leaf.dtype, leaf.shape, nbytes, slice_count)

    def locate(self, name: str) -> Sequence[tuple[Box, Any]]:
        """Returns a tensor's parts, for a format that finds them only once they are read."""
        return self._leaves[name].parts

    def pieces(self, name: str) -> list[Piece]:
        dtype = self._leaves[name].dtype
        return [Piece(name, dtype, box, location) for box, location in self.locate(name)]

    def columns(self, names: Sequence[str], max_size: int) -> Columns | None:
        def located(name: str) -> tuple[DType, Shape, Any]:
            leaf = self._leaves[name]
            try:
                parts = self.locate(name)
            except (errors.DataLossError, errors.UnimplementedError):
                parts = ()  # The planned read reports it.
            is_whole = len(parts) == 1 and parts[0][0].shape == leaf.shape
            return leaf.dtype, leaf.shape, parts[0][1] if is_whole else None

        return columns_of(map(located, names), max_size)

    def fill(self, requests: Sequence[Request], report: Report) -> None:
        for request in requests:
            location = request.piece.location
            try:
                location(request) if callable(location) else request.deliver(location)
            except (errors.DataLossError, errors.UnimplementedError) as fault:
                report(fault.at(self.url, request.piece.name))

    def nest(self, tensors: Mapping[str, Any]) -> Any:
        return self._tree.nest(tensors)


def _as_scalar(value: bool | int | float | complex | str | bytes) -> Stored:
    if isinstance(value, str | bytes):
        text = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        dtype, array, size = dtypes.STRING, np.array(text, object), len(text)
    else:
        array = np.array(value)
        dtype, size = dtypes.as_dtype(array.dtype), 0
    return Stored(dtype, (), [(boxes.whole(()), array)], type(value).__name__, size)
