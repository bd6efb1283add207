"""Keeping an object graph true while tensors are dropped and renamed.

TensorFlow restores by following edge names from the root, and only then looks up a key. So a
rename has to move edges, and a drop has to take away the edges that promise a value.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.objects.keys import (
    ATTRIBUTES_MARK,
    OBJECT_GRAPH_KEY,
    SLOT_MARK,
    VARIABLE_VALUE,
    Path,
    join_path,
    path_of,
    split_path,
    unescape,
    without_marks,
)
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.nodes import (
    Graph,
    PathBudget,
    along,
    nodes_leading_to,
    reachable,
    renumber,
)
from tffs.checkpoint.objects.renaming import Rename


class GraphEditor:
    """Edits a copy of the graph. `keys` maps each remaining tensor's old key to its new one."""

    def __init__(self, names: Names, kept: Collection[str]) -> None:
        assert names.graph is not None
        self._names = names
        graph = Graph(names.graph.serialized)
        self._is_tree = graph.is_tree
        self._nodes = graph.nodes
        self._edges = [graph.children(node_id) for node_id in range(len(self._nodes))]
        self._has_savers = any(map(_saver_of, self._nodes))
        self._merged: dict[int, int] = {}
        self._had_values = self._with_values()
        self.keys = {key: key for key in names.keys if key in kept}
        self._stems = {key: owner.attribute.checkpoint_key for key, owner in names.owners.items()}
        # The variables that are printed under their own names.
        self._named = {
            names.owners[key].node_id
            for key, name in names.scoped_names.items()
            if key in kept and name == names.name_of(key)
        }
        self._drop_attributes()

    def strip_optimizers(self) -> None:
        """Cuts the edges out of optimizers, except those that are the only way to a weight.

        Weights that were stored under an optimizer get the keys of their places in the model.
        """
        needed: set[tuple[int, str]] = set()
        for node_id, path in (self._names.model_paths | self._names.stranded).items():
            if self._nodes[node_id].attributes:
                needed.update(zip(along(self._edges, path), path, strict=False))
        for node_id in self._names.optimizers:
            edges = self._edges[node_id].items()
            self._edges[node_id] = {name: to for name, to in edges if (node_id, name) in needed}
        self._rekey(lambda stem: self._names.model_keys.get(stem, stem))

    def rename(self, rename: Rename) -> bool:
        """Renames edges, keys and the variables' own names. Returns False if nothing changed."""

        def moved(text: str, is_variable: bool) -> str:
            return join_path(rename.path(split_path(text), is_variable))

        def new_stem(stem: str) -> str:
            path, mark, attribute = stem.rpartition(ATTRIBUTES_MARK)
            if not mark:
                return stem
            if SLOT_MARK not in path:
                return moved(path, attribute == VARIABLE_VALUE) + mark + attribute
            variable, _, rest = path.partition(SLOT_MARK)  # A slot follows both of its owners.
            optimizer, slash, slot = rest.rpartition("/")
            path = moved(variable, True) + SLOT_MARK + moved(optimizer, False) + slash + slot
            return path + mark + attribute

        self._cut_emptied()
        before = dict(self.keys)
        reached = [key for key in self.keys if self._is_reached(key)]
        has_moved = self._move_edges(rename)
        self._rekey(new_stem)
        for key in self.keys.keys() - self._stems.keys() - {OBJECT_GRAPH_KEY}:
            self.keys[key] = rename.text(self.keys[key])
            if self.keys[key] != before[key] and self._has_savers:
                cause = "a registered saver may have written it, and would not find it renamed"
                raise errors.InvalidArgumentError(cause, tensor=key)
        for key in reached:
            if not self._is_reached(key):
                cause = f"the object graph cannot be made to lead to it as {self.keys[key]!r}"
                raise errors.InvalidArgumentError(cause, tensor=key)
        if self._rename_variables(rename) or has_moved or self.keys != before:
            return True
        for key in self.keys.keys() & self._stems.keys():
            if rename.text(self.keys[key]) != self.keys[key]:
                raise errors.InvalidArgumentError(
                    "the object graph needs the key to keep its ending; to get plain names, "
                    f"also drop {OBJECT_GRAPH_KEY}",
                    tensor=key,
                )
        return False

    def serialized(self) -> bytes:
        """Returns the graph without the objects that lost all their values, renumbered."""
        with_values = self._cut_emptied()

        def successors(node_id: int) -> Iterator[int]:
            yield from self._edges[node_id].values()
            yield from (s.original_variable_node_id for s in self._nodes[node_id].slot_variables)

        owning = [node_id for node_id, node in enumerate(self._nodes) if node.attributes]
        kept = reachable([0] if self._nodes else [], successors) | reachable(owning, successors)
        numbers = {node_id: number for number, node_id in enumerate(kept)}
        message = messages.new("ObjectGraph")
        for node_id in numbers:
            node = message.nodes.add()
            node.CopyFrom(self._nodes[node_id])
            del node.children[:]
            for name, child in self._edges[node_id].items():
                node.children.add(node_id=child, local_name=name)
            renumber(node, numbers)
            if node.HasField("has_checkpoint_values"):
                node.has_checkpoint_values.value = node_id in with_values
        return bytes(message.SerializeToString())

    def _rename_variables(self, rename: Rename) -> bool:
        """Renames the variables that are printed under their own names. Returns whether any was."""
        owners: dict[str, int] = {}
        is_changed = False
        for node_id in sorted(self._named):
            for attribute in self._nodes[node_id].attributes:
                name = rename.text(attribute.full_name)
                if not name or owners.setdefault(name, node_id) != node_id:
                    cause = f"after renaming, its name {name!r} would be empty or collide"
                    raise errors.InvalidArgumentError(cause, tensor=attribute.full_name)
                if name != attribute.full_name:
                    attribute.full_name, attribute.is_own_name, is_changed = name, True, True
        return is_changed

    def _drop_attributes(self) -> None:
        kept = {stem for key, stem in self._stems.items() if key in self.keys}
        dropped = {stem: key for key, stem in self._stems.items() if key not in self.keys}
        for stem in kept.intersection(dropped):
            cause = f"it is part of {stem!r}, whose tensors stay or go together"
            raise errors.InvalidArgumentError(cause, tensor=dropped[stem])
        for node in self._nodes:
            _keep(node.attributes, lambda attribute: attribute.checkpoint_key not in dropped)

    def _cut_emptied(self) -> set[int]:
        """Cuts the edges to objects that lost all their values. Returns those that have some."""
        for node in self._nodes:
            slots = node.slot_variables
            _keep(slots, lambda slot: self._nodes[slot.slot_variable_node_id].attributes)
        with_values = self._with_values()
        emptied = self._had_values - with_values
        self._edges = [{n: to for n, to in out.items() if to not in emptied} for out in self._edges]
        return with_values

    def _rekey(self, change: Callable[[str], str]) -> None:
        new_stems = {}
        for attribute in (attribute for node in self._nodes for attribute in node.attributes):
            stem = attribute.checkpoint_key
            attribute.checkpoint_key = new_stems[stem] = change(stem)
            if self._is_tree and attribute.full_name and not attribute.is_own_name:
                attribute.full_name = unescape(without_marks(attribute.checkpoint_key))
        for key in self.keys.keys() & self._stems.keys():
            stem = self._stems[key]
            self._stems[key] = new_stems[stem]
            self.keys[key] = new_stems[stem] + self.keys[key][len(stem) :]

    def _with_values(self) -> set[int]:
        """Returns the nodes that have a value or a slot, or lead to one."""
        holders: list[int] = []
        for node_id, node in enumerate(self._nodes):
            if node.attributes or node.slot_variables or _saver_of(node):
                holders += node_id, *(s.original_variable_node_id for s in node.slot_variables)
        return nodes_leading_to(holders, self._edges)

    def _is_reached(self, key: str) -> bool:
        owner, path = self._names.owners.get(key), path_of(self.keys[key])
        return owner is not None and along(self._edges, path)[len(path) :] == [owner.node_id]

    def _current(self, node_id: int) -> int:
        while node_id in self._merged:
            node_id = self._merged[node_id]
        return node_id

    def _move_edges(self, rename: Rename) -> bool:
        moves = []
        budget = PathBudget(errors.UnimplementedError, f"drop {OBJECT_GRAPH_KEY} to rename keys")
        queue: list[tuple[int, Path, int, Path]] = [(0, (), 0, ())] if self._nodes else []
        seen = {0}
        for parent, path, size, new_path in queue:
            for name, child in list(self._edges[parent].items()):
                place = budget.extend(path, size, name)
                is_variable = any(a.name == VARIABLE_VALUE for a in self._nodes[child].attributes)
                target = rename.path(place[0], is_variable)
                if target != (*new_path, name):
                    del self._edges[parent][name]
                    moves.append((target, child, parent if target[:-1] == new_path else None))
                if child not in seen:
                    seen.add(child)
                    queue.append((child, *place, target))
        for target, child, holder in sorted(moves, key=lambda move: len(move[0])):
            if target:
                holder = self._container(target[:-1]) if holder is None else holder
                self._merge(child, self._attach(holder, target[-1], child), target)
            else:
                self._merge(child, 0, target)
        self._edges = [{n: self._current(to) for n, to in out.items()} for out in self._edges]
        return bool(moves)

    def _container(self, path: Path) -> int:
        node_id = 0
        for name in path:
            if name not in self._edges[node_id]:
                self._edges[node_id][name] = len(self._nodes)
                self._nodes.append(messages.new("Node", has_checkpoint_values={"value": True}))
                self._edges.append({})
            node_id = self._current(self._edges[node_id][name])
        return node_id

    def _attach(self, parent: int, name: str, child: int) -> int:
        """Adds an edge unless the name is taken. Returns the node that the name leads to."""
        return self._edges[self._current(parent)].setdefault(name, child)

    def _merge(self, node_id: int, into: int, path: Path) -> None:
        """Makes one of two containers that got the same name. Two values cannot be merged."""
        pending = [(node_id, into, path)]
        while pending:
            node_id, into, path = pending.pop()
            node_id, into = self._current(node_id), self._current(into)
            if node_id == into:
                continue
            node, target = self._nodes[node_id], self._nodes[into]
            if node.attributes or target.attributes or node.slot_variables or _saver_of(node):
                cause = f"after renaming, two objects would collide at {'/'.join(path)!r}"
                raise errors.InvalidArgumentError(cause)
            self._merged[node_id] = into
            edges, self._edges[node_id] = self._edges[node_id], {}
            for name, child in edges.items():
                pending.append((child, self._attach(into, name, child), (*path, name)))


def _saver_of(node: Any) -> str:
    return str(node.registered_saver.name)


def _keep(items: Any, is_wanted: Callable[[Any], object]) -> None:
    """Filters a repeated field in place."""
    for position in reversed(range(len(items))):
        if not is_wanted(items[position]):
            del items[position]
