"""`tffs plugins`: which plugin serves each scheme, and which did not load."""

import contextlib
import dataclasses
import shutil
import textwrap
from typing import Any

import click

from tffs import errors, ops, registry
from tffs.cli import options, output

_FEATURE_BY_SLOT = {
    "new_random_access_file": "read",
    "new_writable_file": "write",
    "new_appendable_file": "append",
    "get_children": "list",
    "new_read_only_memory_region_from_file": "mmap",
    "new_upload": "parallel_upload",
    "put_if_version": "conditional_write",
    "lock_dir": "lock",
}


@click.command("plugins", epilog=options.examples("plugins", "plugins --json"))
@output.json_option
def command(as_json: bool) -> None:
    """List the schemes and their plugins.

    It imports each plugin but contacts no storage. The exit status is 1 if one did not load.
    """
    report = _report()
    if as_json:
        output.print_json(report)
    else:
        _print(report)
    if report["load_errors"]:
        raise SystemExit(1)


def _report() -> dict[str, Any]:
    entries = []
    for scheme in registry.schemes():
        with contextlib.suppress(errors.TffsError):  # The registry has recorded it.
            entries.append(_describe(scheme))
    adapted = set(registry.adapted_schemes()) - set(registry.schemes())
    failures = [
        {"scheme": scheme, "origin": origin, "error": error.cause}
        for scheme, origin, error in registry.load_errors()
    ]
    return {"schemes": entries, "fsspec_schemes": sorted(adapted), "load_errors": failures}


def _describe(scheme: str) -> dict[str, Any]:
    found = registry.registration(scheme)
    tables = {
        name: {"abi": table.abi, "api": table.api, "slots": list(table.filled_slots())}
        for name, table in vars(found.plugin).items()
        if isinstance(table, ops.OpTable)
    }
    return {
        "scheme": scheme,
        "alias_of": None if found.scheme == scheme else found.scheme,
        "origin": found.origin,
        "tables": tables,
        "capabilities": dataclasses.asdict(found.plugin.capabilities),
    }


def _print(report: dict[str, Any]) -> None:
    rows = [
        (entry["scheme"], entry["origin"], _versions(entry), _features(entry))
        for entry in report["schemes"]
    ]
    output.print_table(("scheme", "origin", "ABI/API", "capabilities"), rows)
    adapted = ", ".join(report["fsspec_schemes"])
    line = output.printable(f"Through fsspec, given its packages: {adapted}")
    click.echo("\n" + textwrap.fill(line, shutil.get_terminal_size().columns))
    for failure in report["load_errors"]:
        subject = f"{failure['scheme']}:// from " if failure["scheme"] else ""
        output.say(f"Not loaded: {subject}{failure['origin']}: {failure['error']}")


def _versions(entry: dict[str, Any]) -> str:
    return " ".join(sorted({f"{t['abi']}/{t['api']}" for t in entry["tables"].values()}))


def _features(entry: dict[str, Any]) -> str:
    if entry["alias_of"]:
        return f"another name for {entry['alias_of']}"
    slots = {slot for table in entry["tables"].values() for slot in table["slots"]}
    declared = [name for name, value in entry["capabilities"].items() if value is True]
    filled = [feature for slot, feature in _FEATURE_BY_SLOT.items() if slot in slots]
    return " ".join(filled + declared)
