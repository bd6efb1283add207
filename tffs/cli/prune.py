"""`tffs prune`."""

from typing import Any

import click

from tffs.checkpoint import Retention, prune
from tffs.cli import options, output
from tffs.cli.listing import saved_json

_COUNT = click.IntRange(1)


@click.command(
    "prune",
    epilog=options.examples(
        "prune run --keep 3 --dry-run",
        "prune s3://bucket/run --keep 1 --keep-best 2 --metric loss --mode min",
    ),
)
@click.argument("directory", type=options.PATH)
@click.option("--keep", "max_to_keep", type=_COUNT, metavar="N", help="The N highest steps.")
@click.option(
    "--keep-every-steps", "keep_every_n_steps", type=_COUNT, metavar="N", help="Multiples of N."
)
@click.option(
    "--keep-every-hours", "keep_every_n_hours", type=float, metavar="H", help="One every H hours."
)
@click.option("--keep-best", type=_COUNT, metavar="N", help="The N best, by --metric and --mode.")
@click.option("--metric", "best_metric", metavar="NAME", help="A metric that the manager saved.")
@click.option("--mode", "best_mode", type=click.Choice(["min", "max"]), help="Which end is best.")
@click.option(
    "--include-preserved",
    is_flag=True,
    help="Also judge those that TensorFlow's state file no longer lists.",
)
@click.option(
    "--include-managed",
    is_flag=True,
    help="Also judge the best and the milestones that the run's manager keeps.",
)
@options.dry_run
@output.json_option
def command(
    directory: str,
    include_preserved: bool,
    include_managed: bool,
    dry_run: bool,
    as_json: bool,
    **rules: Any,
) -> None:
    """Delete the checkpoints that no rule keeps.

    The latest always stays, as does any that is set aside, damaged or unreadable.
    """
    if len({rules[name] is None for name in ("keep_best", "best_metric", "best_mode")}) > 1:
        raise click.UsageError("--keep-best, --metric and --mode go together")
    retention = Retention(
        keep_preserved=not include_preserved, keep_managed=not include_managed, **rules
    )
    if retention.keeps_all:
        raise click.UsageError("say what to keep, for example with --keep 3")
    verdicts = prune(directory, retention, dry_run=dry_run)
    if as_json:
        listed = [saved_json(saved) | {"kept_for": reasons} for saved, reasons in verdicts]
        output.print_json({"dry_run": dry_run, "checkpoints": listed})
        return
    deleted = "to delete" if dry_run else "deleted"
    rows = [(saved.name, "kept" if why else deleted, ", ".join(why)) for saved, why in verdicts]
    output.print_table(("name", "verdict", "why"), rows)
    kept = sum(bool(reasons) for _, reasons in verdicts)
    if rows:
        click.echo()
    click.echo(f"{len(verdicts) - kept:,} {deleted}, {kept:,} kept")
