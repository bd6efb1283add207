"""Keeping Python's cycle collector away from work that makes many objects and no garbage."""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the collector, which affects every thread, so it is only for brief work.

    As new objects pile up, Python walks all of the program's again and again. Once a framework is
    imported, each such walk takes longer than planning the restore of a thousand tensors.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _is_paused = False
        gc.enable()


def _resume_in_child() -> None:
    """The thread that paused the collector may not exist in a forked child."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
