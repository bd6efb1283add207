"""The group of subcommands, and what they share: errors, signals and storage settings.

Exit status: 0 fine; 1 the answer is no (damage, differences, NaNs); 2 could not do it.
"""

import contextlib
import gc
import importlib
import io
import logging
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator

import click

import tffs
from tffs import errors, uri
from tffs.cli import options, output

COMMANDS = (
    *("inspect", "show", "stats", "diff", "verify"),
    *("edit", "average", "convert"),
    *("list", "cp", "rm", "prune", "fs", "cache", "run"),
    *("inspect-checkpoint", "plugins", "completion", "demo"),
)
_ARGUMENTS = "tffs.arguments"
_SECRET_SETTING = re.compile(
    r"((?:secret|token|password|key|credential|connection_string|headers|kwargs)=).*", re.IGNORECASE
)
_GRACE_SECONDS = 5
_ALLOCATIONS_PER_COLLECTION = 100_000  # The default rescans a long list of tensors too often.


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class _WarningHandler(logging.Handler):
    """Prints the library's warnings as the command's own, safe for a terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        output.warn(uri.redact(record.getMessage()))


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if cmd_name != "run":  # No command needs NumPy's threads, but another program may.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        name = "listing" if cmd_name == "list" else cmd_name.replace("-", "_")
        return _with_storage_settings(importlib.import_module(f"tffs.cli.{name}").command)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        with _hiding_secrets(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            try:
                with _hiding_secrets(ctx):
                    return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BrokenPipeError:  # The reader stopped early, as `head` does.
            _discard_output()
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt as interrupt:
            ctx.exit(128 + getattr(interrupt, "number", signal.SIGINT))
        except errors.TffsError as error:
            output.warn(str(error))
        except (OSError, MemoryError) as error:  # Such as a full disk behind stdout.
            output.warn(str(errors.translate(error)))
            _discard_output()
        except Exception:  # Python would exit with 1, which here means "the answer is no".
            click.echo(uri.redact(traceback.format_exc()), err=True, nl=False)
        ctx.exit(2)


@contextlib.contextmanager
def _hiding_secrets(ctx: click.Context) -> Iterator[None]:
    """Redacts usage errors, in which click quotes the arguments."""
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, click.MissingParameter):  # These quote none.
        raise
    except click.UsageError as error:
        message = _SECRET_SETTING.sub(r"\1***", error.format_message())
        for argument in ctx.meta[_ARGUMENTS]:
            message = uri.redact(message, argument)
        raise click.UsageError(output.printable(message), error.ctx) from None


def _with_storage_settings(command: click.Command) -> click.Command:
    """Adds `--set` to a command and to its subcommands."""
    if options.storage_settings not in command.params:
        command.params.append(options.storage_settings)
        for subcommand in getattr(command, "commands", {}).values():
            _with_storage_settings(subcommand)
    return command


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    "tffs",
    cls=_LazyGroup,
    params=[options.storage_settings],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tffs.__version__, message="tffs %(version)s")
def cli() -> None:
    """Inspect, convert and move model checkpoints, on any storage.

    A path may be local, or a URL such as s3://bucket/run. The exit status is 0 if all is well,
    1 if the answer is no (damage, differences, NaNs), and 2 after an error.
    """


def _unwind_on_signals() -> None:
    """Turns a request to stop into an exception, so that unfinished files are removed."""
    quiet_until = 0.0

    def unwind(number: int, _frame: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:  # A second Ctrl-C must not cut the tidying short.
            quiet_until = time.monotonic() + _GRACE_SECONDS
            raise _Signalled(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, unwind)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    logging.getLogger("tffs").addHandler(_WarningHandler(logging.WARNING))
    _unwind_on_signals()
    cli(prog_name="tffs")
