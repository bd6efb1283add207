"""Writing an object: one PUT or parallel parts, published by a single request."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator

from tffs import errors
from tffs.ops import FileStatistics
from tffs.plugins._buckets.client import (
    ABSENT,
    BucketClient,
    Key,
    Multipart,
    WholeCopy,
    Write,
    key_of,
)
from tffs.plugins._net.remote import is_strong
from tffs.plugins._net.retry import Retry
from tffs.vfs.parts import PartWriter
from tffs.vfs.transfer import copy_bytes

PART_SIZE = 8 << 20
PART_SIZES = range(5 << 20, 4001 << 20, 1 << 20)  # The sizes that every store accepts.

_DOUBLINGS = 3  # Two parts of 64 MiB still fit the memory budget of `tffs.vfs.parts`.
_TIDYING_SECONDS = 3.0
_REFUSALS = errors.PermissionDeniedError, errors.UnimplementedError, errors.InvalidArgumentError


def publish(
    client: BucketClient, retry: Retry, write: Write, request: Callable[[], str | None]
) -> str | None:
    """Sends the request that makes a write visible, and returns what that returns.

    If a reply is lost, the next try may be refused because of the first one's success. The write's
    id tells that from another writer's.
    """
    may_have_landed = False

    def attempt() -> str | None:
        nonlocal may_have_landed
        try:
            return request()
        except errors.UnavailableError:
            may_have_landed = True
            raise
        except (errors.ConflictError, errors.NotFoundError):  # A finished upload is not found.
            if may_have_landed and (version := _landed_version(client, write)):
                return version
            raise

    return retry(attempt)


def _landed_version(client: BucketClient, write: Write) -> str | None:
    """Returns the object's version if this write made it."""
    try:
        head = client.head(write.key)
    except errors.NotFoundError:
        return None
    return head.statistics.version if head.write_id == write.id else None


@contextlib.contextmanager
def aborting_on_failure(multipart: Multipart) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(errors.TffsError):
            multipart.abort()
        raise


def conflict(write: Write) -> errors.TffsError:
    if write.replaces == ABSENT:
        return errors.ConflictError("another writer created the file first")
    return errors.ConflictError("another writer changed the file first")


def refusal(write: Write) -> errors.TffsError:
    """The error for an upload whose condition failed."""
    is_new = write.replaces == ABSENT
    return errors.AlreadyExistsError("the file exists") if is_new else conflict(write)


