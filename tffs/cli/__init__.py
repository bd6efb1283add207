"""The `tffs` command. Each subcommand is a module here with a click command named `command`.

Exit status: 0 fine; 1 the answer is no (damage, differences, NaNs); 2 could not do it.
"""

import importlib
import os
import signal
import sys

import click

import tffs
from tffs.cli import output

COMMANDS = ("inspect", "show", "verify", "plugins", "demo")


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except tffs.errors.TffsError as error:
            click.echo(f"tffs: {output.printable(str(error))}", err=True)
            ctx.exit(2)
        except BrokenPipeError:  # The reader of our output has what it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        return result


@click.group("tffs", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tffs.__version__, message="tffs %(version)s")
def cli() -> None:
    """Read, write and inspect TensorFlow checkpoints on any storage."""


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # No command needs its pool of threads.
    cli(prog_name="tffs")
