"""Attributes that are computed on first use."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tffs.runtime.caching import cached_property


class Lazy:
    """The first computation of `value` waits until `may_finish` is set."""

    def __init__(self):
        self.has_started, self.may_finish = threading.Event(), threading.Event()

    @cached_property
    def value(self):
        if not self.has_started.is_set():
            self.has_started.set()
            self.may_finish.wait(30)
        return object()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_the_computation_gets_a_value():
    lazy = Lazy()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: lazy.value)
        lazy.has_started.wait()
        child = multiprocessing.get_context("fork").Process(target=lambda: lazy.value)
        child.start()
        lazy.may_finish.set()
    child.join(10)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_threads_that_race_get_the_same_value():
    lazy = Lazy()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lambda: lazy.value)
        lazy.has_started.wait()
        first = lazy.value
        lazy.may_finish.set()
    assert slow.result() is first is lazy.value
