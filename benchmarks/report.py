"""`python -m benchmarks.report RESULTS.json`: puts a run's tables and chart into the manual."""

import json
import sys
from html import escape
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.suites import HEADER, SUITES, table_line

DOCS = Path(__file__).parent.parent / "docs"
RESULTS_HEADING = "## Results\n"
HEADLINES = {
    ("load large, written by TensorFlow", "RestoreV2"): "Load 1 GB",
    ("load large, written by TensorFlow, verified mmap", "RestoreV2"): "Load 1 GB, verified mmap",
    ("load sliced", "RestoreV2"): "Load 1 GB in slices",
    ("save large, durable", "SaveV2 + fsync"): "Save 1 GB, durably",
    ("load many, written by TensorFlow", "RestoreV2"): "Load 50,000 tensors",
    ("open many, build both maps", "TF reader"): "List 50,000 tensors",
    ("save many, durable", "SaveV2 + fsync"): "Save 50,000 tensors, durably",
    ("load large, direct", "s3fs file"): "Load 1 GB from MinIO",
    ("save large, direct", "s3fs file"): "Save 1 GB to MinIO",
}


def chart(rows: list[Row]) -> str:
    by_key = {(row.job, row.peer): row for row in reversed(rows)}
    bars = [(label, by_key[key]) for key, label in HEADLINES.items() if key in by_key]
    left, top, pitch = 220, 44, 28
    scale, bottom = 340 / max(row.ratio for _, row in bars), top + pitch * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Times as fast as the peer, checksums on</text>',
    ]
    for number, (label, row) in enumerate(bars):
        y, width = top + number * pitch, row.ratio * scale
        caption = f"{row.ratio:.1f}x {row.peer}"
        parts += [
            f'<text x="{left - 10}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="#2f6fb3"/>',
            f'<text x="{left + width + 8:.0f}" y="{y + 15}">{escape(caption)}</text>',
        ]
    level = f"{left + scale:.0f}"
    parts += [
        f'<path d="M{level} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 16}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


def main(results_path: str) -> None:
    results = json.loads(Path(results_path).read_text())
    suites = {name: [Row(**row) for row in results[name]] for name in SUITES}
    tables = (
        "\n".join([f"\n### {n}\n", HEADER, *map(table_line, rows), ""])
        for n, rows in suites.items()
    )
    page = DOCS / "benchmarks.md"
    method = page.read_text().partition(RESULTS_HEADING)[0]
    page.write_text(method + RESULTS_HEADING + "".join(tables))
    (DOCS / "speed.svg").write_text(chart([row for rows in suites.values() for row in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
