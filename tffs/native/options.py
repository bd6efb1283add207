"""The options of `tffs.configure`, as a C plugin takes them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tffs import errors
from tffs.native._host import ffi, lib


@contextlib.contextmanager
def encode_options(options: Mapping[str, Any]) -> Iterator[Any]:
    """An array of `TF_Filesystem_Option`, valid inside the `with`."""
    memory = []

    def new(c_type: str, content: Any) -> Any:
        memory.append(ffi.new(c_type, content))
        return memory[-1]

    def encode(name: str, value: Any) -> dict[str, Any]:
        items = list(value) if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, int) for item in items):
            tag, values = lib.TF_Filesystem_Option_Type_Int, [{"int_val": n} for n in items]
        elif all(isinstance(item, int | float) for item in items):
            tag, values = lib.TF_Filesystem_Option_Type_Real, [{"real_val": x} for x in items]
        elif all(isinstance(item, str | bytes | os.PathLike) for item in items):
            tag = lib.TF_Filesystem_Option_Type_Buffer
            values = [{"buffer_val": (new("char[]", b), len(b))} for b in map(os.fsencode, items)]
        else:
            raise errors.InvalidArgumentError(
                f"a C plugin's option {name} must be a number, a string, or a list of one kind"
            )
        array = new("TF_Filesystem_Option_Value_Union[]", values)
        return {
            "name": new("char[]", name.encode()),
            "description": new("char[]", b""),
            "value": new("TF_Filesystem_Option_Value *", (tag, len(values), array)),
        }

    yield new("TF_Filesystem_Option[]", [encode(name, value) for name, value in options.items()])
