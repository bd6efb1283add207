"""`tffs completion`."""

import click
from click.shell_completion import get_completion_class

from tffs.cli import options


@click.command(
    "completion",
    epilog=options.examples(
        "completion bash >> ~/.bashrc", "completion fish > ~/.config/fish/completions/tffs.fish"
    ),
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script."""
    completion = get_completion_class(shell)
    assert completion is not None
    click.echo(completion(context.find_root().command, {}, "tffs", "_TFFS_COMPLETE").source())
