"""`tffs fs`."""

import shutil
import sys
from collections import Counter
from typing import Any

import click

import tffs
from tffs import errors, gfile, uri
from tffs.cli import options, output, progress
from tffs.ops import FileStatistics
from tffs.registry import filesystem_for

_CAT_STEP = 8 << 20


@click.group(
    "fs",
    epilog=options.examples("fs ls s3://bucket/run", "fs cp notes.txt s3://bucket/run/"),
)
def command() -> None:
    """Work on plain files, on any storage. Paths are literal."""


def _describe(url: str, found: FileStatistics) -> dict[str, Any]:
    length, mtime_nsec, is_directory, version = found
    size = None if is_directory else length
    about = {"directory": is_directory, "bytes": size, "time": mtime_nsec / 1e9 or None}
    return {"path": uri.redact(url), **about, "version": version}


@command.command(epilog=options.examples("fs ls s3://bucket/run", "fs ls -lR run other"))
@click.argument("urls", metavar="[PATHS]...", nargs=-1, type=options.PATH)
@click.option("-l", "--long", is_flag=True, help="Also show sizes and times.")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Enter subfolders.")
@output.json_option
def ls(urls: tuple[str, ...], long: bool, recursive: bool, as_json: bool) -> None:
    """List folders. With several, each name starts with its folder."""
    listed: list[tuple[str, dict[str, Any]]] = []
    unreadable: list[errors.TffsError] = []
    for path in urls or ".":
        if not (found := gfile.stat(path)).is_directory:
            listed.append((uri.redact(path), _describe(path, found)))
            continue
        if long or recursive or as_json:
            entries = gfile.scan(path, recursive=recursive, onerror=unreadable.append)
        else:
            entries = dict.fromkeys(gfile.listdir(path), FileStatistics(0))
        for name in sorted(entries):
            entry = _describe(uri.join(path, name), entries[name])
            listed.append((entry["path"] if urls[1:] else name, entry))
    if as_json:
        output.print_json({"entries": [entry for _, entry in listed]})
    elif long:
        rows = [
            (
                f"{name}/" if entry["directory"] else name,
                "" if entry["bytes"] is None else output.human_bytes(entry["bytes"]),
                output.human_time(entry["time"] or 0),
            )
            for name, entry in listed
        ]
        output.print_table(("name", "bytes", "modified"), rows, {"bytes"})
    else:
        sys.stdout.write("".join(f"{output.printable(name)}\n" for name, _ in listed))
    output.fail_if_any(unreadable)


@command.command(epilog=options.examples("fs du s3://bucket/runs", "fs du --depth 0 run other"))
@click.argument("urls", metavar="[PATHS]...", nargs=-1, type=options.PATH)
@click.option(
    "-d", "--depth", type=click.IntRange(0), default=1, help="Levels of subfolders to show [1]."
)
@output.json_option
def du(urls: tuple[str, ...], depth: int, as_json: bool) -> None:
    """Add up the sizes of the files beneath folders."""
    unreadable: list[errors.TffsError] = []
    totals = [one for path in urls or "." for one in _usage(path, depth, unreadable)]
    if as_json:
        output.print_json({"entries": totals})
    else:
        rows = [(t["path"], f"{t['files']:,}", output.human_bytes(t["bytes"])) for t in totals]
        output.print_table(("name", "files", "size"), rows, {"files", "size"})
    output.fail_if_any(unreadable)


def _usage(path: str, depth: int, unreadable: list[errors.TffsError]) -> list[dict[str, Any]]:
    """Returns the totals of each subfolder down to `depth`, and last those of `path`."""
    entries = {"": gfile.stat(path)}
    if entries[""].is_directory:
        entries = gfile.scan(path, recursive=True, onerror=unreadable.append)
    files, sizes = Counter[str](), Counter[str]()
    for name, found in entries.items():
        parents = name.split("/")[:-1]
        for level in () if found.is_directory else range(min(depth, len(parents)) + 1):
            folder = "/".join(parents[:level])
            files[folder] += 1
            sizes[folder] += found.length
    shown = [name for name, one in entries.items() if one.is_directory and name.count("/") < depth]
    urls = {name: uri.join(path, name) for name in sorted(shown)} | {"": path}
    return [
        {"path": uri.redact(url), "files": files[name], "bytes": sizes[name]}
        for name, url in urls.items()
    ]


