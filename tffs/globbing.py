"""Matching a glob pattern by listing directories, one component at a time."""

from __future__ import annotations

import contextlib
import fnmatch
import re
from typing import TYPE_CHECKING

from tffs import errors, uri

if TYPE_CHECKING:
    from tffs.filesystem import Filesystem

_WILDCARD = re.compile(r"[*?\[]")


def get_matching_paths(fs: Filesystem, pattern: str) -> list[str]:
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return [pattern] if fs.exists(pattern) else []
    root = pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]
    matches = [root]
    for component in filter(None, pattern[len(root) :].split("/")):
        directories, matches = matches, []
        for directory in directories:
            with contextlib.suppress(errors.NotFoundError, errors.FailedPreconditionError):
                children = fs.scan_dir(directory, _WILDCARD.split(component)[0])
                names = fnmatch.filter(children, component.replace("[^", "[!"))
                matches += [uri.join(directory, name) for name in names]
    return matches
