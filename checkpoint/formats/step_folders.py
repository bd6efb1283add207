"""Recognising Orbax's folders, and the latest step of a run, without importing its reader."""

import contextlib
import json
import re
from collections.abc import Mapping

from tffs import errors, uri
from tffs.checkpoint.formats import listing, probing, registry
from tffs.checkpoint.formats.listing import Source

STEP_METADATA = "_CHECKPOINT_METADATA"
AGGREGATE = "checkpoint"
"""Holds the tree in early versions. TensorFlow's state file has the same name."""
ONLY_ITEM = "default"
COMMIT_MARKER = "commit_success.txt"

_STEP = re.compile(r"(?P<series>.*_|)(?P<step>[0-9]{1,100})")
_MAX_METADATA_SIZE = 1 << 20


def find(directory: str, children: Mapping[str, bool]) -> Source | None:
    """Returns the checkpoint that a folder is, or else its latest finished step."""
    if source := at(directory, children):
        return source
    steps = [found for name in children if children[name] and (found := _STEP.fullmatch(name))]
    if len({found["series"] for found in steps}) != 1:
        return None
    for found in sorted(steps, key=lambda found: int(found["step"]), reverse=True):
        folder = uri.join(directory, found[0])
        inside = probing.children(folder)
        if not (source := at(folder, inside)):
            if inside:
                return None  # Another program's step, or a damaged one: never take an older one.
        elif not is_unfinished(folder):
            return source
    return None


def at(directory: str, children: Mapping[str, bool]) -> Source | None:
    """Returns the checkpoint that a folder with these children is, if it is Orbax's."""
    item = uri.join(directory, ONLY_ITEM)
    if _has_own_files(directory, children) or (
        children.get(ONLY_ITEM) and _has_own_files(item, probing.children(item))
    ):
        return Source(directory, file_format=registry.ORBAX)
    return None


def is_unfinished(folder: str) -> bool:
    """On an object store, Orbax writes a step under its final name, and then marks it finished."""
    with contextlib.suppress(errors.NotFoundError, ValueError, AttributeError, RecursionError):
        with probing.open_file(uri.join(folder, STEP_METADATA)) as file:
            fields = json.loads(file.read(0, min(file.size, _MAX_METADATA_SIZE), bulk=True))
        if fields.get("commit_timestamp_nsecs", 0) is None:
            return not probing.is_file(uri.join(folder, COMMIT_MARKER))
    return False


def _has_own_files(directory: str, children: Mapping[str, bool]) -> bool:
    if any(children.get(name) is False for name in registry.ORBAX.folder_files):
        return True
    if children.get(AGGREGATE) is not False:
        return False
    return registry.by_magic(listing.head_of(uri.join(directory, AGGREGATE))) is registry.FLAX
