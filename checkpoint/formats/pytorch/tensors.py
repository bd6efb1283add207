"""Recognising tensors and NumPy's values among the inert calls that a pickle records."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from tffs.checkpoint.formats.flat import unreadable
from tffs.checkpoint.formats.nested import checked_shape
from tffs.checkpoint.formats.pytorch.unpickler import Instance
from tffs.checkpoint.formats.store import MAX_ARRAY_RANK
from tffs.checkpoint.tensors import boxes, dtypes
from tffs.checkpoint.tensors.dtypes import DType, Shape

_STORAGE_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "Bool": "bool"},
    **{"QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32", "Untyped": "uint8"},
    **{"QUInt4x2": "quint4x2", "QUInt2x4": "quint2x4"},
}
_READABLE = {
    f"torch.{dtype.name}": dtype
    for dtype in (*dtypes.ALL, dtypes.E8M0)
    if dtype.size and not re.fullmatch("u?int[24]", dtype.name)  # PyTorch leaves their bits open.
}
_MAX_WRAPPERS = 4  # As a subclass of a parameter of a tensor on an accelerator has.
_NUMPY_MODULE = re.compile(r"^numpy\._?core\.\w+\.")


class Storage(NamedTuple):
    """A run of bytes that tensors view, and that its record keeps under `key`."""

    record: Any
    """The `Record` that holds it."""
    key: str
    dtype: DType
    nbytes: int
    start: int = 0
    """In bytes. Before PyTorch 0.4, a storage could be a view of another."""


class Tensor(NamedTuple):
    storage: Storage
    dtype: DType
    shape: Shape
    offset: int
    strides: Shape
    """In bytes, as `offset` is."""
    span: int
    """The bytes from its first element to the end of its last."""
    is_dense: bool = True
    """Whether its elements follow one another, in C order."""
    is_conjugated: bool = False
    is_negated: bool = False
    """PyTorch saves these two as flags, beside the unchanged numbers."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size if self.dtype.size else self.span


def storage_of(record: Any, persistent_id: Any) -> Storage:
    """Takes `("storage", class, key, device, count)`, which before 1.6 ends in a view or None."""
    kind, storage_class, key, _device, count, *view = persistent_id
    if kind != "storage" or not isinstance(key, str):
        raise ValueError("a persistent id is not a storage's")
    dtype = _storage_dtype(storage_class.name)
    start = _size(view[0][1]) * dtype.size if view and view[0] else 0
    return Storage(record, key, dtype, _size(count) * (dtype.size or 1), start)


@lru_cache
def _storage_dtype(class_name: str) -> DType:
    name = _STORAGE_DTYPES.get(class_name.rpartition(".")[2].removesuffix("Storage"))
    if name is None:
        raise ValueError(f"it has a storage of the unknown kind {class_name!r}")
    return dtype_named(f"torch.{name}")


def dtype_named(name: str) -> DType:
    return _READABLE.get(name) or unreadable(name.removeprefix("torch."))


def sizes(numbers: Any) -> Shape:
    """Returns a checked shape, strides or offsets."""
    if len(numbers) > MAX_ARRAY_RANK:
        raise ValueError("a tensor has too many axes")
    for number in numbers:
        _size(number)
    return tuple(numbers)


