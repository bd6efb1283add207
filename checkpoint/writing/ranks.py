"""One checkpoint from many processes. Each writes a data file, and one commits the index."""

import json
import operator
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.bundle.layout import Layout
from tffs.checkpoint.formats.bundle.new_index import (
    NewEntries,
    NewIndex,
    PackedEntries,
    encode_metadata,
)
from tffs.checkpoint.formats.bundle.tensor_writer import SlicedTensor
from tffs.checkpoint.formats.progress import log_done
from tffs.checkpoint.objects import tree
from tffs.checkpoint.tensors.boxes import BoxArray, as_array
from tffs.checkpoint.tensors.dtypes import Shape
from tffs.checkpoint.writing.commit import MAX_SHARDS, SHARD_IDS, Transaction
from tffs.checkpoint.writing.destinations import bundle_prefix
from tffs.checkpoint.writing.incremental import Increment, Place
from tffs.checkpoint.writing.reuse import read_base
from tffs.checkpoint.writing.writer import BaseWriter
from tffs.vfs.parts import PartWriter


@dataclass(frozen=True)
class Receipt:
    """What one rank has stored durably. It can be pickled, and holds no values and no URL."""

    # An object for each slice would be millions of objects on the committing rank, which would
    # spend most of its time in the garbage collector.
    rank: int
    save_id: bytes = field(repr=False)
    shard_ids: tuple[int, ...]
    entries: PackedEntries = field(repr=False)
    whole: list[tuple[int, int, Shape]] = field(repr=False)
    """The row, dtype and shape of each entry that is not a slice's."""
    sliced: bytes = field(repr=False)
    """The name, dtype, shape and number of boxes of each sliced tensor, as compressed JSON."""
    boxes: bytes = field(repr=False)


class ShardedSave:
    """A save by `ranks` processes that share the storage. Make it once, and pickle it to each.

    Nothing is visible before `commit`. A rank may be run again: each attempt has its own file.
    `base` is as for `save`, and serves `write`.
    """

    def __init__(
        self,
        path: uri.PathLike,
        ranks: int,
        *,
        metadata: Mapping[str, Any] | None = None,
        base: uri.PathLike | None = None,
    ) -> None:
        self.prefix = bundle_prefix(path)
        with errors.at(self.prefix):
            self.ranks = _checked(ranks, range(1, MAX_SHARDS + 1), "ranks")
            self._metadata = encode_metadata(metadata)
        self._id, self._started = os.urandom(16), time.monotonic()
        self._transaction = Transaction.begin(self.prefix).for_rank()
        self._base = None if base is None else paths.absolute(paths.expand(base))
        self._may_be_committed = False
        self._committed: list[str] | None = None

    def writer(self, rank: int, *, size: int | None = None) -> "RankWriter":
        """Starts a rank's data file. `size`, an estimate of its bytes, helps above 80 GB."""
        return RankWriter(self, _checked(rank, range(self.ranks), "rank"), size)

    def write(self, rank: int, tensors: Mapping[str, Any]) -> Receipt:
        """Writes a rank's whole tensors in one call."""
        with self.writer(rank) as writer:
            flat = tree.as_flat(tensors)[0]
            if self._base is not None:
                rest = writer.reuse({Place(name): value for name, value in flat.items()})
                flat = {place.name: value for place, value in rest.items()}
            writer.add_all(flat)
        return writer.receipt

    def commit(self, receipts: Iterable[Receipt]) -> str:
        """Publishes one receipt of each rank as a checkpoint, and returns its prefix.

        If it refuses the receipts, their files stay, and it can be called again.
        """
        with errors.at(self.prefix):
            ordered = self._one_of_each_rank(receipts)
            index = _merge(ordered)
        files = self._files(ordered)
        if files != self._committed:
            self._may_be_committed = True
            try:
                self._transaction.for_rank().publish(
                    files, self.ranks, lambda ids, count: index.encode(ids, count, self._metadata)
                )
            except errors.ConflictError:
                self._transaction.for_rank(files).abort()
                raise
            self._committed = files
            log_done("Saved", self.prefix, index.stored_size(), self._started)
        return self.prefix

    def abort(self, receipts: Iterable[Receipt]) -> None:
        """Deletes these receipts' files, unless a commit may have published them.

        The next save to the prefix deletes those of ranks that gave no receipt.
        """
        if not self._may_be_committed:
            self._transaction.for_rank(
                self._files(r for r in receipts if r.save_id == self._id)
            ).abort()

    def adopt(self, receipt: Receipt) -> Receipt:
        """Accepts the receipt of a rank that had to make its own `ShardedSave` for this prefix."""
        return replace(receipt, save_id=self._id)

    def __repr__(self) -> str:
        return f"<ShardedSave {uri.redact(self.prefix)!r}: {self.ranks} ranks>"

    def _files(self, receipts: Iterable[Receipt]) -> list[str]:
        ids = (shard_id for receipt in receipts for shard_id in receipt.shard_ids)
        return [self._transaction.staged_or_final_url(shard_id, self.ranks) for shard_id in ids]

    def _one_of_each_rank(self, receipts: Iterable[Receipt]) -> list[Receipt]:
        by_rank: dict[int, Receipt] = {}
        for receipt in receipts:
            if not isinstance(receipt, Receipt):
                kind = type(receipt).__name__
                raise errors.InvalidArgumentError(f"expected a rank's receipt, not a {kind}")
            if receipt.save_id != self._id:
                raise errors.InvalidArgumentError(
                    f"the receipt of rank {receipt.rank} is from another save; "
                    "make one ShardedSave and send it to every rank"
                )
            if by_rank.setdefault(receipt.rank, receipt).shard_ids != receipt.shard_ids:
                raise errors.InvalidArgumentError(
                    f"there are receipts of two attempts of rank {receipt.rank}; pass only one"
                )
        if missing := [rank for rank in range(self.ranks) if rank not in by_rank]:
            raise errors.InvalidArgumentError(
                f"{len(missing)} of {self.ranks} ranks gave no receipt, rank {missing[0]} first; "
                "run them again"
            )
        return [by_rank[rank] for rank in range(self.ranks)]


