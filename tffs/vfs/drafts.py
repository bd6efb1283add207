"""Drafts: files that are written under a temporary name, and published by a rename."""

import contextlib
import os
import re
import time
from collections.abc import Iterator

from tffs import errors, uri
from tffs.ops import Access
from tffs.vfs import removal
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.parts import PartWriter

PREFIX = ".tffs-"
NAME = re.compile(r"\.tffs-[0-9a-f]{16,24}\.tmp")
"""Only tffs makes such files, and nothing refers to one."""
ABANDONED_SECONDS = 24 * 3600


def new_name(prefix: str = PREFIX) -> str:
    """`prefix` may add eight hex digits to the usual one."""
    return f"{prefix}{os.urandom(8).hex()}.tmp"


def beside(url: str, prefix: str = PREFIX) -> str:
    """Returns the URL for a new draft in a file's folder."""
    return uri.join(uri.split(url)[0], new_name(prefix))


def is_abandoned(fs: Dispatcher, url: str) -> bool:
    """False too if the file is gone, or if the back end reports no times."""
    found = fs.find(url)
    return found is not None and 0 < found.mtime_nsec / 1e9 < time.time() - ABANDONED_SECONDS


def new_upload(
    fs: Dispatcher,
    url: str,
    draft: str,
    size: int | None,
    access: Access | None,
    exclusive: bool = False,
    guard: contextlib.AbstractContextManager[object] | None = None,
) -> PartWriter:
    """Returns an upload to `draft`, whose commit renames the finished file to `url`.

    Only the rename runs inside `guard`. If either fails, the draft is deleted.
    """

    def publish() -> None:
        try:
            with _naming(url, draft), guard or contextlib.nullcontext():
                if exclusive and _link(fs, draft, url):
                    fs.delete_file(draft)
                else:
                    fs.rename_file(draft, url)
        except BaseException:
            removal.delete_quietly(fs, [draft], "it was never published")
            raise

    with _naming(url, draft):
        upload = fs.new_upload(draft, size, True, access)
    upload.url = url
    upload.after_commit.append(publish)
    return upload


def _link(fs: Dispatcher, draft: str, url: str) -> bool:
    """Unlike a rename, a link cannot replace what a writer without the lock has just made."""
    if fs.supports("link_file") and not fs.is_link(url):
        with contextlib.suppress(errors.UnimplementedError):
            fs.link_file(draft, url)
            return True
    return False


@contextlib.contextmanager
def _naming(url: str, draft: str) -> Iterator[None]:
    """Makes an error name the user's file in place of its draft."""
    try:
        yield
    except errors.TffsError as error:
        if error.path == uri.redact(draft):
            error.path = uri.redact(url)
        raise
