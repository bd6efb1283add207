"""The op tables for an fsspec filesystem.

fsspec's defaults suit data analysis, so this keeps to the calls that are safe for checkpoints:
`info` and `ls`, which do not mistake an outage for absence, with no cached listing; single-file
operations, which expand no wildcard; and files that read no further than they are asked.
"""

from __future__ import annotations

import contextlib
import ftplib
import functools
import inspect
import os
import posixpath
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from tffs import errors, uri
from tffs.ops import FileStatistics
from tffs.plugins._net import replies
from tffs.plugins._net.remote import connected, is_strong, per_process

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha")
_HASH = re.compile(r'"?[0-9a-fA-F]{32,}(-[0-9]+)?"?')
_MTIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _statistics(info: dict[str, Any]) -> FileStatistics:
    moment = next((info[key] for key in _MTIME_KEYS if key in info), 0)
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    mtime_nsec = int(seconds * 1e9) if isinstance(seconds, int | float) else 0
    return FileStatistics(int(info.get("size") or 0), mtime_nsec, info["type"] == "directory")


def _version(info: dict[str, Any]) -> object:
    return next((info[key] for key in _VERSION_KEYS if info.get(key)), None)


def _content_hash(info: dict[str, Any]) -> str | None:
    """Returns the version if it is a hash, which holds whatever the endpoint is.

    fsspec's HTTP filesystem, which reports a `url`, may have a hash of no more than a file's time.
    """
    version = str(_version(info))
    is_hash = _HASH.fullmatch(version) and is_strong(version)
    return version if is_hash and info.get("size") and "url" not in info else None


class Reader:
    """Where the back end reports versions, each read is followed by a check of the version."""

    def __init__(self, adapter: Adapter, url: str) -> None:
        self._adapter = adapter
        self._url = url
        info = adapter.info(url)
        self.statistics = _statistics(info)
        if self.statistics.is_directory:
            raise errors.FailedPreconditionError("it is a directory")
        self._version = _version(info)
        self.content_hash = _content_hash(info)
        self._has_size = info.get("size") is not None
        self._files: dict[int, Any] = {}  # By process: a child must not move its parent's offset.
        with adapter.using(url) as (fs, path):
            if not _is_concurrent(fs):
                self._file(fs, path)

    def _file(self, fs: Any, path: str) -> Any:
        if os.getpid() not in self._files:
            uncached = {"cache_type": "none"} if _takes_cache_type(fs) else {}
            self._files[os.getpid()] = fs.open(path, "rb", **uncached)
        return self._files[os.getpid()]

    def read(self, offset: int, buffer: memoryview) -> int:
        end = offset + len(buffer)
        if self._has_size:  # A server may mishandle a range that is empty or past the end.
            end = min(end, self.statistics.length)
        if offset >= end:
            return 0
        try:
            with self._adapter.using(self._url) as (fs, path):
                if _is_concurrent(fs):
                    data = fs.cat_file(path, start=offset, end=end)
                else:
                    file = self._file(fs, path)
                    file.seek(offset)
                    data = file.read(end - offset)
            if self._version and _version(self._adapter.info(self._url)) != self._version:
                raise errors.replaced()
        except FileNotFoundError:
            raise errors.replaced() from None
        if len(data) > end - offset:
            raise errors.DataLossError("the filesystem returned another range than was asked for")
        buffer[: len(data)] = data
        return len(data)

    def cleanup(self) -> None:
        if (file := self._files.get(os.getpid())) is not None:
            with self._adapter.using(self._url):
                file.close()


def _is_concurrent(fs: Any) -> bool:
    """Blocking clients, such as FTP's or a tar file's, serve one thread at a time."""
    inner = getattr(fs, "fs", None)
    return _is_concurrent(inner) if hasattr(inner, "protocol") else bool(fs.async_impl)


def _takes_cache_type(fs: Any) -> bool:
    parameters = inspect.signature(fs._open).parameters
    return "cache_type" in parameters or "kwargs" in parameters


class Writer:
    def __init__(self, adapter: Adapter, url: str, mode: str) -> None:
        self._turn = functools.partial(adapter.using, url)
        self._is_closed = False
        with self._turn() as (fs, path):
            old = adapter.refuse_directory(url)
            self._position = old.length if old and mode == "ab" else 0
            try:
                self._file = fs.open(path, mode)
            except FileExistsError:
                raise errors.FailedPreconditionError("its parent is not a directory") from None
            self._shares_position = "memory" in protocols_of(fs)

    def append(self, data: memoryview) -> None:
        with self._turn():
            if self._shares_position:
                self._file.seek(self._position)
            self._file.write(bytes(data))
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        with self._turn():
            self._file.flush()

    def sync(self) -> None:
        from fsspec.implementations.local import LocalFileOpener

        self.flush()
        if isinstance(self._file, LocalFileOpener):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._turn():
            self._file.close()
        self._is_closed = True

    def cleanup(self) -> None:
        """A buffered file publishes when it is closed or collected, so it is only marked closed."""
        from fsspec.spec import AbstractBufferedFile

        if self._is_closed:
            return
        with contextlib.suppress(Exception), self._turn():
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True
                self._file.discard()
            else:
                self._file.close()


