"""Clearing what killed saves and deletions left behind, once it is too old to be in use.

A file is cleared only if its name or a note in the state file shows whose it is. Data files that
merely lack an index stay: the index may be on its way, or lost.
"""

import logging
import re
from collections.abc import Iterator

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.listing import split_name
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.training.folder import Folder
from tffs.registry import filesystem_for
from tffs.vfs import atomic, drafts, removal
from tffs.vfs.filesystem import Filesystem

_REASON = "a save or a deletion that never finished left it, and it has been idle for a day"
_log = logging.getLogger("tffs")


def clear_leftovers(folder: Folder, series: str) -> None:
    """A failure is logged, and left for the next call to put right."""
    fs, directory = filesystem_for(folder.directory), folder.directory
    parts = re.compile(rf"{re.escape(series)}-[0-9]+{paths.PARTS_FOLDER_SUFFIX}")
    try:
        for names, index in _candidates(folder, series):
            urls = [uri.join(directory, name) for name in names]
            if _are_idle(fs, urls):
                with atomic.locked(fs, directory):
                    if not (index and fs.is_file(index)) and _are_idle(fs, urls):
                        removal.delete_quietly(fs, urls, _REASON)
        for child, is_directory in folder.children.items():
            if is_directory and parts.fullmatch(child):
                _clear_parts(fs, uri.join(directory, child))
    except errors.TffsError as error:
        _log.warning("Could not clear what unfinished saves left: %s", error)


def _candidates(folder: Folder, series: str) -> Iterator[tuple[list[str], str | None]]:
    """Yields groups of files to delete together. Each must stay if the index beside it appears."""
    step = rf"{re.escape(series)}-[0-9]+"
    state_draft = STATE_FILE_NAME + paths.STATE_DRAFT_SUFFIX
    draft = re.compile(rf"{step}(?:{paths.DRAFT_SUFFIX}|\.{paths.PART_NAME})|{state_draft}")
    for name, is_directory in folder.children.items():
        if not is_directory and (draft.fullmatch(name) or drafts.NAME.fullmatch(name)):
            yield [name], None
    state = folder.state
    unfinished = (state.saving | state.deleting) - folder.files.indexes - state.times.keys()
    for name, files in folder.files.data.items():
        if name in unfinished:
            yield files, uri.join(folder.directory, name + paths.INDEX_SUFFIX)
        elif split_name(name)[0] == series and any(map(paths.is_scratch, files)):
            yield list(filter(paths.is_scratch, files)), None


def _are_idle(fs: Filesystem, urls: list[str]) -> bool:
    return all(drafts.is_abandoned(fs, url) for url in urls)


def _clear_parts(fs: Filesystem, directory: str) -> None:
    """Clears a folder in which TensorFlow was writing shards. Any other file in it stays."""
    if fs.is_link(directory):
        return
    children = fs.children(directory)
    names = list(filter(re.compile(paths.PART_NAME).fullmatch, children))
    urls = [uri.join(directory, name) for name in names]
    if _are_idle(fs, urls or [directory]):
        removal.delete_quietly(fs, urls, _REASON)
        if len(names) == len(children) and fs.exists(directory):
            fs.delete_dir(directory)
