"""Buffers that a finished upload leaves for the next one.

A new buffer's pages must be found and cleared, which in a virtual machine can take longer than
sending them. The kernel may take back a spare's pages whenever it is short of memory.
"""

from collections.abc import Iterable
from typing import Any

from tffs.runtime import memory

_spares: dict[int, memoryview] = {}  # By `id`, oldest first. Whoever pops a buffer owns it.


def take(size: int, *, huge_pages: bool = True) -> memoryview:
    """As `memory.allocate`, but the bytes are uninitialised."""
    for key, spare in reversed(_spares.copy().items()):
        if len(spare) == size and _spares.pop(key, None) is spare:
            return spare
    return memory.allocate(size, huge_pages=huge_pages)


def keep(buffers: Iterable[memoryview]) -> None:
    """Takes buffers from `take` that nothing uses any more, and keeps one upload's budget."""
    for buffer in buffers:
        mapping: Any = buffer.obj
        memory.advise(mapping, "MADV_FREE")
        _spares[id(buffer)] = buffer
    total = 0
    for key, spare in reversed(_spares.copy().items()):
        if (total := total + len(spare)) > memory.UPLOAD_BUDGET:
            _spares.pop(key, None)


def drop() -> None:
    """Frees the kept buffers, to make room for other work within a memory bound."""
    _spares.clear()
