"""The datasets of an HDF5 file, as h5py lists them, and where their bytes lie.

Keras stores each weight as one run of bytes, which the planner reads. h5py reads any other layout.
No link is followed out of the file, and no dataset is read that needs another file or a plugin.
"""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5t, h5z

from tffs import errors
from tffs.checkpoint.formats.flat import unreadable
from tffs.checkpoint.formats.keras.stream import Stream
from tffs.checkpoint.formats.nested import (
    MAX_ENTRIES,
    Stored,
    check_limits,
    checked_shape,
    numeric_dtype,
)
from tffs.checkpoint.formats.store import (
    FREE_SIZE,
    Extent,
    Request,
    check_sharing,
    decode_name,
    encode_name,
)
from tffs.checkpoint.formats.table import damaged
from tffs.checkpoint.formats.zips import MAX_DEFLATE_RATIO
from tffs.checkpoint.objects.keys import Path
from tffs.checkpoint.objects.nodes import PathBudget
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.casts import copy_values
from tffs.checkpoint.tensors.dtypes import DType, Shape
from tffs.checkpoint.tensors.values import as_tensor
from tffs.ops import Bytes

MALFORMED = (
    *(OSError, RuntimeError, ValueError, TypeError, LookupError),
    *(OverflowError, MemoryError, SystemError, struct.error),
)
"""What h5py raises for a damaged file."""

_BUILT_IN_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF}
_CHUNK_COST = 8 << 10  # About what HDF5 allocates for each chunk of a read, written or not.
_VERSION_ATTRIBUTES = "keras_version", "backend"


class Place(NamedTuple):
    """An HDF5 file, which may be a part of another file."""

    size: int
    reader: Callable[[], Callable[[int, int], Bytes]]
    """Returns a function for one thread, which reads a size at an offset."""
    locate: Callable[[int, int], Extent] | None
    """Returns the extent of a size at an offset. None if the file is compressed."""


class Contents(NamedTuple):
    datasets: dict[Path, Stored]
    own_names: dict[Path, str]
    """What Keras 3 called the object that a group stands for."""
    layers: set[Path]
    """The groups that list their weights, as the legacy format's layers do."""
    metadata: dict[str, Any]


def read_contents(place: Place) -> Contents:
    with _opened(place, reads_attributes=True) as file:
        walker = _Walker(place)
        walker.visit(file.id, (), 0)
        for name in _VERSION_ATTRIBUTES:
            if text := _text_attribute(file.id, name):
                walker.contents.metadata[name] = text
        return walker.contents


@contextlib.contextmanager
def _opened(place: Place, reads_attributes: bool = False) -> Iterator[Any]:
    stream = Stream(place.reader(), place.size, reads_attributes)
    try:
        with h5py.File(stream, "r") as file:
            yield file
    finally:
        # Its traceback holds h5py's objects, which hold the stream from C. Python could not
        # collect that cycle, and HDF5 would crash on it as the process exits.
        failure, stream.failure = stream.failure, None
        if failure:
            raise failure


