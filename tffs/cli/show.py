"""`tffs show`."""

import base64
import contextlib
import sys
from typing import Any

import click
import numpy as np

from tffs import errors, uri
from tffs.checkpoint import CheckpointReader, Variant, open_any, preview
from tffs.cli import options, output


def _parse_slice(_context: click.Context, _parameter: Any, text: str) -> tuple[Any, ...]:
    def parse(item: str) -> Any:
        if ":" in item:
            return slice(*(int(bound) if bound.strip() else None for bound in item.split(":")))
        return ... if item.strip() == "..." else int(item)

    inner = text.strip().removeprefix("[").removesuffix("]").removesuffix(",")
    try:
        return tuple(map(parse, inner.split(","))) if inner else ()
    except (ValueError, TypeError):
        raise click.BadParameter(f"{text!r} is not an index such as 0:10,::2 or ...,-1") from None


def _complete_name(context: click.Context, _parameter: Any, start: str) -> list[str]:
    with contextlib.suppress(errors.TffsError), open_any(context.params["path"]) as reader:
        names = map(reader.names().name_of, reader)
        return [name for name in names if name.startswith(start) and name.isprintable()]
    return []


@click.command(
    "show",
    epilog=options.examples(
        "show run/ckpt-1000 dense/bias", "show run/ckpt-1000 embedding --slice 100:104,:8"
    ),
)
@click.argument("path", type=options.PATH)
@click.argument("name", shell_complete=_complete_name)
@click.option(
    "--slice",
    "index",
    default="",
    metavar="INDEX",
    callback=_parse_slice,
    help="Only this part, as NumPy indexes it.",
)
@click.option("--all", "in_full", is_flag=True, help="Print every value, as --json does.")
@output.json_option
def command(path: str, name: str, index: tuple[Any, ...], in_full: bool, as_json: bool) -> None:
    """Print a tensor's values. NAME is a key, or a name from `tffs inspect`."""
    with open_any(path) as reader:
        info = reader.info(_as_stored(reader, name))
        key = info.name
        if as_json:
            values = reader.get_slice(key)[index if ... in index else (*index, ...)]
            shown = {"slice_shape": values.shape, "values": values.tolist()}
            prefix = uri.redact(reader.prefix)
            output.print_json(
                {"prefix": prefix, **(output.tensor_json(info) or {}), **shown}, _plain
            )
            return
        with np.printoptions(threshold=sys.maxsize if in_full else None):
            text = preview(reader, key, index)
    output.say_which(path, reader.prefix)
    click.secho(f"{output.printable(name)}  {output.type_of(info)}", bold=True)
    click.echo(text)


def _as_stored(reader: CheckpointReader, name: str) -> str:
    """Undoes the escapes with which control characters in a name are printed."""
    if name in reader:
        return name
    names = (*reader, *reader.names().readable.values())
    return next((other for other in names if output.printable(other) == name), name)


def _plain(value: Any) -> Any:
    """Returns an element that JSON lacks in a form that it has."""
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, Variant):
        return {"base64": base64.b64encode(value.serialized).decode()}
    return value.decode(errors="backslashreplace")
