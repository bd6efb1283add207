"""The register of cases, and what they share in a run: libraries, files and servers."""

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Contender, Figures, Library, Row, Workers
from benchmarks.servers import Servers

TFFS = Library("ours")
TENSORFLOW = Library("tensorflow")
SAFETENSORS = Library("safetensors")
BARE = Library("bare")
RUNAI = Library("runai", "runai_model_streamer")
OTHER_CHECKOUT = "other tffs"


class Case(NamedTuple):
    group: str
    run: Callable[["Bench"], Iterator[Row]]


CASES: dict[str, Case] = {}


def case(name: str, group: str, *arguments: object) -> Callable[[Callable], Callable]:
    """Registers `function(bench, *arguments)`, which yields rows."""

    def register(function: Callable) -> Callable:
        CASES[name] = Case(group, lambda bench: function(bench, *arguments))
        return function

    return register


class Timings(NamedTuple):
    """The best round of tffs and of each peer, by name and by mode."""

    figures: Mapping[tuple[str, str], Figures]

    def ours(self, figure: str = "seconds", mode: str = "idle") -> float:
        return self.figures["tffs", mode][figure]

    def rows(
        self,
        job: str,
        targets: Mapping[str, float] | None = None,
        mode: str = "idle",
        figure: str = "seconds",
        unit: str = "s",
        per: float = 1,
    ) -> Iterator[Row]:
        for (peer, its_mode), theirs in self.figures.items():
            if peer != "tffs" and its_mode == mode:
                ours, target = self.ours(figure, mode) / per, (targets or {}).get(peer)
                yield Row(job, ours, peer, theirs[figure] / per, target, unit)

    def cpu_rows(
        self, job: str, gigabytes: float, targets: Mapping[str, float] | None = None
    ) -> Iterator[Row]:
        return self.rows(f"{job}: client CPU", targets, "idle", "cpu", "s/GB", gigabytes)

    def busy_rows(self, job: str, targets: Mapping[str, float] | None = None) -> Iterator[Row]:
        yield from self.rows(f"{job}, busy", targets, "busy")
        yield from self.rows(f"{job}: the busy thread's slowdown", None, "busy", "slowdown", "x")


class Bench:
    """`other_python` has another tffs installed, which then runs each of our jobs as a peer."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack, other_python: str | None) -> None:
        self.folder = folder
        self.out = folder / "out"
        self.servers = Servers(folder, stack)
        self.workers = Workers(stack)
        self._other_python = other_python
        self._written: dict[tuple, str] = {}

    def sides(self, ours: Contender) -> dict[str, Contender]:
        if self._other_python is None:
            return {"tffs": ours}
        return {"tffs": ours, OTHER_CHECKOUT: self.as_writer(ours)}

    def as_writer(self, contender: Contender) -> Contender:
        """The other checkout writes what both read, since it may be the older one."""
        if contender.library != TFFS or self._other_python is None:
            return contender
        library = dataclasses.replace(contender.library, python=self._other_python)
        return dataclasses.replace(contender, library=library)

    def time(
        self,
        ours: Contender,
        peers: Mapping[str, Contender],
        rounds: int = 5,
        before: Callable[[], object] = lambda: None,
        modes: Sequence[str] = ("idle",),
    ) -> Timings:
        contenders = self.sides(ours)
        for name, peer in peers.items():
            if peer.library.is_installed:
                contenders[name] = peer
            else:
                print(f"Skipped {name}: `make bench-peers` installs it.", file=sys.stderr)
        return Timings(self.workers.best(contenders, modes, rounds, before))

    def within(
        self, job: str, bound: float, unit: str, ours: Contender, measure: Callable
    ) -> Iterator[Row]:
        """Holds `measure(contender)`, a count or an amount of memory, against its bound."""
        amounts = {name: measure(side) for name, side in self.sides(ours).items()}
        measured = amounts.pop("tffs")
        yield Row(job, measured, "bound", bound, 1, unit)
        for name, amount in amounts.items():
            yield Row(job, measured, name, amount, None, unit)

    def memory(self, job: str, bound: float, ours: Contender) -> Iterator[Row]:
        def measure(side: Contender) -> float:
            self.empty()
            return self.workers.once(side, "memory")["megabytes"]

        return self.within(job, bound, "MB", ours, measure)

    def written(self, library: Library, workload: str, how: str = "save", suffix: str = "") -> str:
        """The path of a workload on disk, which is written once in a run, in its own folder."""
        key = library, workload, how, suffix
        if key not in self._written:
            folder = self.folder / f"input-{len(self._written)}"
            folder.mkdir(exist_ok=True)
            path = f"{folder}/model{suffix}"
            if library.is_installed:
                self.workers.once(self.as_writer(library(how, path, workload)))
            self._written[key] = path
        return self._written[key]

    def empty(self) -> None:
        """Leaves `out` empty, and no write of an earlier round still on its way to the disk."""
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        os.sync()

    def cold(self, *paths: str) -> Callable[[], None]:
        """Returns a function that drops the paths' folders from the page cache."""
        return functools.partial(_drop_from_cache, [Path(path).parent for path in paths])


def touch_free_memory() -> None:
    """A virtual machine gives idle memory back to its host, and pays dearly to touch it again.

    Which contender paid would depend on how long the previous one took, so each starts after this.
    """
    np.ones(3 << 29, np.uint8)


def _drop_from_cache(folders: list[Path]) -> None:
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
