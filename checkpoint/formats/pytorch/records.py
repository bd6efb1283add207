"""The two layouts of a `torch.save` file: its pickle, and where each storage's bytes lie.

Since PyTorch 1.6 it is a zip archive with one folder. That holds `data.pkl`, a member `data/KEY`
for each storage, and perhaps `byteorder`. Before, it was five pickles in a row (a magic number, a
version, facts about the machine, the value, and the storages' keys), and then each storage as a
64-bit count and its little-endian elements, without checksums.
"""

import contextlib
import io
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import numpy as np

from tffs import errors
from tffs.checkpoint.formats import identify, zip_entries, zips
from tffs.checkpoint.formats.pytorch import opcodes, unpickler
from tffs.checkpoint.formats.pytorch.tensors import Tensor, storage_of
from tffs.checkpoint.formats.pytorch.unpickler import Budget
from tffs.checkpoint.formats.store import (
    NO_CHECKSUM,
    Extent,
    ReadRange,
    Request,
    View,
    check_sharing,
)
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.vfs.files import RandomAccessFile

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BYTE = dtypes.as_dtype("uint8")
_COUNT_SIZE = 8
_PICKLE_NAME = "data.pkl"
_MAX_KNOWN_SIZE = 1000

KnownPickles = dict[bytes, tuple[Any, dict[str, int]]]
"""The value of each small pickle that was read, and the sizes of its storages."""


@contextlib.contextmanager
def parsing(file: RandomAccessFile, format_name: str, what: str) -> Iterator[None]:
    """Turns whatever malformed content raises into an error that names the file."""
    try:
        with identify.parsing(
            file, format_name, what, (*unpickler.MALFORMED, *zip_entries.MALFORMED)
        ):
            yield
    except RecursionError:
        raise errors.ResourceExhaustedError("its values are nested too deeply", file.url) from None


