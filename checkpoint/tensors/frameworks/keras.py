"""Keras 3's models, layers, optimizers and variables, on any back end.

Keras numbers layers as a process makes them, so their names do not identify them. A layer is known
by its attribute and its key or index there, or else by its class and its turn within that class.
An optimizer's variables are in the order of the trainable weights, which changes when other layers
are frozen. So an optimizer that is in or beside its model has each slot under its weight's path.
Any other slot keeps Keras's name for it, which spells out the weight's layer, and pairs by that.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import keras

from tffs.checkpoint.tensors.frameworks.adapter import Adapter, Holder, Saved, Situation, numbered

_OPTIMIZER = "optimizer"
# The names in TensorFlow's checkpoints of Keras, by which the tools know an optimizer.
_ITERATIONS, _VARIABLES = "_iterations", "_variables"
_OWN_CONTAINERS = {"_layers", "_modules"}  # Keras and PyTorch keep all of a layer's layers there.
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")
_UNNAMED_VARIABLE = re.compile(r"^variable_[0-9]+$")


class _Keras(Adapter):
    def holder(self, value: Any) -> Holder | None:
        if isinstance(value, keras.Variable):
            return Holder(value.value, value.assign, is_variable=True)
        if isinstance(value, keras.optimizers.Optimizer):
            return Holder(
                _optimizer_state(value, {}),
                _nothing,
                expect=partial(_expected, value),
                beside=lambda siblings: _optimizer_state(value, _paths_among(siblings)),
            )
        if isinstance(value, keras.Metric | keras.random.SeedGenerator):
            variables = value.variables if isinstance(value, keras.Metric) else [value.state]
            return Holder(_by_name(variables), _nothing)
        if not isinstance(value, keras.Layer):
            return None
        if hasattr(value, "jax_state_sync"):  # Inside `fit`, the variables are empty until then.
            value.jax_state_sync()
        state, finish = _layer_state(value, set()), partial(_refresh, value)
        if not isinstance(value, keras.Model):
            return Holder(state, finish)
        optimizers = {  # A GAN has two.
            name: attribute
            for name, attribute in vars(value).items()
            if isinstance(attribute, keras.optimizers.Optimizer) and not name.startswith("_")
        }

        def with_optimizers() -> dict[str, Any]:
            paths = _paths_in(state)
            return state | {name: _optimizer_state(one, paths) for name, one in optimizers.items()}

        def expect(situation: Situation) -> Any:
            for name, optimizer in optimizers.items():
                if (saved := situation.saved.members.get(name)) and _lacks_slots(optimizer, saved):
                    if name == _OPTIMIZER:
                        optimizer.build(value.trainable_variables)
                    else:
                        situation.report(f"its {name} is not built; call its build(variables)")
                _check_told_apart(optimizer, _paths_in(state), situation)
            return with_optimizers()

        return Holder(with_optimizers(), finish, expect=expect, optional=frozenset([_OPTIMIZER]))


def _nothing(state: Any) -> None:
    """The variables of a state are assigned as they are read."""


def _refresh(layer: Any, state: Any) -> None:
    """A `Normalization` layer computes with copies of its variables."""
    for one in layer._flatten_layers():
        if isinstance(one, keras.layers.Normalization):
            one.finalize_state()


def _variable_name(variable: Any) -> str:
    return _UNNAMED_VARIABLE.sub("variable", variable.name)


def _by_name(variables: list[Any]) -> dict[str, Any]:
    return dict(numbered(map(_variable_name, variables), variables))


def _layer_state(layer: Any, seen: set[int]) -> dict[str, Any]:
    """Returns the variables that are not in `seen` yet, so that a shared layer appears once."""
    names, values = [], []
    for name, child in _children(layer):
        if state := _layer_state(child, seen):
            names.append(name)
            values.append(state)
    own = [variable for variable in layer.variables if id(variable) not in seen]
    seen.update(map(id, own))
    for name, buffer in _buffers(layer).items():
        if id(buffer) not in seen:
            seen.add(id(buffer))
            names.append(name)
            values.append(buffer)
    return dict(numbered([*map(_variable_name, own), *names], own + values))


def _buffers(layer: Any) -> dict[str, Any]:
    """Keras makes variables of a PyTorch module's parameters, but not of its persistent buffers."""
    if not isinstance(layer, keras.layers.TorchModuleWrapper):
        return {}
    persistent = layer.module.state_dict()
    return {name: buffer for name, buffer in layer.module.named_buffers() if name in persistent}


def _children(layer: Any) -> list[tuple[str, Any]]:
    """Returns the layers directly in a layer. Those that only position tells apart share a name."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    # On PyTorch's back end, a layer's attributes that are layers are kept apart.
    members = vars(layer) | vars(layer).get("_modules", {})
    is_graph = isinstance(layer, keras.Sequential | keras.Function)
    places: dict[int, str] = {}
    for name in sorted(members.keys() - _OWN_CONTAINERS):
        if not (is_graph and name.startswith("_")):
            places |= {id(one): place for place, one in _find(members[name], name, keras.Layer)}
    places |= {id(members[name]): name for name in sorted(members)}
    return [(places.get(id(child)) or _kind(child), child) for child in children]


def _find(value: Any, place: str, kind: Any) -> Iterator[tuple[str, Any]]:
    """Yields the instances of `kind` in nested dicts and lists, each after its path."""
    if isinstance(value, kind):
        yield place, value
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from _find(member, f"{place}.{key}", kind)
    elif isinstance(value, list | tuple):
        for at, member in enumerate(value):
            yield from _find(member, f"{place}.{at}", kind)


def _kind(layer: Any) -> str:
    return _WORD_START.sub("_", type(layer).__name__).lower()


def _paths_in(state: dict[str, Any], start: str = "") -> dict[int, str]:
    """Returns the path of each variable in a state, by the variable's `id`."""
    paths: dict[int, str] = {}
    for name, value in state.items():
        path = start + name
        paths |= _paths_in(value, path + ".") if type(value) is dict else {id(value): path}
    return paths


