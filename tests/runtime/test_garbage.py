"""Pausing the cycle collector."""

import gc
import os
import threading
import weakref

import pytest

from tffs.runtime.garbage import uncollected


class Cycle:
    def __init__(self):
        self.itself = self


def is_collecting():
    gc.collect(0)
    cycle = weakref.ref(Cycle())
    piled = [[] for _ in range(20_000)]
    return bool(piled) and cycle() is None


@pytest.fixture(autouse=True)
def thresholds():
    yield (before := gc.get_threshold())
    gc.set_threshold(*before)
    gc.enable()


def test_the_collector_resumes_after_nested_pauses_and_a_failure(thresholds):
    with pytest.raises(KeyboardInterrupt), uncollected():
        with uncollected():
            pass
        assert not is_collecting()
        raise KeyboardInterrupt
    assert is_collecting() and gc.get_threshold() == thresholds


def test_it_resumes_after_threads_whose_pauses_overlap(thresholds):
    def pause():
        with uncollected():
            is_paused.set()
            may_end.wait(30)

    is_paused, may_end = threading.Event(), threading.Event()
    (first := threading.Thread(target=pause)).start()
    assert is_paused.wait(30)
    with uncollected():
        may_end.set()
        first.join()
    assert is_collecting() and gc.get_threshold() == thresholds


def test_what_the_program_sets_before_or_during_a_pause_stays():
    with uncollected():
        assert gc.isenabled()  # Or `timeit`, which notes this, would leave it disabled.
        gc.disable()
    with uncollected():
        gc.set_threshold(1234, 5, 6)
    assert not gc.isenabled() and gc.get_threshold()[:2] == (1234, 5)


def test_a_child_that_is_forked_during_a_pause_collects():
    with uncollected():
        if not (child := os.fork()):
            os._exit(not is_collecting())
    assert os.waitpid(child, 0)[1] == 0
