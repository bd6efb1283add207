"""Sharing one save out among ranks, so that each part is written once, by a rank that holds it."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from fastcrc import crc64

from tffs import errors
from tffs.checkpoint.formats.bundle.data_writer import contiguous_runs
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY, path_of
from tffs.checkpoint.objects.merging import merge_graphs
from tffs.checkpoint.tensors import sharding, ties
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.values import Chunked, as_tensor, stated_numbers
from tffs.checkpoint.writing.incremental import Place
from tffs.checkpoint.writing.meetings import Meeting
from tffs.checkpoint.writing.ranks import RankWriter, Receipt, ShardedSave

_NAMES_IN_A_MESSAGE = 8
_RUNNING_STATISTIC = re.compile(r"(?:.*[./])?(?:running_mean|running_var|num_batches_tracked)")
"""The buffers of PyTorch's normalization layers, which each rank estimates from its own batches."""
_log = logging.getLogger("tffs")


class Share(NamedTuple):
    """What one rank holds of a save."""

    values: Mapping[Place, Any]
    graph: bytes | None
    ties: dict[str, str]
    """For each name of a tensor that has an earlier one, that earlier name."""
    sharded: dict[str, bool]
    """For each sharded tensor, whether this rank offers any of it."""


class Offer(NamedTuple):
    """A value that several ranks may hold. They must agree on it, and one of them writes it."""

    size: int
    fingerprint: tuple[Any, ...]


class Manifest(NamedTuple):
    offers: dict[tuple[str, Box | None], Offer]
    exclusive_size: int
    graph: bytes | None
    ties: dict[str, str]
    sharded: bytes
    """The share's `sharded` as compressed JSON, which is alike on most ranks."""
    notes: str
    """The metrics and metadata, of which rank 0's are kept."""


def share_of(tensors: Mapping[str, Any]) -> Share:
    """Cuts a flat mapping's sharded values into the boxes that this rank may have to write."""
    values: dict[Place, Any] = {}
    sharded: dict[str, bool] = {}
    tied = {name: v.name for name, v in ties.prepare(tensors).items() if isinstance(v, ties.Tie)}
    for name, value in tensors.items():
        if name in tied:
            continue
        try:
            if isinstance(value, Chunked | Iterator):
                raise errors.InvalidArgumentError(
                    "chunks cannot be compared between ranks; pass an array, or use `begin`"
                )
            turn = zlib.crc32(str(name).encode(errors="replace"))
            if (shards := sharding.shards_to_write(value, turn)) is None:
                values[Place(name)] = value
            elif 0 in shards.shape and (dtype := stated_numbers(value)):
                values[Place(name)] = np.empty(shards.shape, dtype.dtype)
            else:
                sharded[name] = bool(shards.parts)
                for box, part in shards.parts:
                    values[Place(name, box, shards.shape, shards.is_exclusive)] = part
        except errors.TffsError as error:
            raise error.at(tensor=str(name))
    graph = values.pop(Place(OBJECT_GRAPH_KEY), None)
    return Share(values, None if graph is None else as_tensor(graph)[1].item(), tied, sharded)


def save(
    meeting: Meeting,
    share: Share,
    notes: str,
    begin: Callable[[], ShardedSave],
    progress: Progress | None,
) -> None:
    """Rank 0 calls `begin` and commits. The others learn the outcome from its next reply."""
    plan, values = None, ties.untied(share.values)  # A snapshot may have found more repeats.
    manifests = meeting.gather(partial(_describe, share._replace(values=values), notes))
    if meeting.is_leader:
        if graph := _merged_graph(manifests):
            values[Place(OBJECT_GRAPH_KEY, is_exclusive=True)] = graph
        if any(manifest.notes != notes for manifest in manifests):
            _log.warning("The ranks' metrics or metadata differ; those of rank 0 are recorded")
        _check_offered(manifests)
        # Any rank may hold a part of a sharded tensor, so all must know its other names.
        tied = {
            name: first
            for one in manifests
            for name, first in one.ties.items()
            if (first, None) not in one.offers
        }
        plan = _choose_writers(manifests), tied, begin()
    del manifests
    writers, tied, sharded = meeting.reply(plan)

    def is_own(place: Place) -> bool:
        """A value that `writers` leaves out is one that only this rank holds."""
        return bool(writers.get(place[:2], meeting.rank) == meeting.rank)

    for name, first in share.ties.items():
        if Place(first) in values and is_own(Place(name)):
            if is_own(Place(first)):
                tied[name] = first
            else:
                values[Place(name)] = values[Place(first)]
    values = {place: value for place, value in values.items() if is_own(place)}
    try:
        receipts = meeting.gather(
            partial(write_share, sharded, meeting.rank, values, tied, progress)
        )
        if meeting.is_leader:
            sharded.commit(receipts)
    except BaseException:
        sharded.abort(one for one in meeting.received if isinstance(one, Receipt))
        raise


def write_share(
    save: ShardedSave,
    rank: int,
    values: Mapping[Place, Any],
    tied: Mapping[str, str],
    progress: Progress | None = None,
) -> Receipt:
    """Whoever writes a part of a tied tensor lists it under the tensor's other names too."""
    size = sum(map(_size_of, values.values()))
    meter = Meter(progress, size)
    with save.writer(rank, size=size) as writer:
        for place, value in writer.reuse(values, meter.advance).items():
            _add(writer, place, value)
            meter.advance(_size_of(value))
        written = {place.name for place in values}
        for name, first in tied.items():
            if first in written:
                writer.add(name, ties.Tie(first))
    meter.finish()
    return writer.receipt


