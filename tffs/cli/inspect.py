"""`tffs inspect`."""

import json

import click

from tffs import checkpoint, uri
from tffs.cli import output


@click.command("inspect")
@click.argument("path")
@output.json_option
def command(path: str, as_json: bool) -> None:
    """List a checkpoint's tensors. Reads only the index."""
    with checkpoint.load_checkpoint(path) as reader:
        infos, metadata = [reader.info(name) for name in reader], reader.metadata
    elements, nbytes = sum(info.size for info in infos), sum(info.nbytes for info in infos)
    if as_json:
        tensors = [
            {"name": name, "dtype": dtype.name, "shape": shape, "bytes": size, "slices": slices}
            for name, dtype, shape, size, slices in infos
        ]
        totals = {"tensors": len(infos), "elements": elements, "bytes": nbytes}
        about = {"prefix": uri.redact(reader.prefix), "format": reader.format, "metadata": metadata}
        output.print_json(about | {"tensors": tensors, "totals": totals})
        return
    rows = [
        (name, dtype.name, str(list(shape)), output.human_bytes(size), str(slices or ""))
        for name, dtype, shape, size, slices in infos
    ]
    output.print_table(("name", "dtype", "shape", "bytes", "slices"), rows, {"bytes", "slices"})
    counts = output.counted(len(infos), "tensor"), output.counted(elements, "element")
    click.echo(f"\n{', '.join(counts)}, {output.human_bytes(nbytes)}")
    if metadata:
        click.echo(f"metadata: {output.printable(json.dumps(metadata, ensure_ascii=False))}")
