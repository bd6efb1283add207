"""Applying a retention policy to a folder."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.listing import split_name
from tffs.checkpoint.reading import loading, sources
from tffs.checkpoint.training import deleting, history, leftovers
from tffs.checkpoint.training import folder as folders
from tffs.checkpoint.training.catalog import SavedCheckpoint, name_of
from tffs.checkpoint.training.folder import Folder
from tffs.checkpoint.training.retention import Retention, Rule, Verdict
from tffs.registry import filesystem_for
from tffs.vfs import atomic

_log = logging.getLogger("tffs")


def prune(directory: uri.PathLike, retention: Retention, *, dry_run: bool = False) -> list[Verdict]:
    """Deletes what `retention` does not keep, and returns a verdict on every checkpoint.

    Each series of names, such as `ckpt-N` and `best-N`, is judged apart. Before any of a series is
    deleted, its latest is verified; one that fails does not count.
    """
    sources.check_outside_archives(url := paths.expand(directory))
    folder = folders.look(url, strict=True, must_exist=True)
    found = folder.describe(folder.checkpoints())
    _check_metric(folder, found, retention)
    no_step = retention.reason(Rule.NO_STEP)
    verdicts = [Verdict(saved, [no_step]) for saved in found if saved.series is None]
    for series in dict.fromkeys(saved.series for saved in found if saved.series is not None):
        verdicts += _prune_verified(folder, series, retention, dry_run)
    return verdicts


def prune_series(folder: Folder, series: str, retention: Retention, dry_run: bool) -> list[Verdict]:
    """As `prune`, for one series."""
    _check_metric(folder, folder.describe(folder.line(series)), retention)
    return _prune_verified(folder, series, retention, dry_run)


def _check_metric(folder: Folder, found: Sequence[SavedCheckpoint], retention: Retention) -> None:
    if found and retention.keep_best and not retention.ranked(found):
        known = sorted({metric for saved in found for metric in saved.metrics})
        cause = f"no checkpoint has the metric {retention.best_metric!r}; they have {known}"
        raise errors.InvalidArgumentError(cause, folder.directory)


def _prune_verified(
    folder: Folder, series: str, retention: Retention, dry_run: bool
) -> list[Verdict]:
    """Deletes nothing before it has read a sound checkpoint that stays."""
    faults: dict[str, str] = {}
    verdicts = _judge(folder, series, retention, faults)
    for saved, _ in verdicts[::-1]:
        if all(reasons for _, reasons in verdicts):
            return verdicts
        if not saved.fault and not saved.is_set_aside:
            if not (found := loading.verify(saved.prefix)):
                break
            faults[saved.prefix] = found[0].cause
            verdicts = _judge(folder, series, retention, faults)
    if dry_run or not verdicts:
        return verdicts
    judged = {saved.prefix: saved.stamp for saved, reasons in verdicts if not reasons}

    def judge_again(fresh: Folder) -> list[Verdict]:
        verdicts = _judge(fresh, series, retention, faults)
        for saved, reasons in verdicts:
            if not reasons and judged.get(saved.prefix) != saved.stamp:
                reasons.append(retention.reason(Rule.CHANGED))
        return verdicts

    return _enforce(folder.directory, series, retention, judge_again)


def _judge(
    folder: Folder, series: str, retention: Retention, faults: Mapping[str, str]
) -> list[Verdict]:
    """`faults` holds, by prefix, damage that only reading the data shows."""
    members = folder.describe(folder.series(series))
    members = [replace(saved, fault=faults.get(saved.prefix, saved.fault)) for saved in members]
    verdicts = retention.judge(members)
    if retention.keep_managed:
        managed = _kept_by_manager(folder, [saved for saved, _ in verdicts])
        for saved, reasons in verdicts:
            if saved.prefix in managed and not reasons:
                reasons.append(retention.reason(Rule.MANAGED))
    return verdicts


def _kept_by_manager(folder: Folder, members: Sequence[SavedCheckpoint]) -> set[str]:
    """Returns the prefixes of the best and the milestones, by the rules that were recorded last."""
    line = [saved for saved in members if not saved.is_set_aside]
    if any(saved.fault and not saved.is_managed for saved in line[-1:]):
        return {saved.prefix for saved in line if saved.is_managed}  # Its rules are unreadable.
    rules = next((saved.rules for saved in reversed(line) if saved.rules), None)
    if rules is None:  # tffs 0.1.0 recorded no rules, but it unlisted whatever they kept.
        state = folder.state
        unlisted = (s for s in line if s.name not in state.times and s.name not in state.deleting)
        return {s.prefix for s in unlisted if s.is_managed and s.rules is None and state.stamp}
    try:
        verdicts = Retention(**rules).judge(line)
    except (TypeError, errors.InvalidArgumentError):  # A later version's rules may keep any.
        return {saved.prefix for saved in line}
    lasting = {Rule.BEST, Rule.EVERY_N_STEPS, Rule.EVERY_N_HOURS}
    return {verdict.checkpoint.prefix for verdict in verdicts if verdict.rules & lasting}


@dataclass
class Housekeeper:
    """Lists each of a manager's saves in the state file, prunes, and clears leftovers."""

    directory: str
    series: str
    retention: Retention
    _archive: dict[str, SavedCheckpoint] = field(default_factory=dict)
    """By prefix, checkpoints that stay for good. They need no request on each save."""
    _reported: set[str] = field(default_factory=set)

    def after_save(self, name: str) -> None:
        self._archive.pop(uri.join(self.directory, name), None)
        looks: list[Folder] = []

        def judge(folder: Folder) -> list[Verdict] | None:
            looks.append(folder)
            state = folder.state
            history.record_save(state, name, time.time())
            state.saving -= folder.files.indexes
            if self.retention.keeps_all and state.stamp is not None:  # No index need be read.
                names = map(name_of, folder.line(self.series))
                history.relist(state, self.series, {n: None for n in names if n in state.times})
                return None
            verdicts = self._judge(folder)
            for verdict in verdicts:  # Another process may have saved a higher step meanwhile.
                if verdict.checkpoint.name == name and not verdict.is_recent:
                    verdict.reasons.append(self.retention.reason(Rule.LAST_SAVED))
            return verdicts

        try:
            verdicts = _enforce(self.directory, self.series, self.retention, judge)
        except errors.PermissionDeniedError as error:
            if not self._can_do_without_state_file(name):
                raise
            if self.directory not in self._reported:
                self._reported.add(self.directory)
                _log.warning("Nothing is pruned, and TensorFlow will see an old step: %s", error)
            return
        for saved, _ in verdicts:
            if saved.fault and saved.prefix not in self._reported:
                self._reported.add(saved.prefix)
                _log.warning(
                    "Keeping %s, as it is unreadable: %s", uri.redact(saved.prefix), saved.fault
                )
        leftovers.clear_leftovers(looks[-1], self.series)

    def _can_do_without_state_file(self, name: str) -> bool:
        """Whether this storage may be write-once, and a load of the folder gives no older step."""
        prefix = uri.join(self.directory, name)
        if atomic.can_replace(filesystem_for(prefix), prefix):
            return False
        try:
            return loading.latest_checkpoint(self.directory) == prefix
        except errors.DataLossError:  # A kill emptied the state file, and a load says so.
            return True

    def _judge(self, folder: Folder) -> list[Verdict]:
        """A cached description may justify keeping a checkpoint. All else needs a fresh look."""
        line, cached = folder.line(self.series), self._archive
        while True:
            fresh = folder.describe(source for source in line if source.prefix not in cached)
            members = [cached[source.prefix] for source in line if source.prefix in cached]
            verdicts = self.retention.judge(members + fresh)
            if all(one.is_archived for one in verdicts if one.checkpoint.prefix in cached):
                break
            cached = {}
        archived = [verdict.checkpoint for verdict in verdicts if verdict.is_archived]
        # The hours to the next milestone count from the newest, so that one is never cached.
        self._archive = {saved.prefix: saved for saved in archived[:-1]}
        return verdicts


