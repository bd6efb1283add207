"""Flattening nested values as `tf.train.Checkpoint` stores objects: flat keys and a graph."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.objects import aliases, keys
from tffs.checkpoint.objects.holders import has_state_dict, holder_of, state_of
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY, OPTIMIZER_SLOT, VARIABLE_VALUE, Path
from tffs.checkpoint.objects.loaded import Attribute, LoadedDict, LoadedKey, Origin, Shared
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.nodes import Graph, PathBudget, along, nodes_leading_to
from tffs.checkpoint.objects.python_types import ARRAY_TYPES, PLAIN_TYPES, is_sequence, take_apart
from tffs.checkpoint.tensors.values import Chunked

_MAX_LIST_DEPTH = 64
_FREE_REPEATS = 100_000
_REPEATS_PER_MEMBER = 16
_NO_ORIGIN = Origin()
_PLAIN_KEY = LoadedKey()
_TABLE = Origin(
    attributes={
        "table" + suffix: Attribute("table", "table", suffix)
        for suffix in (keys.TABLE_KEYS, keys.TABLE_VALUES)
    }
)


def as_flat(tensors: Any) -> tuple[Mapping[str, Any], set[type]]:
    """Returns a flat mapping as it is, or other state flattened; and the types of the values."""
    is_object, tensors = not isinstance(tensors, Mapping), _root_state(tensors)
    kinds = set(map(type, tensors.values()))
    is_tree = isinstance(tensors, LoadedDict) and tensors.origin is not None
    is_tree |= any(key is LoadedKey or not issubclass(key, str) for key in set(map(type, tensors)))
    # An object wants its Python values back as they were, which takes a graph.
    is_tree |= is_object and any(issubclass(kind, (*PLAIN_TYPES, list, tuple)) for kind in kinds)
    if not is_tree and OBJECT_GRAPH_KEY in tensors:
        _check_no_second_name(tensors)
    if not is_tree and kinds <= {np.ndarray, Chunked}:
        return tensors, kinds
    if is_tree or any(map(is_nested, tensors.values())):
        tensors = flatten_tree(tensors)
    else:
        tensors = {name: _variable_value(value) for name, value in tensors.items()}
    return tensors, set(map(type, tensors.values()))


def _check_no_second_name(tensors: Mapping[str, Any]) -> None:
    """Refuses a value under a tensor's readable name, beside the one under its key."""
    keyed = [key for key in tensors if keys.ATTRIBUTES_MARK in key]
    serialized = tensors[OBJECT_GRAPH_KEY]
    if len(keyed) + 1 == len(tensors) or not isinstance(serialized, bytes | np.ndarray):
        return
    try:
        readable = Names(keyed, Graph(np.asarray(serialized, object).item()), "").readable
    except (errors.TffsError, TypeError, ValueError):  # It is stored as any other tensor.
        return
    for key, name in readable.items():
        if name in tensors:
            cause = f"TensorFlow would ignore it, and restore {key!r}; assign to that key instead"
            raise errors.InvalidArgumentError(cause, tensor=name)


def is_nested(value: Any, depth: int = 0) -> bool:
    """Whether a value needs a graph, since an array cannot stand for it.

    A list needs one if it holds containers or tensors rather than elements.
    """
    if type(value) is int:
        return not -(2**63) <= value < 2**64
    if type(value) in PLAIN_TYPES or isinstance(value, np.generic | bytearray):
        return False
    if is_sequence(value):
        if set(map(type, value)).issubset(PLAIN_TYPES):
            return False
        items = {id(item): item for item in value}.values()
        return depth > _MAX_LIST_DEPTH or any(is_nested(item, depth + 1) for item in items)
    if isinstance(value, Mapping) or has_state_dict(value):
        return True
    if holder := holder_of(value):
        return not holder.is_variable or is_nested(holder.state, depth)
    is_array = take_apart(value).python_type in ARRAY_TYPES
    return not is_array or (depth > 0 and hasattr(value, "shape"))


def flatten_tree(tree: Any) -> dict[str, Any]:
    """Returns the flat mapping, with a graph, from which `tf.train.Checkpoint` restores `tree`."""
    try:
        return _Flattener(_root_state(tree)).flatten()
    except UnicodeError:
        raise errors.InvalidArgumentError("a key of the tree is not valid text") from None


def _root_state(value: Any) -> Mapping[Any, Any]:
    if not isinstance(state := state_of(value), Mapping):
        is_unknown = take_apart(state).python_type in ARRAY_TYPES and not hasattr(state, "shape")
        advice = 'wrap it, as in {"state": value}'
        if is_unknown:
            advice = 'pass its variables or arrays by name, as in {"kernel": layer.kernel}'
        raise errors.InvalidArgumentError(
            f"tensors must map names to arrays or other state, not be a {type(value).__name__}; "
            + advice
        )
    return state