class _Walker:
    def __init__(self, place: Place) -> None:
        self.contents = Contents({}, {}, set(), {})
        self._place = place
        self._seen_groups: set[int] = set()
        self._entries = self._expanded_size = self._text_total = 0
        self._budget = PathBudget(errors.ResourceExhaustedError, "that is the limit")

    def visit(self, group: Any, path: Path, size: int) -> None:
        if path[-1:] == ("vars",) and (own_name := _text_attribute(group, "name")):
            self.contents.own_names[path[:-1]] = own_name
        if h5a.exists(group, b"weight_names") or h5a.exists(group, b"weight_names0"):
            self.contents.layers.add(path)
        links: list[tuple[int, int, bytes]] = []

        def add(name: bytes, link: Any) -> bool | None:
            links.append((link.u, link.type, name))
            return len(links) > MAX_ENTRIES or None

        # For any other order HDF5 1.14 builds a table, and aborts the process if a read fails then.
        group.links.iterate(add, info=True, order=h5.ITER_NATIVE)
        self._entries += len(links)
        check_limits(self._entries, len(path))
        for address, kind, name in sorted(links):  # In the order of the file.
            if b"/" in name:  # HDF5 would follow it as a path, through any link.
                raise ValueError("a link's name is a path")
            child_path, child_size = self._budget.extend(path, size, decode_name(name))
            if kind == h5l.TYPE_SOFT or address in self._seen_groups:  # Only another name.
                continue
            if kind != h5l.TYPE_HARD:
                self.contents.datasets[child_path] = _refused("external link", ())
            elif isinstance(child := h5o.open(group, name), h5g.GroupID):
                self._seen_groups.add(address)
                self.visit(child, child_path, child_size)
            elif isinstance(child, h5d.DatasetID):
                self.contents.datasets[child_path] = self._describe(child, child_path)

    def _describe(self, dataset: Any, path: Path) -> Stored:
        offset = dataset.get_offset()
        if offset is None and (objection := _objection(dataset)):
            return _refused(objection, ())
        if (lengths := dataset.shape) is None:
            return _refused("null", ())
        shape, stored_type = checked_shape(lengths), dataset.get_type()
        dtype, is_raw, is_swapped = _element_type(stored_type)
        size = math.prod(shape) * stored_type.get_size()
        if offset is not None and offset + size > self._place.size:
            raise ValueError(f"{'/'.join(path)!r} lies beyond its end")
        if not dtype.is_readable and (offset is None or not self._place.locate):
            return _refused(dtype.name, shape)
        location: Any = partial(_read_with_h5py, self._place, path)
        if dtype is dtypes.STRING and stored_type.is_variable_str() and size:
            if offset is None:  # Their sizes are known only once they are in memory.
                return _refused("chunked strings", shape)
            if stored_type.get_super().get_size() != 1:
                raise ValueError("a string's characters are not bytes")
            size = self._text_size(offset, math.prod(shape))
        elif offset is None:
            self._check_expansion(dataset, shape, size)
        elif self._place.locate and (is_raw or not dtype.is_readable):
            location = self._place.locate(offset, size)._replace(is_swapped=is_swapped)
        return Stored(dtype, shape, [(boxes.whole(shape), location)], stored_size=size)

    def _check_expansion(self, dataset: Any, shape: Shape, size: int) -> None:
        """Refuses compressed or unwritten datasets, or chunks, far larger than the file."""
        settings = dataset.get_create_plist()
        if settings.get_layout() == h5d.CHUNKED:
            chunk = settings.get_chunk()
            if len(chunk) != len(shape) or not all(chunk):  # HDF5 would read it for ever.
                raise ValueError("a dataset's chunks do not fit its shape")
            count = math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))
            size = max(size, math.prod(chunk) * dataset.get_type().get_size(), count * _CHUNK_COST)
        self._expanded_size += size
        if self._expanded_size > FREE_SIZE + MAX_DEFLATE_RATIO * self._place.size:
            raise errors.ResourceExhaustedError(
                f"its datasets claim {self._expanded_size:,} bytes, which exceeds the limit of "
                f"{MAX_DEFLATE_RATIO} times its size"
            )

    def _text_size(self, offset: int, count: int) -> int:
        """Each string is stored as its size and a place in a heap, which others may share."""
        references = self._place.reader()(offset, 16 * count)
        size = int(np.frombuffer(references, "<u4")[::4].sum())
        self._text_total += size + len(references)
        check_sharing(self._text_total, self._place.size)
        return size


def _refused(kind: str, shape: Shape) -> Stored:
    """Returns a tensor that is listed, with `kind` as its dtype, and cannot be read."""

    def refuse(request: Request) -> None:
        raise errors.UnimplementedError(f"tffs does not read this kind of dataset ({kind})")

    return Stored(unreadable(kind), shape, [(boxes.whole(shape), refuse)])


def _objection(dataset: Any) -> str | None:
    """Call this first: merely asking for a virtual dataset's shape may open other files."""
    settings = dataset.get_create_plist()
    if settings.get_layout() == h5d.VIRTUAL:
        return "virtual dataset"
    if settings.get_external_count():
        return "external storage"
    filters = {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}
    return f"filter {min(other)}" if (other := filters - _BUILT_IN_FILTERS) else None


def _element_type(stored_type: Any) -> tuple[DType, bool, bool]:
    """Returns the dtype, whether the stored bytes are its own, and whether they are big-endian."""
    kind = stored_type.get_class()
    if kind == h5t.STRING:
        return dtypes.STRING, False, False
    if kind == h5t.OPAQUE:  # h5py stores the types of ml_dtypes so. Only one has two bytes.
        is_known = stored_type.get_size() == 2
        return numeric_dtype("bfloat16" if is_known else "opaque"), True, False
    try:
        stored = stored_type.dtype
    except (TypeError, ValueError):
        return unreadable("unknown"), False, False
    dtype = numeric_dtype(stored.name if stored.kind in "biufc" else "record")
    is_raw = bool(dtype.size) and stored_type == h5t.py_create(stored, logical=True)
    return dtype, is_raw, not stored.isnative


def _text_attribute(owner: Any, name: str) -> str | None:
    """`name` is one of `stream.TEXT_ATTRIBUTES`."""
    if not h5a.exists(owner, name.encode()):
        return None
    attribute = h5a.open(owner, name.encode())
    if attribute.shape != () or attribute.get_type().get_class() != h5t.STRING:
        return None
    attribute.read(value := np.empty((), attribute.dtype))
    return decode_name(value.item())


def _read_with_h5py(place: Place, path: Path, request: Request) -> None:
    piece, selection, out = request
    try:
        with _opened(place) as file:
            dataset = file[encode_name("/".join(path))]
            if out is None:
                for box in boxes.split(piece.box, dataset.dtype.itemsize, FREE_SIZE // 4):
                    dataset[box.slices]
                return
            values = dataset[boxes.slices_of(selection)]
            if piece.dtype is dtypes.STRING:
                values = as_tensor(np.asarray(values, dataset.dtype))[1]
            elif dataset.dtype.kind == "V":
                values = np.asarray(values).view(piece.dtype.dtype)
    except errors.TffsError:
        raise
    except MALFORMED as error:
        raise damaged(f"h5py cannot read it ({error})") from None
    copy_values(out, np.asarray(values), piece.name)
