"""PyTorch's tensors, optimizers and small values."""

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tffs import errors
from tffs.checkpoint.tensors import boxes, dtypes, sharding, targets
from tffs.checkpoint.tensors.boxes import Box
from tffs.checkpoint.tensors.dtypes import Array, DType, Shape
from tffs.checkpoint.tensors.frameworks.adapter import Adapter, Holder, Saved, Situation
from tffs.checkpoint.tensors.targets import Part, Target

_TRANSFER_SIZE = 32 << 20
# Looked up in a table, because an attribute of `torch` that a file names could import a module.
_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
# PyTorch cannot exchange the types that NumPy lacks, but it can exchange their bits.
_AS_BITS = {torch.bfloat16: torch.int16} | {
    dtype: torch.int8 for name, dtype in _DTYPES.items() if name.startswith("float8_")
}
_PACKED = ("int2", "uint2", "int4", "uint4")  # PyTorch names these, but has no tensors of them.
_STATE_OF_OTHER_SHAPES = ("Adafactor", "LBFGS")
_ADDED_TO_GROUPS = ("_lr", "_momentum", "param_names")


class _Torch(Adapter):
    tensor_types = (torch.Tensor,)
    ties_weights = True

    def holder(self, value: Any) -> Holder | None:
        if not isinstance(value, torch.optim.Optimizer):
            return None
        state = value.state_dict()
        expect = partial(_expected_state, value, state)
        return Holder(state, partial(_load_optimizer, value), expect=expect, framework="torch")

    def describe(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, torch.Tensor):
            return "torch.Tensor", value
        if isinstance(value, torch.Size):
            return "torch.Size", np.array(value, np.int64)
        if isinstance(value, torch.dtype | torch.device):
            return f"torch.{type(value).__name__}", str(value).removeprefix("torch.")
        return None

    def revive(self, python_type: str, stored: Any) -> Any:
        if python_type == "torch.Size":
            return torch.Size(stored.tolist())
        if python_type == "torch.device":
            return torch.device(stored)
        return _DTYPES.get(stored, stored) if python_type == "torch.dtype" else stored

    def identity(self, tensor: Any) -> Hashable | None:
        if sharding.is_dtensor(tensor):  # Not by address, which all empty shards share.
            local = tensor._local_tensor
            place = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
            return place, tensor.shape, tensor.dtype, tensor.placements, tensor.device_mesh
        if not _is_dense(tensor):
            return id(tensor)
        layout = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, layout

    def to_numpy(self, tensor: Any) -> Any:
        if sharding.is_dtensor(tensor):
            raise errors.InvalidArgumentError(
                "it is a DTensor; save it from every rank with "
                "CheckpointManager(..., distributed=True), or pass its full_tensor()"
            )
        return _view(tensor, may_copy=True)

    def device_chunks(self, tensor: Any) -> Iterator[Array] | None:
        is_copied = _is_dense(tensor) and not _is_on_host(tensor) and not tensor.is_meta
        return _download(tensor.detach()) if is_copied else None

    def writable_view(self, tensor: Any) -> Array | None:
        if not tensor.is_cpu:
            return None
        array = _view(tensor.detach())
        if not tensor.is_inference():  # Lets autograd notice that a value it kept has changed.
            torch.autograd.graph.increment_version(tensor)
        return array

    def from_numpy(self, array: Array) -> Any:
        return _wrap(array) if _torch_dtype(array.dtype) else array

    def target(self, tensor: Any, in_place: bool) -> Target:
        if not (_is_dense(tensor) or sharding.is_dtensor(tensor)):
            raise errors.InvalidArgumentError(f"tffs cannot fill this {type(tensor).__name__}")
        dtype, shape = _dtype_of(tensor), tuple(tensor.shape)
        if in_place and tensor.is_meta:
            raise errors.InvalidArgumentError("it is on the meta device; call to_empty() first")
        if sharding.is_dtensor(tensor):
            return self._sharded_target(tensor, in_place)
        if in_place and not targets.is_broadcast(shape, tensor.stride()):
            parts = self._parts(tensor, boxes.whole(shape))
            return Target(dtype, shape, parts, lambda: tensor, self.identity(tensor))
        if tensor.is_meta or _is_on_host(tensor):
            return targets.on_host(dtype, shape, lambda array: _as_class_of(tensor, _wrap(array)))
        new = torch.empty_like(tensor, requires_grad=False)
        parts = self._parts(new, boxes.whole(shape))
        return Target(dtype, shape, parts, lambda: _as_class_of(tensor, new))

    def _sharded_target(self, template: Any, in_place: bool) -> Target:
        tensor = template
        if not in_place:
            device = template.device_mesh.device_type
            tensor = torch.empty_like(template, device=device, requires_grad=False)
        held, term = sharding.local_boxes(tensor), sharding.neutral_term(tensor)

        def result() -> Any:
            for _, local in held if term is not None else ():
                local.fill_(term)
            return tensor if in_place else _as_class_of(template, tensor)

        parts = [part for box, local in held if term is None for part in self._parts(local, box)]
        memory = self.identity(tensor) if in_place else None
        return Target(_dtype_of(tensor), tuple(tensor.shape), parts, result, memory)

    def _parts(self, tensor: Any, box: Box) -> list[Part]:
        """Returns the parts that fill a dense tensor with `box` of the stored one."""
        if _is_on_host(tensor) and not (tensor.is_conj() or tensor.is_neg()):
            return [Part(box, lambda: np.asarray(self.writable_view(tensor)))]

        def part(inside: Box) -> Part:
            start = tuple(map(int.__add__, box.start, inside.start))
            return Part(
                Box(start, inside.shape),
                lambda: _view(_transfer_buffer(tensor, inside.shape)),
                lambda values: tensor.detach()[inside.slices].copy_(_wrap(values)),
            )

        return list(map(part, _transfers(tensor)))


