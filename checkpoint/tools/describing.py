"""Listing a checkpoint: its tensors, their readable names, and where the bytes are."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tffs import uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats.listing import natural_key
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Patterns
from tffs.checkpoint.reading.reader import CheckpointReader

_MAX_TREE_DEPTH = 100
_SEPARATOR = re.compile(r"(/|(?<=\w)\.(?=\w))")


class Totals(NamedTuple):
    """The count and size of a group of tensors."""

    tensors: int
    elements: int
    nbytes: int


@dataclass
class Branch:
    """All the tensors whose names start with the same components."""

    tensors: int = 0
    nbytes: int = 0
    children: dict[str, "Branch"] = field(default_factory=dict)
    info: TensorInfo | None = None
    """The tensor with exactly this name, if there is one."""
    separator: str = "/"
    """What joins its name to its parent's."""

    def in_name_order(self) -> list[tuple[str, "Branch"]]:
        """Returns the children sorted by name, with `layer_2` before `layer_10`."""
        return sorted(self.children.items(), key=lambda child: natural_key(child[0]))


@dataclass(frozen=True)
class Description:
    """The result of `describe`: what a checkpoint holds, without its values."""

    prefix: str
    format: str
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    readable_names: dict[str, str]
    """By key, for the keys that have one."""
    optimizer_keys: set[str]
    moving_average_keys: set[str]

    def totals(self) -> dict[str, Totals]:
        """Returns totals for `all`, and for the `model`, `optimizer` and `moving_averages` apart.

        The object graph counts only in `all`.
        """
        parts = {"optimizer": self.optimizer_keys, "moving_averages": self.moving_average_keys}
        apart = {OBJECT_GRAPH_KEY}.union(*parts.values())
        others = [info for info in self.tensors if info.name in apart]
        everything = _total(self.tensors)
        model = Totals(*(a - b for a, b in zip(everything, _total(others), strict=True)))
        return {"all": everything, "model": model} | {
            part: _total([info for info in others if info.name in keys])
            for part, keys in parts.items()
        }

    def in_name_order(self, *, readable: bool = True) -> list[TensorInfo]:
        """Returns the tensors sorted by name, with `layer_2` before `layer_10`."""
        names = self.readable_names if readable else {}
        return sorted(self.tensors, key=lambda info: natural_key(names.get(info.name, info.name)))

    def tree(self, depth: int | None = None, *, readable: bool = True) -> Branch:
        """Returns sizes rolled up along slashes and dots, to `depth` levels or at most 100."""
        root = Branch()
        names = self.readable_names if readable else {}
        for info in self.tensors:
            parts = ["/", *_SEPARATOR.split(names.get(info.name, info.name), _MAX_TREE_DEPTH - 1)]
            components, branches = parts[1::2], [root]
            for component, separator in zip(components[:depth], parts[::2], strict=False):
                children = branches[-1].children
                if component not in children:
                    children[component] = Branch(separator=separator)
                branches.append(children[component])
            for branch in branches:
                branch.tensors += 1
                branch.nbytes += info.nbytes
            if len(branches) > len(components):
                branches[-1].info = info
        return root

    def _repr_html_(self) -> str:
        rows = (
            (self.readable_names.get(i.name, i.name), i.dtype.name, list(i.shape), i.nbytes)
            for i in self.in_name_order()
        )
        totals = [
            f"{part}: {tensors:,} tensors, {elements:,} elements, {nbytes:,} bytes"
            for part, (tensors, elements, nbytes) in self.totals().items()
            if tensors
        ]
        header = "name", "dtype", "shape", "bytes"
        return notebook.table(f"{self.prefix} ({self.format})", header, rows, totals)


def _total(infos: Sequence[TensorInfo]) -> Totals:
    shapes = (info.shape for info in infos)
    return Totals(len(infos), sum(map(math.prod, shapes)), sum(info.nbytes for info in infos))


def describe(path: uri.PathLike, *, select: Patterns = (), exclude: Patterns = ()) -> Description:
    """Lists a checkpoint's tensors with their readable names, and reads no values."""
    with CheckpointReader(path) as reader:
        names = reader.names()
        infos = reader.infos()
        if select or exclude:
            chosen = set(names.chosen(select, exclude))
            infos = [info for info in infos if info.name in chosen]
        about = uri.redact(reader.prefix), reader.format, reader.metadata
        return Description(
            *about, infos, names.readable, names.optimizer_keys, names.moving_average_keys
        )
