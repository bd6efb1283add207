"""Keeping Python's cycle collector away from work that makes many objects and no garbage.

A pause adds a huge mark to the collector's first threshold. It leaves `gc.disable` to the program,
whose own calls therefore hold, and it has no other state for a thread or a fork to disturb.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_MAX_THRESHOLD = 1 << 20  # Above this, the collector hardly runs anyway.
_MARK = 1931 * _MAX_THRESHOLD  # It fits a C int, and no program would choose it.


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the collector, which affects every thread, so it is only for brief work.

    As new objects pile up, Python walks all of the program's again and again. Once a framework is
    imported, each such walk takes longer than planning the restore of a thousand tensors.
    """
    if not 0 < (threshold := gc.get_threshold()[0]) < _MAX_THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(_MARK + threshold)
        yield
    finally:
        _resume()


def _resume() -> None:
    """Leaves a threshold that the program has set during the pause."""
    if 0 < (threshold := gc.get_threshold()[0] - _MARK) < _MAX_THRESHOLD:
        gc.set_threshold(threshold)


os.register_at_fork(after_in_child=_resume)  # The thread that paused may not exist in the child.