class Record:
    """What one call of `torch.save` wrote. Making it reads the pickle, and no storage."""

    def __init__(
        self,
        window: Window,
        budget: Budget,
        tail_size: int = zip_entries.MAX_END_SIZE,
        known: KnownPickles | None = None,
    ) -> None:
        """Records that share `known` get the same value for the same pickle. Its storages then
        name the first of them, so ask the right record for an extent."""
        self._known = {} if known is None else known
        self.url = window.file.url
        self._sizes: dict[str, int] = {}  # Of the storages, by key.
        self._members: dict[str, zips.Member] | None = None
        self._fault = ""
        self._is_swapped = self._has_checksums = False
        if window.read_at(0, 2) == b"PK":
            self.value = self._read_zip(zips.Directory(window, tail_size), budget)
        else:
            self.value = self._read_legacy(window, budget)

    @property
    def is_located(self) -> bool:
        return self._members is not None

    def locate(self) -> None:
        """Finds the storages, which in an archive costs a small read for each."""
        if self._fault:
            raise ValueError(self._fault)
        if self._members is None:
            names = {f"{self._folder}data/{key}": key for key in self._sizes}
            try:
                found = self._find(names)
            except zip_entries.MALFORMED as error:
                self._fault = str(error)  # Or verifying would search again for each tensor.
                raise
            self._members = {names[member.name]: member for member in found}

    def extent(self, tensor: Tensor, unpacker: zips.Unpacker) -> Extent:
        """Returns where a tensor lies. `locate` comes first."""
        assert self._members is not None
        member = self._members[tensor.storage.key]
        if not tensor.dtype.size:  # It can only be read as the bytes of its storage.
            tensor = Tensor(tensor.storage, _BYTE, (tensor.span,), 0, (1,), tensor.span)
        if member.is_compressed or tensor.is_conjugated or tensor.is_negated:
            check_sharing(tensor.nbytes, member.size)
            decode = partial(_decode, unpacker, member, tensor, self._is_swapped)
            return Extent(self.url, member.offset, member.stored_size, decode=decode)
        if member.size == tensor.span and tensor.is_dense and not self._is_swapped:
            return Extent(self.url, member.offset, member.size, member.checksum)
        # A checksum covers a whole storage, so the extent of a view must too.
        start, size = (0, member.size) if self._has_checksums else (tensor.offset, tensor.span)
        is_plain = size == tensor.span and tensor.is_dense
        return Extent(
            self.url,
            member.offset + start,
            size,
            member.checksum,
            is_swapped=self._is_swapped and tensor.dtype.size > 1,
            view=None if is_plain else View(tensor.offset - start, tensor.strides),
        )

    def _find(self, names: Container[str]) -> list[zips.Member]:
        found = self._directory.members(names)
        return found if self._has_checksums else [m._replace(checksum=NO_CHECKSUM) for m in found]

    def _remember(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # Before 1.6, a module's class came with its source.
            return persistent_id[1]
        storage = storage_of(self, persistent_id)
        if self._sizes.setdefault(storage.key, storage.nbytes) < storage.nbytes:
            raise ValueError(f"its storage {storage.key!r} has two sizes")
        return storage

    def _read_zip(self, directory: zips.Directory, budget: Budget) -> Any:
        entries = directory.entries
        pickles = [name for name in entries if name.partition("/")[2] == _PICKLE_NAME]
        if len(pickles) != 1:
            raise ValueError(f"it should have one {_PICKLE_NAME}")
        self._directory, self._folder = directory, pickles[0].removesuffix(_PICKLE_NAME)
        # `torch.serialization.set_crc32_options(False)` leaves every checksum at 0.
        self._has_checksums = any(entry.checksum for entry in entries.values())
        content = {}
        for member in self._find({pickles[0], self._folder + "byteorder"}):
            opcodes.check_size(member.size)
            content[member.name] = b"".join(member.parts(member.reader(directory.file)))
        self._is_swapped = content.get(self._folder + "byteorder") == b"big"
        if (pickled := content[pickles[0]]) in self._known:
            value, self._sizes = self._known[pickled]
        else:
            value = unpickler.loads(io.BytesIO(pickled), budget, self._remember)
            if len(pickled) <= _MAX_KNOWN_SIZE:
                self._known[pickled] = value, self._sizes
        for key, size in self._sizes.items():
            entry = entries.get(f"{self._folder}data/{key}")
            if entry is None or entry.size < size:
                raise ValueError(f"its storage {key!r} is missing or too short")
        return value

    def _read_legacy(self, window: Window, budget: Budget) -> Any:
        stream: Any = window
        load = partial(unpickler.loads, stream, budget, self._remember)
        if load() != _LEGACY_MAGIC:
            raise ValueError("it lacks the magic number")
        _version, _machine, value, keys = (load() for _ in range(4))
        if not all(type(key) is str for key in keys) or sorted(keys) != sorted(self._sizes):
            raise ValueError("its list of storages disagrees with its tensors")
        end, self._members = stream.tell(), {}
        for key in keys:
            start, size = end + _COUNT_SIZE, self._sizes[key]
            place = window.start + start, size, size
            self._members[key], end = (
                zips.Member(key, *place, NO_CHECKSUM, False, b""),
                start + size,
            )
        if end > window.size:
            raise ValueError(f"its storages end at byte {end}, but it has {window.size}")
        return value


def _decode(
    unpacker: zips.Unpacker,
    member: zips.Member,
    tensor: Tensor,
    is_swapped: bool,
    request: Request,
    read: ReadRange,
) -> None:
    content = unpacker.content(member, read, request.piece.location.url)
    if request.out is None:
        return
    dtype = request.piece.dtype.dtype
    values = np.ndarray(tensor.shape, dtype, content, tensor.offset, tensor.strides)
    values = boxes.view(values, boxes.slices_of(request.selection))
    values = values.byteswap() if is_swapped else values
    values = values.conj() if tensor.is_conjugated else values
    request._replace(selection=None).deliver(np.asarray(-values if tensor.is_negated else values))
