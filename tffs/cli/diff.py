"""`tffs diff`."""

import sys
from typing import Any

import click

from tffs.checkpoint import Difference, diff
from tffs.cli import options, output, progress


@click.command(
    "diff",
    epilog=options.examples(
        "diff run/ckpt-1000 run/ckpt-2000 --sort change",
        "diff run/ckpt-1000 model.safetensors --ignore-dtype --rtol 0.01",
    ),
)
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--rtol", default=0.0, help="Tolerance for floats, relative to B's value.")
@click.option("--atol", default=0.0, help="Absolute tolerance for floats.")
@click.option("--ignore-dtype", is_flag=True, help="Compare numbers of different types by value.")
@click.option(
    "--sort",
    type=click.Choice(["name", "change", "cosine"]),
    default="name",
    help="By name, or with the most changed first.",
)
@options.select
@options.exclude
@options.keys
@output.json_option
def command(a: str, b: str, keys: bool, as_json: bool, **rest: Any) -> None:
    """Compare two checkpoints. Exit status 1 if they differ.

    It pairs tensors by their path through the model, and compares shapes, dtypes and values, in
    any format and slicing. NaN equals NaN. A tensor's change is |B - A| / |A|.
    """
    with progress.bar("Comparing") as report:
        differences, equal, prefixes, notes = diff(a, b, progress=report, **rest)
    if not as_json:
        output.say_which(a, prefixes[0])
        output.say_which(b, prefixes[1])
        output.print_notes(notes)
    if as_json:
        listed = [
            one._asdict() | {"a": output.tensor_json(one.a), "b": output.tensor_json(one.b)}
            for one in differences
        ]
        about = {"prefixes": prefixes, "notes": notes}
        output.print_json({"ok": not differences, "equal": equal, "differences": listed, **about})
    elif differences:
        rows = [_row(one, keys) for one in differences]
        output.print_table(("name", "change", "cosine", "difference"), rows, {"change", "cosine"})
        click.secho(f"\n{len(differences):,} different, {equal:,} equal", fg="red")
    else:
        click.secho(f"No differences in {output.counted(equal, 'tensor')}", fg="green")
    sys.exit(1 if differences else 0)


def _row(one: Difference, keys: bool) -> tuple[str, ...]:
    change = "" if one.relative_change is None else f"{one.relative_change:.3g}"
    cosine = "" if one.cosine is None else f"{one.cosine:.6f}"
    return one.name if keys else one.readable_name, change, cosine, one.describe()
