"""Deciding which checkpoints to keep. Nothing here touches storage."""

import enum
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tffs import errors
from tffs.checkpoint.training.catalog import SavedCheckpoint

_RULE_TYPES = {
    "max_to_keep": int,
    "keep_every_n_steps": int,
    "keep_every_n_hours": float,
    "keep_best": int,
    "best_metric": str,
    "best_mode": str,
}


class Rule(enum.Enum):
    """A ground for keeping a checkpoint. Each value is the template of its `Reason`."""

    LATEST = "latest"
    LAST_SAVED = "last saved"
    EVERY_N_STEPS = "every {0.keep_every_n_steps} steps"
    EVERY_N_HOURS = "every {0.keep_every_n_hours:g} hours"
    BEST = "best {0.best_metric}"
    PRESERVED = "preserved by TensorFlow"
    MANAGED = "kept by the run's manager"
    SET_ASIDE = "set aside by a rollback"
    UNREADABLE = "damaged or unreadable"
    CHANGED = "the folder changed meanwhile"
    UNDELETABLE = "could not be deleted"
    NO_STEP = "has no step"


class Reason(str):
    """A `Rule` in words, such as "every 5 steps"."""

    rule: Rule


class Verdict(NamedTuple):
    """Whether pruning keeps a checkpoint, and why."""

    checkpoint: SavedCheckpoint
    reasons: list[Reason]
    """Why the checkpoint stays. Empty if it is deleted."""

    @property
    def rules(self) -> set[Rule]:
        """The rules that keep the checkpoint."""
        return {reason.rule for reason in self.reasons}

    @property
    def is_recent(self) -> bool:
        """Whether it stays as one of the latest, or as the one that was saved last."""
        return bool(self.rules & {Rule.LATEST, Rule.LAST_SAVED})

    @property
    def is_archived(self) -> bool:
        """Whether the checkpoint is sound and stays for good, competing with no other."""
        lasting = {Rule.EVERY_N_STEPS, Rule.EVERY_N_HOURS, Rule.PRESERVED}
        return bool(self.rules) and self.rules <= lasting


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Rules for pruning. A checkpoint stays if any rule wants it. With no rule, all stay.

    The latest always stays, as does any that is set aside, damaged or unreadable.
    """

    max_to_keep: int | None = None
    """The highest steps. One with a missing file or a damaged index does not count."""
    keep_every_n_steps: int | None = None
    """Steps that are multiples of this."""
    keep_every_n_hours: float | None = None
    """The oldest, and then each that was saved at least this long after the last one so kept."""
    keep_best: int | None = None
    """Those with the lowest or highest `best_metric`, as `best_mode` is "min" or "max".

    Until some checkpoint has that metric, all stay.
    """
    best_metric: str | None = None
    best_mode: str | None = None
    keep_preserved: bool = True
    """Those that TensorFlow preserved."""
    keep_managed: bool = True
    """In `prune`, the best and the milestones that the run's own manager keeps."""

    def __post_init__(self) -> None:
        for rule in ("max_to_keep", "keep_every_n_steps", "keep_best", "keep_every_n_hours"):
            value = getattr(self, rule)
            kind, noun = (
                (numbers.Real, "number") if "hours" in rule else (numbers.Integral, "count")
            )
            is_valid = isinstance(value, kind) and not isinstance(value, bool) and float(value) > 0
            if value is not None and not is_valid:
                raise errors.InvalidArgumentError(f"{rule} must be a {noun} above 0, not {value!r}")
        best = self.keep_best, self.best_metric, self.best_mode
        if any(best) and not (all(best) and self.best_mode in ("min", "max")):
            raise errors.InvalidArgumentError(
                'keep_best, best_metric and best_mode ("min" or "max") go together'
            )

    @property
    def keeps_all(self) -> bool:
        """True if no rule is set, so that nothing is pruned."""
        return not (
            self.max_to_keep or self.keep_every_n_steps or self.keep_every_n_hours or self.keep_best
        )

    @property
    def rules(self) -> dict[str, Any]:
        """The rules that are set, as the plain values that a manager records with each save."""
        given = ((name, getattr(self, name)) for name in _RULE_TYPES)
        return {name: _RULE_TYPES[name](value) for name, value in given if value is not None}

    def judge(self, series: Sequence[SavedCheckpoint]) -> list[Verdict]:
        """Returns a verdict on each checkpoint of one series, by step."""
        by_step = sorted(series, key=lambda saved: (saved.step, saved.time))
        verdicts = {saved.prefix: Verdict(saved, []) for saved in by_step}
        for rule, kept in self._kept([saved for saved in by_step if not saved.is_set_aside]):
            for saved in kept:
                verdicts[saved.prefix].reasons.append(self.reason(rule))
        for saved, reasons in verdicts.values():
            if saved.is_set_aside:
                reasons.append(self.reason(Rule.SET_ASIDE))
            elif saved.fault:
                reasons.append(self.reason(Rule.UNREADABLE))
        return list(verdicts.values())

    def reason(self, rule: Rule) -> Reason:
        reason = Reason(rule.value.format(self))
        reason.rule = rule
        return reason

    def ranked(self, series: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
        """Those that have the metric, best first. NaN is no score, and a tie goes to the newer."""
        metric, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        scored = [saved for saved in series if not math.isnan(saved.metrics.get(metric, math.nan))]
        return sorted(scored, key=lambda saved: (sign * saved.metrics[metric], -(saved.step or 0)))

    def _kept(self, line: list[SavedCheckpoint]) -> Iterator[tuple[Rule, list[SavedCheckpoint]]]:
        sound = [saved for saved in line if not saved.fault]
        is_unscored = self.keep_best and not self.ranked(line)  # The name may be misspelt.
        count = len(line) if self.keeps_all or is_unscored else self.max_to_keep or 1
        latest = line[line.index(sound[-count]) :] if 0 < count <= len(sound) else line
        yield Rule.LATEST, latest
        if sound and sound[-1].rules is None:  # Other writers save below the latest unchecked.
            last_saved = max(reversed(sound), key=lambda saved: saved.time)
            if last_saved not in latest:
                yield Rule.LAST_SAVED, [last_saved]
        if steps := self.keep_every_n_steps:
            yield Rule.EVERY_N_STEPS, [s for s in line if (s.step or 0) % steps == 0]
        if hours := self.keep_every_n_hours:
            # A fault may pass, so the spacing must hold with and without the faulty ones.
            spaced = {s.prefix: s for some in (line, sound) for s in _spaced(some, hours * 3600)}
            yield Rule.EVERY_N_HOURS, list(spaced.values())
        if self.keep_best:
            yield Rule.BEST, self.ranked(sound)[: self.keep_best]
        if self.keep_preserved:
            yield Rule.PRESERVED, [saved for saved in line if saved.is_preserved]


def _spaced(line: list[SavedCheckpoint], seconds: float) -> list[SavedCheckpoint]:
    """Goes by step and counts time both ways, so a clock that jumps never drops a milestone."""
    spaced = line[:1]
    for saved in line[1:]:
        if abs(saved.time - spaced[-1].time) >= seconds:
            spaced.append(saved)
    return spaced
