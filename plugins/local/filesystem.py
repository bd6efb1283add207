"""The operations on local paths."""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Sequence

from tffs import errors, uri
from tffs.ops import Access, FileStatistics, Span
from tffs.plugins.local import files, mounts, permissions
from tffs.plugins.local.locking import WAIT_SECONDS, holding

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


class LocalFilesystem:
    """`lock_seconds` bounds the wait for a folder's lock. `locking=False` never takes one."""

    def __init__(self, locking: bool = True, lock_seconds: float = WAIT_SECONDS):
        self._locking = locking
        self._lock_seconds = float(lock_seconds)

    def translate_name(self, url: str) -> str:
        """Leaves `..` to the kernel, because it may follow a symbolic link."""
        if "://" not in url:
            return url or "."
        scheme, host, path = uri.parse(url)
        if not scheme:
            return url
        return (path if host == "localhost" else host + path) or "/"

    def new_random_access_file(self, path: str) -> files.Reader:
        return files.Reader(path)

    def new_writable_file(self, path: str) -> files.Writer:
        try:
            return files.Writer(path, "wb")
        except PermissionError as error:
            if error.errno != errno.EPERM or not files.mount_to_write(path).is_bucket:
                raise
        try:
            os.unlink(path)  # Mountpoint for S3 may allow deleting a file but not truncating it.
        except PermissionError as error:
            raise errors.PermissionDeniedError(
                "this mount lets a file be neither replaced nor deleted; with Mountpoint for S3, "
                "add --allow-delete and --allow-overwrite, or use the bucket's s3:// URL"
            ) from error
        return files.Writer(path, "wb")

    def new_appendable_file(self, path: str) -> files.Writer:
        return files.Writer(path, "ab")

    def new_read_only_memory_region_from_file(self, path: str) -> files.Region:
        return files.Region(path)

    def create_dir(self, path: str) -> None:
        os.mkdir(path)

    def recursively_create_dir(self, path: str) -> None:
        if os.access(path + "/", os.F_OK):  # With the slash, only a directory passes.
            return
        parent = os.path.dirname(path.rstrip("/"))
        if parent not in ("", "/"):
            self.recursively_create_dir(parent)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise errors.FailedPreconditionError("it is not a directory", path) from None

    def delete_file(self, path: str) -> None:
        os.unlink(path)

    def delete_dir(self, path: str) -> None:
        os.rmdir(path)

    def delete_recursively(self, path: str) -> None:
        """Removes symbolic links, never what they point to."""
        path = path.rstrip("/") or path
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):
            shutil.rmtree(path)  # Fails on the first thing that could not be deleted.

    def rename_file(self, source: str, target: str) -> None:
        os.replace(source, target)

    def stat(self, path: str) -> FileStatistics:
        return files.statistics_of(os.stat(path))

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def open_raw(self, path: str, mode: str) -> io.FileIO:
        return io.FileIO(path, mode)

    def get_children(self, path: str) -> list[str]:
        return os.listdir(path)

    def stat_open_file(self, file: files.Reader) -> FileStatistics:
        return file.statistics

    def scan_dir(self, path: str, name_prefix: str) -> dict[str, bool]:
        """A link that cannot be followed counts as a file, and must not hide its neighbours."""
        with os.scandir(path) as entries:
            return {
                entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                for entry in entries
                if entry.name.startswith(name_prefix)
            }

    def new_upload(
        self, path: str, size: int | None, exclusive: bool, access: Access | None = None
    ) -> files.Upload:
        return files.Upload(path, size, exclusive, access)

    new_upload_with_access = new_upload

    def file_to_replace(self, path: str) -> str | None:
        """A rename must not replace a device, a symbolic link, or a file that is read-only."""
        if os.path.exists(path):
            if not os.path.isfile(path):
                return None
            if not os.access(path, os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not os.path.basename(path):
            raise errors.FailedPreconditionError("it names a directory")
        return os.path.realpath(path) if os.path.islink(path) else path

    def get_access(self, path: str) -> Access | None:
        return permissions.read(path)

    def identify_open_file(self, file: files.Reader) -> tuple[int, int, int]:
        """A rename sets the change time. Inode numbers are reused, and on FUSE do not last."""
        return file.status.st_size, file.status.st_mtime_ns, file.status.st_ctime_ns

    def map_open_file(self, file: files.Reader) -> memoryview:
        return file.map()

    def read_spans(self, file: files.Reader, spans: Sequence[Span]) -> int:
        return file.read_spans(spans)

    def capabilities_at(self, path: str) -> dict[str, bool]:
        mount = files.mount_to_write(path)
        is_exclusive = self._locking and mount.locks_hold_everywhere
        return {"atomic_rename": mount.can_rename, "exclusive_commits": is_exclusive}

    def lock_dir(self, path: str) -> contextlib.AbstractContextManager[object]:
        if not (self._locking and mounts.mount_of(path).can_lock):
            return contextlib.nullcontext()
        return holding(path, self._lock_seconds)

    def link_file(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS and not files.mount_to_write(target).is_bucket:
                raise
            raise errors.UnimplementedError("this filesystem has no hard links") from error

    def sync_dir(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            files.sync_descriptor(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Nothing to sync.
                raise
        finally:
            os.close(descriptor)

    sync_file = sync_dir
