"""The filesystem of every object store, on that store's client.

A directory exists while any object's name starts with it; an empty one is a marker, `name/`. A name
that is both an object and a directory counts as a file. Buckets are never created or deleted.
No listing or metadata is cached, so no answer is stale.
"""

import contextlib
import functools
import inspect
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from tffs import errors, uri
from tffs.ops import Bytes, FileStatistics, Plugin
from tffs.plugins._buckets import digests, probes, uploads
from tffs.plugins._buckets.client import ABSENT, BucketClient, Head, Key, Write
from tffs.plugins._buckets.client import key_of as _key
from tffs.plugins._buckets.objects import DIRECTORY, Objects
from tffs.plugins._buckets.probes import Conditions
from tffs.plugins._net.remote import CONCURRENCY, REMOTE, PinnedReader, per_process
from tffs.plugins._net.retry import RETRY_SECONDS, TIMEOUT_SECONDS, Retry
from tffs.runtime import parallel
from tffs.vfs import transfer
from tffs.vfs.parts import PartWriter

_OPTIONS = ("conditional_writes", "part_size", "retry_seconds", "timeout")
_MAX_SHARD_SIZE = 128 << 30  # Fits 10,000 parts that are small enough to send several at once.


def _beneath(path: str, name_prefix: str = "") -> Key:
    bucket, name = _key(path)
    return Key(bucket, f"{name}/{name_prefix}" if name else name_prefix)


