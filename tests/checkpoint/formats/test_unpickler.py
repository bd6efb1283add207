"""The screened unpickler, against the standard one, and on opcodes that no pickler writes."""

import io
import pickle
import pickletools
import struct

import pytest

from tffs import errors
from tffs.checkpoint.formats.pytorch import opcodes, unpickler

DEEP = b")" + b"\x85" * 200_000  # Hashing this tuple would overflow the C stack.


def loads(content, steps=unpickler.MAX_STEPS):
    stream = io.BytesIO(content + b"after")
    value = unpickler.loads(stream, unpickler.Budget(steps), lambda key: key)
    assert stream.read() == b"after"
    return value


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_plain_values_are_as_pickle_loads_them(protocol):
    texts = ["u." * (size // 2) + "s" * (size % 2) for size in (*range(260), 70_000)]
    value = {
        "texts": texts + texts,
        "bytes": [text.encode() for text in texts] + [bytearray(b"ab")],
        "numbers": [sign << bits for sign in (1, -1) for bits in range(0, 2100, 7)] + [1.5, 2j],
        "sets": [set(), {1, "a", (2, 3)}, frozenset({None, True})],
        "memo": [[n] for n in range(70_000)],
        (1, "key"): {n: {} for n in range(2500)},
    }
    assert loads(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("opcode", pickletools.opcodes, ids=lambda opcode: opcode.name)
def test_the_screen_ends_each_argument_where_pickle_does(opcode):
    """Otherwise an opcode could hide from it within an argument."""
    code, size = opcode.code.encode("latin1"), opcode.arg.n if opcode.arg else 0
    argument = {
        pickletools.UP_TO_NEWLINE: b"'.'\n" * (2 if opcode.name in ("GLOBAL", "INST") else 1),
        pickletools.TAKEN_FROM_ARGUMENT1: b"\2..",
        pickletools.TAKEN_FROM_ARGUMENT4: b"\2\0\0\0..",
        pickletools.TAKEN_FROM_ARGUMENT4U: b"\2\0\0\0..",
        pickletools.TAKEN_FROM_ARGUMENT8U: b"\2" + bytes(7) + b"..",
    }.get(size, b"..\0\0...."[:size])
    stream = io.BytesIO(code + argument + b"..")
    if opcode.name.endswith("BUFFER") or opcode.name in "PUT GET PERSID EXT1 EXT2 EXT4".split():  # noqa: SIM905
        with pytest.raises(ValueError, match="unknown opcode"):
            opcodes.screened(stream, lambda steps: None)
    else:
        opcodes.screened(stream, lambda steps: None)
        assert len(stream.read()) == (2 if opcode.name == "STOP" else 1)


@pytest.mark.parametrize(
    "content",
    [
        b"}" + DEEP + b"Ns",
        b"}(" + DEEP + b"Nu",
        b"(" + DEEP + b"Nd",
        b"\x8f(" + DEEP + b"\x90",
        b"(" + DEEP + b"\x91",
        b"cbuiltins\nset\n" + DEEP + b"\x85\x85R",
        b"ccollections\nOrderedDict\n" + DEEP + b"N\x86\x85\x85R",
        b"}" + DEEP + b"N\x86C\1u\x87Q",
    ],
    ids=["item", "items", "dict", "set", "frozenset", "set()", "OrderedDict()", "spelled out"],
)
def test_no_way_to_hash_a_key_goes_unchecked(content):
    with pytest.raises(errors.ResourceExhaustedError, match="64 items"):
        loads(content + b".")


def test_no_attribute_is_set():
    state = b"N}\x8c\4name\x8c\5others\x86"  # `(None, {"name": "other"})` would set a slot.
    assert loads(b"cos\nsystem\n" + state + b"b.").name == "os.system"


def test_the_memo_stays_in_proportion_to_the_pickle():
    with pytest.raises(ValueError, match="unknown opcode"):
        loads(b"Nr" + struct.pack("<I", 1 << 16) + b".")


def test_every_opcode_is_a_step():
    with pytest.raises(errors.ResourceExhaustedError, match="1,000 steps"):
        loads(b"N" * 1001 + b".", steps=1000)