def _enforce(
    directory: str,
    series: str,
    retention: Retention,
    judge: Callable[[Folder], list[Verdict] | None],
) -> list[Verdict]:
    """Stores the verdicts in the state file, and only then deletes. `judge` may give none."""
    verdicts: list[Verdict] = []
    deletions: list[deleting.Deletion] = []

    def change(folder: Folder) -> None:
        verdicts[:] = judge(folder) or []
        doomed = [saved for saved, reasons in verdicts if not reasons]
        deletions[:] = [deleting.plan(folder, saved.source, saved.stamp) for saved in doomed]
        if verdicts and (folder.state.stamp or folder.state.times):  # `prune` adds no state file.
            _record(folder, series, [one for one in verdicts if not one.checkpoint.is_set_aside])

    folders.update(directory, change)
    rules = ", ".join(f"{name}={value}" for name, value in retention.rules.items())
    refusals = deleting.carry_out(directory, deletions, f"no rule keeps it ({rules})")
    for saved, reasons in verdicts:
        if refusal := refusals.get(saved.name):
            is_conflict = isinstance(refusal, errors.ConflictError)
            reasons.append(retention.reason(Rule.CHANGED if is_conflict else Rule.UNDELETABLE))
    return verdicts


def _record(folder: Folder, series: str, verdicts: Sequence[Verdict]) -> None:
    """TensorFlow's manager deletes whatever is listed, so only the recent checkpoints are."""
    state = folder.state
    ours = [verdict for verdict in verdicts if not verdict.checkpoint.is_preserved]
    if ours and not state.last_preserved:
        state.last_preserved = min(saved.time for saved, _ in ours) - 1
    state.unlisted.update(
        verdict.checkpoint.name
        for verdict in ours
        # One that TensorFlow saved and that stays for good becomes preserved.
        if not verdict.is_recent and (verdict.checkpoint.is_managed or not verdict.is_archived)
    )
    state.call_off({name for name in folder.files.indexes if split_name(name)[0] == series})
    state.deleting.update(saved.name for saved, reasons in verdicts if not reasons)
    latest = state.latest
    history.relist(
        state, series, {v.checkpoint.name: v.checkpoint.time for v in ours if v.is_recent}
    )
    # Another series keeps its place as the folder's latest.
    if verdicts and any(not n or split_name(n)[0] == series for n in (latest, state.latest)):
        history.make_latest(state, verdicts[-1].checkpoint)
