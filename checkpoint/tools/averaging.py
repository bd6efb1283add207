"""Averaging the weights of several checkpoints."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.listing import natural_key
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.optimizers import is_known_by_position
from tffs.checkpoint.objects.pairing import Pairing, pair
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.checkpoint.tensors.values import Chunked
from tffs.checkpoint.tools import saved_models, saving
from tffs.checkpoint.tools.streaming import Sources, Work, blocks, stream
from tffs.checkpoint.tools.tables import find_tables, find_unequal, read_whole, row_order
from tffs.checkpoint.writing import destinations
from tffs.runtime import buffers

_STEP = re.compile(r"(?<=[-_=.])[0-9]+")
_SPARSE_INDICES = re.compile(r"(?:^|/)sparse_(?:compressed_|plain_)?indices$")
_LIGHTNING_SCORES = re.compile(r"callbacks/.*/best_k_models/")
_SCALE_NAMES = "scale", "scales", "SCB", "weight.absmax"
"""What PyTorch's quantizing libraries keep beside a layer's integer weights."""
_WIDER = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}


def average(
    sources: Sequence[uri.PathLike],
    destination: uri.PathLike,
    *,
    weights: Sequence[float] | None = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> saving.Written:
    """Saves the mean of each floating-point or complex tensor, in its own dtype.

    Each checkpoint counts once, however often it is named. Other tensors, the keys and the metadata
    come from the last source, which among the steps of one run is the highest. All must hold the
    same model. Tensors are paired by their path through it, and the rows of tables by key.
    """
    if isinstance(sources, str | bytes | os.PathLike) or len(sources) < 2:
        raise errors.InvalidArgumentError("averaging takes a list of two or more checkpoints")
    factors = [1.0] * len(sources) if weights is None else list(map(float, weights))
    if len(factors) != len(sources) or not all(0 < weight < math.inf for weight in factors):
        raise errors.InvalidArgumentError(f"give {len(sources)} weights, each above 0")
    # Scaling by a power of two changes no result, and keeps sums from overflow and underflow.
    factors = [math.ldexp(weight, 1 - math.frexp(max(factors))[1]) for weight in factors]
    target = destinations.check(destination, overwrite)
    with contextlib.ExitStack() as stack:
        weighed = _open_each_once(stack, sources, factors, weights is not None)
        *others, last = weighed
        saved_models.check_destination(target.prefix, last)
        infos, names = {info.name: info for info in last.infos()}, last.names(strict=True)
        pairings = {reader: _pair_alike(last, infos, reader) for reader in others}
        shared = set(infos).intersection(*(pairing.keys for pairing in pairings.values()))
        keys = {r: one.keys for r, one in pairings.items()} | {last: {key: key for key in infos}}
        _check_unaveraged_alike(keys, last, infos, shared)
        floats = {key for key, info in infos.items() if _is_averaged(info.dtype)}
        averaged = floats & shared
        mean = partial(_mean, list(weighed.values()))
        tables = _reordered_tables(keys, last, averaged, mean)
        of_averaged = {reader: {key: keys[reader][key] for key in averaged} for reader in others}
        read = partial(stream, keys | of_averaged, progress=progress, work=mean)
        path = saving.write_checkpoint(
            target, [last, *others], infos.values(), read, tables, max_shard_size
        )
        notes = saving.notes_on_graphs(last, target.prefix)
        notes += max((pairing.notes(names) for pairing in pairings.values()), default=[])
        if floats - shared:
            notes.append(
                "optimizer state that some sources lack is taken from the last, unchanged, and so "
                "are a Keras file's unnamed slots, and Python values that the sources do not have "
                "alike"
            )
    return saving.summarize(path, infos.values(), notes, weighed)


def _is_averaged(dtype: DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def _open_each_once(
    stack: contextlib.ExitStack,
    sources: Sequence[uri.PathLike],
    weights: list[float],
    are_weights_given: bool,
) -> dict[CheckpointReader, float]:
    """Returns the distinct checkpoints with their weights, and puts a run's steps in order.

    A shell expands `run/ckpt-*` to every file of each checkpoint, with step 10 before step 9.
    """
    opened: dict[str, tuple[CheckpointReader, float]] = {}
    for source, weight in zip(sources, weights, strict=True):
        reader = stack.enter_context(CheckpointReader(source))
        if opened.setdefault(_real_place(reader), (reader, weight))[0] is not reader:
            reader.close()
            if are_weights_given:
                cause = "it is named twice, so its weight is unclear; name each checkpoint once"
                raise errors.InvalidArgumentError(cause, reader.prefix)
    chosen = list(opened.values())
    if len({_STEP.sub("", paths.absolute(reader.prefix)) for reader, _ in chosen}) == 1:
        chosen.sort(key=lambda one: natural_key(paths.absolute(one[0].prefix)))
    return dict(chosen)


def _real_place(reader: CheckpointReader) -> str:
    """Returns a checkpoint's prefix, the same through any link to its folder."""
    folder, name = uri.split(paths.absolute(reader.prefix))
    return uri.join(folder if uri.parse(folder)[0] else os.path.realpath(folder), name)


