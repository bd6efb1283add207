"""A checkpoint's tree before its tensors are read, and the values that its branches stand for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tffs.checkpoint.objects import python_types
from tffs.checkpoint.objects.nodes import reachable
from tffs.checkpoint.tensors import frameworks
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.frameworks.adapter import Saved

Convert = Callable[[Array], Any]


def outline(tree: Any, known: dict[int, Saved] | None = None) -> Saved:
    """Takes a tree whose tensors are `Saved` placeholders. What it shares stays shared."""
    if isinstance(tree, Saved):
        return tree
    known = {} if known is None else known
    if id(tree) not in known:
        python_type, members, _ = python_types.take_apart(tree)
        if members is None:
            shape = (len(tree),) if python_types.is_sequence(tree) else ()
            return Saved(python_type, shape=shape, constant=tree)
        known[id(tree)] = Saved(python_type, {n: outline(one, known) for n, one in members.items()})
    return known[id(tree)]


def tensors_in(saved: Saved) -> Iterator[Saved]:
    found = reachable([saved], lambda one: one.members.values())
    return (one for one in found if one.key is not None)


def holds_arrays(saved: Saved) -> bool:
    return any(one.python_type in python_types.ARRAY_TYPES for one in tensors_in(saved))


def value_of(
    saved: Saved, arrays: Mapping[str, Array], asked: Convert | None, unmarked: Convert | None
) -> Any:
    """Returns a branch as it was saved, given the arrays of its tensors.

    Arrays are converted by `asked`, or else to the framework that they were saved from if that is
    imported, or else by `unmarked`.
    """
    built: dict[Saved, Any] = {}

    def build(one: Saved) -> Any:
        if one not in built:
            built[one] = container(one) if one.key is None else leaf(one, arrays[one.key])
        return built[one]

    def container(one: Saved) -> Any:
        if one.constant is not None:
            return one.constant
        members = {name: build(member) for name, member in one.members.items()}
        return python_types.rebuild_container(one.python_type, members)

    def leaf(one: Saved, array: Array) -> Any:
        if one.python_type not in python_types.ARRAY_TYPES:
            return python_types.rebuild_leaf(one.python_type, array)
        adapter = frameworks.if_loaded(one.python_type.partition(".")[0])
        convert = asked or (adapter.from_numpy if adapter else unmarked)
        return python_types.rebuild_leaf(one.python_type, convert(array) if convert else array)

    return build(saved)
