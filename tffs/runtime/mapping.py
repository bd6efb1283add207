"""Mapping a file without keeping its descriptor, which Python's `mmap` does before 3.13."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator

from tffs import errors
from tffs._loops import ffi, lib

Viewer = Callable[[int, int], memoryview | None]

# A map that may be written would otherwise count in full against the system's commit limit.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_privately(descriptor: int, size: int) -> memoryview:
    """Returns a copy-on-write view, which stays mapped while anything refers to it."""
    if not size:
        raise errors.InvalidArgumentError("cannot map an empty file")
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc.mmap(None, size, protection, flags, descriptor, 0)
    if address == _MAP_FAILED:
        if ctypes.get_errno() == errno.ENODEV:
            raise errors.UnimplementedError("this filesystem cannot map files")
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if hasattr(mmap, "MADV_HUGEPAGE"):  # What is not cached yet then maps in fewer steps.
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    # ctypes keeps a type for each array length for ever, so the length is rounded up.
    memory = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # Read until the very end.
    return memoryview(memory).cast("B")[:size]


@contextlib.contextmanager
def leasing(descriptor: int, size: int) -> Iterator[Viewer]:
    """Gives a function that maps the bytes from a start to a stop, for prompt use in the block.

    Touching a page that was cut off, or that the disk cannot give, would kill the process. So the
    pages are fetched first, under a lease that holds writers back. Else the function returns None.
    """
    mapped = map_privately(descriptor, size)

    def view_of(start: int, stop: int) -> memoryview | None:
        view = mapped[start:stop]
        return view if lib.lease_pages(descriptor, ffi.from_buffer(view), len(view)) else None

    try:
        yield view_of
    finally:
        with contextlib.suppress(OSError, AttributeError):  # A forked child would keep the lease.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