class RankWriter(BaseWriter):
    """A `Writer` for one rank's share. Leaving `with` makes it durable, and publishes nothing."""

    def __init__(self, save: ShardedSave, rank: int, size: int | None) -> None:
        transaction, count = save._transaction.for_rank(), save.ranks
        self._rank, self._save = rank, save

        def new_file(number: int, size: int | None = size) -> PartWriter:
            return transaction.new_data_file(rank, count, size, SHARD_IDS[rank::count])

        super().__init__(save.prefix, transaction, Layout(None), new_file)
        self._new_file = new_file
        self._tensors.slices_any_number = True  # No rank holds the whole to write instead.

    def reuse(
        self, values: Mapping[Place, Any], advance: Callable[[int], object] = lambda count: None
    ) -> Mapping[Place, Any]:
        """Stores the values that a base may spare writing, and returns the rest. Call it first."""
        if (base := self._save._base) is None:
            return values
        share = self._rank, self._save.ranks
        earlier = read_base(base, self._transaction.prefix)
        increment = Increment(self._transaction, earlier, values, None, advance, *share)
        self._attach(increment, self._new_file)
        return {place: value for place, value in values.items() if place not in increment.taken}

    @property
    def receipt(self) -> Receipt:
        """Finishes the rank's file, if that is still to do."""
        self._complete()
        ids, entries = tuple(map(paths.shard_id_of, self._urls)), self._tensors.data.entries
        columns = enumerate(zip(entries.keys, entries.dtypes, entries.shapes, strict=True))
        whole = [(row, dtype, shape) for row, (key, dtype, shape) in columns if key[0]]
        sliced = _pack(self._tensors.sliced)
        return Receipt(self._rank, self._save._id, ids, entries.pack(), whole, *sliced)

    def _hand_over(self) -> None:
        self._transaction.release()


def _checked(number: int, allowed: range, name: str) -> int:
    if not hasattr(number, "__index__") or operator.index(number) not in allowed:
        raise errors.InvalidArgumentError(
            f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number!r}"
        )
    return operator.index(number)


def _pack(sliced: dict[bytes, SlicedTensor]) -> tuple[bytes, bytes]:
    """Returns a receipt's `sliced` and `boxes`."""
    described = [
        (key.decode(), one.dtype.as_datatype_enum, one.shape, len(one.boxes))
        for key, one in sliced.items()
    ]
    boxes = b"".join(as_array(one.boxes, len(one.shape)).tobytes() for one in sliced.values())
    return zlib.compress(json.dumps(described).encode(), 1), boxes


def _unpack(receipts: list[Receipt]) -> Iterator[tuple[int, bytes, int, Shape, BoxArray]]:
    """Yields a tensor's boxes from all ranks that describe the same tensors, and the first rank."""
    alike = defaultdict(list)
    for receipt in receipts:
        alike[receipt.sliced].append(receipt)
    for sliced, group in alike.items():
        rows = np.stack([np.frombuffer(receipt.boxes, np.int64) for receipt in group])
        start = 0
        for name, dtype, shape, count in json.loads(zlib.decompress(sliced)):
            stop = start + count * 2 * len(shape)
            boxes = rows[:, start:stop].reshape(len(group) * count, 2, len(shape))
            yield group[0].rank, name.encode(), dtype, tuple(shape), boxes
            start = stop


def _merge(receipts: list[Receipt]) -> NewIndex:
    """One index's entries. Every element of every tensor must come from exactly one rank."""
    sliced: dict[bytes, list[BoxArray]] = defaultdict(list)
    owners: dict[bytes, int] = {}
    kinds: dict[bytes, tuple[int, Shape, int]] = {}

    def check_alike(key: bytes, dtype: int, shape: Shape, rank: int) -> None:
        first = kinds.setdefault(key, (dtype, shape, rank))
        if first[:2] != (dtype, shape):
            cause = f"ranks {first[2]} and {rank} give it different dtypes or shapes"
            raise errors.InvalidArgumentError(cause, tensor=key.decode())

    for rank, key, dtype, shape, boxes in _unpack(receipts):
        check_alike(key, dtype, shape, rank)
        sliced[key].append(boxes)
    parts, repeated, first_row, first_shard = [], [], 0, 0
    for receipt in receipts:
        rank, keys = receipt.rank, receipt.entries.keys
        for row, dtype, shape in receipt.whole:
            check_alike(key := keys[row], dtype, shape, rank)
            if owners.setdefault(key, rank) != rank:
                if 0 not in shape:
                    cause = f"ranks {owners[key]} and {rank} both wrote it; only one may"
                    raise errors.InvalidArgumentError(cause, tensor=key.decode())
                repeated.append(first_row + row)
        parts.append((receipt.entries, first_shard))
        first_row, first_shard = first_row + len(keys), first_shard + len(receipt.shard_ids)
    for key in owners.keys() & sliced.keys():
        if any(map(len, sliced.pop(key))):
            cause = f"rank {owners[key]} wrote all of it, and another wrote a slice"
            raise errors.InvalidArgumentError(cause, tensor=key.decode())
    lists = NewEntries()
    lists.list_slices((key, *kinds[key][:2], np.concatenate(sliced[key])) for key in sliced)
    return NewIndex([*parts, (lists.pack(), 0)], repeated)
