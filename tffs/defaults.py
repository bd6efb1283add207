"""What a filesystem does for a slot that its plugin leaves empty, in terms of the other slots."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tffs import errors, uri
from tffs.globbing import get_matching_paths

if TYPE_CHECKING:
    from tffs.filesystem import Filesystem

__all__ = ["BY_SLOT", "copy_between", "get_matching_paths", "translate_name"]


def translate_name(_state: object, url: str) -> str:
    """A normalised path with its host. TensorFlow drops that, which makes two buckets one."""
    scheme, host, path = uri.parse(url)
    if scheme:
        path = f"/{host}{path}"
    path = posixpath.normpath(path) if path else ""
    return path[1:] if path.startswith("//") else path


def path_exists(fs: Filesystem, url: str) -> None:
    fs.stat(url)


def is_directory(fs: Filesystem, url: str) -> bool:
    return fs.stat(url).is_directory


def get_file_size(fs: Filesystem, url: str) -> int:
    statistics = fs.stat(url)
    if statistics.is_directory:
        raise errors.FailedPreconditionError("it is a directory")
    return statistics.length


def scan_dir(fs: Filesystem, url: str, name_prefix: str) -> dict[str, bool]:
    children = {}
    for child in fs.get_children(url):
        name = child.rstrip("/")
        if name and name.startswith(name_prefix):
            with contextlib.suppress(errors.NotFoundError):  # Deleted since the listing.
                children[name] = fs.is_directory(uri.join(url, name))
    return children


def recursively_create_dir(fs: Filesystem, url: str) -> None:
    missing = []
    while (parent := uri.split(url)[0]) != url:
        try:
            if not fs.is_directory(url):
                raise errors.FailedPreconditionError("it is a file, not a directory", url)
            break
        except errors.NotFoundError:
            missing.append(url)
            url = parent
    for directory in reversed(missing):
        with contextlib.suppress(errors.AlreadyExistsError):
            fs.create_dir(directory)


def delete_recursively(fs: Filesystem, url: str) -> None:
    if not fs.is_directory(url):
        fs.delete_file(url)
        return
    failures: list[errors.TffsError] = []

    def attempt(operation: Callable[[str], Any], path: str) -> Any:
        try:
            return operation(path)
        except errors.NotFoundError:  # An implicit directory goes with its last file.
            return None
        except errors.TffsError as error:
            failures.append(error)

    directories = [url]
    for directory in directories:
        for name, is_dir in (attempt(fs.scan_dir, directory) or {}).items():
            if is_dir:
                directories.append(uri.join(directory, name))
            else:
                attempt(fs.delete_file, uri.join(directory, name))
    for directory in reversed(directories):
        attempt(fs.delete_dir, directory)
    if failures:
        raise failures[0]


def copy_between(source_fs: Filesystem, source: str, target_fs: Filesystem, target: str) -> None:
    """Streams a file to another, durably. Copying a file onto itself changes nothing."""
    with source_fs.new_random_access_file(source) as file:
        size = file.size
        if source_fs is target_fs and _same_name(source_fs, source, target):
            return
        with target_fs.new_upload(target, size) as upload:
            while (offset := upload.tell()) < size:
                space = upload.reserve(size - offset)
                if file.read_into(offset, space, bulk=True) < len(space):
                    raise errors.ReplacedError("the file shrank while it was copied", source)


def copy_file(fs: Filesystem, source: str, target: str) -> None:
    copy_between(fs, source, fs, target)


def rename_file(fs: Filesystem, source: str, target: str) -> None:
    """Not atomic: a copy, then a delete."""
    if not fs.supports("delete_file"):
        raise errors.UnimplementedError(f"the {fs.scheme}:// filesystem has no rename_file")
    fs.copy_file(source, target)
    if not _same_name(fs, source, target):
        fs.delete_file(source)


def _same_name(fs: Filesystem, first: str, second: str) -> bool:
    return fs.translate_name(first) == fs.translate_name(second)


class _AppendingUpload:
    """An upload through the basic slots. With them, "must be new" can only be checked first."""

    concurrency = 1

    def __init__(self, fs: Filesystem, url: str, _size: int | None, exclusive: bool) -> None:
        self._is_new = not fs.exists(url)
        if exclusive and not self._is_new:
            raise errors.AlreadyExistsError("the file exists")
        self._fs = fs
        self._file = fs.new_writable_file(url)

    def part_size(self, number: int) -> int:
        return 8 << 20

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if data:
            self._file.append(data)

    def complete(self) -> None:
        self._file.sync()
        self._file.close()

    def abort(self) -> None:
        self._file.abandon()
        if self._is_new:
            self._fs.delete_file(self._file.url)


BY_SLOT: dict[str, Callable[..., Any]] = {
    "copy_file": copy_file,
    "delete_recursively": delete_recursively,
    "get_file_size": get_file_size,
    "is_directory": is_directory,
    "link_file": copy_file,
    "new_upload": _AppendingUpload,
    "path_exists": path_exists,
    "recursively_create_dir": recursively_create_dir,
    "rename_file": rename_file,
    "scan_dir": scan_dir,
    "sync_dir": lambda fs, url: None,
}
