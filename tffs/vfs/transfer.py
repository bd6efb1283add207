"""Bulk reads and copies, at the request size and concurrency that a back end declares."""

import contextlib
from collections.abc import Callable, Iterator

from tffs import errors, uri
from tffs.ops import Access, FileStatistics
from tffs.runtime import buffers, memory
from tffs.vfs import access, atomic
from tffs.vfs.dispatch import Dispatcher, naming
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import current_stamp

_SMALL_SIZE = 64 << 10
"""A size up to this may be nominal: a pipe or a file in /proc says 0, and one in /sys a page."""
MIN_COPY_IN_STORE = 2 << 20
"""Fewer bytes are fetched and stored again in less time than a store's copy takes requests."""


def may_exceed_size(fs: Dispatcher) -> bool:
    """Whether an open file may hold more than its `size` says.

    A file on a disk grows, one in /proc has no size, and a size that was taken from the path may
    be that of a newer file.
    """
    return not (fs.supports("stat_open_file") and fs.capabilities.remote)


def copy_between(
    source_fs: Dispatcher,
    source: str,
    target_fs: Dispatcher,
    target: str,
    exclusive: bool = False,
    replaces_link: bool = False,
    durable: bool = True,
) -> None:
    """Streams a file or a pipe to a file. The target stays whole until the source is read.

    So copying a file onto itself, under any spelling, changes nothing.
    """
    is_stream = source_fs.supports("open_raw") and source_fs.stat(source).length <= _SMALL_SIZE
    file = (
        source_fs.open_raw(source, "r") if is_stream else source_fs.new_random_access_file(source)
    )
    with file:
        if source_fs is target_fs and len({*map(source_fs.translate_name, (source, target))}) == 1:
            return
        replaced = target_fs.get_access(target)  # Only a regular file has any.
        original = source_fs.get_access(source) or access.of_stream(file)
        rights = access.for_new_file([replaced], [original])
        size = file.size if isinstance(file, RandomAccessFile) else None
        writing: contextlib.AbstractContextManager[PartWriter]
        if exclusive or (replaces_link and replaced and target_fs.is_link(target)):
            writing = _upload_unless_raced(target_fs, target, exclusive, size, rights)
        else:
            writing = target_fs.new_upload(target, size, False, rights)
        with writing as upload:
            if not durable:
                upload.skip_sync()
            if isinstance(file, RandomAccessFile):
                copy_into(source_fs, file, upload)
            else:
                with naming(source):
                    while data := file.read(_SMALL_SIZE):
                        upload.write(data)


@contextlib.contextmanager
def _upload_unless_raced(
    fs: Dispatcher, url: str, is_new: bool, size: int | None, rights: Access | None
) -> Iterator[PartWriter]:
    """Publishes a file at this very name, or raises `AlreadyExistsError` if another writer has."""
    base = None if is_new else current_stamp(fs, url)
    try:
        with atomic.upload_if_unchanged(fs, url, base, size, rights) as upload:
            yield upload
    except errors.ConflictError as error:
        raise errors.AlreadyExistsError("the file exists", url) from error


def are_equal(a_fs: Dispatcher, a: RandomAccessFile, b_fs: Dispatcher, b: RandomAccessFile) -> bool:
    """Whether two open files have the same bytes. A store's digest spares reading its side."""
    if a.size != b.size:
        return False
    for fs, file, other_fs, other in (a_fs, a, b_fs, b), (b_fs, b, a_fs, a):
        if not other_fs.capabilities.remote and fs.digest_matches(file, other):
            return True
    step = (
        memory.COPY_BUDGET // 2 if a_fs.capabilities.remote or b_fs.capabilities.remote else 1 << 20
    )
    ranges = ((at, min(step, a.size - at)) for at in range(0, a.size, step))
    return all(a.read(*one, bulk=True) == b.read(*one, bulk=True) for one in ranges)


def is_one_store(fs: Dispatcher, source: str, target: str) -> bool:
    """Whether the source's filesystem, `fs`, may be able to copy it to the target by itself."""
    return fs.capabilities.copies_in_store and uri.parse(source)[0] == uri.parse(target)[0]


def copy_in_store(
    fs: Dispatcher,
    source: str,
    statistics: FileStatistics,
    upload: PartWriter,
    span: range | None = None,
) -> bool:
    """Has the store fill a new upload from one version of a file, and returns whether it will.

    This or the upload's commit raises `ReplacedError` if that version is gone.
    """
    span = span or range(statistics.length)
    if not (span and statistics.version and is_one_store(fs, source, upload.url)):
        return False
    above = fs.capabilities.copies_ranges_above
    if len(span) < statistics.length and (above is None or statistics.length <= above):
        return False
    with naming(source):
        return upload.copy_from(fs.translate_name(source), statistics, span)


def copy_into(
    fs: Dispatcher,
    file: RandomAccessFile,
    upload: PartWriter,
    on_bytes: Callable[[int], object] = lambda count: None,
) -> None:
    """Writes all of an open file to a new upload, and reports each count of bytes written."""
    if file.size >= MIN_COPY_IN_STORE and copy_in_store(fs, file.url, file.statistics, upload):
        on_bytes(file.size)
        return
    if fs.capabilities.remote:  # One part may be too small to keep enough requests in flight.
        in_flight = fs.capabilities.request_size * fs.capabilities.concurrency
        step = min(in_flight, max(memory.COPY_BUDGET, fs.capabilities.request_size))
        with buffers.lent(min(step, file.size)) as window:
            for offset in range(0, file.size, step):
                upload.write(data := file.read_in_parallel(offset, window[: file.size - offset]))
                on_bytes(len(data))
    else:
        copy_bytes(file.read_in_parallel, file.size, upload, on_bytes)
    if may_exceed_size(fs):
        while rest := file.read(upload.tell(), _SMALL_SIZE, bulk=True):
            upload.write(rest)


def copy_bytes(
    fill: Callable[[int, memoryview], object],
    size: int,
    upload: PartWriter,
    on_bytes: Callable[[int], object] = lambda count: None,
) -> None:
    """Starts a new upload with `size` bytes, which `fill(offset, buffer)` reads into its parts."""
    while rest := size - (offset := upload.tell()):
        fill(offset, buffer := upload.reserve(rest))
        on_bytes(len(buffer))
