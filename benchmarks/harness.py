"""Timing contenders in turn, each in its own process, so that drift hits all of them alike."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

PEERS_FOLDER = Path(sys.prefix, "peers")
"""Where `make bench-peers` puts the packages that tffs must not see, as botocore adopts awscrt."""

Figures = dict[str, float]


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


def amount(value: float, unit: str) -> str:
    if unit == "s":
        return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"
    if unit == "x":
        return f"{value:.2f}x"
    return f"{value:.2f} {unit}" if unit == "s/GB" else f"{value:,.0f} {unit}"


@dataclass(frozen=True)
class Library:
    module: str
    """Its module in `benchmarks.jobs`."""
    needs: str | None = None
    """An optional package, without which its rows are skipped."""
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __call__(self, function: str, *arguments: object) -> "Contender":
        return Contender(self, function, arguments)

    @property
    def is_installed(self) -> bool:
        places = [*sys.path, str(PEERS_FOLDER)]
        return self.needs is None or PathFinder.find_spec(self.needs, places) is not None


@dataclass(frozen=True)
class Contender:
    library: Library
    function: str
    arguments: Sequence[object]


class Worker:
    def __init__(self, library: Library) -> None:
        peers = {"PYTHONPATH": str(PEERS_FOLDER)} if library.needs else {}
        self._name = library.module
        self._process = subprocess.Popen(
            [library.python, "-P", Path(__file__).with_name("worker.py")],
            env={**os.environ, **peers, **library.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, *command: object) -> Figures:
        print(json.dumps(command, default=str), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"the process of {self._name} failed")
        return json.loads(answer)

    def dismiss(self) -> None:
        """The end of its input makes the process exit."""
        self._process.stdin.close()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self.dismiss()
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:
                self._process.kill()


class Workers:
    """Starts a fresh process for each contender, but keeps TensorFlow's, which starts slowly."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._tensorflow: Worker | None = None

    @contextlib.contextmanager
    def prepared(self, contender: Contender) -> Iterator[Worker]:
        is_kept = contender.library.module == "tensorflow"
        worker = self._tensorflow if is_kept else None
        if worker is None:
            worker = Worker(contender.library)
        if is_kept:
            self._stack.callback(worker.close)
            self._tensorflow = None
        try:
            worker.ask(
                "prepare", contender.library.module, contender.function, *contender.arguments
            )
            yield worker
            if is_kept:
                worker.ask("forget")
                self._tensorflow = worker
        finally:
            if not is_kept:
                worker.close()

    def once(self, contender: Contender, mode: str = "idle") -> Figures:
        with self.prepared(contender) as worker:
            return worker.ask(mode)

    def best(
        self,
        contenders: Mapping[str, Contender],
        modes: Sequence[str],
        rounds: int,
        before: Callable[[], object],
    ) -> dict[tuple[str, str], Figures]:
        """The figures of the fastest round, by contender and mode. `before` precedes each call."""
        runs: dict[tuple[str, str], list[Figures]] = {}
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(self.prepared(c)) for name, c in contenders.items()
            }
            for mode in [*modes] * rounds:
                for name, worker in workers.items():
                    before()
                    runs.setdefault((name, mode), []).append(worker.ask(mode))
        return {key: min(runs[key], key=lambda run: run["seconds"]) for key in runs}
