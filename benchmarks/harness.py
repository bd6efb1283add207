"""Timing tffs and its peers in turn, so that drift in the machine hits all of them alike."""

import gc
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    """One measurement. Lower is better on both sides, so a ratio above 1 is in our favour."""

    job: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    """The least ratio that we aim for."""
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.ours else float("inf")


def best_times(
    contenders: Mapping[str, Callable[[], object]],
    repeat: int = 5,
    before: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each contender's best time. `before` runs ahead of every timed call, off the clock."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeat):
        for name, contender in contenders.items():
            before()
            gc.collect()
            start = time.perf_counter()
            result = contender()
            best[name] = min(best[name], time.perf_counter() - start)
            del result
    return best


def compare(
    job: str,
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    targets: Mapping[str, float] | None = None,
    repeat: int = 5,
    before: Callable[[], object] = lambda: None,
) -> list[Row]:
    """One row for each peer."""
    best = best_times({"tffs": ours, **peers}, repeat, before)
    return [Row(job, best["tffs"], peer, best[peer], (targets or {}).get(peer)) for peer in peers]


def empty(folder: Path) -> None:
    """Leaves an empty folder, and no write of an earlier round still on its way to the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def within(job: str, measured: float, bound: float, unit: str) -> Row:
    """A row that holds a count or an amount of memory against its bound."""
    return Row(job, measured, "bound", bound, 1.0, unit)
