"""What each key of a checkpoint stands for, its readable name, and choosing keys by pattern."""

import contextlib
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from tffs import errors
from tffs.checkpoint.objects import optimizers
from tffs.checkpoint.objects.keys import (
    ATTRIBUTES_MARK,
    OBJECT_GRAPH_KEY,
    SLOT_MARK,
    TABLE_KEYS,
    TABLE_VALUES,
    VARIABLE_SUFFIX,
    VARIABLE_VALUE,
    Path,
    join_path,
    path_of,
    unescape,
    variable_key,
    without_marks,
)
from tffs.checkpoint.objects.nodes import Graph, along
from tffs.checkpoint.objects.python_types import ARRAY_TYPES
from tffs.runtime.caching import cached_property

Patterns = str | Iterable[str]
"""Regular expressions, each searched for anywhere in a name. A tensor's name matches itself."""

_MAX_TIES = 64  # For each object. It keeps a hostile graph from taking quadratic memory.


class Owner(NamedTuple):
    """The object that a key belongs to, and that object's `SerializedTensor` message for it."""

    node_id: int
    attribute: Any


def find_owners(graph: Graph, keys: Iterable[str]) -> dict[str, Owner]:
    """Returns each key's owner. A table's or an iterator's attribute owns the keys it prefixes."""
    by_stem = {
        attribute.checkpoint_key: Owner(node_id, attribute)
        for node_id, node in enumerate(graph.nodes)
        for attribute in node.attributes
    }
    by_stem.pop(OBJECT_GRAPH_KEY, None)
    keys = [key for key in keys if key != OBJECT_GRAPH_KEY]
    owners = {key: by_stem[key] for key in keys if key in by_stem}
    others = sorted(key for key in keys if key not in by_stem)
    for stem in sorted(by_stem) if others else ():  # A longer stem comes later, and wins.
        if stem and not stem.endswith(VARIABLE_SUFFIX):
            position = bisect_left(others, stem)
            while position < len(others) and others[position].startswith(stem):
                owners[others[position]] = by_stem[stem]
                position += 1
    return owners


def own_name(graph: Graph, attribute: Any) -> str:
    """Returns a variable's name if it is scoped, or was kept or given by tffs, and else "".

    In a tree that tffs saved, any other name only repeats the path.
    """
    is_scoped = (
        not graph.is_tree and "/" in attribute.full_name and attribute.name == VARIABLE_VALUE
    )
    return str(attribute.full_name) if is_scoped or attribute.is_own_name else ""


