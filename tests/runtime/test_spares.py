"""Buffers that are kept between uploads."""

import weakref

import numpy as np
import pytest

from tffs import checkpoint
from tffs.runtime import memory, spares


def test_the_newest_buffers_are_kept_within_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "UPLOAD_BUDGET", 3 * 12_288)
    buffers = [spares.take(12_288) for _ in range(5)]
    mappings = [weakref.ref(buffer.obj) for buffer in buffers]
    spares.keep(buffers)
    buffers.clear()
    assert [mapping() is not None for mapping in mappings] == [False, False, True, True, True]
    assert len(spares.take(4096)) == 4096
    assert spares.take(12_288).obj is mappings[-1]()


@pytest.mark.parametrize(("count", "is_kept"), [(10, True), (100_001, False)])
def test_kept_buffers_make_room_for_a_large_index(tmp_path, count, is_kept):
    buffer = spares.take(12_288)
    mapping = weakref.ref(buffer.obj)
    spares.keep([buffer])
    del buffer
    checkpoint.save(tmp_path / "m", dict.fromkeys(map(str, range(count)), np.zeros(1)))
    assert (mapping() is not None) == is_kept
