"""A C plugin's structs as op tables. cffi releases the GIL around every call into the plugin."""

import os
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

from tffs import errors, ops, uri
from tffs.native._host import ffi, lib
from tffs.native.options import encode_options
from tffs.vfs.dispatch import default_translate_name

Free = Callable[[Any], None]

_STATUS = ffi.typeof("TF_Status *")


def take_plugin(c_ops: Any, free: Free) -> ops.Plugin:
    """Copies the tables of a `TF_FilesystemPluginOps`, and frees the originals."""
    structs = {name: _take_struct(c_ops, name, free) for name in _TABLES}
    tables: dict[str, Any] = {}
    for name, (kind, methods) in _TABLES.items():
        filled = [slot for slot in kind.slot_names() if getattr(structs[name], slot)]
        slots: dict[str, Any] = {slot: getattr(methods, slot, None) for slot in filled}
        if name == "filesystem":
            slots["translate_name"] = _Filesystem.translate_name
            slots["init"] = partial(_Filesystem, structs, free) if "init" in filled else None
        elif not getattr(c_ops, f"{name}_ops"):
            continue
        abi, api = getattr(c_ops, f"{name}_ops_abi"), getattr(c_ops, f"{name}_ops_api")
        tables[name] = kind(abi=abi, api=api, **slots)
    return ops.Plugin(**tables)


def _take_struct(c_ops: Any, name: str, free: Free) -> Any:
    """Copies the slots that both the plugin and tffs know. Any other slot is NULL."""
    original = getattr(c_ops, f"{name}_ops")
    struct = ffi.new(ffi.typeof(original))
    if original:
        size = min(getattr(c_ops, f"{name}_ops_size"), ffi.sizeof(struct[0]))
        ffi.memmove(struct, original, size - size % ffi.sizeof("void *"))
    free(original)
    return struct


def _take_error(status: Any) -> errors.TffsError:
    message = os.fsdecode(ffi.string(lib.Tf_Message(status))) or "the plugin gave no reason"
    error = errors.from_code(status.code, message)
    lib.Tf_SetStatus(status, lib.TF_OK, ffi.NULL)
    return error


def _call(function: Any, *arguments: Any) -> Any:
    """Calls a slot whose last parameter is a status."""
    status = ffi.new(_STATUS)
    result = function(*arguments, status)
    del arguments  # A traceback must not delay a cleanup.
    if status.code:
        raise _take_error(status)
    return result


def _encode(path: str) -> bytes:
    if "\0" in path:  # C would see a shorter path, which names another file.
        raise errors.InvalidArgumentError("the path has a null character")
    return os.fsencode(path)


class _Object:
    """A wrapper struct that the plugin has filled.

    The plugin's cleanup runs when the last reference to the wrapper goes, and every call holds one.
    So at exit, neither a daemon thread nor a late `atexit` hook can use freed memory.
    """

    def __init__(self, table: Any, wrapper: Any, parent: object = None) -> None:
        """`parent` is kept alive until the cleanup has run."""
        self._table = table
        self._live = ffi.gc(wrapper, lambda wrapper, _=parent: table.cleanup(wrapper))

    @property
    def _wrapper(self) -> Any:
        wrapper = self._live
        if wrapper is None:
            raise errors.CancelledError("the plugin has been cleaned up, as Python is exiting")
        return wrapper

    def cleanup(self) -> None:
        self._live = None


class _Reader(_Object):
    def read(self, offset: int, buffer: memoryview) -> int:
        status = ffi.new(_STATUS)
        target = ffi.from_buffer(buffer, require_writable=True)
        count: int = self._table.read(self._wrapper, offset, len(target), target, status)
        if status.code == lib.TF_OUT_OF_RANGE and count >= 0:
            lib.Tf_SetStatus(status, lib.TF_OK, ffi.NULL)
        elif status.code:
            raise _take_error(status)
        return count


class _Writer(_Object):
    def append(self, data: memoryview) -> None:
        _call(self._table.append, self._wrapper, ffi.from_buffer(data), data.nbytes)

    def _run(self, slot: str) -> Any:
        return _call(getattr(self._table, slot), self._wrapper)

    tell = partialmethod(_run, "tell")
    flush = partialmethod(_run, "flush")
    sync = partialmethod(_run, "sync")
    close = partialmethod(_run, "close")


class _Region:
    """A memory region. It is not cleaned up at exit, when arrays may still refer to it."""

    def __init__(self, table: Any, wrapper: Any) -> None:
        self._table = table
        self._wrapper = wrapper

    def cleanup(self) -> None:
        self._table.cleanup(self._wrapper)

    def data(self) -> memoryview:
        address, length = self._table.data(self._wrapper), self.length()
        if length and not address:
            raise errors.InternalError("the plugin's memory region has no address")
        return memoryview(ffi.buffer(address, length))

    def length(self) -> int:
        return int(self._table.length(self._wrapper))


