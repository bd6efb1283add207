"""Copying folders and whole runs: in parallel, indexes last, and only what has not yet arrived."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import listing, paths, registry
from tffs.checkpoint.formats.arrival import Stage, role_of
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.state import STATE_FILE_NAME, parse_state
from tffs.checkpoint.tools import copying_over
from tffs.checkpoint.tools.copying_bytes import Copier, copy_folder
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training.catalog import name_of, step_of
from tffs.checkpoint.writing.commit import access_for
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.runtime import parallel
from tffs.vfs import atomic, drafts, transfer
from tffs.vfs.stamp import Stamp, stamp_of

_SMALL_FILE_SIZE = 8 << 20
_SMALL_FILES_AT_ONCE = 16
_LARGE_FILES_AT_ONCE = 2  # Each already moves in parallel parts, and has buffers for those.


class Copied(NamedTuple):
    """The result of `copy_run` and `copy_tree`."""

    paths: list[str]
    """Where each source went."""
    files: int
    nbytes: int
    skipped: int
    """The number of files that were there already, with the same bytes."""
    notes: list[str]

    def _repr_html_(self) -> str:
        title = (
            f"Copied {self.files:,} files, {self.nbytes:,} bytes; {self.skipped:,} already there"
        )
        return notebook.table(title, ["to"], ([uri.redact(url)] for url in self.paths), self.notes)


@dataclass
class _File:
    source: str
    target: str
    listed: FileStatistics
    stage: Stage
    content: bytes | None = None
    """A state file's, from before the listing, so that it names no checkpoint that came later."""
    base: Stamp | None = None
    """What is at the target."""
    has_arrived: bool = False
    parts: "list[_File]" = field(default_factory=list)
    """The data files of an index that replaces a checkpoint. They go with it, in one step."""

    @property
    def size(self) -> int:
        return self.listed.length + sum(part.size for part in self.parts)


@dataclass
class _Plan:
    is_run: bool
    files: list[_File] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)
    """From each target to its source, parents first."""
    notes: list[str] = field(default_factory=list)

    def add_folder(self, source: str, target: str, trail: tuple[str, ...] = ()) -> None:
        """Follows links. `trail` has the real paths of the folders whose links led here."""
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
            elif not leaf.startswith(drafts.PREFIX) and (file := self.add_file(url, copy, found)):
                content, set_aside = states.get(parent, (None, set()))
                if leaf == STATE_FILE_NAME:
                    file.content = content
                elif file.stage is Stage.INDEX or leaf in set_aside:
                    stem = listing.without_shard_suffix(leaf.removesuffix(paths.INDEX_SUFFIX))
                    if stem in map(listing.without_shard_suffix, set_aside):
                        file.stage = Stage.SET_ASIDE

    def add_file(self, source: str, target: str, found: FileStatistics) -> _File | None:
        fs = filesystem_for(source)
        if not found.length and fs.supports("get_access") and not fs.get_access(source):
            self.notes.append(f"{uri.redact(source)} is no regular file, and was left out")
            return None
        self.files.append(_File(source, target, found, role_of(target).stage))
        return self.files[-1]

    def _follow_link(self, url: str, target: str, trail: tuple[str, ...]) -> None:
        trail = (*trail, _real_path(uri.split(url)[0]))
        if any(_is_within(folder, _real_path(url)) for folder in trail):
            self.notes.append(f"{uri.redact(url)} links to a folder above it, and was left out")
        else:
            self.add_folder(url, target, trail)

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
        if not self.is_run:
            return bytes(fs.read_file(url)), state.set_aside
        _check_same_resume(folder, target)
        # Absolute paths would lead back to the original. Encoding also records a rollback by
        # TensorFlow, which the copy's new file times would hide.
        here = uri.join(paths.absolute(source), "")
        state.times = {name.removeprefix(here): at for name, at in state.times.items()}
        if (latest := state.latest or "").startswith(("/", "../")) or uri.parse(latest)[0]:
            cause = f"its latest checkpoint, {uri.redact(latest)!r}, is not in the folder"
            raise errors.FailedPreconditionError(f"{cause}; copy that with `tffs cp`", url)
        state.saving.clear()
        state.deleting.clear()
        return state.encode(), state.set_aside


