"""Every `python` and `sh` block of the manual runs: a page's blocks in order, in one folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUNNER = """
import subprocess
namespace = {{"__name__": "__main__"}}
for language, code in {blocks!r}:
    print(code, flush=True)
    if language == "sh":
        subprocess.run(["bash", "-euc", code], check=True)
    else:
        exec(code, namespace)
"""


@pytest.fixture
def my_bucket(s3_server):
    url = s3_server.new_bucket("my-bucket")
    yield
    for name in s3_server.names(url):
        s3_server.client.delete_object(Bucket="my-bucket", Key=name)
    s3_server.client.delete_bucket(Bucket="my-bucket")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, s3_url, my_bucket):
    script = RUNNER.format(blocks=BLOCK.findall(page.read_text()))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
