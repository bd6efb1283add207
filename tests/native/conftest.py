import subprocess
import sys

import pytest

import tffs
from tests.native.building import EXAMPLE, variation
from tffs import registry


@pytest.fixture(scope="session")
def example_library(tmp_path_factory):
    """Built by the example's own Makefile."""
    folder = tmp_path_factory.mktemp("example")
    make = ["make", "-f", EXAMPLE.with_name("Makefile"), f"VPATH={EXAMPLE.parent}", "--always-make"]
    options = [f"PYTHON={sys.executable}", "CFLAGS=-O2 -std=c99 -Wall -Werror"]
    subprocess.run([*make, *options], cwd=folder, check=True)
    return folder / "libdisk.so"


@pytest.fixture(autouse=True)
def _forget_new_schemes():
    before = set(registry.schemes())
    yield
    failed = {failure.scheme for failure in registry.load_errors() if failure.scheme}
    for scheme in (set(registry.schemes()) | failed) - before:
        registry.unregister_filesystem(scheme)


@pytest.fixture
def hosted(tmp_path):
    """Loads a variation of the example; gives its filesystem and an empty directory's URL."""

    def load(edit="", definitions=""):
        scheme, library = variation(tmp_path, edit, definitions)
        assert tffs.load_plugin(library) == [scheme]
        (tmp_path / scheme).mkdir()
        url = f"{scheme}://{tmp_path / scheme}"
        return registry.filesystem_for(url), url

    return load
