"""Finding checkpoints of every format beneath a folder, with their sizes, from one listing."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from tffs import errors, gfile, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import listing, paths, probing, registry, step_folders
from tffs.checkpoint.formats.listing import Source, natural_key
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.objects.nodes import reachable
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.training import catalog, state_file
from tffs.checkpoint.training.catalog import SavedCheckpoint
from tffs.checkpoint.training.folder import Folder
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for

OnError = Callable[[errors.TffsError], object] | None

_NAMED_STEP = re.compile(r"(?:step|iter)s?[=_-]?([0-9]{1,30})", re.IGNORECASE)
_COUNTED = re.compile(r"(?:\A|(?:ckpt|checkpoint|epoch)[=_-]?)([0-9]{1,30})(?![0-9A-Za-z])")
_FINAL_NUMBER = re.compile(r"(?<!-of)[_-]([0-9]{1,30})\Z")  # In a folder's name, it may be a seed.
_MAX_PROBED_STEPS = 8
_NUMBERS = re.compile(r"[0-9]+(?:\.[0-9]+)?")


class Found(list[SavedCheckpoint]):
    """A list of checkpoints that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = (
            (
                *(uri.redact(one.prefix), one.step, one.source.format.name, one.nbytes),
                ", ".join(f"{name}={value:.4g}" for name, value in one.metrics.items()),
                one.fault or ("set aside" if one.is_set_aside else None),
            )
            for one in self
        )
        header = "checkpoint", "step", "format", "bytes", "metrics", "note"
        return notebook.table(f"{len(self):,} checkpoints", header, rows)


def find_checkpoints(
    directory: uri.PathLike, *, recursive: bool | None = None, onerror: OnError = None
) -> Found:
    """Returns the checkpoints in and beneath a folder, in any format and in natural order.

    By default the subfolders of a run, which has TensorFlow checkpoints itself, are not searched.
    The folder may be an archive, but archives and links beneath it are not entered.
    With `onerror`, a subfolder that may not be read is passed over after a call to that.
    """
    root = paths.expand(directory)
    named = listing.by_content(root) if registry.by_name(root) in registry.ARCHIVES else None
    if not (named and named.format in registry.ARCHIVES):
        return _find(root, recursive, onerror)
    from tffs.checkpoint.formats import archives  # With `tarfile`, it is slow to import.

    root, archive = archives.open_archive(root, named.format)
    found = _find(uri.join(root, ""), recursive, onerror)
    return Found(dataclasses.replace(s, source=s.source._replace(archive=archive)) for s in found)


def _find(root: str, recursive: bool | None, onerror: OnError) -> Found:
    if not recursive:
        tree = _Tree(root, False, onerror)
        found = tree.checkpoints()
        is_run = any(not saved.source.file_format for saved in found)
        if is_run or recursive is False or not any(tree.children("").values()):
            return found
    return _Tree(root, True, onerror).checkpoints()


def foreign_step(folder: Folder) -> Source | None:
    """Returns a checkpoint of another format, if a file or subfolder named by its step is one."""
    named = [name for name in folder.children if _NAMED_STEP.search(name) or _COUNTED.search(name)]
    for name in sorted(named, key=natural_key, reverse=True)[:_MAX_PROBED_STEPS]:
        if folder.children[name]:
            url = uri.join(folder.directory, name)
            try:
                children = probing.children(url)
            except errors.PermissionDeniedError:
                continue
            orbax = step_folders.at(url, children)
            found = [orbax] if orbax else listing.find_other_formats(url, children)
        else:
            found = listing.find_other_formats(folder.directory, {name: False})
        if found:
            return found[0]
    return None


def series_path(saved: SavedCheckpoint) -> str:
    """Returns a text that only the steps of one series share, in whichever folder it is."""
    if saved.series is None:
        return saved.prefix
    return uri.join(saved.prefix.rsplit("/", saved.series.count("/") + 1)[0], saved.series)


