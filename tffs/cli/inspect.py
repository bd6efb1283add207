"""`tffs inspect`."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import click

from tffs.checkpoint import Branch, Description, TensorInfo, describe
from tffs.cli import options, output

_MAX_METADATA_WIDTH = 240
_METADATA_LINE_WIDTH = 80
_BAR_WIDTH = 12
_EIGHTHS = " ▏▎▍▌▋▊▉"


@click.command(
    "inspect",
    epilog=options.examples(
        "inspect s3://bucket/run",
        "inspect run/ckpt-1000 --select kernel --sort bytes",
        "inspect model.safetensors --tree --depth 2",
    ),
)
@click.argument("path", type=options.PATH)
@options.select
@options.exclude
@click.option(
    "--sort",
    type=click.Choice(["name", "bytes", "elements", "dtype"]),
    help="Sizes go largest first. The default is the stored order.",
)
@click.option("--tree", is_flag=True, help="Roll sizes up along the slashes and dots in names.")
@click.option("--depth", type=click.IntRange(1), help="Levels of the tree. Implies --tree.")
@options.keys
@output.json_option
def command(
    path: str, sort: str, tree: bool, depth: int | None, keys: bool, as_json: bool, **patterns: Any
) -> None:
    """List a checkpoint's tensors. It reads no weights."""
    found = describe(path, **patterns)
    names = {} if keys else found.readable_names
    orders: dict[str, Callable[[TensorInfo], Any]] = {
        "bytes": lambda info: -info.nbytes,
        "elements": lambda info: -info.size,
        "dtype": lambda info: info.dtype.name,
    }
    if sort == "name":
        found.tensors[:] = found.in_name_order(readable=not keys)
    elif sort:
        found.tensors.sort(key=orders[sort])
    root = found.tree(depth, readable=not keys) if tree or depth else None
    if as_json:
        output.print_json(_as_json(found, root))
        return
    output.say_which(path, found.prefix)
    if root:
        header = "name", "bytes", "share", " ", "contents"
        rows = list(_tree_rows(root, None, root.nbytes or 1, sort == "bytes"))
        output.print_table(header, rows, {"bytes", "share"})
    else:
        _print_list(found.tensors, names)
    _print_totals(found)


def _print_list(infos: list[TensorInfo], names: dict[str, str]) -> None:
    shape_text = functools.cache(lambda shape: str(list(shape)))
    size_text = functools.cache(output.human_bytes)
    rows = [
        (names.get(key, key), dtype.name, shape_text(shape), size_text(size), str(slices or ""))
        for key, dtype, shape, size, slices in infos
    ]
    output.print_table(("name", "dtype", "shape", "bytes", "slices"), rows, {"bytes", "slices"})


def _print_totals(found: Description) -> None:
    totals = found.totals()
    click.echo()
    apart = [part for part in ("optimizer", "moving_averages") if totals[part].tensors]
    width = max(map(len, apart), default=0) + 2
    for part in ["model", *apart, "all"] if apart else ["all"]:
        tensors, elements, nbytes = totals[part]
        counts = output.counted(tensors, "tensor"), output.counted(elements, "element")
        label = f"{part.replace('_', ' ')}:".ljust(width) if apart else ""
        click.echo(f"{label}{', '.join(counts)}, {output.human_bytes(nbytes)}")
    if found.metadata:
        _print_metadata(found.metadata)


def _print_metadata(metadata: dict[str, Any]) -> None:
    """Long metadata, as a pickle's plain values are, takes a line for each key."""
    as_text = functools.partial(json.dumps, ensure_ascii=False)
    if len(whole := as_text(metadata)) <= _MAX_METADATA_WIDTH:
        output.say(f"metadata: {whole}")
        return
    click.echo("metadata (--json gives all of it):")
    for key, value in metadata.items():
        line = f"  {key}: {as_text(value)}"
        if len(line) > _METADATA_LINE_WIDTH and key != "placeholders":
            line = line[: _METADATA_LINE_WIDTH - 3] + "..."
        click.echo(output.printable(line))


def _bar(share: float) -> str:
    full, eighths = divmod(round(share * _BAR_WIDTH * 8), 8)
    return ("█" * full + _EIGHTHS[eighths]).rstrip()


def _tree_rows(
    parent: Branch, indent: str | None, total: int, by_size: bool
) -> Iterator[tuple[str, ...]]:
    children = parent.in_name_order()
    if by_size:
        children.sort(key=lambda child: -child[1].nbytes)
    for number, (name, branch) in enumerate(children, 1):
        while len(branch.children) == 1 and not branch.info:  # A chain takes one line.
            [(component, branch)] = branch.children.items()
            name += branch.separator + component
        joint, below = ("└ ", "  ") if number == len(children) else ("├ ", "│ ")
        contents = output.counted(branch.tensors, "tensor")
        if branch.info and branch.tensors == 1:
            contents = output.type_of(branch.info)
        share = branch.nbytes / total
        label = name if indent is None else indent + joint + name
        yield label, output.human_bytes(branch.nbytes), f"{share:.0%}", _bar(share), contents
        yield from _tree_rows(branch, "" if indent is None else indent + below, total, by_size)


def _as_json(found: Description, root: Branch | None) -> dict[str, Any]:
    names, state = found.readable_names, found.optimizer_keys
    tensors = [
        {
            "name": key,
            "readable_name": names.get(key, key),
            "dtype": dtype.name,
            "shape": shape,
            "bytes": size,
            "slices": slices,
            "optimizer": key in state,
            "moving_average": key in found.moving_average_keys,
        }
        for key, dtype, shape, size, slices in found.tensors
    ]
    totals = {
        part: dict(zip(("tensors", "elements", "bytes"), sums, strict=True))
        for part, sums in found.totals().items()
    }
    about = {"prefix": found.prefix, "format": found.format, "metadata": found.metadata}
    tree = {"tree": _tree_json(root)} if root else {}
    return {**about, "tensors": tensors, "totals": totals.pop("all") | totals, **tree}


def _tree_json(branch: Branch) -> dict[str, Any]:
    children = {name: _tree_json(child) for name, child in branch.children.items()}
    return {"tensors": branch.tensors, "bytes": branch.nbytes, "children": children}
