"""Saving streamed tensors as a V2 checkpoint, and guarding what is at the destination."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.checkpoint import paths
from tffs.checkpoint.commit import create_durably
from tffs.checkpoint.dtypes import Array
from tffs.checkpoint.reader import CheckpointReader
from tffs.checkpoint.store import TensorInfo
from tffs.checkpoint.tools import opening
from tffs.checkpoint.tools.streaming import Part, chunks_of_next
from tffs.checkpoint.values import Chunked
from tffs.checkpoint.writer import save
from tffs.registry import filesystem_for


class Written(NamedTuple):
    path: str
    tensors: int
    nbytes: int
    notes: list[str]
    """Whatever was left behind, or needs care when the result is used."""


def already_exists(url: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError("it exists; replace it with --force (overwrite=True)", url)


def checked_prefix(path: uri.PathLike, overwrite: bool) -> str:
    """The prefix to write, if doing so replaces nothing unasked and hides nothing."""
    prefix = paths.destination(path)
    if opening.is_safetensors(prefix) or opening.is_npz(prefix):
        cause = "this writes checkpoints, so give a prefix; `tffs convert` writes other formats"
        raise errors.InvalidArgumentError(cause, prefix)
    if paths.is_file(prefix + paths.INDEX_SUFFIX):
        if not overwrite:
            raise already_exists(prefix)
    elif paths.children(prefix):
        raise paths.names_a_folder(prefix)
    elif paths.is_file(prefix) or _has_v1_shards(prefix):
        raise errors.AlreadyExistsError(
            "a V1 checkpoint or another file has this name, and cannot be replaced in one step; "
            "choose another prefix, or delete it first",
            prefix,
        )
    return prefix


def _has_v1_shards(prefix: str) -> bool:
    directory, name = uri.split(prefix)
    children = paths.children(directory, f"{name}-00000-of-")
    return any(paths.V1_SHARD_SUFFIX.fullmatch(child, len(name)) for child in children)


def create_parent(url: str) -> None:
    fs = filesystem_for(url)
    if not fs.capabilities.implicit_directories:
        create_durably(fs, uri.split(url)[0])


def meta_url(prefix: str) -> str:
    """Where TF1 keeps the graph that goes with a checkpoint."""
    return paths.V1_SHARD_SUFFIX.sub("", prefix) + paths.META_SUFFIX


def notes_on_meta(reader: CheckpointReader) -> list[str]:
    if reader.format in ("V1", "V2") and paths.is_file(meta := meta_url(reader.prefix)):
        return [f"{uri.redact(meta)}, the TF1 graph, is neither copied nor changed"]
    return []


def write_checkpoint(
    prefix: str,
    infos: Mapping[str, TensorInfo],
    parts: Iterator[Part],
    *,
    at_hand: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any],
    max_shard_size: int | None,
) -> None:
    """Saves the tensors of `infos`, whose `parts` come in that order, and then those `at_hand`."""
    tensors = _Streamed(infos, parts, at_hand or {})
    save(prefix, tensors, metadata=metadata, max_shard_size=max_shard_size)


class _Streamed(Mapping[str, Any]):
    """`save` may look over every value to plan its shards, and then consumes them in order."""

    def __init__(
        self, infos: Mapping[str, TensorInfo], parts: Iterator[Part], at_hand: Mapping[str, Any]
    ) -> None:
        self._infos = infos
        self._parts = parts
        self._at_hand = at_hand
        self._is_consuming = False

    def __len__(self) -> int:
        return len(self._infos) + len(self._at_hand)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._infos, *self._at_hand])

    def __getitem__(self, name: str) -> Any:
        if name in self._at_hand:
            return self._at_hand[name]
        _, dtype, shape, nbytes, _ = self._infos[name]
        chunks = self._chunks()
        if self._is_consuming and dtype.size and not dtype.is_quantized:
            first = next(chunks)
            if first.shape == shape:  # The writer takes a plain array much faster.
                return first
            chunks = chain([first], chunks)
        return Chunked(dtype, shape, chunks, nbytes or None)

    def _chunks(self) -> Iterator[Array]:
        self._is_consuming = True
        yield from chunks_of_next(self._parts)
