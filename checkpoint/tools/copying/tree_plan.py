"""Listing what a copy of folders must move, and the content of the state files among it."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, probing, registry
from tffs.checkpoint.formats.arrival import Stage, role_of
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training.catalog import name_of
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.runtime import parallel
from tffs.vfs import drafts
from tffs.vfs.stamp import Stamp

_UNNAMED = "", ".", ".."
_SMALL_FILE_SIZE = 8 << 20
_SMALL_FILES_AT_ONCE = 16
LARGE_FILES_AT_ONCE = 2  # Each already moves in parallel parts, and has buffers for those.


@dataclass
class File:
    source: str
    target: str
    listed: FileStatistics
    stage: Stage
    content: bytes | None = None
    """A state file's, from before the listing, so that it names no checkpoint that came later."""
    base: Stamp | None = None
    """What is at the target."""
    has_arrived: bool = False
    parts: "list[File]" = field(default_factory=list)
    """The data files of an index that replaces a checkpoint. They go with it, in one step."""

    @property
    def size(self) -> int:
        return self.listed.length + sum(part.size for part in self.parts)


@dataclass
class Plan:
    is_run: bool
    """Whether state files are rewritten, so that the copy resumes by itself."""
    files: list[File] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)
    """From each target to its source, parents first."""
    notes: list[str] = field(default_factory=list)

    def add(self, sources: list[str], root: str) -> list[str]:
        """Adds files and folders, placed as `copy_tree` describes, and returns their targets."""
        targets: dict[str, str] = {}
        is_parent = len(sources) > 1 or uri.split(root)[1] in _UNNAMED or paths.is_bucket(root)
        for source in sources:
            found, target = filesystem_for(source).stat(source), root
            if is_parent or (not found.is_directory and _is_folder(root)):
                name = registry.file_name(source.rstrip("/"))
                target = root if name in _UNNAMED else uri.join(root, name)
            if targets.setdefault(target, source) != source:
                cause = f"both {uri.redact(targets[target])} and {uri.redact(source)} would go here"
                raise errors.InvalidArgumentError(cause, target)
            if not found.is_directory:
                self._add_file(source, target := paths.absolute(target), found)
                (run, name), (copy, new_name) = uri.split(paths.absolute(source)), uri.split(target)
                if name == new_name == STATE_FILE_NAME:  # As from a shell's `run/*`.
                    self._read_state(run, copy)
            elif _is_within(target, source):
                raise errors.InvalidArgumentError("a folder cannot be copied into itself", target)
            else:
                self._add_folder(source, paths.absolute(target).rstrip("/") or "/")
        return [*targets]

    def _add_folder(self, source: str, target: str, trail: tuple[str, ...] = ()) -> None:
        """Follows links. `trail` has the folders whose links led here."""
        fs = filesystem_for(source)
        entries = fs.stat_entries(source, recursive=True)
        runs = [
            uri.split(name)[0]
            for name, found in entries.items()
            if uri.split(name)[1] == STATE_FILE_NAME and not found.is_directory
        ]
        states = {
            run: self._read_state(uri.join(source, run), uri.join(target, run)) for run in runs
        }
        if runs:
            entries = fs.stat_entries(source, recursive=True)
        self.folders[target] = source
        for name, found in entries.items():
            url, copy, (parent, leaf) = (
                uri.join(source, name),
                uri.join(target, name),
                uri.split(name),
            )
            if found.is_directory and fs.is_link(url):
                self._follow_link(url, copy, trail)
            elif found.is_directory:
                self.folders[copy] = url
            elif not leaf.startswith(drafts.PREFIX) and (file := self._add_file(url, copy, found)):
                content, set_aside = states.get(parent, (None, set()))
                if leaf == STATE_FILE_NAME:
                    file.content = content
                elif file.stage is Stage.INDEX or leaf in set_aside:
                    stem = listing.without_shard_suffix(leaf.removesuffix(paths.INDEX_SUFFIX))
                    if stem in map(listing.without_shard_suffix, set_aside):
                        file.stage = Stage.SET_ASIDE

    def _add_file(self, source: str, target: str, found: FileStatistics) -> File | None:
        fs = filesystem_for(source)
        may_be_special = not found.length and fs.supports("get_access")
        if may_be_special and not (fs.find(source) and fs.get_access(source)):
            self.notes.append(f"{uri.redact(source)} is no regular file, and was left out")
            return None
        self.files.append(File(source, target, found, role_of(target).stage))
        return self.files[-1]

    def _follow_link(self, url: str, target: str, trail: tuple[str, ...]) -> None:
        trail = (*trail, uri.split(url)[0])
        if any(_is_within(folder, url) for folder in trail):
            self.notes.append(f"{uri.redact(url)} links to a folder above it, and was left out")
        else:
            self._add_folder(url, target, trail)

    def _read_state(self, source: str, target: str) -> tuple[bytes | None, set[str]]:
        """Returns the content for a run's new state file, and the names that are set aside."""
        fs, url = filesystem_for(source), uri.join(source, STATE_FILE_NAME)
        try:
            folder = folders.look(source)
        except errors.DataLossError:
            if self.is_run:
                raise
            return None, set()
        state = folder.state
        if not state.times:  # Something else has that name.
            return None, set()
        _check_same_resume(folder, target)
        if not self.is_run:
            return bytes(fs.read_file(url)), state.set_aside
        # Absolute paths would lead back to the original. Encoding also records a rollback by
        # TensorFlow, which the copy's new file times would hide.
        here = uri.join(paths.absolute(source), "")
        state.times = {name.removeprefix(here): at for name, at in state.times.items()}
        if (latest := state.latest or "").startswith(("/", "../")) or uri.parse(latest)[0]:
            cause = f"its latest checkpoint, {uri.redact(latest)!r}, is not in the folder"
            raise errors.FailedPreconditionError(f"{cause}; copy that with `tffs cp`", url)
        state.saving.clear()
        state.deleting.clear()
        state.called_off.clear()
        return state.encode(), state.set_aside