class Adapter:
    """Paths stay URLs here, because a URL's host may choose the connection."""

    def __init__(self, kind: Any, connect: Callable[[dict[str, Any]], Any]) -> None:
        self._kind = kind
        self._connect = connect
        self._connections: Callable[[], dict[str, Any]] = per_process(dict)

    @contextlib.contextmanager
    def using(self, url: str) -> Iterator[tuple[Any, str]]:
        """Yields the filesystem and its name for the path. A blocking filesystem is locked."""
        scheme, host, path = uri.parse(url)
        is_own_scheme = scheme in protocols_of(self._kind)
        in_url = self._kind._get_kwargs_from_urls(url) if is_own_scheme else {}
        connections, lock = self._connections(), _lock_for(self._kind)
        if (fs := connections.get(repr(in_url))) is None:
            with lock:
                fs = connections[repr(in_url)] = connected(lambda: self._connect(in_url))
        path = fs._strip_protocol(url if is_own_scheme else host + path)
        if not path.startswith(fs.root_marker):
            path = fs.root_marker + path
        with contextlib.nullcontext() if _is_concurrent(fs) else lock:
            try:
                yield fs, path
            except FileNotFoundError as error:
                if failure := _hidden_failure(error):
                    raise failure from error
                raise

    def translate_name(self, url: str) -> str:
        scheme, host, path = uri.parse(url)
        return f"{scheme}://{host}{posixpath.normpath(path) if path else ''}"

    def info(self, url: str) -> dict[str, Any]:
        with self.using(url) as (fs, path):
            _forget_listings(fs)
            return dict(fs.info(path))

    def stat(self, url: str) -> FileStatistics:
        return _statistics(self.info(url))

    def refuse_directory(self, url: str) -> FileStatistics | None:
        """Describes the file that is about to be written, if it exists."""
        found = self._find(url)
        if found and found.is_directory:
            raise errors.FailedPreconditionError("it is a directory")
        return found

    def _find(self, url: str) -> FileStatistics | None:
        with contextlib.suppress(FileNotFoundError):
            return self.stat(url)
        return None

    def is_link(self, url: str) -> bool:
        info = self.info(url)
        return bool(info.get("islink") or info["type"] == "link")

    def new_random_access_file(self, url: str) -> Reader:
        return Reader(self, url)

    def stat_open_file(self, file: Reader) -> FileStatistics:
        return file.statistics

    def content_key(self, url: str, file: Reader) -> str | None:
        return file.content_hash and f"{file.content_hash} {file.statistics}"

    def new_writable_file(self, url: str) -> Writer:
        return Writer(self, url, "wb")

    def new_appendable_file(self, url: str) -> Writer:
        return Writer(self, url, "ab")

    def get_children(self, url: str) -> list[str]:
        return list(self.scan_dir(url, ""))

    def scan_dir(self, url: str, name_prefix: str) -> dict[str, bool]:
        if not self.stat(url).is_directory:
            raise errors.FailedPreconditionError("not a directory")
        with self.using(url) as (fs, path):
            entries = fs.ls(path, detail=True)
        kinds = {entry["name"].strip("/"): entry["type"] == "directory" for entry in entries}
        kinds.pop(path.strip("/"), None)  # Some list a directory's own marker.
        names = {posixpath.basename(name): is_dir for name, is_dir in kinds.items()}
        return {
            name: is_dir
            for name, is_dir in names.items()
            if name.startswith(name_prefix) and name not in ("", ".", "..")
        }

    def create_dir(self, url: str) -> None:
        if self._find(url):
            raise errors.AlreadyExistsError("it exists")
        with self.using(url) as (fs, path):
            _refuse_bucket(fs, path)
            fs.mkdir(path, create_parents=False)

    def delete_file(self, url: str) -> None:
        if self.stat(url).is_directory and not self.is_link(url):
            raise errors.FailedPreconditionError("it is a directory")
        with self.using(url) as (fs, path):
            fs.rm_file(path)

    def delete_dir(self, url: str) -> None:
        if self.get_children(url):
            raise errors.FailedPreconditionError("the directory is not empty")
        with self.using(url) as (fs, path):
            _refuse_bucket(fs, path)
            fs.rmdir(path)

    def rename_file(self, source: str, target: str) -> None:
        self.stat(source)
        with errors.at(target):
            self.refuse_directory(target)  # `mv` would put the source inside it.
        with self.using(source) as (fs, old), self.using(target) as (target_fs, new):
            if fs is not target_fs:
                raise errors.UnimplementedError("cannot rename from one host to another")
            fs.mv(old, new)


def _hidden_failure(missing: FileNotFoundError) -> errors.TffsError | None:
    """Finds an outage or a refusal that a filesystem reported as a missing file.

    fsspec's own HTTP and FTP filesystems do that, and keep the real error as the cause.
    """
    for cause in replies.causes_of(missing):
        reply = getattr(cause, "response", cause)
        status = getattr(reply, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int) and status >= 400 and status not in (404, 410):
            return replies.error_for_status(status)
        if isinstance(cause, ftplib.error_perm) and str(cause).startswith("530"):
            return replies.bad_credentials(str(cause))
        if isinstance(cause, PermissionError | TimeoutError | ConnectionError):
            return errors.translate(cause)
        if isinstance(cause, ftplib.error_temp | socket.gaierror | ssl.SSLError | EOFError) or (
            "Connect" in type(cause).__name__ or "Disconnected" in type(cause).__name__
        ):
            return errors.UnavailableError(f"the connection failed: {type(cause).__name__}")
    return None


def _forget_listings(fs: Any) -> None:
    """An instance that the user made may cache listings, which would hide others' changes."""
    while hasattr(fs, "dircache"):
        fs.dircache.clear()
        fs = getattr(fs, "fs", None)


def _refuse_bucket(fs: Any, path: str) -> None:
    if fs.async_impl and not fs.root_marker and "/" not in path and not hasattr(fs, "fs"):
        raise errors.FailedPreconditionError("tffs neither creates nor deletes a bucket")


_locks: Callable[[], dict[type, threading.RLock]] = per_process(dict)


def _lock_for(kind: type) -> threading.RLock:
    """Returns one lock for each class, because instances may share files, as in `memory://`."""
    return _locks().setdefault(kind, threading.RLock())