class Names:
    """The keys of one checkpoint, in any format. `url` is for error messages.

    Raises `UnimplementedError` for a graph that is past the limits on paths.
    """

    def __init__(
        self, keys: Sequence[str], graph: Graph | None, url: str, has_numbered_layers: bool = False
    ) -> None:
        self.has_numbered_layers = has_numbered_layers
        self.keys = keys
        self.graph = graph
        self.url = url
        self.optimizers: set[int] = set()
        self.model_paths: dict[int, Path] = {}
        """The first path to each node that can be reached without passing an optimizer."""
        self.stranded: dict[int, Path] = {}
        """Weights that only an optimizer leads to, as those of a list of Keras 3 layers."""
        if graph:
            with errors.at(url):
                self.optimizers = found = optimizers.optimizer_nodes(graph)
                self.model_paths = graph.paths_avoiding(found) if found else graph.paths
                unreached = optimizers.trained_nodes(graph, found) - self.model_paths.keys()
                self.stranded = {one: graph.paths[one] for one in unreached if one in graph.paths}

    @cached_property
    def owners(self) -> dict[str, Owner]:
        return find_owners(self.graph, self.keys) if self.graph else {}

    @cached_property
    def optimizer_keys(self) -> set[str]:
        if self.graph is None:
            slots = {key for key in self.keys if SLOT_MARK in key}
            by_name = {self.name_of(key): key for key in self.keys}
            return slots | {by_name[name] for name in optimizers.state_by_name(by_name)}
        model = self.model_paths.keys() | self.stranded.keys()
        state = optimizers.state_nodes(self.graph, self.optimizers, model)
        return {key for key, owner in self.owners.items() if owner.node_id in state}

    @cached_property
    def plain_keys(self) -> set[str]:
        """The tensors that were saved from Python's values, such as a learning rate, not arrays."""
        nodes, owners = self.graph.nodes if self.graph else [], self.owners.items()
        return {key for key, one in owners if nodes[one.node_id].python_type not in ARRAY_TYPES}

    def settings(self, keys: Collection[str], shape_of: Callable[[str], Sequence[int]]) -> set[str]:
        """Returns those of `keys` that a cast of weights leaves alone.

        They are Python's values and an optimizer's scalars. In bfloat16, Adam's 0.999 would be 1,
        and PyTorch's step 1001 would be 1000.
        """
        is_alone = self.graph and self.graph.nodes and optimizers.is_optimizer(self.graph, 0)
        owned = keys if is_alone else self.optimizer_keys.intersection(keys)
        state = (key for key in owned if SLOT_MARK not in key)
        return self.plain_keys.intersection(keys) | {key for key in state if not shape_of(key)}

    @cached_property
    def full_names(self) -> dict[str, str]:
        """The name that TensorFlow gave each variable. In TF1 that is its key."""
        named = {key: owner.attribute.full_name for key, owner in self.owners.items()}
        return {key: named.get(key, key) for key in self.keys}

    @cached_property
    def moving_average_keys(self) -> set[str]:
        """The shadow copies of weights, unless they are an optimizer's state."""
        names = self.full_names
        averages = optimizers.moving_averages(names.values())
        return {key for key, name in names.items() if name in averages} - self.optimizer_keys

    @cached_property
    def model_keys(self) -> dict[str, str]:
        """For weights that Keras 3 stores under an optimizer: their keys had there been none."""
        found = {}
        for key, (node_id, attribute) in self.owners.items() if self.optimizers else ():
            path = self.model_paths.get(node_id)
            passed = along(self.graph.edges, path_of(key)) if self.graph and path else ()
            if path and attribute.name == VARIABLE_VALUE and self.optimizers.intersection(passed):
                found[key] = variable_key(path)
        return found

    @cached_property
    def scoped_names(self) -> dict[str, str]:
        """The variables' own names, where those say more than `kernel` or `Variable`."""
        graph = self.graph
        named = ((key, own_name(graph, one.attribute)) for key, one in self.owners.items() if graph)
        return {key: name for key, name in named if name}

    @cached_property
    def readable(self) -> dict[str, str]:
        """The name to print and to export for each TF2 key. It is unique, and is not a key.

        It is the first of these that is unique: the variable's scoped name, its path through the
        model, and the path in its key, still escaped.
        """
        escaped = {key: without_marks(key) for key in self.keys if ATTRIBUTES_MARK in key}
        if not escaped:
            return {}
        paths = escaped | {key: without_marks(other) for key, other in self.model_keys.items()}
        plain = {key: unescape(path) for key, path in paths.items()}
        chosen: dict[str, str] = {}
        taken = {*self.keys, ""}
        for candidates in (self.scoped_names, plain, escaped):
            unnamed = {key: name for key, name in candidates.items() if key not in chosen}
            counts = Counter(unnamed.values())
            chosen |= {k: n for k, n in unnamed.items() if counts[n] == 1 and n not in taken}
            taken.update(chosen.values())
        return chosen

    @cached_property
    def tied_paths(self) -> list[tuple[str, Path, str]]:
        """For each weight that a second part of the model has: its key, that part, its path there.

        Positions in lists, and further names within the weight's own branch, do not count.
        """
        paths, others = self.model_paths, defaultdict(list)
        for parent, part in paths.items():
            for name, child in self.graph.edges[parent].items() if self.graph else ():
                if child in paths and paths[child][: len(part)] != part and not name.isdecimal():
                    others[paths[child]].append((*part, name))
        found = []
        for key, (node_id, _) in self.owners.items() if others else ():
            path = paths.get(node_id, ())
            for depth in range(1, len(path) + 1):
                for other in others.get(path[:depth], ())[:_MAX_TIES]:
                    found.append((key, other[:-1], "/".join(other + path[depth:])))
        return found

    @cached_property
    def tables(self) -> dict[str, str]:
        """For each lookup table, from the key of its keys to the key of its values."""
        stems = (key.removesuffix(TABLE_KEYS) for key in self.keys if key.endswith(TABLE_KEYS))
        pairs = ((stem + TABLE_KEYS, stem + TABLE_VALUES) for stem in stems)
        return {keys: values for keys, values in pairs if values in self._key_set}

    def name_of(self, key: str) -> str:
        return self.readable.get(key, key)

    def key_of(self, name: str) -> str:
        """Returns the key for a key, a readable name or a path. An unknown name stays as it is."""
        return name if name in self._key_set else self._keys_by_name.get(name, name)

    def wholes(self, keys: Iterable[str]) -> set[str]:
        """Returns `keys` and the other parts of the tables and iterators that they belong to."""
        found = set(keys)
        for table in self.tables.items():
            if not found.isdisjoint(table):
                found.update(table)
        stems = {key: owner.attribute.checkpoint_key for key, owner in self.owners.items()}
        wanted = {stems[key] for key in found & stems.keys()}
        return found | {key for key, stem in stems.items() if stem in wanted}

    def compile(self, pattern: str) -> re.Pattern[str]:
        """Compiles a pattern. A name such as `w[0]`, which would not match itself, is literal."""
        if self.key_of(pattern) not in self._key_set:
            return compile_pattern(pattern)
        with contextlib.suppress(re.error):
            if re.fullmatch(pattern, pattern):
                return re.compile(pattern)
        return re.compile(re.escape(pattern))

    def matching(self, pattern: str) -> set[str]:
        """Returns the keys that match, as they are or by one of their other names."""
        search = self.compile(pattern).search
        found = set(filter(search, self.keys))
        for aliases in (self.readable, self.model_keys):
            found.update(key for key, alias in aliases.items() if search(alias))
        return found

    def meant_by(self, pattern: str) -> set[str]:
        """Returns the keys that match, other than by accident."""
        return self.matching(pattern) - self.matching_by_accident(pattern)

    def selected_by(self, pattern: str) -> set[str]:
        """Returns the keys that match, and those that a matching part of the model shares."""
        search = self.compile(pattern).search
        return self.matching(pattern) | {key for key, _, path in self.tied_paths if search(path)}

    def matching_by_accident(self, pattern: str) -> set[str]:
        """Returns the weights that match only because Keras 3 stores them under an optimizer."""
        search = self.compile(pattern).search
        found = {
            key
            for key, model_key in self.model_keys.items()
            if search(key) and not search(model_key) and not search(self.name_of(key))
        }
        for key, (node_id, _) in self.owners.items() if self.stranded else ():
            # Such a weight has no other name, so see whether the pattern names the optimizer.
            if node_id in self.stranded and search(key):
                optimizer = self.stranded[node_id][:-2]
                if search(join_path(optimizer) + "/") and not search(
                    join_path(optimizer[:-1]) + "/"
                ):
                    found.add(key)
        return found

    def chosen(self, select: Patterns = (), exclude: Patterns = ()) -> list[str]:
        """Returns the keys that match any of `select`, or all by default, and none of `exclude`."""
        return [key for (key,) in choose([self], [(key,) for key in self.keys], select, exclude)]

    @cached_property
    def _key_set(self) -> set[str]:
        return set(self.keys)

    @cached_property
    def _keys_by_name(self) -> dict[str, str]:
        found = {key.removesuffix(VARIABLE_SUFFIX): key for key in self.keys}
        found |= {unescape(without_marks(path)): key for key, path in self.model_keys.items()}
        return found | {name: key for key, name in self.readable.items()}


