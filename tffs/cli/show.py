"""`tffs show`."""

import click

from tffs import checkpoint
from tffs.cli import output


@click.command("show")
@click.argument("path")
@click.argument("name")
def command(path: str, name: str) -> None:
    """Print a tensor's values."""
    with checkpoint.load_checkpoint(path) as reader:
        info, values = reader.info(name), reader.get_tensor(name)
    click.echo(f"{output.printable(name)}  {info.dtype.name} {list(info.shape)}")
    click.echo(str(values))
