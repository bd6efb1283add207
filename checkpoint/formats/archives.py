"""Zip and tar archives as read-only folders. No name or link in one leads out of it.

A tar archive's members are read where they lie. A gzip stream is inflated once, into a temporary
file. A zip member is verified whole before any of it is given out: in place if it is stored on a
local disk, and otherwise on its way into a temporary file. Two kinds of read go straight to a large
stored member: those that only list a checkpoint, and those of a bundle's data file, whose every
tensor has a checksum of its own.
"""

import contextlib
import gzip
import io
import os
import posixpath
import tarfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.checkpoint.formats import enclosure, identify, paths, registry, zip_entries, zips
from tffs.checkpoint.formats.window import Window
from tffs.ops import Bytes, FileStatistics, Plugin
from tffs.registry import filesystem_for, mount
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.filesystem import Filesystem
from tffs.vfs.open_files import OpenFiles

MAX_MEMBERS = 1_000_000
"""Files and folders."""
MAX_NAME_SIZE = 4096

_STEP = 32 << 20
_MAX_LINKS = 8
_SMALL_SIZE = 256 << 10  # Verifying such a member costs about as much as one request.
_MALFORMED = (
    *(*zip_entries.MALFORMED, tarfile.TarError, zlib.error),
    *(EOFError, IndexError, RecursionError),
)

_open: "weakref.WeakValueDictionary[tuple[str, FileStatistics], Filesystem]" = (
    weakref.WeakValueDictionary()
)


class _Place(NamedTuple):
    """Where a member's content can be read."""

    file: RandomAccessFile
    offset: int


class _Member(NamedTuple):
    size: int
    place: Callable[[], _Place]


_Folder = dict[str, "_Member | _Folder"]


def open_archive(url: str, format: registry.Format) -> tuple[str, Filesystem]:
    """Returns the archive's URL as a folder, which works for as long as the filesystem is held."""
    url = paths.absolute(url)
    root = url.partition("?")[0] if uri.has_query(url) else url
    outer = filesystem_for(url)
    files = OpenFiles(outer)
    key = url, files.get(url).statistics
    if (fs := _open.get(key)) is None:
        archive = _Archive(root, files, url, format)
        capabilities = {} if format is registry.GZIP else asdict(outer.capabilities)
        plugin = Plugin.from_classes(_ArchiveFilesystem, _OpenMember, **capabilities)
        fs = _open[key] = Filesystem(format.name, plugin, {"archive": archive})
    mount(root, fs)
    return root, fs


