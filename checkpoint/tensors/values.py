"""Turning what users pass into arrays of a checkpoint's dtypes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.tensors import dtypes, frameworks
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.targets import is_broadcast
from tffs.checkpoint.tensors.variant import Variant


class Chunked(NamedTuple):
    """A tensor to save that is never in memory whole.

    Its chunks have the tensor's rank, and follow one another in C order: rows, or parts of one.
    """

    dtype: DType
    shape: Shape
    chunks: Iterable[Any]
    """Not iterated until the tensor's turn comes."""
    stored_size: int | None = None
    """For strings and variants: `TensorInfo.nbytes`, if known. It helps to plan shards."""


def as_tensor(value: Any, dtype: DType | None = None) -> tuple[DType, Array]:
    """Numbers stay in place, in any layout; strings become an object array of `bytes`.

    `dtype` says what the array's own dtype cannot, such as `qint8` for int8. It never casts.
    """
    if type(value) is not np.ndarray:
        dtype = dtype or frameworks.stated_dtype(value)
    array = _as_array(value)
    found = dtypes.as_dtype(array.dtype)
    if found is dtypes.STRING:
        found, array = _as_objects(array, dtype)
    elif array.dtype.names:
        array = array[array.dtype.names[0]]
    if dtype is None or dtype is found:
        return found, array
    if dtype.is_quantized and dtype.dtype == found.dtype:
        return dtype, array
    raise errors.InvalidArgumentError(f"expected {dtype.name} values, but got {found.name}")


def stated_numbers(value: Any) -> DType | None:
    """Returns the numeric dtype of a value that states its dtype and its shape."""
    try:
        stated = value.dtype
        if type(stated).__module__ == "torch":
            stated = str(stated).removeprefix("torch.")
        dtype = dtypes.as_dtype(stated)
        return dtype if dtype.size and None not in tuple(value.shape) else None
    except (AttributeError, ValueError, RuntimeError):
        return None


def as_target(out: Any) -> Array:
    """The memory of a tensor that is to be filled in place."""
    array = frameworks.writable_view(out)
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise errors.InvalidArgumentError(
            "`out` must be a writable NumPy array or a PyTorch tensor on the CPU; "
            "for anything else, assign what get_tensor returns"
        )
    if is_broadcast(array.shape, array.strides):
        raise errors.InvalidArgumentError("`out` is broadcast, so its elements share memory")
    return np.asarray(array)


def _as_array(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    value = frameworks.unwrap(value)
    if isinstance(value, bytes | str | Variant):
        return np.array(value, object)
    if isinstance(value, bytearray):
        return np.array(bytes(value), object)
    if isinstance(value, Mapping) or hasattr(value, "filled"):
        raise errors.InvalidArgumentError(f"a {type(value).__name__} is not a tensor")
    try:
        array = np.asarray(value)
        if isinstance(value, list | tuple) and array.dtype.kind in "SU":
            return np.array(value, object)  # NumPy would drop trailing NULs, and print numbers.
    except (TypeError, ValueError, RuntimeError) as error:
        raise errors.InvalidArgumentError(f"it cannot be made an array: {error}") from error
    if isinstance(value, list | tuple) and array.dtype.kind in "fc":
        _check_not_rounded(value, array)
    return array


def _check_not_rounded(items: Any, array: Array) -> None:
    """NumPy makes floats of a list whose numbers fit no one integer type."""
    is_large = np.abs(array.real) >= np.float64(2**53)
    if is_large.any():
        for item, stored in zip(np.array(items, object)[is_large], array[is_large], strict=True):
            if isinstance(item, int | np.integer) and int(item) != int(stored.real):
                raise errors.InvalidArgumentError(
                    f"the list would become {array.dtype}, which rounds {item}; "
                    "pass an array of the dtype that you want"
                )


def _as_objects(array: Array, expected: DType | None) -> tuple[DType, Array]:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds == {Variant} or (not kinds and expected is dtypes.VARIANT):
        return dtypes.VARIANT, array
    if kinds & {str, bytes} and kinds & {bool, int, float, complex}:
        raise errors.InvalidArgumentError(
            "it mixes numbers and text, and a tensor has one dtype; save them under separate "
            'names, or nest the list, as in {"config": {"values": [1, "a"]}}'
        )
    if kinds - {bytes}:
        items = list(map(_as_bytes, items))
    elif array.dtype == object:
        return dtypes.STRING, array
    return dtypes.STRING, np.fromiter(items, object, len(items)).reshape(array.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, str):
        raise errors.InvalidArgumentError(
            f"cannot save a value of type {type(item).__name__}; "
            "tensors hold numbers of up to 64 bits, bytes or str"
        )
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise errors.InvalidArgumentError(f"a string is not valid text ({error.reason})") from None


class ChunkStream:
    """Checks chunks as they arrive. Without a shape, they are whole rows and add up to one."""

    def __init__(self, chunks: Iterable[Any], dtype: DType | None, shape: Shape | None) -> None:
        self._chunks = iter(chunks)
        self._shape = shape
        self._rows = 0
        self._first: list[Array] = []
        if dtype is None or shape is None:
            first = next(self._chunks, None)
            if first is None:
                raise errors.InvalidArgumentError("there are no chunks; give a dtype and a shape")
            dtype, array = as_tensor(first, dtype)
            if shape is None and not array.ndim:
                raise errors.InvalidArgumentError("a chunk of rows cannot be a scalar")
            self._first.append(array)
        self.dtype = dtype
        self._row_shape = self._first[0].shape[1:] if shape is None else shape[1:]

    @property
    def shape(self) -> Shape:
        """Final once the chunks are exhausted."""
        return (self._rows, *self._row_shape) if self._shape is None else self._shape

    def __iter__(self) -> Iterator[Array]:
        seen = 0
        for array in self._arrays():
            self._check(array, seen)
            seen += array.size
            self._rows += len(array) if array.ndim else 0
            yield array
        if seen != math.prod(self.shape):
            raise errors.InvalidArgumentError(
                f"the chunks hold {seen} elements, too few for shape {list(self.shape)}"
            )

    def _arrays(self) -> Iterator[Array]:
        while self._first:
            yield self._first.pop()
        for chunk in self._chunks:
            yield as_tensor(chunk, self.dtype)[1]

    def _check(self, array: Array, seen: int) -> None:
        shape = self.shape
        fits = array.ndim == len(shape) and array.shape[1:] == self._row_shape
        if self._shape is not None and array.ndim == len(shape):
            fits = _continues(shape, seen, array.shape) if array.size else True
        if not fits:
            expected = shape if self._shape is not None else ("n", *self._row_shape)
            raise errors.InvalidArgumentError(
                f"a chunk of shape {list(array.shape)} cannot come after {seen} elements "
                f"of a tensor of shape [{', '.join(map(str, expected))}]"
            )


def _continues(shape: Shape, seen: int, chunk: Shape) -> bool:
    """Whether a box of shape `chunk` is exactly the next elements in C order."""
    if seen >= math.prod(shape):
        return False
    axis = next((axis for axis, length in enumerate(chunk) if length > 1), None)
    if axis is None:
        return True
    position, remainder = divmod(seen, math.prod(shape[axis + 1 :]))
    is_inside = position % shape[axis] + chunk[axis] <= shape[axis]
    return chunk[axis + 1 :] == shape[axis + 1 :] and not remainder and is_inside
