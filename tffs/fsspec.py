"""tffs as an fsspec filesystem, for Lightning, pandas, pyarrow and fsspec's other users.

Paths are fsspec's: `bucket/name`, without the scheme. An outage raises, even from the calls where
fsspec's defaults would report a missing file or an empty folder.
"""

import contextlib
import functools
import io
import os
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, ClassVar

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import isfilelike

from tffs import errors, registry, streams, uri
from tffs.ops import Bytes, FileStatistics
from tffs.plugins.fsspec.adapter import INSTANCE_OPTIONS
from tffs.vfs import atomic, transfer
from tffs.vfs.filesystem import Filesystem
from tffs.vfs.parts import PartWriter

__all__ = ["TffsFileSystem", "register"]


def register(scheme: str) -> None:
    """Makes fsspec use tffs for `scheme://` URLs, in place of any filesystem that it had for them.

    Local files stay with fsspec's own filesystem, which libraries recognise by its class.
    """
    scheme = registry.scheme_name(scheme)
    if registry.registration(scheme).scheme != "file":
        fsspec.register_implementation(scheme, _class_for(scheme), clobber=True)


@functools.cache
def _class_for(scheme: str) -> Any:
    members = {"protocol": scheme, "displaced": fsspec.registry.get(scheme)}
    return type(f"{TffsFileSystem.__name__}[{scheme}]", (TffsFileSystem,), members)


def _unpickled(scheme: str, options: dict[str, Any]) -> Any:
    return _class_for(scheme)(**options)


class TffsFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The base of each registered scheme's class. Storage options override `tffs.configure`'s."""

    protocol: ClassVar[str]
    displaced: ClassVar[type | None]
    """The class that fsspec's registry had before. tffs uses it if it has no plugin itself."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        # fsspec passes its configuration too, which the plugins read for themselves.
        configured = fsspec.config.conf.get(self.protocol, {}).items()
        own = {
            name: value
            for name, value in options.items()
            if name not in INSTANCE_OPTIONS and value is not None
            if (name, value) not in configured
        }
        self._fixed = registry.new_filesystem(self.protocol, own) if own else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.protocol, self.storage_options)

    def detached(self) -> "TffsFileSystem":
        """Returns a copy that keeps today's plugin, whatever is registered under its scheme."""
        copy = type(self)(**self.storage_options, skip_instance_cache=True)
        copy._fixed = self._vfs
        return copy

    @property
    def _vfs(self) -> Filesystem:
        return self._fixed or registry.filesystem_for(f"{self.protocol}://")

    def _url(self, path: Any) -> str:
        return f"{self.protocol}://{self._strip_protocol(path)}"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (statistics := self._vfs.find(self._url(path))) is None:
            raise errors.NotFoundError("no such file or directory", self._url(path))
        return _details(self._strip_protocol(path), statistics)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def _type(self, path: str) -> str | None:
        with contextlib.suppress(errors.NotFoundError):
            return str(self.info(path)["type"])
        return None

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        folder = self._strip_protocol(path)
        try:
            entries = self._vfs.stat_entries(self._url(folder))
            found = [_details(uri.join(folder, name), entries[name]) for name in sorted(entries)]
        except errors.FailedPreconditionError:
            if (found := [self.info(folder)])[0]["type"] != "file":
                raise
        return found if detail else [info["name"] for info in found]

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **options: Any,
    ) -> Any:
        handler = _raise_unless_missing if on_error == "omit" else on_error
        return super().walk(path, maxdepth, topdown, handler, **options)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        if create_parents:
            self.makedirs(path)
        else:
            self._vfs.create_dir(self._url(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok:
            self._refuse_existing(path)
        self._vfs.recursively_create_dir(self._url(path))

    def rmdir(self, path: str) -> None:
        self._vfs.delete_dir(self._url(path))

    def rm_file(self, path: str) -> None:
        self._vfs.delete_file(self._url(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        is_limited = recursive and maxdepth is not None
        for one in reversed(self.expand_path(path, is_limited, maxdepth)):
            if not is_limited and recursive:
                self._vfs.delete_recursively(self._url(one))
            elif not is_limited or self.isfile(one):
                self.rm_file(one)
            elif self.isdir(one) and not self.ls(one, detail=False):
                self.rmdir(one)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
        else:
            self._vfs.copy_file(self._url(path1), self._url_to_write(path2))

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Moves what `copy` would copy. The inherited method deletes all of `path1` afterwards."""
        if not isinstance(path1, list) and self._place(path1) == self._place(path2):
            return
        pairs: list[tuple[str, str]] = []
        planner = self.detached()
        planner.cp_file = lambda *pair: pairs.append(pair)  # type: ignore[method-assign]
        planner.copy(path1, path2, recursive, maxdepth, on_error="raise")
        moves = {old: new for old, new in pairs if self._place(old) != self._place(new)}
        folders = set(filter(self.isdir, moves))
        is_whole = recursive and maxdepth is None and not isinstance(path2, list)
        if not pairs or (folders and not is_whole):
            cause = "it is a directory; move it to one path, with recursive=True and no maxdepth"
            raise errors.FailedPreconditionError(cause, self._url(min(folders, default=path1)))
        leaving, taken = set(map(self._place, moves)), dict[PurePosixPath, str]()
        for old, new in pairs:
            place = self._place(new)
            if taken.setdefault(place, old) != old or leaving & {place, *place.parents}:
                cause = "it would be overwritten or deleted by another part of the same move"
                raise errors.FailedPreconditionError(cause, self._url(new))
        for old, new in moves.items():
            if folders:
                self.cp_file(old, new)
            else:
                self._vfs.rename_file(self._url(old), self._url_to_write(new))
        for old in moves if folders else ():
            if uri.split(old)[0] not in folders:
                self._vfs.delete_recursively(self._url(old))

    def _place(self, path: Any) -> PurePosixPath:
        """Returns a value that is equal for every spelling of a path."""
        return PurePosixPath(self._vfs.translate_name(self._url(path)))

    def get_file(
        self, rpath: str, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        if lpath is None or isfilelike(lpath) or options.get("outfile") or self.isdir(rpath):
            return super().get_file(rpath, lpath, callback, **options)  # type: ignore[no-any-return]
        local = os.path.abspath(lpath)
        registry.filesystem_for(local).copy_from(self._vfs, self._url(rpath), local, True)
        _report_whole(callback, local)

    def put_file(
        self,
        lpath: Any,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **_: Any,
    ) -> None:
        if os.path.isdir(local := os.path.abspath(lpath)):
            return self.makedirs(rpath, exist_ok=True)
        target, is_new = self._url_to_write(rpath), mode == "create"
        transfer.copy_between(registry.filesystem_for(local), local, self._vfs, target, is_new)
        _report_whole(callback, local)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        with self._open(path) as file:
            first, stop, _step = slice(start, end).indices(file.size)
            file.seek(first)
            return bytes(file.read(-1 if end is None else max(0, stop - first)))

    def pipe_file(self, path: str, value: Bytes, mode: str = "overwrite", **_: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        """Closing a compressed file closes the file beneath, which fsspec leaves to be dropped."""
        codec = get_compression(path, compression)
        if not codec or "r" in mode or "b" not in mode:  # For text, fsspec calls this again.
            return super().open(path, mode, block_size, cache_options, codec, **options)
        closing, file = contextlib.ExitStack(), super().open(path, mode, **options)
        compressed = compr[codec](closing.enter_context(file), mode=mode[0])
        closing.callback(compressed.close)
        with contextlib.suppress(AttributeError):  # Zstandard's native writer closes the file.
            compressed.close = closing.close
        return compressed

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **_: Any) -> Any:
        mode = mode.replace("b", "")
        url = self._url(path) if "r" in mode else self._url_to_write(path)
        if autocommit or mode == "r":
            file = streams.open_binary(url, mode, self._vfs, is_wrapped=True)
        elif mode in ("w", "x"):
            if mode == "x":
                self._refuse_existing(path)
            file = _DeferredFile(self._vfs.new_upload(url, exclusive=mode == "x"))
        else:
            raise errors.UnimplementedError("a transaction can only write whole files", url)
        file.fs, file.path = self, path
        if mode == "r":
            file.size = file.seek(0, io.SEEK_END)
            file.seek(0)
        return file

    def _url_to_write(self, path: str) -> str:
        """Creates the file's folder, since programs that were written for object stores do not."""
        url = self._url(path)
        atomic.create_folder(self._vfs, uri.split(url)[0])
        return url

    def _refuse_existing(self, path: str) -> None:
        if self.exists(path):
            raise errors.AlreadyExistsError("it exists", self._url(path))


class _DeferredFile(io.RawIOBase):
    """A file written in a transaction, which publishes it by `commit` and not by `close`."""

    mode = "wb"

    def __init__(self, upload: PartWriter) -> None:
        self._upload = upload

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._upload.tell()

    def write(self, data: Any) -> int:
        self._upload.write(data)
        return memoryview(data).nbytes

    def commit(self) -> None:
        self._upload.commit()

    def discard(self) -> None:
        self._upload.abort()


def _details(name: str, statistics: FileStatistics) -> dict[str, Any]:
    return {
        "name": name,
        "size": 0 if statistics.is_directory else statistics.length,
        "type": "directory" if statistics.is_directory else "file",
        "mtime": statistics.mtime_nsec / 1e9,
        "etag": statistics.version,
    }


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _report_whole(callback: Any, local_path: str) -> None:
    callback.set_size(size := os.path.getsize(local_path))
    callback.absolute_update(size)
