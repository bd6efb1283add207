"""Lookup tables, whose rows TensorFlow saves in no particular order."""

from collections.abc import Callable, Sequence

import numpy as np

from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tools.streaming import Sources, stream


def find_tables(names: Names, info_of: Callable[[str], TensorInfo]) -> dict[str, str]:
    """Maps the key of each table's keys to that of its values. Tensors only so named are not."""

    def is_table(keys: TensorInfo, values: TensorInfo) -> bool:
        is_exact = keys.dtype.is_integer or keys.dtype.name == "string"
        return is_exact and len(keys.shape) in (1, 2) and keys.shape[:1] == values.shape[:1]

    return {k: v for k, v in names.tables.items() if is_table(info_of(k), info_of(v))}


def find_unequal(sources: Sources, infos: Sequence[TensorInfo]) -> set[str]:
    """Returns those of `infos` that differ between the sources."""

    def are_equal(_info: TensorInfo, _start: int, first: Array, *others: Array) -> bool:
        return all(np.array_equal(first, other) for other in others)

    with stream(sources, infos, None, are_equal) as parts:
        return {part.info.name for part in parts if not part.result}


def read_whole(reader: CheckpointReader, key: str) -> Array:
    return reader.get_tensors([key])[key]


def row_order(keys: Array, wanted: Array) -> Array | None:
    """Returns `order` such that `keys[order]` equals `wanted`, or None if there is none.

    The two have the same shape.
    """
    order = np.empty(len(keys), np.intp)
    order[_sorted_rows(wanted)] = _sorted_rows(keys)
    return order if np.array_equal(keys[order], wanted) else None


def _sorted_rows(keys: Array) -> Array:
    """A dense table's key is a row of numbers, and its unused rows all have one key."""
    order = np.arange(len(keys))
    for column in keys.reshape(len(keys), -1).T[::-1]:
        order = order[np.argsort(column[order], kind="stable")]
    return order
