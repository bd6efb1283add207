"""`save`: the one way into every format that tffs writes."""

import json
import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tffs import errors, uri
from tffs.checkpoint.formats import paths, registry
from tffs.checkpoint.formats.bundle.data_writer import contiguous_runs, stored_size
from tffs.checkpoint.formats.bundle.index import LARGE_SIZE
from tffs.checkpoint.formats.bundle.layout import ALIGNMENT, Layout
from tffs.checkpoint.formats.bundle.new_index import encode_metadata
from tffs.checkpoint.formats.flat import Export, Note
from tffs.checkpoint.formats.progress import Meter, Progress, log_done
from tffs.checkpoint.formats.store import TensorInfo, is_text
from tffs.checkpoint.objects import tree
from tffs.checkpoint.objects.graph import OBJECT_GRAPH_KEY, ObjectGraph
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.tensors import boxes, dtypes, ties
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.checkpoint.tensors.frameworks import is_dask_array_type
from tffs.checkpoint.tensors.ties import Tie
from tffs.checkpoint.tensors.values import Chunked, ChunkStream, as_tensor, stated_numbers
from tffs.checkpoint.writing import dask_arrays, reuse
from tffs.checkpoint.writing.attachments import Attachment
from tffs.checkpoint.writing.commit import Transaction, is_staging
from tffs.checkpoint.writing.destinations import FileDestination, bundle_prefix
from tffs.checkpoint.writing.incremental import Increment, Place
from tffs.checkpoint.writing.writer import Writer, checked_shard_size
from tffs.registry import filesystem_for

_UNKNOWN_SIZE = -1
_PROGRESS_STEP = 32 << 20


def save(
    path: uri.PathLike,
    tensors: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    max_shard_size: int | None = None,
    base: uri.PathLike | None = None,
    progress: Progress | None = None,
) -> str:
    """Saves named tensors or other state, durably and atomically, and returns the path.

    A name that ends in `.safetensors` or `.npz` picks that format; any other is a V2 prefix.
    Anything nested is saved with an object graph. Dask's workers write a bundle themselves.

    With `base`, an earlier checkpoint that was saved with one too, unchanged tensors are linked or
    copied within the store. The first of a chain names a base that does not exist, such as `path`.
    """
    return save_to(paths.destination(path), tensors, metadata, max_shard_size, base, progress)


def save_to(
    prefix: str,
    tensors: Any,
    metadata: Mapping[str, Any] | None,
    max_shard_size: int | None,
    base: uri.PathLike | None,
    progress: Progress | None,
    begin: Callable[[], Transaction] | None = None,
) -> str:
    """As `save`. `begin` is as for `save_bundle`, and applies unless Dask's workers write."""
    is_bundle = registry.for_writing(prefix) is registry.BUNDLE
    try:
        if base is not None and not is_bundle:
            raise errors.InvalidArgumentError("only a checkpoint's prefix can be saved with a base")
        tensors, kinds = tree.as_flat(tensors)
        given = tensors
        is_lazy = any(map(is_dask_array_type, kinds))
        if is_lazy or not is_bundle:
            tensors = ties.untied(tensors) if Tie in kinds else tensors
        elif kinds != {np.ndarray}:
            tensors = ties.prepare(tensors)
        if is_lazy:
            if is_bundle and max_shard_size is None:
                return dask_arrays.save_on_workers(prefix, tensors, metadata)
            tensors = dask_arrays.as_streams(tensors)
        tensors, meter = _metered(tensors, progress)
        if base is not None and not is_lazy:
            _save_increment(prefix, base, given, tensors, metadata, max_shard_size, meter, begin)
        elif is_bundle:
            save_bundle(prefix, tensors, metadata, max_shard_size, begin)
        else:
            prefix = export(FileDestination.check(prefix, True), tensors, metadata, max_shard_size)
    except errors.TffsError as error:
        raise error.at(prefix)
    meter.finish()
    return prefix


