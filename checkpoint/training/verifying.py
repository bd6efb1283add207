"""Verifying a checkpoint, or every checkpoint of a folder."""

import contextlib
from collections.abc import Iterator

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, probing
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.reading import loading, sources
from tffs.checkpoint.training import catalog
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training.state_file import FolderState


def verify(path: uri.PathLike, *, progress: Progress | None = None) -> list[errors.TffsError]:
    """Reads a checkpoint, or all those of a folder, and returns an error for each fault.

    Not finding a checkpoint, or an outage, raises.
    """
    return [fault for _, faults in verify_each(path, progress=progress) for fault in faults]


def verify_each(
    path: uri.PathLike, *, progress: Progress | None = None
) -> Iterator[tuple[str, list[errors.TffsError]]]:
    """As `verify`, but yields the prefix of each checkpoint with its faults."""
    url = paths.expand(path)
    if not _holds_checkpoints(url):
        yield loading.verify_one(url, meter := _meter([url], progress))
        meter.finish()
        return
    try:
        folder = folders.look(url)
    except errors.DataLossError as fault:
        yield fault.path or url, [fault]
        folder = folders.Folder(url, FolderState())
    found = folder.checkpoints() + listing.find_other_formats(url, folder.children)
    prefixes = [source.prefix for source in found]
    for name in folder.lost():
        index = uri.join(url, name + paths.INDEX_SUFFIX)
        yield uri.join(url, name), [errors.DataLossError("the index is missing", index)]
    with contextlib.suppress(errors.InvalidArgumentError, errors.DataLossError):
        try:  # What `load` takes can lie elsewhere, as a SavedModel's variables do.
            prefixes.append(sources.resolve(uri.join(url, "")).prefix)
        except errors.NotFoundError as fault:
            if folder.state.latest and folder.state.latest not in folder.lost():
                yield uri.join(url, folder.state.latest), [fault]
    prefixes = list({paths.absolute(prefix): prefix for prefix in prefixes}.values())
    meter = _meter(prefixes, progress)
    for prefix in prefixes:
        try:
            yield prefix, loading.verify_one(prefix, meter)[1]
        except errors.UnimplementedError:
            if len(found) == 1:  # Beside others, a file that tffs cannot read is no fault.
                raise
        except catalog.FAULTS as fault:
            is_pruned = isinstance(fault, errors.NotFoundError) and all(
                source.prefix != prefix for source in listing.find_checkpoints(url)
            )
            if not is_pruned:
                yield prefix, [fault]
    meter.finish()


def _meter(prefixes: list[str], progress: Progress | None) -> Meter:
    total = 0
    for prefix in prefixes if progress else ():
        with contextlib.suppress(errors.UnimplementedError, *catalog.FAULTS):  # Reported later.
            total += loading.with_reader(prefix, lambda reader: reader.size_of())
    return Meter(progress, total)


def _holds_checkpoints(url: str) -> bool:
    """Whether the path is a folder with checkpoints directly in it. A real prefix wins."""
    if uri.has_query(url):
        return False
    try:
        if not (url.endswith("/") or paths.is_bucket(url)) and probing.is_file(
            url + paths.INDEX_SUFFIX
        ):
            return False
        children = probing.children(url)
    except errors.PermissionDeniedError:  # One checkpoint can be read without the right to list.
        return False
    return bool(
        listing.find_checkpoints(url, children) or listing.find_other_formats(url, children)
    )
