"""The buffers that are kept between reads and uploads."""

import os
import threading
import weakref

import numpy as np
import pytest

from tffs import checkpoint
from tffs.runtime import buffers, memory

SIZE = 12_288


@pytest.fixture(autouse=True)
def _no_buffers(monkeypatch):
    buffers._kept.clear()
    monkeypatch.setattr(buffers, "_sizes", {})  # Another test may have left a file open.


def keep(count, size=SIZE):
    """Returns a function that tells which of the newly kept buffers still exist."""
    taken = [buffers.take(size) for _ in range(count)]
    mappings = [weakref.ref(buffer.obj) for buffer in taken]
    for buffer in taken:
        buffers.give_back(buffer)
    return lambda: [mapping() is not None for mapping in mappings]


def test_the_newest_buffers_are_kept_within_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "BUFFER_BUDGET", 3 * SIZE)
    assert keep(5)() == [False, False, True, True, True]


def test_kept_buffers_count_against_the_budget_of_those_in_use(monkeypatch):
    monkeypatch.setattr(memory, "BUFFER_BUDGET", 4 * SIZE)
    alive = keep(3)
    in_use = [buffers.take(2 * SIZE)]
    assert alive() == [False, True, True]
    in_use += buffers.take(SIZE), buffers.take(2 * SIZE)
    assert alive() == [False, False, True]


def test_kept_buffers_make_room_for_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "BUFFER_BUDGET", 8 << 20)
    alive = keep(1)
    for count, is_kept in (10, True), (30_000, False):
        checkpoint.save(tmp_path / "m", dict.fromkeys(map(str, range(count)), np.zeros(1)))
        assert alive() == [is_kept]


def test_an_idle_process_frees_its_buffers_and_ends_the_thread(monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(buffers, "_watching", {})
    before = set(threading.enumerate())
    alive = keep(1, 64 << 20)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert alive() == [False]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_none_of_its_parents_buffers():
    alive = keep(1)
    if not (child := os.fork()):
        os._exit(any(alive()))
    assert os.waitpid(child, 0)[1] == 0
    assert alive() == [True]


def test_a_loan_comes_back_unless_its_block_fails():
    with buffers.lent(5, 100_000) as first, buffers.lent(100_000) as second:
        assert (len(first), len(second)) == (5, 100_000)
        assert first.obj is not second.obj
    with pytest.raises(KeyError), buffers.lent(99_000) as third:
        raise KeyError
    with buffers.lent(100_000) as fourth:
        assert (third.obj, fourth.obj) == (first.obj, second.obj)


def test_an_array_comes_back_only_with_its_last_view():
    def new_array():
        return buffers.empty_array((300, 100), np.dtype("f4"))

    row = new_array()[0]
    address = row.ctypes.data
    assert new_array().ctypes.data != address
    del row
    assert new_array().ctypes.data == address
