"""Matching a template, the `into` or `like` of a restore, with a checkpoint's outline.

Matching finds every misfit and changes no value. It gives the reads to make, and a function that
then assembles the result and hands each object its state.
"""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.objects import outlines, python_types
from tffs.checkpoint.objects.holders import has_state_dict, holder_of
from tffs.checkpoint.objects.keys import Path
from tffs.checkpoint.objects.python_types import ARRAY_TYPES, take_apart
from tffs.checkpoint.tensors import boxes, dtypes, frameworks, targets
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.frameworks.adapter import (
    JAX_ARRAY,
    JAX_WEAK_ARRAY,
    Holder,
    Saved,
    Situation,
)
from tffs.checkpoint.tensors.targets import Part, Target

_Build = Callable[[], Any]


class _Place(NamedTuple):
    path: Path
    in_place: bool
    """Whether tensors and objects here are overwritten, where they can be."""
    is_owned: bool
    """Whether containers are too. Those in an object's state, or in an immutable one, are not."""
    state_of: Holder | None = None
    """The object whose `load` alone will see the value."""
    siblings: Mapping[str, Any] = {}


class Match:
    """Call `start`, read `whole` into `arrays`, fill `targets`, and call what `start` gave."""

    def __init__(
        self, is_partial: bool, convert: outlines.Convert | None, places: Callable[[str], Hashable]
    ) -> None:
        """`places` is equal, and true, for the keys of tensors that are stored once."""
        self.whole: set[str] = set()
        self.arrays: dict[str, Array] = {}
        self.targets: list[tuple[str, Target]] = []
        self._is_partial = is_partial
        self._convert = convert
        self._places = places
        self._missing: list[tuple[Path, Hashable | None]] = []
        self._extra: list[Path] = []
        self._misfits: list[str] = []
        self._overwritten: dict[Hashable, tuple[Path, str]] = {}
        self._ties: list[tuple[Path, str, Path, str]] = []
        self._variables: dict[int, tuple[Any, Path, str, _Build]] = {}
        self._made: dict[Hashable, tuple[Any, Saved, _Build]] = {}
        self._owned: set[int] = set()

    def start(
        self, template: Any, saved: Saved, in_place: bool, differ: Callable[[str, str], bool]
    ) -> _Build:
        """Raises one error for all that does not fit. `differ` compares two stored tensors."""
        if in_place and not _is_fillable(template):
            raise errors.InvalidArgumentError(
                f"`into` must be a dict or an object that loads its state, which a "
                f"{type(template).__name__} is not; pass it as `like`, and use the result"
            )
        build = self._visit(template, saved, _Place((), in_place, in_place))
        for path, key, first_path, first_key in self._ties:
            if differ(key, first_key):
                self._misfit(
                    path, f"it is tied to {_shown(first_path)}, but they were saved unequal"
                )
        # An export may have only one name for a tied tensor.
        missing = [path for path, memory in self._missing if memory not in self._overwritten]
        lines = [f"{_shown(path)} is missing from the checkpoint" for path in missing]
        lines += [f"{_shown(path)} is only in the checkpoint" for path in self._extra]
        if lines or self._misfits:
            advice = "; partial=True skips what only the checkpoint has" if self._extra else ""
            listed = "".join(f"\n  {line}" for line in lines + self._misfits)
            raise errors.InvalidArgumentError(f"it does not fit the template{advice}:{listed}")
        return build

    def _misfit(self, path: Path, reason: str) -> _Build:
        self._misfits.append(f"{_shown(path)}: {reason}")
        return lambda: None

    def _visit(self, template: Any, saved: Saved, place: _Place) -> _Build:
        if holder := holder_of(template):
            if holder.is_variable and saved.key and (place.in_place or holder.rebuild):
                return self._variable(template, holder, saved, saved.key, place)
            return self._holder(template, holder, saved, place)
        if _is_tensor(template):
            return self._tensor(template, saved, place)
        names_members = isinstance(template, Mapping) and bool(template)
        is_root = not place.path and not place.state_of
        if _is_plain(template) and not (
            names_members and (is_root or outlines.holds_arrays(saved))
        ):
            return self._as_saved(template, saved, place)
        return self._container(template, saved, place)

    def _variable(
        self, template: Any, holder: Holder, saved: Saved, key: str, place: _Place
    ) -> _Build:
        """A variable that is in several places is read once, and stays one variable."""
        if first := self._variables.get(id(template)):
            _, first_path, first_key, build = first
            self._ties.append((place.path, key, first_path, first_key))
            return build
        build = cache(self._holder(template, holder, saved, place))
        self._variables[id(template)] = template, place.path, key, build  # Keeps its id in use.
        return build

    def _holder(self, template: Any, holder: Holder, saved: Saved, place: _Place) -> _Build:
        state, load, rebuild = holder.state, holder.load, holder.rebuild
        if place.in_place and not (load or rebuild):
            return self._misfit(place.path, "it has state_dict(), but no load_state_dict()")
        if holder.expect:
            situation = Situation(saved, place.siblings, partial(self._misfit, place.path))
            state = holder.expect(situation)
        inner = place._replace(is_owned=False, state_of=place.state_of if rebuild else holder)
        if place.in_place and load and holder.is_variable and _is_tensor(state):
            fill = self._tensor(state, saved, inner, load)
            return lambda: (fill(), template)[1]
        if holder.optional or (rebuild and isinstance(state, Mapping)):
            build = self._container(state, saved, inner, holder.optional)
        else:
            build = self._visit(state, saved, inner)
        if place.in_place and load:
            return lambda: (load(build()), template)[1]
        return (lambda: rebuild(build())) if rebuild else build

    def _claim(self, container: Any, place: _Place) -> bool:
        """Whether to change a container itself. If it is in two places, only the first does."""
        if not place.is_owned or not _is_mutable(container) or id(container) in self._owned:
            return False
        self._owned.add(id(container))
        return True

    def _container(
        self, template: Any, saved: Saved, place: _Place, optional: frozenset[str] = frozenset()
    ) -> _Build:
        python_type, members, _ = take_apart(template)
        if members is None:
            return self._misfit(place.path, f"tffs cannot restore a {type(template).__name__}")
        if saved.key is not None:
            return self._misfit(place.path, "a tensor was saved, but the template has a container")
        is_owned, builds = self._claim(template, place), []
        for name, member in members.items():
            inner = _Place((*place.path, name), place.in_place, is_owned, place.state_of, members)
            if name in saved.members:
                builds.append(self._visit(member, saved.members[name], inner))
                continue
            builds.append(_constant(member))
            if name not in optional:
                self._missing.append((inner.path, _memory_of(member) if place.in_place else None))
        if not self._is_partial:
            extra = (name for name in saved.members if name not in members and name not in optional)
            self._extra += ((*place.path, name) for name in extra)
        names = list(members)

        def build() -> Any:
            values = [one() for one in builds]
            if isinstance(template, Mapping):
                new = template if is_owned else _copy_of(template)
                for key, value in zip(list(template), values, strict=True):
                    new[key] = value  # type: ignore[index]
                return new
            new = python_types.rebuild_container(python_type, dict(zip(names, values, strict=True)))
            return _refill(template, new) if is_owned else new

        return build

    def _as_saved(self, template: Any, saved: Saved, place: _Place) -> _Build:
        """A value with no tensor in it takes whatever was saved in its place."""
        self.whole.update(one.key for one in outlines.tensors_in(saved) if one.key is not None)
        holder, arrays, key = place.state_of, self.arrays, saved.key
        is_blank = template is None or (isinstance(template, Mapping) and not template)
        is_typed = not holder or place.path == (key,)  # An object's own values may change type.
        if key and saved.python_type in ARRAY_TYPES and is_typed and not is_blank:
            # A flat checkpoint has Python's values as arrays, and so has a step after `jit`.
            python_type = take_apart(template).python_type
            if not _could_be_array(template, saved):
                reason = f"a tensor of shape {list(saved.shape)} was saved, not a {python_type}"
                return self._misfit(place.path, reason)
            # Of JAX's arrays, only a weak scalar computes as Python's value does.
            if saved.python_type != JAX_ARRAY and not (
                saved.python_type == JAX_WEAK_ARRAY and saved.shape
            ):
                saved = Saved(python_type, key=key)
        asked = None if holder else self._convert
        unmarked = frameworks.converter(holder.framework) if holder else None
        is_owned = self._claim(template, place)

        def build() -> Any:
            value = outlines.value_of(saved, arrays, asked, unmarked)
            return _refill(template, value) if is_owned else value

        return build

    def _tensor(
        self, template: Any, saved: Saved, place: _Place, assign: Callable[[Any], Any] | None = None
    ) -> _Build:
        if saved.key is None or saved.dtype is None:
            return self._misfit(place.path, "the template has a tensor, but none was saved")
        try:
            target = _target_for(template, place.in_place)
            if adapter := frameworks.of_tensor(template):
                target = adapter.typed(template, target, saved)
            if target.shape != saved.shape:
                raise errors.InvalidArgumentError(
                    f"it has shape {list(target.shape)}, but {list(saved.shape)} was saved"
                )
            target = _cast_from(saved.dtype, target, saved.key)
        except errors.InvalidArgumentError as error:
            return self._misfit(place.path, error.cause)
        if target.memory is None and assign:  # At once, so that the old value can be freed.
            target = target.handed_to(assign)
        elif target.memory in self._overwritten:
            self._ties.append((place.path, saved.key, *self._overwritten[target.memory]))
            return _constant(template)
        elif target.memory is not None:
            self._overwritten[target.memory] = place.path, saved.key
        elif adapter and adapter.ties_weights:
            # Both must tie it: a template may repeat one placeholder for unrelated tensors.
            first = self._made.get(identity := adapter.identity(template))
            if first and self._are_stored_once(first[1], saved):
                return first[2]
            target = target._replace(result=cache(target.result))
            self._made[identity] = template, saved, target.result  # Keeps its identity in use.
        self.targets.append((saved.key, target))
        return target.result

    def _are_stored_once(self, one: Saved, other: Saved) -> bool:
        places = [self._places(str(saved.key)) for saved in (one, other)]
        return one.dtype is other.dtype and bool(places[0]) and places[0] == places[1]


