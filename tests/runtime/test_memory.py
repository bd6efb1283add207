"""Arrays that share an arena are as independent as any others."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tffs import checkpoint
from tffs.runtime import gil, memory


def resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.fixture
def prefix(tmp_path):
    """64 MB of tensors that end in the middle of a page. Each is filled with its number."""
    sizes = [20_001] * 400 + [1_100_001] * 7
    tensors = {str(n): np.full(size, n, np.int32) for n, size in enumerate(sizes, 1)}
    return checkpoint.save(tmp_path / "m", tensors)


@pytest.mark.parametrize("view_of", [lambda a: a[1:][::2], lambda a: a.data, np.from_dlpack])
def test_a_view_outlives_its_array_and_its_neighbours(prefix, view_of):
    views = {name: view_of(array) for name, array in checkpoint.load(prefix).items()}
    for name in list(views)[::2]:
        del views[name]
    for name, view in views.items():
        assert (np.asarray(view) == int(name)).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_arrays_free_their_memory(prefix):
    loaded = checkpoint.load(prefix)
    kept, before = [loaded["7"], loaded["405"]], resident_bytes()
    del loaded
    assert before - resident_bytes() > 50e6
    assert all(array.flags.writeable and array.flags.aligned for array in kept)


@pytest.mark.filterwarnings("ignore:.*fork:")
def test_a_child_that_drops_arrays_leaves_its_parents(prefix):
    loaded = checkpoint.load(prefix)
    if not (child := os.fork()):
        loaded.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert all((array == int(name)).all() for name, array in loaded.items())


@pytest.mark.parametrize("is_contended", [False, True])
def test_a_copy_is_the_same_with_and_without_the_gil(monkeypatch, is_contended):
    monkeypatch.setattr(gil, "is_contended", lambda: is_contended)
    source, target = os.urandom(3 << 20), bytearray(3 << 20)
    memory.copy(memoryview(target), memoryview(source))
    assert target == source
