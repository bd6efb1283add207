"""Readable names for the datasets of a Keras file.

    legacy    model_weights/dense_3/dense_3/kernel:0   dense_3/kernel
              optimizer_weights/Adam/iter:0            optimizer_weights/Adam/iter
    Keras 3   layers/dense/vars/0                      dense_3/kernel
              encoder/norm/vars/1                      encoder/norm/1
              optimizer/vars/0                         optimizer_weights/0

Keras 3 stores a layer under its class and its place in a list, or under the attribute that holds
it, and a weight under its position. The layer's own name is an attribute of `vars` since 3.6, and
in an archive's configuration before. Any other dataset keeps its path.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from tffs.checkpoint.formats.keras.hdf5 import Contents
from tffs.checkpoint.formats.nested import Stored
from tffs.checkpoint.objects import optimizers
from tffs.checkpoint.objects.keys import Path

_LAYERS = "layers"
_NUMBER = re.compile(r"_[0-9]+\Z")
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_ATTENTION = {f"{part}_dense": part for part in ("query", "key", "value")}
_ATTENTION["output_dense"] = "attention_output"
_AVERAGE = "_average"
_WRAPPED = "cell", "layer", "forward_layer", "backward_layer"

# For each class, the names of its weights, in each arrangement that is unambiguous.
_WEIGHTS = {
    r"(?:einsum_)?dense|(?:depthwise_)?conv[123]d(?:_transpose)?": ("kernel", "kernel bias"),
    r"separable_conv[12]d": (
        "depthwise_kernel pointwise_kernel",
        "depthwise_kernel pointwise_kernel bias",
    ),
    r"cell": ("kernel recurrent_kernel", "kernel recurrent_kernel bias"),
    r"batch_normalization": ("gamma beta moving_mean moving_variance",),
    r"(?:layer|group)_normalization": ("gamma beta",),
    r"rms_normalization": ("scale",),
    r"embedding": ("embeddings",),
    r"p_re_lu": ("alpha",),
}


def readable_names(contents: Contents) -> dict[Path, str]:
    """Returns a name for each dataset. Those that would share one keep their paths."""
    names, by_owner = {}, defaultdict[Path, dict[str, Stored]](dict)
    for path, stored in contents.datasets.items():
        if path[-2:-1] == ("vars",):
            by_owner[path[:-2]][path[-1]] = stored
        else:
            names[path] = _legacy_name(path, contents.layers)
    names |= _moving_averages(names, contents.layers)
    own_names = {_normal(path): name for path, name in contents.own_names.items()}
    scopes = {_normal(owner): weights for owner, weights in by_owner.items()}
    found = {path for path in scopes if _is_optimizer(path, own_names.get(path, ""), scopes[path])}
    for owner, weights in by_owner.items():
        path = _normal(owner)
        if any(path[:depth] in found for depth in range(len(path) + 1)):
            scope, labels = [optimizers.KERAS_FILE_SCOPE, *path[path[:1] == ("optimizer",) :]], {}
        else:
            scope, labels = _scope(path, own_names), _labels(path, own_names, weights)
        names |= {(*owner, "vars", at): "/".join([*scope, labels.get(at, at)]) for at in weights}
    counts = Counter(names.values())
    return {path: name if counts[name] == 1 else "/".join(path) for path, name in names.items()}


def names_in_config(model: Any, path: Path = ()) -> dict[Path, str]:
    """Returns the names of the layers that a model's configuration lists, by their paths."""
    names, counts = dict[Path, str](), Counter[str]()
    config = model.get("config") if isinstance(model, dict) else None
    layers = config.get(_LAYERS) if isinstance(config, dict) else None
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict):
            kind = _WORD_START.sub("_", re.sub(r"\W", "", str(layer.get("class_name")))).lower()
            inner = (*path, _LAYERS, f"{kind}_{counts[kind]}" if counts[kind] else kind)
            counts[kind] += 1
            if isinstance(name := layer["config"].get("name"), str):
                names |= {inner: name} | names_in_config(layer, inner)
    return names


