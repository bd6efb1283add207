"""A run's history: rolling back, admitting a save, and keeping the state file's list right.

Each change is one conditional write of the state file, so a kill leaves the old history or the new.
"""

import logging
import time
from collections.abc import Mapping

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths
from tffs.checkpoint.formats.listing import Source, split_name
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training import state_file
from tffs.checkpoint.training.catalog import SavedCheckpoint, name_of, step_of
from tffs.checkpoint.training.folder import Folder
from tffs.checkpoint.training.state_file import FolderState
from tffs.registry import filesystem_for

_log = logging.getLogger("tffs")


def roll_back(directory: str, series: str, step: int, *, must_last: bool = True) -> None:
    """Makes `step` the latest, even if it was set aside itself, and sets later steps aside.

    Without a lock, a deletion that was sent can arrive at any time, and some stores ignore its
    condition. So its step is refused if it `must_last`, as it need not when a later save follows.
    """
    newly_aside: list[int] = []

    def change(folder: Folder) -> None:
        state, members = folder.state, folder.describe(folder.series(series))
        target = next((saved for saved in reversed(members) if saved.step == step), None)
        if target is None:
            raise no_such_step(folder, series, step)
        if target.fault:
            cause = f"step {step} is damaged ({target.fault}); roll back to another"
            raise errors.DataLossError(cause, directory)
        is_doomed = target.name in state.deleting | state.called_off
        if must_last and is_doomed and not state_file.is_locked(directory):
            raise errors.FailedPreconditionError(
                f"a process has begun to delete step {step}, and may yet finish; roll back to "
                f"another, or call restore({step}) and save the next step, which goes back too",
                directory,
            )
        later = [prefix for prefix in folder.resumable(series) if step_of(prefix) > step]
        newly_aside[:] = map(step_of, later)
        state.set_aside.update(uri.split(prefix)[1] for prefix in later)
        state.set_aside.discard(target.name)
        state.times = {name: at for name, at in state.times.items() if name not in state.set_aside}
        state.unlisted.update(
            s.name for s in members if not s.is_preserved and s.name not in state.times
        )
        if state.stamp is None:  # In a new state file, whatever is unlisted would be preserved.
            relist(state, series, {s.name: s.time for s in members if (s.step or 0) <= step})
        call_off_deletions(folder)
        make_latest(state, target)
        # If TensorFlow rewrites the file and drops the notes, these then count as preserved.
        state.preserve_until(max((s.time for s in members if s.name in state.set_aside), default=0))

    folder = folders.look(directory)
    if not folder.children:
        raise no_such_step(folder, series, step)
    folders.update(directory, change)
    if newly_aside:
        place = uri.redact(directory)
        _log.warning("Rolled %s back to step %d, and set aside %s", place, step, newly_aside)


def needs_rollback(
    directory: str, series: str, step: int, restored_step: int | None, seen: Folder | None = None
) -> bool:
    """Whether the run must go back to `restored_step` before `step` is saved. Raises to refuse it.

    `restored_step` is what the manager has restored, if that was not the latest. `seen` is a
    look at the folder that the caller has just taken.
    """
    files = seen.files if seen else listing.sort_files(folders.scan(directory))
    numbered = map(split_name, (*files.indexes, *files.data, *files.others))
    if not any(name == series and (number or 0) > step for name, number in numbered):
        return False  # The usual case needs no state file.
    latest = max(map(step_of, (seen or folders.look(directory)).resumable(series)), default=step)
    if latest <= step:
        return False
    if restored_step is not None and restored_step <= step:
        return True
    raise SaveBelowLatestError(
        f"step {step} is below the latest, step {latest}, so nothing was saved. Call restore() to "
        "resume the run, rollback(STEP) to go back to an earlier step, or use a new folder",
        directory,
    )


class SaveBelowLatestError(errors.FailedPreconditionError):
    """A manager refused a save that would not have been the run's latest."""


def note_saving(prefix: str, seen: Folder | None = None) -> None:
    """Notes a sharded save on a store, so that its files can be cleared if it is killed."""
    directory, name = uri.split(prefix)

    def change(folder: Folder) -> None:
        if folder.state.times and name not in folder.files.data:
            folder.state.saving.add(name)

    if filesystem_for(directory).capabilities.remote:
        folders.update(directory, change, strict=False, seen=seen)


def no_such_step(folder: Folder, series: str, step: int) -> errors.NotFoundError:
    steps = [step_of(prefix) for prefix in reversed(folder.resumable(series))]
    cause = f"there is no checkpoint of step {step}; the latest are {steps[:10]}"
    return errors.NotFoundError(cause, folder.directory)


def catch_up(folder: Folder, series: str) -> None:
    """Lists the latest in tffs's own state file, if its save was killed before it could."""

    def change(folder: Folder) -> None:
        for saved in folder.describe(_unlisted_latest(folder, series)):
            if not saved.fault:
                make_latest(folder.state, saved)

    if _unlisted_latest(folder, series):
        try:
            folders.update(folder.directory, change)
        except errors.TffsError as error:  # A reader may have no right to write.
            _log.warning("The state file does not name the latest checkpoint: %s", error)


def _unlisted_latest(folder: Folder, series: str) -> list[Source]:
    state = folder.state
    if not state.is_ours or split_name(state.latest or "")[0] != series:
        return []
    return [source for source in folder.line(series)[-1:] if name_of(source) != state.latest]


def add_to_state(prefix: str, seen: FolderState | None = None) -> None:
    """Makes a checkpoint the latest in its folder's state file, which is created if need be.

    A step below its series' latest changes nothing, since only a rollback may take a run back.
    `seen` is the state as the caller has read it.
    """
    directory, name = uri.split(paths.absolute(prefix))
    series, step = split_name(name)

    def change(folder: Folder) -> None:
        line = [] if series is None else folder.line(series)
        if all(step_of(source.prefix) <= (step or 0) for source in line):
            record_save(folder.state, name, time.time())

    folders.update(directory, change, seen=Folder(directory, seen) if seen else None)


def record_save(state: FolderState, name: str, saved_at: float) -> None:
    """Lists a new checkpoint as the latest. Notes on an older one of that name no longer apply."""
    state.drop_notes(name)
    state.put_last(name, saved_at)


def make_latest(state: FolderState, saved: SavedCheckpoint) -> None:
    """Lists a checkpoint as the latest. If it is preserved it stays so."""
    if saved.is_preserved:  # To TensorFlow, a time that is not after the mark means preserved.
        state.last_preserved = state.last_preserved or 1.0
        state.times.pop(saved.name, None)
        state.times[saved.name] = state.last_preserved
    else:
        state.put_last(saved.name, state.times.get(saved.name) or saved.time)


def call_off_deletions(folder: Folder) -> None:
    """Stops a concurrent prune, whose verdicts rest on the history as it was."""
    half_deleted = folder.files.data.keys() - folder.files.indexes
    folder.state.call_off(folder.state.deleting - half_deleted)


def relist(state: FolderState, series: str, times: Mapping[str, float | None]) -> None:
    """Replaces a series' entries, and drops any that point into another folder."""
    others = {
        name: at
        for name, at in state.times.items()
        if "/" not in name and split_name(name)[0] != series
    }
    latest, before, state.times = state.latest, state.times, dict(others)
    for name, saved_at in times.items():
        if before.get(name) is None:
            state.put_last(name, saved_at)
        else:  # The listed time also says whether the checkpoint is preserved.
            state.times[name] = before[name]
    if latest in others:
        state.times[latest] = state.times.pop(latest)
