"""Builds `tffs._loops` from loops.c, objects.c, page_cache.c and exit_status.c."""

from pathlib import Path

from cffi import FFI

ffibuilder = FFI()
ffibuilder.cdef(Path("csrc/loops.h").read_text())
ffibuilder.set_source(
    "tffs._loops",
    '#include <stdint.h>\n#include "loops.h"',
    sources=["csrc/loops.c", "csrc/objects.c", "csrc/page_cache.c", "csrc/exit_status.c"],
    include_dirs=["csrc"],
    depends=["csrc/loops.h"],
)