def _normal(path: Path) -> Path:
    """Keras 2 joined a path with backslashes on Windows, and 2.13 had another name for layers."""
    parts = (part for component in path for part in component.split("\\"))
    return tuple(_LAYERS if part == "_layer_checkpoint_dependencies" else part for part in parts)


def _is_optimizer(path: Path, own_name: str, weights: Mapping[str, Stored]) -> bool:
    """An optimizer's first variable counts its steps. Users may keep one under any attribute."""
    first = weights.get("0")
    if path == ("optimizer",):
        return True
    if not path or path[-2:-1] == (_LAYERS,) or not first or first.shape:
        return False
    return first.dtype.is_integer and any(map(optimizers.names_an_optimizer, (path[-1], own_name)))


def _scope(path: Path, own_names: Mapping[Path, str]) -> list[str]:
    scope = []
    for depth, part in enumerate(path, 1):
        if path[depth - 2 : depth - 1] == (_LAYERS,) or part in _WRAPPED:
            scope.append(own_names.get(path[:depth], part))
        elif part != _LAYERS or depth == len(path):
            scope.append(_ATTENTION.get(part, part))
    return scope


def _labels(
    path: Path, own_names: Mapping[Path, str], weights: Mapping[str, Stored]
) -> dict[str, str]:
    """Returns the names of a built-in layer's weights, by position, if they are certain."""
    positions = [str(position) for position in range(len(weights))]
    # A quantized layer has integers, and its scales take other positions.
    if not path or not all(at in weights and weights[at].dtype.is_floating for at in positions):
        return {}
    kinds = [path[-1]] if path[-2:-1] == (_LAYERS,) else [path[-1], own_names.get(path, "")]
    for kind in ["dense"] if path[-1] in _ATTENTION else kinds:
        for pattern, arrangements in _WEIGHTS.items():
            if re.fullmatch(pattern, _NUMBER.sub("", kind)):
                fitting = (one.split() for one in arrangements if len(one.split()) == len(weights))
                return dict(zip(positions, next(fitting, positions), strict=True))
    return {}


def _moving_averages(names: Mapping[Path, str], layers: set[Path]) -> dict[Path, str]:
    """Names a legacy file's averages as TensorFlow would, after their weights, if all are certain.

    Keras 3 calls each by its weight's path, with underscores for slashes, and `_average`.
    """
    weights, averages = defaultdict[str, list[str]](list), {}
    for path, name in names.items():
        if path[0] != optimizers.KERAS_FILE_SCOPE:
            weights["_".join(path[_layer_depth(path, layers) :])].append(name)
        elif path[-1].endswith(_AVERAGE):
            averages[path] = weights[path[-1].removesuffix(_AVERAGE)]
    is_certain = all(len(candidates) == 1 for candidates in averages.values())
    if not is_certain or len(set(names.values())) < len(names):
        return {}
    scope = optimizers.KERAS_FILE_SCOPE
    return {path: f"{scope}/{name}/ExponentialMovingAverage" for path, [name] in averages.items()}


def _layer_depth(path: Path, layers: set[Path]) -> int:
    """Returns how many of a legacy dataset's components name its layer; 0 if it has none."""
    return next((depth for depth in range(1, len(path)) if path[:depth] in layers), 0)


def _legacy_name(path: Path, layers: set[Path]) -> str:
    depth = _layer_depth(path, layers)
    if not depth:
        return "/".join(path)
    layer = "/".join(path[path[0] == "model_weights" and depth > 1 : depth])
    weight = "/".join(path[depth:]).removesuffix(":0")
    if layer == "top_level_model_weights":
        return weight
    # A weight's name repeats its layer's, after its model's, and TensorFlow may have numbered it.
    scope = re.match(rf"(?:.*?/)??{re.escape(layer)}(?:_[0-9]+)?/", weight)
    return f"{layer}/{weight[scope.end() :] if scope else weight}"
