"""Options and argument types that several commands share."""

import re
from decimal import Decimal
from typing import Any

import click

PATH = click.Path(readable=False)
"""A local path or a URL. It checks nothing, and lets the shell complete file names."""


def _parse_size(_context: click.Context, _parameter: Any, text: str | None) -> int | None:
    if text is None:
        return None
    size = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(I)?)?B?", text.upper())
    if size:
        unit = (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
        if count := int(Decimal(size[1]) * unit):
            return count
    raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")


def examples(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  tffs {line}" for line in lines)


select = click.option(
    "-s", "--select", multiple=True, metavar="REGEX", help="Only tensors that match. Repeatable."
)
exclude = click.option(
    "-x", "--exclude", multiple=True, metavar="REGEX", help="Not tensors that match. Repeatable."
)
keys = click.option("--keys", is_flag=True, help="Show stored keys, not readable names.")
force = click.option("-f", "--force", is_flag=True, help="Replace the destination if it exists.")
dry_run = click.option("-n", "--dry-run", is_flag=True, help="Only say what would happen.")
max_shard_size = click.option(
    "--max-shard-size",
    metavar="SIZE",
    callback=_parse_size,
    help="Split the result into files of this size, such as 2GB.",
)
