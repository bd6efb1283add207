"""The op tables that a plugin fills.

Slots are named as in TensorFlow's modular filesystem, and each takes the plugin's own object first:
whatever `init` or the matching `new_*` slot returned. A slot fails by raising a tffs error or an
`OSError`; the caller adds the path. A slot left `None` gets its default from `tffs.vfs.defaults`,
or else raises `UnimplementedError`. Filesystem slots may be called from several threads at once.
Slots are only ever appended.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from io import RawIOBase
from operator import methodcaller
from typing import Any, NamedTuple, Protocol, Self

ABI_VERSION = 0
API_VERSION = 0

Bytes = bytes | bytearray | memoryview
Span = tuple[int, memoryview]
"""An offset in a file, and a buffer to fill from there."""


class FileStatistics(NamedTuple):
    """What `stat` reports of a file or a directory."""

    length: int
    mtime_nsec: int = 0
    is_directory: bool = False
    version: str | None = None
    """Changes whenever the content does. Leave it out unless the back end guarantees that."""


class Access(NamedTuple):
    """Who may use a file, in POSIX's terms."""

    mode: int
    owner: int
    group: int
    """With -1 for owner and group, a new file gets the usual ones."""
    acl: bytes | None = None
    """Linux's encoding of the file's access control list, if it has one."""


