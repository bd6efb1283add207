"""Objects that are saved as their state: those with `state_dict()`, pytrees, records and RNGs."""

import copy
import dataclasses
import enum
import random
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tffs.checkpoint.tensors import frameworks
from tffs.checkpoint.tensors.frameworks.adapter import Holder
from tffs.checkpoint.tensors.ties import Tie
from tffs.checkpoint.tensors.values import Chunked
from tffs.checkpoint.tensors.variant import Variant

_NEVER_HOLDERS = frozenset(
    {np.ndarray, dict, list, tuple, deque, bool, int, float, str, bytes, type(None)}
    | {Chunked, Tie, Variant}
)


def holder_of(value: Any) -> Holder | None:
    """Returns None for a tensor, a container or a plain value."""
    if type(value) in _NEVER_HOLDERS or isinstance(value, type) or frameworks.of_tensor(value):
        return None
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        kind: Any = type(value)
        return Holder(value._asdict(), rebuild=lambda state: kind._make(state.values()))
    if isinstance(value, enum.Enum):
        return Holder(value.value, rebuild=type(value))
    if not isinstance(value, dict):
        for adapter in frameworks.loaded():
            if holder := adapter.holder(value):
                return holder
    if has_state_dict(value):
        return Holder(value.state_dict(), getattr(value, "load_state_dict", None))
    return _generator(value) or _record(value)


def has_state_dict(value: Any) -> bool:
    """Asks without calling it, which can be costly or a collective operation."""
    return callable(getattr(type(value), "state_dict", None))


def state_of(value: Any, siblings: Mapping[str, Any] | None = None) -> Any:
    """Returns what is saved for a value: itself, unless it holds a state."""
    if (holder := holder_of(value)) is None:
        return value
    return state_of(holder.beside(siblings) if holder.beside and siblings else holder.state)


def _generator(value: Any) -> Holder | None:
    """Random generators, and iterators that give and take their position in the same way."""
    if isinstance(value, np.random.Generator):
        return _copyable(value, value.bit_generator.state, _set_bit_generator)
    if isinstance(value, random.Random):
        return _copyable(value, value.getstate(), type(value).setstate)
    if hasattr(type(value), "get_state") and hasattr(type(value), "set_state"):
        return _copyable(value, value.get_state(), type(value).set_state)
    return None


def _set_bit_generator(generator: np.random.Generator, state: Any) -> None:
    generator.bit_generator.state = state


def _copyable(value: Any, state: Any, assign: Callable[[Any, Any], object]) -> Holder:
    def rebuild(state: Any) -> Any:
        assign(new := copy.deepcopy(value), state)
        return new

    return Holder(state, partial(assign, value), rebuild)


def _record(value: Any) -> Holder | None:
    if isinstance(value, dict) or not dataclasses.is_dataclass(value):
        return None

    def assign(record: Any, state: dict[str, Any]) -> Any:
        for name, member in state.items():
            object.__setattr__(record, name, member)
        return record

    state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_frozen = value.__dataclass_params__.frozen  # type: ignore[union-attr]
    load = None if is_frozen else partial(assign, value)
    return Holder(state, load, lambda state: assign(copy.copy(value), state))
