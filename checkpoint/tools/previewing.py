"""Reading just enough of a tensor to print it."""

import math
from typing import Any

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.reading.loading import with_reader
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.boxes import Selection, slices_of
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.indexing import parse_index

_MAX_READ_SIZE = 4 << 20


def preview(reader: CheckpointReader | uri.PathLike, name: str, index: Any = ()) -> str:
    """Returns what NumPy would print for `tensor[index]`, and reads little more than that.

    `reader` is an open checkpoint, or the path of one.
    """
    if not isinstance(reader, CheckpointReader):
        return with_reader(reader, lambda opened: preview(opened, name, index))
    tensor, itemsize = reader.get_slice(name), reader.info(name).dtype.size
    with errors.at(reader.prefix, name):
        selection, view = parse_index(index, tensor.shape)
    options = np.get_printoptions()
    if math.prod(map(len, selection)) <= options["threshold"] or not itemsize:
        return str(tensor[index])
    edge = options["edgeitems"]

    def edges(chosen: Selection) -> Array:
        """Reads both ends of each long axis, plus one element so that NumPy prints `...`."""
        axis = next((axis for axis, one in enumerate(chosen) if len(one) > 2 * edge + 1), None)
        if axis is None or math.prod(map(len, chosen)) * itemsize <= _MAX_READ_SIZE:
            return np.asarray(tensor[slices_of(chosen)])
        ends = chosen[axis][: edge + 1], chosen[axis][len(chosen[axis]) - edge :]
        halves = [edges((*chosen[:axis], end, *chosen[axis + 1 :])) for end in ends]
        return np.concatenate([shortened(half, axis) for half in halves], axis)

    def shortened(array: Array, apart: int) -> Array:
        for axis, length in enumerate(array.shape):
            if axis != apart and length > 2 * edge + 1:
                array = array.take([*range(edge + 1), *range(length - edge, length)], axis)
        return array

    with np.printoptions(threshold=0):
        return str(edges(selection)[view])
