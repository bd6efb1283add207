"""Publishing a save. The index is the one commit point, and data files are create-only.

Until the index is replaced, no file that the old one refers to is touched; before it is, every
file that the new one refers to is durable. It is replaced only if it is unchanged since the save
began, so of two racing writers one wins whole.

A back end that can lock and rename gets data files under staging names, which take their usual
names under the lock. Any other gets them under their final names: ids 0..N-1 on an unused
prefix, and random ids otherwise, which TensorFlow reads just as well.

Where nothing keeps a second writer out, both can win in turn. So there every save uses random ids,
and deletes only the files of the index that it replaced, never what may be a rival's.
"""

import contextlib
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from tffs import errors, uri
from tffs.checkpoint.formats import identify, paths, probing
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.ops import Access, Bytes
from tffs.registry import filesystem_for
from tffs.vfs import access, atomic, drafts, removal
from tffs.vfs.filesystem import Filesystem
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import HEAD_SIZE, Stamp, current_stamp

MAX_SHARDS = 20_000
"""Leaves room among the five-digit ids for a save, the one it replaces, and their staging names."""
OPEN_ENDED_COUNT = 99_999
"""The count in the names of files that must be named before their number is known."""

SHARD_IDS = range(100_000)
_log = logging.getLogger("tffs")
_random = random.SystemRandom()  # Training scripts seed the global generator alike on every host.

EncodeIndex = Callable[[Sequence[int], int], Bytes]
"""Builds the index from the id of each data file, in order, and the count in their names."""


def is_staging(prefix: str) -> bool:
    """Whether a save to this prefix writes its data files under staging names."""
    fs, index_url = filesystem_for(prefix), prefix + paths.INDEX_SUFFIX
    return atomic.has_lock(fs, index_url) and fs.capabilities_at(index_url).atomic_rename


def index_stamp(prefix: str) -> Stamp | None:
    """Returns the version of the prefix's index at this moment; None if there is no index."""
    return current_stamp(filesystem_for(prefix), prefix + paths.INDEX_SUFFIX)


def access_for(replaced: Iterable[str], sources: Iterable[str] = ()) -> Access | None:
    """Who may read a file that replaces these files, and holds what those sources hold."""
    return access.for_new_file(
        (filesystem_for(url).get_access(url) for url in replaced),
        (filesystem_for(url).get_access(url) for url in sources),
    )


def referenced_files(prefix: str) -> set[str]:
    """The files that the prefix's index needs at this moment; none if there is no index."""
    try:
        with contextlib.closing(BundleCheckpoint(prefix, verify=False)) as store:
            return set(store.files())
    except errors.NotFoundError:
        return set()


def _is_whole(fs: Filesystem, index_url: str) -> bool:
    with fs.new_random_access_file(index_url) as file:
        return identify.is_table(file)


