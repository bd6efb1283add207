"""Finding the checkpoint that a path means, however it is spelled."""

import contextlib
import re

from tffs import errors, uri
from tffs.checkpoint.formats import identify, listing, paths, probing, registry, step_folders
from tffs.checkpoint.formats.listing import Source, find_checkpoints
from tffs.checkpoint.formats.state import STATE_FILE_NAME, read_latest
from tffs.checkpoint.reading.suggestions import mention, nothing_at
from tffs.registry import filesystem_for, mounted_at

_MAX_MOVED_DEPTH = 16
_MAX_QUOTED = 1000


def resolve(path: uri.PathLike) -> Source:
    """Takes a prefix, any file of a checkpoint, a state file, or a training or SavedModel folder.

    A file whose name suggests a format wins. Next, a real prefix wins over every other reading,
    unless the path ends in a slash. An archive is a folder.
    """
    typed = paths.expand(path)
    source, member = _archive_above(typed)
    source = source or _resolve(filesystem_for(typed).pin_name(typed))
    return _in_archive(source, member) if source.format in registry.ARCHIVES else source


def check_outside_archives(url: str) -> None:
    """Refuses to delete from a folder that is an archive, or lies in one."""
    if archive := _archive_above(url + "/")[0]:
        cause = "nothing can be deleted inside an archive; unpack it, or delete all of it"
        raise errors.FailedPreconditionError(cause, archive.prefix)


def _archive_above(url: str) -> tuple[Source | None, str]:
    """Returns the archive that a path leads through, if any, and the rest of the path."""
    for slash in () if uri.has_query(url) else re.finditer("/", url):
        above = url[: slash.start()]
        if registry.by_name(above) in registry.ARCHIVES and uri.parse(above)[2]:
            source = listing.by_content(filesystem_for(above).pin_name(above))
            if source and source.format in registry.ARCHIVES:
                return source, url[slash.end() :]
    return None, ""


def _in_archive(archive: Source, member: str) -> Source:
    """Finds the checkpoint in an archive, passing through any folder that only holds another."""
    from tffs.checkpoint.formats import archives  # With `tarfile`, it is slow to import.

    root, fs = archives.open_archive(archive.prefix, archive.format)
    url = uri.join(root, member)
    while True:
        children = fs.children(url)
        shown = [name for name in children if not name.startswith((".", "__MACOSX"))]
        if len(shown) != 1 or not children[shown[0]] or shown == [paths.VARIABLES]:
            break
        url = uri.join(url, shown[0] + "/")
    source = _resolve(url) if not url.endswith("/") else _in_folder(url)
    if source is None:
        raise nothing_at(url)
    if source.format in registry.ARCHIVES:
        cause = "it is an archive within an archive; unpack the outer one first"
        raise errors.UnimplementedError(cause, source.prefix)
    return source._replace(archive=fs)


def _resolve(typed: str) -> Source:
    if source := _by_file_name(typed) or (_by_magic(typed) if uri.has_query(typed) else None):
        return source
    if uri.has_query(typed):
        raise errors.InvalidArgumentError(
            "a checkpoint is several files, and a URL with a query names only one; drop the query, "
            "or download each file with `tffs fs cp`",
            typed,
        )
    url = typed if typed.endswith("://") else typed.rstrip("/") or typed
    if url != typed and (source := _in_folder(url)):
        return source
    is_bucket = paths.is_bucket(url)
    if not is_bucket and (source := _bundle_at(url) or _by_member(url)):
        return source
    # A folder's names come before asking what it is, since a web server shows a page for it.
    if source := _by_folder_state(url) or (not is_bucket and _v1_at(url)) or _saved_model_in(url):
        return source
    directory, name = uri.split(url)
    if probing.is_file(url):
        if name in paths.SAVED_MODEL_FILES:
            return _resolve(uri.join(directory or ".", paths.SAVED_MODEL_PREFIX))
        if name in (*registry.ORBAX.folder_files, step_folders.AGGREGATE) and (
            source := step_folders.at(directory or ".", {name: False})
        ):
            return source
        return _by_magic(url) or _behind_page(url) or _by_state_file(url)
    if source := _by_listing(url) or _by_v1_shards(url.removesuffix(paths.ANY_V1_SHARD)):
        return source
    raise nothing_at(url)


