"""Suggesting the tensor or the checkpoint that a user may have meant."""

import contextlib
import difflib
import re
from collections.abc import Sequence

from tffs import errors, uri
from tffs.checkpoint.formats import identify, listing, paths, probing
from tffs.checkpoint.formats.listing import Source, natural_key

_MAX_COMPARED_NAMES = 2000
_MAX_LISTED = 20


def explain_missing(name: str, names: Sequence[str]) -> str:
    """Returns the cause to give for a name that is not among a checkpoint's."""
    whole = re.sub(r"/part_[0-9]+(?=/|:|$)", "", name).removesuffix(":0")
    if whole in names and "/part_" in name:
        return f"not found; its parts are stored together as {whole!r}, which get_slice can cut"
    likely = [whole] if whole in names else []
    if len(names) > _MAX_COMPARED_NAMES:  # Comparing is slow: keep those with the most words.
        words = set(re.findall(r"[^\W_]+", name))
        names = sorted(names, key=lambda other: -sum(word in other for word in words))
    likely = likely or difflib.get_close_matches(name, names[:_MAX_COMPARED_NAMES], cutoff=0.5)
    likely = likely or [other for other in names if name in other][:3]
    if likely:
        return f"not found; did you mean {' or '.join(map(repr, likely))}?"
    return "not found; `tffs inspect` lists the names"


def mention(found: list[Source]) -> str:
    """Returns a clause that lists the last few checkpoints, to end an error with."""
    names = [repr(uri.split(source.prefix)[1]) for source in found[-_MAX_LISTED:]]
    more = f" and {len(found) - len(names)} earlier ones" if len(found) > len(names) else ""
    return f"; the folder has {', '.join(names)}{more}" if found else ""


def _name_largest_file(directory: str, children: dict[str, bool]) -> str:
    """What the user took for a checkpoint, if it is of a kind that we know."""
    with contextlib.suppress(errors.TffsError):
        names = listing.file_names(children)[:_MAX_LISTED]
        found = {name: probing.stat(uri.join(directory, name)) for name in names}
        sizes = {name: statistics.length for name, statistics in found.items() if statistics}
        if any(sizes.values()):
            name = max(sizes, key=sizes.__getitem__)
            if kind := identify.recognise(listing.head_of(uri.join(directory, name))):
                return f"; {name!r} is {kind}"
    return ""


def nothing_at(url: str) -> errors.TffsError:
    """Returns the error for a path with no checkpoint, which says what is there instead."""
    names = probing.children(url)
    if names.keys() & set(paths.SAVED_MODEL_FILES):
        return errors.NotFoundError(f"this SavedModel has no {paths.SAVED_MODEL_PREFIX}.index", url)
    if any(map(paths.DATA_SUFFIX.search, names)):
        return errors.NotFoundError("this folder has data files, but their .index is missing", url)
    if any(map(listing.is_part, names)):
        return errors.NotFoundError("this folder has shards, but their index is missing", url)
    if names:
        folders = sorted((name for name in names if names[name]), key=natural_key)[-_MAX_LISTED:]
        hint = f"; try a subfolder: {', '.join(map(repr, folders))}" if folders else ""
        return errors.NotFoundError(
            f"this folder holds no checkpoint{_name_largest_file(url, names)}{hint}", url
        )
    directory, wanted = uri.split(url)
    indexes: set[str] = set()
    if uri.parse(url)[2]:
        with contextlib.suppress(errors.TffsError):
            indexes = listing.sort_files(probing.children(directory)).indexes
    if {wanted, wanted.removesuffix(paths.INDEX_SUFFIX)} & indexes:
        return errors.NotFoundError("its index is a link to a missing file; fetch that", url)
    nearby = list(map(Source, sorted(indexes, key=natural_key)))
    return errors.NotFoundError(
        f"no checkpoint here: no {paths.INDEX_SUFFIX} file, V1 file or folder of them"
        + mention(nearby),
        url,
    )
