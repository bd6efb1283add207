"""The one layer between callers and a plugin's op tables.

It takes URLs, picks a slot or its default, and turns whatever a plugin raises into a tffs error
that names the URL. `tffs.ops` gives each operation's contract.
"""
# mypy: disable-error-code="no-any-return"

import contextlib
import errno
import functools
import posixpath
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from io import RawIOBase
from typing import Any, TypeVar

from tffs import errors, uri
from tffs.ops import Access, Bytes, Capabilities, FileStatistics, OpTable, Plugin, Upload
from tffs.runtime import parallel
from tffs.vfs import cache, disk_cache
from tffs.vfs.files import Handle, RandomAccessFile, WritableFile, view_of_region
from tffs.vfs.parts import PartWriter

FIRST_READ_SIZE = 128 << 10  # Holds the index of some 2,000 tensors.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_ON_OPEN_FILES = ("identify_open_file", "map_open_file", "read_spans", "stat_open_file")


def default_translate_name(_state: object, url: str) -> str:
    """A normalised path with its host. TensorFlow drops that, which makes two buckets one."""
    scheme, host, path = uri.parse(url)
    if scheme:
        path = f"/{host}{path}"
    path = posixpath.normpath(path) if path else ""
    return path[1:] if path.startswith("//") else path


def _method(slot: str, result: Callable[[Any], _Result]) -> Callable[["Dispatcher", str], _Result]:
    """Returns the method for a slot that takes only a path. `result` converts what it returns."""
    return lambda fs, url: result(fs._call(slot, url))


def _nothing(_: object) -> None:
    pass


