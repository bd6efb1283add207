"""`tffs verify`."""

import click

from tffs import checkpoint
from tffs.cli import output


@click.command("verify")
@click.argument("path")
@output.json_option
@click.pass_context
def command(context: click.Context, path: str, as_json: bool) -> None:
    """Check every byte of a checkpoint. Exit status 1 if any is damaged."""
    faults = checkpoint.verify(path)
    if as_json:
        listed = [{"file": f.path, "tensor": f.tensor, "cause": f.cause} for f in faults]
        output.print_json({"ok": not faults, "faults": listed})
    else:
        for fault in faults:
            click.echo(output.printable(str(fault)))
        click.echo(output.counted(len(faults), "fault") if faults else "OK: no faults")
    context.exit(1 if faults else 0)
