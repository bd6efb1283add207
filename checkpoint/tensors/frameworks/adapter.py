"""What tffs asks of a framework. Each module beside this one answers for one framework."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.targets import Target

JAX_ARRAY, JAX_WEAK_ARRAY = "jax.Array", "jax.Array:weak"
"""A weakly typed array takes the dtype of the other operand, as Python's numbers do."""


@dataclass(eq=False)
class Saved:
    """A value in a checkpoint, before it is read: a tensor, which has a key, or a container."""

    python_type: str
    members: dict[str, "Saved"] = field(default_factory=dict)
    key: str | None = None
    dtype: DType | None = None
    shape: Shape = ()
    constant: Any = None
    """The value itself, where a format keeps it with its structure."""


class Situation(NamedTuple):
    """What an object may consult to get ready for a restore."""

    saved: Saved
    siblings: Mapping[str, Any]
    """The values beside the object in the template."""
    report: Callable[[str], object]
    """Takes a reason why the saved state does not fit the object."""


class Holder(NamedTuple):
    """An object that is saved as its state."""

    state: Any
    load: Callable[[Any], object] | None = None
    """Puts a restored state in the object. None if the object is immutable."""
    rebuild: Callable[[Any], Any] | None = None
    """Returns a new object with a restored state. None if there is no way to make one."""
    expect: Callable[[Situation], Any] | None = None
    """Returns the template for the state, for an object that makes its state lazily."""
    is_variable: bool = False
    """Whether the state is one tensor, which the object stands for."""
    optional: frozenset[str] = frozenset()
    """Members that only the checkpoint, or only the object, may have."""
    framework: str | None = None
    """Whose tensors `load` wants, where neither the template nor the checkpoint says."""
    beside: Callable[[Mapping[str, Any]], Any] | None = None
    """Returns the state to save, for an object that names it after the values beside it."""


class Adapter:
    """The methods that take a `tensor` are called only with instances of `tensor_types`."""

    tensor_types: tuple[type, ...] = ()
    ties_weights = False
    """Whether a tensor in two places is one weight of a model, rather than two that are equal."""

    def holder(self, value: Any) -> Holder | None:
        """Returns None unless `value` is one of the framework's objects with state."""
        return None

    def describe(self, value: Any) -> tuple[str, Any] | None:
        """Returns the `python_type` of one of the framework's values, and what to store for it."""
        return None

    def revive(self, python_type: str, stored: Any) -> Any:
        """Reverses `describe`, given what was stored or the tensor that was made of it."""
        return stored

    def typed(self, tensor: Any, target: Target, saved: Saved) -> Target:
        """Adapts a template's target to the saved `python_type`, or raises if that does not fit."""
        return target

    def stated_dtype(self, tensor: Any) -> DType | None:
        """Returns the dtype where the array from `to_numpy` cannot tell it."""
        return None

    def identity(self, tensor: Any) -> Hashable | None:
        """Returns something that is equal only for live tensors that are the same memory."""
        return id(tensor)

    def to_numpy(self, tensor: Any) -> Any:
        """Returns the values, shared if they are in host memory."""
        raise NotImplementedError

    def device_chunks(self, tensor: Any) -> Iterator[Array] | None:
        """Returns None if `to_numpy` needs no copy. Else each chunk is valid until the next."""
        return None

    def writable_view(self, tensor: Any) -> Array | None:
        """Returns the tensor's very memory, if it is mutable and on the host."""
        return None

    def from_numpy(self, array: Array) -> Any:
        """Returns a tensor, or the array itself if the framework cannot hold it exactly."""
        raise NotImplementedError

    def target(self, tensor: Any, in_place: bool) -> Target:
        """Returns where to restore: into the tensor if asked and possible, or else one like it."""
        raise NotImplementedError


def numbered(names: Iterable[str], values: Iterable[Any]) -> Mapping[str, Any]:
    """Returns the values by name. A name that comes again gets `_1`, `_2` and so on."""
    found: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for name, value in zip(names, values, strict=True):
        unique = name
        while unique in found:
            counts[name] = counts.get(name, 0) + 1
            unique = f"{name}_{counts[name]}"
        found[unique] = value
    return found
