"""Noticing a contended GIL."""

from collections import deque
from types import SimpleNamespace

from tffs.runtime import gil


def test_only_a_long_wait_counts_and_only_for_a_while(monkeypatch):
    monkeypatch.setattr(gil, "time", clock := SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr(gil, "_contended_until", 0.0)
    monkeypatch.setattr(gil, "_kept", deque())
    gil.note_wait(0.001)
    assert not gil.is_contended()
    gil.note_wait(0.005)
    assert gil.is_contended()
    clock.monotonic = lambda: 101.0
    assert not gil.is_contended()


def test_waiting_for_our_own_work_does_not_count(monkeypatch):
    cpu = iter([0.0, 0.006])
    clock = SimpleNamespace(monotonic=lambda: 100.0, thread_time=cpu.__next__)
    monkeypatch.setattr(gil, "time", clock)
    monkeypatch.setattr(gil, "_contended_until", 0.0)
    monkeypatch.setattr(gil, "_kept", deque())
    with gil.keeping():
        pass
    gil.note_wait(0.007)
    assert not gil.is_contended()
    gil.note_wait(0.011)
    assert gil.is_contended()


def test_a_thread_stops_giving_way_once_that_has_cost_a_long_wait(monkeypatch):
    sleeps = []
    clock = SimpleNamespace(monotonic=lambda: 100 + 0.005 * len(sleeps), sleep=sleeps.append)
    monkeypatch.setattr(gil, "time", clock)
    monkeypatch.setattr(gil, "_contended_until", 0.0)
    monkeypatch.setattr(gil, "_kept", deque())
    gil.give_way()
    gil.give_way()
    assert len(sleeps) == 1
