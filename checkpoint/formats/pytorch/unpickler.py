"""Unpickling that imports nothing, and calls nothing that a pickle names.

The few names in `_BUILDERS` give built-in containers. Any other name is an inert `Instance`, and
calling it gives another, which records its arguments and its state.

The standard library's unpickler runs the pickle, once `opcodes` has screened it.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any

from tffs import errors
from tffs.checkpoint.formats.pytorch import opcodes

MAX_STEPS = 8_000_000
"""Bounds time and memory. A step is an opcode, or an item that is copied; a tensor takes 70."""
BYTES_PER_STEP = 32
MALFORMED = (
    *(pickle.UnpicklingError, EOFError, ArithmeticError),
    *(ValueError, TypeError, LookupError, AttributeError),
)
"""What parsing a damaged pickle raises, and using what it gave."""

_MAX_KEY_ITEMS = 64
_MAX_KEY_LENGTH = 10_000
_STEPS_PER_OBJECT = 4  # A set or an `Instance` is several times the size of a list.


class Budget:
    """The steps that are left for the pickles of one file."""

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self._limit = self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            cause = f"its pickle takes more than the limit of {self._limit:,} steps to read"
            raise errors.ResourceExhaustedError(cause)

    def spend_on(self, value: object) -> None:
        """Pays for one copy of a container or a string."""
        if isinstance(value, (str, bytes)):
            self.spend(len(value) // BYTES_PER_STEP)
        elif isinstance(value, (tuple, list, dict, set, frozenset)):
            self.spend(len(value))


class Instance:
    """The result of a call; or if `args` is None, a class, a function or a constant.

    No other value that a pickle can make is callable.
    """

    __slots__ = ("args", "budget", "entries", "items", "name", "state")

    def __init__(self, budget: Budget, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.budget = budget
        self.name = name
        self.args = args
        self.state: Any = None
        # Few have these two, and empty ones for each tensor would keep the garbage collector busy.
        self.entries: dict[Any, Any] | None = None
        self.items: list[Any] | None = None

    def __call__(self, *args: Any) -> Any:
        name, budget = self.name, self.budget
        budget.spend(_STEPS_PER_OBJECT + len(args))
        if name == "copyreg._reconstructor":  # Protocol 1 makes each object through this.
            name, args = args[0].name, () if args[2] is None else args[2:]
        if name not in _BUILDERS:
            return Instance(budget, name, args)
        for arg in args:
            budget.spend_on(arg)
        return _BUILDERS[name](*args)

    def extend(self, items: Iterable[Any]) -> None:
        self.items = self.items or []
        self.items += items


def loads(stream: IO[bytes], budget: Budget, load_storage: Callable[[Any], Any]) -> Any:
    """Reads one pickle, and leaves the stream at its end. `load_storage` takes a persistent id."""
    return _Unpickler(opcodes.screened(stream, budget.spend), budget, load_storage).load()


def _checked_keys(keys: Iterable[Any]) -> list[Any]:
    """Refuses keys that are slow to hash, or that can be made to collide."""
    keys = list(keys)
    for key in keys:
        if type(key) is str and len(key) <= _MAX_KEY_LENGTH:
            continue
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                parts += part
            if (
                len(parts) > _MAX_KEY_ITEMS
                or (isinstance(part, str | bytes) and len(part) > _MAX_KEY_LENGTH)
                or (type(part) is int and part.bit_length() > 64)
            ):
                raise errors.ResourceExhaustedError(
                    f"a key in its pickle exceeds the limit of {_MAX_KEY_ITEMS} items, "
                    f"{_MAX_KEY_LENGTH:,} characters or 64 bits"
                )
    return keys


def _dict(pairs: Any = ()) -> dict[Any, Any]:
    if not pairs:
        return {}
    pairs = list(pairs.items() if isinstance(pairs, dict) else pairs)
    return dict(zip(_checked_keys(key for key, _ in pairs), (v for _, v in pairs), strict=True))


def _bytes(text: Any = b"", encoding: Any = "latin1") -> bytes:
    """Protocol 2 spells bytes as Latin-1 text."""
    if encoding not in ("latin1", "latin-1") or not isinstance(text, str | bytes):
        raise ValueError("its pickle has malformed bytes")
    return text.encode("latin1") if isinstance(text, str) else text


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda *_factory: {},
    "builtins.set": lambda items=(): set(_checked_keys(items)),
    "builtins.frozenset": lambda items=(): frozenset(_checked_keys(items)),
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
    "torch.Size": tuple,
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _Unpickler(pickle.Unpickler):
    def __init__(self, screened: bytes, budget: Budget, load_storage: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(screened), encoding="utf-8", errors="surrogateescape")
        self._budget = budget
        self._load_storage = load_storage

    def find_class(self, module: str, name: str) -> Instance:
        self._budget.spend(_STEPS_PER_OBJECT)
        if len(module) + len(name) > opcodes.MAX_LINE_SIZE:
            raise ValueError("a name in its pickle is too long")
        return Instance(self._budget, f"{_PYTHON_2_MODULES.get(module, module)}.{name}")

    def persistent_load(self, operands: Any) -> Any:
        """Gives a storage, or carries out a guarded opcode. A pickle may spell out the latter."""
        if type(code := operands[-1]) is not bytes:
            return self._load_storage(operands)
        target: Any
        if code == pickle.BUILD:
            target, state, _ = operands
            if type(target) is Instance:  # A container's, such as `_metadata`, is dropped.
                target.state = state
            return target
        if code == pickle.EMPTY_SET:
            self._budget.spend(_STEPS_PER_OBJECT)
            return set()
        if type(items := operands[-2]) is not tuple:
            raise ValueError("a persistent id is malformed")
        self._budget.spend(len(items))
        if code == pickle.FROZENSET:
            return frozenset(_checked_keys(items))
        target = {} if code == pickle.DICT else operands[0]
        if code == pickle.NEWOBJ_EX:
            args, keywords = items
            if type(args) is not tuple:
                raise ValueError("a call in its pickle is malformed")
            return target(*args, keywords)
        if code == pickle.ADDITEMS:
            (target.update if type(target) is set else target.extend)(_checked_keys(items))
            return target
        entries = target
        if type(target) is Instance:
            entries = target.entries = target.entries or {}
        if type(entries) is not dict:
            raise ValueError("its pickle sets an item of what is not a mapping")
        entries.update(zip(_checked_keys(items[::2]), items[1::2], strict=True))
        return target
