"""Sorting what a pickle holds into named tensors, plain values and the tree that holds both.

A tensor's name is its path, joined by `/`. Within a pickled module it is joined by `.`, which gives
the names of `state_dict()`.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tffs.checkpoint.formats.nested import ROOT_NAME, NamedTree, Stored, check_limits
from tffs.checkpoint.formats.pytorch.tensors import Tensor, recognise
from tffs.checkpoint.formats.pytorch.unpickler import BYTES_PER_STEP, Budget, Instance
from tffs.checkpoint.objects.placeholder import Placeholder
from tffs.checkpoint.tensors import boxes, dtypes

_PLACEHOLDERS_KEY = "placeholders"
_MODULE_PARTS = "_parameters", "_buffers", "_modules"
_STEPS_PER_VALUE = 4
_MAX_SHOWN_BITS = 4096  # Of an integer or of bytes, in the metadata.
_whole = lru_cache(maxsize=256)(boxes.whole)  # Tensors of one shape share their box.


class Contents(NamedTree):
    """Walks an unpickled value. The location of a leaf's one part is a `Tensor`, or its values.

    A `Stored` in the value stands for a tensor that is kept elsewhere.
    """

    def __init__(self, root: Any, budget: Budget) -> None:
        super().__init__()
        self.metadata: dict[str, Any] = {}
        """Each branch without tensors, by name, as JSON holds it; and the placeholders' names."""
        self._budget = budget
        self._placeholders: set[str] = set()
        self._shown: dict[int, Instance] = {}
        self._ancestors: set[int] = set()
        self.root = self._walk(root, "")
        if not self.leaves:
            self.metadata = _as_json(self.root if type(self.root) is dict else {"": self.root})
        if self._placeholders:
            key = self.unused(_PLACEHOLDERS_KEY, self.metadata)
            self.metadata[key] = sorted(self._placeholders)

    def _walk(self, raw: Any, name: str) -> Any:
        arguments = raw.args or () if isinstance(raw, Instance) else ()
        self._budget.spend(_STEPS_PER_VALUE + len(name) // BYTES_PER_STEP + len(arguments))
        value = recognise(raw)
        if type(value) is Tensor:
            size = 0 if value.dtype.size else value.nbytes
            value = Stored(value.dtype, value.shape, [(_whole(value.shape), value)], "", size)
        elif isinstance(value, np.ndarray):
            self._budget.spend(value.nbytes // BYTES_PER_STEP)
            dtype = dtypes.as_dtype(value.dtype)
            value = Stored(dtype, value.shape, [(_whole(value.shape), value)])
        if isinstance(value, Stored):
            return self.add(name or ROOT_NAME, value)
        if not isinstance(value, Instance | dict | list | tuple | set | frozenset):
            self._budget.spend_on(value)
            return value
        if id(raw) in self._ancestors:
            return self._placeholder(getattr(raw, "name", f"builtins.{type(raw).__name__}"), {})
        check_limits(0, len(self._ancestors))
        self._ancestors.add(id(raw))
        node: Any
        if isinstance(value, Instance):
            node = self._walk_object(value, name)
        elif isinstance(value, dict):
            node = self._walk_members(value, name)
        else:
            node = list(self._walk_members(dict(enumerate(value)), name).values())
            if isinstance(value, tuple):
                node = tuple(node)
            elif not isinstance(value, list) and set(map(type, node)) <= {str, bytes, int, float}:
                node = set(node)
        self._ancestors.remove(id(raw))
        return node

    def _walk_members(self, members: dict[Any, Any], name: str, joint: str = "/") -> dict[Any, Any]:
        node: dict[Any, Any] = {}
        plain, before = {}, len(self.leaves)
        for key, member in members.items():
            key = self.unused(f"<{key.name}>", node) if isinstance(key, Instance) else key
            path, count = name + joint * bool(name) + _key_text(key), len(self.leaves)
            node[key] = self._walk(member, path)
            if len(self.leaves) == count:
                plain[path] = node[key]
        if len(self.leaves) > before:
            self.metadata |= _as_json(plain)
        return node

    def _walk_object(self, instance: Instance, name: str) -> Placeholder:
        """Objects refer to one another freely, so each is walked once, unless it is a module."""
        self._budget.spend_on(instance.name)
        state = instance.state
        if isinstance(state, dict) and all(type(state.get(p)) is dict for p in _MODULE_PARTS):
            members = {key: v for key, v in state.items() if not _key_text(key).startswith("_")}
            for part in _MODULE_PARTS:
                members |= state[part]
            self._budget.spend_on(state)
            return self._placeholder(instance.name, self._walk_members(members, name, "."))
        if instance.args is None or id(instance) in self._shown:
            return self._placeholder(instance.name, {})
        self._shown[id(instance)] = instance
        attributes, state = (state, None) if isinstance(state, dict) else ({}, state)
        others = {"args": instance.args or None, "items": instance.items or None, "state": state}
        members = {key: value for key, value in others.items() if value is not None}
        members |= attributes | (instance.entries or {})
        joint = "." if instance.name.startswith("__torch__.") else "/"  # A TorchScript module.
        return self._placeholder(instance.name, self._walk_members(members, name, joint))

    def _placeholder(self, name: str, contents: dict[Any, Any]) -> Placeholder:
        self._placeholders.add(name)
        return Placeholder(name, contents)


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return ",".join(map(_key_text, key))
    return key if isinstance(key, str) else str(_as_json(key))


def _as_json(node: Any) -> Any:
    if isinstance(node, Placeholder | Instance):
        contents = getattr(node, "contents", None)
        return {f"<{node.name}>": _as_json(contents)} if contents else f"<{node.name}>"
    if isinstance(node, dict):
        return {_key_text(key): _as_json(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return list(map(_as_json, node))
    if isinstance(node, set | frozenset):
        return sorted(map(_as_json, node), key=str)
    node = node.item() if isinstance(node, np.generic) else node
    if isinstance(node, int) and node.bit_length() > _MAX_SHOWN_BITS:
        return f"<{node.bit_length()} bits>"
    if isinstance(node, bytes) and 8 * len(node) > _MAX_SHOWN_BITS:
        return f"<{len(node)} bytes>"
    is_json = isinstance(node, str | int | None) or (type(node) is float and math.isfinite(node))
    return node if is_json else repr(node)
