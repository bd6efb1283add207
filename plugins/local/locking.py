"""A folder's lock: `flock` on a regular file that exists only while the lock is held.

NFS and Lustre pass a lock on to other hosts only for a regular file, never for a directory. The
holder deletes the file before it unlocks. So a waiter that gets the lock must check that the name
still leads to its file, and start again if not. A dead holder's file is simply taken over.
"""

import contextlib
import errno
import fcntl
import logging
import os
import time
from collections.abc import Iterator

from tffs import errors
from tffs.plugins.local import permissions
from tffs.runtime import parallel
from tffs.vfs import drafts

NAME = drafts.PREFIX + "lock"
WAIT_SECONDS = 600.0

_WARN_AFTER_SECONDS = 3.0
_LONGEST_PAUSE = 0.05
_OPEN = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK  # NFS locks only a file that may be written.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_log = logging.getLogger("tffs")


@contextlib.contextmanager
def holding(directory: str, wait_seconds: float) -> Iterator[None]:
    path = os.path.join(directory, NAME)
    try:
        descriptor = _acquire(path, wait_seconds)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        # Deleting must work on a full disk, where no save can commit either.
        _log.warning("Going on without a lock on %s: %s", directory, error.strerror)
        descriptor = None
    if descriptor is None:
        yield
        return
    try:
        yield
    finally:
        try:
            with contextlib.suppress(OSError):  # Another user's, in a sticky folder; still usable.
                os.unlink(path)
        finally:  # Also after Ctrl-C, or this process's next save would wait for the lock.
            _release(descriptor)


def _acquire(path: str, wait_seconds: float) -> int:
    start, pause, has_warned = time.monotonic(), 0.001, False
    while (descriptor := _try_to_acquire(path)) is None:
        waited = time.monotonic() - start
        if waited >= wait_seconds:
            raise errors.DeadlineExceededError(
                f"another process has held this lock for {waited:.0f} s, so nothing was changed; "
                "let it finish or end it, or raise the file scheme's lock_seconds",
                path,
            )
        if waited >= _WARN_AFTER_SECONDS and not has_warned:
            _log.warning("Waiting up to %g s for another process to unlock %s", wait_seconds, path)
            has_warned = True
        parallel.pause(pause := min(2 * pause, _LONGEST_PAUSE))
    return descriptor


def _try_to_acquire(path: str) -> int | None:
    """Returns the locked descriptor, or None if another process is in the way."""
    if (descriptor := _open_or_create(path)) is None:
        return None
    is_ours = False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = _is_named_by(descriptor, path)
    except OSError as error:  # SMB says EACCES for a lock that is taken.
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
            raise
    finally:
        if not is_ours:
            _release(descriptor)
    return descriptor if is_ours else None


def _open_or_create(path: str) -> int | None:
    try:
        descriptor = os.open(path, _OPEN | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        try:
            return os.open(path, _OPEN)
        except OSError as error:  # It has just gone, or its maker has yet to share it.
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EACCES):
                raise
            return None
    permissions.share_with_writers(descriptor, os.path.dirname(path))
    return descriptor


def _is_named_by(descriptor: int, path: str) -> bool:
    """Whether the path still leads to the open file."""
    status = os.fstat(descriptor)
    if status.st_nlink > 1:
        raise errors.FailedPreconditionError("it is a link to another file; delete it", path)
    if os.major(status.st_dev):  # A disk.
        return os.path.samestat(status, os.lstat(path))
    # A network mount caches `stat`, but not what a newly opened file reads. So a token decides.
    with open(os.open(path, _OPEN), "rb", buffering=0) as again:
        if not os.path.samestat(status, os.fstat(again.fileno())):
            return False
    token = os.urandom(16)
    try:
        os.pwrite(descriptor, token, 0)
        with open(path, "rb", buffering=0) as file:
            return file.read(len(token)) == token
    except OSError as error:  # Without room, or on SMB, which bars reads of a locked file.
        if error.errno not in (*_NO_ROOM, errno.EFBIG, errno.EACCES):
            raise
        return True


def _release(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
    with contextlib.suppress(OSError):  # The token is not worth an error.
        os.close(descriptor)
