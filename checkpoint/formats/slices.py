"""How a slice is named in a table.

    key     00, name, 00 01, rank, then signed(start) signed(length) for each axis
    name    with 00 as 00 ff, and ff as ff 00
    rank    a byte count, then that many big-endian bytes
    signed  n big-endian two's-complement bytes with the top n bits inverted

An extent without a length means the whole axis, and has length -1 in the key. An explicit
`0, size` covers the same elements under another key, so keys follow the extents as stored.
"""

from functools import lru_cache
from itertools import chain

import numpy as np

from tffs._loops import lib
from tffs.checkpoint.formats.table import damaged
from tffs.checkpoint.formats.wire import pointer
from tffs.checkpoint.tensors.boxes import Box, BoxArray, Selection
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.runtime.caching import cached_property

MAX_SLICED_RANK = 8
"""TensorFlow aborts when it puts together a tensor of a higher rank."""

_FIELD_OF_AN_ENTRY = 7


def slice_key(name: bytes, extents: Box) -> bytes:
    return _start_of_key(name) + _encode_extents(extents)


def _start_of_key(name: bytes) -> bytes:
    escaped = b"\0\xff".join([part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0")])
    return b"\0%b\0\1" % escaped


@lru_cache(maxsize=1024)  # A model's layers tend to be cut alike.
def _encode_extents(extents: Box) -> bytes:
    rank = len(extents.shape)
    numbers = map(_signed, chain.from_iterable(zip(*extents, strict=True)))
    return b"".join([bytes([1, rank] if rank else [0]), *numbers])


def _signed(number: int) -> bytes:
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    top_bits = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ top_bits).to_bytes(size, "big")


class Cut:
    """The slices that a message lists for a tensor, in arrays for finding a few among thousands."""

    def __init__(self, shape: Shape, message: bytes, field: int = _FIELD_OF_AN_ENTRY) -> None:
        numbers, rank = np.empty(len(message), np.int64), len(shape)
        arguments = len(message), field, rank, pointer(numbers, "int64_t")
        if (count := lib.decode_slices(pointer(message), *arguments)) < 0:
            raise damaged(f"a slice is malformed, or does not fit shape {list(shape)}")
        # A row for each axis and a column for each slice, since NumPy is slow along short rows.
        self._extents = numbers[: 2 * rank * count].reshape(count, rank, 2).T.copy()
        (starts, lengths), sizes = self._extents, np.array(shape, np.int64)[:, None]
        self._stops = starts + np.where(lengths == lib.WHOLE_AXIS, sizes, lengths)
        misfits = (starts < 0) | (self._stops < starts) | (self._stops > sizes)
        if misfits.any():
            [(_, box), *_] = self._take(np.logical_or.reduce(misfits))
            raise damaged(f"slice {box} does not fit shape {list(shape)}")

    def slices(self, name: bytes, near: Selection | None = None) -> list[tuple[bytes, Box]]:
        """Returns the key and the box of each slice, or of those that reach into `near`."""
        if near is None:
            chosen = self._all
        else:
            low, high = np.array([[r.start for r in near], [r.stop for r in near]])[..., None]
            chosen = self._take(((self._extents[0] < high) & (self._stops > low)).all(axis=0))
        start = _start_of_key(name)
        return [(start + end, box) for end, box in chosen]

    @cached_property
    def _all(self) -> list[tuple[bytes, Box]]:
        return self._take(np.ones(self._stops.shape[1], bool))

    def _take(self, is_chosen: Array) -> list[tuple[bytes, Box]]:
        """Returns the end of each chosen slice's key, and its box."""
        columns = np.flatnonzero(is_chosen)
        starts, stored = self._extents[..., columns]
        rows = (
            map(tuple, one.T.tolist()) for one in (starts, stored, self._stops[:, columns] - starts)
        )
        return [
            (_encode_extents(Box(start, stored)), Box(start, shape))
            for start, stored, shape in zip(*rows, strict=True)
        ]


def encode_slices(boxes: BoxArray) -> bytes:
    """The `slices` field of a sliced tensor's entry."""
    count, _, rank = boxes.shape
    out = np.empty(count * (3 + 24 * rank), np.uint8)
    return out[: lib.encode_slices(pointer(boxes, "int64_t"), count, rank, pointer(out))].tobytes()