def choose(
    sides: Sequence[Names], rows: Sequence[tuple[Any, ...]], select: Patterns, exclude: Patterns
) -> list[tuple[Any, ...]]:
    """Filters rows that hold one tensor's key, or None, for each of several checkpoints.

    A row matches a pattern if any of its keys does. Each of `select` must match some row.
    """

    def rows_with(keys: list[set[str]]) -> set[tuple[Any, ...]]:
        return {row for row in rows if any(map(set.__contains__, keys, row))}

    wanted = set()
    for pattern in as_list(select):
        if not (found := rows_with([side.selected_by(pattern) for side in sides])):
            raise matches_nothing(pattern, sides[0].url)
        wanted |= found
    unwanted = set()
    for pattern in as_list(exclude):
        unwanted |= rows_with([side.meant_by(pattern) for side in sides])
    chosen = [row for row in rows if (not wanted or row in wanted) and row not in unwanted]
    if unwanted and not chosen:  # Or a check of nothing would pass.
        raise errors.InvalidArgumentError("every tensor is excluded", sides[0].url)
    return chosen


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        cause = f"{pattern!r} is not a regular expression: {error}"
        raise errors.InvalidArgumentError(cause) from None


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches_nothing(pattern: str, url: str) -> errors.InvalidArgumentError:
    cause = f"the pattern {pattern!r} matches no tensor; `tffs inspect` lists them"
    return errors.InvalidArgumentError(cause, url)