def _shown(path: Path) -> str:
    return repr("/".join(path)) if path else "the whole"


def _constant(value: Any) -> _Build:
    return lambda: value


def _is_tensor(value: Any) -> bool:
    return bool(frameworks.of_tensor(value)) or isinstance(value, np.ndarray | np.number | np.bool_)


def _is_fillable(root: Any) -> bool:
    if has_state_dict(root) or isinstance(root, dict):
        return True
    holder = holder_of(root)
    return bool(holder.load) if holder else isinstance(root, MutableMapping)


def _is_plain(value: Any) -> bool:
    """Whether it has no tensor and no object with state in it."""
    if _is_tensor(value) or has_state_dict(value) or holder_of(value):
        return False
    return all(map(_is_plain, (take_apart(value).members or {}).values()))


def _could_be_array(template: Any, saved: Saved) -> bool:
    if python_types.is_sequence(template):
        return bool(saved.shape)
    is_text = isinstance(template, str | bytes)
    is_alike = is_text == (saved.dtype is dtypes.STRING)
    return type(template) in python_types.PLAIN_TYPES and not saved.shape and is_alike


def _is_mutable(value: Any) -> bool:
    is_namespace = take_apart(value).python_type.endswith("Namespace")
    return is_namespace or isinstance(value, MutableMapping | list | set | deque)