def locate(directory: str, recorded: str) -> Source | None:
    """The checkpoint that a state file's entry names.

    Folders get moved and copied, so a match inside `directory` wins over the recorded place.
    """
    here = uri.join(paths.absolute(directory), "")
    components = re.split(r"[/\\]", recorded.removeprefix(here))[-_MAX_MOVED_DEPTH:]
    is_bare = "/" not in recorded
    candidates = [uri.join(directory, recorded)] if is_bare else []
    for first in range(len(components)):
        if not {"", ".", ".."} & set(components[first:-1]):
            candidates.append(uri.join(directory, "/".join(components[first:])))
    # A state file may point elsewhere, but not to another host or scheme, nor out of an archive.
    place = recorded_place(directory, recorded)
    is_near = uri.parse(place)[:2] == uri.parse(directory)[:2]
    if is_near and mounted_at(place) is mounted_at(here) and not paths.is_bucket(place):
        candidates.append(place)
    for candidate in dict.fromkeys(candidates):
        with contextlib.suppress(errors.InvalidArgumentError):  # Not a name on this back end.
            if source := _at_prefix(candidate):
                return source
    return None


def follow_state(url: str, directory: str) -> tuple[str, Source | None]:
    """The latest entry of a state file, and the latest checkpoint unless that is missing.

    A trainer can move on, and prune that checkpoint, between the two looks.
    """
    missing = None
    while True:
        recorded, set_aside = read_latest(url)
        source = None
        if set_aside is not None and uri.split(url)[1] == STATE_FILE_NAME:
            source = _highest_step_from(recorded, directory, set_aside)
        source = source or locate(directory, recorded) or _unreadable_v1_file(directory, recorded)
        if source or recorded == missing:
            return recorded, source
        missing = recorded


def _highest_step_from(recorded: str, directory: str, set_aside: set[str]) -> Source | None:
    """What a manager would resume. Its save may have been killed before it updated the state file.

    None if the folder cannot be listed.
    """
    series, first = listing.split_name(recorded)
    if first is None or "/" in recorded:
        return None

    def is_from_first(name: str) -> bool:
        other, step = listing.split_name(name)
        return other == series and (step or 0) >= first

    try:
        children = probing.children(directory, f"{series}-")
    except errors.PermissionDeniedError:
        return None
    for source in find_checkpoints(directory, children, is_from_first)[::-1]:
        name = uri.split(source.prefix)[1]
        if name not in set_aside and (name == recorded or not probing.is_unfinished(source.prefix)):
            return source
    return None


def _unreadable_v1_file(directory: str, recorded: str) -> Source | None:
    """Returns a V1 file that exists but is cut short or foreign, so that opening it says why."""
    name = re.split(r"[/\\]", recorded)[-1]
    if (
        name == STATE_FILE_NAME
        or name.endswith(paths.META_SUFFIX)
        or paths.DATA_SUFFIX.search(name)
    ):
        return None
    url = uri.join(directory, name)
    with contextlib.suppress(errors.InvalidArgumentError):
        if probing.is_file(url) and not listing.is_table(url):
            return Source(url, (url,))
    return None


def recorded_place(directory: str, recorded: str) -> str:
    is_absolute = recorded.startswith("/") or uri.parse(recorded)[0]
    return recorded if is_absolute else uri.join(directory, recorded)


def _by_file_name(url: str) -> Source | None:
    """Finds a file by its suffix. If a model's file is missing, its shard index will do."""
    if (format := registry.by_name(url)) and (format.module or format in registry.ARCHIVES):
        for file in (url, url + registry.SHARD_INDEX_SUFFIX):
            if registry.by_name(file) is not format:
                continue
            if format.is_writable and probing.is_file(file):
                return Source(file, file_format=format)
            if not format.is_writable and (source := listing.by_content(file)):
                return source
    return None


def _by_magic(url: str) -> Source | None:
    """If the content is unknown, the name picks the format, whose parser reports the fault."""
    if source := listing.by_content(url):
        return source
    named = registry.by_name(url)
    if named and (named.module or not named.magic) and probing.is_file(url):
        return Source(url, file_format=registry.UNKNOWN_BIN if _is_foreign(url, named) else named)
    return None


