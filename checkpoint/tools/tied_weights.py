"""Keeping the names of a tied weight in step, and its tie on record, during an edit.

PyTorch loads those names one over another, so one that is left stale would undo a change.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cache, partial

import numpy as np

from tffs import errors
from tffs.checkpoint.formats.store import NO_CHECKSUM, Extent, TensorInfo
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.ties import MAX_TIES, MIN_TIED_SIZE, Tie
from tffs.checkpoint.tools.replacing import Origin
from tffs.checkpoint.writing.destinations import Destination, PrefixDestination
from tffs.registry import filesystem_for

# Formats that can hold such a weight twice. `torch.save` does after `.cpu()` on each tensor.
_MAY_HIDE_TIES = {"V2", "safetensors", "npz", "dcp", "torch"}
_SAMPLE_SIZE = 256


def twins(source: CheckpointReader, keys: Collection[str], kept: Collection[str]) -> dict[str, str]:
    """Maps each other kept key whose stored bytes are those of one of `keys` to that one."""
    found = _alike(source, keys, kept, lambda infos: [source.places(i.name) for i in infos])
    return {twin: key for key, alike in found for twin in alike}


def ties_to_keep(
    source: CheckpointReader,
    target: Destination,
    keys: Mapping[str, str],
    fate: Callable[[str], Hashable] = lambda key: None,
) -> dict[str, Tie]:
    """Returns, by new key, the large tensors that share stored bytes and a `fate` with another.

    `keys` maps the source's keys to the new ones. Only a bundle can store a tie.
    """
    groups = defaultdict(list)
    for info in source.infos() if isinstance(target, PrefixDestination) else ():
        is_large = info.size * info.dtype.size >= MIN_TIED_SIZE
        if is_large and info.name in keys and (places := source.places(info.name)):
            groups[info.dtype, info.shape, places, fate(info.name)].append(keys[info.name])
    return {key: Tie(first) for first, *others in groups.values() for key in others[:MAX_TIES]}


def check_transformed_alike(
    source: CheckpointReader, names: Names, keys: Collection[str], kept: Collection[str]
) -> None:
    """Refuses a function's result for only some names. A port may mean to untie them."""
    for twin, key in twins(source, keys, kept).items():
        raise errors.InvalidArgumentError(
            f"it is tied to {names.name_of(twin)!r}, whose old values would undo the change when "
            "loaded; transform both, or untie them by returning a copy for that name",
            tensor=names.name_of(key),
        )


def check_copies_follow(
    source: CheckpointReader, names: Names, origins: Mapping[str, Origin]
) -> None:
    """Refuses to change a weight while an equal one stays, if the file could be hiding their tie.

    A new shape cannot be loaded into a tied model unnoticed, so it is not refused.
    """

    def content(info: TensorInfo) -> Hashable:
        """Is cheap, and differs for most tensors that differ."""
        locations = [piece.location for piece in source.store.pieces(info.name)]
        # A checksum with an `initial` covers a header too.
        sums = [e.checksum for e in locations if isinstance(e, Extent) and not e.initial]
        if len(sums) == len(locations) and NO_CHECKSUM not in sums:
            return tuple(sums)
        end = (*[-1] * (len(info.shape) - 1), slice(-_SAMPLE_SIZE, None)) if info.shape else ...
        return bytes(source.get_slice(info.name)[end].tobytes())

    # TensorFlow's own graphs have one key for a variable, however many objects share it.
    if source.format not in _MAY_HIDE_TIES or (names.graph and not names.graph.is_tree):
        return
    if not (changed := {key for key, origin in origins.items() if origin.steps}):
        return
    weights = origins.keys() - names.optimizer_keys - names.moving_average_keys - names.plain_keys
    stale, changed = weights - changed, weights & changed & set(source)
    changed = {key for key in changed if origins[key].info.shape == source.info(key).shape}
    fs, digest = filesystem_for(source.prefix), cache(_digest)
    for key, alike in _alike(source, changed, stale, partial(fs.run_requests, content)):
        old, varies = digest(source, key)
        if not varies:  # As fresh biases and scales, which are all equal.
            continue
        copy = next((other for other in alike if digest(source, other)[0] == old), None)
        if not copy or digest(origins[key].reader, origins[key].info.name)[0] == old:
            continue
        if not twins(source, {key}, set(source)):  # Or else the file shows this weight's ties.
            raise errors.InvalidArgumentError(
                f"{names.name_of(copy)!r} has the same values, so the model may tie them, and then "
                "loading would undo the change. Give a pattern that matches both, or drop that "
                "name; if they are not tied, have `transform` return a copy for it",
                tensor=names.name_of(key),
            )


def _digest(reader: CheckpointReader, key: str) -> tuple[bytes, bool]:
    """Returns a hash of a tensor's values, and whether they vary."""
    digest, first, varies = hashlib.sha256(), None, False
    for chunk in map(np.ravel, reader.iter_chunks(key)):
        first = chunk[0] if first is None else first
        varies = varies or bool((chunk != first).any())
        digest.update(chunk.view(np.uint8).data)
    return digest.digest(), varies


def _alike(
    source: CheckpointReader,
    keys: Collection[str],
    kept: Collection[str],
    identify: Callable[[list[TensorInfo]], list[Hashable]],
) -> list[tuple[str, list[str]]]:
    """Pairs each of `keys` with the other kept keys that have its dtype, shape and identity."""
    infos = [info for info in source.infos() if info.size and info.dtype.size] if keys else []
    ours = [info for info in infos if info.name in keys]
    others = [info for info in infos if info.name in kept and info.name not in keys]
    kinds = {(i.dtype, i.shape) for i in ours} & {(i.dtype, i.shape) for i in others}

    def identified(some: list[TensorInfo]) -> dict[str, Hashable]:
        some = [info for info in some if (info.dtype, info.shape) in kinds]
        pairs = zip(some, identify(some), strict=True)
        return {info.name: (info.dtype, info.shape, found) for info, found in pairs if found}

    alike = defaultdict(list)
    for key, identity in identified(others).items():
        alike[identity].append(key)
    return [(key, alike[found]) for key, found in identified(ours).items() if found in alike]
