"""Saving streamed tensors in any format that tffs writes."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import listing, probing
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tensors.values import Chunked
from tffs.checkpoint.tools import saved_models
from tffs.checkpoint.tools.streaming import Part
from tffs.checkpoint.writing.attachments import Attachment
from tffs.checkpoint.writing.destinations import Destination, FileDestination
from tffs.checkpoint.writing.saving import export, export_order, save_bundle


class Written(NamedTuple):
    """What a tool wrote."""

    path: str
    tensors: int
    nbytes: int
    notes: list[str]
    """Whatever was left behind, or needs care when the result is used."""
    sources: tuple[str, ...] = ()
    """The checkpoints that were read. A folder stands for its latest."""

    def summary(self) -> str:
        """Returns one line with the path, the number of tensors and their size."""
        return f"{uri.redact(self.path)}: {self.tensors:,} tensors, {self.nbytes:,} bytes"

    def _repr_html_(self) -> str:
        rows = ([source] for source in self.sources)
        return notebook.table(self.summary(), ["from"], rows, self.notes)


def summarize(
    path: str, infos: Collection[TensorInfo], notes: list[str], sources: Iterable[CheckpointReader]
) -> Written:
    prefixes = tuple(uri.redact(reader.prefix) for reader in sources)
    return Written(path, len(infos), sum(info.nbytes for info in infos), notes, prefixes)


def notes_on_graphs(reader: CheckpointReader, destination: str) -> list[str]:
    """Returns notes on a TF1 graph or a SavedModel's program, which a rewrite leaves behind."""
    notes = saved_models.notes_on_program(reader, destination)
    # Without the right to list, S3 answers "denied" for a missing file.
    with contextlib.suppress(errors.PermissionDeniedError):
        if reader.format in ("V1", "V2") and probing.is_file(
            meta := listing.meta_of(reader.prefix)
        ):
            notes.insert(0, f"{uri.redact(meta)}, the TF1 graph, is neither copied nor changed")
    return notes


def check_not_guessed(
    names: Names, guessed: Iterable[str], one: CheckpointReader, other: CheckpointReader
) -> None:
    """Refuses to combine weights that are paired by their place in an optimizer's list.

    Freezing another layer puts other weights there, even between the steps of one run.
    """
    if unsure := [key for key in guessed if names.owners[key].node_id in names.stranded]:
        raise errors.InvalidArgumentError(
            f"nothing shows which layer has this weight in {uri.redact(other.prefix)}, as when "
            "Keras 3 layers are kept in a list. If both trained the same layers, use a copy of "
            f"that one from `tffs edit --drop {OBJECT_GRAPH_KEY}`, which pairs by position",
            one.prefix,
            names.name_of(unsure[0]),
        )


def write_checkpoint(
    destination: Destination,
    sources: Sequence[CheckpointReader],
    infos: Iterable[TensorInfo],
    open_stream: Callable[[list[TensorInfo]], contextlib.AbstractContextManager[Iterator[Part]]],
    at_hand: Mapping[str, Any],
    max_shard_size: int | None,
    *,
    keep_keys: bool = False,
    attachment: Attachment | None = None,
) -> str:
    """Saves the tensors `at_hand`, streams the others of `infos`, and returns the path.

    The result has the metadata of the first source, and is no more readable than any.
    """
    streamed = [info for info in infos if info.name not in at_hand]
    if isinstance(destination, FileDestination):
        streamed = export_order(streamed)
    metadata, files = sources[0].metadata, [url for reader in sources for url in reader.files()]
    with open_stream(streamed) as parts, errors.at(destination.prefix):
        tensors = _Streamed({info.name: info for info in streamed}, parts, at_hand)
        if isinstance(destination, FileDestination):
            return export(destination, tensors, metadata, max_shard_size, keep_keys, files)
        begin = partial(destination.begin, files)
        save_bundle(destination.prefix, tensors, metadata, max_shard_size, begin, attachment)
    return destination.prefix


class _Streamed(Mapping[str, Any]):
    """A writer may look over every value to plan its files, and then consumes them in order."""

    def __init__(
        self, infos: Mapping[str, TensorInfo], parts: Iterator[Part], at_hand: Mapping[str, Any]
    ) -> None:
        self._infos = infos
        self._parts = parts
        self._at_hand = at_hand
        self._turns = iter(infos)
        self._is_consuming = False

    def __len__(self) -> int:
        return len(self._infos) + len(self._at_hand)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._infos, *self._at_hand])

    def __getitem__(self, name: str) -> Any:
        if name in self._at_hand:
            return self._at_hand[name]
        _, dtype, shape, nbytes, _ = self._infos[name]
        chunks = self._chunks(name)
        if self._is_consuming and dtype.size and not dtype.is_quantized:
            first = next(chunks)
            if first.shape == shape:  # The writer takes a plain array much faster.
                return first
            chunks = chain([first], chunks)
        return Chunked(dtype, shape, chunks, nbytes or None)

    def _chunks(self, name: str) -> Iterator[Array]:
        if name != next(self._turns):
            raise errors.InternalError("it was streamed out of the order of writing", tensor=name)
        self._is_consuming = True
        for part in self._parts:
            yield part.result
            if part.is_last:
                return
