"""What a format gives the reader: a list of tensors, and the pieces that each is stored in."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs._loops import lib
from tffs.checkpoint.formats.crc import CRC32C, Algorithm
from tffs.checkpoint.tensors.boxes import Box, Selection, slices_of, view
from tffs.checkpoint.tensors.casts import copy_values
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.registry import filesystem_for
from tffs.runtime.caching import cached_property
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.open_files import OpenFiles

MAX_ARRAY_RANK = 64  # NumPy's.
MAX_SHARING = 100
"""How many times over tensors may use the same stored bytes, beyond `FREE_SIZE`."""
FREE_SIZE = 64 << 20
NO_CHECKSUM = -1

Report = Callable[[errors.TffsError], None]
"""Called with each fault in a tensor. If it returns, the read carries on with the others."""
ReadRange = Callable[[int, int], memoryview]
"""Returns exactly `size` bytes at `offset`, or raises."""


def raise_fault(fault: errors.TffsError) -> None:
    raise fault


def decode_name(key: bytes) -> str:
    """TensorFlow's keys are bytes. Those that are not UTF-8 keep their bytes as lone surrogates."""
    return key.decode(errors="surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def sorted_names(names: Iterable[str]) -> list[str]:
    names = list(names)
    try:
        return sorted(names, key=None if all(map(str.isascii, names)) else encode_name)
    except UnicodeError:
        raise errors.DataLossError("a tensor's name is not valid text") from None


def is_text(name: object) -> bool:
    """Whether a name can be written as UTF-8."""
    return isinstance(name, str) and name.encode(errors="replace").decode() == name


def is_possible_shape(shape: Shape, max_rank: int = MAX_ARRAY_RANK) -> bool:
    """Whether an array can have a shape that a file states."""
    is_sound = len(shape) <= max_rank and all(type(n) is int and n >= 0 for n in shape)
    return is_sound and math.prod(filter(None, shape)) <= lib.MAX_ELEMENTS


class TensorInfo(NamedTuple):
    """A tensor's name, dtype, shape and size, known without reading its values."""

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    """Bytes in memory for numbers; stored bytes for strings and variants (0 in V1)."""
    slice_count: int
    """0 for a tensor that is stored whole."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Chunks(NamedTuple):
    """An extent's running checksum at each multiple of `size`, from 0, and then at its end.

    Any run of chunks can be verified by continuing from the checksum before it.
    """

    size: int
    running: Array


class View(NamedTuple):
    """Where a piece's elements lie within its extent, in bytes. No stride is negative."""

    offset: int
    strides: Shape


class Extent(NamedTuple):
    """The bytes of a file that hold a piece. By default they are its numbers, in C order."""

    url: str
    offset: int
    size: int
    checksum: int = NO_CHECKSUM
    initial: int = 0
    """The checksum of whatever `checksum` covers before the extent."""
    chunks: Chunks | None = None
    is_swapped: bool = False
    """Whether the numbers are big-endian."""
    view: View | None = None
    decode: "Callable[[Request, ReadRange], None] | None" = None
    """Set if the bytes are encoded. It reads them through the callback, verifies and delivers."""

    @property
    def is_plain(self) -> bool:
        """Whether the stored bytes are the array's bytes in memory."""
        return not (self.is_swapped or self.view or self.decode)


class Piece(NamedTuple):
    """A tensor, or a slice of one, that is stored in one place."""

    name: str
    dtype: DType
    box: Box
    location: Any
    """An `Extent`, which the planner reads, or else whatever the format's own `fill` needs."""


class Request(NamedTuple):
    piece: Piece
    selection: Selection | None = None
    """Counted from the piece's corner. None is all of it."""
    out: Array | None = None
    """Has the selection's shape, in any layout and dtype. None only verifies the piece."""

    def deliver(self, values: Array) -> None:
        """Copies the selected elements out of the whole piece."""
        if self.out is not None:
            copy_values(self.out, view(values, slices_of(self.selection)), self.piece.name)

    def flat_objects(self) -> Array | None:
        """Returns `out` as a row, if all of the piece's objects can be made right in it."""
        out = self.out
        if out is None or self.selection is not None or out.dtype != object:
            return None
        return out.reshape(-1) if out.flags.c_contiguous and out.flags.writeable else None

    def deliver_batches(self, batches: Iterable[Sequence[object] | Array]) -> None:
        """Keeps the selected ones of the piece's objects, which arrive in C order."""
        if self.out is None:
            deque(batches, maxlen=0)
            return
        wanted = None
        if self.selection is not None:
            wanted = np.ravel_multi_index(np.ix_(*self.selection), self.piece.box.shape).ravel()
        is_flat = self.out.flags.c_contiguous
        flat = self.out.reshape(-1) if is_flat else np.empty(self.out.size, object)
        first = 0
        for batch in batches:
            stop = first + len(batch)
            values = batch if isinstance(batch, np.ndarray) else np.fromiter(batch, object)
            if wanted is None:
                flat[first:stop] = values  # NumPy skips this if they were made in place.
            else:
                low, high = np.searchsorted(wanted, [first, stop])
                flat[low:high] = values[wanted[low:high] - first]
            first = stop
        if not is_flat:
            self.out[...] = flat.reshape(self.out.shape)


class Columns(NamedTuple):
    """Whole tensors with plain extents, in arrays with a row for each.

    A `Piece` for each would take longer to make than a small tensor takes to read.
    """

    positions: Array
    """In the list of names that was asked for."""
    files: Array
    """Keys of `urls`."""
    offsets: Array
    sizes: Array
    checksums: Array
    initials: Array
    dtypes: Array
    """`DType` objects."""
    shapes: Callable[[Array], Iterable[Sequence[int]]]
    """Returns the shapes of some rows."""
    urls: dict[int, str]

    def extent(self, row: int) -> Extent:
        numbers = self.offsets, self.sizes, self.checksums, self.initials
        return Extent(self.urls[self.files[row]], *(column.item(row) for column in numbers))


class OpenCheckpoint(ABC):
    """Every method is thread-safe, and none holds a lock across a fork."""

    format: str
    url: str
    """The file that lists the tensors."""
    names: list[str]
    """Sorted by their bytes."""
    algorithm: Algorithm = CRC32C
    has_opaque_bytes = False
    """Whether a tensor of an unreadable dtype is one piece, which can be read as bytes."""
    verifies_when_decoding = True
    """Whether each `Extent.decode` has a checksum to verify."""
    postponed_checks: Iterable[Callable[[], object]] = ()
    """Each verifies an archive member that opening read only a part of."""
    has_numbered_layers = False
    """Whether Keras made the names, which differ each time that a process builds the model."""
    _metadata: Mapping[str, Any] = {}

    @cached_property
    def open_files(self) -> OpenFiles:
        return OpenFiles(filesystem_for(self.url))

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self._metadata)

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    def files(self) -> list[str]:
        """Returns every file that the tensors need. The commit point, if any, comes last."""
        return [self.url]

    @abstractmethod
    def info(self, name: str) -> TensorInfo: ...

    @abstractmethod
    def pieces(self, name: str) -> list[Piece]:
        """Each lies within the tensor and fits its extent. They may overlap, or leave gaps."""

    def nest(self, tensors: Mapping[str, Array]) -> Any:
        """Returns all the tensors in the tree that the file records, or None if it records none."""
        return None

    def pieces_near(self, name: str, selection: Selection) -> list[Piece]:
        """As `pieces`, but may leave out any that hold no selected element."""
        return self.pieces(name)

    def infos(self) -> list[TensorInfo]:
        return list(map(self.info, self.names))

    def shapes(self) -> list[list[int]]:
        return [list(info.shape) for info in self.infos()]

    def dtypes(self) -> list[DType]:
        return [info.dtype for info in self.infos()]

    def columns(self, names: Sequence[str], max_size: int) -> Columns | None:
        """Returns those of the named tensors that suit `Columns`, up to a size."""
        return None

    def check_stored(self, piece: Piece) -> None:  # noqa: B027 - optional
        """Raises if a piece without an extent cannot be in its file. Precedes any allocation."""

    def fill(self, requests: Sequence[Request], report: Report) -> None:
        """Reads and verifies pieces without an extent. By default, a location is the values."""
        for request in requests:
            request.deliver(request.piece.location)

    def verify_enclosing(self, filled: Sequence[Request]) -> None:
        """Raises unless a checksum that covers many pieces at once holds. Follows each read."""
        for check in self.postponed_checks:
            check()

    def check_current(self) -> None:
        """Raises `ReplacedError` if the checkpoint was overwritten since it was opened."""
        self.open_files.check_unchanged()

    def check_times(self, urls: Iterable[str]) -> None:
        """As `check_current` for those of these files that are local, with one `stat` each."""
        for url in urls:
            if not (fs := filesystem_for(url)).capabilities.remote:
                then, now = self.open_files.get(url).statistics, fs.find(url)
                if now is None or (now.length, now.mtime_nsec) != (then.length, then.mtime_nsec):
                    raise errors.replaced(url)

    def close(self) -> None:
        self.open_files.close()


def check_sharing(claimed: float, stored: float) -> None:
    """Refuses tensors that would be far larger in memory than the bytes that they share."""
    if claimed > FREE_SIZE + MAX_SHARING * stored:
        raise errors.ResourceExhaustedError(
            f"its tensors claim {claimed:,.0f} bytes from {stored:,.0f} stored ones, which exceeds "
            f"the limit of {MAX_SHARING} uses of the same bytes"
        )


def read_range(file: RandomAccessFile, offset: int, size: int) -> memoryview:
    return file.read_exactly(offset, np.empty(size, np.uint8).data)


def bytes_of(array: Array) -> memoryview:
    """Returns a flat view of a C-contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8).data
