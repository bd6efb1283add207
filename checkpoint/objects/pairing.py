"""Finding the same tensor in two checkpoints.

A TF2 key is no identity. It spells the first path that TensorFlow found, which for Keras 3 is a
position in an optimizer's list, and changes when a layer is frozen. So tensors are paired in
this order:

1. Objects pair up if the same path through the model leads to both, as when TensorFlow restores.
2. Variables that only such lists lead to pair up by the names of their slots, which spell out
   the layer. Failing that, their own names or their positions give a guess, and the result says so.
3. An optimizer's slots pair up if their variables do.
4. Whatever no graph describes pairs up by key, and then by readable name. Keras numbers layers
   as a process makes them, so if its files differ only in those numbers, their order decides.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple, TypeVar

from tffs import errors
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.nodes import Graph
from tffs.checkpoint.objects.optimizers import KERAS_STATE, KERAS_WEIGHTS

_Key = TypeVar("_Key")

_LISTS_OF_WEIGHTS = {
    *("variables", "trainable_variables", "non_trainable_variables", "_all_variables"),
    *(KERAS_WEIGHTS, "_non_trainable_variables"),
}
_NUMBER = re.compile(r"_([0-9]{1,9})(?![0-9])")
_WORD = re.compile(r"[^_/]+(?:_[0-9]+)*")
_STEPS_PER_EDGE = 16


class Pairing(NamedTuple):
    keys: dict[str, str]
    """From a key of the first checkpoint to the second's key for that tensor. It is one to one."""
    guessed: list[str]
    """The first checkpoint's weights that nothing shows to be of the same layer as the partner."""
    is_renumbered: bool = False

    def notes(self, first: Names) -> list[str]:
        if self.is_renumbered:
            ours, theirs = min(pair for pair in self.keys.items() if pair[0] != pair[1])
            return [
                "Keras numbered the layers differently, so they were paired in the order of their "
                f"numbers, such as {ours!r} with {theirs!r}"
            ]
        if not self.guessed:
            return []
        return [
            f"{len(self.guessed)} weights, such as {first.name_of(self.guessed[0])!r}, "
            "have no path through the model, as when Keras 3 layers are kept in a list; they were "
            "paired in the order in which TensorFlow restores them"
        ]


def pair(a: Names, b: Names) -> Pairing:
    """Pairs the tensors of two checkpoints. The object graphs themselves pair up by key."""
    same_keys = {key: key for key in filter(set(b.keys).__contains__, a.keys)}
    if not (a.graph and a.graph.nodes and b.graph and b.graph.nodes):
        if (a.has_numbered_layers or b.has_numbered_layers) and (keys := _pair_renumbered(a, b)):
            return Pairing(keys, [], True)
        names = ({key: side.name_of(key) for key in side.keys} for side in (a, b))
        return Pairing(_pair_rest(same_keys, *names), [])
    if a.graph.serialized == b.graph.serialized and not a.stranded:
        return Pairing(same_keys, [])
    matcher = _Matcher(_Side(a, a.graph), _Side(b, b.graph))
    partners = matcher.match()
    keys = _matched(
        {key: (partners.get(node), part) for key, (node, part) in matcher.a.parts.items()},
        dict(matcher.b.parts),
    )
    keys = _pair_rest(keys, matcher.a.unreached_keys(), matcher.b.unreached_keys())
    if matcher.a.is_saved_model != matcher.b.is_saved_model:  # An export keeps only the names.
        keys = _pair_rest(keys, a.scoped_names, b.scoped_names)
    guessed = [key for key, (node, _) in matcher.a.parts.items() if node in matcher.guessed]
    return Pairing(keys, sorted(set(guessed).intersection(keys) - a.optimizer_keys))


def _pair_renumbered(a: Names, b: Names) -> dict[str, str]:
    """Pairs two models whose names differ, but only in the numbers of layers. Else returns none."""

    def model_of(names: Names) -> set[str]:
        return {key for key in names.keys if not key.startswith("metrics/")} - names.optimizer_keys

    ours, theirs = model_of(a), model_of(b)
    if ours == theirs or len(ours) != len(theirs):
        return {}
    keys = _matched(_by_rank(a.keys), _by_rank(b.keys))
    if {keys.get(key) for key in ours} != theirs:
        return {}

    def words(key: str) -> set[tuple[str, str]]:
        return set(zip(_WORD.findall(key), _WORD.findall(keys[key]), strict=False))

    # A slot's name spells out its layer. Its rank does not, since a frozen layer has no slots.
    renamed = set().union(*map(words, ours))
    known = {word for word, _ in renamed}
    return {k: keys[k] for k in keys if known.isdisjoint(word for word, _ in words(k) - renamed)}


def _by_rank(keys: Iterable[str]) -> dict[str, tuple[tuple[str, int], ...]]:
    """Labels each part of each key with its stem, and its rank among siblings of that stem."""
    paths = {key: tuple(key.split("/")) for key in keys}
    scopes = {path[: depth + 1] for path in paths.values() for depth in range(len(path))}
    labels, counts = {}, Counter[object]()
    for scope in sorted(scopes, key=lambda one: [*map(int, _NUMBER.findall(one[-1]))]):
        family = scope[:-1], _NUMBER.sub("", scope[-1])
        labels[scope] = family[1], counts[family]
        counts[family] += 1
    return {
        key: tuple(labels[path[: depth + 1]] for depth in range(len(path)))
        for key, path in paths.items()
    }


