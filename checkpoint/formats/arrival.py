"""The order in which a folder's files must arrive, so that no checkpoint shows before it is whole.

It goes by names alone, and errs toward holding a file back.
"""

import enum
import posixpath
from typing import NamedTuple

from tffs.checkpoint.formats import listing, paths, registry
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.formats.step_folders import COMMIT_MARKER, STEP_METADATA

_SHARD_LISTS = [end for one in registry.FORMATS for end in one.suffixes if end.endswith(".json")]
_SEALS = *paths.SAVED_MODEL_FILES, STEP_METADATA


class Stage(enum.IntEnum):
    DATA = 0
    INDEX = 1
    """Names data files."""
    SEAL = 2
    """Says that a folder, with the indexes in it, is a checkpoint."""
    MARKER = 3
    """Says that a sealed folder is finished."""
    STATE = 4
    """Names the checkpoint from which a run resumes."""
    SET_ASIDE = 5
    """Would be resumed, but for the state file. Only that file's content tells which these are."""


class Role(NamedTuple):
    stage: Stage
    covers: str | None = None
    """The file vouches for those of earlier stages whose paths start with this."""


def role_of(url: str) -> Role:
    name = posixpath.basename(url)
    folder = url.removesuffix(name)
    if name == STATE_FILE_NAME:
        return Role(Stage.STATE)
    if name in _SEALS:
        return Role(Stage.SEAL, folder)
    if name == COMMIT_MARKER:
        return Role(Stage.MARKER, folder)
    if name.endswith(paths.INDEX_SUFFIX):
        return Role(Stage.INDEX, url.removesuffix(paths.INDEX_SUFFIX) + ".data-")
    for suffix in _SHARD_LISTS:
        if name.endswith(suffix):
            return Role(Stage.INDEX, url.removesuffix(suffix))
    if name != (stem := listing.without_shard_suffix(name)) and name.startswith(f"{stem}-00000-"):
        return Role(Stage.INDEX, f"{folder}{stem}-")
    if not registry.by_name(name) and any(name in one.folder_files for one in registry.FORMATS):
        return Role(Stage.INDEX, folder)
    return Role(Stage.DATA)
