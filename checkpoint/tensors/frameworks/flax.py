"""Flax's nnx modules, optimizers and variables. Linen's are ordinary pytrees."""

from functools import partial
from typing import Any

from flax import nnx

from tffs.checkpoint.tensors.frameworks.adapter import Adapter, Holder

_GRAPH_NODE = getattr(nnx, "Pytree", None) or nnx.Object


class _Flax(Adapter):
    def holder(self, value: Any) -> Holder | None:
        if isinstance(value, nnx.Variable):
            # The raw value, since hooks and subclasses may change what is got and set.
            if hasattr(type(value), "get_raw_value"):
                raw, assign = value.get_raw_value(), value.set_raw_value
            else:
                raw, assign = value.raw_value, partial(setattr, value, "raw_value")
            return Holder(raw, assign, value.replace, is_variable=True)
        if isinstance(value, _GRAPH_NODE):
            structure, state = nnx.split(value)
            return Holder(state, partial(nnx.update, value), partial(nnx.merge, structure))
        return None


ADAPTER = _Flax()
