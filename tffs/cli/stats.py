"""`tffs stats`."""

import math
import sys
from typing import Any

import click

from tffs import errors, uri
from tffs.checkpoint import StepStats, TensorStats, run_stats, stats
from tffs.cli import options, output, progress
from tffs.cli.listing import name_and_step, notes

_LEVELS = " ▁▂▃▄▅▆▇█"
_MAX_LISTED = 10


@click.command(
    "stats",
    epilog=options.examples(
        "stats run/ckpt-1000", "stats s3://bucket/run --select kernel --json", "stats --run run"
    ),
)
@click.argument("path", type=options.PATH)
@click.option("-r", "--run", "is_run", is_flag=True, help="A line for each step in a folder.")
@options.select
@options.exclude
@options.keys
@output.json_option
def command(path: str, is_run: bool, keys: bool, as_json: bool, **patterns: Any) -> None:
    """Summarise each tensor's values. Exit status 1 on NaN or Inf.

    The figures and the histogram cover the finite values. With --run, it says where NaN and Inf
    first appear, and exits with 2 if a step cannot be read.
    """
    if is_run:
        sys.exit(_report_run(path, patterns, as_json))
    with progress.bar("Reading") as report:
        results = stats(path, progress=report, **patterns)
    if keys:
        results[:] = [one._replace(readable_name=one.info.name) for one in results]
    broken = [one for one in results if one.is_broken]
    if as_json:
        tensors = list(map(_as_json, results))
        output.print_json({"ok": not broken, "prefix": results.prefix, "tensors": tensors})
    else:
        output.say_which(path, results.prefix)
        header = "name", "min", "max", "mean", "std", "zeros", "NaN", "Inf", "histogram"
        output.print_table(header, list(map(_row, results)), header[1:-1])
        click.echo()
        for one in broken[:_MAX_LISTED]:
            position = list(one.first_non_finite or ())
            output.say(f"{one.readable_name}: first NaN or Inf at {position}")
        verdict = f"{len(broken):,} with NaN or Inf" if broken else "no NaN or Inf"
        counted = output.counted(len(results), "numeric tensor")
        click.secho(f"{counted}, {verdict}", fg="red" if broken else "green")
    sys.exit(1 if broken else 0)


def _report_run(path: str, patterns: dict[str, Any], as_json: bool) -> int:
    """Returns the exit status."""
    hidden: list[errors.TffsError] = []
    with progress.bar("Reading") as report:
        steps = run_stats(path, progress=report, onerror=hidden.append, **patterns)
    broken, unread = sum(bool(s.nans or s.infs) for s in steps), sum(bool(s.fault) for s in steps)
    if as_json:
        about = {"ok": not (broken or unread or hidden), "steps": [*map(_step_json, steps)]}
        for name, found in ("first_nan", steps.first_nans()), ("first_inf", steps.first_infs()):
            about[name] = [uri.redact(step.saved.prefix) for step in found]
        output.print_json(about)
    else:
        header = "name", "step", "rms", "max abs", "NaN", "Inf", "note"
        output.print_table(header, [_step_row(path, step) for step in steps], header[1:-1])
        click.echo()
        for step in steps.first_nans():
            _print_first("NaN", output.name_beneath(path, step.saved.prefix), step.with_nan)
        for step in steps.first_infs():
            _print_first("Inf", output.name_beneath(path, step.saved.prefix), step.with_inf)
        verdict = f"{broken:,} with NaN or Inf" if broken else "no NaN or Inf"
        verdict += f", {unread:,} unreadable" if unread else ""
        counted = output.counted(len(steps), "checkpoint")
        click.secho(f"{counted}, {verdict}", fg="red" if broken or unread else "green")
    output.fail_if_any(hidden)
    return 2 if unread else 1 if broken else 0


def _print_first(what: str, checkpoint: str, names: tuple[str, ...]) -> None:
    output.say(f"{what} first appears in {checkpoint}:")
    for name in names[:_MAX_LISTED]:
        click.echo(f"  {output.printable(name)}")
    if len(names) > _MAX_LISTED:
        click.echo(f"  and {len(names) - _MAX_LISTED:,} more")


def _step_row(path: str, step: StepStats) -> tuple[str, ...]:
    return (
        *name_and_step(path, step.saved),
        *("-" if x is None else _figure(x) for x in (step.rms, step.max_abs)),
        *(f"{count:,}" if count else "" for count in (step.nans, step.infs)),
        notes(step.saved, step.fault),
    )


def _step_json(step: StepStats) -> dict[str, Any]:
    saved, fields = step.saved, step._asdict()
    del fields["saved"]
    about = {"prefix": uri.redact(saved.prefix), "step": saved.step}
    return {**about, "set_aside": saved.is_set_aside, **fields}


def _row(one: TensorStats) -> tuple[str, ...]:
    figures = ("-" if x is None else _figure(x) for x in (one.min, one.max, one.mean, one.std))
    share = one.zeros / (one.info.size or 1)
    zeros = "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
    counts = one.histogram.counts if one.histogram and one.min != one.max else []
    if len(counts) > 10:  # Pairs of bins leave room for the name.
        counts = [sum(counts[at : at + 2]) for at in range(0, len(counts), 2)]
    bars = "".join(_LEVELS[math.ceil(8 * count / max(counts))] for count in counts)
    return one.readable_name, *figures, zeros, str(one.nans or ""), str(one.infs or ""), bars


def _figure(value: float) -> str:
    if abs(value) < 1e7 and (value == int(value) or abs(value) >= 100):
        return f"{value:.0f}"
    return f"{value:.3g}" if abs(value) >= 0.01 else f"{value:.1e}".replace("e-0", "e-")


def _as_json(one: TensorStats) -> dict[str, Any]:
    fields = one._asdict() | {"histogram": one.histogram and one.histogram._asdict()}
    return {**(output.tensor_json(fields.pop("info")) or {}), **fields}