@command.command(epilog=options.examples("fs stat s3://bucket/run/checkpoint"))
@click.argument("path", type=options.PATH)
@output.json_option
def stat(path: str, as_json: bool) -> None:
    """Show a file's size, time and version."""
    about = _describe(path, gfile.stat(path))
    if as_json:
        output.print_json(about)
        return
    about["time"] = output.human_time(about["time"] or 0) or None
    about["directory"] = "yes" if about["directory"] else None
    for name, value in about.items():
        if value is not None:
            click.echo(f"{name + ':':<11}{output.printable(str(value))}")


@command.command(epilog=options.examples("fs cat s3://bucket/run/checkpoint"))
@click.argument("urls", metavar="PATHS...", nargs=-1, required=True, type=options.PATH)
def cat(urls: tuple[str, ...]) -> None:
    """Write files to stdout, byte for byte."""
    for path in urls:
        file: Any = tffs.open(path, "rb")
        with file:
            shutil.copyfileobj(file, sys.stdout.buffer, _CAT_STEP)


def _target(source: str, destination: str, overwrite: bool) -> str:
    """Returns the file to write."""
    gfile.stat(source)
    if destination.endswith("/") or gfile.isdir(destination):
        named = source.partition("?")[0] if uri.has_query(source) else source
        destination = uri.join(destination, uri.split(named.rstrip("/"))[1])
    if gfile.exists(destination) and not overwrite:
        raise errors.AlreadyExistsError("it exists; replace it with --force", destination)
    return destination


@command.command(
    epilog=options.examples("fs cp notes.txt s3://bucket/run/", "fs cp -r logs run s3://bucket/")
)
@click.argument("sources", metavar="SOURCES...", nargs=-1, required=True, type=options.PATH)
@click.argument("destination", type=options.PATH)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Also copy folders.")
@options.force
@output.json_option
def cp(
    sources: tuple[str, ...], destination: str, recursive: bool, overwrite: bool, as_json: bool
) -> None:
    """Copy files and folders, between any two schemes.

    Several sources, or a DESTINATION that ends in /, go into that folder under their own names.
    Otherwise DESTINATION is a folder's copy itself. With -r or several sources, a file that has
    arrived before is skipped, so an interrupted command can be repeated.
    """
    for source in () if recursive else sources:
        if gfile.isdir(source):
            raise errors.FailedPreconditionError("it is a folder; add --recursive", source)
    with progress.bar("Copying") as report:
        if not (recursive or as_json or sources[1:]):  # Either side may be a pipe or a device.
            _copy(sources[0], _target(sources[0], destination, overwrite), overwrite)
            return
        copied = tffs.checkpoint.copy_tree(
            sources, destination, overwrite=overwrite, progress=report
        )
    output.print_copied(copied, as_json)


def _copy(source: str, target: str, overwrite: bool) -> None:
    """Through an upload, which an interruption discards, and which replaces only when whole."""
    filesystem_for(target).copy_from(filesystem_for(source), source, target, overwrite)


@command.command(epilog=options.examples("fs mv notes.txt s3://bucket/run/"))
@click.argument("source", type=options.PATH)
@click.argument("destination", type=options.PATH)
@options.force
def mv(source: str, destination: str, overwrite: bool) -> None:
    """Move a file. Between schemes or disks, it is copied and then deleted."""
    target, before = _target(source, destination, overwrite), gfile.stat(source)
    if not filesystem_for(target).capabilities.implicit_directories:
        gfile.makedirs(uri.split(target)[0])
    with progress.bar("Moving"):
        try:
            gfile.rename(source, target, overwrite=overwrite)
            return
        except errors.UnimplementedError:
            if before.is_directory:
                raise
        if gfile.exists(target) and gfile.stat(target) == before:
            cause = "the two paths seem to name one file; use `tffs fs cp` if they do not"
            raise errors.FailedPreconditionError(cause, source)
        _copy(source, target, overwrite)
    if gfile.stat(source) != before:
        raise errors.AbortedError("it changed while it was copied, so it was not deleted", source)
    gfile.remove(source)


@command.command(epilog=options.examples("fs rm s3://bucket/run/notes.txt", "fs rm -r scratch"))
@click.argument("urls", metavar="PATHS...", nargs=-1, required=True, type=options.PATH)
@click.option("-r", "--recursive", is_flag=True, help="Also delete folders, with all in them.")
def rm(urls: tuple[str, ...], recursive: bool) -> None:
    """Delete files."""
    for path in urls:
        if not recursive and gfile.isdir(path) and not filesystem_for(path).is_link(path):
            raise errors.FailedPreconditionError("it is a folder; add --recursive", path)
        if recursive and uri.split(path.rstrip("/"))[1] in ("", ".", ".."):
            raise errors.InvalidArgumentError("give the folder to delete by its name", path)
    for path in urls:
        (gfile.rmtree if recursive else gfile.remove)(path)
