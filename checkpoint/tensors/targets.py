"""Where a restore puts a tensor: boxes of host memory to fill, and what becomes of them."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tffs.checkpoint.tensors import boxes
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape

_ALIGNMENT = 64  # JAX and TensorFlow adopt a buffer that is so aligned, and copy any other.


class Part(NamedTuple):
    box: Box
    buffer: Callable[[], Array]
    """Returns the memory to read the box into. It is called once, just before the read."""
    deliver: Callable[[Array], object] | None = None
    """Moves the verified values on, after which the buffer is dropped. None if they stay there."""


class Target(NamedTuple):
    """Making one changes and allocates nothing. Its parts are only those this process needs."""

    dtype: DType
    shape: Shape
    parts: list[Part]
    result: Callable[[], Any]
    """Returns the tensor, once all parts are delivered."""
    memory: Hashable | None = None
    """Identifies the user's memory that it overwrites. None if the tensor is a new one."""

    def handed_to(self, receive: Callable[[Any], object]) -> "Target":
        """Returns a target that passes its tensor on as soon as that is whole."""
        left = len(self.parts)

        def deliver(part: Part, values: Array) -> None:
            nonlocal left
            if part.deliver:
                part.deliver(values)
            if not (left := left - 1):
                receive(self.result())

        def staged(part: Part) -> Part:
            return part._replace(deliver=lambda values: deliver(part, values))

        parts = list(map(staged, self.parts))
        return self._replace(parts=parts, result=lambda: None, memory=id(receive))


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    if not dtype.size:
        return np.empty(shape, dtype.dtype)
    memory = np.empty(math.prod(shape) * dtype.size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype.dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def on_host(dtype: DType, shape: Shape, convert: Callable[[Array], Any]) -> Target:
    """Returns the target for a new tensor, which `convert` makes of a new array."""
    arrays: list[Array] = []

    def buffer() -> Array:
        arrays.append(aligned_empty(shape, dtype))
        return arrays[0]

    return Target(dtype, shape, [Part(boxes.whole(shape), buffer)], lambda: convert(arrays.pop()))


def is_broadcast(shape: Shape, strides: Shape) -> bool:
    """Whether several elements of a tensor are the same memory."""
    if all(strides) or not all(shape):
        return False
    return any(n > 1 and not step for n, step in zip(shape, strides, strict=True))
