"""`tffs convert`."""

from typing import Any

import click

from tffs.checkpoint import convert
from tffs.cli import options, output, progress


@click.command(
    "convert",
    epilog=options.examples(
        "convert run/ckpt-1000 model.safetensors --max-shard-size 5GB",
        "convert model.safetensors.index.json s3://bucket/model",
        "convert old/model.ckpt new/model",
    ),
)
@click.argument("source", type=options.PATH)
@click.argument("destination", type=options.PATH)
@options.max_shard_size
@click.option("--keep-keys", is_flag=True, help="Keep TF2 keys rather than readable names.")
@click.option("--skip-unsupported", is_flag=True, help="Leave out what the format cannot hold.")
@options.force
@output.json_option
def command(as_json: bool, **rest: Any) -> None:
    """Convert between checkpoints, safetensors and .npz.

    DESTINATION ends in .safetensors or .npz, or else is the prefix of a V2 checkpoint.
    """
    with progress.bar("Converting") as report:
        written = convert(progress=report, **rest)
    output.print_written(written, as_json)
