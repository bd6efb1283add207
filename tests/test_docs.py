"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from docs.build_reference import anchor
from tests.support.manual import BLOCK, examples_in, run_examples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@for_each([page for page in PAGES if examples_in(page.read_text())])
def test_examples_run(page, tmp_path, s3_server):
    run_examples(page.read_text(), tmp_path, s3_server)


@for_each(PAGES)
def test_any_other_block_has_only_commands_that_build_or_install(page):
    """A test cannot run `make test`. .ci/run runs the README's commands, so this checks targets."""
    text = page.read_text()
    for language, code in set(BLOCK.findall(text)) - set(examples_in(text)):
        assert language == "console", f"no test runs this block:\n{code}"
        for line in code.splitlines():
            prompt, program, *arguments = shlex.split(line, comments=True)
            assert prompt == "$" and program in ("make", "pip", ".venv/bin/python"), line
            if program == "make":
                dry_run = ["make", "--dry-run", *arguments]
                subprocess.run(dry_run, cwd=ROOT, check=True, capture_output=True)


@for_each(PAGES)
def test_links_lead_somewhere(page):
    def leads_somewhere(file, heading):
        target = page.parent / file if file else page
        if not heading or not target.exists():
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text()))
        return heading in map(anchor, headings)

    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if not leads_somewhere(*link)] == []
