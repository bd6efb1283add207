"""Selecting, dropping, replacing, renaming, casting and re-sharding tensors."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.graph_editing import GraphEditor
from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY
from tffs.checkpoint.objects.names import Names, Patterns, as_list, matches_nothing
from tffs.checkpoint.objects.nodes import Graph
from tffs.checkpoint.objects.renaming import Rename
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors import dtypes
from tffs.checkpoint.tensors.casts import copy_values
from tffs.checkpoint.tensors.dtypes import Array, DType
from tffs.checkpoint.tools import editing_in_store, replacing, saved_models, saving, tied_weights
from tffs.checkpoint.tools.copying.in_store import DeclinedError
from tffs.checkpoint.tools.replacing import Origin, Step, Transform
from tffs.checkpoint.tools.streaming import Part, blocks
from tffs.checkpoint.tools.tables import find_tables
from tffs.checkpoint.writing import destinations
from tffs.runtime import buffers

Renames = Mapping[str, str] | Iterable[tuple[str, str]]

_STEP_WORDS = {"averaged": "use its moving average", "taken": "take", "transformed": "transform"}


class Change(NamedTuple):
    """What `edit` did to one tensor."""

    before: TensorInfo
    """For a tensor that only the second checkpoint has, as it is there."""
    after: TensorInfo | None
    """None if the tensor is dropped."""
    readable_name: str
    new_readable_name: str | None
    replaced: tuple[Step, ...] = ()
    """How its values were replaced, if they were."""

    def describe(self) -> str:
        """Returns a few words, such as `to head/w, cast to float16`."""
        if self.after is None:
            return "drop"
        steps: list[str] = [_STEP_WORDS[step] for step in self.replaced]
        if self.after.shape != self.before.shape:
            steps.append(f"now {list(self.after.shape)}")
        if self.new_readable_name != self.readable_name:
            steps.append(f"to {self.new_readable_name}")
        elif self.after.name != self.before.name:
            steps.append(f"to the key {self.after.name}")
        if self.after.dtype is not self.before.dtype:
            steps.append(f"cast to {self.after.dtype.name}")
        return ", ".join(steps)


class Edited(NamedTuple):
    """The result of `edit`."""

    written: saving.Written
    changes: list[Change]

    def _repr_html_(self) -> str:
        rows = ((change.readable_name, change.describe()) for change in self.changes)
        return notebook.table(self.written.summary(), ("name", "change"), rows, self.written.notes)


def edit(
    source: uri.PathLike,
    destination: uri.PathLike,
    *,
    select: Patterns = (),
    drop: Patterns = (),
    strip_optimizer: bool = False,
    use_moving_averages: bool = False,
    take_from: uri.PathLike | None = None,
    take: Patterns = (),
    transform: Transform | None = None,
    rename: Renames = (),
    cast: Any = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Edited:
    """Saves an edited copy. With `overwrite`, the destination may be the source.

    `rename` pairs patterns with replacements, as for `re.sub`, which apply to names in turn. `cast`
    is a floating-point dtype, or maps patterns to one each; the last that matches counts.

    The tensors that match `take` get their values from the checkpoint `take_from`. `transform` is a
    function of a name and a read-only array, or maps patterns to one each. It returns the new
    tensor, or None to keep the old. It is called once for each tensor, on the caller's thread.
    """
    if bool(takes := as_list(take)) != (take_from is not None):
        raise errors.InvalidArgumentError("take and take_from go together")
    target = destinations.check(destination, overwrite)
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(CheckpointReader(source))
        donor = None if take_from is None else stack.enter_context(CheckpointReader(take_from))
        readers, notes = [reader, *filter(None, [donor])], list[str]()
        drops = as_list(drop)
        drops_graph = any(reader.names().compile(one).fullmatch(OBJECT_GRAPH_KEY) for one in drops)
        names = reader.names(strict=not drops_graph)
        before = {info.name: info for info in reader.infos()}
        with errors.at(reader.prefix):
            if donor:
                names = replacing.with_additions(names, donor, takes)
            kept = _kept(names, as_list(select), drops, strip_optimizer)
            renames = list(rename.items() if isinstance(rename, Mapping) else rename)
            keys, graph = _new_keys(names, kept, renames, strip_optimizer, drops_graph)
            origins = {key: Origin(reader, before[key]) for key in keys if key in before}
            if use_moving_averages:
                for key, average in replacing.moving_averages(reader, names, kept).items():
                    origins[key] = Origin(
                        reader, _checked_average(before, key, average), ("averaged",)
                    )
            if donor:
                taken, notes = replacing.taken(reader, names, kept, donor, takes)
                origins |= taken
                for key in names.keys[len(before) :]:
                    before[key] = donor.info(key)._replace(name=key)
            replaced = {key for key, origin in origins.items() if origin.steps}
            for twin, key in tied_weights.twins(reader, replaced, kept).items():
                origins[twin] = origins[key]
            _check_tables_whole(find_tables(names, before.__getitem__), keys)
            if transform is not None:
                results = stack.enter_context(replacing.transformed(names, origins, transform))
                # A new shape under one name cannot be loaded into a tied model unnoticed.
                fitting = {k for k, new in results.items() if new.info.shape == before[k].shape}
                tied_weights.check_transformed_alike(reader, names, fitting, kept - results.keys())
                origins |= results
            replaced = {key for key, origin in origins.items() if origin.steps}
            tied_weights.check_copies_follow(reader, names, origins)
            replacing.check_slots_fit(names, before, origins)
            casts = _casts(reader, names, {key: origins[key].info for key in keys}, cast)
        after = {key: _edited(origins[key].info, new, casts.get(key)) for key, new in keys.items()}
        at_hand: dict[str, Any] = {} if graph is None else {OBJECT_GRAPH_KEY: graph}
        new_graph = Graph(graph) if graph else None if drops_graph else names.graph
        new_names = Names(list(keys.values()), new_graph, target.prefix)
        by_new_key = {info.name: info for info in after.values()}
        saved_models.check_destination(target.prefix, reader, (new_names, by_new_key))
        old_keys, path = {new: key for key, new in keys.items()}, target.prefix

        def converted(info: TensorInfo, _start: int, values: Array) -> Array:
            if info.name not in casts:
                return values
            result = buffers.empty_array(values.shape, casts[info.name].dtype)
            with errors.at(reader.prefix, info.name):
                for _, out, block in blocks(result, values):
                    copy_values(out, block)
            return result

        notes += saving.notes_on_graphs(reader, target.prefix)
        if strip_optimizer:
            notes += _notes_on_stranded(names, keys)
        if casts and isinstance(target, destinations.PrefixDestination):
            notes.append("TensorFlow restores a tensor only into a variable of the same dtype")

        def fate(key: str) -> Hashable:
            return origins[key] if origins[key].steps else None, casts.get(key)

        def write(stretches: editing_in_store.Stretches | None) -> str:
            moved = [after[key] for key in keys if not stretches or key not in stretches.taken]
            report = stretches.report_rest if stretches else progress
            ties = {} if stretches else tied_weights.ties_to_keep(reader, target, keys, fate)

            def read(infos: list[TensorInfo]) -> contextlib.AbstractContextManager[Iterator[Part]]:
                in_order = {key: origins[key] for key in (old_keys[info.name] for info in infos)}
                return replacing.stream_from(in_order, report, converted)

            return saving.write_checkpoint(
                target, readers, moved, read, at_hand | ties, max_shard_size, attachment=stretches
            )

        if not dry_run:
            is_dropping, stretches = len(keys) < len(before), None
            keeps_values = not (casts or replaced)
            if (renames or is_dropping) and keeps_values and max_shard_size is None:
                new_keys = {key: new for key, new in keys.items() if key not in at_hand}
                stretches = editing_in_store.plan(reader, target, new_keys, is_dropping, progress)
            try:
                path = write(stretches)
            except DeclinedError:
                path = write(None)
    changes = []
    for key, info in before.items():
        name, new_name = names.name_of(key), new_names.name_of(keys[key]) if key in keys else None
        if after.get(key) is not info or (renames and new_name != name):
            steps = origins[key].steps if key in origins else ()
            changes.append(Change(info, after.get(key), name, new_name, steps))
    return Edited(saving.summarize(path, after.values(), notes, readers), changes)


def _checked_average(infos: Mapping[str, TensorInfo], key: str, average: str) -> TensorInfo:
    if (infos[key].shape, infos[key].dtype) != (infos[average].shape, infos[average].dtype):
        cause = f"its moving average, {average!r}, has another shape or dtype"
        raise errors.InvalidArgumentError(cause, tensor=key)
    return infos[average]


def _edited(info: TensorInfo, name: str, dtype: DType | None) -> TensorInfo:
    if dtype is not None:
        info = info._replace(dtype=dtype, nbytes=info.size * dtype.size)
    return info if name == info.name else info._replace(name=name)


def _kept(names: Names, select: list[str], drop: list[str], strip_optimizer: bool) -> set[str]:
    """Returns the keys that stay, apart from the graph's."""
    kept = set(names.chosen(select)) - {OBJECT_GRAPH_KEY}
    for pattern in drop:
        dropped = names.matching(pattern) - {OBJECT_GRAPH_KEY}
        is_graph = OBJECT_GRAPH_KEY in names.keys and names.compile(pattern).fullmatch(
            OBJECT_GRAPH_KEY
        )
        if not dropped and not is_graph:
            raise matches_nothing(pattern, names.url)
        if weights := kept & names.matching_by_accident(pattern):
            key = min(weights)
            raise errors.InvalidArgumentError(
                f"{pattern!r} would drop the model's weight {names.name_of(key)!r}, "
                "which is only stored under the optimizer; use --strip-optimizer, or match "
                "the name that `tffs inspect` shows",
                tensor=key,
            )
        kept -= dropped
    if drop:
        _check_ties(names, kept, drop)
    if strip_optimizer:
        if not names.optimizer_keys:
            raise errors.InvalidArgumentError("no optimizer state is recognised; drop it by name")
        kept -= names.optimizer_keys
    if not kept and (select or drop or strip_optimizer):
        raise errors.InvalidArgumentError("no tensor would be left")
    return kept


