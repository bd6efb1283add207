"""`CheckpointReader`: tensors, and parts of them, from a checkpoint in any format."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import enclosure, paths, probing
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.progress import Meter, Progress, is_logged, log_done
from tffs.checkpoint.formats.store import (
    NO_CHECKSUM,
    Extent,
    OpenCheckpoint,
    TensorInfo,
    decode_name,
    encode_name,
)
from tffs.checkpoint.objects.graph import ObjectGraph
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading import sources
from tffs.checkpoint.reading.assembly import Assembler, BoxPlan, BoxRead, Sweep, forget_damaged
from tffs.checkpoint.reading.suggestions import explain_missing
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.checkpoint.tensors.indexing import parse_index
from tffs.checkpoint.tensors.values import as_target
from tffs.vfs import disk_cache

Name = str | bytes


class CheckpointReader:
    """An open checkpoint. Threads may share it, and it keeps working in a forked child.

    Only the list of tensors is read on opening. If the checkpoint is overwritten meanwhile, a read
    gives the old values or raises `ReplacedError`.
    """

    def __init__(
        self, path: uri.PathLike | tuple[OpenCheckpoint, str], *, verify: bool = True
    ) -> None:
        """Takes any spelling of a checkpoint's path, or one that is open and its prefix."""
        self._opened = time.monotonic()
        self._store, self.prefix = path if isinstance(path, tuple) else _open_store(path, verify)
        self._assembler = Assembler(self._store, verify)
        self._names: Names | None = None

    @property
    def format(self) -> str:
        """Such as `V2`, `V1`, `safetensors`, `npz` or `torch`."""
        return self._store.format

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON object that was saved with the tensors, or an empty one."""
        with self._assembler.guard():
            return self._store.metadata

    def files(self) -> list[str]:
        """Returns every file that the tensors need. An index comes last."""
        return self._store.files()

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Returns each tensor's shape, by key. A sliced tensor has its full shape."""
        return dict(zip(self._store.names, self._store.shapes(), strict=True))

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        """Returns each tensor's dtype, by key."""
        return dict(zip(self._store.names, self._store.dtypes(), strict=True))

    def has_tensor(self, tensor_str: Name) -> bool:
        """Returns whether a tensor has this key or readable name, as `in` does."""
        return self._key_of(tensor_str) in self._store

    def info(self, name: Name) -> TensorInfo:
        """Describes one tensor without reading it."""
        return self._assembler.info(self._known(name))

    def infos(self) -> list[TensorInfo]:
        """Describes every tensor, sorted by key."""
        return self._store.infos()

    def debug_string(self) -> bytes:
        """Returns a line for each tensor, with its dtype and shape, as TensorFlow's reader does."""
        lines = []
        for name, dtype, shape, _, slice_count in self.infos():
            note = f", {slice_count} slices" if slice_count and self.format == "V1" else ""
            lines.append(f"{name} ({dtype.enum_name}) [{','.join(map(str, shape))}]{note}\n")
        return encode_name("".join(lines))

    def get_tensor(self, tensor_str: Name, dtype: Any = None) -> Any:
        """Reads one tensor: an array, or for rank 0 a NumPy scalar or `bytes`."""
        array = self._assembler.read(self._known(tensor_str), None, dtype)
        return array if array.ndim else array[()]

    def get_tensors(
        self, names: Iterable[Name] | Name | None = None, *, dtype: Any = None, mmap: bool = False
    ) -> dict[str, Array]:
        """Reads the named tensors, or all, in parallel. `dtype` and `mmap` are as for `load`."""
        if isinstance(names, Name):
            names = [names]
        target = None if dtype is None else dtypes.as_dtype(dtype)
        if target is not None and not target.is_floating:
            cause = f"dtype must be floating-point, not {target.name}"
            raise errors.InvalidArgumentError(cause, self._store.url)
        given = keys = self._store.names
        if names is not None:
            given = list(dict.fromkeys(map(_as_text, names)))
            keys = list(map(self._known, given))
        settings = (
            self.names().settings(keys, lambda key: self.info(key).shape) if target else set()
        )
        if not settings or settings.issuperset(keys):  # Unless they alone are asked for.
            return dict(zip(given, self._assembler.read_many(keys, target, mmap), strict=True))
        found = self.get_tensors(settings, mmap=mmap)
        found |= self.get_tensors([key for key in keys if key not in found], dtype=dtype, mmap=mmap)
        return {name: found[key] for name, key in zip(given, keys, strict=True)}

    def get_slice(self, name: Name, dtype: Any = None) -> "TensorSlicer":
        """Returns an object that takes NumPy's basic indexing, and reads only that part."""
        return TensorSlicer(self._assembler, self.prefix, self.info(name), dtype)

    def read_into(self, name: Name, out: Any, *, cast: bool = False) -> None:
        """Fills an array, or a framework's CPU tensor, of the same shape and in any layout.

        After an error, `out` may hold anything.
        """
        info = self.info(name)
        with errors.at(self._store.url, info.name):
            array = as_target(out)
            if array.shape != info.shape:
                raise errors.InvalidArgumentError(
                    f"it has shape {list(info.shape)}, but `out` has {list(array.shape)}"
                )
            if array.dtype != info.dtype.dtype:
                if not cast or array.dtype.kind in "SUT":
                    raise errors.InvalidArgumentError(
                        f"it has dtype {info.dtype.name}, but `out` has {array.dtype}; "
                        "pass cast=True to convert numbers"
                    )
                dtypes.check_cast(info.dtype, dtypes.as_dtype(array.dtype))
        self._assembler.read(info.name, None, None, array)

    @contextlib.contextmanager
    def reporting(self, progress: Progress | None, size: Callable[[], int]) -> Iterator[None]:
        """Reports the reads inside as one restore. `size` is called only if anyone will see it."""
        total = size() if progress or is_logged() else 0
        self.count_reads(meter := Meter(progress, total))
        yield
        meter.finish()
        log_done("Restored", self.prefix, total, self._opened)

    def size_of(self, names: Iterable[Name] | Name | None = None) -> int:
        """Returns the size in bytes of the named tensors, or of all."""
        names = [names] if isinstance(names, Name) else names
        return sum(i.nbytes for i in (self.infos() if names is None else map(self.info, names)))

    def plan_boxes(self, parts: Iterable[tuple[str, boxes.Box | None]]) -> list[BoxPlan]:
        """Plans the read of each box, or whole tensor. Raises if a file is missing or cut short."""
        return self._assembler.plan_boxes(parts)

    def read_boxes(
        self, parts: Iterable[BoxRead], whole: Sequence[str] = (), *, mmap: bool = False
    ) -> dict[str, Array]:
        """Fills an array by each plan from `plan_boxes`, and returns other tensors `whole`.

        It is all one plan. Values are cast to each array's dtype, which `check_cast` must allow.
        """
        arrays = self._assembler.read_many(list(whole), None, mmap, parts)
        return dict(zip(whole, arrays, strict=True))

    def are_known_to_differ(self, key: str, other: str) -> bool:
        """Whether two tensors' checksums show, without a read, that their values are not equal."""
        sums = []
        for pieces in (self._assembler.pieces(self.info(name)) for name in (key, other)):
            extents = ((p.box, p.location) for p in pieces if isinstance(p.location, Extent))
            sums.append({box: e.checksum for box, e in extents if e.is_plain and not e.initial})
        pairs = ({sums[0][box], sums[1][box]} for box in sums[0].keys() & sums[1].keys())
        return any(len(pair - {NO_CHECKSUM}) > 1 for pair in pairs)

    def places(self, key: str) -> Hashable:
        """Is equal for tensors that share their stored bytes. None if the format does not say."""
        found = [(one.box, one.location) for one in self.store.pieces(key)]
        extents = [(box, e) for box, e in found if isinstance(e, Extent) and not e.decode]
        places = tuple((box, e.url, e.offset, e.size, e.view) for box, e in extents)
        return places if len(places) == len(found) else None

    def iter_chunks(
        self, name: Name, max_bytes: int = 32 << 20, dtype: Any = None
    ) -> Iterator[Array]:
        """Yields a tensor as consecutive verified chunks of full rank. Strings come in one."""
        info = self.info(name)
        for box in boxes.split(boxes.whole(info.shape), info.dtype.size, max_bytes):
            selection = tuple(range(part.start, part.stop) for part in box.slices)
            yield self._assembler.read(info.name, selection, dtype)

    def sweep(self, name: Name) -> Sweep:
        """For tools that work through all of a large tensor, on several threads."""
        return Sweep(self._assembler, self.info(name))

    def stored_bytes(self, name: Name, max_bytes: int = 32 << 20) -> Iterator[Array]:
        """Yields the verified bytes of a tensor whose dtype tffs cannot read, in chunks."""
        return self._assembler.stored_bytes(self._known(name), max_bytes)

    def object_graph(self) -> ObjectGraph | None:
        """Returns the object graph of a TF2 checkpoint or a saved tree, and otherwise None."""
        if OBJECT_GRAPH_KEY not in self._store:
            return None
        serialized = self.get_tensor(OBJECT_GRAPH_KEY)
        with errors.at(self._store.url, OBJECT_GRAPH_KEY):
            if not isinstance(serialized, bytes):
                raise errors.DataLossError("the object graph is not a scalar string")
            return ObjectGraph(serialized)

    def nest(self, tensors: dict[str, Any]) -> Any:
        """Puts a value for each tensor into the tree that a file without a graph records."""
        tree = self._store.nest(tensors)
        return tensors if tree is None else tree

    def names(self, *, strict: bool = False) -> Names:
        """What each key stands for. Unless `strict`, an unreadable graph counts as no graph."""
        if self._names is None:
            try:
                graph, is_numbered = self.object_graph(), self._store.has_numbered_layers
                self._names = Names(list(self), graph, self.prefix, is_numbered)
            except (errors.DataLossError, errors.NotFoundError, errors.UnimplementedError):
                if strict:
                    raise
                return Names(list(self), None, self.prefix)
        return self._names

    def count_reads(self, meter: Meter) -> None:
        """Adds the bytes of all later reads to `meter`."""
        self._assembler.engine.on_read = meter.advance

    def find_faults(self) -> list[errors.TffsError]:
        """Reads everything, in bounded memory, and returns every fault. An outage raises."""
        with self._assembler.guard(), disk_cache.bypassed():
            faults = self._assembler.find_faults()
        if all(fault.tensor != OBJECT_GRAPH_KEY for fault in faults):
            try:
                self.object_graph()
            except errors.DataLossError as fault:
                faults.append(fault)
        if faults:
            self._store.check_current()
        return sorted(faults, key=lambda fault: fault.tensor or "")

    @property
    def store(self) -> OpenCheckpoint:
        """The format's own view, for the tools that work on stored bytes."""
        return self._store

    def check_current(self) -> None:
        """Raises `ReplacedError` if the checkpoint was overwritten since it was opened."""
        self._store.check_current()

    def close(self) -> None:
        """Closes the files. Arrays that were returned stay valid."""
        self._assembler.is_closed = True
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: Name) -> bool:
        return self.has_tensor(name)

    def __getitem__(self, name: Name) -> Any:
        """As `get_tensor`. An unknown name raises a `KeyError`."""
        return self.get_tensor(name)

    def keys(self) -> list[str]:
        """Returns the sorted names, so that `dict(reader)` reads every tensor."""
        return list(self._store.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names)

    def __len__(self) -> int:
        return len(self._store.names)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<CheckpointReader {uri.redact(self.prefix)!r}: {len(self)} tensors>"

    def _repr_html_(self) -> str:
        name_of = self.names().name_of
        rows = ((name_of(i.name), i.dtype.name, list(i.shape), i.nbytes) for i in self.infos())
        title = f"{uri.redact(self.prefix)}: {len(self):,} tensors"
        return notebook.table(title, ("name", "dtype", "shape", "bytes"), rows)

    def _key_of(self, name: Name) -> str:
        """The stored key for a key or a readable name. An unknown name stays as it is."""
        text = _as_text(name)
        return text if text in self._store else self.names().key_of(text)

    def _known(self, name: Name) -> str:
        key = self._key_of(name)
        if key not in self._store:
            with contextlib.suppress(errors.NotFoundError, errors.UnimplementedError):
                self.names(strict=True)  # Raises if a damaged graph may be what hides the name.
            cause = explain_missing(key, self._store.names)
            raise errors.TensorNotFoundError(cause, self._store.url, key)
        return key


