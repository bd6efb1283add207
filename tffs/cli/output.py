"""Printing results. Names come from files, so nothing in them may act on a terminal."""

import json
import os
import shutil
import sys
import textwrap
import time
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any

import click

from tffs import errors, uri

_LEAST_WIDTH = 24  # Of the names, and of a column that wraps.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def printable(text: str) -> str:
    """Returns `text` with control characters and undecodable bytes spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(text: str, *, err: bool = False) -> None:
    """Prints a line safely. In a terminal it wraps between words, so that paths stay whole."""
    text = printable(text)
    if (sys.stderr if err else sys.stdout).isatty():
        text = "\n".join(_lines(text, shutil.get_terminal_size().columns, 2))
    click.echo(text, err=err)


def _lines(text: str, width: int, indent: int = 0) -> list[str]:
    """`indent` is for all lines but the first."""
    rules: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(text, max(width, 1), subsequent_indent=" " * indent, **rules)


def warn(message: str) -> None:
    say(f"tffs: {message}", err=True)


def fail_if_any(unreadable: Sequence[errors.TffsError]) -> None:
    """Ends a command that passed over some files: names each, and exits as after an error."""
    for message in dict.fromkeys(map(str, unreadable)):
        warn(message)
    if unreadable:
        sys.exit(2)


def say_which(typed: str, prefix: str) -> None:
    """Names on stderr the checkpoint that a path led to, unless the path is its prefix."""
    if uri.redact(typed) != uri.redact(prefix):
        warn(f"reading {uri.redact(prefix)}")


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        warn(f"note: {note}")


def human_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def human_time(seconds: float) -> str:
    """Formats a time in the local zone. Returns "" for 0, as from storage that keeps no time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else ""
    except (OverflowError, ValueError, OSError):
        return ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(result: Any, default: Callable[[Any], Any] | None = None) -> None:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity", "-Infinity"."""
    try:
        click.echo(json.dumps(result, allow_nan=False, default=default))
    except ValueError:
        click.echo(json.dumps(json.loads(json.dumps(result, default=default), parse_constant=str)))


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Collection[str] = ()
) -> None:
    """Nothing is cut, so that names can be copied. A column with no content is left out.

    A pipe gets one line a row. In a terminal, a first cell that is too long gets a line of its
    own, and the last column wraps, or else goes beneath its row.
    """
    if not rows:
        return
    columns = [[row[number] for row in rows] for number in range(len(header))]
    titled = [[title, *cells] for title, cells in zip(header, columns, strict=True) if any(cells)]
    names, *others = map(_printable_column, titled)
    padded = [_padded(column, column[0] in right_aligned) for column in others]
    limit = sys.maxsize
    if sys.stdout.isatty() and padded:
        room = shutil.get_terminal_size().columns
        middle = sum(len(column[0]) + 2 for column in padded[:-1]) + 2
        last, shared = len(padded[-1][0]), room - middle  # Names and the last column share this.
        limit = shared - last
        if last > _LEAST_WIDTH and limit < _LEAST_WIDTH:
            limit = _LEAST_WIDTH if shared >= 2 * _LEAST_WIDTH else shared - len(others[-1][0])
        limit = max(min(limit, max(map(_width, names))), len(names[0]))
        padded[-1] = [_wrapped(cell.rstrip(), limit + middle, room) for cell in padded[-1]]
    lines = map("  ".join, zip(_padded(names, False, limit), *padded, strict=True))
    click.secho(next(lines).rstrip(), bold=True)
    body = "\n".join(lines).split("\n")  # A row may take several lines.
    sys.stdout.write("\n".join(filter(None, map(str.rstrip, body))) + "\n")


def _wrapped(text: str, indent: int, room: int) -> str:
    """Returns a row's last cell, which starts at column `indent`."""
    if indent + len(text) <= room or not text:
        return text
    if room - indent >= max(_LEAST_WIDTH, *map(len, text.split())):
        return f"\n{' ' * indent}".join(_lines(text, room - indent))
    return "".join(f"\n    {line}" for line in _lines(text, room - 4))


def _printable_column(cells: list[str]) -> list[str]:
    return cells if "".join(cells).isprintable() else list(map(printable, cells))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def _padded(cells: list[str], is_right_aligned: bool, limit: int = sys.maxsize) -> list[str]:
    pad = str.rjust if is_right_aligned else str.ljust
    is_plain = "".join(cells).isascii()
    widths = list(map(len if is_plain else _width, cells))
    width = max(widths) if max(widths) <= limit else limit
    if is_plain and max(widths) <= limit:
        return [pad(cell, width) for cell in cells]
    return [
        pad(cell, width + len(cell) - used) if used <= width else f"{cell}\n{' ' * width}"
        for cell, used in zip(cells, widths, strict=True)
    ]


def type_of(info: Any) -> str:
    """Returns a `TensorInfo`'s dtype and shape, such as `float32 [2, 3]`."""
    return f"{info.dtype.name} {list(info.shape)}"


def tensor_json(info: Any) -> dict[str, Any] | None:
    return info and {"name": info.name, "dtype": info.dtype.name, "shape": info.shape}


def print_written(written: Any, as_json: bool, verb: str = "Wrote", **more: Any) -> None:
    """Reports a `Written`."""
    path = uri.redact(written.path)
    if as_json:
        sizes = {"tensors": written.tensors, "bytes": written.nbytes}
        print_json(
            {"path": path, **sizes, "notes": written.notes, "sources": written.sources, **more}
        )
        return
    print_notes(written.notes)
    sizes_text = f"{counted(written.tensors, 'tensor')}, {human_bytes(written.nbytes)}"
    origin = f", from {', '.join(written.sources)}" if written.sources else ""
    say(f"{verb} {path}: {sizes_text}{origin}")


def print_copied(copied: Any, as_json: bool) -> None:
    """Reports a `Copied`."""
    paths = list(map(uri.redact, copied.paths))
    if as_json:
        counts = {"files": copied.files, "bytes": copied.nbytes, "skipped": copied.skipped}
        print_json({"paths": paths, **counts, "notes": copied.notes})
        return
    print_notes(copied.notes)
    place = paths[0] if len(paths) == 1 else uri.join(uri.split(paths[0])[0], "") or "."
    sizes = f"{counted(copied.files, 'file')}, {human_bytes(copied.nbytes)}"
    skipped = f"; {copied.skipped:,} already there" if copied.skipped else ""
    say(f"Copied to {place}: {sizes}{skipped}")


def name_beneath(directory: str, url: str) -> str:
    """Returns a path relative to the folder that the user typed."""
    start = uri.join(os.path.expanduser(directory), "")
    return uri.redact(url.removeprefix(os.path.join(os.getcwd(), start)).removeprefix(start))