def _size(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 2**63:
        raise ValueError("a tensor's shape or layout is malformed")
    return number


def recognise(value: Any) -> Any:
    """Returns the tensor, array or container that a value stands for, or else the value itself."""
    if isinstance(value, Storage):
        return _tensor(value, 0, [(value.nbytes - value.start) // (value.dtype.size or 1)], [1])
    found = value
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(found, Instance) or (args := found.args) is None:
            break
        name = found.name if found.name in _REBUILDERS else _NUMPY_MODULE.sub("numpy.", found.name)
        if name == "numpy._reconstruct":
            _, shape, dtype, is_fortran, data = found.state
            found = _array(data, dtype, shape, "F" if is_fortran else "C")
        elif name in _REBUILDERS:
            found = _REBUILDERS[name](*args)
        else:
            break
    return value if found is None or isinstance(found, Instance) else found


def _tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    flags: Any = None,
    dtype: DType | None = None,
) -> Tensor:
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    dtype, shape = dtype or storage.dtype, sizes(shape)
    strides, span, is_dense = _layout(shape, sizes(strides), dtype.size)
    offset = storage.start + _size(offset) * dtype.size
    if not dtype.size:
        offset, span = 0, storage.nbytes
    elif 0 in shape:
        offset = 0
    if offset + span > storage.nbytes:
        raise ValueError("a tensor lies outside its storage")
    if not flags:
        return Tensor(storage, dtype, shape, offset, strides, span, is_dense)
    is_conjugated, is_negated = bool(flags.get("conj")), bool(flags.get("neg"))
    if is_negated and dtype.name == "bool":
        raise ValueError("a tensor of booleans is negated")
    return Tensor(storage, dtype, shape, offset, strides, span, is_dense, is_conjugated, is_negated)


@lru_cache(maxsize=256)  # A model's layers tend to be alike.
def _layout(shape: Shape, steps: Shape, size: int) -> tuple[Shape, int, bool]:
    """Returns `strides`, `span` and `is_dense`, given the strides in elements and their size."""
    moves = [n > 1 and 0 not in shape for n in checked_shape(shape)]
    strides = tuple(step * size * moving for step, moving in zip(steps, moves, strict=True))
    span = 0 if 0 in shape else sum(map(mul, shape, strides)) - sum(strides) + size
    return strides, span, strides == tuple(map(mul, boxes.c_strides(shape, size), moves))


def _tensor_v2(*args: Any) -> Tensor:
    return _tensor(args[0], args[1], args[2], args[3], args[6] if len(args) > 6 else None)


def _tensor_v3(*args: Any) -> Tensor:
    flags = args[7] if len(args) > 7 else None
    return _tensor(args[0], args[1], args[2], args[3], flags, dtype_named(args[6].name))


def _quantized(*args: Any) -> dict[str, Any]:
    """A real value is `(quantized - quantized_zero_point) * quantized_scale`."""
    _scheme, *parameters = args[4]
    names = "quantized_scale", "quantized_zero_point", "axis"
    numbers = [np.array(p) if type(p) in (int, float) else p for p in parameters[:2]]
    return {"quantized": _tensor(*args[:4]), **dict(zip(names, numbers + parameters[2:]))}  # noqa: B905


def _sparse(layout: Any, parts: Any) -> dict[str, Any]:
    kind = layout.args[0]
    is_coo = kind == "torch.sparse_coo"
    indices = (
        ["sparse_indices"] if is_coo else ["sparse_compressed_indices", "sparse_plain_indices"]
    )
    return {"layout": kind, **dict(zip([*indices, "sparse_values", "size"], parts, strict=False))}


def _subclass(function: Any, _class: Any, args: Any, _state: Any) -> Any:
    """A subclass that only wraps other tensors is not recognised, so those are listed within it."""
    return Instance(function.budget, function.name, args) if type(args) is tuple else None


def _parameter(data: Any, *_: Any) -> Any:
    return data if isinstance(data, Instance) else None


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    """Returns None unless the array holds numbers."""
    code = dtype.args[0]
    if not re.fullmatch("b1|[iu][1248]|f[248]|c8|c16", code):
        return None
    stored = np.dtype(code).newbyteorder(dtype.state[1])
    data = data.encode(errors="surrogateescape") if isinstance(data, str) else data  # Python 2's.
    return np.frombuffer(data, stored).reshape(
        checked_shape(shape), order="F" if order == "F" else "C"
    )


def _scalar(dtype: Any, data: Any) -> Any:
    array = _array(data, dtype, (), "C")
    return None if array is None else array[()]


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_numpy": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "numpy._frombuffer": lambda *args: _array(*args) if len(args) == 4 else None,
    "numpy.scalar": _scalar,
}
