"""What an object store's client provides. `filesystem` builds a filesystem on it.

A method makes one attempt, and raises `UnavailableError` if another may succeed. A failed
precondition is a `ConflictError`. Only the service's own reply, never a gateway's, gives
`NotFoundError` or an empty listing. Clients are shared between threads, never between processes.
"""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

from tffs import errors
from tffs.ops import FileStatistics
from tffs.plugins._net.retry import Retry

ABSENT = "<absent>"
"""The version of an object that does not exist."""

WRITE_ID = "tffswrite"
"""The metadata key that holds `Write.id`."""


class Key(NamedTuple):
    bucket: str
    name: str


def key_of(path: str) -> Key:
    bucket, _, name = path.partition("/")
    return Key(bucket, name)


class Head(NamedTuple):
    statistics: FileStatistics
    write_id: str | None = None
    first_bytes: bytes = b""
    """The start of that version's content, if the reply brought any."""


class Page(NamedTuple):
    names: list[str]
    """Whole object names. That of a directory, or of its marker, ends in a slash."""
    next_token: str | None
    objects: Mapping[str, FileStatistics] = MappingProxyType({})
    """By name. A directory needs no entry."""


@dataclass(frozen=True)
class Write:
    """One write of an object, however many times it is sent."""

    key: Key
    replaces: str | None = None
    """The version that the object must have, or `ABSENT`, or `None` for no condition."""
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    """Stored with the object, so that a writer whose reply was lost can tell if it won."""


class Multipart(Protocol):
    """Each call may be repeated."""

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None: ...

    def complete(self) -> str | None:
        """Returns the object's version, if that is at hand."""

    def abort(self) -> None: ...


class WholeCopy(NamedTuple):
    """The `Multipart` of a store that copies and publishes an object in one step."""

    complete: Callable[[], str | None]

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        assert not data

    def abort(self) -> None:
        """Nothing is stored before `complete`."""


class BucketClient(Protocol):
    option_names: ClassVar[Collection[str]]
    max_parts: ClassVar[int]
    parts_in_flight: ClassVar[int]
    has_folder_objects: ClassVar[bool]
    """Whether `head` can find a directory under its own name, without the slash."""
    has_real_folders: ClassVar[bool] = False
    """Whether an empty directory may exist that only a delimited listing shows."""
    open_finds_missing_bucket: ClassVar[bool] = False
    """Whether `open` can tell a missing bucket from a missing object."""
    copies_ranges_above: ClassVar[int | None] = None
    """As the capability of this name, for `start_copy`."""
    is_lookalike: bool = False
    """Whether the server may be another maker's, whose behaviour has to be probed."""

    def __init__(self, options: dict[str, Any], timeout: float) -> None: ...

    def endpoint(self, bucket: str) -> str:
        """Returns text that tells this bucket from one of the same name elsewhere."""

    def head(self, key: Key) -> Head: ...

    def open(self, key: Key, size: int) -> Head:
        """As `head`, with the object's first `size` bytes if the same request can bring them."""
        return self.head(key)

    def read(self, key: Key, version: str, offset: int, buffer: memoryview) -> None:
        """Fills a buffer, which is not empty and lies within that version of the object."""

    def list_page(self, prefix: Key, delimited: bool, limit: int, token: str | None) -> Page: ...

    def put(self, write: Write, data: memoryview) -> str | None:
        """Returns the object's version, if that is at hand."""

    def start_multipart(self, write: Write) -> Multipart: ...

    def append_cost(self, size: int, appends: int) -> int | None:
        """As the slot of this name. With None, `start_append` is not called."""

    def start_append(self, write: Write, old: FileStatistics, retry: Retry) -> Multipart | None:
        """Starts an upload that begins with the object's content, copied within the store.

        Returns None if the store cannot do that, and raises `ConflictError` if `old` is gone.
        """

    def start_copy(
        self, source: Key, statistics: FileStatistics, span: range, write: Write, retry: Retry
    ) -> Multipart | None:
        """Starts an upload of just these bytes of an object, or returns None if the store cannot.

        This or `complete` raises `ConflictError` or `NotFoundError` if that version is gone.
        """

    def delete(self, key: Key, version: str | None = None) -> None:
        """Deletes an object. Given a version, raises `ConflictError` if the object has another."""

    def copy(self, source: Key, statistics: FileStatistics, target: Key, retry: Retry) -> None:
        """Copies one version within the store, retrying each step, and waits for the end.

        Raises `ConflictError` if that version is gone, and that or `UnimplementedError` if the
        store cannot copy it safely.
        """


def with_fsspec_config(options: dict[str, Any], *protocols: str) -> dict[str, Any]:
    """Adds the defaults from fsspec's files and `FSSPEC_*` variables."""
    if not (
        "fsspec" in sys.modules
        or any(name.startswith("FSSPEC_") for name in os.environ)
        or os.path.isdir(os.path.expanduser("~/.config/fsspec"))
    ):
        return options  # There are none, and the import takes 60 ms.
    from fsspec.config import conf

    defaults = {name: value for key in protocols for name, value in conf.get(key, {}).items()}
    return defaults | options


def missing_extra(package: str, extra: str) -> errors.UnimplementedError:
    return errors.UnimplementedError(
        f"this scheme needs {package}; run `pip install {package}`, "
        f"or install tffs with its [{extra}] extra"
    )
