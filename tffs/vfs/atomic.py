"""Publishing and deleting files on the condition that nobody else has changed them.

A store's conditional requests are used where it has them. Elsewhere the file is compared under its
folder's lock. With neither, two racing writers can both succeed, in turn.
"""

import contextlib
import logging
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from functools import partial

from tffs import errors, uri
from tffs.ops import Access, Bytes
from tffs.vfs import drafts, removal
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import Stamp, current_stamp

_log = logging.getLogger("tffs")
_lock_holders: set[tuple[int, int, str]] = set()


def can_replace(fs: Dispatcher, url: str) -> bool:
    """Whether the file can be replaced in one step."""
    capabilities = fs.capabilities_at(url)
    return fs.supports("put_if_version") or capabilities.atomic_rename or capabilities.atomic_write


def cannot_replace(url: str) -> errors.FailedPreconditionError:
    return errors.FailedPreconditionError(
        "it exists, and this storage has no atomic way to replace it, so a crash could lose both "
        "the old and the new; write to a new name, or delete it first. If a plugin's rename or "
        "write is atomic, set its atomic_rename or atomic_write",
        url,
    )


def has_lock(fs: Dispatcher, url: str) -> bool:
    """Whether `locked` really keeps other writers away from this file."""
    return fs.supports("lock_dir") and fs.capabilities_at(url).exclusive_commits


@contextlib.contextmanager
def locked(fs: Dispatcher, directory: str) -> Iterator[None]:
    """Holds a folder's lock, if the back end has locks. It is not reentrant."""
    if not fs.supports("lock_dir"):
        yield
        return
    holder = os.getpid(), threading.get_ident(), directory
    if holder in _lock_holders:  # This thread would wait for itself.
        raise errors.FailedPreconditionError(
            "a signal handler interrupted a commit to this folder, and so cannot change it; "
            "have the handler set a flag, and save from the training loop",
            directory,
        )
    try:
        _lock_holders.add(holder)
        with fs.lock_dir(directory):
            yield
    finally:
        _lock_holders.discard(holder)


def create_folder(fs: Dispatcher, directory: str) -> None:
    """Creates a folder durably. Existing ancestors are synced too, as their maker may not have."""
    if fs.capabilities.implicit_directories:
        return
    fs.recursively_create_dir(directory)
    while (parent := uri.split(directory)[0]) != directory:
        with contextlib.suppress(errors.PermissionDeniedError):  # Then we did not change it.
            fs.sync_dir(parent)
        directory = parent


def write_if_unchanged(
    fs: Dispatcher,
    url: str,
    content: Bytes,
    base: Stamp | None,
    access: Access | None = None,
    draft_url: str | None = None,
) -> None:
    """Publishes a small file durably, or raises `ConflictError` if it is no longer `base`.

    The caller holds the folder's lock. Without `access`, a replacement keeps the old file's. Where
    `can_replace` is false, the file is written in place and a crash can cut it.
    """
    if fs.supports("put_if_version"):
        with _unless_it_landed(fs, url, content):
            fs.put_if_version(url, content, base.version if base else None)
    else:
        with _Replacement(fs, url, base, len(content), access, draft_url) as replacement:
            replacement.upload.write(content)
            replacement.finish_draft()
            if replacement.needs_comparison:
                _check_unchanged(fs, {url: base})
            with _unless_it_landed(fs, url, content):
                replacement.publish()
    fs.sync_dir(_parent(url))


@contextlib.contextmanager
def upload_if_unchanged(
    fs: Dispatcher,
    url: str,
    base: Stamp | None,
    size: int | None = None,
    access: Access | None = None,
    rivals: Mapping[str, Stamp | None] | None = None,
) -> Iterator[PartWriter]:
    """As `write_if_unchanged`, for a streamed file, which leaving `with` publishes.

    It takes the folder's lock itself, at the end. `rivals` are other files that must be unchanged.
    """
    if base is not None and not can_replace(fs, url):
        raise cannot_replace(url)
    with _Replacement(fs, url, base, size, access) as replacement:
        yield replacement.upload
        replacement.finish_draft()
        with locked(fs, _parent(url)):
            stale_drafts = replacement.other_drafts()
            expected = {**(rivals or {}), url: base}
            if not replacement.needs_comparison:
                del expected[url]
            _check_unchanged(fs, expected)
            replacement.publish()
            fs.sync_dir(_parent(url))
            removal.delete_quietly(fs, stale_drafts, "an earlier write of this file never finished")