class TensorSlicer:
    """A stored tensor that reads when it is indexed."""

    def __init__(self, assembler: Assembler, url: str, info: TensorInfo, dtype: Any) -> None:
        self._assembler = assembler
        self._url = url
        self._name = info.name
        self._cast = dtype
        self.shape = info.shape
        self.ndim = len(info.shape)
        self.dtype = (info.dtype if dtype is None else dtypes.as_dtype(dtype)).dtype

    def __getitem__(self, index: Any) -> Any:
        try:
            selection, view = parse_index(index, self.shape)
        except errors.TffsError as error:
            raise error.at(self._url, self._name)
        return self._assembler.read(self._name, selection, self._cast)[view]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<TensorSlicer {self._name!r}: {self.dtype} {list(self.shape)}>"


def _open_store(path: uri.PathLike, verify: bool) -> tuple[OpenCheckpoint, str]:
    with probing.reusing_found_files(), enclosure.postponing() as checks:
        store, prefix = _find_and_open(path, verify)
    store.postponed_checks = list(checks.values())
    return store, prefix


def _find_and_open(path: uri.PathLike, verify: bool) -> tuple[OpenCheckpoint, str]:
    """A trainer can prune a folder's latest checkpoint between finding it and opening it."""
    source = sources.resolve(path)
    while True:
        try:
            return _open_source(source, verify)
        except errors.DataLossError as error:
            forget_damaged(error)
            raise
        except errors.NotFoundError:
            if source == (source := sources.resolve(path)):
                raise


def _open_source(source: Source, verify: bool) -> tuple[OpenCheckpoint, str]:
    pinned = Source(paths.absolute(source.prefix), tuple(map(paths.absolute, source.v1_files)))
    return source.format.load(source.prefix).open_source(pinned, verify), source.prefix


def _as_text(name: Name) -> str:
    if isinstance(name, str):
        return name
    if isinstance(name, bytes):
        return decode_name(name)
    raise errors.InvalidArgumentError(f"a tensor's name is a str, not {type(name).__name__}")
