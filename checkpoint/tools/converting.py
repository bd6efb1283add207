"""Converting a checkpoint to another format."""

from functools import partial
from typing import Any

from tffs import errors, uri
from tffs.checkpoint.formats import registry
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo, is_text
from tffs.checkpoint.objects.graph_editing import GraphEditor
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tools import saved_models, saving, tied_weights
from tffs.checkpoint.tools.streaming import stream
from tffs.checkpoint.tools.tables import read_whole
from tffs.checkpoint.writing import destinations
from tffs.checkpoint.writing.writer import checked_shard_size

_MAX_LISTED = 5


def convert(
    source: uri.PathLike,
    destination: uri.PathLike,
    *,
    max_shard_size: int | None = None,
    keep_keys: bool = False,
    skip_unsupported: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> saving.Written:
    """Writes `.safetensors`, `.npz`, or else a V2 checkpoint.

    The first two get readable names for TF2 keys, unless `keep_keys` is set. A tensor that the
    format cannot hold is an error, or with `skip_unsupported` a note in the result.
    """
    checked_shard_size(max_shard_size)
    target = destinations.check(destination, overwrite)
    with CheckpointReader(source) as reader:
        infos, notes = _supported(reader, target.prefix, skip_unsupported)
        kept = {info.name: info for info in infos}
        layout = (Names(list(kept), reader.names().graph, target.prefix), kept) if notes else None
        saved_models.check_destination(target.prefix, reader, layout)
        keys = {key: key for key in kept}
        at_hand: dict[str, Any] = {**tied_weights.ties_to_keep(reader, target, keys)}
        if notes and (names := reader.names(strict=True)).graph:
            at_hand[OBJECT_GRAPH_KEY] = GraphEditor(names, kept).serialized()
        notes += saving.notes_on_graphs(reader, target.prefix)
        read = partial(stream, reader, progress=progress)
        path = saving.write_checkpoint(
            target, [reader], infos, read, at_hand, max_shard_size, keep_keys=keep_keys
        )
    return saving.summarize(path, infos, notes, [reader])


def _supported(
    reader: CheckpointReader, destination: str, skip_unsupported: bool
) -> tuple[list[TensorInfo], list[str]]:
    """Returns the tensors that the destination's format can hold, and a note on each other."""
    objection = registry.for_writing(destination).load(destination).objection
    infos, refused = reader.infos(), {}
    for info in infos:
        values = partial(read_whole, reader, info.name)
        reason = objection(info, values) if is_text(info.name) else "its name"
        if reason and info.name != OBJECT_GRAPH_KEY:
            refused[info.name] = f"{info.name!r} ({reason})"
    if refused and not skip_unsupported:
        listed = ", ".join(list(refused.values())[:_MAX_LISTED])
        more = f" and {len(refused) - _MAX_LISTED} more" if len(refused) > _MAX_LISTED else ""
        raise errors.InvalidArgumentError(
            f"the new format cannot hold {listed}{more}; leave out such tensors with "
            "--skip-unsupported (skip_unsupported=True), or cast them first",
            reader.prefix,
        )
    for key in sorted(reader.names().wholes(refused) - refused.keys()) if refused else ():
        refused[key] = f"{key!r} (it is useless without a skipped tensor)"
    return [i for i in infos if i.name not in refused], [f"skipped {r}" for r in refused.values()]
