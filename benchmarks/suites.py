"""Running one suite, a module with `run(workdir: Path) -> Iterator[Row]`, and printing its rows."""

import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Row

SUITES = (
    "local",
    "formats",
    "remote",
    "others",
    "training",
    "toolkit",
    "files",
    "native",
    "untuned",
    "interfaces",
)
HEADER = "| Job | tffs | Peer | Peer's | Ratio | Target |\n|---|--:|---|--:|--:|---|"


def amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def table_line(row: Row) -> str:
    verdict = ""
    if row.target:
        verdict = f"{row.target:g}x " + ("met" if row.ratio >= row.target else "**short**")
    ours, theirs = amount(row.ours, row.unit), amount(row.theirs, row.unit)
    return f"| {row.job} | {ours} | {row.peer} | {theirs} | {row.ratio:.2f}x | {verdict} |"


def run_suite(name: str, directory: str | None) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory(prefix="tffs-bench-", dir=directory) as workdir:
        for row in importlib.import_module(f"benchmarks.{name}").run(Path(workdir)):
            print(table_line(row), flush=True)
            rows.append(row)
    return rows
