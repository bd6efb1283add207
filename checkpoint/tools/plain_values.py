"""Python's numbers and strings, which trees and PyTorch's files hold beside their arrays."""

import json
from collections.abc import Iterator
from typing import Any

from tffs.checkpoint.objects.names import Patterns, as_list, compile_pattern
from tffs.checkpoint.reading.reader import CheckpointReader

_FORMATS = {"torch", "dcp"}  # Their metadata is the state itself. Any other's is about the save.


def differences(
    readers: tuple[CheckpointReader, CheckpointReader],
    rtol: float,
    atol: float,
    select: Patterns,
    exclude: Patterns,
) -> Iterator[tuple[str, tuple[str | None, str | None]]]:
    """Yields each differing value's path, with its JSON on each side, or None if absent."""
    if not {reader.format for reader in readers} <= _FORMATS:
        return

    def is_close(a: Any, b: Any) -> bool:
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(is_close, a, b))
        return bool(a == b) or (type(a) is type(b) is float and abs(a - b) <= atol + rtol * abs(b))

    a, b = (dict(_leaves(reader.metadata, "")) for reader in readers)
    for path in a.keys() | b.keys():
        if path in a and path in b and is_close(a[path], b[path]):
            continue
        if (not select or _matches(select, path)) and not _matches(exclude, path):
            one, other = (json.dumps(side[path]) if path in side else None for side in (a, b))
            yield path, (one, other)


def matching(reader: CheckpointReader, patterns: Patterns) -> list[str]:
    """Returns the paths of the values that match."""
    leaves = _leaves(reader.metadata, "") if reader.format in _FORMATS else ()
    return [path for path, _ in leaves if _matches(patterns, path)]


def _matches(patterns: Patterns, path: str) -> bool:
    return any(one == path or compile_pattern(one).search(path) for one in as_list(patterns))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields values by path. A list of numbers or strings is one value."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield path, value
        return
    for key, child in value.items():
        yield from _leaves(child, f"{path}/{key}" if path else str(key))
