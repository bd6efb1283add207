"""`StorageWriter`: DCP plans a save and carries its messages, and a `ShardedSave` stores it."""

import dataclasses
import logging
import os
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from tffs import errors, uri
from tffs.checkpoint.objects import keys, tree
from tffs.checkpoint.tensors import ties
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.writing import shares
from tffs.checkpoint.writing.incremental import Place
from tffs.checkpoint.writing.ranks import Receipt, ShardedSave
from tffs.torch.common import Located, finished

_NAME = "state"
_log = logging.getLogger("tffs")

_Path = tuple[str | int, ...]


class _Order(NamedTuple):
    """What the coordinator tells one rank."""

    attempt: bytes
    rank: int
    save: ShardedSave


class _Result(NamedTuple):
    """What one rank tells the coordinator."""

    receipt: Receipt
    tensors: set[_Path]
    values: dict[_Path, Any]
    """Whatever is not a tensor. The coordinator stores these, with the tree's graph."""
    fingerprints: dict[str, object]


class StorageWriter(Located, dcp.StorageWriter):  # type: ignore[misc]
    """Saves into the folder `path` one ordinary checkpoint, nested as the state dict is."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and torch.distributed.is_initialized():
            cause = "one rank commits the parts of all, so use_collectives=False is not supported"
            raise errors.UnimplementedError(cause, self.path)

    def prepare_local_plan(self, plan: Any) -> Any:
        self._attempt = os.urandom(16)
        self._plain_items = [item for item in plan.items if item.type != WriteItemType.SHARD]
        return dataclasses.replace(plan, storage_data=self._attempt)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """The save has one more rank than the job: the coordinator writes the graph in `finish`."""
        self._save = ShardedSave(uri.join(self.path, _NAME), len(plans) + 1)
        return [
            dataclasses.replace(plan, storage_data=_Order(plan.storage_data, rank, self._save))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        attempt, rank, save = plan.storage_data
        if attempt != self._attempt:  # A planner that caches gives back an earlier save's plan.
            save = ShardedSave(uri.join(self.path, _NAME), save.ranks)
        parts, tensors, values = {}, set(), {}
        for item in plan.items:
            path = _path_of(item, planner)
            if item.type == WriteItemType.BYTE_IO:
                values[path] = _value_of(item, planner)
                continue
            tensor, stated = planner.resolve_data(item), item.tensor_data
            box = Box(tuple(stated.chunk.offsets), tuple(tensor.shape))
            parts[Place(_key_of(path), box, tuple(stated.size))] = tensor
            tensors.add(path)
        compared = self._plain_items if save.ranks > 2 else []  # Only with several processes.
        fingerprints = {item.index.fqn: _fingerprint(item, planner) for item in compared}
        tied = _take_ties(parts)
        receipt = shares.write_share(save, rank, parts, tied)
        return finished([WriteResult(None, 0, _Result(receipt, tensors, values, fingerprints))])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        save, ranks = self._save, [result.storage_data for [result] in results]
        receipts = [save.adopt(rank.receipt) for rank in ranks]
        try:
            _warn_of_differences(ranks, self.path)
            receipts.append(save.write(len(ranks), _graph_and_values(ranks)))
            save.commit(receipts)
        except BaseException:
            save.abort(receipts)
            raise


def _path_of(item: Any, planner: Any) -> _Path:
    name = item.index.fqn
    path = tuple(getattr(planner, "mappings", {}).get(name, ()))
    return path if ".".join(map(str, path)) == name else (name,)


def _key_of(path: _Path) -> str:
    return keys.variable_key(tuple(map(str, path)))


def _value_of(item: Any, planner: Any) -> Any:
    """`resolve_data` would pickle the value, so a planner that can is asked for the object."""
    if hasattr(planner, "lookup_object"):
        return planner.lookup_object(item.index)
    stream = planner.resolve_data(item)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def _fingerprint(item: Any, planner: Any) -> object:
    with errors.at(tensor=item.index.fqn):
        if item.type == WriteItemType.TENSOR:
            return shares.fingerprint(planner.resolve_data(item))
        flat = tree.flatten_tree({item.index.fqn: _value_of(item, planner)})
        return list(map(shares.fingerprint, flat.values()))


def _take_ties(parts: dict[Place, Any]) -> dict[str, str]:
    """Removes each part that is the same memory as the same part of an earlier tensor."""
    counts, tied = Counter(place.name for place in parts), {}
    single = {place.name: place for place in parts if counts[place.name] == 1}
    for name, value in ties.prepare({name: parts[one] for name, one in single.items()}).items():
        if isinstance(value, ties.Tie) and single[value.name][1:] == single[name][1:]:
            tied[name] = value.name
            del parts[single[name]]
    return tied


def _graph_and_values(ranks: list[_Result]) -> dict[str, Any]:
    """Flattens the whole tree, with a stand-in for each tensor that the ranks have written."""
    root: dict[str, Any] = {}
    written = {path for rank in ranks for path in rank.tensors}
    for path in sorted(written, key=str):
        set_element(root, path, torch.empty(0))
    for rank in ranks:
        for path, value in rank.values.items():
            set_element(root, path, value)
    flat = tree.flatten_tree(root)
    for path in written:
        del flat[_key_of(path)]
    return flat


def _warn_of_differences(ranks: list[_Result], folder: str) -> None:
    """DCP has already chosen one rank's copy, and programs that rely on that must go on working."""
    first: dict[str, object] = {}
    differing = [
        name
        for rank in ranks
        for name, found in rank.fingerprints.items()
        if first.setdefault(name, found) != found
    ]
    if differing:
        _log.warning(
            "The ranks hold different values of %s, and DCP keeps only one rank's in %s. "
            "Put what is a rank's own under a name such as f'rank{rank}'",
            shares.list_names(differing),
            uri.redact(folder),
        )