def _pair_alike(
    last: CheckpointReader, infos: Mapping[str, TensorInfo], reader: CheckpointReader
) -> Pairing:
    """Pairs `last` with `reader`, which may differ only in optimizers and Python values."""
    ours, theirs = last.names(strict=True), reader.names(strict=True)
    pairing, other = pair(ours, theirs), uri.redact(last.prefix)

    def unlike(name: str, cause: str) -> errors.TffsError:
        advice = "`tffs diff` lists what differs, and `tffs edit` can drop it"
        return errors.InvalidArgumentError(f"{cause}; {advice}", reader.prefix, name)

    def is_needed(names: Names, key: str) -> bool:
        is_extra = key == OBJECT_GRAPH_KEY or key in names.optimizer_keys
        return not (is_extra or _is_python_value(names, key))

    for key in sorted(set(reader).difference(pairing.keys.values())):
        if is_needed(theirs, key):
            raise unlike(theirs.name_of(key), f"{other} lacks it")
    for key, info in infos.items():
        if is_known_by_position(key):
            pairing.keys.pop(key, None)
        elif key in pairing.keys:
            found = reader.info(pairing.keys[key])
            if found.dtype != info.dtype or found.shape != info.shape:
                if not _is_python_value(ours, key):
                    kinds = [f"{one.dtype.name} {list(one.shape)}" for one in (found, info)]
                    raise unlike(ours.name_of(key), f"it is {kinds[0]}, but {kinds[1]} in {other}")
                del pairing.keys[key]
        elif is_needed(ours, key):
            raise unlike(ours.name_of(key), f"it is missing, but {other} has it")
    saving.check_not_guessed(ours, pairing.guessed, last, reader)
    return pairing


def _is_python_value(names: Names, key: str) -> bool:
    """Whether it was saved from a Python value, such as a growing list of losses, not an array.

    Lightning's scores of the checkpoints that it has kept so far count too.
    """
    return bool(_LIGHTNING_SCORES.match(key)) or key in names.plain_keys


def _check_unaveraged_alike(
    keys: Sources, last: CheckpointReader, infos: Mapping[str, TensorInfo], shared: set[str]
) -> None:
    """Refuses integers that differ, if they give averaged values their meaning.

    Quantized weights go with their scales, and a PyTorch sparse tensor's indices with its values.
    """
    names = last.names()

    def has_scale(info: TensorInfo) -> bool:
        name = names.name_of(info.name).replace("/_kernel", "/kernel")
        scales = [name + "_scale"] if info.dtype.size == 1 else []
        if len(info.shape) > 1:
            layer = re.sub(r"[^/.]*\Z", "", name)
            scales += [layer + scale for scale in _SCALE_NAMES]
            if last.format in ("keras", "hdf5"):  # These know a scale only by its position.
                scales += [layer + position for position in "12" if layer + position != name]
        return any(names.key_of(scale) in infos for scale in scales)

    def check(checked: Iterable[TensorInfo], cause: str) -> None:
        if unequal := find_unequal(keys, [info for info in checked if info.name in shared]):
            raise errors.InvalidArgumentError(cause, last.prefix, names.name_of(min(unequal)))

    check(
        (info for info in infos.values() if "int" in info.dtype.name and has_scale(info)),
        "it is quantized, and differs between the sources; average them before quantizing",
    )
    check(
        (info for info in infos.values() if _SPARSE_INDICES.search(info.name)),
        "a sparse tensor has other elements in each source; `tffs edit` can drop it",
    )


def _reordered_tables(
    keys: Sources, last: CheckpointReader, averaged: set[str], mean: Work
) -> dict[str, Chunked]:
    """Returns the mean values of each table whose rows are not in one order in all the sources."""
    tables = {k: v for k, v in find_tables(last.names(), last.info).items() if v in averaged}

    def mean_of(table: str, values: TensorInfo) -> Iterator[Array]:
        wanted, arrays = read_whole(last, table), []
        for reader, paired in keys.items():
            if (order := row_order(read_whole(reader, paired[table]), wanted)) is None:
                raise errors.InvalidArgumentError(
                    f"this table has other keys than in {uri.redact(last.prefix)}, so its values "
                    "have no mean; `tffs edit` can drop it",
                    reader.prefix,
                    last.names().name_of(table),
                )
            arrays.append(read_whole(reader, paired[values.name])[order])
        yield mean(values, 0, *arrays)

    unequal = find_unequal(keys, list(map(last.info, tables)))
    infos = {table: last.info(tables[table]) for table in sorted(unequal)}
    return {one.name: Chunked(one.dtype, one.shape, mean_of(k, one)) for k, one in infos.items()}


def _mean(weights: list[float], info: TensorInfo, _start: int, *arrays: Array) -> Array:
    if len(arrays) == 1:  # It is read from the last source alone.
        return arrays[0]
    wide: Any = _WIDER.get(info.dtype.name, np.float64)
    result, total = buffers.empty_array(arrays[0].shape, info.dtype.dtype), math.fsum(weights)
    with np.errstate(all="ignore"):
        for _, out, first, *others in blocks(result, *arrays):
            accumulated = first.astype(wide)
            if weights[0] != 1:
                accumulated *= weights[0]
            for block, weight in zip(others, weights[1:], strict=True):
                accumulated += block if weight == 1 else block.astype(wide) * weight
            accumulated /= total
            out[:] = accumulated
    return result