def copy_tree(
    sources: uri.PathLike | Iterable[uri.PathLike],
    destination: uri.PathLike,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Copied:
    """Copies files and folders byte for byte, and skips each file that has arrived before.

    Several sources, or one whose destination ends in a slash, go into that folder under their own
    names. Otherwise a folder's copy is `destination` itself, whether or not that exists. Unless
    `overwrite` is set, a file that is there with other bytes is an error, and nothing is written.
    """
    given = [sources] if isinstance(sources, str | bytes | os.PathLike) else list(sources)
    urls = list(map(paths.expand, given))
    return _copy(urls, destination, _Plan(is_run=False), overwrite, progress)


def copy_run(
    source: uri.PathLike,
    destination: uri.PathLike,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Copied:
    """As `copy_tree`, for a run's folder, whose copy then resumes the same step.

    State files are rewritten to name the copies. Steps that are set aside stay so.
    """
    url = paths.expand(source)
    if not filesystem_for(url).stat(url).is_directory:
        raise errors.InvalidArgumentError("it is a file; give the run's folder", url)
    return _copy([url], destination, _Plan(is_run=True), overwrite, progress)


def _copy(
    sources: list[str],
    destination: uri.PathLike,
    plan: _Plan,
    overwrite: bool,
    progress: Progress | None,
) -> Copied:
    root = paths.expand(destination)
    fs, targets = filesystem_for(root), dict[str, str]()
    is_parent = len(sources) > 1 or uri.split(root)[1] in ("", ".", "..") or paths.is_bucket(root)
    for source in sources:
        found, target = filesystem_for(source).stat(source), root
        if is_parent or (not found.is_directory and _is_folder(root)):
            name = registry.file_name(source.rstrip("/"))
            target = root if name in ("", ".", "..") else uri.join(root, name)
        if targets.setdefault(target, source) != source:
            cause = f"both {uri.redact(targets[target])} and {uri.redact(source)} would go here"
            raise errors.InvalidArgumentError(cause, target)
        if not found.is_directory:
            plan.add_file(source, paths.absolute(target), found)
        elif filesystem_for(source) is fs and _is_within(_real_path(target), _real_path(source)):
            raise errors.InvalidArgumentError("a folder cannot be copied into itself", target)
        else:
            plan.add_folder(source, paths.absolute(target).rstrip("/") or "/")
    files = list({file.target: file for file in plan.files}.values())
    _compare(files, plan.folders, [paths.absolute(url).rstrip("/") or "/" for url in targets])
    files = _join_checkpoints(files)
    replaced = [file for file in files if file.base and not file.has_arrived]
    _check_replaceable(files, replaced)
    if replaced and not overwrite:
        more = f", as do {len(replaced) - 1:,} more files" if replaced[1:] else ""
        cause = f"it differs from its source{more}; replace with --force (overwrite=True)"
        raise errors.AlreadyExistsError(cause, replaced[0].target)
    parents = {uri.split(url)[0] for url in (*plan.folders, *(file.target for file in files))}
    for target, source in plan.folders.items():
        if not fs.capabilities.implicit_directories:
            copy_folder(source, target)
        elif target not in parents:
            fs.recursively_create_dir(target)
    for parent in parents - plan.folders.keys():
        atomic.create_folder(fs, parent)
    sent = _send([file for file in files if not file.has_arrived], plan.notes, progress)
    count = sum(1 + len(file.parts) for file in sent)
    skipped = sum(1 + len(file.parts) for file in files if file.has_arrived)
    return Copied([*targets], count, sum(file.size for file in sent), skipped, plan.notes)


def _check_same_resume(run: folders.Folder, target: str) -> None:
    """Refuses a destination whose own later steps would be resumed in place of the copy's."""
    series, step = listing.split_name(run.state.latest or "")
    if series is None or step is None:
        return
    known = {*map(name_of, run.series(series)), *run.state.set_aside}
    for found in listing.find_checkpoints(target, named=lambda n: n.startswith(f"{series}-")):
        name = name_of(found)
        is_later = listing.split_name(name)[0] == series and step_of(name) > step
        if is_later and name not in known:
            raise errors.FailedPreconditionError(
                f"it is later than the run's latest, step {step}, and would be resumed instead; "
                "delete it with `tffs rm`, or copy to a new folder",
                found.prefix,
            )


def _compare(files: list[_File], target_folders: Iterable[str], roots: list[str]) -> None:
    """Finds what is at each target. A folder takes one listing, not a request for each file."""
    wanted_folders, present = set(target_folders), dict[str, FileStatistics]()
    for root in roots:
        if found := paths.stat(root):
            present[root] = found
            if found.is_directory and root in wanted_folders:
                entries = filesystem_for(root).stat_entries(root, recursive=True)
                present |= {uri.join(root, name): one for name, one in entries.items()}
    file_targets = {file.target for file in files}
    for url, found in present.items():
        if url in (file_targets if found.is_directory else wanted_folders):
            kinds = ("folder", "file") if found.is_directory else ("file", "folder")
            raise errors.FailedPreconditionError(
                "it is a {}, and its source a {}".format(*kinds), url
            )

    def compare(file: _File) -> None:
        fs, source_fs = filesystem_for(file.target), filesystem_for(file.source)
        if not fs.capabilities.remote and not fs.is_file(file.target):
            return
        with fs.open_file(file.target) as copy:
            file.base = stamp_of(copy)
            if file.content is not None:
                file.has_arrived = copy.read(0, len(file.content) + 1, bulk=True) == file.content
            elif copy.size == file.listed.length:
                with source_fs.open_file(file.source) as original:
                    file.has_arrived = transfer.are_equal(source_fs, original, fs, copy)

    is_listed = filesystem_for(roots[0]).capabilities.remote if roots else True
    _in_parallel(compare, [file for file in files if file.target in present or not is_listed])


def _join_checkpoints(files: list[_File]) -> list[_File]:
    """Moves into `parts` the data files of each checkpoint that will replace one, or has."""
    pending = [file for file in files if not file.has_arrived]

    def join(index: _File) -> None:
        is_bundle = index.target.endswith(paths.INDEX_SUFFIX)
        if is_bundle and not _covered(index, pending):
            return
        needed = copying_over.data_files(index.source)
        parts = [file for file in files if file.source in needed]
        if is_bundle and parts:
            parts = _covered(index, files)  # A leftover may have the name of the old data.
        differing = [part for part in parts if not part.has_arrived]
        if any(part.base or not index.has_arrived for part in differing):
            index.parts = parts
            index.has_arrived = copying_over.is_copy(index.source, index.target)

    indexes = [file for file in files if file.base and role_of(file.target).stage is Stage.INDEX]
    parallel.run([partial(join, index) for index in indexes if pending], _LARGE_FILES_AT_ONCE)
    joined = {part.target for index in indexes for part in index.parts}
    return [file for file in files if file.target not in joined]


def _check_replaceable(files: list[_File], replaced: list[_File]) -> None:
    """Refuses to leave any checkpoint, even for a moment, neither the old one nor the new."""
    for file in (file for file in files if file.base and replaced):
        changing = [other.target for other in _covered(file, replaced)]
        if file.target.endswith(registry.SHARD_INDEX_SUFFIX):
            changing = list(filter(listing.is_part, changing))
        steps = len(changing) + (not file.has_arrived)
        is_numbered = listing.without_shard_suffix(file.target) != file.target  # As datasets are.
        if steps > 1 and (not is_numbered or listing.is_table(file.target)):
            raise errors.AlreadyExistsError(
                "it belongs to a checkpoint whose files cannot be replaced in one step; copy to a "
                "new folder, or delete that checkpoint first",
                file.target,
            )
    for file in files:
        if not file.has_arrived:
            copying_over.check_neighbour(file.source, file.target, file.base)


def _covered(file: _File, others: Iterable[_File]) -> list[_File]:
    """Returns those of the others that the file vouches for."""
    if (covers := role_of(file.target).covers) is None:
        return []
    return [one for one in others if one.stage < file.stage and one.target.startswith(covers)]


def _send(files: list[_File], notes: list[str], progress: Progress | None) -> list[_File]:
    """Returns the files that were copied. A trainer may prune others while this runs."""
    copier = Copier((), progress, sum(file.size for file in files))
    sent: list[_File] = []
    gone: list[_File] = []

    def send(file: _File) -> None:
        fs = filesystem_for(file.target)
        if file.content is not None:
            _check_latest_arrived(file, gone)
            rights = access_for([file.target] if file.base else [], [file.source])
            with atomic.locked(fs, uri.split(file.target)[0]):
                atomic.write_if_unchanged(fs, file.target, file.content, file.base, rights)
        elif _covered(file, gone) or not _publish(file, copier):
            gone.append(file)
            return
        sent.append(file)

    for stage in Stage:
        _in_parallel(send, [file for file in files if file.stage is stage])
    if gone:
        notes.append(
            f"{len(gone):,} files, such as {uri.redact(gone[0].source)}, were left out, since they "
            "or their data were deleted during the copy"
        )
    copier.finish()
    return sent


def _publish(file: _File, copier: Copier) -> bool:
    """Returns False if the source is gone."""
    try:
        if role_of(file.target).covers is not None:
            now = filesystem_for(file.source).stat(file.source)
            if _identity(now) != _identity(file.listed):
                cause = "it was saved again during the copy, so its copy was withheld; copy again"
                raise errors.AbortedError(cause, file.source)
        if file.parts:
            copying_over.replace(file.source, file.target, file.base, copier)
        else:
            copier.publish(file.source, file.target, file.base)
    except (errors.NotFoundError, errors.ReplacedError):
        if paths.stat(file.source):
            raise
        return False
    return True


def _identity(found: FileStatistics) -> object:
    return found.version or (found.length, found.mtime_nsec)


def _check_latest_arrived(state_file: _File, gone: list[_File]) -> None:
    latest = parse_state(state_file.content or b"").model_checkpoint_path
    prefix = uri.join(uri.split(state_file.source)[0], uri.split(latest)[1])
    if any(file.source in (prefix, prefix + paths.INDEX_SUFFIX) for file in gone):
        cause = "the run moved on and deleted this checkpoint during the copy; copy again"
        raise errors.AbortedError(cause, prefix)


def _in_parallel(work: Callable[[_File], None], files: Sequence[_File]) -> None:
    for is_large, threads in (False, _SMALL_FILES_AT_ONCE), (True, _LARGE_FILES_AT_ONCE):
        chosen = [file for file in files if (file.size > _SMALL_FILE_SIZE) == is_large]
        parallel.run([partial(work, file) for file in chosen], threads)


def _is_folder(url: str) -> bool:
    return (found := paths.stat(url)) is not None and found.is_directory


def _real_path(url: str) -> str:
    fs = filesystem_for(url)
    name = fs.translate_name(url)
    return os.path.realpath(name) if fs is filesystem_for("/") else os.path.normpath(name)


def _is_within(path: str, folder: str) -> bool:
    return uri.join(path, "").startswith(uri.join(folder, ""))
