"""JAX's arrays, random keys and pytrees."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from tffs import errors
from tffs.checkpoint.tensors import boxes, dtypes, targets
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.frameworks.adapter import (
    JAX_ARRAY,
    JAX_WEAK_ARRAY,
    Adapter,
    Holder,
    Saved,
)
from tffs.checkpoint.tensors.targets import Part, Target

_KEY_TYPE = "jax.key:"


class _Jax(Adapter):
    tensor_types = (jax.Array, jax.ShapeDtypeStruct)

    def holder(self, value: Any) -> Holder | None:
        if hasattr(jax, "Ref") and isinstance(value, jax.Ref):
            return Holder(
                value[...], partial(value.__setitem__, ...), jax.new_ref, is_variable=True
            )
        if not _is_node(value):
            return None
        is_root = iter([False])  # Only the first node that is asked about is opened.
        children, structure = jax.tree_util.tree_flatten_with_path(
            value, is_leaf=lambda _: next(is_root, True)
        )
        state = {_key_of(path[0]): child for path, child in children}
        keys = list(state)
        return Holder(state, rebuild=lambda new: structure.unflatten([new[key] for key in keys]))

    def describe(self, value: Any) -> tuple[str, Any] | None:
        if not isinstance(value, jax.Array):
            return None
        if _is_key(value):
            return f"{_KEY_TYPE}{jax.random.key_impl(value)}", jax.random.key_data(value)
        return JAX_WEAK_ARRAY if value.weak_type else JAX_ARRAY, value

    def revive(self, python_type: str, stored: Any) -> Any:
        if not python_type.startswith(_KEY_TYPE):
            return _weakened(stored) if python_type == JAX_WEAK_ARRAY else stored
        return jax.random.wrap_key_data(stored, impl=python_type.removeprefix(_KEY_TYPE))

    def typed(self, tensor: Any, target: Target, saved: Saved) -> Target:
        if _is_key(tensor):
            wanted, found = str(_key_impl(tensor)), saved.python_type.removeprefix(_KEY_TYPE)
            if saved.python_type.startswith(_KEY_TYPE) and wanted != found:
                raise errors.InvalidArgumentError(
                    f"it is a key with impl={wanted!r}, but one with impl={found!r} was saved"
                )
            return target
        # Training often makes a weak array strong, so the template counts only without a record.
        if saved.python_type in (JAX_ARRAY, JAX_WEAK_ARRAY):
            is_weak = saved.python_type == JAX_WEAK_ARRAY and saved.dtype is target.dtype
        else:
            is_weak = tensor.weak_type and not target.shape
        return target._replace(result=lambda: _weakened(target.result())) if is_weak else target

    def to_numpy(self, tensor: Any) -> Any:
        if _is_key(tensor):
            tensor = jax.random.key_data(tensor)
        if not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            raise errors.InvalidArgumentError(
                "parts of it are on other hosts; save it from every process with "
                "CheckpointManager(..., distributed=True)"
            )
        if tensor.is_fully_replicated:
            tensor = tensor.addressable_data(0)
        # An array keeps any host copy that is made of it, so the copy is made of a temporary one.
        return np.asarray(tensor if _is_one_host_buffer(tensor) else tensor.copy())

    def device_chunks(self, tensor: Any) -> Iterator[Array] | None:
        is_abstract = isinstance(tensor, jax.ShapeDtypeStruct | jax.core.Tracer)
        if is_abstract or _is_key(tensor) or tensor.is_deleted() or _is_one_host_buffer(tensor):
            return None
        return map(self.to_numpy, [tensor])

    def from_numpy(self, array: Array) -> Any:
        is_exact = not array.dtype.hasobject and (
            jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        )
        return jax.device_put(array) if is_exact else array

    def target(self, tensor: Any, in_place: bool) -> Target:
        sharding, finish = _placement(tensor), _finisher(tensor)
        stored = jax.eval_shape(jax.random.key_data, tensor) if _is_key(tensor) else tensor
        dtype, shape = dtypes.as_dtype(stored.dtype), tuple(stored.shape)
        devices: dict[Box, list[Any]] = defaultdict(list)
        if sharding is None:
            devices[boxes.whole(shape)].append(None)
        else:
            for device, index in sharding.addressable_devices_indices_map(shape).items():
                devices[_box_of(index, shape)].append(device)
        shards = _Shards(dtype, shape, sharding)
        parts = [shards.part(box, holders) for box, holders in devices.items()]
        return Target(dtype, shape, parts, lambda: finish(shards.join()))


class _Shards:
    """Collects one array's shards. Each box is read once, however many devices hold it."""

    def __init__(self, dtype: DType, shape: Shape, sharding: Any) -> None:
        self._dtype, self._shape, self._sharding = dtype, shape, sharding
        self._on_host: dict[Box, Array] = {}
        self._on_devices: list[Any] = []

    def part(self, box: Box, devices: list[Any]) -> Part:
        allocate = partial(targets.aligned_empty, box.shape, self._dtype)
        if _default_is_host():  # A CPU device adopts the buffer, so keeping it is no second copy.
            return Part(box, lambda: self._on_host.setdefault(box, allocate()))
        return Part(box, allocate, partial(self._upload, devices))

    def join(self) -> Any:
        """Returns the array, once every part is filled."""
        shape, sharding = self._shape, self._sharding
        on_host, on_devices = self._on_host, self._on_devices
        self._on_host, self._on_devices = {}, []
        if sharding is None:
            return on_devices[0] if on_devices else jax.device_put(*on_host.values())
        if on_devices:
            return jax.make_array_from_single_device_arrays(shape, sharding, on_devices)
        return jax.make_array_from_callback(shape, sharding, lambda at: on_host[_box_of(at, shape)])

    def _upload(self, devices: list[Any], values: Array) -> None:
        kind = getattr(self._sharding, "memory_kind", None)
        for device in devices:
            place = device and jax.sharding.SingleDeviceSharding(device, memory_kind=kind)
            self._on_devices.append(jax.device_put(values, place).block_until_ready())


def _weakened(array: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )


def _is_node(value: Any) -> bool:
    if hasattr(jax.tree_util, "is_tree_node"):  # With it came a warning for iterable leaves.
        return bool(jax.tree_util.is_tree_node(type(value)))
    return not jax.tree_util.all_leaves([value])


def _default_is_host() -> bool:
    return bool(jax.default_backend() == "cpu")


def _is_key(tensor: Any) -> bool:
    dtype = tensor.dtype  # Most are NumPy's, which is much quicker to ask.
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _is_one_host_buffer(tensor: Any) -> bool:
    return [device.platform for device in tensor.sharding.device_set] == ["cpu"]


def _key_of(entry: Any) -> Any:
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return str(entry)


def _box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _placement(template: Any) -> Any:
    """Returns the template's sharding, or None if JAX is free to move it."""
    sharding = template.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else jax.sharding.NamedSharding(mesh, sharding.spec)
    is_on_one = sharding is None or len(sharding.device_set) == 1
    return None if is_on_one and not getattr(template, "committed", sharding) else sharding


def _finisher(template: Any) -> Callable[[Any], Any]:
    """Returns what makes a key like the template of its data, or leaves an array as it is."""
    if not _is_key(template):
        return lambda array: array
    return partial(jax.random.wrap_key_data, impl=_key_impl(template))


def _key_impl(template: Any) -> Any:
    kinds = []  # Only a traced key tells its implementation if the template is abstract.
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), template)
    return kinds[0]


ADAPTER = _Jax()
