"""Adding named tensors, whole, in slices or from chunks, to a set of data files."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint.formats.bundle.data_writer import DataFiles, NumberStream
from tffs.checkpoint.formats.bundle.layout import why_unsliceable
from tffs.checkpoint.formats.bundle.new_index import NewEntries
from tffs.checkpoint.formats.slices import MAX_SLICED_RANK, slice_key
from tffs.checkpoint.formats.store import MAX_ARRAY_RANK
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.ties import Tie
from tffs.checkpoint.tensors.values import Chunked, ChunkStream, as_tensor

_NUMBERS_BY_NUMPY_DTYPE: dict[np.dtype[Any], int] = {}
"""The native numeric dtypes that have been met so far."""


@dataclass
class SlicedTensor:
    dtype: DType
    shape: Shape
    boxes: list[Box] = field(default_factory=list)


def list_slices(entries: NewEntries, sliced: dict[bytes, SlicedTensor]) -> None:
    """Adds the entry that lists each sliced tensor's slices, which must cover it exactly."""
    entries.list_slices(
        (key, one.dtype.as_datatype_enum, one.shape, boxes.as_array(one.boxes, len(one.shape)))
        for key, one in sliced.items()
    )


class NewTensors:
    """An error in the arguments leaves it as it was. After any other, `is_broken` is set."""

    def __init__(self, data: DataFiles) -> None:
        self.data = data
        self.slices_any_number = False
        """Whether to take slices of a numeric dtype that TensorFlow cannot put together."""
        self.sliced: dict[bytes, SlicedTensor] = {}
        self.is_broken = False
        self._keys: set[bytes] = set()
        self._empty_keys: set[bytes] = set()

    def attach(self, files: Iterable[NewEntries], sliced: dict[bytes, SlicedTensor]) -> None:
        """Takes the tensors and slices of finished data files. It precedes every other call."""
        for entries in files:
            self.data.attach(entries)
            self._keys.update(entries.keys)
        self.sliced |= sliced
        self._keys.update(sliced)

    def add_all(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """As `add` for each, with the least work for the small arrays that can come in millions."""
        keys, add_small, number_of = self._keys, self.data.add_small, _NUMBERS_BY_NUMPY_DTYPE.get
        for name, value in tensors:
            try:
                number = type(value) is np.ndarray and number_of(value.dtype)
                if number and (key := key_of(name)) not in keys:
                    try:
                        if add_small(key, number, value):
                            keys.add(key)
                            continue
                    except BaseException:
                        self.is_broken = True
                        raise
                self.add(name, value)
            except errors.TffsError as error:
                raise error.at(tensor=str(name))

    def add(
        self, name: str, value: Any, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> None:
        key = self._new_key(name)
        if isinstance(value, Tie):
            self._tie(key, key_of(value.name))
            return
        if isinstance(value, Chunked):
            dtype, shape, value = value.dtype, value.shape, iter(value.chunks)
        kind = None if dtype is None else dtypes.as_dtype(dtype)
        full_shape = None if shape is None else _as_shape(shape, "shape")
        if isinstance(value, Iterator):
            if full_shape is None and self.data.layout.is_limited:
                raise errors.InvalidArgumentError("with max_shard_size, chunks need a `shape`")
            stream = ChunkStream(value, kind, full_shape)
            box = None if full_shape is None else boxes.whole(full_shape)
            self._write(key, stream.dtype, stream, box, lambda: stream.shape)
            return
        kind, array = as_tensor(value, kind)
        if full_shape not in (None, array.shape):
            raise errors.InvalidArgumentError(f"it has shape {list(array.shape)}, not {shape}")
        if kind.size and not kind.is_quantized and kind in dtypes.ALL:
            _NUMBERS_BY_NUMPY_DTYPE[kind.dtype] = kind.as_datatype_enum
            if array.dtype.isnative and self._add_small(key, kind, array):
                return
        self._write(key, kind, [array], boxes.whole(array.shape), lambda: array.shape)

    def add_slice(
        self, name: str, value: Any, full_shape: Sequence[int], start: Sequence[int], dtype: Any
    ) -> None:
        key = key_of(name)
        kind, array = as_tensor(value, None if dtype is None else dtypes.as_dtype(dtype))
        shape = _as_shape(full_shape, "full_shape")
        box = Box(_as_shape(start, "start"), array.shape)
        is_excepted = self.slices_any_number and kind.size and len(shape) <= MAX_SLICED_RANK
        if not is_excepted and (reason := why_unsliceable(kind, len(shape))):
            raise errors.InvalidArgumentError(f"{reason}; pass its row chunks to `add` instead")
        if not box.fits(shape):
            raise errors.InvalidArgumentError(
                f"a slice of shape {list(box.shape)} at {list(box.start)} "
                f"does not fit shape {list(shape)}"
            )
        tensor = self.sliced.get(key)
        if tensor and (tensor.dtype, tensor.shape) != (kind, shape):
            raise errors.InvalidArgumentError(
                f"its earlier slices have dtype {tensor.dtype.name} and full shape "
                f"{list(tensor.shape)}, not {kind.name} and {list(shape)}"
            )
        if not math.prod(shape):  # Nothing to cover: any slice stands for the tensor.
            if key not in self._empty_keys:
                self.add(name, np.empty(shape, kind.dtype), dtype=kind)
                self._empty_keys.add(key)
        elif box.volume:
            if not tensor:
                self._new_key(name)
            elif tensor.boxes and box.shape == shape:
                raise errors.InvalidArgumentError(f"slice {box} overlaps its earlier slices")
            self._write(key, kind, [array], box, lambda: shape)
        elif key not in self._keys:
            self._keys.add(key)
            self.sliced[key] = SlicedTensor(kind, shape)

    def _add_small(self, key: bytes, dtype: DType, array: Array) -> bool:
        self.is_broken = True
        if is_added := self.data.add_small(key, dtype.as_datatype_enum, array):
            self._keys.add(key)
        self.is_broken = False
        return is_added

    def _tie(self, key: bytes, first: bytes) -> None:
        """Lists the bytes of a tensor, or of the slices added so far, under another key."""
        if tensor := self.sliced.get(first):
            self.sliced[key] = SlicedTensor(tensor.dtype, tensor.shape, list(tensor.boxes))
            for box in tensor.boxes:
                self.data.add_again(slice_key(key, box), slice_key(first, box))
        else:
            self.data.add_again(key, first)
        self._keys.add(key)

    def _new_key(self, name: str) -> bytes:
        key = key_of(name)
        if key in self._keys:
            raise errors.InvalidArgumentError("a tensor of this name was added already")
        return key

    def _write(
        self,
        key: bytes,
        dtype: DType,
        arrays: Iterable[Array],
        box: Box | None,
        full_shape: Callable[[], Shape],
    ) -> None:
        """Writes `box` of the tensor, or with None a tensor whose length the chunks decide."""
        _ = dtype.dtype  # Raises for a type that has no values.
        if dtype not in dtypes.ALL:
            cause = f"TensorFlow has no dtype {dtype.name}; cast it, or save to .safetensors"
            raise errors.InvalidArgumentError(cause)
        self.is_broken = True
        numbers = NumberStream(dtype, arrays)
        if dtype is dtypes.STRING:
            self.data.add_strings(key, arrays, full_shape)
        elif dtype is dtypes.VARIANT:
            self.data.add_variants(key, arrays, full_shape)
        elif box is None:
            self.data.add_numbers(key, dtype, numbers, full_shape, None)
        else:
            for part in self.data.layout.cut(dtype, box):
                part_key = key
                if part.shape != full_shape():
                    part_key = slice_key(key, part)
                    self.sliced.setdefault(key, SlicedTensor(dtype, full_shape())).boxes.append(
                        part
                    )
                size = part.volume * dtype.size
                self.data.add_numbers(part_key, dtype, numbers, lambda: part.shape, size)  # noqa: B023
            numbers.take(1)  # Lets a stream of chunks see that it has too many.
        if key in self.sliced and not self.sliced[key].boxes:  # Only empty slices came before.
            del self.sliced[key]
        self._keys.add(key)
        self.is_broken = False


def key_of(name: str) -> bytes:
    try:
        key = name.encode()
    except (AttributeError, UnicodeEncodeError):
        raise errors.InvalidArgumentError("a tensor's name must be a str of valid text") from None
    if key < b"\1":
        raise errors.InvalidArgumentError("a tensor's name cannot be empty or start with NUL")
    return key


def _as_shape(numbers: Sequence[int], argument: str) -> Shape:
    try:
        shape = tuple(map(operator.index, numbers))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0 or len(shape) > MAX_ARRAY_RANK:
        raise errors.InvalidArgumentError(f"`{argument}` must be a sequence of integers from 0 up")
    if argument != "start" and math.prod(filter(None, shape)) > lib.MAX_ELEMENTS:
        raise errors.InvalidArgumentError(f"`{argument}` has too many elements")
    return shape
