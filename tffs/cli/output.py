"""Printing results. Names come from files, so nothing in them may act on a terminal."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def human_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(result: Any) -> None:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity", "-Infinity"."""
    try:
        click.echo(json.dumps(result, allow_nan=False))
    except ValueError:
        click.echo(json.dumps(_finite(result)))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Collection[str] = ()
) -> None:
    """One line a row, never cut or wrapped, so that names can be copied and piped."""
    columns = [list(map(printable, column)) for column in zip(header, *rows, strict=True)]
    for column in columns:
        width = max(map(len, column))
        pad = str.rjust if column[0] in right_aligned else str.ljust
        column[:] = [pad(cell, width) for cell in column]
    first, *rest = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    click.secho(first, bold=True)
    if rest:
        click.echo("\n".join(rest))
