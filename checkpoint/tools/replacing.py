"""Where an edit's values come from: the source, its moving averages, a donor, or a function."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tffs import errors, uri
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects import optimizers
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names, matches_nothing
from tffs.checkpoint.objects.pairing import pair
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array
from tffs.checkpoint.tools import plain_values
from tffs.checkpoint.tools.saving import check_not_guessed
from tffs.checkpoint.tools.streaming import Part, Work, stream
from tffs.checkpoint.tools.tables import read_whole
from tffs.checkpoint.writing.writer import Writer

Function = Callable[[str, Array], Any]
Transform = Function | Mapping[str, Function]
Step = Literal["averaged", "taken", "transformed"]


class Origin(NamedTuple):
    """The stored tensor whose values a key gets."""

    reader: CheckpointReader
    info: TensorInfo
    steps: tuple[Step, ...] = ()


def with_additions(names: Names, donor: CheckpointReader, patterns: Sequence[str]) -> Names:
    """Adds the donor's matching tensors that the source lacks, under their readable names."""
    theirs = donor.names(strict=True)
    chosen = theirs.wholes(set().union(*map(theirs.selected_by, patterns)))
    added = sorted(chosen - {OBJECT_GRAPH_KEY, *pair(names, theirs).keys.values()})
    if names.graph is None:
        return Names([*names.keys, *map(theirs.name_of, added)], None, names.url)
    if weights := [key for key in added if key not in theirs.optimizer_keys]:
        cause = "the source's object graph has no place for it; give a narrower pattern"
        raise errors.InvalidArgumentError(cause, donor.prefix, theirs.name_of(weights[0]))
    return names


def taken(
    source: CheckpointReader,
    names: Names,
    kept: Collection[str],
    donor: CheckpointReader,
    patterns: Sequence[str],
) -> tuple[dict[str, Origin], list[str]]:
    """Returns the donor's counterpart of each tensor that matches, and notes.

    The donor's names count only for a pattern that matches nothing of the source, since one name
    may be two layers: Keras's `dense_1` in one is `dense_2` in the other.
    """
    theirs = donor.names(strict=True)
    pairing = pair(names, theirs)
    ours_by_theirs = {other: key for key, other in pairing.keys.items()}
    chosen: set[str] = set()
    for pattern in patterns:
        found = names.selected_by(pattern) - names.matching_by_accident(pattern)
        if found.isdisjoint(source):
            others = theirs.selected_by(pattern) - theirs.matching_by_accident(pattern)
            found.update(ours_by_theirs[key] for key in others if key in ours_by_theirs)
        if not (found := names.wholes(found).intersection(kept) - {OBJECT_GRAPH_KEY}):
            raise matches_nothing(pattern, donor.prefix)
        chosen |= found
    lacking = chosen - pairing.keys.keys()
    if weights := lacking - names.optimizer_keys - names.moving_average_keys:
        cause = "it has no such tensor to take; give a narrower pattern, or drop the tensor"
        raise errors.InvalidArgumentError(cause, donor.prefix, names.name_of(min(weights)))
    if slots := set(filter(optimizers.is_known_by_position, chosen - lacking)):
        raise errors.InvalidArgumentError(
            "a Keras file does not say whose slots its optimizer has, so their positions do not "
            "pair; strip the optimizer, or give a narrower pattern",
            donor.prefix,
            min(slots),
        )
    guessed = [key for key in pairing.guessed if key in chosen]
    check_not_guessed(names, guessed, source, donor)
    notes = pairing._replace(guessed=guessed).notes(names)
    if lacking:
        notes.append(
            f"{uri.redact(donor.prefix)} lacks {len(lacking)} slots or averages that match, such "
            f"as {names.name_of(min(lacking))!r}, so those are the source's"
        )
    origins = {k: Origin(donor, donor.info(pairing.keys[k]), ("taken",)) for k in chosen - lacking}
    if values := plain_values.matching(donor, patterns):
        more = f" and {len(values) - 1:,} more" if values[1:] else ""
        notes.append(
            f"only tensors are taken, so not {values[0]!r}{more}, which "
            f"{uri.redact(donor.prefix)} holds as metadata; the result has the source's"
        )
    return origins, notes


def check_slots_fit(
    names: Names, before: Mapping[str, TensorInfo], origins: Mapping[str, Origin]
) -> None:
    """Refuses to reshape a weight while optimizer state of its old shape stays as it is."""
    state = names.optimizer_keys | names.moving_average_keys
    stale = {origins[key].info.shape for key in state & origins.keys() if not origins[key].steps}
    for key in sorted(origins.keys() & before.keys() - state):
        if (old := before[key].shape) != origins[key].info.shape and old and old in stale:
            raise errors.InvalidArgumentError(
                f"its shape would change from {list(old)}, which its optimizer's slots or its "
                "moving average would keep; strip or drop those, or replace them too",
                tensor=names.name_of(key),
            )


