"""One look at a run's folder: its listing and its state file, taken together.

The listing says which checkpoints exist, and the state file which of them are set aside. The rest
of a series are the run's line, and the highest step on the line is the latest.
"""

from collections.abc import Callable, Iterable

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, probing
from tffs.checkpoint.formats.listing import Source, split_name
from tffs.checkpoint.training import catalog, state_file
from tffs.checkpoint.training.catalog import SavedCheckpoint, name_of, step_of
from tffs.checkpoint.training.state_file import FolderState
from tffs.registry import filesystem_for


class Folder:
    """Lists the folder, and corrects `state` in memory by what it finds."""

    def __init__(
        self, directory: str, state: FolderState, children: dict[str, bool] | None = None
    ) -> None:
        """`children` is the folder's listing, if the caller has it."""
        self.directory, self.state = directory, state
        must_exist = state.stamp is not None
        self.children = scan(directory, must_exist) if children is None else children
        self.files = files = listing.sort_files(self.children)
        self._series: dict[str, list[Source]] = {}
        present = {*files.indexes, *files.data, *map(listing.without_shard_suffix, files.others)}
        for names in state.notes.values():
            names -= {name for name in names if listing.without_shard_suffix(name) not in present}
        self._adopt_outside_rollback()

    def checkpoints(self) -> list[Source]:
        """Every checkpoint, in natural order."""
        return listing.find_checkpoints(self.directory, self.children)

    def series(self, series: str) -> list[Source]:
        """The checkpoints named `series-N`, by step, set aside or not."""
        if series not in self._series:
            found = listing.find_checkpoints(
                self.directory, self.children, lambda name: split_name(name)[0] == series
            )
            found.sort(key=lambda source: step_of(source.prefix))
            while found and self._is_unfinished(found[-1]):
                found.pop()
            self._series[series] = found
        return self._series[series]

    def line(self, series: str) -> list[Source]:
        """The series' checkpoints that are not set aside, by step."""
        return [one for one in self.series(series) if name_of(one) not in self.state.set_aside]

    def lost(self) -> list[str]:
        """Names that the state file lists, and that have data files but no index."""
        ended = self.files.indexes | self.state.deleting | self.state.set_aside
        return [name for name in self.state.times if name in self.files.data and name not in ended]

    def resumable(self, series: str) -> list[str]:
        """The line's prefixes, by step. One that has lost its index is damaged, not absent."""
        lost = [uri.join(self.directory, n) for n in self.lost() if split_name(n)[0] == series]
        return sorted([*lost, *(source.prefix for source in self.line(series))], key=step_of)

    def files_of(self, source: Source) -> list[str]:
        """The names of a checkpoint's files that are there, its index or a V1 file first."""
        name = name_of(source)
        names = [uri.split(url)[1] for url in source.v1_files]
        names = names or [name + paths.INDEX_SUFFIX, *self.files.data.get(name, ())]
        return [
            file for file in (*names, listing.meta_of(name)) if self.children.get(file) is False
        ]

    def describe(self, sources: Iterable[Source]) -> list[SavedCheckpoint]:
        return catalog.describe(sources, self.children, self.state)

    def _is_unfinished(self, source: Source) -> bool:
        state, name = self.state, name_of(source)
        is_new = state.is_ours and name not in {*state.times, *state.set_aside, *state.unlisted}
        return is_new and probing.is_unfinished(source.prefix)

    def _adopt_outside_rollback(self) -> None:
        """Sets aside the steps above the state file's latest, if another program went back.

        TensorFlow does so when it saves a lower step, and a user by editing the file. A higher step
        that only came after the file was written stays on the line.
        """
        state = self.state
        series, step = split_name(state.latest or "")
        if state.is_ours or series is None or step is None:
            return
        latest = [source for source in self.series(series) if name_of(source) == state.latest]
        state.set_aside -= set(map(name_of, latest))
        higher = [source for source in self.line(series) if step_of(source.prefix) > step]
        if not (latest and higher):
            return
        described = self.describe(latest + higher)
        went_back_at = max((s.time for s in described if s.name == state.latest), default=0)
        reached = max((s.step or 0 for s in described if s.name in state.times), default=step)
        abandoned = {
            saved.name
            for saved in described
            if saved.name != state.latest
            # A manager that records its rules would have written the file, had it saved last.
            and (
                saved.rules is not None
                or (saved.step or 0) <= reached
                or saved.time <= went_back_at
            )
        }
        state.set_aside |= abandoned
        state.times = {name: at for name, at in state.times.items() if name not in abandoned}


def scan(directory: str, must_exist: bool = False) -> dict[str, bool]:
    """As `scan_dir`, but a folder that is yet to be made is empty. A missing bucket is not."""
    try:
        return filesystem_for(directory).scan_dir(directory)
    except errors.NotFoundError as error:
        if must_exist or isinstance(error, errors.MissingBucketError):
            raise
        return {}


def look(directory: str, *, strict: bool = False, must_exist: bool = False) -> Folder:
    """`strict` refuses a folder in which something else has the state file's name."""
    state = state_file.read_folder_state(directory, strict=strict)
    return Folder(directory, state, scan(directory, True) if must_exist else None)


def update(
    directory: str,
    change: Callable[[Folder], object],
    *,
    strict: bool = True,
    seen: Folder | None = None,
) -> None:
    """Calls `change` on a fresh look, and stores its `state` unless that has changed meanwhile.

    On a store, the caller's own look, `seen`, serves the first try.
    """

    def change_state(state: FolderState) -> None:
        change(seen if seen and state is seen.state else Folder(directory, state))

    seen_state = seen.state if seen else None
    state_file.update_state(directory, change_state, strict=strict, seen=seen_state)


def list_checkpoints(directory: uri.PathLike) -> list[SavedCheckpoint]:
    """Returns the TensorFlow checkpoints directly in a folder, in natural order. Reads no data."""
    folder = look(paths.expand(directory), must_exist=True)
    return folder.describe(folder.checkpoints())
