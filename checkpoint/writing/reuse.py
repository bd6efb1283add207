"""The checkpoint that an incremental save builds on: what it holds, and taking over its files.

A data file is taken over only whole. On a disk it gets a second name, and is then read and checked
against the hashes. A store copies it, on the condition that it is still the version which the
index recorded when the file was uploaded.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE, Entry, Index
from tffs.checkpoint.formats.bundle.layout import ALIGNMENT
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.reading import sources
from tffs.checkpoint.tensors.dtypes import Shape
from tffs.checkpoint.writing.commit import Transaction
from tffs.ops import Access, FileStatistics
from tffs.registry import filesystem_for
from tffs.runtime import buffers, gil, mapping, parallel
from tffs.vfs import removal, transfer
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter

HASH_STEP = 32 << 20
_READ_SIZE = 512 << 10  # It is still in the CPU's cache when it is hashed.
_CONTENDED_READ_SIZE = 4 << 20  # Each read and each hash then waits for the GIL.
_log = logging.getLogger("tffs")

new_hash = xxhash.xxh3_128


class Payload(NamedTuple):
    """A large numeric tensor or slice, as an index describes it."""

    entry: Entry
    shape: Shape
    chunk_size: int
    running_crcs: bytes
    digest: bytes
    """Empty unless an incremental save expected the payload to stay as it is."""
    file_version: str


class BaseFile(NamedTuple):
    """A data file that holds nothing but payloads with digests, and their padding."""

    url: str
    payloads: dict[int, Payload]
    """By offset, in order."""

    @property
    def size(self) -> int:
        last = next(reversed(self.payloads.values())).entry
        return last.offset + last.size


@dataclass
class Base:
    prefix: str
    index: Index | None = None
    """None if there is nothing to build on."""

    def describe(self, keys: Iterable[bytes]) -> tuple[dict[bytes, Payload], list[BaseFile]]:
        """Returns the payloads under these keys, and the files that hold nothing else.

        A rank asks for a few hundred of what may be millions.
        """
        if (index := self.index) is None or index.byte_order != "<":
            return {}, []
        payloads, keys = {}, sorted(keys)
        by_shard: dict[int, dict[int, Payload]] = {}
        for key, row in zip(keys, index.find(keys), strict=True):
            if row is not None and (entry := index.entry(row)).size >= LARGE_SIZE:
                with contextlib.suppress(errors.DataLossError):  # Then the tensor is written.
                    extras = index.extras(row)
                    sums = extras.chunk_size, extras.running_crcs, extras.digest
                    payloads[key] = Payload(entry, index.shape(row), *sums, extras.file_version)
                    by_shard.setdefault(entry.shard, {})[entry.offset] = payloads[key]
        tiled = {shard: held for shard, held in by_shard.items() if _is_tiled(held)}
        entries = index.entries
        inside = entries[np.isin(entries["shard"], [*tiled]) & (entries["size"] > 0)]
        places = inside[["shard", "offset"]].tolist()
        with_more = {shard for shard, offset in places if offset not in tiled[shard]}
        url_of = partial(paths.data_url, self.prefix)
        return payloads, [
            BaseFile(url_of(shard, index.shard_count), dict(sorted(held.items())))
            for shard, held in tiled.items()
            if shard not in with_more
        ]


def begin_on(path: str, prefix: str, begin: Callable[[], Transaction]) -> tuple[Transaction, Base]:
    """Begins a save to `prefix`, and reads its base meanwhile if that takes a round trip."""
    if not filesystem_for(prefix).capabilities.remote:
        return begin(), read_base(path, prefix)
    with parallel.Pipeline[Base](1) as reading:
        reading.submit(partial(read_base, path, prefix))
        return begin(), reading.take()


def read_base(path: str, prefix: str) -> Base:
    """A base that cannot be read is an empty one. `prefix` is where the save goes."""
    try:
        try:
            store = BundleCheckpoint(path, verify=False)
        except errors.NotFoundError:
            if path == prefix:
                return Base(path)
            path = paths.absolute(sources.resolve(path).prefix)
            store = BundleCheckpoint(path, verify=False)
        with contextlib.closing(store):
            return Base(path, store.index)
    except errors.TffsError as error:
        _log.warning("Saving all of %s, as its base cannot be read: %s", uri.redact(prefix), error)
        return Base(path)


def _is_tiled(by_offset: dict[int, Payload]) -> bool:
    end = 0
    for offset, payload in sorted(by_offset.items()):
        if not payload.digest or offset != end + -end % ALIGNMENT:
            return False
        end = offset + payload.entry.size
    return True


def can_link(transaction: Transaction) -> bool:
    """A link has its file's age. Only under a lock is an old file never taken for abandoned."""
    return transaction.is_staging and transaction.fs.supports("link_file")


def copy(fs: Dispatcher, file: BaseFile, upload: PartWriter) -> bool:
    """Commits the upload as the store's copy of the file, or aborts it and returns False."""
    version = next(iter(file.payloads.values())).file_version
    with contextlib.ExitStack() as stack, contextlib.suppress(errors.AbortedError):
        stack.callback(upload.abort)
        statistics = FileStatistics(file.size, version=version)
        if filesystem_for(file.url) is fs and transfer.copy_in_store(
            fs, file.url, statistics, upload
        ):
            upload.commit()
            return True
    _log.info("Not reusing %s: it has changed, or cannot be copied", uri.redact(file.url))
    return False


def link(transaction: Transaction, file: BaseFile, ids: range, access: Access | None) -> str | None:
    """Returns the file's new name, or None. Both names share `access`, so it must have that."""
    fs = transaction.fs
    try:
        if filesystem_for(file.url) is not fs or fs.is_link(file.url):
            return None
        if fs.get_access(file.url) != access:
            return None
        url = transaction.link_data_file(file.url, ids)
    except errors.TffsError as error:
        _log.info("Not reusing %s: %s", uri.redact(file.url), error.cause)
        return None
    with contextlib.suppress(errors.TffsError):  # The first name may have a new file by now.
        if fs.get_access(url) == access and _is_sound(fs, url, file):
            fs.sync_file(url)  # Another program may have copied the base and not synced it.
            return url
    _log.warning("Not reusing %s: it is damaged, or was just replaced", uri.redact(file.url))
    removal.delete_quietly(fs, [url], "it failed its check")
    return None


def _is_sound(fs: Dispatcher, url: str, file: BaseFile) -> bool:
    with fs.open_file(url) as opened, contextlib.ExitStack() as stack:
        if opened.size != file.size:
            return False
        view_of = None
        with contextlib.suppress(errors.UnimplementedError, OSError):
            raw = stack.enter_context(fs.open_raw(url, "r"))
            view_of = stack.enter_context(mapping.leasing(raw.fileno(), file.size))
        for offset, payload in file.payloads.items():
            digest = new_hash()
            for data in _contents(opened, view_of, offset, offset + payload.entry.size):
                digest.update(data)
            if digest.digest() != payload.digest:
                return False
    return True


def _contents(
    file: RandomAccessFile, view_of: mapping.Viewer | None, start: int, stop: int
) -> Iterator[memoryview]:
    """Yields a range of a file from its map, which spares a copy, and reads what that lacks."""
    while view_of and start < stop and (view := view_of(start, min(start + HASH_STEP, stop))):
        yield view
        start += len(view)
    while start < stop:
        size = _CONTENDED_READ_SIZE if gil.is_contended() else _READ_SIZE
        with buffers.lent(min(size, stop - start), size) as buffer:
            file.read_spans([(start, buffer)])
            yield buffer
            start += len(buffer)
