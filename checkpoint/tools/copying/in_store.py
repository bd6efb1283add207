"""Having a store copy a checkpoint's data, which then never passes through this process."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.writing.attachments import NewFile
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for
from tffs.vfs import transfer


class DeclinedError(Exception):
    """The store will not copy a file, so the caller must move the bytes itself."""


class Span(NamedTuple):
    """Bytes of one version of a data file."""

    url: str
    statistics: FileStatistics
    offsets: range


def stays_in_store(source: str, target: str, size: int, is_replacing: bool) -> bool:
    """Whether to leave `size` bytes unread, with the store's conditions as the proof of the copy.

    The source may itself be damaged, so what replaces a checkpoint is always read and verified.
    """
    if is_replacing or size < transfer.MIN_COPY_IN_STORE:
        return False
    return transfer.is_one_store(filesystem_for(source), source, target)


def copy_spans(
    source: BundleCheckpoint,
    spans: Sequence[Span],
    new_file: NewFile,
    advance: Callable[[int], object],
) -> list[str]:
    """Makes a data file of each span, and returns their URLs. May raise `DeclinedError`."""
    fs = filesystem_for(source.url)

    def copy(number: int) -> str:
        url, statistics, offsets = spans[number]
        with new_file(number, len(offsets)) as upload:
            if offsets and not transfer.copy_in_store(fs, url, statistics, upload, offsets):
                raise DeclinedError
        advance(len(offsets))
        return upload.url

    copies = fs.run_requests(copy, range(len(spans)))
    source.check_current()  # So the versions that were copied are those of this index.
    return copies