def _file_key(path: str) -> Key:
    key = _key(path)
    if not key.name:
        raise errors.FailedPreconditionError("it is a bucket, not a file")
    return key


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Swallows the error for a missing object, but not that for a missing bucket."""
    try:
        yield
    except errors.MissingBucketError:
        raise
    except errors.NotFoundError:
        pass


class _Writer:
    """Streams parts as they fill. Only `close` publishes."""

    def __init__(self, parts: PartWriter, start: int = 0) -> None:
        self._parts = parts
        self._start = start

    def append(self, data: memoryview) -> None:
        self._parts.write(data)

    def tell(self) -> int:
        return self._start + self._parts.tell()

    def close(self) -> None:
        self._parts.commit()

    def cleanup(self) -> None:
        self._parts.abort()


class ObjectFilesystem:
    """A subclass names the client. Paths are `bucket/name`."""

    scheme: ClassVar[str]
    client_class: ClassVar[type[BucketClient]]
    __signature__: ClassVar[inspect.Signature]  # `tffs.configure` checks option names by it.

    def __init__(self, **options: Any) -> None:
        retry = Retry(float(options.pop("retry_seconds", RETRY_SECONDS)))
        timeout = float(options.pop("timeout", TIMEOUT_SECONDS))
        conditional_writes = options.pop("conditional_writes", None)
        self._conditional_writes = None if conditional_writes is None else bool(conditional_writes)
        self._part_size = options.pop("part_size", None)
        if self._part_size is not None and not (
            isinstance(self._part_size, int) and self._part_size in uploads.PART_SIZES
        ):
            raise errors.InvalidArgumentError(
                "part_size is in bytes: whole MiB, 5 to 4,000 of them"
            )
        connect = per_process(functools.partial(self.client_class, options, timeout))
        self._objects = Objects(connect, retry)
        self._probed_conditions: dict[str, Conditions] = {}  # By bucket, as is the next.
        self._keeps_markers: dict[str, bool] = {}

    @classmethod
    def plugin(cls) -> Plugin:
        names = sorted([*_OPTIONS, *cls.client_class.option_names])
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        cls.__signature__ = inspect.Signature([keyword(name, default=None) for name in names])
        return Plugin.from_classes(
            cls,
            PinnedReader,
            _Writer,
            atomic_write=True,
            implicit_directories=True,
            max_file_size=_MAX_SHARD_SIZE,
            copies_in_store=True,
            copies_ranges_above=cls.client_class.copies_ranges_above,
            **REMOTE,
        )

    def translate_name(self, url: str) -> str:
        """Tidies `.`, `..` and doubled slashes, but never leaves the bucket."""
        _, bucket, path = uri.parse(url)
        if not bucket:
            raise errors.InvalidArgumentError("the URL names no bucket")
        if ":" in bucket and not bucket.startswith("arn:"):  # The error must not show this URL.
            raise errors.InvalidArgumentError(
                "a URL cannot hold keys or a port; give those to tffs.configure",
                f"{self.scheme}://",
            )
        return bucket + posixpath.normpath("/" + path.lstrip("/")).rstrip("/")

    def capabilities_at(self, path: str) -> dict[str, bool]:
        return {"exclusive_commits": self._conditions(path) is Conditions.ENFORCED}

    def stat(self, path: str) -> FileStatistics:
        key = _key(path)
        if not key.name:
            next(self._objects.list(key, delimited=True, page_size=1), None)  # Finds the bucket.
            return DIRECTORY
        if head := self._head_or_none(key):
            return head.statistics
        if self._has_children(path):
            return DIRECTORY
        raise errors.NotFoundError("no such file or directory")

    def new_random_access_file(self, path: str) -> PinnedReader:
        return self._objects.reader(_key(path), Head(self._stat_file(path)))

    def open_file(self, path: str, size: int) -> PinnedReader:
        key = _key(path)
        with _unless_missing():
            if key.name and not (head := self._objects.open(key, size)).statistics.is_directory:
                return self._objects.reader(key, head)
        if not self.client_class.open_finds_missing_bucket:
            self._has_children(path)  # A listing does.
        raise errors.NotFoundError("no such file")

    def stat_open_file(self, file: PinnedReader) -> FileStatistics:
        return file.statistics

    def digest_matches(self, found: FileStatistics, read: Callable[[int, int], Bytes]) -> bool:
        part_size = self._sizes(found.length)(0)
        return digests.is_etag_of(found.version or "", found.length, read, part_size)

    def content_key(self, path: str, file: PinnedReader) -> str | None:
        return self._objects.content_key(_key(path), file.statistics)

    def uploaded_content_key(self, path: str, upload: uploads.ObjectUpload) -> str | None:
        statistics = upload.find_result()
        return statistics and self._objects.content_key(_key(path), statistics)

    def new_writable_file(self, path: str) -> _Writer:
        self._refuse_directory(path)
        return _Writer(self._parts(path, None, None))

    def new_appendable_file(self, path: str) -> _Writer:
        """Writes the object anew, and publishes it only if nobody else changed it meanwhile."""
        old = self._stat_or_none(path)
        if old is None:
            return _Writer(self._parts(path, None, ABSENT))
        if old.is_directory:
            raise errors.FailedPreconditionError("it is a directory")
        objects, write = self._objects, self._write(path, old.version)
        if self.append_cost(path, old.length, 0) is not None and (
            begun := objects.client.start_append(write, old, objects.retry)
        ):
            upload = uploads.ObjectUpload(
                objects.client, objects.retry, write, self._sizes(None), begun
            )
            return _Writer(PartWriter(upload, f"{self.scheme}://{path}"), old.length)
        parts = self._parts(path, old.length, old.version)
        try:
            transfer.copy_bytes(objects.reader(write.key, Head(old)).read, old.length, parts)
        except BaseException:
            parts.abort()
            raise
        return _Writer(parts)

    def append_cost(self, path: str, size: int, appends: int) -> int | None:
        # A store that needs equal parts cannot follow a copied part with others.
        return None if self._part_size else self._objects.client.append_cost(size, appends)

    def new_upload(self, path: str, size: int | None, exclusive: bool) -> uploads.ObjectUpload:
        return self._upload(path, size, ABSENT if exclusive else None)

    def new_upload_if_version(
        self, path: str, size: int | None, version: str
    ) -> uploads.ObjectUpload:
        return self._upload(path, size, version)

    def put_if_version(self, path: str, data: Bytes, version: str | None) -> None:
        objects, wanted = self._objects, Write(_file_key(path), version or ABSENT)
        write = self._write(path, wanted.replaces)
        # MinIO enforces conditions, except that it takes an If-Match for a missing object.
        is_lax = version and objects.client.is_lookalike
        must_look = is_lax or self._conditions(path) is not Conditions.ENFORCED
        if must_look and objects.version(write.key) != wanted.replaces:
            raise uploads.conflict(wanted)
        put = functools.partial(objects.client.put, write, memoryview(data).cast("B"))
        try:
            uploads.publish(objects.client, objects.retry, write, put)
        except errors.MissingBucketError:
            raise
        except (errors.ConflictError, errors.NotFoundError):
            raise uploads.conflict(wanted) from None

    def scan_dir(self, path: str, name_prefix: str) -> dict[str, bool]:
        """With a prefix that nothing has, it does not ask whether the directory exists."""
        start = len(_beneath(path).name)
        listed = self._objects.list(_beneath(path, name_prefix), delimited=True)
        names = [name[start:] for name, _ in listed]
        if not (names or name_prefix) and _key(path).name and not self.stat(path).is_directory:
            raise errors.FailedPreconditionError("not a directory")
        children = {name[:-1]: True for name in names if name.endswith("/")}
        children |= {name: False for name in names if not name.endswith("/")}
        for unaddressable in ("", ".", ".."):
            children.pop(unaddressable, None)
        return children

    def stat_entries(self, path: str, recursive: bool) -> dict[str, FileStatistics]:
        entries = self._objects.entries(_beneath(path), recursive)
        if not entries and _key(path).name and not self.stat(path).is_directory:
            raise errors.FailedPreconditionError("not a directory")
        return entries

    def get_children(self, path: str) -> list[str]:
        return list(self.scan_dir(path, ""))

    def create_dir(self, path: str) -> None:
        if self._stat_or_none(path):
            raise errors.AlreadyExistsError("it exists")
        self._mark_directory(path)

    def recursively_create_dir(self, path: str) -> None:
        statistics = self._stat_or_none(path)
        if statistics is None:
            self._mark_directory(path)
        elif not statistics.is_directory:
            raise errors.FailedPreconditionError("it is a file, not a directory")

    def delete_file(self, path: str) -> None:
        """Spares an object that is written meanwhile, as if the deletion had come first."""
        with contextlib.suppress(errors.ConflictError):
            self._delete(_key(path), self._stat_file(path).version)

    def delete_if_version(self, path: str, version: str) -> None:
        key = _file_key(path)
        if self._objects.head(key).statistics.version != version:  # MinIO ignores the condition.
            raise uploads.conflict(Write(key, version))
        self._delete(key, version)

    def delete_dir(self, path: str) -> None:
        marker = self._marker_to_delete(path)
        if not self.stat(path).is_directory:
            raise errors.FailedPreconditionError("not a directory")
        # SeaweedFS goes on listing a folder whose files are gone, though it holds no object.
        is_lookalike = self._objects.client.is_lookalike
        listed = self._objects.list(marker, delimited=not is_lookalike, page_size=2)
        if any(name != marker.name for name, _ in listed):
            raise errors.FailedPreconditionError("the directory is not empty")
        folders = self._objects.walk(marker)[1] if is_lookalike else {marker.name}
        for name in sorted(folders, reverse=True):
            self._delete(Key(marker.bucket, name), None)

    def delete_recursively(self, path: str) -> None:
        marker, statistics = self._marker_to_delete(path), self.stat(path)
        if not statistics.is_directory:
            self._delete(_key(path), statistics.version)
            return
        failures: list[errors.TffsError] = []

        def delete(name: str, version: str | None = None) -> None:
            try:
                self._delete(Key(marker.bucket, name), version)
            except (errors.UnavailableError, errors.UnauthenticatedError):
                raise
            except errors.TffsError as error:
                failures.append(type(error)(f"cannot delete {name!r}: {error.cause}"))

        files, folders = self._objects.walk(marker)
        parallel.run([functools.partial(delete, *file) for file in files.items()], CONCURRENCY)
        for name in sorted(folders, reverse=True):
            delete(name)
        if failures:
            raise failures[0]

    def copy_file(self, source: str, target: str) -> None:
        file, objects = self.new_random_access_file(source), self._objects
        if source == target:
            return
        self._refuse_directory(target)
        with contextlib.suppress(errors.ConflictError, errors.UnimplementedError):
            return objects.client.copy(_key(source), file.statistics, _key(target), objects.retry)
        # The store declined. If that is because the source changed, reading it raises.
        with self._parts(target, file.statistics.length, None) as parts:
            transfer.copy_bytes(file.read, file.statistics.length, parts)

    def _stat_file(self, path: str) -> FileStatistics:
        statistics = self.stat(path)
        if statistics.is_directory:
            raise errors.FailedPreconditionError("it is a directory")
        return statistics

    def _stat_or_none(self, path: str) -> FileStatistics | None:
        with _unless_missing():
            return self.stat(path)
        return None

    def _head_or_none(self, key: Key) -> Head | None:
        with _unless_missing():
            return self._objects.head(key)
        return None

    def _has_children(self, path: str) -> bool:
        """Also False without the right to list."""
        try:
            return any(self._objects.list(_beneath(path), delimited=True, page_size=1))
        except errors.PermissionDeniedError:
            return False

    def _refuse_directory(self, path: str) -> None:
        """An object with a directory's name would hide all that is in it."""
        key = _file_key(path)
        if self._has_children(path) or self._is_folder_object(key):
            raise errors.FailedPreconditionError("it is a directory")

    def _is_folder_object(self, key: Key) -> bool:
        if self.client_class.has_folder_objects:
            with contextlib.suppress(errors.NotFoundError, errors.PermissionDeniedError):
                return self._objects.head(key).statistics.is_directory
        return False

    def _mark_directory(self, path: str) -> None:
        objects, marker = self._objects, _beneath(path)
        if objects.client.is_lookalike and marker.bucket not in self._keeps_markers:
            self._keeps_markers[marker.bucket] = probes.keeps_markers(objects, marker)
        if self._keeps_markers.get(marker.bucket, True):
            with contextlib.suppress(errors.ConflictError):  # Another process made it meanwhile.
                objects.retry(objects.client.put, Write(marker), memoryview(b""))

    def _marker_to_delete(self, path: str) -> Key:
        if not _key(path).name:
            raise errors.FailedPreconditionError("tffs does not delete a whole bucket")
        return _beneath(path)

    def _delete(self, key: Key, version: str | None) -> None:
        self._objects.delete(key, None if self._conditional_writes is False else version)

    def _conditions(self, path: str) -> Conditions:
        """Probes a look-alike once for each bucket, unless the options say what it does."""
        if self._conditional_writes is not None or not self._objects.client.is_lookalike:
            return Conditions.REFUSED if self._conditional_writes is False else Conditions.ENFORCED
        folder = _beneath(path.rpartition("/")[0] or path)
        if folder.bucket not in self._probed_conditions:
            self._probed_conditions[folder.bucket] = probes.probe_conditions(self._objects, folder)
        return self._probed_conditions[folder.bucket]

    def _write(self, path: str, replaces: str | None) -> Write:
        """Leaves out a condition that the store would refuse."""
        key = _file_key(path)
        is_sent = replaces and self._conditions(path) is not Conditions.REFUSED
        return Write(key, replaces if is_sent else None)

    def _sizes(self, expected: int | None) -> uploads.PartSizes:
        return uploads.PartSizes(expected, self.client_class.max_parts, self._part_size)

    def _upload(self, path: str, size: int | None, replaces: str | None) -> uploads.ObjectUpload:
        objects, sizes = self._objects, self._sizes(size)
        write = self._write(path, replaces)
        must_look = replaces and self._conditions(path) is not Conditions.ENFORCED
        if must_look and objects.version(write.key) != replaces:
            raise uploads.refusal(Write(write.key, replaces))
        return uploads.ObjectUpload(objects.client, objects.retry, write, sizes)

    def _parts(self, path: str, size: int | None, replaces: str | None) -> PartWriter:
        return PartWriter(self._upload(path, size, replaces), f"{self.scheme}://{path}")
