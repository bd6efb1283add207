"""What remote plugins share: request sizes, pinned ranged reads, and fork-safe clients."""

import os
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tffs import errors
from tffs.ops import FileStatistics

# A request waits about as long for its first byte as it takes to carry 2 MiB.
REQUEST_SIZE = 8 << 20
MERGE_GAP = 1 << 20
CONCURRENCY = 24
REMOTE: dict[str, Any] = {
    "remote": True,
    "request_size": REQUEST_SIZE,
    "merge_gap": MERGE_GAP,
    "concurrency": CONCURRENCY,
}
"""Capabilities for storage behind a network."""

_Client = TypeVar("_Client")


def per_process(make: Callable[[], _Client]) -> Callable[[], _Client]:
    """Returns a getter that makes one client in each process, so a child shares no socket."""
    clients: dict[int, _Client] = {}
    locks: dict[int, threading.Lock] = {}

    def client() -> _Client:
        process = os.getpid()
        if process not in clients:
            with locks.setdefault(process, threading.Lock()):
                if process not in clients:
                    clients[process] = connected(make)
        return clients[process]

    return client


def connected(make: Callable[[], _Client]) -> _Client:
    """Makes a client. A key or certificate file that is missing is no missing object."""
    try:
        return make()
    except FileNotFoundError as error:
        if isinstance(error, errors.TffsError):
            raise
        raise errors.FailedPreconditionError(f"cannot connect: {error}") from error


def is_strong(version: str | None) -> bool:
    """Rules out a weak ETag, and the empty or all-zero one of a gateway that keeps none."""
    return bool(version) and not re.fullmatch(r'W/.*|"?0*(-1)?"?', version or "")


class PinnedReader:
    """`fetch(offset, buffer)` fills a buffer from the version that `statistics` describes.

    `etag` is for a web server's file, which has no version, if that ETag can be relied on.
    """

    def __init__(
        self,
        statistics: FileStatistics,
        fetch: Callable[[int, memoryview], None],
        etag: str | None = None,
    ) -> None:
        self.etag = etag
        self.statistics = statistics
        self._fetch = fetch

    def read(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.statistics.length - offset)]
        try:
            if buffer:
                self._fetch(offset, buffer)
        except (errors.ConflictError, errors.NotFoundError, errors.OutOfRangeError):
            raise errors.replaced() from None
        return len(buffer)
