"""How every command behaves as a process: pipes, signals, terminals and names."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import click
import numpy as np
import pytest

from tests.support.tools import COMMAND, contents, error, noise, process, report, run
from tffs import checkpoint
from tffs.cli.group import COMMANDS
from tffs.runtime import buffers

SLOW = """
import sys, time
from tffs import cli
from tffs.vfs import parts
reserve = parts.PartWriter.reserve
def slow(self, size):
    if self.tell() > 1000:
        print("writing", flush=True)
        time.sleep(float(sys.argv[0]))
    return reserve(self, min(size, 20_000))
parts.PartWriter.reserve = slow
del sys.argv[0]
cli.main()
"""
"""Runs the command with a disk that stalls, for the seconds in the first argument, after 1 KB."""


def in_terminal(*command):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"demo", "plugins"}))
def test_help_has_examples(name):
    text = run(name, "--help").stdout
    assert f"  tffs {name} " in text.partition("Examples:")[2]
    assert max(map(len, text.splitlines())) <= 80


def test_names_stay_text():
    name = "[red]a\x1b[2J\n\x9b\u202e:smile:"
    checkpoint.save("m", {name: np.float32("nan"), "s": name}, metadata={name: name})
    checkpoint.save("other", {"w": 1})
    escaped = r"[red]a\x1b[2J\n\x9b\u202e:smile:"
    for text in (
        run("inspect", "m").stdout,
        run("inspect", "m", "--tree").stdout,
        run("show", "m", name).stdout + run("show", "m", "s").stdout,
        run("stats", "m", status=1).stdout,
        run("diff", "m", "other", status=1).stdout,
        run("edit", "m", "out", "--drop", "red", "-n").stdout,
        run("inspect-checkpoint", "--file_name=m", "--all_tensors").stdout,
        error("average", "m", "other", "-o", "out"),
    ):
        assert escaped in text and text.replace("\n", "").isprintable()
    assert report("inspect", "m")["tensors"][0]["name"] == name


def test_a_closed_pipe_is_quiet():
    checkpoint.save("m", {f"tensor_{number}": np.array(1) for number in range(20_000)})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "inspect", "m"], **pipes) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 128 + signal.SIGPIPE)


def test_inspect_imports_nothing_heavy(saved):
    imported = process("inspect", saved, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.split()[-1] for line in imported.decode().splitlines()}
    assert "numpy" in modules
    assert not modules & {"rich", "ml_dtypes", "fsspec", "s3fs", "tensorflow"}


@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        (signal.SIGINT, "edit m --in-place --max-shard-size 30KB"),
        (signal.SIGTERM, "average m m -o out"),
        (signal.SIGINT, "convert m out.safetensors --max-shard-size 100"),
        (signal.SIGTERM, "convert m out.npz"),
        (signal.SIGINT, "cp m out"),
        (signal.SIGTERM, "fs cp m.data-00000-of-00001 out"),
    ],
)
def test_a_signal_leaves_no_partial_result(number, arguments):
    checkpoint.save("m", {"a": noise(20), "b": noise(90_000)})
    before = contents(".")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = f"import signal; signal.signal(2, signal.default_int_handler)\n{SLOW}"
    with subprocess.Popen([sys.executable, "-c", script, "60", *arguments.split()], **pipes) as job:
        assert job.stdout.readline() == b"writing\n"
        assert contents(".") != before
        job.send_signal(number)
        assert (job.stderr.read(), job.wait()) == (b"", 128 + number)
    assert contents(".") == before


def test_colour_and_progress_only_in_a_terminal():
    checkpoint.save("m", {"long_name_" * 7: noise(9000)})
    slow_copy = sys.executable, "-c", SLOW, "1.5", "cp", "m", "out", "--force"
    assert "Copying" in in_terminal(*slow_copy)
    assert subprocess.run(slow_copy, capture_output=True).stderr == b""
    shown = in_terminal(*COMMAND, "stats", "m")
    assert "\x1b[32m" in shown and "long_name_" * 7 + "\r\n" in shown
    assert "\x1b" not in process("stats", "m").stdout.decode()


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_tools_progress_rises_to_the_total(name):
    for source in "run/a", "run/b.npz":
        checkpoint.save(source, {"big": np.ones(5 << 20, "f4"), "small": np.ones(3, "f4")})
    for call in (
        partial(checkpoint.convert, "run/a", name),
        partial(checkpoint.edit, "run/a", name, cast="float16", overwrite=True),
        partial(checkpoint.average, ["run/a", "run/b.npz"], name, overwrite=True),
    ):
        told = []
        call(progress=lambda *counts, told=told: told.append(counts))
        total = (20 << 20) + 12
        assert told == sorted(told) and told[0] < (20 << 20, 0) and told[-1] == (total, total)


@pytest.mark.parametrize(("path", "total"), [("run/a", 40 << 20), ("run", 80 << 20)])
def test_the_progress_of_verify_covers_each_checkpoint_that_opens(path, total):
    for source in "run/a", "run/b.safetensors", "run/cut":
        checkpoint.save(source, {"big": np.ones(40 << 20, "u1")})
    os.truncate("run/cut.index", 10)
    told = []
    faults = checkpoint.verify(path, progress=lambda *counts: told.append(counts))
    assert len(faults) == (path == "run")
    assert told == sorted(told) and told[0] < (40 << 20, 0) and told[-1] == (total, total)


def test_a_missing_argument_lists_its_choices_on_lines():
    assert "Choose from:\n\tbash" in run("completion", status=2).stderr


def test_a_reader_converts_to_a_dict():
    with checkpoint.load_checkpoint(checkpoint.save("m", {"w1": 1, "w2": 2})) as reader:
        assert dict(reader) == {"w1": 1, "w2": 2}


def test_shell_completion(saved):
    assert "_TFFS_COMPLETE" in run("completion", "zsh").stdout
    for words, expected in {
        "co": "convert completion",
        f"show {saved} dense/k": "dense/kernel",
    }.items():
        asked = {"COMP_WORDS": f"tffs {words}", "COMP_CWORD": str(len(words.split()))}
        found = process(env=os.environ | asked | {"_TFFS_COMPLETE": "bash_complete"}).stdout
        assert found.decode().replace("plain,", "").split() == expected.split()


@pytest.mark.parametrize(
    "arguments",
    [
        "stats m",
        "diff m m",
        "edit m out --cast float16",
        "average m m -o out",
        "convert m out.safetensors",
        "convert m out.npz",
    ],
)
def test_no_tensor_is_in_memory_whole(arguments, monkeypatch):
    monkeypatch.setattr(buffers, "empty_array", np.empty)  # Which tracemalloc can see.
    checkpoint.save("m", {"w": noise(1000, 1000)})
    run(*arguments.replace("out", "warm").split())
    tracemalloc.start()
    try:
        run(*arguments.split())
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_summaries_fit_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
    adapted = run("plugins").stdout.partition("\n\n")[2].splitlines()
    assert len(adapted) > 1 and max(map(len, adapted)) <= 80


def test_long_notes_and_metrics_fit_80_columns():
    manager = checkpoint.CheckpointManager("runs/a_rather_long_experiment_name")
    for step in (1000, 2000):
        manager.save(step, {"w": noise(2)}, metrics={f"metric_{n}": 1 / 3 for n in range(6)})
    manager.rollback(1000)
    os.remove(f"{manager.directory}/ckpt-2000.data-00000-of-00001")
    lines = click.unstyle(in_terminal(*COMMAND, "list", "runs")).splitlines()
    assert max(map(len, lines)) <= 80
    assert "is missing" in " ".join(lines) and "metric_5=0.3333" in " ".join(lines)


def test_a_preview_takes_a_path():
    assert checkpoint.preview(checkpoint.save("m", {"w": [1, 2, 3]}), "w", slice(2)) == "[1 2]"


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_deleting_inside_an_archive_is_refused_in_plain_words(kind):
    checkpoint.save("run/ckpt-1", {"w": 1})
    shutil.make_archive("all", kind, base_dir="run")
    for words in (
        ["rm", f"all.{kind}/run/ckpt-1"],
        ["prune", f"all.{kind}/run", "--keep", "1"],
        ["prune", f"all.{kind}", "--keep", "1"],
    ):
        assert "nothing can be deleted inside an archive" in error(*words)
