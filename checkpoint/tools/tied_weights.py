"""Keeping the names of a tied weight in step during an edit.

PyTorch loads those names one over another, so one that is left stale would undo a change.
"""

from collections.abc import Callable, Collection, Hashable

from tffs import errors
from tffs.checkpoint.formats.store import NO_CHECKSUM, Extent, TensorInfo
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.registry import filesystem_for

_MAY_HIDE_TIES = {"V2", "safetensors", "npz", "dcp"}  # Formats that can hold such a weight twice.
_SAMPLE_SIZE = 256


def twins(source: CheckpointReader, keys: Collection[str], kept: Collection[str]) -> dict[str, str]:
    """Maps each other kept key whose stored bytes are those of one of `keys` to that one."""

    def places(info: TensorInfo) -> Hashable:
        found = [(one.box, one.location) for one in source.store.pieces(info.name)]
        extents = [(box, e) for box, e in found if isinstance(e, Extent) and not e.decode]
        return tuple((box, e.url, e.offset, e.size, e.view) for box, e in extents)

    return _alike(source, keys, kept, lambda infos: list(map(places, infos)))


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


def notes_on_copies(
    source: CheckpointReader, names: Names, changed: Collection[str], kept: Collection[str]
) -> list[str]:
    """Names a matrix that stays and equalled a changed one. Only the model knows if it is tied."""

    def content(info: TensorInfo) -> Hashable:
        if len(info.shape) < 2:  # Biases and scales often start out equal.
            return None
        locations = [piece.location for piece in source.store.pieces(info.name)]
        # A checksum with an `initial` covers a header too.
        sums = [e.checksum for e in locations if isinstance(e, Extent) and not e.initial]
        if len(sums) == len(locations) and NO_CHECKSUM not in sums:
            return tuple(sums)
        end = (*[-1] * (len(info.shape) - 1), slice(-_SAMPLE_SIZE, None))
        return bytes(source.get_slice(info.name)[end].tobytes())

    if not changed or source.format not in _MAY_HIDE_TIES:
        return []
    weights = set(kept) - names.optimizer_keys - names.moving_average_keys
    fs = filesystem_for(source.prefix)
    copies = _alike(source, changed, weights, lambda infos: fs.run_requests(content, infos))
    if not copies:
        return []
    stale, key = map(names.name_of, min(copies.items()))
    more = f" ({len(copies):,} such pairs)" if len(copies) > 1 else ""
    return [
        f"{stale!r} stays, and seems to be a copy of {key!r}, which changes{more}. If the model "
        "ties them, loading may undo the change; then give a pattern that matches both"
    ]


def _alike(
    source: CheckpointReader,
    keys: Collection[str],
    kept: Collection[str],
    identify: Callable[[list[TensorInfo]], list[Hashable]],
) -> dict[str, str]:
    """Maps other kept keys to one of `keys` that has their dtype, shape and identity, if any."""
    infos = [info for info in source.infos() if info.size and info.dtype.size] if keys else []
    ours = [info for info in infos if info.name in keys]
    others = [info for info in infos if info.name in kept and info.name not in keys]
    kinds = {(i.dtype, i.shape) for i in ours} & {(i.dtype, i.shape) for i in others}

    def identified(some: list[TensorInfo]) -> dict[str, Hashable]:
        some = [info for info in some if (info.dtype, info.shape) in kinds]
        pairs = zip(some, identify(some), strict=True)
        return {info.name: (info.dtype, info.shape, found) for info, found in pairs if found}

    known = {identity: key for key, identity in identified(ours).items()}
    return {key: known[found] for key, found in identified(others).items() if found in known}