class _Tree:
    """Folders go by their relative paths, and the root is the empty one."""

    def __init__(self, root: str, is_whole: bool, onerror: OnError) -> None:
        self._root, self._is_whole, self._onerror = root, is_whole, onerror
        self._folders: dict[str, dict[str, FileStatistics]] = defaultdict(dict)
        for path, found in gfile.scan(root, recursive=is_whole, onerror=onerror).items():
            folder, name = uri.split(path)
            self._folders[folder][name] = found

    def checkpoints(self) -> Found:
        found, level = Found(), [""]

        def search(folder: str) -> list[str]:
            """Returns the subfolders that are still to search."""
            try:
                if orbax := self._orbax_at(folder):
                    found.append(orbax)
                    return []
                found.extend(self._in(folder))
            except errors.PermissionDeniedError as error:
                if not (folder and self._onerror):
                    raise
                self._onerror(error)
            return self._subfolders(folder)

        while level:
            level = [*chain.from_iterable(filesystem_for(self._root).run_requests(search, level))]
        found.sort(key=lambda saved: (natural_key(saved.prefix), saved.prefix))
        return found

    def _subfolders(self, folder: str) -> list[str]:
        inner = (uri.join(folder, name) for name in self._folders[folder])
        return [path for path in inner if path in self._folders]

    def _url(self, folder: str) -> str:
        return uri.join(self._root, folder) if folder else self._root

    def children(self, folder: str) -> dict[str, bool]:
        return {name: found.is_directory for name, found in self._folders[folder].items()}

    def _orbax_at(self, folder: str) -> SavedCheckpoint | None:
        url, children = self._url(folder), self.children(folder)
        if any(name.endswith(paths.INDEX_SUFFIX) for name in children):
            children.pop(STATE_FILE_NAME, None)  # It is TensorFlow's, which spares a look.
        if not (source := step_folders.at(url, children)):
            return None
        if self._is_whole:
            beneath = reachable([folder], self._subfolders)
            files = [found for inner in beneath for found in self._folders[inner].values()]
        else:
            files = [*gfile.scan(url, recursive=True, onerror=self._onerror).values()]
        fault = "its save is unfinished" if _is_unfinished(url) else None
        return self._described(source, [one for one in files if not one.is_directory], fault)

    def _in(self, folder: str) -> list[SavedCheckpoint]:
        url, entries, children = self._url(folder), self._folders[folder], self.children(folder)
        has_state = children.get(STATE_FILE_NAME) is False
        state = state_file.FolderState()
        try:
            state = state_file.read_folder_state(url, strict=False) if has_state else state
        except errors.DataLossError:
            if not folder:  # Further down, one run's damage must not hide the others.
                raise
        run = Folder(url, state, children)
        # To read every unknown file of a data set would take too long, so names must suggest V1.
        suggested = {*run.files.indexes, *run.files.metas}
        suggested.update(map(listing.without_shard_suffix, state.times))
        sources = listing.find_checkpoints(
            url, children, (lambda name: name in suggested or "ckpt" in name) if folder else None
        )
        found = []
        for saved in run.describe(sources):
            nbytes = sum(entries[name].length for name in run.files_of(saved.source))
            series, step = self._place(saved.prefix)
            if saved.step is not None:
                series, step = saved.series, saved.step
            found.append(dataclasses.replace(saved, nbytes=nbytes, series=series, step=step))
        has_parts = any(map(listing.is_part, children))
        for source in listing.find_other_formats(url, children):
            names, fault = _files_of(source) if has_parts else ([catalog.name_of(source)], None)
            fault = fault or next((f"{n} is missing" for n in names if n not in entries), None)
            files = [entries[name] for name in names if name in entries]
            found.append(self._described(source, files, fault))
        return found

    def _described(
        self, source: Source, files: list[FileStatistics], fault: str | None
    ) -> SavedCheckpoint:
        time = max((file.mtime_nsec for file in files), default=0) / 1e9
        nbytes = sum(file.length for file in files)
        series, step = self._place(source.prefix)
        return SavedCheckpoint(source, series, step, time, fault=fault, nbytes=nbytes)

    def _place(self, url: str) -> tuple[str, int] | tuple[None, None]:
        """Returns a series and a step from the last numbered name in the path beneath the root.

        `checkpoint-500/model.safetensors` is step 500 of `checkpoint-#/model.safetensors`.
        """
        parts = url.removeprefix(self._root).strip("/").split("/")
        for at, part in reversed(list(enumerate(parts))):
            stem = re.sub(r"(?:\.[A-Za-z][A-Za-z0-9]*)+\Z", "", part)
            number = _NAMED_STEP.search(stem) or _COUNTED.search(stem)
            if number := number or (_FINAL_NUMBER.search(stem) if at == len(parts) - 1 else None):
                parts[at] = _NUMBERS.sub("#", stem) + part[len(stem) :]
                return "/".join(parts[at:]), int(number[1])
        return None, None


def _is_unfinished(folder: str) -> bool:
    return ".orbax-checkpoint-tmp" in folder or step_folders.is_unfinished(folder)


def _files_of(source: Source) -> tuple[list[str], str | None]:
    """Returns the names of a checkpoint's files, and what kept it from opening, if anything."""
    try:
        with CheckpointReader(source.prefix) as reader:
            return [uri.split(file)[1] for file in reader.files()], None
    except catalog.FAULTS as error:
        is_missing = isinstance(error, errors.NotFoundError) and error.path
        fault = f"{uri.split(error.path or '')[1]} is missing" if is_missing else error.cause
        return [catalog.name_of(source)], fault