class _Archive:
    """The tree of an archive's members."""

    def __init__(self, root: str, files: OpenFiles, url: str, format: registry.Format) -> None:
        self.root = root
        self._files = files
        self._file = file = files.get(url)
        self._is_remote = filesystem_for(url).capabilities.remote
        self._tree: _Folder = {}
        self._count = 0
        self._zip_members: dict[str, zips.Member] = {}
        self._zip_places: dict[str, _Place] = {}
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        with self._parsing(format):
            if format is registry.ZIP:
                self._add_zip(file)
            else:
                self._add_tar(_spooled(_inflated(file)) if format is registry.GZIP else file)

    def find(self, path: str) -> _Member | _Folder:
        node: _Member | _Folder | None = self._tree
        for name in _components(path):
            node = node.get(name) if isinstance(node, dict) else None
        if node is None:
            raise errors.NotFoundError("the archive has no such member")
        return node

    def statistics(self, member: _Member) -> FileStatistics:
        """A local archive can be rewritten in place, which only a fresh look shows."""
        if not self._is_remote:
            self._files.check_unchanged()
        return self._file.statistics._replace(length=member.size)

    def _parsing(self, format: registry.Format) -> contextlib.AbstractContextManager[None]:
        return identify.parsing(self._file, format.name, f"{format.name} archive", _MALFORMED)

    def _add(self, path: str, member: _Member) -> None:
        """A later member replaces an earlier one of the same name, as it does in unpacking."""
        names = _components(path)
        if not names or ".." in names:
            return
        folder = self._tree
        for name in names[:-1]:
            if not isinstance(child := folder.get(name), dict):
                child = folder[name] = {}
                self._count_member(path)
            folder = child
        folder[names[-1]] = member

    def _count_member(self, path: str) -> None:
        self._count += 1
        if self._count > MAX_MEMBERS or len(path) > MAX_NAME_SIZE:
            raise errors.ResourceExhaustedError(
                f"it exceeds the limit of {MAX_MEMBERS:,} members, or of {MAX_NAME_SIZE} "
                "characters in a name; unpack it first"
            )

    def _add_zip(self, file: RandomAccessFile) -> None:
        directory = zips.Directory(Window(file))
        for name, entry in directory.entries.items():
            self._count_member(name)
            if not name.endswith("/"):
                self._add(name, _Member(entry.size, partial(self._zip_place, directory, name)))

    def _zip_place(self, directory: zips.Directory, name: str) -> _Place:
        if name in self._zip_places:
            return self._zip_places[name]
        if name not in self._zip_members:
            with self._parsing(registry.ZIP):
                [self._zip_members[name]] = directory.members({name})
        member = self._zip_members[name]
        is_large = not member.is_compressed and member.size > _SMALL_SIZE
        if is_large and paths.DATA_SUFFIX.search(name):
            return _Place(self._file, member.offset)
        if is_large and enclosure.postpone(name, partial(self._verified_once, member)):
            return _Place(self._file, member.offset)
        return self._verified_once(member)

    def _verified_once(self, member: zips.Member) -> _Place:
        # The process is part of the key, since a fork may have copied a lock that was held.
        with self._locks.setdefault((os.getpid(), member.name), threading.Lock()):
            if member.name not in self._zip_places:
                self._zip_places[member.name] = self._verified(member)
        return self._zip_places[member.name]

    def _verified(self, member: zips.Member) -> _Place:
        read = member.reader(self._file)
        parts = member.parts(read, _STEP) if self._is_remote else member.parts(read)
        try:
            if member.is_compressed or self._is_remote:
                return _Place(_spooled(parts), 0)
            for _ in parts:
                pass
        except errors.DataLossError as error:
            raise error.at(uri.join(self.root, member.name))
        return _Place(self._file, member.offset)

    def _add_tar(self, file: RandomAccessFile) -> None:
        window, links = Window(file), {}
        if file is not self._file and registry.by_magic(identify.head_of(file)) is not registry.TAR:
            name = posixpath.splitext(uri.split(self.root)[1])[0]  # One compressed file.
            self._add(name, _Member(file.size, partial(_Place, file, 0)))
            return
        stream: Any = window
        with tarfile.TarFile(fileobj=stream) as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                self._count_member(entry.name + entry.linkname)
                if entry.size < 0 or archive.offset <= entry.offset:
                    raise ValueError(f"member {entry.name!r} claims an impossible size")
                if entry.issym() or entry.islnk():
                    base = posixpath.dirname(entry.name) if entry.issym() else ""
                    links[entry.name] = posixpath.normpath(posixpath.join(base, entry.linkname))
                elif entry.isfile():
                    place = _refuse_sparse if entry.issparse() else partial(_Place, file)
                    self._add(entry.name, _Member(entry.size, partial(place, entry.offset_data)))
            # `tarfile` takes a damaged header, or a cut between members, for the end.
            if window.read_at(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError(f"its members break off at byte {archive.offset}")
        for _ in range(_MAX_LINKS):  # A link may lead to another.
            for name, target in list(links.items()):
                with contextlib.suppress(errors.NotFoundError):
                    if isinstance(member := self.find(target), _Member):
                        self._add(name, member)
                    del links[name]


def _components(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _refuse_sparse(_offset: int) -> _Place:
    raise errors.UnimplementedError("the archive holds it as a sparse file; unpack it first")


def _inflated(file: RandomAccessFile) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BufferedReader(Window(file), min(_STEP, file.size))) as stream:
        try:
            yield from iter(partial(stream.read, 1 << 20), b"")
        except gzip.BadGzipFile as error:  # As an `OSError`, it would be blamed on the spool.
            raise ValueError(error) from None


def _spooled(parts: Iterable[Bytes]) -> RandomAccessFile:
    """Returns an open temporary file with this content, which goes when the file is dropped."""
    with zips.spooled(parts) as spool:
        path = f"/dev/fd/{spool.fileno()}"
        return filesystem_for(path).new_random_access_file(path)


class _OpenMember:
    def __init__(self, member: _Member) -> None:
        self.member = member

    def read(self, offset: int, buffer: memoryview) -> int:
        if not (part := buffer[: max(0, self.member.size - offset)]):
            return 0
        file, start = self.member.place()
        return len(file.read_exactly(start + offset, part))


class _ArchiveFilesystem:
    def __init__(self, archive: _Archive) -> None:
        self._archive = archive

    def translate_name(self, url: str) -> str:
        return url.removeprefix(self._archive.root)

    def new_random_access_file(self, path: str) -> _OpenMember:
        if not isinstance(member := self._archive.find(path), _Member):
            raise errors.FailedPreconditionError("it is a directory")
        return _OpenMember(member)

    def stat(self, path: str) -> FileStatistics:
        node = self._archive.find(path)
        if isinstance(node, _Member):
            return self._archive.statistics(node)
        return FileStatistics(0, 0, True)

    def stat_open_file(self, file: _OpenMember) -> FileStatistics:
        return self._archive.statistics(file.member)

    def identify_open_file(self, file: _OpenMember) -> int:
        self._archive.statistics(file.member)
        return id(file.member)

    def get_children(self, path: str) -> list[str]:
        return list(self.scan_dir(path, ""))

    def scan_dir(self, path: str, name_prefix: str) -> dict[str, bool]:
        if isinstance(folder := self._archive.find(path), _Member):
            raise errors.FailedPreconditionError("not a directory")
        return {
            n: isinstance(node, dict) for n, node in folder.items() if n.startswith(name_prefix)
        }
