"""The 32-bit checksums that formats use, and the mask that TensorFlow applies to its own."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from fastcrc import crc32

from tffs.checkpoint.tensors.dtypes import Array
from tffs.ops import Bytes
from tffs.runtime import gil

crc: Callable[..., int] = crc32.iscsi
"""CRC-32C: `crc(data, previous=0)`. It takes any contiguous buffer."""

_Checksums = TypeVar("_Checksums", int, Array)
_MASK_DELTA = 0xA282EAD8
_LARGEST_WITH_GIL = (16 << 10) - 256  # fastcrc releases the GIL from 16 KiB on.
_BRIEF_SIZE = 256 << 10
_ONE = 1 << 31  # Polynomials are bit-reversed: the top bit is x^0.


class Algorithm(NamedTuple):
    update: Callable[..., int]
    """`update(data, previous=0)`. It releases the GIL for a large buffer."""
    polynomial: int

    def keeping_gil(self, data: Bytes, previous: int = 0) -> int:
        """As `update`, for work that is short beside the wait to get the GIL back."""
        if len(data) <= _LARGEST_WITH_GIL:
            return self.update(data, previous)
        update, view = self.update, memoryview(data)
        for start in range(0, len(view), _LARGEST_WITH_GIL):
            previous = update(view[start : start + _LARGEST_WITH_GIL], previous)
        return previous

    def of(self, data: Bytes, previous: int = 0) -> int:
        """Returns a checksum. It releases the GIL only if that is likely to pay."""
        is_brief = len(data) < _BRIEF_SIZE or gil.is_contended()
        return self.keeping_gil(data, previous) if is_brief else self.update(data, previous)

    def of_each(self, buffers: Iterable[Bytes], previous: Iterable[int], longest: int) -> list[int]:
        checksum = self.update if longest <= _LARGEST_WITH_GIL else self.of
        return list(map(checksum, buffers, previous))

    def accumulate(self, initial: int, parts: Iterable[tuple[int, int]]) -> list[int]:
        """Returns `initial`, then the running checksum after each (checksum, size) part."""
        running = [initial]
        for checksum, size in parts:
            if running[-1]:
                checksum ^= _multiply(_shift(size, self.polynomial), running[-1], self.polynomial)
            running.append(checksum)
        return running


CRC32C = Algorithm(crc, 0x82F63B78)
ZIP_CRC32 = Algorithm(crc32.iso_hdlc, 0xEDB88320)


def mask(value: _Checksums) -> _Checksums:
    rotated: Any = value >> 15 | value << 17
    return (rotated + _MASK_DELTA) & 0xFFFFFFFF  # type: ignore[no-any-return]


def unmask(value: _Checksums) -> _Checksums:
    rotated: Any = (value - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF  # type: ignore[no-any-return]


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(size: int, polynomial: int) -> int:
    """Returns x^(8 * size): appending `size` bytes multiplies a checksum by it."""
    if size < 2:
        return _ONE >> 8 * size
    part = size & (size - 1) or size // 2  # Mostly powers of two, which all sizes share.
    return _multiply(_shift(part, polynomial), _shift(size - part, polynomial), polynomial)
