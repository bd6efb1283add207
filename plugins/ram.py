"""`ram://`: files in this process's memory. Parent directories are created as needed."""

import bisect
import os
import threading
import time
from contextlib import AbstractContextManager

import numpy as np

from tffs import errors
from tffs.ops import FileStatistics, Plugin

_LARGE = 64 << 10  # From this size on NumPy copies, since it releases the GIL.


class _File:
    """A list of chunks that only grows, so that readers need no lock."""

    def __init__(self) -> None:
        self._chunks: list[memoryview] = []
        self._ends = [0]
        self.mtime_nsec = time.time_ns()

    def append(self, data: memoryview) -> None:
        if data:
            self._chunks.append(
                memoryview(bytes(data)) if len(data) < _LARGE else np.array(data).data
            )
            self._ends.append(self._ends[-1] + len(data))
            self.mtime_nsec = time.time_ns()

    def read(self, offset: int, buffer: memoryview) -> int:
        if offset >= self.length():
            return 0
        number = bisect.bisect_right(self._ends, offset) - 1
        part = self._chunks[number][offset - self._ends[number] :][: len(buffer)]
        (buffer if len(part) < _LARGE else np.asarray(buffer))[: len(part)] = part
        return len(part)

    def data(self) -> memoryview:
        return memoryview(b"".join(self._chunks))

    def length(self) -> int:
        return self._ends[-1]

    tell = length

    def close(self) -> None:
        """Appended bytes are visible at once."""


_Directory = dict[str, "_File | _Directory"]

# The files outlive a filesystem object, which `tffs.configure` replaces.
_root: _Directory = {}
_tree_lock = threading.RLock()
_commit_lock = threading.RLock()


def _reset_locks() -> None:
    global _tree_lock, _commit_lock
    _tree_lock, _commit_lock = threading.RLock(), threading.RLock()


os.register_at_fork(after_in_child=_reset_locks)


def _find(path: str, *, create: bool = False) -> _File | _Directory:
    node: _File | _Directory = _root
    for name in filter(None, path.split("/")):
        directory = _as_directory(node)
        child = directory.setdefault(name, {}) if create else directory.get(name)
        if child is None:
            raise errors.NotFoundError("no such file or directory")
        node = child
    return node


def _as_directory(node: _File | _Directory) -> _Directory:
    if isinstance(node, _File):
        raise errors.FailedPreconditionError("not a directory")
    return node


def _as_file(node: _File | _Directory) -> _File:
    if not isinstance(node, _File):
        raise errors.FailedPreconditionError("it is a directory")
    return node


def _place(path: str, *, create: bool = False) -> tuple[_Directory, str]:
    parent, _, name = path.rpartition("/")
    if not name:
        raise errors.FailedPreconditionError("it is the root directory")
    return _as_directory(_find(parent, create=create)), name


def _put(path: str, node: _File | _Directory) -> None:
    with _tree_lock:
        directory, name = _place(path, create=True)
        if name in directory:
            _as_file(directory[name])
            _as_file(node)
        directory[name] = node


def _remove(path: str) -> None:
    directory, name = _place(path)
    del directory[name]


class RamFilesystem:
    def new_random_access_file(self, path: str) -> _File:
        return _as_file(_find(path))

    def new_writable_file(self, path: str) -> _File:
        file = _File()
        _put(path, file)
        return file

    def new_appendable_file(self, path: str) -> _File:
        with _tree_lock:
            directory, name = _place(path, create=True)
            return _as_file(directory.setdefault(name, _File()))

    def new_read_only_memory_region_from_file(self, path: str) -> _File:
        file = _as_file(_find(path))
        if not file.length():
            raise errors.InvalidArgumentError("cannot map an empty file")
        return file

    def create_dir(self, path: str) -> None:
        with _tree_lock:
            try:
                _find(path)
            except errors.NotFoundError:
                _find(path, create=True)
            else:
                raise errors.AlreadyExistsError("it exists")

    def delete_file(self, path: str) -> None:
        with _tree_lock:
            _as_file(_find(path))
            _remove(path)

    def delete_dir(self, path: str) -> None:
        with _tree_lock:
            if _as_directory(_find(path)):
                raise errors.FailedPreconditionError("the directory is not empty")
            _remove(path)

    def rename_file(self, source: str, target: str) -> None:
        with _tree_lock:
            node = _find(source)
            if target.startswith(source.rstrip("/") + "/"):
                raise errors.FailedPreconditionError("cannot move it into itself")
            if source != target:
                _put(target, node)
                _remove(source)

    def stat(self, path: str) -> FileStatistics:
        node = _find(path)
        return self.stat_open_file(node) if isinstance(node, _File) else FileStatistics(0, 0, True)

    def get_children(self, path: str) -> list[str]:
        return list(_as_directory(_find(path)))

    def stat_open_file(self, file: _File) -> FileStatistics:
        return FileStatistics(file.length(), file.mtime_nsec)

    def lock_dir(self, path: str) -> AbstractContextManager[object]:
        return _commit_lock

    def link_file(self, source: str, target: str) -> None:
        _put(target, _as_file(_find(source)))


plugin = Plugin.from_classes(
    RamFilesystem, _File, _File, _File, atomic_rename=True, implicit_directories=True
)
