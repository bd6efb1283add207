"""How Python values become nodes of an object graph, and come back.

A node's `python_type`, which TensorFlow ignores, is stored in checkpoints, so each name keeps its
meaning for ever. docs/format.md lists them. A name is only ever looked up in the tables here and in
the adapters: nothing that a file names is imported or called.
"""

import argparse
import ast
import collections
import datetime
import decimal
import pathlib
import re
import types
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.tensors import dtypes, frameworks
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.frameworks.adapter import JAX_ARRAY, JAX_WEAK_ARRAY, Saved
from tffs.checkpoint.tensors.values import Chunked

PLAIN_TYPES = (bool, int, float, complex, str, bytes)
ARRAY_TYPES = ("", "torch.Tensor", JAX_ARRAY, JAX_WEAK_ARRAY)
"""The `python_type`s of values that come back as arrays, and of which framework they were."""

_MAX_TENSOR_RANK = 32
_MAX_KEY_LENGTH = 10_000
_MAX_DIGITS = 19
_NUMPY_SCALAR = "numpy.scalar"
_NAME_PARTS = re.compile(r"(?P<kind>[^\[(]*)(?:\((?P<option>.*)\))?(?:\[(?P<items>\w+)\])?")
_LIKE_A_LITERAL = re.compile(r"""[-0-9('"]|b['"]|(?:True|False|None)$""")
_FACTORIES = {kind.__name__: kind for kind in (*PLAIN_TYPES, list, dict, set, tuple)}
_MAPPINGS: dict[str, Any] = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_NAMESPACES: dict[str, Any] = {
    "SimpleNamespace": types.SimpleNamespace,
    "Namespace": argparse.Namespace,
}
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}


class _Text(NamedTuple):
    """A type whose values are stored as one string."""

    kind: type
    encode: Callable[[Any], str]
    decode: Callable[[str], Any]


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if (found := dtypes.as_dtype(dtype)).dtype != dtype:
        raise errors.InvalidArgumentError(f"the dtype {dtype} cannot be saved; pass its name")
    return found.name


