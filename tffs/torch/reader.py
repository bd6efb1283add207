"""`StorageReader`: DCP says which parts a rank needs, and one plan of ours reads them."""

import dataclasses
import io
from collections import Counter
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.planner import LoadItemType

from tffs import errors
from tffs.checkpoint.formats import paths
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.python_types import ARRAY_TYPES
from tffs.checkpoint.reading import trees
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.frameworks.torch import ADAPTER
from tffs.checkpoint.tensors.targets import Target
from tffs.registry import filesystem_for
from tffs.runtime import cpus
from tffs.torch.common import Located, finished
from tffs.vfs.stamp import current_stamp


class StorageReader(Located, dcp.StorageReader):  # type: ignore[misc]
    """Loads any checkpoint that tffs reads: a `StorageWriter`'s folder, a run's latest, a file."""

    def read_metadata(self) -> Any:
        """Lists each tensor as one chunk, so that DCP's plan stays small, however it was cut."""
        self._stored = _Stored(self.path)
        return self._stored.metadata

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=(self._stored.version, cpus.identity()))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Tells each rank how many ranks run on its CPUs."""
        versions, places = zip(*(plan.storage_data for plan in plans), strict=True)
        if len(set(versions)) > 1:
            cause = "the ranks found different checkpoints here; load again when no save is running"
            raise errors.ReplacedError(cause, self.path)
        sharers = Counter(places)
        return [
            dataclasses.replace(plan, storage_data=sharers[place])
            for plan, place in zip(plans, places, strict=True)
        ]

    def read_data(self, plan: Any, planner: Any) -> Any:
        tensors = [item for item in plan.items if item.type == LoadItemType.TENSOR]
        others = [item for item in plan.items if item.type != LoadItemType.TENSOR]
        with self._stored.reader, cpus.shared_among(plan.storage_data):
            resolved = list(map(planner.resolve_tensor, tensors))
            values = self._stored.read(tensors, resolved, bool(others))
        for item, tensor in zip(tensors, resolved, strict=True):
            planner.commit_tensor(item, tensor)
        for item in others:  # A planner takes only a pickle, so one is made here, in memory.
            torch.save(values[item.storage_index.fqn], stream := io.BytesIO())
            stream.seek(0)
            planner.load_bytes(item, stream)
        return finished(None)


class _Stored:
    """An open checkpoint, under the flat names that DCP gives the entries of a state dict."""

    def __init__(self, path: str) -> None:
        self.reader = reader = CheckpointReader(path)
        index = reader.prefix + paths.INDEX_SUFFIX
        self.version = reader.prefix, current_stamp(filesystem_for(index), index)
        reader.check_current()
        self._nested = trees.nester(reader)
        self._placeholders = trees.placeholders_of(reader)
        self._nested(self._placeholders)  # Gives each its Python type.
        self._tensor_keys = _keys_of_tensors(self._placeholders)
        stand_ins = {key: self._stand_in(key) for key in self._tensor_keys}
        keys_by_id = {id(tensor): key for key, tensor in stand_ins.items()}
        flat, paths_by_name = flatten_state_dict(self._nested(self._placeholders | stand_ins))
        self._keys = {n: keys_by_id[id(v)] for n, v in flat.items() if id(v) in keys_by_id}
        described = {name: _describe(value) for name, value in flat.items()}
        self.metadata = metadata.Metadata(described, planner_data=paths_by_name)

    def read(self, items: list[Any], tensors: list[Any], with_values: bool) -> dict[str, Any]:
        """Fills each item's tensor, and returns by name the entries that are not tensors."""
        targets = list(map(self._target, items, tensors))
        rest = self._placeholders.keys() - self._keys.values() - {OBJECT_GRAPH_KEY}
        whole = sorted(rest) if with_values else []
        arrays = trees.Filling(self.reader, targets, whole).run(mmap=False)
        if not with_values:
            return {}
        for key in arrays.keys() & self._tensor_keys:  # Those in a tuple, which DCP keeps whole.
            arrays[key] = ADAPTER.from_numpy(arrays[key])
        stand_ins = {key: self._stand_in(key) for key in self._keys.values()}
        return dict(flatten_state_dict(self._nested(self._placeholders | stand_ins | arrays))[0])

    def _target(self, item: Any, tensor: Any) -> tuple[str, Target]:
        key = self._keys[item.storage_index.fqn]
        with errors.at(self.reader.prefix, item.storage_index.fqn):
            target = ADAPTER.target(tensor, in_place=True)
            dtypes.check_cast(self._placeholders[key].dtype, target.dtype)
            if target.memory is None:
                raise errors.InvalidArgumentError("it is broadcast, so it cannot be filled")

        def moved(box: Box) -> Box:
            return Box(tuple(map(int.__add__, box.start, item.storage_offsets)), box.shape)

        parts = [part._replace(box=moved(part.box)) for part in target.parts]
        return key, target._replace(shape=self._placeholders[key].shape, parts=parts)

    def _stand_in(self, key: str) -> Any:
        saved = self._placeholders[key]
        return torch.empty(saved.shape, dtype=getattr(torch, saved.dtype.name), device="meta")


def _keys_of_tensors(placeholders: dict[str, Any]) -> set[str]:
    """Where some arrays are marked as PyTorch's, the rest were NumPy's, which DCP keeps whole."""
    is_marked = any(saved.python_type == "torch.Tensor" for saved in placeholders.values())
    kinds = ("torch.Tensor",) if is_marked else ARRAY_TYPES
    return {
        key
        for key, saved in placeholders.items()
        if saved.python_type in kinds and saved.dtype.size and hasattr(torch, saved.dtype.name)
    }


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return metadata.BytesStorageMetadata()
    chunk = metadata.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    properties = metadata.TensorProperties(value.dtype)
    return metadata.TensorStorageMetadata(properties, value.shape, [chunk])
