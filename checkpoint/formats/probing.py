"""Asking storage what is at a path, in few requests. An outage is never taken for absence."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from tffs import errors, uri
from tffs.checkpoint.formats.paths import DATA_SUFFIX, INDEX_SUFFIX
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.vfs.files import RandomAccessFile

_found_files: ContextVar[dict[str, RandomAccessFile] | None] = ContextVar("found", default=None)


def stat(url: str) -> FileStatistics | None:
    """None if nothing is there, also because a parent is a file. An outage raises."""
    return filesystem_for(url).find(url)


def is_file(url: str) -> bool:
    """On an object store this opens the file, which takes one request where a `stat` takes two."""
    fs = filesystem_for(url)
    if not fs.supports("open_file"):
        return fs.is_file(url)
    try:
        file = fs.open_file(url)
    except errors.TffsError as error:
        if fs.means_absent(error, uri.split(url)[0]):
            return False
        raise
    if (found := _found_files.get()) is None:
        file.close()
    else:
        found[url] = file
    return True


def is_unfinished(prefix: str) -> bool:
    """Whether its index is empty. A kill leaves it so on storage that writes in place.

    Ask only of a step that the state file has never listed: any other was whole once.
    """
    if filesystem_for(prefix).capabilities.atomic_write:
        return False
    found = stat(prefix + INDEX_SUFFIX)
    if found is None or found.length:
        return False
    logging.getLogger("tffs").warning("Passing over %s, an unfinished save", uri.redact(prefix))
    return True


def open_file(url: str) -> RandomAccessFile:
    """Opens a file whose start will be read. A directory may count as missing."""
    return (_found_files.get() or {}).pop(url, None) or filesystem_for(url).open_file(url)


@contextlib.contextmanager
def reusing_found_files() -> Iterator[None]:
    """Within this, a file that `is_file` opened serves the next `open_file` of it, once."""
    found: dict[str, RandomAccessFile] = {}
    token = _found_files.set(found)
    try:
        yield
    finally:
        _found_files.reset(token)
        for file in found.values():
            file.close()


def children(directory: str, name_prefix: str = "") -> dict[str, bool]:
    """Whether each child is a directory. Empty if it is missing, or the back end cannot list."""
    return filesystem_for(directory).children(directory, name_prefix)


def data_files(prefix: str, names: Iterable[str] | None = None) -> set[str]:
    """The URLs of a prefix's data files, referenced or not, from its folder's listing."""
    directory, name = uri.split(prefix)
    if names is None:
        children = filesystem_for(prefix).children(directory, f"{name}.data-")
        names = [child for child, is_directory in children.items() if not is_directory]
    suffixes = (child[len(name) :] for child in names if child.startswith(name))
    return {prefix + suffix for suffix in suffixes if DATA_SUFFIX.match(suffix)}