def _copy_of(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Keeps a dict's class and attributes, such as the versions on a PyTorch `state_dict()`."""
    return copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)


def _refill(old: Any, new: Any) -> Any:
    """Returns the old container with the new one's contents, or the new one if they are unlike."""
    if isinstance(old, MutableMapping) and isinstance(new, Mapping):
        old.clear()
        for key, value in new.items():
            old[key] = value
    elif not isinstance(old, type(new)):
        return new
    elif isinstance(old, list | deque | set):
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(new)
    else:
        _refill(vars(old), vars(new))
    return old


def _target_for(template: Any, in_place: bool) -> Target:
    if adapter := frameworks.of_tensor(template):
        with frameworks.refusing("it cannot be restored"):
            return adapter.target(template, in_place)
    dtype, shape = dtypes.as_dtype(template.dtype), template.shape
    if isinstance(template, np.generic):
        return targets.on_host(dtype, shape, lambda array: array[()])
    is_fillable = template.flags.writeable and not targets.is_broadcast(shape, template.strides)
    if not (in_place and is_fillable and dtype.size):
        return targets.on_host(dtype, shape, lambda array: array)
    part = Part(boxes.whole(shape), lambda: np.asarray(template))
    return Target(dtype, shape, [part], lambda: template, id(template))


def _memory_of(template: Any) -> Hashable | None:
    try:
        return _target_for(template, True).memory if _is_tensor(template) else None
    except errors.InvalidArgumentError:
        return None


def _cast_from(stored: dtypes.DType, target: Target, key: str) -> Target:
    """Integers may be narrowed, as Python's and NumPy's are for JAX, if each value fits."""
    if stored is target.dtype:
        return target
    if not (stored.is_integer and target.dtype.is_integer):
        dtypes.check_cast(stored, target.dtype)
    if not stored.is_integer or np.can_cast(stored.dtype, target.dtype.dtype):
        return target

    def narrowing(part: Part) -> Part:
        def deliver(values: Array) -> None:
            narrowed = values.astype(target.dtype.dtype)
            if (narrowed != values).any():
                cause = f"it holds integers that the template's {target.dtype.name} cannot"
                raise errors.InvalidArgumentError(cause, tensor=key)
            np.copyto(out := part.buffer(), narrowed)
            if part.deliver:
                part.deliver(out)

        return Part(part.box, lambda: np.empty(part.box.shape, stored.dtype), deliver)

    is_narrowed = target.dtype.is_integer
    return target._replace(parts=list(map(narrowing, target.parts))) if is_narrowed else target
