"""Running the examples of a manual's page."""

import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_RUNNER = """
import subprocess
namespace = {{"__name__": "__main__"}}
for language, code in {blocks!r}:
    print(code, flush=True)
    if language == "sh":
        subprocess.run(["bash", "-euc", code], check=True)
    else:
        exec(code, namespace)
"""


def examples_in(text):
    """Returns the `python` and `sh` blocks, each with its language."""
    return [block for block in BLOCK.findall(text) if block[0] in ("python", "sh")]


def run_examples(text, folder, s3_server):
    """Runs a page's blocks in order, in one process and one folder, with an empty `my-bucket`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    bucket = s3_server.new_bucket("my-bucket")
    try:
        result = subprocess.run(
            [sys.executable, "-c", _RUNNER.format(blocks=examples_in(text))],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    finally:
        for name in s3_server.names(bucket):
            s3_server.client.delete_object(Bucket="my-bucket", Key=name)
        s3_server.client.delete_bucket(Bucket="my-bucket")
    assert result.returncode == 0, result.stdout[-4000:]