def _check_same_resume(run: folders.Folder, target: str) -> None:
    """Refuses a destination whose own later steps would be resumed in place of the copy's."""
    latest = dict(map(listing.split_name, run.state.times))  # By series, the last that is listed.
    ours = {name_of(one) for series in latest if series is not None for one in run.series(series)}

    def is_later(name: str) -> bool:
        series, step = listing.split_name(name)
        return step is not None and series in latest and step > (latest[series] or 0)

    for found in listing.find_checkpoints(target, named=is_later):
        if (name := name_of(found)) not in ours | run.state.set_aside:
            step = latest[listing.split_name(name)[0]]
            raise errors.FailedPreconditionError(
                f"it is later than the run's latest, step {step}, and would be resumed instead; "
                "delete it with `tffs rm`, or copy to a new folder",
                found.prefix,
            )


def covered(file: File, others: Iterable[File]) -> list[File]:
    """Returns those of the others that the file vouches for."""
    if (covers := role_of(file.target).covers) is None:
        return []
    return [one for one in others if one.stage < file.stage and one.target.startswith(covers)]


def in_parallel(work: Callable[[File], None], files: Sequence[File]) -> None:
    """Works on many small files at once, and then on a few large ones."""
    for is_large, threads in (False, _SMALL_FILES_AT_ONCE), (True, LARGE_FILES_AT_ONCE):
        chosen = [file for file in files if (file.size > _SMALL_FILE_SIZE) == is_large]
        parallel.run([partial(work, file) for file in chosen], threads)


def _is_folder(url: str) -> bool:
    return (found := probing.stat(url)) is not None and found.is_directory


def _is_within(url: str, folder: str) -> bool:
    """Whether a URL is a folder or lies beneath it, through any links."""
    fs = filesystem_for(url)
    if fs is not filesystem_for(folder):
        return False
    resolve = os.path.realpath if fs is filesystem_for("/") else os.path.normpath
    inner, outer = (uri.join(resolve(fs.translate_name(one)), "") for one in (url, folder))
    return inner.startswith(outer)