def _metered(
    tensors: Mapping[str, Any], progress: Progress | None
) -> tuple[Mapping[str, Any], Meter]:
    """Returns the tensors with each large one in chunks that advance the meter once written."""
    if progress is None:
        return tensors, Meter(None, 0)
    tensors, infos = _describe_all(tensors)
    meter = Meter(progress, sum(max(info.nbytes, 0) for info in infos))

    def chunks(value: Any, dtype: DType) -> Iterator[Array]:
        for chunk in value.chunks if isinstance(value, Chunked) else [value]:
            array = as_tensor(chunk, dtype)[1]
            for box in boxes.split(boxes.whole(array.shape), dtype.size, _PROGRESS_STEP):
                yield boxes.view(array, box.slices)
                meter.advance(box.volume * dtype.size)

    large = {
        name: Chunked(dtype, shape, chunks(tensors[name], dtype))
        for name, dtype, shape, size, _ in infos
        if dtype.size and size >= LARGE_SIZE
    }
    return {**tensors, **large}, meter


def _save_increment(
    prefix: str,
    base: uri.PathLike,
    given: Mapping[str, Any],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    max_shard_size: int | None,
    meter: Meter,
    begin: Callable[[], Transaction] | None,
) -> None:
    """`given` has the values of `tensors` in their own form, which can be read twice."""
    limit, earlier = checked_shard_size(max_shard_size), paths.absolute(paths.expand(base))
    encode_metadata(metadata)
    values = {
        Place(name): value
        for name, value in given.items()
        if getattr(value, "nbytes", LARGE_SIZE) >= LARGE_SIZE and not isinstance(tensors[name], Tie)
    }
    begin = begin or partial(Transaction.begin, bundle_prefix(prefix))
    transaction, old = reuse.begin_on(earlier, paths.absolute(prefix), begin)
    increment = Increment(transaction, old, values, limit, meter.advance)
    if taken := {place.name for place in increment.taken}:
        tensors = {name: value for name, value in tensors.items() if name not in taken}
    save_bundle(prefix, tensors, metadata, limit, lambda: transaction, increment)


def save_bundle(
    prefix: str,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    max_shard_size: int | None,
    begin: Callable[[], Transaction] | None = None,
    attachment: Attachment | None = None,
) -> None:
    """`begin` starts the transaction, for a caller that has seen what it means to replace."""
    shard_sizes = None
    if not is_staging(prefix):  # Files get their final names, and with those their count, at once.
        tensors, infos = _describe_all(tensors)
        max_file_size = filesystem_for(prefix).capabilities.max_file_size
        max_shard_size, shard_sizes = _plan_shards(infos, max_shard_size, max_file_size)
        if attachment and attachment.count and not infos:
            shard_sizes = []
    options: dict[str, Any] = {"metadata": metadata, "max_shard_size": max_shard_size}
    options |= {"_shard_sizes": shard_sizes, "_begin": begin, "_attachment": attachment}
    with Writer(prefix, **options) as writer:
        writer.add_all(tensors)


def export(
    destination: FileDestination,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    max_shard_size: int | None,
    keep_keys: bool = False,
    sources: Iterable[str] = (),
) -> str:
    """Writes a flat mapping, whose values it takes in `export_order`, and returns the path.

    TF2 keys become readable names unless `keep_keys` is set. The files are no more readable than
    the files of `sources`.
    """
    started = time.monotonic()
    exporter, max_shard_size = destination.exporter, checked_shard_size(max_shard_size)
    plain_metadata = json.loads(encode_metadata(metadata) or b"{}")
    tensors, described = _describe_all(tensors)
    infos = export_order(described)
    for info in infos:
        if info.nbytes == _UNKNOWN_SIZE and info.dtype.size:
            cause = (
                "this format lists shapes first, so wrap chunks in Chunked(dtype, shape, chunks)"
            )
            raise errors.InvalidArgumentError(cause, tensor=info.name)
        if not is_text(info.name):
            raise errors.InvalidArgumentError("a tensor's name must be a str of valid text")
        if info.name != OBJECT_GRAPH_KEY and (reason := exporter.objection(info)):
            cause = f"this format cannot hold {reason}; save to a checkpoint's prefix instead"
            raise errors.InvalidArgumentError(cause, tensor=info.name)
    graph = None
    if infos and infos[0].name == OBJECT_GRAPH_KEY:
        graph = _serialized_graph(list(_chunks(tensors, infos.pop(0))))
    known = Names(list(tensors), ObjectGraph(graph) if graph else None, destination.prefix)
    readable = {} if keep_keys else known.readable
    renamed = ((info._replace(name=readable.get(info.name, info.name)), info) for info in infos)
    by_name = {}
    for new, old in renamed:
        stored = old if exporter.objection(new) else new  # A format reserves some names.
        by_name[stored.name] = stored, old
    note = Note(
        {name: old.name for name, (_, old) in by_name.items() if name != old.name},
        {name: old.dtype.name for name, (_, old) in by_name.items() if old.dtype.is_quantized},
        plain_metadata,
        graph,
    )
    plan = Export(
        [stored for stored, _ in by_name.values()],
        lambda stored: _chunks(tensors, by_name[stored.name][1]),
        note,
        max_shard_size,
    )
    path = destination.publish(exporter.plan_files(destination.url, plan), sources)
    log_done("Saved", path, sum(info.nbytes for info in infos), started)
    return path


