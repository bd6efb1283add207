"""Data files that join a save whole, beside those that its writer fills tensor by tensor."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tffs.checkpoint.formats.bundle.new_index import NewEntries
from tffs.checkpoint.formats.bundle.tensor_writer import SlicedTensor
from tffs.checkpoint.writing.commit import Transaction
from tffs.vfs.parts import PartWriter

NewFile = Callable[[int, int], PartWriter]
"""Starts one of a save's data files, given its number and its expected size."""


class AttachedFile(NamedTuple):
    url: str
    entries: NewEntries
    """Their shard numbers are ignored."""


class Attachment(Protocol):
    """Its files take the first numbers in the save."""

    count: int
    """How many files `store` returns."""
    sliced: dict[bytes, SlicedTensor]
    """The tensors of which those files hold slices."""

    def store(self, transaction: Transaction, new_file: NewFile) -> list[AttachedFile]:
        """Makes the files durable, as files of the transaction."""
