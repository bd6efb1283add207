"""Splitting and joining `scheme://host/path`. Nothing in a path is unquoted or expanded."""

import os
import posixpath
import re

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*")
_ROOT = re.compile(rf"({SCHEME.pattern})://([^/]*)")
_PASSWORD = re.compile(r"(://[^/\s:@]*:|https?://)[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^\s?]*\?)[^\s'\"]*", re.IGNORECASE)


def as_url(path: PathLike) -> str:
    """A path in any of Python's spellings, as text."""
    return path if type(path) is str else os.fsdecode(path)


def parse(url: str) -> tuple[str, str, str]:
    """Scheme, host and path. A local path has neither scheme nor host."""
    root = _ROOT.match(url) if "://" in url else None
    return (root[1].lower(), root[2], url[root.end() :]) if root else ("", "", url)


def split(url: str) -> tuple[str, str]:
    """The parent directory and the last component. The parent of `s://a` is `s://`."""
    root = _ROOT.match(url)
    start = root.start(2) if root else 0
    parent, name = posixpath.split(url[start:])
    return url[:start] + parent, name


def join(directory: str, name: str) -> str:
    """`name` beneath `directory`. An empty directory is the working directory."""
    return f"{directory}/{name}" if directory and not directory.endswith("/") else directory + name


def has_query(url: str) -> bool:
    """Only a web address has one. Elsewhere `?` is part of a name."""
    return _QUERY.match(url) is not None


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of any URL in it."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))
