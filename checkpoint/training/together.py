"""A manager's calls when every rank makes them. Rank 0 applies the run's rules for all."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future
from functools import partial
from typing import Any

from tffs import errors, uri
from tffs.checkpoint.formats.bundle.new_index import encode_metadata
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.objects import tree
from tffs.checkpoint.reading.loading import with_reader
from tffs.checkpoint.reading.trees import TreeRequest
from tffs.checkpoint.training.catalog import MANAGER_KEY
from tffs.checkpoint.training.restoring import Restored, read_checkpoint
from tffs.checkpoint.writing import mailboxes, shares
from tffs.checkpoint.writing.background import BackgroundSaver
from tffs.checkpoint.writing.commit import Transaction, index_stamp
from tffs.checkpoint.writing.incremental import Place
from tffs.checkpoint.writing.meetings import Meeting
from tffs.checkpoint.writing.ranks import ShardedSave
from tffs.runtime import cpus

Read = Callable[[str], Restored]
_Prepare = Callable[[], tuple[str, dict[str, Any]]]
"""Checks a save's arguments, and returns its prefix and metadata."""
_Write = Callable[[Mapping[Place, Any]], None]

_RANK_NOTE = "rank"


class Ranks:
    """Whatever fails on one rank, from its arguments on, fails the same call on all of them."""

    def __init__(
        self,
        timeout: float,
        begin: Callable[[str, Mapping[str, Any], int], ShardedSave],
        after_save: Callable[[str], None],
    ) -> None:
        if not isinstance(timeout, int | float) or not timeout > 0:
            cause = f"timeout must be a positive number of seconds, not {timeout!r}"
            raise errors.InvalidArgumentError(cause)
        self._timeout, self._begin, self._after_save = timeout, begin, after_save

    def meet(self) -> Meeting:
        return Meeting(mailboxes.find(), self._timeout)

    def save(self, prepare: _Prepare, state: Any, progress: Progress | None) -> str:
        meeting = self.meet()
        with meeting.preparing():
            prefix, values, write = self._plan(meeting, *prepare(), state, progress)
        write(values)
        return prefix

    def save_async(
        self, prepare: _Prepare, state: Any, progress: Progress | None, saver: BackgroundSaver
    ) -> "Future[str]":
        meeting = self.meet()
        with meeting.preparing():
            return saver.run(*self._plan(meeting, *prepare(), state, progress))

    def _plan(
        self,
        meeting: Meeting,
        prefix: str,
        metadata: Mapping[str, Any],
        state: Any,
        progress: Progress | None,
    ) -> tuple[str, Mapping[Place, Any], _Write]:
        """Does all that must be done on the caller's thread, such as reducing a DTensor."""
        meeting.purpose = f"a save to {uri.redact(prefix)}"
        with errors.at(prefix):
            recorded = json.loads(encode_metadata(metadata))
            share = shares.share_of(tree.as_flat(state)[0])
        given = recorded | {MANAGER_KEY: recorded[MANAGER_KEY]["metrics"]}
        notes, outline = json.dumps(given, sort_keys=True), share._replace(values={})
        begin = partial(self._begin, prefix, recorded, meeting.size)

        def write(values: Mapping[Place, Any]) -> None:
            with meeting:
                with errors.at(prefix):
                    shares.save(meeting, outline._replace(values=values), notes, begin, progress)
                if meeting.is_leader:
                    self._after_save(prefix)
                meeting.reply()

        return prefix, share.values, write


def note_own_rank() -> dict[str, int]:
    """Returns what a checkpoint records if one rank of a job saves it alone."""
    mailbox = mailboxes.of_framework()
    return {_RANK_NOTE: mailbox.rank} if mailbox and mailbox.size > 1 else {}


def guard_against_other_ranks(prefix: str) -> Callable[[], Transaction] | None:
    """Keeps ranks that each save alone from replacing one another's part of the state.

    In a job of several ranks, returns a `begin` for a save that replaces only what was checked.
    """
    if (own := note_own_rank().get(_RANK_NOTE)) is None:
        return None
    if base := index_stamp(prefix):
        _check_saved_by(own, prefix)
    return partial(Transaction.replacing, base, prefix)


def _check_saved_by(own: int, prefix: str) -> None:
    try:
        notes = with_reader(prefix, lambda reader: reader.metadata.get(MANAGER_KEY))
    except errors.DataLossError:
        return
    if isinstance(notes, dict) and (other := notes.get(_RANK_NOTE, own)) != own:
        raise errors.ConflictError(
            f"rank {other} has saved this step alone, and rank {own} would replace it; for every "
            "rank to save, use CheckpointManager(..., distributed=True)",
            prefix,
        )


def restore(
    meeting: Meeting, request: TreeRequest, choose: Callable[[Read], Restored | None]
) -> Restored | None:
    """`choose` runs on rank 0, and tries prefixes with a `Read` that fails if any rank's does.

    So damage that only one rank meets makes all of them fall back, or all of them raise.
    """
    results: list[Restored] = []
    own_cpus = cpus.identity()

    def read_own_part(prefix: str, names: Set[str], ranks_by_cpus: dict[str, int]) -> None:
        request.elsewhere = names
        results.clear()
        with cpus.shared_among(ranks_by_cpus[own_cpus]):
            results.append(read_checkpoint(prefix, request))

    def read_everywhere(prefix: str) -> Restored:
        before = index_stamp(prefix)
        meeting.gather(partial(read_own_part, *meeting.reply((prefix, names, ranks_by_cpus))))
        if index_stamp(prefix) != before:
            cause = "it was replaced while the ranks read it, so they may differ; restore again"
            raise errors.ReplacedError(cause, prefix)
        return results[0]

    greetings = meeting.gather(lambda: (request.top_names, own_cpus))
    names = {name for top_names, _ in greetings for name in top_names}
    ranks_by_cpus = dict(Counter(their_cpus for _, their_cpus in greetings))
    if meeting.is_leader:
        restored = choose(read_everywhere)
        meeting.reply(restored is not None)
        return restored
    while isinstance(order := meeting.reply(), tuple):
        meeting.gather(partial(read_own_part, *order))
    return results[0] if order else None
