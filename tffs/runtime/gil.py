"""Noticing when it is costly to give up the GIL.

A thread that wants the GIL back from one that runs pure Python waits 5 ms. More threads do not
hide that wait, since the busy thread often takes the GIL again after each of them. So while the GIL
is contended, the data path keeps it for short work, and gives it up only for long work.
"""

import time

_LONG_WAIT_SECONDS = 0.004
_REMEMBERED_SECONDS = 0.1
_contended_until = 0.0


def note_wait(seconds: float) -> None:
    """Records how long this thread has just waited to get the GIL back."""
    global _contended_until
    if seconds > _LONG_WAIT_SECONDS:
        _contended_until = time.monotonic() + _REMEMBERED_SECONDS


def is_contended() -> bool:
    """Whether any thread has lately waited long for the GIL."""
    return time.monotonic() < _contended_until
