"""Pausing the cycle collector."""

import gc
import os

import pytest

from tffs.runtime.garbage import uncollected


def test_the_collector_resumes_after_nested_pauses_and_a_failure():
    with pytest.raises(KeyError), uncollected():
        with uncollected():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_the_program_disabled_stays_so():
    gc.disable()
    try:
        with uncollected():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_pause_collects():
    with uncollected():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
