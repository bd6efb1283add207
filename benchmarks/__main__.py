"""`python -m benchmarks [NAME...]`: runs the cases, and prints their rows as a table."""

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import benchmarks.cases  # noqa: F401
from benchmarks.bench import CASES, Bench
from benchmarks.harness import Row, amount
from tests.support.servers import s3
from tests.support.servers.process import ServerMissingError

HEADER = "| Case | Job | tffs | Peer | Peer's | Ratio | Target |\n|---|---|--:|---|--:|--:|---|"


def table_line(case: str, row: Row) -> str:
    verdict = ""
    if row.target:
        verdict = f"{row.target:.2g}x {'**short**' if row.ratio < row.target else 'met'}"
    ours, theirs = amount(row.ours, row.unit), amount(row.theirs, row.unit)
    return f"| {case} | {row.job} | {ours} | {row.peer} | {theirs} | {row.ratio:.2f}x | {verdict} |"


def parse_arguments() -> argparse.Namespace:
    groups: dict[str, list[str]] = {}
    for name, case in CASES.items():
        groups.setdefault(case.group, []).append(name)
    parser = argparse.ArgumentParser(
        description="Time tffs beside its peers.",
        epilog=" ".join(f"Group {group}: {', '.join(names)}." for group, names in groups.items()),
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, a pattern or a group")
    parser.add_argument("--beside", metavar="PYTHON", help="also time the tffs of this Python")
    parser.add_argument("--dir", help="a folder on the disk to measure (default: the temp folder)")
    parser.add_argument("--json", type=Path, help="also save the rows here")
    options = parser.parse_args()
    chosen = {name: groups.get(name) or fnmatch.filter(CASES, name) for name in options.names}
    for name, cases in chosen.items():
        if not cases:
            parser.error(f"no case or group is named {name!r}; --help lists them")
    options.cases = dict.fromkeys(name for cases in chosen.values() for name in cases) or CASES
    return options


def main() -> int:
    options = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", NO_GCE_CHECK="true", JAX_PLATFORMS="cpu")
    results, failed = {}, []
    print(HEADER, flush=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(s3.pointed_at("http://127.0.0.1:1"))
        folder = tempfile.TemporaryDirectory(prefix="tffs-bench-", dir=options.dir)
        bench = Bench(Path(stack.enter_context(folder)), stack, options.beside)
        for name in options.cases:
            start, rows = time.monotonic(), []
            try:
                bench.empty()
                for row in CASES[name].run(bench):
                    print(table_line(name, row), flush=True)
                    rows.append(dataclasses.asdict(row))
            except ServerMissingError as error:
                print(f"Skipped {name}: {error}.", file=sys.stderr)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            results[name] = {"seconds": round(time.monotonic() - start, 1), "rows": rows}
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
