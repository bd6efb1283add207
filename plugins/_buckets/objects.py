"""Single objects and listings: a client's requests, with retries and the checks that they need."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from tffs import errors
from tffs.ops import FileStatistics
from tffs.plugins._buckets.client import ABSENT, BucketClient, Head, Key
from tffs.plugins._net.remote import PinnedReader, is_strong
from tffs.plugins._net.retry import Retry

DIRECTORY = FileStatistics(0, 0, True)
_PAGE_SIZE = 1000
_log = logging.getLogger("tffs")


class Objects:
    """The objects of a store, by key. Nothing is cached."""

    def __init__(self, connect: Callable[[], BucketClient], retry: Retry) -> None:
        self._connect = connect
        self.retry = retry

    @property
    def client(self) -> BucketClient:
        return self._connect()

    def head(self, key: Key) -> Head:
        return self._look(self.client.head, key)

    def open(self, key: Key, size: int) -> Head:
        return self._look(functools.partial(self.client.open, size=size), key)

    def version(self, key: Key) -> str | None:
        try:
            return self.head(key).statistics.version
        except errors.NotFoundError:
            return ABSENT

    def content_key(self, key: Key, statistics: FileStatistics) -> str | None:
        """The time is a second guard, for a look-alike whose ETags are no hashes."""
        if not is_strong(statistics.version):
            return None
        return f"{self.client.endpoint(key.bucket)} {statistics.version} {statistics.mtime_nsec}"

    def reader(self, key: Key, head: Head) -> PinnedReader:
        """Reads the version that `head` describes."""

        def fetch(offset: int, buffer: memoryview) -> None:
            end = offset + len(buffer)
            if end <= len(head.first_bytes):
                buffer[:] = head.first_bytes[offset:end]
            else:
                read = functools.partial(self.client.read, key, head.statistics.version or "")
                self.retry.fill(read, offset, buffer)

        return PinnedReader(head.statistics, fetch)

    def list(
        self, prefix: Key, *, delimited: bool, page_size: int = 0
    ) -> Iterator[tuple[str, FileStatistics]]:
        """Yields each name that starts with a prefix, and what the listing says of it."""
        token = None
        while True:
            limit = page_size or _PAGE_SIZE
            page = self.retry(self.client.list_page, prefix, delimited, limit, token)
            yield from ((name, page.objects.get(name, DIRECTORY)) for name in page.names)
            if not (token := page.next_token):
                return

    def entries(self, marker: Key, recursive: bool) -> dict[str, FileStatistics]:
        """Describes what is in a directory by relative path, from one paged listing."""
        found: dict[str, FileStatistics] = {}
        for name, statistics in self.list(marker, delimited=not recursive):
            if name == marker.name:
                continue
            parts = name[len(marker.name) :].removesuffix("/").split("/")
            if {"", ".", ".."}.intersection(parts):
                _log.warning("Passing over %r in %s: no path can name it", name, marker.bucket)
                continue
            for depth in range(1, len(parts) + name.endswith("/")):
                found.setdefault("/".join(parts[:depth]), DIRECTORY)
            if not name.endswith("/"):
                found["/".join(parts)] = statistics
        return found

    def walk(self, marker: Key) -> tuple[dict[str, str | None], set[str]]:
        """Returns the files beneath a directory with their versions, and its folders' markers."""
        delimited = self.client.has_real_folders or self.client.is_lookalike  # As SeaweedFS has.
        found = {marker.name: DIRECTORY}
        pending = [marker.name]
        while pending:
            listed = dict(self.list(Key(marker.bucket, pending.pop()), delimited=delimited))
            if delimited:
                pending += [name for name in listed if name.endswith("/") and name not in found]
            found |= listed
        folders = {name for name in found if name.endswith("/")}
        return {name: found[name].version for name in found.keys() - folders}, folders

    def delete(self, key: Key, version: str | None) -> None:
        """Raises `ConflictError` if the object has another version, and the store checks that."""
        with contextlib.suppress(errors.NotFoundError):  # As after a try whose reply was lost.
            self.retry(self.client.delete, key, version)

    def _look(self, request: Callable[[Key], Head], key: Key) -> Head:
        """S3 says "denied" for a missing object to one who may list only some prefixes."""
        try:
            return self.retry(request, key)
        except errors.PermissionDeniedError:
            with contextlib.suppress(errors.PermissionDeniedError):
                if all(name != key.name for name, _ in self.list(key, delimited=True)):
                    raise errors.NotFoundError("no such file") from None
            raise