@dataclass
class Transaction:
    """One attempt to save to a prefix. It can be pickled, and holds no credentials."""

    prefix: str
    base: Stamp | None
    """The index when the attempt began."""
    access: Access | None
    is_staging: bool
    _may_use_usual_ids: bool
    _taken: set[str]
    """Names that new files must avoid."""
    _created: list[str] = field(default_factory=list)
    """Finished files that `abort` deletes."""

    @classmethod
    def begin(cls, prefix: str) -> Self:
        """The new files will be no more readable than the old ones."""
        return cls.replacing(index_stamp(prefix), prefix)

    @classmethod
    def replacing(
        cls,
        base: Stamp | None,
        prefix: str,
        sources: Iterable[str] = (),
        children: dict[str, bool] | None = None,
    ) -> Self:
        """As `begin`, for a caller that has looked at the index: `publish` replaces only that.

        The new files will also be no more readable than those in `sources`.
        `children` is the caller's listing of the names that start with the prefix, if it has one.
        """
        prefix = paths.absolute(prefix)
        fs, (directory, name) = filesystem_for(prefix), uri.split(prefix)
        index_url = prefix + paths.INDEX_SUFFIX
        if base is None:
            atomic.create_folder(fs, directory)
        if children is None:
            children = fs.children(directory, name)
        if base is None and children.get(name):
            raise paths.names_a_folder(prefix)
        if base is not None and not atomic.can_replace(fs, index_url) and _is_whole(fs, index_url):
            raise atomic.cannot_replace(prefix)
        taken = probing.data_files(prefix, children)
        replaced = [index_url, *(url for url in taken if not paths.is_scratch(url))] if base else []
        is_unused = base is None and not taken and not _may_have_two_winners(fs, index_url)
        rights = access_for(replaced, sources)
        return cls(prefix, base, rights, is_staging(prefix), is_unused, taken)

    def for_rank(self, files: Iterable[str] = ()) -> Self:
        """A copy for one of many processes, which uses random ids. Its `abort` deletes `files`."""
        return replace(self, _may_use_usual_ids=False, _taken=set(), _created=[*files])

    @property
    def fs(self) -> Filesystem:
        return filesystem_for(self.prefix)

    @property
    def _index_url(self) -> str:
        return self.prefix + paths.INDEX_SUFFIX

    @property
    def _is_conditional(self) -> bool:
        """Whether the store itself refuses the index unless the old one is unchanged."""
        fs, url = self.fs, self._index_url
        is_exclusive = fs.supports("put_if_version") and not _may_have_two_winners(fs, url)
        return is_exclusive and not self.is_staging

    @property
    def _directory(self) -> str:
        return uri.split(self.prefix)[0]

    def new_data_file(
        self, number: int, count: int, size: int | None, ids: range = SHARD_IDS
    ) -> PartWriter:
        """Starts shard `number` of `count`. A random id, where one is needed, comes from `ids`."""
        if number >= MAX_SHARDS:
            raise errors.InvalidArgumentError(
                f"a checkpoint has at most {MAX_SHARDS} shards; raise max_shard_size", self.prefix
            )
        if self._may_use_usual_ids and not self.is_staging:
            url = paths.data_url(self.prefix, number, count)
            file = self.fs.new_upload(url, size, True, self.access)
        else:
            file = self._new_file(paths.STAGING_COUNT if self.is_staging else count, size, ids)
        file.after_commit.append(partial(self._adopt, file.url))
        return file

    def link_data_file(self, source: str, ids: range) -> str:
        """Gives a finished file a staging name too, and returns that."""
        url = self._unused_url(paths.STAGING_COUNT, ids)
        try:
            self.fs.link_file(source, url)
        except errors.AlreadyExistsError:
            return self.link_data_file(source, ids)
        except BaseException:
            self._adopt(url)  # It may have been made.
            raise
        self._adopt(url)
        return url

    def staged_or_final_url(self, shard_id: int, count: int) -> str:
        """The URL of the file that `new_data_file` started under this id."""
        return paths.data_url(
            self.prefix, shard_id, paths.STAGING_COUNT if self.is_staging else count
        )

    def publish(
        self, files: Sequence[str], count: int, encode: EncodeIndex, *, are_fresh: bool = False
    ) -> None:
        """Commits an index over finished data files, then deletes those that it made obsolete.

        `count` is the one in their names, if those are final. A failure aborts the transaction.
        `are_fresh` says that the files were stored just now, which shows as well as a listing
        would that they exist.
        """
        with atomic.locked(self.fs, self._directory):
            try:
                if are_fresh and self._is_conditional:
                    listed = self._taken.union(files)  # Newer leftovers wait for the next save.
                else:
                    listed = probing.data_files(self.prefix)
                obsolete = self._obsolete_after_commit(listed.difference(files))
                self._check_ready(files, listed)
                self._taken |= listed
                if self.is_staging:
                    obsolete -= set(self._publish_staged(files, encode))
                    content = None
                else:
                    content = encode([paths.shard_id_of(url) for url in files], count)
                    self._commit_index(content, self.base)
            except BaseException:
                self.abort()
                raise
            self._delete_obsolete(obsolete, content)

    def release(self) -> None:
        """Leaves the finished files to whoever will publish them: `abort` now spares them."""
        self._created = []

    def abort(self) -> None:
        """Deletes the finished files, except any that a committed index has come to use."""
        created, self._created = set(self._created), []
        with _keeping_files_in_doubt(self.prefix):
            if created and index_stamp(self.prefix) != self.base:
                created -= referenced_files(self.prefix)
            removal.delete_quietly(self.fs, created, "its save was abandoned")

    def conflict(self) -> errors.ConflictError:
        return errors.ConflictError(
            "another save to this prefix got there first, and nothing of this one was published; "
            "save again to overwrite it, or use CheckpointManager(..., distributed=True) if every "
            "rank of a job saves",
            self.prefix,
        )

    def _adopt(self, url: str) -> None:
        self._created.append(url)

    def _unused_url(self, count: int, ids: range) -> str:
        for _ in range(1000):
            url = paths.data_url(self.prefix, _random.choice(ids), count)
            if url not in self._taken:
                self._taken.add(url)
                return url
        raise errors.ResourceExhaustedError("too many data files are left over here", self.prefix)

    def _new_file(self, count: int, size: int | None, ids: range) -> PartWriter:
        while True:
            url = self._unused_url(count, ids)
            # A rank cannot know its earlier attempts' ids, and a store may refuse one very late.
            if ids is SHARD_IDS or not self.fs.exists(url):
                with contextlib.suppress(errors.AlreadyExistsError):
                    return self.fs.new_upload(url, size, True, self.access)

    def _check_ready(self, files: Sequence[str], listed: set[str]) -> None:
        """Refuses before anything is renamed. A conditional write compares the index by itself."""
        missing = [url for url in files if url not in listed and not self.fs.exists(url)]
        if (missing or self.is_staging) and index_stamp(self.prefix) != self.base:
            raise self.conflict()
        if missing:
            raise errors.AbortedError(
                "this new data file is missing, so nothing was published; either it was "
                "deleted, or the process that wrote it does not share this storage",
                missing[0],
            )

    def _obsolete_after_commit(self, others: set[str]) -> set[str]:
        """Which of the prefix's other data files no index can refer to, once ours is committed."""
        if not others or not _may_have_two_winners(self.fs, self._index_url):
            return others  # A rival that wrote some of them will meet a conflict.
        try:
            replaced = others & referenced_files(self.prefix)
        except errors.ReplacedError:
            raise self.conflict() from None
        except errors.DataLossError:
            replaced = set()
        return replaced | {url for url in others - replaced if drafts.is_abandoned(self.fs, url)}

    def _delete_obsolete(self, obsolete: set[str], content: Bytes | None) -> None:
        """`content` is the index that was committed, unless a lock keeps it in place.

        A conditional write's reply shows that the index is ours, as freshly as a read would.
        """
        with _keeping_files_in_doubt(self.prefix):
            is_in_doubt = obsolete and not self._is_conditional
            if is_in_doubt and content is not None and not self._index_starts_with(content):
                obsolete -= referenced_files(self.prefix)
            removal.delete_quietly(self.fs, obsolete, "a newer save to its prefix has replaced it")

    def _index_starts_with(self, content: Bytes) -> bool:
        with self.fs.open_file(self._index_url) as file:
            return file.read(0, HEAD_SIZE, bulk=True) == content[:HEAD_SIZE]

    def _publish_staged(self, files: Sequence[str], encode: EncodeIndex) -> list[str]:
        """Returns the data files that must stay."""
        fs, count = self.fs, len(files)
        usual = [paths.data_url(self.prefix, number, count) for number in range(count)]
        names = usual
        if self.base is None:  # Renaming a link onto another link to its file would leave both.
            leftovers = self._taken.intersection(usual)
            removal.delete_quietly(fs, leftovers, "a newer save to its prefix has replaced it")
        elif any(map(fs.exists, usual)):  # The old index may need those.
            names = [self._unused_url(count, SHARD_IDS[count:]) for _ in files]
        for staged, name in zip(files, names, strict=True):
            self._adopt(name)
            fs.rename_file(staged, name)
        self._commit_index(encode([paths.shard_id_of(url) for url in names], count), self.base)
        if names is usual:
            return usual
        try:
            removal.delete_files(fs, usual, "a newer save to its prefix has replaced it")
            for name, usual_name in zip(names, usual, strict=True):
                self._adopt(usual_name)
                fs.link_file(name, usual_name)
            self._commit_index(encode(range(count), count), index_stamp(self.prefix))
        except errors.TffsError as error:
            self.abort()
            if not isinstance(error, errors.UnimplementedError):  # That says: no hard links here.
                _log.warning("Saved, but with unusual data file names: %s", error)
            return names + usual
        removal.delete_quietly(fs, names, "it now has its usual name")
        return usual

    def _commit_index(self, content: Bytes, base: Stamp | None) -> None:
        fs, draft = self.fs, self._unused_url(paths.STAGING_COUNT, SHARD_IDS)
        fs.sync_dir(self._directory)
        created, self._created = self._created, []
        try:
            atomic.write_if_unchanged(fs, self._index_url, content, base, self.access, draft)
        except errors.ConflictError:
            self._created = created
            raise self.conflict() from None
        except errors.TffsError:
            if not fs.capabilities.remote:  # A request that timed out may still arrive.
                self._created = created
            raise


def _may_have_two_winners(fs: Filesystem, index_url: str) -> bool:
    return not fs.capabilities_at(index_url).exclusive_commits


@contextlib.contextmanager
def _keeping_files_in_doubt(prefix: str) -> Iterator[None]:
    try:
        yield
    except errors.TffsError as error:
        _log.warning(
            "Kept unused files of %s, as its index is in doubt: %s", uri.redact(prefix), error
        )