class _Filesystem(_Object):
    def __init__(self, tables: dict[str, Any], free: Free, /, **options: Any) -> None:
        table, wrapper = tables["filesystem"], ffi.new("TF_Filesystem *")
        if options and not table.set_filesystem_configuration:
            raise errors.InvalidArgumentError(f"the plugin takes no options: {', '.join(options)}")
        self._tables = tables
        self._free = free
        with encode_options(options) as c_options:
            _call(table.init, wrapper)
            super().__init__(table, wrapper)
            if options:
                _call(table.set_filesystem_configuration, wrapper, c_options, len(options))

    def _on_path(self, slot: str, path: str, *arguments: Any) -> Any:
        return _call(getattr(self._table, slot), self._wrapper, _encode(path), *arguments)

    def _on_pair(self, slot: str, source: str, target: str) -> None:
        if source != target:  # Otherwise a plugin may truncate or delete the only copy.
            self._on_path(slot, source, _encode(target))
        elif self._table.stat:
            self.stat(source)

    def _open(self, slot: str, path: str, wrapper_type: str) -> Any:
        wrapper = ffi.new(f"{wrapper_type} *")
        self._on_path(slot, path, wrapper)
        return wrapper

    def _open_writer(self, slot: str, path: str) -> _Writer:
        wrapper = self._open(slot, path, "TF_WritableFile")
        return _Writer(self._tables["writable_file"], wrapper, self._live)

    def _take_string(self, pointer: Any) -> str:
        if not pointer:
            raise errors.InternalError("the plugin returned NULL for a name")
        text = os.fsdecode(ffi.string(pointer))
        self._free(pointer)
        return text

    def _list(self, slot: str, path: str) -> list[str]:
        entries, status = ffi.new("char ***"), ffi.new(_STATUS)
        count = getattr(self._table, slot)(self._wrapper, _encode(path), entries, status)
        names = None
        if count == 0 or (count > 0 and entries[0]):  # We must free these even after a failure.
            names = [self._take_string(entries[0][n]) for n in range(count)]
            self._free(entries[0])
        if status.code:
            raise _take_error(status)
        if names is None:
            raise errors.InternalError(f"the plugin's {slot} gave neither a listing nor an error")
        return names

    new_writable_file = partialmethod(_open_writer, "new_writable_file")
    new_appendable_file = partialmethod(_open_writer, "new_appendable_file")
    create_dir = partialmethod(_on_path, "create_dir")
    recursively_create_dir = partialmethod(_on_path, "recursively_create_dir")
    delete_file = partialmethod(_on_path, "delete_file")
    delete_dir = partialmethod(_on_path, "delete_dir")
    path_exists = partialmethod(_on_path, "path_exists")
    get_file_size = partialmethod(_on_path, "get_file_size")
    rename_file = partialmethod(_on_pair, "rename_file")
    copy_file = partialmethod(_on_pair, "copy_file")
    get_matching_paths = partialmethod(_list, "get_matching_paths")

    def new_random_access_file(self, path: str) -> _Reader:
        wrapper = self._open("new_random_access_file", path, "TF_RandomAccessFile")
        return _Reader(self._tables["random_access_file"], wrapper, self._live)

    def new_read_only_memory_region_from_file(self, path: str) -> _Region:
        slot = "new_read_only_memory_region_from_file"
        wrapper = self._open(slot, path, "TF_ReadOnlyMemoryRegion")
        return _Region(self._tables["read_only_memory_region"], wrapper)

    def delete_recursively(self, path: str) -> None:
        left = ffi.new("uint64_t[2]")
        self._on_path("delete_recursively", path, left, left + 1)
        if left[0] or left[1]:
            raise errors.UnknownError(f"could not delete {left[0]} files and {left[1]} directories")

    def paths_exist(self, paths: list[str]) -> list[bool]:
        c_paths = [ffi.new("char[]", _encode(path)) for path in paths]
        statuses = [ffi.new(_STATUS) for _ in paths]
        all_exist = self._table.paths_exist(self._wrapper, c_paths, len(paths), statuses)
        found = [not status.code for status in statuses]
        for error in [_take_error(status) for status in statuses if status.code]:
            if not isinstance(error, errors.NotFoundError):
                raise error
        if all_exist != all(found):
            raise errors.InternalError("the plugin's paths_exist contradicts its own statuses")
        return found

    def stat(self, path: str) -> ops.FileStatistics:
        found = ffi.new("TF_FileStatistics *")
        self._on_path("stat", path, found)
        return ops.FileStatistics(found.length, found.mtime_nsec, found.is_directory)

    def is_directory(self, path: str) -> bool:
        try:
            return bool(self._on_path("is_directory", path))
        except errors.FailedPreconditionError:  # It is a file, or else lies beneath one.
            if self._table.path_exists:
                self.path_exists(path)
            return False

    def translate_name(self, url: str) -> str:
        if self._table.translate_name:
            return self._take_string(self._table.translate_name(self._wrapper, _encode(url)))
        # C plugins expect TensorFlow's default, which drops the host.
        return default_translate_name(None, uri.parse(url)[2] or "/")

    def get_children(self, path: str) -> list[str]:
        """Object stores' plugins mark a directory with a slash, and may list its own marker."""
        names = (name.rstrip("/") for name in self._list("get_children", path))
        return list(dict.fromkeys(filter(None, names)))

    def flush_caches(self) -> None:
        self._table.flush_caches(self._wrapper)


_TABLES: dict[str, tuple[type[ops.OpTable], type]] = {
    "filesystem": (ops.FilesystemOps, _Filesystem),
    "random_access_file": (ops.RandomAccessFileOps, _Reader),
    "writable_file": (ops.WritableFileOps, _Writer),
    "read_only_memory_region": (ops.ReadOnlyMemoryRegionOps, _Region),
}
