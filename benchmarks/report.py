"""`python -m benchmarks.report`: writes the manual's table and chart from docs/benchmarks.json."""

import json
from html import escape
from pathlib import Path

from benchmarks.harness import Row, amount

DOCS = Path(__file__).parent.parent / "docs"
RESULTS_HEADING = "## Results\n"
HEADER = (
    "| Job | tffs | Fastest peer | Its figure | Ratio | Other peers |\n|---|--:|---|--:|--:|---|"
)
# The jobs that the manual shows. A label also puts the job in the chart.
PUBLISHED = {
    "Load 500 MB": "Load 500 MB",
    "Load 500 MB, cold": "Load 500 MB, cold",
    "Load 1 GB that TensorFlow wrote": "Load TensorFlow's 1 GB",
    "Map and verify 1 GB that TensorFlow wrote": "Map and verify it",
    "Load 3,000 tensors of 80 KB": None,
    "Load 50,000 tensors": "Load 50,000 tensors",
    "Save 1 GB, durably": "Save 1 GB, durably",
    "Save 50,000 tensors, durably": "Save 50,000 tensors",
    "Save 500 MB incrementally to disk, 1% changed": None,
    "Save a module, durably": "Save a PyTorch module",
    "Restore into a module": "Restore it",
    "Save a pytree, durably": "Save a JAX pytree",
    "Restore like a pytree": "Restore it",
    "2 torch ranks save 500 MB with tffs": "Save from 2 PyTorch ranks",
    "2 torch ranks restore 500 MB with tffs": None,
    "2 torch ranks save 500 MB with tffs.torch": None,
    "2 torch ranks restore 500 MB with tffs.torch": None,
    "2 jax ranks save 500 MB with tffs": None,
    "2 jax ranks restore 500 MB with tffs": None,
    "Load a torch.save file, 500 MB": None,
    "Load a torch.save file, 3,000 tensors of 80 KB": None,
    "Load a `.keras` file, 500 MB": None,
    "Load 1 GB of safetensors": None,
    "Load 500 MB from S3": "Load 500 MB from S3",
    "Load 500 MB from S3 again, with cache_dir": "Load it again, with cache_dir",
    "Load 200 MB from S3, busy": None,
    "Save 500 MB to S3": "Save 500 MB to S3",
    "Save 50 MB to S3, busy": None,
    "Load 1 GB from the S3-like link": None,
    "Save 500 MB incrementally on the S3-like link, 1% changed": None,
    "`tffs inspect`": None,
    "`convert` 1 GB to safetensors": None,
    "4,096 ranks: commit, CPU": None,
    "4,096 ranks: commit, memory": None,
    "4,096 ranks: one rank opens and reads its part, CPU": None,
    "4,096 ranks: one rank opens and reads its part, memory": None,
}


def peers_of(job: str, rows: list[Row]) -> list[Row]:
    """Returns the job's rows, fastest peer first.

    A bare loop is no library, so it is left out. So is tffs itself, unless the job has no other.
    """
    found = [row for row in rows if row.job == job and not row.peer.startswith("bare")]
    if not found:
        raise SystemExit(f"The run has no row for {job!r}; it needs every case and peer.")
    libraries = [row for row in found if "tffs" not in row.peer]
    return sorted(libraries or found, key=lambda row: row.ratio)


def table_line(fastest: Row, *others: Row) -> str:
    cells = (
        fastest.job,
        amount(fastest.ours, fastest.unit),
        fastest.peer,
        amount(fastest.theirs, fastest.unit),
        f"{fastest.ratio:.2f}x",
        ", ".join(f"{row.peer} {row.ratio:.1f}x" for row in others),
    )
    return f"| {' | '.join(cells)} |"


def chart(bars: list[tuple[str, Row]]) -> str:
    left, top, pitch = 220, 44, 28
    scale, bottom = 340 / max(row.ratio for _, row in bars), top + pitch * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Times as fast as the fastest peer</text>',
    ]
    for number, (label, row) in enumerate(bars):
        y, width = top + number * pitch, row.ratio * scale
        caption, caption_x = f"{row.ratio:.1f}x {row.peer}", left + max(width, scale) + 8
        parts += [
            f'<text x="{left - 10}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="#2f6fb3"/>',
            f'<text x="{caption_x:.0f}" y="{y + 15}">{escape(caption)}</text>',
        ]
    level = f"{left + scale:.0f}"
    parts += [
        f'<path d="M{level} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 16}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    results = json.loads((DOCS / "benchmarks.json").read_text())
    rows = [Row(**row) for result in results.values() for row in result["rows"]]
    jobs = {job: peers_of(job, rows) for job in PUBLISHED}
    page = DOCS / "benchmarks.md"
    before, _, rest = page.read_text().partition(RESULTS_HEADING)
    _, next_heading, after = rest.partition("\n## ")
    table = "\n".join([HEADER, *(table_line(*peers) for peers in jobs.values())])
    page.write_text(f"{before}{RESULTS_HEADING}\n{table}\n{next_heading}{after}")
    bars = [(label, jobs[job][0]) for job, label in PUBLISHED.items() if label]
    (DOCS / "speed.svg").write_text(chart(bars))


if __name__ == "__main__":
    main()
