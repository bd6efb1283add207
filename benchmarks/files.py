"""Each call of `tffs.gfile` beside the same call of `tf.io.gfile`."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, best_times
from tffs import gfile

LARGE = 128 << 20
LINES = 100_000
CALLS = 300

Job = Callable[[Any], object]
"""Takes a gfile module."""


def _row(name: str, job: Job, calls: int = 1, before: Callable[[], object] = lambda: None) -> Row:
    import tensorflow as tf

    peer = tf.io.gfile
    best = best_times({"tffs": lambda: job(gfile), "tf": lambda: job(peer)}, 7, before)
    return Row(name, best["tffs"] / calls, "tf.io.gfile", best["tf"] / calls, 1.0)


def _each(function: str, arguments: list[tuple[Any, ...]]) -> Job:
    def job(module: Any) -> None:
        call = getattr(module, function)
        for one in arguments:
            call(*one)

    return job


def _fill(directory: Path, files: int, size: int = 100) -> None:
    directory.mkdir(parents=True)
    for number in range(files):
        (directory / f"{number}.txt").write_bytes(bytes(size))


def _queries(workdir: Path) -> Iterator[Row]:
    for number in range(20):
        _fill(workdir / f"tree/{number}", 50)
    tree, folder = f"{workdir}/tree", f"{workdir}/tree/0"
    file, missing = f"{folder}/0.txt", f"{folder}/missing"
    for function, remark, arguments, calls in [
        ("exists", "a file", (file,), 3000),
        ("exists", "missing", (missing,), 3000),
        ("isdir", "a directory", (folder,), 3000),
        ("isdir", "missing", (missing,), 3000),
        ("stat", "a file", (file,), 3000),
        ("mkdir", "present", (folder,), 3000),
        ("makedirs", "present", (folder,), 3000),
        ("listdir", "50 names", (folder,), 300),
        ("glob", "no wildcard", (file,), 3000),
        ("glob", "220 of 1,000 files", (f"{tree}/*/1*.txt",), 5),
        ("join", "3 parts", (tree, "a", "b"), 3000),
        ("get_registered_schemes", "all", (), 3000),
    ]:
        yield _row(f"{function}: {remark}", _each(function, [arguments] * calls), calls)
    yield _row("walk: 1,000 files", lambda module: list(module.walk(tree)))


def _changes(workdir: Path) -> Iterator[Row]:
    folder = workdir / "changes"

    def reset() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        _fill(folder, CALLS)

    old = [f"{folder}/{number}.txt" for number in range(CALLS)]
    new = [f"{folder}/new-{number}" for number in range(CALLS)]
    for function, remark, arguments in [
        ("mkdir", "new", list(zip(new))),
        ("makedirs", "3 new levels", [(f"{path}/a/b",) for path in new]),
        ("copy", "100 bytes", list(zip(old, new, strict=True))),
        ("copy", "100 bytes over a file", [(old[0], path, True) for path in old[1:]]),
        ("rename", "a file", list(zip(old, new, strict=True))),
        ("remove", "a file", list(zip(old))),
        ("rmtree", f"{CALLS} files", [(str(folder),)]),
    ]:
        yield _row(f"{function}: {remark}", _each(function, arguments), len(arguments), reset)

    def write_small(module: Any) -> None:
        for path in new:
            with module.GFile(path, "w") as file:
                file.write("hello\n")

    def read_small(module: Any) -> None:
        for path in old:
            with module.GFile(path) as file:
                file.read()

    yield _row("GFile: open, write 6 bytes, close", write_small, CALLS, reset)
    yield _row("GFile: open, read 100 bytes, close", read_small, CALLS)


def _on_file(path: Path, mode: str, use: Callable[[Any], object]) -> Job:
    def job(module: Any) -> object:
        with module.GFile(str(path), mode) as file:
            return use(file)

    return job


def _repeat(method: str, calls: int, *arguments: object) -> Callable[[Any], object]:
    return _each(method, [arguments] * calls)


def _contents(workdir: Path) -> Iterator[Row]:
    text, large, out = workdir / "lines.txt", workdir / "large", workdir / "out"
    text.write_text("".join(f"line {number} of some ordinary text\n" for number in range(LINES)))
    data = os.urandom(LARGE)
    large.write_bytes(data)

    def clear() -> None:
        out.unlink(missing_ok=True)

    def hop(file: Any) -> None:
        for number in range(CALLS):
            file.seek(number * 7_919_993 % LARGE)
            file.read(100)

    for name, path, mode, use, calls in [
        ("iterate text, a line", text, "r", list, LINES),
        ("iterate bytes, a line", text, "rb", list, LINES),
        ("readline", text, "r", _repeat("readline", LINES), LINES),
        ("readlines, a line", text, "r", lambda file: file.readlines(), LINES),
        ("read 16 bytes", large, "rb", _repeat("read", LINES, 16), LINES),
        ("read 1 MiB", large, "rb", _repeat("read", 100, 1 << 20), 100),
        ("read 128 MiB", large, "rb", lambda file: file.read(), 1),
        ("seek and read 100 bytes", large, "rb", hop, CALLS),
        ("tell", large, "rb", _repeat("tell", LINES), LINES),
        ("size", large, "rb", _repeat("size", 3000), 3000),
        ("write a line", out, "w", _repeat("write", LINES, "a line of ordinary text\n"), LINES),
        ("write 128 MiB", out, "wb", lambda file: file.write(data), 1),
    ]:
        yield _row(f"GFile: {name}", _on_file(path, mode, use), calls, clear)
    yield _row("copy: 128 MiB", lambda module: module.copy(str(large), str(out)), 1, clear)


def _in_memory() -> Iterator[Row]:
    """With no system call to share, `ram://` shows the bare cost of Python beside C++."""
    url = "ram://benchmark"

    def write_and_read(module: Any) -> None:
        for _ in range(CALLS):
            with module.GFile(url, "w") as file:
                file.write("hello\n")
            with module.GFile(url) as file:
                file.read()

    yield _row("ram://: write and read back 6 bytes", write_and_read, CALLS)
    yield _row("ram://: stat", _each("stat", [(url,)] * 3000), 3000)


def run(workdir: Path) -> Iterator[Row]:
    yield from _queries(workdir)
    yield from _changes(workdir)
    yield from _contents(workdir)
    yield from _in_memory()
