"""Operations on paths, with the names and behaviour of `tf.io.gfile`."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tffs import errors, uri
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for, schemes
from tffs.streams import named_url
from tffs.uri import PathLike
from tffs.vfs import defaults, transfer
from tffs.vfs.filesystem import Filesystem


def exists(path: PathLike) -> bool:
    """False only if the path is surely missing. An outage raises."""
    return _false_if_absent(Filesystem.exists, uri.as_url(path))


def isdir(path: PathLike) -> bool:
    """False for a file or a missing path. An outage raises."""
    return _false_if_absent(Filesystem.is_directory, uri.as_url(path))


def stat(path: PathLike) -> FileStatistics:
    """The `length`, `mtime_nsec` and `is_directory` of a path."""
    url = named_url(path)
    return filesystem_for(url).stat(url)


def listdir(path: PathLike) -> list[str]:
    """The names in a directory, in any order."""
    url = named_url(path)
    fs = filesystem_for(url)
    try:
        return fs.get_children(url)
    except errors.FailedPreconditionError as error:
        if not _is_absent(fs, error, url):
            raise
        raise errors.NotFoundError("it is not a directory", url) from error


def scan(
    path: PathLike,
    *,
    recursive: bool = False,
    onerror: Callable[[errors.TffsError], object] | None = None,
) -> dict[str, FileStatistics]:
    """The `stat` of all that is in a directory, by relative path. Links are not entered.

    On an object store it takes a request for each thousand files. TensorFlow lacks it.
    With `onerror`, an entry that may not be read is passed over after a call to that.
    """
    url = named_url(path)
    fs = filesystem_for(url)
    if onerror is None:
        return fs.stat_entries(url, recursive)
    if fs.supports("stat_entries"):
        with contextlib.suppress(errors.PermissionDeniedError):  # A walk finds what is denied.
            return fs.stat_entries(url, recursive)
    denied: defaults.Denials = {}
    entries = defaults.stat_entries(fs, url, recursive, denied)
    for error in denied.values():
        onerror(error)
    return entries


def glob(pattern: PathLike | Iterable[PathLike]) -> list[str]:
    """The paths that match a pattern, sorted; or those of several patterns, one after another."""
    if isinstance(pattern, (str, bytes, os.PathLike)):
        url = uri.as_url(pattern)
        return sorted(filesystem_for(url).get_matching_paths(url))
    return [match for one in pattern for match in glob(one)]


def walk(
    top: PathLike,
    topdown: bool = True,
    onerror: Callable[[errors.TffsError], object] | None = None,
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields `(directory, subdirectories, files)` as `os.walk` does, and enters no links.

    A missing directory is passed over, after a call to `onerror`. Other failures raise.
    """
    pending: list[str | tuple[str, list[str], list[str]]] = [uri.as_url(top)]
    fs = filesystem_for(uri.as_url(top))
    while pending:
        directory = pending.pop()
        if not isinstance(directory, str):
            yield directory
            continue
        try:
            children = fs.scan_dir(named_url(directory))
        except errors.TffsError as error:
            if not _is_absent(fs, error, directory):
                raise
            if onerror:
                onerror(errors.NotFoundError(error.cause, directory))
            continue
        subdirectories = [name for name, is_dir in children.items() if is_dir]
        here = directory, subdirectories, [name for name, is_dir in children.items() if not is_dir]
        if topdown:
            yield here
        else:
            pending.append(here)
        below = [uri.join(directory, name) for name in reversed(subdirectories)]
        pending += [url for url in below if not fs.is_link(url)]


def mkdir(path: PathLike) -> None:
    """Creates one directory, unless the name exists."""
    if url := uri.as_url(path):
        with contextlib.suppress(errors.AlreadyExistsError):
            filesystem_for(url).create_dir(url)


def makedirs(path: PathLike) -> None:
    """Creates a directory and its missing parents, unless it exists."""
    if url := uri.as_url(path):
        filesystem_for(url).recursively_create_dir(url)


def copy(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Copies a file, between any two schemes."""
    source, target = named_url(src), named_url(dst)
    source_fs, target_fs = filesystem_for(source), filesystem_for(target)
    if not overwrite:
        _refuse_existing(target)
    has_own_copy = source_fs is target_fs and source_fs.supports("copy_file")
    try:
        if has_own_copy and not (overwrite and _may_truncate(source_fs, source, target)):
            source_fs.copy_file(source, target)
        else:  # As in TensorFlow, a copy from disk to disk does not wait for the disk.
            durable = source_fs is not target_fs
            transfer.copy_between(source_fs, source, target_fs, target, durable=durable)
    except errors.TffsError as error:
        raise _naming_target(error, target)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Moves a file or a directory within one scheme. Only some back ends do it atomically."""
    source, target = named_url(src), named_url(dst)
    fs, target_fs = filesystem_for(source), filesystem_for(target)
    if not overwrite:
        _refuse_existing(target)
    if fs.scheme != target_fs.scheme:
        raise errors.UnimplementedError(
            f"cannot rename to {target_fs.scheme}://, another scheme; copy and then remove", source
        )
    if overwrite and _is_link_to(fs, source, target):
        cause = "it is a link to the target, which the rename would destroy"
        raise _naming_target(errors.FailedPreconditionError(cause, source), target)
    try:
        fs.rename_file(source, target)
    except errors.TffsError as error:
        raise _naming_target(error, target)


def remove(path: PathLike) -> None:
    """Deletes a file."""
    url = named_url(path)
    filesystem_for(url).delete_file(url)


def rmtree(path: PathLike) -> None:
    """Deletes a directory and all beneath it, or a file. Of a link, it deletes only the link."""
    url = named_url(path)
    try:
        filesystem_for(url).delete_recursively(url)
    except errors.FailedPreconditionError as error:
        if exists(url):
            raise
        raise errors.NotFoundError(error.cause, url) from error


def join(path: Any, *paths: Any) -> Any:
    """Joins with `/`. An absolute component discards all before it, scheme included."""
    return posixpath.join(path, *paths)


def get_registered_schemes() -> list[str]:
    """The registered and installed schemes, and the empty one of local paths."""
    return [*schemes(), ""]


def _is_absent(fs: Filesystem, error: errors.TffsError, folder: str) -> bool:
    """As in TensorFlow, a missing bucket and an overlong name count as missing paths."""
    too_long = getattr(error.__cause__, "errno", None) == errno.ENAMETOOLONG
    return too_long or isinstance(error, errors.NotFoundError) or fs.means_absent(error, folder)


def _false_if_absent(ask: Callable[[Filesystem, str], bool], url: str) -> bool:
    fs = filesystem_for(url)
    try:
        return url != "" and ask(fs, url)
    except errors.TffsError as error:
        if _is_absent(fs, error, uri.split(url)[0]):
            return False
        raise


def _may_truncate(fs: Filesystem, source: str, target: str) -> bool:
    """Whether the plugin's own `copy_file` might empty the source, under another name."""
    return not fs.supports("new_upload") and defaults.may_be_one_file(fs, source, target)


def _is_link_to(fs: Filesystem, source: str, target: str) -> bool:
    if not fs.is_link(source) or fs.is_link(target):
        return False
    return exists(source) and defaults.may_be_one_file(fs, source, target)


def _naming_target(error: errors.TffsError, target: str) -> errors.TffsError:
    """A slot that takes two paths does not say which one is at fault."""
    if error.path != uri.redact(target):
        error.cause += f" (the target is {uri.redact(target)})"
    return error


def _refuse_existing(url: str) -> None:
    if exists(url):
        raise errors.AlreadyExistsError("it exists; pass overwrite=True to replace it", url)
