"""Noticing a contended GIL."""

from types import SimpleNamespace

from tffs.runtime import gil


def test_only_a_long_wait_counts_and_only_for_a_while(monkeypatch):
    monkeypatch.setattr(gil, "time", clock := SimpleNamespace(monotonic=lambda: 100.0))
    monkeypatch.setattr(gil, "_contended_until", 0.0)
    gil.note_wait(0.001)
    assert not gil.is_contended()
    gil.note_wait(0.005)
    assert gil.is_contended()
    clock.monotonic = lambda: 101.0
    assert not gil.is_contended()