def _is_foreign(url: str, named: registry.Format) -> bool:
    """Whether a file of unknown content is likelier another program's than a damaged checkpoint."""
    name = registry.file_name(url)
    if not name.endswith(".bin") or name in named.folder_files or listing.is_part(name):
        return False
    return not identify.stand_in(listing.head_of(url))


def _behind_page(url: str) -> Source | None:
    """A web server shows a page for a folder, which then looks like a file."""
    return _by_listing(url) if re.match(identify.PAGE, listing.head_of(url)) else None


def _by_listing(directory: str) -> Source | None:
    """A folder's only checkpoint. TensorFlow's come first, then usual names, then any other.

    Only probing finds a V1 file that has no `.meta`, so a usual name comes before that.
    """
    children = probing.children(directory)
    files = listing.sort_files(children)
    usual = listing.by_usual_name(directory, children)
    if usual and not (files.indexes or files.metas):
        return usual
    if source := _only(directory, find_checkpoints(directory, children)) or usual:
        return source
    found = listing.find_other_formats(directory, children)
    if not found and (source := step_folders.find(directory, children)):
        return source
    return _only(directory, found or listing.find_unnamed(directory, children))


def _at_prefix(url: str) -> Source | None:
    """The checkpoint that TensorFlow would open at exactly this path."""
    return _bundle_at(url) or _v1_at(url)


def _bundle_at(url: str) -> Source | None:
    return Source(url) if probing.is_file(url + paths.INDEX_SUFFIX) else None


def _v1_at(url: str) -> Source | None:
    if url.endswith(paths.INDEX_SUFFIX):
        return None
    source = listing.v1_source(url)
    if source.v1_files != (url,):
        return source if probing.is_file(url) or probing.is_file(source.v1_files[0]) else None
    return source if listing.is_table(url) else None


def _by_member(url: str) -> Source | None:
    if url.endswith(paths.INDEX_SUFFIX):
        return Source(url.removesuffix(paths.INDEX_SUFFIX)) if probing.is_file(url) else None
    if url.endswith(paths.META_SUFFIX):
        prefix = url.removesuffix(paths.META_SUFFIX)
    elif shard := paths.DATA_SUFFIX.search(url):
        prefix = url[: shard.start()]
    else:
        return None
    if source := _at_prefix(prefix) or _by_v1_shards(prefix) or _v1_at(url):
        return source
    raise errors.NotFoundError(
        "the checkpoint's index is missing, and its other files cannot be read without it",
        prefix + paths.INDEX_SUFFIX,
    )


def _by_v1_shards(prefix: str) -> Source | None:
    return _only(prefix, listing.v1_shards_of(prefix)) if uri.parse(prefix)[2] else None


def _by_state_file(url: str) -> Source:
    directory, name = uri.split(url)
    try:
        recorded, source = follow_state(url, directory)
    except errors.DataLossError:
        if name.startswith(STATE_FILE_NAME):
            raise
        with filesystem_for(url).new_random_access_file(url) as file:
            raise identify.not_a_table(file) from None
    if source:
        return source
    raise errors.NotFoundError(
        f"it names the checkpoint {uri.redact(recorded)[:_MAX_QUOTED]!r}, which is missing"
        + mention(find_checkpoints(directory)),
        url,
    )


def _by_folder_state(directory: str) -> Source | None:
    state_url = uri.join(directory, STATE_FILE_NAME)
    if probing.is_file(state_url):
        try:
            return _by_state_file(state_url)
        except errors.DataLossError:
            if source := step_folders.at(directory, {STATE_FILE_NAME: False}):
                return source
            if len(found := find_checkpoints(directory)) != 1:
                raise
            return found[0]
    return None


def _saved_model_in(directory: str) -> Source | None:
    return _bundle_at(uri.join(directory, paths.SAVED_MODEL_PREFIX))


def _in_folder(directory: str) -> Source | None:
    return _by_folder_state(directory) or _saved_model_in(directory) or _by_listing(directory)


def _only(url: str, found: list[Source]) -> Source | None:
    if len(found) > 1:
        raise errors.InvalidArgumentError(
            f"there are {len(found)} checkpoints and no state file, so name one{mention(found)}",
            url,
        )
    return found[0] if found else None
