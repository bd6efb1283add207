"""Reading a file's mode, owner and access control list, and giving them to a new file."""

import contextlib
import os
import stat
import struct

from tffs.ops import Access

_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")  # Tag, rights and id, after a header of four bytes.
_ACL_MASK, _ACL_OTHER = 0x10, 0x20


def read(path: str) -> Access | None:
    """Returns None unless the path leads to a regular file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _access(path, status) if stat.S_ISREG(status.st_mode) else None


def share_with_writers(descriptor: int, directory: str) -> None:
    """Opens a new, private file to those who may change its folder, and to nobody else."""
    with contextlib.suppress(OSError):
        status = os.stat(directory)
        writers = status.st_mode & 0o222 | 0o200
        if (writers, status.st_uid) != (0o200, os.geteuid()):  # Else it is right as it was created.
            apply(descriptor, _access(directory, status)._replace(mode=writers | writers << 1))


def _access(path: str, status: os.stat_result) -> Access:
    acl = None
    with contextlib.suppress(OSError, AttributeError):  # It has none, or this is not Linux.
        acl = os.getxattr(path, _ACL)
    return Access(status.st_mode & 0o777, status.st_uid, status.st_gid, acl)


def apply(descriptor: int, access: Access) -> None:
    """Opens up a file that was created private. A step that is refused leaves it more private."""
    status, mode = os.fstat(descriptor), access.mode
    if access.group not in (-1, status.st_gid):
        try:
            os.fchown(descriptor, -1, access.group)
        except OSError:  # Each member of either group gets only the rights that both had.
            shared = 0 if access.acl else mode >> 3 & mode & 0o7
            mode, access = mode & 0o700 | shared << 3 | shared, access._replace(acl=None)
    if access.acl:
        try:
            os.setxattr(descriptor, _ACL, _with_mode(access.acl, mode))
        except (OSError, AttributeError):
            mode &= 0o700
    elif access.group != -1:
        with contextlib.suppress(OSError, AttributeError):
            os.removexattr(descriptor, _ACL)  # The one that it inherited from the folder.
    with contextlib.suppress(OSError):  # Not every filesystem has modes.
        if status.st_mode & 0o777 != mode:
            os.fchmod(descriptor, mode)
    with contextlib.suppress(OSError):  # Only root may give a file away.
        if access.owner not in (-1, status.st_uid):
            os.fchown(descriptor, access.owner, -1)


def _with_mode(acl: bytes, mode: int) -> bytes:
    """Setting a list sets the mode too, so the list must grant no more than `mode`."""
    rights = {_ACL_MASK: mode >> 3 & 0o7, _ACL_OTHER: mode & 0o7}
    entries = _ACL_ENTRY.iter_unpack(acl[4:])
    return acl[:4] + b"".join(_ACL_ENTRY.pack(t, rights.get(t, r), who) for t, r, who in entries)
