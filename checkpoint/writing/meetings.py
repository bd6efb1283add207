"""One call that every rank makes, as rounds of messages to rank 0 and its one reply to each round.

Calls are matched by their order, and each has its own keys, so a failed one does not confuse the
next. A save may take any time, so what is bounded is silence: each rank in a call keeps raising a
counter, and a rank whose counter stops is taken for dead.

On leaving, a rank sends a failure as its next message. That ends a round that still expected it,
and otherwise tells rank 0, which may hold the store, that it is free to clean up and exit.
"""

import contextlib
import io
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from tffs import errors
from tffs.checkpoint.writing.mailboxes import Mailbox
from tffs.runtime import threads

_Message = TypeVar("_Message")

_MAX_SILENCE_SECONDS = 60.0
_BEATS_PER_SILENCE = 10
_PART_SIZE = 4 << 20  # PyTorch's store takes values of up to 8 MiB.
_MIN_POLL_SECONDS = 0.0001
_MAX_POLL_SECONDS = 0.25
_POLL_SECONDS_PER_RANK = 20e-6  # Holds all ranks together to 50,000 requests a second.
_SENDABLE = {
    "tffs.checkpoint.formats.bundle.new_index": {"PackedEntries"},
    "tffs.checkpoint.tensors.boxes": {"Box"},
    "tffs.checkpoint.writing.commit": {"Transaction"},
    "tffs.checkpoint.writing.meetings": {"_Failure"},
    "tffs.checkpoint.writing.ranks": {"Receipt", "ShardedSave"},
    "tffs.checkpoint.writing.shares": {"Manifest", "Offer"},
    "tffs.ops": {"Access"},
    "tffs.vfs.stamp": {"Stamp"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _SENDABLE.get(module, ()):
            cause = f"a rank sent a {module}.{name}; all ranks must run one version of tffs"
            raise errors.InvalidArgumentError(cause)
        return super().find_class(module, name)


class _Failure(NamedTuple):
    rank: int
    kind: str
    """The name of a class in `errors`."""
    cause: str
    path: str | None = None
    tensor: str | None = None

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        if not isinstance(error, errors.TffsError):
            return cls(rank, "AbortedError", f"{type(error).__name__}: {error}")
        kind = next(one for one in type(error).__mro__ if one.__module__ == errors.__name__)
        return cls(rank, kind.__name__, error.cause, error.path, error.tensor)

    def as_error(self) -> errors.TffsError:
        kind: type[errors.TffsError] = getattr(errors, self.kind)
        return kind(f"on rank {self.rank}, {self.cause}", self.path, self.tensor)


class Meeting:
    """Every rank alternates `gather` and `reply`. An exception inside `with` reaches them all.

    Make it on the caller's thread, which keeps the calls in order; any thread may then hold it.
    """

    def __init__(self, mailbox: Mailbox, timeout: float) -> None:
        """`timeout` is how long to wait for a rank that has not yet made the call."""
        self.is_leader, self.rank, self.size = mailbox.rank == 0, mailbox.rank, mailbox.size
        self.purpose = ""
        """Describes the call. Ranks whose descriptions differ are refused."""
        self.received: list[Any] = []
        """On rank 0, the last round's messages from the ranks that did not fail."""
        self._mailbox, self._session = mailbox, mailbox.session
        self._number = next(self._session.calls)
        self._timeout, self._silence = timeout, min(timeout, _MAX_SILENCE_SECONDS)
        self._round = self._sent = 0
        self._has_been_told = False  # Whether rank 0 has replied with a failure.
        self._lost: set[int] = set()
        self._keys: list[str] = []
        self._own_error: Exception | None = None
        self._relayed: tuple[BaseException, _Failure] | None = None
        if self.is_leader:
            self._session.shared_name = self._session.own_name
        self._is_over = threading.Event()
        self._heart = None
        if self.size > 1:
            self._heart = threads.start(self._beat, "tffs-heartbeat", daemon=True)

    def gather(self, work: Callable[[], _Message]) -> list[_Message]:
        """Runs `work` on each rank. Rank 0 gets all the results, or raises the first failure.

        The other ranks get an empty list, and learn from `reply` what became of their failure.
        """
        self._own_error = None
        try:
            own: Any = work()
        except Exception as error:
            own, self._own_error = _Failure.of(self.rank, error), error
        if not self.is_leader:
            self._join()
            self._send(self._key(self._round, self.rank), (self.purpose, own))
            self._sent = self._round + 1
            return []
        messages = [(self.purpose, own), *self._collect(self._round)]
        self.received = [one for _, one in messages if not isinstance(one, _Failure)]
        if self._own_error:
            raise self._own_error
        for rank, (purpose, message) in enumerate(messages):
            if isinstance(message, _Failure):
                self._relayed = message.as_error(), message
                raise self._relayed[0]
            if purpose != self.purpose:
                raise errors.InvalidArgumentError(
                    f"rank 0 called {self.purpose}, but rank {rank} called {purpose}; "
                    "every rank must make the same calls, in the same order"
                )
        return self.received

    def reply(self, message: Any = None) -> Any:
        """Returns rank 0's `message` on every rank."""
        key = self._key(self._round, "reply")
        if self.is_leader:
            self._send(key, message)
        else:
            message = self._wait({0: key}).get(0)
            if self._lost:
                raise self._silent(0).as_error()
        self._round += 1
        if isinstance(message, _Failure) and not self.is_leader:
            self._has_been_told = True
            if self._own_error and message.rank == self.rank:
                raise self._own_error
            raise message.as_error() from self._own_error
        return message

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """As `with meeting`, but only an exception ends the meeting."""
        try:
            yield
        except BaseException as error:
            self._leave(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        failure = _Failure(self.rank, "AbortedError", "the call has ended")
        if self._relayed and self._relayed[0] is error:
            failure = self._relayed[1]
        elif error is not None:
            failure = _Failure.of(self.rank, error)
        may_wait = isinstance(error, Exception | None)  # Ctrl-C must not wait for anyone.
        try:
            with contextlib.suppress(errors.TffsError):  # The outcome is settled already.
                if self.is_leader:
                    if error is not None:
                        self.reply(failure)
                    if may_wait:
                        self._collect(self._round)
                        self._stop_beating()
                        self._clean_up()
                elif self._session.shared_name or (may_wait and not self._lost):
                    self._join()
                    self._stop_beating()
                    is_early = error is not None and not self._has_been_told
                    for number in range(self._sent, self._round + 1 + is_early):
                        self._send(self._key(number, self.rank), (self.purpose, failure))
        finally:
            self._stop_beating()
            self._own_error = self._relayed = None

    def _clean_up(self) -> None:
        """A rank that was given up on may still come, and must then find the failure."""
        if not self._lost:
            slots = itertools.product([*range(self._round), "beat"], range(self.size))
            for key in {*self._keys, *itertools.starmap(self._key, slots)}:
                self._mailbox.delete(key)

    def _key(self, *parts: object) -> str:
        return ".".join(map(str, ["tffs", self._session.shared_name, self._number, *parts]))

    def _send(self, key: str, message: Any) -> None:
        """The first part goes last, and starts with the number of parts."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        first, *rest = (data[at : at + _PART_SIZE] for at in range(0, len(data), _PART_SIZE))
        for number, part in enumerate(rest):
            self._mailbox.put(f"{key}.{number}", part)
        self._mailbox.put(key, len(rest).to_bytes(4) + first)
        self._keys += [key, *(f"{key}.{number}" for number in range(len(rest)))]

    def _decode(self, key: str, first: bytes) -> Any:
        keys = [f"{key}.{number}" for number in range(int.from_bytes(first[:4]))]
        parts = [first[4:], *(self._mailbox.get(one) or b"" for one in keys)]
        self._keys += [key, *keys]
        return _Unpickler(io.BytesIO(b"".join(parts))).load()

    def _collect(self, number: int) -> list[tuple[str, Any]]:
        """Returns each other rank's purpose and message of one round."""
        others = range(1, self.size)
        found = self._wait({r: self._key(number, r) for r in others if r not in self._lost})
        self._session.answered.update(found)
        return [found.get(rank) or ("", self._silent(rank)) for rank in others]

    def _join(self) -> None:
        session = self._session
        if session.shared_name is None:
            self._mailbox.put(f"tffs.question.{self.rank}", session.own_name.encode())
            session.shared_name = self._wait({0: f"tffs.answer.{session.own_name}"}).get(0)
            if session.shared_name is None:
                raise self._silent(0).as_error()

    def _answer(self, rank: int) -> None:
        """Tells a rank the shared name. The question may be that of a process since replaced.

        The answer is never deleted, since another of the rank's calls may be waiting for it too.
        """
        has_name = rank in self._session.answered
        if not has_name and (asker := self._mailbox.get(f"tffs.question.{rank}")):
            self._send(key := f"tffs.answer.{asker.decode()}", self._session.shared_name)
            self._keys.remove(key)

    def _wait(self, keys: dict[int, str]) -> dict[int, Any]:
        """Returns the message under each rank's key, and adds those that fall silent to `_lost`.

        A long gap between two checks counts as a short one. This process was frozen then, as by
        SIGSTOP or a VM's migration, and the others may have been too.
        """
        started = checked = time.monotonic()
        interval, listened = self._silence / _BEATS_PER_SILENCE, 0.0
        heard: dict[int, tuple[bytes | None, float]] = dict.fromkeys(keys, (None, listened))
        found = {}
        while True:
            now = time.monotonic()
            if is_check_due := now - checked > interval:
                listened += min(now - checked, 2 * interval)
                checked = now
            for rank, (last_beat, heard_at) in list(heard.items()):
                if (first := self._mailbox.get(keys[rank])) is not None:
                    found[rank] = self._decode(keys[rank], first)
                    del heard[rank]
                    continue
                if self.is_leader:
                    self._answer(rank)
                if not is_check_due:
                    continue
                beat = self._mailbox.get(self._key("beat", rank))
                patience = self._silence if beat or self._has_met else self._timeout
                if beat != last_beat:
                    heard[rank] = beat, listened
                elif listened - heard_at > patience:
                    self._lost.add(rank)
                    del heard[rank]
            if not heard:
                return found
            pause = max(_MIN_POLL_SECONDS, (now - started) / 50, self.size * _POLL_SECONDS_PER_RANK)
            time.sleep(min(pause, _MAX_POLL_SECONDS))

    @property
    def _has_met(self) -> bool:
        return bool(self.received) if self.is_leader else self._round > 0

    def _silent(self, rank: int) -> _Failure:
        cause = (
            f"nothing has been heard for too long, so it has died or did not call {self.purpose}; "
            "every rank must make the same calls, and `timeout` sets how late one may be"
        )
        return _Failure(rank, "DeadlineExceededError", cause)

    def _beat(self) -> None:
        for count in itertools.count():
            if self._is_over.wait(self._silence / _BEATS_PER_SILENCE):
                return
            if self._session.shared_name:
                with contextlib.suppress(errors.TffsError):  # The call itself will meet it.
                    self._mailbox.put(self._key("beat", self.rank), b"%d" % count)

    def _stop_beating(self) -> None:
        self._is_over.set()
        if self._heart:
            self._heart.join()