class _Replacement:
    """A file's next content: a draft that is renamed, or else an upload to the file itself."""

    def __init__(
        self,
        fs: Dispatcher,
        url: str,
        base: Stamp | None,
        size: int | None,
        access: Access | None,
        draft_url: str | None = None,
    ) -> None:
        self._fs, self._url, self._is_new = fs, url, base is None
        self._draft_prefix = f"{drafts.PREFIX}{zlib.crc32(os.fsencode(uri.split(url)[1])):08x}"
        self._draft_url: str | None = None
        self.needs_comparison = True
        if base is not None:
            access = access or fs.get_access(url)
        if fs.capabilities_at(url).atomic_rename and not fs.supports("put_if_version"):
            draft_url = draft_url or uri.join(_parent(url), drafts.new_name(self._draft_prefix))
            self.upload = fs.new_upload(draft_url, size, True, access)
            self.upload.after_commit.append(partial(setattr, self, "_draft_url", draft_url))
        elif base and base.version and fs.supports("new_upload_if_version"):
            self.upload = fs.new_upload_if_version(url, size, base.version)
        else:
            self.needs_comparison = not self._is_new  # A new file's upload is exclusive.
            try:
                self.upload = fs.new_upload(url, size, self._is_new, access)
            except errors.AlreadyExistsError as error:
                raise changed(url) from error

    def finish_draft(self) -> None:
        """Does the slow part that needs no lock."""
        if self.upload.url != self._url:
            self.upload.commit()

    def other_drafts(self) -> list[str]:
        """Drafts of this file whose writers are dead, or will meet a conflict once we publish."""
        if not (self._draft_url and has_lock(self._fs, self._url)):
            return []
        directory = _parent(self._url)
        names = filter(drafts.NAME.fullmatch, self._fs.children(directory, self._draft_prefix))
        return [url for name in names if (url := uri.join(directory, name)) != self._draft_url]

    def publish(self) -> None:
        fs, draft = self._fs, self._draft_url
        if draft is None:
            self.upload.commit()
        elif self._is_new and self._link(draft):
            fs.delete_file(draft)
        else:
            fs.rename_file(draft, self._url)
        self._draft_url = None

    def _link(self, draft: str) -> bool:
        """Unlike a rename, a link cannot replace what a writer without the lock has just made."""
        if self._fs.supports("link_file") and not self._fs.is_link(self._url):
            with contextlib.suppress(errors.UnimplementedError):
                self._fs.link_file(draft, self._url)
                return True
        return False

    def __enter__(self) -> "_Replacement":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.upload.abort()
        self.upload.after_commit.clear()
        if self._draft_url:
            removal.delete_quietly(self._fs, [self._draft_url], "it was never published")
        if isinstance(error, errors.AlreadyExistsError):
            raise changed(self._url) from error


@contextlib.contextmanager
def _unless_it_landed(fs: Dispatcher, url: str, content: Bytes) -> Iterator[None]:
    """Swallows the failure of a request that took effect, as when only its reply was lost."""
    try:
        yield
    except errors.TffsError:
        with contextlib.suppress(errors.TffsError):
            if can_replace(fs, url) and fs.read_file(url) == content:
                return
        raise


def _check_unchanged(fs: Dispatcher, expected: Mapping[str, Stamp | None]) -> None:
    for url, stamp in expected.items():
        if current_stamp(fs, url) != stamp:
            raise changed(url)


def changed(url: str) -> errors.ConflictError:
    cause = "another process changed it meanwhile, and nothing was published; try again"
    return errors.ConflictError(cause, url)


def delete_if_unchanged(fs: Dispatcher, url: str, stamp: Stamp, reason: str) -> bool:
    """Deletes a file and logs why. Returns False if it has changed or gone since `stamp`.

    The caller holds the folder's lock.
    """
    try:
        if stamp.version and fs.supports("delete_if_version"):
            fs.delete_if_version(url, stamp.version)
        else:
            _check_unchanged(fs, {url: stamp})
            fs.delete_file(url)
    except (errors.ConflictError, errors.NotFoundError):
        return False
    _log.info("Deleted %s: %s", uri.redact(url), reason)
    return True


def _parent(url: str) -> str:
    return uri.split(url)[0]
