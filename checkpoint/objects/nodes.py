"""The nodes and edges of an object graph, and traversals that are linear in its size."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.objects.keys import VARIABLE_VALUE, Path
from tffs.runtime.caching import cached_property

_Node = TypeVar("_Node")

Edges = Sequence[Mapping[str, int]]
"""For each node, its children by name."""

MAX_DEPTH = 1000
_FREE_PATH_BYTES = 32 << 20
_PATH_BYTES_PER_NODE = 512
_BYTES_PER_COMPONENT = 8


class PathBudget:
    """Limits the depth of paths and their total size, which can be quadratic in a graph's."""

    def __init__(self, error: type[errors.TffsError], advice: str) -> None:
        self._error = error
        self._advice = advice
        self._left = _FREE_PATH_BYTES

    def extend(self, path: Path, size: int, name: str) -> tuple[Path, int]:
        """Returns a child's path and that path's size, given its parent's."""
        size += len(name) + _BYTES_PER_COMPONENT
        self._left += _PATH_BYTES_PER_NODE - size
        if len(path) >= MAX_DEPTH:
            raise self._error(f"objects are nested over {MAX_DEPTH:,} deep; {self._advice}")
        if self._left < 0:
            raise self._error(
                f"the objects' paths add up to more than {_FREE_PATH_BYTES >> 20} MiB plus "
                f"{_PATH_BYTES_PER_NODE} bytes an object; {self._advice}"
            )
        return (*path, name), size


class Graph:
    """`nodes` are `TrackableObject` messages. The first is the root, and an id is a position."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.message = messages.parse("ObjectGraph", serialized)
        self.nodes = list(self.message.nodes)
        self.edges: Edges = [
            {child.local_name: child.node_id for child in node.children} for node in self.nodes
        ]
        ids = [child for children in self.edges for child in children.values()]
        for slot in self.slots:
            ids += slot.original_variable_node_id, slot.slot_variable_node_id
        if ids and not 0 <= min(ids) <= max(ids) < len(self.nodes):
            raise errors.DataLossError("the object graph refers to a node that it lacks")

    def children(self, node_id: int = 0) -> dict[str, int]:
        """Maps the name of each child of a node to its id. Node 0 is the root."""
        return dict(self.edges[node_id])

    def walk(self) -> Iterator[tuple[Path, int]]:
        """Yields each reachable node once, breadth first, with the first path that leads to it."""
        return ((path, node_id) for node_id, path in self.paths.items())

    def attributes(self) -> Iterator[Any]:
        return (attribute for node in self.nodes for attribute in node.attributes)

    def members(self, parent: int, name: str) -> Mapping[str, int]:
        """Returns the children of one child, such as the items of a list. It may be absent."""
        return self.edges[self.edges[parent][name]] if name in self.edges[parent] else {}

    @cached_property
    def slots(self) -> list[Any]:
        """The `SlotVariableReference` messages of every optimizer."""
        return [slot for node in self.nodes for slot in node.slot_variables]

    def is_variable(self, node_id: int) -> bool:
        """Returns whether a node holds a variable's value."""
        return any(one.name == VARIABLE_VALUE for one in self.nodes[node_id].attributes)

    @cached_property
    def is_tree(self) -> bool:
        """Whether tffs made the graph from nested Python values."""
        return bool(self.nodes and self.nodes[0].python_type)

    @cached_property
    def paths(self) -> dict[int, Path]:
        """The first path to each reachable node. Raises `UnimplementedError` past the limits."""
        return self.paths_avoiding(())

    def paths_avoiding(self, avoided: Collection[int]) -> dict[int, Path]:
        budget = PathBudget(errors.UnimplementedError, "`load` still reads the tensors by key")
        paths: dict[int, Path] = {0: ()} if self.nodes else {}
        queue = [(0, 0)] if self.nodes else []
        for parent, size in queue:
            for name, child in self.edges[parent].items():
                if child not in paths and child not in avoided:
                    paths[child], child_size = budget.extend(paths[parent], size, name)
                    queue.append((child, child_size))
        return paths


def nodes_leading_to(targets: Iterable[int], edges: Edges) -> set[int]:
    """Returns `targets` and every node from which one of them can be reached."""
    parents = defaultdict(list)
    for node_id, children in enumerate(edges):
        for child in children.values():
            parents[child].append(node_id)
    return set(reachable(targets, parents.__getitem__))


def reachable(
    starts: Iterable[_Node], successors: Callable[[_Node], Iterable[_Node]]
) -> dict[_Node, None]:
    """Returns `starts` and all that they lead to, as an ordered set, breadth first."""
    found: dict[_Node, None] = {}
    queue = list(starts)
    for node in queue:
        if node not in found:
            found[node] = None
            queue += successors(node)
    return found


def along(edges: Edges, path: Path) -> list[int]:
    """Returns the root, and each node on a path for as far as the path exists."""
    nodes = [0]
    for name in path:
        if name not in edges[nodes[-1]]:
            break
        nodes.append(edges[nodes[-1]][name])
    return nodes


def renumber(node: Any, ids: Mapping[int, int]) -> None:
    """Changes the ids of the nodes that a node's message refers to."""
    for child in node.children:
        child.node_id = ids[child.node_id]
    for slot in node.slot_variables:
        slot.original_variable_node_id = ids[slot.original_variable_node_id]
        slot.slot_variable_node_id = ids[slot.slot_variable_node_id]