def _check_ties(names: Names, kept: set[str], drop: list[str]) -> None:
    """Refuses to drop a weight that a remaining part of the model shares, unless it is named so."""
    patterns = [names.compile(pattern) for pattern in drop]
    ties = [tie for tie in names.tied_paths if not any(one.search(tie[2]) for one in patterns)]
    if not ties:
        return
    dropped = set().union(*map(names.matching, drop))
    paths = [names.model_paths.get(names.owners[key].node_id, ()) for key in kept & {*names.owners}]
    remaining = {path[:depth] for path in paths for depth in range(len(path))}
    for key, part, path in ties:
        if key in dropped and part in remaining:
            raise errors.InvalidArgumentError(
                f"it is also {path!r}, which would be lost; select what is to stay, or give a "
                "pattern that matches that path too",
                tensor=names.name_of(key),
            )


def _new_keys(
    names: Names,
    kept: set[str],
    renames: list[tuple[str, str]],
    strip_optimizer: bool,
    drops_graph: bool,
) -> tuple[dict[str, str], bytes | None]:
    """Returns the new key for each key that stays, and the object graph if it changes."""
    graph = None
    if names.graph is None or drops_graph:
        current = {key: (key, names.name_of(key)) for key in names.keys if key in kept}
        for pattern, replacement in renames:
            rename = Rename(names.compile(pattern), replacement)
            renamed = {key: rename.key_without_graph(*now) for key, now in current.items()}
            if renamed == current:
                raise _renames_nothing(pattern)
            current = renamed
        keys = {key: new_key for key, (new_key, _) in current.items()}
    elif renames or len(kept) + 1 < len(names.keys):
        editor = GraphEditor(names, kept | {OBJECT_GRAPH_KEY})
        if strip_optimizer:
            editor.strip_optimizers()
        for pattern, replacement in renames:
            if not editor.rename(Rename(names.compile(pattern), replacement)):
                raise _renames_nothing(pattern)
        keys, graph = editor.keys, editor.serialized()
    else:
        keys = {key: key for key in names.keys}
    first_by_new: dict[str, str] = {}
    for key, new in keys.items():
        if first_by_new.setdefault(new, key) != key:
            cause = f"it would collide with {first_by_new[new]!r} as {new!r}"
            raise errors.InvalidArgumentError(cause, tensor=key)
        if new != key and (new < "\1" or new == OBJECT_GRAPH_KEY):
            raise errors.InvalidArgumentError(f"it cannot be renamed to {new!r}", tensor=key)
    return keys, graph