def fingerprint(value: Any) -> tuple[Any, ...]:
    """Returns what tells a value from another, but for a chance of one in 2**64."""
    dtype, array = as_tensor(value)
    runs = contiguous_runs(dtype, array) if dtype.size else [repr(array.tolist()).encode()]
    checksum = 0
    for run in runs:
        checksum = crc64.xz(run, checksum)
    return dtype.as_datatype_enum, array.shape, checksum


def list_names(names: Iterable[str]) -> str:
    """Returns the first few keys in readable form, for a message."""
    readable = [repr(_readable(name)) for name in dict.fromkeys(names)]
    more = len(readable) - _NAMES_IN_A_MESSAGE
    return ", ".join(readable[:_NAMES_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def _readable(key: str) -> str:
    return "/".join(path_of(key)) or key


def _add(writer: RankWriter, place: Place, value: Any) -> None:
    if place.box is None:
        writer.add(place.name, value)
    else:
        writer.add_slice(place.name, value, full_shape=place.full_shape, start=place.box.start)


def _size_of(value: Any) -> int:
    return int(getattr(value, "nbytes", 0))


def _describe(share: Share, notes: str) -> Manifest:
    offers: dict[tuple[str, Box | None], Offer] = {}
    exclusive_size = 0
    for place, value in share.values.items():
        try:
            if place.is_exclusive:
                exclusive_size += _size_of(value)
            else:
                found = (*fingerprint(value), place.full_shape)
                offers[place.name, place.box] = Offer(_size_of(value), found)
        except errors.TffsError as error:
            raise error.at(tensor=str(place.name))
    for name, first in share.ties.items():
        offers[name, None] = offers.get((first, None), Offer(0, (first,)))
    sharded = zlib.compress(json.dumps(list(share.sharded.items())).encode(), 1)
    return Manifest(offers, exclusive_size, share.graph, share.ties, sharded, notes)


def _check_offered(manifests: Sequence[Manifest]) -> None:
    """The commit finds a gap in a tensor, but would not miss one that no rank writes any of."""
    offered: dict[str, bool] = {}
    for sharded in dict.fromkeys(manifest.sharded for manifest in manifests):
        for name, is_offered in json.loads(zlib.decompress(sharded)):
            offered[name] = is_offered or offered.get(name, False)
    if absent := [name for name, is_offered in offered.items() if not is_offered]:
        raise errors.InvalidArgumentError(
            f"only some ranks passed {list_names(absent)}, so nothing was saved. Pass a DTensor or "
            "a sharded JAX array under one name on every rank that holds it, or pass its local part"
        )


def _merged_graph(manifests: Sequence[Manifest]) -> bytes | None:
    graphs = [manifest.graph for manifest in manifests if manifest.graph]
    if 0 < len(graphs) < len(manifests):
        raise errors.InvalidArgumentError(
            "some ranks passed a nested tree, and others a flat mapping; nest them alike"
        )
    return merge_graphs(graphs) if graphs else None


def _choose_writers(manifests: Sequence[Manifest]) -> dict[tuple[str, Box | None], int]:
    """Gives each value that several ranks hold to the one with the least to write so far.

    Running statistics that differ go to the first rank, whose own DDP broadcasts at each step.
    A tied name goes to the writer of its earlier one where it can, so that it is stored once.
    """
    holders: dict[tuple[str, Box | None], tuple[Offer, list[int]]] = {}
    differing: dict[str, tuple[int, int]] = {}
    estimated = set()
    for rank, manifest in enumerate(manifests):
        for key, offer in manifest.offers.items():
            first, ranks = holders.setdefault(key, (offer, []))
            ranks.append(rank)
            if offer.fingerprint == first.fingerprint:
                continue
            if offer.size == first.size and _RUNNING_STATISTIC.fullmatch(_readable(key[0])):
                estimated.add(key)
            else:
                differing.setdefault(key[0], (ranks[0], rank))
    if differing:
        one, other = next(iter(differing.values()))
        raise errors.InvalidArgumentError(
            f"ranks {one} and {other} hold different values of {list_names(differing)}, so nothing "
            "was saved. Put what is a rank's own under a top-level name such as f'rank{rank}', "
            "make the parts of one tensor a DTensor or a sharded JAX array, or make them equal"
        )
    if estimated:
        _warn_once_of_statistics()
    loads = [manifest.exclusive_size for manifest in manifests]
    writers: dict[tuple[str, Box | None], int] = {}
    for key, (offer, ranks) in sorted(holders.items(), key=lambda item: -item[1][0].size):
        allowed = ranks[:1] if key in estimated else ranks
        earlier = manifests[ranks[0]].ties.get(key[0], "")
        if (rank := writers.get((earlier, None), -1)) not in allowed:
            rank = min(allowed, key=loads.__getitem__)
            loads[rank] += offer.size
        writers[key] = rank
    return {key: rank for key, rank in writers.items() if len(holders[key][1]) > 1}


@cache
def _warn_once_of_statistics() -> None:
    _log.warning(
        "The ranks' BatchNorm statistics differ, as is usual without SyncBatchNorm. The first "
        "rank's are saved, and every rank restores those"
    )
