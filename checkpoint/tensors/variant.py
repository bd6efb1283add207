"""The element type of variant tensors."""

from dataclasses import dataclass

from tffs.checkpoint import messages


@dataclass(frozen=True)
class Variant:
    """An opaque TensorFlow value, such as an iterator's state. It can be saved again as it is."""

    serialized: bytes
    """A `VariantTensorDataProto`."""

    @property
    def type_name(self) -> str:
        """TensorFlow's name for the kind of value."""
        return str(messages.parse("VariantData", self.serialized).type_name)

    def __repr__(self) -> str:
        return f"<variant of {len(self.serialized)} bytes>"
