"""Learning what a mount can do, from the kernel's table of mounts and one small probe file.

A FUSE mount without hard links is taken for a bucket: gcsfuse, rclone, s3fs, blobfuse, Mountpoint
for S3 and Google Drive all are. Those upload a file at each sync or close, and stream it only while
it is written in order.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tffs.vfs import drafts


class Mount(NamedTuple):
    can_rename: bool = True
    can_lock: bool = True
    locks_hold_everywhere: bool = True
    """A lock also keeps out the other hosts that may have mounted the same storage."""
    is_bucket: bool = False


class _Entry(NamedTuple):
    """What the table of mounts says."""

    type: str = ""
    source: str = ""
    options: str = ""
    place: str = ""


_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)
# The options with which NFS, Lustre and SMB keep locks to one host.
_HOST_ONLY_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
_learnt: dict[tuple[int, _Entry], Mount] = {}


def mount_of(directory: str) -> Mount:
    """Describes the mount on which a directory is, or would be created. Each is probed once."""
    directory, device = _nearest_folder(directory)
    entry = _entry_of(device)
    if (device, entry) not in _learnt:  # A device's number alone is reused by a later mount.
        try:
            _learnt[device, entry] = _learn(directory, entry)
        except OSError:
            if _is_fuse(entry):  # A wrong guess could cost a checkpoint here.
                raise
            return Mount()  # A full or read-only disk, which the caller's own write will report.
    return _learnt[device, entry]


def _nearest_folder(path: str) -> tuple[str, int]:
    """Returns the path, or else its nearest ancestor that is a directory, and that one's device."""
    while (parent := os.path.dirname(path)) != path:
        with contextlib.suppress(OSError):
            return path, os.stat(path + "/").st_dev  # With the slash, only a directory passes.
        path = parent
    return path or ".", os.stat(path or ".").st_dev


def _entry_of(device: int) -> _Entry:
    if os.major(device) == 0:  # A real disk has a number of its own, and needs no look-up.
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as table:
            number = b" 0:%d " % os.minor(device)
            for line in table:
                if number in line[:32]:
                    where, _, what = os.fsdecode(line).rstrip("\n").partition(" - ")
                    kind, source, options = what.split(" ", 2)
                    return _Entry(kind, source, options, where)
    return _Entry()


def _is_fuse(entry: _Entry) -> bool:
    """`fuseblk` is a local disk, and `fuse-overlayfs` a container's root."""
    return entry.type.partition(".")[0] == "fuse" and entry.type != "fuse.fuse-overlayfs"


def _learn(directory: str, entry: _Entry) -> Mount:
    if entry.source == "mountpoint-s3":  # By default it could not delete the probe.
        return Mount(can_rename=False, can_lock=False, locks_hold_everywhere=False, is_bucket=True)
    first, second = (os.path.join(directory, drafts.new_name()) for _ in range(2))
    try:
        with open(first, "xb", buffering=0) as file:
            file.write(b"?")  # rclone uploads an empty file only some time after its close.
            can_lock = _succeeds(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_forwarded = not (_is_fuse(entry) and _kernel_holds_lock(file.fileno()))
        has_links = _succeeds(os.link, first, second)
        if has_links:
            os.unlink(second)
        try:
            os.rename(first, second)
            can_rename = True
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            can_rename = False
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                os.unlink(path)
    is_bucket = not has_links and (_is_fuse(entry) or not can_rename)
    can_lock = can_lock and not is_bucket  # There a lock file would cost uploads, and stop nobody.
    is_shared = is_forwarded and _HOST_ONLY_LOCKS.isdisjoint(entry.options.split(","))
    return Mount(can_rename, can_lock, can_lock and is_shared, is_bucket)


def _succeeds(call: Callable[..., object], *arguments: object) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # That says nothing about the mount.
            raise
        return False
    return True


def _kernel_holds_lock(descriptor: int) -> bool:
    """The kernel lists a FUSE file's lock only if it has not passed it on to the filesystem."""
    with contextlib.suppress(OSError):
        return b"\nlock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
    return True
