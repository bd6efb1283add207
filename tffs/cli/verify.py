"""`tffs verify`."""

from collections import defaultdict

import click

from tffs import errors, uri
from tffs.checkpoint import verify_each
from tffs.cli import options, output, progress


@click.command(
    "verify", epilog=options.examples("verify run/ckpt-1000", "verify s3://bucket/run --json")
)
@click.argument("path", type=options.PATH)
@output.json_option
@click.pass_context
def command(context: click.Context, path: str, as_json: bool) -> None:
    """Check every byte of a checkpoint.

    In a folder, every checkpoint is checked. Exit status 1 if any is damaged.
    """
    with progress.bar("Verifying") as report:
        checked = {uri.redact(one): found for one, found in verify_each(path, progress=report)}
    faults = [fault for found in checked.values() for fault in found]
    if as_json:
        listed = [{"file": f.path, "tensor": f.tensor, "cause": f.cause} for f in faults]
        output.print_json({"ok": not faults, "faults": listed, "checked": list(checked)})
    else:
        for prefix, found in checked.items():
            if prefix != uri.redact(path):
                output.say(f"{prefix}: {'damaged' if found else 'sound'}")
            _print_faults(found)
        summary = output.counted(len(faults), "fault") if faults else "OK: no faults"
        click.secho(summary, fg="red" if faults else "green")
    context.exit(1 if faults else 0)


def _print_faults(faults: list[errors.TffsError]) -> None:
    """A cause that several tensors of a file share is said once."""
    alike = defaultdict(list)
    for fault in faults:
        alike[fault.path, fault.cause].append(fault)
    for (path, cause), group in alike.items():
        output.say(str(errors.DataLossError(cause, path) if group[1:] else group[0]))
        for fault in group if group[1:] else ():
            click.echo(output.printable(f"    {fault.tensor}"))
