"""Choosing a destination's format, and guarding what is there.

A tool looks at its destination before it opens any source, and may replace only what it saw then.
So a save that lands while it works is a conflict, and never a lost update.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from tffs import errors, uri
from tffs.checkpoint.formats import listing, paths, probing, registry
from tffs.checkpoint.formats.flat import Exporter, NewFile
from tffs.checkpoint.writing.commit import Transaction, access_for, index_stamp, is_staging
from tffs.registry import filesystem_for
from tffs.vfs import atomic, drafts, removal
from tffs.vfs.stamp import Stamp, current_stamp


@dataclass(frozen=True)
class PrefixDestination:
    """A bundle."""

    prefix: str
    base: Stamp | None
    """The index that may be replaced."""
    children: dict[str, bool] | None = None
    """What the folder held under this name, if `check` listed it."""

    @classmethod
    def check(
        cls, path: uri.PathLike, overwrite: bool, children: dict[str, bool] | None = None
    ) -> Self:
        """Raises if writing here would replace something unasked, or hide something.

        `children` is the caller's listing of the names that start with the prefix, if it has one.
        """
        prefix = bundle_prefix(path)
        fs = filesystem_for(prefix)
        directory, name = uri.split(prefix)
        may_exist = children is None or name + paths.INDEX_SUFFIX in children
        base = index_stamp(prefix) if may_exist else None
        if base is not None:
            if not overwrite:
                raise already_exists(prefix)
            return cls(prefix, base)
        if children is None:
            children = probing.children(directory, name)
        if children.get(name):
            raise paths.names_a_folder(prefix)
        is_file = name in children if fs.supports("get_children") else probing.is_file(prefix)
        if is_file or listing.v1_shards_of(prefix, children):
            raise errors.AlreadyExistsError(
                "a V1 checkpoint or another file has this name, and cannot be replaced in one "
                "step; choose another prefix, or delete it first",
                prefix,
            )
        return cls(prefix, base, children)

    def begin(self, sources: Iterable[str] = ()) -> Transaction:
        """Starts the save. Raises now if the old index has changed, as it may also be a source."""
        transaction = Transaction.replacing(self.base, self.prefix, sources, self.children)
        if self.base is not None and index_stamp(transaction.prefix) != self.base:
            raise transaction.conflict()
        return transaction


@dataclass(frozen=True)
class FileDestination:
    """A checkpoint in a format that tffs exports to."""

    prefix: str
    """The file's name as it was given."""
    url: str
    """The same, pinned against a change of directory."""
    exporter: Exporter
    bases: dict[str, Stamp | None]
    """Each commit point that would stand for the same checkpoint."""

    @classmethod
    def check(cls, path: uri.PathLike, overwrite: bool) -> Self:
        prefix = paths.destination(path)
        url, exporter = paths.absolute(prefix), registry.for_writing(prefix).load(prefix)
        fs = filesystem_for(url)
        bases = {point: current_stamp(fs, point) for point in exporter.commit_points(url)}
        for point, base in bases.items():
            if base is not None and not overwrite:
                raise already_exists(point)
        return cls(prefix, url, exporter, bases)

    def publish(self, files: Sequence[NewFile], sources: Iterable[str] = ()) -> str:
        """Writes the files, deletes what they replace, and returns the last one's path.

        Nothing refers to the others until the last appears, which it does whole or not at all.
        """
        *parts, last = files
        fs, directory = filesystem_for(self.url), uri.split(self.url)[0]
        atomic.create_folder(fs, directory)
        existing = [url for url, base in self.bases.items() if base is not None]
        obsolete = {url: self._own_files(url) for url in existing}
        access = access_for(
            [*existing, *(url for own in obsolete.values() for url in own)], sources
        )
        strays = self._strays()
        written: dict[str, Stamp | None] = {}
        try:
            for part in parts:
                with atomic.upload_if_unchanged(fs, part.url, None, part.size, access) as upload:
                    part.write(upload)
                written[part.url] = current_stamp(fs, part.url)
            # Under a lock, another export may have taken our shards for strays.
            base, rivals = self.bases[last.url], self.bases | (written if self._has_lock else {})
            with atomic.upload_if_unchanged(
                fs, last.url, base, last.size, access, rivals
            ) as upload:
                last.write(upload)
        except BaseException:
            self._discard(written, last.url)
            raise
        self._delete_replaced(obsolete, last.url)
        if strays:
            with atomic.locked(fs, directory):
                unused = strays & self._strays()
                removal.delete_quietly(fs, unused, "the export that wrote it never finished")
        return uri.join(uri.split(self.prefix)[0], uri.split(last.url)[1])

    @property
    def _has_lock(self) -> bool:
        return is_staging(self.url)

    def _strays(self) -> set[str]:
        """Returns what killed exports may have left. In doubt, that is nothing.

        A live export that began before our commit will meet a conflict, if there is a lock.
        """
        fs, directory = filesystem_for(self.url), uri.split(self.url)[0]
        with contextlib.suppress(errors.TffsError):
            shards = self.exporter.stray_files(self.url)
            if not self._has_lock:
                return {url for url in shards if drafts.is_abandoned(fs, url)}
            names = filter(drafts.NAME.fullmatch, probing.children(directory, drafts.PREFIX))
            urls = (uri.join(directory, name) for name in names)
            return {*shards, *(url for url in urls if drafts.is_abandoned(fs, url))}
        return set()

    def _own_files(self, commit_point: str) -> dict[str, Stamp | None]:
        """Returns the other files of the checkpoint there. A damaged one has none to be sure of."""
        try:
            urls = self.exporter.own_files(commit_point)
        except (errors.NotFoundError, errors.DataLossError):
            return {}
        return {url: current_stamp(filesystem_for(url), url) for url in urls}

    def _discard(self, written: dict[str, Stamp | None], commit_point: str) -> None:
        """Deletes the written files, unless a commit that seemed to fail has published them."""
        if not written:
            return
        try:
            needed = self.exporter.own_files(commit_point)
        except errors.NotFoundError:
            needed = []
        except errors.TffsError:  # In doubt, they stay.
            return
        unused = [url for url in written if url not in needed]
        removal.delete_quietly(filesystem_for(commit_point), unused, "it was never published")

    def _delete_replaced(
        self, obsolete: dict[str, dict[str, Stamp | None]], commit_point: str
    ) -> None:
        """Deletes each replaced file that is still as it was, commit points first."""
        fs = filesystem_for(commit_point)
        for point, own in obsolete.items():
            files = own if point == commit_point else {point: self.bases[point], **own}
            with atomic.locked(fs, uri.split(point)[0]):
                for url, stamp in files.items():
                    is_gone = stamp and atomic.delete_if_unchanged(
                        fs, url, stamp, "it was replaced"
                    )
                    if url == point and not is_gone:
                        break  # A later save took this name, and may need the rest.


Destination = PrefixDestination | FileDestination


def check(path: uri.PathLike, overwrite: bool) -> Destination:
    """Returns a destination in the format that the path's name asks for."""
    if registry.for_writing(paths.destination(path)) is registry.BUNDLE:
        return PrefixDestination.check(path, overwrite)
    return FileDestination.check(path, overwrite)


def bundle_prefix(path: uri.PathLike) -> str:
    """As `paths.destination`, for what writes only bundles."""
    prefix = paths.destination(path)
    if registry.for_writing(prefix) is not registry.BUNDLE:
        raise errors.InvalidArgumentError(
            "this writes TensorFlow checkpoints, so give a prefix; `save` and `tffs convert` "
            "write other formats",
            prefix,
        )
    return prefix


def already_exists(url: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError("it exists; replace it with --force (overwrite=True)", url)


def create_parent(url: str) -> None:
    atomic.create_folder(filesystem_for(url), uri.split(url)[0])
