"""Publishing and deleting files on the condition that nobody else has changed them.

A store's conditional requests are used where it has them. Elsewhere the file is compared under its
folder's lock. With neither, two racing writers can both succeed, in turn.
"""

import contextlib
import logging
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tffs import errors, uri
from tffs.ops import Access, Bytes
from tffs.vfs import drafts, removal
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import Stamp, current_stamp

_Stamps = Mapping[str, Stamp | None]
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
    try:
        if fs.supports("put_if_version"):
            fs.put_if_version(url, content, base.version if base else None)
        else:
            draft, guard = _choose_draft(fs, url, draft_url), partial(_unchanged, fs)
            with _upload(fs, url, draft, base, len(content), access, guard) as upload:
                upload.write(content)
    except errors.TffsError:
        if not _has_landed(fs, url, content):
            raise
    fs.sync_dir(_parent(url))


@contextlib.contextmanager
def upload_if_unchanged(
    fs: Dispatcher,
    url: str,
    base: Stamp | None,
    size: int | None = None,
    access: Access | None = None,
    rivals: _Stamps | None = None,
) -> Iterator[PartWriter]:
    """As `write_if_unchanged`, for a streamed file, which leaving `with` publishes.

    It takes the folder's lock itself, at the end. `rivals` are other files that must be unchanged.
    """
    if base is not None and not can_replace(fs, url):
        raise cannot_replace(url)
    draft = _choose_draft(fs, url)
    others = {rival: stamp for rival, stamp in (rivals or {}).items() if rival != url}

    @contextlib.contextmanager
    def committing(expected: _Stamps) -> Iterator[None]:
        with locked(fs, _parent(url)):
            stale_drafts = _drafts_of(fs, url) - {draft} if draft and has_lock(fs, url) else set()
            with _unchanged(fs, {**others, **expected}):
                yield
            fs.sync_dir(_parent(url))
            removal.delete_quietly(fs, stale_drafts, "an earlier write of this file never finished")

    with _upload(fs, url, draft, base, size, access, committing) as upload:
        yield upload


@contextlib.contextmanager
def _upload(
    fs: Dispatcher,
    url: str,
    draft: str | None,
    base: Stamp | None,
    size: int | None,
    access: Access | None,
    guard: Callable[[_Stamps], contextlib.AbstractContextManager[None]],
) -> Iterator[PartWriter]:
    """Writes the draft and renames it, or without one writes the file itself.

    The step that publishes runs inside `guard`, which gets what the back end does not compare.
    """
    is_new, version = base is None, base.version if base else None
    if not is_new:
        access = access or fs.get_access(url)
    try:
        if draft:
            upload = drafts.new_upload(fs, url, draft, size, access, is_new, guard({url: base}))
            committing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        elif version and fs.supports("new_upload_if_version"):
            upload, committing = fs.new_upload_if_version(url, size, version), guard({url: base})
        else:
            upload = fs.new_upload(url, size, is_new, access)
            committing = guard({} if is_new else {url: base})
        try:
            yield upload
            with committing:
                upload.commit()
        finally:
            upload.abort()
    except errors.AlreadyExistsError as error:
        raise changed(url) from error


def _choose_draft(fs: Dispatcher, url: str, wanted: str | None = None) -> str | None:
    """Returns None unless the back end publishes by renaming."""
    if fs.supports("put_if_version") or not fs.capabilities_at(url).atomic_rename:
        return None
    return wanted or drafts.beside(url, _draft_prefix(url))


def _draft_prefix(url: str) -> str:
    return f"{drafts.PREFIX}{zlib.crc32(os.fsencode(uri.split(url)[1])):08x}"


def _drafts_of(fs: Dispatcher, url: str) -> set[str]:
    """Drafts of a file whose writers are dead, or will meet a conflict once we publish it."""
    names = filter(drafts.NAME.fullmatch, fs.children(_parent(url), _draft_prefix(url)))
    return {uri.join(_parent(url), name) for name in names}


def _has_landed(fs: Dispatcher, url: str, content: Bytes) -> bool:
    """Whether a request that failed took effect, as when only its reply was lost."""
    with contextlib.suppress(errors.TffsError):
        return can_replace(fs, url) and fs.read_file(url) == content
    return False


@contextlib.contextmanager
def _unchanged(fs: Dispatcher, expected: _Stamps) -> Iterator[None]:
    """Runs the block, or raises `ConflictError` if any of the files has changed."""
    for url, stamp in expected.items():
        if current_stamp(fs, url) != stamp:
            raise changed(url)
    yield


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
            with _unchanged(fs, {url: stamp}):
                fs.delete_file(url)
    except (errors.ConflictError, errors.NotFoundError):
        return False
    _log.info("Deleted %s: %s", uri.redact(url), reason)
    return True


def _parent(url: str) -> str:
    return uri.split(url)[0]
