"""Copying the files of one checkpoint, in each format's own order, and verifying them."""

from collections.abc import Callable, Iterable
from functools import partial

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.bundle.new_index import renumbered
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.flat import NewFile
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.writing.attachments import DeclinedError, run_copies
from tffs.checkpoint.writing.commit import MAX_SHARDS, Transaction, access_for
from tffs.checkpoint.writing.destinations import FileDestination, PrefixDestination
from tffs.registry import filesystem_for
from tffs.vfs import access, atomic, removal, transfer
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import Stamp


class Copier(Meter):
    """Copies files, and reports how far that is."""

    def __init__(self, urls: Iterable[str], progress: Progress | None, size: int = 0) -> None:
        """`size` counts for files that are not among `urls`."""
        data = [url for url in urls if not url.endswith(paths.INDEX_SUFFIX)] if progress else []
        super().__init__(progress, size + sum(filesystem_for(url).stat(url).length for url in data))

    def copy(self, url: str, new_upload: Callable[[int], PartWriter]) -> str:
        with filesystem_for(url).open_file(url) as file, new_upload(file.size) as upload:
            self.write(file, upload)
        return upload.url

    def publish(self, url: str, target: str, base: Stamp | None) -> None:
        """Copies a file to a target that appears whole, unless that is no longer `base`."""
        fs, access = filesystem_for(target), access_for([target] if base else [], [url])
        with (
            filesystem_for(url).open_file(url) as file,
            atomic.upload_if_unchanged(fs, target, base, file.size, access) as upload,
        ):
            self.write(file, upload)

    def write(self, file: RandomAccessFile, upload: PartWriter) -> None:
        transfer.copy_into(filesystem_for(file.url), file, upload, self.advance)


def copy_folder(source: str, target: str) -> None:
    """Creates an empty folder. On a disk, a new one is no more open than `source`."""
    fs = filesystem_for(target)
    is_local = fs is filesystem_for(source) is filesystem_for("/")
    is_new = is_local and fs.find(target) is None
    atomic.create_folder(fs, target)
    if is_new:
        access.narrow_folder(fs.translate_name(target), fs.translate_name(source))


def stays_in_store(reader: CheckpointReader, target: str) -> bool:
    """Whether the store will copy a checkpoint. Its condition on each version is then the proof."""
    source = reader.files()[-1]
    if not transfer.is_one_store(filesystem_for(source), source, target):
        return False
    return sum(info.nbytes for info in reader.infos()) >= transfer.MIN_COPY_IN_STORE


def raise_first(faults: list[errors.TffsError], source: str) -> None:
    if faults:
        raise errors.DataLossError(
            f"the copy failed its check ({faults[0].cause}), and was discarded; "
            "`tffs verify` tells whether the source is damaged",
            source,
            faults[0].tensor,
        )


def copy_export(source: Source, destination: FileDestination, copier: Copier) -> str:
    """Copies a safetensors or .npz checkpoint, and returns its commit point's path.

    A file cannot be read before it is published, so here it is the source that is verified.
    """
    module = source.format.load(source.prefix)
    store = module.open_source(source, True)
    with CheckpointReader((store, source.prefix)) as reader:
        if any(destination.bases.values()) or not stays_in_store(reader, destination.url):
            raise_first(reader.find_faults(), source.prefix)
        *parts, last = reader.files()

        def copy_of(url: str, target: str) -> NewFile:
            def write(upload: PartWriter) -> None:
                copier.write(store.open_files.get(url), upload)

            return NewFile(target, store.open_files.get(url).size, write)

        if parts:
            targets, index = module.plan_copy(destination.url, store.open_files.get(last), parts)
            files = [*map(copy_of, parts, targets), index]
        else:
            files = [copy_of(last, module.commit_points(destination.url)[0])]
        return destination.publish(files, reader.files())


def copy_v1(targets: dict[str, str], copier: Copier) -> None:
    """V1 has no commit point but its first file, so that comes last."""
    (first, first_target), created = next(iter(targets.items())), []
    fs = filesystem_for(first_target)
    atomic.create_folder(fs, uri.split(paths.absolute(first_target))[0])
    try:
        for url, target in reversed(targets.items()):
            copier.publish(url, target, None)
            created.append(target)
        with CheckpointReader(first_target) as reader:
            if not stays_in_store(reader, first):
                raise_first(reader.find_faults(), first)
    except BaseException:
        removal.delete_quietly(fs, reversed(created), "its copy failed")
        raise


def _shards_to_copy(source: str, store: BundleCheckpoint) -> list[int]:
    """TensorFlow's shards may be empty, and then no entry names them."""
    used, count = store.used_shards(), store.index.shard_count
    if count > MAX_SHARDS or any(shard >= count for shard in used):
        return used
    unused = set(range(count)).difference(used)
    is_complete = all(paths.is_file(paths.data_url(source, shard, count)) for shard in unused)
    return list(range(count)) if is_complete else used


def _copy_and_verify(
    source: str,
    store: BundleCheckpoint,
    shards: list[int],
    transaction: Transaction,
    copier: Copier,
) -> list[str]:
    copies = []
    for number, shard in enumerate(shards):
        new_file = partial(transaction.new_data_file, number, len(shards))
        url = paths.data_url(source, shard, store.index.shard_count)
        copies.append(copier.copy(url, new_file))
    copied = store.over_copies(transaction.prefix, dict(zip(shards, copies, strict=True)))
    with CheckpointReader((copied, source)) as reader:
        raise_first(reader.find_faults(), source)
    return copies


def _copy_in_store(
    source: str, store: BundleCheckpoint, shards: list[int], transaction: Transaction, meter: Meter
) -> list[str] | None:
    """Returns the copies of the data files, or None if they must pass through this process."""
    fs, entries = filesystem_for(source), store.index.entries
    is_large = entries["size"].sum() >= transfer.MIN_COPY_IN_STORE
    if not (is_large and transfer.is_one_store(fs, source, transaction.prefix)):
        return None
    if transaction.base is not None:  # Unverified data must not replace a checkpoint.
        return None
    copies = [""] * len(shards)

    def copy(number: int, shard: int) -> None:
        url = paths.data_url(source, shard, store.index.shard_count)
        found, held = fs.stat(url), entries[entries["shard"] == shard]
        if found.length < (held["offset"] + held["size"]).max(initial=0):
            raise DeclinedError  # Reading it will say which tensor is cut.
        with transaction.new_data_file(number, len(shards), found.length) as upload:
            if found.length and not transfer.copy_in_store(fs, url, found, upload):
                raise DeclinedError
        copies[number] = upload.url
        meter.advance(found.length)

    try:
        run_copies(fs, [partial(copy, *numbered) for numbered in enumerate(shards)])
    except DeclinedError:
        transaction.abort()
        return None
    store.check_current()  # So the versions that were copied are those of this index.
    return copies


def copy_bundle(
    source: str, store: BundleCheckpoint, destination: PrefixDestination, copier: Copier
) -> None:
    shards = _shards_to_copy(source, store)
    transaction = destination.begin(store.files())
    try:
        content = store.read_index_file()
        if (copies := _copy_in_store(source, store, shards, transaction, copier)) is None:
            copies = _copy_and_verify(source, store, shards, transaction, copier)
        encode = partial(renumbered, store.index, content, shards)
        transaction.publish(copies, len(copies), encode)
    except errors.AlreadyExistsError as error:  # Data files are create-only.
        raise transaction.conflict() from error
    except errors.NotFoundError:
        store.check_current()
        raise
    finally:
        transaction.abort()
