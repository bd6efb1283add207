"""The scanner: recognising the checkpoints in a folder's listing.

It sits below `training`, which builds on it, because opening a folder by its path needs it too.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint.formats import identify, paths, probing, registry, zip_entries
from tffs.checkpoint.formats.window import Window
from tffs.registry import filesystem_for

_MAX_PROBED_FILES = 100  # Of those whose names do not suggest a checkpoint.
_MAX_UNNAMED_FILES = 20  # Each is read, to see if it is of another format than TensorFlow's.
_NUMBERED = re.compile(r"(.*)-([0-9]{1,30})", re.DOTALL)
_NOT_TABLES = re.compile(
    r"\.(?:json|txt|md|py|ya?ml|csv|log|model|png|jpe?g|distcp)\Z|tfevents"
    r"|\A\.(?:git|tffs-)|\A(?:LICENSE|README)"
)
_ANY_FORMAT = re.compile(r"\.(?:ckpt|pkl|pth?\.tar)\Z|\Acheckpoint_[0-9]+\Z")
_USUAL_NAMES = {name for f in registry.FORMATS if not f.is_folder for name in f.folder_files}


class Source(NamedTuple):
    prefix: str
    """As TensorFlow spells it: for a sharded V1 checkpoint, `P-?????-of-0000N`."""
    v1_files: tuple[str, ...] = ()
    """Empty for a V2 checkpoint."""
    file_format: registry.Format | None = None
    """Set for any format but TensorFlow's. `prefix` is then the file that lists the tensors."""
    archive: object = None
    """Holding this keeps the archive that the checkpoint lies in open, as a folder."""

    @property
    def format(self) -> registry.Format:
        return self.file_format or (registry.V1 if self.v1_files else registry.BUNDLE)


class Listing(NamedTuple):
    """A folder's files, sorted by their names alone."""

    indexes: set[str]
    """The `P` of each `P.index`."""
    data: dict[str, list[str]]
    """The data files of each `P`, with or without an index."""
    metas: set[str]
    """The `P` of each `P.meta`."""
    others: list[str]
    """Any of these may be a V1 checkpoint. One file stands for each set of shards."""


def sort_files(children: Mapping[str, bool]) -> Listing:
    """Takes the result of `scan_dir`, and touches no storage."""
    listing, others = Listing(set(), {}, set(), []), dict[str, str]()
    for name in sorted(file_names(children)):
        if name.endswith(paths.INDEX_SUFFIX):
            listing.indexes.add(name.removesuffix(paths.INDEX_SUFFIX))
        elif name.endswith(paths.META_SUFFIX):
            listing.metas.add(name.removesuffix(paths.META_SUFFIX))
        elif suffix := paths.DATA_SUFFIX.search(name):
            listing.data.setdefault(name[: suffix.start()], []).append(name)
        else:
            others.setdefault(paths.V1_SHARD_SUFFIX.sub(r"-?????-of-\1", name), name)
    listing.others.extend(others.values())
    return listing


def find_checkpoints(
    directory: str,
    children: Mapping[str, bool] | None = None,
    named: Callable[[str], object] | None = None,
) -> list[Source]:
    """Returns the checkpoints directly in a folder, in natural order.

    `children` is the folder's listing, if the caller has it. `named` selects checkpoints by name,
    which for V1 shards is without the shard suffix.

    An index with data files beside it is a checkpoint, even if damaged. Any other file must show
    the magic number, because other tools write `.index` and `-00000-of-00010` files too.
    """
    listing = sort_files(probing.children(directory) if children is None else children)
    found: set[Source] = set()
    likely: dict[str, Source] = {}
    unlikely: dict[str, Source] = {}
    for name in filter(named, listing.indexes) if named else listing.indexes:
        source = Source(uri.join(directory, name))
        if name in listing.data or name in listing.metas:
            found.add(source)
        else:
            likely[source.prefix + paths.INDEX_SUFFIX] = source
    for file in listing.others:
        name, url = without_shard_suffix(file), uri.join(directory, file)
        if named(name) if named else name in listing.metas:
            likely[url] = v1_source(url)
        elif named or registry.by_name(file) or _NOT_TABLES.search(file):
            continue
        elif "ckpt" in name or name != file or len(unlikely) < _MAX_PROBED_FILES:
            unlikely[url] = v1_source(url)

    def probe(url: str) -> None:
        try:
            is_checkpoint = is_table(url)
        except errors.PermissionDeniedError:  # Whoever opens it gets the error.
            is_checkpoint = url in likely
        if is_checkpoint:
            found.add(likely.get(url) or unlikely[url])

    filesystem_for(directory).run_requests(probe, [*likely, *unlikely])
    return sorted(found, key=lambda source: (natural_key(source.prefix), source))


