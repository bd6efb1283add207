"""`python -m benchmarks [SUITE...]`: runs each suite in its own process and prints a table."""

import argparse
import dataclasses
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.suites import HEADER, SUITES, run_suite


def main() -> None:
    parser = argparse.ArgumentParser(description="Time tffs beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--dir", help="a folder on the disk to measure (default: the temp folder)")
    parser.add_argument("--json", type=Path, help="also save the rows here")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        TF_CPP_MIN_LOG_LEVEL="3",
    )
    results = {}
    for name in options.suites or SUITES:
        print(f"\n### {name}\n\n{HEADER}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(run_suite, name, options.dir).result()
        results[name] = [dataclasses.asdict(row) for row in rows]
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
