"""Reading in one call, including the functions of `tf.train`."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.formats.state import STATE_FILE_NAME, CheckpointState, read_state
from tffs.checkpoint.formats.store import decode_name
from tffs.checkpoint.reading import sources
from tffs.checkpoint.reading.reader import CheckpointReader, Name
from tffs.checkpoint.tensors import frameworks
from tffs.runtime.retrying import retry
from tffs.vfs import disk_cache

_Result = TypeVar("_Result")
_ATTEMPTS = 12
_POLL_SECONDS = 1.0


def with_reader(
    path: uri.PathLike, read: Callable[[CheckpointReader], _Result], verify: bool = True
) -> _Result:
    """Calls `read` on the checkpoint, and starts over a few times if a save replaces it."""

    def attempt() -> _Result:
        with CheckpointReader(path, verify=verify) as reader:
            return read(reader)

    return retry(attempt, (errors.ReplacedError,), _ATTEMPTS)


def load(
    path: uri.PathLike,
    names: Iterable[Name] | Name | None = None,
    *,
    mmap: bool = False,
    verify: bool = True,
    dtype: Any = None,
    framework: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Reads all the tensors, or those in `names`, as arrays or as the tensors of `framework`.

    With `mmap` the large arrays are copy-on-write maps of the file, where that is possible.
    `dtype` casts the floating-point tensors as they are read. It leaves Python's floats and an
    optimizer's scalars, such as a step count, unless `names` has only those.
    """
    wanted = list(names) if isinstance(names, Iterator) else names  # It may be needed again.
    convert = frameworks.converter(framework)

    def read(reader: CheckpointReader) -> dict[str, Any]:
        with reader.reporting(progress, lambda: reader.size_of(wanted)):
            tensors = reader.get_tensors(wanted, dtype=dtype, mmap=mmap)
            if convert:
                for name in tensors:  # One at a time, in case the framework copies.
                    if not tensors[name].dtype.hasobject:
                        tensors[name] = convert(tensors[name])
        return tensors

    return with_reader(path, read, verify)


def verify(path: uri.PathLike) -> list[errors.TffsError]:
    """Every fault in a checkpoint; none if it is sound. Not finding it, or an outage, raises."""
    return verify_one(paths.expand(path))[1]


def verify_one(url: str, meter: Meter | None = None) -> tuple[str, list[errors.TffsError]]:
    """As `verify`, and first returns the prefix that the URL led to."""

    def read(reader: CheckpointReader) -> tuple[str, list[errors.TffsError]]:
        if meter:
            reader.count_reads(meter)
        return reader.prefix, reader.find_faults()

    try:
        with disk_cache.bypassed():
            return with_reader(url, read)
    except errors.DataLossError as fault:
        return url, [fault]


def load_checkpoint(ckpt_dir_or_file: uri.PathLike, *, verify: bool = True) -> CheckpointReader:
    """Opens a checkpoint of any format for reading, and reads only its list of tensors.

    `verify=False` skips the tensors' checksums. Close the reader, or use it in `with`.
    """
    return CheckpointReader(ckpt_dir_or_file, verify=verify)


open_any = load_checkpoint
"""Another name for `load_checkpoint`."""


def NewCheckpointReader(filepattern: uri.PathLike) -> CheckpointReader:
    """TensorFlow's older name for `load_checkpoint`."""
    return CheckpointReader(filepattern)


def list_variables(ckpt_dir_or_file: uri.PathLike) -> list[tuple[str, list[int]]]:
    """Returns each tensor's key and shape, sorted by key."""
    return list(with_reader(ckpt_dir_or_file, CheckpointReader.get_variable_to_shape_map).items())


def load_variable(ckpt_dir_or_file: uri.PathLike, name: Name) -> Any:
    """Reads one tensor. A trailing `:0` is dropped, unless it is part of the stored name."""

    def read(reader: CheckpointReader) -> Any:
        if name in reader:
            return reader.get_tensor(name)
        text = decode_name(name) if isinstance(name, bytes) else name
        return reader.get_tensor(text.removesuffix(":0"))

    return with_reader(ckpt_dir_or_file, read)


def _find_state(folder: uri.PathLike, file_name: uri.PathLike | None) -> tuple[str, str | None]:
    """The folder, and the URL of its state file if it has one."""
    directory = "" if folder in ("", b"") else paths.expand(folder)
    url = sources.recorded_place(directory, paths.expand(file_name or STATE_FILE_NAME))
    return directory, url if probing.is_file(url) else None


def get_checkpoint_state(
    checkpoint_dir: uri.PathLike, latest_filename: str | None = None
) -> CheckpointState | None:
    """Returns the state file's fields, named as in TensorFlow and with full paths.

    Returns None if there is no state file, and raises `DataLossError` if it is damaged.
    """
    directory, url = _find_state(checkpoint_dir, latest_filename)
    if url is None:
        return None

    def full_path(recorded: str) -> str:
        is_bare = "/" not in recorded and "\\" not in recorded
        source = None if is_bare else sources.locate(directory, recorded)
        return source.prefix if source else sources.recorded_place(directory, recorded)

    state = read_state(url)
    state.model_checkpoint_path = full_path(state.model_checkpoint_path)
    state.all_model_checkpoint_paths[:] = [*map(full_path, state.all_model_checkpoint_paths)]
    return state


def latest_checkpoint(
    checkpoint_dir: uri.PathLike, latest_filename: str | None = None
) -> str | None:
    """Returns the prefix of a folder's latest checkpoint, or None if no state file leads to one."""
    directory, url = _find_state(checkpoint_dir, latest_filename)
    if url is None:
        return None
    recorded, source = sources.follow_state(url, directory)
    if source:
        return source.prefix
    missing = uri.redact(sources.recorded_place(directory, recorded))
    logging.getLogger("tffs").warning("The state file names %r, which is missing", missing)
    return None


def checkpoints_iterator(
    checkpoint_dir: uri.PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yields the latest prefix whenever it changes, at most every `min_interval_secs`.

    After `timeout` seconds without a change it ends, unless `timeout_fn` returns False.
    """
    previous = None
    waiting_since = time.monotonic()
    while True:
        latest = latest_checkpoint(checkpoint_dir)
        now = time.monotonic()
        if latest is not None and latest != previous:
            previous = latest
            yield latest
            time.sleep(max(0, now + min_interval_secs - time.monotonic()))
        elif timeout is None or now + _POLL_SECONDS <= waiting_since + timeout:
            time.sleep(_POLL_SECONDS)
            continue
        elif timeout_fn is None or timeout_fn():
            return
        waiting_since = time.monotonic()
