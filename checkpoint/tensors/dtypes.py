"""TensorFlow's data types, and the NumPy type that holds each."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from tffs import errors
from tffs.runtime.caching import cached_property

Array = npt.NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DType:
    """Equal to the `tf.DType` of the same number, and accepted wherever NumPy takes a dtype."""

    as_datatype_enum: int
    name: str
    size: int
    """Bytes an element; 0 if that varies or is unknown. Sub-byte types take a whole byte."""
    is_sliceable: bool = False
    """Whether TensorFlow can put a tensor of this type together from slices."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Quantized types are plain integers; strings and variants are objects."""
        if self is STRING or self is VARIANT:
            return np.dtype(object)
        if not self.size:
            raise errors.UnimplementedError(f"tffs cannot read values of dtype {self.name}")
        name = self.name.removeprefix("q")
        if hasattr(np, name):
            return np.dtype(name)
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)

    @property
    def as_numpy_dtype(self) -> type[Any]:
        """NumPy's scalar type, or `object` for strings and variants."""
        return object if self.dtype == object else self.dtype.type

    @property
    def enum_name(self) -> str:
        """The name in TensorFlow's `DataType` enum, such as `DT_FLOAT`."""
        older_names = {"float16": "half", "float32": "float", "float64": "double"}
        return "DT_" + older_names.get(self.name, self.name).upper()

    @property
    def is_readable(self) -> bool:
        """False for a type that tffs can only list."""
        return bool(self.size) or self is STRING or self is VARIANT

    @property
    def is_floating(self) -> bool:
        """True for the real floating-point types, bfloat16 and float8 among them."""
        return "float" in self.name

    @property
    def is_complex(self) -> bool:
        """True for complex64 and complex128."""
        return self.name.startswith("complex")

    @property
    def is_integer(self) -> bool:
        """True for the signed and unsigned integers that are not quantized."""
        return self.name.startswith(("int", "uint"))

    @property
    def is_quantized(self) -> bool:
        """True for TensorFlow's quantized types, such as qint8."""
        return self.name.startswith("q")

    def __eq__(self, other: object) -> bool:
        # Equal to its number, as a tf.DType is: that is how tf.as_dtype looks it up.
        if isinstance(number := getattr(other, "as_datatype_enum", other), int):
            return self.as_datatype_enum == number
        try:
            return other is not None and self is as_dtype(other)
        except errors.InvalidArgumentError:
            return False

    def __hash__(self) -> int:
        return self.as_datatype_enum

    def __repr__(self) -> str:
        return f"<dtype: {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_enum, (self.as_datatype_enum,)


ALL = (
    DType(1, "float32", 4, True),
    DType(2, "float64", 8, True),
    DType(3, "int32", 4, True),
    DType(4, "uint8", 1, True),
    DType(5, "int16", 2, True),
    DType(6, "int8", 1, True),
    STRING := DType(7, "string", 0),
    DType(8, "complex64", 8, True),
    DType(9, "int64", 8, True),
    DType(10, "bool", 1, True),
    DType(11, "qint8", 1, True),
    DType(12, "quint8", 1, True),
    DType(13, "qint32", 4, True),
    DType(14, "bfloat16", 2, True),
    DType(15, "qint16", 2),
    DType(16, "quint16", 2),
    DType(17, "uint16", 2),
    DType(18, "complex128", 16, True),
    DType(19, "float16", 2),
    DType(20, "resource", 0),
    VARIANT := DType(21, "variant", 0),
    DType(22, "uint32", 4),
    DType(23, "uint64", 8),
    DType(24, "float8_e5m2", 1),
    DType(25, "float8_e4m3fn", 1),
    DType(26, "float8_e4m3fnuz", 1),
    DType(27, "float8_e4m3b11fnuz", 1),
    DType(28, "float8_e5m2fnuz", 1),
    DType(29, "int4", 1, True),
    DType(30, "uint4", 1, True),
    DType(31, "int2", 1),
    DType(32, "uint2", 1),
    DType(33, "float4_e2m1fn", 1),
)

E8M0 = DType(-2, "float8_e8m0fnu", 1)
"""The scales of block formats. safetensors holds it, and TensorFlow has no number for it."""

_BY_ENUM = {dtype.as_datatype_enum: dtype for dtype in (*ALL, E8M0)}
_BY_NAME = {dtype.name: dtype for dtype in (*ALL, E8M0)}


def from_enum(number: int) -> DType:
    """An unknown number gives a type that can be listed but not read."""
    return _BY_ENUM.get(number) or DType(number, f"unknown_{number}", 0)


def as_dtype(spec: Any) -> DType:
    """The type for a name, a NumPy dtype, a `tf.DType` or a `DType`."""
    if hasattr(spec, "as_datatype_enum"):
        return from_enum(spec.as_datatype_enum)
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    try:
        dtype = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        raise errors.InvalidArgumentError(f"{spec!r} is not a dtype") from None
    return _from_numpy(dtype)


@lru_cache(maxsize=256)
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "OSUT":
        return STRING
    # TensorFlow's quantized arrays are records of one field, named after the type.
    is_quantized = dtype.names and len(dtype.names) == 1 and dtype.names[0].startswith("q")
    found = _BY_NAME.get(dtype.names[0] if dtype.names and is_quantized else dtype.name)
    if found is None or found.size != dtype.itemsize:
        raise errors.InvalidArgumentError(
            f"checkpoints cannot hold dtype {dtype}; convert it first"
        )
    return found


def check_cast(source: DType, target: DType) -> None:
    """Allows casts that at worst round. Wrapping integers and dropping parts are refused."""
    if source is target:
        return
    if source.size and target.size:
        if target.is_complex or (target.is_floating and not source.is_complex):
            return
        if np.can_cast(source.dtype, target.dtype, "safe"):
            return
    raise errors.InvalidArgumentError(
        f"casting {source.name} to {target.name} could change values beyond rounding"
    )