def _is_dense(tensor: Any) -> bool:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False  # A wrapper, which may not even answer the questions below.
    is_ordinary = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_ordinary and not torch.nn.parameter.is_lazy(tensor)


def _is_on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _dtype_of(tensor: Any) -> DType:
    return _from_torch_dtype(tensor.dtype)


@cache
def _from_torch_dtype(dtype: Any) -> DType:
    return dtypes.as_dtype(str(dtype).removeprefix("torch."))


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    """Returns None if PyTorch has no such tensors."""
    return None if dtype.name in _PACKED else _DTYPES.get(dtype.name)


def _view(tensor: Any, may_copy: bool = False) -> Array:
    """Returns the tensor's memory. `may_copy` also takes one that is on a device, or conjugated."""
    if tensor.dtype not in _AS_BITS:
        return np.asarray(tensor.numpy(force=may_copy))
    tensor = tensor.detach().resolve_neg() if may_copy else tensor
    bits = tensor.view(_AS_BITS[tensor.dtype]).numpy(force=may_copy)
    return np.asarray(bits).view(_dtype_of(tensor).dtype)


def _wrap(array: Array) -> Any:
    dtype = _torch_dtype(array.dtype)
    if dtype not in _AS_BITS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _as_class_of(template: Any, tensor: Any) -> Any:
    if isinstance(template, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, template.requires_grad)
    return tensor


def _transfers(tensor: Any) -> list[Box]:
    return boxes.split(boxes.whole(tuple(tensor.shape)), tensor.element_size(), _TRANSFER_SIZE)


def _transfer_buffer(tensor: Any, shape: Shape) -> Any:
    """PyTorch's allocator keeps pinned memory that is freed, so the same few blocks are reused."""
    is_pinned = tensor.device.type in ("cuda", "xpu")
    return torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)


def _download(tensor: Any) -> Iterator[Array]:
    for box in _transfers(tensor):
        yield _view(_transfer_buffer(tensor, box.shape).copy_(tensor[box.slices]))


def _expected_state(optimizer: Any, state: dict[str, Any], situation: Situation) -> Any:
    """Returns a template with a tensor, beside its parameter, for each that was saved for one.

    An optimizer makes its state at its first step, so a fresh one has none to fill.
    """
    saved = situation.saved.members
    if not {"state", "param_groups"} <= saved.keys() & state.keys():
        return state
    _check_groups(optimizer.param_groups, saved["param_groups"], situation)
    kind = type(optimizer)
    has_same_shapes = kind.__module__.startswith("torch.optim.") and (
        kind.__name__ not in _STATE_OF_OTHER_SHAPES
    )

    def expected(number: int, name: str, value: Saved) -> Any:
        parameter, present = parameters[number], state["state"].get(number, {}).get(name)
        if value.dtype is None or not value.shape or value.python_type not in ("", "torch.Tensor"):
            return None
        if value.shape != parameter.shape and not has_same_shapes:
            return None
        if isinstance(present, torch.Tensor):
            return present
        return torch.empty_like(parameter, dtype=_DTYPES.get(value.dtype.name))

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_parameter: dict[int | str, Any] = {}
    for key, values in saved["state"].members.items():
        if not key.isdecimal():
            by_parameter[key] = None
        elif (number := int(key)) < len(parameters):
            members = {name: expected(number, name, one) for name, one in values.members.items()}
            by_parameter[number] = members or None
    return {**state, "state": by_parameter, "param_groups": None}


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """PyTorch pairs state with parameters by position, even where it knows their names."""
    ours, theirs = (
        [name for group in groups for name in group.get("param_names", ())]
        for groups in (optimizer.param_groups, state.get("param_groups") or ())
    )
    if ours != theirs and sorted(ours) == sorted(theirs):
        name, saved = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
        raise errors.InvalidArgumentError(
            f"the optimizer has {name!r} where {saved!r} was saved; give it its parameters in the "
            "order of the saved `param_names`"
        )
    # Groups share a tensor that was given as a default, and schedulers change it in place.
    firsts: dict[int, Any] = {}
    for group, saved in zip(optimizer.param_groups, state.get("param_groups") or (), strict=False):
        for option, value in saved.items():
            if torch.is_tensor(group.get(option)) and torch.is_tensor(value):
                first = firsts.setdefault(id(group[option]), value)
                saved[option] = first if torch.equal(first, value) else value
    optimizer.load_state_dict(state)


def _check_groups(groups: list[dict[str, Any]], saved: Saved, situation: Situation) -> None:
    saved_groups = [group.members for group in saved.members.values()]
    counts = [len(group["params"]) for group in groups]
    saved_counts = [sum(group["params"].shape) for group in saved_groups if "params" in group]
    if counts != saved_counts:
        situation.report(f"its groups have {counts} parameters, but {saved_counts} were saved")
        return
    for group, saved_group in zip(groups, saved_groups, strict=True):
        # Schedulers and new versions add options, but to one side only.
        ours, theirs = (
            sorted(
                name for name in one.keys() - other.keys() if not name.endswith(_ADDED_TO_GROUPS)
            )
            for one, other in ((group, saved_group), (saved_group, group))
        )
        if ours and theirs:
            situation.report(f"it has the options {ours}, but another kind with {theirs} was saved")


ADAPTER = _Torch()