class PartSizes:
    """Gives a part's size: equal up to the expected total, then growing to fit the part limit."""

    def __init__(self, expected: int | None, max_parts: int, fixed: int | None = None) -> None:
        self._max_parts = max_parts
        self._is_fixed = fixed is not None
        least = -(-(expected or 0) // (max_parts * 9 // 10) >> 20) << 20
        self._size = max(fixed or PART_SIZE, least)
        self._expected_parts = -(-(expected or 0) // self._size)
        if self._size > PART_SIZES[-1]:
            raise errors.ResourceExhaustedError(f"{expected:,} bytes are too many for one object")

    def __call__(self, number: int) -> int:
        if number >= self._max_parts:
            raise errors.ResourceExhaustedError(
                f"the file needs more than the store's limit of {self._max_parts:,} parts; "
                "split it, or set a larger part_size with tffs.configure"
            )
        if self._is_fixed or number < self._expected_parts:
            return self._size
        return max(self._size, PART_SIZE << min(number * 5 // self._max_parts, _DOUBLINGS))


class ObjectUpload:
    """The `Upload` of every store. Unless `started`, it sends nothing until a part is full."""

    def __init__(
        self,
        client: BucketClient,
        retry: Retry,
        write: Write,
        part_size: PartSizes,
        started: Multipart | None = None,
    ) -> None:
        self.concurrency = client.parts_in_flight
        self.part_size = part_size
        self._client = client
        self._retry = retry
        self._write = write
        self._process = os.getpid()
        self._start_lock = threading.Lock()
        self._start_failure: errors.TffsError | None = None
        self._multipart = started
        self._only_part = b""
        self._may_have_landed = False
        self._source: tuple[Key, FileStatistics] | None = None

    def copy_from(self, path: str, statistics: FileStatistics, span: range) -> bool:
        if not is_strong(statistics.version):  # A condition on it would hold for other bytes too.
            return False
        self._source = source = key_of(path), statistics
        try:
            self._multipart = self._client.start_copy(*source, span, self._write, self._retry)
        except (errors.ConflictError, errors.NotFoundError):
            self._check_source()
        if self._multipart is None:
            self._source = None
        elif self._client.is_lookalike:  # It may have ignored the condition on the source.
            self._check_source()
        return self._multipart is not None

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if last and number == 0 and not self._multipart:
            self._only_part = bytes(data)
            return
        with self._translating():
            self._retry(self._started().write_part, number, offset, data, last)

    def complete(self) -> str | None:
        def put() -> str | None:
            return self._client.put(self._write, memoryview(self._only_part))

        request = self._multipart.complete if self._multipart else put
        self._may_have_landed = True
        with self._translating():
            try:
                return publish(self._client, self._retry, self._write, request)
            except (errors.ConflictError, errors.NotFoundError):
                self._check_source()
                raise
            except _REFUSALS:
                if not (self._source and isinstance(self._multipart, WholeCopy)):
                    raise
                return self._fetch_and_store(*self._source)

    def find_result(self) -> FileStatistics | None:
        """Describes the object that this upload made, unless another has replaced it since."""
        head = Retry(0)(self._client.head, self._write.key)
        return head.statistics if head.write_id == self._write.id else None

    def abort(self) -> None:
        if os.getpid() != self._process:  # The upload is the parent's.
            return
        retry = Retry(min(self._retry.seconds, _TIDYING_SECONDS))
        if self._multipart:
            with contextlib.suppress(errors.NotFoundError):
                retry(self._multipart.abort)
        is_doubtful = self._write.replaces == ABSENT and self._may_have_landed
        if is_doubtful and (version := retry(_landed_version, self._client, self._write)):
            retry(self._client.delete, self._write.key, version)

    def _fetch_and_store(self, key: Key, statistics: FileStatistics) -> str | None:
        """Copies through this process, once a store has refused a `WholeCopy` in `complete`."""
        read = functools.partial(self._client.read, key, statistics.version or "")
        upload = ObjectUpload(self._client, self._retry, self._write, self.part_size)
        with PartWriter(upload, self._write.key.name) as parts:
            try:
                copy_bytes(functools.partial(self._retry.fill, read), statistics.length, parts)
            except (errors.ConflictError, errors.NotFoundError):
                self._check_source()
                raise
        return parts.version

    def _check_source(self) -> None:
        """Raises if the source of a copy has changed, which a refusal alone does not show."""
        if self._source:
            key, statistics = self._source
            with contextlib.suppress(errors.NotFoundError):
                if self._retry(self._client.head, key).statistics.version == statistics.version:
                    return
            raise errors.ReplacedError(f"its source, {key.name}, was replaced or deleted meanwhile")

    def _started(self) -> Multipart:
        with self._start_lock:
            if self._start_failure:  # Else each waiting part would retry until its own deadline.
                raise self._start_failure
            if self._multipart is None:
                try:
                    self._multipart = self._retry(self._client.start_multipart, self._write)
                except errors.TffsError as error:
                    self._start_failure = error
                    raise
            return self._multipart

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except errors.ConflictError:
            self._may_have_landed = False
            raise refusal(self._write) from None
        except errors.MissingBucketError:
            raise
        except errors.NotFoundError as error:
            raise errors.AbortedError(
                "the store dropped the upload, because it expired or another writer changed or "
                f"deleted the file; write it again ({error.cause})"
            ) from None
