"""The benchmarks' machinery. No time is asserted."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.bench import OTHER_CHECKOUT
from benchmarks.harness import Row


def test_a_case_runs_by_name_beside_another_python(tmp_path, minio):
    results = tmp_path / "run.json"
    arguments = ["s3-small-*", "--beside", sys.executable, "--json", results, "--dir", tmp_path]
    root = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments], check=True, cwd=root)
    ((name, result),) = json.loads(results.read_text()).items()
    assert name == "s3-small-reads"
    assert [row["peer"] for row in result["rows"]] == [OTHER_CHECKOUT, "tffs without its cache"]


def test_the_report_compares_each_job_with_the_fastest_library(tmp_path, monkeypatch):
    times = {"slow": 9, "fast": 2, "bare loop": 0.5, "tffs, idle": 0.7}
    jobs = [*report.PUBLISHED, "unlisted"]
    rows = [dataclasses.asdict(Row(job, 1, *peer)) for job in jobs for peer in times.items()]
    (tmp_path / "benchmarks.json").write_text(json.dumps({"case": {"rows": rows}}))
    (tmp_path / "benchmarks.md").write_text("Opening\n## Results\nstale\n## Method\nkept")
    monkeypatch.setattr(report, "DOCS", tmp_path)
    report.main()
    page = (tmp_path / "benchmarks.md").read_text()
    assert page.startswith("Opening\n") and page.endswith("|\n\n## Method\nkept")
    assert page.count("| 1 s | fast | 2 s | 2.00x | slow 9.0x |") == len(report.PUBLISHED)
    assert "unlisted" not in page and "stale" not in page
    chart = (tmp_path / "speed.svg").read_text()
    assert "2.0x fast" in chart and "slow" not in chart
