"""Screening a pickle's opcodes, so that the standard library's unpickler can safely run them.

Left to itself, that unpickler allocates by any length or memo index that a pickle states, hashes
any key, and sets attributes. So each opcode is one of:

    plain    It builds a value of bounded size, or calls what `find_class` gave. It is kept.
    sized    A string or a number, which is kept if the pickle holds all of its bytes.
    guarded  It would hash keys or set attributes. It becomes a persistent id: a tuple of its
             operands and then the opcode itself, which `persistent_load` checks and carries out.

Any other is refused: the extension registry bypasses `find_class`, out-of-band buffers are never
given, and only protocol 0, which cannot hold a tensor, has a memo in text.
"""

import io
import pickle
import re
from collections.abc import Callable
from functools import cache
from typing import IO

from tffs import errors

MAX_SIZE = 256 << 20
MAX_LINE_SIZE = 1000
"""Of a name, or of a number in text."""

_RUN = 64  # The most plain opcodes in one match.
_SHORT = 100  # A string of fewer bytes is matched as a plain opcode.
_MAX_HEAD_SIZE = 2 * MAX_LINE_SIZE + 3  # Of any opcode, without the content of a sized one.
_STEPS_AT_ONCE = 1000
_MAX_READ = 32 << 20


def _opcodes(names: str) -> bytes:
    return b"".join(getattr(pickle, name) for name in names.split())


def _guarded(code: bytes, gather: bytes, make_tuple: bytes) -> bytes:
    """`gather` puts a varying number of operands into one tuple."""
    return gather + pickle.SHORT_BINBYTES + b"\1" + code + make_tuple + pickle.BINPERSID


_LENGTH_WIDTHS = {
    **dict.fromkeys(_opcodes("SHORT_BINUNICODE SHORT_BINSTRING SHORT_BINBYTES LONG1"), 1),
    **dict.fromkeys(_opcodes("BINUNICODE BINSTRING BINBYTES LONG4"), 4),
    **dict.fromkeys(_opcodes("BINUNICODE8 BINBYTES8 BYTEARRAY8"), 8),
}
_REPLACEMENTS = {pickle.NEWOBJ: pickle.REDUCE} | {
    code: _guarded(code, gather, make_tuple)
    for code, gather, make_tuple in [
        (pickle.NEWOBJ_EX, pickle.TUPLE2, pickle.TUPLE3),
        (pickle.BUILD, b"", pickle.TUPLE3),
        (pickle.SETITEM, pickle.TUPLE2, pickle.TUPLE3),
        (pickle.SETITEMS, pickle.TUPLE, pickle.TUPLE3),
        (pickle.ADDITEMS, pickle.TUPLE, pickle.TUPLE3),
        (pickle.DICT, pickle.TUPLE, pickle.TUPLE2),
        (pickle.FROZENSET, pickle.TUPLE, pickle.TUPLE2),
        (pickle.EMPTY_SET, b"", pickle.TUPLE1),
    ]
}


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        cause = f"its pickle exceeds the limit of {MAX_SIZE >> 20} MiB, or is damaged"
        raise errors.ResourceExhaustedError(cause)


def screened(stream: IO[bytes], spend: Callable[[int], None]) -> bytes:
    """Returns the next pickle, rewritten as one frame, and leaves the stream at its end.

    `spend` is told of at least as many steps as the pickle has opcodes, before any of them runs.
    """
    start = stream.tell()
    size = stream.seek(0, io.SEEK_END) - start
    stream.seek(start)
    # A memo has no more entries than its pickle has bytes, nor than it may have opcodes.
    match = _plain_run(min((size >> 16).bit_length(), 7)).match
    data, kept, at, steps = bytearray(), bytearray(), 0, 0

    def read_to(end: int) -> None:
        while len(data) < min(end, size):
            if not (more := stream.read(min(max(len(data), 2 * _MAX_HEAD_SIZE), _MAX_READ))):
                break
            data.extend(more)

    while True:
        if at + _MAX_HEAD_SIZE > len(data) < size:
            read_to(at + _MAX_HEAD_SIZE)
        run, code = match(data, at).groups()  # type: ignore[union-attr]
        kept += run
        at += len(run)
        steps += len(run) + 1 if len(run) < _RUN else _RUN + 1
        if steps > _STEPS_AT_ONCE or code == pickle.STOP:
            check_size(at)
            spend(steps)
            steps = 0
        if replacement := _REPLACEMENTS.get(code):
            kept += replacement
            at += 1
        elif code == pickle.STOP:
            stream.seek(start + at + 1)
            return pickle.FRAME + (len(kept) + 1).to_bytes(8, "little") + kept + code
        elif run:  # The match ended at its limit, or at the end of what has been read.
            continue
        elif code == pickle.FRAME:  # Its length only helps buffering.
            at += 9
        elif code and (width := _LENGTH_WIDTHS.get(code[0])):
            end = at + 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
            if end > size:
                raise EOFError("its pickle is cut short")
            check_size(end)
            read_to(end)
            kept += pickle.BINBYTES8 if code == pickle.BYTEARRAY8 else code
            kept += data[at + 1 : end]
            at = end
        else:
            raise ValueError("its pickle breaks off, or has an unknown opcode")


@cache
def _plain_run(extra_memo_bits: int) -> re.Pattern[bytes]:
    """Matches a run of whole plain opcodes, and the byte after it. A memo index has 16 bits, and
    this many more."""

    def short(padding: bytes) -> bytes:
        sizes = (b"\\x%02x%s.{%d}" % (size, padding, size) for size in range(_SHORT))
        return b"(?:%s)" % b"|".join(sizes)

    line = b"[^\n]{0,%d}\n" % MAX_LINE_SIZE
    arguments = {
        "MARK POP POP_MARK DUP NONE NEWTRUE NEWFALSE MEMOIZE STACK_GLOBAL REDUCE OBJ BINPERSID "
        "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST APPEND APPENDS EMPTY_DICT": b"",
        "BININT1 BINGET BINPUT PROTO": b".",
        "LONG_BINPUT": b"..[\\0-\\x%02x]\\0" % ((1 << extra_memo_bits) - 1),
        "BININT2": b"..",
        "BININT LONG_BINGET": b"....",
        "BINUNICODE": short(b"\\0\\0\\0"),
        "SHORT_BINUNICODE": short(b""),
        "BINFLOAT": b".{8}",
        "INT LONG FLOAT STRING UNICODE": line,
        "GLOBAL INST": line * 2,
    }
    forms = (b"[%s]%s" % (re.escape(_opcodes(names)), rest) for names, rest in arguments.items())
    return re.compile(b"((?:%s){0,%d})(.?)" % (b"|".join(forms), _RUN), re.DOTALL)