def _check_tables_whole(tables: Mapping[str, str], new_keys: Mapping[str, str]) -> None:
    for keys, values in tables.items():
        if (keys in new_keys) != (values in new_keys):
            cause = f"it forms a lookup table with {values!r}, and the two stay or go together"
            raise errors.InvalidArgumentError(cause, tensor=keys)


def _notes_on_stranded(names: Names, kept: Mapping[str, str]) -> list[str]:
    keys = [k for k, owner in names.owners.items() if owner.node_id in names.stranded and k in kept]
    if not keys:
        return []
    return [
        f"{len(keys)} weights, such as {names.name_of(keys[0])!r}, stay under the optimizer, "
        "because the checkpoint has no other path to them: TensorFlow does not see Keras 3 layers "
        "that are kept in a list or a dict. A model without a built optimizer will not restore them"
    ]


def _renames_nothing(pattern: str) -> errors.TffsError:
    return errors.InvalidArgumentError(
        f"the pattern {pattern!r} renames nothing; it applies to the remaining names and keys, "
        "which `tffs inspect` lists"
    )


def _casts(
    source: CheckpointReader, names: Names, infos: Mapping[str, TensorInfo], cast: Any
) -> dict[str, DType]:
    """Returns the new dtype of each tensor that gets one."""
    if cast is None:
        return {}
    floats = {key for key, info in infos.items() if info.dtype.is_floating} - names.plain_keys
    settings = names.settings(floats, lambda key: infos[key].shape)
    chosen: dict[str, DType] = {}
    for pattern, spec in (cast if isinstance(cast, Mapping) else {"": cast}).items():
        dtype = dtypes.as_dtype(spec)
        if not dtype.is_floating:
            raise errors.InvalidArgumentError(f"can cast only to floating point, not {dtype.name}")
        matching = floats & names.meant_by(pattern)
        if not matching:
            which = f" that matches {pattern!r}" if pattern else ""
            raise errors.InvalidArgumentError(f"there is no floating-point tensor{which} to cast")
        if matching != floats:
            matching.update(tied_weights.twins(source, matching, floats))
        if not (pattern and matching <= settings):  # Unless the pattern asks for just those.
            matching -= settings
        chosen |= dict.fromkeys(matching, dtype)
    return {key: dtype for key, dtype in chosen.items() if dtype is not infos[key].dtype}
