"""`tffs edit`."""

from collections import Counter
from typing import Any

import click

from tffs import errors, gfile
from tffs.checkpoint import Change, edit, load_checkpoint
from tffs.cli import options, output, progress


@click.command(
    "edit",
    epilog=options.examples(
        "edit run/ckpt-1000 export/model --strip-optimizer --cast bfloat16",
        "edit old/model new/model --drop 'adam_[mv]$' --rename '^bert/' encoder/",
        "edit base/model mixed/model --take '^head/' --from tuned/model",
        "edit run/ckpt-1000 --in-place --max-shard-size 2GB",
    ),
)
@click.argument("source", type=options.PATH)
@click.argument("destination", type=options.PATH, required=False)
@options.select
@click.option("--drop", multiple=True, metavar="REGEX", help="Leave out tensors. Repeatable.")
@click.option("--strip-optimizer", is_flag=True, help="Leave out what only optimizers use.")
@click.option(
    "--use-moving-averages", is_flag=True, help="Give each weight its moving average's values."
)
@click.option("--take", multiple=True, metavar="REGEX", help="Tensors to take. Repeatable.")
@click.option("--from", "take_from", type=options.PATH, help="The checkpoint to take them from.")
@click.option(
    "--rename", nargs=2, multiple=True, metavar="REGEX NEW", help="Replace in names. Repeatable."
)
@click.option(
    "--cast", multiple=True, metavar="[REGEX=]DTYPE", help="Cast all or some floats. Repeatable."
)
@options.max_shard_size
@click.option("--in-place", is_flag=True, help="Replace SOURCE, atomically.")
@options.force
@options.dry_run
@output.json_option
def command(
    source: str, destination: str | None, in_place: bool, as_json: bool, **edits: Any
) -> None:
    """Drop, replace, rename, cast and re-shard tensors.

    An object graph is kept true, so that TensorFlow restores the result. Names that collide, and
    patterns that match nothing, are errors.
    """
    if in_place == (destination is not None):
        raise click.UsageError("give either DESTINATION or --in-place")
    if bool(edits["take"]) != (edits["take_from"] is not None):
        raise click.UsageError("--take and --from go together")
    if in_place and gfile.isdir(source) and not gfile.exists(f"{source}.index"):
        source = _export_in(source)
    cast = {pattern: dtype for pattern, _, dtype in (one.rpartition("=") for one in edits["cast"])}
    target, dry_run = source if destination is None else destination, edits["dry_run"]
    edits |= {"cast": cast or None, "overwrite": edits["overwrite"] or in_place}
    with progress.bar("Writing") as report:
        written, changes = edit(source, target, progress=report, **edits)
    listed = [
        {
            "before": output.tensor_json(one.before),
            "after": output.tensor_json(one.after),
            "replaced": one.replaced,
        }
        for one in (changes if as_json else ())
    ]
    if not as_json and changes:
        if dry_run:
            rows = [(one.readable_name, one.describe()) for one in changes]
            output.print_table(("name", "change"), rows)
            click.echo()
        click.echo(_summary(changes))
    verb = "Would write" if dry_run else "Wrote"
    output.print_written(written, as_json, verb, dry_run=dry_run, changes=listed)


def _export_in(folder: str) -> str:
    """Returns a folder's model file. A run's latest checkpoint changes, so it must be named."""
    with load_checkpoint(folder) as reader:
        if reader.format in ("V1", "V2"):
            cause = "--in-place needs the exact prefix of a V2 checkpoint; `tffs list` shows them"
            raise errors.InvalidArgumentError(cause, folder)
        return reader.prefix


def _summary(changes: list[Change]) -> str:
    counts = Counter[str]()
    for one in changes:
        counts["dropped"] += one.after is None
        counts["set to their moving averages"] += "averaged" in one.replaced
        counts["taken"] += "taken" in one.replaced
        if one.after:
            names = one.readable_name, one.before.name
            counts["renamed"] += names != (one.new_readable_name, one.after.name)
            counts["cast"] += one.before.dtype is not one.after.dtype
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
