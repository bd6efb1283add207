"""Reusing the memory of short-lived arrays, which is faster than touching fresh pages."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np


class ArrayPool:
    """An array's memory comes back once its last view is dropped. Threads may share the pool."""

    def __init__(self, max_spare: int) -> None:
        self._spare: deque[memoryview] = deque(maxlen=max_spare)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8).data
        lent = np.frombuffer(memory, np.uint8, size)  # NumPy makes it every view's base.
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return lent.view(dtype).reshape(shape)
