"""Describing checkpoints from their indexes: step, time, metrics and faults. No data is read."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.listing import Source, split_name
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.training.state_file import FolderState
from tffs.registry import filesystem_for
from tffs.vfs.stamp import Stamp, stamp_of

MANAGER_KEY = "tffs.manager"
"""The metadata entry that holds a manager's `Record` of a save."""

FAULTS = (
    errors.DataLossError,
    errors.FailedPreconditionError,
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.PermissionDeniedError,
    errors.UnimplementedError,
    errors.UnknownError,
)
"""Errors that can concern one checkpoint alone. Any other, such as an outage, concerns them all."""


class Record(NamedTuple):
    """What a manager stores with each save."""

    time: float | None = None
    metrics: Mapping[str, float] = {}
    rules: Mapping[str, Any] | None = None
    """The manager's retention rules. tffs 0.1.0 recorded none."""


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that was found in a folder."""

    source: Source
    series: str | None
    """The `ckpt` of `ckpt-100`. Like `step`, None if the name does not end in a number."""
    step: int | None
    time: float
    """When it was saved, in Unix seconds."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    is_preserved: bool = False
    """TensorFlow's manager no longer tracks it, which is how that keeps a checkpoint for good."""
    fault: str | None = None
    """What is wrong with its index or its set of files. The data is not read."""
    is_set_aside: bool = False
    """A rollback left it behind, so it is neither resumed nor pruned."""
    is_managed: bool = False
    """A tffs manager saved it."""
    rules: Mapping[str, Any] | None = field(default=None, repr=False)
    """That manager's retention rules, if it recorded them."""
    stamp: Stamp | None = field(default=None, repr=False, compare=False)
    """The version of its index that this describes."""
    nbytes: int | None = None
    """The size of its files. Only `find_checkpoints` gives it."""

    @property
    def prefix(self) -> str:
        """The path that opens it."""
        return self.source.prefix

    @property
    def name(self) -> str:
        """Its name within its folder, such as `ckpt-100`."""
        return name_of(self.source)


def name_of(source: Source) -> str:
    return uri.split(source.prefix)[1]


def step_of(prefix: str) -> int:
    step = split_name(uri.split(prefix)[1])[1]
    assert step is not None
    return step


def key_file(source: Source, children: Collection[str]) -> str:
    """Returns the URL of the file whose removal ends a checkpoint: the index, or a V1 file."""
    files = source.v1_files or (source.prefix + paths.INDEX_SUFFIX,)
    return next((url for url in files if uri.split(url)[1] in children), files[0])


def read_record(metadata: Mapping[str, Any]) -> Record:
    """Returns an empty record if no manager saved the checkpoint."""
    try:
        record = metadata[MANAGER_KEY]
        metrics = {name: float(value) for name, value in record["metrics"].items()}
        rules = dict(record["rules"]) if "rules" in record else None
        return Record(float(record["time"]), metrics, rules)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return Record()


def describe(
    found: Iterable[Source], children: Collection[str], state: FolderState
) -> list[SavedCheckpoint]:
    """Looks at each checkpoint afresh, and leaves out any that is gone since the listing."""
    sources = list({source.prefix: source for source in found}.values())
    if not sources:
        return []
    fs = filesystem_for(sources[0].prefix)
    described = fs.run_requests(lambda one: _describe(one, children, state), sources)
    return list(filter(None, described))


def _describe(
    source: Source, children: Collection[str], state: FolderState
) -> SavedCheckpoint | None:
    (directory, name), url = uri.split(source.prefix), key_file(source, children)
    record, stamp, modified, fault = Record(), None, 0.0, None
    try:
        with filesystem_for(url).open_file(url) as file:
            stamp, modified = stamp_of(file), file.statistics.mtime_nsec / 1e9
        files, record = _read_index(paths.absolute(source.prefix), stamp)
        unlisted = (file for file in sorted(files) if file not in children)
        missing = next((f for f in unlisted if not probing.is_file(uri.join(directory, f))), None)
        fault = missing and f"{missing} is missing"
    except errors.ReplacedError:
        return _describe(source, children, state)
    except errors.MissingBucketError:
        raise
    except FAULTS as error:
        if isinstance(error, errors.NotFoundError) and not probing.is_file(url):
            return None
        fault = error.cause
    series, step = split_name(name)
    return SavedCheckpoint(
        source,
        series,
        step,
        time=record.time or state.times.get(name) or modified,
        metrics=dict(record.metrics),
        is_preserved=_is_preserved(name, record, state),
        fault=fault,
        is_set_aside=name in state.set_aside,
        is_managed=record.time is not None,
        rules=record.rules,
        stamp=stamp,
    )


def _is_preserved(name: str, record: Record, state: FolderState) -> bool:
    if name in state.times:
        listed_time = state.times[name]
        return listed_time is not None and listed_time <= state.last_preserved
    if state.stamp is None or name in state.unlisted:
        return False
    return (record.time or 0) <= state.last_preserved


@functools.lru_cache(4096)
def _read_index(prefix: str, _stamp: Stamp) -> tuple[frozenset[str], Record]:
    """Returns the names of a checkpoint's files, and its record. A failure is never cached."""
    with CheckpointReader(prefix) as reader:
        files = frozenset(uri.split(file)[1] for file in reader.files())
        return files, read_record(reader.metadata)
