"""Statistics of each step of a run, to find where it went wrong."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.listing import natural_key
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.objects.names import Patterns, as_list
from tffs.checkpoint.tools.statistics import TensorStats, stats
from tffs.checkpoint.training.catalog import FAULTS, SavedCheckpoint
from tffs.checkpoint.training.finding import OnError, find_checkpoints, series_path


class StepStats(NamedTuple):
    """The statistics of one checkpoint in a run."""

    saved: SavedCheckpoint
    nans: int = 0
    infs: int = 0
    rms: float | None = None
    """The root mean square. Like `max_abs`, it covers the finite floating-point values."""
    max_abs: float | None = None
    with_nan: tuple[str, ...] = ()
    """The readable names of the tensors that have any."""
    with_inf: tuple[str, ...] = ()
    fault: str | None = None
    """Why the checkpoint could not be read. It then has no figures."""


class RunStatistics(list[StepStats]):
    """The result of `run_stats`: a list of `StepStats`, by series and then by step."""

    def first_nans(self) -> list[StepStats]:
        """Returns the earliest step with a NaN, for each series that has one.

        Those of a series' first step may be meant, as in a mask. So that step is followed by the
        earliest where other tensors have one, which names only those.
        """
        return [s._replace(with_nan=new) for s, new in _firsts(self, attrgetter("with_nan"))]

    def first_infs(self) -> list[StepStats]:
        """As `first_nans`, for infinities."""
        return [s._replace(with_inf=new) for s, new in _firsts(self, attrgetter("with_inf"))]

    def _repr_html_(self) -> str:
        rows = (
            (uri.redact(s.saved.prefix), s.saved.step, s.rms, s.max_abs, s.nans, s.infs, s.fault)
            for s in self
        )
        notes = [
            f"NaN first appears in {uri.redact(s.saved.prefix)}: {', '.join(s.with_nan[:10])}"
            for s in self.first_nans()
        ]
        header = "checkpoint", "step", "rms", "max abs", "NaN", "Inf", "fault"
        return notebook.table(f"{len(self):,} checkpoints", header, rows, notes)


def _firsts(
    steps: Iterable[StepStats], affected: Callable[[StepStats], tuple[str, ...]]
) -> Iterator[tuple[StepStats, tuple[str, ...]]]:
    """Yields steps with their newly affected tensors. `steps` are in the order of their series."""
    readable = (step for step in steps if not step.fault)
    for _, (first, *later) in groupby(readable, lambda step: series_path(step.saved)):
        if known := set(affected(first)):
            yield first, affected(first)
        for step in later:
            if new := tuple(name for name in affected(step) if name not in known):
                yield step, new
                break
            known.intersection_update(affected(step))


def run_stats(
    directory: uri.PathLike,
    *,
    select: Patterns = (),
    exclude: Patterns = (),
    progress: Progress | None = None,
    onerror: OnError = None,
) -> RunStatistics:
    """Reads every checkpoint that `find_checkpoints` finds, also the steps that are set aside.

    One that cannot be read gets a `fault`, and one that is pruned meanwhile is left out.
    `onerror` is as for `find_checkpoints`.
    """
    found = find_checkpoints(directory, onerror=onerror)
    select, exclude = as_list(select), as_list(exclude)
    if not found:
        raise errors.NotFoundError("this folder holds no checkpoint", paths.expand(directory))
    found.sort(key=lambda one: (natural_key(path := series_path(one)), path, one.step or 0))
    results, done, total = RunStatistics(), 0, sum(saved.nbytes or 0 for saved in found)
    failures = []
    for saved in found:

        def report(part: int, whole: int, start: int = done, size: int = saved.nbytes or 0) -> None:
            if progress:
                progress(start + size * min(part, whole) // (whole or 1), total)

        try:
            tensors = stats(saved.prefix, select=select, exclude=exclude, progress=report)
            results.append(_summary(saved, tensors))
        except (*FAULTS, errors.ReplacedError) as error:
            if not _is_gone(saved):
                failures.append(error)
                results.append(StepStats(saved, fault=error.cause))
        done += saved.nbytes or 0
    if failures and len(failures) == len(results):  # As for a pattern that matches nothing.
        raise failures[0]
    return results


def _is_gone(saved: SavedCheckpoint) -> bool:
    files = saved.source.v1_files or (saved.prefix, saved.prefix + paths.INDEX_SUFFIX)
    return not any(map(probing.stat, files))


def _summary(saved: SavedCheckpoint, tensors: list[TensorStats]) -> StepStats:
    count, norms, extremes = 0, [], []
    for one in tensors:
        # A scalar is a step counter, a score or a loss scale, which would drown the weights.
        if one.mean is not None and one.info.dtype.is_floating and one.info.shape:
            count += (finite := one.info.size - one.nans - one.infs)
            norms.append(math.hypot(one.mean, one.std or 0) * math.sqrt(finite))
            extremes += [abs(one.min or 0.0), abs(one.max or 0.0)]
    return StepStats(
        saved,
        sum(one.nans for one in tensors),
        sum(one.infs for one in tensors if one.is_broken),
        math.hypot(*norms) / math.sqrt(count) if count else None,
        max(extremes, default=None),
        tuple(one.readable_name for one in tensors if one.nans),
        tuple(one.readable_name for one in tensors if one.infs and one.is_broken),
    )
