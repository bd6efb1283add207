"""`tffs average`."""

from typing import Any

import click

from tffs.checkpoint import average
from tffs.cli import options, output, progress


@click.command(
    "average",
    epilog=options.examples(
        "average run/ckpt-800 run/ckpt-900 run/ckpt-1000 -o export/mean",
        "average base/model tuned/model -w 1 -w 3 -o export/blend",
    ),
)
@click.argument("sources", nargs=-1, required=True, type=options.PATH)
@click.option(
    "-o",
    "--output",
    "destination",
    required=True,
    type=options.PATH,
    help="A prefix, or an export's file.",
)
@click.option(
    "-w", "--weight", "weights", multiple=True, type=float, help="Once for each source, in order."
)
@options.max_shard_size
@options.force
@output.json_option
def command(weights: tuple[float, ...], as_json: bool, **rest: Any) -> None:
    """Average checkpoints, in wide precision.

    Each checkpoint counts once. Tensors that are not floating-point, and the metadata, come from
    the last source, or the highest step of a run.
    """
    with progress.bar("Averaging") as report:
        written = average(weights=weights or None, progress=report, **rest)
    output.print_written(written, as_json)
