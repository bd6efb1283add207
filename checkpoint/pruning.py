"""Applying a retention policy to a folder."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tffs import errors, uri
from tffs.checkpoint import catalog, folder, paths
from tffs.checkpoint.catalog import SavedCheckpoint
from tffs.checkpoint.folder import FolderState
from tffs.checkpoint.retention import LAST_SAVED, LATEST, Retention


class Verdict(NamedTuple):
    checkpoint: SavedCheckpoint
    reasons: list[str]
    """Why it stays. Empty if it is deleted."""


def prune(directory: uri.PathLike, retention: Retention, *, dry_run: bool = False) -> list[Verdict]:
    """Deletes what `retention` does not keep, and returns a verdict on every checkpoint.

    Each series of names, such as `ckpt-N` and `best-N`, is judged apart.
    """
    url = paths.expand(directory)
    found = catalog.list_checkpoints(url)
    if retention.keep_best and not retention.ranked(found):
        known = sorted({metric for saved in found for metric in saved.metrics})
        raise errors.InvalidArgumentError(
            f"no checkpoint has the metric {retention.best_metric!r}; they have {known}", url
        )
    verdicts = [Verdict(saved, ["has no step"]) for saved in found if saved.series is None]
    for series in dict.fromkeys(saved.series for saved in found if saved.series is not None):
        judged = judge([saved for saved in found if saved.series == series], retention)
        if not dry_run and not all(reasons for _, reasons in judged):
            judged = prune_series(url, series, retention)
        verdicts += judged
    return verdicts


def judge(series: Sequence[SavedCheckpoint], retention: Retention) -> list[Verdict]:
    reasons = retention.reasons(series)
    return [Verdict(saved, reasons[saved.prefix]) for saved in series]


def prune_series(
    directory: str, series: str, retention: Retention, just_saved: str | None = None
) -> list[Verdict]:
    """Brings the state file up to date, and only then deletes.

    `just_saved` is a name that stays whatever the clocks say, and makes its series the latest.
    """
    verdicts: list[Verdict] = []

    def change(state: FolderState) -> None:
        children = catalog.scan(directory)
        if just_saved:
            state.put_last(just_saved, None)
        found = catalog.describe(catalog.find_series(directory, series, children), children, state)
        verdicts[:] = judge(found, retention)
        for saved, reasons in verdicts:
            if saved.name == just_saved and not {LATEST, LAST_SAVED}.intersection(reasons):
                reasons.append(LAST_SAVED)
        # TensorFlow's manager deletes whatever is listed, so what stays for good is left out.
        listed = [
            saved
            for saved, reasons in verdicts
            if {LATEST, LAST_SAVED}.intersection(reasons) and not saved.is_preserved
        ]
        relist(state, series, {saved.name: saved.time for saved in listed})
        if found and found[-1].is_preserved and (listed or not state.times):
            # The latest must be listed. A time that is not after the mark keeps it preserved.
            state.last_preserved = state.last_preserved or 1.0
            state.times[found[-1].name] = state.last_preserved

    folder.update_state(directory, change)
    for saved, reasons in verdicts:
        if not reasons:
            folder.remove_files(saved.source)
    return verdicts


def relist(state: FolderState, series: str, times: Mapping[str, float | None]) -> None:
    """Replaces a series' entries, and drops any that point into another folder."""
    others = {
        name: at
        for name, at in state.times.items()
        if "/" not in name and catalog.split_name(name)[0] != series
    }
    latest = next(reversed(state.times), "")
    state.times = dict(others)
    for name, saved_at in times.items():
        state.put_last(name, saved_at)
    if latest in others:
        state.times[latest] = state.times.pop(latest)
