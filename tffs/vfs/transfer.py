"""Bulk reads and copies, at the request size and concurrency that a back end declares."""

from collections.abc import Callable

from tffs import errors, uri
from tffs.ops import FileStatistics
from tffs.runtime import memory
from tffs.vfs import access, atomic
from tffs.vfs.dispatch import Dispatcher, naming
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import current_stamp

_PROBE_SIZE = 64 << 10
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
    """Streams a file to another. The target stays whole until the source is read.

    So copying a file onto itself, under any spelling, changes nothing.
    """
    with source_fs.new_random_access_file(source) as file:
        if source_fs is target_fs and len({*map(source_fs.translate_name, (source, target))}) == 1:
            return
        replaced = target_fs.get_access(target)  # Only a regular file has any.
        rights = access.for_new_file([replaced], [source_fs.get_access(source)])
        if not (exclusive or (replaces_link and replaced and target_fs.is_link(target))):
            with target_fs.new_upload(target, file.size, False, rights) as upload:
                if not durable:
                    upload.skip_sync()
                copy_into(source_fs, file, upload)
            return
        base = None if exclusive else current_stamp(target_fs, target)
        try:
            with atomic.upload_if_unchanged(target_fs, target, base, file.size, rights) as upload:
                copy_into(source_fs, file, upload)
        except errors.ConflictError as error:
            raise errors.AlreadyExistsError("the file exists", target) from error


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
    window_size = 0
    if fs.capabilities.remote:  # One part may be too small to keep enough requests in flight.
        in_flight = fs.capabilities.request_size * fs.capabilities.concurrency
        window_size = min(in_flight, max(memory.COPY_BUDGET, fs.capabilities.request_size))
    copy_bytes(file.read_in_parallel, file.size, upload, window_size, on_bytes)
    if may_exceed_size(fs):
        while data := file.read(upload.tell(), _PROBE_SIZE, bulk=True):
            upload.write(data)


def copy_bytes(
    fill: Callable[[int, memoryview], object],
    size: int,
    upload: PartWriter,
    window_size: int = 0,
    on_bytes: Callable[[int], object] = lambda count: None,
) -> None:
    """Starts a new upload with `size` bytes, which `fill(offset, buffer)` reads.

    They are read straight into the upload's parts, unless `window_size` asks for larger reads.
    """
    window = memory.Scratch()
    while rest := size - (offset := upload.tell()):
        buffer = window.take(min(rest, window_size)) if window_size else upload.reserve(rest)
        fill(offset, buffer)
        if window_size:
            upload.write(buffer)
        on_bytes(len(buffer))