def find_other_formats(directory: str, children: Mapping[str, bool]) -> list[Source]:
    """Returns a folder's checkpoints in formats other than TensorFlow's, by their names.

    A name such as `.bin` or `.ckpt` means several things, so there the content decides.
    """
    found: dict[str, Source | None] = {}
    unsure = []
    for name in sorted(file_names(children), key=natural_key):
        url, format = uri.join(directory, name), registry.by_name(name)
        if is_part(name):
            continue
        if format and format.is_writable:
            found[url] = Source(url, file_format=format)
        elif (format and format.module) or name in _USUAL_NAMES or _ANY_FORMAT.search(name):
            found[url] = None
            unsure.append(url)

    def probe(url: str) -> None:
        with contextlib.suppress(errors.PermissionDeniedError, errors.NotFoundError):
            found[url] = by_content(url)

    filesystem_for(directory).run_requests(probe, unsure)
    return [source for source in found.values() if source and source.format.module]


def by_usual_name(directory: str, children: Mapping[str, bool]) -> Source | None:
    """Returns the checkpoint that a folder stands for, by the table's `folder_files`."""
    for format in registry.FORMATS:
        for name in format.folder_files:
            url = uri.join(directory, name)
            # A web server lists nothing, and still has the file.
            if children.get(name) is False if children else probing.is_file(url):
                return Source(directory if format.is_folder else url, file_format=format)
    return None


def find_unnamed(directory: str, children: Mapping[str, bool]) -> list[Source]:
    """As `find_other_formats`, among the first few files whose names suggest no format."""
    names = [name for name in file_names(children) if not (is_part(name) or registry.by_name(name))]
    urls = [uri.join(directory, name) for name in names[:_MAX_UNNAMED_FILES]]
    found = filesystem_for(directory).run_requests(by_content, urls)
    return [source for source in found if source and source.format.module]


def is_part(name: str) -> bool:
    """Whether a file is one of several, and no checkpoint by itself."""
    return any(one.part_name and re.search(one.part_name, name) for one in registry.FORMATS)


def _has_content(url: str) -> bool:
    """False for pipes and devices too, which have no length and must not be opened."""
    statistics = probing.stat(url)
    return statistics is not None and not statistics.is_directory and statistics.length > 0


def head_of(url: str) -> bytearray:
    if not _has_content(url):
        return bytearray()
    with filesystem_for(url).new_random_access_file(url) as file:
        return identify.head_of(file)


def by_content(url: str) -> Source | None:
    """Knows a file by its first bytes, and a zip archive by its members' names."""
    format = registry.by_magic(head_of(url))
    if format is registry.ZIP:
        with filesystem_for(url).new_random_access_file(url) as file:
            try:
                names = [entry.name for entry in zip_entries.read_entries(Window(file))]
                format = registry.by_zip_members(names) or format
            except zip_entries.MALFORMED:
                format = registry.by_name(url) or format
    return Source(url, file_format=format) if format else None


def v1_shards_of(prefix: str, children: Mapping[str, bool] | None = None) -> list[Source]:
    """Returns each set of V1 shards `prefix-SSSSS-of-NNNNN`, from the folder's listing if given."""
    directory, name = uri.split(prefix)
    start = f"{name}-00000-of-"
    children = probing.children(directory, start) if children is None else children
    firsts = (child for child in children if child.startswith(start))
    shards = (child for child in firsts if paths.V1_SHARD_SUFFIX.fullmatch(child, len(name)))
    return [v1_source(uri.join(directory, shard)) for shard in shards]


def v1_source(url: str) -> Source:
    """One shard stands for them all, since alone it would be a silently shorter checkpoint."""
    shard = paths.V1_SHARD_SUFFIX.search(url)
    if not shard or not int(shard[1]):
        return Source(url, (url,))
    base, count = url[: shard.start()], shard[1]
    files = tuple(f"{base}-{number:05d}-of-{count}" for number in range(int(count)))
    return Source(f"{base}-?????-of-{count}", files)


def without_shard_suffix(name: str) -> str:
    """Returns the `P` of a V1 shard `P-00001-of-00002`, or of the pattern `P-?????-of-00002`."""
    return paths.V1_SHARD_SUFFIX.sub("", name)


def meta_of(name: str) -> str:
    """Returns where TF1 keeps the graph that goes with a checkpoint."""
    return without_shard_suffix(name) + paths.META_SUFFIX


def split_name(name: str) -> tuple[str, int] | tuple[None, None]:
    """Returns the series and the step."""
    numbered = _NUMBERED.fullmatch(without_shard_suffix(name))
    return (numbered[1], int(numbered[2])) if numbered else (None, None)


def is_table(url: str) -> bool:
    """Whether a file is there that ends as an index or a V1 checkpoint does."""
    fs = filesystem_for(url)
    if not fs.supports("open_file") and not _has_content(url):
        return False
    try:
        with fs.open_file(url) as file:
            return identify.is_table(file)
    except errors.MissingBucketError:
        raise
    except errors.NotFoundError:
        return False


def natural_key(name: str) -> list[str | int]:
    """Sorts `ckpt-999` before `ckpt-1000`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def file_names(children: Mapping[str, bool]) -> list[str]:
    """Leaves out folders, and the `._NAME` that macOS puts beside each file on a share."""
    return [
        name
        for name, is_directory in children.items()
        if not is_directory and not (name.startswith("._") and name[2:] in children)
    ]
