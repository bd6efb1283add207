"""Uploads in parts."""

import random
import time
import weakref

import numpy as np
import pytest

from tffs import errors
from tffs.runtime import memory
from tffs.vfs.parts import PartWriter


class RecordingUpload:
    def __init__(self, concurrency=3, failing_part=None):
        self.concurrency, self.failing_part = concurrency, failing_part
        self.parts, self.events, self.in_flight, self.peak = [], [], set(), 0

    def part_size(self, number):
        return 4096 if number < 3 else 8192

    def write_part(self, number, offset, data, last):
        self.in_flight.add(number)
        self.peak = max(self.peak, len(self.in_flight))
        time.sleep(0.002 * (number % 3))  # A buffer that is reused too early shows after this.
        aligned = not data or np.frombuffer(data, np.uint8).ctypes.data % 4096 == 0
        self.parts.append((number, offset, bytes(data), last, aligned))
        self.in_flight.remove(number)
        if number == self.failing_part:
            raise ConnectionError("the link dropped")

    def complete(self):
        self.events.append(("complete", len(self.in_flight)))

    def abort(self):
        self.events.append(("abort", len(self.in_flight)))


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 12_288, 100_000])
def test_parts_tile_the_file(concurrency, size):
    data, upload = random.Random(0).randbytes(size), RecordingUpload(concurrency)
    with PartWriter(upload, "u") as writer:
        for start in range(0, size, 5003):
            writer.write(data[start : start + 5003])
        assert writer.tell() == size
    in_order, end = sorted(upload.parts), 0
    for expected_number, (number, offset, piece, last, aligned) in enumerate(in_order):
        assert (number, offset, aligned) == (expected_number, end, True)
        assert last == (number == len(in_order) - 1)
        assert last or len(piece) == upload.part_size(number)
        end += len(piece)
    assert b"".join(part[2] for part in in_order) == data
    assert upload.peak <= concurrency
    assert concurrency > 1 or upload.parts == in_order
    assert upload.events == [("complete", 0)]


def test_the_memory_budget_limits_parts_in_flight(monkeypatch):
    monkeypatch.setattr(memory, "UPLOAD_BUDGET", 3 * 4096)
    upload = RecordingUpload(concurrency=50)
    with PartWriter(upload, "u") as writer:
        writer.write(bytes(200_000))
    assert upload.peak <= 3


@pytest.mark.parametrize("concurrency", [1, 3])
def test_parts_of_one_size_share_a_mapping_that_ends_with_the_file(monkeypatch, concurrency):
    mappings, allocate = [], memory.allocate

    def note(size):
        mappings.append(weakref.ref((buffer := allocate(size)).obj))
        return buffer

    monkeypatch.setattr(memory, "allocate", note)
    with PartWriter(RecordingUpload(concurrency), "u") as writer:
        writer.write(bytes(200_000))
    assert [mapping() for mapping in mappings] == [None] * 3


@pytest.mark.parametrize("failing_part", range(7))
def test_a_failed_part_aborts_after_the_others_end(failing_part):
    upload = RecordingUpload(failing_part=failing_part)
    with pytest.raises(errors.UnavailableError, match=r"^u: "), PartWriter(upload, "u") as writer:
        writer.write(bytes(40_000))
    assert upload.events == [("abort", 0)]


def test_an_aborted_upload_cannot_go_on():
    upload = RecordingUpload()
    with pytest.raises(KeyError), PartWriter(upload, "u") as writer:
        writer.write(bytes(20_000))
        raise KeyError
    with pytest.raises(errors.FailedPreconditionError):
        writer.commit()
    with pytest.raises(errors.FailedPreconditionError):
        writer.write(b"more")
    assert upload.events == [("abort", 0)]


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(("head", "size"), [(10, 20), (4096, 4096), (5000, 6000), (5000, 60_000)])
def test_a_held_head_is_filled_in_last(concurrency, head, size):
    data, upload = random.Random(0).randbytes(size), RecordingUpload(concurrency)
    with PartWriter(upload, "u") as writer:
        writer.hold_head(head)
        writer.write(data[head:])
        writer.fill_head(data[:head])
    assert b"".join(part[2] for part in sorted(upload.parts)) == data
    assert concurrency > 1 or upload.parts == sorted(upload.parts)


def test_the_users_concurrency_limits_parts_in_flight():
    upload = RecordingUpload(concurrency=8)
    with PartWriter(upload, "u", max_in_flight=1) as writer:
        writer.write(bytes(100_000))
    assert upload.peak == 1
