"""`tffs cp`."""

from typing import Any

import click

from tffs.checkpoint import copy, copy_run
from tffs.cli import options, output, progress


@click.command(
    "cp",
    epilog=options.examples(
        "cp run/ckpt-1000 s3://bucket/run/",
        "cp s3://bucket/run best/model",
        "cp --run run s3://bucket/backup",
    ),
)
@click.argument("source", type=options.PATH)
@click.argument("destination", type=options.PATH)
@click.option("-r", "--run", "is_run", is_flag=True, help="Copy all of a run's folder.")
@options.force
@output.json_option
def command(is_run: bool, as_json: bool, **rest: Any) -> None:
    """Copy a whole checkpoint, and verify the copy.

    DESTINATION is a prefix, a file of the same format, or a folder. A copy into another folder
    becomes the latest checkpoint there, if either folder has a state file. A SavedModel's folder is
    copied whole, and DESTINATION is then the new model's folder.

    Within one object store, the store makes the copy, and tffs reads none of the data.

    With --run, DESTINATION gets every step, the state file and all other files, and resumes the
    same step. Files that have arrived before are skipped, and `tffs verify` checks the copy.
    """
    with progress.bar("Copying") as report:
        result = (copy_run if is_run else copy)(progress=report, **rest)
    if is_run:
        output.print_copied(result, as_json)
    else:
        output.print_written(result, as_json, "Copied to")
