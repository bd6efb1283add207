"""Choosing the checkpoint that a run resumes from, and reading it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.listing import split_name
from tffs.checkpoint.objects.loaded import LoadedDict
from tffs.checkpoint.reading import loading, sources
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.reading.trees import TreeRequest
from tffs.checkpoint.tensors.frameworks import register_as_dict
from tffs.checkpoint.training import catalog, finding, history
from tffs.checkpoint.training.catalog import MANAGER_KEY, name_of, step_of
from tffs.checkpoint.training.folder import Folder

_DAMAGE = (errors.DataLossError, errors.NotFoundError)
_log = logging.getLogger("tffs")


class Restored(LoadedDict):
    """A `dict` of the tensors, nested as they were saved, that says where they came from."""

    prefix: str
    step: int
    metrics: dict[str, float]
    metadata: dict[str, Any]

    def __bool__(self) -> bool:
        """True even with no members, so that `if restored:` means that there was a checkpoint."""
        return True


def candidates(folder: Folder, series: str, step: int | None) -> list[str]:
    """Returns the prefixes to try, newest first. Only `step` itself may be one set aside."""
    line = folder.resumable(series)[::-1]
    aside = [one.prefix for one in folder.series(series) if name_of(one) in folder.state.set_aside]
    if step is not None:
        wanted = [prefix for prefix in line + aside if step_of(prefix) == step]
        if not wanted:
            raise history.no_such_step(folder, series, step)
        return wanted[:1] + [prefix for prefix in line if step_of(prefix) < step]
    if aside and not line:
        raise errors.FailedPreconditionError(
            f"its only checkpoints, of steps {list(map(step_of, aside))}, were set aside by a "
            "rollback; call rollback(STEP) to take one back, or delete them to start afresh",
            folder.directory,
        )
    if not folder.state.times:
        _check_never_went_back(folder, series)
    return line


def _check_never_went_back(folder: Folder, series: str) -> None:
    """Raises if the times of the saves show a rollback, whose record went with the state file."""
    saves = folder.describe(folder.line(series))
    last = max(reversed(saves), key=lambda s: s.time if s.rules is not None else 0, default=None)
    if last and saves[-1].is_managed and last.time > saves[-1].time:
        raise errors.FailedPreconditionError(
            f"step {last.step} was saved after step {saves[-1].step}, and the state file that says "
            "which is the latest is missing or damaged; call rollback(STEP) to choose",
            folder.directory,
        )


def check_holds_no_other_run(folder: Folder, series: str, is_named: bool) -> None:
    """Raises if the series is empty, and starting afresh would pass over checkpoints unawares.

    A series that the user named can start beside others, unless theirs looks meant by that name.
    """
    latest = folder.state.latest
    if folder.series(series) or folder.resumable(series):
        return
    names = [name_of(source) for source in folder.checkpoints()]
    if latest and latest not in names and sources.locate(folder.directory, latest):
        names.append(latest)
    for name in sorted(names, key=lambda name: name == latest)[::-1]:
        other = split_name(name)[0]
        if is_named:
            is_run = other is None and f"{name}.".startswith((f"{series}-", f"{series}."))
        else:
            is_run = other is not None or name in folder.state.times or "ckpt" in name
        if not is_run:
            continue
        if other is not None and "/" not in name:
            cause = f"its checkpoints are named {other}-N; pass checkpoint_name={other!r} to resume"
        else:
            cause = (
                f"it has the checkpoint {uri.redact(name)!r}, which is not named {series}-STEP; "
                "read it with load_tree, and save it through the manager to resume"
            )
        beside = "another checkpoint_name" if is_named else f"checkpoint_name={series!r}"
        raise errors.FailedPreconditionError(
            f"{cause}, or pass {beside} to start afresh", folder.directory
        )
    if not (is_named or names):
        _check_is_no_other_kind(folder, series)
    if latest and not names:
        _log.warning("The state file names %r, but that is missing", uri.redact(latest))


def _check_is_no_other_kind(folder: Folder, series: str) -> None:
    """Raises for the run of another library, and for the prefix of one step."""
    if source := finding.foreign_step(folder):
        cause = (
            f"it has the {source.format.name} checkpoint {uri.redact(source.prefix)!r}; read it "
            "with load_tree, and save it through the manager to resume"
        )
    elif split_name(uri.split(folder.directory)[1])[0] == series and not folder.children:
        if not probing.is_file(folder.directory + paths.INDEX_SUFFIX):
            return
        cause = "it is one step; give the manager the folder above, and call restore(STEP)"
    else:
        return
    raise errors.FailedPreconditionError(
        f"{cause}, or pass checkpoint_name={series!r} to start afresh", folder.directory
    )


def restore_first(prefixes: list[str], fallback: bool, read: Callable[[str], Restored]) -> Restored:
    """Raises `DataLossError` for damage, and for nothing else."""
    newest, *older = prefixes
    try:
        return read(newest)
    except errors.MissingBucketError:
        raise
    except _DAMAGE as error:
        damage = error
    for prefix in older:
        try:
            if fallback:
                restored = read(prefix)
                _log.warning("Restored step %d, because of %s", restored.step, damage)
                return restored
            if not loading.verify(prefix):
                advice = f"the newest sound one is {prefix}, which restore(fallback=True) takes"
                break
        except _DAMAGE as error:
            _log.warning("Step %d is damaged too: %s", step_of(prefix), error)
    else:
        advice = "no earlier one is sound"
    cause = f"{damage.cause}; step {step_of(newest)} is damaged, and {advice}"
    raise errors.DataLossError(cause, damage.path, damage.tensor) from damage


def read_checkpoint(prefix: str, request: TreeRequest) -> Restored:
    def read(reader: CheckpointReader) -> Restored:
        metadata, tree = dict(reader.metadata), request.read(reader)
        restored = Restored(tree if isinstance(tree, Mapping) else ())
        restored.prefix, restored.step, restored.metadata = prefix, step_of(prefix), metadata
        restored.metrics = dict(catalog.read_record(restored.metadata).metrics)
        restored.metadata.pop(MANAGER_KEY, None)
        return restored

    register_as_dict(Restored)
    return loading.with_reader(prefix, read)
