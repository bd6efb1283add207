"""Reading and changing a folder's state file, which holds the run's history."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tffs import errors, uri
from tffs.checkpoint import messages
from tffs.checkpoint.formats import probing
from tffs.checkpoint.formats import state as state_format
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.reading import sources
from tffs.registry import filesystem_for
from tffs.runtime.retrying import retry
from tffs.vfs import atomic
from tffs.vfs.stamp import Stamp, stamp_of

_ATTEMPTS = 50
_FIRST_FIELD = b"model_checkpoint_path"
_NOTE_NAMES = ("set_aside", "unlisted", "saving", "deleting", "called_off")


@dataclass
class FolderState:
    """What a state file says, in a form that is easy to change. Checkpoints go by name."""

    times: dict[str, float | None] = field(default_factory=dict)
    """When each listed checkpoint was saved, if known. The last is the latest."""
    last_preserved: float = 0.0
    """TensorFlow's manager leaves alone whatever is not newer than this."""
    stamp: Stamp | None = None
    """None if there is no state file."""
    is_ours: bool = False
    """Whether tffs wrote the file last. TensorFlow drops the notes below."""
    set_aside: set[str] = field(default_factory=set)
    """Left behind by a rollback."""
    unlisted: set[str] = field(default_factory=set)
    """Taken off the list by tffs, and so not preserved by TensorFlow, whatever the clocks say."""
    saving: set[str] = field(default_factory=set)
    """Being saved in several files. Without an index, those are a dead save's."""
    deleting: set[str] = field(default_factory=set)
    """Being deleted."""
    called_off: set[str] = field(default_factory=set)
    """No longer to be deleted, but a request that was already sent may still arrive."""

    @property
    def latest(self) -> str | None:
        return next(reversed(self.times), None)

    @property
    def notes(self) -> dict[str, set[str]]:
        return {note: getattr(self, note) for note in _NOTE_NAMES}

    def snapshot(self) -> object:
        """Returns a value that is equal to an earlier one only if nothing has changed since."""
        return [*self.times.items()], self.last_preserved, [*map(frozenset, self.notes.values())]

    def drop_notes(self, name: str) -> None:
        for names in self.notes.values():
            names.discard(name)

    def call_off(self, names: set[str]) -> None:
        """Stops the deletions of any of these checkpoints."""
        self.called_off |= self.deleting & names
        self.deleting -= names

    def put_last(self, name: str, saved_at: float | None) -> None:
        """Lists a checkpoint as the latest, and as not preserved even if the clock is behind."""
        self.times.pop(name, None)
        if saved_at is not None:
            saved_at = max(saved_at, math.nextafter(self.last_preserved, math.inf))
        self.times[name] = saved_at

    def preserve_until(self, moment: float) -> None:
        """Raises `last_preserved`, but lets no listed checkpoint become preserved by that."""
        earlier, self.last_preserved = self.last_preserved, max(self.last_preserved, moment)
        for name, saved_at in self.times.items():
            if saved_at is not None and saved_at > earlier:
                self.times[name] = max(saved_at, math.nextafter(self.last_preserved, math.inf))

    def encode(self) -> bytes:
        names, known = list(self.times), [at for at in self.times.values() if at is not None]
        state = messages.new(
            "CheckpointState", model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
        )
        state.last_preserved_timestamp = self.last_preserved
        if known:
            state.last_preserved_timestamp = self.last_preserved or min(known) - 1
            state.all_model_checkpoint_timestamps[:] = [
                min(known) if at is None else at for at in self.times.values()
            ]
        return state_format.format_state(state, self.notes)


def read_folder_state(directory: str, *, strict: bool = True) -> FolderState:
    """An entry with a match in this folder gets its bare name, wherever it pointed.

    A state file that a crash emptied or cut lists nothing. Something else of that name raises if
    `strict`, and otherwise counts as no state file. A damaged file with notes always raises,
    since it may have set checkpoints aside.
    """
    url, content, stamp = uri.join(directory, STATE_FILE_NAME), b"", None
    try:
        content, stamp = _read_reliably(url)
        state = state_format.parse_state(content, url)
        notes = state_format.parse_notes(content, url)
    except errors.MissingBucketError:
        raise
    except errors.NotFoundError:
        return FolderState()
    except errors.FailedPreconditionError:  # A gateway's reply or a bad certificate is one too.
        if strict or not (statistics := probing.stat(url)) or not statistics.is_directory:
            raise
        return FolderState()
    except errors.DataLossError:
        is_cut = stamp and _FIRST_FIELD.startswith(content[: len(_FIRST_FIELD)].strip(b"\0\n"))
        if state_format.has_notes(content) or (strict and not is_cut):
            raise
        return FolderState(stamp=stamp if is_cut else None)
    listed, timestamps = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
    by_entry = dict(zip(listed, timestamps, strict=False))
    found = FolderState({}, state.last_preserved_timestamp, stamp)
    found.is_ours = state_format.matches_checksum(content)
    for entry in [*listed, state.model_checkpoint_path]:
        name = re.split(r"[/\\]", entry)[-1]
        source = None if name == entry else sources.locate(directory, entry)
        name = name if source and source.prefix == uri.join(directory, name) else entry
        found.times[name] = by_entry.get(entry, found.times.pop(name, None))
    for note, names in found.notes.items():
        names.update((notes or {}).get(note, ()))
    return found


def _read_reliably(url: str) -> tuple[bytes, Stamp]:
    """Reads a file with no valid checksum until two reads agree, as deletions depend on it."""
    previous = None
    for _ in range(_ATTEMPTS):
        try:
            with filesystem_for(url).open_file(url) as file:
                content = state_format.read_content(file)
                if state_format.matches_checksum(content) or content == previous:
                    return content, stamp_of(file, content)
                previous = content
        except errors.ReplacedError:
            continue
    raise errors.ReplacedError("it reads differently each time; try again", url)


def update_state(
    directory: str,
    change: Callable[[FolderState], object],
    *,
    strict: bool = True,
    seen: FolderState | None = None,
) -> None:
    """Applies `change` atomically and durably. It runs again if another writer gets in between.

    Where a store refuses to write over a newer file, the first try uses `seen` and reads nothing.
    """
    fs = filesystem_for(directory)
    seen = seen if fs.supports("put_if_version") else None

    def attempt() -> None:
        nonlocal seen
        with atomic.locked(fs, directory):
            state, seen = seen or read_folder_state(directory, strict=strict), None
            before, latest = state.snapshot(), state.latest
            change(state)
            if not state.times and state.set_aside and latest:
                state.put_last(latest, None)  # The notes need a valid file around them.
            if state.snapshot() != before:
                _write(uri.join(directory, STATE_FILE_NAME), state)

    retry(attempt, (errors.ConflictError, errors.ReplacedError), _ATTEMPTS)


def is_locked(directory: str) -> bool:
    """Whether `update_state` keeps other writers out of this folder while its `change` runs."""
    return atomic.has_lock(filesystem_for(directory), uri.join(directory, STATE_FILE_NAME))


def _write(url: str, state: FolderState) -> None:
    """A state that lists nothing is deleted, because TensorFlow refuses an empty one."""
    fs = filesystem_for(url)
    if state.times:
        atomic.write_if_unchanged(fs, url, state.encode(), state.stamp)
    elif state.stamp:
        if not atomic.delete_if_unchanged(fs, url, state.stamp, "no checkpoint is left to list"):
            raise atomic.changed(url)
        fs.sync_dir(uri.split(url)[0])
