"""Noticing when it is costly to give up the GIL.

A thread that wants the GIL back from one that runs pure Python waits 5 ms. More threads do not
hide that wait, since the busy thread often takes the GIL again after each of them. So while the GIL
is contended, the data path keeps it for short work, and gives it up only for long work.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

_LONG_WAIT_SECONDS = 0.004
_REMEMBERED_SECONDS = 0.05
_BRIEF_SLEEP_SECONDS = 1e-5
_contended_until = 0.0
_kept: deque[tuple[float, float]] = deque(maxlen=256)
"""When each recent use of `keeping` ended, and the CPU seconds that it took."""


def note_wait(seconds: float) -> None:
    """Records how long this thread has just waited to get the GIL back."""
    global _contended_until
    if seconds > _LONG_WAIT_SECONDS:
        now = time.monotonic()
        own = sum(cpu for ended, cpu in _kept.copy() if ended > now - seconds)
        if seconds - own > _LONG_WAIT_SECONDS:
            _contended_until = now + _REMEMBERED_SECONDS


def give_way() -> None:
    """Lets a thread that has just been woken run, unless the GIL is contended.

    While every CPU is busy, that thread would otherwise wait out the caller's time slice.
    """
    if not is_contended():
        started = time.monotonic()
        time.sleep(_BRIEF_SLEEP_SECONDS)
        note_wait(time.monotonic() - started)


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Marks work that keeps a contended GIL. Waits for it must not prolong the contention."""
    started = time.thread_time()
    yield
    _kept.append((time.monotonic(), time.thread_time() - started))


def is_contended() -> bool:
    """Whether any thread has lately waited long for the GIL."""
    return time.monotonic() < _contended_until
