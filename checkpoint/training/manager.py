"""`CheckpointManager`: a training run's folder of numbered checkpoints."""

import contextlib
import logging
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.listing import split_name
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.reading.trees import TreeRequest
from tffs.checkpoint.tensors.values import as_tensor
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training import history, pruning, restoring, together
from tffs.checkpoint.training.catalog import MANAGER_KEY, Record, SavedCheckpoint, step_of
from tffs.checkpoint.training.restoring import Restored
from tffs.checkpoint.training.retention import Retention, Verdict
from tffs.checkpoint.writing import saving, writer
from tffs.checkpoint.writing.background import BackgroundSaver
from tffs.checkpoint.writing.ranks import Receipt, ShardedSave

_DEFAULT_NAME = "ckpt"
_log = logging.getLogger("tffs")


class CheckpointManager:
    """Saves `directory/ckpt-STEP`, and prunes by the rules of `Retention`; by default, never.

    Each call lists the folder afresh. The latest is the highest step that is not set aside.
    Every call first waits for a background save, and raises its failure.

    With `incremental`, each save has the latest checkpoint as its `base`.

    With `distributed`, every rank makes the same `save`, `save_async` and `restore` calls, and
    waits up to `timeout` seconds for the others to make them.
    """

    def __init__(
        self,
        directory: uri.PathLike,
        max_to_keep: int | None = None,
        *,
        keep_every_n_steps: int | None = None,
        keep_every_n_hours: float | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: str | None = None,
        checkpoint_name: str | None = None,
        max_shard_size: int | None = None,
        incremental: bool = False,
        distributed: bool = False,
        timeout: float = 300,
    ) -> None:
        self.directory = paths.absolute(paths.expand(directory))
        self.retention = Retention(
            max_to_keep=max_to_keep,
            keep_every_n_steps=keep_every_n_steps,
            keep_every_n_hours=keep_every_n_hours,
            keep_best=keep_best,
            best_metric=best_metric,
            best_mode=best_mode,
            keep_managed=False,  # These rules replace any that an earlier manager had.
        )
        self._is_named = checkpoint_name is not None
        self._series = _DEFAULT_NAME if checkpoint_name is None else checkpoint_name
        if not isinstance(self._series, str) or not self._series or {*"/\\\0"} & {*self._series}:
            raise errors.InvalidArgumentError(
                f"checkpoint_name must be a file name, not {checkpoint_name!r}"
            )
        self._max_shard_size = writer.checked_shard_size(max_shard_size)
        if distributed and max_shard_size:
            cause = "each rank writes one data file, so distributed=True takes no max_shard_size"
            raise errors.InvalidArgumentError(cause)
        self._ranks = (
            together.Ranks(timeout, self._begin, self._after_save) if distributed else None
        )
        self._is_incremental = incremental
        self._background = BackgroundSaver()
        self._housekeeper = pruning.Housekeeper(self.directory, self._series, self.retention)
        self._restored_step: int | None = None  # Set while the run may go back to this step.
        self._has_fallen_back = False  # Whether every step above the restored one is damaged.
        self._last_step: int | None = None

    def save(
        self,
        step: int,
        tensors: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> str:
        """Saves durably, then updates the state file and prunes. Returns the prefix.

        A step below the latest is refused, unless this manager has just restored an earlier step.
        The run is then rolled back to that step first.
        """
        if self._ranks:
            prepare = partial(self._prepare, step, metrics, metadata)
            return self._ranks.save(prepare, tensors, progress)
        prefix, recorded = self._prepare(step, metrics, metadata)
        self._save_alone(prefix, progress, tensors, recorded)
        return prefix

    def save_async(
        self,
        step: int,
        tensors: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> "Future[str]":
        """As `save`, but returns once the tensors are copied."""
        if self._ranks:
            prepare = partial(self._prepare, step, metrics, metadata)
            return self._ranks.save_async(prepare, tensors, progress, self._background)
        prefix, recorded = self._prepare(step, metrics, metadata)
        if self._last_step is None or step_of(prefix) < self._last_step:
            self._refuse_early(prefix)
        write = partial(self._save_alone, prefix, progress)
        return self._background.start(prefix, tensors, recorded, write)

    def begin(
        self,
        step: int,
        ranks: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> ShardedSave:
        """Starts a save by many processes, for `commit` to finish."""
        return self._begin(*self._prepare(step, metrics, metadata), ranks)

    def commit(self, save: ShardedSave, receipts: Iterable[Receipt]) -> str:
        """Publishes a save from `begin`, prunes, and returns the prefix."""
        self.wait()
        step = split_name(uri.split(save.prefix)[1])[1]
        if step is None or save.prefix != self._prefix(step):
            raise errors.InvalidArgumentError("this manager did not begin the save", save.prefix)
        self._after_save(save.commit(receipts))
        return save.prefix

    def wait(self) -> None:
        """Waits for the background save, and raises its failure."""
        self._background.wait()

    def restore(
        self,
        step: int | None = None,
        *,
        into: Any = None,
        like: Mapping[Any, Any] | None = None,
        partial: bool = False,
        framework: str | None = None,
        fallback: bool = False,
        mmap: bool = False,
        progress: Progress | None = None,
    ) -> Restored | None:
        """Loads the latest checkpoint, or that of `step`. Returns None if the folder has none.

        `into`, `like`, `partial` and `framework` are as for `load_tree`.
        If it is damaged, the error names the newest sound one before it, and `fallback` takes that
        one. Any other failure, such as an outage, is raised whatever `fallback` says.
        """
        with self._ranks.meet() if self._ranks else contextlib.nullcontext() as meeting:
            self.wait()
            step = None if step is None else _checked_step(step)
            if not isinstance(like, Mapping | None):
                cause = '`like` must be a mapping: save {"state": state}, or use load_tree'
                raise errors.InvalidArgumentError(cause)
            request = TreeRequest(into, like, partial, framework, mmap, progress)

            def choose(read: together.Read) -> Restored | None:
                return self._restore(step, fallback, read)

            with request.explaining_failure():
                if meeting:
                    meeting.purpose = f"restore({step}) of {uri.redact(self.directory)}"
                    restored = together.restore(meeting, request, choose)
                else:
                    restored = choose(lambda prefix: restoring.read_checkpoint(prefix, request))
                if restored is None and request.has_written:
                    raise errors.NotFoundError("it was emptied during the restore", self.directory)
            return restored

    def _restore(
        self, step: int | None, fallback: bool, read: Callable[[str], Restored]
    ) -> Restored | None:
        folder = self._look()
        while wanted := restoring.candidates(folder, self._series, step):
            try:
                restored = restoring.restore_first(wanted, fallback, read)
            except errors.DataLossError:
                folder = self._look()  # Another process may have pruned them.
                if restoring.candidates(folder, self._series, step) == wanted:
                    raise
                continue
            if restored.prefix != wanted[0]:
                folder = self._look()
                if restoring.candidates(folder, self._series, step) != wanted:
                    continue
            is_latest = [restored.prefix] == folder.resumable(self._series)[-1:]
            self._restored_step = None if is_latest else restored.step
            self._has_fallen_back = step is None and not is_latest
            if step is None:
                history.catch_up(folder, self._series)
            return restored
        return None

    def rollback(self, step: int) -> None:
        """Durably makes `step` the latest, and sets the later steps aside.

        Those are not resumed and count toward no rule. Each stays until its step is saved again, or
        it is deleted by name. Rolling back to one takes it back.
        """
        self.wait()
        history.roll_back(self.directory, self._series, _checked_step(step))
        self._restored_step = self._last_step = None

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes of the steps that are not set aside, in order."""
        return [source.prefix for source in self._look().line(self._series)]

    @property
    def steps(self) -> list[int]:
        """The steps that are not set aside, in order."""
        return list(map(step_of, self.checkpoints))

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix that `restore` would take, or None if there is none."""
        return next(reversed(self.checkpoints), None)

    @property
    def latest_step(self) -> int | None:
        """The step that `restore` would take, or None if there is none."""
        return next(reversed(self.steps), None)

    @property
    def best_checkpoint(self) -> str | None:
        """The prefix with the best `best_metric`, or None if no checkpoint has that metric."""
        sound = [saved for saved in self.describe() if not saved.fault]
        return next((saved.prefix for saved in self.retention.ranked(sound)), None)

    def describe(self) -> list[SavedCheckpoint]:
        """Returns each checkpoint's step, time and metrics, by step."""
        folder = self._look()
        return folder.describe(folder.line(self._series))

    def prune(self, *, dry_run: bool = False) -> list[Verdict]:
        """Applies the rules without saving, and says why each checkpoint stays, if it does."""
        folder = self._look(strict=True)
        return pruning.prune_series(folder, self._series, self.retention, dry_run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._background.wait(raises=kind is None)

    def __repr__(self) -> str:
        return f"<CheckpointManager {uri.redact(self.directory)!r}>"

    def _prefix(self, step: int) -> str:
        return uri.join(self.directory, f"{self._series}-{step}")

    def _look(self, *, strict: bool = False) -> folders.Folder:
        self.wait()
        folder = folders.look(self.directory, strict=strict)
        restoring.check_holds_no_other_run(folder, self._series, self._is_named)
        return folder

    def _prepare(
        self, step: int, metrics: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None
    ) -> tuple[str, dict[str, Any]]:
        self.wait()
        prefix = self._prefix(_checked_step(step))
        if not all(isinstance(given or {}, Mapping) for given in (metrics, metadata)):
            raise errors.InvalidArgumentError("metrics and metadata must be mappings", prefix)
        scores = {name: _as_score(name, value) for name, value in (metrics or {}).items()}
        if scores and self.retention.keep_best and self.retention.best_metric not in scores:
            _log.warning(
                "Step %d has no %r, so it cannot be best", step, self.retention.best_metric
            )
        record = Record(time.time(), scores, self.retention.rules)
        notes = record._asdict() | ({} if self._ranks else together.note_own_rank())
        return prefix, {**(metadata or {}), MANAGER_KEY: notes}

    def _refuse_early(self, prefix: str) -> None:
        """Raises a refusal in the caller. The background save meets any other failure itself."""
        try:
            history.needs_rollback(
                self.directory, self._series, step_of(prefix), self._restored_step
            )
        except history.SaveBelowLatestError:
            raise
        except errors.TffsError as error:
            _log.debug("Could not look at the run before a background save: %s", error)

    def _save_alone(
        self, prefix: str, progress: Progress | None, tensors: Any, recorded: Mapping[str, Any]
    ) -> None:
        begin = together.guard_against_other_ranks(prefix)
        base = self._admit(prefix)
        saving.save_to(prefix, tensors, recorded, self._max_shard_size, base, progress, begin)
        self._after_save(prefix)

    def _admit(self, prefix: str, is_sharded: bool = False) -> str | None:
        """Refuses the save, or readies the run's history for it. Returns its base, if any."""
        step, restored = step_of(prefix), self._restored_step
        seen = folders.look(self.directory) if self._is_incremental else None
        goes_back = history.needs_rollback(self.directory, self._series, step, restored, seen)
        if restored is not None and (goes_back or self._has_fallen_back):
            history.roll_back(self.directory, self._series, restored, must_last=step == restored)
            seen = seen and folders.look(self.directory)
        self._restored_step, self._last_step = None, step
        if is_sharded or self._max_shard_size or self._is_incremental:
            history.note_saving(prefix, seen)
        if seen is None:
            return None
        line = seen.line(self._series)
        return line[-1].prefix if line else prefix

    def _begin(self, prefix: str, recorded: Mapping[str, Any], ranks: int) -> ShardedSave:
        base = self._admit(prefix, is_sharded=True)
        return ShardedSave(prefix, ranks, metadata=recorded, base=base)

    def _after_save(self, prefix: str) -> None:
        name = uri.split(prefix)[1]
        try:
            self._housekeeper.after_save(name)
        except errors.TffsError as error:
            cause = f"{name} is saved, but the folder could not be tidied: {error.cause}"
            raise type(error)(cause, error.path) from error


def _checked_step(step: Any) -> int:
    """Takes a framework's integer scalar too."""
    try:
        number = step if isinstance(step, int) else operator.index(as_tensor(step)[1][()])
    except (TypeError, ValueError):
        number = -1
    if isinstance(step, bool) or not 0 <= number < 2**63:
        raise errors.InvalidArgumentError(f"a step is an integer from 0 up, not {step!r}")
    return number


def _as_score(name: str, value: Any) -> float:
    dtype, array = as_tensor(value)
    if array.size != 1 or not dtype.size or dtype.is_complex:
        raise errors.InvalidArgumentError(f"the metric {name!r} must be one real number")
    return float(array.item())