# A subclass comes before its base.
_TEXTS = {
    "int.hex": _Text(int, hex, partial(int, base=16)),
    "Path": _Text(pathlib.Path, str, pathlib.Path),
    "PurePosixPath": _Text(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "PureWindowsPath": _Text(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "datetime": _Text(datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": _Text(datetime.date, str, datetime.date.fromisoformat),
    "timedelta": _Text(
        datetime.timedelta,
        lambda value: str(value // datetime.timedelta.resolution),
        lambda text: int(text) * datetime.timedelta.resolution,
    ),
    "Decimal": _Text(decimal.Decimal, str, decimal.Decimal),
    "UUID": _Text(uuid.UUID, str, uuid.UUID),
    "numpy.dtype": _Text(np.dtype, _dtype_name, lambda text: dtypes.as_dtype(text).dtype),
}


class Parts(NamedTuple):
    python_type: str
    members: Mapping[str, Any] | None
    """None if the value is stored as one tensor."""
    stored: Any = None
    """That tensor."""


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, Chunked)


def take_apart(value: Any) -> Parts:
    """Says how to store a value that holds no state of its own; see `holders.state_of`."""
    kind = type(value)
    if kind is np.ndarray or kind is Chunked:
        return Parts("", None, value)
    if kind in PLAIN_TYPES and (kind is not int or -(2**63) <= value < 2**63):
        return Parts(kind.__name__, None, value)
    if value is None:
        return Parts("None", {})
    if isinstance(value, Mapping):
        return _take_mapping_apart(value)
    if kind not in (list, tuple):
        for adapter in frameworks.loaded():
            if described := adapter.describe(value):
                return Parts(described[0], None, described[1])
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return _take_collection_apart(name, value)
    if kind in _NAMESPACES.values():
        return Parts(kind.__name__, vars(value))
    if isinstance(value, np.generic):
        return Parts("str" if kind is np.str_ else _NUMPY_SCALAR, None, value)
    if isinstance(value, type) and hasattr(value, "dtype"):  # Such as `np.float32`.
        value = dtypes.as_dtype(value).dtype
    for name, text in _TEXTS.items():
        if isinstance(value, text.kind):
            return Parts(name, None, text.encode(value))
    return Parts("bytearray" if kind is bytearray else "", None, value)


def _take_mapping_apart(value: Mapping[Any, Any]) -> Parts:
    kind = next((name for name, one in _MAPPINGS.items() if isinstance(value, one)), "dict")
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
        kind = f"defaultdict({getattr(value.default_factory, '__name__', '')})"
    if all(isinstance(key, str) for key in value):
        return Parts(kind, value)
    items = "int" if all(type(key) is int for key in value) else "literal"
    return Parts(f"{kind}[{items}]", {_name_of(key): child for key, child in value.items()})


def _name_of(key: Any) -> str:
    """Returns a key as Python writes it. A string has quotes only if it looks like a literal."""
    if isinstance(key, str):
        return repr(str(key)) if _LIKE_A_LITERAL.match(key) else key
    name = repr(key.item() if isinstance(key, np.generic) else key)
    if type(key) is not int and _key_of(name) != key:
        raise errors.InvalidArgumentError(
            f"a key is a str, bytes, a finite number, None or a tuple of those, unlike {name}"
        )
    return name


def _key_of(name: str) -> Any:
    if name.isdecimal() and len(name) < _MAX_DIGITS:  # Much faster than parsing.
        return int(name)
    if len(name) <= _MAX_KEY_LENGTH and _LIKE_A_LITERAL.match(name):
        try:
            hash(key := ast.literal_eval(name))
            return key
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            pass
    return name


def _take_collection_apart(kind: str, value: Any) -> Parts:
    items = value if is_sequence(value) else list(value)
    if isinstance(value, set | frozenset):  # So that equal sets are stored alike.
        items.sort(key=repr)
    if getattr(value, "maxlen", None) is not None:
        kind = f"{kind}({value.maxlen})"
    if _is_regular(items):
        return Parts(f"{kind}[str]" if _holds_text(items) else kind, None, items)
    return Parts(kind, {str(number): child for number, child in enumerate(items)})


def _split(python_type: str) -> tuple[str, str, str]:
    """Splits `deque(5)[str]` into its kind, its option and what its keys or items are."""
    found = _NAME_PARTS.fullmatch(python_type)
    return (found["kind"], found["option"] or "", found["items"] or "") if found else ("", "", "")


def rebuild_container(python_type: str, members: dict[str, Any]) -> Any:
    """Reverses `take_apart`. If an edit has renamed or dropped members, a dict loses least."""
    if python_type == "dict":
        return members
    if python_type == "None" and not members:
        return None
    kind, option, items = _split(python_type)
    if kind in _COLLECTIONS:
        is_whole = list(members) == [*map(str, range(len(members)))]
        return _collect(kind, option, list(members.values())) if is_whole else members
    if kind in _NAMESPACES:
        vars(namespace := _NAMESPACES[kind]()).update(members)
        return namespace
    if items and len(keyed := {_key_of(n): one for n, one in members.items()}) == len(members):
        members = keyed
    if kind == "defaultdict":
        return collections.defaultdict(_FACTORIES.get(option), members)
    return _MAPPINGS[kind](members) if kind in _MAPPINGS else members


def _collect(kind: str, option: str, items: list[Any]) -> Any:
    if kind == "deque" and option.isdecimal() and len(option) < _MAX_DIGITS:
        return collections.deque(items, int(option))
    try:
        return _COLLECTIONS[kind](items)
    except TypeError:  # A set's records come back as dicts, which no set can hold.
        return items


def rebuild_leaf(python_type: str, array: Array | Saved) -> Any:
    """Reverses `take_apart` for a value that was stored as one tensor.

    A framework's own value, such as a `torch.dtype`, stays as stored unless that is imported.
    """
    if isinstance(array, Saved):  # Only the outline is wanted.
        array.python_type = python_type
        return array
    if python_type in ARRAY_TYPES:
        adapter = frameworks.of_tensor(array)
        return adapter.revive(python_type, array) if adapter else array
    try:
        return _rebuild_leaf(python_type, array)
    except (ValueError, TypeError, ArithmeticError, RuntimeError, AttributeError) as error:
        raise errors.DataLossError(f"a stored {python_type!r} is malformed: {error}") from None


def _rebuild_leaf(python_type: str, array: Array) -> Any:
    if python_type == _NUMPY_SCALAR:
        return array[()]
    if python_type in _TEXTS:
        return _TEXTS[python_type].decode(array.item().decode())
    framework, dot, _ = python_type.partition(".")
    if dot:
        stored = array.item().decode() if array.dtype == object else array
        adapter = frameworks.if_loaded(framework)
        return adapter.revive(python_type, stored) if adapter else stored
    kind, option, items = _split(python_type)
    if "str" in (kind, items) and array.dtype == object:
        texts = [item.decode(errors="surrogateescape") for item in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    value = array.tolist()
    if kind in _COLLECTIONS and array.ndim:
        return _collect(kind, option, value)
    return bytearray(value) if kind == "bytearray" and isinstance(value, bytes) else value


def _is_regular(items: Collection[Any], depth: int = 1) -> bool:
    """Whether one tensor holds a list exactly: its rows are alike, and its elements of one type."""
    kinds = set(map(type, items))
    if kinds == {list} and len(set(map(len, items))) == 1 and depth <= _MAX_TENSOR_RANK:
        rows = {id(row): row for row in items}.values()  # A repeated row needs one look.
        return _is_regular([item for row in rows for item in row], depth + 1)
    if kinds == {int}:
        return all(-(2**63) <= item < 2**63 for item in items)
    return len(kinds) == 1 and kinds.pop() in PLAIN_TYPES


def _holds_text(value: Any) -> bool:
    return _holds_text(value[0]) if is_sequence(value) else isinstance(value, str)
