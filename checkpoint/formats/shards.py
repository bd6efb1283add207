"""The index of a model that Hugging Face's libraries split: JSON that gives each tensor's file."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tffs import errors, uri
from tffs.checkpoint.formats import identify
from tffs.checkpoint.formats.store import OpenCheckpoint
from tffs.registry import filesystem_for
from tffs.vfs.files import RandomAccessFile

MAX_INDEX_SIZE = 100_000_000
MALFORMED = ValueError, TypeError, KeyError, AttributeError, RecursionError

_Header = TypeVar("_Header")


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated name."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def url_beside(index_url: str, name: str) -> str:
    """Returns the URL of a file that an index names. Raises `ValueError` if it lies elsewhere."""
    if {"", ".."} & set(name.split("/")) or not name.isprintable():
        raise ValueError(f"it names {name!r}, which is outside its folder")
    return uri.join(uri.split(index_url)[0], name)


def read_index(file: RandomAccessFile, format_name: str) -> dict[str, str]:
    """Returns the URL of each tensor's file."""
    with identify.parsing(file, format_name, f"{format_name} index", MALFORMED):
        if file.size > MAX_INDEX_SIZE:
            raise ValueError("it is too large")
        content = file.read(0, file.size, bulk=True)
        files = json.loads(content, object_pairs_hook=unique)["weight_map"]
        urls = {name: url_beside(file.url, name) for name in set(files.values())}
        return {tensor: urls[name] for tensor, name in files.items()}


def read_each(
    checkpoint: OpenCheckpoint, urls: Iterable[str], parse: Callable[[RandomAccessFile], _Header]
) -> dict[str, _Header]:
    """Parses the shards, several at once where requests are slow. They come back sorted."""
    urls = sorted(set(urls))
    fs, files = filesystem_for(checkpoint.url), checkpoint.open_files
    try:
        headers = fs.run_requests(lambda url: parse(files.get(url)), urls)
    except (errors.NotFoundError, errors.DataLossError):
        checkpoint.check_current()  # A save deletes the shards of the index that it replaces.
        raise
    return dict(zip(urls, headers, strict=True))


def check_complete(listed: Mapping[str, str], found: Iterable[str]) -> None:
    if missing := listed.keys() - set(found):
        name = min(missing)
        cause = f"the index places it in {uri.split(listed[name])[1]}, which does not hold it"
        raise errors.DataLossError(cause, tensor=name)