def _variable_value(value: Any) -> Any:
    return value if is_sequence(value) else state_of(value)


@dataclass
class _Stored:
    """The one node of an object that was shared when its tree was loaded."""

    node_id: int
    path: Path
    """Where the tree has the node's value."""
    places: list[Path]
    """Everywhere that the tree should have it."""
    met: set[Path]
    """The places, as they were loaded, that have led to it so far."""


class _Flattener:
    """Goes breadth first, as TensorFlow does, so that a shared object gets the key it would get.

    Only what `load_tree` gave as shared is one node. TensorFlow restores a node into a single
    variable, so a value that the user has put in two places must be two, even if they are tied.
    """

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._tree = tree
        self._message = messages.new("ObjectGraph")
        self._nodes: list[Any] = []  # Indexing the message would wrap each node again.
        self._edges: list[dict[str, int]] = []
        self._values: list[Any] = []
        self._flat: dict[str, Any] = {}
        self._budget = PathBudget(errors.InvalidArgumentError, "does the tree contain itself?")
        self._pending: deque[tuple[int, Mapping[str, Any], Origin, Path, int]] = deque()
        self._variables: dict[Path, int] = {}
        self._with_values: list[int] = []
        self._optimizers: list[tuple[int, Path, Mapping[str, Any]]] = []
        self._stored: dict[Shared, _Stored] = {}
        self._rebuilt: list[tuple[LoadedKey, aliases.Placed]] = []
        self._container_ids: set[int] = set()
        self._repeats_left = _FREE_REPEATS
        self._siblings: Mapping[str, Any] = {}  # The members of the container being added.

    def flatten(self) -> dict[str, Any]:
        self._add(self._tree, (), 0)
        self._add_pending()
        for optimizer in self._optimizers:  # Every variable that a slot may belong to is in by now.
            self._add_slots(*optimizer)
            self._add_pending()
        for stored in self._stored.values():
            for other in self._look_up(stored.places):  # A dict that was replaced has its own node.
                aliases.require_equal((stored.path, self._values[stored.node_id]), other)
        aliases.check_rebuilt(self._rebuilt, self._look_up)
        with_values = nodes_leading_to(self._with_values, self._edges)
        for node_id, node in enumerate(self._nodes):
            node.has_checkpoint_values.value = node_id in with_values
        return self._flat | {OBJECT_GRAPH_KEY: self._message.SerializeToString()}

    def _add(self, value: Any, path: Path, size: int, key: str | None = None) -> int:
        """Adds a node for `value`, and leaves its members for later."""
        node_id, node = len(self._edges), self._message.nodes.add()
        self._nodes.append(node)
        self._edges.append({})
        self._values.append(value)
        try:
            node.python_type, members, stored = take_apart(state_of(value, self._siblings))
        except errors.TffsError as error:
            raise error.at(tensor="/".join(path) or None)
        if members is None:
            key = key or keys.variable_key(path)
            node.attributes.add(name=VARIABLE_VALUE, full_name="/".join(path), checkpoint_key=key)
            self._flat[key], self._variables[path] = stored, node_id
            self._with_values.append(node_id)
        else:
            self._count_repeats(value, len(members), path)
            self._pending.append((node_id, members, _origin_of(value), path, size))
        return node_id

    def _add_pending(self) -> None:
        while self._pending:
            node_id, members, origin, path, size = self._pending.popleft()
            self._siblings = members
            if names := origin.saver or (path and _as_loaded(path[-1]).saver):
                saver = self._nodes[node_id].registered_saver
                saver.name, saver.object_name = names
                self._with_values.append(node_id)
            for name, value in members.items():
                loaded = _as_loaded(name)
                if attribute := origin.attributes.get(name) or loaded.attribute:
                    self._add_attribute(node_id, path, attribute, value)
                elif loaded.stored_key:
                    self._flat[loaded.stored_key] = value
                elif name == OPTIMIZER_SLOT and _are_slots(value):
                    self._optimizers.append((node_id, (*path, name), value))
                else:
                    place = self._budget.extend(path, size, name)
                    self._link(node_id, name, self._add_member(value, *place, origin))

    def _add_member(self, value: Any, path: Path, size: int, origin: Origin) -> int:
        name = path[-1]
        if name in origin.shared:
            node_id = self._add_shared(value, path, size, *origin.shared[name])
        else:
            node_id = self._add(value, path, size)
            if isinstance(name, LoadedKey) and name.places:
                self._rebuilt.append((name, (path, value)))
        if name in origin.variable_names:
            for attribute in self._nodes[node_id].attributes:
                attribute.full_name, attribute.is_own_name = origin.variable_names[name], True
        return node_id

    def _link(self, parent: int, name: str, child: int) -> None:
        self._nodes[parent].children.add(local_name=name, node_id=child)
        self._edges[parent][name] = child

    def _add_attribute(self, node_id: int, path: Path, attribute: Attribute, value: Any) -> None:
        stem = keys.join_path(path) + keys.ATTRIBUTES_MARK + attribute.key_name
        attributes = self._nodes[node_id].attributes
        if not attributes or attributes[-1].checkpoint_key != stem:
            attributes.add(name=attribute.name, checkpoint_key=stem)
        if attribute.name == VARIABLE_VALUE:
            self._variables[path] = node_id
        self._flat[stem + attribute.suffix] = value
        self._with_values.append(node_id)

    def _add_shared(self, value: Any, path: Path, size: int, shared: Shared, was: Path) -> int:
        """Returns the object's one node. A tensor that was replaced in one place is in all."""
        if shared not in self._stored:
            places = aliases.moved_along(shared.places, was, path)
            self._stored[shared] = _Stored(self._add(value, path, size), path, places, set())
        stored = self._stored[shared]
        node, current = self._nodes[stored.node_id], self._values[stored.node_id]
        if is_tensor := _is_tensor(current) and _is_tensor(value):
            self._variables[path] = stored.node_id
        # A change in a second copy of one dict is not meant for the first.
        may_replace = is_tensor and was not in stored.met
        stored.met.add(was)
        if may_replace and current is shared.original:
            self._values[stored.node_id], stored.path = value, path
            node.python_type, _, tensor = take_apart(state_of(value))
            self._flat[node.attributes[0].checkpoint_key] = tensor
        elif not (may_replace and value is shared.original):
            aliases.require_equal((stored.path, current), (path, value))
        return stored.node_id

    def _look_up(self, places: list[Path]) -> Iterator[aliases.Placed]:
        """Yields those of the places that the tree has, with the values that are stored there."""
        for place in places:
            for node_id in along(self._edges, place)[len(place) :]:
                yield place, self._values[node_id]

    def _add_slots(self, node_id: int, place: Path, slots: Mapping[str, Any]) -> None:
        """Ties slots to their variables again. Those whose variable is gone are plain members."""
        was = _as_loaded(place[-1]).place or place
        loose: dict[str, dict[str, Any]] = {}
        for name, by_owner in slots.items():
            for owner, value in by_owner.items():
                path = keys.split_path(owner)
                path = next(iter(aliases.moved_along([path], was, place)), path)
                if path not in self._variables:
                    loose.setdefault(name, {})[owner] = value
                    continue
                key = keys.join_path(path) + keys.SLOT_MARK + keys.variable_key((*place[:-1], name))
                self._nodes[node_id].slot_variables.add(
                    original_variable_node_id=self._variables[path],
                    slot_name=name,
                    slot_variable_node_id=self._add(value, (*place, name, owner), 0, key),
                )
                self._with_values.append(node_id)
        if loose:
            self._link(node_id, OPTIMIZER_SLOT, self._add(loose, place, 0))

    def _count_repeats(self, container: Any, members: int, path: Path) -> None:
        """Limits the copies of containers, which double with each level that repeats one."""
        if id(container) not in self._container_ids:
            self._container_ids.add(id(container))
            self._repeats_left += _REPEATS_PER_MEMBER * members
        else:
            self._repeats_left -= members
            if self._repeats_left < 0:
                raise errors.InvalidArgumentError(
                    f"containers that are in several places, as {'/'.join(path[:8])!r} is, would "
                    f"expand the tree by more than {_FREE_REPEATS:,} entries and "
                    f"{_REPEATS_PER_MEMBER} times its size; does it contain itself?"
                )


def _as_loaded(name: str) -> LoadedKey:
    return name if isinstance(name, LoadedKey) else _PLAIN_KEY


def _origin_of(value: Any) -> Origin:
    if isinstance(value, LoadedDict) and value.origin:
        return value.origin
    is_table = isinstance(value, Mapping) and value.keys() == _TABLE.attributes.keys()
    return _TABLE if is_table and all(type(v) is np.ndarray for v in value.values()) else _NO_ORIGIN


def _is_tensor(value: Any) -> bool:
    return not isinstance(value, Mapping) and take_apart(state_of(value)).members is None


def _are_slots(value: Any) -> bool:
    """Whether it is laid out as `load_tree` gives slots: by name, then by their variable's path."""

    def is_named(level: Any) -> bool:
        return isinstance(level, Mapping) and set(map(type, level)) == {str}

    return is_named(value) and all(map(is_named, value.values()))
