"""A program that follows the manual of tffs 0.1.0 still runs."""

import re
from pathlib import Path

import pytest

from tests.support.manual import run_examples

_, *PARTS = re.split(
    r"(?m)^## (\S+\.md)$", Path(__file__).with_name("manual_0.1.0.txt").read_text()
)
PAGES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


@pytest.mark.parametrize("page", PAGES)
def test_its_examples_run_unchanged(page, tmp_path, s3_server):
    run_examples(PAGES[page], tmp_path, s3_server)