def export_order(infos: Iterable[TensorInfo]) -> list[TensorInfo]:
    """Puts the graph first, for the header, and then the widest elements, so that all align."""
    return sorted(infos, key=lambda info: (info.name != OBJECT_GRAPH_KEY, -info.dtype.size))


def _serialized_graph(chunks: list[Array]) -> bytes:
    graph = chunks[0].item() if len(chunks) == 1 and not chunks[0].ndim else None
    if not isinstance(graph, bytes):
        raise errors.InvalidArgumentError("it is not a scalar string", tensor=OBJECT_GRAPH_KEY)
    return graph


def _chunks(tensors: Mapping[str, Any], info: TensorInfo) -> Iterator[Array]:
    """Yields a tensor's values in contiguous runs, and checks that they are as described."""
    value, dtype = tensors[info.name], info.dtype
    try:
        chunks = value.chunks if isinstance(value, Chunked) else [value]
        for array in ChunkStream(chunks, dtype, info.shape):
            if dtype.size:
                yield from (
                    np.frombuffer(run, dtype.dtype) for run in contiguous_runs(dtype, array)
                )
            else:
                yield array
    except errors.TffsError as error:
        raise error.at(tensor=info.name)


def _describe_all(tensors: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[TensorInfo]]:
    """Describes each value. One that must be converted for that is replaced by the result.

    A framework's tensor describes itself, so it is not fetched from its device before its turn.
    """
    converted, infos = {}, []
    for name, value in tensors.items():
        try:
            if isinstance(value, Chunked):
                dtype, shape = dtypes.as_dtype(value.dtype), tuple(map(int, value.shape))
                size = math.prod(shape) * dtype.size if dtype.size else value.stored_size
            elif isinstance(value, Tie):  # It takes no room.
                continue
            elif isinstance(value, Iterator):
                dtype, shape, size = dtypes.as_dtype("uint8"), (), None
            elif stated := stated_numbers(value):
                dtype, shape = stated, tuple(map(int, value.shape))
                size = math.prod(shape) * dtype.size
            else:
                dtype, converted[name] = as_tensor(value)
                shape, size = converted[name].shape, stored_size(dtype, converted[name])
        except errors.TffsError as error:
            raise error.at(tensor=str(name))
        infos.append(TensorInfo(name, dtype, shape, _UNKNOWN_SIZE if size is None else size, 0))
    unconverted: Any = tensors
    return ChainMap(converted, unconverted) if converted else tensors, infos


def _plan_shards(
    infos: list[TensorInfo], max_shard_size: int | None, max_file_size: int | None
) -> tuple[int | None, list[int] | None]:
    """Returns the shard limit that applies, and each shard's size if it can be known now."""
    limit = checked_shard_size(max_shard_size)
    if max_file_size and sum(info.nbytes + ALIGNMENT for info in infos) > max_file_size:
        limit = min(limit or max_file_size, max_file_size)
    if any(info.nbytes == _UNKNOWN_SIZE for info in infos):
        return limit, None
    layout, sizes = Layout(limit), []
    for _, dtype, shape, size, _ in infos:
        if size > layout.max_shard_size and dtype.size:
            sizes += [part.volume * dtype.size for part in layout.cut(dtype, boxes.whole(shape))]
        else:
            sizes.append(size)
    return limit, layout.measure(sizes)
