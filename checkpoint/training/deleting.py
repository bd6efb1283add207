"""Deleting checkpoints. Everything in a run's folder that was ever whole is deleted here.

1. One write of the state file takes the checkpoint off the list and notes it as `deleting`.
2. Its index is deleted, if that note still stands and the index is the one that was judged.
3. Once that is durable, its other files are deleted, and then the note.

So after a kill a checkpoint is whole or gone, and the note says whose the remaining files are.
"""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, progress
from tffs.checkpoint.formats.listing import Source, split_name
from tffs.checkpoint.reading.sources import check_outside_archives, locate
from tffs.checkpoint.training import catalog, history, state_file
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training.catalog import SavedCheckpoint, name_of
from tffs.checkpoint.training.folder import Folder
from tffs.checkpoint.training.state_file import FolderState
from tffs.registry import filesystem_for
from tffs.vfs import atomic, removal
from tffs.vfs.stamp import Stamp, current_stamp

_log = logging.getLogger("tffs")


class Deletion(NamedTuple):
    """One checkpoint's files, as they were seen."""

    name: str
    key_file: str
    """The file whose removal ends the checkpoint. It may be gone already."""
    stamp: Stamp | None
    """That file's version. None if it is gone, or if the user named it and it is unreadable."""
    files: list[str]
    """All that exist, the key file first."""


def plan(folder: Folder, source: Source, stamp: Stamp | None) -> Deletion:
    files = [uri.join(folder.directory, name) for name in folder.files_of(source)]
    return Deletion(name_of(source), catalog.key_file(source, folder.children), stamp, files)


def carry_out(
    directory: str, deletions: Sequence[Deletion], reason: str
) -> dict[str, errors.TffsError]:
    """Does steps 2 and 3. Returns, by name, why any was refused: a conflict, or no permission."""
    refusals: dict[str, errors.TffsError] = {}
    pending = list(deletions)

    def change(state: FolderState) -> None:
        fresh = state
        while pending:  # A retry must not delete again: the names may have been reused.
            if len(pending) < len(deletions) and not state_file.is_locked(directory):
                fresh = state_file.read_folder_state(directory, strict=False)
            deletion = pending.pop(0)
            try:
                if fresh.stamp is not None and deletion.name not in fresh.deleting:
                    raise _changed(deletion)
                _delete_files(deletion, reason)
            except (errors.ConflictError, errors.PermissionDeniedError) as error:
                refusals[deletion.name] = error
                _log.warning("Did not delete %s: %s", deletion.name, error)
        for deletion in deletions:
            if deletion.name not in refusals and deletion.name in state.deleting:
                state.drop_notes(deletion.name)
        is_placeholder = list(state.times.values()) == [None] and state.is_ours
        if is_placeholder and not state.set_aside and not locate(directory, state.latest or ""):
            state.times.clear()  # The entry was only there to carry the notes.

    if deletions:
        state_file.update_state(directory, change, strict=False)
    return refusals


def _delete_files(deletion: Deletion, reason: str) -> None:
    url, fs = deletion.key_file, filesystem_for(deletion.key_file)
    started, size = time.monotonic(), _size_of(deletion) if progress.is_logged() else 0
    if deletion.stamp is not None:
        if not atomic.delete_if_unchanged(fs, url, deletion.stamp, reason) and fs.is_file(url):
            raise _changed(deletion)
    elif url in deletion.files:
        removal.delete_files(fs, [url], reason)
    elif fs.is_file(url):
        raise _changed(deletion)
    fs.sync_dir(uri.split(url)[0])
    removal.delete_files(fs, [file for file in deletion.files if file != url], reason)
    progress.log_done(
        "Deleted checkpoint", uri.join(uri.split(url)[0], deletion.name), size, started
    )


def _size_of(deletion: Deletion) -> int:
    fs = filesystem_for(deletion.key_file)

    def measure(url: str) -> int:
        try:
            return fs.stat(url).length
        except errors.TffsError:  # A log line must not stop a deletion.
            return 0

    return sum(fs.run_requests(measure, deletion.files))


def _changed(deletion: Deletion) -> errors.ConflictError:
    cause = "another process changed this checkpoint or the run's history meanwhile; try again"
    return errors.ConflictError(cause, deletion.key_file)


def delete_checkpoint(path: uri.PathLike, *, dry_run: bool = False) -> list[str]:
    """Deletes the one checkpoint with exactly this prefix, and returns its files.

    If it is interrupted, the checkpoint is whole or gone, and calling it again finishes the job.
    """
    prefix = paths.destination(path)
    directory, name = uri.split(paths.absolute(prefix))
    check_outside_archives(directory)
    deletion = _plan_exactly(folders.look(directory), name, prefix)

    def change(folder: Folder) -> None:
        nonlocal deletion
        deletion = _plan_exactly(folder, name, prefix)
        history.call_off_deletions(folder)
        if folder.state.stamp is not None:
            _take_off_the_list(folder, deletion.name)

    if not dry_run:
        folders.update(directory, change, strict=False)
        for refusal in carry_out(directory, [deletion], "its deletion was asked for").values():
            raise refusal
    return [prefix.removesuffix(name) + uri.split(url)[1] for url in deletion.files]


def _plan_exactly(folder: Folder, name: str, typed: str) -> Deletion:
    base = listing.without_shard_suffix(name)
    found = listing.find_checkpoints(folder.directory, folder.children, {name, base}.__contains__)
    matches = [source for source in found if name in (name_of(source), base)]
    if name in folder.files.data:  # With no index, these are what an interrupted deletion left.
        matches = [Source(uri.join(folder.directory, name))]
    if len(matches) != 1:
        if folder.children.get(name):
            raise paths.names_a_folder(typed)
        raise errors.NotFoundError(
            "no checkpoint has exactly this prefix; `tffs list` shows those in a folder", typed
        )
    deletion = plan(folder, matches[0], None)
    if deletion.key_file not in deletion.files:
        return deletion
    try:
        stamp = current_stamp(filesystem_for(folder.directory), deletion.key_file)
    except (errors.PermissionDeniedError, errors.FailedPreconditionError):
        stamp = None
    return deletion._replace(stamp=stamp)


def _take_off_the_list(folder: Folder, name: str) -> None:
    """If it was the latest, the newest survivor takes its place."""
    state, spellings = folder.state, {name, listing.without_shard_suffix(name)}
    was_latest = state.latest in spellings
    state.times = {entry: at for entry, at in state.times.items() if entry not in spellings}
    state.deleting.add(name)
    if was_latest and (survivor := _newest_survivor(folder, name)):
        history.make_latest(state, survivor)
    if was_latest and (state.times or state.set_aside):
        state.set_aside.add(name)  # Or else a kill now would leave it the latest by the listing.


def _newest_survivor(folder: Folder, name: str) -> SavedCheckpoint | None:
    """Returns the next latest, from the same series if it can. None leaves that to the list."""
    series = split_name(name)[0]
    line = [one for one in (folder.line(series) if series else []) if name_of(one) != name]
    if not line and not folder.state.times:
        line = [one for one in folder.checkpoints() if name_of(one) != name]
        others = [saved for saved in folder.describe(line) if not saved.is_set_aside]
        return max(others, key=lambda saved: (saved.step or 0, saved.time), default=None)
    return next(iter(folder.describe(line[-1:])), None)