def _paths_among(siblings: Mapping[str, Any]) -> dict[int, str]:
    """As `_paths_in`, for the layers and the loose variables among these values."""
    seen: set[int] = set()
    kinds = keras.Layer, keras.Variable, getattr(sys.modules.get("tensorflow"), "Variable", ())
    found = [one for name in sorted(siblings) for one in _find(siblings[name], name, kinds)]
    layers = {at: _layer_state(one, seen) for at, one in found if isinstance(one, keras.Layer)}
    return _paths_in({at: one for at, one in found if at not in layers} | layers)


def _keras_name(weight: Any) -> str:
    """Returns what Keras starts the names of a weight's slots with."""
    path = getattr(weight, "path", None) or weight.name.replace(":", "_")  # Or TensorFlow's.
    return str(path.replace("/", "_"))


def _factors(optimizer: Any) -> Iterator[tuple[Any, Any, str]]:
    """Yields Adafactor's factors, whose names do not tell their weights, with weight and kind."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, keras.optimizers.Adafactor) and optimizer.built:
        for kind, factors in ("rows", optimizer._r), ("columns", optimizer._c):
            for factor, weight in zip(factors, optimizer._trainable_variables, strict=True):
                yield factor, weight, kind


def _optimizer_state(optimizer: Any, paths: Mapping[int, str]) -> dict[str, Any]:
    """`paths` has the path of each weight in the optimizer's model, by the weight's `id`."""
    weights = defaultdict(list)
    for weight in optimizer._trainable_variables:
        weights[_keras_name(weight)].append(weight)
    turns: Counter[str] = Counter()

    def slot_name(weight: Any, kind: str) -> str:
        path = paths.get(id(weight))
        return f"{path}.{kind}" if path else f"{_keras_name(weight)}_{kind}"

    factors = {id(factor): slot_name(weight, kind) for factor, weight, kind in _factors(optimizer)}

    def name_of(variable: Any) -> str:
        if id(variable) in factors:
            return factors[id(variable)]
        start = variable.name
        while start := start.rpartition("_")[0]:
            if alike := weights.get(start):
                weight = alike[turns[variable.name] % len(alike)]
                turns[variable.name] += 1
                return slot_name(weight, variable.name[len(start) + 1 :])
        return _variable_name(variable)

    iterations, *others = optimizer.variables
    return {_ITERATIONS: iterations, _VARIABLES: dict(numbered(map(name_of, others), others))}


def _lacks_slots(optimizer: Any, saved: Saved) -> bool:
    count = len(saved.members[_VARIABLES].members) if _VARIABLES in saved.members else 0
    return not optimizer.built and count >= len(optimizer.variables)


def _expected(optimizer: Any, situation: Situation) -> Any:
    """Builds a fresh optimizer for the model beside it, as its first step would have."""
    if _lacks_slots(optimizer, situation.saved):
        if len(models := _trained_by(optimizer, situation.siblings)) == 1:
            optimizer.build(models[0].trainable_variables)
        else:
            situation.report("it is not built; call optimizer.build(model.trainable_variables)")
    saved = situation.saved.members.get(_VARIABLES, situation.saved).members.keys()
    paths = _paths_among(situation.siblings)
    by_name, by_path = _optimizer_state(optimizer, {}), _optimizer_state(optimizer, paths)
    if by_name[_VARIABLES].keys() <= saved:  # It was saved without its model.
        _check_told_apart(optimizer, {}, situation)
        return by_name
    if by_name[_VARIABLES].keys() == by_path[_VARIABLES].keys() or "." not in "".join(saved):
        situation.report(
            "nothing shows that the saved slots are those of its weights. Save and restore it "
            "beside its model, in one dict. If it was saved without its model, Keras must name the "
            "layers as it did then, which in one process takes keras.backend.clear_session()"
        )
    _check_told_apart(optimizer, paths, situation)
    return by_path


def _check_told_apart(optimizer: Any, paths: Mapping[int, str], situation: Situation) -> None:
    """Reports weights outside `paths` whose slots only their order could tell apart."""
    weights = (one for one in optimizer._trainable_variables if id(one) not in paths)
    counts = Counter((_keras_name(one), tuple(one.shape)) for one in weights)
    for (name, _), count in counts.items():
        if count > 1 and any(slot.name.startswith(f"{name}_") for slot in optimizer.variables):
            situation.report(
                f"Keras calls {count} of the optimizer's weights {name!r}, so their slots cannot "
                "be told apart; name them differently, or save and restore it beside them"
            )


def _trained_by(optimizer: Any, siblings: Mapping[str, Any]) -> list[Any]:
    layers = [one for one in siblings.values() if isinstance(one, keras.Layer)]
    return [one for one in layers if getattr(one, _OPTIMIZER, None) is optimizer] or layers


ADAPTER = _Keras() if hasattr(keras, "Variable") else Adapter()  # Keras 2 has none of this.
