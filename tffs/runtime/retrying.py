"""Starting over after losing a race with another process."""

import random
from collections.abc import Callable
from typing import TypeVar

from tffs.runtime import parallel

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()  # Processes that seed `random` alike must not retry in step.


def retry(action: Callable[[], _Result], races: tuple[type[Exception], ...], tries: int) -> _Result:
    """Calls `action` until it raises none of `races`, with a short, growing pause in between."""
    for attempt in range(1, tries):
        try:
            return action()
        except races:
            pass
        parallel.pause(_jitter.uniform(0, 0.01 * attempt))
    return action()
