"""What a filesystem does for a slot that its plugin leaves empty, in terms of the other slots."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from tffs import errors, uri
from tffs.ops import FileStatistics
from tffs.vfs import drafts
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.transfer import copy_between

_NOT_NAMES = ("", ".", "..")

Denials = dict[str, errors.TffsError]
"""Why each entry beneath a folder may not be read, by relative path."""


def get_file_size(fs: Dispatcher, url: str) -> int:
    statistics = fs.stat(url)
    if statistics.is_directory:
        raise errors.FailedPreconditionError("it is a directory")
    return statistics.length


def scan_dir(fs: Dispatcher, url: str, name_prefix: str) -> dict[str, bool]:
    children = {}
    for child in fs.get_children(url):
        name = child.rstrip("/")
        if name not in _NOT_NAMES and name.startswith(name_prefix):
            try:
                children[name] = fs.is_directory(uri.join(url, name))
            except errors.NotFoundError:  # Deleted since the listing.
                continue
            except errors.FailedPreconditionError:  # A link that leads in a circle.
                children[name] = False
    return children


def stat_entries(
    fs: Dispatcher, url: str, recursive: bool, denied: Denials | None = None
) -> dict[str, FileStatistics]:
    def describe(name: str) -> FileStatistics | None:
        with _noting_denial(denied, name):
            return fs.find(uri.join(url, name)) or FileStatistics(0, 0, tree[name])
        return None

    tree = tree_of(fs, url, lambda folder: recursive and not fs.is_link(folder), denied)
    entries: dict[str, FileStatistics] = {}
    for name, statistics in zip(tree, fs.run_requests(describe, tree), strict=True):
        if denied and "/" in name and posixpath.dirname(name) not in entries:
            denied.pop(name, None)  # The denial of its folder covers it.
        elif statistics:
            entries[name] = statistics
    return entries


def tree_of(
    fs: Dispatcher,
    root: str,
    enters: Callable[[str], bool] = lambda url: True,
    denied: Denials | None = None,
) -> dict[str, bool]:
    """Whether each relative path beneath `root` is a directory, parents first.

    A subfolder that may not be listed raises, or is noted in `denied` if that is given.
    """
    tree = dict(fs.scan_dir(uri.join(root, "")))
    folders = [name for name, is_dir in tree.items() if is_dir]
    for folder in folders:
        with _noting_denial(denied, folder):
            if enters(url := uri.join(root, folder)):
                for name, is_dir in fs.children(url).items():  # It may have gone meanwhile.
                    tree[f"{folder}/{name}"] = is_dir
                    if is_dir:
                        folders.append(f"{folder}/{name}")
    return tree


@contextlib.contextmanager
def _noting_denial(denied: Denials | None, name: str) -> Iterator[None]:
    try:
        yield
    except errors.PermissionDeniedError as error:
        if denied is None:
            raise
        denied[name] = error


def recursively_create_dir(fs: Dispatcher, url: str) -> None:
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


def check_deletable(fs: Dispatcher, url: str) -> None:
    """Refuses, as `rm -r` does, a root and a last component of `.` or `..`.

    An empty variable in a path gives those, and so does a plugin that drops a URL's host.
    """
    name = fs.translate_name(url).rstrip("/").rpartition("/")[2]
    if name in _NOT_NAMES or url.endswith("://"):
        raise errors.InvalidArgumentError(
            "will not delete a root, '.' or '..'; give the directory's own name", url
        )


def delete_recursively(fs: Dispatcher, url: str) -> None:
    failures: list[errors.TffsError] = []

    def attempt(operation: Callable[[str], Any], path: str) -> Any:
        try:
            return operation(path)
        except errors.NotFoundError:  # An implicit directory goes with its last file.
            return None
        except errors.TffsError as error:
            failures.append(error)

    survives_as_directory = functools.partial(_survives_as_directory, fs)
    url = _without_final_slash(url)
    directories = [url] if survives_as_directory(url) else []
    for directory in directories:
        for child in attempt(fs.get_children, directory) or ():
            path = uri.join(directory, child.rstrip("/"))
            if child.rstrip("/") not in _NOT_NAMES and attempt(survives_as_directory, path):
                directories.append(path)
    for directory in reversed(directories):
        attempt(fs.delete_dir, directory)
    if failures:
        raise failures[0]


def _survives_as_directory(fs: Dispatcher, path: str) -> bool:
    """Deletes a file or a link, and returns whether the path is a real directory instead.

    `stat` cannot tell a link to a directory from a directory, but `delete_file` can.
    """
    try:
        fs.delete_file(path)
    except (errors.FailedPreconditionError, errors.NotFoundError):
        if not fs.is_directory(path):
            raise
        return True
    return fs.capabilities.implicit_directories and fs.exists(path)


def copy_file(fs: Dispatcher, source: str, target: str) -> None:
    copy_between(fs, source, fs, target)


def rename_file(fs: Dispatcher, source: str, target: str) -> None:
    """Not atomic: everything is copied, and only then is the source deleted."""
    if not fs.supports("delete_file"):
        raise errors.UnimplementedError(f"the {fs.scheme}:// filesystem has no rename_file")
    statistics = fs.stat(source)
    if fs.translate_name(source) == fs.translate_name(target):
        return
    if statistics.is_directory:
        _move_directory(fs, source, target)
    elif may_be_one_file(fs, source, target):
        spare = drafts.beside(target)
        fs.copy_file(source, spare)
        copy_between(fs, spare, fs, target)
        fs.delete_file(source)
        if not fs.exists(target):
            fs.copy_file(spare, target)
        fs.delete_file(spare)
    else:
        fs.copy_file(source, target)
        if statistics.version and fs.supports("delete_if_version"):
            try:
                fs.delete_if_version(source, statistics.version)
            except errors.ConflictError:
                raise errors.AbortedError(
                    "it changed while it was copied, so it was kept"
                ) from None
        else:
            fs.delete_file(source)


def may_be_one_file(fs: Dispatcher, first: str, second: str) -> bool:
    """False if two names surely differ. Links and case-blind storage give one file many names."""
    try:
        return fs.stat(first) == fs.stat(second)
    except errors.NotFoundError:
        return False


def _move_directory(fs: Dispatcher, source: str, target: str) -> None:
    check_deletable(fs, source)
    if fs.translate_name(target).startswith(fs.translate_name(source).rstrip("/") + "/"):
        raise errors.InvalidArgumentError("cannot move a directory into itself")
    if fs.exists(target) and (not fs.is_directory(target) or fs.get_children(target)):
        raise errors.FailedPreconditionError("it exists and is not an empty directory", target)
    tree = tree_of(fs, source)
    with contextlib.suppress(errors.AlreadyExistsError):
        fs.create_dir(target)
    for name, is_dir in tree.items():
        if is_dir:
            fs.recursively_create_dir(uri.join(target, name))
        else:
            fs.copy_file(uri.join(source, name), uri.join(target, name))
    if tree_of(fs, source) != tree:
        raise errors.AbortedError("the directory changed while it was copied, so it was kept")
    _delete_tree(fs, source, tree)


def _delete_tree(fs: Dispatcher, root: str, tree: dict[str, bool]) -> None:
    """Deletes only what `tree` names, since a listing can hide objects that no path addresses."""
    entered: dict[str, str] = {}
    for name, is_dir in {"": True, **tree}.items():
        if name and posixpath.dirname(name) not in entered:  # It lies beyond a link.
            continue
        path = uri.join(root, name) if name else _without_final_slash(root)
        if not is_dir:
            fs.delete_file(path)
        elif _survives_as_directory(fs, path):
            entered[name] = path
    for directory in reversed(entered.values()):
        with contextlib.suppress(errors.NotFoundError):  # An implicit one goes with its last file.
            fs.delete_dir(directory)


def _without_final_slash(url: str) -> str:
    """With a final slash, the name of a link stands for the directory that it points to."""
    parent, name = uri.split(url)
    return url if name else parent


BY_SLOT: dict[str, Callable[..., Any]] = {
    "append_cost": lambda fs, url, size, appends: None,
    "capabilities_at": lambda fs, url: {},
    "copy_file": copy_file,
    "delete_recursively": delete_recursively,
    "file_to_replace": lambda fs, url: None,
    "get_access": lambda fs, url: None,
    "get_file_size": get_file_size,
    "is_directory": lambda fs, url: fs.stat(url).is_directory,
    "is_link": lambda fs, url: False,
    "link_file": copy_file,
    "path_exists": lambda fs, url: fs.stat(url),
    "pin_name": lambda fs, url: url,
    "recursively_create_dir": recursively_create_dir,
    "rename_file": rename_file,
    "scan_dir": scan_dir,
    "stat_entries": stat_entries,
    "sync_dir": lambda fs, url: None,
    "sync_file": lambda fs, url: None,
}
