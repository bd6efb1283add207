"""Copying a whole checkpoint byte for byte, and verifying the copy before it is published."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tffs import errors, transfer, uri
from tffs.checkpoint import atomic, folder, paths, sources
from tffs.checkpoint.bundle_data import BundleData
from tffs.checkpoint.commit import MAX_SHARDS, Transaction
from tffs.checkpoint.formats import messages, table
from tffs.checkpoint.formats.wire import bounds_of, encode_varints
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.state import STATE_FILE_NAME
from tffs.checkpoint.tools import saving
from tffs.checkpoint.tools.spans import SpanBundle, SpanReader
from tffs.checkpoint.tools.streaming import Progress
from tffs.ops import Bytes
from tffs.parts import PartWriter
from tffs.registry import filesystem_for

_SHARD_ID_TAG = 3 << 3  # Field 3 of an entry, a varint.
_WINDOW_SIZE = 64 << 20


def copy(
    source: uri.PathLike,
    destination: uri.PathLike,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> saving.Written:
    """Copies a checkpoint and its `.meta` file. Into a folder, it keeps its name.

    The copy becomes the latest in its folder's state file, if that folder or the source's has one.
    """
    found = sources.resolve(source)
    base = paths.V1_SHARD_SUFFIX.sub("", found.prefix) if found.v1_files else found.prefix
    target = paths.expand(destination)
    if _is_folder(target):
        target = uri.join(target, uri.split(base)[1])
    prefix = saving.checked_prefix(target, overwrite)
    directory = uri.split(paths.absolute(prefix))[0]
    # Reading the state first means that a foreign file of that name stops us before any change.
    has_state = folder.read_folder_state(directory).stamp is not None
    has_state |= paths.is_file(uri.join(uri.split(found.prefix)[0], STATE_FILE_NAME))
    with CheckpointReader(found.v1_files[0] if found.v1_files else found.prefix) as reader:
        infos = list(map(reader.info, reader))
        meter = _Meter(reader.files(), progress)
    meta, new_meta = base + paths.META_SUFFIX, prefix + paths.META_SUFFIX
    if paths.is_file(meta) and paths.is_file(new_meta) and not overwrite:
        raise saving.already_exists(new_meta)
    is_replacing = paths.is_file(prefix + paths.INDEX_SUFFIX)
    if not found.v1_files:
        _copy_bundle(found.prefix, prefix, meter)
    elif is_replacing:
        cause = "a V1 checkpoint cannot replace a V2 one in one step; delete it first, or convert"
        raise errors.AlreadyExistsError(cause, prefix)
    else:
        saving.create_parent(paths.absolute(prefix))
        _copy_v1({url: prefix + url[len(base) :] for url in found.v1_files}, directory, meter)
        prefix += found.prefix[len(base) :]
    fs = filesystem_for(prefix)
    if paths.is_file(meta):
        transfer.copy_between(filesystem_for(meta), meta, fs, new_meta)
        fs.sync_dir(directory)
    elif is_replacing:
        atomic.delete_files(fs, [new_meta] * paths.is_file(new_meta))
    if has_state and uri.split(prefix)[1] != STATE_FILE_NAME:
        folder.add_to_state(prefix)
    return saving.Written(prefix, len(infos), sum(info.nbytes for info in infos), [])


def _is_folder(url: str) -> bool:
    if url.endswith("/") or uri.split(url)[1] in (".", ".."):
        return True
    statistics = None if paths.is_file(url + paths.INDEX_SUFFIX) else paths.stat(url)
    return statistics is not None and statistics.is_directory


class _Meter:
    """Copies files, and reports how far that is."""

    def __init__(self, urls: Sequence[str], progress: Progress | None) -> None:
        self._progress = progress
        self._done = 0
        data = [url for url in urls if not url.endswith(paths.INDEX_SUFFIX)] if progress else []
        self._total = sum(filesystem_for(url).stat(url).length for url in data)

    def copy(self, url: str, new_upload: Callable[[int], PartWriter]) -> str:
        fs = filesystem_for(url)
        with fs.new_random_access_file(url) as file, new_upload(file.size) as upload:
            window = np.empty(min(file.size, _WINDOW_SIZE), np.uint8).data
            while rest := file.size - (offset := upload.tell()):
                space = window[:rest] if fs.capabilities.remote else upload.reserve(rest)
                transfer.read_exactly(fs, file, offset, space)
                if fs.capabilities.remote:
                    upload.write(space)
                self._done += len(space)
                if self._progress:
                    self._progress(self._done, self._total)
        return upload.url


def _raise_first(faults: list[errors.TffsError], source: str) -> None:
    if faults:
        raise errors.DataLossError(
            f"the copy failed its check ({faults[0].cause}), and was discarded; "
            "`tffs verify` tells whether the source is damaged",
            source,
            faults[0].tensor,
        )


def _copy_v1(targets: dict[str, str], directory: str, meter: _Meter) -> None:
    """V1 has no commit point but its first file, so that comes last."""
    fs, created = filesystem_for(directory), []
    try:
        for url, target in reversed(targets.items()):
            created.append(meter.copy(url, partial(fs.new_upload, target, exclusive=True)))
        with CheckpointReader(created[-1]) as reader:
            _raise_first(reader.find_faults(), next(iter(targets)))
        fs.sync_dir(directory)
    except BaseException:
        atomic.delete_quietly(fs, created)
        raise


class _CopiedData(BundleData):
    copies: dict[int, str]

    def url(self, shard: int) -> str:
        return self.copies[shard]


class _Bundle(SpanBundle):
    """The source's index, which can be checked against, and rewritten for, copied data files."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.content = filesystem_for(prefix).read_file(self.url)
        self.check_current()
        entries = self._index.entries
        self.shard_count = self._index.shard_count
        self.used = sorted(set(entries["shard"][entries["slice_count"] == 0].tolist()))

    def read_from(self, copies: dict[int, str], prefix: str) -> None:
        data = _CopiedData(filesystem_for(prefix), prefix, self._index, True, lambda: None)
        data.copies = copies
        self._data = data

    def encode(self, old_ids: list[int], new_ids: Sequence[int], count: int) -> Bytes:
        """The index as it is, unless the data files had to take other names."""
        if old_ids == list(new_ids) and count == self.shard_count:
            return self.content
        content = memoryview(self.content)
        records = table.Table(lambda at, size: content[at : at + size], len(content)).read_all()
        header = messages.parse("BundleHeader", records.value(0))
        header.num_shards, header.save_id = count, uuid.uuid4().bytes
        # In a protobuf message, a field that comes again overrides the earlier one.
        pairs = zip(old_ids, new_ids, strict=True)
        endings = {old: encode_varints([_SHARD_ID_TAG, new]) for old, new in pairs}
        values = [header.SerializeToString()] + [
            bytes(records.value(row)) + endings.get(shard, b"")
            for row, shard in enumerate(self._index.entries["shard"].tolist(), 1)
        ]
        return table.build(records.keys(), b"".join(values), bounds_of(values))


def _copy_bundle(source: str, prefix: str, meter: _Meter) -> None:
    bundle = _Bundle(paths.absolute(source))
    with SpanReader(bundle, source) as reader:
        count = bundle.shard_count
        # TensorFlow's shards may be empty, and then no entry names them.
        usual = list(range(min(count, MAX_SHARDS)))
        is_usual = set(bundle.used) <= set(usual) and count <= MAX_SHARDS
        if not is_usual or not all(paths.is_file(paths.data_url(source, n, count)) for n in usual):
            usual = bundle.used
        transaction = Transaction.begin(prefix)
        try:
            for number, shard in enumerate(usual):
                new_file = partial(transaction.new_data_file, number, len(usual))
                url = paths.data_url(source, shard, count)
                transaction.created.append(meter.copy(url, new_file))
            copies = list(transaction.created)
            bundle.read_from(dict(zip(usual, copies, strict=True)), transaction.prefix)
            _raise_first(reader.find_faults(), source)
            transaction.publish(copies, len(copies), partial(bundle.encode, usual))
        except errors.NotFoundError:
            bundle.check_current()
            raise
        finally:
            transaction.abort()
