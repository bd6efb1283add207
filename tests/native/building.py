"""Compiling the example plugin and variations of it, and running scripts that use them."""

import os
import subprocess
import sys
import textwrap
import uuid
from importlib.util import find_spec
from pathlib import Path

import tffs.native

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "c_plugin" / "disk.c"

_VARIATION = """
#define TF_InitPlugin init_example
#include "{example}"
#undef TF_InitPlugin
#define SAY(...) dprintf(1, __VA_ARGS__)
{definitions}
void TF_InitPlugin(TF_FilesystemPluginInfo *info) {{
  init_example(info);
  TF_FilesystemPluginOps *ops = info->ops;
  TF_FilesystemOps *fs = ops->filesystem_ops;
  free(ops->scheme);
  ops->scheme = strdup("{scheme}");
  {edit}
}}
"""


def package_folder(name):
    """Found without importing the package."""
    return Path(find_spec(name).origin).parent


def compile_library(source, output, *flags):
    include = tffs.native.get_include()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", include, source, "-o", output, *flags], check=True
    )
    return output


def variation(folder, edit="", definitions="", flags=()):
    """The example under a fresh scheme. `edit` may change `info`, its `ops` and their `fs`."""
    scheme = f"c{uuid.uuid4().hex[:8]}"
    source = folder / f"{scheme}.c"
    source.write_text(
        _VARIATION.format(example=EXAMPLE, definitions=definitions, scheme=scheme, edit=edit)
    )
    return scheme, compile_library(source, folder / f"{scheme}.so", *flags)


def run_python(script, *arguments, timeout=120, **environment):
    """Runs a script, which must exit with 0, and returns its output."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