def _matched(a: Mapping[_Key, object], b: Mapping[_Key, object]) -> dict[_Key, _Key]:
    """Pairs the keys whose labels are equal, and unique on both sides."""
    by_label = {label: key for key, label in b.items()}
    for labels in a.values(), b.values():
        if len(set(labels)) < len(labels):
            for label in (label for label, count in Counter(labels).items() if count > 1):
                by_label.pop(label, None)
    return {key: by_label[label] for key, label in a.items() if label in by_label}


def _pair_rest(keys: dict[str, str], a: Mapping[str, str], b: Mapping[str, str]) -> dict[str, str]:
    """Returns `keys`, and the pairs of keys that are still single and have the same label."""
    taken = set(keys.values())
    return keys | _matched(
        {key: label for key, label in a.items() if key not in keys},
        {key: label for key, label in b.items() if key not in taken},
    )


class _Member(NamedTuple):
    node_id: int
    name: str
    name_in_slot: str
    """A subclassed Keras model may give all its kernels one name. Their slots name the layer."""


class _Side:
    """One of the two graphs."""

    def __init__(self, names: Names, graph: Graph) -> None:
        self.names = names
        self.graph = graph
        self.edges, self.members = graph.edges, graph.members
        self.is_saved_model = "signatures" in graph.edges[0] and not graph.is_tree
        # Each key's node, and which of that node's tensors it is.
        self.parts = {
            key: (node_id, attribute.name + key.removeprefix(attribute.checkpoint_key))
            for key, (node_id, attribute) in names.owners.items()
        }
        self.partners: dict[int, set[int]] = defaultdict(set)
        self._labels = {names.owners[key].node_id: name for key, name in names.scoped_names.items()}
        self._lists_of_variables = {
            node_id
            for node_id, children in enumerate(graph.edges)
            if children
            and all(map(str.isdecimal, children))
            and any(map(graph.is_variable, children.values()))
            and graph.nodes[node_id].python_type not in ("list", "tuple")
        }
        # From every optimizer, since one that wraps another lists the weights but has no slots.
        slots = [slot for one in sorted(names.optimizers) for slot in self.slots(one).items()]
        self._slot_nodes = {slot for _, slot in slots}
        self._names_in_slots = {
            variable: _weight_in(self._labels[slot])
            for (variable, _), slot in slots
            if slot in self._labels
        }

    def is_positional(self, parent: int, name: str) -> bool:
        """Whether the edge leads to a list whose order says nothing of the model."""
        return self.edges[parent][name] in self._lists_of_variables and (
            name in _LISTS_OF_WEIGHTS or parent in self.names.optimizers
        )

    def slot_lists(self, optimizer: int) -> list[str]:
        """Returns the names of a Keras 3 optimizer's lists that have a slot for each weight."""
        weights = self.members(optimizer, KERAS_WEIGHTS).keys()
        return [
            name
            for name in (self.edges[optimizer] if optimizer in self.names.optimizers else ())
            if name not in (KERAS_WEIGHTS, KERAS_STATE)
            and self.is_positional(optimizer, name)
            and self.members(optimizer, name).keys() <= weights
        ]

    def slots(self, optimizer: int) -> dict[tuple[int, str], int]:
        """Returns an optimizer's slots, by their variable and their name."""
        found = {
            (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
            for slot in self.graph.nodes[optimizer].slot_variables
        }
        weights = self.members(optimizer, KERAS_WEIGHTS)
        for name in self.slot_lists(optimizer):
            found |= {
                (weights[at], name): slot for at, slot in self.members(optimizer, name).items()
            }
        return found

    def member(self, node: int) -> _Member:
        return _Member(node, self._labels.get(node, ""), self._names_in_slots.get(node, ""))

    def single_members(self, parent: int, name: str) -> list[_Member]:
        """Returns a list's variables that have no partner yet, and are not slots."""
        return [
            self.member(node)
            for node in dict.fromkeys(self.members(parent, name).values())
            if node not in self.partners and node not in self._slot_nodes
        ]

    def unreached_keys(self) -> dict[str, str]:
        reached = {slot.slot_variable_node_id for slot in self.graph.slots}.union(self.graph.paths)
        owned = {key for key, (node_id, _) in self.parts.items() if node_id in reached}
        return {key: key for key in self.names.keys if key not in owned}


class _Matcher:
    """Walks two graphs in step."""

    def __init__(self, a: _Side, b: _Side) -> None:
        self.a, self.b = a, b
        self.guessed: set[int] = set()
        self._lists: deque[tuple[int, int, str]] = deque()
        self._optimizers: deque[tuple[int, int]] = deque()
        self._steps_left = _STEPS_PER_EDGE * sum(len(one) + 1 for one in (*a.edges, *b.edges))

    def match(self) -> dict[int, int]:
        """Returns each node's partner. One that two paths give different partners has none."""
        self._walk(_model_root(self.a, self.b), _model_root(self.b, self.a))
        while self._lists or self._optimizers:
            if self._lists:
                self._match_list(*self._lists.popleft())
            else:
                self._match_slots(*self._optimizers.popleft())
        return {
            ours: theirs
            for ours, candidates in self.a.partners.items()
            for theirs in candidates
            if len(candidates) == len(self.b.partners[theirs]) == 1
        }

    def _walk(self, ours: int, theirs: int) -> None:
        queue = [(ours, theirs)]
        for ours, theirs in queue:
            if theirs in self.a.partners[ours]:
                continue
            self._spend(len(self.a.edges[ours]) + 1)
            self.a.partners[ours].add(theirs)
            self.b.partners[theirs].add(ours)
            if ours in self.a.names.optimizers or self.a.graph.nodes[ours].slot_variables:
                self._optimizers.append((ours, theirs))
            for name, child in self.a.edges[ours].items():
                if name not in self.b.edges[theirs]:
                    continue
                if self.a.is_positional(ours, name) or self.b.is_positional(theirs, name):
                    self._lists.append((ours, theirs, name))
                else:
                    queue.append((child, self.b.edges[theirs][name]))

    def _match_list(self, ours: int, theirs: int, name: str) -> None:
        self._spend(len(self.a.members(ours, name)) + len(self.b.members(theirs, name)))
        a, b = self.a.single_members(ours, name), self.b.single_members(theirs, name)
        # Different optimizers may spell their slots' names differently.
        stems = [{_NUMBER.sub("", one.name_in_slot) for one in side} for side in (a, b)]
        by_slots = all(one.name_in_slot for one in a + b) and bool(stems[0] & stems[1])
        label = attrgetter("name_in_slot" if by_slots else "name")
        matched = _matched_wholly([*map(label, a)], [*map(label, b)])
        is_sure = by_slots or ours not in self.a.names.optimizers
        if matched is None and len(a) == len(b):
            # The weights that are paired already show how far the numbering has moved on.
            known = [
                (label(self.a.member(node)), label(self.b.member(partner)))
                for node in self.a.members(ours, name).values()
                for partner in self.a.partners.get(node, ())
            ]
            if _differ_only_in_numbering([*zip(map(label, a), map(label, b), strict=True)], known):
                matched = {position: position for position in range(len(a))}
                is_sure = by_slots and stems[0] <= {_NUMBER.sub("", one) for one, _ in known}
        if matched and not is_sure:
            self.guessed.update(a[one].node_id for one in matched)
        for one, other in (matched or {}).items():
            self._walk(a[one].node_id, b[other].node_id)

    def _match_slots(self, ours: int, theirs: int) -> None:
        a, b = self.a.slots(ours), self.b.slots(theirs)
        self._spend(len(a) + len(b))
        for (variable, name), slot in a.items():
            for partner in list(self.a.partners.get(variable, ())):
                if (partner, name) in b:
                    self._walk(slot, b[partner, name])

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            cause = "the two object graphs share their objects too differently to be paired"
            raise errors.UnimplementedError(cause, self.a.names.url)


def _model_root(side: _Side, other: _Side) -> int:
    """A SavedModel's root is the model, which a checkpoint usually has as a child of its root."""
    if side.is_saved_model or not other.is_saved_model:
        return 0
    wanted = {name for name, child in other.edges[0].items() if child not in other.names.optimizers}
    candidates = {0, *side.edges[0].values()} - side.names.optimizers
    overlaps = {node_id: len(wanted.intersection(side.edges[node_id])) for node_id in candidates}
    most = max(overlaps.values())
    best = [node_id for node_id, overlap in overlaps.items() if overlap == most]
    return best[0] if len(best) == 1 else 0


def _weight_in(slot_name: str) -> str:
    """Returns `net_dense_kernel` for the Keras 3 slot `adam/net_dense_kernel_momentum`."""
    return slot_name.rpartition("/")[2].rpartition("_")[0]


def _matched_wholly(a: list[str], b: list[str]) -> dict[int, int] | None:
    """Pairs positions by name, if the names are unique and one list has all of the other's."""
    matched = _matched(dict(enumerate(a)), dict(enumerate(b)))
    return matched if len(matched) == min(len(a), len(b)) and all(a + b) else None


def _differ_only_in_numbering(pairs: list[tuple[str, str]], known: list[tuple[str, str]]) -> bool:
    """Whether pairs of names are those of one model that a process has built twice.

    Keras numbers layers as it makes them, so `dense, dense_1` is later `dense_2, dense_3`.
    """

    def are_alike(names: tuple[str, str]) -> bool:
        return _NUMBER.sub("", names[0]) == _NUMBER.sub("", names[1])

    if not all(map(are_alike, pairs)):
        return False
    shifts = {
        (_NUMBER.sub("", one), _last_number(other) - _last_number(one))
        for one, other in [*pairs, *filter(are_alike, known)]
    }
    return len(shifts) == len({name for name, _ in shifts})


def _last_number(name: str) -> int:
    return int(["0", *_NUMBER.findall(name)][-1])
