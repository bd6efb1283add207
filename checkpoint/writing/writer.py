"""`Writer`: streaming tensors into a bundle."""

import operator
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tffs import errors, uri
from tffs.checkpoint.formats.bundle.data_writer import DataFiles
from tffs.checkpoint.formats.bundle.layout import Layout
from tffs.checkpoint.formats.bundle.new_index import encode_metadata
from tffs.checkpoint.formats.bundle.tensor_writer import NewTensors, list_slices
from tffs.checkpoint.formats.progress import is_logged, log_done
from tffs.checkpoint.writing.attachments import Attachment, NewFile
from tffs.checkpoint.writing.commit import OPEN_ENDED_COUNT, Transaction, is_staging
from tffs.checkpoint.writing.destinations import bundle_prefix
from tffs.registry import filesystem_for
from tffs.vfs.parts import PartWriter


class BaseWriter:
    """Adds tensors to new data files of a transaction. A subclass says what completes them."""

    def __init__(
        self,
        prefix: str,
        transaction: Transaction,
        layout: Layout,
        new_file: Callable[[int], PartWriter],
    ) -> None:
        self.prefix = prefix
        self._transaction = transaction
        self._urls: list[str] = []
        urls = self._urls

        def open_shard(number: int) -> PartWriter:
            file = new_file(number)
            urls.append(file.url)
            return file

        self._tensors = NewTensors(DataFiles(open_shard, layout))
        self._abort = weakref.finalize(self, _abort, os.getpid(), self._tensors.data, transaction)
        self._is_complete = False

    def add(
        self, name: str, array: Any, *, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> None:
        """Adds a tensor: an array, a scalar, `bytes`, `str`, or an iterator of row chunks.

        `shape` and `dtype` are checked, never converted to. Chunks need a `shape` only with
        `max_shard_size`; `dtype` can mark integers as quantized.
        """
        if shape is None and dtype is None:
            self._step(name, self._tensors.add_all, ((name, array),))
        else:
            self._step(name, self._tensors.add, name, array, shape, dtype)

    def add_slice(
        self,
        name: str,
        array: Any,
        *,
        full_shape: Sequence[int],
        start: Sequence[int],
        dtype: Any = None,
    ) -> None:
        """Adds one box of a tensor. By the commit, its boxes must cover it exactly once."""
        self._step(name, self._tensors.add_slice, name, array, full_shape, start, dtype)

    def add_all(self, tensors: Mapping[str, Any]) -> None:
        """Adds each tensor of a flat mapping."""
        self._step(None, self._tensors.add_all, tensors.items())

    def abort(self) -> None:
        """Discards what was written, unless it is committed."""
        self._abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.abort()
        elif self._abort.alive or self._tensors.is_broken:
            self._complete()

    def _attach(self, attachment: Attachment, new_file: NewFile) -> None:
        def attach() -> None:
            self._tensors.is_broken = True
            files = attachment.store(self._transaction, new_file)
            self._urls += [file.url for file in files]
            self._tensors.attach((file.entries for file in files), attachment.sliced)
            self._tensors.is_broken = False

        self._step(None, attach)

    def _complete(self) -> None:
        if not self._is_complete:
            try:
                self._step(None, self._tensors.data.finish)
                self._step(None, self._hand_over)
            finally:
                self.abort()
            self._is_complete = True

    def _hand_over(self) -> None:
        """Publishes or releases the transaction's finished files, or they are deleted."""
        raise NotImplementedError

    def _step(self, name: str | None, step: Callable[..., None], *arguments: Any) -> None:
        if not self._abort.alive:
            state = "committed" if self._is_complete else "aborted, and nothing was published"
            raise errors.FailedPreconditionError(f"the writer was {state}", self.prefix)
        try:
            step(*arguments)
        except BaseException as error:
            if self._tensors.is_broken:
                self.abort()
            if isinstance(error, errors.AlreadyExistsError):  # Data files are create-only.
                raise self._transaction.conflict() from error
            if isinstance(error, errors.TffsError):
                error.at(self.prefix, None if name is None else str(name))
            raise


class Writer(BaseWriter):
    """Streams a checkpoint to storage, from one thread. Each array is consumed when it is added.

    Leaving `with` commits; an exception inside it publishes nothing. A bad argument leaves the
    writer usable, but a failure in the middle of a tensor aborts it.
    """

    def __init__(
        self,
        path: uri.PathLike,
        *,
        metadata: Mapping[str, Any] | None = None,
        max_shard_size: int | None = None,
        _shard_sizes: Sequence[int] | None = None,
        _begin: Callable[[], Transaction] | None = None,
        _attachment: Attachment | None = None,
    ) -> None:
        self._started = time.monotonic()
        prefix = bundle_prefix(path)
        with errors.at(prefix):
            self._metadata = encode_metadata(metadata)
            limit = checked_shard_size(max_shard_size)
            layout = Layout(limit) if _shard_sizes is not None else _unplanned_layout(prefix, limit)
        transaction = _begin() if _begin else Transaction.begin(prefix)
        attached = _attachment.count if _attachment else 0
        sizes = () if _shard_sizes is None else [0] * attached + [*_shard_sizes]
        count = len(sizes) or (OPEN_ENDED_COUNT if layout.is_limited else attached + 1)
        self._count, self._has_attachment = count, bool(attached)

        def new_file(number: int) -> PartWriter:
            if sizes and number >= count:
                raise errors.InvalidArgumentError("the tensors outgrew the sizes that they stated")
            return transaction.new_data_file(number, count, sizes[number] if sizes else None)

        super().__init__(prefix, transaction, layout, new_file)
        if _attachment:
            self._attach(_attachment, lambda n, size: transaction.new_data_file(n, count, size))

    def commit(self) -> str:
        """Publishes the checkpoint, durably and atomically, and returns its prefix."""
        self._complete()
        return self.prefix

    def _hand_over(self) -> None:
        entries = self._tensors.data.entries
        list_slices(entries, self._tensors.sliced)
        index = entries.sort()
        self._transaction.publish(
            self._urls,
            self._count,
            lambda ids, count: index.encode(ids, count, self._metadata),
            are_fresh=len(self._urls) == 1 and not self._has_attachment,
        )
        if is_logged():
            log_done("Saved", self.prefix, index.stored_size(), self._started)


def _abort(process: int, data: DataFiles, transaction: Transaction) -> None:
    if os.getpid() == process:  # A forked child must not take its parent's files with it.
        data.abort()
        transaction.abort()


def _unplanned_layout(prefix: str, max_shard_size: int | None) -> Layout:
    """Returns the layout for shards whose sizes are not known in advance.

    Under a store's own generous `max_file_size`, the first file keeps its usual name, with a count
    of 1. Any further files have that count too, which TensorFlow reads.
    """
    fs = filesystem_for(prefix)
    size = fs.capabilities.max_file_size
    if size is None or (size == fs.plugin.capabilities.max_file_size and not is_staging(prefix)):
        return Layout(max_shard_size, size)
    return Layout(min(max_shard_size or size, size))


def checked_shard_size(max_shard_size: int | None) -> int | None:
    if max_shard_size is None:
        return None
    if not hasattr(max_shard_size, "__index__") or max_shard_size < 1:
        raise errors.InvalidArgumentError(
            f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}"
        )
    return operator.index(max_shard_size)