def _do_nothing(_: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class OpTable:
    """The base of the tables of slots. `abi` and `api` are the versions that it was written for."""

    abi: int = ABI_VERSION
    api: int = API_VERSION

    @classmethod
    def slot_names(cls) -> list[str]:
        """Returns the names of the table's slots, in order."""
        return [field.name for field in fields(cls) if field.name not in ("abi", "api")]

    @classmethod
    def from_class(cls, source: type, **slots: Any) -> Self:
        """Fills each slot with the method of the same name; `slots` take precedence."""
        found = {name: getattr(source, name) for name in cls.slot_names() if hasattr(source, name)}
        if "cleanup" in cls.slot_names():
            # A writer's `close` publishes, so it cannot stand in for a missing `cleanup`.
            closes = hasattr(source, "close") and not hasattr(source, "append")
            is_file = cls is not FilesystemOps
            found.setdefault(
                "cleanup", methodcaller("close") if closes and is_file else _do_nothing
            )
        return cls(**found | slots)

    def filled_slots(self) -> dict[str, Callable[..., Any]]:
        """Returns the slots that are not None, by name."""
        return {name: op for name in self.slot_names() if (op := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class FilesystemOps(OpTable):
    """Operations on paths. Each path has been through `translate_name`, except a glob pattern."""

    init: Callable[..., Any] | None = None
    """Required. Takes the options of `tffs.configure` by keyword, on the scheme's first use."""
    cleanup: Callable[[Any], None] | None = None
    """Required. Runs once, when the filesystem is no longer in use or at exit."""
    new_random_access_file: Callable[[Any, str], Any] | None = None
    new_writable_file: Callable[[Any, str], Any] | None = None
    """Creates or truncates."""
    new_appendable_file: Callable[[Any, str], Any] | None = None
    new_read_only_memory_region_from_file: Callable[[Any, str], Any] | None = None
    create_dir: Callable[[Any, str], None] | None = None
    recursively_create_dir: Callable[[Any, str], None] | None = None
    delete_file: Callable[[Any, str], None] | None = None
    delete_dir: Callable[[Any, str], None] | None = None
    """Deletes an empty directory."""
    delete_recursively: Callable[[Any, str], None] | None = None
    """Deletes all that it can, then raises the first failure."""
    rename_file: Callable[[Any, str, str], None] | None = None
    """Replaces the target."""
    copy_file: Callable[[Any, str, str], None] | None = None
    """Replaces the target. Where `new_upload` is filled, it too must keep the target whole."""
    path_exists: Callable[[Any, str], None] | None = None
    """Raises `NotFoundError` for a missing path, and only for that: an outage is another error."""
    paths_exist: Callable[[Any, list[str]], list[bool]] | None = None
    stat: Callable[[Any, str], FileStatistics] | None = None
    is_directory: Callable[[Any, str], bool] | None = None
    """False for a file; `NotFoundError` for a missing path."""
    get_file_size: Callable[[Any, str], int] | None = None
    translate_name: Callable[[Any, str], str] | None = None
    """Turns a URL into the path that other slots get. By default `s://a/b` gives `/a/b`."""
    get_children: Callable[[Any, str], list[str]] | None = None
    """Bare names, in any order."""
    get_matching_paths: Callable[[Any, str], list[str]] | None = None
    """Takes and returns whole URLs."""
    flush_caches: Callable[[Any], None] | None = None


@dataclass(frozen=True, kw_only=True)
class RandomAccessFileOps(OpTable):
    """Operations on a file that is open for reading."""

    cleanup: Callable[[Any], None] | None = None
    """Required. Runs once, after the last read has returned."""
    read: Callable[[Any, int, memoryview], int] | None = None
    """Fills the buffer from an offset and returns the count. Thread-safe.

    The count may be short; it is 0 only at or past the end. The buffer is lent for the call.
    """


@dataclass(frozen=True, kw_only=True)
class WritableFileOps(OpTable):
    """One thread at a time uses a writable file."""

    cleanup: Callable[[Any], None] | None = None
    """Required. Runs once, last. Without a `close` before it, it should publish nothing more."""
    append: Callable[[Any, memoryview], None] | None = None
    """Writes all of the buffer, which is lent for the call, or raises."""
    tell: Callable[[Any], int] | None = None
    flush: Callable[[Any], None] | None = None
    """Hands buffered bytes to the back end."""
    sync: Callable[[Any], None] | None = None
    """Makes the bytes survive a power loss, at the latest when `close` returns."""
    close: Callable[[Any], None] | None = None
    """Makes the bytes visible to every reader."""


@dataclass(frozen=True, kw_only=True)
class ReadOnlyMemoryRegionOps(OpTable):
    """All slots are required. `cleanup` runs when the last view of the data is gone."""

    cleanup: Callable[[Any], None] | None = None
    data: Callable[[Any], memoryview] | None = None
    length: Callable[[Any], int] | None = None


class Upload(Protocol):
    """A new file that is written in parts, several at once. It ends in `complete` or `abort`.

    It may have a method `skip_sync`, which is called first for a file that need not be durable.
    """

    concurrency: int
    """How many parts may be in flight. With 1 they arrive in order."""

    def part_size(self, number: int) -> int:
        """The size of a part, counted from 0. Only the last one is shorter."""

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        """Stores one part. `data` is page-aligned, and lent for the call."""

    def complete(self) -> str | None:
        """Makes the file's content durable and visible. Returns its version, if that is at hand."""

    def abort(self) -> None:
        """Removes what this upload stored, and nothing else. May follow a failed `complete`."""


class CopyingUpload(Upload, Protocol):
    """The upload of a back end that declares `copies_in_store`."""

    def copy_from(self, path: str, statistics: FileStatistics, span: range) -> bool:
        """Makes these bytes of another file the whole content, without fetching them.

        It comes first, and only one empty part follows. False means that the store declines, and
        the upload is as it was. This or `complete` raises `ReplacedError` if that version is gone.
        """


@dataclass(frozen=True, kw_only=True)
class ExtensionOps(OpTable):
    """Optional slots beyond TensorFlow's, for speed and safety. They have no C counterpart."""

    stat_open_file: Callable[[Any, Any], FileStatistics] | None = None
    """Describes the object that an open random-access file reads."""
    scan_dir: Callable[[Any, str, str], dict[str, bool]] | None = None
    """Maps each child whose name starts with a prefix to whether it is a directory."""
    new_upload: Callable[[Any, str, int | None, bool], Upload] | None = None
    """Takes the expected size, if known, and whether the file must be new.

    If it must and is not, some step of the upload raises `AlreadyExistsError`. A file that is
    being replaced stays whole until `complete`.
    """
    put_if_version: Callable[[Any, str, Bytes, str | None], None] | None = None
    """Atomically and durably replaces a file that has the given version (`None`: is absent).

    Raises `ConflictError` otherwise.
    """
    lock_dir: Callable[[Any, str], AbstractContextManager[object]] | None = None
    """Excludes other holders of a directory's lock. A holder's death releases it."""
    link_file: Callable[[Any, str, str], None] | None = None
    """Gives a file a second, unused name, durably once the directory is synced.

    Raises `UnimplementedError` where that would copy the data.
    """
    sync_dir: Callable[[Any, str], None] | None = None
    """Makes a directory's entries survive a power loss."""
    sync_file: Callable[[Any, str], None] | None = None
    """Makes a file's content survive a power loss, whoever wrote it."""
    is_link: Callable[[Any, str], bool] | None = None
    """Whether the path itself is a symbolic link. Walks do not enter those."""
    open_raw: Callable[[Any, str, str], RawIOBase] | None = None
    """An unbuffered stream in a mode of `io.FileIO`, for a back end that has its own.

    `tffs.open` and `GFile` then use it in place of the file tables.
    """
    open_file: Callable[[Any, str, int], Any] | None = None
    """As `new_random_access_file`, but a directory may count as missing, if that is cheaper.

    It takes how many of the first bytes are likely to be read, which the same request may bring.
    """
    identify_open_file: Callable[[Any, Any], Hashable] | None = None
    """Returns a value that differs for a file that has replaced this one, on this host."""
    map_open_file: Callable[[Any, Any], memoryview] | None = None
    """Maps an open random-access file, copy-on-write. The view outlives the file."""
    new_upload_if_version: Callable[[Any, str, int | None, str], Upload] | None = None
    """As `new_upload`, but some step raises `ConflictError` unless the file has this version."""
    delete_if_version: Callable[[Any, str, str], None] | None = None
    """Deletes a file that has the given version, and raises `ConflictError` for another."""
    get_access: Callable[[Any, str], Access | None] | None = None
    """Says who may use a regular file; None for anything else, or for a missing path."""
    new_upload_with_access: Callable[[Any, str, int | None, bool, Access], Upload] | None = None
    """As `new_upload`, for a file that is at no moment open to more people than `Access` says."""
    capabilities_at: Callable[[Any, str], Mapping[str, Any]] | None = None
    """Returns the fields of `Capabilities` that differ for a file that is about to be written.

    It is for a scheme whose mounts or servers differ. It may probe, and should cache the answer.
    """
    pin_name: Callable[[Any, str], str] | None = None
    """Returns a URL that always names what the path names now, such as a branch's commit."""
    append_cost: Callable[[Any, str, int, int], int | None] | None = None
    """Estimates the bytes that an append moves besides the new ones, without a request.

    It takes the file's size, and how often the file has been appended to. None means that the old
    content would be fetched and stored again.
    """
    content_key: Callable[[Any, str, Any], str | None] | None = None
    """Takes a path and its open file. Returns text that no other content of that path ever has.

    The disk cache keeps the file under it, so it covers the endpoint as well as the version. None
    keeps the file out, and ends its blocks in the block cache when it is closed. By default it is
    made of the scheme's options and the file's version.
    """
    uploaded_content_key: Callable[[Any, str, Any], str | None] | None = None
    """Returns the `content_key` of what a completed `Upload` wrote, or None if that is in doubt."""
    stat_entries: Callable[[Any, str, bool], dict[str, FileStatistics]] | None = None
    """Describes a directory's children or, if the flag is set, all beneath it, by relative path.

    Parents come first, and links are not entered. A link that leads nowhere is an empty file.
    """
    digest_matches: Callable[[Any, FileStatistics, Callable[[int, int], Bytes]], bool] | None = None
    """Whether a file's version is a digest of the content that the function reads, by ranges.

    It makes no request. False only means that the two have to be compared.
    """
    file_to_replace: Callable[[Any, str], str | None] | None = None
    """Leaves replacing a file to tffs, which uploads a new one and renames it to the result.

    That is the path itself, or the file that a link leads to. Only with None, as for a device, does
    `new_upload` get a file that need not be new.
    """
    read_spans: Callable[[Any, Any, Sequence[Span]], int] | None = None
    """Fills buffers from an open random-access file, and gives up the GIL only once for them all.

    It returns the bytes read in all. If they are too few, `read` is asked for each span instead.
    It is used only while that slot is the file's own method, so that no wrapper is bypassed.
    """


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Facts about a back end that tffs never guesses. `tffs.configure` can override each."""

    atomic_rename: bool = False
    """`rename_file` replaces its target in one step and moves no data."""
    atomic_write: bool = False
    """A written file appears, or replaces the old one, whole when it is closed."""
    implicit_directories: bool = False
    """A file can be created without creating its parents."""
    remote: bool = False
    """Requests are slow, so small reads go through the block cache."""
    request_size: int = 1 << 20
    """The best size for one read of a bulk transfer."""
    merge_gap: int = 16 << 10
    """Reading this many unwanted bytes costs less than another request."""
    concurrency: int = 8
    """How many reads to keep in flight. If the user sets it, it limits an upload's parts too."""
    max_file_size: int | None = None
    """A checkpoint starts another shard rather than exceed this."""
    exclusive_commits: bool = True
    """`lock_dir` or `put_if_version`, where one is filled, really keeps other writers out."""
    copies_in_store: bool = False
    """Uploads are `CopyingUpload`s, which can take a whole file."""
    copies_ranges_above: int | None = None
    """They can also take a part of a file, if the file is larger than this."""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """Everything that serves one scheme."""

    filesystem: FilesystemOps
    random_access_file: RandomAccessFileOps | None = None
    writable_file: WritableFileOps | None = None
    read_only_memory_region: ReadOnlyMemoryRegionOps | None = None
    extensions: ExtensionOps = ExtensionOps()
    capabilities: Capabilities = Capabilities()

    @classmethod
    def from_classes(
        cls,
        filesystem: type,
        random_access_file: type | None = None,
        writable_file: type | None = None,
        read_only_memory_region: type | None = None,
        **capabilities: Any,
    ) -> Self:
        """Builds the tables from classes whose methods are named as the slots.

        The filesystem class is its own `init`, and its methods fill the extension slots too.
        """
        reader, writer, region = random_access_file, writable_file, read_only_memory_region
        return cls(
            filesystem=FilesystemOps.from_class(filesystem, init=filesystem),
            random_access_file=RandomAccessFileOps.from_class(reader) if reader else None,
            writable_file=WritableFileOps.from_class(writer) if writer else None,
            read_only_memory_region=ReadOnlyMemoryRegionOps.from_class(region) if region else None,
            extensions=ExtensionOps.from_class(filesystem),
            capabilities=Capabilities(**capabilities),
        )
