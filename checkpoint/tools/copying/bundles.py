"""Copying a bundle's data files, and then its index."""

from functools import partial

from tffs import errors
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.bundle.new_index import renumbered
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.progress import Meter
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tools.copying.copier import Copier, raise_first
from tffs.checkpoint.tools.copying.in_store import DeclinedError, Span, copy_spans, stays_in_store
from tffs.checkpoint.writing.commit import MAX_SHARDS, Transaction
from tffs.checkpoint.writing.destinations import PrefixDestination
from tffs.registry import filesystem_for
from tffs.vfs.parts import PartWriter


def copy_bundle(
    source: str, store: BundleCheckpoint, destination: PrefixDestination, copier: Copier
) -> None:
    """Publishes the copies once they are verified, or once the store has made them itself."""
    count, size = store.index.shard_count, store.index.entries["size"].sum()
    urls = {shard: paths.data_url(source, shard, count) for shard in _shards_to_copy(source, store)}
    transaction = destination.begin(store.files())
    try:
        content, copies = store.read_index_file(), None
        if stays_in_store(source, destination.prefix, size, destination.base is not None):
            try:
                copies = _copy_in_store(store, urls, transaction, copier)
            except DeclinedError:
                transaction.abort()
        copies = copies or _copy_and_verify(source, store, urls, transaction, copier)
        transaction.publish(copies, len(copies), partial(renumbered, store.index, content, [*urls]))
    except errors.AlreadyExistsError as error:  # Data files are create-only.
        raise transaction.conflict() from error
    except errors.NotFoundError:
        store.check_current()
        raise
    finally:
        transaction.abort()


def _shards_to_copy(source: str, store: BundleCheckpoint) -> list[int]:
    """TensorFlow's shards may be empty, and then no entry names them."""
    used, count = store.used_shards(), store.index.shard_count
    if count > MAX_SHARDS or any(shard >= count for shard in used):
        return used
    unused = set(range(count)).difference(used)
    is_complete = all(probing.is_file(paths.data_url(source, shard, count)) for shard in unused)
    return list(range(count)) if is_complete else used


def _copy_and_verify(
    source: str,
    store: BundleCheckpoint,
    urls: dict[int, str],
    transaction: Transaction,
    copier: Copier,
) -> list[str]:
    copies = {}
    for number, (shard, url) in enumerate(urls.items()):
        with (
            filesystem_for(url).open_file(url) as file,
            transaction.new_data_file(number, len(urls), file.size) as upload,
        ):
            copier.write(file, upload)
        copies[shard] = upload.url
    with CheckpointReader((store.over_copies(transaction.prefix, copies), source)) as reader:
        raise_first(reader.find_faults(), source)
    return [*copies.values()]


def _copy_in_store(
    store: BundleCheckpoint, urls: dict[int, str], transaction: Transaction, meter: Meter
) -> list[str]:
    fs, entries = filesystem_for(store.url), store.index.entries

    def whole_file(shard: int) -> Span:
        found, held = fs.stat(urls[shard]), entries[entries["shard"] == shard]
        if found.length < (held["offset"] + held["size"]).max(initial=0):
            raise DeclinedError  # Reading it will say which tensor is cut.
        return Span(urls[shard], found, range(found.length))

    def new_file(number: int, size: int) -> PartWriter:
        return transaction.new_data_file(number, len(urls), size)

    return copy_spans(store, fs.run_requests(whole_file, urls), new_file, meter.advance)
