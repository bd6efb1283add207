"""`tffs list`."""

from typing import Any

import click

from tffs import errors, uri
from tffs.checkpoint import SavedCheckpoint, find_checkpoints
from tffs.cli import options, output, progress


@click.command("list", epilog=options.examples("list run", "list s3://bucket --json"))
@click.argument("directory", type=options.PATH)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Search a run's subfolders too.")
@output.json_option
def command(directory: str, recursive: bool, as_json: bool) -> None:
    """Find checkpoints in a folder or bucket.

    Subfolders are searched, unless the folder is itself a run of TensorFlow checkpoints.
    """
    unreadable: list[errors.TffsError] = []
    with progress.bar("Listing"):
        found = find_checkpoints(directory, recursive=recursive or None, onerror=unreadable.append)
    if as_json:
        listed = [
            saved_json(saved) | {"format": saved.source.format.name, "bytes": saved.nbytes}
            for saved in found
        ]
        output.print_json({"checkpoints": listed})
    else:
        _print(directory, found)
    output.fail_if_any(unreadable)


def _print(directory: str, found: list[SavedCheckpoint]) -> None:
    has_other_formats = any(saved.source.file_format for saved in found)
    rows = [
        (
            *name_and_step(directory, saved),
            output.human_time(saved.time),
            output.human_bytes(saved.nbytes or 0),
            saved.source.format.name if has_other_formats else "",
            notes(saved, saved.fault, " ".join(f"{n}={v:.4g}" for n, v in saved.metrics.items())),
        )
        for saved in found
    ]
    output.print_table(("name", "step", "saved", "size", "format", "notes"), rows, {"step", "size"})
    total = f", {output.human_bytes(sum(saved.nbytes or 0 for saved in found))}" if found else ""
    click.echo(("\n" if found else "") + output.counted(len(found), "checkpoint") + total)


def name_and_step(directory: str, saved: SavedCheckpoint) -> tuple[str, str]:
    step = "" if saved.step is None else str(saved.step)
    return output.name_beneath(directory, saved.prefix), step


def notes(saved: SavedCheckpoint, *others: str | None) -> str:
    return "; ".join(filter(None, ["set aside" if saved.is_set_aside else "", *others]))


def saved_json(saved: SavedCheckpoint) -> dict[str, Any]:
    return {
        "prefix": uri.redact(saved.prefix),
        "step": saved.step,
        "time": saved.time,
        "metrics": dict(saved.metrics),
        "preserved": saved.is_preserved,
        "set_aside": saved.is_set_aside,
        "fault": saved.fault,
    }
