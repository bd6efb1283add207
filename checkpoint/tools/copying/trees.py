"""Copying folders and whole runs: in parallel, indexes last, and only what has not yet arrived."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.arrival import Stage, role_of
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.state import parse_state
from tffs.checkpoint.tools.copying.bundles import copy_bundle
from tffs.checkpoint.tools.copying.copier import Copier, copy_folder
from tffs.checkpoint.tools.copying.files import copy_export
from tffs.checkpoint.tools.copying.tree_plan import File, Plan, covered, in_parallel
from tffs.checkpoint.tools.copying.tree_targets import examine, source_of
from tffs.checkpoint.writing.commit import access_for
from tffs.checkpoint.writing.destinations import FileDestination, PrefixDestination
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.vfs import atomic
from tffs.vfs.stamp import Stamp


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
    return _copy(urls, destination, Plan(is_run=False), overwrite, progress)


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
    return _copy([url], destination, Plan(is_run=True), overwrite, progress)


def _copy(
    sources: list[str],
    destination: uri.PathLike,
    plan: Plan,
    overwrite: bool,
    progress: Progress | None,
) -> Copied:
    root = paths.expand(destination)
    fs, targets = filesystem_for(root), plan.add(sources, root)
    files = examine(plan, targets, overwrite)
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
    return Copied(targets, count, sum(file.size for file in sent), skipped, plan.notes)


def _send(files: list[File], notes: list[str], progress: Progress | None) -> list[File]:
    """Returns the files that were copied. A trainer may prune others while this runs."""
    copier = Copier((), progress, sum(file.size for file in files))
    sent: list[File] = []
    gone: list[File] = []

    def send(file: File) -> None:
        fs = filesystem_for(file.target)
        if file.content is not None:
            _check_latest_arrived(file, gone)
            rights = access_for([file.target] if file.base else [], [file.source])
            with atomic.locked(fs, uri.split(file.target)[0]):
                atomic.write_if_unchanged(fs, file.target, file.content, file.base, rights)
        elif covered(file, gone) or not _publish(file, copier):
            gone.append(file)
            return
        sent.append(file)

    for stage in Stage:
        in_parallel(send, [file for file in files if file.stage is stage])
    if gone:
        notes.append(
            f"{len(gone):,} files, such as {uri.redact(gone[0].source)}, were left out, since they "
            "or their data were deleted during the copy"
        )
    copier.finish()
    return sent


def _publish(file: File, copier: Copier) -> bool:
    """Returns False if the source is gone."""
    try:
        if role_of(file.target).covers is not None:
            now = filesystem_for(file.source).stat(file.source)
            if _identity(now) != _identity(file.listed):
                cause = "it was saved again during the copy, so its copy was withheld; copy again"
                raise errors.AbortedError(cause, file.source)
        if file.parts:
            _replace_checkpoint(file.source, file.target, file.base, copier)
        else:
            copier.publish(file.source, file.target, file.base)
    except (errors.NotFoundError, errors.ReplacedError):
        if probing.stat(file.source):
            raise
        return False
    return True


def _replace_checkpoint(index: str, target: str, base: Stamp | None, copier: Copier) -> None:
    """Raises `ConflictError` if the index at `target` is no longer `base`."""
    source = source_of(index)
    if source.file_format:
        exporter = source.format.load(index)
        copy_export(source, FileDestination(target, target, exporter, {target: base}), copier)
    else:
        destination = PrefixDestination(source_of(target).prefix, base)
        with contextlib.closing(BundleCheckpoint(source.prefix, verify=True)) as store:
            copy_bundle(source.prefix, store, destination, copier)


def _identity(found: FileStatistics) -> object:
    return found.version or (found.length, found.mtime_nsec)


def _check_latest_arrived(state_file: File, gone: list[File]) -> None:
    latest = parse_state(state_file.content or b"").model_checkpoint_path
    prefix = uri.join(uri.split(state_file.source)[0], uri.split(latest)[1])
    if any(file.source in (prefix, prefix + paths.INDEX_SUFFIX) for file in gone):
        cause = "the run moved on and deleted this checkpoint during the copy; copy again"
        raise errors.AbortedError(cause, prefix)
