"""Choosing who may read a new file: nobody who could not read what it replaces or copies."""

import contextlib
import io
import os
import re
from collections.abc import Iterable

from tffs.ops import Access

_GROUP, _OTHERS = 0o070, 0o007
_GROUP_READ, _OTHERS_READ = 0o040, 0o004


def for_new_file(
    replaced: Iterable[Access | None], sources: Iterable[Access | None] = ()
) -> Access | None:
    """The access of the replaced files, or else of the sources, less what any of them denies.

    Returns None if there are neither: the back end's default is then right.
    """
    kept = [access for access in replaced if access]
    if not (originals := kept + [access for access in sources if access]):
        return None
    result = originals[0]
    mode = result.mode if kept else result.mode & ~_umask()
    if not kept and all(map(_is_public, originals)):  # It belongs to whoever makes the copy.
        return Access(mode, -1, -1)
    for other in originals[1:]:
        if (other.group, other.acl) == (result.group, result.acl):
            mode &= ~(0 if other.mode & _GROUP_READ else _GROUP)
            mode &= ~(0 if other.mode & _OTHERS_READ else _OTHERS)
        elif not _is_public(other):
            mode &= ~(_GROUP | _OTHERS)
    return result._replace(mode=mode)


def of_stream(stream: object) -> Access | None:
    """The access of an open local pipe or device, which `get_access` does not describe."""
    if not isinstance(stream, io.FileIO):
        return None
    status = os.fstat(stream.fileno())
    return Access(status.st_mode & 0o777, status.st_uid, status.st_gid)


def narrow_folder(copy: str, original: str) -> None:
    """Takes from a local folder the rights that its original denies to the group and to others."""
    ours, theirs = os.stat(copy), os.stat(original)
    allowed = theirs.st_mode
    if ours.st_gid != theirs.st_gid:  # A member of either group gets only the rights of both.
        allowed = (allowed >> 3 & allowed & _OTHERS) * 0o011
    if denied := ours.st_mode & ~allowed & (_GROUP | _OTHERS):
        with contextlib.suppress(OSError):  # Not every filesystem has modes.
            os.chmod(copy, ours.st_mode & 0o7777 & ~denied)


def _is_public(access: Access) -> bool:
    return bool(access.mode & _GROUP_READ and access.mode & _OTHERS_READ)


def _umask() -> int:
    """`os.umask` cannot read the mask without changing it for every thread."""
    with contextlib.suppress(OSError), io.FileIO("/proc/self/status") as status:
        if found := re.search(rb"Umask:\s*([0-7]+)", status.read(4096)):
            return int(found[1], 8)
    return 0o022
