"""Comparing a copy of folders with what is at its destination, before anything is written.

A bundle or a sharded safetensors model replaces another in one step. The old one needs its data
files until the new index is there, so the new files may get other names than their sources.
"""

import contextlib
import json
from collections.abc import Iterable
from functools import partial

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, probing, registry
from tffs.checkpoint.formats.arrival import Stage, role_of
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.store import OpenCheckpoint
from tffs.checkpoint.tools.copying.tree_plan import (
    LARGE_FILES_AT_ONCE,
    File,
    Plan,
    covered,
    in_parallel,
)
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.runtime import parallel
from tffs.vfs import transfer
from tffs.vfs.stamp import Stamp, stamp_of

_NO_CHECKPOINT = errors.NotFoundError, errors.DataLossError, errors.InvalidArgumentError


def examine(plan: Plan, roots: list[str], overwrite: bool) -> list[File]:
    """Returns the plan's files, with what is at each target. Raises if any may not be copied."""
    files = list({file.target: file for file in plan.files}.values())
    _compare(files, plan.folders, [paths.absolute(url).rstrip("/") or "/" for url in roots])
    files = _join_checkpoints(files)
    replaced = [file for file in files if file.base and not file.has_arrived]
    _check_replaceable(files, replaced)
    if replaced and not overwrite:
        more = f" (one of {len(replaced):,} such files)" if replaced[1:] else ""
        cause = f"it differs from its source{more}; replace with --force (overwrite=True)"
        raise errors.AlreadyExistsError(cause, replaced[0].target)
    return files


def source_of(index: str) -> Source:
    """Returns the checkpoint that an index file stands for."""
    if index.endswith(paths.INDEX_SUFFIX):
        return Source(index.removesuffix(paths.INDEX_SUFFIX))
    return Source(index, file_format=registry.by_name(index))


def _compare(files: list[File], target_folders: Iterable[str], roots: list[str]) -> None:
    """Finds what is at each target. A folder takes one listing, not a request for each file."""
    wanted_folders, present = set(target_folders), dict[str, FileStatistics]()
    for root in roots:
        if found := probing.stat(root):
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

    def compare(file: File) -> None:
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
    in_parallel(compare, [file for file in files if file.target in present or not is_listed])


def _join_checkpoints(files: list[File]) -> list[File]:
    """Moves into `parts` the data files of each checkpoint that will replace one, or has."""
    pending = [file for file in files if not file.has_arrived]

    def join(index: File) -> None:
        is_bundle = index.target.endswith(paths.INDEX_SUFFIX)
        if is_bundle and not covered(index, pending):
            return
        needed = _data_files(index.source)
        parts = [file for file in files if file.source in needed]
        if is_bundle and parts:
            parts = covered(index, files)  # A leftover may have the name of the old data.
        differing = [part for part in parts if not part.has_arrived]
        if any(part.base or not index.has_arrived for part in differing):
            index.parts = parts
            index.has_arrived = _is_copy(index.source, index.target)

    indexes = [file for file in files if file.base and role_of(file.target).stage is Stage.INDEX]
    parallel.run([partial(join, index) for index in indexes if pending], LARGE_FILES_AT_ONCE)
    joined = {part.target for index in indexes for part in index.parts}
    return [file for file in files if file.target not in joined]


def _check_replaceable(files: list[File], replaced: list[File]) -> None:
    """Refuses to leave any checkpoint, even for a moment, neither the old one nor the new."""
    for file in (file for file in files if file.base and replaced):
        changing = [other.target for other in covered(file, replaced)]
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
            _check_neighbour(file.source, file.target, file.base)


def _check_neighbour(source: str, target: str, base: Stamp | None) -> None:
    """Refuses a file that conflicts with a checkpoint which only the target's folder has."""
    if base and paths.DATA_SUFFIX.search(target):
        ours, theirs = (paths.DATA_SUFFIX.sub(paths.INDEX_SUFFIX, url) for url in (source, target))
        cause = "its data would be replaced, and the source has no index for that"
    elif target.endswith(registry.SHARD_INDEX_SUFFIX):
        ours, theirs = (url.removesuffix(registry.SHARD_INDEX_SUFFIX) for url in (source, target))
        cause = "it would be loaded instead of the sharded model that is copied beside it"
    else:
        return
    if probing.is_file(theirs) and not probing.is_file(ours):
        raise errors.AlreadyExistsError(f"{cause}; copy to a new folder, or delete it", theirs)


def _data_files(index: str) -> set[str]:
    """Returns the other files of the checkpoint, or none if it cannot replace one in one step."""
    if index.endswith((paths.INDEX_SUFFIX, ".safetensors" + registry.SHARD_INDEX_SUFFIX)):
        with contextlib.suppress(*_NO_CHECKPOINT), _open(index) as store:
            return set(store.files()[:-1])
    return set()


def _is_copy(index: str, target: str) -> bool:
    """Whether two checkpoints differ in nothing but the names of their data files."""
    with contextlib.suppress(*_NO_CHECKPOINT), _open(index) as one, _open(target) as other:
        (layout, urls), (other_layout, other_urls) = _describe(one), _describe(other)
        fs, other_fs = filesystem_for(index), filesystem_for(target)
        return layout == other_layout and all(
            transfer.are_equal(fs, one.open_files.get(a), other_fs, other.open_files.get(b))
            for a, b in set(zip(urls, other_urls, strict=True))
        )
    return False


def _open(index: str) -> contextlib.closing[OpenCheckpoint]:
    source = source_of(index)
    return contextlib.closing(source.format.load(index).open_source(source, True))


def _describe(store: OpenCheckpoint) -> tuple[object, list[str]]:
    """Returns what the index says apart from file names, and the file of each piece."""
    pieces = [piece for name in store.names for piece in store.pieces(name)]
    places = [(p.name, p.box, p.location.offset, p.location.checksum) for p in pieces]
    fields: object = store.metadata
    if not isinstance(store, BundleCheckpoint):
        fields = json.loads(filesystem_for(store.url).read_file(store.url)) | {"weight_map": None}
    return (store.infos(), places, json.dumps(fields)), [p.location.url for p in pieces]