def moving_averages(
    source: CheckpointReader, names: Names, kept: Collection[str]
) -> dict[str, str]:
    """Returns the key of each weight's moving average. Of several, the one that is kept counts."""
    candidates, labels = defaultdict(list), names.full_names
    keys = {label: key for key, label in labels.items()}
    is_unique = len(keys) == len(labels)
    for average, weight in optimizers.averaged_by_name(keys).items():
        if not is_unique and sum(label == weight for label in labels.values()) > 1:
            cause = "several variables have this name, so its moving average cannot be told"
            raise errors.InvalidArgumentError(cause, tensor=weight)
        candidates[keys[weight]].append(keys[average])
    if names.graph:
        by_node = {owner.node_id: key for key, owner in names.owners.items()}
        for optimizer in names.optimizers:
            pairs = optimizers.averaged_by_keras(names.graph, optimizer)
            steps = by_node.get(names.graph.edges[optimizer].get(optimizers.KERAS_STEPS, -1))
            # Until its first step, Keras's averages are zeros. Each weight is then its own average.
            is_unused = pairs and steps and not read_whole(source, steps).any()
            for node, slot in pairs:
                if node in by_node and slot in by_node:
                    candidates[by_node[node]].append(by_node[node if is_unused else slot])
    found = {}
    for weight in sorted(candidates.keys() & kept):
        averages = sorted(set(candidates[weight]))
        if len(averages) > 1 and len(averages := [k for k in averages if k in kept]) != 1:
            cause = "it has several moving averages; drop all but one"
            raise errors.InvalidArgumentError(cause, tensor=names.name_of(weight))
        found[weight] = averages[0]
    if not found:
        raise errors.InvalidArgumentError(
            "no weight has a moving average from tf.train.ExponentialMovingAverage or from a "
            "Keras 3 optimizer's use_ema. A .keras or .weights.h5 file keeps those by position, "
            "with no word of whose they are: load it in Keras, call "
            "model.optimizer.finalize_variable_values(model.trainable_variables), and save it again"
        )
    return found


@contextlib.contextmanager
def transformed(
    names: Names, origins: Mapping[str, Origin], transform: Transform
) -> Iterator[dict[str, Origin]]:
    """Gives the tensors that the functions changed. They wait in a temporary checkpoint.

    A writer needs every shape before the first byte, and a function is called only once a tensor.
    """
    readable = {key for key, origin in origins.items() if origin.info.dtype.is_readable}
    functions: dict[str, list[Function]] = defaultdict(list)
    for pattern, one in (transform if isinstance(transform, Mapping) else {"": transform}).items():
        if not (matching := names.meant_by(pattern) & readable - {OBJECT_GRAPH_KEY}) and pattern:
            raise matches_nothing(pattern, names.url)
        for key in matching:
            functions[key].append(one)
    with tempfile.TemporaryDirectory(prefix="tffs-") as folder:
        with Writer(prefix := os.path.join(folder, "transformed")) as writer:
            changed = [
                key
                for key in origins
                if key in functions and _apply(functions[key], names, key, origins[key], writer)
            ]
        with CheckpointReader(prefix) as reader:
            yield {
                key: Origin(reader, reader.info(key), (*origins[key].steps, "transformed"))
                for key in changed
            }


def _apply(functions: list[Function], names: Names, key: str, origin: Origin, to: Writer) -> bool:
    """Returns whether there was a result to write."""
    value = stored = read_whole(origin.reader, origin.info.name)
    stored.flags.writeable = False  # A change in place would be taken for no change.
    for function in functions:
        try:
            result = function(names.name_of(key), value)
        except Exception as error:
            error.add_note(f"while transforming the tensor {names.name_of(key)!r}")
            raise
        value = value if result is None else result
    if value is stored:
        return False
    try:
        to.add(key, value)
    except errors.InvalidArgumentError as error:
        cause = f"the function's result is no tensor: {error.cause}"
        raise errors.InvalidArgumentError(cause, names.url, names.name_of(key)) from None
    return True


def stream_from(
    origins: Mapping[str, Origin], progress: Progress | None, work: Work
) -> contextlib.AbstractContextManager[Iterator[Part]]:
    """As `stream`. Each tensor goes by its key in `origins`."""
    sources: dict[CheckpointReader, dict[str, str]] = defaultdict(dict)
    for key, origin in origins.items():
        sources[origin.reader][key] = origin.info.name
    infos = [i if i.name == key else i._replace(name=key) for key, (_, i, _) in origins.items()]
    return stream(sources, infos, progress, work)
