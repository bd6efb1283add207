"""Joining the object graphs of several ranks' trees."""

from collections.abc import Iterator, Sequence
from typing import Any

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.objects.keys import Path
from tffs.checkpoint.objects.nodes import renumber


def merge_graphs(graphs: Sequence[bytes]) -> bytes:
    """Returns the graph of a tree with the top-level names of every rank's.

    Below a name that two ranks share, their trees must be alike: the union of two lists or two
    optimizers' states would be neither rank's.
    """
    merged = messages.parse("ObjectGraph", graphs[0])
    top = {child.local_name: child.node_id for child in merged.nodes[0].children}
    seen = {graphs[0]}
    for rank, graph in enumerate(graphs):
        if graph not in seen:
            seen.add(graph)
            _add(merged.nodes, top, messages.parse("ObjectGraph", graph).nodes, rank)
    return bytes(merged.SerializeToString())


def _add(merged: Any, top: dict[str, int], nodes: Any, rank: int) -> None:
    root = nodes[0]
    if root.python_type != merged[0].python_type:
        raise _differs((), rank)
    shared = [child for child in root.children if child.local_name in top]
    pending: list[tuple[int, int, Path]] = [
        (child.node_id, top[child.local_name], (child.local_name,)) for child in shared
    ]
    ids = {0: 0}  # From this rank's node ids to the merged graph's.
    while pending:
        own, other, path = pending.pop()
        if own not in ids:
            ids[own] = other
            if _outline(nodes[own]) != _outline(merged[other]):
                raise _differs(path, rank)
            pairs = zip(_edges(nodes[own]), _edges(merged[other]), strict=True)
            pending += [(mine, theirs, (*path, name)) for (name, mine), (_, theirs) in pairs]
    new = [own for own in range(len(nodes)) if own not in ids]
    ids.update(zip(new, range(len(merged), len(merged) + len(new)), strict=True))
    for own in new:
        merged.append(nodes[own])
        renumber(merged[-1], ids)
    for child in root.children:
        if child.local_name not in top:
            top[child.local_name] = ids[child.node_id]
            merged[0].children.add(local_name=child.local_name, node_id=ids[child.node_id])
    merged[0].has_checkpoint_values.value |= root.has_checkpoint_values.value


def _edges(node: Any) -> Iterator[tuple[str, int]]:
    yield from sorted((child.local_name, child.node_id) for child in node.children)
    yield from ((slot.slot_name, slot.slot_variable_node_id) for slot in node.slot_variables)


def _outline(node: Any) -> tuple[str, list[str], list[str]]:
    keys = [attribute.checkpoint_key for attribute in node.attributes]
    return node.python_type, keys, [name for name, _ in _edges(node)]


def _differs(path: Path, rank: int) -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(
        f"{'/'.join(path) or 'the tree'!r} has other members or types on rank {rank} than on an "
        "earlier rank; put what is a rank's own under a top-level name such as f'rank{rank}'"
    )
