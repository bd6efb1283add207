"""Bulk access to stores: every tensor's description at once, and where plain ones lie."""

from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.bundle import BundleStore
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.open_files import OpenFiles
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.store import Store, TensorInfo
from tffs.files import RandomAccessFile
from tffs.registry import filesystem_for


class Span(NamedTuple):
    """A tensor that lies in a file as it does in memory, and so can be streamed in one pass.

    Whoever reads it must check it, and publish nothing that depends on it before then.
    """

    file: Callable[[], RandomAccessFile]
    offset: int
    checksum: int | None = None
    """None if the format has none."""
    initial: int = 0
    """The checksum of whatever it covers before the tensor."""
    update: Callable[..., int] = crc


class SpanStore(Store):
    def span(self, name: str) -> Span | None:
        return None

    def infos(self) -> list[TensorInfo]:
        return list(map(self.info, self.names))


class SpanBundle(BundleStore, SpanStore):
    def __init__(self, prefix: str) -> None:
        super().__init__(prefix, True)
        self._span_files = OpenFiles(filesystem_for(prefix))

    def span(self, name: str) -> Span | None:
        row = self._rows[name]
        if not self._is_plain[row]:
            return None
        entry = self._index.entry(row)
        url = self._data.url(entry.shard)
        return Span(lambda: self._span_files.get(url), entry.offset, entry.checksum)

    def infos(self) -> list[TensorInfo]:
        """From the index's columns, which is several times faster than asking for each."""
        rows = self._listed_rows
        sizes = self._index.entries["size"][rows].tolist()
        columns = zip(self.names, self.dtypes(), map(tuple, self.shapes()), sizes, repeat(0))
        infos = list(map(TensorInfo._make, columns))
        for number in np.flatnonzero(~self._is_plain[rows]).tolist():
            name = self.names[number]
            try:
                infos[number] = self.info(name)
            except errors.TffsError as error:
                raise error.at(self.url, name)
        return infos

    def close(self) -> None:
        self._span_files.close()
        super().close()


class SpanReader(CheckpointReader):
    def __init__(self, store: SpanStore, prefix: str) -> None:
        super().__init__((store, prefix))
        self.span, self.infos = store.span, store.infos


def span_of(reader: CheckpointReader, name: str) -> Span | None:
    return reader.span(name) if isinstance(reader, SpanReader) else None


def infos_of(reader: CheckpointReader) -> list[TensorInfo]:
    return reader.infos() if isinstance(reader, SpanReader) else list(map(reader.info, reader))
