"""Tensors that are the same memory under several names, and tensors that are not on the host."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from tffs.checkpoint.tensors import frameworks
from tffs.checkpoint.tensors.values import Chunked, stated_numbers

MIN_TIED_SIZE = 64 << 10  # Unless the tie matters to the model, smaller repeats cost little.
MAX_TIES = 64  # Readers refuse a file whose bytes are used over 100 times.


@dataclass(frozen=True)
class Tie:
    """Stands for the tensor that comes earlier under `name`. A bundle stores its bytes once."""

    name: str


def prepare(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a flat mapping with repeats as `Tie`s, and tensors on a device as `Chunked`."""
    prepared = dict(tensors)
    firsts: dict[Hashable, tuple[str, int]] = {}
    for name, value in tensors.items():
        adapter = frameworks.of_tensor(value)
        if adapter is None or (dtype := stated_numbers(value)) is None:
            continue
        shape = tuple(map(int, value.shape))
        if math.prod(shape) * dtype.size >= (1 if adapter.ties_weights else MIN_TIED_SIZE):
            first, ties = firsts.get(identity := adapter.identity(value), (name, MAX_TIES))
            if ties < MAX_TIES:
                firsts[identity], prepared[name] = (first, ties + 1), Tie(first)
                continue
            firsts[identity] = name, 0
        if (chunks := adapter.device_chunks(value)) is not None:
            prepared[name] = Chunked(dtype, shape, chunks)
    return prepared


def untied(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a snapshot's tensors with each `Tie` resolved, for a writer that stores none."""
    return {name: tensors[v.name] if isinstance(v, Tie) else v for name, v in tensors.items()}