class Dispatcher:
    """A method for each slot. The defaults are written against it; `Filesystem` joins the two."""

    _defaults: Mapping[str, Callable[..., Any]]

    create_dir = _method("create_dir", _nothing)
    delete_dir = _method("delete_dir", _nothing)
    get_file_size = _method("get_file_size", int)
    is_directory = _method("is_directory", bool)
    is_link = _method("is_link", bool)
    path_exists = _method("path_exists", _nothing)
    pin_name = _method("pin_name", str)
    recursively_create_dir = _method("recursively_create_dir", _nothing)
    sync_dir = _method("sync_dir", _nothing)
    sync_file = _method("sync_file", _nothing)

    def __init__(self, scheme: str, plugin: Plugin, options: Mapping[str, Any]) -> None:
        options = dict(options)
        declared = {f.name: options.pop(f.name) for f in fields(Capabilities) if f.name in options}
        self.scheme = scheme
        self.plugin = plugin
        self.capabilities = replace(plugin.capabilities, **declared)
        self._declared = declared
        self._ops = plugin.filesystem.filled_slots() | plugin.extensions.filled_slots()
        self._translate_name = self._ops.get("translate_name", default_translate_name)
        with naming(f"{scheme}://"):
            settings = cache.Settings.take_from(options, self.capabilities.remote)
            self._disk = disk_cache.DiskTier.take_from(options, scheme, self.capabilities)
            self._state = self._ops["init"](**options)
        self.cache = cache.BlockCache(settings, self.capabilities) if settings.enabled else None
        self._reader_ops = _slots_of(plugin.random_access_file) | {
            slot: functools.partial(self._ops[slot], self._state)
            for slot in _ON_OPEN_FILES
            if self.supports(slot)
        }
        weakref.finalize(self, self._ops["cleanup"], self._state)

    def __repr__(self) -> str:
        return f"<tffs filesystem {self.scheme}://>"

    def supports(self, slot: str) -> bool:
        """Whether the plugin itself fills a filesystem or extension slot."""
        return slot in self._ops

    def capabilities_at(self, url: str) -> Capabilities:
        """What holds for a file that is about to be written. The user's settings come first."""
        learnt = self._call("capabilities_at", url)
        return replace(self.capabilities, **{**learnt, **self._declared})

    def run_requests(
        self, request: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> list[_Result]:
        """Returns `request(item)` for each item, in order. Slow requests run several at once."""
        results: dict[int, _Result] = {}

        def run(number: int, item: _Item) -> None:
            results[number] = request(item)

        threads = self.capabilities.concurrency if self.capabilities.remote else 1
        parallel.run([functools.partial(run, *numbered) for numbered in enumerate(items)], threads)
        return [results[number] for number in range(len(results))]

    def append_cost(self, url: str, size: int, appends: int) -> int | None:
        return self._call("append_cost", url, size, appends)

    def new_random_access_file(self, url: str) -> RandomAccessFile:
        return self._open_for_reading("new_random_access_file", url)

    def open_file(self, url: str, wanted_size: int = FIRST_READ_SIZE) -> RandomAccessFile:
        """As `new_random_access_file`, but a directory may raise `NotFoundError`.

        A store sends the first `wanted_size` bytes at once, unless the disk cache may hold them.
        """
        if not self.supports("open_file") or (self._disk and wanted_size > FIRST_READ_SIZE):
            return self.new_random_access_file(url)
        return self._open_for_reading("open_file", url, wanted_size)

    def identify_open_file(self, file: RandomAccessFile) -> Hashable:
        """Returns None if the back end cannot tell."""
        return file.call("identify_open_file") if self.supports("identify_open_file") else None

    def digest_matches(self, file: RandomAccessFile, other: RandomAccessFile) -> bool:
        """Whether our file's version proves that another, of its size, has the same bytes."""
        op, read = self._ops.get("digest_matches"), functools.partial(other.read, bulk=True)
        return op is not None and bool(op(self._state, file.statistics, read))

    def map_open_file(self, file: RandomAccessFile) -> memoryview:
        return file.call("map_open_file")

    def _open_for_reading(self, slot: str, url: str, *arguments: Any) -> RandomAccessFile:
        handle = Handle(url, self._reader_ops, self._call(slot, url, *arguments), self)
        file = RandomAccessFile(handle, self.stat, self.capabilities)
        version = key = None
        if (self.cache or self._disk) and self.supports("stat_open_file"):
            version = file.statistics.version
            if self.supports("content_key"):
                key = self._call("content_key", url, handle.value)
                version = version if key else None  # The plugin does not rely on this version.
            elif self._disk:
                key = self._disk.default_key(file.statistics)
        if self.cache:
            file.cached_reader = cache.CachedReader(self.cache, self.translate_name(url), version)
        if self._disk and key:
            file.disk_entry = self._disk.entry(url, self.translate_name(url), key, file.size)
        return file

    def new_writable_file(self, url: str) -> WritableFile:
        return self._open_writable("new_writable_file", url)

    def new_appendable_file(self, url: str) -> WritableFile:
        return self._open_writable("new_appendable_file", url)

    def new_read_only_memory_region_from_file(self, url: str) -> memoryview:
        region = self._call("new_read_only_memory_region_from_file", url)
        ops = _slots_of(self.plugin.read_only_memory_region)
        return view_of_region(Handle(url, ops, region, self))

    def new_upload(
        self,
        url: str,
        size: int | None = None,
        exclusive: bool = False,
        access: Access | None = None,
    ) -> PartWriter:
        """The fast way to write a whole file, durably. `size` is an estimate."""
        if access and self.supports("new_upload_with_access"):
            upload = self._call("new_upload_with_access", url, size, exclusive, access)
        else:
            upload = self._call("new_upload", url, size, exclusive)
        return self._part_writer(upload, url)

    def new_upload_if_version(self, url: str, size: int | None, version: str) -> PartWriter:
        return self._part_writer(self._call("new_upload_if_version", url, size, version), url)

    def _part_writer(self, upload: Upload, url: str) -> PartWriter:
        after_commit = [functools.partial(self.forget, url)]
        if self._disk and self.supports("uploaded_content_key"):
            find_key = functools.partial(self._call, "uploaded_content_key", url, upload)
            upload = caching = disk_cache.CachingUpload(upload, self._disk)
            path = self.translate_name(url)
            after_commit.append(functools.partial(caching.publish, url, path, find_key))
        writer = PartWriter(upload, url, self._declared.get("concurrency"))
        writer.after_commit += after_commit
        return writer

    def stat(self, url: str) -> FileStatistics:
        return self._call("stat", url)

    def get_access(self, url: str) -> Access | None:
        """Returns None for a missing file, and where the back end has no such notion."""
        return self._call("get_access", url)

    def read_file(self, url: str) -> bytearray:
        """A small file's content, fresh from storage."""
        with self.new_random_access_file(url) as file:
            return file.read(0, file.size, bulk=True)

    def delete_file(self, url: str) -> None:
        self._call("delete_file", url)
        self.forget(url)

    def delete_if_version(self, url: str, version: str) -> None:
        self._call("delete_if_version", url, version)
        self.forget(url)

    def delete_recursively(self, url: str) -> None:
        try:
            self._call("delete_recursively", url)
        finally:
            self._drop_blocks(url, beneath=True)

    def rename_file(self, source: str, target: str) -> None:
        self._call_on_pair("rename_file", source, target)
        self._drop_blocks(source, beneath=True)

    def copy_file(self, source: str, target: str) -> None:
        self._call_on_pair("copy_file", source, target)

    def link_file(self, source: str, target: str) -> None:
        self._call_on_pair("link_file", source, target)

    def exists(self, url: str) -> bool:
        """False only if the back end says that the path is missing. An outage raises."""
        try:
            self.path_exists(url)
        except errors.NotFoundError:
            return False
        return True

    def find(self, url: str) -> FileStatistics | None:
        """As `stat`, but None if nothing is there. An outage or a missing bucket raises."""
        try:
            return self.stat(url)
        except errors.TffsError as error:
            if self.means_absent(error, uri.split(url)[0]):
                return None
            raise

    def is_file(self, url: str) -> bool:
        statistics = self.find(url)
        return statistics is not None and not statistics.is_directory

    def children(self, directory: str, name_prefix: str = "") -> dict[str, bool]:
        """As `scan_dir`, but empty if there is no such folder or the back end cannot list."""
        try:
            return self.scan_dir(directory or ".", name_prefix)
        except errors.UnimplementedError:
            return {}
        except errors.TffsError as error:
            if self.means_absent(error, directory):
                return {}
            raise

    def means_absent(self, error: errors.TffsError, folder: str) -> bool:
        """Whether a look into `folder` failed for lack of an entry, or because it is no folder.

        `FailedPreconditionError` can mean the latter, but also a busy disk or a bad certificate.
        """
        if isinstance(error, errors.NotFoundError):
            return not isinstance(error, errors.MissingBucketError)
        if getattr(error.__cause__, "errno", None) in (errno.ENOTDIR, errno.ELOOP):
            return True
        while isinstance(error, errors.FailedPreconditionError):
            try:
                return not self.is_directory(folder)
            except errors.TffsError as failure:
                if (parent := uri.split(folder)[0]) == folder:
                    break
                error, folder = failure, parent
        return False

    def paths_exist(self, urls: list[str]) -> list[bool]:
        if not self.supports("paths_exist"):
            return [self.exists(url) for url in urls]
        with naming(f"{self.scheme}://"):
            return list(self._ops["paths_exist"](self._state, [*map(self.translate_name, urls)]))

    def translate_name(self, url: str) -> str:
        try:
            return str(self._translate_name(self._state, url))
        except Exception as error:
            raise errors.translate(error, url)

    def get_children(self, url: str) -> list[str]:
        return list(self._call("get_children", url))

    def scan_dir(self, url: str, name_prefix: str = "") -> dict[str, bool]:
        return self._call("scan_dir", url, name_prefix)

    def stat_entries(self, url: str, recursive: bool = False) -> dict[str, FileStatistics]:
        return self._call("stat_entries", url, recursive)

    def cache_statistics(self) -> cache.Statistics:
        """A snapshot of the block cache's counters; all zero if it is off."""
        return self.cache.statistics() if self.cache else cache.Statistics()

    def forget(self, url: str) -> None:
        """Drops what is cached of a file, in memory and on disk."""
        self._drop_blocks(url)
        if self._disk:
            self._disk.drop(self.translate_name(url))

    def flush_caches(self) -> None:
        if self.cache:
            self.cache.clear()
        if self.supports("flush_caches"):
            with naming(f"{self.scheme}://"):
                self._ops["flush_caches"](self._state)

    def put_if_version(self, url: str, data: Bytes, version: str | None) -> None:
        self._call("put_if_version", url, data, version)
        self.forget(url)

    @contextlib.contextmanager
    def lock_dir(self, url: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with naming(url):
                stack.enter_context(self._call("lock_dir", url))
            yield

    def open_raw(self, url: str, mode: str) -> RawIOBase:
        return self._call("open_raw", url, mode)

    def _open_writable(self, slot: str, url: str) -> WritableFile:
        handle = Handle(url, _slots_of(self.plugin.writable_file), self._call(slot, url), self)
        self._drop_blocks(url)
        return WritableFile(handle, functools.partial(self._drop_blocks, url))

    def _call_on_pair(self, slot: str, source: str, target: str) -> None:
        self._call(slot, source, self.translate_name(target) if self.supports(slot) else target)
        self._drop_blocks(target)

    def _drop_blocks(self, url: str, beneath: bool = False) -> None:
        if self.cache:
            self.cache.drop(self.translate_name(url), beneath)

    def _call(self, slot: str, url: str, *arguments: Any) -> Any:
        op = self._ops.get(slot)
        try:
            if op is not None:
                return op(self._state, self._translate_name(self._state, url), *arguments)
            if slot in self._defaults:
                return self._defaults[slot](self, url, *arguments)
        except Exception as error:
            raise errors.translate(error, url)
        raise errors.UnimplementedError(f"the {self.scheme}:// filesystem has no {slot}", url)


def _slots_of(table: OpTable | None) -> dict[str, Callable[..., Any]]:
    return table.filled_slots() if table else {}


@contextlib.contextmanager
def naming(url: str) -> Iterator[None]:
    """Turns any failure into a tffs error that names the URL."""
    try:
        yield
    except Exception as error:
        raise errors.translate(error, url)
