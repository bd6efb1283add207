"""Tensors that lie in a file as they do in memory, and so can be streamed in one pass."""

from collections.abc import Callable
from typing import NamedTuple

from tffs.checkpoint.bundle import BundleStore
from tffs.checkpoint.formats.crc import crc
from tffs.checkpoint.open_files import OpenFiles
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.store import Store
from tffs.files import RandomAccessFile
from tffs.registry import filesystem_for


class Span(NamedTuple):
    """Whoever reads it must check it, and publish nothing that depends on it before then."""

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

    def close(self) -> None:
        self._span_files.close()
        super().close()


class SpanReader(CheckpointReader):
    def __init__(self, store: SpanStore, prefix: str) -> None:
        super().__init__((store, prefix))
        self.span = store.span


def span_of(reader: CheckpointReader, name: str) -> Span | None:
    return reader.span(name) if isinstance(reader, SpanReader) else None
